import sys

import numpy as np
import pytest
import torch

from restride import Device, DeviceType, Error
from restride.arrays.frameworks import check_framework, to_framework, torch_device
from restride.tensors import dtypes
from tests.api.calls.oracle import noise
from tests.refusals import refused

COMMON = ["bool", "uint8", "int64", "uint64", "float16", "bfloat16", "float32", "float64", "complex64"]
FLOAT32 = dtypes.from_name("float32")


def bytes_of(tensor, framework):
    if framework == "torch":
        return tensor.reshape(-1).view(torch.uint8).numpy().tobytes()
    return bytes(memoryview(tensor)) if framework == "mlx" else np.asarray(tensor).tobytes()


@pytest.mark.parametrize("framework", ["numpy", "torch", "jax", "mlx"])
@pytest.mark.parametrize("name", COMMON)
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 5)], ids=str)
def test_dtype_shape_and_bits_are_kept(framework, name, shape):
    dtype = dtypes.from_name(name)
    array = np.asarray(noise(shape, "uint8") > 127) if name == "bool" else noise(shape, dtype.numpy)
    for given in array, array.view(dtype.carrier):
        tensor = to_framework(given, dtype, framework)
        assert (str(tensor.dtype).rpartition(".")[2], tuple(tensor.shape)) == (name, shape)
        assert not array.size or bytes_of(tensor, framework) == array.tobytes()


def test_torch_and_jax_share_aligned_memory(embedded):
    array = embedded.empty(64)
    assert to_framework(array, FLOAT32, "torch").data_ptr() == array.ctypes.data
    assert to_framework(array, FLOAT32, "jax").unsafe_buffer_pointer() == array.ctypes.data


def test_torch_gets_a_copy_of_what_it_cannot_view():
    values = np.arange(3, dtype=np.float32)
    for array in np.frombuffer(values.tobytes(), np.float32), values[::-1]:
        tensor = to_framework(array, FLOAT32, "torch")
        assert tensor.tolist() == array.tolist() and not np.shares_memory(tensor.numpy(), array)


@pytest.mark.parametrize(
    ("framework", "name"),
    [
        ("torch", "float6_e2m3fn"),
        ("jax", "float6_e2m3fn"),
        ("jax", "complex32"),
        ("mlx", "float8_e4m3fn"),
        ("mlx", "complex128"),
    ],
)
def test_a_dtype_that_the_framework_lacks_is_refused(framework, name):
    dtype = dtypes.from_name(name)
    with refused("UNSUPPORTED_DTYPE", name):
        to_framework(np.zeros(2, dtype.carrier), dtype, framework)


@pytest.mark.parametrize(
    ("device", "expected"),
    [(DeviceType.METAL, "mps"), (Device(DeviceType.HIP, 1), "cuda:1"), (torch.device("xpu", 2), "xpu:2")],
)
def test_a_device_is_spelled_as_torch_needs_it(device, expected):
    assert torch_device(device) == torch.device(expected)


def test_a_torch_tensor_moves_to_its_device():
    assert to_framework(np.zeros(2, np.float32), FLOAT32, "torch", "meta").is_meta


def test_a_missing_framework_comes_with_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlx.core", None)
    with pytest.raises(Error, match="pip install 'mlx") as caught:
        check_framework("mlx")
    assert caught.value.reason == "MISSING_DEPENDENCY"
