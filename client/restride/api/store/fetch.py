"""Fetches one form of a version into memory."""

from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np

from restride import arguments
from restride.api.load import bundle_tensors
from restride.api.store.form import Form, fetch_request, open_form
from restride.api.store.weights import Weights, register_with_jax
from restride.arrays.frameworks import check_framework
from restride.errors import InputError, sanitize
from restride.formats.source import within_memory
from restride.manifest.maps import stored_spec
from restride.mapping import windows
from restride.mapping.boxes import run
from restride.pipeline.applying import as_bytes
from restride.pipeline.options import pack_options
from restride.pipeline.sinks import Into
from restride.pipeline.targets import open_target
from restride.reasons import Reason
from restride.recipes.parse import RecipeArgument
from restride.remote.transport.interface import Session
from restride.tensors.dtypes import Array
from restride.tensors.spec import TensorSpec

_SLAB_BYTES = 8 << 20


def fetch(
    session: Session,
    name: str,
    version: int | None = None,
    device: Any = None,
    *,
    preset: str | None = None,
    recipe: RecipeArgument = None,
    dtype: Any = None,
    overflow: str | None = None,
    shard: tuple[int, int] | None = None,
    like: Any = None,
    into: Any = None,
    framework: str | None = None,
) -> Weights:
    """Gives what `convert` would make of a published model. The store converts it once, for all who ask alike.

    Args:
        name: The model.
        version: The default is the newest.
        device: With no `recipe` or `preset`, picks the version's target for its type. Torch tensors also move to it.
        preset: The layouts of a target, such as "mlx" or "flax".
        recipe: A TOML file, the name of a shipped recipe, or a dict.
        dtype: Casts the floats of 16 bits and more, in place of the recipe's `dtype`.
        overflow: What a cast does with a value that is too large: "refuse" (the default), "saturate" or "ieee".
        shard: `(rank, world)`, for that rank's share.
        like: A model, in any form that `convert` takes, whose names and shapes the result must have.
        into: Existing tensors on any device, or a module, to write into. Floats are cast to their dtypes.
        framework: "numpy" (the default), "torch", "jax" or "mlx".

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
    """
    options = pack_options(session, preset=preset, recipe=recipe, dtype=dtype, overflow=overflow, shard=shard)
    destinations = None if into is None else Into(into)
    if destinations:
        if framework is not None:
            raise arguments.wrong_type("framework", framework, "left out with into, whose own tensors are the result")
        destinations.describe(options)
    request = fetch_request(name, version, device, options, preset is not None or recipe is not None)
    framework = "numpy" if framework is None else framework
    check_framework(framework, device := device if framework == "torch" else None)
    expected = None if like is None else open_target(session, like)
    with within_memory(name), open_form(session, request) as form:
        if expected is not None:
            form.check_fits(expected, "like")
        if destinations:
            form.check_fits(destinations.target, "into")
            destinations.check_quantization(form.manifest)
            _write(form, destinations)
            tensors = destinations.results(form.manifest)
        else:
            tensors = bundle_tensors(form.manifest, form.placement, form.data(), framework, device)
    if framework == "jax":
        register_with_jax()
    return Weights(tensors, form.header.version, form.manifest)


def _write(form: Form, into: Into) -> None:
    entries, firsts = form.manifest.tensors, dict[Hashable, int]()
    for index, entry in enumerate(entries):
        first = entries[firsts.setdefault(into.target[entry.name].storage, index)]
        if first.digest != entry.digest:
            raise InputError(
                Reason.REPLICAS_DIFFER,
                f"{sanitize(first.name)} and {sanitize(entry.name)} are tied in into, but their new values differ. "
                "Untie them, or drop one with a rule.",
            )
    written = set(firsts.values())
    with into.writing():
        for tied in form.spans():
            match [into.data[entries[index].name] for index in tied if index in written]:
                case [np.ndarray() as only] if only.flags.c_contiguous:
                    form.read_into(tied[0], as_bytes(only))
                case [_, *_] as targets:
                    for begin, slab in _slabs(form.parts(tied[0]), stored_spec(entries[tied[0]]).addressable()):
                        for target in targets:
                            for window, view in windows.paired(target, run(begin, 0, len(slab)), slab):
                                windows.write(target, window, view)


def _slabs(parts: Iterable[memoryview], spec: TensorSpec) -> Iterator[tuple[int, Array]]:
    """Gathers bytes that are cut anywhere into runs of whole elements, each with the index of its first."""
    slab, begin, filled_bytes = np.empty(min(spec.size_bytes, _SLAB_BYTES), np.uint8), 0, 0
    for part in parts:
        while part:
            taken, part = part[: len(slab) - filled_bytes], part[len(slab) - filled_bytes :]
            slab.data[filled_bytes : filled_bytes + len(taken)] = taken
            filled_bytes += len(taken)
            if filled_bytes == min(len(slab), spec.size_bytes - begin * spec.dtype.width_bytes):
                yield begin, slab[:filled_bytes].view(spec.dtype.carrier)
                begin, filled_bytes = begin + filled_bytes // spec.dtype.width_bytes, 0
