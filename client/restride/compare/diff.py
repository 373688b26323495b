"""Tells for each tensor of one model whether it is equal to, derived from or changed from those of another."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Literal

import numpy as np

from restride.compare.guessing import Guesser
from restride.compare.models import Model, are_equal, bits_of, cast, chunks
from restride.compare.placement import in_order
from restride.compare.rules import described
from restride.compare.tracing import Cover, Effort, SourcePiece, Trace, Tracer
from restride.tensors.dtypes import Array, DType

# A tensor that is closer than this to its namesake is looked up, but not searched for.
_NEAR_ERROR = 0.5


@dataclass(frozen=True, slots=True)
class TensorDiff:
    """How one tensor of `b` relates to `a`."""

    status: Literal["equal", "derived", "changed", "new"]
    """See [the statuses](drafting.md#what-diff-reports)."""
    sources: list[str]
    """The tensors of `a` that it comes from, in the order in which it holds them."""
    max_error: float | None = 0.0
    """The largest |b - a|. It is 0 if the tensor is equal or derived, and None if it is new."""
    relative_error: float | None = 0.0
    """‖b - a‖ / ‖a‖, likewise."""
    how: str = ""
    """For a derived tensor, what was done, such as "joined, transposed"."""


@dataclass(frozen=True, slots=True)
class Diff:
    """The result of `diff(a, b)`."""

    tensors: dict[str, TensorDiff]
    """By the names of `b`."""
    unused: list[str]
    """The names of `a` that nothing in `b` comes from."""

    @property
    def equal(self) -> bool:
        """Whether both have the same names, dtypes, shapes and bits."""
        return not self.unused and all(tensor.status == "equal" for tensor in self.tensors.values())


def diff_models(a: Model, b: Model) -> Diff:
    tracer, results = Tracer(a, b), dict[int, TensorDiff]()
    efforts = dict[int, Effort]()
    for target, name in enumerate(b.names):
        source = a.indices.get(name)
        if source is None or a.source.tensors[source].shape != b.source.tensors[target].shape:
            efforts[target] = Effort.SEARCH
            continue
        b.note_examined(target)
        shape, dtype, before, after = b.shapes[target], b.dtypes[target], _numbers(a, source), _numbers(b, target)
        piece, is_cast = SourcePiece(source, in_order(shape, shape)), a.dtypes[source] is not dtype
        if before.size != after.size:  # Only one of them is packed.
            results[target] = TensorDiff("changed", [name], math.nan, math.nan)
        elif Cover(a, b, target).fits(piece) if is_cast else are_equal(a.values(source), b.values(target)):
            tracer.record(target, Trace([piece]))
            if not is_cast:
                results[target] = TensorDiff("equal", [name])
        else:
            max_error, relative_error, may_be_permuted = _errors(before, after, dtype)
            # The search follows no cast from floats to integers, nor to complex numbers.
            if not max_error and before.dtype != after.dtype and _is_cast(before, after):
                results[target] = TensorDiff("derived", [name], how=f"cast to {dtype.name}")
                continue
            results[target] = TensorDiff("changed", [name], max_error, relative_error)
            by_error = Effort.LOOK_UP if relative_error < _NEAR_ERROR else Effort.EVIDENT
            efforts[target] = Effort.NAMESAKE if may_be_permuted else by_error
    kept = set(tracer.used)
    tracer.trace_all(efforts)
    Guesser(tracer).guess_constants([at for at in efforts if at not in results or b.is_constant(at)])
    uses = Counter(source for trace in tracer.traces.values() for source in trace.sources)
    for target, trace in tracer.traces.items():
        if (known := results.get(target)) and (known.status == "equal" or _is_mere_change(a, b, target, trace, kept)):
            continue
        how = described(a, b, target, trace, is_shared=uses[trace.sources[0]] > 1)
        if any(a.dtypes[source] is not b.dtypes[target] for source in trace.sources):
            how.append(f"cast to {b.dtypes[target].name}")
        if not how:  # Only the bits of its NaNs differ.
            continue
        results[target] = TensorDiff("derived", [a.names[source] for source in trace.sources], how=", ".join(how))
    tensors = {name: results.get(target) or TensorDiff("new", [], None, None) for target, name in enumerate(b.names)}
    used = {name for tensor in tensors.values() for name in tensor.sources}
    return Diff(tensors, [name for name in a.names if name not in used])


def _is_mere_change(a: Model, b: Model, target: int, trace: Trace, kept: set[int]) -> bool:
    """A tensor that was set to zero is no copy of some other bias, and one that was pruned is not padded."""
    if a.indices[b.names[target]] in trace.sources:
        return trace.size < b.size(target)
    return b.is_constant(target) and not kept.isdisjoint(trace.sources)


def _numbers(model: Model, index: int) -> Array:
    """Its values, with the halves of a complex128 together."""
    values = model.values(index)
    return values.view(complex) if model.dtypes[index].width_bytes > 8 else values


def _is_cast(before: Array, after: Array) -> bool:
    with np.errstate(all="ignore"):
        return before.dtype.kind != "c" and all(
            before[chunk].astype(after.dtype).tobytes() == after[chunk].tobytes() for chunk in chunks(before.size)
        )


def _errors(a: Array, b: Array, dtype: DType) -> tuple[float, float, bool]:
    """The largest and the relative error, and whether the bits have the same sum, as they do after a permutation."""
    largest, error, norm, sums = 0.0, 0.0, 0.0, 0
    with np.errstate(all="ignore"):
        for chunk in chunks(a.size):
            first, second = a[chunk], b[chunk]
            own = _quick_errors(first, second) or _exact_errors(first, second)
            largest = float(np.maximum(largest, own[0]))
            error, norm = math.hypot(error, own[1]), math.hypot(norm, own[2])
            sums += _sum_of_bits(cast(first, dtype) if a.dtype.kind != "c" else first) - _sum_of_bits(second)
    relative_error = error / norm if norm else error and error * math.inf
    return largest, relative_error, sums % (1 << 8 * min(b.itemsize, 8)) == 0


def _sum_of_bits(values: Array) -> int:
    bits = values.view(f"u{min(values.itemsize, 8)}")
    return int(np.add.reduce(bits, dtype=bits.dtype))


def _quick_errors(first: Array, second: Array) -> tuple[float, float, float] | None:
    """The largest difference, and the norms of the difference and of `first`. None unless float32 holds them well."""
    a, b = _widened(first), _widened(second)
    if a is None or b is None:
        return None
    norm = float(a @ a)
    difference = b - a if np.may_share_memory(b, second) else np.subtract(b, a, b)
    largest, error = max(float(difference.max()), -float(difference.min())), float(difference @ difference)
    is_held = 1e-25 < norm < math.inf and (1e-25 < error < math.inf or error == largest == 0)
    return (largest, math.sqrt(error), math.sqrt(norm)) if is_held else None


def _widened(values: Array) -> Array | None:
    if values.dtype == np.float16:  # NumPy's own cast is several times slower.
        bits = np.left_shift(values.view(np.int16), 13, dtype=np.int32)
        bits &= np.int32(-0x70002000)
        wide = np.multiply(bits.view(np.float32), np.float32(2.0**112), bits.view(np.float32))
        return wide if max(wide.max(), -wide.min()) < 65536 else None
    if values.dtype.type.__name__ == "bfloat16":
        return np.left_shift(bits_of(values), 16, dtype=np.uint32).view(np.float32)
    return values if values.dtype == np.float32 else None


def _exact_errors(first: Array, second: Array) -> tuple[float, float, float]:
    """A NaN or an infinity that both have in one place is no difference."""
    a, b = (own.astype(complex if own.dtype.kind == "c" else float) for own in (first, second))
    is_same = (a == b) | (np.isnan(a) & np.isnan(b))
    differences = np.where(is_same, 0, np.abs(b - a))
    if first.dtype == second.dtype and first.dtype.kind in "iu":  # A float cannot tell large integers apart.
        differences = bits_of(np.maximum(first, second) - np.minimum(first, second)).astype(float)
    return float(differences.max()), _norm(differences), _norm(np.abs(a[np.isfinite(a)]))


def _norm(magnitudes: Array) -> float:
    largest = float(magnitudes.max(initial=0))
    return largest * float(np.linalg.norm(magnitudes / largest)) if 0 < largest < math.inf else largest
