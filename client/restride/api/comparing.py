"""Compares two models by their values, and drafts the recipe between them."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from restride.api.convert import convert
from restride.cancellation import Cancellation
from restride.errors import InputError, warn
from restride.formats.source import EntryUndecidedError, Source, StoredTensor, loading, within_memory
from restride.io.watching import check_sources, watching_sources
from restride.pipeline.decode import decoded, stored_parts
from restride.pipeline.describe import describe
from restride.pipeline.open import ConfigArgument, open_source
from restride.pipeline.run import Progress, Runner
from restride.recipes.config import main_float
from restride.recipes.quantized.layers import QUANTIZED
from restride.remote.transport.interface import Session
from restride.tensors.dtypes import Array, DType
from restride.v1.pack_pb2 import Manifest, PackOptions

if TYPE_CHECKING:
    from restride.compare.diff import Diff
    from restride.compare.draft import Draft


def diff(
    session: Session,
    a: Any,
    b: Any,
    *,
    key: str | None = None,
    target_key: str | None = None,
    progress: Progress | None = None,
) -> "Diff":
    """Compares two models by their values, whatever their names, layouts and formats are.

    Quantized layers are decoded first, so the errors show what quantizing cost.

    Args:
        a: The original: anything that `convert` takes as its source, or the result of `fetch`.
        b: The model to explain, likewise.
        key: The entry of a PyTorch checkpoint that holds `a`.
        target_key: The same for `b`.
        progress: Called with the bytes of `b` that were examined, and its bytes in all.

    Returns:
        `.equal`, `.unused`, and `.tensors`, which has a record for each name of `b`.

    Raises:
        restride.Error: A model cannot be read, or only one of them has a quantized layer that no config explains.

    Example:
        >>> import numpy as np, restride
        >>> k, v = np.random.default_rng(0).normal(size=(2, 4, 8))
        >>> result = restride.diff({"k": k, "v": v}, {"k": v, "v": k + 0.5})
        >>> [(name, tensor.status, tensor.sources) for name, tensor in result.tensors.items()]
        [('k', 'derived', ['v']), ('v', 'changed', ['v'])]
    """
    from restride.compare.diff import diff_models
    from restride.compare.models import Model

    stop = session.cancellation or Cancellation()
    with within_memory("the models"), watching_sources():
        stored = [_open(session, a, key), _open_target(session, b, target_key)]
        plain = [_decoded(session, source) for source in stored]
        refusals = [source for source in plain if isinstance(source, InputError)]
        if len(refusals) == 1 and (not _both_have_codes(*stored) or any(map(_formats, plain))):
            raise refusals[0]
        if refusals:
            warn(f"the codes of quantized layers are compared as they are stored. {refusals[0].message}")
        pairs = zip(stored, plain, strict=True)
        sources = [own if isinstance(made, InputError) else _with_unread(own, made) for own, made in pairs]
        result = diff_models(Model(sources[0], stop), Model(sources[1], stop, progress))
        check_sources()
    return result


def draft(
    session: Session,
    source: Any,
    target: Any,
    config: ConfigArgument = None,
    *,
    key: str | None = None,
    target_key: str | None = None,
    progress: Progress | None = None,
) -> "Draft":
    """Drafts the recipe that turns one model into another, such as the input of a script into its output.

    It runs the recipe and compares the result, so every tensor that is not unexplained is exact on these weights.

    Args:
        source: The original: anything that `convert` takes as its source, or the result of `fetch`.
        target: What the recipe should make of it, likewise.
        config: As in `convert`. Sizes are named by the keys of the source's config.
        key: The entry of a PyTorch checkpoint that holds the source.
        target_key: The same for the target.
        progress: As in `diff`. The recipe is checked after the last call.

    Returns:
        `.text` and `.recipe`, with the target's names that are `.unexplained` or `.unproven`.

    Raises:
        restride.Error: A model or the config cannot be read, or the recipe would be beyond a limit.

    Example:
        >>> import numpy as np, restride
        >>> q, k = np.random.default_rng(0).normal(size=(2, 4, 8))
        >>> restride.draft({"q": q, "k": k}, {"qk": np.concatenate([q, k]).T}).recipe["rule"]
        [{'match': ['q', 'k'], 'rename': 'qk', 'from': 'OI', 'to': 'IO', 'join': 'O'}]
    """
    from restride.compare.draft import Quantizing, draft_recipe
    from restride.compare.models import Model

    stop = session.cancellation or Cancellation()
    with within_memory("the models"), watching_sources():
        original, wanted = _open(session, source, key, config), _open_target(session, target, target_key)
        plain, settings, quantizing = _decoded(session, wanted), dict[str, Any](), None
        formats = _formats(_decoded(session, original))
        # Codes of one format on both sides, or of an unknown one on either, are moved as they are stored.
        is_unknown = formats is None or (not _formats(plain) and _both_have_codes(original, wanted))
        if isinstance(plain, Source) and not is_unknown and formats != _formats(plain):
            if formats:
                dtype = main_float(named.tensor for named in describe(plain).tensors)
                settings = {"dequantize": True} | ({"dtype": dtype} if dtype else {})
                original = decoded(original, PackOptions(**settings), session.engine, stop)
            if _formats(plain):
                round_trip = partial(_round_trip, session, original)
                quantizing = Quantizing(_with_unread(wanted, plain), stored_parts(wanted), round_trip)
        runner = Runner(session.engine(), stop)
        result = draft_recipe(Model(original, stop), Model(wanted, stop, progress), runner, settings, quantizing)
        check_sources()
    return result


def _open(session: Session, given: Any, key: str | None, config: ConfigArgument = None) -> Source:
    """What was fetched brings its config along."""
    source = open_source(session, given, config=config, key=key, prefer_unprepared=True)
    if not source.config_json and isinstance(manifest := getattr(given, "manifest", None), Manifest):
        file = manifest.file
        return replace(source, config_json=file.converted_config_json or file.config_json)
    return source


def _open_target(session: Session, given: Any, key: str | None) -> Source:
    try:
        return _open(session, given, key)
    except EntryUndecidedError as error:
        advice = "For this second model, the option is --target-key (target_key= in Python)."
        raise InputError(error.reason, f"{error.message} {advice}") from None


def _decoded(session: Session, source: Source) -> Source | InputError:
    try:
        return decoded(source, PackOptions(dequantize=True), session.engine, session.cancellation)
    except InputError as error:
        return error


def _formats(source: Source | InputError) -> set[str] | None:
    return None if isinstance(source, InputError) else {tensor.decoded_from for tensor in source.tensors} - {""}


def _both_have_codes(*sources: Source) -> bool:
    """Under other names, codes may not be known for what they are."""
    first, second = (
        {tensor.dtype for tensor in source.tensors if tensor.dtype.code in QUANTIZED and len(tensor.shape) > 1}
        for source in sources
    )
    return not first.isdisjoint(second)


def _round_trip(session: Session, source: Source, cast: str, format: str, dtype: DType) -> Source:
    """Each tensor as it is after encoding and decoding. One that cannot be encoded is zeros."""

    def values(tensor: StoredTensor) -> Array:
        try:
            rule = {"match": "*", "dtype": cast, "quantize": format}
            codes = convert(session, {"layer.weight": tensor.read()}, recipe={"rule": [rule]})
            return np.asarray(convert(session, codes, dequantize=True, dtype=dtype.name)["layer.weight"])
        except InputError:
            return np.zeros(tensor.shape, dtype.numpy)

    tensors = [own._replace(dtype=dtype, open=loading(partial(values, own))) for own in source.tensors]
    return replace(source, tensors=tensors)


def _with_unread(stored: Source, plain: Source) -> Source:
    """Decoding leaves out the scales of activations, but models that differ in them are not equal."""
    if plain is stored:
        return plain
    known = {tensor.name for tensor in plain.tensors}.union(*stored_parts(stored).values())
    return replace(plain, tensors=[*plain.tensors, *(own for own in stored.tensors if own.name not in known)])
