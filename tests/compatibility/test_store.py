"""Stores that released versions wrote. The samples are never rewritten."""

import json
import shutil

import numpy as np
import pytest

import restride
from restride_server.store.records import FORMAT_VERSION
from tests.compatibility.released import SAMPLES
from tests.formats.models import assert_same, iota
from tests.refusals import refused


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def store(request, tmp_path):
    return shutil.copytree(SAMPLES / f"store-v{request.param}", tmp_path / "store")


def test_its_versions_targets_roles_and_files_are_read(store, tmp_path):
    client = restride.connect(store=store, cache_dir=tmp_path / "cache")
    assert client.list_models()["policy"] == [2] and "retired" not in client.list_models()
    np.testing.assert_array_equal(
        client.fetch("policy", device="cuda")["b.weight"], iota(3, 5, dtype="f2"), strict=True
    )
    for_flax = client.fetch("policy", preset="flax")
    assert np.array_equal(for_flax["a.weight"], iota(5, 3)) and np.array_equal(for_flax["b.weight"], iota(3, 5).T)
    client.pull("policy", tmp_path / "out", format="folder")
    assert (tmp_path / "out/vocab.txt").read_text() == "one\ntwo\n"
    assert json.loads((tmp_path / "out/config.json").read_text()) == {"width": 3}
    with refused("MODEL_NOT_FOUND", "was deleted"):
        client.fetch("policy", 1)
    assert [client.publish(name, {"w": iota(2)}) for name in ("policy", "retired")] == [3, 2]


def trained(steps):
    """Two ranks held it: one tensor by rows, and one by columns."""
    model = {"rows": iota(4, 32), "columns": iota(16, 8, dtype="f2"), "frozen": iota(6, dtype="i4")}
    for step in range(1, steps + 1):
        model["rows"][step, step] = model["columns"][step, 7 - 2 * step] = -step
    return model


@pytest.mark.parametrize("store", [2], indirect=True)
def test_differences_pieces_steps_metadata_and_tags_are_read(store, tmp_path):
    client = restride.connect(store=store, cache_dir=tmp_path / "cache")
    assert len(list(store.glob("bundles/trained/*-changes.bin"))) == 6
    assert [(own.version, own.step, own.metadata, list(own.tags)) for own in client.versions("trained")] == [
        (3, 200, {"reward": 0.5}, ["prod"]),
        (4, 300, {"reward": 0.75}, []),
    ]
    assert_same(client.fetch("trained"), trained(3))
    with refused("STALE_STEP"):
        client.publish("trained", trained(3), step=300)
    assert client.publish("trained", trained(1), step=301, keep=1) == 5
    cold = restride.connect(store=store, cache_dir=tmp_path / "cold")
    assert cold.list_models()["trained"] == [3, 5]
    assert_same(cold.fetch("trained", "prod"), trained(2))
    assert_same(cold.fetch("trained"), trained(1))


@pytest.mark.parametrize("store", [1], indirect=True)
@pytest.mark.parametrize("way", ["keep", "delete", "by hand"])
def test_a_new_version_needs_nothing_of_one_in_format_1(way, store, tmp_path):
    """The release deletes a bundle without asking who else uses it."""
    client, old = restride.connect(store=store, cache_dir=tmp_path / "cache"), list(store.glob("bundles/policy/*"))
    model = {"a.weight": iota(5, 3), "b.weight": iota(3, 5)}
    assert client.publish("policy", model, keep=1 if way == "keep" else None) == 3
    if way == "delete":
        assert_same(client.fetch("policy", 2), model)
        client.delete("policy", 2)
    for path in old if way == "by hand" else ():
        path.unlink()
    assert len(old) == 2 and not any(path.exists() for path in old)

    cold = restride.connect(store=store, cache_dir=tmp_path / "cold")
    assert_same(cold.fetch("policy"), model)
    assert cold.fetch("policy", device="cuda")["a.weight"].dtype == np.float16
    cold.pull("policy", tmp_path / "out", format="folder")
    assert (tmp_path / "out/vocab.txt").read_text() == "one\ntwo\n"
    assert json.loads((tmp_path / "out/config.json").read_text()) == {"width": 3}
    client.delete("policy")
    assert not list(store.glob("bundles/*/*")) and not list(store.glob("markers/*/*"))


def test_a_newer_record_is_refused_by_name(store, tmp_path):
    record = store / "versions/policy/000000000002.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": FORMAT_VERSION + 1}))
    with refused("NEWER_FORMAT", "policy@2"):
        restride.connect(store=store, cache_dir=tmp_path / "cache").fetch("policy")


def test_a_store_of_release_0_2_keeps_its_tie_its_label_and_its_dtypes(tmp_path):
    store = shutil.copytree(SAMPLES / "0.2.0/store", tmp_path / "store")
    table, kernel = iota(5, 3), iota(2, 5, 3, 4)
    published = {"embed.weight": table, "head.weight": table, "norm.bias": iota(3, dtype="f2"), "conv.weight": kernel}
    client = restride.connect(store=store, cache_dir=tmp_path / "cache")
    assert client.list_models() == {"policy": [1]}

    fetched = client.fetch("policy")
    assert_same(fetched, published)
    assert np.shares_memory(fetched["embed.weight"], fetched["head.weight"])

    # Only its label says that the kernel is HWIO.
    for_mlx = published | {"conv.weight": np.einsum("HWIO->OHWI", kernel)}
    assert_same(client.fetch("policy", preset="mlx"), for_mlx)
    client.pull("policy", tmp_path / "mlx.safetensors", preset="mlx")
    restride.verify(tmp_path / "mlx.safetensors")
    assert_same(restride.load(tmp_path / "mlx.safetensors"), for_mlx)
