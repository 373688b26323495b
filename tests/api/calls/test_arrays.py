"""What counts as a tensor, and the form in which results come back."""

import array
import warnings

import ml_dtypes
import numpy as np
import pytest

from restride import Tensor
from tests.api.calls.oracle import iota, same_bits
from tests.refusals import refused


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


class OnlyDlpack:
    def __init__(self, inner, device=1):
        self._inner, self._device = inner, device

    def __dlpack__(self, **options):
        return self._inner.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._device, 0


class OnlyArray:
    def __array__(self, dtype=None, copy=None):
        return iota((2, 3))


def test_dlpack_buffers_and_array_methods_give_numpy(client):
    assert same_bits(client.relayout(OnlyDlpack(iota((2, 3)).T)), iota((2, 3)).T)
    assert same_bits(client.relayout(OnlyArray()), iota((2, 3)))
    assert same_bits(client.relayout(array.array("h", [0, 1, 2])), iota((3,), "int16"))
    assert same_bits(client.relayout(b"\0\1"), iota((2,), "uint8"))
    assert same_bits(client.relayout(np.float64(0)), iota((), "float64"))
    assert client.relayout(iota((2,), "uint8"), out=bytearray(2)) == b"\0\1"


def test_bfloat16_through_dlpack(embedded, torch):
    tensor = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3).T
    assert same_bits(embedded.relayout(OnlyDlpack(tensor)), iota((2, 3), ml_dtypes.bfloat16).T)


@pytest.mark.parametrize(
    "name",
    ["bool", "uint16", "int64", "float16", "bfloat16", "float8_e4m3fn", "float8_e8m0fnu", "complex32", "complex128"],
)
def test_torch_in_gives_torch_out_bit_for_bit(client, torch, name):
    dtype = getattr(torch, name)
    bits = torch.randint(2 if name == "bool" else 256, (3, 5, dtype.itemsize), dtype=torch.uint8)
    result = client.convert_layout(bits.view(dtype)[..., 0], "OI", "IO")
    assert result.dtype == dtype and result.is_contiguous()
    assert torch.equal(result[..., None].view(torch.uint8), bits.transpose(0, 1))


def test_torch_results_are_detached_with_lazy_bits_resolved(client, torch):
    z = torch.randn(2, 3, dtype=torch.complex64, requires_grad=True)
    for lazy in (z.conj(), z.conj().imag):
        result = client.relayout(lazy)
        assert torch.equal(result, lazy) and not (result.requires_grad or result.is_conj() or result.is_neg())


def test_a_torch_out_is_written_and_returned(client, torch):
    out = torch.zeros(3, 2, dtype=torch.bfloat16).T
    assert client.relayout(iota((2, 3), ml_dtypes.bfloat16), out=out) is out
    assert out.tolist() == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize("labelled", [False, True])
def test_autograd_notices_a_write_to_out(client, torch, labelled):
    weight, saved = torch.ones(2, 3, requires_grad=True), torch.ones(2, 3)
    loss = (weight * saved).sum()
    client.convert_layout(iota((3, 2), "float32"), "IO", "OI", out=Tensor(saved) if labelled else saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_inference_tensor_serves_as_out(embedded, torch):
    with torch.inference_mode():
        out = torch.zeros(3)
    assert embedded.relayout(iota((3,), "float32"), out=out).tolist() == [0, 1, 2]


def test_an_mlx_bfloat16_array_is_read(embedded):
    mlx = pytest.importorskip("mlx.core")
    tensor, expected = mlx.arange(6).reshape(2, 3).astype(mlx.bfloat16), iota((2, 3), ml_dtypes.bfloat16)
    assert same_bits(embedded.convert_layout(tensor, "OI", "IO"), expected.T)
    assert same_bits(embedded.relayout(tensor.T[::2]), expected.T[::2])
    assert same_bits(embedded.split(embedded.pack({"w": tensor[1, 2]}))["w"], expected[1, 2, ...])


def test_quantized_torch_tensors_keep_their_meaning(client, torch):
    with warnings.catch_warnings(action="ignore"):
        real = torch.randn(3, 5)
        whole = torch.quantize_per_tensor(real, 0.1, 9, torch.quint8)
        by_row = torch.quantize_per_channel(real, torch.tensor([0.1, 0.2, 0.3]), torch.arange(3), 0, torch.qint8)
        for quantized in (whole, by_row):
            assert torch.equal(client.convert_layout(quantized, "OI", "IO").dequantize(), quantized.dequantize().T)
            assert torch.equal(client.split(client.pack({"w": quantized}))["w"], quantized)
        assert not client.convert_layout(by_row, "OI", "OI8i").dequantize()[..., 5:].any()
        blocked = client.convert_layout(by_row, "OI", "OI8o")
    assert isinstance(blocked, Tensor) and blocked.quantization.zero_point.tolist() == [0, 1, 2]


def test_what_is_no_dense_tensor_on_the_cpu_is_refused(embedded, torch):
    for reason, value in [
        ("UNSUPPORTED_DTYPE", np.array(["a"])),
        ("UNSUPPORTED_DTYPE", np.array([None])),
        ("UNSUPPORTED_DTYPE", np.zeros(2, "i4,i4")),
        ("NOT_A_TENSOR", "text"),
        ("NOT_A_TENSOR", None),
        ("NOT_A_TENSOR", torch.eye(2).to_sparse()),
        ("DEVICE_NOT_CPU", torch.empty(2, device="meta")),
        ("DEVICE_NOT_CPU", OnlyDlpack(iota((2,)), device=2)),
    ]:
        with refused(reason):
            embedded.relayout(value)


def test_an_out_that_could_only_be_copied_is_refused(embedded, torch):
    with refused("OUT_NOT_WRITABLE"):
        embedded.relayout(iota((2, 3)), out=OnlyArray())
    with refused("OUT_NOT_WRITABLE"):
        embedded.relayout(iota((2,), "complex64"), out=torch.zeros(2, dtype=torch.complex64).conj())


def test_pairs_of_4_bit_values_are_copied_but_keep_their_layout(client, torch):
    pairs = torch.arange(6, dtype=torch.uint8).reshape(2, 3).view(torch.float4_e2m1fn_x2)
    result = client.split(client.pack({"w": pairs}))["w"]
    assert result.dtype == pairs.dtype and torch.equal(result.view(torch.uint8), pairs.view(torch.uint8))
    with refused("PACKED_DATA"):
        client.convert_layout(pairs, "OI", "IO")


def test_a_broadcast_in_the_other_byte_order_is_not_written_out_first(client):
    row = np.arange(3, dtype=">f4")
    assert client.relayout(np.broadcast_to(row, (2, 3))).tolist() == [[0, 1, 2]] * 2
    assert client.relayout(row[1, ...]).tolist() == 1
    with refused("MEMORY_LIMIT_EXCEEDED"):
        client.relayout(np.broadcast_to(row, (1 << 44, 3)))


def test_a_tensor_around_another_keeps_the_labels_that_it_does_not_replace(embedded):
    inner = Tensor(iota((2, 1, 4)), "OI4i", "cpu:1", sizes={"I": 3})
    result = embedded.convert_layout(Tensor(inner, device="cpu:2"), None, "IO")
    assert (result.array.shape, str(result.device)) == ((3, 2), "cpu:2")
    with refused("DEVICE_NOT_CPU"):
        embedded.relayout(Tensor(Tensor(iota((2,)), device="cuda")))


def test_empty_takes_what_numpy_takes(embedded):
    assert embedded.empty(np.int64(4)).shape == (4,)
    with refused("INVALID_ARGUMENT", "dtype"):
        embedded.empty(4, "f4,,")
