"""Real weights through the command line and a real server."""

import hashlib

import pytest
import safetensors.numpy

import restride
from tests.formats.models import assert_same

pytestmark = pytest.mark.real_model


def sha256(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def test_resnet18_goes_through_a_server_channels_last_and_back(hub, server, run_cli, tmp_path):
    source = hub("timm/resnet18.a1_in1k", "model.safetensors")
    prepared, restored = tmp_path / "r18.safetensors", tmp_path / "restored.safetensors"
    options = ["--preset", "channels-last", "--device", "cuda:0", "--format", "bundle", "--server", server.address]
    assert run_cli("prepare", "hf:timm/resnet18.a1_in1k", prepared, *options).exit_code == 0
    assert run_cli("restore", prepared, restored, "--server", server.address).exit_code == 0

    original, loaded = safetensors.numpy.load_file(source), restride.load(prepared)
    assert sum(array.ndim == 4 for array in original.values()) == 20
    assert_same(loaded, {name: a.transpose(0, 2, 3, 1) if a.ndim == 4 else a for name, a in original.items()})
    assert all(array.ctypes.data % 64 == 0 for array in loaded.values())
    assert set(safetensors.numpy.load_file(prepared)) == {"bucket.0", "bucket.1"}
    assert sha256(restored) == sha256(source)


def test_the_masks_of_distilgpt2_are_no_convolutions(hub, embedded, tmp_path):
    source = hub("distilbert/distilgpt2", "model.safetensors")
    embedded.prepare("hf:distilbert/distilgpt2", tmp_path / "p.safetensors", preset="channels-last")
    original = safetensors.numpy.load_file(source)
    assert any(array.ndim == 4 for array in original.values())
    assert_same(restride.load(tmp_path / "p.safetensors"), original)


@pytest.mark.parametrize("preset", ["flax", "mlx"])
def test_a_real_onnx_model_restores_to_its_initializers(hub, embedded, tmp_path, preset):
    import onnx

    source = hub("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    embedded.prepare("hf:Xenova/all-MiniLM-L6-v2", tmp_path / "p.safetensors", preset=preset)
    embedded.restore(tmp_path / "p.safetensors", tmp_path / "r.safetensors")
    restored = safetensors.numpy.load_file(tmp_path / "r.safetensors")
    expected = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(source).graph.initializer}
    assert_same({name: restored[name] for name in expected}, expected)
