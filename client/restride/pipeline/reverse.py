"""Runs a recipe backwards: plans it forwards from the original model, for each rank, and inverts that map."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from restride.errors import InputError, error_context, sanitize, warn
from restride.formats.source import Source, StoredTensor
from restride.manifest.maps import from_manifest
from restride.mapping.conversion import Conversion
from restride.mapping.invert import invert_with_originals
from restride.mapping.tensor_map import Input, Output, TensorMap, with_dtype
from restride.pipeline.open import GivenModel
from restride.pipeline.planning import plan_file
from restride.pipeline.provenance import check_belong_together, warn_if_other_recipe
from restride.pipeline.sources import made_by
from restride.pipeline.targets import TargetTensor, check_same, target_of
from restride.reasons import Reason
from restride.remote.transport.interface import Session
from restride.tensors import casts
from restride.tensors.dtypes import DType
from restride.v1.pack_pb2 import PackOptions

_NAMED_SOURCES = 3


def reversed_source(
    session: Session, shards: Sequence[GivenModel], model: GivenModel, options: PackOptions, dtypes: Mapping[str, DType]
) -> tuple[Source, list[str]]:
    """The original `model` with the values of `shards`, and where each of its tensors comes from, in words.

    `dtypes` are those of the destinations, if there are any.
    """
    check_belong_together(shards)
    like = model.source
    outputs: list[Output] = []
    given: list[tuple[int, StoredTensor]] = []
    for rank, shard in enumerate(shards):
        forwards = _planned_forwards(session, like, options, rank, len(shards))
        warn_if_other_recipe(shard.source, forwards)
        with error_context(shard.title or (f"shard {rank}" if len(shards) > 1 else "the source")):
            weights = _without_extras(session, shard.source, forwards, options)
            for output, tensor in _paired(forwards, weights, len(shards)):
                name = output.name + f" of rank {rank}" * (len(shards) > 1)
                outputs.append(with_dtype(output, tensor.dtype)._replace(name=name))
                given.append((rank, tensor))
    overflow = casts.checked_overflow(options.overflow or options.recipe.overflow)
    inverse = invert_with_originals(TensorMap(forwards.inputs, outputs, overflow))

    inputs, firsts = list(inverse.inputs), dict[object, int]()
    for index, (rank, tensor) in enumerate(given):
        if (first := firsts.setdefault((rank, tensor.tied_to or tensor.name), index)) != index:
            inputs[index] = inputs[index]._replace(tied_to=first)
    results = _with_dropped_twins(forwards.inputs, inverse.outputs, len(outputs))
    results = [_as_destination(output, dtypes.get(output.name)) for output in results]
    inverse = inverse._replace(inputs=inputs, outputs=results)
    _check_can_run(inverse, len(outputs), model)
    _check_casts(session, inverse, like)

    stored = [*(tensor for _, tensor in given), *like.tensors]
    undo = Conversion(inverse, lambda index: stored[index].data())
    owners = inverse.owners()
    tensors = [
        replace(
            tensor,
            dtype=results[index].spec.dtype,
            read=made_by(session, undo, index),
            bits=None,
            tied_to=None if owners[index] == index else results[owners[index]].name,
        )
        for index, tensor in enumerate(like.tensors)
    ]
    source = Source(tensors, like.graph, like.config_json, metadata=like.metadata, undo=undo)
    return source, [_origin(output, given) for output in results]


def _check_casts(session: Session, inverse: TensorMap, like: Source) -> None:
    """Only the planner knows which of the original's tensors are quantized weights, so it is asked for their casts."""
    casts_of = {
        tensor.name: dtype.code
        for tensor, result in zip(like.tensors, inverse.outputs, strict=True)
        for dtype in (result.spec.dtype, *(inverse.inputs[source].spec.dtype for source in result.sources))
        if dtype is not tensor.dtype and tensor.dtype.width_bytes == 1
    }
    if casts_of:
        plan_file(session, like, PackOptions(dtypes=casts_of), "bundle")


def _planned_forwards(session: Session, like: Source, options: PackOptions, rank: int, world: int) -> TensorMap:
    own = PackOptions()
    own.CopyFrom(options)
    own.ClearField("dtypes")
    if world > 1:
        own.shard.rank, own.shard.world = rank, world
    return from_manifest(plan_file(session, like, own, "bundle")).tensor_map


def _without_extras(session: Session, source: Source, forwards: TensorMap, options: PackOptions) -> Source:
    """Leaves out what a target saves beside its weights, if a `drop` rule matches it and the original has no such name.

    A name that the original has stays, and is refused: its trained values would silently give way to the old ones.
    """
    known = {each.name for each in forwards.inputs} | {each.name for each in forwards.outputs}
    extras = {each.name for each in source.tensors} - known
    dropping = PackOptions()
    for rule in options.recipe.rules:
        if rule.drop:
            dropping.recipe.rules.add(match=rule.match, drop=True, optional=True)
    if not (extras and dropping.recipe.rules):
        return source
    extras -= {entry.name for entry in plan_file(session, source, dropping, "bundle").tensors}
    if extras:
        warn(f"the recipe drops {_listed(sorted(extras))} from the source, and like has no such tensor.")
    return replace(source, tensors=[each for each in source.tensors if each.name not in extras])


def _paired(forwards: TensorMap, source: Source, world: int) -> list[tuple[Output, StoredTensor]]:
    """Each of the recipe's outputs with the tensor that stands for it. Of outputs that are tied, one is enough."""
    outputs, owners, tensors = forwards.outputs, forwards.owners(), {each.name: each for each in source.tensors}
    expected = {}
    for output, owner in zip(outputs, owners, strict=True):
        dtype, found = output.spec.dtype, tensors.get(output.name)
        is_castable = found and casts.is_float(dtype) and casts.is_float(found.dtype)
        expected[output.name] = TargetTensor(output.spec.shape, owner, None if is_castable else dtype)
    reference = f"one of the {world} shards that the recipe makes" if world > 1 else "what the recipe makes"
    check_same(target_of(source, with_dtypes=True), expected, "it", f"{reference} of like")
    twins = {owner: tensors[each.name] for each, owner in zip(outputs, owners, strict=True) if each.name in tensors}
    return [(each, tensors.get(each.name, twins[owner])) for each, owner in zip(outputs, owners, strict=True)]


def _check_can_run(inverse: TensorMap, given_count: int, model: GivenModel) -> None:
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
            if source >= given_count and model.tensors:
                try:
                    model.source.tensors[source - given_count].data()
                except InputError as error:
                    need = "The recipe drops or cuts this tensor, so like must have its data."
                    raise InputError(error.reason, f"{error.message} {need}") from None


def _with_dropped_twins(originals: Sequence[Input], results: Sequence[Output], given_count: int) -> list[Output]:
    """A name that the recipe dropped follows the tensor that it is tied to, and not its own old values."""
    storages = [index if each.tied_to is None else each.tied_to for index, each in enumerate(originals)]
    is_given = [any(source < given_count for source in result.sources) for result in results]
    twins = {storage: result for storage, result, given in zip(storages, results, is_given, strict=True) if given}
    return [
        result if given else twins.setdefault(storage, result)._replace(name=result.name)
        for storage, result, given in zip(storages, results, is_given, strict=True)
    ]


def _as_destination(output: Output, dtype: DType | None) -> Output:
    is_castable = dtype and casts.is_float(dtype) and casts.is_float(output.spec.dtype)
    return with_dtype(output, dtype) if dtype and is_castable else output


def _origin(result: Output, given: Sequence[tuple[int, StoredTensor]]) -> str:
    names = list(dict.fromkeys(given[source][1].name for source in result.sources if source < len(given)))
    if not names:
        return "copied from like"
    return f"the recipe backwards, from {_listed(names)}" + " and from like" * (max(result.sources) >= len(given))


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(sanitize, names[:_NAMED_SOURCES])) + ", ..." * (len(names) > _NAMED_SOURCES)
