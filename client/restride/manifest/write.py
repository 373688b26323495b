"""From tensors and options to a plan: all that the loop needs, and the manifest that stores and explains it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from restride import limits
from restride.bulk import pausing_gc
from restride.errors import InputError
from restride.manifest import placement
from restride.manifest.entries import LOSS_KINDS, MOVES_VERSION, PartWriter, describe_only_source, note_computed
from restride.mapping.interfaces import Conversion, Encoding, Reader
from restride.mapping.tensor_map import Input, Output, TensorMap, check_names, whole
from restride.mapping.validate import LossKind, loss_kinds, padding_of
from restride.reasons import Reason
from restride.recipes.arranging import Explanation
from restride.recipes.cropping import with_crops
from restride.recipes.planner import ExplainedMap, plan_map
from restride.recipes.rules import dequantizes, quantizes
from restride.tensors.device import to_device
from restride.tensors.inventory import Inventory, inventory_of
from restride.tensors.spec import copy_description
from restride.v1.map_pb2 import Loss, MapSource
from restride.v1.pack_pb2 import Manifest, ManifestEntry, PackOptions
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
    samples: Sequence[ManifestEntry]
    """An entry of each kind, with each encoded weight in place of the tensors that hold it."""

    def conversion(self, open_source: Callable[[int], Reader]) -> Conversion:
        def open_input(index: int) -> Reader:
            computed = self.computed.get(index)
            return computed_reader(computed, self.moves.inputs, open_source) if computed else open_source(index)

        return Conversion(self.tensor_map, open_input, None, self.encodings)


@pausing_gc()
def plan_tensors(tensors: Sequence[NamedTensor], options: PackOptions) -> Plan:
    """All that a conversion will do to tensors that are decoded already. It needs no data and no engine."""
    if options.HasField("alignment_bytes"):
        placement.check_alignment(options.alignment_bytes)
    if options.max_bucket_bytes < 0:
        raise InputError(Reason.INVALID_ARGUMENT, f"max_bucket_bytes is {options.max_bucket_bytes}, which is negative.")
    if options.HasField("device"):
        to_device(options.device)
    limits.TENSORS.check(len(tensors))
    explained = plan_map(tensors := inventory_of(tensors), options)
    return to_plan(with_crops(explained, options) if options.crops else explained, tensors, options)


def to_plan(explained: ExplainedMap, tensors: Sequence[NamedTensor], options: PackOptions) -> Plan:
    arithmetic = {at: own.arithmetic for at, own in enumerate(explained.explanations) if own.arithmetic}
    tensor_map, computed = with_arithmetic(explained.tensor_map, arithmetic)
    tensor_map, encodings = _with_encodings(tensor_map, explained.explanations)
    manifest, samples = _manifest(explained, tensor_map, encodings, inventory_of(tensors), options)
    return Plan(tensor_map, manifest, explained.warnings, explained.tensor_map, computed, encodings, samples)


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
    tensors: Inventory,
    options: PackOptions,
) -> tuple[Manifest, list[ManifestEntry]]:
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
    _write_sources(manifest, moves.inputs, tensors, writer)
    places = placement.place(manifest, outputs, ties, options.max_bucket_bytes)
    samples = _write_entries(manifest, explained, outputs, encodings, places, writer)
    for index, tied_to in enumerate(ties):
        if tied_to != index:
            manifest.tensors[index].tied_to = outputs[tied_to].name
    _note_losses(manifest, explained)
    return manifest, samples


def _write_sources(manifest: Manifest, inputs: Sequence[Input], tensors: Inventory, writer: PartWriter) -> None:
    samples, append = [MapSource() for _ in tensors.descriptions], manifest.sources.append
    for sample, tensor in zip(samples, tensors.descriptions, strict=True):
        copy_description(tensor, sample.tensor)
    for source, kind in zip(inputs, tensors.kinds, strict=True):
        (sample := samples[kind]).name = source.name
        append(sample)
        if source.tied_to is not None:
            manifest.sources[-1].tied_to = source.tied_to
        if source.checks:
            writer.write(padding_of(source), manifest.sources[-1].padding)


def _write_entries(
    manifest: Manifest,
    explained: ExplainedMap,
    outputs: Sequence[Output],
    encodings: Mapping[int, Encoding],
    places: Sequence[tuple[int, int]],
    writer: PartWriter,
) -> list[ManifestEntry]:
    """Copying a message takes far less time than making one. So each kind has a sample, which is changed and copied."""
    inputs, moved, append = explained.tensor_map.inputs, explained.tensor_map.outputs, manifest.tensors.append
    samples: dict[Hashable, tuple[ManifestEntry, list[Any], bool]] = {}
    index = 0
    for output, explanation, kind in zip(
        moved, explained.explanations, explained.kinds or range(len(moved)), strict=True
    ):
        if kind not in samples:
            entry, sources = ManifestEntry(**_fields(output, explanation)), output.sources
            writer.write(output.parts, entry.parts)
            if len(sources) == 1:
                describe_only_source(manifest, entry, sources[0])
            samples[kind] = entry, list(entry.parts), len(sources) == 1
        entry, parts, has_one_source = samples[kind]
        entry.name = name = output.name
        for part, (source, _) in zip(parts, output.parts, strict=False):
            if isinstance(source, int):
                part.source = last = source
        if has_one_source and inputs[last].name != name:
            entry.source_name = inputs[last].name
        elif has_one_source:
            entry.ClearField("source_name")
        if index in encodings:
            _, format, indices = encodings[index]
            manifest.encodings.add(tensors=indices, weight=entry)
            for at in indices:
                manifest.tensors.add(**entry_fields(outputs[at]), bucket=places[at][0], offset_bytes=places[at][1])
            manifest.tensors[index].format = format
            index += len(indices)
        else:
            entry.bucket, entry.offset_bytes = places[index]
            append(entry)
            index += 1
    return [entry for entry, _, _ in samples.values()]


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
    samples, append = {kind.name: Loss(kind=number) for kind, number in LOSS_KINDS.items()}, manifest.losses.append
    for source, kinds in zip(moves.inputs, loss_kinds(moves), strict=True):
        for kind in kinds:
            if not (magnitudes and kind == LossKind.DROP and source.name in magnitudes):
                (sample := samples[kind._name_]).source = source.name
                append(sample)
    note_computed(manifest, (moves.inputs[index].name for index in computed))
    if manifest.encodings:
        manifest.source_bytes = sum(source.spec.size_bytes for source in moves.inputs if source.tied_to is None)
