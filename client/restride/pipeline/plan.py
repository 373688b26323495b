"""Plans a conversion from all that a caller may ask for, and checks it before any data is read."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from restride import arguments
from restride.arrays.trees import is_pairs
from restride.errors import InputError, error_context, warn
from restride.formats.source import Source
from restride.mapping.interfaces import Conversion
from restride.mapping.tensor_map import keeps_tensors
from restride.pipeline.adapter import AdapterArgument, merged
from restride.pipeline.apply import ApplyArgument, applied
from restride.pipeline.decode import decoded
from restride.pipeline.describe import describe, note_sources, plan_model
from restride.pipeline.evidence import evidence_of
from restride.pipeline.heads import without_tied_head
from restride.pipeline.open import ConfigArgument, open_source
from restride.pipeline.options import CheckedOptions
from restride.pipeline.reverse import plan_backwards
from restride.pipeline.sinks import Into
from restride.pipeline.targets import Like, with_copies
from restride.reasons import Reason
from restride.recipes.config import TIES_KEY
from restride.recipes.rules import dequantizes, quantizes
from restride.remote.transport.interface import Session
from restride.v1.pack_pb2 import Manifest, PackOptions
from restride.values.table import is_gguf_type

_IN_STEPS = (
    "Take steps: prepare a quantized source with dequantize alone, run reverse on that without either, and prepare "
    "its result with quantize if you want one"
)


@dataclass(frozen=True, slots=True)
class Given:
    """A caller's model, with what says how to read it."""

    source: Any
    reverse: bool
    config: ConfigArgument
    module: Any
    key: str | None
    adapter: AdapterArgument = None
    apply: ApplyArgument = None


@dataclass(frozen=True, slots=True)
class PlannedConversion:
    conversion: Conversion
    manifest: Manifest
    model: Source
    """Whose config and other files the result keeps: the source, or in reverse the original."""
    sources: list[Source]
    """The source, or in reverse its shards."""
    files: Sequence[Path] = ()
    """Others that no output may replace, such as an adapter's."""
    like_path: Path | None = None


def plan_conversion(
    session: Session, given: Given, options: CheckedOptions, *, into: Into | None = None, with_companions: bool = False
) -> PlannedConversion:
    """Opens the model and plans its conversion. `with_companions` also finds its other files, such as a tokenizer."""
    plan = _plan_reverse if given.reverse else _plan_forwards
    planned = plan(session, given, options, into, with_companions)
    if into:
        into.check_fits(planned.manifest, "the result")
    return planned


def _plan_forwards(
    session: Session, given: Given, options: CheckedOptions, into: Into | None, with_companions: bool
) -> PlannedConversion:
    message = options.message
    model = open_source(
        session,
        given.source,
        config=given.config,
        module=given.module,
        key=given.key,
        prefer_unprepared=True,
        with_companions=with_companions,
    )
    if into:
        into.describe(message)
        model = into.guarded(model)
    model = decoded(model, message, session.engine, session.cancellation)
    model, files = merged(model, given.adapter, session.engine, with_companions=with_companions)
    model = applied(model, given.apply)
    evidence = evidence_of(model) if message.recipe.preset or quantizes(message) or model.manifest else None
    with error_context(model.title), _noting_conversion(model), error_context(options.recipe_title):
        plan = plan_model(describe(model, evidence), message)
    like = None if options.like is None else Like(session, options.like)
    # A recipe that speaks of the tie may undo it, and then needs the head.
    is_saved = model.is_of_ranks and with_companions and TIES_KEY not in message.recipe.config_json
    may_drop = (like and like.target) or (is_saved and not message.HasField("shard"))
    if may_drop and (headless := without_tied_head(model, plan.manifest, like.target if like else None)):
        with suppress(InputError):  # A rule may require the head.
            model, plan = headless, plan_model(describe(headless, evidence), message)
    for warning in plan.warnings:
        warn(warning)
    manifest, conversion = plan.manifest, plan.conversion(model.conversion(plan.moves).open)
    note_sources(manifest, model)
    if like and (lacking := like.check(manifest, "the result")) and not into:
        conversion = with_copies(manifest, conversion, like.tensors(lacking), message.max_bucket_bytes)
    return PlannedConversion(conversion, manifest, model, [model], files, like.path if like else None)


def _plan_reverse(
    session: Session, given: Given, options: CheckedOptions, into: Into | None, with_companions: bool
) -> PlannedConversion:
    _check_reversible(given, options.message, options.like, into)
    is_list = isinstance(given.source, list | tuple) and not is_pairs(given.source)
    shards = given.source if is_list else [given.source]
    if len({shard.version for shard in shards if isinstance(shard, dict) and hasattr(shard, "version")}) > 1:
        raise InputError(Reason.SHARDS_MISMATCH, "the shards were fetched from different versions. Use one for all.")
    sources = [open_source(session, shard, key=given.key) for shard in shards]
    like = into.given if options.like is None and into else options.like
    model = open_source(session, like, config=given.config, module=given.module, with_companions=with_companions)
    if not _has_blocks(model) and any(map(_has_blocks, sources)):
        raise InputError(Reason.NOT_REVERSIBLE, f"the source is quantized, and like is not. {_IN_STEPS}.")
    if into:
        sources, model = [into.guarded(shard) for shard in sources], into.guarded(model, at_once=False)
    with error_context(options.recipe_title):
        conversion, manifest = plan_backwards(sources, model, options.message, into.dtypes if into else {})
    return PlannedConversion(conversion, manifest, model, sources, like_path=model.path)


def _has_blocks(model: Source) -> bool:
    return any(is_gguf_type(tensor.format) for tensor in model.tensors)


@contextmanager
def _noting_conversion(model: Source) -> Iterator[None]:
    """An earlier conversion, or a quantized layer, is the likeliest cause of a rule that finds nothing."""
    try:
        yield
    except InputError as error:
        if error.reason not in (Reason.RULE_MATCHES_NOTHING, Reason.MISSING_PART):
            raise
        if any(tensor.format for tensor in model.tensors) or '"quantization_config"' in model.config_json:
            advice = "The model is quantized: if the recipe is for plain weights, add dequantize."
            raise InputError(error.reason, f"{error.message} {advice}") from None
        if error.reason != Reason.RULE_MATCHES_NOTHING or not model.made_by or keeps_tensors(model.made_by):
            raise
        cause = "its manifest shows that it was converted already. Convert its original, or go back with restore."
        raise InputError(error.reason, f"{cause} {error.message}") from None


def _check_reversible(given: Given, options: PackOptions, like: Any, into: Into | None) -> None:
    for key, is_used, advice in (
        ("quantize", quantizes(options), _IN_STEPS),
        ("dequantize", dequantizes(options), _IN_STEPS),
        ("fold", any(rule.fold for rule in options.recipe.rules), "Run the recipe without it, on a folded original"),
        ("an adapter", given.adapter is not None, "Run reverse without it, and then merge it into the result"),
        ("apply", given.apply, "Run reverse without it, and then convert with apply and the inverse functions"),
    ):
        if is_used:
            raise InputError(Reason.NOT_REVERSIBLE, f"reverse cannot undo {key}. {advice}.")
    if like is None and into is None:
        raise InputError(
            Reason.INVALID_ARGUMENT,
            "reverse needs like, the original model, whose names and shapes the recipe is planned from.",
        )
    if options.HasField("shard"):
        shard = options.shard.rank, options.shard.world
        raise arguments.wrong_type(
            "shard", shard, "left out with reverse. Give all the shards as a list, in rank order"
        )
