"""The cases of test_kernels.py, test_casts.py and test_codecs.py on an Arm build. scripts/check-arm.sh runs this."""

import io
import os
import shlex
import subprocess
import zlib

import numpy as np
import pytest

from restride_server import kernel
from tests.kernel import test_codecs
from tests.kernel.casts import SOURCES, TARGETS, flat_case, hard_values, with_a_cast
from tests.kernel.copies import KINDS

OVERFLOWS = ("refuse", "saturate", "ieee")


def numbers(*values):
    return np.array(values, "<i8").tobytes()


def encode_cast(cast):
    if not cast:
        return numbers(0)
    encoded = numbers(1, SOURCES.index(cast.source), SOURCES.index(cast.target), OVERFLOWS.index(cast.overflow))
    for view in (cast.scale, cast.shift):
        encoded += numbers(len(view.buffer.data), *view.strides_bytes) + view.buffer.data if view else numbers(0)
    return encoded


def encode(case):
    copy = case.copy
    axes = zip(copy.shape, copy.source.strides_bytes, copy.destination.strides_bytes, strict=True)
    header = numbers(copy.width_bytes, copy.source.offset_bytes, copy.destination.offset_bytes)
    header += numbers(len(case.source), len(case.before), len(copy.shape), *(n for axis in axes for n in axis))
    return header + encode_cast(copy.cast) + case.source.tobytes() + case.before.tobytes()


def run(cases, stream="auto"):
    """For each case, whether an overflow was refused, and the destination."""
    output = subprocess.check_output(
        shlex.split(os.environ["RESTRIDE_TEST_RUNNER"]),
        input=b"".join(map(encode, cases)),
        env={**os.environ, "RESTRIDE_KERNEL": "neon", "RESTRIDE_STREAM": stream},
    )
    ends = np.cumsum([1 + len(case.before) for case in cases])
    assert ends[-1] == len(output)
    return [(bool(part[0]), part[1:]) for part in np.split(np.frombuffer(output, np.uint8), ends[:-1])]


def check(cases, stream="auto"):
    for case, (is_refused, result) in zip(cases, run(cases, stream), strict=True):
        assert not is_refused, case.copy
        assert case.matches(result), case.copy


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
@pytest.mark.parametrize("stream", ["auto", "always"])
def test_copies_and_casts_equal_numpys_and_touch_nothing_else(stream, kind):
    rng = np.random.default_rng(zlib.crc32(f"{stream} {kind.__name__}".encode()))
    check([kind(rng) for _ in range(KINDS[kind] * 2)], stream)
    check([with_a_cast(rng, kind) for _ in range(KINDS[kind] // 3 + 1)], stream)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("source", SOURCES)
def test_every_narrow_value_and_every_rounding_edge_matches_ml_dtypes(source, target):
    values = hard_values(source, target)
    overflows = flat_case(values, target).cast_values()[1]
    policies = {"ieee": values, "saturate": values, "refuse": values[~overflows]}
    check([flat_case(given, target, overflow) for overflow, given in policies.items()])
    if overflows.any():
        assert run([flat_case(values, target, "refuse")])[0][0]


def names(*texts):
    return b"".join(numbers(len(text)) + text.encode() for text in texts)


def encoding_fields(encoder, group, dtype, values, results):
    return b"e" + names(encoder, dtype) + numbers(group), [values, *results, None], results


def decoding_fields(element, bits, codes, dtype, result, block, scale_dtype, scales, factor, zero, *others):
    head = names(element, dtype, scale_dtype or "") + numbers(bits, *block, zero) + names(repr(factor))
    return b"d" + head, [codes, result, scales, *others], [result]


def emulated(fields_of):
    """Stands in for `kernel.encode` or `kernel.decode`."""

    def matrix(array):
        return (
            numbers(0, 0, 0)
            if array is None
            else numbers(*np.atleast_2d(array).shape, array.itemsize) + array.tobytes()
        )

    def run_calls(calls, cancel):
        fields = [fields_of(*call) for call in calls]
        output = subprocess.check_output(
            [*shlex.split(os.environ["RESTRIDE_TEST_RUNNER"]), "codecs"],
            input=b"".join(head + b"".join(map(matrix, arrays)) for head, arrays, _ in fields),
            env={**os.environ, "RESTRIDE_KERNEL": "neon"},
        )
        stream, faults = io.BytesIO(output), []
        for _, arrays, results in fields:
            faults += stream.read(1)
            for array in arrays:
                data = b"" if array is None else stream.read(array.nbytes)
                if any(array is result for result in results):
                    array[:] = np.frombuffer(data, array.dtype).reshape(array.shape)
        return faults

    return run_calls


class TestCodecs(test_codecs.TestOnEveryPath):
    @pytest.fixture
    def path(self, monkeypatch):
        monkeypatch.setattr(kernel, "encode", emulated(encoding_fields))
        monkeypatch.setattr(kernel, "decode", emulated(decoding_fields))
