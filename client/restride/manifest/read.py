"""From a manifest to the tensor map that it stores. Every reader starts here, so all accept and refuse the same."""

from collections.abc import Sequence
from typing import NamedTuple

from restride.errors import InputError, prefixed, sanitize
from restride.manifest import placement
from restride.manifest.entries import MOVES_VERSION, check_nothing_computed, read_parts, read_regions, sources_of
from restride.manifest.upgrade import upgrade
from restride.mapping.tensor_map import Input, Output, TensorMap, bounded, whole
from restride.mapping.validate import inconsistent, validate
from restride.tensors.spec import spec_of
from restride.tensors.ties import Ties
from restride.v1.pack_pb2 import Manifest


class StoredMap(NamedTuple):
    tensor_map: TensorMap
    ties: Ties
    """Of the outputs. Those that are tied share a span."""


def read_manifest(manifest: Manifest) -> StoredMap:
    """Checks the manifest, after upgrading it in place.

    The map has no arithmetic. A tensor that was encoded, or copied from `like`, reads a further input of its own.
    """
    upgrade(manifest)
    regions, inputs, outputs = read_regions(manifest.regions), [], []
    name = ""
    try:
        for source in manifest.sources:
            name, tied_to = source.name, source.tied_to if source.HasField("tied_to") else None
            inputs.append(Input(name, spec_of(source.tensor), read_parts(source.padding, regions), tied_to))
        further: dict[str, int] = {}
        for entry in (*manifest.tensors, *(encoding.weight for encoding in manifest.encodings)):
            name, spec, parts = entry.name, spec_of(entry), read_parts(entry.parts, regions)
            if not parts and manifest.format_version > MOVES_VERSION:
                parts = whole(index := further.setdefault(entry.tied_to or name, len(inputs)), spec)
                if index == len(inputs):
                    inputs.append(Input(f"{name} (as stored)", spec))
            if entry.HasField("arithmetic") and any(
                not 0 <= at < len(manifest.sources) for at in entry.arithmetic.magnitudes
            ):
                raise inconsistent("its magnitudes are no source")
            outputs.append(Output(name, spec, parts))
    except InputError as error:
        raise prefixed(name, error) from None
    shard = manifest.shard.rank, manifest.shard.world or 1
    if not 0 <= shard[0] < shard[1]:
        raise inconsistent(f"it is for rank {shard[0]} of {shard[1]}")
    outputs, count = list(bounded(outputs, len(outputs))), len(manifest.tensors)
    tensor_map = TensorMap(inputs, outputs[:count], manifest.overflow or "refuse", shard)
    validate(tensor_map)
    if manifest.format_version > MOVES_VERSION:
        validate(tensor_map._replace(outputs=outputs[count:]))
        _check_computed(manifest)
    return StoredMap(tensor_map, placement.checked_ties(manifest, tensor_map))


def _check_computed(manifest: Manifest) -> None:
    for encoding in manifest.encodings:
        if not encoding.tensors or not all(0 <= index < len(manifest.tensors) for index in encoding.tensors):
            raise inconsistent(f"the encoding of {sanitize(encoding.weight.name)} names tensors that it lacks")
    for entry in (*manifest.tensors, *(encoding.weight for encoding in manifest.encodings)):
        if any(index >= len(manifest.sources) for index in sources_of(entry)):
            raise inconsistent(f"{sanitize(entry.name)} reads a source that it lacks")


def read_pack(manifest: Manifest) -> StoredMap:
    """As `read_manifest`, for a call that follows the parts, forwards or backwards."""
    stored = read_manifest(manifest)
    check_nothing_computed(manifest)
    return stored


def with_ties_of(given: Sequence[Input], stored: StoredMap) -> TensorMap:
    """The stored map with the ties of the tensors that are given, if those are its inputs."""
    tensor_map, ties = stored
    if len(given) != len(tensor_map.inputs):
        raise inconsistent(f"it has {len(tensor_map.inputs)} entries for {len(given)} tensors")
    inputs = []
    for index, (own, expected) in enumerate(zip(given, tensor_map.inputs, strict=True)):
        if (own.name, own.spec) != (expected.name, expected.spec):
            raise inconsistent(f"entry {index} has another name, dtype or shape than the tensor {sanitize(own.name)}")
        inputs.append(expected if own.tied_to == expected.tied_to else expected._replace(tied_to=own.tied_to))
    tensor_map = tensor_map._replace(inputs=inputs)
    for index, (output, tied_to) in enumerate(zip(tensor_map.outputs, ties, strict=True)):
        if tied_to != index and tensor_map.tie_key(output) != tensor_map.tie_key(tensor_map.outputs[tied_to]):
            raise inconsistent(f"{sanitize(output.name)} shares its span with a tensor that it is not tied to")
    return tensor_map
