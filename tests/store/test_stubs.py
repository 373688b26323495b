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
from tests.manual import PYTHON, ROOT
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
    script = "\n".join(code for _, code in PYTHON.findall((ROOT / "docs/rpc.md").read_text()))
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


GRID = np.arange(64, dtype=np.float32).reshape(4, 16)
WHOLE, KEPT, DIFFERENCE = b"\0", b"\1", b"\2"
LEFT, RIGHT = ([0, 0], [4, 8]), ([0, 8], [4, 8])


def digest(values):
    return xxhash.xxh3_128_digest(values.tobytes())


def whole(values):
    return WHOLE + values.tobytes() + digest(values)


def nudged(values, position):
    """The values with one of them a unit in the last place larger, and the item that says so, made by hand."""
    new = values.copy()
    new.view(np.uint32).flat[position] += 1
    body = zstandard.compress(bytes([position, 2]))
    return new, DIFFERENCE + struct.pack("<BII", 4, 1, len(body)) + body + digest(new)


def send(stub, name, data=b"", shape=GRID.shape, **fields):
    """The chunks are cut without regard to the items."""
    chunks = [PublishRequest(chunk={"offset_bytes": at, "data": data[at : at + 7]}) for at in range(0, len(data), 7)]
    frames = header(name, shape, sends_items=True, **fields), *chunks, PublishRequest(end={"total_bytes": len(data)})
    return stub.Publish(iter(frames), timeout=60)


def part(*regions, tensor=0):
    return {"pieces": [{"tensor": tensor, "start": start, "shape": shape} for start, shape in regions]}


def part_id(stub, name, region, data, **fields):
    return list(send(stub, name, data, part=part(region), **fields))[-1].part_id


def fetched_w(server, name, version=None):
    with restride.connect(server.address) as client:
        return client.fetch(name, version)["w"].tobytes()


def test_items_are_whole_kept_or_a_difference(server, stub, name):
    new, difference = nudged(GRID, 5)
    steps = (whole(GRID), bytes(16), GRID), (KEPT + digest(GRID), digest(GRID), GRID), (difference, digest(GRID), new)
    for number, (data, base_digests, expected) in enumerate(steps, 1):
        responses = list(send(stub, name, data))
        assert b"".join(response.base_digests for response in responses) == base_digests
        assert responses[-1].version == number and fetched_w(server, name) == expected.tobytes()


def test_bad_items_are_refused_and_make_no_version(stub, name):
    new, difference = nudged(GRID, 5)
    for data in KEPT + digest(GRID), difference:
        assert reason_of(send(stub, name, data)) == "MALFORMED_EXCHANGE"
    list(send(stub, name, whole(GRID)))
    file = {"sent_files": [{"name": "vocab.txt", "size_bytes": 4}]}
    past_the_end = zstandard.compress(bytes([64, 2]))
    cases = [
        ("MALFORMED_EXCHANGE", b"\3" + whole(GRID)[1:], {}),
        ("MALFORMED_EXCHANGE", KEPT + digest(GRID), {"shares_nothing": True}),
        ("MALFORMED_EXCHANGE", KEPT + digest(GRID), {"shape": [16, 4]}),
        ("MALFORMED_EXCHANGE", DIFFERENCE + bytes(25) + whole(GRID), file),
        ("DAMAGED_TENSOR", WHOLE + b"text" + bytes(16) + whole(GRID), file),
        ("DAMAGED_TENSOR", whole(GRID)[:-16] + digest(new), {}),
        ("DAMAGED_TENSOR", whole(GRID)[:-16] + bytes(16), {}),
        ("DAMAGED_TENSOR", KEPT + digest(new), {}),
        ("DAMAGED_TENSOR", difference[:-16] + digest(GRID), {}),
        ("DAMAGED_TENSOR", DIFFERENCE + struct.pack("<BII", 4, 1, 3) + b"abc" + digest(new), {}),
        ("DAMAGED_TENSOR", DIFFERENCE + struct.pack("<BII", 4, 1, 1 << 31), {}),
        ("DAMAGED_TENSOR", difference[:6] + struct.pack("<I", len(past_the_end)) + past_the_end + digest(new), {}),
        *(("DATA_SIZE_MISMATCH", data, {}) for data in (b"", whole(GRID)[:99], whole(GRID)[:-1], difference[:12])),
        *(("DATA_SIZE_MISMATCH", data, {}) for data in (whole(GRID) + WHOLE, 2 * difference)),
    ]
    assert [reason_of(send(stub, name, data, **fields)) for _, data, fields in cases] == [case[0] for case in cases]
    assert list(send(stub, name, difference))[-1].version == 2


def test_parts_make_a_version_only_once_they_are_joined(server, stub, name):
    left, right = np.hsplit(GRID, 2)
    ids = [part_id(stub, name, RIGHT, whole(right)), part_id(stub, name, LEFT, whole(left))]
    assert reason_of(stub.Fetch(FetchRequest(name=name))) == "MODEL_NOT_FOUND"
    for again in {}, {"after_version": 0}:
        assert list(send(stub, name, part_ids=ids, publish_id="once", **again))[-1].version == 1
    assert reason_of(send(stub, name, part_ids=ids)) == "PUBLISH_EXPIRED"

    new, difference = nudged(right, 9)
    ids = [part_id(stub, name, LEFT, KEPT + digest(left)), part_id(stub, name, RIGHT, difference)]
    assert list(send(stub, name, part_ids=ids))[-1].version == 2
    assert [fetched_w(server, name, number) for number in (1, 2)] == [GRID.tobytes(), np.hstack([left, new]).tobytes()]


def test_a_bad_part_is_refused(stub, name):
    data = whole(GRID[:, :8])
    cases = [
        ("MALFORMED_EXCHANGE", data, part(LEFT, tensor=1)),
        ("MALFORMED_EXCHANGE", data, part(LEFT, tensor=-1)),
        *(("MALFORMED_EXCHANGE", data, part((start, [4, 8]))) for start in ([0, 9], [-1, 0], [0], [0, 0, 0])),
        *(("MALFORMED_EXCHANGE", data, part(([0, 0], shape))) for shape in ([4, 0], [4, -8], [32], [4, 1 << 62])),
        ("MALFORMED_EXCHANGE", KEPT + data[-16:], part(LEFT)),
        ("DATA_SIZE_MISMATCH", data[:-1], part(LEFT)),
        ("DATA_SIZE_MISMATCH", data + data, part(LEFT)),
    ]
    assert [reason_of(send(stub, name, data, part=own)) for _, data, own in cases] == [case[0] for case in cases]
    assert reason_of(stub.Publish(iter([header(name, part=part(([0], [4]))), CHUNK, END]))) == "MALFORMED_EXCHANGE"


def test_parts_that_are_not_the_model_are_not_joined(server, stub, name):
    left, right = (
        part_id(stub, name, region, whole(own)) for region, own in zip((LEFT, RIGHT), np.hsplit(GRID, 2), strict=True)
    )
    wide = part_id(stub, name, ([0, 7], [4, 9]), whole(GRID[:, 7:]))
    wrong = part_id(stub, name, RIGHT, whole(GRID[:, 8:])[:-16] + digest(GRID))
    elsewhere = part_id(stub, f"{name}-other", RIGHT, whole(GRID[:, 8:]))
    abandoned = part_id(stub, name, RIGHT, whole(GRID[:, 8:]))
    list(send(stub, name, part_ids=[abandoned, "0" * 32], abandons_parts=True))
    cases = [
        ("MISSING_SHARD", [left]),
        ("INVALID_FILE", [left, wide]),
        ("INVALID_FILE", [left, left, right]),
        ("DAMAGED_TENSOR", [left, wrong]),
        *(("PUBLISH_EXPIRED", [left, unknown]) for unknown in ("0" * 32, elsewhere, abandoned)),
        ("INVALID_ARGUMENT", [left, f"../{name}-other/{elsewhere}"]),
    ]
    assert [reason_of(send(stub, name, part_ids=ids)) for _, ids in cases] == [case[0] for case in cases]
    assert reason_of(send(stub, name, shape=[4, 12], part_ids=[left, right])) == "MALFORMED_EXCHANGE"
    assert reason_of(send(stub, name, whole(GRID), part_ids=[left, right])) == "DATA_SIZE_MISMATCH"
    for dtype in "INT32", "FLOAT16", "FLOAT64":
        frames = [header(name, GRID.shape, sends_items=True, part_ids=[left, right]), PublishRequest(end={})]
        frames[0].header.tensors[0].tensor.dtype = f"DATA_TYPE_{dtype}"
        assert reason_of(stub.Publish(iter(frames))) == "MALFORMED_EXCHANGE", dtype
    assert list(send(stub, name, part_ids=[left, right]))[-1].version == 1
    assert fetched_w(server, name) == GRID.tobytes()


def test_a_damaged_difference_in_a_part_is_not_blamed_on_the_store(stub, name):
    every, (new, difference) = ([0, 0], GRID.shape), nudged(GRID, 5)
    list(send(stub, name, whole(GRID)))
    for data in DIFFERENCE + struct.pack("<BII", 4, 1, 3) + b"abc" + digest(new), difference[:-16] + digest(GRID):
        assert reason_of(send(stub, name, part_ids=[part_id(stub, name, every, data)])) == "DAMAGED_TENSOR"
    assert list(send(stub, name, difference))[-1].version == 2


def test_parts_whose_base_is_gone_are_refused(stub, name):
    every = [0, 0], GRID.shape
    list(send(stub, name, whole(GRID)))
    kept = part_id(stub, name, every, KEPT + digest(GRID))
    list(send(stub, name, whole(-GRID), keep=1))
    assert reason_of(send(stub, name, part_ids=[kept])) == "BASE_CHANGED"
    again = part_id(stub, name, every, whole(GRID), shares_nothing=True)
    assert list(send(stub, name, part_ids=[again], shares_nothing=True))[-1].version == 3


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
