"""Files that released versions wrote. The samples are never rewritten."""

import json
import shutil

import numpy as np
import pytest

import restride
from restride.manifest.entries import FORMAT_VERSION
from tests.compatibility.released import SAMPLES
from tests.formats.models import assert_same, iota, read_raw, small_model
from tests.refusals import failed, refused

V1, V2, RELEASE_0_2 = (SAMPLES / name for name in ("v1", "v2", "0.2.0"))
FOLDER_SOURCE = {
    "conv.weight": iota(4, 3, 2, 5),
    "conv.bias": iota(4),
    "fc.weight": iota(6, 4),
    "fc.bias": iota(6, dtype=np.float16),
}
FOLDER_CONFIG = {"hidden_size": 6, "num_attention_heads": 2}


def stored_version(path):
    """A reader may upgrade the manifest that it returns, so this asks the file's own text."""
    metadata = json.loads(path.read_text())["metadata"] if path.suffix == ".json" else read_raw(path)[0]["__metadata__"]
    manifest = metadata["restride"]
    return (json.loads(manifest) if isinstance(manifest, str) else manifest)["format_version"]


def restored_from(client, sample, folder):
    client.restore(sample, folder / "restored.safetensors")
    return restride.load(folder / "restored.safetensors")


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_format_version_has_a_sample(version):
    sample = SAMPLES / f"v{version}" / "bundle.safetensors"
    restride.verify(sample)
    assert stored_version(sample) == version


@pytest.mark.parametrize("name", ["bundle.safetensors", "entries.safetensors"])
def test_a_file_for_flax_loads_and_restores(client, name, tmp_path):
    source = small_model()
    changed = {"conv.weight": source["conv.weight"].transpose(2, 3, 1, 0), "fc.weight": source["fc.weight"].T}
    restride.verify(V1 / name)
    assert_same(restride.load(V1 / name), source | changed)
    client.restore(V1 / name, tmp_path / "restored.safetensors")
    assert (tmp_path / "restored.safetensors").read_bytes() == (V1 / "source.safetensors").read_bytes()


def test_a_bundle_keeps_its_device():
    option = restride.DeviceOption.FromString(restride.verify(V1 / "bundle.safetensors").device_option)
    assert (option.device_type, option.device_id) == (restride.DeviceType.CUDA, 1)


@pytest.mark.parametrize("name", ["checkpoint.safetensors", "checkpoint-restored.safetensors"])
def test_ties_quantization_and_other_dtypes_survive(client, name, tmp_path):
    client.restore(V1 / name, tmp_path / "restored.safetensors")
    for tensors in (restride.load(V1 / name), restored := restride.load(tmp_path / "restored.safetensors")):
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
    client.restore(V2 / name, tmp_path / "restored.safetensors")
    loaded, restored = restride.load(V2 / name), restride.load(tmp_path / "restored.safetensors")
    assert_same(loaded, {"qk": np.concatenate([q, k]).T, "embed": blocked, "head": blocked})
    assert_same(restored, {"q": q, "k": k, "embed": table, "head": table})
    assert all(np.shares_memory(tensors["embed"], tensors["head"]) for tensors in (loaded, restored))


def test_a_shard_in_version_2_loads_and_says_what_it_lost(embedded, tmp_path):
    manifest = restride.verify(V2 / "shard.safetensors")
    assert (manifest.shard.rank, manifest.shard.world) == (1, 2)
    assert_same(restride.load(V2 / "shard.safetensors"), {"q": iota(4, 3)[2:]})
    with refused("NOT_REVERSIBLE"):
        embedded.restore(V2 / "shard.safetensors", tmp_path / "restored.safetensors")


@pytest.mark.parametrize("name", ["mlx-bundle.safetensors", "mlx-entries.safetensors"])
def test_a_file_of_release_0_1_loads_and_restores(embedded, name, tmp_path):
    sample = SAMPLES / "0.1.0" / name
    restride.verify(sample)
    assert stored_version(sample) == 1
    loaded, restored = restride.load(sample), restored_from(embedded, sample, tmp_path)
    assert len(loaded) == len(restored) == 11
    source = {name: iota(*tensor.shape) for name, tensor in restored.items()}
    orders = {"conv": (0, 2, 3, 1), "conv1d": (0, 2, 1), "dwconv": (0, 2, 3, 1), "deconv": (1, 2, 3, 0)}
    changed = {f"{layer}.weight": source[f"{layer}.weight"].transpose(order) for layer, order in orders.items()}
    assert_same(restored, source)
    assert_same(loaded, source | changed)


def test_a_folder_of_one_file_loads_and_restores(embedded, tmp_path):
    sample, source = RELEASE_0_2 / "folder", FOLDER_SOURCE
    changed = {"conv.weight": source["conv.weight"].transpose(2, 3, 1, 0), "fc.weight": source["fc.weight"].T}
    restride.verify(sample)
    assert stored_version(sample / "model.safetensors") == 1
    assert_same(restride.load(sample), source | changed)
    assert_same(restored_from(embedded, sample, tmp_path), source)


def test_a_sharded_folder_loads_and_restores(embedded, tmp_path):
    """Its recipe renamed one tensor, and made the config from a [config] table."""
    sample, expected = RELEASE_0_2 / "sharded-folder", dict(FOLDER_SOURCE)
    expected["fc.kernel"] = expected.pop("fc.weight").T
    restride.verify(sample)
    assert stored_version(sample / "model.safetensors.index.json") == 1
    assert_same(restride.load(sample), expected)
    assert_same(restored_from(embedded, sample, tmp_path), FOLDER_SOURCE)


def test_a_folders_config_and_tokenizer_are_carried_on(embedded, tmp_path):
    embedded.prepare(RELEASE_0_2 / "folder", tmp_path / "out", format="folder")
    assert json.loads((tmp_path / "out/config.json").read_text()) == FOLDER_CONFIG
    assert (tmp_path / "out/vocab.txt").read_text() == "one\ntwo\n"


@pytest.mark.parametrize("name", ["folder", "sharded-folder"])
def test_a_folders_config_is_verified(name, tmp_path):
    edited = shutil.copytree(RELEASE_0_2 / name, tmp_path / "edited")
    (edited / "config.json").write_text("{}")
    with failed("DAMAGED_FOLDER", "config.json"):
        restride.verify(edited)


def test_a_join_that_was_cast_to_a_narrower_dtype_loads_and_says_what_it_lost(embedded, tmp_path):
    sample, q, k = RELEASE_0_2 / "narrowed-join.safetensors", iota(4, 3) / 7, -iota(2, 3) / 7
    restride.verify(sample)
    assert stored_version(sample) == 2
    assert_same(restride.load(sample), {"qk": np.concatenate([q, k]).T.astype(np.float16)})
    with refused("NOT_REVERSIBLE"):
        restored_from(embedded, sample, tmp_path)


def test_a_join_that_was_cast_to_a_wider_dtype_loads_and_restores(client, tmp_path):
    sample = RELEASE_0_2 / "widened-join.safetensors"
    q, k = iota(4, 3, dtype=np.float16) / 7, -iota(2, 3, dtype=np.float16) / 7
    restride.verify(sample)
    assert stored_version(sample) == 2
    assert_same(restride.load(sample), {"qk": np.concatenate([q, k]).T.astype(np.float32)})
    assert_same(restored_from(client, sample, tmp_path), {"q": q, "k": k})


def test_blocks_of_onednn_with_ragged_channels_load_and_restore(client, tmp_path):
    sample, source = RELEASE_0_2 / "onednn-8.safetensors", {"conv.weight": iota(10, 3, 2, 2) + 1, "conv.bias": iota(10)}
    padded = np.pad(source["conv.weight"], [(0, 6), (0, 5), (0, 0), (0, 0)])
    blocked = np.einsum("OoIiHW->OIHWio", padded.reshape(2, 8, 1, 8, 2, 2))
    restride.verify(sample)
    assert stored_version(sample) == 1
    assert_same(restride.load(sample), source | {"conv.weight": blocked})
    assert_same(restored_from(client, sample, tmp_path), source)


def test_a_bundle_in_version_3_loads_decodes_and_says_what_was_computed(embedded, tmp_path):
    sample, weight = SAMPLES / "v3/bundle.safetensors", iota(2, 32) % 8 - 4
    assert list(restride.load(sample)) == ["fc.weight_packed", "fc.weight_scale", "fc.weight_shape", "norm.weight"]
    weight[:, 0] = -8  # It was -7.5, which made each scale 1.
    assert_same(
        embedded.convert(sample, dequantize=True, dtype="float32"), {"fc.weight": weight, "norm.weight": iota(2) + 1}
    )
    with refused("NOT_REVERSIBLE"):
        embedded.restore(sample, tmp_path / "restored.safetensors")
