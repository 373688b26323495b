"""Turns what the analysis found of a tensor into a Blob of random values, with its evidence."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from restride.errors import sanitize
from restride.formats.model import checked_shape
from restride.reasons import Reason
from restride.tensors import dtypes
from restride.tensors.dtypes import Array, DType
from restride_server.fillers.analysis import Analysis
from restride_server.fillers.blob import Blob
from restride_server.fillers.domain.constraints import Pattern, PatternKind, Usage, ValueConstraint
from restride_server.fillers.domain.expressions import value_of
from restride_server.fillers.domain.steps import AbstractValue, number
from restride_server.fillers.model_inputs import ModelInput
from restride_server.fillers.overrides import contradiction
from restride_server.fillers.random_values import draws, writers
from restride_server.fillers.random_values.draws import generator
from restride_server.fillers.ranges import choice, hints
from restride_server.fillers.ranges.choice import Choice

_ITEMS_IN_A_SEGMENT = 4


def random_blob(model_input: ModelInput, analysis: Analysis, around: hints.Neighbours, seed: int) -> Blob:
    abstract = analysis.abstract_values[model_input.name]
    constraint = abstract.constraint
    dtype = model_input.dtype or dtypes.from_name(constraint.dtype or ("int64" if abstract.counts else "float32"))
    shape = checked_shape(abstract.sizes, dtype, Reason.CONTRADICTORY_CONSTRAINTS)
    if constraint.by_column and not _fits(constraint, shape):
        constraint = constraint.flat().loosened()
    if model_input.range:
        chosen = choice.given(model_input.range, constraint, dtype)
    elif abstract.counts:
        chosen = _counted(abstract, constraint, dtype, analysis)
    else:
        chosen = choice.choose(
            constraint, dtype, hints.guess(replace(model_input, dtype=dtype), shape, around), around.length
        )
    blob = Blob(
        model_input.name,
        dtype,
        shape,
        partial(writers.write_range, shape=shape, dtype=dtype, choice=chosen, seed=seed, name=model_input.name),
        chosen.reason,
        2 * draws.SCRATCH_BYTES * min(math.prod(shape), draws.CHUNK) // draws.CHUNK,
        proven=chosen.proven,
        bounds=(float(np.min(chosen.low)), float(np.max(chosen.high))),
        shape_reason=_shape_reason(model_input, abstract, analysis),
    )
    if constraint.pattern is not None and not (
        model_input.range and constraint.pattern.kind is not PatternKind.LENGTHS and math.prod(shape) == 1
    ):
        blob = _patterned(blob, constraint, constraint.pattern, model_input.range is not None, seed)
    if blob.proven and (gap := _gap_in_proof(model_input, abstract, analysis)):
        return replace(blob, proven=False, reason=f"unproven: {gap}; {blob.reason}")
    return blob


def _gap_in_proof(model_input: ModelInput, abstract: AbstractValue, analysis: Analysis) -> str:
    """Why the model may fail on a tensor whose values suit the operators that bound them."""
    is_given, constraint = model_input.range is not None, abstract.constraint
    decides_sizes = bool(abstract.counts) or abstract.uniform is not None
    if analysis.broken and (model_input.symbols or (decides_sizes and not is_given)):
        return "no sizes were found that suit every operator"
    if is_given or constraint.used_as(Usage.MASK):
        return ""
    if abstract.counts and constraint.pattern:
        return "it is also a size"
    return abstract.unchecked and f"no rule tells whether it suits {abstract.unchecked}"


def _fits(constraint: ValueConstraint, shape: tuple[int, ...]) -> bool:
    """Whether the columns of its bounds are its own. They may not be in a graph whose shapes don't agree."""
    columns = [np.shape(end) for interval in constraint.intervals for end in (interval.low, interval.high)]
    try:
        return np.broadcast_shapes(shape, *columns) == shape
    except ValueError:
        return False


def _counted(abstract: AbstractValue, constraint: ValueConstraint, dtype: DType, analysis: Analysis) -> Choice:
    values = np.array([number(count) for count in abstract.counts], np.float64)
    symbol = analysis.symbols.of(abstract.counts[0])
    bound = values if len(values) > 1 else float(values[0])
    return choice.counted(bound, constraint, dtype, f"a size, {symbol.reason if symbol else 'as given'}")


def _shape_reason(model_input: ModelInput, abstract: AbstractValue, analysis: Analysis) -> str:
    sizes = {}
    for axis, dim in zip(model_input.axes or (), abstract.dims, strict=True):
        if isinstance(axis, str):
            symbol = analysis.symbols.of(dim)
            sizes[axis] = f"{sanitize(axis)} = {value_of(dim):.0f} {symbol.reason if symbol else 'by its name'}"
    notes = [", ".join(sizes.values())] if sizes else []
    if sizes and analysis.broken:
        notes.append(f"these sizes are unproven, as {analysis.broken[0]}")
    return "; ".join(notes)


def _patterned(blob: Blob, constraint: ValueConstraint, pattern: Pattern, is_given: bool, seed: int) -> Blob:
    if constraint.conflicting is not None:
        raise contradiction(f"it must hold {pattern.reason}, and also {constraint.conflicting.reason}.")
    count, size = math.prod(blob.shape), blob.shape[-1] if blob.shape else 1
    limits = (choice.type_range(blob.dtype) & constraint.needed).flat()
    low, high = map(int, blob.bounds) if is_given and blob.bounds else (0, int(min(limits.high, 2**62)))
    reason = pattern.reason
    draw: Callable[[Array, np.random.Generator], None]
    if pattern.kind is PatternKind.LENGTHS:
        cap = "as given" if is_given else limits.high_reason
        if not low * size <= pattern.total <= high * size:
            raise contradiction(f"it must hold {reason}, but its {size} can only lie from {low} to {high} ({cap}).")
        if constraint.safe and not is_given and pattern.total <= (safe := constraint.safe.flat()).high * size:
            high, cap = (int(safe.high), safe.high_reason) if safe.high < high else (high, cap)
        low = max(low, int(pattern.total >= size and not (is_given and high == 0)))
        reason += f", each {cap}" if high < pattern.total else ""
        high = min(high, pattern.total - low * (size - 1))
        draw = partial(writers.write_lengths, size=size, total=pattern.total, least=low, most=high)
    elif pattern.kind is PatternKind.SEGMENTS:
        is_bounded = is_given or (constraint.needed is not None and math.isfinite(constraint.needed.flat().high))
        high = min(high, low + max(count if is_bounded else -(-count // _ITEMS_IN_A_SEGMENT), 1) - 1)
        draw = partial(writers.write_segments, low=low, high=high)
    elif pattern.kind <= PatternKind.BOUNDARIES:
        high = high if is_given else min(high, pattern.total)
        draw = partial(writers.write_offsets, size=size, kind=pattern.kind, low=low, high=high)
    elif is_given or blob.dtype.width_bytes > 1 or size < (9 if pattern.kind is PatternKind.FUSED_SINGLE else 5):
        return blob if is_given else replace(blob, proven=False, reason=f"unproven: it cannot hold {reason}")
    else:
        high = 255
        draw = partial(writers.write_fused, row_bytes=size, kind=pattern.kind, bits=pattern.total)

    def write(out: Array) -> None:
        draw(out, generator(seed, blob.name))

    return replace(blob, write=write, reason=reason, proven=True, bounds=(low, high))
