"""An output is what its name says, for `prepare`, `pull` and `restore` alike."""

import json
import os
import pickle
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

import restride
from tests.formats.models import assert_same, iota, read_raw
from tests.refusals import refused

MODEL = {"a": iota(4, 3), "b": iota(5) + 20}
UNWRITTEN = ["onnx", "npz", "npy", "ckpt", "h5", "keras", "msgpack", "pb", "pkl", "tflite", "json", "toml", "txt"]
WITH_BUCKETS = pytest.mark.parametrize("write", ["prepare", "pull"], indirect=True)


@pytest.fixture(scope="module")
def writers(tmp_path_factory):
    """Three calls that each write MODEL to the output that they are given."""
    folder = tmp_path_factory.mktemp("sources")
    safetensors.numpy.save_file(MODEL, source := folder / "model.safetensors")
    (folder / "config.json").write_text('{"model_type": "mine"}')
    with restride.connect(store=folder / "store", cache_dir=folder / "cache") as client:
        client.publish("model", source)
        recipe = {"rule": [{"match": "a", "from": "OI", "to": "IO"}]}
        client.prepare(source, folder / "prepared.safetensors", recipe=recipe)
        yield {
            "prepare": partial(client.prepare, source),
            "pull": partial(client.pull, "model"),
            "restore": partial(client.restore, folder / "prepared.safetensors"),
        }


@pytest.fixture(params=["prepare", "pull", "restore"])
def write(request, writers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return writers[request.param]


def format_of(name):
    """What other libraries find at this name, once it is sure that they find MODEL."""
    path = Path(name)
    if path.is_dir():
        assert format_of(path / "model.safetensors") == "safetensors"
        assert json.loads((path / "config.json").read_text()) == {"model_type": "mine"}
        return "folder"
    if zipfile.is_zipfile(path):
        tensors = torch.load(path, weights_only=True, mmap=True)
        assert_same({name: tensor.numpy() for name, tensor in tensors.items()}, MODEL)
        return "pytorch"
    entries = safetensors.numpy.load_file(path)
    is_bundle = "bucket.0" in entries
    assert_same(restride.load(path) if is_bundle else entries, MODEL)
    return "bundle" if is_bundle else "safetensors"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *((name, "safetensors") for name in ("m.safetensors", "m.sft", "m.st", "M.SAFETENSORS", "m.pt.safetensors")),
        *((name, "pytorch") for name in ("m.pt", "m.pth", "m.bin", "M.PT")),
        *((name, "folder") for name in ("out", "Qwen2.5-0.5B", "out/", "m.safetensors/", "m.onnx/")),
    ],
)
def test_the_name_chooses_the_format(write, name, expected):
    write(name)
    assert format_of(name) == expected
    assert os.listdir() == [name.rstrip("/")]


@pytest.mark.parametrize("suffix", UNWRITTEN)
def test_a_name_of_a_format_that_cannot_be_written_is_refused(write, suffix):
    with refused("OUTPUT_HAS_OTHER_FORMAT", f"m.{suffix}", ".safetensors"):
        write(f"m.{suffix}")
    assert not os.listdir()


@WITH_BUCKETS
@pytest.mark.parametrize("name", ["m.safetensors", "m.sft", "m.st"])
@pytest.mark.parametrize("options", [{"alignment": 256}, {"max_bucket_size": 64}], ids=str)
def test_an_option_of_buckets_makes_a_safetensors_file_a_bundle(write, name, options):
    write(name, **options)
    assert format_of(name) == "bundle"
    manifest = restride.verify(name)
    assert (manifest.alignment_bytes, len(manifest.buckets)) == ((256, 1) if "alignment" in options else (64, 2))


@WITH_BUCKETS
@pytest.mark.parametrize(
    ("name", "format", "expected"), [("m.pt", None, "pytorch"), ("m", None, "folder"), ("m.st", *["safetensors"] * 2)]
)
@pytest.mark.parametrize("options", [{"alignment": 256}, {"max_bucket_size": 64}], ids=str)
def test_an_option_of_buckets_is_ignored_aloud_by_any_other_format(write, name, format, expected, options):
    with pytest.warns(UserWarning, match="is ignored"):
        write(name, format=format, **options)
    assert format_of(name) == expected


@pytest.mark.parametrize("format", ["safetensors", "bundle", "pytorch", "folder"])
@pytest.mark.parametrize("name", ["out", "m.bin", "m.ckpt"])
def test_a_format_decides_where_the_name_does_not_bind(write, name, format):
    write(name, format=format)
    assert format_of(name) == format


@pytest.mark.parametrize("format", ["safetensors", "bundle", "folder"])
@pytest.mark.parametrize("name", ["m.pt", "m.pth", "m.gguf"])
def test_a_format_that_contradicts_the_name_is_refused(write, name, format):
    with refused("OUTPUT_HAS_OTHER_FORMAT", name):
        write(name, format=format)
    assert not os.listdir()


def test_only_a_folder_has_a_largest_file(write):
    for name in ("m.safetensors", "m.pt"):
        with refused("INVALID_ARGUMENT", "max_file_size"):
            write(name, max_file_size=50)
    write("out", max_file_size=50)
    shards = [safetensors.numpy.load_file(path) for path in Path("out").glob("*.safetensors")]
    assert len(shards) == 2
    assert_same(shards[0] | shards[1], MODEL)


def save_npz(path):
    with open(path, "wb") as file:
        np.savez(file, old=iota(2))


OLD_FILES = {
    "empty": (lambda path: Path(path).touch(), {"safetensors", "bundle", "pytorch"}),
    "safetensors": (partial(safetensors.numpy.save_file, {"old": iota(2)}), {"safetensors", "bundle"}),
    "bundle": (partial(restride.prepare, {"old": iota(2)}, format="bundle"), {"safetensors", "bundle"}),
    "pytorch": (partial(torch.save, {"old": torch.ones(2)}), {"pytorch"}),
    "old pytorch": (partial(torch.save, {"old": torch.ones(2)}, _use_new_zipfile_serialization=False), {"pytorch"}),
    "another zip": (save_npz, set()),
    "another pickle": (lambda path: Path(path).write_bytes(pickle.dumps({"old": 1}, 2)), set()),
    "text": (lambda path: Path(path).write_text("my notes"), set()),
}
"""How to make each file, and the formats that may replace it."""


@pytest.mark.parametrize("format", ["safetensors", "bundle", "pytorch"])
@pytest.mark.parametrize("old", OLD_FILES)
def test_a_file_is_replaced_only_by_one_of_its_own_format(write, old, format):
    save, replacers = OLD_FILES[old]
    save("pytorch_model.bin")
    before = Path("pytorch_model.bin").read_bytes()
    if format in replacers:
        write("pytorch_model.bin", format=format)
        assert format_of("pytorch_model.bin") == format
    else:
        with refused("OUTPUT_HAS_OTHER_FORMAT", "pytorch_model.bin"):
            write("pytorch_model.bin", format=format)
        assert Path("pytorch_model.bin").read_bytes() == before
    assert os.listdir() == ["pytorch_model.bin"]


@pytest.mark.parametrize(("name", "old"), [("m.bin", "safetensors"), ("m.pt", "text"), ("m.safetensors", "pytorch")])
def test_a_file_that_belies_its_name_is_not_replaced(write, name, old):
    OLD_FILES[old][0](name)
    before = Path(name).read_bytes()
    with refused("OUTPUT_HAS_OTHER_FORMAT", name):
        write(name)
    assert Path(name).read_bytes() == before


def test_a_file_and_a_folder_never_replace_each_other(write):
    write("file", format="safetensors")
    write("folder.safetensors/")
    for name in ("file", "folder.safetensors"):
        with refused("CANNOT_WRITE", name):
            write(name)
    assert (format_of("file"), format_of("folder.safetensors")) == ("safetensors", "folder")


def test_a_checkpoint_is_not_replaced_by_its_own_conversion(embedded, tmp_path):
    torch.save({"epoch": 3, "model": {"w": torch.ones(2)}}, path := tmp_path / "pytorch_model.bin")
    for source in (path, tmp_path):
        with refused("OUTPUT_IS_SOURCE"):
            embedded.prepare(source, path)
    assert torch.load(path)["epoch"] == 3


def test_the_commands_follow_the_name(run_cli, tmp_path):
    safetensors.numpy.save_file(MODEL, source := tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"model_type": "mine"}')
    prepared = tmp_path / "prepared.st"
    assert run_cli("prepare", source, prepared, "--format", "bundle").exit_code == 0
    assert "bucket.0" in read_raw(prepared)[0]
    for name, expected in ("m.safetensors", "safetensors"), ("m.pt", "pytorch"), ("m", "folder"):
        for command, given in ("prepare", source), ("restore", prepared):
            assert run_cli(command, given, tmp_path / f"{command}-{name}").exit_code == 0
            assert format_of(tmp_path / f"{command}-{name}") == expected
