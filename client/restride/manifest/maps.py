"""The manifest: a tensor map's stored form, with the place of each output in a bucket.

Version 1 describes each output as one layout change of one input. Version 2 lists the inputs, and each output's parts.
A map is written as version 1 wherever that can express it, so that older readers can open it.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from restride.errors import InputError, prefixed
from restride.manifest import placement
from restride.manifest.parts import PartWriter, read_parts, read_regions
from restride.mapping.tensor_map import Input, Output, TensorMap, bounded, whole
from restride.mapping.validate import inconsistent, losses, padding_of, validate
from restride.reasons import Reason
from restride.recipes.changes import ChangePlanner
from restride.tensors import dtypes
from restride.tensors.spec import TensorSpec, checked_spec, copy_description, spec_of
from restride.v1.pack_pb2 import Manifest, ManifestEntry
from restride.v1.tensor_pb2 import Tensor

FORMAT_VERSION = 2
"""The newest version of the manifest, in memory and in a file."""


class StoredMap(NamedTuple):
    tensor_map: TensorMap
    owners: Sequence[int]
    """For each output, the first that has its span: itself, unless they are tied."""


def check_format_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise InputError(
            Reason.NEWER_FORMAT,
            f"the manifest has format version {version}, and this Restride reads up to {FORMAT_VERSION}. Upgrade it.",
        )


def stored_spec(entry: ManifestEntry) -> TensorSpec:
    """The tensor as its bucket holds it."""
    described = entry if entry.dtype else entry.source
    return checked_spec(dtypes.from_code(described.dtype), tuple(entry.shape[:]), described.packed_bits)


def stored_layout(entry: ManifestEntry) -> str:
    return entry.layout or entry.transform.target_layout or entry.source.layout


def storage_of(entry: ManifestEntry) -> Hashable:
    """Equal for entries that are tied in the pack: they were tied when given, were changed alike, and share a span."""
    owner = entry.tied_to if entry.HasField("tied_to") else entry.name
    return owner, entry.bucket, entry.offset_bytes, *entry.shape[:]


def source_name(entry: ManifestEntry) -> str:
    """In version 1, the name that the tensor was given under."""
    return entry.source_name if entry.HasField("source_name") else entry.name


def sources_of(manifest: Manifest) -> list[list[int]]:
    """For each entry, the indices of the tensors that it was made of."""
    if manifest.format_version < 2:
        return [[index] for index in range(len(manifest.tensors))]
    return [list(dict.fromkeys(p.source for p in entry.parts if p.HasField("source"))) for entry in manifest.tensors]


def to_manifest(tensor_map: TensorMap, alignment_bytes: int = 64, max_bucket_bytes: int = 0) -> Manifest:
    """Stores the map, and places its outputs in aligned buckets. Outputs that have the same content share a span."""
    manifest, owners = Manifest(alignment_bytes=alignment_bytes), tensor_map.owners()
    for output in tensor_map.outputs:
        manifest.tensors.add(
            name=output.name,
            shape=output.spec.shape,
            transform=output.change and output.change.message(),
            quantization=output.quantization,
            role=output.role,
            reason=output.reason,
            size_bytes=output.spec.size_bytes,
        )
    if _fits_version_1(tensor_map):
        _write_version_1(tensor_map, manifest)
    else:
        _write_version_2(tensor_map, owners, manifest)
    placement.place(manifest, tensor_map.outputs, owners, max_bucket_bytes)
    return manifest


def from_manifest(manifest: Manifest) -> StoredMap:
    """The map that a manifest stores. Every reader of a manifest starts here, so all accept and refuse the same."""
    check_format_version(manifest.format_version)
    tensor_map = _read_version_2(manifest) if manifest.format_version == 2 else _read_version_1(manifest)
    validate(tensor_map)
    return StoredMap(tensor_map, placement.checked_owners(manifest, tensor_map))


def _fits_version_1(tensor_map: TensorMap) -> bool:
    if len(tensor_map.inputs) != len(tensor_map.outputs) or tensor_map.shard[1] > 1:
        return False
    for index, (source, output) in enumerate(zip(tensor_map.inputs, tensor_map.outputs, strict=True)):
        if change := output.change:
            fits = output.parts[0].source == index and output.spec.dtype is source.spec.dtype
            fits = fits and set(change.source.letters) == set(change.target.letters)
        else:
            fits = output.spec == source.spec and output.parts == whole(index, source.spec) and not source.checks
        if not fits:
            return False
    return True


def _describe(source: Input, into: Tensor) -> None:
    copy_description(source.labels or source.spec.message(), into)


def _write_version_1(tensor_map: TensorMap, manifest: Manifest) -> None:
    manifest.format_version = 1
    for source, entry in zip(tensor_map.inputs, manifest.tensors, strict=True):
        _describe(source, entry.source)
        if source.name != entry.name:
            entry.source_name = source.name
        if source.tied_to is not None:
            entry.tied_to = tensor_map.outputs[source.tied_to].name


def _write_version_2(tensor_map: TensorMap, owners: Sequence[int], manifest: Manifest) -> None:
    manifest.format_version, manifest.overflow = 2, tensor_map.overflow
    if tensor_map.shard[1] > 1:
        manifest.shard.rank, manifest.shard.world = tensor_map.shard
    manifest.losses.extend(losses(tensor_map))
    writer = PartWriter(manifest.regions)
    for source in tensor_map.inputs:
        message = manifest.sources.add(name=source.name, tied_to=source.tied_to)
        _describe(source, message.tensor)
        writer.write(padding_of(source), message.padding)
    for index, (output, entry) in enumerate(zip(tensor_map.outputs, manifest.tensors, strict=True)):
        entry.dtype, entry.packed_bits = output.spec.dtype.code, output.spec.packed_bits
        entry.layout, entry.steps = output.layout, output.steps
        writer.write(output.parts, entry.parts)
        if owners[index] != index:
            entry.tied_to = tensor_map.outputs[owners[index]].name


def _read_version_1(manifest: Manifest) -> TensorMap:
    planner, inputs = ChangePlanner(), list[Input]()
    positions: dict[str, int] = {}

    def read(entry: ManifestEntry) -> Output:
        index, name = len(inputs), entry.name
        try:
            transform = entry.transform if entry.HasField("transform") else None
            source, output = planner.plan(index, entry.source, transform, name, entry.role, entry.reason)
            if entry.dtype or output.spec.shape != tuple(entry.shape[:]):
                raise inconsistent(f"its source and transform make shape {output.spec.shape}, not its own")
        except InputError as error:
            raise prefixed(name, error) from None
        # An entry that names no earlier one is tied to itself, which `validate` refuses.
        tied_to = positions.get(entry.tied_to, index) if entry.HasField("tied_to") else None
        inputs.append(Input(source_name(entry), source.spec, source.checks, tied_to, source.labels, source.layout))
        positions[name] = index
        return output

    return TensorMap(inputs, list(bounded(map(read, manifest.tensors), len(manifest.tensors))))


def _read_version_2(manifest: Manifest) -> TensorMap:
    regions, inputs, outputs = read_regions(manifest.regions), [], []
    name = ""
    try:
        for source in manifest.sources:
            name, tied_to = source.name, source.tied_to if source.HasField("tied_to") else None
            padding = read_parts(source.padding, regions)
            inputs.append(Input(name, spec_of(source.tensor), padding, tied_to, source.tensor))
        for entry in manifest.tensors:
            name, quantization = entry.name, entry.quantization if entry.HasField("quantization") else None
            spec, parts = stored_spec(entry), read_parts(entry.parts, regions)
            outputs.append(Output(name, spec, parts, None, quantization, entry.layout, entry.role, entry.reason))
    except InputError as error:
        raise prefixed(name, error) from None
    shard = manifest.shard.rank, manifest.shard.world or 1
    if not 0 <= shard[0] < shard[1]:
        raise inconsistent(f"it is for rank {shard[0]} of {shard[1]}")
    return TensorMap(inputs, list(bounded(outputs, len(outputs))), manifest.overflow or "refuse", shard=shard)
