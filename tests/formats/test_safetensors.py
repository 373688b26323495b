import pytest
import safetensors.numpy
import safetensors.torch
import torch

import restride
from tests.formats.models import assert_same, small_model, write_raw

TORCH_DTYPES = "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64 complex64"
TORCH_DTYPES += " float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu"


def entry(dtype="U8", shape=(2,), offsets=(0, 2)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def test_reads_what_the_library_wrote(tmp_path):
    safetensors.numpy.save_file(small_model(), tmp_path / "m")
    assert_same(restride.load(tmp_path / "m"), small_model())


def test_every_dtype_of_the_library_is_read_and_written_under_its_own_name(embedded, tmp_path):
    ones = torch.ones(16, dtype=torch.uint8)
    tensors = {name: ones.clone().view(getattr(torch, name)) for name in TORCH_DTYPES.split()}
    safetensors.torch.save_file(tensors, tmp_path / "m")
    embedded.prepare(tmp_path / "m", tmp_path / "p.safetensors", format="safetensors")
    assert {name: array.dtype.name for name, array in restride.load(tmp_path / "m").items()} == {n: n for n in tensors}
    with (
        safetensors.safe_open(tmp_path / "m", "pt") as before,
        safetensors.safe_open(tmp_path / "p.safetensors", "pt") as after,
    ):
        for name in tensors:
            assert after.get_slice(name).get_dtype() == before.get_slice(name).get_dtype()


@pytest.mark.parametrize(
    ("header", "data_bytes", "reason", "words"),
    [
        ('{"a": ', 0, "INVALID_FILE", "malformed"),
        ("[1]", 0, "INVALID_FILE", "malformed"),
        ('{"\\ud800": {}}', 0, "INVALID_FILE", "malformed"),
        ({"__metadata__": {"epoch": 3}}, 0, "INVALID_FILE", "malformed"),
        ('{"a": {}, "a": {}}', 0, "INVALID_FILE", "names a twice"),
        ({"a": entry(shape=[-2])}, 2, "INVALID_FILE", "a: expected a dtype"),
        ({"a": entry(shape=[2.0])}, 2, "INVALID_FILE", "a: expected a dtype"),
        ({"a": entry(dtype="F31")}, 2, "UNSUPPORTED_DTYPE", "F31"),
        ({"a": entry(dtype="F32")}, 2, "INVALID_FILE", "takes 8 bytes"),
        ({"a": entry(offsets=(1, 3))}, 3, "INVALID_FILE", "starts at byte 1"),
        ({"a": entry(), "b": entry(offsets=(1, 3))}, 3, "INVALID_FILE", "b: its data starts"),
        ({"a": entry()}, 1, "TRUNCATED_FILE", "truncated"),
        ({"a": entry()}, 3, "INVALID_FILE", "its header describes"),
        ({"a": entry(shape=[1] * 40, offsets=(0, 1))}, 1, "LIMIT_EXCEEDED", "40 axes"),
        ({"a": entry(shape=[0, 2**70], offsets=(0, 0))}, 0, "LIMIT_EXCEEDED", "bytes in one buffer"),
    ],
)
def test_a_malformed_file_is_refused_by_name(tmp_path, header, data_bytes, reason, words):
    path = write_raw(tmp_path / "bad.safetensors", header, bytes(data_bytes))
    with pytest.raises(restride.Error, match=f"bad.safetensors: .*{words}") as caught:
        restride.load(path)
    assert caught.value.reason == reason


def test_a_header_past_the_limit_is_refused_unread(tmp_path):
    (tmp_path / "m").write_bytes((100_000_001).to_bytes(8, "little") + b"{}")
    with pytest.raises(restride.Error) as caught:
        restride.load(tmp_path / "m")
    assert caught.value.reason == "LIMIT_EXCEEDED"
