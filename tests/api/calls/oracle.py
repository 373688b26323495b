"""Layouts by NumPy's pad, reshape and transpose, and random arrays to hold Restride to them."""

import json
import math
import re

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

DTYPES = ["bool", "uint8", "int16", "float32", "int64", "complex128", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2]


def vectors(shared, name):
    return json.loads((shared / "reference/vectors" / f"{name}.json").read_text())["cases"]


def iota(shape, dtype="int32", first=0):
    return np.arange(first, first + math.prod(shape)).astype(dtype).reshape(shape)


def noise(shape, dtype, seed=0):
    """Any bit pattern, NaNs included."""
    dtype = np.dtype(dtype)
    data = np.random.default_rng(seed).integers(1, 256, math.prod(shape) * dtype.itemsize, np.uint8)
    return (data % 2 if dtype == np.bool_ else data).view(dtype).reshape(shape)


def same_bits(found, expected):
    return (found.dtype, found.shape, found.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


def lay_out(logical, letters, layout, padding=None):
    """The logical array, whose axes are `letters`, in `layout`. `padding` broadcasts to the padded logical shape."""
    tokens = re.findall(r"\([A-Z]+\)|\d+[a-z]|[A-Z]", layout)
    blocks = {k: [(i, int(t[:-1])) for i, t in enumerate(tokens) if t.endswith(k.lower())] for k in letters}
    steps = [math.prod(size for _, size in blocks[letter]) for letter in letters]
    padded = np.zeros([-(-size // step) * step for size, step in zip(logical.shape, steps, strict=True)], logical.dtype)
    if padding is not None:
        padded[...] = padding
    padded[tuple(map(slice, logical.shape))] = logical
    lengths = {}
    for letter, size, step in zip(letters, padded.shape, steps, strict=True):
        lengths |= {letter: size // step, **dict(blocks[letter])}
    groups = [[index] if token[0].isdigit() else list(token.strip("()")) for index, token in enumerate(tokens)]
    order = [list(lengths).index(name) for group in groups for name in group]
    shape = [math.prod(lengths[name] for name in group) for group in groups]
    return np.ascontiguousarray(padded.reshape(list(lengths.values())).transpose(order)).reshape(shape)


@st.composite
def layouts(draw, letters):
    blocks = draw(st.lists(st.tuples(st.sampled_from([1, 2, 3, 4, 8]), st.sampled_from(letters)), max_size=3))
    tokens = draw(st.permutations([*letters, *(f"{size}{letter.lower()}" for size, letter in blocks)]))
    text = "".join(tokens)
    return re.sub("[A-Z]{2,3}", r"(\g<0>)", text, count=1) if draw(st.booleans()) else text


@st.composite
def restrided(draw, array):
    """An equal, writable array that lies in another order, with steps and reversed axes."""
    order = draw(st.permutations(range(array.ndim)))
    steps = [draw(st.sampled_from([1, 1, -1, 2, -3])) for _ in order]
    base = noise([array.shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)], array.dtype, 1)
    view = base[(*(slice(None, None, step) for step in steps), ...)].transpose(np.argsort(order))
    view[...] = array
    return view
