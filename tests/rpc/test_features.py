"""A client and a server of different versions never disagree silently about a request."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np
import pytest

import restride
from restride.remote.protocol import frames
from restride.remote.protocol.operations import CONVERT_LAYOUT
from restride.v1.device_pb2 import OptionToDeviceRequest
from restride.v1.exchange_pb2 import ExchangeRequest, ExchangeResponse, RequestHeader
from restride.v1.layout_pb2 import ConvertLayoutResponse
from restride.v1.pack_pb2 import PackRequest, SplitRequest
from restride.v1.service_pb2 import GetServerInfoRequest, GetServerInfoResponse
from tests.refusals import failed
from tests.rpc.invoking import invoke
from tests.rpc.wire import channels_last, chunk, data_of, end, failure_of, header, noise, to_channels_last

UNKNOWN_FIELD = b"\xb8\x3e\x01"
"""Field 999, with the value 1."""
FEATURES = ["casts", "recipes", "role_evidence", "strict_requests", "tensor_map"]
"""As docs/rpc.md lists them. A released client may name any."""
SIZES = pytest.mark.parametrize("shape", [(1, 2, 1, 2), (1, 2, 512, 512)], ids=["unary", "stream"])


@contextmanager
def silent_server(size_bytes, refusal=None, confirms_info=False, heard=None):
    """Answers as a server from before features does: with no word of them.

    With `confirms_info`, it stands for replicas of which only the one that answers GetServerInfo is new.
    The features that each call names are added to `heard`.
    """

    def info(request, context):
        if confirms_info:
            context.send_initial_metadata([("restride-features", "strict_requests")])
        refuse(context)
        return GetServerInfoResponse(memory_limit_bytes=1 << 30).SerializeToString()

    def empty(request, context):
        refuse(context)
        return b""

    def refuse(context):
        if heard is not None:
            heard.append([value for key, value in context.invocation_metadata() if key == "restride-features"])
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

    methods = {
        "ConvertLayout": grpc.unary_unary_rpc_method_handler(unary),
        "GetServerInfo": grpc.unary_unary_rpc_method_handler(info),
        **dict.fromkeys(["Relayout", "ApplyMap", "ConvertDevice"], grpc.unary_unary_rpc_method_handler(empty)),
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


def call_unary(stub, names):
    """The result of a small conversion, and the response's headers."""
    request, metadata = to_channels_last((1, 2, 1, 2), b"abcd"), [("restride-features", names)]
    reply, call = stub.ConvertLayout.with_call(request, metadata=metadata)
    return reply.tensor.data, dict(call.initial_metadata())


def call_exchange(stub, names):
    call = stub.Exchange(iter([header((1, 2, 1, 2)), chunk(b"abcd"), end(4)]), metadata=[("restride-features", names)])
    return data_of(call), dict(call.initial_metadata())


def test_the_server_lists_its_features(stub):
    assert sorted(stub.GetServerInfo(GetServerInfoRequest()).features) == FEATURES


@pytest.mark.parametrize("call", [call_unary, call_exchange])
@pytest.mark.parametrize("names", [*FEATURES, ",".join(FEATURES)])
def test_the_server_repeats_the_features_that_a_call_names(stub, call, names):
    data, headers = call(stub, names)
    assert (data, headers["restride-features"]) == (b"acbd", names)


@pytest.mark.parametrize("call", [call_unary, call_exchange])
def test_the_server_refuses_a_feature_that_it_lacks(stub, call):
    status, reason, message = failure_of(lambda: call(stub, "teleport,strict_requests"))
    assert (status, reason) == ("UNIMPLEMENTED", "SERVER_TOO_OLD")
    assert "lacks the feature teleport." in message


@SIZES
def test_a_call_whose_features_are_confirmed_succeeds(server, shape):
    array = noise(*shape)
    with restride.connect(server.address) as client:
        assert np.array_equal(client.convert_layout(array, "NCHW", "NHWC"), channels_last(array))


@SIZES
@pytest.mark.parametrize("refusal", [None, "SAME_LAYOUT", "MALFORMED_EXCHANGE"])
def test_an_unconfirmed_answer_is_discarded_before_any_output_is_written(shape, refusal):
    array = noise(*shape)
    out = np.zeros(channels_last(array).shape, np.uint8)
    with (
        silent_server(array.size, refusal) as address,
        restride.connect(address) as client,
        failed("SERVER_TOO_OLD", address),
    ):
        client.convert_layout(array, "NCHW", "NHWC", out=out)
    assert not out.any()


def test_a_confirmed_refusal_keeps_its_reason(server):
    with pytest.raises(restride.InputError) as caught:
        invoke(server.address, CONVERT_LAYOUT, to_channels_last((2, 2)), [noise(2, 2)])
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
            with failed("SERVER_TOO_OLD", "strict_requests"):
                call()
    assert not out.any()


@SIZES
@pytest.mark.parametrize("confirms_info", [False, True])
def test_every_call_names_strict_requests_alone_and_needs_it_repeated(shape, confirms_info, tmp_path):
    named, heard = {"conv.weight": noise(*shape)}, []
    pack = restride.connect().pack(named, preset="channels-last")
    with (
        silent_server(named["conv.weight"].size, confirms_info=confirms_info, heard=heard) as address,
        restride.connect(address) as client,
    ):
        calls = [
            lambda: client.convert_device("gpu:1", source="paddle", target="torch"),
            lambda: client.relayout(named["conv.weight"].T),
            lambda: client.fill_inputs(b'op { type: "Relu" input: "x" output: "y" }', shapes={"x": [4]}),
            lambda: client.pack(named, preset="channels-last"),
            lambda: client.split(pack),
            lambda: client.convert(named, preset="channels-last"),
            lambda: client.convert({"q": np.ones(shape, np.float32)}, dtype="float16"),
            lambda: client.prepare(named, tmp_path / "out.safetensors", preset="channels-last"),
        ]
        for call in calls if confirms_info else [*calls, client.server_info]:
            with failed("SERVER_TOO_OLD", "lacks the feature strict_requests"):
                call()
    assert len(heard) > len(calls) and all(names == ["strict_requests"] for names in heard)
    assert not list(tmp_path.iterdir())


def test_an_rpc_that_the_server_lacks_means_that_it_is_too_old():
    with silent_server(0) as address, restride.connect(address) as client:
        for call in lambda: client.device_to_option("cuda:1"), lambda: client.fetch("policy"):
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
