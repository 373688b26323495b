"""One attempt of the Publish RPC."""

import threading
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import pairwise

import xxhash

from restride import limits
from restride.errors import warn
from restride.remote.protocol import frames
from restride.remote.protocol.models import joined_digest
from restride.remote.transport.interface import TensorBytes
from restride.remote.transport.models.streams import Start
from restride.tensors.spec import spec_of
from restride.v1.exchange_pb2 import HeaderPart
from restride.v1.model_pb2 import PublishEnd, PublishHeader, PublishRequest, PublishResponse

# The server finds room for a header in parts before it reads more than the first.
_WHOLE_HEADER_BYTES = 64 << 10


def upload(start: Start, header: PublishHeader, data: TensorBytes) -> int:
    """Sets the header's `after_version` before any data leaves, so a later attempt can find this one's version."""
    first, rest = _header_frames(header), _data_frames(header, data)
    accepted, reading, failures = threading.Event(), threading.Lock(), list[BaseException]()

    def requests() -> Iterator[bytes]:
        """gRPC runs this in a thread of its own, and would only log its failure."""
        yield from first
        accepted.wait()
        try:
            while True:
                with reading:
                    frame = next(rest)
                yield frame
        except StopIteration:
            pass
        except BaseException as failure:
            failures.append(failure)

    version = 0
    try:
        with closing(start("Publish", requests())) as replies:
            for reply in (frames.parse(PublishResponse, frame) for frame in replies):
                version = reply.version or version
                if reply.HasField("after_version"):
                    header.after_version = reply.after_version
                    accepted.set()
                    for warning in reply.warnings:
                        warn(warning)
    except Exception:
        if failures:
            raise failures[0] from None
        if not version:
            raise
    finally:
        # Once the caller goes on, nothing may still read its tensors.
        with reading:
            rest.close()
        accepted.set()
    if not version:
        raise frames.cut_short()
    return version


def _header_frames(header: PublishHeader) -> Iterable[bytes]:
    serialized = header.SerializeToString()
    if len(serialized) <= _WHOLE_HEADER_BYTES:
        return [frames.nested(PublishRequest.HEADER_FIELD_NUMBER, serialized)]
    limits.HEADER_BYTES.check(len(serialized))
    cuts = [0, *range(_WHOLE_HEADER_BYTES, len(serialized), frames.CHUNK_BYTES), len(serialized)]
    parts = (HeaderPart(total_bytes=len(serialized), data=serialized[begin:end]) for begin, end in pairwise(cuts))
    return (PublishRequest(header_part=part).SerializeToString() for part in parts)


def _data_frames(header: PublishHeader, data: TensorBytes) -> Generator[bytes, None, None]:
    sizes_bytes = [0 if named.HasField("tied_to") else spec_of(named.tensor).size_bytes for named in header.tensors]
    cursor, hashes = frames.ChunkCursor(sizes_bytes), _Hashes(sizes_bytes)
    with closing(data()) as parts:
        for frame in cursor.frames(parts):
            chunk = frames.peek_chunk(frame)
            assert chunk
            hashes.update(chunk[2])
            yield frame
    end = PublishEnd(total_bytes=cursor.position, digest=joined_digest(hashes.digests))
    yield PublishRequest(end=end).SerializeToString()


class _Hashes:
    """The digests of buffers that come end to end."""

    def __init__(self, sizes_bytes: Iterable[int]) -> None:
        self.digests: list[str] = []
        self._sizes_bytes = filter(None, sizes_bytes)
        self._hash, self._left_bytes = xxhash.xxh3_64(), 0

    def update(self, data: memoryview) -> None:
        while data:
            self._left_bytes = self._left_bytes or next(self._sizes_bytes)
            part, data = data[: self._left_bytes], data[self._left_bytes :]
            self._hash.update(part)
            self._left_bytes -= len(part)
            if not self._left_bytes:
                self.digests.append(self._hash.hexdigest())
                self._hash.reset()
