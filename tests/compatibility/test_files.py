"""Files that released versions wrote. The samples are never rewritten."""

from pathlib import Path

import numpy as np
import pytest

import restride
from restride.manifest.maps import FORMAT_VERSION
from tests.formats.models import assert_same, iota, small_model
from tests.refusals import refused

V1, V2 = (Path(__file__).parent / "samples" / name for name in ("v1", "v2"))


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_format_version_has_a_sample(version):
    assert restride.verify(V1.with_name(f"v{version}") / "bundle.safetensors").format_version == version


@pytest.mark.parametrize("name", ["bundle.safetensors", "entries.safetensors"])
def test_a_file_for_flax_loads_and_restores(client, name, tmp_path):
    source = small_model()
    changed = {"conv.weight": source["conv.weight"].transpose(2, 3, 1, 0), "fc.weight": source["fc.weight"].T}
    restride.verify(V1 / name)
    assert_same(restride.load(V1 / name), source | changed)
    client.restore(V1 / name, tmp_path / "restored")
    assert (tmp_path / "restored").read_bytes() == (V1 / "source.safetensors").read_bytes()


def test_a_bundle_keeps_its_device():
    option = restride.DeviceOption.FromString(restride.verify(V1 / "bundle.safetensors").device_option)
    assert (option.device_type, option.device_id) == (restride.DeviceType.CUDA, 1)


@pytest.mark.parametrize("name", ["checkpoint.safetensors", "checkpoint-restored.safetensors"])
def test_ties_quantization_and_other_dtypes_survive(client, name, tmp_path):
    client.restore(V1 / name, tmp_path / "restored")
    for tensors in (restride.load(V1 / name), restored := restride.load(tmp_path / "restored")):
        assert np.array_equal(tensors["head.weight"], iota(5, 3))
        assert np.shares_memory(tensors["head.weight"], tensors["embed.weight"])
        assert (tensors["phase"].dtype, tensors["phase"].tolist()) == (np.complex128, [1 + 2j])
        assert list(tensors["conv.weight"].quantization.scale) == [1, 2, 3, 4]
        assert list(tensors["conv.weight"].quantization.zero_point) == [0, 1, 2, 3]
    assert np.array_equal(restored["conv.weight"].array, iota(4, 3, 2, 2, dtype=np.int8))


@pytest.mark.parametrize("name", ["bundle.safetensors", "entries.safetensors"])
def test_a_join_blocks_and_ties_in_version_2_load_and_restore(client, name, tmp_path):
    q, k, table = iota(4, 3), -iota(2, 3), iota(7, 2, dtype=np.int16) + 1
    blocked = np.pad(table, [(0, 1), (0, 0)]).reshape(2, 4, 2).transpose(0, 2, 1)
    restride.verify(V2 / name)
    client.restore(V2 / name, tmp_path / "restored")
    loaded, restored = restride.load(V2 / name), restride.load(tmp_path / "restored")
    assert_same(loaded, {"qk": np.concatenate([q, k]).T, "embed": blocked, "head": blocked})
    assert_same(restored, {"q": q, "k": k, "embed": table, "head": table})
    assert all(np.shares_memory(tensors["embed"], tensors["head"]) for tensors in (loaded, restored))


def test_a_shard_in_version_2_loads_and_says_what_it_lost(client, tmp_path):
    manifest = restride.verify(V2 / "shard.safetensors")
    assert (manifest.shard.rank, manifest.shard.world) == (1, 2)
    assert_same(restride.load(V2 / "shard.safetensors"), {"q": iota(4, 3)[2:]})
    with refused("NOT_REVERSIBLE"):
        client.restore(V2 / "shard.safetensors", tmp_path / "restored")
