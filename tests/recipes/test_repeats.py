"""A layer that is planned as a repeat of an earlier one gets what it would get alone."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import restride
from restride.recipes.patterns import NameIndex, Pattern

NAMES = st.lists(st.text("a.012", min_size=4, max_size=5), min_size=20, max_size=40, unique=True)


@settings(max_examples=200)
@given(st.lists(st.sampled_from(["a", ".", "0", "1", "12", "*", "*", "?", "{}"]), min_size=1, max_size=4), NAMES)
def test_names_that_differ_in_their_digits_are_each_matched_by_their_own(tokens, names):
    text = "".join(f"{{p{at}}}" if token == "{}" else token for at, token in enumerate(tokens))
    spelled = {"*": "(.*?)", "?": ".", "{}": "([^.]+)"}
    expression = re.compile("".join(spelled.get(token, re.escape(token)) for token in tokens))
    expected = {at: sorted(found.groups()) for at, name in enumerate(names) if (found := expression.fullmatch(name))}
    assert {at: sorted(captures) for at, captures in NameIndex(names).captures(Pattern(text)).items()} == expected


def test_a_key_of_names_with_a_digit_renames_only_its_own_tensors():
    model = {f"layers.{layer}.w{part}.100%": np.zeros(1) for layer in range(3) for part in (1, 2, 3)}
    names = {"w1": "gate%s", "w3": "up", "layers.1": "middle"}
    expected = [
        f"{layer}.{part}.100%" for layer in ("layers.0", "middle", "layers.2") for part in ("gate%s", "w2", "up")
    ]
    assert list(restride.convert(model, recipe={"names": names})) == expected


def test_alike_layers_are_each_cast_to_their_own_destination():
    model = {f"{layer}.weight": np.full((2, 2), layer + 0.1) for layer in range(6)}
    into = {name: np.zeros((2, 2), "efd"[at % 3]) for at, name in enumerate(model)}
    restride.convert(model, into=into)
    for name, array in into.items():
        np.testing.assert_array_equal(array, model[name].astype(array.dtype))


def test_a_scale_is_spared_the_cast_that_an_alike_tensor_gets():
    model = {"0.table": np.ones((2, 2), np.float32), "1.weight_scale": np.ones((2, 2), np.float32)}
    result = restride.convert(model | {"1.weight": np.ones((32, 32), np.int8)}, dtype="float16")
    assert [result[name].dtype for name in model] == [np.float16, np.float32]


@pytest.mark.parametrize("odd", [0, 3])
def test_a_layer_whose_bias_shows_another_order_keeps_its_own_role(odd):
    model = {}
    for layer in range(5):
        model |= {f"h.{layer}.fc.weight": np.zeros((6, 4)), f"h.{layer}.fc.bias": np.zeros(4 if layer == odd else 6)}
    result = restride.convert(model, preset="flax")
    assert [result[f"h.{layer}.fc.weight"].shape for layer in range(5)] == [
        (6, 4) if at == odd else (4, 6) for at in range(5)
    ]
