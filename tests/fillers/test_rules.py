"""The values and sizes that each kind of consumer gets. ONNX Runtime judges whether they are valid."""

import numpy as np
import pytest

from restride.tensors import dtypes
from restride_server.fillers.ranges import propagate
from restride_server.fillers.shapes.walk import ONNX_RULES
from tests.fillers.graphs import model, run_filled, session, spreads_over

LOOKUP = "y = Gather(table, i)"
# A way from x to i, which indexes 1,000 rows, and the values of x that cover them.
WAYS = {
    "cast": ("int32", "i = Cast<to=7>(x)", 0, 999),
    "reshape": ("int64", "flat = Constant<value_ints=[-1]>() i = Reshape(x, flat)", 0, 999),
    "transpose": ("int64", "i = Transpose(x)", 0, 999),
    "added": ("int64", "c = Constant<value_int=400>() i = Add(x, c)", -400, 599),
    "subtracted": ("int64", "c = Constant<value_int=400>() i = Sub(x, c)", 400, 1399),
    "multiplied": ("int64", "c = Constant<value_int=10>() i = Mul(x, c)", 0, 99),
    "divided": ("int64", "c = Constant<value_int=10>() i = Div(x, c)", 0, 9999),
    "float": ("float", "i = Cast<to=7>(x)", 0, 999),
    "narrow type": ("uint8", "i = Cast<to=7>(x)", 0, 255),
}


@pytest.mark.parametrize(("dtype", "way", "low", "high"), WAYS.values(), ids=WAYS)
def test_indices_are_followed_to_their_table_and_cover_it(embedded, dtype, way, low, high):
    source = model(f"({dtype}[4, 50] x) => (y) {{ {way} {LOOKUP} }}", table=(1000, 4))
    assert spreads_over(run_filled(embedded, source, 3)["x"].astype(float) - low, high - low + 1)
    assert embedded.fill_inputs(source).evidence["x"].proven


def test_indices_into_two_tables_fit_the_smaller(embedded):
    source = model("(int64[50] x) => (y, z) { y = Gather(a, x) z = Gather(b, x) }", a=(70, 4), b=(900, 4))
    assert spreads_over(run_filled(embedded, source, 3)["x"], 70)


def test_each_slice_gets_the_range_of_its_own_table(embedded):
    text = """(int64[50, 2] x) => (y, z) {
        left = Slice(x, zero, one, one) right = Slice(x, one, two, one) y = Gather(a, left) z = Gather(b, right) }"""
    x = run_filled(embedded, model(text, a=(70, 4), b=(900, 4), zero=[0], one=[1], two=[2]), 3)["x"]
    assert spreads_over(x[..., 0], 70) and spreads_over(x[..., 1], 900)


def test_a_quantized_table_bounds_its_indices(embedded):
    text = f"(int64[50] i) => (y) {{ table = DequantizeLinear(stored, scale) {LOOKUP} }}"
    source = model(text, stored=np.ones((700, 4), np.int8), scale=np.float32(0.1))
    assert spreads_over(run_filled(embedded, source, 3)["i"], 700)


def test_indices_suit_both_branches_of_a_subgraph(embedded):
    text = """(int64[50] i, float[1] x) => (y) { c = Less(x, x) y = If(c) <
        then_branch = yes () => (float[50, 4] p) { p = Gather(a, i) },
        else_branch = no () => (float[50, 4] q) { q = Gather(b, i) } > }"""
    assert spreads_over(run_filled(embedded, model(text, a=(900, 4), b=(70, 4)), 3)["i"], 70)


def test_a_single_index_covers_its_table_in_twenty_seeds(embedded):
    assert spreads_over(run_filled(embedded, model(f"(int64[1] i) => (y) {{ {LOOKUP} }}", table=(1000, 4)))["i"], 1000)


@pytest.mark.parametrize(
    "body",
    [
        *(f"y = {name}(x)" for name in ("Log", "Sqrt", "Reciprocal", "Acosh", "Atanh")),
        "y = Div(three, x)",
        "z = Sub(x, three) y = Log(z)",
        "z = Neg(x) y = Sqrt(z)",
        "z = Sqrt(x) y = Div(three, z)",
        "y = BatchNormalization(data, w, w, w, x)",
    ],
)
def test_arguments_stay_well_inside_a_functions_domain(embedded, body):
    source = model(f"(float[500] x) => (y) {{ {body} }}", three=np.float32(3), data=(1, 500), w=(500,))
    filled = embedded.fill_inputs(source)
    assert np.abs(session(source).run(None, filled.tensors)[0]).max() < 100
    assert filled.evidence["x"].proven and np.ptp(filled.tensors["x"]) > 0.1


def test_inputs_that_share_a_dimension_agree_however_it_is_given(embedded):
    source = model("(float[n, m] a, float[m, n] b) => (y) { y = MatMul(a, b) }")
    inputs = run_filled(embedded, source, 1, shapes={"a": [3, 5]})
    assert inputs["b"][0].shape == (5, 3)
    inputs = run_filled(embedded, source, 1, dims={"n": 7, "m": 2})
    assert (inputs["a"][0].shape, inputs["b"][0].shape) == ((7, 2), (2, 7))


def test_a_size_has_its_stated_default_unless_the_graph_needs_another(embedded):
    filled = embedded.fill_inputs(model("(float[batch, length, d] x) => (y) { y = MatMul(x, w) }", w=(77, 4)))
    assert filled.tensors["x"].shape == (1, 32, 77)
    assert "length = 32 by default, d = 77 to suit MatMul y" in filled.evidence["x"].shape_reason


def test_an_operator_with_no_rule_leaves_its_input_unproven_and_is_named(embedded):
    evidence = embedded.fill_inputs(model("(int64[9] x) => (y) { y = acme.Lookup(x) }")).evidence["x"]
    assert not evidence.proven and "Lookup" in evidence.reason


@pytest.mark.parametrize("join", ["Identity(h{0})", "Add(h{0}, x{0})"], ids=["plain", "residual"])
def test_weights_that_are_inputs_keep_a_deep_net_from_vanishing_or_overflowing(embedded, join):
    weights = ", ".join(f"float[256, 256] w{n}" for n in range(60))
    layer = "m{0} = MatMul(x{0}, w{0}) h{0} = Relu(m{0}) x{1} = " + join
    layers = " ".join(layer.format(n, n + 1) for n in range(60))
    source = model(f"(float[8, 256] x0, {weights}) => (x60) {{ {layers} }}")
    assert 0.01 < session(source).run(None, embedded.fill_inputs(source).tensors)[0].std() < 1000


def test_many_floats_keep_to_the_domains_of_their_own_columns(embedded):
    text = "(float[20001, 6] x) => (y, z) { a, b = Split<axis=1, num_outputs=2>(x) y = Log(a) z = Asin(b) }"
    x = run_filled(embedded, model(text), 1)["x"][0]
    assert x.min(0) == pytest.approx([0.5] * 3 + [-1] * 3, abs=0.01) and x.max(0) == pytest.approx([1] * 6, abs=0.01)


def test_a_mask_that_selects_rows_keeps_them_all(embedded):
    source = model("(bool[n] m, float[n, 4] x) => (y) { i = NonZero(m) t = Transpose(i) y = GatherND(x, t) }")
    assert run_filled(embedded, source, 3)["m"].all()


def test_lengths_that_become_offsets_sum_to_the_items(embedded):
    text = """(int64[5] lengths, float[40] x) => (y) { ends = CumSum(lengths, axis) starts = Sub(ends, lengths)
        start = Gather(starts, two) end = Gather(ends, two) y = Slice(x, start, end, zero) }"""
    assert (run_filled(embedded, model(text, axis=0, zero=[0], two=[2]), 3)["lengths"].sum(1) == 40).all()


@pytest.mark.parametrize("count", [99, 20_000])
def test_every_element_type_is_filled_with_finite_values_that_vary(embedded, count):
    source = model(f"(float[{count}] x) => (y) {{ y = Identity(x) }}")
    for dtype in (each.numpy for each in dtypes.ALL if each.in_numpy):
        x = embedded.fill_inputs(source, dtypes={"x": dtype}).tensors["x"]
        assert x.dtype == dtype and np.isfinite(x.astype(complex)).all() and len(set(x.tolist())) > 1, dtype


def test_a_familiar_name_in_another_domain_has_no_rule(embedded):
    source = model("(int64[9] i) => (y) { y = acme.Gather(table, i) }", table=(1000, 4))
    assert not embedded.fill_inputs(source).evidence["i"].proven


@pytest.mark.parametrize("rules", [ONNX_RULES, propagate._ONNX_RULES], ids=["shapes", "ranges"])
def test_a_rule_that_raises_is_reported_and_proves_nothing(embedded, monkeypatch, rule_errors, rules):
    monkeypatch.setitem(rules, "Gather", lambda step: {}["typo"])
    evidence = embedded.fill_inputs(model(f"(int64[9] i) => (y) {{ {LOOKUP} }}", table=(1000, 4))).evidence["i"]
    assert not evidence.proven and "KeyError: 'typo'" in rule_errors[0]
    rule_errors.clear()
