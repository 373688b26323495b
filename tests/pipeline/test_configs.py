"""`config=` as a model's folder."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import restride
from tests.formats.test_hub import mock_hub as mock_hub
from tests.refusals import refused

TENSORS = {"model.layers.0.mlp.up_proj.weight": np.ones((4, 128), np.float16)}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
CONFIG = {"model_type": "llama", "dtype": "bfloat16", "quantization_config": FP8, "head": "head.safetensors"}
PLAIN = {"model_type": "llama", "dtype": "float16", "head": "head.safetensors"}
SMALL = ("tokenizer.json", "tokenizer_config.json", "generation_config.json")
UNFIT = ("hf_quant_config.json", "adapter_config.json")
WEIGHTS = ("model.safetensors", "head.safetensors", "adapter_model.safetensors", "mm_projector.bin")


def folder_of(path, names, config=CONFIG):
    """Each small file says which folder it is from."""
    path.mkdir()
    (path / "config.json").write_text(json.dumps(config))
    for name in names:
        if name.endswith(".safetensors"):
            save_file(TENSORS if name == "model.safetensors" else {f"{name}.weight": np.ones(2)}, path / name)
        else:
            (path / name).write_text(json.dumps({"from": path.name}))
    return path


def origins(folder):
    names = (path for path in folder.iterdir() if path.name not in ("config.json", "model.safetensors"))
    return {path.name: json.loads(path.read_text())["from"] for path in names}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.fixture
def base(tmp_path):
    return folder_of(tmp_path / "base", SMALL + UNFIT + WEIGHTS)


@pytest.fixture(params=["prepare", "publish", "pull"])
def write(request, tmp_path):
    def call(source, output, config, **options):
        if request.param == "prepare":
            return restride.prepare(source, output, config=config, **options)
        with restride.connect(store=tmp_path / "store") as client:
            client.publish("m", source, config=config if request.param == "publish" else None)
            return client.pull("m", output, config=config if request.param == "pull" else None, **options)

    return call


def test_a_folder_gets_the_small_files_and_a_config_that_is_true_of_it(write, base, tmp_path):
    write(TENSORS, out := tmp_path / "out", base)
    assert (origins(out), config_of(out)) == (dict.fromkeys(SMALL, "base"), PLAIN)
    write(TENSORS, out, base, dtype="float32", quantize="int4")
    assert (config_of(out)["dtype"], config_of(out)["quantization_config"]["format"]) == ("float32", "pack-quantized")


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (["tokenizer.json"], {"tokenizer.json": "base"}),
        (["tokenizer_config.json"], {"vocab.json": "own", "added_tokens.json": "own"}),
        ([], {"vocab.json": "own", "added_tokens.json": "own"}),
    ],
)
def test_a_tokenizer_comes_whole_from_one_side(write, tmp_path, given, expected):
    own = folder_of(tmp_path / "own", ["model.safetensors", "vocab.json", "added_tokens.json", "LICENSE"], PLAIN)
    write(own, tmp_path / "out", folder_of(tmp_path / "base", given))
    assert origins(tmp_path / "out") == expected | {"LICENSE": "own"}


def test_quantization_entries_stay_only_with_codes_that_need_them(base, tmp_path):
    restride.prepare(TENSORS, tmp_path / "int4.safetensors", quantize="int4")
    restride.prepare(tmp_path / "int4.safetensors", tmp_path / "int4", config=base)
    assert config_of(tmp_path / "int4")["quantization_config"]["format"] == "pack-quantized"
    ml_dtypes = pytest.importorskip("ml_dtypes")
    codes = {"a.weight": np.ones((2, 2), ml_dtypes.float8_e4m3fn), "a.weight_scale_inv": np.ones((1, 1), np.float32)}
    restride.prepare(codes, tmp_path / "fp8", config=base)
    assert config_of(tmp_path / "fp8") == CONFIG and "hf_quant_config.json" in origins(tmp_path / "fp8")


def test_a_config_file_brings_nothing_else(base, tmp_path):
    restride.prepare(TENSORS, tmp_path / "out", config=base / "config.json")
    assert (origins(tmp_path / "out"), config_of(tmp_path / "out")) == ({}, CONFIG)


def test_no_output_replaces_the_folders_files(base, tmp_path):
    with restride.connect(store=tmp_path / "store") as client:
        client.publish("m", TENSORS)
        for output in base, base / "model.safetensors", base / "head.safetensors":
            with refused("OUTPUT_IS_SOURCE"):
                client.prepare(TENSORS, output, config=base)
            with refused("OUTPUT_IS_SOURCE"):
                client.pull("m", output, config=base)
    for _ in range(2):
        restride.prepare(TENSORS, base / "new.safetensors", config=base)


def test_no_weights_are_downloaded(mock_hub, base, tmp_path, run_cli):
    mock_hub.files.update({path.name: path.read_bytes() for path in base.iterdir()})
    restride.convert(TENSORS, config="hf:a/b")
    assert mock_hub.downloaded == {"config.json"}
    save_file(TENSORS, tmp_path / "in.safetensors")
    run_cli("prepare", tmp_path / "in.safetensors", tmp_path / "out", "--config", "hf:a/b")
    assert (origins(tmp_path / "out"), config_of(tmp_path / "out")) == (dict.fromkeys(SMALL, "base"), PLAIN)
    assert mock_hub.downloaded.isdisjoint(WEIGHTS)


def test_the_folder_may_lie_on_s3(s3, base, tmp_path):
    restride.prepare(TENSORS, out := tmp_path / "out", config=s3.upload(base))
    assert (origins(out), config_of(out)) == (dict.fromkeys(SMALL, "base"), PLAIN)
