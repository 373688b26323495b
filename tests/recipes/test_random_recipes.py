"""Random rules against NumPy, forwards and backwards. The oracle works on arrays with the axes E, A, B and C."""

import re
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from restride.manifest import text as manifest_text
from restride.manifest.read import read_manifest
from restride.manifest.write import plan_pack
from restride.pipeline import run as pipeline
from restride.pipeline.describe import describe
from restride.pipeline.memory import memory_source
from restride.pipeline.options import checked_options
from restride.recipes.patterns import Pattern
from tests.formats.models import assert_same
from tests.mapping.oracle import LAYOUTS, laid_out

AXES = "EABC"


class Case(NamedTuple):
    rule: dict
    world: int
    sources: dict
    """Logical arrays, before their layout."""
    oracle: object
    """From such arrays and a rank, to the results."""


def stored(logical, layout):
    """`logical` has the axis E first, which `layout` may have at either end."""
    slices = [laid_out(each, layout.strip("E")) for each in logical]
    return np.stack(slices, -1 if layout.endswith("E") else 0) if "E" in layout else slices[0]


@st.composite
def cases(draw):
    world, letters = draw(st.integers(1, 3)), st.sampled_from("ABC")
    stacking = draw(st.sampled_from(["", "stack", "unstack"]))
    fusing, along = draw(st.sampled_from(["", "join", "split", "parts"])), draw(letters)
    shard = along if fusing == "parts" else draw(st.sampled_from("ABCE" if stacking == "stack" else "ABC"))
    unit = {letter: world if letter == shard else 1 for letter in AXES}
    sizes = {letter: unit[letter] * draw(st.integers(1, 3)) for letter in AXES} | ({} if stacking else {"E": 1})
    parts = [unit[along] * draw(st.integers(1, 3)) for _ in range(draw(st.integers(2, 3)))]
    if fusing in ("split", "parts"):
        sizes[along] = sum(parts)
    free = st.sets(st.sampled_from([letter for letter in "ABC" if not (fusing == "join" and letter == along)]))
    resize = {letter: sizes[letter] for letter in sorted(draw(free))}
    order = {letter: draw(st.permutations(range(sizes[letter]))) for letter in sorted(draw(free))}
    flip = sorted(draw(st.sets(letters)))
    sizes |= {letter: draw(st.integers(1, 7)) for letter in resize}
    # The parts of a join differ in one size, so their layout must let the shape tell it.
    source = draw(st.sampled_from([each for each in LAYOUTS if fusing != "join" or not re.search(r"\d", each)]))
    target = draw(st.sampled_from(LAYOUTS))
    with_e = draw(st.sampled_from(["E{}", "{}E"])).format
    source, target = (
        with_e(source) if stacking == "unstack" else source,
        with_e(target) if stacking == "stack" else target,
    )

    counter = {"stack": ("{E}.", ""), "unstack": ("", "{E}.")}.get(stacking, ("", ""))
    inputs = [f"*.{counter[0]}in{at}" for at in range(len(parts) if fusing == "join" else 1)]
    outputs = [f"*.{counter[1]}out{at}" for at in range(len(parts) if fusing == "split" else 1)]
    rule = {"from": source, "to": target, "resize": resize, "order": order, "flip": flip, "shard": shard}
    rule |= {"match": inputs if fusing == "join" else inputs[0], "rename": outputs if fusing == "split" else outputs[0]}
    rule["sizes"] = {letter: sizes[letter] for letter in "ABC" if not (fusing == "join" and letter == along)}
    rule |= {stacking: "E"} if stacking else {}
    rule |= {"join": {"join": along}, "split": {"split": along, "parts": parts}, "parts": {"parts": parts}}.get(
        fusing, {}
    )

    sources, count = {}, 1
    for pattern, part in zip(inputs, parts, strict=False):
        shape = [part if fusing == "join" and letter == along else sizes[letter] for letter in AXES]
        sources[pattern] = np.arange(count, count := count + np.prod(shape), dtype=np.int64).reshape(shape)

    def share(array, rank):
        return np.split(array, world, AXES.index(shard))[rank]

    def oracle(arrays, rank):
        results = []
        for array in arrays.values():
            for letter, size in resize.items():
                padded = np.pad(array, [(0, size * (each == letter)) for each in AXES])
                array = padded.take(range(size), AXES.index(letter))
            for letter, indices in order.items():
                array = array.take(indices, AXES.index(letter))
            results.append(np.flip(array, [AXES.index(letter) for letter in flip]))
        if fusing in ("split", "parts"):
            results = np.split(results[0], np.cumsum(parts)[:-1], AXES.index(along))
        results = [share(each, rank) for each in results]
        if fusing in ("join", "parts"):
            results = [np.concatenate(results, AXES.index(along))]
        return named(dict(zip(outputs, results, strict=True)), target)

    return Case(rule, world, sources, oracle)


def named(arrays, layout):
    tensors = {}
    for pattern, array in arrays.items():
        for index, each in enumerate(array[:, None] if "{E}" in pattern else [array]):
            tensors[pattern.replace("*", "layer").replace("{E}", str(index))] = stored(each, layout)
    return dict(sorted(tensors.items()))


@settings(max_examples=250)
@given(cases(), st.sampled_from([40, 1 << 20]))
def test_a_random_rule_gives_what_numpy_does_forwards_and_backwards(embedded, case, slab_bytes):
    rule, world, sources, oracle = case
    recipe, original = {"rule": [rule]}, named(sources, rule["from"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "_BATCH_BYTES", slab_bytes * 5)
        for rank in range(world):
            results = embedded.convert(original, recipe=recipe, shard=(rank, world))
            assert_same(dict(sorted(results.items())), oracle(sources, rank))

        # Training negates each value that the recipe passed on. The others keep their old values.
        trained = [{name: -array for name, array in oracle(sources, rank).items()} for rank in range(world)]
        passed_on = -np.concatenate([array.ravel() for shard in trained for array in shard.values()])
        expected = {name: np.where(np.isin(array, passed_on), -array, array) for name, array in original.items()}
        assert_same(embedded.convert(trained, recipe=recipe, reverse=True, like=original), expected)


@settings(max_examples=250)
@given(cases(), st.sampled_from([None, "float16", "float64"]), st.booleans())
def test_a_planned_map_equals_its_round_trip_through_the_manifest(case, dtype, has_tie):
    rule, world, sources, _ = case
    original = {name: array.astype(np.float32) for name, array in named(sources, rule["from"]).items()}
    if has_tie:
        original["tied"] = next(iter(original.values()))
    options = checked_options({"recipe": {"rule": [rule]}, "shard": (world - 1, world), "dtype": dtype})
    planned, manifest, *_ = plan_pack(describe(memory_source(original)).tensors, options.message)
    stored, ties = read_manifest(manifest_text.from_text(manifest_text.seal(manifest)))
    assert stored == planned
    assert list(ties) == list(planned.ties())


@settings(max_examples=600)
@given(st.lists(st.sampled_from(["a", "b", ".", "1", "*", "?", "{}"]), max_size=6), st.text("ab.1", max_size=8))
def test_wildcards_capture_what_a_backtracking_regular_expression_does(tokens, name):
    text = "".join(f"{{p{at}}}" if token == "{}" else token for at, token in enumerate(tokens))
    spelled = {"*": "(.*?)", "?": ".", "{}": "([^.]+)"}
    expected = re.fullmatch("".join(spelled.get(token, re.escape(token)) for token in tokens), name)
    found = Pattern(text).captures(name)
    assert (found is None) == (expected is None)
    if found:
        groups = list(zip([token for token in tokens if token in ("*", "{}")], expected.groups(), strict=True))
        assert list(found) == [value for kind in ("*", "{}") for token, value in groups if token == kind]
