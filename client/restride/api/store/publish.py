"""Publishes a model as a new version."""

import os
import secrets
from collections.abc import Generator, Iterator, Mapping
from contextvars import copy_context
from typing import Any

import numpy as np

from restride import arguments, limits
from restride.api.store.checks import at_least, device_of
from restride.errors import InputError, error_context, sanitize
from restride.formats.companions import TEMPLATES_FOLDER, companions
from restride.formats.locate import list_files
from restride.formats.source import Source, within_memory
from restride.io.memory_map import read_chunks, reading
from restride.io.watching import check_sources, forget_sources, watching_sources
from restride.mapping import windows
from restride.mapping.boxes import run
from restride.pipeline.applying import as_bytes
from restride.pipeline.evidence import describe_source
from restride.pipeline.open import ConfigArgument, GivenModel, open_given
from restride.pipeline.planning import describe_file, named_tensors
from restride.pipeline.writing import Progress
from restride.reasons import Reason
from restride.recipes.parse import RecipeArgument, load_recipe
from restride.remote.protocol.models import check_file_name, check_name
from restride.remote.transport.interface import Session
from restride.tensors.dtypes import Array, DType
from restride.tensors.spec import checked_spec
from restride.v1.model_pb2 import ModelFiles, PublishHeader, Target
from restride.v1.pack_pb2 import PackOptions
from restride.v1.recipe_pb2 import Recipe

_SLAB_BYTES = 8 << 20


def publish(
    session: Session,
    name: str,
    source: Any,
    config: ConfigArgument = None,
    module: Any = None,
    targets: Mapping[Any, RecipeArgument] | None = None,
    keep: int | None = None,
    *,
    key: str | None = None,
    progress: Progress | None = None,
) -> int:
    """Stores a model as a new version, which appears whole or not at all. Its tensors must not change meanwhile.

    Args:
        name: Up to 128 ASCII letters, digits, "-", "_" and ".", starting with a letter or a digit.
        source: Anything that `convert` takes. The tokenizer and the like are stored too, if they lie beside a file.
        config: A dict or a path, in place of the model's config.json.
        module: A `torch.nn.Module` on any device, whose layers' classes decide roles.
        targets: From a type of device, such as "cuda", to the recipe that such a reader gets by default.
        keep: Afterwards, deletes all but this many of the newest versions.
        key: The entry of a PyTorch checkpoint that holds the model.
        progress: Called with the bytes that are sent and the bytes in all, perhaps from another thread.

    Returns:
        The new version: 1, 2, 3 and so on for each name.

    Raises:
        restride.Error: There is no store (`NO_STORE`) or it cannot be written, the source cannot be read, or a target
            does not fit it.

    Example:
        >>> import numpy as np, restride
        >>> client = restride.connect(store="models")
        >>> client.publish("policy", {"w": np.ones(4, np.float32)}, targets={"cuda": {"dtype": "float16"}})
        1
        >>> client.fetch("policy", device="cuda:0")["w"].dtype
        dtype('float16')
    """
    header = PublishHeader(name=check_name(name), publish_id=secrets.token_hex(16), targets=_targets(targets))
    header.keep = 0 if keep is None else at_least(1, "keep", keep)
    models = session.transport.models()
    with within_memory(source if isinstance(source, str | os.PathLike) else "the model"), watching_sources():
        model = open_given(session, source, config=config, module=module, key=key, with_companions=True)
        if keep and not model.source.tensors:
            raise InputError(
                Reason.INVALID_ARGUMENT, "the model has no tensors, and keep would delete real versions for it."
            )
        header.tensors.extend(named_tensors(model.source))
        describe_file(model.source, header.file)
        _attach(model, header.files)
        # The bytes may be read in another thread, and which files are watched is known only in this one.
        context = copy_context()

        def data() -> Generator[memoryview, None, None]:
            yield from _bytes_of(session, model.source, progress)
            context.run(check_sources)

        version = models.publish(session, header, data)
        # The version is made, whatever has happened to the source since it was read.
        forget_sources()
    return version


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


def _attach(model: GivenModel, files: ModelFiles) -> None:
    # Evidence is gathered only for a preset, and a reader may ask for any.
    options = PackOptions(recipe=Recipe(preset="any"))
    model.describe(options)
    describe_source(model.source, options)
    if options.evidence.ByteSize():
        files.evidence.CopyFrom(options.evidence)
    if model.path:
        folder, total_bytes = model.path if model.path.is_dir() else model.path.parent, 0
        for name in companions(list_files(folder, TEMPLATES_FOLDER)):
            with reading(folder / name):
                limits.HEADER_BYTES.check(total_bytes := total_bytes + (folder / name).stat().st_size)
            files.contents[check_file_name(name)] = b"".join(read_chunks(folder / name))


def _bytes_of(session: Session, source: Source, progress: Progress | None) -> Iterator[memoryview]:
    untied = [each for each in source.tensors if each.tied_to is None]
    specs = [checked_spec(each.dtype, each.shape, each.packed_bits).addressable() for each in untied]
    done_bytes, total_bytes = 0, sum(spec.size_bytes for spec in specs)
    for tensor, spec in zip(untied, specs, strict=True):
        for slab in _slabs(tensor.data(), spec.dtype, spec.length) if spec.length else ():
            session.check()
            yield as_bytes(slab).data
            done_bytes += slab.nbytes
            if progress:
                progress(done_bytes, total_bytes)


def _slabs(data: windows.Data, dtype: DType, length: int) -> Iterator[Array]:
    """The elements in C order. Those of a strided tensor, or of one on a device, are copied a slab at a time."""
    most = _SLAB_BYTES // dtype.width_bytes
    for begin in range(0, length, most):
        if isinstance(data, np.ndarray) and data.flags.c_contiguous:
            yield data.reshape(-1)[begin : begin + most]
            continue
        slab = np.empty(min(most, length - begin), dtype.carrier)
        for window, view in windows.paired(data, run(begin, 0, len(slab)), slab):
            np.copyto(view, windows.read(data, window).view(dtype.carrier))
        yield slab
