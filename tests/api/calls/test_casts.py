"""Casts in convert_layout and relayout, against ml_dtypes. tests/kernel has every value on every kernel path."""

import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from restride import Quantization, Tensor
from tests.api.calls.oracle import iota, lay_out, layouts, noise, restrided, same_bits
from tests.refusals import refused

FLOATS = ["float64", "float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"]
SOURCES = [*FLOATS, "uint8", "int8", "uint16", "int16"]


def values(shape, dtype, seed=0):
    """Small enough for any target, even when scaled."""
    return np.random.default_rng(seed).uniform(0, 50, shape).astype("float32").astype(dtype)


def cast(array, dtype, scale=None, shift=None, position=0):
    if scale is None and shift is None:
        return array.astype("float64").astype(dtype)
    shape = [-1 if axis == position else 1 for axis in range(array.ndim)]
    result = array.astype("float32")
    for operation, factors in (np.multiply, scale), (np.add, shift):
        if factors is not None:
            result = operation(result, np.asarray(factors, "float32").reshape(shape if np.ndim(factors) else ()))
    return np.asarray(result).astype(dtype)


@st.composite
def factors(draw, length):
    vector = np.random.default_rng(draw(st.integers(0, 9))).uniform(-3, 3, length)
    return draw(st.sampled_from([None, 1.7, vector, vector.tolist()]))


@settings(max_examples=120)
@given(data=st.data())
def test_any_layout_change_with_any_cast_matches_ml_dtypes(client, data):
    sizes = {letter: data.draw(st.integers(0, 9)) for letter in "ABC"[: data.draw(st.integers(1, 3))]}
    letters, source_type, dtype = (
        "".join(sizes),
        data.draw(st.sampled_from(SOURCES)),
        data.draw(st.sampled_from(FLOATS)),
    )
    source = data.draw(layouts(letters))
    target, axis = data.draw(st.just(source) | layouts(letters)), data.draw(st.sampled_from(letters))
    scale, shift = data.draw(factors(sizes[axis])), data.draw(factors(sizes[axis]))
    logical = values(list(sizes.values()), source_type)
    x = data.draw(restrided(lay_out(logical, letters, source, padding=1)))
    expected = lay_out(cast(logical, dtype, scale, shift, letters.index(axis)), letters, target)
    out = data.draw(st.none() | restrided(noise(expected.shape, dtype)))
    options = {"dtype": dtype, "scale": scale, "shift": shift, "axis": axis}
    assert same_bits(client.convert_layout(x, source, target, sizes=sizes, out=out, **options), expected)


@settings(max_examples=80)
@given(data=st.data())
def test_any_relayout_with_any_cast_matches_ml_dtypes(client, data):
    shape = data.draw(st.lists(st.integers(0, 6), min_size=1, max_size=4))
    shuffled, cut = data.draw(st.permutations(shape)), data.draw(st.integers(0, 4))
    axis, dtype = data.draw(st.integers(-len(shape), len(shape) - 1)), data.draw(st.sampled_from(FLOATS))
    scale, shift = data.draw(factors(shape[axis])), data.draw(factors(shape[axis]))
    stored = [size if data.draw(st.integers(0, 4)) else 1 for size in shape]
    view = np.broadcast_to(data.draw(restrided(values(stored, data.draw(st.sampled_from(SOURCES))))), shape)
    out = data.draw(restrided(noise([math.prod(shuffled[:cut]), *shuffled[cut:]], dtype)))
    assert client.relayout(view, out=out, dtype=dtype, scale=scale, shift=shift, axis=axis) is out
    assert same_bits(out, cast(view, dtype, scale, shift, axis % len(shape)).reshape(out.shape))


@pytest.mark.parametrize(("source_type", "dtype"), [("uint8", "float32"), ("float32", "bfloat16")])
@pytest.mark.parametrize("axis", "NC")
def test_a_batch_that_is_streamed_in_slabs(client, source_type, dtype, axis):
    images = values((21, 160, 160, 3), source_type)
    position = "NHWC".index(axis)
    scale, shift = np.random.default_rng(1).normal(size=(2, images.shape[position]))
    result = client.convert_layout(images, "NHWC", "NCHW", dtype=dtype, scale=scale, shift=shift, axis=axis)
    assert same_bits(result, cast(images, dtype, scale, shift, position).transpose(0, 3, 1, 2))


@pytest.mark.parametrize(("length", "place"), [(5, 0), (3_000_000, 0), (3_000_000, -5)])
def test_each_way_to_treat_an_overflow(client, length, place):
    x = np.zeros(length, "float32")
    x[place:][:5] = 65519, 65520, -1e9, np.inf, np.nan
    with refused("CAST_OVERFLOW", "float16", "65504", "saturate"):
        client.relayout(x, dtype="float16")
    for mode, too_large in ("saturate", 65504), ("ieee", np.inf):
        result = client.relayout(x, dtype="float16", overflow=mode)[place:][:5]
        np.testing.assert_array_equal(result, [65504, too_large, -too_large, np.inf, np.nan])


def test_a_scale_alone_keeps_the_dtype_and_may_work_in_place(client):
    x = iota((2, 3), "float16")
    assert same_bits(client.convert_layout(x, "OI", "OI", scale=2, out=x), 2 * iota((2, 3), "float16"))
    assert same_bits(client.relayout(np.array(3, "uint8"), dtype="float32", shift=0.5), np.array(3.5, "float32"))


def test_a_dtype_that_changes_nothing_copies_any_tensor(client):
    assert same_bits(client.convert_layout(iota((2, 3)), "O(HW)", "O(HW)", dtype="int32"), iota((2, 3)))
    bits = noise((50, 60), "float16")
    assert same_bits(client.convert_layout(bits, "OI", "IO", dtype="float16"), bits.T)


def test_labels_follow_a_cast_and_name_its_axis(client):
    result = client.relayout(Tensor(iota((2, 2), "int8"), "OI"), dtype="float32", scale=[1, 10], axis="o")
    assert (result.layout, result.array.tolist()) == ("OI", [[0, 1], [20, 30]])


def test_torch_tensors_dtypes_and_vectors(client):
    torch = pytest.importorskip("torch")
    x, scale = torch.randn(3, 5), torch.rand(5, requires_grad=True)
    for _ in range(2):
        result = client.convert_layout(x, "OI", "IO", dtype=torch.bfloat16, scale=scale, axis=1)
        assert torch.equal(result, (x * scale).T.to(torch.bfloat16))
    halves = scale.detach().to(torch.bfloat16)
    assert torch.equal(client.relayout(x, scale=halves, axis=-1), x * halves.float())


def test_a_dtype_is_taken_in_any_library_s_spelling(embedded):
    jnp, mlx = pytest.importorskip("jax.numpy"), pytest.importorskip("mlx.core")
    for dtype in ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16), jnp.bfloat16, mlx.bfloat16:
        assert same_bits(embedded.relayout(iota((3,), "uint8"), dtype=dtype), iota((3,), "bfloat16"))


@pytest.mark.parametrize(
    ("reason", "words", "source_type", "options"),
    [
        ("UNSUPPORTED_CAST", "no cast from int32", "int32", {"dtype": "float32"}),
        ("UNSUPPORTED_CAST", "no cast from complex64", "complex64", {"dtype": "float32"}),
        ("UNSUPPORTED_CAST", "no cast to int8", "float32", {"dtype": "int8"}),
        ("UNSUPPORTED_CAST", "Give dtype", "uint8", {"scale": 2}),
        ("UNSUPPORTED_DTYPE", "bfloat16", "float32", {"dtype": "BF16"}),
        ("INVALID_ARGUMENT", "dtype", "float32", {"dtype": 16}),
        ("INVALID_ARGUMENT", "saturate", "float32", {"dtype": "float16", "overflow": "clamp"}),
        ("SHAPE_MISMATCH", "scale has length 2, but axis C has length 3", "float32", {"scale": [1, 2], "axis": "C"}),
        ("SHAPE_MISMATCH", "shift has length 1", "float32", {"shift": [1], "axis": 1}),
        ("SHAPE_MISMATCH", "shift has length 0", "float32", {"shift": [], "axis": 1}),
        ("INVALID_ARGUMENT", "which axis", "float32", {"scale": [1, 2, 3]}),
        ("UNKNOWN_AXIS", "'X'", "float32", {"scale": [1, 2, 3], "axis": "X"}),
        ("UNKNOWN_AXIS", "2 axes", "float32", {"scale": [1, 2, 3], "axis": 2}),
        ("INVALID_ARGUMENT", "axis", "float32", {"scale": [1, 2, 3], "axis": 1.0}),
        *[("INVALID_ARGUMENT", "finite", "float32", {"scale": scale}) for scale in (math.nan, math.inf, 1e40)],
        *[
            ("INVALID_ARGUMENT", "vector of numbers", "float32", {"scale": scale, "axis": "C"})
            for scale in ("2", b"abc", 1j, [1, [2], 3], [1, None, 3], ["1", "2", "3"], np.ones((3, 1)), {1: 2})
        ],
        ("DTYPE_MISMATCH", "give the destination's type as dtype", "float32", {"out": np.empty((3, 2), "float16")}),
        ("DTYPE_MISMATCH", "float16", "float32", {"out": np.empty((3, 2), "float32"), "dtype": "float16"}),
    ],
)
def test_a_bad_cast_is_refused(client, reason, words, source_type, options):
    with refused(reason, words):
        client.convert_layout(iota((2, 3), source_type), "WC", "CW", **options)


def test_relayout_takes_a_letter_only_for_a_whole_axis(client):
    for x in iota((2, 4), "float32"), Tensor(iota((2, 4), "float32"), "C4c"):
        with refused("UNKNOWN_AXIS"):
            client.relayout(x, scale=np.ones(8), axis="C")


def test_a_quantized_tensor_is_not_cast(client):
    with refused("UNSUPPORTED_CAST", "quantized"):
        client.relayout(Tensor(iota((2, 3), "int8"), quantization=Quantization(0.5, 0)), dtype="float32")


def test_packed_data_is_not_cast(client):
    torch = pytest.importorskip("torch")
    with refused("PACKED_DATA", "be cast"):
        client.relayout(torch.zeros(4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2), dtype="float32")
