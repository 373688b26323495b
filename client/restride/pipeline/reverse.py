"""Runs a recipe backwards: plans it forwards from the original model, for each rank, and inverts that map."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from restride.errors import InputError, error_context, sanitize, warn
from restride.formats.source import Source, StoredTensor
from restride.manifest.entries import stored_ties
from restride.manifest.write import Plan
from restride.mapping.boxes import Boxes, are_same
from restride.mapping.interfaces import Conversion, Reader
from restride.mapping.invert import invert_with_originals
from restride.mapping.tensor_map import Input, Output, TensorMap, keeps_tensors, with_dtype
from restride.pipeline.describe import Description, describe, plan_model
from restride.pipeline.evidence import evidence_of
from restride.pipeline.heads import with_tied_head
from restride.pipeline.shards import check_belong_together
from restride.pipeline.targets import COPIED, TargetTensor, check_same, target_of
from restride.reasons import Reason
from restride.recipes.casting import check_not_quantized
from restride.recipes.config import stating_dtype
from restride.recipes.matching import matched_names, matching_any
from restride.recipes.phrases import BACKWARDS
from restride.recipes.quantized.layers import quantized_layers
from restride.recipes.rules import KEEP_DTYPE
from restride.tensors import casts, layout
from restride.tensors.dtypes import DType, finfo
from restride.tensors.spec import spec_of
from restride.tensors.ties import Ties, ties_of
from restride.v1.pack_pb2 import Manifest, ManifestEntry, PackOptions
from restride.v1.recipe_pb2 import Recipe
from restride.values.arithmetic import FLOAT32, Computed, computed_reader

_NAMED_SOURCES = 3


def plan_backwards(
    shards: Sequence[Source], like: Source, options: PackOptions, dtypes: Mapping[str, DType]
) -> tuple[Conversion, Manifest]:
    """Makes the original model `like` with the values of `shards`. `dtypes` are those of its destinations, if any.

    The result is a model in its own right, so its manifest stores no conversion, but for the casts that lose precision.
    """
    check_belong_together(shards)
    like = with_tied_head(like) if like.config_json else like
    original = describe(like, evidence_of(like) if options.recipe.preset else None)
    outputs: list[Output] = []
    given: list[tuple[int, StoredTensor]] = []
    undone: dict[int, Computed] = {}
    for rank, shard in enumerate(shards):
        _, manifest, warnings, forwards, *_ = _plan_of_rank(original, options, rank, len(shards))
        if rank == 0:
            for warning in warnings:
                warn(warning)
        with error_context(shard.title or (f"shard {rank}" if len(shards) > 1 else "the source")):
            pairs = _paired(
                forwards, stored_ties(manifest), _without_extras(shard, forwards, options.recipe), len(shards)
            )
            _check_made_by(shard, forwards, manifest)
        for (output, tensor), entry in zip(pairs, manifest.tensors, strict=True):
            if error := shard.without_data.get(tensor.name):
                raise error
            if tensor.format and entry.format not in ("", tensor.format):  # A row of q4_k is as long as one of q4_0.
                raise InputError(
                    Reason.TARGET_MISMATCH,
                    f"{sanitize(tensor.name)} is quantized as {sanitize(tensor.format)}, but like has it as "
                    f"{sanitize(entry.format)}. Dequantize both first.",
                )
            if entry.HasField("arithmetic"):
                undone[len(given)] = _undoing(entry, len(given))
            name = f"{output.name} of rank {rank}" if len(shards) > 1 else output.name
            outputs.append(with_dtype(output, tensor.dtype)._replace(name=name))
            given.append((rank, tensor))
    made = TensorMap(forwards.inputs, outputs, forwards.overflow)
    inverse = invert_with_originals(made, _cut_off(original, options), undone)
    inputs = list(inverse.inputs)
    keys = (at if at in undone else (rank, tensor.tied_to or tensor.name) for at, (rank, tensor) in enumerate(given))
    for index, tied_to in enumerate(ties_of(keys)):
        if tied_to != index:
            inputs[index] = inputs[index]._replace(tied_to=tied_to)
    results = _following_ties(forwards, inverse.outputs, len(given))
    inverse = inverse._replace(inputs=inputs, outputs=results)
    dtypes = {**_result_dtypes(original, inverse, options), **dtypes}
    inverse = inverse._replace(outputs=[_cast(result, dtypes.get(result.name)) for result in results])
    _check_can_run(inverse, len(given), like)
    _check_not_quantized(inverse, original)
    stored = [*(tensor for _, tensor in given), *like.tensors]

    def open_input(index: int) -> Reader:
        if index in undone:
            return computed_reader(undone[index], inputs, lambda at: stored[at].open())
        return stored[index].open()

    computed = [_as_undone(source, undone[at]) if at in undone else source for at, source in enumerate(inputs)]
    return Conversion(inverse._replace(inputs=computed), open_input), _manifest(inverse, like, given, options)


def _undoing(entry: ManifestEntry, index: int) -> Computed:
    if not np.float32(entry.arithmetic.scale):
        raise InputError(Reason.NOT_REVERSIBLE, f"{sanitize(entry.name)}: a scale of 0 cannot be undone.")
    return Computed(index, entry.arithmetic.scale, entry.arithmetic.shift, is_undone=True)


def _as_undone(source: Input, undone: Computed) -> Input:
    """Its values were rounded after the arithmetic, so they agree with their replicas only that closely."""
    floats = finfo(source.spec.dtype)
    share = 2 * float(max(floats.eps, np.finfo(np.float32).eps))
    error = share, (share * abs(undone.shift) + float(floats.smallest_subnormal)) / abs(undone.scale)
    return source._replace(spec=source.spec.as_dtype(FLOAT32), error=error)


def _plan_of_rank(original: Description, options: PackOptions, rank: int, world: int) -> Plan:
    own = PackOptions()
    own.CopyFrom(options)
    own.ClearField("dtype")
    if world > 1:
        own.shard.rank, own.shard.world = rank, world
    return plan_model(original, own)


def _cut_off(original: Description, options: PackOptions) -> dict[int, Boxes]:
    """What `resize` leaves of each tensor. `order` and `shard` don't change that, and without them it has few boxes."""
    if not any(rule.order for rule in options.recipe.rules) or not any(rule.resize for rule in options.recipe.rules):
        return {}
    plain = PackOptions()
    plain.CopyFrom(options)
    for rule in plain.recipe.rules:
        rule.ClearField("order")
    with suppress(InputError):
        forwards = plan_model(original, plain).moves
        parts = (part for result in invert_with_originals(forwards).outputs for part in result.parts)
        count = len(forwards.outputs)
        return {source - count: boxes for source, boxes in parts if isinstance(source, int) and source >= count}
    return {}


def _result_dtypes(original: Description, inverse: TensorMap, options: PackOptions) -> dict[str, DType]:
    """What `dtype` makes of the original's tensors. "keep" keeps the dtypes of the values that come back."""
    if not options.dtype:
        return {}
    wanted = PackOptions(dtype="float64" if options.dtype == KEEP_DTYPE else options.dtype)
    outputs = plan_model(original._replace(evidence=None), wanted).tensor_map.outputs
    if options.dtype != KEEP_DTYPE:
        return {output.name: output.spec.dtype for output in outputs}
    castable = {output.name for output in outputs if output.spec.dtype.name == "float64"}
    return {result.name: _dtype_given(inverse, result) for result in inverse.outputs if result.name in castable}


def _dtype_given(inverse: TensorMap, result: Output) -> DType:
    """The widest of those that its values come in."""
    found = (inverse.inputs[source].spec.dtype for source in result.sources)
    return max(found, key=lambda dtype: dtype.width_bytes, default=result.spec.dtype)


def _manifest(
    inverse: TensorMap, like: Source, given: Sequence[tuple[int, StoredTensor]], options: PackOptions
) -> Manifest:
    results, placing, elements = inverse.outputs, PackOptions(), Counter[str]()
    placing.CopyFrom(options)
    for field in ("recipe", "dtype", "overflow"):
        placing.ClearField(field)
    tensors = []
    for index, (tensor, result, tied_to) in enumerate(zip(like.tensors, results, inverse.ties(), strict=True)):
        dtype, found = result.spec.dtype, _dtype_given(inverse, result)
        if casts.is_wide_float(dtype):
            elements[dtype.name] += result.spec.elements
        if casts.is_wide_float(found) and not casts.is_exact(found, dtype):
            placing.dtypes[result.name], dtype = dtype.code, found
        tensors.append(tensor._replace(dtype=dtype, tied_to=None if tied_to == index else results[tied_to].name))
    stated = max(elements, key=elements.__getitem__, default="") if options.dtype else ""
    model = Source(tensors, like.graph, stating_dtype(like.config_json, stated), metadata=like.metadata)
    manifest = plan_model(describe(model), placing).manifest
    for entry, result in zip(manifest.tensors, results, strict=True):
        entry.reason = _origin(result, given)
    return manifest


def _without_extras(source: Source, forwards: TensorMap, recipe: Recipe) -> Source:
    """Leaves out what a target saves beside its weights, if `drop` or `from_like` matches it and the original lacks it.

    A name that the original has stays, and is refused: its trained values would silently give way to the old ones.
    """
    known = {original.name for original in forwards.inputs} | {output.name for output in forwards.outputs}
    unknown = [tensor.name for tensor in source.tensors if tensor.name not in known]
    of_target = matching_any(recipe.from_like, unknown)
    if extras := matched_names(recipe, "drop", unknown) - of_target:
        warn(f"the recipe drops {_listed(sorted(extras))} from the source, and like has no such tensor.")
    left_out = extras | of_target
    return replace(source, tensors=[tensor for tensor in source.tensors if tensor.name not in left_out])


def _paired(forwards: TensorMap, ties: Ties, source: Source, world: int) -> list[tuple[Output, StoredTensor]]:
    """Each of the recipe's outputs with the tensor that stands for it. Of outputs that are tied, one is enough."""
    outputs, tensors = forwards.outputs, {tensor.name: tensor for tensor in source.tensors}
    expected = {}
    for output, tied_to in zip(outputs, ties, strict=True):
        dtype, found = output.spec.dtype, tensors.get(output.name)
        is_castable = found and casts.is_float(dtype) and casts.is_float(found.dtype)
        expected[output.name] = TargetTensor(output.spec.shape, tied_to, None if is_castable else dtype)
    reference = f"one of the {world} shards that the recipe makes" if world > 1 else "what the recipe makes"
    check_same(target_of(source), expected, "it", f"{reference} of like")
    present = {tied_to: tensors[name] for (name, *_), tied_to in zip(outputs, ties, strict=True) if name in tensors}
    return [(output, tensors.get(output.name, present[tied_to])) for output, tied_to in zip(outputs, ties, strict=True)]


def _check_can_run(inverse: TensorMap, given_count: int, like: Source) -> None:
    """Each result needs a cast back to its dtype, and the original's data for whatever the recipe left out."""
    for result in inverse.outputs:
        for source in result.sources:
            found, wanted = inverse.inputs[source].spec.dtype, result.spec.dtype
            if found is not wanted and not casts.is_float(wanted):
                raise InputError(
                    Reason.UNSUPPORTED_CAST,
                    f"{sanitize(result.name)}: the recipe casts it to {found.name}, and there is no cast back to "
                    f"{wanted.name}. Give it a float dtype in like.",
                )
            if source >= given_count and (like.given or like.without_data):
                try:
                    like.tensors[source - given_count].open()
                except InputError as error:
                    need = "The recipe drops or cuts this tensor, so like must have its data."
                    raise InputError(error.reason, f"{error.message} {need}") from None


def _check_not_quantized(inverse: TensorMap, original: Description) -> None:
    """Where the original has the codes of a quantized layer, nothing may be cast to them or from them."""
    layers = quantized_layers(original.tensors)
    for position, (named, result) in enumerate(zip(original.tensors, inverse.outputs, strict=True)):
        own, has_scales = spec_of(named.tensor).dtype, named.tensor.HasField("quantization")
        for dtype in (result.spec.dtype, *(inverse.inputs[source].spec.dtype for source in result.sources)):
            if dtype is not own and own.width_bytes == 1 and casts.is_float(own):
                with error_context(named.name):
                    check_not_quantized([position], own, dtype, layers, has_scales=has_scales)


def _following_ties(forwards: TensorMap, results: Sequence[Output], given_count: int) -> list[Output]:
    """A name that the recipe dropped follows the tensor that it is tied to, and not its own old values."""
    is_given = [any(source < given_count for source in result.sources) for result in results]
    supplied = {forwards.untied(index): result for index, result in enumerate(results) if is_given[index]}
    return [
        result if is_given[index] else supplied.setdefault(forwards.untied(index), result)._replace(name=result.name)
        for index, result in enumerate(results)
    ]


def _cast(output: Output, dtype: DType | None) -> Output:
    is_castable = dtype and casts.is_float(dtype) and casts.is_float(output.spec.dtype)
    return with_dtype(output, dtype) if dtype and is_castable else output


def _origin(result: Output, given: Sequence[tuple[int, StoredTensor]]) -> str:
    names = list(dict.fromkeys(given[source][1].name for source in result.sources if source < len(given)))
    if not names:
        return COPIED
    words = f"{BACKWARDS}, from {_listed(names)}"
    return f"{words} and from like" if max(result.sources) >= len(given) else words


def _listed(names: Sequence[str]) -> str:
    return ", ".join([*map(sanitize, names[:_NAMED_SOURCES]), *(["..."] if len(names) > _NAMED_SOURCES else [])])


def _check_made_by(source: Source, forwards: TensorMap, planned: Manifest) -> None:
    """Refuses to invert `forwards`, whose manifest is `planned`, on a file that was made in another way."""
    if source.made_by is None or source.manifest is None:
        return
    # A file that was converted twice records only the second step. One that was merely saved or cast records nothing.
    own, other = ({(one.name, *one.tensor.shape) for one in side.sources} for side in (source.manifest, planned))
    arithmetic = {entry.name: entry.arithmetic for entry in source.manifest.tensors}
    has_arithmetic = any(entry.HasField("arithmetic") for entry in source.manifest.tensors)
    if (own <= other or other <= own) and (has_arithmetic or not keeps_tensors(source.made_by)):
        names = [
            entry.name for entry in planned.tensors if arithmetic.get(entry.name, entry.arithmetic) != entry.arithmetic
        ]
        names += _made_otherwise(source.made_by, forwards)
    else:
        names = _in_other_layouts(source, forwards, [entry.layout for entry in planned.tensors])
    if names:
        raise InputError(
            Reason.TARGET_MISMATCH,
            f"its manifest says that {sanitize(names[0])} was made by another recipe than this one, so reverse would "
            "misplace its values. Use the recipe that made it, or restore.",
        )


def _in_other_layouts(source: Source, forwards: TensorMap, layouts: Sequence[str]) -> list[str]:
    stated = {tensor.name: layout.parse(tensor.layout) for tensor in source.tensors if tensor.layout}
    pairs = ((output.name, text) for output, text in zip(forwards.outputs, layouts, strict=True) if text)
    return [name for name, text in pairs if name in stated and layout.parse(text).reorders(stated[name])]


def _made_otherwise(recorded: TensorMap, forwards: TensorMap) -> Iterator[str]:
    """The outputs that the two maps fill differently, apart from casts. Both start from one model."""
    firsts = {source.name: forwards.inputs[forwards.untied(at)].name for at, source in enumerate(forwards.inputs)}

    def reads(tensor_map: TensorMap, output: Output) -> dict[str, Boxes]:
        found: dict[str, Boxes] = {}
        for source, boxes in output.parts:
            if isinstance(source, int) and boxes:
                name = tensor_map.inputs[source].name
                first = firsts.get(name) or firsts.get(tensor_map.inputs[tensor_map.untied(source)].name, name)
                found[first] = found.get(first, ()) + boxes
        return found

    made = {output.name: output for output in recorded.outputs}
    for output in forwards.outputs:
        if output.name in made:
            was, would_be = reads(recorded, made[output.name]), reads(forwards, output)
            if was.keys() != would_be.keys() or not all(are_same(was[name], would_be[name]) for name in was):
                yield output.name
