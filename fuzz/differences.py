"""Changes to a valid difference: to its bytes, or to what its frame holds, which those would seldom reach."""

import io
import struct

import numpy as np
import zstandard

from fuzz.requests import Below
from restride import Error
from restride.values import differences


def changed_bytes(content: bytes, below: Below) -> bytes:
    changed = bytearray(content)
    for _ in range(below(4)):
        at = below(len(changed) + 1)
        changed[at : at + below(3)] = bytes([below(256), 255][: below(3)])
    return bytes(changed)


def apply_changed(below: Below) -> None:
    width, old = 1 << below(5), np.arange(2048).astype(np.uint8)
    new = old.copy()
    new[:: 1 + below(700)] += below(256)
    sound = differences.encode(old, new, width)
    word_bytes, count, _ = struct.unpack_from("<BII", sound)
    if count and below(2):
        body = zstandard.compress(changed_bytes(zstandard.decompress(sound[9:]), below))
        given = struct.pack("<BII", word_bytes, max(count + below(3) - 1, 0), len(body)) + body
    else:
        given = changed_bytes(sound, below)
    piece = old.copy()
    try:
        differences.apply(io.BytesIO(given).read, piece)
    except Error:
        assert given != sound and (piece == old).all(), "a sound difference was refused, or a refused one applied"
    else:
        assert given != sound or (piece == new).all(), "a sound difference gave other bytes"
