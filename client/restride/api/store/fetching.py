"""Fetches one form of a version: into memory, or into a file or a folder."""

import os
from collections.abc import Sequence
from functools import cache, partial
from itertools import chain
from typing import Any, Unpack

import numpy as np

from restride import arguments
from restride.api.load import bundle_tensors
from restride.api.store.form import Form, fetch_request, with_form
from restride.api.store.updating import update
from restride.api.store.versions import number_of
from restride.arrays.frameworks import check_framework, to_framework
from restride.errors import error_context
from restride.formats.folder.companions import check_copies_fit, is_main
from restride.formats.locate import find_config
from restride.formats.source import Files, StoredTensor, within_memory
from restride.pipeline.configs import config_files, fitted, overlaid, small_files
from restride.pipeline.evidence import remember
from restride.pipeline.open import ConfigArgument, config_json
from restride.pipeline.options import Options, checked_options
from restride.pipeline.outputs import output_of
from restride.pipeline.run import Progress, Runner
from restride.pipeline.sinks import Into
from restride.pipeline.targets import Like, with_copies
from restride.remote.protocol.models import check_file_name
from restride.remote.transport.interface import Session
from restride.tensors.device import device_of
from restride.v1.pack_pb2 import Manifest


class Weights(dict[str, Any]):
    """One version's tensors by name. They stay valid after the version is deleted or its server stops."""

    def __init__(self, tensors: Any = (), version: int = 0, manifest: Manifest | None = None, name: str = "") -> None:
        super().__init__(tensors)
        self.name = name
        """The model's."""
        self.version = version
        """The version that they all belong to."""
        self.manifest = Manifest() if manifest is None else manifest
        """What was done to each tensor, why, and what was lost."""


@cache
def _register_with_jax() -> None:
    """JAX looks inside a dict, but not inside a subclass. This makes it take `Weights` for a plain dict."""
    from jax import tree_util

    tree_util.register_pytree_with_keys(
        Weights,
        lambda weights: (
            [(tree_util.DictKey(name), weights[name]) for name in sorted(weights)],
            tuple(sorted(weights)),
        ),
        lambda names, tensors: dict(zip(names, tensors, strict=True)),  # type: ignore[arg-type, return-value]
    )


def fetch(
    session: Session,
    name: str,
    version: int | str | None = None,
    device: Any = None,
    *,
    into: Any = None,
    have: int | str | None = None,
    framework: str | None = None,
    **options: Unpack[Options],
) -> Weights:
    """Gives what `convert` would make of a published model. The store converts it once, for all who ask alike.

    Args:
        name: The model.
        version: A number or a tag. The default is the newest.
        device: With no `recipe` or `preset`, picks the version's target for its type. Torch tensors also move to it.
        into: Existing tensors on any device, or a module, to write into. Floats are cast to their dtypes. Of a
            DTensor, only this rank's part is downloaded. An earlier result will do.
        have: The version that `into` holds, older or newer. Only the elements that differ are then downloaded, and
            all of them before the first is written. A tensor that is not as claimed comes whole.
        framework: "numpy" (the default), "torch", "jax" or "mlx".
        **options: `preset`, `recipe`, `dtype`, `overflow`, `dequantize`, `quantize`, `shard` and `like`. See `Options`.

    Returns:
        A dict of tensors with `.version` and `.manifest`. They are those of `into`, if it is given. Otherwise they
        are new, and writing to one changes no other reader's.

    Raises:
        restride.Error: The store lacks the version (`MODEL_NOT_FOUND`) or a target for the device (`NO_TARGET`), the
            recipe does not fit the model, or the result does not fit `like` or `into`. If `into` has been partly
            written, the message says so.

    Example:
        >>> import numpy as np, restride
        >>> client = restride.connect(store="models")
        >>> _ = client.publish("policy", {"fc.weight": np.ones((4, 3), np.float32), "fc.bias": np.ones(4, np.float32)})
        >>> weights = client.fetch("policy", preset="flax", dtype="float16")
        >>> weights.version, weights["fc.weight"].shape
        (1, (3, 4))
        >>> _ = client.publish("policy", {"fc.weight": np.ones((4, 3), np.float32), "fc.bias": np.zeros(4, np.float32)})
        >>> client.fetch("policy", preset="flax", dtype="float16", into=weights, have=weights.version).version
        2
    """
    checked = checked_options(options)
    destinations = None if into is None else Into(into)
    if destinations:
        if framework is not None:
            raise arguments.wrong_type("framework", framework, "left out with into, whose own tensors are the result")
        destinations.describe(checked.message)
    request = fetch_request(name, version, device, checked)
    if have is not None:
        if destinations is None:
            raise arguments.wrong_type("have", have, "left out without into, whose version it states")
        request.length_bytes = 0
    held, request.accepts_early = None if have is None else number_of(session, name, "have", have), have is None
    framework = "numpy" if framework is None else framework
    check_framework(framework, device := device if framework == "torch" else None)

    def use(form: Form) -> Weights:
        if destinations:
            tensors = _write(session, form, destinations, held)
        else:
            tensors = bundle_tensors(form.manifest, form.buckets(Runner(None, session.cancellation)), framework, device)
            tensors |= _copies(form.from_like(), framework, device)
        return Weights(tensors, form.header.version, form.manifest, name)

    with within_memory(name):
        weights = with_form(session, request, None if checked.like is None else Like(session, checked.like), use)
    if framework == "jax":
        _register_with_jax()
    if isinstance(into, Weights):
        into.name, into.version, into.manifest = name, weights.version, weights.manifest
    return weights


def _copies(tensors: Sequence[StoredTensor], framework: str, device: Any) -> dict[str, Any]:
    copies = {}
    for tensor in tensors:
        spec = tensor.spec.addressable()
        bits = tensor.open().read(None, np.empty(spec.shape, spec.dtype.carrier))
        copies[tensor.name] = to_framework(bits, spec.dtype, framework, device)
    return copies


def _write(session: Session, form: Form, into: Into, have: int | None) -> dict[str, Any]:
    conversion, entries = form.conversion(), form.manifest.tensors
    into.check_fits(form.manifest, form.title)
    into.check_mappings()
    for first, second in into.rivals(conversion.tensor_map):
        form.wait_for_digests()
        if entries[first].digest != entries[second].digest:
            raise into.differ(entries[first].name, entries[second].name)
    if have:
        update(session, form, into, have)
    else:
        into.write(Runner(None, session.cancellation), conversion, form.order)
    remember(into.tensors, form.manifest)
    return into.tensors


def pull(
    session: Session,
    name: str,
    output: str | os.PathLike[str],
    version: int | str | None = None,
    device: Any = None,
    *,
    config: ConfigArgument = None,
    alignment: int | None = None,
    format: str | None = None,
    max_bucket_size: int | None = None,
    max_file_size: int | None = None,
    dry_run: bool = False,
    progress: Progress | None = None,
    **options: Unpack[Options],
) -> tuple[int, Manifest]:
    """Writes what `prepare` would make of a published model. The store converts it, and memory stays bounded.

    Args:
        name: The model.
        output: As in `prepare`. A folder also gets the config and the model's other files.
        version: A number or a tag. The default is the newest.
        device: The device to record in the manifest. With no `recipe` or `preset`, it picks the version's target.
        config: As in `prepare`, in place of the config that was published.
        alignment: As in `prepare`.
        format: As in `prepare`.
        max_bucket_size: As in `prepare`.
        max_file_size: As in `prepare`.
        dry_run: Plans and checks, but converts and writes nothing.
        progress: Called with the bytes that are done and the bytes in all.
        **options: `preset`, `recipe`, `dtype`, `overflow`, `dequantize`, `quantize`, `shard` and `like`. See `Options`.

    Returns:
        The version, and the manifest.

    Raises:
        restride.Error: As in `fetch`, or the output cannot be written.

    Example:
        >>> import numpy as np, restride
        >>> client = restride.connect(store="models")
        >>> _ = client.publish("policy", {"w": np.ones(2, np.float32)})
        >>> version, manifest = client.pull("policy", "half.safetensors", dtype="float16")
        >>> restride.load("half.safetensors")
        {'w': array([1., 1.], dtype=float16)}
    """
    destination = output_of(
        output,
        format,
        alignment=alignment,
        max_bucket_size=max_bucket_size,
        max_file_size=max_file_size,
        dry_run=dry_run,
    )
    device = None if device is None else device_of(device)
    checked = checked_options(options, device=device, alignment=alignment, max_bucket_size=max_bucket_size)
    base = find_config(config) if isinstance(config, str | os.PathLike) else None
    if config is not None:
        checked.message.config_json = config_json(base.path if base else config)
    request = fetch_request(name, version, device, checked)
    request.dry_run, request.with_files = dry_run, destination.has_companions

    # Writing these formats gives the manifest its digests anew.
    request.accepts_early = destination.format_name in ("safetensors", "bundle", "folder") and not dry_run
    like = None if checked.like is None else Like(session, checked.like)

    def use(form: Form) -> tuple[int, Manifest]:
        manifest = Manifest()
        manifest.CopyFrom(form.manifest)
        conversion = form.conversion()
        if copied := form.from_like():
            conversion = with_copies(manifest, conversion, copied, checked.message.max_bucket_bytes)
        if device is not None:
            manifest.device_option = checked.message.device.SerializeToString()
        companions = _companions(form)
        if base and base.is_folder:
            file, sources = manifest.file, manifest.sources
            if destination.has_companions:
                companions = overlaid(companions, small_files(base.listing, file.config_json, sources).files())
            file.config_json = fitted(file.config_json, sources)
            if file.converted_config_json:
                file.converted_config_json = fitted(file.converted_config_json, sources)
        with error_context(form.title):
            check_copies_fit(manifest, form.header.recipe, companions)
            contents = destination.contents(manifest, form.header.recipe, companions, like.path if like else None)
            destination.check_loads(manifest, contents, has_foreign_config=bool(base and base.is_folder))
        if destination.path is not None:
            destination.check_replaceable(chain([checked.recipe_title, checked.like], config_files(config)))
            if dry_run:
                destination.check_dry_run()
            else:
                destination.write(Runner(None, session.cancellation), conversion, manifest, contents, progress)
        return form.header.version, manifest

    return with_form(session, request, like, use)


def _companions(form: Form) -> Files:
    files = form.header.files.contents
    names = (name for name in sorted(map(check_file_name, files)) if not is_main(name))
    return {name: partial(list, [files[name]]) for name in names}
