"""Tensors in memory that are not what they seem, through every call that takes one."""

import asyncio
import io
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import restride
from restride.arrays import gate
from restride.pipeline import memory, run, sinks
from tests.formats.models import assert_same, iota
from tests.refusals import refused

TRANSPOSE = {"rule": [{"match": "w", "from": "OI", "to": "IO"}]}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's mappings")


@pytest.fixture
def store(tmp_path):
    with restride.connect(store=tmp_path / "store", cache_dir=tmp_path / "cache") as client:
        yield client


class Wrapper(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise AssertionError(f"{function} must not run")


@cache
def start_lazy_device():
    pytest.importorskip("torch._lazy.ts_backend").init()


def lazy(tensor):
    start_lazy_device()
    return tensor.to("lazy")


def shrunk(size_bytes, view):
    flat = torch.ones(64)
    tensor = view(flat)
    flat.untyped_storage().resize_(size_bytes)
    return tensor


WITHOUT_DATA = {
    "wrapper": lambda: Wrapper(torch.ones(4, 4)),
    "fake": lambda: FakeTensorMode().from_tensor(torch.ones(4, 4)),
    "meta": lambda: torch.ones(4, 4, device="meta"),
    "lazy": lambda: lazy(torch.ones(4, 4)),
    "functional": lambda: torch._to_functional_tensor(torch.ones(4, 4)),
    "freed": lambda: shrunk(0, lambda flat: flat[:16].view(4, 4)),
    "freed at an offset": lambda: shrunk(0, lambda flat: flat[16:32].view(4, 4)),
    "shrunk": lambda: shrunk(128, lambda flat: flat.view(4, 16)[:, :4]),
}


@pytest.mark.parametrize("kind", WITHOUT_DATA)
def test_a_tensor_without_data_is_refused_by_name_in_every_call(store, tmp_path, kind):
    real, hollow = {"a": torch.ones(4, 4), "w": torch.ones(4, 4)}, {"a": torch.zeros(4, 4), "w": WITHOUT_DATA[kind]()}
    store.publish("model", real)
    for call in (
        lambda: store.convert(hollow),
        lambda: store.convert(hollow, into=real),
        lambda: store.convert(real, into=hollow),
        lambda: store.prepare(hollow, tmp_path / "out.safetensors"),
        lambda: store.publish("model", hollow, keep=1),
        lambda: store.fetch("model", into=hollow),
        lambda: store.split(store.pack(real), out=hollow),
    ):
        with refused("UNSUPPORTED_TENSOR", "w: "):
            call()
    for call in (
        lambda: store.pack(hollow),
        lambda: store.relayout(hollow["w"]),
        lambda: store.convert_layout(real["w"], "OI", "IO", out=hollow["w"]),
        lambda: store.pack_flat([hollow["w"]], [0, 16]),
    ):
        with refused("UNSUPPORTED_TENSOR" if hollow["w"].is_cpu else "DEVICE_NOT_CPU"):
            call()
    assert store.list_models() == {"model": [1]} and not (tmp_path / "out.safetensors").exists()
    assert real["a"].all() and not hollow["a"].any()


@pytest.mark.parametrize("kind", WITHOUT_DATA)
def test_tensors_without_data_describe_a_model_and_are_not_taken_for_ties(embedded, kind):
    like, model = {name: WITHOUT_DATA[kind]() for name in "ab"}, {"a": iota(4, 4), "b": -iota(4, 4)}
    assert_same(embedded.convert(model, like=like), model)
    assert_same(embedded.convert(model, like=like, reverse=True), model)
    assert not any(entry.tied_to for entry in embedded.convert(like, dry_run=True).tensors)
    with refused("TARGET_MISMATCH", "1 missing"):
        embedded.convert({"a": model["a"]}, like=like)


def test_a_view_as_a_dtype_that_numpy_lacks_is_not_tied_to_its_bytes(embedded):
    data = torch.arange(4, dtype=torch.uint8)
    results = embedded.convert({"a": data, "b": data.view(torch.float4_e2m1fn_x2)})
    assert [tensor.dtype for tensor in results.values()] == [torch.uint8, torch.float4_e2m1fn_x2]


def test_the_address_of_an_array_is_numpys():
    for array in iota(4, 4), iota(4, 4)[::-1, 1:], np.ma.array([1]), np.array(1):
        assert gate.address(array) == array.ctypes.data


def test_a_zero3_module_and_its_state_dict_never_replace_a_version(store):
    store.publish("model", module := nn.Linear(3, 2))
    for parameter in module.parameters():
        parameter.ds_shape = parameter.shape
    assert store.convert(module)["weight"].shape == (2, 3)
    module.weight.data = torch.empty(0)
    for call in (
        lambda: store.publish("model", module, keep=1),
        lambda: store.publish("model", module.state_dict(), keep=1),
        lambda: store.pack(module.state_dict()),
        lambda: store.fetch("model", into=module),
        lambda: store.relayout(module.weight),
    ):
        with refused("PARTIAL_CHECKPOINT", "ZeRO-3"):
            call()
    assert store.list_models() == {"model": [1]}


def compiled(module):
    return torch.compile(module, backend="eager")


def network(wrap=lambda module: module):
    return wrap(nn.ModuleDict({"block": wrap(nn.Sequential(nn.Linear(3, 2))), "module": wrap(nn.Linear(2, 4))}))


@pytest.mark.parametrize(
    "wrap", [compiled, nn.DataParallel, lambda module: compiled(nn.DataParallel(checkpoint_wrapper(compiled(module))))]
)
def test_wrappers_at_any_level_leave_the_models_own_names(embedded, wrap):
    plain, wrapped = network(), network(wrap)
    embedded.convert(plain, into=wrapped, like=wrapped)
    assert all(map(torch.equal, wrapped.parameters(), plain.parameters()))
    expected = {name: tensor.numpy().T for name, tensor in plain.state_dict().items()}
    assert_same(embedded.convert(wrapped, preset="flax", framework="numpy"), expected)


@pytest.mark.parametrize("state", [io.BytesIO(b"fp8"), b"fp8", None, 3])
def test_extra_state_that_is_no_tensor_is_left_out_and_listed(embedded, state):
    class Layer(nn.Linear):
        def get_extra_state(self):
            return state

    module = nn.Sequential(Layer(2, 2, bias=False))
    pack = embedded.pack(module.state_dict())
    for manifest in pack.manifest, *(embedded.convert(form, dry_run=True) for form in (module, module.state_dict())):
        assert [entry.name for entry in manifest.tensors] == ["0.weight"]
        assert manifest.file.left_out == ["0._extra_state"]
    other = nn.Sequential(Layer(2, 2, bias=False))
    embedded.split(embedded.pack(module.state_dict(), out=pack), out=other.state_dict())
    assert torch.equal(other[0].weight, module[0].weight)


def test_bytes_beside_torch_tensors_are_left_out_as_in_their_file(embedded, tmp_path):
    torch.save(state := {"w": torch.ones(2), "loader": b"state"}, path := tmp_path / "rank.pt")
    for form in state, path:
        assert embedded.convert(form, dry_run=True).file.left_out == ["loader"]


def test_a_jagged_tensor_is_refused(embedded):
    with refused("UNSUPPORTED_TENSOR", "w: "):
        embedded.convert({"w": torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)})


@pytest.fixture
def streams(monkeypatch):
    """The CPU stands in for a device, with a stream for each thread. Gives that, and what each copy ran under."""
    current, copies, copy = threading.local(), [], torch.Tensor.to

    @contextmanager
    def stream(chosen):
        before, current.stream = getattr(current, "stream", "default"), chosen
        yield
        current.stream = before

    def recorded(tensor, *args, **kwargs):
        copies.append((threading.get_ident(), torch.cpu.current_stream(), torch.is_inference_mode_enabled()))
        return copy(tensor, *args, **kwargs)

    for module in memory, sinks:
        monkeypatch.setattr(module, "is_on_device", torch.is_tensor)
    monkeypatch.setattr(run, "_BATCH_BYTES", 256)
    monkeypatch.setattr(torch.cpu, "current_stream", lambda device=None: getattr(current, "stream", "default"))
    monkeypatch.setattr(torch.cpu, "stream", stream)
    monkeypatch.setattr(torch.Tensor, "to", recorded)
    return stream, copies


def test_copies_in_other_threads_use_the_callers_stream_and_mode(embedded, streams):
    stream, copies = streams
    with stream("side"), torch.inference_mode():
        source, into = torch.rand(30, 40), torch.zeros(40, 30)
        embedded.convert({"w": source}, recipe=TRANSPOSE, into={"w": into})
    assert torch.equal(into, source.T)
    assert {copy[1:] for copy in copies} == {("side", True)}
    assert {copy[0] for copy in copies} - {threading.get_ident()}


@pytest.mark.parametrize("is_staged", [False, True])
def test_a_tensor_made_in_inference_mode_is_written_outside_it(embedded, request, is_staged):
    if is_staged:
        request.getfixturevalue("streams")
    with torch.inference_mode():
        into = torch.zeros(3, 2)
    embedded.convert({"w": iota(2, 3)}, recipe=TRANSPOSE, into={"w": into})
    assert into.tolist() == iota(2, 3).T.tolist()


def test_a_whole_call_in_another_thread_keeps_the_callers_mode():
    with ThreadPoolExecutor(1) as pool:
        with torch.inference_mode():
            assert pool.submit(gate.as_caller(torch.is_inference_mode_enabled)).result()
        assert not pool.submit(gate.as_caller(torch.is_inference_mode_enabled)).result()


@on_linux
@pytest.mark.parametrize("wrap", [lambda array: array, torch.from_numpy])
def test_into_may_be_a_second_mapping_of_a_source_in_memory_but_not_of_a_file(embedded, tmp_path, wrap):
    np.save(path := tmp_path / "w.npy", weight := iota(300, 300))
    into = {"w": wrap(np.load(path, mmap_mode="r+"))}
    with refused("OUTPUT_IS_SOURCE", "w.npy"):
        embedded.convert(path, recipe=TRANSPOSE, into=into)
    assert np.array_equal(np.load(path), weight)
    embedded.convert({"w": wrap(np.load(path, mmap_mode="c"))}, recipe=TRANSPOSE, into=into)
    assert np.array_equal(np.load(path), weight.T)


@on_linux
def test_out_may_be_a_second_mapping_of_the_input(embedded, tmp_path):
    np.save(path := tmp_path / "w.npy", weight := iota(320, 320))
    first, second = (np.load(path, mmap_mode="r+") for _ in range(2))
    embedded.convert_layout(first, "OI", "IO", out=second)
    assert np.array_equal(first, weight.T)
    pack = restride.Pack([second.reshape(-1)], embedded.pack({"w": weight}, recipe=TRANSPOSE).manifest)
    embedded.pack({"w": first}, out=pack)
    assert np.array_equal(first, weight)
    embedded.split(pack, out={"w": first})
    assert np.array_equal(first, weight.T)
    with refused("DESTINATION_OVERLAPS", "same bytes"):
        embedded.convert({"a": weight, "b": -weight}, into={"a": first, "b": second})


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("name", ["embed", "w"])
def test_a_tied_trainer_fills_a_worker_that_has_the_table_under_one_name(embedded, name, dtype):
    table, worker = iota(4, 4), {name: np.zeros((4, 4), dtype)}
    assert_same(embedded.convert({"embed": table, "w": table}, into=worker), {name: table.astype(dtype)})
    with refused("TARGET_MISMATCH", "1 left over"):
        embedded.convert({"embed": table, "w": table.copy()}, into=worker)
    with refused("TARGET_MISMATCH", "1 left over"):
        embedded.convert({"embed": table, "w": table}, recipe=TRANSPOSE, into=worker)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("name", ["embed", "w"])
def test_a_tied_version_fills_a_worker_that_has_the_table_under_one_name(store, name, dtype):
    store.publish("model", dict.fromkeys(("embed", "w"), table := iota(4, 4)))
    assert_same(store.fetch("model", into={name: np.zeros((4, 4), dtype)}), {name: table.astype(dtype)})


def test_an_async_call_runs_in_the_callers_inference_mode():
    async def converted():
        async with restride.connect_async() as client:
            with torch.inference_mode():
                return await client.relayout(torch.ones(2))

    assert asyncio.run(converted()).is_inference()


def test_tensors_that_were_handed_out_are_not_permuted_twice(store, tmp_path):
    model = {"w": iota(3, 3)}
    store.prepare(model, path := tmp_path / "once.safetensors", recipe=TRANSPOSE)
    store.publish("model", model)
    for once in (
        restride.load(path),
        restride.load(path, framework="torch"),
        store.convert(model, recipe=TRANSPOSE),
        store.fetch("model", recipe=TRANSPOSE),
        store.pack(model, recipe=TRANSPOSE).views(),
    ):
        for call in store.convert, store.pack:
            with refused("LAYOUT_MISMATCH", "its layout is IO"):
                call(once, recipe=TRANSPOSE)
        back = {"rule": [{"match": "w", "from": "IO", "to": "OI"}]}
        assert_same(store.convert(once, recipe=back, framework="numpy"), model)
        assert_same(store.convert(once, recipe=TRANSPOSE, reverse=True, like=model, framework="numpy"), model)
