import json
import subprocess

import numpy as np
import pytest
from grpc_reflection.v1alpha import reflection_pb2

from restride import limits
from restride.v1.layout_pb2 import RelayoutRequest
from restride.v1.service_pb2 import GetServerInfoRequest
from restride.v1.tensor_pb2 import DATA_TYPE_UINT8, Tensor
from tests.rpc.wire import MIB, channel_to, channels_last, failure_of, noise, stub_of, to_channels_last

SERVICE = "restride.v1.RestrideService"


@pytest.mark.parametrize(
    ("method", "given", "field", "expected"),
    [
        (
            "ConvertLayout",
            {
                "tensor": {"dtype": "DATA_TYPE_UINT8", "shape": [1, 2, 1, 2], "layout": "NCHW", "data": "AAECAw=="},
                "target_layout": "NHWC",
            },
            "tensor",
            {"data": "AAIBAw==", "layout": "NHWC"},
        ),
        (
            "OptionToDevice",
            {"option": {"device_type": "DEVICE_TYPE_CUDA", "device_id": 1}},
            "device",
            {"type": "DEVICE_TYPE_CUDA", "index": 1},
        ),
    ],
)
def test_grpcurl_calls_through_reflection(server, program, method, given, field, expected):
    command = [program("grpcurl"), "-plaintext", "-d", json.dumps(given), server.address, f"{SERVICE}/{method}"]
    answer = json.loads(subprocess.run(command, capture_output=True, check=True, timeout=30).stdout)
    assert expected.items() <= answer[field].items()


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_both_versions_of_reflection_list_the_service(server, version):
    with channel_to(server) as channel:
        ask = channel.stream_stream(f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo")
        [reply] = ask(iter([reflection_pb2.ServerReflectionRequest(list_services="").SerializeToString()]))
    services = reflection_pb2.ServerReflectionResponse.FromString(reply).list_services_response.service
    assert {SERVICE, "grpc.health.v1.Health"} <= {service.name for service in services}


def test_a_message_over_the_usual_4_mib_is_converted(stub):
    array = noise(2, 3, 1024, 1024)
    assert stub.ConvertLayout(to_channels_last(array.shape, array)).tensor.data == channels_last(array).tobytes()


@pytest.mark.parametrize(("data", "fields"), [(b"abc", {}), (b"abcde", {}), (b"", {}), (b"abcd", {"size_bytes": 5})])
def test_data_that_does_not_match_its_shape_is_refused(stub, data, fields):
    request = to_channels_last((1, 2, 1, 2), data, **fields)
    assert failure_of(lambda: stub.ConvertLayout(request))[:2] == ("INVALID_ARGUMENT", "DATA_SIZE_MISMATCH")


def test_a_size_with_no_data_is_refused(stub):
    assert failure_of(lambda: stub.ConvertLayout(to_channels_last((1, 2, 1, 2))))[1] == "DATA_SIZE_MISMATCH"


def test_bytes_that_are_no_request_are_refused(server):
    with channel_to(server) as channel:
        path = f"/{SERVICE}/ConvertLayout"
        for call in (lambda: channel.unary_unary(path)(b"\xff\xff"), lambda: channel.stream_unary(path)(iter([]))):
            assert failure_of(call)[:2] == ("INVALID_ARGUMENT", "MALFORMED_MESSAGE")


def test_a_message_over_the_limit_is_refused(small_server):
    with stub_of(small_server) as stub:
        request = to_channels_last((1, 9, 1024, 1024), bytes(9 * MIB))
        assert failure_of(lambda: stub.ConvertLayout(request))[0] == "RESOURCE_EXHAUSTED"


def test_a_result_too_large_for_one_message_points_to_exchange(small_server):
    source = Tensor(dtype=DATA_TYPE_UINT8, shape=[9 * MIB], strides_elements=[0], data=b"x")
    with stub_of(small_server) as stub:
        status, reason, message = failure_of(lambda: stub.Relayout(RelayoutRequest(source=source)))
    assert (status, reason) == ("RESOURCE_EXHAUSTED", "RESPONSE_TOO_LARGE")
    assert "Exchange" in message


def test_gaps_in_a_result_never_show_an_earlier_call(stub):
    secret = np.full((1, 2, 100, 100), 0xAB, np.uint8)
    source = Tensor(dtype=DATA_TYPE_UINT8, shape=[2], data=b"\1\2")
    destination = Tensor(dtype=DATA_TYPE_UINT8, shape=[2], strides_elements=[secret.size - 1])
    for _ in range(5):
        stub.ConvertLayout(to_channels_last(secret.shape, secret))
        data = stub.Relayout(RelayoutRequest(source=source, destination=destination)).tensor.data
        assert data == b"\1" + bytes(secret.size - 2) + b"\2"


def test_server_info_gives_the_budget_and_the_limits(small_server):
    with stub_of(small_server) as stub:
        info = stub.GetServerInfo(GetServerInfoRequest())
    assert info.memory_limit_bytes == 64 * MIB
    assert info.limits["message_bytes"] == 8 * MIB
    assert info.limits["rank"] == limits.RANK.most
    assert info.version
    assert info.kernel_path


def test_a_burst_of_small_calls_is_not_refused(small_server):
    with stub_of(small_server) as stub:
        calls = [stub.ConvertLayout.future(to_channels_last((1, 2, 1, 2), b"abcd")) for _ in range(500)]
        assert {call.result().tensor.data for call in calls} == {b"acbd"}
