"""The encoding of differences, against a reader and bytes that follow docs/store-format.md word by word."""

import io
import random
import struct
import tracemalloc

import numpy as np
import pytest
import zstandard

from fuzz.differences import apply_changed
from restride.values import differences
from tests.refusals import refused


def as_specified(old, difference):
    """In plain integers."""
    new, stream = bytearray(old), io.BytesIO(difference)
    for start in range(0, len(old), 1 << 20):
        width, count, size = struct.unpack("<BII", stream.read(9))
        body = stream.read(size)
        if width == 0:
            new[start : start + size] = body
        elif count:
            content = io.BytesIO(zstandard.decompress(body))
            gaps, zigzags = list(content.read(count)), list(content.read(count))
            for numbers, number_bytes in (gaps, 4), (zigzags, width):
                escapes = [at for at, number in enumerate(numbers) if number == 255]
                planes = [content.read(len(escapes)) for _ in range(number_bytes)]
                for at, digits in zip(escapes, zip(*planes, strict=True), strict=True):
                    numbers[at] = int.from_bytes(bytes(digits), "little")
            assert not content.read()
            at = start
            for gap, zigzag in zip(gaps, zigzags, strict=True):
                at += gap * width
                step = -(zigzag + 1) // 2 if zigzag % 2 else zigzag // 2
                word = (int.from_bytes(new[at : at + width], "little") + step) % 256**width
                new[at : at + width] = word.to_bytes(width, "little")
                at += width
    assert not stream.read()
    return bytes(new)


def encoded(old, new, width):
    return b"".join(differences.encode(old[segment], new[segment], width) for segment in differences.segments(len(old)))


def applied(old, difference):
    result, read = old.copy(), io.BytesIO(difference).read
    for segment in differences.segments(len(old)):
        differences.apply(read, result[segment])
    return result


@pytest.mark.parametrize("width", [1, 2, 4, 8, 16])
@pytest.mark.parametrize(("size", "share"), [(0, 1), (16, 1), (4096, 0), (1 << 14, 0.4), ((2 << 20) + 48, 0.002)])
def test_a_difference_gives_the_new_bytes(width, size, share):
    generator = np.random.default_rng(width)
    old = generator.choice(np.array([0, 1, 127, 128, 255], np.uint8), size)
    steps = generator.choice(np.array([1, 1, 1, 255, 127, 128], np.uint8), size)
    new = old + steps * (generator.random(size) < share)
    difference = encoded(old, new, width)
    assert as_specified(old.tobytes(), difference) == applied(old, difference).tobytes() == new.tobytes()


def test_bit_patterns_count_and_not_values():
    old, new = np.zeros(500, np.float32), np.zeros(500, np.float32)
    old[7], new[7], new[400] = np.nan, -np.nan, -0.0
    old, new = old.view(np.uint8), new.view(np.uint8)
    assert applied(old, encoded(old, new, 4)).tobytes() == new.tobytes()


@pytest.mark.parametrize("size", [2, 1000, 1 << 20])
def test_unrelated_bytes_go_whole(size):
    old, new = np.random.default_rng(0).integers(0, 256, (2, size), np.uint8)
    assert encoded(old, new, 2) == struct.pack("<BII", 0, 0, size) + new.tobytes()


@pytest.mark.parametrize(("share", "most_bytes"), [(0.015, 1.3), (0.14, 0.8), (1, 0.25)])
def test_a_small_step_costs_little_more_than_its_entropy(share, most_bytes):
    generator = np.random.default_rng(0)
    old = generator.integers(0, 1 << 16, 1 << 20, np.uint16)
    new = old + generator.choice(np.array([1, 65535], np.uint16), len(old)) * (generator.random(len(old)) < share)
    assert len(encoded(old.view(np.uint8), new.view(np.uint8), 2)) <= most_bytes * np.count_nonzero(old != new)


def segment_of(width, count, content, extra=b"", **settings):
    body = zstandard.ZstdCompressor(**settings).compress(content) + extra
    return struct.pack("<BII", width, count, len(body)) + body


def test_the_example_of_the_docs():
    old = np.full(400, 7, np.uint16)
    new = applied(old.view(np.uint8), segment_of(2, 2, bytes.fromhex("03 ff 02 03 2c 01 00 00"))).view(np.uint16)
    assert {int(at): new[at] for at in np.flatnonzero(old != new)} == {3: 8, 304: 5}


MALFORMED = {
    "ends before": b"\x02\0\0",
    "cannot have the 4294967295": struct.pack("<BII", 2, 1, 2**32 - 1),
    "has no 1 words of 3": segment_of(3, 1, b"\0\2"),
    "has no 0 words of 0": struct.pack("<BII", 0, 0, 1) + b"x",
    "has no 4097 words": segment_of(2, 4097, bytes(8194)),
    "changes word 4096 of 4096": segment_of(2, 2, b"\0\xff\2\2\xff\x0f\0\0"),
    "lacks some of its large": segment_of(2, 1, b"\xff\2\0"),
    "1 bytes follow": segment_of(2, 1, b"\0\2\0"),
    "does not decompress": segment_of(2, 1, b"\0\2", b"more"),
    "a size that 1 changes": segment_of(2, 1, bytes(100 << 20)),
    "a size that 2 changes": segment_of(2, 2, bytes(4), write_content_size=False),
}


@pytest.mark.parametrize("cause", MALFORMED)
def test_a_malformed_difference_is_refused_in_little_memory_and_changes_nothing(cause):
    segment = np.zeros(8192, np.uint8)
    tracemalloc.start()
    try:
        with refused("DAMAGED_TENSOR", cause):
            differences.apply(io.BytesIO(MALFORMED[cause]).read, segment)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20 and not segment.any()
    finally:
        tracemalloc.stop()


def test_changed_differences_are_applied_or_refused():
    below = random.Random(0).randrange
    for _ in range(2000):
        apply_changed(below)
