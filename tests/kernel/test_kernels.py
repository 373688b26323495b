"""Every kernel path against NumPy. RESTRIDE_TEST_ROUNDS multiplies the number of cases."""

import platform
import zlib

import numpy as np
import pytest

from restride_server.kernel import Program, kernel_path
from tests.kernel.copies import KINDS, NONTEMPORAL_BYTES, ROUNDS, permutation
from tests.kernel.guarded import guarded


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
@pytest.mark.parametrize("stream", ["auto", "always"])
def test_a_copy_equals_numpys_and_touches_nothing_else(path, stream, kind, monkeypatch):
    monkeypatch.setenv("RESTRIDE_STREAM", stream)
    rng = np.random.default_rng(zlib.crc32(f"{path} {stream} {kind.__name__}".encode()))
    for _ in range(KINDS[kind] * ROUNDS):
        case = kind(rng)
        program, expected = Program((case.copy,)), case.expected()
        for at_end in (True, False):
            result = guarded(case.before, at_end=at_end)
            program.run([guarded(case.source, at_end=at_end)], [result])
            assert np.array_equal(result, expected), case.copy


@pytest.mark.parametrize(
    ("width", "shape", "source_order"),
    [
        (4, (3_200_003,), (0,)),
        (4, (1792, 1808), (1, 0)),
        (8, (1259, 1277), (1, 0)),
        (2, (2048, 3072), (1, 0)),
        (2, (2531, 2549), (1, 0)),
        (4, (23, 11_111, 13), (0, 2, 1)),
        (1, (3, 3, 1_400_001), (0, 2, 1)),
        (200, (61, 1040), (1, 0)),
    ],
    ids=[
        "unchanged",
        "skewed bands",
        "carried bands",
        "wide strips",
        "joined strips",
        "tiles",
        "pixels",
        "wide elements",
    ],
)
def test_each_schedule_is_right_at_a_size_that_bypasses_the_cache_unasked(path, width, shape, source_order):
    case = permutation(np.random.default_rng(0), width, shape, source_order)
    assert len(case.before) >= NONTEMPORAL_BYTES
    result = guarded(case.before, at_end=False)
    Program((case.copy,)).run([guarded(case.source, at_end=True)], [result])
    assert case.matches(result)


def test_neon_names_the_portable_kernels_on_arm_and_is_refused_elsewhere(monkeypatch):
    monkeypatch.setenv("RESTRIDE_KERNEL", "neon")
    if platform.machine() in ("aarch64", "arm64"):
        assert kernel_path() == "portable"
    else:
        with pytest.raises(ValueError, match=r"RESTRIDE_KERNEL is 'neon', but this CPU runs only: .*portable"):
            kernel_path()


@pytest.mark.parametrize("name", ["RESTRIDE_KERNEL", "RESTRIDE_STREAM"])
def test_an_unknown_setting_is_refused_by_name(name, monkeypatch):
    monkeypatch.setenv(name, "fastest")
    with pytest.raises(ValueError, match=f"{name} is 'fastest'"):
        Program(())
