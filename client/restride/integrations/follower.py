"""Keeps the ranks of an inference engine on one version of a published model. It knows nothing of the engine itself.

An engine cuts and repacks the weights that it loads, so differences cannot be applied to its parameters. Each rank
holds the checkpoint's own tensors in host memory, brings those to the new version, and has the engine load them. No
rank loads a version until every rank holds it.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from restride import arguments
from restride.api.client import connect
from restride.api.store.fetching import Weights
from restride.errors import Error, InputError, prefixed, printable, sanitize
from restride.reasons import Reason

Gather = Callable[[Any], list[Any]]
"""Every rank calls it with a value, and gets the values of all ranks, in their order."""

Tensors = dict[str, Any]
_Result = TypeVar("_Result")

# An engine logs its arguments, so the token and TLS come only from the environment.
_CONNECTION_KEYS = ("store", "timeout", "shared_memory", "cache_dir", "cache_limit")
# The engine takes its own share, and knows its own shapes, so `shard` and `like` are not among these.
_OPTION_KEYS = ("recipe", "dtype", "overflow", "quantize", "dequantize")
# The endings of a config's keys that tell how it was saved or trained, and not what the weights compute.
_BOOKKEEPING = (
    *("_name_or_path", "_version", "_autoset", "architectures", "dtype", "_token_id", "use_cache"),
    *("dropout", "_pdrop", "_checkpointing", "_loss_coef", "output_router_logits"),
)


@dataclass(frozen=True)
class FollowerSettings:
    name: str
    version: int | str | None
    connection: dict[str, Any]
    """The keywords of `connect`."""
    options: dict[str, Any]
    """The keywords of `fetch`."""


def parse_settings(subject: str, config: object) -> FollowerSettings:
    """Checks the keys of a JSON object. `connect` and `fetch` check the values."""
    given = _entries(subject, config, ("server", "name", "version", *_CONNECTION_KEYS, *_OPTION_KEYS))
    if "name" not in given or ("server" in given) == ("store" in given):
        example = '{"server": "weights:50051", "name": "policy", "version": "prod"}'
        raise _invalid(f"{subject} needs name, and either server or store, as in {example}.")
    connection = {"address": given.get("server")} | {key: given[key] for key in _CONNECTION_KEYS if key in given}
    options = {key: given[key] for key in _OPTION_KEYS if key in given}
    return FollowerSettings(given["name"], _version(given.get("version")), connection, options)


def _requested_version(request: object) -> Any:
    if not (given := _entries("update_info", request, ("version",))):
        raise _invalid('update_info needs a version, as in {"version": 42} or {"version": "prod"}.')
    return _version(given["version"])


def _entries(subject: str, given: object, known: tuple[str, ...]) -> dict[str, Any]:
    """The entries of a JSON object that are not null."""
    if not isinstance(given, Mapping):
        raise arguments.wrong_type(subject, given, "a JSON object")
    for key in given:
        if key not in known:
            hint = " Set RESTRIDE_READ_TOKEN instead." if key == "token" else ""
            raise _invalid(f"{subject} has the unknown key '{sanitize(key)}'. It takes {', '.join(known)}.{hint}")
    return {key: value for key, value in given.items() if value is not None}


def _version(given: Any) -> Any:
    """vLLM reports versions as strings. A tag starts with a letter, so a string of digits is a number."""
    return int(given) if isinstance(given, str) and given.isdecimal() and len(given) < 20 else given


def _invalid(message: str) -> InputError:
    return InputError(Reason.INVALID_ARGUMENT, message)


class _HostCopy:
    """One version in host memory.

    Where the store's cached file can be mapped, each version is mapped afresh: nothing is sent, and the ranks of a host
    share one copy, which writing changes into it would end. Elsewhere the rank's own copy is patched.
    """

    def __init__(self, settings: FollowerSettings) -> None:
        self._settings = settings
        self._is_mapped = settings.connection.get("shared_memory", True)
        self._weights: Weights | None = None
        self._is_whole = False

    def fetch(self, version: int | str | None) -> Weights:
        """The result is valid until the next call."""
        self._is_whole = False
        try:
            self._weights = self._ask(version)
        except Error as error:
            if error.reason != Reason.SHARED_MEMORY_UNAVAILABLE or "shared_memory" in self._settings.connection:
                raise
            self._is_mapped = False
            self._weights = self._ask(version)
        self._is_whole = True
        return self._weights

    def at(self, version: int) -> Weights:
        """As `fetch`, but the store is not asked for the version that is already here."""
        if self._weights is not None and self._is_whole and self._weights.version == version:
            return self._weights
        return self.fetch(version)

    def way_back(self, version: int) -> Callable[[], Weights]:
        """Gives this version again after the next fetch. A mapped one outlives its deletion and its server."""
        weights = self._weights
        if weights is not None and self._is_mapped and weights.version == version:
            return lambda: weights if self._is_mapped else self.at(version)
        return lambda: self.at(version)

    def release(self) -> None:
        self._weights = None

    def _ask(self, version: int | str | None) -> Weights:
        settings, held = self._settings, None if self._is_mapped else self._weights
        destination = {"framework": "torch"} if held is None else {"into": held, "have": held.version}
        keywords: dict[str, Any] = settings.options | destination
        with connect(**settings.connection | {"shared_memory": self._is_mapped}) as client:
            return client.fetch(settings.name, version, **keywords)


class _Outline:
    """The names, shapes, ties and config that an engine was built for. An update cannot change them."""

    def __init__(self, weights: Weights) -> None:
        self._shapes = {name: tuple(tensor.shape) for name, tensor in weights.items()}
        self._ties, self._config = _ties(weights), _config(weights)

    def fit(self, weights: Weights) -> Tensors:
        """The same tensors under the outline's names. A module lists a tied head, and its saved folder does not."""
        if difference := next(self._differences(weights), None):
            raise InputError(Reason.TARGET_MISMATCH, f"{weights.name}@{weights.version}: {difference}.")
        return {name: weights[next(own for own in self._ties[name] if own in weights)] for name in self._shapes}

    def _differences(self, weights: Weights) -> Iterator[str]:
        for name, shape in self._shapes.items():
            tensors = [weights[own] for own in self._ties[name] if own in weights]
            if not tensors:
                yield f"it lacks {sanitize(name)}"
            elif tuple(tensors[0].shape) != shape:
                yield f"{sanitize(name)} has the shape {tuple(tensors[0].shape)}, and not {shape}"
            elif not all(other.is_set_to(tensors[0]) or other.equal(tensors[0]) for other in tensors[1:]):
                yield f"{' and '.join(map(sanitize, self._ties[name]))} are no longer tied"
        for name, tied in _ties(weights).items():
            if self._shapes.keys().isdisjoint(tied):
                yield f"it has the new tensor {sanitize(name)}"
        for key, value in _config(weights).items():
            if self._config.get(key, value) != value:
                yield f"its config has {sanitize(key)} = {sanitize(value)}, and not {sanitize(self._config[key])}"


def _ties(tensors: Tensors) -> dict[str, list[str]]:
    """For each name, all the names of that tensor."""
    groups, ties = dict[Any, list[str]](), dict[str, list[str]]()
    for name, tensor in tensors.items():
        ties[name] = groups.setdefault((tensor.data_ptr(), tensor.shape), [])
        ties[name].append(name)
    return ties


def _config(weights: Weights) -> dict[str, Any]:
    def flattened(table: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in table.items():
            if isinstance(value, dict):
                yield from flattened(value, f"{prefix}{key}.")
            elif value is not None and not key.endswith(_BOOKKEEPING):
                yield prefix + key, value

    file = weights.manifest.file
    return dict(flattened(json.loads(file.converted_config_json or file.config_json or "{}"), ""))


class Follower:
    """One rank. All ranks make the same calls in the same order, and either all succeed or all raise."""

    def __init__(self, settings: FollowerSettings, gather: Gather) -> None:
        self._copy, self._gather, self.name = _HostCopy(settings), gather, settings.name
        weights = self._fetch_one_version(lambda: settings.version)
        self._outline = _Outline(weights)
        self.version = weights.version
        """The version that the engine serves."""

    def tensors(self) -> Tensors:
        """Those of the version that the engine serves. One rank may ask alone."""
        return self._outline.fit(self._copy.at(self.version))

    def release(self) -> None:
        """Frees the copy in host memory. The next update then downloads its version whole."""
        self._copy.release()

    def update(self, request: object, load: Callable[[Tensors], None]) -> None:
        """Has the engine `load` the version that `request` names, as in `{"version": 42}`.

        Raises:
            restride.Error: The update failed on some rank, and all still have the old version.
            SystemExit: The engine failed as it loaded, and the old version could not be loaded again.
        """
        old_weights = self._copy.way_back(self.version)
        try:
            weights = self._fetch_one_version(lambda: _requested_version(request))
            tensors = self._together(lambda: self._outline.fit(weights))
            try:
                self._together(lambda: load(tensors))
            except Error as failure:
                self._restore(lambda: load(self._outline.fit(old_weights())), failure)
                raise
        except Error as error:
            message = f"{error.message} {self.name}@{self.version} is still being served."
            if error.reason in (Reason.TARGET_MISMATCH, Reason.REPLICAS_DIFFER):
                message += " To serve another model, restart the engine with that model's config."
            raise type(error)(error.reason, message, error.status) from error
        self.version = weights.version

    def _fetch_one_version(self, wanted: Callable[[], int | str | None]) -> Weights:
        """A tag may move between two ranks' fetches. The first rank's version then holds for all."""
        weights = self._together(lambda: self._copy.fetch(wanted()))
        version = self._gather(weights.version)[0]
        return self._together(lambda: self._copy.at(version))

    def _restore(self, load_old: Callable[[], None], failure: Error) -> None:
        try:
            self._together(load_old)
        except Error as error:
            raise SystemExit(
                f"restride: stopping, because the model holds parts of two versions. The update failed with: "
                f"{failure.message} Loading {self.name}@{self.version} again failed with: {error.message}"
            ) from error

    def _together(self, step: Callable[[], _Result]) -> _Result:
        """Runs a step on every rank. If it fails on any, each raises the first such rank's error."""
        own: Exception | None = None
        try:
            result = step()
        except Exception as error:
            own = error
        failures = self._gather(None if own is None else _as_error(own))
        for rank, failure in enumerate(failures):
            if failure is not None:
                raise prefixed("" if all(failures) else f"rank {rank}", failure) from own
        return result


def _as_error(error: Exception) -> Error:
    """Any other exception may not survive the pickling that takes it to the other ranks."""
    if isinstance(error, Error):
        return error
    return Error(Reason.INTERNAL, f"{type(error).__name__}: {printable(str(error)).rstrip('.')}.", "INTERNAL")
