"""From tensors and options to a plan: all that the loop needs, and the manifest that stores and explains it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from restride.errors import InputError
from restride.manifest import placement
from restride.manifest.entries import LOSS_KINDS, MOVES_VERSION, PartWriter, describe_only_source, note_computed
from restride.mapping.interfaces import Conversion, Encoding, Reader
from restride.mapping.tensor_map import Input, Output, TensorMap, check_names, whole
from restride.mapping.validate import LossKind, losses, padding_of
from restride.reasons import Reason
from restride.recipes.arranging import Explanation
from restride.recipes.cropping import with_crops
from restride.recipes.planner import ExplainedMap, plan_map
from restride.recipes.rules import dequantizes, quantizes
from restride.tensors.device import to_device
from restride.tensors.spec import copy_description
from restride.v1.pack_pb2 import Manifest, PackOptions
from restride.v1.tensor_pb2 import NamedTensor
from restride.values.arithmetic import Computed, computed_reader, with_arithmetic
from restride.values.table import format_named


class Plan(NamedTuple):
    tensor_map: TensorMap
    """Its outputs are the manifest's tensors. Its inputs are the sources, and then what is computed or encoded."""
    manifest: Manifest
    warnings: Sequence[str]
    moves: TensorMap
    """The same without arithmetic and encodings."""
    computed: Mapping[int, Computed]
    encodings: Mapping[int, Encoding]

    def conversion(self, open_source: Callable[[int], Reader]) -> Conversion:
        def open_input(index: int) -> Reader:
            computed = self.computed.get(index)
            return computed_reader(computed, self.moves.inputs, open_source) if computed else open_source(index)

        return Conversion(self.tensor_map, open_input, None, self.encodings)


def plan_tensors(tensors: Sequence[NamedTensor], options: PackOptions) -> Plan:
    """All that a conversion will do to tensors that are decoded already. It needs no data and no engine."""
    if options.HasField("alignment_bytes"):
        placement.check_alignment(options.alignment_bytes)
    if options.max_bucket_bytes < 0:
        raise InputError(Reason.INVALID_ARGUMENT, f"max_bucket_bytes is {options.max_bucket_bytes}, which is negative.")
    if options.HasField("device"):
        to_device(options.device)
    explained = plan_map(tensors, options)
    return to_plan(with_crops(explained, options) if options.crops else explained, tensors, options)


def to_plan(explained: ExplainedMap, tensors: Sequence[NamedTensor], options: PackOptions) -> Plan:
    arithmetic = {at: own.arithmetic for at, own in enumerate(explained.explanations) if own.arithmetic}
    tensor_map, computed = with_arithmetic(explained.tensor_map, arithmetic)
    tensor_map, encodings = _with_encodings(tensor_map, explained.explanations)
    manifest = _manifest(explained, tensor_map, encodings, tensors, options)
    return Plan(tensor_map, manifest, explained.warnings, explained.tensor_map, computed, encodings)


def plan_pack(tensors: Sequence[NamedTensor], options: PackOptions) -> Plan:
    """A pack is one copy of its tensors, which `split` can undo."""
    if options.crops:
        raise InputError(Reason.INVALID_ARGUMENT, "a pack holds whole tensors, so it takes no crops.")
    if (
        quantizes(options)
        or dequantizes(options)
        or any(own.scale or own.shift or own.fold for own in options.recipe.rules)
    ):
        raise InputError(
            Reason.INVALID_RECIPE,
            "a pack only moves and casts, so it takes no quantize, dequantize, scale, shift or fold. Call convert "
            "first and pack its result, or write a bundle with prepare.",
        )
    return plan_tensors(tensors, options)


def _with_encodings(
    tensor_map: TensorMap, explanations: Sequence[Explanation]
) -> tuple[TensorMap, dict[int, Encoding]]:
    """Puts the tensors of its format in the place of each weight that is encoded. Tied weights give tied tensors."""
    if not any(explanation.quantize for explanation in explanations):
        return tensor_map, {}
    inputs, outputs, encodings = list(tensor_map.inputs), list[Output](), {}
    starts: dict[Hashable, int] = {}
    for weight, tied_to, explanation in zip(tensor_map.outputs, tensor_map.ties(), explanations, strict=True):
        if not explanation.quantize:
            outputs.append(weight)
            continue
        format = format_named(explanation.quantize)
        stored = list(map(Input, format.names(weight.name), format.specs(weight.spec)))
        if (start := starts.setdefault((tied_to, format.name), len(inputs))) == len(inputs):
            inputs += stored
        indices = tuple(range(len(outputs), len(outputs) + len(stored)))
        encodings.update(dict.fromkeys(indices, Encoding(weight, format.name, indices)))
        outputs += [Output(name, spec, whole(index, spec)) for index, (name, spec, *_) in enumerate(stored, start)]
    check_names([output.name for output in outputs])
    return tensor_map._replace(inputs=inputs, outputs=outputs), encodings


def _manifest(
    explained: ExplainedMap,
    tensor_map: TensorMap,
    encodings: Mapping[int, Encoding],
    tensors: Sequence[NamedTensor],
    options: PackOptions,
) -> Manifest:
    """Stores what was done, and places the outputs of `tensor_map` in aligned buckets. Tied outputs share a span."""
    moves, outputs, ties = explained.tensor_map, tensor_map.outputs, tensor_map.ties()
    manifest = Manifest(format_version=MOVES_VERSION, preset=options.recipe.preset, overflow=moves.overflow)
    manifest.from_like.extend(options.recipe.from_like)
    is_aligned = options.HasField("alignment_bytes")
    manifest.alignment_bytes = options.alignment_bytes if is_aligned else placement.DEFAULT_ALIGNMENT_BYTES
    if options.HasField("device"):
        manifest.device_option = options.device.SerializeToString()
    if moves.shard[1] > 1:
        manifest.shard.rank, manifest.shard.world = moves.shard
    writer = PartWriter(manifest.regions)
    for source, named in zip(moves.inputs, tensors, strict=True):
        message = manifest.sources.add(name=source.name, tied_to=source.tied_to)
        copy_description(named.tensor, message.tensor)
        if source.checks:
            writer.write(padding_of(source), message.padding)
    for output, explanation in zip(moves.outputs, explained.explanations, strict=True):
        if encoding := encodings.get(len(manifest.tensors)):
            entry = manifest.encodings.add(tensors=encoding.outputs, weight=_fields(output, explanation)).weight
            for index in encoding.outputs:
                manifest.tensors.add(**entry_fields(outputs[index]))
            manifest.tensors[encoding.outputs[0]].format = encoding.format
        else:
            entry = manifest.tensors.add(**_fields(output, explanation))
        writer.write(output.parts, entry.parts)
        if len(sources := output.sources) == 1:
            describe_only_source(manifest, entry, sources[0])
    for index, tied_to in enumerate(ties):
        if tied_to != index:
            manifest.tensors[index].tied_to = outputs[tied_to].name
    _note_losses(manifest, explained)
    placement.place(manifest, outputs, ties, options.max_bucket_bytes)
    return manifest


def entry_fields(output: Output) -> dict[str, Any]:
    name, spec, _ = output
    return {"name": name, "shape": spec.shape, "size_bytes": spec.size_bytes, **spec.dtype.fields}


def _fields(output: Output, explanation: Explanation) -> dict[str, Any]:
    return entry_fields(output) | {
        "layout": explanation.layout,
        "sizes": explanation.sizes or None,
        "quantization": explanation.quantization,
        "transform": explanation.change and explanation.change.message(),
        "steps": explanation.steps,
        "role": explanation.role,
        "groups": explanation.groups,
        "reason": explanation.reason,
        "format": explanation.format or None,
        "arithmetic": explanation.arithmetic and explanation.arithmetic._asdict(),
        "left_alone": explanation.left_alone or None,
        "whole_shape": explanation.whole_shape or None,
    }


def _note_losses(manifest: Manifest, explained: ExplainedMap) -> None:
    moves, computed, magnitudes = explained.tensor_map, list[int](), set[str]()
    for output, explanation in zip(moves.outputs, explained.explanations, strict=True):
        if explanation.arithmetic or explanation.quantize:
            computed += output.sources
        if explanation.arithmetic:
            magnitudes.update(moves.inputs[index].name for index in explanation.arithmetic.magnitudes)
    for kind, name in losses(moves):
        if not (kind == LossKind.DROP and name in magnitudes):
            manifest.losses.add(kind=LOSS_KINDS[kind], source=name)
    note_computed(manifest, (moves.inputs[index].name for index in computed))
    if manifest.encodings:
        manifest.source_bytes = sum(source.spec.size_bytes for source in moves.inputs if source.tied_to is None)
