"""What a user could put together in place of Restride, each as a server process and a client.

`python -m benchmarks.remote_peers NAME` runs one server, and prints its port.
"""

import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np

from restride.v1.layout_pb2 import ConvertLayoutRequest, ConvertLayoutResponse
from restride.v1.tensor_pb2 import DATA_TYPE_FLOAT32, Tensor
from restride_server.rpc.memory import keep_freed_buffers

Convert = Callable[[np.ndarray], np.ndarray]

_ANY_SIZE = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
_ECHO_CHUNK_BYTES = 1 << 20


def channels_last(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array.transpose(0, 2, 3, 1))


def _serve_grpc(handler: grpc.RpcMethodHandler) -> None:
    server = grpc.server(ThreadPoolExecutor(4), options=_ANY_SIZE)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("peer", {"Call": handler})])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    sys.stdin.read()
    server.stop(0)


def _message(array: np.ndarray) -> Tensor:
    return Tensor(dtype=DATA_TYPE_FLOAT32, shape=array.shape, data=array.tobytes())


def _array(tensor: Tensor) -> np.ndarray:
    return np.frombuffer(tensor.data, np.float32).reshape(tensor.shape)


def serve_plain() -> None:
    """One protobuf message each way, and NumPy."""

    def convert(request: ConvertLayoutRequest, _: object) -> ConvertLayoutResponse:
        return ConvertLayoutResponse(tensor=_message(channels_last(_array(request.tensor))))

    codec = ConvertLayoutRequest.FromString, ConvertLayoutResponse.SerializeToString
    _serve_grpc(grpc.unary_unary_rpc_method_handler(convert, *codec))


def call_plain(address: str) -> Convert:
    channel = grpc.insecure_channel(address, _ANY_SIZE)
    method = channel.unary_unary("/peer/Call", ConvertLayoutRequest.SerializeToString, ConvertLayoutResponse.FromString)
    return lambda array, _=channel: _array(method(ConvertLayoutRequest(tensor=_message(array))).tensor)


def serve_echo() -> None:
    """No protobuf and no layout change: the most that a grpcio stream can do."""
    keep_freed_buffers(8 << 30)
    _serve_grpc(grpc.stream_stream_rpc_method_handler(lambda chunks, _: chunks))


def call_echo(address: str) -> Convert:
    channel = grpc.insecure_channel(address, _ANY_SIZE)
    method = channel.stream_stream("/peer/Call")

    def echo(array: np.ndarray, _: object = channel) -> np.ndarray:
        result = np.empty_like(array)
        source, room = array.data.cast("B"), result.data.cast("B")
        starts = range(0, len(source), _ECHO_CHUNK_BYTES)
        for chunk in method(bytes(source[start : start + _ECHO_CHUNK_BYTES]) for start in starts):
            room[: len(chunk)], room = chunk, room[len(chunk) :]
        return result

    return echo


def serve_flight() -> None:
    """Arrow Flight, which copies nothing on either side of the socket, and NumPy."""
    import pyarrow as pa
    from pyarrow import flight

    class Server(flight.FlightServerBase):
        def do_exchange(self, context, descriptor, reader, writer):
            shape = [int(size) for size in descriptor.command.split()]
            writer.begin(reader.schema)
            for chunk in reader:
                result = channels_last(chunk.data.column(0).to_numpy().reshape(-1, *shape))
                writer.write_batch(pa.record_batch([pa.array(result.ravel())], schema=reader.schema))

    server = Server("grpc://127.0.0.1:0")
    print(server.port, flush=True)
    sys.stdin.read()
    server.shutdown()


def call_flight(address: str, *, by_image: bool = False) -> Convert:
    """In one batch, or in a batch for each image, with sending and receiving overlapped."""
    import pyarrow as pa
    from pyarrow import flight

    client = flight.connect(f"grpc://{address}", generic_options=_ANY_SIZE[1:])
    schema, sender = pa.schema([("data", pa.float32())]), ThreadPoolExecutor(1)

    def send(writer: flight.FlightStreamWriter, parts: list[np.ndarray]) -> None:
        writer.begin(schema)
        for part in parts:
            writer.write_batch(pa.record_batch([pa.array(part.ravel())], schema=schema))
        writer.done_writing()

    def convert(array: np.ndarray) -> np.ndarray:
        images, channels, height, width = array.shape
        writer, reader = client.do_exchange(flight.FlightDescriptor.for_command(f"{channels} {height} {width}"))
        with writer:
            if not by_image:
                send(writer, [array])
                return reader.read_chunk().data.column(0).to_numpy().reshape(images, height, width, channels)
            sent = sender.submit(send, writer, list(array))
            result = np.empty((images, height, width, channels), np.float32)
            for image in result:
                image.ravel()[:] = reader.read_chunk().data.column(0).to_numpy()
            sent.result()
            return result

    return convert


@contextmanager
def running(name: str) -> Iterator[str]:
    """The address of a peer's server. It ends when its standard input does."""
    command = [sys.executable, "-m", "benchmarks.remote_peers", name]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield f"127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


if __name__ == "__main__":
    {"plain": serve_plain, "echo": serve_echo, "flight": serve_flight}[sys.argv[1]]()
