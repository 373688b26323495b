"""The frames that bypass protobuf are held to what protobuf makes of them."""

from hypothesis import given, settings
from hypothesis import strategies as st

from restride.remote.protocol.frames import ChunkCursor, peek_chunk
from restride.v1.exchange_pb2 import ExchangeRequest

seeded = settings(max_examples=100, derandomize=True, database=None, deadline=None)


@seeded
@given(st.lists(st.binary(max_size=300), max_size=6), st.integers(1, 400))
def test_chunks_carry_the_buffers_and_say_where_they_start(buffers, chunk_bytes):
    received = b""
    for frame in ChunkCursor(map(len, buffers)).frames(map(memoryview, buffers), chunk_bytes):
        chunk = ExchangeRequest.FromString(frame).chunk
        assert sum(map(len, buffers[: chunk.buffer])) + chunk.offset_bytes == len(received)
        assert chunk.offset_bytes < len(buffers[chunk.buffer])
        assert 0 < len(chunk.data) <= chunk_bytes
        received += chunk.data
    assert received == b"".join(buffers)


@seeded
@given(st.integers(0, 2**63 - 1), st.integers(0, 2**63 - 1), st.binary(min_size=1, max_size=300))
def test_a_chunk_is_read_in_place(buffer, offset_bytes, data):
    frame = ExchangeRequest(chunk={"buffer": buffer, "offset_bytes": offset_bytes, "data": data}).SerializeToString()
    assert peek_chunk(frame) == (buffer, offset_bytes, data)
    assert peek_chunk(frame)[2].obj is frame
    assert peek_chunk(frame[:-1]) is None
