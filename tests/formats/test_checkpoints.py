"""Checkpoints that torch saved from several processes, against the tensors that torch gathered."""

import json
import pickle
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

import restride
from tests.formats.ranks import LLAMA
from tests.refusals import refused

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

WAYS = ["dcp", "own_metadata", "safetensors", "verl"]


def save(folder, *arguments):
    command = [sys.executable, "-m", "tests.formats.ranks", folder, *arguments]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return folder


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    return save(tmp_path_factory.mktemp("ranks"))


@pytest.fixture
def copy_of(saved, tmp_path):
    return lambda name: Path(shutil.copytree(saved / name, tmp_path / "copy"))


def assert_same(found, expected):
    assert set(found) == set(expected)
    for name, tensor in expected.items():
        torch.testing.assert_close(found[name], tensor, rtol=0, atol=0, msg=name)


def change_metadata(folder, change):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("world", ["three", "four"])
def test_a_checkpoint_equals_the_gathered_model(embedded, saved, tmp_path, world, way):
    whole = torch.load(saved / f"{world}.pt")
    assert_same(embedded.convert(saved / world / way, framework="torch"), whole)
    embedded.prepare(saved / world / way, tmp_path / "p.safetensors")
    assert_same(load_file(tmp_path / "p.safetensors"), whole)


@pytest.mark.parametrize("source", ["three/dcp", "four/verl"])
def test_a_recipe_reads_the_chunks_where_they_lie(client, saved, source):
    whole = torch.load(saved / f"{source.partition('/')[0]}.pt")
    transposed = [name for name in ("columns", "transposed", "grid", "twice", "1.weight") if name in whole]
    rules = [
        {"match": "0.weight", "from": "OI", "shard": "O", "dtype": "float16"},
        {"match": ["0.bias", "1.bias"], "rename": "biases", "from": "O", "join": "O"},
        {"match": "2.weight", "scale": 2},
        *({"match": name, "from": "OI", "to": "IO"} for name in transposed),
    ]
    expected = whole | {name: whole[name].T for name in transposed}
    expected |= {"0.weight": whole["0.weight"][5:].half(), "2.weight": 2 * whole["2.weight"]}
    expected["biases"] = torch.cat([expected.pop("0.bias"), expected.pop("1.bias")])
    assert_same(client.convert(saved / source, recipe={"rule": rules}, shard=(1, 2), framework="torch"), expected)


@pytest.mark.parametrize("to", ["OI", "IO"])
def test_slabs_may_cut_across_chunks(embedded, saved, tmp_path, monkeypatch, to):
    monkeypatch.setattr("restride.pipeline.run._BATCH_BYTES", 5000)
    rule = {"match": "*_proj.weight", "from": "OI", "to": to}
    embedded.prepare(saved / "llama", tmp_path / "p.safetensors", recipe={"rule": [rule]})
    whole = torch.load(saved / "llama.pt")
    expected = {name: own.T if "_proj" in name and to == "IO" else own for name, own in whole.items()}
    assert_same(load_file(tmp_path / "p.safetensors"), expected)


def test_dtensors_that_share_their_memory_stay_tied(embedded, saved):
    assert [entry.tied_to for entry in embedded.prepare(saved / "tied", "", dry_run=True).tensors] == ["", "a", ""]


def test_a_strided_shard_may_be_several_rectangles(embedded, saved):
    assert_same(embedded.convert(saved / "strided", framework="torch"), torch.load(saved / "strided.pt"))


def test_one_command_makes_a_quantized_folder_that_transformers_loads(run_cli, saved, tmp_path):
    from transformers import AutoModelForCausalLM

    (config := tmp_path / "base").mkdir()
    (config / "config.json").write_text(json.dumps(LLAMA))
    (config / "tokenizer.json").write_text("{}")
    outcome = run_cli("prepare", saved / "llama", tmp_path / "out", "--config", config, "--quantize", "fp8-block")
    assert outcome.exit_code == 0, outcome.stderr
    assert load_file(tmp_path / "out/model.safetensors")["model.layers.0.mlp.up_proj.weight"].itemsize == 1
    assert (tmp_path / "out/tokenizer.json").exists()
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    loaded = model.state_dict()
    for name, weight in torch.load(saved / "llama.pt").items():
        torch.testing.assert_close(loaded[name].float(), weight, rtol=1 / 14, atol=1e-4)


@pytest.mark.parametrize("format", ["fp8-block", "int4"])
def test_codes_and_scales_are_decoded_from_chunks_that_are_not_aligned(embedded, saved, tmp_path, format):
    embedded.prepare(saved / "llama", tmp_path / "out", config=LLAMA, quantize=format)
    dcp.save(load_file(tmp_path / "out/model.safetensors"), checkpoint_id=tmp_path / "dcp")
    options = {"config": tmp_path / "out/config.json", "dequantize": True, "framework": "torch"}
    assert_same(embedded.convert(tmp_path / "dcp", **options), embedded.convert(tmp_path / "out", **options))


def test_the_optimizers_bytes_are_never_read(embedded, saved, copy_of):
    folder = copy_of("three/dcp")
    for index, place in pickle.loads((folder / ".metadata").read_bytes()).storage_data.items():
        if not index.fqn.startswith("model."):
            with (folder / place.relative_path).open("r+b") as file:
                file.seek(place.offset)
                file.write(b"\xff" * place.length)
    assert_same(embedded.convert(folder, framework="torch"), torch.load(saved / "three.pt"))
    assert embedded.prepare(folder, "", dry_run=True).file.left_out == ["optimizer", "step"]
    with refused("INVALID_FILE", ".distcp", "no chunk begins"):
        embedded.convert(folder, key="optimizer.state")


ONE, MATRIX = torch.ones(2), torch.ones(2, 2)
OPTIMIZER = {"state": {"w": {"exp_avg": MATRIX}}, "param_groups": [{"lr": 0.1}]}


@pytest.mark.parametrize(
    ("state", "key", "names"),
    [
        ({"model.w": ONE, "lm_head.weight": ONE}, None, ["model.w", "lm_head.weight"]),
        ({"model.w": ONE}, None, ["model.w"]),
        ({"model": {"model.w": ONE}, "optim": OPTIMIZER}, None, ["model.w"]),
        ({"app": {"model": {"w": ONE}, "optim": OPTIMIZER}}, None, ["w"]),
        ({"app": {"model": {"w": ONE}, "optim": OPTIMIZER}}, "app.model", ["w"]),
        ({"w": ONE, "optimizer": OPTIMIZER, "train_state": {"step": ONE[0]}}, None, ["w"]),
        ({"w": ONE, "optimizer_0": OPTIMIZER, "opt": OPTIMIZER}, None, ["w"]),
        ({"app": {"model": {"w": ONE}, "optim": OPTIMIZER}, "step": 3}, None, ["w"]),
        ({"app": {"w": ONE}, "head": {"w": ONE}}, None, ["app.w", "head.w"]),
        ({"model": {"w": ONE}, "ema": {"e": ONE}}, "ema", ["e"]),
        ({"model": {"w": ONE}, "optim": OPTIMIZER}, "", ["model.w", "optim.state.w.exp_avg"]),
    ],
)
def test_the_model_is_found_by_the_nesting_that_was_saved(embedded, tmp_path, state, key, names):
    dcp.save(state, checkpoint_id=tmp_path)
    assert list(embedded.convert(tmp_path, key=key)) == names


def test_every_call_takes_a_checkpoint_without_torch(saved, run_cli, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, restride.connect(store=tmp_path / "store") as client:
        patch.setitem(sys.modules, "torch", None)
        client.publish("m", saved / "four/dcp")
        client.pull("m", tmp_path / "p.safetensors")
        client.prepare(saved / "four.pt", tmp_path / "like.safetensors", like=saved / "four/verl")
        assert "0.weight" in run_cli("inspect", saved / "four/verl").stdout
    for name in ("p", "like"):
        assert_same(load_file(tmp_path / f"{name}.safetensors"), torch.load(saved / "four.pt"))


@pytest.mark.parametrize(("source", "beside"), [("three/verl", "huggingface"), ("three/verl", ""), ("three/dcp", "")])
def test_a_config_beside_the_checkpoint_goes_into_a_folder(embedded, copy_of, tmp_path, source, beside):
    (home := (folder := copy_of(source)) / beside).mkdir(exist_ok=True)
    (home / "config.json").write_text('{"model_type": "mine"}')
    (home / "tokenizer.json").write_text("{}")
    embedded.prepare(folder, tmp_path / "out")
    assert {"tokenizer.json", "model.safetensors"} < {file.name for file in (tmp_path / "out").iterdir()}
    assert json.loads((tmp_path / "out/config.json").read_text())["model_type"] == "mine"


@pytest.mark.parametrize(("way", "advice"), [("dcp", "name its .metadata"), ("verl", "move model.safetensors out")])
def test_a_model_beside_a_checkpoint_is_ambiguous_unless_restride_wrote_it(embedded, saved, copy_of, way, advice):
    folder, whole = copy_of(f"three/{way}"), torch.load(saved / "three.pt")
    embedded.prepare(folder, folder / "model.safetensors", dtype="float16")
    embedded.prepare(folder, out := folder.with_name("out"))
    assert_same(load_file(out / "model.safetensors"), whole)
    assert restride.load(folder)["0.weight"].dtype == "float16"
    save_file({"w": ONE}, folder / "model.safetensors")
    with refused("AMBIGUOUS_SOURCE", advice):
        embedded.convert(folder)
    assert list(embedded.convert(folder / "model.safetensors")) == ["w"]


def test_naming_the_metadata_reads_the_checkpoint_with_the_files_beside_it(embedded, saved, copy_of, tmp_path):
    save_file({"0.weight": ONE}, (folder := copy_of("three/dcp")) / "model.safetensors")
    for name in ("config.json", "tokenizer.json"):
        (folder / name).write_text('{"model_type": "mine"}')
    files = embedded.prepare(folder / ".metadata", tmp_path / "out").file.folder_files
    assert set(files) == {"config.json", "tokenizer.json", "model.safetensors"}
    assert_same(load_file(tmp_path / "out/model.safetensors"), torch.load(saved / "three.pt"))


def test_a_parent_folder_lists_its_checkpoints(embedded, s3, saved, tmp_path):
    for way, name in (("dcp", "step_9"), ("dcp", "step_10"), ("verl", "global_step_3/actor")):
        shutil.copytree(saved / "three" / way, tmp_path / "runs" / name)
    for source in (tmp_path / "runs", s3.upload(tmp_path / "runs")):
        with refused("NOT_A_MODEL", "step_10, step_9, global_step_3/actor"):
            embedded.convert(source)


def test_ranks_files_of_other_names_are_told_which_they_need(embedded, saved, tmp_path):
    for rank in range(3):
        shutil.copy(saved / f"three/verl/model_world_size_3_rank_{rank}.pt", tmp_path / f"rank{rank}.pt")
    for source, reason in ((tmp_path, "AMBIGUOUS_SOURCE"), (tmp_path / "rank0.pt", "UNSUPPORTED_TENSOR")):
        with refused(reason, "model_world_size_W_rank_R.pt"):
            embedded.convert(source)


def test_a_mistake_gets_advice(embedded, run_cli, tmp_path):
    dcp.save({"app": {"model": {"w": ONE}}}, checkpoint_id=(step := tmp_path / "step"))
    with refused("UNKNOWN_NAME", "app.model"):
        embedded.convert(step, key="model")
    with refused("FILE_NOT_FOUND", "hf:owner/name"):
        embedded.convert(step, config="Qwen/Qwen3-0.6B")
    with refused("UNSUPPORTED_TENSOR", "to_empty"):
        embedded.convert(step, into={"w": ONE.to("meta")})
    assert "no config.json" in run_cli("prepare", step, tmp_path / "out").stdout
    (step / "config.json").write_text('{"model_type": "mine"}')
    assert "no config.json" not in run_cli("prepare", step, tmp_path / "out").stdout


def test_another_programs_metadata_hides_no_model(embedded, tmp_path):
    torch.save({"w": ONE}, tmp_path / "weights.pt")
    (tmp_path / ".metadata").write_text("notes")
    assert list(embedded.convert(tmp_path)) == ["w"]


def test_no_output_replaces_a_ranks_file(embedded, copy_of):
    with refused("OUTPUT_IS_SOURCE"):
        embedded.prepare(folder := copy_of("three/verl"), folder / "model_world_size_3_rank_2.pt")


@pytest.mark.parametrize("way", WAYS)
def test_a_checkpoint_on_s3_gives_the_same(embedded, s3, saved, way):
    assert_same(embedded.convert(s3.upload(saved / "three" / way), framework="torch"), torch.load(saved / "three.pt"))


def test_a_shard_from_s3_reads_only_its_own_chunks(embedded, s3, s3_proxy, saved):
    url, rules = s3.upload(saved / "llama"), [{"match": "*_proj.weight", "from": "OI", "shard": "O"}]
    found = embedded.convert(url, recipe={"rule": rules}, shard=(0, 2), framework="torch")
    whole = torch.load(saved / "llama.pt")
    assert_same(found, {name: own.chunk(2)[0] if "_proj" in name else own for name, own in whole.items()})
    assert s3_proxy.read_bytes < 1.2 * sum(tensor.nbytes for tensor in found.values())


@pytest.mark.slow
def test_megatrons_stacked_layers_are_read_without_its_optimizer(embedded, tmp_path):
    whole = torch.load(save(tmp_path, "megatron") / "megatron.pt")
    assert_same(embedded.convert(tmp_path / "megatron", framework="torch"), whole)
    rule = {"match": "decoder.layers.*", "rename": "layers.{L}.*", "unstack": "L"}
    layers = embedded.convert(tmp_path / "megatron", recipe={"rule": [rule]}, framework="torch")
    assert torch.equal(layers["layers.2.mlp.linear_fc2.weight"], whole["decoder.layers.mlp.linear_fc2.weight"][2])


@pytest.mark.parametrize("file", ["dcp/__0_0.distcp", "own_metadata/__0.metadata", "verl/model_world_size_3_rank_0.pt"])
def test_one_ranks_file_is_refused(embedded, saved, file):
    with refused("PARTIAL_CHECKPOINT", "Name the whole folder"):
        embedded.convert(saved / "three" / file)


@pytest.mark.parametrize(
    ("way", "pattern", "reason", "words"),
    [
        ("dcp", "__1_0.distcp", "FILE_NOT_FOUND", "__1_0.distcp"),
        ("dcp", "__2_0.distcp", "FILE_NOT_FOUND", "of 3 ranks"),
        ("verl", "model*1.pt", "FILE_NOT_FOUND", "of 3 ranks"),
        ("dcp", ".metadata", "PARTIAL_CHECKPOINT", "no .metadata"),
        ("own_metadata", "__2.metadata", "FILE_NOT_FOUND", "__2.metadata"),
        ("own_metadata", "__0*", "FILE_NOT_FOUND", "__0.metadata"),
        ("own_metadata", "__2*", "MISSING_SHARD", "0.weight: a piece is missing"),
        ("verl", "model*0.pt", "FILE_NOT_FOUND", "rank_0.pt"),
        ("verl", "model*2.pt", "FILE_NOT_FOUND", "rank_2.pt"),
    ],
)
def test_a_missing_file_is_named(embedded, copy_of, way, pattern, reason, words):
    for file in (folder := copy_of(f"three/{way}")).glob(pattern):
        file.unlink()
    with refused(reason, words):
        embedded.convert(folder)


@pytest.mark.parametrize(
    ("file", "reason"),
    [
        ("dcp/__1_0.distcp", "TRUNCATED_FILE"),
        ("dcp/.metadata", "INVALID_FILE"),
        ("safetensors/__1_0.distcp", "TRUNCATED_FILE"),
        ("verl/model_world_size_3_rank_1.pt", "INVALID_FILE"),
    ],
)
def test_a_file_that_is_cut_is_named(embedded, copy_of, file, reason):
    path = copy_of("three") / file
    path.write_bytes(path.read_bytes()[:-30])
    with refused(reason, path.name, "truncated"):
        embedded.convert(path.parent)


def place(metadata, row):
    return metadata.storage_data[dcp.metadata.MetadataIndex("model.0.weight", (row, 0))]


def chunks(metadata):
    return metadata.state_dict_metadata["model.0.weight"].chunks


def swap_places(metadata):
    first, last = place(metadata, 0), place(metadata, 8)
    first.__dict__, last.__dict__ = last.__dict__, first.__dict__


@pytest.mark.parametrize(
    ("change", "reason", "words"),
    [
        (lambda it: chunks(it).pop(1), "MISSING_SHARD", "36 of the 60"),
        (lambda it: chunks(it).append(chunks(it)[1]), "INVALID_FILE", "in __1_0.distcp overlaps"),
        (lambda it: setattr(chunks(it)[0], "sizes", (5, 6)), "INVALID_FILE", "in __0_0.distcp overlaps"),
        (lambda it: setattr(chunks(it)[2], "sizes", (3, 6)), "INVALID_FILE", "in __2_0.distcp does not lie in"),
        (lambda it: setattr(chunks(it)[2], "offsets", (7, 0)), "MISSING_SHARD", "no file for its chunk at (7, 0)"),
        (lambda it: setattr(place(it, 4), "length", 750), "TRUNCATED_FILE", "__1_0.distcp: 0.weight: its chunk is cut"),
        (lambda it: vars(place(it, 4)).update(vars(place(it, 0))), "INVALID_FILE", "__0_0.distcp: the metadata gives"),
        (lambda it: setattr(place(it, 4), "relative_path", "../copy/__1_0.distcp"), "INVALID_FILE", "outside"),
        (lambda it: setattr(place(it, 4), "relative_path", "/__1_0.distcp"), "INVALID_FILE", "outside"),
        (lambda it: setattr(place(it, 4), "transform_descriptors", ["rot13/1"]), "INVALID_FILE", "transform rot13/1"),
        (swap_places, "INVALID_FILE", "__2_0.distcp: 0.weight: its chunk is float32 of shape (2, 6)"),
        (
            lambda it: setattr(own := it.state_dict_metadata["model.0.weight"], "properties", as_int32(own)),
            "INVALID_FILE",
            "the metadata says int32",
        ),
    ],
)
def test_metadata_that_disagrees_with_the_files_is_refused(embedded, copy_of, change, reason, words):
    change_metadata(folder := copy_of("three/dcp"), change)
    with refused(reason, str(folder), "0.weight", words):
        embedded.convert(folder)


def as_int32(entry):
    return replace(entry.properties, dtype=torch.int32)


def test_a_partial_placement_is_refused(embedded, saved):
    with refused("UNSUPPORTED_TENSOR", "rank_0.pt: w: it has the placement Partial"):
        embedded.convert(saved / "partial")


@pytest.mark.parametrize("source", ["unlike", "unlike_views", "unlike_dcp"])
def test_a_plain_tensor_that_differs_between_ranks_is_refused_unless_it_is_dropped(embedded, saved, source):
    with refused("REPLICAS_DIFFER", "own has other values in"):
        embedded.convert(saved / source)
    rest = embedded.convert(saved / source, recipe={"rule": [{"match": "own", "drop": True}]})
    assert rest.keys() == {"w", "norm.running_mean", "same"}
    assert rest["norm.running_mean"].tolist() == [1, 1]


def test_files_that_make_no_one_model_are_refused(embedded, copy_of):
    files = sorted((folder := copy_of("three/verl")).glob("model*"))
    shutil.copy(files[0], files[2])
    with refused("SHARDS_MISMATCH", "0.weight: model_world_size_3_rank_0.pt"):
        embedded.convert(folder)
    for file in files:
        torch.save({"w": MATRIX}, file)
    with refused("PARTIAL_CHECKPOINT", "no DTensors"):
        embedded.convert(folder)
    torch.save({"w": MATRIX}, folder / "model_world_size_2_rank_0.pt")
    with refused("AMBIGUOUS_SOURCE", "2 and 3 ranks"):
        embedded.convert(folder)


def test_nothing_that_the_metadata_names_runs(embedded, saved, copy_of, tmp_path):
    class Marker:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    change_metadata(folder := copy_of("three/dcp"), lambda metadata: setattr(metadata, "storage_meta", Marker()))
    assert_same(embedded.convert(folder, framework="torch"), torch.load(saved / "three.pt"))
    assert not (tmp_path / "ran").exists()
