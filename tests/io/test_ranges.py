"""Windows of a strided tensor in a file, on disk and on S3, against NumPy's own views."""

import numpy as np
import pytest

from restride.io.ranges import Covered, open_ranges
from restride.io.s3 import source_path
from restride.mapping.interfaces import Window


@pytest.mark.parametrize("place", ["disk", "s3"])
def test_random_windows_of_permuted_tensors_at_odd_offsets(request, tmp_path, place):
    random = np.random.default_rng(0)
    (path := tmp_path / "file").write_bytes(data := random.bytes(1 << 20))
    file = open_ranges(path if place == "disk" else source_path(request.getfixturevalue("s3").upload(path)))
    spans = [(900_000, 900_009), (3, 3), (0, 10), (5, 700)]
    assert [part.tobytes() for part in file.read(spans)] == [data[begin:end] for begin, end in spans]
    for _ in range(20):
        offset, dtype = int(random.integers(100)), np.dtype(random.choice(["u1", "u2", "u4", ">u4"]))
        whole = np.ndarray((6, 20, 2000), dtype, data, offset).transpose(random.permutation(3))
        reader = file.tensor(offset, dtype, whole.shape, [stride // dtype.itemsize for stride in whole.strides])
        strides = reader.strides_elements or np.empty(whole.shape, np.uint8).strides
        for _ in range(4):
            cuts = [slice(*sorted(random.integers(size + 1, size=2)), random.integers(1, 3)) for size in whole.shape]
            expected, steps = whole[tuple(cuts)], list(zip(cuts, strides, strict=True))
            first = sum(int(cut.start) * stride for cut, stride in steps)
            window = Window(expected.shape, first, tuple(int(cut.step) * stride for cut, stride in steps))
            if expected.size:
                np.testing.assert_array_equal(reader.read(window), expected)
        np.testing.assert_array_equal(reader.read(None, np.empty(whole.shape, dtype.newbyteorder("="))), whole)


def test_the_gaps_are_the_bytes_that_were_not_added():
    random = np.random.default_rng(0)
    for _ in range(50):
        covered, seen = Covered(), set()
        for begin, length in random.integers(1, (30, 8), (12, 2)).tolist():
            wanted = set(range(begin, begin + length))
            assert {at for gap in covered.gaps(begin, begin + length) for at in range(*gap)} == wanted - seen
            covered.add(begin, begin + length)
            seen |= wanted
            assert covered.edges == sorted(seen ^ {at + 1 for at in seen})
