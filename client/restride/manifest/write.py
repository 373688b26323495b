"""From tensors and options to a plan: all that the loop needs, and the manifest that stores and explains it."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import islice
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
from restride.varint import varint

_LENGTH_DELIMITED = 2
_MERGED_AT_ONCE = 1024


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
    samples = [MapSource() for _ in tensors.descriptions]
    for sample, tensor in zip(samples, tensors.descriptions, strict=True):
        copy_description(tensor, sample.tensor)
    _add_named(manifest, "sources", "name", samples, zip(tensors.kinds, [own.name for own in inputs], strict=True))
    for index, source in enumerate(inputs):
        if source.tied_to is not None:
            manifest.sources[index].tied_to = source.tied_to
        if source.checks:
            writer.write(padding_of(source), manifest.sources[index].padding)


def _add_named(
    manifest: Manifest, field: str, name_field: str, samples: Sequence[Any], named: Iterable[tuple[int, str]]
) -> None:
    """Adds messages that differ from some samples only in a name. `named` has each one's sample and name."""
    listed: Any = Manifest.DESCRIPTOR.fields_by_name[field]
    numbers = listed.number, listed.message_type.fields_by_name[name_field].number
    tag, name_tag = (varint(number << 3 | _LENGTH_DELIMITED) for number in numbers)

    @cache
    def before_name(sample: int, name_bytes: int) -> bytes:
        start: bytes = samples[sample].SerializeToString() + name_tag + varint(name_bytes)
        return tag + varint(len(start) + name_bytes) + start

    _merge(manifest, (before_name(sample, len(text := name.encode())) + text for sample, name in named))


def _merge(manifest: Manifest, serialized: Iterator[bytes]) -> None:
    """Protobuf parses messages several times as fast as Python can make them."""
    while batch := list(islice(serialized, _MERGED_AT_ONCE)):
        manifest.MergeFromString(b"".join(batch))


class _Sample:
    """The entry of one kind of output, in a manifest of its own. It is changed for each output of that kind."""

    def __init__(self, manifest: Manifest, output: Output, explanation: Explanation, writer: PartWriter) -> None:
        self.holder = Manifest()
        self.entry = self.holder.tensors.add(**_fields(output, explanation))
        writer.write(output.parts, self.entry.parts)
        self.reads: list[tuple[int, Any]] = [
            (at, part) for at, part in enumerate(self.entry.parts) if part.HasField("source")
        ]
        self.has_one_source, self.bucket = len(output.sources) == 1, 0
        if self.has_one_source:
            describe_only_source(manifest, self.entry, output.sources[0])
        self.is_renamed = self.entry.HasField("source_name")


def _write_entries(
    manifest: Manifest,
    explained: ExplainedMap,
    outputs: Sequence[Output],
    encodings: Mapping[int, Encoding],
    places: Sequence[tuple[int, int]],
    writer: PartWriter,
) -> list[ManifestEntry]:
    """Gives an entry of each kind."""
    inputs, moved, samples = explained.tensor_map.inputs, explained.tensor_map.outputs, dict[Hashable, _Sample]()
    kinds = explained.kinds or range(len(moved))

    def serialized() -> Iterator[bytes]:
        index = 0
        source: Any
        for output, explanation, kind in zip(moved, explained.explanations, kinds, strict=True):
            sample = samples.get(kind) or samples.setdefault(kind, _Sample(manifest, output, explanation, writer))
            entry, (name, _, parts) = sample.entry, output
            entry.name = name
            for at, part in sample.reads:
                part.source = source = parts[at].source
            if sample.has_one_source and inputs[source].name != name:
                entry.source_name, sample.is_renamed = inputs[source].name, True
            elif sample.is_renamed:
                entry.ClearField("source_name")
            if index in encodings:
                _, format, indices = encodings[index]
                encoded = Manifest(encodings=[{"tensors": indices, "weight": entry}])
                for at in indices:
                    encoded.tensors.add(**entry_fields(outputs[at]), bucket=places[at][0], offset_bytes=places[at][1])
                encoded.tensors[0].format = format
                yield encoded.SerializeToString()
                index += len(indices)
                continue
            bucket, entry.offset_bytes = places[index]
            if bucket != sample.bucket:
                entry.bucket = sample.bucket = bucket
            yield sample.holder.SerializeToString()
            index += 1

    _merge(manifest, serialized())
    return [sample.entry for sample in samples.values()]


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
    order = list(LOSS_KINDS)
    lost = (
        (order.index(kind), source.name)
        for source, kinds in zip(moves.inputs, loss_kinds(moves), strict=True)
        for kind in kinds
        if not (magnitudes and kind == LossKind.DROP and source.name in magnitudes)
    )
    _add_named(manifest, "losses", "source", [Loss(kind=number) for number in LOSS_KINDS.values()], lost)
    note_computed(manifest, (moves.inputs[index].name for index in computed))
    if manifest.encodings:
        manifest.source_bytes = sum(source.spec.size_bytes for source in moves.inputs if source.tied_to is None)
