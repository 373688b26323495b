import argparse
import collections
import datetime
import enum
import os
import pathlib
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

import restride
from restride.formats.pytorch import nesting
from tests.refusals import refused


def weights():
    whole = torch.arange(24.0).reshape(4, 6)
    return {
        "embed.weight": whole,
        "head.weight": whole,
        "equal.weight": whole.clone(),
        "rows": whole[1:3],
        "columns": whole[:, ::2],
        "transposed": whole.T,
        "repeated": torch.arange(3).expand(2, 3),
        "half": torch.nn.Parameter(torch.arange(5).to(torch.bfloat16)),
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "count": torch.tensor(7),
        "none": torch.zeros(0),
        "also_none": torch.zeros(0),
    }


def assert_equal(found, expected):
    assert set(found) == set(expected)
    for name, tensor in expected.items():
        torch.testing.assert_close(found[name], tensor, rtol=0, atol=0)


@pytest.mark.parametrize("zipped", [True, False])
def test_views_come_back_as_indexed_and_only_true_ties_stay_tied(embedded, tmp_path, zipped):
    torch.save(weights(), tmp_path / "m.pt", _use_new_zipfile_serialization=zipped)
    manifest = embedded.prepare(tmp_path / "m.pt", tmp_path / "p.safetensors", format="bundle")
    embedded.restore(tmp_path / "p.safetensors", tmp_path / "r.safetensors")
    assert {entry.name: entry.tied_to for entry in manifest.tensors if entry.tied_to} == {"head.weight": "embed.weight"}
    assert_equal(safetensors.torch.load_file(tmp_path / "r.safetensors"), weights())
    for name in ("p.safetensors", "r.safetensors"):
        loaded = restride.load(tmp_path / name, framework="torch")
        assert_equal(loaded, weights())
        assert loaded["head.weight"].data_ptr() == loaded["embed.weight"].data_ptr()
        assert loaded["equal.weight"].data_ptr() != loaded["embed.weight"].data_ptr()


@pytest.mark.parametrize("format", ["bundle", "safetensors"])
def test_strided_and_tied_tensors_take_their_own_changes(client, tmp_path, format):
    torch.save(weights(), tmp_path / "m.pt")
    changed = ("head.weight", "columns", "transposed", "repeated")
    rules = [{"match": name, "from": "OI", "to": "IO"} for name in changed]
    client.prepare(tmp_path / "m.pt", tmp_path / "p.safetensors", recipe={"rule": rules}, format=format)
    client.restore(tmp_path / "p.safetensors", tmp_path / "r.safetensors")
    expected = {name: tensor.T if name in changed else tensor for name, tensor in weights().items()}
    assert_equal(restride.load(tmp_path / "p.safetensors", framework="torch"), expected)
    restored = restride.load(tmp_path / "r.safetensors", framework="torch")
    assert_equal(restored, weights())
    assert restored["head.weight"].data_ptr() == restored["embed.weight"].data_ptr()


@pytest.mark.parametrize("key", ["state_dict", "model"])
def test_a_training_checkpoint_gives_its_model_and_lists_the_rest(embedded, tmp_path, key):
    model = {"w": torch.ones(2), "block": {"b": torch.ones(3)}, "version": 2}
    torch.save({"epoch": 3, key: model, "optimizer": {"moments": [torch.ones(2)]}}, tmp_path / "last.ckpt")
    manifest = embedded.prepare(tmp_path / "last.ckpt", tmp_path / "p.safetensors")
    assert [entry.name for entry in manifest.tensors] == ["w", "block.b"]
    assert manifest.file.left_out == ["epoch", "optimizer", "version"]


@pytest.mark.filterwarnings("ignore")
def test_quantized_tensors_keep_their_scales_through_a_change(embedded, tmp_path):
    real = torch.arange(6.0).reshape(2, 3)
    per_row = torch.quantize_per_channel(real, torch.tensor([0.5, 0.25]), torch.tensor([1, 2]), 0, torch.qint8)
    torch.save({"rows": per_row, "whole": torch.quantize_per_tensor(real, 0.5, 3, torch.quint8)}, tmp_path / "m.pt")
    embedded.prepare(
        tmp_path / "m.pt", tmp_path / "p.safetensors", recipe={"rule": [{"match": "rows", "from": "OI", "to": "IO"}]}
    )
    embedded.restore(tmp_path / "p.safetensors", tmp_path / "r.safetensors")
    for name, values, axis in (("p.safetensors", per_row.int_repr().T, 1), ("r.safetensors", per_row.int_repr(), 0)):
        rows, whole = restride.load(tmp_path / name).values()
        np.testing.assert_array_equal(rows.array, values.numpy(), strict=True)
        assert (rows.layout.index(rows.quantization.axis) if rows.layout else rows.quantization.axis) == axis
        assert (list(rows.quantization.scale), list(rows.quantization.zero_point)) == ([0.5, 0.25], [1, 2])
        np.testing.assert_array_equal((whole.array - whole.quantization.zero_point) * whole.quantization.scale, real)


def holding_itself():
    checkpoint = {}
    checkpoint["self"] = checkpoint
    return checkpoint


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "reason", "words"),
    [
        (lambda: torch.nn.Linear(2, 2), "PICKLE_NEEDS_CODE", "Linear.*state_dict"),
        (lambda: {"model": torch.nn.Linear(2, 2), "optimizer": {"m": torch.ones(1)}}, "PICKLE_NEEDS_CODE", "Linear"),
        (lambda: {"w": torch.ones(1), "head": argparse.Namespace(w=torch.ones(1))}, "PICKLE_NEEDS_CODE", "Namespace"),
        (lambda: {"w": torch.ones(1), "heads": {np.int64(1): torch.ones(1)}}, "PICKLE_NEEDS_CODE", "scalar"),
        (lambda: {"w": torch.eye(2).to_sparse()}, "UNSUPPORTED_TENSOR", "w: it is sparse"),
        (lambda: {"epoch": 1}, "INVALID_FILE", "no tensors"),
        (lambda: {"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}, "DUPLICATE_NAME", "a.b"),
        (holding_itself, "LIMIT_EXCEEDED", "nests"),
    ],
)
def test_what_is_no_plain_set_of_weights_is_refused(embedded, tmp_path, make, reason, words):
    torch.save(make(), tmp_path / "m.pt")
    with pytest.raises(restride.Error, match=f"m.pt: .*{words}") as caught:
        embedded.prepare(tmp_path / "m.pt", tmp_path / "p.safetensors")
    assert caught.value.reason == reason


def test_a_checkpoint_is_read_without_torch(embedded, tmp_path, monkeypatch):
    torch.save(weights(), tmp_path / "m.pt")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch", None)
        embedded.prepare(tmp_path / "m.pt", tmp_path / "p.safetensors")
    assert_equal(restride.load(tmp_path / "p.safetensors", framework="torch"), weights())


@pytest.mark.parametrize("protocol", [0, 2, 4])
def test_a_pickle_never_runs_its_code(embedded, tmp_path, protocol):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "m.pt").write_bytes(pickle.dumps(Marker(), protocol))
    with pytest.raises(restride.Error) as caught:
        embedded.prepare(tmp_path / "m.pt", tmp_path / "p.safetensors")
    assert caught.value.reason == "PICKLE_NEEDS_CODE"
    assert [path.name for path in tmp_path.iterdir()] == ["m.pt"]


def test_a_checkpoint_that_was_zipped_again_gives_the_same_values(embedded, tmp_path):
    torch.save(weights(), tmp_path / "m.pt")
    with (
        zipfile.ZipFile(tmp_path / "m.pt") as old,
        zipfile.ZipFile(tmp_path / "z", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    embedded.prepare(tmp_path / "z", tmp_path / "p.safetensors")
    assert_equal(restride.load(tmp_path / "p.safetensors", framework="torch"), weights())


def test_a_list_that_a_checkpoint_holds_many_times_is_looked_through_once(embedded, tmp_path, monkeypatch):
    looks, holds_more = [], nesting._holds_more
    monkeypatch.setattr(nesting, "_holds_more", lambda value: looks.append(value) or holds_more(value))
    torch.save({"w": torch.ones(1), "history": [list(range(100))] * 100}, tmp_path / "m.pt")
    assert len(embedded.prepare(tmp_path / "m.pt", tmp_path / "p.safetensors").file.left_out) == 100
    assert len(looks) == 4


def test_a_small_checkpoint_cannot_spell_endless_names(embedded, tmp_path):
    key = ("a",)
    for _ in range(16):
        key = (key, key)
    torch.save({"w": torch.ones(1), key: 1}, tmp_path / "m.pt")
    assert len(embedded.prepare(tmp_path / "m.pt", tmp_path / "p.safetensors").file.left_out[0]) < 100
    torch.save({"w": torch.ones(1), "k" * 100_000: [[None] * 50] * 50}, tmp_path / "m.pt")
    with pytest.raises(restride.Error, match="characters in a checkpoint's names"):
        embedded.prepare(tmp_path / "m.pt", tmp_path / "p.safetensors")


class Schedule(enum.Enum):
    COSINE = 1


class Settings(dict):
    pass


def names_of(manifest):
    return [entry.name for entry in manifest.tensors]


@pytest.mark.parametrize("zipped", [True, False])
def test_objects_beside_the_weights_are_left_out_and_never_made(embedded, tmp_path, zipped):
    class Marker:
        def __reduce__(self):
            return pathlib.Path.touch, (tmp_path / "ran",)

    settings = Settings(depth=3)
    settings.note = "with attributes"
    extras = {
        "lr": np.float64(0.001),
        "random": np.random.RandomState(0).get_state(),
        "args": argparse.Namespace(out=pathlib.PurePosixPath("runs"), schedule=Schedule.COSINE),
        "saved": datetime.datetime(2026, 1, 1),
        "history": collections.defaultdict(list, loss=[np.float32(1)]),
        "window": collections.deque([1, 2, 3]),
        "settings": settings,
        "labels": {np.int64(0): "cat"},
        "teacher": torch.nn.Linear(2, 2) if zipped else argparse.Namespace(w=torch.ones(1)),
        "marker": Marker(),
    }
    torch.save({"model": weights(), **extras}, tmp_path / "m.pt", _use_new_zipfile_serialization=zipped)
    assert embedded.prepare(tmp_path / "m.pt", tmp_path / "p.safetensors").file.left_out == list(extras)
    assert_equal(restride.load(tmp_path / "p.safetensors", framework="torch"), weights())
    assert not (tmp_path / "ran").exists()
    assert "argparse.Namespace" not in str(torch.serialization.get_safe_globals())


def test_weights_in_a_subclass_of_dict_are_read(embedded, tmp_path):
    torch.save(Settings(w=torch.ones(2), lr=np.float64(1)), tmp_path / "m.pt")
    manifest = embedded.prepare(tmp_path / "m.pt", tmp_path / "p.safetensors")
    assert (names_of(manifest), manifest.file.left_out) == (["w"], ["lr"])


ONE = torch.ones(2)


@pytest.mark.parametrize(
    ("checkpoint", "key", "names", "left_out"),
    [
        ({"state_dict": {"w": ONE, "state_dict": {}}}, None, ["w"], ["state_dict"]),
        ({"state_dict": {}, "model": {"w": ONE}}, None, ["w"], ["state_dict"]),
        ({"model": {"depth": 3}, "net": {"w": ONE}}, None, ["net.w"], ["model.depth"]),
        ({"model": {"w": ONE}, "head.weight": ONE}, None, ["model.w", "head.weight"], []),
        ({"model": {"w": ONE}, "logit_scale": ONE[0]}, None, ["model.w", "logit_scale"], []),
        ({"model": {"w": ONE}, "best_acc1": ONE[0], "rng_state": ONE.byte()}, None, ["w"], ["best_acc1", "rng_state"]),
        ({"model": {"w": ONE}, "ema": {"e": ONE}}, "ema", ["e"], ["model"]),
        ({"model": {"w": ONE}, "ema": {"module": {"e": ONE}, "n": 1}}, "ema.module", ["e"], ["model", "ema.n"]),
        ({"state_dict": {"net.w": ONE, "ema.e": ONE}, "epoch": 1}, "ema", ["e"], ["epoch", "net.w"]),
        ({"model": {"w": ONE}, "head": {"h": ONE}}, "", ["model.w", "head.h"], []),
    ],
)
def test_the_model_is_found_under_its_key(embedded, tmp_path, checkpoint, key, names, left_out):
    torch.save(checkpoint, tmp_path / "m.pt")
    manifest = embedded.prepare(tmp_path / "m.pt", "", key=key, dry_run=True)
    assert (names_of(manifest), manifest.file.left_out) == (names, left_out)


def test_the_command_takes_a_key_and_lists_the_others(run_cli, tmp_path):
    torch.save({"model": {"w": ONE}, "ema": {"w": 2 * ONE}, "epoch": 1}, tmp_path / "m.pt")
    assert run_cli("prepare", tmp_path / "m.pt", tmp_path / "p.safetensors", "--key", "ema").exit_code == 0
    assert restride.load(tmp_path / "p.safetensors")["w"].tolist() == [2, 2]
    assert "model, epoch" in run_cli("inspect", tmp_path / "m.pt", "--key", "ema").stdout
    assert "have some: model, ema" in run_cli("inspect", tmp_path / "m.pt", "--key", "EMA").stderr
    assert "PyTorch checkpoint" in run_cli("inspect", tmp_path / "p.safetensors", "--key", "ema").stderr


@pytest.mark.parametrize("name", ["zero_pp_rank_0_mp_rank_00_model_states.pt", "model.safetensors"])
def test_a_zero_3_ranks_file_is_refused(embedded, tmp_path, name):
    module = {"fc.weight": torch.zeros(0), "fc.bias": torch.zeros(0), "norm.running_mean": torch.ones(4)}
    if name.endswith(".pt"):
        torch.save({"module": module, "param_shapes": [{"fc.weight": torch.Size([4, 4])}]}, tmp_path / name)
    else:
        safetensors.torch.save_file(module, tmp_path / name)
    with refused("PARTIAL_CHECKPOINT", "ZeRO-3", "zero_to_fp32.py"):
        embedded.prepare(tmp_path / name, tmp_path / "p.safetensors")


@pytest.mark.parametrize(
    "checkpoint",
    [
        {"module": {"fc.weight": torch.zeros(0), "mask": torch.ones(2, 2), "lora.weight": torch.ones(2, 2)}},
        {"optimizer_state_dict": {"zero_stage": 3, "fp32_flat_groups": [torch.ones(10)]}},
    ],
)
def test_what_deepspeed_saved_of_one_rank_is_refused_whatever_else_it_holds(embedded, tmp_path, checkpoint):
    torch.save(checkpoint | {"ds_version": "0.15.0"}, tmp_path / "m.pt")
    with refused("PARTIAL_CHECKPOINT", "zero_to_fp32.py"):
        embedded.prepare(tmp_path / "m.pt", tmp_path / "p.safetensors")


def test_a_few_placeholders_among_whole_weights_are_refused_unless_they_are_dropped(embedded, tmp_path):
    torch.save({"a.weight": torch.zeros(0), "b.weight": torch.ones(2, 2)}, tmp_path / "m.pt")
    with refused("PARTIAL_CHECKPOINT", "a.weight has the shape (0,)", "ZeRO-3"):
        embedded.prepare(tmp_path / "m.pt", tmp_path / "p.safetensors")
    recipe = {"rule": [{"match": "a.weight", "drop": True}]}
    assert list(embedded.convert(tmp_path / "m.pt", recipe=recipe)) == ["b.weight"]


DTENSORS = """
import sys, torch, torch.distributed
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
import restride

def attempt():
    try:
        restride.connect().prepare("m.pt", "p.safetensors")
    except restride.Error as error:
        print(error.reason, error)

torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
mesh = init_device_mesh("cpu", (1,))
torch.save({name: distribute_tensor(torch.rand(2, 2), mesh, [Shard(0)]) for name in "ab"}, "m.pt")
attempt()
torch.serialization.clear_safe_globals()  # As in a process that never imported DTensor.
attempt()
"""


def test_dtensors_are_refused_by_name(embedded, tmp_path):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else None
    run = subprocess.run(
        [sys.executable, "-c", DTENSORS], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    lines = run.stdout.splitlines()
    assert len(lines) == 2, run.stderr
    assert all(line.startswith("UNSUPPORTED_TENSOR") and "DTensor" in line and "full_state" in line for line in lines)


def test_float4_is_restored_as_f4(embedded, tmp_path):
    pairs = torch.arange(6, dtype=torch.uint8).reshape(2, 3)
    torch.save({"w": pairs.view(torch.float4_e2m1fn_x2)}, tmp_path / "m.pt")
    embedded.prepare(tmp_path / "m.pt", tmp_path / "p.safetensors")
    embedded.restore(tmp_path / "p.safetensors", tmp_path / "r.safetensors")
    with safetensors.safe_open(tmp_path / "r.safetensors", "pt") as file:
        assert (file.get_slice("w").get_dtype(), file.get_slice("w").get_shape()) == ("F4", [2, 6])
    for found in (
        safetensors.torch.load_file(tmp_path / "r.safetensors"),
        restride.load(tmp_path / "r.safetensors", framework="torch"),
    ):
        assert found["w"].dtype == torch.float4_e2m1fn_x2
        assert torch.equal(found["w"].view(torch.uint8), pairs)


def test_float4_that_version_0_1_wrote_as_bytes_still_opens():
    path = pathlib.Path(__file__).parents[1] / "compatibility/samples/v1/float4.safetensors"
    restride.verify(path)
    found = restride.load(path, framework="torch")["w"]
    assert (found.dtype, found.view(torch.uint8).tolist()) == (torch.float4_e2m1fn_x2, [[0, 1, 2], [3, 4, 5]])


@pytest.mark.filterwarnings("error")
def test_other_layers_beside_the_model_need_a_key_but_copies_of_it_do_not(embedded, tmp_path):
    layer = torch.nn.Linear(2, 3)
    model = {"fc.weight": layer.weight}
    state = {"ema": {"module.fc.weight": layer.weight}, "optimizer": torch.optim.Adam([layer.weight]).state_dict()}
    torch.save({"model": model, **state}, tmp_path / "m.pt")
    assert list(embedded.convert(tmp_path / "m.pt")) == ["fc.weight"]
    torch.save({"model": model, "head": layer.state_dict(), **state}, tmp_path / "m.pt")
    with refused("AMBIGUOUS_SOURCE", "others under head. ", "key="):
        embedded.convert(tmp_path / "m.pt")
    assert list(embedded.convert(tmp_path / "m.pt", key="model")) == ["fc.weight"]


def test_storages_may_be_numbered_as_litgpt_does(tmp_path):
    class Numbering(pickle.Pickler):
        def persistent_id(self, value):
            return ("storage", torch.FloatStorage, 7, "cpu", 3) if isinstance(value, torch.TypedStorage) else None

    values = torch.tensor([1.0, 2.0, 3.0])
    with zipfile.ZipFile(tmp_path / "model.pth", "w") as archive:
        with archive.open("model/data.pkl", "w") as file:
            Numbering(file, 2).dump({"w": values})
        archive.writestr("model/data/7", values.numpy().tobytes())
        archive.writestr("model/version", "3")
    assert torch.equal(torch.load(tmp_path / "model.pth")["w"], values)
    assert restride.convert(tmp_path / "model.pth")["w"].tolist() == [1, 2, 3]
