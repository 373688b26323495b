"""`publish` and `publisher` send and store only what changed, and every version still comes back exactly."""

import gc
import subprocess
import sys
import threading
import tracemalloc
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import restride
from restride.api.store import publishing
from restride_server.store.index import MOST_GENERATIONS
from restride_server.store.objects import open_objects
from tests.refusals import failed, refused
from tests.servers import start_server, wait_until
from tests.store.models import assert_same, filled, keys_of, layers, stored_bytes, value_of
from tests.store.test_damage import damage_in_place, flipped
from tests.store.test_have import llama, stepped


def size_bytes(model):
    return sum(tensor.nbytes for tensor in model.values())


def cold(location, tmp_path_factory):
    """A reader with nothing in its cache."""
    return restride.connect(store=location, cache_dir=tmp_path_factory.mktemp("cache"))


@pytest.fixture
def local(tmp_path):
    return restride.connect(store=tmp_path / "store", cache_dir=tmp_path / "cache")


def test_steps_cost_their_changes_and_come_back_from_any_cache(location, tmp_path, tmp_path_factory):
    models = [llama() | {"large": np.random.default_rng(0).normal(size=(700, 1000)).astype(np.float16)}]
    models += [stepped(models[-1])]
    models += [stepped(models[-1], 5), models[0]]
    with start_server("--store", location, "--cache-dir", tmp_path / "cache") as server:
        with restride.connect(server.address) as client, client.publisher("policy") as publisher:
            for step, model in enumerate(models):
                assert publisher.publish(model, step=step).result() == step + 1
                if step == 0:
                    whole_bytes = stored_bytes(location)
        calls = wait_until(lambda: len(own := server.logs("call")) == 4 and own)
    assert all(call["input_bytes"] < size_bytes(model) / 30 for call in calls[1:])
    assert stored_bytes(location) - whole_bytes < size_bytes(model) / 10
    lagging = cold(location, tmp_path_factory)
    for version in 1, 3, 2, 4:
        assert_same(lagging.fetch("policy", version), models[version - 1])
        assert_same(cold(location, tmp_path_factory).fetch("policy", version), models[version - 1])


def test_a_plain_publish_sends_no_tensor_or_file_that_the_newest_version_has(embedded, tmp_path):
    embedded.prepare(model := layers(count=20, width=256), tmp_path / "source")
    (tmp_path / "source/vocab.txt").write_bytes(vocabulary := np.random.default_rng(0).bytes(1 << 20))
    with start_server("--store", tmp_path / "store") as server, restride.connect(server.address) as client:
        client.publish("policy", tmp_path / "source")
        before = stored_bytes(tmp_path / "store")
        model["layers.7.weight"] += 1
        embedded.prepare(model, tmp_path / "next")
        (tmp_path / "next/vocab.txt").write_bytes(vocabulary)
        client.publish("policy", tmp_path / "next")
        sent_bytes = wait_until(lambda: server.logs("call")[1:])[0]["input_bytes"]
        client.delete("policy", 1)
        client.pull("policy", tmp_path / "out")
    assert 0 < sent_bytes - model["layers.7.weight"].nbytes < 1000
    assert abs(stored_bytes(tmp_path / "store") - before) < 5000
    assert (tmp_path / "out/vocab.txt").read_bytes() == vocabulary
    assert np.array_equal(load_file(tmp_path / "out/model.safetensors")["layers.7.weight"], model["layers.7.weight"])


def test_whole_tensors_can_be_read_without_restride(local, tmp_path):
    local.publish("policy", model := layers() | {"odd": np.arange(3, dtype=np.int8), "wide": np.arange(3.0)})
    found = {}
    for path in (tmp_path / "store/bundles/policy").glob("*.safetensors"):
        found |= load_file(path)
    assert_same(dict(sorted(found.items())), {name: model[name] for name in sorted(model) if model[name].size})


def test_a_tensor_is_stored_whole_again_and_old_differences_are_freed(local, tmp_path, tmp_path_factory):
    model, location = {"moving": np.zeros(1 << 16, np.int16), "frozen": np.ones(1 << 16, np.int16)}, tmp_path / "store"
    with local.publisher("policy", keep=1) as publisher:
        for step in range(MOST_GENERATIONS + 2):
            model["moving"][step] += 1
            publisher.publish(model).result()
            if step == MOST_GENERATIONS - 1:
                assert sum(key.endswith("changes.bin") for key in keys_of(location)) == MOST_GENERATIONS - 1
                assert_same(cold(location, tmp_path_factory).fetch("policy"), model)
    assert sum(key.endswith("changes.bin") for key in keys_of(location)) == 1
    assert stored_bytes(location) < 1.05 * size_bytes(model)
    assert_same(cold(location, tmp_path_factory).fetch("policy"), model)
    assert local.delete("policy") and not keys_of(location) and not keys_of(location, "markers")


def test_dense_changes_do_not_pile_up(local, tmp_path):
    model, random = {"w": np.zeros(1 << 20, np.uint16)}, np.random.default_rng(0)
    with local.publisher("policy", keep=1) as publisher:
        for spread in [64] * 8 + [1 << 16]:
            model["w"] += random.integers(0, spread, 1 << 20, np.uint16)
            publisher.publish(model).result()
            assert stored_bytes(tmp_path / "store") < 2.6 * size_bytes(model)
    assert stored_bytes(tmp_path / "store") < 1.01 * size_bytes(model)
    assert_same(local.fetch("policy"), model)


@pytest.mark.parametrize("event", ["deleted", "superseded", "reshaped", "retyped"])
def test_a_publisher_sends_what_is_needed_when_its_base_is_not_the_newest(event, store, name):
    with store.publisher(name, config={}) as publisher:
        publisher.publish(model := layers()).result()
        model = stepped(model)
        if event == "deleted":
            store.delete(name)
        elif event == "superseded":
            store.publish(name, layers(seed=1))
        else:
            weight = model["layers.0.weight"]
            model["layers.0.weight"] = weight.reshape(32, 64) if event == "reshaped" else weight.view(np.int32)
        assert_same(store.fetch(name, publisher.publish(model).result()), model)


@pytest.mark.parametrize("place", ["store", "cache"])
def test_a_damaged_base_is_not_built_on(place, local, tmp_path, tmp_path_factory):
    models = [first := {"w": np.arange(1 << 18, dtype=np.float32)}, second := stepped(first), stepped(second, 2)]
    with local.publisher("policy") as publisher:
        for model in models[: 1 if place == "store" else 2]:
            publisher.publish(model).result()
        for path in (tmp_path / place).rglob("*.safetensors" if place == "store" else "*.copy"):
            damage_in_place(path, lambda data: flipped(data, len(data) - 5000))
        version = publisher.publish(models[2]).result()
    assert_same(cold(tmp_path / "store", tmp_path_factory).fetch("policy", version), models[2])
    assert not keys_of(tmp_path / "store", "damaged")


@pytest.mark.parametrize("at", [0, 3, 12, 40, -12, -3])
def test_a_damaged_difference_is_found_and_the_next_version_is_whole(at, location, tmp_path_factory):
    model, objects = {"w": np.arange(1 << 16, dtype=np.float32)}, open_objects(location)
    with restride.connect(store=location).publisher("policy") as publisher:
        publisher.publish(model), publisher.publish(model := stepped(model)).result()
        [key] = (key for key in keys_of(location) if key.endswith("changes.bin"))
        objects.replace(key, flipped(data := objects.read(key), at % len(data)))
        with pytest.raises(restride.Error, match="policy@2 is damaged in the store"):
            cold(location, tmp_path_factory).fetch("policy")
        publisher.publish(model := stepped(model, 2))
    assert_same(cold(location, tmp_path_factory).fetch("policy"), model)


@pytest.mark.parametrize("target", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("kind", ["numpy", "torch", "file"])
def test_a_cast_is_that_of_convert(kind, target, local, embedded, tmp_path):
    random = np.random.default_rng(0)
    edges = [0.0, -0.0, np.inf, -np.inf, 1e-40, 6e-8, 1 + 2.0**-8 + 2.0**-40, 1 + 2.0**-11 + 2.0**-40, 65504]
    values = np.concatenate([edges, random.normal(size=991)]).reshape(40, 25)
    model = {str(np.dtype(own)): values.astype(own) for own in ("f8", "f4", "f2")} | {"steps": np.arange(3)}
    model |= {"turned": model["float32"].T, "tied": model["float32"], "short": model["float32"][1:].astype("bfloat16")}
    if kind == "torch":
        model = embedded.convert(model, framework="torch")
        model["turned"] = model["turned"].T
    elif kind == "file":
        embedded.prepare(model, model := tmp_path / "model.safetensors")
    expected = embedded.convert(model, dtype=target, framework="numpy")
    local.publish("plain", model, dtype=target, config={"dtype": "float64"})
    with local.publisher("stepwise", dtype=target) as publisher:
        publisher.publish(model)
    assert_same(local.fetch("plain"), expected), assert_same(local.fetch("stepwise"), expected)


@pytest.mark.parametrize("make", [np.asarray, torch.from_numpy])
def test_a_cast_that_overflows_is_refused_and_the_config_follows_one_that_does_not(make, local, tmp_path):
    model = {"w": make(np.array([1, np.nan, -7e4], np.float32))}
    with refused("CAST_OVERFLOW", "w has a finite value"):
        local.publish("policy", model, dtype="float16")
    with local.publisher("policy", dtype="float16") as publisher, refused("CAST_OVERFLOW"):
        publisher.publish(model)
    local.publish("policy", model, config={"dtype": "float32"}, dtype=ml_dtypes.bfloat16)
    local.pull("policy", tmp_path / "out")
    assert '"bfloat16"' in (tmp_path / "out/config.json").read_text()
    assert np.isnan(local.fetch("policy")["w"][1])


def test_publish_returns_once_it_has_a_snapshot_and_keeps_no_tensor(local):
    model, may_go = filled(1), threading.Event()
    with local.publisher("policy", progress=lambda *_: may_go.wait()) as publisher:
        future = publisher.publish(model)
        for tensor in model.values():
            tensor[:] = 2
        reference = weakref.ref(tensor)
        del model, tensor
        gc.collect()
        assert not future.done() and not future.cancel() and reference() is None
        may_go.set()
    assert value_of(local.fetch("policy", future.result())) == 1


def test_a_failure_is_raised_by_the_next_call_which_publishes_nothing(store, name):
    with store.publisher(name) as publisher:
        publisher.publish(filled(1), step=5)
        stale = publisher.publish(filled(2), step=5)
        with refused("STALE_STEP"):
            publisher.publish(filled(3), step=6)
        assert stale.exception().reason == "STALE_STEP"
        assert publisher.publish(filled(4), step=7).result() == 2
    assert value_of(store.fetch(name)) == 4
    with refused("STALE_STEP"), store.publisher(name) as publisher:
        publisher.publish(filled(5), step=0)
    with pytest.raises(KeyError) as caught, store.publisher(name) as publisher:
        publisher.publish(filled(5), step=0)
        raise KeyError
    assert "failed too" in caught.value.__notes__[0]
    with failed("CLIENT_CLOSED"):
        publisher.publish(filled(1))


def test_a_publisher_holds_two_copies(tmp_path):
    model = filled(0, 32)
    with start_server("--store", tmp_path) as server, restride.connect(server.address) as client:
        client.publish("warm-up", filled(0))
        tracemalloc.start()
        with client.publisher("policy", dtype="float16") as publisher:
            for step in range(4):
                model["part.1"][step::50] += 1
                publisher.publish(model)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak_bytes < size_bytes(model) + (8 << 20)


async def test_an_async_publisher(tmp_path):
    async with restride.connect_async(store=tmp_path) as client:
        async with client.publisher("policy", keep=1) as publisher:
            assert await (await publisher.publish(filled(1), step=1)) == 1
            future = await publisher.publish(filled(2), step=2, metadata={"loss": 0.5})
        assert await client.tag("policy", "prod", future.result()) == await anext(client.watch("policy", tag="prod"))
        assert [own[3:] for own in await client.versions("policy")] == [(2, {"loss": 0.5}, ["prod"])]


def test_a_client_that_finds_nothing_changed_for_long_is_not_dropped(tmp_path, monkeypatch):
    def slowly(*given):
        for _ in range(35):
            threading.Event().wait(0.1)
            yield memoryview(b"")
        yield from source_items(*given)

    source_items = publishing.source_items
    monkeypatch.setattr(publishing, "source_items", slowly)
    with (
        start_server("--store", tmp_path, "--stall-timeout", "2") as server,
        restride.connect(server.address) as client,
    ):
        assert client.publish("policy", filled(1)) == 1
        assert server.metric("restride_calls_total", code="DEADLINE_EXCEEDED") == 0


def test_a_program_that_ends_without_closing_its_publisher_waits_and_warns(local, tmp_path):
    script = f"""
import time, numpy as np, restride
client = restride.connect(store={str(tmp_path / "store")!r})
client.publisher("policy", progress=lambda *_: time.sleep(0.3)).publish({{"w": np.ones(3)}}, step=1)
unfit = {{"cpu": {{"rule": [{{"match": "absent", "drop": True}}]}}}}
client.publisher("other", targets=unfit).publish({{"w": np.ones(3)}})
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert local.list_models() == {"policy": [1]} and "the last publish failed: the cpu target" in ended.stderr


def test_a_folder_takes_a_publish_without_a_usable_cache(local, tmp_path):
    (tmp_path / "file").touch()
    with restride.connect(store=tmp_path / "store", cache_dir=tmp_path / "file/cache").publisher("policy") as publisher:
        publisher.publish(model := layers()), publisher.publish(model := stepped(model))
    assert_same(local.fetch("policy"), model)


def test_a_publish_that_is_repeated_for_a_damaged_base_still_has_no_config(local, tmp_path):
    local.publish("policy", filled(1), config={"width": 3})
    next((tmp_path / "store").rglob("*.safetensors")).unlink()
    local.publish("policy", filled(1), config={})
    assert not local.fetch("policy").manifest.file.config_json


@pytest.mark.parametrize("limit", ["100KiB", "700KiB"])
def test_a_small_cache_does_not_build_a_form_again_for_each_range(limit, tmp_path):
    with (
        start_server("--store", tmp_path, "--cache-limit", limit) as server,
        restride.connect(server.address, shared_memory=False) as client,
    ):
        weights = client.fetch("policy", client.publish("policy", model := filled(1)), dtype="float16")
        model["part.1"][::100] = 2
        client.publish("policy", model)
        client.fetch("policy", dtype="float16", into=weights, have=1)
        assert weights["part.1"][100] == 2 and server.metric("restride_conversions_total") <= 3
