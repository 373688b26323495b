"""Random values, written in place into a flat array, a cache-sized chunk at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from restride.tensors.dtypes import Array
from restride_server.fillers.cancellation import checkpoint

CHUNK = 1 << 15
SCRATCH_BYTES = 64 * CHUNK
"""The most that one draw allocates, however large its array."""
_ROUNDS = 4
_LEAST_BITS = 12
"""A permutation of fewer bits mixes badly."""


def generator(seed: int, name: str) -> np.random.Generator:
    """A stream that depends on the seed and the name alone, so that no tensor's values depend on another's."""
    return np.random.Generator(np.random.PCG64([seed, xxhash.xxh3_128_intdigest(name.encode())]))


def chunks(out: Array, step: int = CHUNK) -> Iterator[Array]:
    for start in range(0, len(out), step):
        checkpoint()
        yield out[start : start + step]


def constant(out: Array, value: "float | np.floating[Any]") -> None:
    for part in chunks(out):
        part.fill(value)


def uniform(rng: np.random.Generator, out: Array, low: float | Array, high: float | Array) -> None:
    """Floats from low to high. They stay inside, if the array's dtype holds both ends exactly.

    Bounds that are vectors, of at most a chunk, repeat along the array.
    """
    middle, half = low / 2 + high / 2, high / 2 - low / 2
    single = out.itemsize <= 4 and np.all((half == 0) | ((half > 1e-20) & (half < 1e20)))
    work, bits = (np.dtype(np.float32), 32) if single else (np.dtype(np.float64), 64)
    terms: list[Array] = [np.asarray(term, work) for term in (half / 2.0 ** (bits - 1), middle, low, high)]
    for part in chunks(out, len(low) if isinstance(low, np.ndarray) else CHUNK):
        scale, offset, least, most = (term[: len(part)] if term.ndim else term for term in terms)
        # Raw bits are cheaper than NumPy's floats, and the same in every version of it.
        raw = rng.bit_generator.random_raw(-(-len(part) * bits // 64)).view(f"i{bits // 8}")[: len(part)]
        values = part if out.dtype == work else np.empty(len(part), work)
        np.copyto(values, raw, casting="unsafe")
        values *= scale
        values += offset
        if least.ndim:  # NumPy's clip is slow with vectors.
            np.minimum(np.maximum(values, least, out=values), most, out=values)
        else:
            values.clip(least, most, out=values)
        if values is not part:
            part[:] = values


def normal(rng: np.random.Generator, out: Array, mean: float, std: float) -> None:
    work = np.float64 if out.itemsize > 4 else np.float32
    for part in chunks(out):
        part[:] = rng.standard_normal(len(part), work) * std + mean


def integers(rng: np.random.Generator, out: Array, low: int, high: int) -> None:
    """Integers from low to high, both included."""
    span = high - low + 1
    for part in chunks(out):
        raw = rng.bit_generator.random_raw(len(part))
        if span < 1 << 64:
            raw %= np.uint64(span)
        raw += np.uint64(low % (1 << 64))
        part[:] = raw if out.dtype == np.uint64 else raw.view(np.int64)


def distinct(rng: np.random.Generator, out: Array, low: int, high: int, avoided: Array) -> None:
    """Integers from low to high, none twice and none in `avoided`, which is sorted. There must be enough of them.

    Sampling would need a set of all that it has drawn. So this counts from 0 through a random permutation of the
    numbers of some bits, and keeps those that lie in the range. Each step of a round can be undone, so none repeats.
    """
    bits = max((high - low).bit_length(), _LEAST_BITS)
    mask, shift = np.uint64((1 << bits) - 1), np.uint64(bits // 2)
    keys = rng.bit_generator.random_raw((_ROUNDS, 2))
    step = min(CHUNK, 1 << max((len(out) + len(avoided)).bit_length(), _LEAST_BITS))
    counted = filled = 0
    while filled < len(out):
        checkpoint()
        numbers = np.arange(counted, min(counted + step, 1 << bits), dtype=np.uint64)
        counted += step
        for factor, term in keys:
            numbers *= factor | np.uint64(1)
            numbers += term
            numbers &= mask
            numbers ^= numbers >> shift
        offsets = numbers.compress(numbers <= np.uint64(high - low))
        values = (offsets + np.uint64(low % (1 << 64))).view(np.int64).astype(out.dtype, copy=False)
        if len(avoided):
            values = values[avoided.take(np.searchsorted(avoided, values), mode="clip") != values]
        values = values[: len(out) - filled]
        out[filled : filled + len(values)] = values
        filled += len(values)
