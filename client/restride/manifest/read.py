"""From a manifest to the tensor map that it stores. Every reader starts here, so all accept and refuse the same."""

from collections.abc import Sequence
from typing import NamedTuple

from restride.errors import InputError, prefixed, sanitize
from restride.manifest import placement
from restride.manifest.entries import read_parts, read_regions
from restride.manifest.upgrade import upgrade
from restride.mapping.tensor_map import Input, Output, TensorMap, bounded
from restride.mapping.validate import inconsistent, validate
from restride.tensors.spec import spec_of
from restride.tensors.ties import Ties
from restride.v1.pack_pb2 import Manifest


class StoredMap(NamedTuple):
    tensor_map: TensorMap
    ties: Ties
    """Of the outputs. Those that are tied share a span."""


def read_manifest(manifest: Manifest) -> StoredMap:
    """Checks the manifest, after upgrading it in place."""
    upgrade(manifest)
    regions, inputs, outputs = read_regions(manifest.regions), [], []
    name = ""
    try:
        for source in manifest.sources:
            name, tied_to = source.name, source.tied_to if source.HasField("tied_to") else None
            inputs.append(Input(name, spec_of(source.tensor), read_parts(source.padding, regions), tied_to))
        for entry in manifest.tensors:
            name = entry.name
            outputs.append(Output(name, spec_of(entry), read_parts(entry.parts, regions)))
    except InputError as error:
        raise prefixed(name, error) from None
    shard = manifest.shard.rank, manifest.shard.world or 1
    if not 0 <= shard[0] < shard[1]:
        raise inconsistent(f"it is for rank {shard[0]} of {shard[1]}")
    tensor_map = TensorMap(inputs, list(bounded(outputs, len(outputs))), manifest.overflow or "refuse", shard)
    validate(tensor_map)
    return StoredMap(tensor_map, placement.checked_ties(manifest, tensor_map))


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
