"""The `out` of `pack` and of `split`: checks that it fits, and writes into it with no copy where that is safe."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from restride import arguments
from restride.api.pack import Pack, check_buckets, read_manifest
from restride.arrays import operands
from restride.arrays.pytorch import is_torch
from restride.errors import InputError, error_context, sanitize
from restride.manifest.maps import stored_spec
from restride.mapping.tensor_map import Input
from restride.reasons import Reason
from restride.remote.protocol.operations import PACK, PLAN_PACK, SPLIT, Operation
from restride.remote.transport.interface import Session
from restride.tensors import views
from restride.tensors.dtypes import Array
from restride.tensors.spec import spec_of
from restride.v1.pack_pb2 import Manifest, PackOptions, PackRequest, PlanPackRequest, SplitRequest
from restride.v1.tensor_pb2 import Tensor

_SHOWN_NAMES = 5
_NO_OPTIONS = PackOptions(alignment_bytes=64, recipe={}).SerializeToString()


def in_order_of(out: object, pairs: Sequence[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    """The named tensors in the order that an earlier pack was made from."""
    if not isinstance(out, Pack):
        raise arguments.wrong_type("out", out, "an earlier restride.Pack")
    positions = {source.name: index for index, source in enumerate(read_manifest(out.manifest).tensor_map.inputs)}
    names = dict.fromkeys(arguments.text("a tensor's name", name) for name, _ in pairs)
    _check_names("the tensors", [name for name in positions if name not in names], names, positions)
    if len(pairs) > len(names):
        raise InputError(Reason.DUPLICATE_NAME, "two of the tensors have one name.")
    return sorted(pairs, key=lambda pair: positions[pair[0]])


def pack_into(session: Session, request: PackRequest, arrays: Sequence[Array], out: Pack, options: bytes) -> Pack:
    """Packs as the manifest of `out` says. If the caller stated options, they must lead to the same manifest."""
    for named, source in zip(request.tensors, read_manifest(out.manifest).tensor_map.inputs, strict=True):
        _check_unchanged(named.tensor, source)
    if options not in (_NO_OPTIONS, out._options):
        planned = session.invoke(PLAN_PACK, PlanPackRequest(tensors=request.tensors, options=request.options))[0]
        if _layout_of(planned.manifest) != _layout_of(out.manifest):
            raise InputError(
                Reason.TARGET_MISMATCH,
                "these options would make another pack than out. Leave them out, to pack the way that out was packed.",
            )
    request.ClearField("options")
    request.manifest.CopyFrom(out.manifest)
    given = arguments.items("buckets", out.buckets, "a list of tensors")
    buckets = [operands.writable(bucket).array for bucket in given]
    check_buckets([each if is_torch(each) else array for each, array in zip(given, buckets, strict=True)], out.manifest)
    for bucket in given:
        operands.mark_written(bucket)
    _invoke_into(session, PACK, request, arrays, [[bucket] for bucket in buckets])
    return out


def split_into(session: Session, request: SplitRequest, arrays: Sequence[Array], out: object) -> None:
    """Of the names that are tied in the pack, `out` needs only one."""
    if not isinstance(out, Mapping):
        raise arguments.wrong_type("out", out, "a mapping from names to tensors, such as a module's state_dict()")
    stored = read_manifest(request.manifest)
    sources, owners = stored.tensor_map.inputs, stored.source_owners
    present = {owner for source, owner in zip(sources, owners, strict=True) if source.name in out}
    missing = [source.name for source, owner in zip(sources, owners, strict=True) if owner not in present]
    _check_names("out", missing, out, {source.name: None for source in sources})
    destinations: list[list[Array]] = [[] for _ in sources]
    for source, owner in zip(sources, owners, strict=True):
        if source.name in out:
            with error_context(source.name):
                destinations[owner].append(_destination(out[source.name], source))
    for value in out.values():
        operands.mark_written(value)
    _invoke_into(session, SPLIT, request, arrays, destinations)


def _check_names(subject: str, missing: Sequence[str], given: Mapping[Any, Any], packed: Mapping[str, Any]) -> None:
    faults = []
    for kind, names in ("Missing", missing), ("Not in the pack", [name for name in given if name not in packed]):
        if names:
            more = f" and {len(names) - _SHOWN_NAMES} more" if len(names) > _SHOWN_NAMES else ""
            faults.append(f"{kind}: {', '.join(map(sanitize, names[:_SHOWN_NAMES]))}{more}.")
    if faults:
        raise InputError(Reason.TARGET_MISMATCH, f"{subject} and the pack must have the same names. {' '.join(faults)}")


def _check_unchanged(given: Tensor, source: Input) -> None:
    """The manifest stays as it is, so all that it says of a tensor must still be true."""
    labels = source.labels or Tensor()
    if (given.dtype, tuple(given.shape)) != (source.spec.dtype.code, source.spec.shape):
        found = spec_of(given)
        fault = (
            f"it is {found.dtype.name} of shape {found.shape}, but out was packed from {source.spec.dtype.name} of "
            f"shape {source.spec.shape}"
        )
    elif given.quantization != labels.quantization or (given.layout and given.layout != labels.layout):
        fault = "its quantization or layout differs from the one that out was packed with"
    else:
        return
    raise InputError(Reason.TARGET_MISMATCH, f"{sanitize(source.name)}: {fault}. Make a new pack.")


def _layout_of(manifest: Manifest) -> object:
    """What a manifest says of its buckets' bytes, without the reasons."""
    stored = read_manifest(manifest).tensor_map
    entries = [
        (entry.name, entry.bucket, entry.offset_bytes, stored_spec(entry), output.parts)
        for entry, output in zip(manifest.tensors, stored.outputs, strict=True)
    ]
    return entries, list(manifest.buckets), manifest.device_option, stored.overflow


def _destination(value: Any, source: Input) -> Array:
    operand, spec = operands.writable(value), source.spec.addressable()
    if operand.array.shape != spec.shape:
        raise InputError(Reason.TARGET_MISMATCH, f"out has shape {operand.array.shape}, but the tensor {spec.shape}.")
    if operand.dtype is not spec.dtype:
        raise InputError(Reason.DTYPE_MISMATCH, f"out is {operand.dtype.name}, but the tensor is {spec.dtype.name}.")
    return operand.array


def _invoke_into(
    session: Session,
    operation: Operation[Any, Any],
    request: Any,
    inputs: Sequence[Array],
    destinations: Sequence[Sequence[Array]],
) -> None:
    """Fills each output's destinations. The first is written in place if it is contiguous and overlaps nothing."""
    firsts = [arrays[0] if arrays else np.empty(0, np.uint8) for arrays in destinations]
    outputs = [
        first
        if first.flags.c_contiguous and first.dtype.isnative and not is_shared
        else np.ndarray(first.shape, first.dtype.newbyteorder("="), session.transport.allocate(first.nbytes))
        for first, is_shared in zip(firsts, _overlapping([*firsts, *inputs]), strict=False)
    ]
    session.invoke(operation, request, inputs, outputs)
    for output, arrays in zip(outputs, destinations, strict=True):
        for array in arrays:
            if array is not output:
                # NumPy skips this for a tied tensor that is the same memory.
                np.copyto(array, output, casting="equiv")


def _overlapping(arrays: Sequence[Array]) -> list[bool]:
    """For each array, whether the memory that it spans meets another's."""
    spans = []
    for index, array in enumerate(arrays):
        if array.size:
            begin, end = views.byte_extent(array.shape, array.strides, array.itemsize)
            address = array.__array_interface__["data"][0]
            spans.append((address + begin, address + end, index))
    overlaps, furthest_end, furthest = [False] * len(arrays), 0, 0
    for begin, end, index in sorted(spans):
        if begin < furthest_end:
            overlaps[index] = overlaps[furthest] = True
        if end > furthest_end:
            furthest_end, furthest = end, index
    return overlaps
