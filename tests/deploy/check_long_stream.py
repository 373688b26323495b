"""A stream that outlasts Traefik's default time-out of 60 seconds. `make check-large` runs it."""

import time

import grpc
import numpy as np

from restride.v1.exchange_pb2 import ExchangeRequest
from restride.v1.service_pb2_grpc import RestrideServiceStub
from tests.deploy.proxy import TOKEN, start_proxy, start_replica

# Longer too than a server lets a connection live.
SECONDS = 140


def test_a_slow_stream_passes_through_traefik(program, compose):
    source = np.random.default_rng(0).integers(0, 256, (SECONDS, 3, 1 << 14), np.uint8)

    def frames():
        tensor = {"dtype": "DATA_TYPE_UINT8", "shape": source.shape, "layout": "NCW", "size_bytes": source.nbytes}
        yield ExchangeRequest(header={"convert_layout": {"tensor": tensor, "target_layout": "NWC"}})
        for index, piece in enumerate(source):
            time.sleep(1)
            yield ExchangeRequest(chunk={"offset_bytes": index * piece.nbytes, "data": piece.tobytes()})
        yield ExchangeRequest(end={"total_bytes": source.nbytes})

    with (
        start_replica(compose) as server,
        start_proxy(program("traefik"), [server.address]) as address,
        grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        replies = RestrideServiceStub(channel).Exchange(frames(), metadata=[("authorization", f"Bearer {TOKEN}")])
        assert b"".join(reply.chunk.data for reply in replies) == source.transpose(0, 2, 1).tobytes()
