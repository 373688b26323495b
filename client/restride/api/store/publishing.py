"""The calls that publish a model: once, or after each step of training."""

import json
import os
import secrets
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple, Self

from restride import arguments
from restride.api.store.attaching import attach, attach_origin, origin_config
from restride.api.store.fetching import Weights
from restride.api.store.items import Data, digests_in, file_items, piece_items, source_items
from restride.api.store.ranks import Ranks, publish_together, with_ranks
from restride.api.store.snapshots import Caster, Piece, Snapshot, take_snapshot
from restride.cancellation import Cancellation
from restride.errors import Error, InputError, error_context, sanitize, warn
from restride.formats.source import Source, within_memory
from restride.io.watching import check_sources, forget_sources, watching_sources
from restride.mapping.tensor_map import identity
from restride.pipeline.adapter import AdapterArgument, merged
from restride.pipeline.describe import describe
from restride.pipeline.heads import with_tied_head
from restride.pipeline.memory import watch_tensors
from restride.pipeline.open import ConfigArgument, open_source
from restride.pipeline.options import checked_options
from restride.pipeline.run import Progress, Runner
from restride.reasons import Reason
from restride.recipes.parse import RecipeArgument, load_recipe
from restride.recipes.planner import inputs_of
from restride.remote.protocol.models import check_metadata, check_name
from restride.remote.transport.interface import Items, Session
from restride.tensors.device import device_of
from restride.tensors.dtypes import Array
from restride.v1.model_pb2 import PublishHeader, PublishResponse, Target


def publish(
    session: Session,
    name: str,
    source: Any,
    config: ConfigArgument = None,
    module: Any = None,
    targets: Mapping[Any, RecipeArgument] | None = None,
    keep: int | None = None,
    *,
    dtype: Any = None,
    step: int | None = None,
    metadata: Mapping[str, Any] | None = None,
    force: bool = False,
    adapter: AdapterArgument = None,
    key: str | None = None,
    progress: Progress | None = None,
) -> int:
    """Stores a model as a new version, which appears whole or not at all. Its tensors must not change meanwhile.

    It sends no tensor or file that the newest version has. With DTensors, every rank of the job makes the call, sends
    its own pieces, and gets the version.

    Args:
        name: Up to 128 ASCII letters, digits, "-", "_" and ".", starting with a letter or a digit.
        source: Anything that `convert` takes. The tokenizer and the like are stored too, if they lie beside a file.
        config: As in `prepare`. If neither it nor the source has one, the newest version's config and files carry over.
            `{}` publishes the tensors alone.
        module: A `torch.nn.Module` on any device, whose layers' classes decide roles.
        targets: From a type of device, such as "cuda", to the recipe that such a reader gets by default. If it is
            left out, the newest version's carry over. `{}` clears them.
        keep: Afterwards, deletes all but this many of the newest versions, and those with a tag.
        dtype: A model-wide cast, as in `convert`. It is done before anything is sent.
        step: The step of training. It must be above that of the newest version that has one.
        metadata: A dict that JSON holds in 64 KiB, which `versions` gives back.
        force: Takes any step, as after going back to an earlier checkpoint.
        adapter: A PEFT LoRA folder or `hf:owner/name`, which is merged into the source. The version holds the result.
        key: The entry of a PyTorch checkpoint that holds the model.
        progress: Called with the bytes that are done and the bytes in all, perhaps from another thread.

    Returns:
        The new version: 1, 2, 3 and so on for each name.

    Raises:
        restride.Error: There is no store (`NO_STORE`) or it cannot be written, the source cannot be read, a target
            or the config that would carry over does not fit it, the step is not a later one (`STALE_STEP`), or a
            torch tensor changes (`SOURCE_CHANGED`).

    Example:
        >>> import numpy as np, restride
        >>> client = restride.connect(store="models")
        >>> client.publish("policy", {"w": np.ones(4, np.float32)}, targets={"cuda": {"dtype": "float16"}})
        1
        >>> client.fetch("policy", device="cuda:0")["w"].dtype
        dtype('float16')
    """
    settings = cache(partial(_Settings.of, name, config, module, targets, keep, dtype, force, adapter, key, progress))
    session.transport.models()
    source, is_of_ranks = with_ranks(source)
    if is_of_ranks:
        outcome = (together := Publisher(session, settings))._publish(session, source, step, metadata, force)
        together._close(session)
        return outcome.result()
    with _opened(session, settings(), source) as given:
        header, files, model = _described(session, settings(), given, source, step, metadata)
        conversion = model.conversion(identity(inputs_of(header.tensors)))
        # The bytes may be read in another thread, and which files are watched is known only in this one.
        context, report = copy_context(), progress or (lambda *_: None)

        def items(base_digests: bytes) -> Data:
            yield from file_items(files, bases := digests_in(base_digests))
            yield from source_items(context.run(Runner, None, session.cancellation), conversion, bases, report)
            context.run(check_sources)

        version = _publish_alone(session, header, items)
        # The version is made, whatever has happened to the source since it was read.
        forget_sources()
    return version


def publisher(
    session: Session,
    name: str,
    config: ConfigArgument = None,
    module: Any = None,
    targets: Mapping[Any, RecipeArgument] | None = None,
    keep: int | None = None,
    *,
    dtype: Any = None,
    force: bool = False,
    adapter: AdapterArgument = None,
    key: str | None = None,
    progress: Progress | None = None,
) -> "Publisher":
    """Makes a publisher for a trainer, which sends only the elements that changed, while training goes on.

    It keeps up to two copies of the model after the cast, or with DTensors of this rank's share.

    Args:
        name: As in `publish`.
        config: As in `publish`.
        module: As in `publish`.
        targets: As in `publish`.
        keep: As in `publish`.
        dtype: As in `publish`. Float32 changes everywhere at each step, so give the dtype that the workers use.
        force: As in `publish`, for every version. To go back once, give it to the publisher's `publish`.
        adapter: As in `publish`.
        key: As in `publish`.
        progress: As in `publish`.

    Returns:
        The publisher. Use it in a `with` block, or on an async client `async with`.

    Raises:
        restride.Error: There is no store (`NO_STORE`), or an argument is invalid.

    Example:
        >>> import numpy as np, restride
        >>> client, model = restride.connect(store="models"), {"w": np.zeros(4, np.float32)}
        >>> with client.publisher("policy", dtype="float16", keep=2) as publisher:
        ...     for step in range(3):
        ...         model["w"][step] = 1
        ...         future = publisher.publish(model, step=step)
        >>> future.result(), client.fetch("policy")["w"]
        (3, array([1., 1., 1., 0.], dtype=float16))
    """
    session.transport.models()
    settings = _Settings.of(name, config, module, targets, keep, dtype, force, adapter, key, progress)
    return Publisher(session, lambda: settings)


@dataclass(frozen=True)
class _Settings:
    header: PublishHeader
    """What all the versions' headers have."""
    config: ConfigArgument
    module: Any
    cast: Caster
    adapter: AdapterArgument
    key: str | None
    progress: Progress | None

    @classmethod
    def of(
        cls,
        name: str,
        config: ConfigArgument,
        module: Any,
        targets: Mapping[Any, RecipeArgument] | None,
        keep: int | None,
        dtype: Any,
        force: bool,
        adapter: AdapterArgument,
        key: str | None,
        progress: Progress | None,
    ) -> Self:
        header = PublishHeader(name=check_name(name), targets=_targets(targets), sends_items=True, force=_switch(force))
        header.keep = 0 if keep is None else arguments.at_least(1, "keep", keep)
        header.clears_targets = targets is not None and not targets
        return cls(
            header, config, module, Caster(checked_options({"dtype": dtype}).message.dtype), adapter, key, progress
        )


def _switch(force: object) -> bool:
    if not isinstance(force, bool):
        raise arguments.wrong_type("force", force, "True or False")
    return force


def _targets(targets: Mapping[Any, RecipeArgument] | None) -> list[Target]:
    if not isinstance(targets, Mapping | None):
        raise arguments.wrong_type("targets", targets, 'a dict of recipes, such as {"cuda": {"dtype": "bfloat16"}}')
    messages = []
    for label, recipe in (targets or {}).items():
        with error_context(f"the {label} target"):
            device = device_of(label)
            if device.index is not None:
                kind = sanitize(str(device).partition(":")[0])
                raise InputError(Reason.INVALID_TARGET, f"a target is for a type of device. Write it as {kind}.")
            messages.append(Target(device_type=device.type, recipe=load_recipe(None, recipe)))  # type: ignore[arg-type]
    return messages


def _metadata_json(metadata: object) -> str:
    """A trainer's figures are often NumPy's or torch's scalars."""
    with suppress(TypeError, ValueError, AttributeError, RecursionError):
        if isinstance(metadata, Mapping) and all(isinstance(key, str) for key in metadata):
            plain = partial(json.dumps, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
            text = plain(metadata, default=lambda own: dict(own) if isinstance(own, Mapping) else own.tolist())
            return text.encode().decode()
    raise arguments.wrong_type(
        "metadata", metadata, "a dict that JSON can hold: strings as keys, and no NaN or infinity"
    )


@contextmanager
def _opened(session: Session, settings: _Settings, source: Any) -> Iterator[Source]:
    with within_memory(source), watching_sources():
        model = open_source(
            session,
            source,
            config=settings.config,
            module=settings.module,
            key=settings.key,
            prefer_unprepared=True,
            with_companions=True,
        )
        watch_tensors(model)
        yield model


class _Version(NamedTuple):
    header: PublishHeader
    files: list[bytes]
    """Those of the header's `sent_files`."""
    model: Source


def _described(
    session: Session, settings: _Settings, model: Source, source: Any, step: int | None, metadata: object
) -> _Version:
    """`model` is what `source` has been opened as."""
    header = PublishHeader(publish_id=secrets.token_hex(16))
    header.MergeFrom(settings.header)
    if step is not None:
        header.step = arguments.as_int("step", step)
    header.metadata_json = "" if metadata is None else check_metadata(_metadata_json(metadata))
    origin = origin_config(source, model) if isinstance(source, Weights) else None
    model = model if origin is None else replace(model, config_json=origin)
    model = with_tied_head(model) if model.given else model
    model = settings.cast(merged(model, settings.adapter, session.engine, with_companions=True).source)
    tensors, file, _ = describe(model)
    header.tensors.extend(tensors)
    header.file.CopyFrom(file)
    attach(model, header)
    if origin is not None:
        attach_origin(session, source, header)
    files = dict(sorted(header.files.contents.items()))
    header.files.ClearField("contents")
    for name, content in files.items():
        header.sent_files.add(name=name, size_bytes=len(content))
    return _Version(header, list(files.values()), model)


def _publish_alone(session: Session, header: PublishHeader, items: Items) -> int:
    try:
        return session.transport.models().publish(session, header, items).version
    except Error as error:
        if error.reason != Reason.BASE_CHANGED:
            raise
    header.shares_nothing = True
    return session.transport.models().publish(session, header, items).version


class _Taken(NamedTuple):
    """A version that no longer depends on its source."""

    header: PublishHeader
    files: list[bytes]
    snapshot: Snapshot


class _Outcome(Future[int]):
    def __await__(self) -> Generator[Any, None, int]:
        import asyncio

        return asyncio.wrap_future(self).__await__()


class Publisher:
    """Made by `Client.publisher`. Its versions appear in the order of the calls."""

    def __init__(self, session: Session, settings: Callable[[], _Settings]) -> None:
        """What `settings` raises on one rank reaches the others."""
        self._settings, self._transport, self._stop = settings, session.transport, Cancellation()
        self._lock = threading.Lock()
        self._last: Future[int] | None = None
        """Until its outcome has been raised, or was a version."""
        self._sent: Snapshot | None = None
        self._spare: Array | None = None
        self._ranks: Ranks | None = None
        self._is_closed = False

    def publish(
        self, source: Any, step: int | None = None, metadata: Mapping[str, Any] | None = None, *, force: bool = False
    ) -> Future[int]:
        """Waits for the call before, copies the model, and publishes the copy in the background.

        Args:
            source: As in `Client.publish`. It may change as soon as this returns.
            step: As in `Client.publish`.
            metadata: As in `Client.publish`.
            force: As in `Client.publish`, for this version.

        Returns:
            A `concurrent.futures.Future` of the version, which can also be awaited.

        Raises:
            restride.Error: The call before has failed, and this one then publishes nothing. Or the source cannot be
                read. With DTensors that comes through the future, so that every rank learns of it at the same call.

        Example:
            >>> import numpy as np, restride
            >>> with restride.connect(store="models").publisher("policy") as publisher:
            ...     publisher.publish({"w": np.ones(4)}, step=100, metadata={"reward": 0.7}).result()
            1
        """
        return self._publish(Session(self._transport), source, step, metadata, force)

    def close(self) -> None:
        """Waits for the last publish, raises its error if it failed, and frees the copies.

        Example:
            >>> import numpy as np, restride
            >>> publisher = restride.connect(store="models").publisher("policy")
            >>> future = publisher.publish({"w": np.ones(4)})
            >>> publisher.close()
            >>> future.done()
            True
        """
        self._close(Session(self._transport))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, exception: BaseException | None, traceback: object) -> None:
        with noted_on(exception):
            self.close()

    def _close(self, session: Session) -> None:
        with self._lock:
            self._is_closed = True
            try:
                self._wait(session)
            finally:
                self._stop.cancel()  # It is still running only if the wait was interrupted.
                if self._ranks and self._last is None:
                    self._ranks.close()
                self._sent = self._spare = None

    def _publish(self, session: Session, source: Any, step: int | None, metadata: object, force: bool) -> Future[int]:
        with self._lock:
            if self._is_closed:
                raise Error(Reason.CLIENT_CLOSED, "the publisher is closed. Make another.")
            self._wait(session, "This is the failure of the call before. This call has published nothing.")
            source, is_of_ranks = with_ranks(source)
            if is_of_ranks and (self._ranks is None or self._ranks.is_lost):
                self._ranks = Ranks(session.transport.models().timeout_seconds)
            taken: Future[_Taken] = Future()
            try:
                taken.set_result(self._take(session, source, step, metadata, force))
            except Exception as error:
                if not is_of_ranks:
                    raise
                taken.set_exception(error)
            self._last = outcome = _Outcome()
            outcome.set_running_or_notify_cancel()
            _unseen.add(outcome)
            work = partial(self._send, taken, self._ranks if is_of_ranks else None)
            threading.Thread(target=_settle, args=[outcome, work], name="restride-publisher").start()
            return outcome

    def _wait(self, session: Session, note: str = "") -> None:
        if last := self._last:
            done = threading.Event()
            last.add_done_callback(lambda _: done.set())
            with session.cancellation.stopping(done.set) if session.cancellation else nullcontext():
                done.wait()
            session.check()
            self._last = None
            _unseen.discard(last)
            if error := last.exception():
                if note:
                    error.add_note(note)
                raise error

    def _take(self, session: Session, source: Any, step: int | None, metadata: object, force: bool) -> _Taken:
        with _opened(session, settings := self._settings(), source) as given:
            header, files, model = _described(session, settings, given, source, step, metadata)
            header.force |= _switch(force)
            snapshot = take_snapshot(model, Runner(None, session.cancellation), self._take_spare)
        return _Taken(header, files, snapshot)

    def _take_spare(self) -> Array | None:
        spare, self._spare = self._spare, None
        return spare

    def _send(self, taken: Future[_Taken], ranks: Ranks | None) -> int:
        session = Session(self._transport, self._stop)
        earlier = {(piece.name, piece.region): piece for piece in self._sent.pieces} if self._sent else {}

        def items(header: PublishHeader, pieces: Sequence[Piece], base_digests: bytes) -> Data:
            files = taken.result().files if header.sent_files else []
            yield from file_items(files, bases := digests_in(base_digests))
            yield from piece_items(session, pieces, earlier, bases, self._settings().progress)

        def send(header: PublishHeader, pieces: Sequence[Piece]) -> PublishResponse:
            return session.transport.models().publish(session, header, partial(items, header, pieces))

        def prepared() -> tuple[PublishHeader, Sequence[Piece]]:
            return taken.result().header, taken.result().snapshot.pieces

        try:
            if ranks:
                number = publish_together(ranks, prepared, send)
            else:
                number = _publish_alone(session, prepared()[0], partial(items, *prepared()))
        except BaseException:
            # The error's traceback keeps this snapshot, so a new one beside it would be a third.
            self._spare = self._spare if taken.exception() else taken.result().snapshot.memory
            raise
        self._spare, self._sent = self._sent and self._sent.memory, taken.result().snapshot
        return number


@contextmanager
def noted_on(exception: BaseException | None) -> Iterator[None]:
    """A failure of the last publish does not hide the exception that ends a `with` block."""
    try:
        yield
    except Exception as error:
        if exception is None:
            raise
        if error is not exception:
            exception.add_note(f"The last publish failed too: {error}")


def _settle(outcome: Future[int], work: Callable[[], int]) -> None:
    try:
        number = work()
    except BaseException as error:
        outcome.set_exception(error)
    else:
        _unseen.discard(outcome)
        outcome.set_result(number)


_unseen: set[Future[int]] = set()
"""The publishes that are running, and those whose failure no call has raised."""


def _wait_at_exit() -> None:
    """A program may end without closing its publisher."""
    for outcome in _unseen.copy():
        if error := outcome.exception():
            warn(f"the last publish failed: {error}")


# Before thread pools stop taking work, which `atexit` is too late for. Theirs is registered first, and so runs after.
with suppress(RuntimeError):  # The program is ending already.
    threading._register_atexit(_wait_at_exit)  # type: ignore[attr-defined]
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unseen.clear)
