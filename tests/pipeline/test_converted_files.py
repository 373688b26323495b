"""A lone file that Restride wrote, as the source of the next conversion."""

import json
import zipfile

import numpy as np
import pytest
import safetensors.numpy
import torch

import restride
from restride.formats.safetensors.prepared import Prepared
from tests.refusals import refused

W = np.arange(16, dtype=np.float32).reshape(4, 4)
TRANSPOSE = {"rule": [{"match": "w", "from": "OI", "to": "IO"}]}
HALVES = {"rule": [{"match": "w", "from": "OI", "shard": "O"}]}
RENAME = {"rule": [{"match": "w", "rename": "v"}], "config": {"model_type": "new", "width": "{size}"}}

either_format = pytest.mark.parametrize("name", ["once.safetensors", "once.pt"])


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    safetensors.numpy.save_file({"w": W}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": "old", "size": 4}))
    return folder


@either_format
def test_a_preset_does_not_permute_it_again(tmp_path, name):
    model = torch.nn.Sequential(torch.nn.Conv2d(4, 4, 4))
    restride.prepare(model, tmp_path / name, preset="mlx")
    again = restride.convert(tmp_path / name, preset="mlx", framework="torch")
    assert torch.equal(again["0.weight"], model[0].weight.permute(0, 2, 3, 1))


@either_format
@pytest.mark.parametrize(
    ("options", "reason"),
    [({"recipe": TRANSPOSE}, "LAYOUT_MISMATCH"), ({"recipe": HALVES, "shard": (0, 2)}, "SHARDS_MISMATCH")],
)
def test_the_same_call_is_refused_on_it(tmp_path, name, options, reason):
    restride.prepare({"w": W}, tmp_path / name, **options)
    with refused(reason):
        restride.convert(tmp_path / name, **options)


@either_format
def test_it_carries_the_config_that_its_recipe_made(tmp_path, folder, name):
    restride.prepare(folder, tmp_path / name, recipe=RENAME)
    restride.prepare(tmp_path / name, tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text()) == {"model_type": "new", "width": 4}


@pytest.mark.parametrize("content", [b"[]", b"{", b"\xff"])
def test_a_damaged_manifest_in_a_pytorch_file_is_refused(tmp_path, content):
    torch.save({"w": torch.ones(2)}, tmp_path / "archive.pt")
    with zipfile.ZipFile(tmp_path / "archive.pt", "a") as archive:
        archive.writestr("archive/restride.json", content)
    with refused("DAMAGED_MANIFEST"):
        restride.convert(tmp_path / "archive.pt")


def test_each_restore_undoes_one_conversion_in_place(embedded, tmp_path):
    safetensors.numpy.save_file({"w": W}, file := tmp_path / "w.safetensors")
    stages = []
    for recipe in TRANSPOSE, {"rule": RENAME["rule"]}:
        stages.append(file.read_bytes())
        embedded.prepare(file, file, recipe=recipe)
    for stage in reversed(stages):
        embedded.restore(file, file)
        assert file.read_bytes() == stage


def test_a_converted_bundle_is_not_replaced_by_its_conversion(tmp_path):
    restride.prepare({"w": W}, file := tmp_path / "w.safetensors", recipe=TRANSPOSE, format="bundle")
    with refused("OUTPUT_IS_SOURCE"):
        restride.prepare(file, file, recipe={"rule": RENAME["rule"]})


def test_a_folders_weights_never_part_from_its_config(embedded, tmp_path, folder):
    with refused("OUTPUT_IS_SOURCE"):
        embedded.prepare(folder, folder / "model.safetensors", recipe=RENAME)
    embedded.prepare(folder, tmp_path / "out", recipe=RENAME)
    with refused("OUTPUT_IS_SOURCE"):
        embedded.restore(tmp_path / "out", tmp_path / "out/model.safetensors")


def test_a_stack_is_hashed_once_however_its_members_alternate(embedded, tmp_path, monkeypatch):
    monkeypatch.setattr("restride.pipeline.run._BATCH_PARTS", 1)
    model = {f"{expert}.{kind}": W + expert for expert in range(8) for kind in ("up", "down")}
    stack = {"match": "{E}.*", "rename": "*", "stack": "E", "from": "OI", "to": "EOI"}
    embedded.prepare(model, tmp_path / "stacked.safetensors", recipe={"rule": [stack]})
    hashed, digest_of = [], Prepared.digest_of
    monkeypatch.setattr(Prepared, "digest_of", lambda self, data: hashed.append(len(data)) or digest_of(self, data))
    embedded.restore(tmp_path / "stacked.safetensors", tmp_path / "back.pt")
    assert hashed == [8 * W.nbytes] * 2


def test_its_roles_survive_a_store(tmp_path):
    layer = torch.nn.ModuleDict({"x": torch.nn.Linear(3, 4, bias=False)})
    with restride.connect(store=tmp_path / "store", cache_dir=tmp_path / "cache") as client:
        client.prepare(layer, tmp_path / "flax", preset="flax")
        client.publish("flax", tmp_path / "flax")
        client.pull("flax", tmp_path / "pulled", dtype="float64")
        back = client.convert(tmp_path / "pulled", preset="mlx", framework="torch")
    assert torch.equal(back["x.weight"], layer["x"].weight.double())
