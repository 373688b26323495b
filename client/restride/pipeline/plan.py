"""Plans a conversion from all that a caller may ask for, and checks it before any data is read."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from restride import arguments
from restride.errors import InputError, error_context, warn
from restride.formats.source import Source
from restride.mapping.interfaces import Conversion
from restride.mapping.tensor_map import keeps_tensors
from restride.pipeline.adapter import AdapterArgument, merged
from restride.pipeline.apply import ApplyArgument, applied
from restride.pipeline.describe import describe, plan_model
from restride.pipeline.evidence import evidence_of
from restride.pipeline.open import ConfigArgument, open_source
from restride.pipeline.options import CheckedOptions
from restride.pipeline.reverse import plan_backwards
from restride.pipeline.sinks import Into
from restride.pipeline.targets import check_fits, open_target
from restride.reasons import Reason
from restride.remote.transport.interface import Session
from restride.v1.pack_pb2 import Manifest, PackOptions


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


def plan_conversion(
    session: Session, given: Given, options: CheckedOptions, *, into: Into | None = None, with_companions: bool = False
) -> PlannedConversion:
    """`with_companions` also downloads a tokenizer."""

    def open_model(model: Any, key: str | None, *, prefer_unprepared: bool) -> Source:
        return open_source(
            session,
            model,
            config=given.config,
            module=given.module,
            key=key,
            prefer_unprepared=prefer_unprepared,
            with_companions=with_companions,
        )

    message = options.message
    files: Sequence[Path] = ()
    if given.reverse:
        _check_no_arithmetic(given)
        _check_reversible(message, options.like, into)
        shards = given.source if isinstance(given.source, list | tuple) else [given.source]
        if len({shard.version for shard in shards if isinstance(shard, dict) and hasattr(shard, "version")}) > 1:
            raise InputError(
                Reason.SHARDS_MISMATCH, "the shards were fetched from different versions. Use one for all."
            )
        sources = [open_source(session, shard, key=given.key) for shard in shards]
        model = open_model(into.given if options.like is None and into else options.like, None, prefer_unprepared=False)
        with error_context(options.recipe_title):
            conversion, manifest = plan_backwards(sources, model, message, into.dtypes if into else {})
    else:
        model = open_model(given.source, given.key, prefer_unprepared=True)
        if into and model.given and (given.adapter is not None or given.apply):
            model = replace(model, tensors=[own._replace(open=into.sheltering(own.open)) for own in model.tensors])
        model, files = merged(model, given.adapter, session.engine, with_companions=with_companions)
        sources = [model := applied(model, given.apply)]
        if into:
            into.describe(message)
        evidence = evidence_of(model) if message.recipe.preset or model.manifest else None
        with error_context(model.title), _noting_conversion(model), error_context(options.recipe_title):
            tensor_map, manifest, warnings = plan_model(describe(model, evidence), message)
        for warning in warnings:
            warn(warning)
        conversion = model.conversion(tensor_map)
        if options.like is not None:
            check_fits(manifest, open_target(session, options.like), "the result", "`like`")
    if into:
        into.check_fits(manifest, "the result")
    return PlannedConversion(conversion, manifest, model, sources, files)


@contextmanager
def _noting_conversion(model: Source) -> Iterator[None]:
    """An earlier conversion is the likeliest cause of a rule that finds nothing."""
    try:
        yield
    except InputError as error:
        if error.reason != Reason.RULE_MATCHES_NOTHING or not model.made_by or keeps_tensors(model.made_by):
            raise
        cause = "its manifest shows that it was converted already. Convert its original, or go back with restore."
        raise InputError(error.reason, f"{cause} {error.message}") from None


def _check_no_arithmetic(given: Given) -> None:
    if given.adapter is not None:
        cause = "reverse cannot take an adapter out again. Run reverse without it, and then merge it into the result."
        raise InputError(Reason.NOT_REVERSIBLE, cause)
    if given.apply:
        cause = (
            "reverse cannot undo apply. Run reverse without it, and then convert with apply and the inverse functions."
        )
        raise InputError(Reason.NOT_REVERSIBLE, cause)


def _check_reversible(options: PackOptions, like: Any, into: Into | None) -> None:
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
