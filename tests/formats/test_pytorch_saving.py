"""PyTorch files that Restride writes, as torch itself reads them."""

import re
import struct
import subprocess
import sys
import warnings
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch

import restride
from restride.pipeline import run as pipeline
from tests.formats.models import iota
from tests.refusals import refused

pytestmark = pytest.mark.filterwarnings("ignore:.*(quantize|TypedStorage|ComplexHalf)")

TRANSPOSE = {"rule": [{"match": "*w*", "from": "OI", "to": "IO"}]}
# Quantized dtypes have tests of their own. The rest of these are placeholders, with no operators in torch.
LEFT_OUT = re.compile(r"torch\.(q.*|bits.*|u?int[1-7])")
ALL_DTYPES = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
DTYPES = sorted((dtype for dtype in ALL_DTYPES if not LEFT_OUT.fullmatch(str(dtype))), key=str)


@pytest.fixture(params=["mmap", "read", "restride"])
def load(request, embedded):
    if request.param == "restride":
        return lambda path: embedded.convert(path, framework="torch")
    return lambda path: torch.load(path, weights_only=True, mmap=request.param == "mmap")


TORCH_ONLY = pytest.mark.parametrize("load", ["mmap", "read"], indirect=True)


def random_bits(shape, dtype):
    count, top = int(np.prod(shape)) * dtype.itemsize, 2 if dtype == torch.bool else 256
    data = torch.randint(top, [count], dtype=torch.uint8, generator=torch.Generator().manual_seed(count))
    return data.view(dtype).reshape(shape) if count else torch.empty(shape, dtype=dtype)


def bits_of(tensor):
    return tensor.reshape(-1).view(torch.uint8).tolist() if tensor.numel() else []


def assert_same_bits(found, expected):
    assert list(found) == list(expected)
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert found[name].is_contiguous() and not found[name].requires_grad, name
        assert bits_of(found[name]) == bits_of(tensor), name


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_keeps_its_bits_in_matrices_scalars_and_empty_tensors(embedded, tmp_path, load, dtype):
    shapes = {"none": (0,), "matrix": (3, 5), "no_rows": (0, 3), "scalar": (), "no_columns": (2, 0, 3), "one": (1, 1)}
    model = {name: random_bits(shape, dtype) for name, shape in shapes.items()}
    embedded.prepare(model, tmp_path / "m.pt")
    assert_same_bits(load(tmp_path / "m.pt"), model)


def test_the_float4_of_safetensors_becomes_torchs_pairs(embedded, tmp_path, load):
    model = {"w": random_bits((2, 3), torch.float4_e2m1fn_x2)}
    safetensors.torch.save_file(model, tmp_path / "m.safetensors")
    embedded.prepare(tmp_path / "m.safetensors", tmp_path / "m.pt")
    assert_same_bits(load(tmp_path / "m.pt"), model)


@TORCH_ONLY
@pytest.mark.parametrize("model", [{}, {"none": torch.zeros(0)}], ids=["no tensors", "no elements"])
def test_a_model_with_no_data_is_written(embedded, tmp_path, load, model):
    embedded.prepare(model, tmp_path / "m.pt")
    assert_same_bits(load(tmp_path / "m.pt"), model)


def test_any_name_and_more_tensors_than_a_pickles_short_memo_survive(embedded, tmp_path, load):
    names = ["é ✓", "line\nbreak", "a/b", "__metadata__", "x" * 300, *(f"layers.{index}" for index in range(300))]
    model = {name: torch.full([2], index) for index, name in enumerate(names)}
    embedded.prepare(model, tmp_path / "m.pt")
    assert_same_bits(load(tmp_path / "m.pt"), model)


def test_tied_tensors_are_stored_once_and_stay_tied_unless_one_changes(embedded, tmp_path, load):
    table = random_bits((40, 50), torch.float32)
    model = {"embed": table, "equal": table.clone(), "head": table, "w": table}
    embedded.prepare(model, tmp_path / "m.pt", recipe=TRANSPOSE)
    found = load(tmp_path / "m.pt")
    assert_same_bits(found, model | {"w": table.T})
    assert found["head"].data_ptr() == found["embed"].data_ptr()
    assert len({tensor.data_ptr() for tensor in found.values()}) == 3
    assert (tmp_path / "m.pt").stat().st_size < 4 * table.nbytes


def test_a_module_loads_the_file_and_computes_the_same(embedded, tmp_path):
    def network(seed):
        torch.manual_seed(seed)
        return torch.nn.Sequential(torch.nn.Conv1d(2, 3, 2), torch.nn.BatchNorm1d(3), torch.nn.Linear(4, 2)).eval()

    source, target, x = network(0), network(1), torch.rand(1, 2, 5)
    embedded.prepare(source, tmp_path / "m.pt")
    target.load_state_dict(torch.load(tmp_path / "m.pt", weights_only=True, mmap=True), assign=True)
    assert torch.equal(target(x), source(x))


REAL = torch.arange(12.0).reshape(3, 4) - 2


@TORCH_ONLY
@pytest.mark.parametrize("dtype", [torch.qint8, torch.quint8, torch.qint32], ids=str)
def test_a_tensor_that_is_quantized_as_a_whole_keeps_its_scale(embedded, tmp_path, load, dtype):
    weight = torch.quantize_per_tensor(REAL, 0.1, 30, dtype)
    embedded.prepare({"a.same": weight, "b.w": weight}, tmp_path / "m.pt", recipe=TRANSPOSE)
    for found, expected in zip(load(tmp_path / "m.pt").values(), (weight, weight.T), strict=True):
        assert (found.dtype, found.qscheme(), found.q_zero_point()) == (dtype, torch.per_tensor_affine, 30)
        assert torch.equal(found.int_repr(), expected.int_repr())
        assert torch.equal(found.dequantize(), expected.dequantize())


@TORCH_ONLY
@pytest.mark.parametrize("dtype", [torch.qint8, torch.quint8], ids=str)
@pytest.mark.parametrize("axis", [0, 1])
def test_the_scales_of_channels_follow_their_axis(embedded, tmp_path, load, dtype, axis):
    steps = torch.arange(REAL.shape[axis])
    weight = torch.quantize_per_channel(REAL, 0.125 * (steps + 1), 20 + steps, axis, dtype)
    embedded.prepare({"a.same": weight, "b.w": weight}, tmp_path / "m.pt", recipe=TRANSPOSE)
    same, moved = load(tmp_path / "m.pt").values()
    assert (same.dtype, same.q_per_channel_axis(), moved.q_per_channel_axis()) == (dtype, axis, 1 - axis)
    assert torch.equal(same.dequantize(), weight.dequantize())
    assert torch.equal(moved.dequantize(), weight.dequantize().T)
    assert torch.equal(moved.int_repr(), weight.int_repr().T)


def test_restride_reads_back_the_scales_that_it_wrote(embedded, tmp_path):
    rows = torch.quantize_per_channel(REAL, torch.tensor([0.5, 0.25, 1]), torch.tensor([1, 2, 3]), 0, torch.qint8)
    embedded.prepare({"rows": rows, "whole": torch.quantize_per_tensor(REAL, 0.5, 4, torch.quint8)}, tmp_path / "m.pt")
    embedded.prepare(tmp_path / "m.pt", tmp_path / "again.pt")
    assert (tmp_path / "again.pt").read_bytes() == (tmp_path / "m.pt").read_bytes()
    found = embedded.convert(tmp_path / "m.pt")["rows"]
    assert (list(found.quantization.scale), list(found.quantization.zero_point)) == ([0.5, 0.25, 1], [1, 2, 3])
    assert found.array.tolist() == rows.int_repr().tolist()


def test_every_storage_starts_on_a_multiple_of_64_bytes(embedded, tmp_path):
    model = {f"t{size}": torch.ones(size, dtype=torch.uint8) for size in range(130)}
    embedded.prepare(model, path := tmp_path / "m.pt")
    content = path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
        storages = [member for member in archive.infolist() if "/data/" in member.filename]
    assert len(storages) == len(model)
    for member in storages:
        name_bytes, extra_bytes = struct.unpack_from("<HH", content, member.header_offset + 26)
        assert (member.header_offset + 30 + name_bytes + extra_bytes) % 64 == 0
        assert member.compress_type == zipfile.ZIP_STORED
    assert all(tensor.data_ptr() % 64 == 0 for tensor in torch.load(path, weights_only=True, mmap=True).values())


@pytest.mark.parametrize("slab_bytes", [1, 100, 1000])
def test_tensors_that_are_cut_into_slabs_give_the_same_file(embedded, tmp_path, monkeypatch, slab_bytes):
    generator = torch.Generator().manual_seed(0)
    model = {
        name: torch.rand(shape, generator=generator)
        for name, shape in {"w1": (23, 17), "b": (401,), "w2": (5, 31)}.items()
    }
    embedded.prepare(model, tmp_path / "whole.pt", recipe=TRANSPOSE, dtype="bfloat16")
    monkeypatch.setattr(pipeline, "_LARGEST_SLAB_BYTES", slab_bytes)
    monkeypatch.setattr(pipeline, "_BATCH_BYTES", slab_bytes)
    reports = []
    embedded.prepare(
        model, tmp_path / "cut.pt", recipe=TRANSPOSE, dtype="bfloat16", progress=lambda *report: reports.append(report)
    )
    assert len(reports) > len(model)
    expected = {name: tensor.t().bfloat16() for name, tensor in model.items()}
    assert_same_bits(torch.load(tmp_path / "cut.pt", weights_only=True, mmap=True), expected)
    assert (tmp_path / "cut.pt").read_bytes() == (tmp_path / "whole.pt").read_bytes()


def test_writing_needs_no_torch(tmp_path):
    np.savez(tmp_path / "m.npz", **{"fc.weight": iota(2, 3)})
    program = (
        "import sys; sys.modules['torch'] = None; import restride\n"
        "for _ in range(2): restride.prepare('m.npz', 'm.pt', preset='flax', dtype='bfloat16')"
    )
    run = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    expected = {"fc.weight": torch.from_numpy(iota(2, 3)).T.bfloat16()}
    assert_same_bits(torch.load(tmp_path / "m.pt", weights_only=True, mmap=True), expected)


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize(
    ("tensor", "words"),
    [
        (np.zeros(2, ml_dtypes.float8_e3m4), "no dtype float8_e3m4"),
        (np.zeros(2, ml_dtypes.float6_e2m3fn), "no dtype float6_e2m3fn"),
        (restride.Tensor(np.zeros(2, np.int16), quantization=restride.Quantization(0.5, 0)), "tensors of int16"),
    ],
)
def test_what_torch_cannot_hold_is_refused_by_name(embedded, tmp_path, tensor, words, dry_run):
    with refused("UNSUPPORTED_DTYPE", "odd", words, "safetensors"):
        embedded.prepare({"fine": iota(2), "odd": tensor}, tmp_path / "m.pt", dry_run=dry_run)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("has_old", [False, True])
def test_a_failure_midway_leaves_the_old_file_and_nothing_else(embedded, tmp_path, monkeypatch, has_old):
    def interrupt(*report):
        raise KeyboardInterrupt

    monkeypatch.setattr(pipeline, "_LARGEST_SLAB_BYTES", 64)
    monkeypatch.setattr(pipeline, "_BATCH_BYTES", 64)
    if has_old:
        torch.save({"old": torch.ones(1)}, tmp_path / "m.pt")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    model = {"first": iota(200), "large": np.float32([*range(200), 1e6])}
    with warnings.catch_warnings(action="error"):
        with refused("CAST_OVERFLOW", "large"):
            embedded.prepare(model, tmp_path / "m.pt", dtype="float16")
        with pytest.raises(KeyboardInterrupt):
            embedded.prepare(model, tmp_path / "m.pt", progress=interrupt)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
