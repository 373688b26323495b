import hashlib

import ml_dtypes
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from restride import Device, DeviceType, Quantization, Tensor
from restride.tensors import dtypes
from tests.api.calls.oracle import DTYPES, iota, lay_out, layouts, noise, restrided, same_bits, vectors
from tests.refusals import refused


def test_matches_onednn(client, shared):
    for case in vectors(shared, "layouts"):
        letters = "".join(filter(str.isupper, case["source"]))
        source = lay_out(iota(case["shape"], case["dtype"], first=1), letters, case["source"])
        assert hashlib.sha256(source).hexdigest() == case["source_sha256"]
        sizes = dict(zip(letters, case["shape"], strict=True))
        result = client.convert_layout(source, case["source"], case["target"], sizes=sizes)
        assert list(result.shape) == case["physical_shape"], case["id"]
        assert hashlib.sha256(result).hexdigest() == case["sha256"], case["id"]


@settings(max_examples=200)
@given(data=st.data())
def test_any_change_matches_numpy(client, data):
    shape = data.draw(st.lists(st.integers(0, 13), min_size=1, max_size=4))
    letters = "NCHW"[: len(shape)]
    source, target = data.draw(layouts(letters)), data.draw(layouts(letters))
    assume(source != target)
    logical = noise(shape, data.draw(st.sampled_from(DTYPES)))
    given_array = data.draw(restrided(lay_out(logical, letters, source, padding=1)))
    expected = lay_out(logical, letters, target)
    out = data.draw(st.none() | restrided(noise(expected.shape, expected.dtype, 2)))
    result = client.convert_layout(given_array, source, target, sizes=dict(zip(letters, shape, strict=True)), out=out)
    assert same_bits(result, expected)
    assert result.flags.c_contiguous if out is None else result is out


@pytest.mark.parametrize("dtype", [each.numpy for each in dtypes.ALL if each.in_numpy], ids=str)
def test_every_dtype_moves_bit_for_bit(client, dtype):
    x = noise((2, 5, 3), dtype)
    assert same_bits(client.convert_layout(x, "NCW", "NWC"), x.transpose(0, 2, 1))


def test_blocks_that_do_not_nest(client):
    logical = iota((2, 200, 3))
    result = client.convert_layout(lay_out(logical, "NCW", "NCW63c"), "NCW63c", "NCW64c", sizes={"C": 200})
    assert same_bits(result, lay_out(logical, "NCW", "NCW64c"))


def test_a_permutation_of_26_axes(client):
    letters = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
    x = iota((2, 1) * 13)
    assert same_bits(client.convert_layout(x, letters, letters[::-1]), x.T)


def test_padding_is_kept_unless_sizes_say_where_it_begins(client):
    x = iota((1, 7, 2, 2), first=1)
    blocked = client.convert_layout(x, "nchw", "nChw8c")
    assert blocked.shape == (1, 1, 2, 2, 8) and not blocked[..., 7].any()
    assert client.convert_layout(blocked, "NCHW8c", "NCHW").shape == (1, 8, 2, 2)
    assert same_bits(client.convert_layout(blocked, "NCHW8c", "NCHW", sizes={"c": 7}), x)


def test_a_dense_layer_after_a_flatten(client):
    result = client.convert_layout(iota((1, 8)), "O(CHW)", "O(HWC)", sizes={"C": 2, "H": 2, "W": 2})
    assert result.tolist() == [[0, 4, 1, 5, 2, 6, 3, 7]]
    assert same_bits(client.convert_layout(iota((1, 8)), "O(CHW)", "O(HWC)", sizes={"H": 2, "W": 2}), result)


@pytest.mark.parametrize(
    ("alias", "meaning"),
    [("NCHW4", "NCHW4c"), ("NCHW44", "NCHW4c"), ("NCHW88", "NCHW8c"), ("nchw32", "NCHW32c"), ("CHWN4", "CHWN4c")],
)
def test_megengine_aliases(client, alias, meaning):
    x = iota((2, 9, 2, 3))
    assert same_bits(client.convert_layout(x, "NCHW", alias), lay_out(x, "NCHW", meaning))


def test_a_tensor_carries_its_layout_sizes_and_device(client):
    x = iota((1, 7, 2, 2))
    blocked = client.convert_layout(Tensor(x, layout="NCHW", device="cpu:1"), None, "NCHW8c")
    assert (blocked.layout, blocked.device) == ("NCHW8c", Device(DeviceType.CPU, 1))
    assert blocked.sizes == {"N": 1, "C": 7, "H": 2, "W": 2}
    back = client.convert_layout(blocked, "NCHW8c", "NHWC", target_device="cpu")
    assert same_bits(back.array, x.transpose(0, 2, 3, 1)) and back.device == Device(DeviceType.CPU)


def test_padding_holds_the_zero_point_of_the_tensor(client):
    x = iota((1, 3, 2), "uint8")
    result = client.convert_layout(Tensor(x, quantization=Quantization(0.5, 128)), "NCW", "NCW4c")
    assert same_bits(result.array, lay_out(x, "NCW", "NCW4c", padding=128))
    assert (result.quantization.scale, result.quantization.zero_point) == (0.5, 128)


@pytest.mark.parametrize("dtype", ["int8", "int32", ml_dtypes.int4])
def test_padding_holds_the_zero_point_of_its_index(client, dtype):
    x = iota((3, 2), dtype)
    quantization = Quantization([0.1, 0.2, 0.3], [-1, -2, 7], axis="o")
    result = client.convert_layout(Tensor(x, "OI", quantization=quantization), "OI", "OI4i2o")
    assert same_bits(result.array, lay_out(x, "OI", "OI4i2o", padding=np.array([[-1], [-2], [7], [0]])))
    assert result.quantization == Quantization([0.1, 0.2, 0.3], [-1, -2, 7], axis="O")
    unsized = Tensor(result.array, "OI4i2o", quantization=result.quantization)
    assert client.convert_layout(unsized, None, "IO").array.shape == (4, 3)


def test_one_zero_point_serves_a_whole_axis(client):
    x = iota((3, 2), "int8")
    result = client.convert_layout(Tensor(x, quantization=Quantization(0.5, 5, "O")), "OI", "OI4i2o")
    assert same_bits(result.array, lay_out(x, "OI", "OI4i2o", padding=np.array([[5], [5], [5], [0]])))
    long = Tensor(np.empty((1 << 44, 0), np.int8), quantization=Quantization(0.5, 5, "O"))
    assert client.convert_layout(long, "OI", "OI8o").array.shape == (1 << 41, 0, 8)


def test_vectors_do_not_fit_an_empty_axis(client):
    with refused("INVALID_QUANTIZATION", "2 scales", "0 indices"):
        client.convert_layout(Tensor(iota((0, 3)), quantization=Quantization([1, 2], [1, 2], "O")), "OI", "OI4i")


@pytest.mark.parametrize(
    "quantization",
    [
        Quantization([1, 2], [0, 0], "C"),
        Quantization([1, 2, 3], 0),
        Quantization(1, 256),
        Quantization(1, 0.5),
        Quantization("1", 0),
        Quantization(10**400, 0),
        Quantization([1, 2, 3], 0, 3),
    ],
)
def test_a_quantization_that_does_not_fit_is_refused(client, quantization):
    with refused("INVALID_QUANTIZATION"):
        client.convert_layout(Tensor(iota((1, 3, 2), "uint8"), quantization=quantization), "NCW", "NWC")


@pytest.mark.parametrize(
    ("reason", "source", "target", "options"),
    [
        ("RANK_MISMATCH", "NCW", "NWC", {}),
        ("SAME_LAYOUT", "NCHW", "nchw", {}),
        ("SAME_LAYOUT", "CHW4c", "C(H)W4C", {}),
        ("AXES_MISMATCH", "NCHW", "NCHD", {}),
        ("AXES_MISMATCH", "NCHW", "NHW", {}),
        ("RANK_MISMATCH", "NCW", "CW", {}),
        ("AXES_MISMATCH", "N(CD)HW", "NCHW", {}),
        ("UNKNOWN_AXIS", "NCHW", "NCDHW", {"sizes": {"D": 2}}),
        ("SIZES_NEEDED", "N(CD)HW", "NCDHW", {}),
        ("SHAPE_MISMATCH", "N(CD)HW", "NCDHW", {"sizes": {"C": 3}}),
        ("SHAPE_MISMATCH", "NCHW", "NHWC", {"sizes": {"C": 3}}),
        ("SHAPE_MISMATCH", "CHW8c", "CHW", {}),
        ("SHAPE_MISMATCH", "CHW4c", "CHW", {"sizes": {"C": 5}}),
        ("SHAPE_MISMATCH", "NCHW", "NHWC", {"out": np.empty((1, 2, 3, 4), "int32")}),
        ("DTYPE_MISMATCH", "NCHW", "NHWC", {"out": np.empty((1, 3, 4, 2), "float32")}),
        ("UNKNOWN_AXIS", "NCHW", "NHWC", {"sizes": {"X": 3}}),
        ("DEVICE_MISMATCH", "NCHW", "NHWC", {"target_device": "cuda:0"}),
        ("LAYOUT_MISMATCH", "NCHW", "NHWC", {"out": Tensor(np.empty((1, 3, 4, 2), "int32"), "NWHC")}),
        ("INVALID_ARGUMENT", None, "NHWC", {}),
        ("INVALID_ARGUMENT", "NCHW", "NHWC", {"sizes": {"C": 2.0}}),
        ("INVALID_ARGUMENT", "NCHW", "NHWC", {"sizes": np.array([1, 2])}),
        ("LIMIT_EXCEEDED", "NCHW", "NHWC" + "9" * 40 + "c", {}),
        ("LIMIT_EXCEEDED", "NCHW", "NHWC" + "1c" * 100, {}),
        ("MEMORY_LIMIT_EXCEEDED", "NCHW", "NHWC1000000000000c", {}),
        *[("INVALID_LAYOUT", "NCHW", text, {}) for text in ["", "NCHH", "NCHW0c", "NCHW8", "N(C(H))W", "N(C4cH)W"]],
        *[("INVALID_LAYOUT", "NCHW", text, {}) for text in ["NHW8c", "N HWC", "NHWC()", "(NHWC", "NHW\u212a"]],
    ],
)
def test_bad_changes_are_refused(client, reason, source, target, options):
    with refused(reason):
        client.convert_layout(iota((1, 2, 3, 4)), source, target, **options)


@pytest.mark.parametrize(
    ("shape", "source", "target", "change"),
    [
        ((2, 3, 4), "HWC", "NCHW", lambda x: x.transpose(2, 0, 1)[None]),
        ((2, 3, 1, 1), "OIHW", "IO", lambda x: x[..., 0, 0].T),
        ((2, 3, 1), "OIW", "OHI", lambda x: x.reshape(2, 1, 3)),
        ((2, 3), "OI", "I(OH)", lambda x: x.T),
        ((2,), "W", "CW4c", lambda x: np.pad(x[None, :, None], [(0, 0), (0, 0), (0, 3)])),
    ],
)
def test_a_letter_of_length_1_is_added_or_removed(client, shape, source, target, change):
    x = iota(shape, first=1)
    result = client.convert_layout(Tensor(x, source), None, target)
    assert same_bits(result.array, change(x))
    assert same_bits(client.convert_layout(result, None, source).array, x)


def test_a_quantization_along_a_removed_axis_covers_the_whole_tensor(client):
    x = Tensor(iota((1, 3), "uint8"), "OI", quantization=Quantization([0.5], [9], "O"))
    result = client.convert_layout(x, None, "I4i")
    assert (result.array.tolist(), result.quantization) == ([[0, 1, 2, 9]], Quantization(0.5, 9))


def test_labels_that_forbid_the_change_are_refused(client):
    with refused("DEVICE_NOT_CPU", "cuda:1"):
        client.convert_layout(Tensor(iota((2, 3)), device="cuda:1"), "OI", "IO")
    with refused("LAYOUT_MISMATCH", "IO", "OI"):
        client.convert_layout(Tensor(iota((2, 3)), layout="IO"), "OI", "IO")


def test_too_many_ragged_edges_are_refused(client):
    letters = "ABCDEFGHIJK"
    with refused("LIMIT_EXCEEDED", "ragged"):
        client.convert_layout(iota((3,) * 11, "uint8"), letters, letters + "".join(f"2{k.lower()}" for k in letters))


def test_a_tensor_over_the_default_message_limit(client):
    x = noise((3, 70, 100, 101), "float32")
    assert same_bits(client.convert_layout(x, "NCHW", "NCHW16c"), lay_out(x, "NCHW", "NCHW16c"))
