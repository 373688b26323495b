"""The native codecs against NumPy, on every kernel path."""

import zlib

import numpy as np
import pytest

from restride.cancellation import Cancellation
from tests.kernel.codecs import *


def seeded(*words):
    return np.random.default_rng(zlib.crc32(repr(words).encode()))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", FORMATS)
def test_ties_zeros_subnormals_and_edges_are_encoded_as_numpy_does(path, format, dtype):
    cases = encode_cases(seeded(format, dtype), format, dtype)
    ENGINE.encode([call for call, _ in cases], Cancellation())
    for call, expected in cases:
        for result, wanted in zip(call.results, expected, strict=True):
            np.testing.assert_array_equal(result, wanted, str(call.values.shape))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("element", "bits"), ELEMENTS)
def test_any_blocks_scales_and_edges_are_decoded_as_numpy_does(path, element, bits, dtype):
    calls = decode_cases(seeded(element, bits, dtype), element, bits, dtype)
    ENGINE.decode(calls, Cancellation())
    for call in calls:
        assert np.array_equal(as_bytes(call.result), as_bytes(expected_decoding(call))), call
