"""Shards that `reverse` merges must be all the ranks of one model, in their order."""

import numpy as np
import pytest
import safetensors.numpy

import restride
from tests.refusals import refused

ROWS = {"rule": [{"match": "w", "from": "OI", "shard": "O"}]}
MODEL = {"w": np.arange(24 * 400, dtype=np.float32).reshape(24, 400), "norm": np.ones(2, np.float32)}
TRAINED = MODEL | {"w": MODEL["w"] + (np.arange(24 * 400).reshape(24, 400) % 100 == 7).astype(np.float32)}


def merged(shards):
    return restride.convert(shards, recipe=ROWS, reverse=True, like=MODEL)["w"]


@pytest.fixture
def store(tmp_path):
    with restride.connect(store=tmp_path / "store", cache_dir=tmp_path / "cache") as client:
        client.publish("model", MODEL)
        client.publish("model", TRAINED)
        yield client


@pytest.mark.parametrize("pattern", ["rank{}.safetensors", "step500/tp_{}/model.safetensors"])
def test_files_that_are_sorted_as_text_are_refused(tmp_path, pattern):
    paths = [tmp_path / pattern.format(rank) for rank in range(12)]
    for path, share in zip(paths, np.split(MODEL["w"], 12), strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        safetensors.numpy.save_file(MODEL | {"w": share}, path)
    np.testing.assert_array_equal(merged(paths), MODEL["w"])
    with refused("SHARDS_MISMATCH", "order of their numbers"):
        merged(sorted(map(str, paths)))


def test_shards_that_state_their_ranks_may_have_any_names(tmp_path):
    paths = [tmp_path / "9.safetensors", tmp_path / "1.safetensors"]
    for rank, path in enumerate(paths):
        restride.prepare(MODEL, path, recipe=ROWS, shard=(rank, 2))
    np.testing.assert_array_equal(merged(paths), MODEL["w"])


@pytest.mark.parametrize("suffix", [".safetensors", ".pt", ""])
def test_shards_of_two_checkpoints_are_refused(tmp_path, suffix):
    paths = [tmp_path / f"rank{rank}{suffix}" for rank in range(2)]
    for rank, model in enumerate((MODEL, TRAINED)):
        restride.prepare(model, paths[rank], recipe=ROWS, shard=(rank, 2))
    with refused("SHARDS_MISMATCH", "other values"):
        merged(paths)


def test_a_pulled_shard_goes_with_a_prepared_one_of_its_own_version_alone(store, tmp_path):
    paths = [tmp_path / "a.safetensors", tmp_path / "b.safetensors"]
    store.pull("model", paths[0], version=1, recipe=ROWS, shard=(0, 2))
    store.prepare(MODEL | {"w": np.asfortranarray(MODEL["w"])}, paths[1], recipe=ROWS, shard=(1, 2))
    np.testing.assert_array_equal(merged(paths), MODEL["w"])
    store.pull("model", paths[1], version=2, recipe=ROWS, shard=(1, 2))
    with refused("SHARDS_MISMATCH", "other values"):
        merged(paths)


def test_fetched_shards_are_refused_in_another_order_or_of_two_versions(store):
    first, second = (store.fetch("model", 1, recipe=ROWS, shard=(rank, 2)) for rank in range(2))
    np.testing.assert_array_equal(merged([first, second]), MODEL["w"])
    for shards in (
        [second, first],
        [dict(second), dict(first)],
        [first, store.fetch("model", recipe=ROWS, shard=(1, 2))],
    ):
        with refused("SHARDS_MISMATCH"):
            merged(shards)


def test_converted_shards_are_refused_in_another_order():
    shards = [restride.convert(MODEL, recipe=ROWS, shard=(rank, 2)) for rank in range(2)]
    np.testing.assert_array_equal(merged(shards), MODEL["w"])
    with refused("SHARDS_MISMATCH", "rank 1 of 2"):
        merged(shards[::-1])


def test_a_shard_has_one_fingerprint_whether_it_is_taken_before_the_tensors_or_after(embedded, tmp_path):
    model = {"w": np.random.default_rng(0).random((512, 600), np.float32)}
    np.savez(tmp_path / "m.npz", **model)
    found = set()
    for source, output in [(model, "a.safetensors"), (tmp_path / "m.npz", "b.safetensors"), (tmp_path / "m.npz", "c")]:
        embedded.prepare(source, tmp_path / output, recipe=ROWS, shard=(1, 2))
        found.add(restride.verify(tmp_path / output).file.metadata["restride.shard_of"])
    assert len(found) == 1
    assert found != {"0" * 16}
