"""A server in this process that answers Exchange as a test tells it to."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np

from restride.v1.exchange_pb2 import ExchangeRequest, ExchangeResponse

ARRAY = np.random.default_rng(0).integers(0, 256, (2, 4, 512, 512), np.uint8)
"""Too large for a unary call."""
EXPECTED = ARRAY.transpose(0, 2, 3, 1).copy()


def convert(client, **options):
    return client.convert_layout(ARRAY, "NCHW", "NHWC", **options)


def converts(client):
    return np.array_equal(convert(client), EXPECTED)


def right_answer(**header_fields):
    tensor = {"dtype": "DATA_TYPE_UINT8", "shape": EXPECTED.shape, "layout": "NHWC", "size_bytes": ARRAY.size}
    return [
        ExchangeResponse(header={"convert_layout": {"tensor": tensor}, **header_fields}),
        ExchangeResponse(chunk={"data": EXPECTED[0].tobytes()}),
        ExchangeResponse(chunk={"data": EXPECTED[1].tobytes(), "offset_bytes": EXPECTED[0].size}),
        ExchangeResponse(end={"total_bytes": ARRAY.size}),
    ]


@contextmanager
def fake_server(answer):
    """`answer(frames, context)` gives the frames of each Exchange."""

    def confirm_and_answer(frames, context):
        context.send_initial_metadata([("restride-features", "strict_requests")])
        return answer(frames, context)

    handler = grpc.stream_stream_rpc_method_handler(
        confirm_and_answer, ExchangeRequest.FromString, ExchangeResponse.SerializeToString
    )
    with ThreadPoolExecutor(4) as threads:
        server = grpc.server(
            threads, [grpc.method_handlers_generic_handler("restride.v1.RestrideService", {"Exchange": handler})]
        )
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            server.stop(0).wait()
