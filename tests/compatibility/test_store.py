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
    assert client.list_models() == {"policy": [2]}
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
