"""Plans a conversion from all that a caller may ask for, and checks it before any data is read."""

import os
from contextlib import ExitStack
from typing import Any, NamedTuple

from restride import arguments
from restride.errors import InputError, error_context
from restride.formats.source import Source
from restride.manifest.maps import from_manifest
from restride.mapping.conversion import Conversion
from restride.mapping.tensor_map import TensorMap
from restride.pipeline.open import ConfigArgument, GivenModel, open_given
from restride.pipeline.planning import plan_file
from restride.pipeline.provenance import warn_if_misread
from restride.pipeline.reverse import reversed_source
from restride.pipeline.sinks import Into
from restride.pipeline.targets import check_fits, open_target
from restride.reasons import Reason
from restride.recipes.parse import RecipeArgument
from restride.remote.transport.interface import Session
from restride.v1.pack_pb2 import Manifest, PackOptions


class Planned(NamedTuple):
    manifest: Manifest
    tensor_map: TensorMap
    """The one that the manifest stores."""
    conversion: Conversion
    model: GivenModel
    """The model whose config and other files the result keeps: the source, or in reverse the original."""
    sources: list[GivenModel]


def plan_conversion(
    session: Session,
    source: Any,
    options: PackOptions,
    format: str,
    *,
    recipe: RecipeArgument,
    like: Any,
    reverse: bool,
    config: ConfigArgument,
    module: Any,
    key: str | None = None,
    into: Into | None = None,
    with_companions: bool = False,
) -> Planned:
    """`recipe` is what `options.recipe` was read from, for messages."""
    if reverse:
        _check_reversible(options, like, into)
        shards = source if isinstance(source, list | tuple) else [source]
        sources = [open_given(session, shard, key=key, as_stored=True) for shard in shards]
        original = into.given if like is None and into else like
        model = open_given(
            session, original, config=config, module=module, as_stored=True, with_companions=with_companions
        )
    else:
        model = open_given(session, source, config=config, module=module, key=key, with_companions=with_companions)
        sources = [model]
    model.describe(options)
    if into:
        into.describe(options)
    with ExitStack() as subjects:
        for subject in filter(None, ["" if reverse else model.title, isinstance(recipe, str | os.PathLike) and recipe]):
            subjects.enter_context(error_context(subject))
        if reverse:
            tensors, manifest = _plan_backwards(session, sources, model, options, format, into)
        else:
            tensors, manifest = model.source, plan_file(session, model.source, options, format)
    tensor_map = from_manifest(manifest).tensor_map
    if not reverse:
        warn_if_misread(model.source, tensor_map)
    if like is not None and not reverse:
        check_fits(tensor_map.outputs, open_target(session, like), "like")
    if into:
        check_fits(tensor_map.outputs, into.target, "into")
        into.check_quantization(manifest)
    return Planned(manifest, tensor_map, tensors.conversion(tensor_map), model, sources)


def _plan_backwards(
    session: Session, shards: list[GivenModel], like: GivenModel, options: PackOptions, format: str, into: Into | None
) -> tuple[Source, Manifest]:
    """The result is a model in its own right, so its manifest stores no conversion."""
    dtypes = {name: each.dtype for name, each in into.target.items() if each.dtype} if into else {}
    tensors, origins = reversed_source(session, shards, like, options, dtypes)
    placing = PackOptions(alignment_bytes=options.alignment_bytes, max_bucket_bytes=options.max_bucket_bytes)
    if options.HasField("device"):
        placing.device.CopyFrom(options.device)
    manifest = plan_file(session, tensors, placing, format)
    for entry, origin in zip(manifest.tensors, origins, strict=True):
        entry.reason = origin
    return tensors, manifest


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
