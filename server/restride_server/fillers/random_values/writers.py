"""Writes random values that keep to a range, or to a pattern."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from restride.tensors.dtypes import Array, DType
from restride_server.fillers.cancellation import checkpoint
from restride_server.fillers.domain.constraints import Bound, PatternKind
from restride_server.fillers.domain.steps import is_integer
from restride_server.fillers.random_values import draws
from restride_server.fillers.random_values.draws import generator
from restride_server.fillers.ranges.choice import Choice

_MOST_STRATIFIED = 1 << 14
_GOLDEN = 0x9E3779B97F4A7C15
_EXACT = 2.0**52


def write_range(out: Array, shape: Sequence[int], dtype: DType, choice: Choice, seed: int, name: str) -> None:
    if not len(out):
        return
    rng = generator(seed, name)
    if out.dtype.kind == "c":
        parts = out.view(out.real.dtype)
        draws.uniform(rng, parts, float(np.max(choice.low)), float(np.min(choice.high)))
        return
    low, high = choice.low, choice.high
    if not is_integer(dtype.code):
        low, high = _representable(low, high, dtype)
    by_column = np.ndim(low) or np.ndim(high) or np.ndim(choice.whole)
    if np.any(choice.whole) and len(out) <= _MOST_STRATIFIED and np.all(np.abs(low) + np.abs(high) < _EXACT):
        columns = np.broadcast_shapes(np.shape(low), np.shape(high), (1,) * len(shape))
        out[:] = _scaled(_stratified(shape, columns, seed, name), low, high, choice.whole).ravel()
    elif by_column and not np.any(choice.whole) and (period := _period(shape, low, high)) <= draws.CHUNK:
        rows = draws.CHUNK // period * period
        draws.uniform(rng, out, *(np.broadcast_to(bound, shape).flat[:rows] for bound in (low, high)))
    elif by_column:
        bounds = [np.broadcast_to(bound, shape).flat for bound in (low, high, choice.whole)]
        for index, part in enumerate(draws.chunks(out)):
            here = slice(index * draws.CHUNK, index * draws.CHUNK + len(part))
            part[:] = _scaled(rng.random(len(part)), *(bound[here] for bound in bounds))
    elif choice.whole:
        # A float cannot hold the greatest 64-bit integer, and rounds it up.
        most = (1 << (64 if out.dtype == np.uint64 else 63)) - 1
        draws.integers(rng, out, min(int(low), most), min(int(high), most))
    else:
        draws.uniform(rng, out, float(low), float(high))


def _period(shape: Sequence[int], low: Bound, high: Bound) -> int:
    """The number of elements after which the bounds repeat."""
    columns = np.broadcast_shapes(np.shape(low), np.shape(high), (1,) * len(shape))
    return math.prod(shape[next((axis for axis, size in enumerate(columns) if size > 1), len(shape)) :])


def _representable(low: Bound, high: Bound, dtype: DType) -> tuple[Bound, Bound]:
    """The nearest numbers of the type that lie inside the range, or with none the nearest to its start."""
    near_low, near_high = np.asarray(low).astype(dtype.numpy), np.asarray(high).astype(dtype.numpy)
    least = np.where(near_low.astype(np.float64) < low, np.nextafter(near_low, near_high), near_low)
    most = np.where(near_high.astype(np.float64) > high, np.nextafter(near_high, least), near_high)
    return least.astype(np.float64)[()], np.maximum(most, least).astype(np.float64)[()]


def _scaled(fractions: Array, low: Bound, high: Bound, whole: "bool | Array") -> Array:
    values = np.where(whole, low + np.floor(fractions * (high - low + 1)), low + fractions * (high - low))
    return np.asarray(np.minimum(values, high))


def _stratified(shape: Sequence[int], columns: Sequence[int], seed: int, name: str) -> Array:
    """Fractions such that the n of a column lie one in each n-th of the way from 0 to 1, in random order.

    A few indices then cover a whole table. Within its n-th, each moves on by the golden ratio from one seed to the
    next, so that even a single index covers its table in a few seeds.
    """
    order = sorted(range(len(shape)), key=lambda axis: columns[axis] == 1)
    count = math.prod(shape) // math.prod(columns)
    within = (generator(0, name).random((math.prod(columns), count)) + seed * _GOLDEN % 2**64 / 2**64) % 1
    fractions = generator(seed, name).permuted((np.arange(count) + within) / count, axis=1)
    return fractions.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))


def _lengths(rng: np.random.Generator, rows: int, parts: int, total: int, least: int, most: int) -> Array:
    """For each row, `parts` numbers from `least` to `most` that sum to `total`. There must be such numbers."""
    if not parts:
        return np.empty((rows, 0), np.int64)
    drawn = np.minimum(least + rng.multinomial(total - least * parts, np.full(parts, 1 / parts), rows), most)
    # What was cut off goes to the first parts that have room.
    left = total - drawn.sum(1, keepdims=True)
    room = np.minimum(most - drawn, left)
    return np.asarray(drawn + np.clip(left - (room.cumsum(1) - room), 0, room))


def _runs(rng: np.random.Generator, parts: int, total: int, least: int, most: int) -> Iterator[Array]:
    """As one row of `_lengths`, a chunk at a time. Each chunk gets its share of the total."""
    for start in range(0, parts, draws.CHUNK):
        checkpoint()
        end = min(start + draws.CHUNK, parts)
        yield _lengths(rng, 1, end - start, total * end // parts - total * start // parts, least, most)[0]


def write_lengths(out: Array, rng: np.random.Generator, size: int, total: int, least: int, most: int) -> None:
    """Rows of `size` numbers from `least` to `most`, each of which sums to `total`."""
    if not len(out):
        return
    for rows in draws.chunks(out.reshape(-1, size), max(draws.CHUNK // size, 1)):
        if size <= draws.CHUNK:
            rows[:] = _lengths(rng, len(rows), size, total, least, most)
            continue
        for part, drawn in zip(draws.chunks(rows[0]), _runs(rng, size, total, least, most), strict=True):
            part[:] = drawn


def write_offsets(out: Array, rng: np.random.Generator, size: int, kind: PatternKind, low: int, high: int) -> None:
    """Rows of `size` sorted offsets that cut the items from `low` to `high`, with no empty piece where that can be."""
    if not len(out):
        return
    parts, total, first = size - (kind is PatternKind.BOUNDARIES), high - low, int(kind is not PatternKind.ENDS)
    least = int(total >= parts)
    for rows in draws.chunks(out.reshape(-1, size), max(draws.CHUNK // size, 1)):
        rows[:, :first] = low
        if parts <= draws.CHUNK:
            rows[:, first:] = low + _lengths(rng, len(rows), parts, total, least, total).cumsum(1)[:, : size - first]
            continue
        end = low
        for part, drawn in zip(draws.chunks(rows[0, first:]), _runs(rng, parts, total, least, total), strict=False):
            part[:] = end + drawn.cumsum()[: len(part)]
            end += int(drawn.sum())


def write_segments(out: Array, rng: np.random.Generator, low: int, high: int) -> None:
    """Sorted ids from `low` to `high`, each at least once. There must be room for them."""
    start = 0
    for drawn in _runs(rng, high - low + 1, len(out), 1, len(out)) if len(out) else ():
        ends = start + drawn.cumsum()
        for part in draws.chunks(out[start : ends[-1]]):
            part[:] = low + np.searchsorted(ends, np.arange(start, start + len(part)), side="right")
            start += len(part)
        low += len(drawn)


def write_fused(out: Array, rng: np.random.Generator, row_bytes: int, kind: PatternKind, bits: int) -> None:
    """Random bytes, and at the end of each row a scale and a bias that spread its values about zero."""
    draws.integers(rng, out, 0, 255)
    real = np.dtype("<f4" if kind is PatternKind.FUSED_SINGLE else "<f2")
    for rows in draws.chunks(out.view(np.uint8).reshape(-1, row_bytes)):
        half = rng.uniform(0.5, 1, len(rows))
        pairs = np.stack([2 * half / (2**bits - 1), -half], 1).astype(real)
        rows[:, -2 * real.itemsize :] = pairs.view(np.uint8)
