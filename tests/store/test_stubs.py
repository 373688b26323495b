"""`ModelService` from plain generated stubs: its frames, its tokens and its limits."""

import struct
import subprocess
import sys

import grpc
import numpy as np
import pytest
import xxhash
import zstandard

import restride
from restride.v1.model_pb2 import DeleteRequest, FetchRequest, PublishRequest, WatchRequest
from restride.v1.model_pb2_grpc import ModelServiceStub
from restride_server.rpc.models.serving import WATCHERS
from tests.manual import ROOT
from tests.refusals import failed
from tests.servers import run_restride, start_server, wait_until
from tests.store.models import filled, value_of

DATA = np.arange(4, dtype=np.float32).tobytes()
CHUNK, END = PublishRequest(chunk={"data": DATA}), PublishRequest(end={"total_bytes": len(DATA)})


@pytest.fixture(params=["folder", "s3"])
def server(request, store_servers):
    return store_servers(request.param)


@pytest.fixture
def stub(server):
    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        yield ModelServiceStub(channel)


def header(name, shape=(4,), **fields):
    tensor = {"name": "w", "tensor": {"dtype": "DATA_TYPE_FLOAT32", "shape": shape}}
    return PublishRequest(header={"name": name, "tensors": [tensor], **fields})


def publish(stub, *frames):
    return max(response.version for response in stub.Publish(iter(frames), timeout=60))


def reason_of(call):
    with pytest.raises(grpc.RpcError) as caught:
        list(call)
    return dict(caught.value.trailing_metadata())["restride-reason"]


def test_the_manuals_client_works(server, tmp_path):
    script = (ROOT / "docs/store-rpc.md").read_text().split("```python")[1].split("```")[0]
    subprocess.run([sys.executable, "-c", script.replace("localhost:50051", server.address)], cwd=tmp_path, check=True)
    restride.verify(tmp_path / "policy.safetensors")
    np.testing.assert_array_equal(restride.load(tmp_path / "policy.safetensors")["w"], np.float16([1, 2]), strict=True)
    assert wait_until(lambda: [line for line in server.logs("call") if line["operation"] == "Fetch"])


def test_a_repeated_publish_is_the_same_version_even_once_it_is_deleted(stub, name):
    assert publish(stub, header(name, publish_id="once"), CHUNK, END) == 1
    assert publish(stub, header(name), CHUNK, END) == 2
    list(stub.Delete(DeleteRequest(name=name, version=1)))
    assert publish(stub, header(name, publish_id="once", after_version=0), CHUNK, END) == 1
    assert publish(stub, header(name), CHUNK, END) == 3


def test_ranges_add_up_to_the_file(stub, name):
    def fetched(**where):
        return b"".join(response.chunk.data for response in stub.Fetch(FetchRequest(name=name, **where)))

    publish(stub, header(name), CHUNK, END)
    assert fetched(length_bytes=100) + fetched(offset_bytes=100, length_bytes=1 << 62) == fetched()
    assert DATA in fetched() and fetched(length_bytes=0) == b""


def test_a_bad_publish_is_refused_and_stores_nothing(server, stub, name):
    cases = [
        ("MALFORMED_EXCHANGE", [CHUNK, END]),
        ("MALFORMED_EXCHANGE", [header(name), header(name)]),
        ("STREAM_TRUNCATED", [header(name), CHUNK]),
        ("DATA_SIZE_MISMATCH", [header(name), END]),
        ("DATA_SIZE_MISMATCH", [header(name), CHUNK, CHUNK, END]),
        ("DAMAGED_TENSOR", [header(name), CHUNK, PublishRequest(end={"total_bytes": 16, "digest": "0" * 16})]),
        ("INVALID_SHAPE", [header(name, [-1])]),
        ("LIMIT_EXCEEDED", [header(name, [1 << 41])]),
        ("DISK_FULL", [header(name, [(1 << 40) - 4096])]),
        ("INVALID_MODEL_NAME", [header(f"../{name}"), CHUNK, END]),
        ("INVALID_ARGUMENT", [header(name, publish_id='"'), CHUNK, END]),
        ("INVALID_ARGUMENT", [header(name, keep=-1), CHUNK, END]),
        ("INVALID_ARGUMENT", [header(name, files={"contents": {"../vocab.txt": b""}}), CHUNK, END]),
        ("UNKNOWN_DEVICE_TYPE", [header(name, targets=[{"device_type": 77}]), CHUNK, END]),
    ]
    assert [reason_of(stub.Publish(iter(frames), timeout=60)) for _, frames in cases] == [case[0] for case in cases]
    assert reason_of(stub.Fetch(FetchRequest(name=name))) == "MODEL_NOT_FOUND"
    wait_until(lambda: not server.metric("restride_memory_in_use_bytes"))


def test_other_bad_requests_are_refused(stub, name):
    publish(stub, header(name), CHUNK, END)
    for wrong in {"version": -1}, {"offset_bytes": -1}, {"offset_bytes": 1 << 30}, {"length_bytes": -1}:
        assert reason_of(stub.Fetch(FetchRequest(name=name, **wrong))) == "INVALID_ARGUMENT"
    assert reason_of(stub.Delete(DeleteRequest(name=name))) == "INVALID_ARGUMENT"
    assert reason_of(stub.Watch(WatchRequest(name=name, after_version=-1))) == "INVALID_ARGUMENT"
    for call, request in (
        (stub.Fetch, FetchRequest()),
        (stub.Watch, WatchRequest()),
        (stub.Delete, DeleteRequest(version=1)),
    ):
        request.name = f"../versions/{name}"
        assert reason_of(call(request)) == "INVALID_MODEL_NAME"
    newer = FetchRequest.FromString(FetchRequest(name=name).SerializeToString() + b"\xf8\x07\x01")
    assert reason_of(stub.Fetch(newer)) == "SERVER_TOO_OLD"
    huge = {
        "recipe": {
            "rules": [
                {"match": "w", "transform": {"source_layout": "A"}, "resize": {"A": {"alternatives": [str(1 << 42)]}}}
            ]
        }
    }
    assert reason_of(stub.Fetch(FetchRequest(name=name, options=huge))) == "LIMIT_EXCEEDED"


def test_watchers_get_heartbeats_and_have_a_limit(tmp_path):
    with (
        start_server("--store", tmp_path, "--log-level", "error") as server,
        grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        watch, calls = ModelServiceStub(channel).Watch, []
        while len(calls) < WATCHERS:
            calls += (batch := [watch(WatchRequest(name="policy")) for _ in range(128)])
            assert [next(call).version for call in batch] == [0] * 128
        assert [next(calls[-1]).version for _ in range(2)] == [0, 0]
        assert reason_of(watch(WatchRequest(name="other"))) == "QUEUE_FULL"
        restride.connect(store=tmp_path).publish("policy", filled(1))
        assert {list(call)[-1].version for call in calls[::16]} == {1}


def test_the_read_token_can_only_fetch_watch_and_list(tmp_path, monkeypatch):
    tokens = {"RESTRIDE_TOKEN": "trainer", "RESTRIDE_READ_TOKEN": "worker"}
    with start_server("--store", tmp_path / "store", env=tokens) as server:
        monkeypatch.setenv("RESTRIDE_READ_TOKEN", "worker")
        with restride.connect(server.address, token="trainer") as trainer:
            trainer.publish("policy", filled(1))
        with restride.connect(server.address) as worker:
            for call in lambda: worker.publish("policy", filled(2)), lambda: worker.delete("policy"):
                with failed("PERMISSION_DENIED", "read token"):
                    call()
            with failed("PERMISSION_DENIED"):
                worker.convert_layout(np.zeros((2, 3)), "OI", "IO")
            assert value_of(worker.fetch("policy", next(worker.watch("policy")))) == 1
            assert worker.pull("policy", tmp_path / "out", device="cuda:0")[0] == 1
            assert worker.list_models() == {"policy": [1]}
        for token in "", "other":
            with restride.connect(server.address, token=token) as stranger, failed("UNAUTHENTICATED"):
                stranger.fetch("policy")


@pytest.mark.parametrize("token", ["", "worker"])
def test_a_read_token_that_would_restrict_nobody_is_refused(token):
    environment = {"RESTRIDE_TOKEN": token, "RESTRIDE_READ_TOKEN": "worker"}
    assert "INVALID_TOKEN" in run_restride("serve", "--listen", "127.0.0.1:0", env=environment).stderr


def test_a_server_refuses_to_start_on_what_is_no_store():
    assert "INVALID_STORE" in run_restride("serve", "--listen", "127.0.0.1:0", "--store", "ftp://models").stderr


def items(*parts):
    """The frames of items, each given as its first byte, its body and its new content."""
    data = b"".join(bytes([kind]) + body + xxhash.xxh3_128_digest(content) for kind, body, content in parts)
    return PublishRequest(chunk={"data": data}), PublishRequest(end={"total_bytes": len(data)})


def test_items_and_parts_work_as_the_manual_says(server, stub, name):
    def answers(*frames, **fields):
        return list(stub.Publish(iter([header(name, sends_items=True, **fields), *frames]), timeout=60))

    def base_digests(responses):
        return b"".join(response.base_digests for response in responses)

    assert base_digests(answers(*items((0, DATA, DATA)))) == bytes(16)
    padding = PublishRequest(padding=bytes(100))
    assert base_digests(answers(padding, *items((1, b"", DATA)))) == xxhash.xxh3_128_digest(DATA)
    # The 32-bit word 2 goes up by one.
    body, changed = zstandard.compress(bytes([2, 2])), DATA[:8] + b"\x01" + DATA[9:]
    answers(*items((2, struct.pack("<BII", 4, 1, len(body)) + body, changed)))
    part_ids = [
        answers(*items((0, half, half)), part={"pieces": [{"start": [start], "shape": [2]}]})[-1].part_id
        for start, half in ((0, DATA[8:]), (2, DATA[:8]))
    ]
    assert answers(PublishRequest(end={}), part_ids=part_ids)[-1].version == 4
    with restride.connect(server.address) as client:
        fetched = [client.fetch(name, version)["w"].tobytes() for version in range(1, 5)]
    assert fetched == [DATA, DATA, changed, DATA[8:] + DATA[:8]]
