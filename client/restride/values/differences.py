"""Encodes how a tensor's bytes differ from an earlier version's. docs/store-format.md specifies the bytes.

A step of training changes few elements, and most of those by one unit in the last place. So the distance to each
changed word, and the difference of its bits, mostly fit a byte each, and those bytes compress well. A tensor is cut
into segments that are encoded alone, so memory does not grow with it.
"""

import math
import struct
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from restride.errors import InputError
from restride.reasons import Reason
from restride.tensors.dtypes import Array

SEGMENT_BYTES = 1 << 20

# The bytes of a word, the number of words that are listed, and the bytes that follow.
_HEAD = struct.Struct("<BII")
_WHOLE, _ESCAPE = 0, 255
_GAP = np.dtype("<u4")
_WORDS = {width: np.dtype(f"<u{width}") for width in (1, 2, 4, 8)}
# Where many words have changed, it is quicker to list them all. A sample tells whether even that is worth its time.
_DENSE_SHARE, _SAMPLE_STEP, _LEAST_SAMPLE, _WORTHWHILE_SHARE = 0.25, 61, 2048, 0.6
_RUNS, _UNRELATED_SHARE = 16, 0.9


def segments(size_bytes: int) -> Iterator[slice]:
    """The bytes of each segment of a tensor. Its difference is that of each in turn."""
    return (slice(begin, min(begin + SEGMENT_BYTES, size_bytes)) for begin in range(0, size_bytes, SEGMENT_BYTES))


def encode(old: Array, new: Array, width_bytes: int) -> bytes:
    """The difference of one segment, given as bytes. It holds the new bytes themselves if that is smaller."""
    word = _WORDS[math.gcd(width_bytes, 8)]
    before, after = old.view(word), new.view(word)
    is_changed = before != after
    if not (count := int(np.count_nonzero(is_changed))):
        return _HEAD.pack(word.itemsize, 0, 0)
    body = None
    if count <= _DENSE_SHARE * len(after):
        positions = np.flatnonzero(is_changed)
        gaps = positions.astype(_GAP)
        gaps[1:] -= gaps[:-1] + 1
        body = _compressed(gaps, after[positions] - before[positions])
    elif _is_worthwhile(steps := after - before):
        body, count = _compressed(np.zeros(len(steps), np.uint8), steps), len(steps)
    if body is None or len(body) >= len(new):
        return _HEAD.pack(_WHOLE, 0, len(new)) + new.data
    return _HEAD.pack(word.itemsize, count, len(body)) + body


def are_unrelated(old: Array, new: Array, width_bytes: int) -> bool:
    """Whether a few runs from all over a tensor's bytes show that no difference would be worth its time."""
    before, after = (own.view(_WORDS[math.gcd(width_bytes, 8)]) for own in (old, new))
    if len(after) < 2 * _LEAST_SAMPLE:
        return False
    length = _LEAST_SAMPLE // _RUNS
    runs = (slice(begin, begin + length) for begin in range(0, len(after) - length, len(after) // _RUNS))
    steps = np.concatenate([after[run] - before[run] for run in runs])
    return int(np.count_nonzero(steps)) > _UNRELATED_SHARE * len(steps) and not _shrinks(steps)


def _is_worthwhile(steps: Array) -> bool:
    return len(sample := steps[::_SAMPLE_STEP]) < _LEAST_SAMPLE or _shrinks(sample)


def _shrinks(sample: Array) -> bool:
    return len(_compressed(np.zeros(len(sample), np.uint8), sample)) < _WORTHWHILE_SHARE * sample.nbytes


def _compressed(gaps: Array, steps: Array) -> bytes:
    zstd, signed = _zstandard(), steps.view(f"<i{steps.itemsize}")
    zigzags = ((signed << 1) ^ (signed >> (8 * steps.itemsize - 1))).view(steps.dtype)
    runs = [np.minimum(numbers, _ESCAPE).astype(np.uint8) for numbers in (gaps, zigzags)]
    for numbers in gaps, zigzags:
        runs += list(numbers.compress(numbers >= _ESCAPE).view(np.uint8).reshape(-1, numbers.itemsize).T.copy())
    # The bytes are close to random, so short matches only cost bits. A block of its own gives each run its own code.
    settings = zstd.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=6)
    stream = zstd.ZstdCompressor(compression_params=settings).compressobj(sum(map(len, runs)))
    blocks = [stream.compress(run.data) + stream.flush(zstd.COMPRESSOBJ_FLUSH_BLOCK) for run in runs]
    return b"".join([*blocks, stream.flush()])


def read_encoded(read: Callable[[int], bytes], segment_bytes: int) -> tuple[bytes, bytes]:
    """The head and the body of the next segment's difference."""
    if len(head := read(_HEAD.size)) != _HEAD.size:
        raise _malformed("it ends before its last segment")
    *_, body_bytes = _HEAD.unpack(head)
    if body_bytes > segment_bytes or len(body := read(body_bytes)) != body_bytes:
        raise _malformed(f"a segment of {segment_bytes} bytes cannot have the {body_bytes} that it states")
    return head, body


def apply(read: Callable[[int], bytes], segment: Array) -> None:
    """Reads the next segment's difference, and changes the segment's bytes in place. A malformed one changes nothing.

    Only the digest of the result can tell that the difference was sound, and that it was made for these bytes.
    """
    head, body = read_encoded(read, len(segment))
    width, count, body_bytes = _HEAD.unpack(head)
    if (width, count, body_bytes) == (_WHOLE, 0, len(segment)):
        segment[:] = np.frombuffer(body, np.uint8)
    elif width not in _WORDS or len(segment) % width or count > len(segment) // width:
        raise _malformed(f"a segment of {len(segment)} bytes has no {count} words of {width} bytes")
    elif count or body:
        words = segment.view(_WORDS[width])
        gaps, steps = _changes(body, count, words.dtype)
        if not gaps.any():
            words[:count] += steps
            return
        positions = np.cumsum(gaps, dtype=np.int64) + np.arange(count)
        if positions[-1] >= len(words):
            raise _malformed(f"it changes word {positions[-1]} of {len(words)}")
        words[positions] += steps


def _changes(body: bytes, count: int, word: np.dtype[Any]) -> tuple[Array, Array]:
    """The gap before each word that is listed, and what is added to each."""
    zstd, most_bytes = _zstandard(), count * (2 + _GAP.itemsize + word.itemsize)
    try:
        # The decompressor allocates whatever the frame states.
        if not 0 < 2 * count <= zstd.frame_content_size(body) <= most_bytes:
            raise _malformed(f"its frame does not state a size that {count} changes can have")
        content = np.frombuffer(zstd.ZstdDecompressor().decompress(body, allow_extra_data=False), np.uint8)
    except zstd.ZstdError:
        raise _malformed("it does not decompress") from None
    gaps, rest = _numbers(content[:count], content[2 * count :], _GAP)
    zigzags, rest = _numbers(content[count : 2 * count], rest, word)
    if len(rest):
        raise _malformed(f"{len(rest)} bytes follow its last number")
    return gaps, (zigzags >> 1) ^ -(zigzags & 1)


def _numbers(small: Array, rest: Array, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """Takes the numbers that did not fit a byte from the start of `rest`, and also gives what is left of that."""
    numbers, escapes = small.astype(dtype), np.flatnonzero(small == _ESCAPE)
    if (size_bytes := len(escapes) * dtype.itemsize) > len(rest):
        raise _malformed("it lacks some of its large numbers")
    numbers[escapes] = rest[:size_bytes].reshape(dtype.itemsize, -1).T.copy().view(dtype)[:, 0]
    return numbers, rest[size_bytes:]


def _zstandard() -> Any:
    import zstandard

    return zstandard


def _malformed(cause: str) -> InputError:
    return InputError(Reason.DAMAGED_TENSOR, f"a difference is damaged: {cause}.", "DATA_LOSS")
