"""The data of a publish: an item for each file and each piece, which holds only what the store's base version lacks."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import chain, groupby

import xxhash

from restride.api.store.snapshots import Piece
from restride.mapping.interfaces import Conversion
from restride.mapping.pieces import Region
from restride.pipeline.run import Progress, Runner
from restride.remote.protocol.models import DIGEST_BYTES, NO_DIGEST, Item
from restride.remote.transport.interface import Session
from restride.tensors.dtypes import Array
from restride.values import differences

Data = Generator[memoryview, None, None]
"""An empty part only shows that work goes on."""

_NOTHING = memoryview(b"")


def digests_in(base_digests: bytes) -> Iterator[bytes]:
    return (base_digests[at : at + DIGEST_BYTES] for at in range(0, len(base_digests), DIGEST_BYTES))


def _item(kind: Item, body: Iterable[bytes | memoryview], digest: Callable[[], bytes]) -> Data:
    yield memoryview(bytes([kind]))
    yield from (memoryview(part) for part in body)
    yield memoryview(digest())


def file_items(files: Iterable[bytes], bases: Iterator[bytes]) -> Data:
    for content, base in zip(files, bases, strict=False):
        digest = xxhash.xxh3_128(content).digest
        yield from _item(Item.KEPT, (), digest) if digest() == base else _item(Item.WHOLE, [content], digest)


def source_items(runner: Runner, conversion: Conversion, bases: Iterator[bytes], progress: Progress) -> Data:
    """Reads the tensors that the base may have, for their digests, and then those that it does not have."""
    sizes_bytes = {
        at: own.spec.size_bytes for at, own in enumerate(conversion.tensor_map.inputs) if own.tied_to is None
    }
    expected = dict(zip((index for index, size_bytes in sizes_bytes.items() if size_bytes), bases, strict=True))
    kept, total_bytes = set[int](), sum(sizes_bytes.values())
    runner.report_to(lambda *_: progress(0, total_bytes), total_bytes)
    with closing(runner.chunks(conversion, [index for index in expected if expected[index] != NO_DIGEST])) as chunks:
        for index, own in groupby(chunks, lambda chunk: chunk.position):
            digest = xxhash.xxh3_128()
            for chunk in own:
                digest.update(chunk.data.data)
                yield _NOTHING
            if digest.digest() == expected[index]:
                kept.add(index)
    done_bytes = sum(sizes_bytes[index] for index in kept)
    runner.report_to(lambda done, total: progress(done_bytes, total), total_bytes)

    def copies(chunks: Iterable[Array], digest: xxhash.xxh3_128) -> Iterator[bytes]:
        """The caller's memory may change between being hashed and being sent, but a copy cannot."""
        nonlocal done_bytes
        for data in chunks:
            for segment in differences.segments(len(data)):
                digest.update(copy := data[segment].tobytes())
                done_bytes += len(copy)
                yield copy

    with closing(runner.chunks(conversion, [index for index in expected if index not in kept])) as chunks:
        groups = groupby(chunks, lambda chunk: chunk.position)
        for index, base in expected.items():
            if index in kept:
                yield from _item(Item.KEPT, (), lambda: base)  # noqa: B023
            else:
                digest = xxhash.xxh3_128()
                yield from _item(Item.WHOLE, copies((chunk.data for chunk in next(groups)[1]), digest), digest.digest)
    progress(total_bytes, total_bytes)


def piece_items(
    session: Session,
    pieces: Sequence[Piece],
    earlier: Mapping[tuple[str, Region], Piece],
    bases: Iterator[bytes],
    progress: Progress | None,
) -> Data:
    """`earlier` is what was sent last. Its digests tell whether the base is really that."""
    done_bytes, total_bytes = 0, sum(len(piece.data) for piece in pieces)
    for piece, base in zip(pieces, bases, strict=True):
        session.check()
        old = earlier.get((piece.name, piece.region))
        kind, body = Item.KEPT, iter(list[bytes | memoryview]())
        if piece.digest != base:
            difference = _difference(old, piece) if old and old.digest == base else None
            segments = (piece.data[segment].data for segment in differences.segments(len(piece.data)))
            kind, body = (Item.DIFFERENCE, difference) if difference else (Item.WHOLE, segments)
        yield from _item(kind, body, lambda: piece.digest)  # noqa: B023
        done_bytes += len(piece.data)
        if progress:
            progress(done_bytes, total_bytes)


def _difference(old: Piece, new: Piece) -> Iterator[bytes] | None:
    """None if the piece had better go whole."""
    width_bytes = new.spec.addressable().dtype.width_bytes
    if differences.are_unrelated(old.data, new.data, width_bytes):
        return None
    cuts = differences.segments(len(new.data))
    encoded = (differences.encode(old.data[segment], new.data[segment], width_bytes) for segment in cuts)
    return chain([first], encoded) if len(first := next(encoded)) < len(new.data) else None
