"""Runs a caller's functions on a source's tensors, one whole tensor at a time, when they are first read."""

import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from restride import arguments
from restride.errors import InputError, error_context, sanitize
from restride.formats.source import Source, StoredTensor
from restride.mapping.interfaces import Reader, Window
from restride.mapping.windows import ArrayReader
from restride.pipeline.adapter import is_embedding, is_token_table, with_tensors
from restride.pipeline.describe import describe
from restride.pipeline.heads import with_tied_head
from restride.reasons import Reason
from restride.recipes.parse import did_you_mean
from restride.recipes.patterns import PATTERN_TRIES, NameIndex, Pattern, as_glob
from restride.recipes.quantized.layers import quantized_layers
from restride.tensors.dtypes import Array

Function = Callable[[Array], Any]
ApplyArgument = Mapping[str, Function] | None

# Two threads may be reading two tensors.
_KEPT_RESULTS = 2


def applied(source: Source, functions: ApplyArgument) -> Source:
    """Tied tensors stay tied, and are computed once, if they all get the same function."""
    if functions is None:
        return source
    if not isinstance(functions, Mapping) or not all(
        isinstance(key, str) and callable(functions[key]) for key in functions
    ):
        raise arguments.wrong_type("apply", functions, 'a dict from patterns to functions, such as {"*.A_log": np.exp}')
    if not functions:
        return source
    with error_context("apply"):
        chosen = _chosen(functions, [tensor.name for tensor in source.tensors])
        _check_not_codes(source, chosen)
    if source.config_json and any(is_token_table(source.tensors[position].name) for position in chosen):
        source = with_tied_head(source)
    lock, kept = threading.Lock(), dict[int, ArrayReader]()

    def result(position: int, given: Reader) -> Reader:
        with lock:
            if position not in kept:
                if len(kept) == _KEPT_RESULTS:
                    del kept[next(iter(kept))]
                kept[position] = ArrayReader(_result(source.tensors[position], given, chosen[position]))
            return kept[position]

    tensors: list[StoredTensor] = []
    ties: dict[str, dict[int, StoredTensor]] = defaultdict(dict)
    for position, tensor in enumerate(source.tensors):
        own = tensor._replace(tied_to=None)
        if position in chosen:
            own = own._replace(open=partial(_LazyReader, tensor, partial(result, position)), is_applied=True)
        first = ties[tensor.tied_to or tensor.name].setdefault(id(chosen.get(position)), own)
        tensors.append(own if first is own else own._replace(open=first.open, tied_to=first.name))
    parted = (first.name for firsts in ties.values() if len(firsts) > 1 for first in firsts.values())
    return with_tensors(source, tensors, is_untied=any(map(is_embedding, parted)))


def _chosen(functions: Mapping[str, Function], names: Sequence[str]) -> dict[int, Function]:
    """As with rules, the first pattern that matches a tensor takes it."""
    index, chosen = NameIndex(names), dict[int, Function]()
    PATTERN_TRIES.check(sum(len(index.candidates(as_glob(text))) for text in functions))
    for text, function in functions.items():
        found = list(index.matching(as_glob(text)))
        if found and as_glob(text) != text:
            found = list(index.captures(Pattern(text)))
        if not (free := [position for position in found if position not in chosen]):
            cause = (
                f"matches no tensor of the source.{did_you_mean(text, names)} Patterns see the names before any rule."
            )
            if found:
                cause = "matches only tensors that an earlier pattern takes. Put it first, or join the functions."
            raise InputError(Reason.RULE_MATCHES_NOTHING, f"{sanitize(text)} {cause}")
        chosen.update(dict.fromkeys(free, function))
    return chosen


def _check_not_codes(source: Source, chosen: Mapping[int, Function]) -> None:
    weights = {layer.weight for layer in quantized_layers(describe(source).tensors).values()}
    for position in chosen:
        tensor = source.tensors[position]
        if position in weights or tensor.format or tensor.quantization or tensor.dtype.holds_several:
            raise InputError(
                Reason.INVALID_ARGUMENT,
                f"{sanitize(tensor.name)} holds the codes of a quantized layer, not its values. Add dequantize, or "
                "quantize to encode the result again.",
            )


class _LazyReader:
    strides_elements = None

    def __init__(self, tensor: StoredTensor, compute: Callable[[Reader], Reader]) -> None:
        self.shape, self._given, self._compute = tensor.shape, tensor.open(), compute
        self._result: Reader | None = None

    def read(self, window: Window | None = None, out: Array | None = None) -> Array:
        self._result = self._result or self._compute(self._given)
        return self._result.read(window, out)


def _result(tensor: StoredTensor, reader: Reader, function: Function) -> Array:
    name, dtype = sanitize(tensor.name), tensor.dtype
    reader.read(None, given := np.empty(tensor.shape, dtype.numpy))
    try:
        returned = function(given)
        values = np.asarray(returned)
    except Exception as error:
        error.add_note(f"In the function that apply has for {name}.")
        raise
    is_numeric = np.can_cast(values.dtype, np.complex128 if dtype.carrier.kind == "c" else np.float64, "same_kind")
    if values.shape != tensor.shape or not is_numeric:
        found = "None" if returned is None else f"{values.dtype} of the shape {values.shape}"
        raise InputError(
            Reason.INVALID_ARGUMENT,
            f"apply: the function for {name} returned {found}. Expected numbers of the shape {tensor.shape}, to cast "
            f"to {dtype.name}. To change a shape, use a rule.",
        )
    with np.errstate(all="ignore"):
        # The function may use an array of its own again, so that is copied.
        cast = values.astype(dtype.numpy, order="C", copy=values is not given)
        if values.dtype != cast.dtype and values.size and not _fits(values, cast):
            raise InputError(
                Reason.CAST_OVERFLOW,
                f"apply: the function for {name} returned a value that {dtype.name} cannot hold. Clip it, or convert "
                "the source to a wider dtype first.",
            )
    return cast


def _fits(values: Array, cast: Array) -> bool:
    if cast.dtype.kind in "iu":
        limits = np.iinfo(cast.dtype)
        return bool(limits.min - 1 < values.min().item() and values.max().item() < limits.max + 1)
    return bool(np.isfinite(cast).all() or np.array_equal(np.isfinite(cast), np.isfinite(values)))
