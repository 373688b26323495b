"""A change of layout gets the same mark and the same checks, whatever else its rule does."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import restride
from tests.formats.models import assert_same, iota, read_raw
from tests.refusals import refused

EXTRAS = st.sets(st.sampled_from(["shard", "join", "dtype"]), min_size=1)
LAYOUT_PAIRS = st.sampled_from(["OI", "OIW", "OIHW"]).flatmap(
    lambda letters: st.tuples(*[st.permutations(letters).map("".join)] * 2)
)


def options_of(source, target, extras=()):
    rule = {"match": "*", "from": source, "to": target}
    rule |= {"match": ["a", "b"], "rename": "a", "join": "O"} if "join" in extras else {}
    rule |= {"shard": "I"} if "shard" in extras else {}
    rule |= {"dtype": "float16"} if "dtype" in extras else {}
    return {"recipe": {"rule": [rule]}, "shard": (1, 2) if "shard" in extras else None}


def model_of(layout):
    """Every axis has one length, so that no shape gives a wrong order away."""
    return {"a": iota(*[4] * len(layout)), "b": -iota(*[4] * len(layout))}


def marks_of(path):
    metadata = read_raw(path)[0]["__metadata__"]
    return metadata["format"], metadata.get("restride.layout")


@settings(max_examples=120)
@given(LAYOUT_PAIRS, EXTRAS, st.sampled_from(["pt", "mlx", "flax", "tf"]))
def test_a_rule_that_does_more_marks_its_file_as_the_change_of_layout_alone_does(
    embedded, tmp_path, layouts, extras, mark
):
    (source, target), model = layouts, model_of(layouts[0])
    save_file(model, tmp_path / "in", {"format": mark})
    embedded.prepare(tmp_path / "in", alone := tmp_path / "alone.st", **options_of(source, target))
    embedded.prepare(tmp_path / "in", more := tmp_path / "more.st", **options_of(source, target, extras))
    assert marks_of(more) == marks_of(alone)
    if mark == "pt":
        assert marks_of(more) == ("pt", None if source == target else "rules")

    expected = {name: np.einsum(f"{source}->{target}", array) for name, array in model.items()}
    if "join" in extras:
        expected = {"a": np.concatenate(list(expected.values()), target.index("O"))}
    if "shard" in extras:
        expected = {name: np.split(array, 2, target.index("I"))[1] for name, array in expected.items()}
    assert_same(
        load_file(more), {name: array.astype("f2" if "dtype" in extras else "f4") for name, array in expected.items()}
    )


@settings(max_examples=60)
@given(LAYOUT_PAIRS.filter(lambda pair: pair[0] != pair[1]), EXTRAS)
def test_a_rule_that_does_more_checks_and_states_layouts_as_the_change_alone_does(embedded, tmp_path, layouts, extras):
    (source, target), model = layouts, model_of(layouts[0])
    for first, second in ((), extras), (extras, ()):
        embedded.prepare(model, path := tmp_path / "once.st", **options_of(source, target, first))
        with refused("LAYOUT_MISMATCH", f"its layout is {target}", f"starts from {source}"):
            embedded.convert(path, **options_of(source, target, second))
        embedded.convert(path, **options_of(target, source, second))


FAULTS = {
    "rank": ("RANK_MISMATCH", iota(4, 4, 4), {}),
    "label": ("LAYOUT_MISMATCH", restride.Tensor(iota(4, 4), "IO"), {}),
    "sizes": ("SHAPE_MISMATCH", iota(4, 4), {"sizes": {"I": 6}}),
    "lost letter": ("LAYOUT_MISMATCH", iota(4, 4, 4), {"from": "OIW"}),
    "padding": ("PADDING_HOLDS_DATA", iota(4, 2, 4) + 1, {"from": "OI4i", "sizes": {"I": 6}}),
}


@pytest.mark.parametrize(("fault", "extra"), list(product(FAULTS, ["nothing", "shard", "join", "dtype"])))
def test_a_rule_that_does_more_refuses_what_the_change_alone_does(embedded, fault, extra):
    reason, tensor, keys = FAULTS[fault]
    options = options_of("OI", "IO", [extra])
    options["recipe"]["rule"][0] |= keys
    with refused(reason):
        embedded.convert({"a": tensor, "b": tensor}, **options)
