"""Processes that die or freeze, disks that fill, and an S3 server that goes away."""

import asyncio
import itertools
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
import pytest

import restride
from restride.remote.protocol import frames
from restride.remote.transport import model_streams as streams
from restride.remote.transport import models as remote_models
from restride.remote.transport.model_streams import Download
from restride.v1.model_pb2 import PublishResponse
from restride_server.rpc.models.serving import Serving
from restride_server.store import cache, publishing, retention
from restride_server.store.models import ModelStore
from tests.refusals import failed
from tests.s3 import environment_for
from tests.servers import start_server, wait_until
from tests.store.models import assert_same, filled, keys_of, uploads_of, value_of
from tests.store.relay import start_relay

# Far more than gRPC and the sockets hold, so that a transfer is still running when its fault comes.
LARGE_MIB = 96


@pytest.fixture
def collect(location, monkeypatch):
    """Collects garbage as if a day had passed, and gives how many uploads are left."""

    def run():
        monkeypatch.setattr(retention, "GARBAGE_SECONDS", -5)
        monkeypatch.setattr(cache, "_FROZEN_SECONDS", -5)
        (store := ModelStore(location)).tidy()
        store.cache.tidy()
        assert all(path.suffix in (".safetensors", ".copy") for path in store.cache.folder.iterdir())
        assert all(key.endswith(".json") for key in keys_of(location, "versions"))
        assert not keys_of(location, "markers")
        return uploads_of(location)

    return run


@pytest.fixture
def replicas(location, tmp_path):
    with ExitStack() as stack:
        yield [stack.enter_context(start_server("--store", location, "--cache-dir", tmp_path / n)) for n in "ab"]


def connect(servers, **options):
    return restride.connect([server.address for server in servers], shared_memory=False, **options)


def busy_one(servers):
    return wait_until(lambda: next((server for server in servers if server.metric("restride_active_calls")), None))


@pytest.fixture
def midway(monkeypatch):
    """Has the next download call a function after its third chunk."""

    def arrange(fault):
        accept, chunks = Download._accept, itertools.count(1)

        def counting(*arguments):
            if next(chunks) == 3:
                fault()
            return accept(*arguments)

        monkeypatch.setattr(Download, "_accept", counting)

    return arrange


def test_a_publisher_that_is_killed_at_any_step_leaves_whole_versions_and_no_lasting_garbage(location, collect):
    client, values = restride.connect(store=location), {1: -1, 2: -2}
    for value in values.values():
        client.publish("policy", filled(value))
    command, root = [sys.executable, "-m", "tests.store.killed_publisher", location], Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as parent:
        for step in itertools.count():
            print(step, file=parent.stdin, flush=True)
            status, versions = int(parent.stdout.readline()), client.list_models()["policy"]
            assert max(values) in versions
            values.setdefault(versions[-1], step)
            assert [value_of(client.fetch("policy", each)) for each in versions] == [values[each] for each in versions]
            if status != -signal.SIGKILL:
                break
    assert (status, values[versions[-1]]) == (0, step) and step > 10
    assert uploads_of(location) > collect() == len(versions) == 2


def test_garbage_is_left_for_a_day_and_no_publish_outlasts_that(location, monkeypatch):
    client = restride.connect(store=location)
    client.publish("policy", filled(1), progress=lambda *_: ModelStore(location).tidy())
    assert value_of(client.fetch("policy")) == 1
    monkeypatch.setattr(publishing, "PUBLISH_SECONDS", -1)
    with failed("PUBLISH_EXPIRED"):
        client.publish("policy", filled(2))
    assert client.list_models() == {"policy": [1]} and uploads_of(location) == 1


@pytest.mark.parametrize("copied_records", [0, 1, 2])
def test_nothing_is_collected_from_a_store_that_is_still_being_copied(copied_records, tmp_path, monkeypatch):
    old, new, model = tmp_path / "old", tmp_path / "new", filled(1)
    client = restride.connect(store=old)
    for value in 1, 2, 3:
        client.publish("policy", model := model | {"part.0": filled(value)["part.0"]})
    with monkeypatch.context() as patch:  # As if the deleter were killed. Its marker names what the others share.
        patch.setattr(retention.Retention, "_finish", lambda *_: 0)
        client.delete("policy", 1)
    late = [path.name for path in sorted(old.glob("versions/policy/*"))][copied_records:]
    shutil.copytree(old, new, ignore=lambda _, names: late)
    monkeypatch.setattr(retention, "GARBAGE_SECONDS", -60)
    assert ModelStore(new).tidy() == 0 and keys_of(new) == keys_of(old)
    shutil.copytree(old / "versions", new / "versions", dirs_exist_ok=True)
    assert ModelStore(new).tidy() == 2 and not keys_of(new, "markers")
    assert_same(restride.connect(store=new, cache_dir=tmp_path / "cold").fetch("policy"), model)


def test_a_publish_whose_server_is_killed_makes_one_version_on_another(replicas, collect):
    killed = []

    def kill_once(done_bytes, total_bytes):
        if not killed and done_bytes > total_bytes // 2:
            killed.append(busy_one(replicas).process.kill())

    with connect(replicas) as client:
        assert client.publish("policy", filled(1, LARGE_MIB), progress=kill_once) == 1
        assert killed and client.list_models() == {"policy": [1]}
        assert value_of(client.fetch("policy")) == 1
    assert collect() == 1


def test_a_publish_whose_answer_is_lost_makes_no_second_version(replicas, location, monkeypatch):
    def losing_the_version(*arguments):
        monkeypatch.setattr(remote_models, "responses", streams.responses)
        for frame in streams.responses(*arguments):
            if PublishResponse.FromString(frame).version:
                restride.connect(store=location).publish("policy", filled(2))
                raise frames.cut_short()
            yield frame

    monkeypatch.setattr(remote_models, "responses", losing_the_version)
    with connect(replicas) as client:
        assert client.publish("policy", filled(1)) == 1
        assert client.list_models() == {"policy": [1, 2]} and uploads_of(location) == 2


def test_a_publish_that_is_interrupted_or_whose_file_changes_stores_nothing(store, name, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        store.publish(name, filled(1, 8), progress=interrupt)
    np.save(file := tmp_path / "weights.npy", np.ones(4 << 20, np.float32))
    with failed("SOURCE_CHANGED"):
        store.publish(name, file, progress=lambda *_: os.truncate(file, 4096))
    assert store.publish(name, filled(1)) == 1


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_fetch_resumes_its_version_on_another_replica(fault, replicas, location, midway, monkeypatch):
    monkeypatch.setattr(streams, "SILENT_BEATS", 3)
    trainer = restride.connect(store=location)
    trainer.publish("policy", filled(1, LARGE_MIB))

    def fail():
        replicas.remove(server := busy_one(replicas))
        server.process.send_signal(fault)
        trainer.publish("policy", filled(2))

    midway(fail)
    with connect(replicas) as client:
        weights = client.fetch("policy")
    assert (weights.version, value_of(weights)) == (1, 1)
    assert 0 < wait_until(lambda: replicas[0].metric("restride_tensor_bytes_total", direction="sent")) < LARGE_MIB << 20


def test_a_fetch_outlasts_the_deletion_of_its_version(location, midway, tmp_path):
    with start_server("--store", location, "--cache-dir", tmp_path / "cache") as server, connect([server]) as client:
        client.publish("policy", filled(1, LARGE_MIB))
        midway(lambda: client.delete("policy"))
        assert value_of(client.fetch("policy")) == 1
        assert not keys_of(location) and not list((tmp_path / "cache").iterdir())


def test_a_fetch_that_cannot_resume_says_that_into_is_mixed(replicas, location, midway):
    trainer, worker = restride.connect(store=location), filled(0, LARGE_MIB)
    trainer.publish("policy", filled(1, LARGE_MIB))
    midway(lambda: (busy_one(replicas).process.kill(), trainer.delete("policy")))
    with connect(replicas) as client, failed("MODEL_NOT_FOUND", "a mix of old and new values"):
        client.fetch("policy", into=worker)
    assert (worker["part.0"][0], worker["part.3"][-1]) == (1, 0)


def test_a_fetch_never_joins_the_bytes_of_two_stores(midway, tmp_path):
    with ExitStack() as stack:
        servers = [stack.enter_context(start_server("--store", tmp_path / name)) for name in "ab"]
        for value, name in enumerate("ab"):
            restride.connect(store=tmp_path / name).publish("policy", filled(value, LARGE_MIB))
        midway(lambda: busy_one(servers).process.kill())
        with connect(servers) as client, failed("FORM_CHANGED"):
            client.pull("policy", tmp_path / "out.safetensors")
    assert not (tmp_path / "out.safetensors").exists()


def test_readers_of_the_newest_version_keep_up_with_a_publisher_that_keeps_one(store, name):
    store.publish(name, filled(1))
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(lambda: [store.publish(name, filled(value), keep=1) for value in range(2, 20)])
        while not training.done():
            weights = store.fetch(name, dtype="float16")
            assert value_of(weights) == weights.version
    assert training.result()[-1] == 19


def test_a_full_disk_fails_one_call_and_leaves_nothing(location, tmp_path):
    with start_server("--store", location, "--cache-dir", tmp_path / "cache") as server, connect([server]) as client:
        client.publish("policy", filled(1, 8))
        before = keys_of(location), sorted((tmp_path / "cache").iterdir())
        process = psutil.Process(server.process.pid)
        process.rlimit(psutil.RLIMIT_FSIZE, (3 << 20, psutil.RLIM_INFINITY))
        with failed("DISK_FULL", "has no room"):
            client.publish("policy", filled(2, 8))
        with failed("DISK_FULL", "the cache", "has no room"):
            client.fetch("policy", dtype="float16")
        assert (keys_of(location), sorted((tmp_path / "cache").iterdir())) == before
        process.rlimit(psutil.RLIMIT_FSIZE, (psutil.RLIM_INFINITY, psutil.RLIM_INFINITY))
        assert client.publish("policy", filled(2, 8)) == 2
        assert value_of(client.fetch("policy", 1, dtype="float16")) == 1


def test_a_server_outlasts_an_outage_of_s3_and_so_does_its_watcher(s3):
    location = s3.new_store()
    with start_relay(s3.endpoint.removeprefix("http://")) as relay, ThreadPoolExecutor(4) as pool:
        environment = environment_for(f"http://127.0.0.1:{relay.listener.getsockname()[1]}")
        with start_server("--store", location, env=environment) as server, connect([server]) as client:
            versions = client.watch("policy")
            assert client.publish("policy", filled(1)) == next(versions)
            watching = pool.submit(next, versions)
            wait_until(lambda: relay.connections and server.metric("restride_watchers"))
            relay.cut()
            calls = client.list_models, lambda: client.fetch("policy"), lambda: client.publish("policy", filled(2))
            for call in [pool.submit(call) for call in calls]:
                with failed("STORE_UNAVAILABLE", location):
                    call.result()
            assert client.convert_layout(np.zeros((2, 3)), "OI", "IO").shape == (3, 2)
            relay.is_cut = False
            assert client.publish("policy", filled(2)) == watching.result(30) == 2


@pytest.mark.parametrize("is_embedded", [True, False], ids=["embedded", "server"])
def test_a_watcher_outlasts_an_outage_that_begins_between_two_versions(is_embedded, tmp_path):
    folder, away = tmp_path / "store", tmp_path / "away"
    with (
        start_server("--store", folder) as server,
        ThreadPoolExecutor(1) as pool,
        restride.connect(store=folder) if is_embedded else connect([server]) as client,
    ):
        versions = client.watch("policy")
        assert client.publish("policy", filled(1)) == next(versions) == 1
        (folder / "versions").rename(away)
        (folder / "versions").touch()
        watching = pool.submit(next, versions)
        with pytest.raises(TimeoutError):
            watching.result(0.5)
        with restride.connect(server.address) as newcomer, failed("STORE_UNAVAILABLE"):
            next(newcomer.watch("policy"))
        (folder / "versions").unlink()
        away.rename(folder / "versions")
        assert client.publish("policy", filled(2)) == watching.result(30) == 2


async def test_a_cancelled_call_still_cleans_up(tmp_path):
    serving, cleaned, may_go = Serving(ModelStore(tmp_path), 1 << 30), [], threading.Event()
    others = [asyncio.create_task(serving.look_up(may_go.wait)) for _ in range(100)]
    cleaning = asyncio.create_task(serving.clean_up(lambda: cleaned.append(True)))
    await asyncio.sleep(0)
    cleaning.cancel()
    await asyncio.sleep(0)
    may_go.set()
    await asyncio.wait([*others, cleaning])
    assert cleaned
