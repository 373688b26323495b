"""The native codecs against NumPy, on every kernel path."""

import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import ml_dtypes
import numpy as np
import pytest

from restride.cancellation import Cancellation
from restride.errors import Error, InputError
from restride.mapping.interfaces import DecodeCall
from restride.tensors import dtypes
from restride_server import kernel
from restride_server.service.codecs import run_encodings
from tests.kernel import codecs
from tests.kernel.codecs import DTYPES, ELEMENTS, ENGINE, F32, FORMATS, as_bytes, decode_call, encoded, numpy_dtype


def seeded(*words):
    return np.random.default_rng(zlib.crc32(repr(words).encode()))


def check_encoding(format, values):
    for result, wanted in zip(encoded(format, values), codecs.expected_encoding(format, values), strict=True):
        np.testing.assert_array_equal(result, wanted)


def check_decodings(*calls):
    ENGINE.decode(calls, Cancellation())
    for call in calls:
        assert np.array_equal(as_bytes(call.result), as_bytes(codecs.expected_decoding(call))), call


def reason_of(work, *arguments):
    with pytest.raises(InputError, match=r"^w ") as refusal:
        work(*arguments)
    return refusal.value.reason


@lru_cache
def finite_values(dtype):
    """Every one of 16 bits. For float32, those of bfloat16 and the floats on each side of them."""
    bits = np.arange(1 << 16, dtype=np.uint16)
    if dtype == "float32":
        bits = (bits.astype(np.uint32)[:, None] << 16) + np.array([-1, 0, 1]).astype(np.uint32)
    values = bits.view(numpy_dtype(dtype))
    with np.errstate(invalid="ignore"):
        return values[np.isfinite(values)]


@pytest.mark.usefixtures("path")
@pytest.mark.parametrize("dtype", DTYPES)
class TestOnEveryPath:
    """check_arm.py runs these too."""

    @pytest.mark.parametrize("format", FORMATS)
    def test_ties_zeros_subnormals_and_edges_are_encoded_as_numpy_does(self, format, dtype):
        cases = codecs.encode_cases(seeded(format, dtype), format, dtype)
        ENGINE.encode([call for call, _ in cases], Cancellation())
        for call, expected in cases:
            for result, wanted in zip(call.results, expected, strict=True):
                np.testing.assert_array_equal(result, wanted, str(call.values.shape))

    @pytest.mark.parametrize(
        ("format", "largest"),
        [
            ("fp8-block", 448),
            ("fp8-row", 448),
            ("int4:32", 7.5),
            ("mxfp4", 6.5),
            ("q8_0", 127),
            ("q4_0", 8),
            ("mlx8:32", 128),
        ],
    )
    def test_every_value_is_encoded_under_an_exact_scale_and_an_inexact_one(self, format, largest, dtype):
        everything = finite_values(dtype)
        for extreme in (largest, largest * 0.83):
            values = np.resize(everything[abs(everything) <= extreme], (len(everything) // 56, 31))
            check_encoding(format, np.insert(values, 31, -extreme, axis=1))

    @pytest.mark.parametrize("format", ["fp8-block", "fp8-row", "int4:32", "mxfp4"])
    def test_the_largest_and_the_smallest_values_are_encoded(self, format, dtype):
        info = ml_dtypes.finfo(numpy_dtype(dtype))
        for extreme in (info.max, info.smallest_subnormal):
            check_encoding(format, np.resize(np.array([extreme, 0, -extreme], info.dtype), (2, 32)))

    @pytest.mark.parametrize("format", FORMATS)
    def test_nan_and_infinity_are_refused_anywhere(self, format, dtype):
        rng, columns = seeded(format, dtype), 1152 + 5 * format.startswith("fp8")
        for bad, place in zip([np.nan, -np.nan, np.inf, -np.inf], rng.permutation([0, 17, 1500, -1]), strict=True):
            values = rng.normal(size=(3, columns)).astype(numpy_dtype(dtype))
            values.reshape(-1)[place] = bad
            assert reason_of(encoded, format, values) == "NOT_FINITE"

    @pytest.mark.parametrize(("element", "bits"), ELEMENTS)
    def test_any_blocks_scales_and_edges_are_decoded_as_numpy_does(self, element, bits, dtype):
        check_decodings(*codecs.decode_cases(seeded(element, bits, dtype), element, bits, dtype))

    @pytest.mark.parametrize(("element", "bits"), [("e4m3", 8), ("e2m1", 4), ("int8", 8), ("uint", 8), ("uint", 4)])
    @pytest.mark.parametrize("scale_dtype", ["float8_e4m3fn", "float8_e8m0fnu"])
    def test_every_code_is_decoded_under_every_scale_of_one_byte(self, element, bits, scale_dtype, dtype):
        call = decode_call(seeded(), element, bits, dtype, (256, 2048 // bits), (1, 64), scale_dtype)
        call.codes[:] = np.where(np.isin(np.arange(256), [0x7F, 0xFF]) & (element == "e4m3"), 0, np.arange(256))
        call.scales.view(np.uint8)[:] = np.arange(256)[:, None]
        fits = np.isfinite(codecs.expected_decoding(call).astype(F32)).all(axis=1)
        call.scales[~fits] = 1
        check_decodings(call)

    @pytest.mark.parametrize("columns", [5, 64, 2100])
    def test_a_code_or_a_scale_that_is_not_finite_is_refused(self, columns, dtype):
        rng = seeded(columns)
        calls = [decode_call(rng, "e4m3", 8, dtype, (2, columns)) for _ in range(2)]
        calls[0].codes[0, 0], calls[1].codes[1, -1] = 0x7F, 0xFF
        for scale_dtype in codecs.SCALE_DTYPES:
            calls.append(decode_call(rng, "e2m1", 4, dtype, (40, columns), scale_dtype=scale_dtype))
            calls[-1].scales[-1, -1] = np.nan
        calls.append(decode_call(rng, "uint", 4, dtype, (2, columns), (1, 64), extras=["biases"]))
        calls[-1].biases[1, 0] = -np.inf
        calls.append(decode_call(rng, "q4_0", 4, dtype, (2, 64)))
        calls[-1].codes[1, 18:20] = 0, 0x7C
        calls.append(decode_call(rng, "int8", 8, dtype, (2, columns), factor=np.inf))
        assert [reason_of(check_decodings, call) for call in calls] == ["NOT_FINITE"] * len(calls)

    @pytest.mark.parametrize(("element", "bits", "one"), [("e4m3", 8, 0x38), ("e2m1", 4, 0x22), ("uint", 4, 0x11)])
    @pytest.mark.parametrize("columns", [6, 128])
    def test_only_a_value_that_is_there_overflows(self, element, bits, one, columns, dtype):
        call = decode_call(seeded(), element, bits, dtype, (2, columns), (1, 64))
        call.codes[:], call.scales[:] = one, ml_dtypes.finfo(numpy_dtype(dtype)).max
        check_decodings(call)
        call.codes[1, -1] += 1
        assert reason_of(check_decodings, call) == "CAST_OVERFLOW"


@pytest.mark.parametrize("format", ["fp8-block", "fp8-row", "int4"])
@pytest.mark.parametrize("exponent", [1, 3, 33, 34, 121, 254])
def test_every_mantissa_of_bfloat16_is_encoded_under_every_mantissa_of_an_extreme(path, format, exponent):
    extremes = exponent * 128 + np.arange(128)[:, None, None]
    binades = 4 if format == "int4" else 18
    bits = (extremes - np.arange(binades * 127).reshape(binades, 127)).clip(0)
    bits[:, 0, 5::40] = 0
    bits = np.insert(bits, 0, extremes[..., 0], axis=2)
    bits = np.concatenate([bits, bits | 0x8000], axis=1).astype(np.uint16)
    bits = bits.transpose(1, 0, 2).reshape(2 * binades, -1) if format == "fp8-block" else bits.reshape(128, -1)
    check_encoding(format, bits.view(ml_dtypes.bfloat16))


@pytest.mark.parametrize(("element", "extras"), [("e4m3", []), ("uint", []), ("uint", ["biases"])])
def test_every_byte_is_decoded_to_bfloat16_under_scales_of_any_size(path, element, extras):
    scales = finite_values("bfloat16")[::29]
    scales = scales[abs(scales) < 1e35]
    call = decode_call(seeded(), element, 8, "bfloat16", (len(scales), 256), (1, 128), extras=extras)
    call.codes[:] = np.where(np.isin(np.arange(256), [0x7F, 0xFF]) & (element == "e4m3"), 0, np.arange(256))
    call.scales[:] = scales.astype(F32)[:, None] * F32([1, 1.0001])
    check_decodings(call)


@pytest.mark.parametrize(
    ("format", "fits", "overflows"), [("q8_0", 8.3e6, 8.4e6), ("q4_0", 5.2e5, 5.3e5), ("mlx4", 1e38, 2e38)]
)
def test_a_scale_that_its_dtype_cannot_hold_is_refused(path, format, fits, overflows):
    values = np.resize(F32([1, -1]), (1, 64))
    check_encoding(format, values * F32(fits))
    assert reason_of(encoded, format, values * F32(overflows)) == "CAST_OVERFLOW"


@pytest.mark.parametrize("dtype", DTYPES)
def test_results_that_bypass_the_cache_are_the_same(path, monkeypatch, dtype):
    monkeypatch.setenv("RESTRIDE_STREAM", "always")
    calls = [call for kind in (("e2m1", 4), ("uint", 4)) for call in codecs.decode_cases(seeded(), *kind, dtype)]
    for call in calls:
        rows, columns = call.result.shape
        room = ENGINE.allocate(rows * 5056 * call.result.itemsize).view(call.result.dtype)
        check_decodings(call._replace(result=room.reshape(rows, -1)[:, :columns]))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("start_bytes", [0, 8, 16, 32, 48])
def test_results_that_start_inside_a_line_are_the_same(path, monkeypatch, dtype, start_bytes):
    monkeypatch.setenv("RESTRIDE_STREAM", "always")
    for element, bits in ("e4m3", 8), ("int8", 8), ("uint", 8), ("uint", 4), ("q8_0", 8), ("q4_0", 4):
        call = decode_call(seeded(), element, bits, dtype, (3, 2080))
        room = ENGINE.allocate(start_bytes + call.result.nbytes)[start_bytes:]
        check_decodings(call._replace(result=room.view(call.result.dtype).reshape(3, -1)))


def test_columns_that_lie_apart_and_absent_scales_are_taken():
    values = seeded().normal(size=(64, 64)).astype(F32).T
    check_encoding("q8_0", values)
    codes = np.arange(64, dtype=np.uint8).reshape(8, 8).T
    check_decodings(DecodeCall("w", "e4m3", 8, codes, dtypes.from_name("float32"), np.empty((8, 8), F32), factor=3))


def test_large_calls_from_several_threads_equal_numpy():
    values = codecs.hard_weights(seeded(), "q4_0", "bfloat16", (600, 1024))
    calls = [decode_call(seeded(seed), "e4m3", 8, "float32", (600, 1024), (128, 128)) for seed in range(3)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check_encoding, ["fp8-block", "int4", "q4_0"], [values] * 3))
        list(pool.map(check_decodings, calls))


def test_the_first_tensor_at_fault_is_named():
    calls = [
        codecs.encode_call("q8_0", np.full((1, 32), value, F32))._replace(name=str(value))
        for value in (1, np.inf, np.nan)
    ]
    with pytest.raises(InputError, match=r"^inf holds NaN or infinity"):
        ENGINE.encode(calls, Cancellation())


def test_a_cancelled_call_writes_nothing():
    call, flag, stop = codecs.encode_call("q8_0", np.ones((2, 32), F32)), kernel.CancelFlag(), Cancellation()
    flag.set()
    run_encodings([call], flag)
    stop.cancel()
    with pytest.raises(Error, match="cancelled"):
        ENGINE.encode([call], stop)
    assert (call.results[0] == 0xA5).all()


@pytest.mark.parametrize(
    "fields",
    [
        {"results": [np.zeros(128, np.uint8)]},
        {"results": [np.zeros(127, np.uint8), np.zeros(8, np.uint8)]},
        {"results": [np.zeros(256, np.uint8)[::2], np.zeros(8, np.uint8)]},
        {"values": np.ones((2, 128), np.float16)},
        {"values": np.ones((4, 64), F32)},
        {"values": np.ones((1, 2, 128), F32)},
    ],
)
def test_an_encoding_that_does_not_fit_stops_its_batch_before_any_byte_moves(fields):
    call = codecs.encode_call("int4", np.ones((2, 128), F32))
    with pytest.raises(ValueError, match=r"must|contiguous"):
        ENGINE.encode([call, call._replace(**fields)], Cancellation())
    assert (call.results[0] == 0xA5).all()


@pytest.mark.parametrize(
    "fields",
    [
        {"bits": 5},
        {"bits": 0},
        {"element": "q4_0"},
        {"block": (0, 32)},
        {"block": (1, 16)},
        {"codes": np.zeros((1, 32), np.uint8)},
        {"scales": np.ones((1, 2), F32)},
        {"scales": np.ones((2, 2), np.float16)},
        {"zeros": np.ones((2, 1), np.int16)},
        {"biases": np.ones((2, 1), F32)},
        {"groups": np.full(64, 2, np.int32)},
        {"groups": np.full(64, -1, np.int32)},
        {"groups": np.zeros(63, np.int32)},
        {"result": np.ones((2, 128), F32)[:, ::2]},
    ],
)
def test_a_decoding_that_does_not_fit_stops_its_batch_before_any_byte_moves(fields):
    call = decode_call(seeded(), "uint", 4, "float32", (2, 64))
    with pytest.raises(ValueError, match=r"must|cannot"):
        ENGINE.decode([call, call._replace(**fields)], Cancellation())
    assert (call.result == 1).all()
