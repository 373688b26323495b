import os

import numpy as np
import pytest

import restride
from tests.remote.fakes import ARRAY, EXPECTED, convert, converts, fake_server, right_answer
from tests.servers import start_server, wait_until


def own_segments():
    with open("/proc/self/maps") as maps:
        return {line.split()[4] for line in maps if "memfd:restride" in line}


def test_it_is_picked_by_itself_and_its_segment_is_reused(server):
    before, calls = own_segments(), server.metric("restride_calls_total", transport="shared_memory")
    with restride.connect(server.address) as client:
        results = [convert(client)]
        [segment] = own_segments() - before
        results.append(client.convert_layout(ARRAY + 1, "NCHW", "NHWC"))
        assert own_segments() - before == {segment}
    assert np.array_equal(results, [EXPECTED, EXPECTED + 1])
    assert server.metric("restride_calls_total", transport="shared_memory") == calls + 2
    assert not own_segments() - before


def test_an_idle_segment_is_freed(server, monkeypatch):
    monkeypatch.setattr("restride.remote.transport.shared_memory._IDLE_SECONDS", 0.05)
    before = own_segments()
    with restride.connect(server.address) as client:
        assert converts(client)
        wait_until(lambda: not own_segments() - before)


def test_it_can_be_forbidden(server):
    before = own_segments()
    with restride.connect(server.address, shared_memory=False) as client:
        assert np.array_equal(convert(client, out=client.empty(EXPECTED.shape, np.uint8)), EXPECTED)
        assert not own_segments() - before


def test_allocated_arrays_are_used_where_they_lie(server):
    before = own_segments()
    with restride.connect(server.address) as client:
        source, out = client.empty((3, *ARRAY.shape), np.uint8), client.empty(EXPECTED.shape, np.uint8)
        source[1] = ARRAY
        assert client.convert_layout(source[1], "NCHW", "NHWC", out=out) is out
        assert len(own_segments() - before) == 2, "a third segment would be for staging"
        del source
        assert len(own_segments() - before) == 1
    assert np.array_equal(out, EXPECTED), "an array outlives its client"


def test_allocating_more_arrays_than_there_are_segments_still_works(server):
    before = len(os.listdir("/proc/self/fd"))
    with restride.connect(server.address, shared_memory=True) as client:
        arrays = [client.empty(4, np.int32) for _ in range(1000)]
        arrays[-1][:] = range(4)
        assert client.relayout(arrays[-1][::-1], out=arrays[0]).tolist() == [3, 2, 1, 0]
        assert len(os.listdir("/proc/self/fd")) < before + 300


def test_a_socket_out_of_reach_falls_back_to_streaming_unless_required():
    """A server in another container offers a socket that does not exist here."""
    kinds = []

    def answer(frames, _):
        first, *rest = right_answer(shared_memory={"socket_name": f"restride-absent-{os.getpid()}", "proof": b"p"})
        yield first
        kinds.extend(frame.WhichOneof("frame") for frame in frames)
        yield from rest

    with fake_server(answer) as address:
        with restride.connect(address) as client:
            assert converts(client)
        assert set(kinds) == {"header", "chunk", "end"}
        with restride.connect(address, shared_memory=True) as client, pytest.raises(restride.Error) as caught:
            convert(client)
    assert caught.value.reason == "SHARED_MEMORY_UNAVAILABLE"


def test_a_server_may_offer_none():
    with start_server("--no-shared-memory") as server, restride.connect(server.address) as client:
        assert converts(client)
        assert server.metric("restride_calls_total", transport="stream") == 1
