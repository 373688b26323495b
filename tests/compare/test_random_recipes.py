"""What NumPy does with random steps, a draft must do to other weights, and a diff must call derived.

`RANDOM_RECIPES=120:5000` tries those seeds.
"""

import os
import random
from itertools import pairwise

import numpy as np
import pytest

import restride
from tests.compare.models import BFLOAT16, assert_replaces, weights

SEEDS = range(*map(int, os.environ.get("RANDOM_RECIPES", "120").split(":")))


def random_layout(rng, axes):
    """The axes in some order, with some neighbours merged."""
    order = rng.sample(axes, len(axes))
    edges = [0, *(at for at in range(1, len(order)) if rng.random() < 0.6), len(order)]
    return [order[begin:end] for begin, end in pairwise(edges)]


def stored(logical, layout):
    """Axes that the layout lacks have length 1."""
    order = [axis for merged in layout for axis in merged]
    rest = [axis for axis in range(logical.ndim) if axis not in order]
    shape = [np.prod([logical.shape[axis] for axis in merged], dtype=int) for merged in layout]
    return np.ascontiguousarray(logical.transpose(rest + order)).reshape(shape)


def unstored(array, layout, shape):
    order = [axis for merged in layout for axis in merged]
    order = [axis for axis in range(len(shape)) if axis not in order] + order
    return array.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))


def random_script(seed):
    """Gives the shapes of a model with two layers, and a function that converts one. Axis 0 counts a stack."""
    rng = random.Random(seed)
    stacking, fusing = rng.choice(["", "", "stack", "unstack"]), rng.choice(["", "join", "split"])
    letters = list(range(1, rng.randint(2, 4) + 1))
    sizes = [rng.randint(2, 5) if stacking else 1, *(rng.choice([2, 3, 4, 5, 6, 8, 12]) for _ in letters)]
    along, others = letters[0], letters[1:] if fusing else letters
    sizes[letters[-1]] = rng.choice([16, 20, 24])
    parts = [rng.choice([1, 2, 3, 4, 6]) for _ in range(rng.randint(2, 3))] if fusing else [sizes[along]]
    parts = [parts[0]] * len(parts) if rng.random() < 0.4 else parts
    resize = {axis: max(sizes[axis] + rng.choice([-3, -1, 1, 2, 5]), 2) for axis in others if rng.random() < 0.15}
    orders = {
        axis: rng.sample(range(sizes[axis]), sizes[axis])
        for axis in others
        if axis not in resize and sizes[axis] <= 6 and rng.random() < 0.2
    }
    flips = [axis for axis in letters if rng.random() < 0.15]
    before, after = (random_layout(rng, letters + [0] * (stacking == own)) for own in ("unstack", "stack"))
    dtype = rng.choice([BFLOAT16, BFLOAT16, np.float32, np.float16])

    def names(layer, kind, is_fused, is_counted):
        counts = [f"experts.{number}." for number in range(sizes[0])] if is_counted else [""]
        owns = ["fused"] if is_fused else "abc"[: len(parts)]
        return [[f"{layer}.{count}{own}.{kind}" for count in counts] for own in owns]

    def shape_of(length):
        return [sizes[0] if stacking == "unstack" else 1, *(length if at == along else sizes[at] for at in letters)]

    lengths = parts if fusing == "join" else [sum(parts)]
    sources = {n: names(f"layers.{n}", "weight", fusing != "join", stacking == "stack") for n in range(2)}
    shapes = {
        name: stored(np.empty(shape_of(length)), before).shape
        for layer in sources.values()
        for stack, length in zip(layer, lengths, strict=True)
        for name in stack
    }

    def script(model):
        results = {}
        for n, layer in sources.items():
            arrays = []
            for stack, length in zip(layer, lengths, strict=True):
                array = np.concatenate([unstored(model[name], before, shape_of(length)) for name in stack])
                for axis, size in resize.items():
                    padded = np.pad(array, [(0, size * (own == axis)) for own in range(array.ndim)])
                    array = padded.take(range(size), axis)
                for axis, order in orders.items():
                    array = array.take(order, axis)
                arrays.append(np.flip(array, flips).astype(dtype))
            whole = np.concatenate(arrays, along)
            pieces = np.split(whole, np.cumsum(parts)[:-1], along) if fusing == "split" else [whole]
            targets = names(f"blocks.{n}", "kernel", fusing != "split", stacking == "unstack")
            for stack, piece in zip(targets, pieces, strict=True):
                members = np.split(piece, len(stack))
                results |= {name: stored(own, after) for name, own in zip(stack, members, strict=True)}
        return results

    print(f"{seed} {stacking} {fusing} {sizes=} {parts=} {resize=} {orders=} {flips=} {before=} {after=}")
    return shapes, script


@pytest.mark.parametrize("seed", SEEDS)
def test_a_draft_of_random_steps_converts_other_weights_exactly(seed):
    shapes, script = random_script(seed)
    assert len(assert_replaces(script, shapes).recipe.get("rule", [])) <= 1


@pytest.mark.parametrize("seed", SEEDS[::4])
def test_a_diff_finds_the_sources_of_random_steps(seed):
    shapes, script = random_script(seed)
    result = restride.diff(source := weights(shapes), script(source))
    assert result.unused == []
    for name, tensor in result.tensors.items():
        assert tensor.status == "derived"
        assert {source.split(".")[1] for source in tensor.sources} == {name.split(".")[1]}
