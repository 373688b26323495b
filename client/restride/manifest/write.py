"""From tensors and options to a plan: a tensor map, and the manifest that stores and explains it."""

from collections.abc import Sequence
from typing import NamedTuple

from restride.errors import InputError
from restride.manifest import placement
from restride.manifest.entries import FORMAT_VERSION, LOSS_KINDS, PartWriter, describe_only_source
from restride.mapping.tensor_map import TensorMap
from restride.mapping.validate import losses, padding_of
from restride.reasons import Reason
from restride.recipes.planner import ExplainedMap, plan_map
from restride.tensors.device import to_device
from restride.tensors.spec import copy_description
from restride.v1.pack_pb2 import Manifest, PackOptions
from restride.v1.tensor_pb2 import NamedTensor


class Plan(NamedTuple):
    tensor_map: TensorMap
    manifest: Manifest
    warnings: Sequence[str]


def plan_pack(tensors: Sequence[NamedTensor], options: PackOptions) -> Plan:
    """All that a conversion will do. It needs no data and no engine."""
    if options.HasField("alignment_bytes"):
        placement.check_alignment(options.alignment_bytes)
    if options.max_bucket_bytes < 0:
        raise InputError(Reason.INVALID_ARGUMENT, f"max_bucket_bytes is {options.max_bucket_bytes}, which is negative.")
    if options.HasField("device"):
        to_device(options.device)
    explained = plan_map(tensors, options)
    return Plan(explained.tensor_map, to_manifest(explained, tensors, options), explained.warnings)


def to_manifest(explained: ExplainedMap, tensors: Sequence[NamedTensor], options: PackOptions) -> Manifest:
    """Stores the map of these tensors, and places its outputs in aligned buckets. Tied outputs share a span."""
    tensor_map, ties = explained.tensor_map, explained.tensor_map.ties()
    manifest = Manifest(format_version=FORMAT_VERSION, preset=options.recipe.preset, overflow=tensor_map.overflow)
    is_aligned = options.HasField("alignment_bytes")
    manifest.alignment_bytes = options.alignment_bytes if is_aligned else placement.DEFAULT_ALIGNMENT_BYTES
    if options.HasField("device"):
        manifest.device_option = options.device.SerializeToString()
    if tensor_map.shard[1] > 1:
        manifest.shard.rank, manifest.shard.world = tensor_map.shard
    for loss in losses(tensor_map):
        manifest.losses.add(kind=LOSS_KINDS[loss.kind], source=loss.source)
    writer = PartWriter(manifest.regions)
    for source, named in zip(tensor_map.inputs, tensors, strict=True):
        message = manifest.sources.add(name=source.name, tied_to=source.tied_to)
        copy_description(named.tensor, message.tensor)
        if source.checks:
            writer.write(padding_of(source), message.padding)
    for index, (output, explanation) in enumerate(zip(tensor_map.outputs, explained.explanations, strict=True)):
        entry = manifest.tensors.add(
            name=output.name,
            shape=output.spec.shape,
            size_bytes=output.spec.size_bytes,
            tied_to=None if ties[index] == index else tensor_map.outputs[ties[index]].name,
            layout=explanation.layout,
            sizes=explanation.sizes or None,
            quantization=explanation.quantization,
            transform=explanation.change and explanation.change.message(),
            steps=explanation.steps,
            role=explanation.role,
            groups=explanation.groups,
            reason=explanation.reason,
            **output.spec.dtype.fields,
        )
        writer.write(output.parts, entry.parts)
        if len(sources := output.sources) == 1:
            describe_only_source(manifest, entry, sources[0])
    placement.place(manifest, tensor_map.outputs, ties, options.max_bucket_bytes)
    return manifest
