"""Named tensors in aligned buckets: the calls that pack and split them, and the `Pack` between."""

import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, cast

import numpy as np

from restride import arguments, limits
from restride.arrays import gate, operands
from restride.arrays.operands import Operand, Wrapping
from restride.arrays.pytorch import is_torch, to_torch, torch_view
from restride.arrays.trees import check_module, is_extra_state
from restride.errors import InputError, abridged, error_context, prefixed, sanitize, warn
from restride.manifest.read import StoredMap, read_pack, with_ties_of
from restride.manifest.write import plan_pack
from restride.mapping.windows import from_arrays, readable
from restride.pipeline.buckets import Buckets
from restride.pipeline.evidence import remember, remembered_labels, tensor_evidence
from restride.pipeline.memory import checked_source
from restride.pipeline.options import checked_options
from restride.pipeline.results import named_results
from restride.pipeline.run import Runner
from restride.pipeline.sinks import Into, apart_from, new_arrays
from restride.reasons import Reason
from restride.recipes.planner import inputs_of
from restride.remote.transport.interface import Session
from restride.tensors import dtypes
from restride.tensors.device import Device
from restride.tensors.dtypes import Array
from restride.tensors.spec import spec_of
from restride.tensors.tensor import has_labels, write_labels
from restride.tensors.ties import untied
from restride.tensors.views import as_bytes
from restride.v1.device_pb2 import DeviceOption
from restride.v1.pack_pb2 import Manifest, PackOptions, PlanPackRequest
from restride.v1.tensor_pb2 import Tensor

_CACHE_LINE_BYTES = 64
_LONGEST_CACHED_REQUEST_BYTES = 256 << 10
_SHOWN_NAMES = 5
_NO_OPTIONS = PackOptions(alignment_bytes=64, recipe={}).SerializeToString()


@dataclass(frozen=True, eq=False)
class Pack:
    """Named tensors in a few aligned buffers. `Client.pack` makes one, or you make it again from its two parts.

    Args:
        buckets: 1-D arrays, one dtype each. A bucket is a torch tensor if all its tensors were.
        manifest: Where each tensor lies, what was done to it, and why.

    Example:
        >>> import numpy as np, restride
        >>> client = restride.connect()
        >>> sent = client.pack({"w": np.ones(2)})
        >>> manifest = restride.Manifest.FromString(sent.manifest.SerializeToString())
        >>> client.split(restride.Pack(sent.buckets, manifest))
        {'w': array([1., 1.])}
    """

    buckets: Sequence[Any]
    manifest: Manifest = field(repr=False)
    _wrappings: Sequence[Wrapping] = field(default=(), repr=False)
    """How each tensor was given. Without these, `split` goes by the buckets and the manifest."""
    _options: bytes = field(default=b"", repr=False)
    """The options that it was made with, so that packing into it with the same ones needs no new plan."""

    def views(self) -> dict[str, Any]:
        """The tensors as they lie in the buckets, with their packed names, layouts and dtypes. Nothing is copied.

        The buckets may be torch tensors on any device, so a pack can move in a few transfers and be viewed there.

        Returns:
            Views by name: torch tensors of a torch bucket, and NumPy arrays of any other. Tied tensors are one view,
            and quantized ones are `Tensor`s.

        Raises:
            restride.InputError: The buckets do not fit the manifest.

        Example:
            >>> import numpy as np, restride
            >>> pack = restride.connect().pack({"a": np.zeros(2), "b": np.ones(1)}, alignment=8)
            >>> pack.views()["a"] += 5
            >>> pack.buckets
            [array([5., 5., 1.])]
        """
        layout = _buckets_of(self.manifest)
        given = arguments.items("buckets", self.buckets, "a list of tensors")
        buckets = [bucket if is_torch(bucket) else operands.as_array(bucket).array for bucket in given]
        _check_buckets(buckets, self.manifest)
        outputs = layout.stored.tensor_map.outputs

        def view(index: int) -> Any:
            (bucket, offset_bytes), spec = layout.places[index], outputs[index].spec.addressable()
            if is_torch(buckets[bucket]):
                return torch_view(buckets[bucket], offset_bytes, spec)
            return np.ndarray(spec.shape, spec.dtype.numpy, buckets[bucket].view(np.uint8), offset_bytes)

        tensors = named_results(layout.manifest, view)
        if layout.has_layouts:
            remember(tensors, layout.manifest)
        return tensors


def _buckets_of(manifest: object) -> Buckets:
    if not isinstance(manifest, Manifest):
        raise arguments.wrong_type("the manifest", manifest, "a restride.Manifest")
    return _read(manifest.SerializeToString(deterministic=True))


# A training loop comes back with the same few manifests at every step.
@lru_cache(8)
def _read(serialized: bytes) -> Buckets:
    manifest = Manifest.FromString(serialized)
    return Buckets(manifest, read_pack(manifest))


def _check_buckets(buckets: Sequence[Any], manifest: Manifest) -> None:
    """Each is a NumPy array or a torch tensor, and must hold its bucket's elements, or its bytes, side by side."""
    if len(buckets) != len(manifest.buckets):
        raise InputError(
            Reason.BUCKET_MISMATCH, f"there are {len(buckets)} buckets, but the manifest has {len(manifest.buckets)}."
        )
    for index, (bucket, expected) in enumerate(zip(buckets, manifest.buckets, strict=True)):
        found, dtype, shape = dtypes.as_dtype(bucket.dtype), dtypes.from_code(expected.dtype), tuple(bucket.shape)
        if is_torch(bucket):
            is_plain = bucket.is_contiguous() and not gate.is_copied_by_torch(bucket)
        else:
            is_plain = bucket.flags.c_contiguous and bucket.dtype.isnative
        # NumPy has no type for some of torch's, and holds their bits.
        is_typed = found in (dtype, dtypes.UINT8) or (not dtype.in_numpy and found.carrier == dtype.carrier)
        if not is_plain or not is_typed or shape != (expected.size_bytes // found.width_bytes,):
            raise InputError(
                Reason.BUCKET_MISMATCH,
                f"bucket {index} is {'' if is_plain else 'strided or byte-swapped '}{found.name} of shape {shape}, but "
                f"the manifest has contiguous {dtype.name} of shape ({expected.size_bytes // dtype.width_bytes},).",
            )


def pack(
    session: Session,
    named: Mapping[str, Any],
    *,
    alignment: int = 64,
    device: Device | DeviceOption | str | None = None,
    preset: str | None = None,
    recipe: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    max_bucket_size: int | None = None,
    out: Pack | None = None,
    dtype: Any = None,
    overflow: str | None = None,
    module: Any = None,
) -> Pack:
    """Packs tensors into one aligned bucket per dtype, and changes their layouts in the same pass.

    Args:
        named: A mapping, or pairs of a name and a tensor. Tied tensors are stored once.
        alignment: Each tensor starts on a multiple of this many bytes. It must be a power of two.
        device: The device that the pack is meant for. The manifest records it, and nothing is moved.
        preset: The target whose layouts the tensors get, such as "flax".
        recipe: Your own rules, as the path of a TOML file or as a dict.
        max_bucket_size: A new bucket begins before one outgrows this many bytes.
        out: An earlier pack of tensors with the same names, shapes and dtypes, to fill again.
        dtype: The float type that the floats are cast to, such as "bfloat16". Quantized layers stay as they are.
        overflow: What a finite value that `dtype` cannot hold becomes: "refuse" (the default), "saturate" or "ieee".
        module: A `torch.nn.Module` whose layers' classes decide the tensors' roles, ahead of their names.

    Returns:
        `out`, or else a new `Pack`: the buckets, and a manifest of where each tensor lies.

    Raises:
        restride.InputError: A tensor cannot be read, the recipe does not fit the tensors, a role is undecided
            (`ROLE_UNDECIDED`), or `out` does not fit.

    Example:
        >>> import numpy as np, restride
        >>> pack = restride.connect().pack({"a": np.ones(1), "b": np.full(2, 5.0)}, alignment=16)
        >>> pack.buckets
        [array([1., 0., 5., 5.])]
    """
    options = checked_options(
        {"preset": preset, "recipe": recipe, "dtype": dtype, "overflow": overflow},
        device=device,
        alignment=alignment,
        max_bucket_size=max_bucket_size,
    ).message
    check_module(module)
    (pairs, left_out), stated = _pairs(named), options.SerializeToString(deterministic=True)
    request = PlanPackRequest(options=options)
    taken = _describe(pairs if out is None else _in_order_of(out, pairs), request)
    if any(operand.array.shape == (0,) for operand in taken):
        for refusal in checked_source(dict(pairs)).without_data.values():
            raise refusal
    if options.recipe.rules:
        _check_known_layouts(request, remembered_labels(pairs))
    if options.recipe.preset:
        request.options.evidence.CopyFrom(tensor_evidence(pairs, module))
    arrays = [readable(operand.array) for operand in taken]
    if out is not None:
        return _pack_into(session, request, arrays, out, is_planned=stated in (_NO_OPTIONS, out._options))

    layout, warnings = _plan(request)
    for warning in warnings:
        warn(warning)
    tensor_map, engine = layout.stored.tensor_map, session.engine()
    alignment_bytes = max(options.alignment_bytes, _CACHE_LINE_BYTES)
    memory = [engine.allocate(bucket.size_bytes, alignment_bytes) for bucket in layout.manifest.buckets]
    Runner(engine, session.cancellation).fill(from_arrays(tensor_map, arrays), layout.sink(memory))

    wrappings = [operand.wrapping for operand in taken]
    in_numpy = {bucket for source, bucket in layout.buckets_of_sources if Wrapping.TORCH not in wrappings[source]}
    buckets = []
    for index, (data, bucket) in enumerate(zip(memory, layout.manifest.buckets, strict=True)):
        element = dtypes.from_code(bucket.dtype)
        buckets.append(data.view(element.numpy) if index in in_numpy else to_torch(data.view(element.carrier), element))
    manifest = Manifest()
    manifest.CopyFrom(layout.manifest)
    if left_out:
        manifest.file.left_out.extend(left_out)
    return Pack(buckets, manifest, wrappings, stated)


def split(session: Session, pack: Pack, *, out: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Undoes `pack`: copies each tensor out of the buckets, in the layout that it was given in.

    Args:
        pack: What `pack` returned, or a `Pack` of its buckets and its manifest.
        out: Tensors to write into, by name. Of names that are tied in the pack, one is enough.

    Returns:
        `out`, or else new tensors in the order and form that they were given in. Those that share a span come back
        tied.

    Raises:
        restride.InputError: The buckets or `out` do not fit the manifest, or the pack lost something.

    Example:
        >>> import numpy as np, restride
        >>> client, weights = restride.connect(), {"w": np.zeros(2)}
        >>> client.split(client.pack({"w": np.ones(2)}), out=weights)
        {'w': array([1., 1.])}
    """
    if not isinstance(pack, Pack) or not isinstance(pack.manifest, Manifest):
        raise arguments.wrong_type("pack", pack, "a restride.Pack")
    layout, taken = _buckets_of(pack.manifest), []
    for index, bucket in enumerate(arguments.items("buckets", pack.buckets, "a list of tensors")):
        with error_context(f"bucket {index}"):
            taken.append(operands.as_array(bucket))
    arrays = [np.asarray(operand.array, operand.array.dtype.newbyteorder("="), order="C") for operand in taken]
    _check_buckets(arrays, layout.manifest)
    buckets, runner = [as_bytes(array) for array in arrays], Runner(session.engine(), session.cancellation)
    if out is not None:
        _split_into(runner, layout, buckets, out)
        return cast(dict[str, Any], out)

    conversion = layout.undoing(buckets)
    ties, sources, wrappings = layout.ties_of_sources, layout.manifest.sources, pack._wrappings
    if len(wrappings) != len(sources):
        homes = dict(layout.buckets_of_sources)
        wrappings = [
            (taken[homes[index]].wrapping & Wrapping.TORCH)
            | (Wrapping.LABELLED if has_labels(source.tensor) else Wrapping.NUMPY)
            for index, source in enumerate(sources)
        ]
    outputs = conversion.tensor_map.outputs
    made = {
        index: array.view(outputs[index].spec.dtype.numpy)
        for index, array in new_arrays(runner, conversion, untied(ties)).items()
    }
    results: dict[str, Any] = {}
    for index, (source, tied_to, wrapping) in enumerate(zip(sources, ties, wrappings, strict=True)):
        if tied_to != index and wrapping == wrappings[tied_to] == Wrapping.TORCH:
            results[source.name] = results[sources[tied_to].name]
        else:
            results[source.name] = operands.wrap_result(made[tied_to], source.tensor, wrapping)
    return results


def _pairs(named: Any) -> tuple[list[tuple[Any, Any]], list[str]]:
    """The named tensors, and the names of a state dict's other entries."""
    expected = "a mapping from names to tensors, such as a module's state_dict()"
    pairs = list(named.items()) if isinstance(named, Mapping) else arguments.items("named", named, expected)
    limits.TENSORS.check(len(pairs))
    if not (isinstance(named, Mapping) or all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs)):
        raise InputError(
            Reason.INVALID_ARGUMENT, f"named is a {sanitize(type(named).__name__)}, but it must be {expected}."
        )
    left_out = [name for name, value in pairs if is_extra_state(name, value)]
    if left_out:
        pairs = [(name, value) for name, value in pairs if not is_extra_state(name, value)]
    return pairs, [arguments.text("a name", name) for name in left_out]


def _check_known_layouts(request: PlanPackRequest, labels: Mapping[str, Mapping[str, Any]]) -> None:
    """The pack itself is planned without these labels, since `split` would give back a `Tensor` for each."""
    if labels:
        labelled = PlanPackRequest()
        labelled.CopyFrom(request)
        for named in labelled.tensors:
            named.tensor.MergeFrom(Tensor(**labels.get(named.name, {})))
        try:
            _plan(labelled)
        except InputError as error:
            # Any other refusal may be for want of the evidence, which is added later.
            if error.reason == Reason.LAYOUT_MISMATCH:
                raise


def _describe(pairs: Sequence[tuple[Any, Any]], request: PlanPackRequest) -> list[Operand]:
    firsts: dict[Hashable, str] = {}
    taken = []
    for name, value in pairs:
        named = request.tensors.add(name=arguments.text("a tensor's name", name))
        try:
            taken.append(operand := operands.as_array(value))
            tensor = named.tensor
            tensor.dtype, tensor.shape[:] = operand.dtype.code, operand.array.shape
            if operand.labels is not None:
                write_labels(operand.labels, tensor)
        except InputError as error:
            raise prefixed(name, error) from None
        if (first := firsts.setdefault(gate.tie_key(value, operand.array), name)) != name:
            named.tied_to = first
    return taken


def _plan(request: PlanPackRequest) -> tuple[Buckets, Sequence[str]]:
    """A training loop asks for the same few plans at every step."""
    serialized = request.SerializeToString(deterministic=True)
    is_short = len(serialized) <= _LONGEST_CACHED_REQUEST_BYTES
    return (_remembered_plan if is_short else _remembered_plan.__wrapped__)(serialized)


@lru_cache(8)
def _remembered_plan(serialized: bytes) -> tuple[Buckets, Sequence[str]]:
    request = PlanPackRequest.FromString(serialized)
    tensor_map, manifest, warnings, *_ = plan_pack(list(request.tensors), request.options)
    return Buckets(manifest, StoredMap(tensor_map, tensor_map.ties())), warnings


def _in_order_of(out: object, pairs: Sequence[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    """The named tensors in the order that an earlier pack was made from."""
    if not isinstance(out, Pack):
        raise arguments.wrong_type("out", out, "an earlier restride.Pack")
    positions = {source.name: index for index, source in enumerate(_buckets_of(out.manifest).stored.tensor_map.inputs)}
    names = dict.fromkeys(arguments.text("a tensor's name", name) for name, _ in pairs)
    _check_names("the tensors", [name for name in positions if name not in names], names, positions)
    if len(pairs) > len(names):
        raise InputError(Reason.DUPLICATE_NAME, "two of the tensors have one name.")
    return sorted(pairs, key=lambda pair: positions[pair[0]])


def _pack_into(
    session: Session, request: PlanPackRequest, sources: Sequence[Array], out: Pack, *, is_planned: bool
) -> Pack:
    """Packs as the manifest of `out` says. Options that it was not planned with must lead to the same bytes."""
    layout = _buckets_of(out.manifest)
    for named, source in zip(request.tensors, layout.manifest.sources, strict=True):
        if named.tensor != source.tensor:
            with error_context(named.name):
                _check_unchanged(named.tensor, source.tensor)
    if not is_planned and _bytes_of(_plan(request)[0]) != _bytes_of(layout):
        raise InputError(
            Reason.TARGET_MISMATCH,
            "these options would make another pack than out. Leave them out, to pack the way that out was packed.",
        )
    has_same_ties = [named.tied_to for named in request.tensors] == layout.tied_names
    tensor_map = layout.stored.tensor_map if has_same_ties else with_ties_of(inputs_of(request.tensors), layout.stored)
    given = arguments.items("buckets", out.buckets, "a list of tensors")
    arrays = [operands.writable(bucket).array for bucket in given]
    _check_buckets([own if is_torch(own) else array for own, array in zip(given, arrays, strict=True)], layout.manifest)
    conversion = from_arrays(tensor_map, apart_from(arrays, sources))
    runner = Runner(session.engine(), session.cancellation)
    runner.check_inputs(conversion)
    for bucket in given:
        operands.mark_written(bucket)
    runner.fill(conversion, layout.sink([as_bytes(array) for array in arrays]))
    return out


def _split_into(runner: Runner, layout: Buckets, buckets: Sequence[Array], out: object) -> None:
    """Of the names that are tied in the pack, `out` needs only one."""
    if not isinstance(out, Mapping):
        raise arguments.wrong_type("out", out, "a mapping from names to tensors, such as a module's state_dict()")
    specs, ties = layout.source_specs, layout.ties_of_sources
    if out.keys() != specs.keys():
        out = {name: value for name, value in out.items() if not is_extra_state(name, value)}
        present = {tied_to for name, tied_to in zip(specs, ties, strict=True) if name in out}
        missing = [name for name, tied_to in zip(specs, ties, strict=True) if tied_to not in present]
        _check_names("out", missing, out, specs)
    into = Into(out, "out")
    for name in out:
        if name not in into.target:
            raise prefixed(name, arguments.wrong_type("this entry of out", out[name], "a tensor"))
        (shape, _, dtype), spec = into.target[name], specs[name]
        if shape != spec.shape:
            fault = f"out has shape {shape}, but the tensor {spec.shape}."
            raise prefixed(name, InputError(Reason.TARGET_MISMATCH, fault))
        if dtype and dtype is not spec.dtype:
            fault = f"out is {dtype.name}, but the tensor is {spec.dtype.name}."
            raise prefixed(name, InputError(Reason.DTYPE_MISMATCH, fault))
    into.check_scales((source.name, source.tensor) for source in layout.manifest.sources)
    into.write_checked(runner, layout.undoing(into.apart_from(buckets)), ties)


def _check_names(subject: str, missing: Sequence[str], given: Mapping[Any, Any], packed: Mapping[str, Any]) -> None:
    faults = []
    for kind, names in ("Missing", missing), ("Not in the pack", [name for name in given if name not in packed]):
        if names:
            faults.append(f"{kind}: {', '.join(map(sanitize, abridged(names, _SHOWN_NAMES)))}.")
    if faults:
        raise InputError(Reason.TARGET_MISMATCH, f"{subject} and the pack must have the same names. {' '.join(faults)}")


def _check_unchanged(given: Tensor, packed: Tensor) -> None:
    """The manifest stays as it is, so all that it says of a tensor must still be true."""
    if (found := spec_of(given)) != (expected := spec_of(packed)):
        fault = (
            f"it is {found.dtype.name} of shape {found.shape}, but out was packed from {expected.dtype.name} of "
            f"shape {expected.shape}"
        )
    elif given.quantization != packed.quantization or (given.layout and given.layout != packed.layout):
        fault = "its quantization or layout differs from the one that out was packed with"
    else:
        return
    raise InputError(Reason.TARGET_MISMATCH, f"{fault}. Make a new pack.")


def _bytes_of(layout: Buckets) -> object:
    """What a manifest says of its buckets' bytes, without the reasons."""
    manifest, tensor_map = layout.manifest, layout.stored.tensor_map
    return list(tensor_map.outputs), layout.places, list(manifest.buckets), manifest.device_option, tensor_map.overflow
