import gc

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import restride
from tests.formats.models import assert_same, iota, small_model, write_raw


@pytest.fixture
def source(tmp_path):
    safetensors.numpy.save_file(small_model(), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("format", ["bundle", "safetensors"])
def test_both_frameworks_get_the_same_tensors_and_writing_leaves_the_file_alone(embedded, source, tmp_path, format):
    embedded.prepare(source, tmp_path / "p.safetensors", format=format)
    arrays, tensors = (
        restride.load(tmp_path / "p.safetensors"),
        restride.load(tmp_path / "p.safetensors", framework="torch"),
    )
    assert_same(arrays, small_model())
    assert_same({name: tensor.numpy() for name, tensor in tensors.items()}, small_model())
    assert all(array.flags.aligned for array in arrays.values())
    arrays["fc.bias"] += 1
    tensors["fc.weight"] += 1
    assert_same(restride.load(tmp_path / "p.safetensors"), small_model())


@pytest.mark.parametrize("alignment", [1, 64, 4096, 1 << 16, 1 << 22])
def test_every_address_is_a_multiple_of_the_alignment(embedded, source, tmp_path, alignment):
    embedded.prepare(source, tmp_path / "p.safetensors", alignment=alignment)
    arrays = restride.load(tmp_path / "p.safetensors")
    assert_same(arrays, small_model())
    assert all(array.ctypes.data % max(alignment, array.itemsize) == 0 for array in arrays.values())
    tensors = restride.load(tmp_path / "p.safetensors", framework="torch")
    assert all(tensor.data_ptr() % alignment == 0 for tensor in tensors.values())


class Transfers(TorchDispatchMode):
    """Counts moves to another device, and makes them copies on the CPU so that their values can be seen."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._to_copy.default:
            self.count += 1
            return args[0].clone()
        return function(*args, **(kwargs or {}))


def test_a_device_gets_one_transfer_a_bucket(embedded, source, tmp_path):
    manifest = embedded.prepare(source, tmp_path / "p.safetensors", format="bundle")
    with Transfers() as transfers:
        moved = restride.load(tmp_path / "p.safetensors", framework="torch", device="meta")
    assert transfers.count == len(manifest.buckets) == 4
    assert_same({name: tensor.numpy() for name, tensor in moved.items()}, small_model())
    assert all(
        tensor.is_meta
        for tensor in restride.load(tmp_path / "p.safetensors", framework="torch", device="meta").values()
    )


def test_the_collector_stays_on_while_tensors_move_to_a_device(source, monkeypatch):
    states = set()
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, target: states.add(gc.isenabled()) or tensor)
    restride.load(source, framework="torch", device="meta")
    assert states == {True}


def test_metal_is_mps_to_torch(source, monkeypatch):
    targets = set()
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, target: targets.add(target) or tensor)
    restride.load(source, framework="torch", device=restride.Device(restride.DeviceType.METAL))
    assert targets == {torch.device("mps")}


@pytest.mark.parametrize(("framework", "module", "kind"), [("jax", "jax", "Array"), ("mlx", "mlx.core", "array")])
def test_jax_and_mlx_get_their_own_arrays(embedded, source, tmp_path, framework, module, kind):
    array_type = getattr(pytest.importorskip(module), kind)
    embedded.prepare(source, tmp_path / "p.safetensors", format="bundle")
    for path in source, tmp_path / "p.safetensors":
        tensors = restride.load(path, framework=framework)
        assert all(isinstance(tensor, array_type) for tensor in tensors.values())
        assert_same({name: np.asarray(tensors[name]) for name in small_model()}, small_model())


@pytest.mark.parametrize("device", [None, "cpu"])
def test_unaligned_data_of_a_plain_file_loads_into_torch(tmp_path, device):
    header = {
        "byte": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]},
        "w": {"dtype": "F32", "shape": [3], "data_offsets": [1, 13]},
    }
    write_raw(tmp_path / "m", header, b"\7" + iota(3).tobytes())
    tensors = restride.load(tmp_path / "m", framework="torch", device=device)
    assert tensors["w"].tolist() == [0, 1, 2]
    assert tensors["w"].data_ptr() % 4 == 0


def test_a_dtype_that_safetensors_lacks_is_stored_as_bytes_and_loaded_as_itself(embedded, tmp_path):
    wide = iota(2, 3, dtype=np.complex128) * 1j
    np.savez(tmp_path / "m.npz", wide=wide)
    embedded.prepare(tmp_path / "m.npz", tmp_path / "p.safetensors", format="bundle")
    embedded.restore(tmp_path / "p.safetensors", tmp_path / "r.safetensors")
    assert_same(
        safetensors.numpy.load_file(tmp_path / "r.safetensors"), {"wide": wide.view(np.uint8).reshape(2, 3, 16)}
    )
    assert_same(restride.load(tmp_path / "r.safetensors"), {"wide": wide})


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"framework": "paddle"}, "UNKNOWN_FRAMEWORK"),
        ({"framework": "jax", "device": "cpu"}, "DEVICE_NEEDS_TORCH"),
        ({"device": "cuda:0"}, "DEVICE_NEEDS_TORCH"),
        ({"framework": "torch", "device": "nowhere"}, "DEVICE_UNAVAILABLE"),
        ({"framework": "torch", "device": "cuda:99"}, "DEVICE_UNAVAILABLE"),
    ],
)
def test_a_framework_or_device_that_is_not_there_is_refused(source, options, reason):
    with pytest.raises(restride.Error) as caught:
        restride.load(source, **options)
    assert caught.value.reason == reason
