"""Tags, steps, metadata and `versions`."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import grpc
import numpy as np
import pytest
import torch

import restride
from restride.v1 import model_pb2, model_pb2_grpc
from restride_server.store.objects import open_objects
from tests.refusals import failed, refused
from tests.servers import start_server
from tests.store.models import filled, keys_of, value_of


@pytest.fixture
def local(tmp_path):
    return restride.connect(store=tmp_path / "store")


def test_a_tag_stands_for_its_version_and_keeps_it(store, name, tmp_path):
    store.tag(name, "prod", store.publish(name, filled(1)))
    for value in 2, 3, 4:
        store.publish(name, filled(value), keep=2)
    assert store.tag(name, "safe", "prod") == 1
    assert [(own.version, own.tags) for own in store.versions(name)] == [(1, ["prod", "safe"]), (3, []), (4, [])]
    weights = store.fetch(name, "prod", dtype="float16")
    assert (weights.version, value_of(weights), store.pull(name, tmp_path / "a.safetensors", "safe")[0]) == (1, 1, 1)
    for version in 1, "prod":
        with refused("VERSION_TAGGED", f"{name}@1 has the tag prod"):
            store.delete(name, version)

    store.tag(name, "prod", 4)
    assert store.fetch(name, "prod", dtype="float16", into=weights, have="safe").version == value_of(weights) == 4
    store.untag(name, "safe")
    store.publish(name, filled(5), keep=1)
    assert store.list_models()[name] == [4, 5] == store.delete(name)
    store.publish(name, filled(6))
    with refused("MODEL_NOT_FOUND", "has no tag prod. It has no tags."):
        store.fetch(name, "prod")


def test_a_watcher_waits_for_a_tag_and_follows_it_backwards(store, name):
    with ThreadPoolExecutor(1) as pool:
        moves = store.watch(name, tag="prod")
        for number in 2, 3, 1, 2:
            seen = pool.submit(next, moves)
            store.publish(name, filled(0)), store.publish(name, filled(0))
            assert not seen.done()
            store.tag(name, "prod", number)
            assert seen.result(30) == number
    assert next(store.watch(name, tag="prod", after=3)) == 2


def test_a_watcher_sees_a_tag_that_another_replica_moves(name, tmp_path):
    with start_server("--store", tmp_path) as server, restride.connect(server.address) as worker:
        other = restride.connect(store=tmp_path)
        other.publish(name, filled(1)), other.tag(name, "prod", other.publish(name, filled(2)))
        with ThreadPoolExecutor(1) as pool:
            seen = pool.submit(next, worker.watch(name, tag="prod", after=2))
            other.tag(name, "prod", 1)
            assert seen.result(30) == 1


def test_what_cannot_be_tagged_is_refused(local):
    local.publish("policy", filled(1)), local.delete("policy", local.publish("policy", filled(2)))
    for tag in "", "1st", "../x", "a b", "x" * 129, 5:
        with refused("INVALID_ARGUMENT", "starts with a letter"):
            local.tag("policy", tag, 1)
    for version, words in (2, "was deleted"), (3, "does not exist"), ("other", "no tag other"):
        with refused("MODEL_NOT_FOUND", words):
            local.tag("policy", "prod", version)
    with refused("MODEL_NOT_FOUND", "no tag prod"):
        local.untag("policy", "prod")
    with refused("MODEL_NOT_FOUND", "no model named absent"):
        local.versions("absent")


def test_a_damaged_tag_stops_keep_and_can_be_set_again(local, tmp_path):
    local.tag("policy", "prod", local.publish("policy", filled(1)))
    open_objects(tmp_path / "store").replace("tags/policy/prod.json", b'{"vers')
    with failed("DAMAGED_STORE", "the tag prod"):
        local.fetch("policy", "prod")
    with pytest.warns(UserWarning, match="the tag prod"):
        local.publish("policy", filled(2), keep=1)
    assert value_of(local.fetch("policy", local.tag("policy", "prod", 1))) == 1


def test_a_step_must_be_above_that_of_the_newest_version_with_one(store, name):
    store.publish(name, filled(1), step=0), store.publish(name, filled(2), step=np.int64(10))
    store.publish(name, filled(3))
    for step in 10, 9:
        with refused("STALE_STEP", f"the step is {step}, but {name}@2 is of step 10"):
            store.publish(name, filled(4), step=step)
    store.publish(name, filled(4), step=5, force=True), store.publish(name, filled(5), step=6)
    assert [own.step for own in store.versions(name)] == [0, 10, None, 5, 6]


def test_a_step_that_is_overtaken_during_its_upload_is_stale_and_leaves_nothing(local, tmp_path):
    def overtake(*_):
        if "policy" not in local.list_models():
            local.publish("policy", filled(2), step=2)
            kept.extend(key for key in keys_of(tmp_path / "store") if key.endswith(".gz"))

    kept = []
    with refused("STALE_STEP"):
        local.publish("policy", filled(1), step=1, progress=overtake)
    assert {key[:47] for key in keys_of(tmp_path / "store")} == {kept[0][:47]}
    assert not keys_of(tmp_path / "store", "markers")


def test_versions_describe_the_whole_model(store, name):
    metadata = {"reward": np.float32(0.5), "loss": torch.tensor(2.0), "note": 'ü\n"deleted": "', "sizes": {"a": [1]}}
    store.publish(name, filled(1)), store.publish(name, filled(1), metadata=metadata)
    first, second = store.versions(name)
    assert (first.metadata, first.size_bytes, second.size_bytes) == ({}, 1 << 20, 1 << 20)
    assert second.metadata == metadata | {"reward": 0.5, "loss": 2.0}
    assert abs(second.published_at - datetime.now(UTC)) < timedelta(minutes=5)


def test_metadata_is_a_small_json_object(local):
    for metadata in [1], "text", {"a": float("nan")}, {1: 2}, {"a": object()}, {"a": "\ud800"}:
        with refused("INVALID_ARGUMENT", "metadata"):
            local.publish("policy", filled(1), metadata=metadata)
    with refused("LIMIT_EXCEEDED", "65536"):
        local.publish("policy", filled(1), metadata={"a": "x" * 65529})
    assert local.publish("policy", filled(1), metadata={"a": "x" * 65528}) == 1


def test_the_commands(run_cli, embedded, tmp_path):
    def run(*arguments, exit_code=0):
        outcome = run_cli(*arguments, "--store", tmp_path / "store")
        assert outcome.exit_code == exit_code, outcome.stderr
        return outcome.stdout + outcome.stderr

    embedded.prepare(filled(1), file := tmp_path / "model.safetensors")
    run("push", file, "policy", "--step", "7", "--metadata", '{"note": "\\u001b[2J"}', "--dtype", "float16")
    assert "STALE_STEP" in run("push", file, "policy", "--step", "7", exit_code=1)
    run("push", file, "policy", "--step", "7", "--force")
    assert run("tag", "policy@1", "prod") == "policy@prod is now version 1.\n"
    assert "Wrote policy@1" in run("pull", "policy@prod", tmp_path / "out.safetensors")
    assert "prod" in (table := run("list", "policy")) and "\x1b" not in table
    listed = json.loads(run("list", "policy", "--json"))
    assert [(own["step"], own["tags"], own["size_bytes"]) for own in listed] == [
        (7, ["prod"], 1 << 19),
        (7, [], 1 << 20),
    ]
    assert "VERSION_TAGGED" in run("delete", "policy@1", exit_code=1)
    assert "--all" in run("delete", "policy", exit_code=2) and "--all" in run(
        "delete", "policy@2", "--all", exit_code=2
    )
    run("untag", "policy", "prod")
    assert run("delete", "policy", "--all") == "Deleted 2 versions of policy.\n"


def test_plain_stubs_publish_a_step_and_tag_it_and_a_read_token_only_reads(tmp_path):
    environment = {"RESTRIDE_TOKEN": "writes", "RESTRIDE_READ_TOKEN": "reads"}
    with start_server("--store", tmp_path, env=environment) as server, grpc.insecure_channel(server.address) as channel:
        stub = model_pb2_grpc.ModelServiceStub(channel)
        writer, reader = ({"metadata": [("authorization", f"Bearer {token}")]} for token in environment.values())
        tensor = {"name": "w", "tensor": {"dtype": "DATA_TYPE_UINT8", "shape": [2]}}
        header = {"name": "policy", "tensors": [tensor], "step": 3, "metadata_json": '{"a": 1}'}
        frames = [{"header": header}, {"chunk": {"data": b"ab"}}, {"end": {"total_bytes": 2}}]
        list(stub.Publish((model_pb2.PublishRequest(**frame) for frame in frames), **writer))
        list(stub.Tag(request := model_pb2.TagRequest(name="policy", tag="prod", version=1), **writer))
        [found] = (own for own in stub.Versions(model_pb2.VersionsRequest(name="policy"), **reader) if own.version)
        assert (found.step, found.metadata_json, found.tags) == (3, '{"a": 1}', ["prod"])
        assert max(own.version for own in stub.Watch(model_pb2.WatchRequest(name="policy", tag="prod"), **reader)) == 1
        fetched = stub.Fetch(model_pb2.FetchRequest(name="policy", tag="prod"), **reader)
        assert b"ab" in b"".join(own.chunk.data for own in fetched)
        with pytest.raises(grpc.RpcError, match="PERMISSION_DENIED"):
            list(stub.Tag(request, **reader))
