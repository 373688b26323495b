"""A client and a server of different versions never disagree silently about a request."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import grpc
import numpy as np
import pytest

import restride
from restride.remote.protocol import frames, operations
from restride.remote.protocol.features import Feature
from restride.remote.transport.remote import RemoteTransport
from restride.v1.device_pb2 import OptionToDeviceRequest
from restride.v1.exchange_pb2 import ExchangeRequest, ExchangeResponse, RequestHeader
from restride.v1.layout_pb2 import ConvertLayoutResponse
from restride.v1.pack_pb2 import PackRequest, SplitRequest
from restride.v1.service_pb2 import GetServerInfoRequest
from tests.refusals import failed
from tests.rpc.wire import channels_last, failure_of, header, noise, to_channels_last

UNKNOWN_FIELD = b"\xb8\x3e\x01"
"""Field 999, with the value 1."""
SIZES = pytest.mark.parametrize("shape", [(1, 2, 1, 2), (1, 2, 512, 512)], ids=["unary", "stream"])


@pytest.fixture
def convert(monkeypatch):
    """Calls ConvertLayout as if the request needed these features, and gives the output as the call left it."""

    def call(address, array, output, needed=(Feature.STRICT_REQUESTS,)):
        operation = replace(operations.CONVERT_LAYOUT, features=lambda request: needed)
        monkeypatch.setattr(operations, "ALL", (operation,))
        monkeypatch.setitem(frames.HEADER_FIELDS, operation, frames.HEADER_FIELDS[operations.CONVERT_LAYOUT])
        transport = RemoteTransport(address, timeout=20)
        try:
            transport.invoke(operation, to_channels_last(array.shape), [array], [output], 64, None)
        finally:
            transport.close()

    return call


@contextmanager
def silent_server(size_bytes, refusal=None):
    """Answers as a server from before features does: with no word of them."""

    def refuse(context):
        if refusal:
            context.set_trailing_metadata([("restride-reason", refusal), ("restride-refused", "input")])
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "no")

    def unary(request, context):
        refuse(context)
        return ConvertLayoutResponse(tensor={"data": b"x" * size_bytes}).SerializeToString()

    def exchange(requests, context):
        refuse(context)
        yield ExchangeResponse(header={"convert_layout": {"tensor": {"size_bytes": size_bytes}}}).SerializeToString()
        yield ExchangeResponse(chunk={"data": b"x" * size_bytes}).SerializeToString()
        yield ExchangeResponse(end={"total_bytes": size_bytes}).SerializeToString()

    empty = grpc.unary_unary_rpc_method_handler(lambda request, context: b"")
    methods = {
        "ConvertLayout": grpc.unary_unary_rpc_method_handler(unary),
        "Relayout": empty,
        "PlanPack": empty,
        "Exchange": grpc.stream_stream_rpc_method_handler(exchange),
    }
    with ThreadPoolExecutor(2) as threads:
        server = grpc.server(threads, [grpc.method_handlers_generic_handler("restride.v1.RestrideService", methods)])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            server.stop(0).wait()


def test_the_server_lists_its_features(stub):
    assert "strict_requests" in stub.GetServerInfo(GetServerInfoRequest()).features


@SIZES
def test_a_call_whose_features_are_confirmed_succeeds(server, convert, shape):
    array = noise(*shape)
    output = np.zeros(array.size, np.uint8)
    convert(server.address, array, output)
    assert output.tobytes() == channels_last(array).tobytes()


@SIZES
def test_the_server_refuses_a_feature_that_it_lacks(server, convert, shape):
    with pytest.raises(restride.Error, match="lacks the feature teleport\\.") as caught:
        convert(server.address, noise(*shape), noise(*shape), ["teleport", Feature.STRICT_REQUESTS])
    assert caught.value.reason == "SERVER_TOO_OLD"


@SIZES
@pytest.mark.parametrize("refusal", [None, "SAME_LAYOUT", "MALFORMED_EXCHANGE"])
def test_an_unconfirmed_answer_is_discarded_before_any_output_is_written(convert, shape, refusal):
    array = noise(*shape)
    output = np.zeros(array.size, np.uint8)
    with silent_server(array.size, refusal) as address, pytest.raises(restride.Error, match=address) as caught:
        convert(address, array, output)
    assert caught.value.reason == "SERVER_TOO_OLD"
    assert not output.any()


def test_a_confirmed_refusal_keeps_its_reason(server, convert):
    with pytest.raises(restride.InputError) as caught:
        convert(server.address, noise(2, 2), noise(2, 2))
    assert caught.value.reason == "RANK_MISMATCH"


@pytest.mark.parametrize("shared_memory", [False, None])
@pytest.mark.parametrize("rows", [2, 2000], ids=["unary", "stream"])
def test_a_server_from_before_features_never_answers_a_cast(shared_memory, rows):
    x, out = np.ones((rows, 300), np.float32), np.zeros((300, rows), np.float32)
    with silent_server(x.nbytes) as address, restride.connect(address, shared_memory=shared_memory) as client:
        for call in (
            lambda: client.convert_layout(x, "OI", "IO", dtype="float16"),
            lambda: client.convert_layout(x, "OI", "OI", dtype="float16"),
            lambda: client.relayout(x.T, out=out, scale=2),
        ):
            with failed("SERVER_TOO_OLD", "casts"):
                call()
    assert not out.any()


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "float16"},
        {"recipe": {"names": {"q": "x"}}},
        {"recipe": {"rule": [{"match": "q*", "rename": "x*", "role": "other"}]}},
    ],
)
def test_a_server_from_before_features_is_never_trusted_with_a_new_recipe(options):
    with silent_server(0) as address, restride.connect(address) as client, failed("SERVER_TOO_OLD", "feature"):
        client.convert({"q": np.ones((4, 3), np.float32)}, **options)


def test_an_rpc_that_the_server_lacks_means_that_it_is_too_old():
    with silent_server(0) as address, restride.connect(address) as client:
        for call in client.server_info, lambda: client.fetch("policy"):
            with failed("SERVER_TOO_OLD"):
                call()


def test_an_unknown_field_is_refused_by_its_number_at_any_depth(stub):
    request = PackRequest(tensors=[{"name": "a"}, {"name": "b", "tensor": {"sizes": {"G": 1}}}])
    request.tensors[1].tensor.MergeFromString(UNKNOWN_FIELD)
    status, reason, message = failure_of(lambda: stub.Pack(request))
    assert (status, reason) == ("UNIMPLEMENTED", "SERVER_TOO_OLD")
    assert "field 999 of restride.v1.Tensor" in message


def test_an_unknown_field_or_operation_in_a_header_is_refused(stub):
    inside = header((1, 2, 1, 2))
    inside.header.convert_layout.MergeFromString(UNKNOWN_FIELD)
    for frame in (inside, ExchangeRequest(header=RequestHeader.FromString(frames.nested(99, b"")))):
        assert failure_of(lambda frame=frame: list(stub.Exchange(iter([frame]))))[1] == "SERVER_TOO_OLD"


def test_unknown_fields_inside_a_device_option_or_a_manifest_are_let_through(stub):
    request = OptionToDeviceRequest(option={"device_type": "DEVICE_TYPE_CUDA", "device_id": 3})
    request.option.MergeFromString(UNKNOWN_FIELD)
    assert stub.OptionToDevice(request).device.index == 3

    tensor = {"dtype": "DATA_TYPE_UINT8", "shape": [2], "data": b"ab"}
    packed = stub.Pack(PackRequest(tensors=[{"name": "w", "tensor": tensor}]))
    packed.manifest.tensors[0].MergeFromString(UNKNOWN_FIELD)
    assert stub.Split(SplitRequest(manifest=packed.manifest, buckets=packed.buckets)).tensors[0].tensor.data == b"ab"
