import errno
import json
import os
import shutil

import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch

import restride
from tests.fillers.graphs import model as onnx_model
from tests.formats.models import assert_same, iota, read_raw, small_model, write_raw
from tests.refusals import failed, refused

FORMATS = pytest.mark.parametrize("format", ["bundle", "safetensors"])


@pytest.fixture
def source(tmp_path):
    safetensors.numpy.save_file(small_model(), tmp_path / "model.safetensors", metadata={"format": "pt", "é": "\n"})
    return tmp_path / "model.safetensors"


def for_flax():
    return small_model() | {"conv.weight": iota(4, 3, 2, 5).transpose(2, 3, 1, 0), "fc.weight": iota(6, 4).T}


def refusal(client, source, output, **options):
    """The error, once it is sure that the output's folder is as it was."""
    before = {path: path.read_bytes() for path in output.parent.iterdir() if path.is_file()}
    with pytest.raises(restride.Error) as caught:
        client.prepare(source, output, **options)
    assert {path: path.read_bytes() for path in output.parent.iterdir() if path.is_file()} == before
    return caught.value


@FORMATS
def test_a_model_is_changed_and_restored_byte_for_byte(client, source, tmp_path, format):
    client.prepare(source, tmp_path / "p.safetensors", preset="flax", format=format)
    client.restore(tmp_path / "p.safetensors", tmp_path / "r.safetensors")
    assert_same(restride.load(tmp_path / "p.safetensors"), for_flax())
    assert (tmp_path / "r.safetensors").read_bytes() == source.read_bytes()


def test_the_safetensors_format_needs_no_restride_and_keeps_the_metadata(embedded, source, tmp_path):
    embedded.prepare(source, tmp_path / "p.safetensors", preset="flax", format="safetensors")
    assert_same(safetensors.numpy.load_file(tmp_path / "p.safetensors"), for_flax())
    assert read_raw(tmp_path / "p.safetensors")[0]["__metadata__"]["format"] == "flax"


@FORMATS
def test_odd_padding_unaligned_data_and_header_order_survive(embedded, tmp_path, format):
    header = {
        "w ✓": {"shape": [2, 3], "dtype": "F32", "data_offsets": [3, 27]},
        "__metadata__": None,
        "empty": {"dtype": "F64", "shape": [0], "data_offsets": [3, 3]},
        "nibbles": {"dtype": "F4", "shape": [2, 3], "data_offsets": [0, 3]},
    }
    source = write_raw(tmp_path / "m", json.dumps(header, indent=1) + " \n ", b"abc" + iota(2, 3).tobytes())
    embedded.prepare(
        source, tmp_path / "p.safetensors", recipe={"rule": [{"match": "w*", "from": "OI", "to": "IO"}]}, format=format
    )
    embedded.restore(tmp_path / "p.safetensors", tmp_path / "r.safetensors")
    expected = {"w ✓": iota(2, 3).T, "empty": np.zeros(0), "nibbles": np.frombuffer(b"abc", np.uint8)}
    assert_same(restride.load(tmp_path / "p.safetensors"), expected)
    assert (tmp_path / "r.safetensors").read_bytes() == source.read_bytes()


@FORMATS
def test_a_file_with_no_tensors_goes_through(embedded, tmp_path, format):
    embedded.prepare(write_raw(tmp_path / "m", {}), tmp_path / "p.safetensors", format=format)
    embedded.restore(tmp_path / "p.safetensors", tmp_path / "r.safetensors")
    assert restride.load(tmp_path / "p.safetensors") == {}
    assert (tmp_path / "r.safetensors").read_bytes() == (tmp_path / "m").read_bytes()


def test_renames_flips_and_padding_are_undone(client, source, tmp_path):
    rules = [
        {"match": "conv.weight", "from": "OIHW", "to": "OIHW2i", "flip": ["W"], "rename": "conv.bias"},
        {"match": "conv.bias", "role": "other", "rename": "conv.weight"},
    ]
    client.prepare(source, tmp_path / "p.safetensors", recipe={"rule": rules})
    client.restore(tmp_path / "p.safetensors", tmp_path / "r.safetensors")
    padded = np.pad(iota(4, 3, 2, 5)[..., ::-1], [(0, 0), (0, 1), (0, 0), (0, 0)])
    blocked = padded.reshape(4, 2, 2, 2, 5).transpose(0, 1, 3, 4, 2)
    assert_same(
        restride.load(tmp_path / "p.safetensors"), small_model() | {"conv.bias": blocked, "conv.weight": iota(4)}
    )
    assert (tmp_path / "r.safetensors").read_bytes() == source.read_bytes()


@FORMATS
@pytest.mark.parametrize("second", ["flax", "mlx", None])
def test_a_preset_on_a_prepared_file_gives_the_tensors_that_it_gives_on_the_source(
    embedded, source, tmp_path, format, second
):
    (tmp_path / "config.json").write_text('{"model_type": "resnet"}')
    (away := tmp_path / "away").mkdir()
    embedded.prepare(source, away / "first.safetensors", preset="flax", format=format)
    manifest = embedded.prepare(away / "first.safetensors", away / "again.safetensors", preset=second)
    for_mlx = small_model() | {"conv.weight": iota(4, 3, 2, 5).transpose(0, 2, 3, 1)}
    assert_same(safetensors.numpy.load_file(away / "again.safetensors"), for_mlx if second == "mlx" else for_flax())
    assert read_raw(away / "again.safetensors")[0]["__metadata__"]["format"] == (second or "flax")
    assert json.loads(manifest.file.config_json) == {"model_type": "resnet"}


def test_a_safetensors_file_can_be_prepared_and_restored_in_place(embedded, source):
    original = source.read_bytes()
    embedded.prepare(source, source, preset="flax")
    assert_same(restride.load(source), for_flax())
    embedded.restore(source, source)
    assert source.read_bytes() == original


def test_restore_undoes_only_the_last_of_two_conversions(embedded, source):
    for preset in ("flax", "mlx"):
        embedded.prepare(source, source, preset=preset)
    embedded.restore(source, source)
    assert_same(safetensors.numpy.load_file(source), for_flax())
    assert read_raw(source)[0]["__metadata__"]["format"] == "flax"


def test_a_source_that_could_not_be_brought_back_is_never_replaced(embedded, tmp_path):
    torch.save({"epoch": 3, "model": {"w": torch.ones(2)}}, tmp_path / "m.pt")
    assert refusal(embedded, tmp_path, tmp_path / "m.pt").reason == "OUTPUT_IS_SOURCE"


def test_a_checkpoint_is_never_replaced_by_a_safetensors_file(embedded, source, tmp_path):
    torch.save({"w": torch.ones(2)}, tmp_path / "m.pt")
    assert refusal(embedded, source, tmp_path / "m.pt", format="safetensors").reason == "OUTPUT_HAS_OTHER_FORMAT"
    embedded.prepare(tmp_path / "m.pt", tmp_path / "p.safetensors")
    with refused("OUTPUT_HAS_OTHER_FORMAT", "m.pt"):
        embedded.restore(tmp_path / "p.safetensors", tmp_path / "m.pt", format="safetensors")
    assert torch.load(tmp_path / "m.pt")["w"].tolist() == [1, 1]


@FORMATS
def test_a_dry_run_gives_the_plan_and_writes_nothing(embedded, source, tmp_path, format):
    planned = embedded.prepare(source, tmp_path / "p.safetensors", preset="flax", format=format, dry_run=True)
    assert list(tmp_path.iterdir()) == [source]
    written = embedded.prepare(source, tmp_path / "p.safetensors", preset="flax", format=format)
    for message in (written.file, *written.tensors):
        message.ClearField("digest")
    assert planned == written


def test_buckets_end_at_the_size_asked_for(embedded, tmp_path):
    model = {f"w{index}": iota(64) + index for index in range(5)} | {"wide": iota(1000)}
    np.savez(tmp_path / "m.npz", **model)
    manifest = embedded.prepare(tmp_path / "m.npz", tmp_path / "p.safetensors", max_bucket_size=512)
    assert [bucket.size_bytes for bucket in manifest.buckets] == [512, 512, 256, 4000]
    assert_same(restride.load(tmp_path / "p.safetensors"), model)


@pytest.fixture
def sharded(tmp_path):
    (folder := tmp_path / "sharded").mkdir()
    homes = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(small_model())}
    for file in set(homes.values()):
        shard = {name: array for name, array in small_model().items() if homes[name] == file}
        safetensors.numpy.save_file(shard, folder / file, metadata={"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return folder


def test_shards_are_joined_and_restored_as_one_file(embedded, sharded, tmp_path):
    embedded.prepare(sharded, tmp_path / "p.safetensors", preset="flax")
    embedded.restore(tmp_path / "p.safetensors", tmp_path / "r.safetensors")
    assert_same(restride.load(tmp_path / "p.safetensors"), for_flax())
    assert_same(safetensors.numpy.load_file(tmp_path / "r.safetensors"), small_model())
    assert read_raw(tmp_path / "r.safetensors")[0]["__metadata__"]["format"] == "pt"
    assert refusal(embedded, sharded, sharded / "model-1.safetensors").reason == "OUTPUT_IS_SOURCE"


def test_a_missing_shard_or_tensor_is_named(embedded, sharded, tmp_path):
    shutil.copy(sharded / "model-0.safetensors", sharded / "model-1.safetensors")
    assert (
        "conv.bias in model-1.safetensors, which lacks it"
        in refusal(embedded, sharded, tmp_path / "p.safetensors").message
    )
    (sharded / "model-1.safetensors").unlink()
    error = refusal(embedded, sharded, tmp_path / "p.safetensors")
    assert error.reason == "MISSING_SHARD"
    assert "model-1.safetensors is missing" in error.message


@pytest.mark.parametrize("index", ["{", "[]", '{"weight_map": {"w": 1}}', '{"weight_map": {"w": "../w.safetensors"}}'])
def test_a_malformed_index_is_refused(embedded, sharded, tmp_path, index):
    (sharded / "model.safetensors.index.json").write_text(index)
    assert refusal(embedded, sharded, tmp_path / "p.safetensors").reason == "INVALID_FILE"


SAVERS = {
    "m.safetensors": lambda path: safetensors.numpy.save_file({"w": iota(500)}, path),
    "m.npy": lambda path: np.save(path, iota(500)),
    "m.npz": lambda path: np.savez(path, w=iota(500)),
    "m.pt": lambda path: torch.save({"w": torch.ones(500)}, path),
    "old.pt": lambda path: torch.save({"w": torch.ones(500)}, path, _use_new_zipfile_serialization=False),
}


@pytest.mark.parametrize("name", SAVERS)
def test_a_file_cut_anywhere_is_refused_by_name(embedded, tmp_path, name):
    SAVERS[name](tmp_path / name)
    content = (tmp_path / name).read_bytes()
    for length in (0, 1, 5, 9, 40, 200, len(content) // 2, len(content) - 1):
        (tmp_path / name).write_bytes(content[:length])
        error = refusal(embedded, tmp_path / name, tmp_path / "p.safetensors")
        assert f"{name}: " in error.message
        assert error.reason in ("TRUNCATED_FILE", "INVALID_FILE")


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "model.onnx"])
def test_a_git_lfs_pointer_is_recognised(embedded, tmp_path, name):
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 46807446\n")
    error = refusal(embedded, tmp_path, tmp_path / "p.safetensors")
    assert error.reason == "LFS_POINTER"
    assert name in error.message


def test_a_file_that_cannot_be_read_is_named(embedded, source, tmp_path, monkeypatch):
    def fail(*args, **kwargs):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr("mmap.mmap", fail)
    error = refusal(embedded, source, tmp_path / "p.safetensors")
    assert error.reason == "READ_FAILED"
    assert "model.safetensors" in error.message


def test_a_full_disk_leaves_the_old_output(embedded, source, tmp_path, monkeypatch):
    def fail(*args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    safetensors.numpy.save_file({"w": iota(2)}, tmp_path / "old.safetensors")
    monkeypatch.setattr(os, "pwritev", fail)
    message = refusal(embedded, source, tmp_path / "old.safetensors").message
    assert "old" in message
    assert "space" in message


def test_a_typo_in_a_recipe_names_the_recipe(embedded, source, tmp_path):
    (tmp_path / "mine.toml").write_text('[[rule]]\nmatch = "cnov.weight"\nrole = "other"\n')
    message = refusal(embedded, source, tmp_path / "p.safetensors", recipe=tmp_path / "mine.toml").message
    assert "mine.toml" in message
    assert "cnov.weight" in message


@pytest.mark.parametrize(("line", "named"), [('preset =\xa0"mlx"', "NO-BREAK SPACE"), ("preset = “mlx”", "QUOTATION")])
def test_a_pasted_character_that_looks_like_tomls_own_is_named(embedded, tmp_path, line, named):
    (tmp_path / "r.toml").write_text(f"# Größe\r\n{line}\r\n", encoding="utf-8")
    with refused("INVALID_RECIPE", "line 2", named):
        embedded.convert({"b": np.ones(2)}, recipe=tmp_path / "r.toml")


def test_an_unknown_format_is_refused(embedded, source, tmp_path):
    assert refusal(embedded, source, tmp_path / "p.safetensors", format="hdf5").reason == "UNKNOWN_FORMAT"


def test_the_name_that_safetensors_reserves_is_refused_in_that_format(embedded, tmp_path):
    np.savez(tmp_path / "m.npz", __metadata__=iota(2))
    assert (
        refusal(embedded, tmp_path / "m.npz", tmp_path / "p.safetensors", format="safetensors").reason
        == "RESERVED_NAME"
    )


def test_progress_rises_to_the_total_and_an_interrupt_leaves_nothing(embedded, tmp_path):
    np.savez(tmp_path / "m.npz", **{f"w{index}": np.zeros(5 << 20, np.uint8) for index in range(8)})
    reports = []
    embedded.prepare(tmp_path / "m.npz", tmp_path / "p.safetensors", progress=lambda *report: reports.append(report))
    assert len(reports) > 1
    assert reports == sorted(reports)
    assert reports[-1] == (40 << 20, 40 << 20)

    def interrupt(*report):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        embedded.prepare(tmp_path / "m.npz", tmp_path / "q.safetensors", progress=interrupt)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.npz", "p.safetensors"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_is_evidence_however_an_editor_saved_it(embedded, source, tmp_path, encoding):
    (tmp_path / "config.json").write_bytes('{\r\n"model_type": "é"}'.encode(encoding))
    assert (
        embedded.prepare(source, tmp_path / "p.safetensors", preset="flax").file.config_json
        == '{\r\n"model_type": "é"}'
    )


def test_a_name_that_is_no_unicode_is_refused(embedded, tmp_path):
    torch.save({"\ud800": torch.ones(1)}, tmp_path / "m.pt")
    assert refusal(embedded, tmp_path / "m.pt", tmp_path / "p.safetensors").reason == "INVALID_FILE"


def test_a_file_of_another_format_is_told_which_ones_are_read(embedded, tmp_path):
    (tmp_path / "m.gguf").write_bytes(b"GGUF\3" + bytes(100))
    assert "safetensors" in refusal(embedded, tmp_path / "m.gguf", tmp_path / "p.safetensors").message


def test_the_output_never_replaces_a_file_beside_the_model_that_it_is_read_from(embedded, tmp_path):
    graph = onnx.load_from_string(onnx_model("(float[2, 3] x) => (y) { y = MatMul(x, w) }", w=(3, 400)))
    onnx.save(graph, tmp_path / "onnx.bin", "protobuf", save_as_external_data=True, location="weights")
    (tmp_path / "a_init.pbtxt").write_text('op { type: "ConstantFill" output: "w" }')
    (tmp_path / "a_predict.pbtxt").write_text('op { type: "Relu" input: "w" output: "y" }')
    recipe = tmp_path / "recipe.toml"
    recipe.write_text('[[rule]]\nmatch = "w"\nrole = "other"')
    pairs = "onnx.bin weights", "a_predict.pbtxt a_init.pbtxt", "a_init.pbtxt a_predict.pbtxt", "onnx.bin recipe.toml"
    for source, output in map(str.split, pairs):
        error = refusal(embedded, tmp_path / source, tmp_path / output, recipe=recipe, format="safetensors")
        assert error.reason == "OUTPUT_IS_SOURCE"


def test_earlier_outputs_in_a_folder_do_not_hide_its_model(embedded, tmp_path):
    for step, name in enumerate(["flax.safetensors", "mlx.safetensors", "flax.safetensors"]):
        torch.save({"step": torch.tensor(step)}, tmp_path / "pytorch_model.bin")
        embedded.prepare(tmp_path, tmp_path / name)
        assert restride.load(tmp_path / name)["step"] == step
    (tmp_path / "pytorch_model.bin").unlink()
    (tmp_path / "mlx.safetensors").unlink()
    assert embedded.prepare(tmp_path, tmp_path / "again.safetensors").tensors[0].name == "step"


@pytest.mark.parametrize("path", [None, 3, b"model.safetensors", "a\0b", "\ud800", "folder/"], ids=ascii)
def test_what_is_no_path_of_a_file_is_refused(embedded, source, tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    assert refusal(embedded, path, tmp_path / "p.safetensors").reason in ("INVALID_SOURCE", "FILE_NOT_FOUND")
    embedded.prepare(source, "p.safetensors")
    for call in (embedded.prepare, embedded.restore):
        with pytest.raises(restride.Error) as caught:
            call("p.safetensors", path, format="safetensors")
        assert caught.value.reason == "CANNOT_WRITE"


def test_a_bad_index_is_named_once(embedded, tmp_path):
    index = tmp_path / "m.index.json"
    for text in ('{"weight_map":', json.dumps({"weight_map": {"w": "x" * 300}})):
        index.write_text(text)
        assert refusal(embedded, index, tmp_path / "p.safetensors").message.count("m.index.json") == 1


def test_a_tensor_that_no_memory_can_hold_is_refused(embedded, tmp_path):
    graph = onnx.load_from_string(onnx_model("(float[1] x) => (y) { y = Add(x, w) }"))
    values, indices = (onnx.numpy_helper.from_array(iota(1, dtype=dtype), "w") for dtype in (np.float32, np.int64))
    graph.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [1 << 23, 1 << 22]))
    onnx.save(graph, tmp_path / "m.onnx")
    assert refusal(embedded, tmp_path / "m.onnx", tmp_path / "p.safetensors").reason == "OUT_OF_MEMORY"
    with pytest.raises(restride.Error, match="w: reading it takes more memory"):
        embedded.fill_parameters(tmp_path / "m.onnx")


@pytest.mark.parametrize("name", ["out.safetensors", "out.pt", "out"])
def test_a_tensor_that_is_written_to_while_it_is_read_leaves_no_output(embedded, tmp_path, name):
    weight = torch.ones(4)
    with failed("SOURCE_CHANGED", "fc.weight"):
        embedded.prepare({"fc.weight": weight}, tmp_path / name, progress=lambda *_: weight.add_(1))
    assert list(tmp_path.iterdir()) == []


def test_a_tensor_that_is_written_to_once_the_output_exists_fails_nothing(embedded, tmp_path):
    weight, path = torch.ones(4), tmp_path / "out.safetensors"
    embedded.prepare({"w": weight}, path, progress=lambda *_: path.exists() and weight.add_(1))
    assert (weight.tolist(), restride.load(path)["w"].tolist()) == ([2] * 4, [1] * 4)
