"""`draft`, on what the converters of keras-hub, mlx-lm and LitGPT make. It must then do as they do to other weights."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import mlx_lm
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import restride
from tests.conftest import missing
from tests.ports.checkpoints import assert_equal, perturbed, randomized, read_weights, write_weights
from tests.ports.test_vit_keras_hub import VIT_BASE, run_keras_hub  # noqa: F401

pytestmark = pytest.mark.real_model
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def with_tokenizer(hub):
    def copy(weights, config, folder):
        folder.mkdir()
        write_weights(folder / "model.safetensors", weights)
        for file in config, hub(SMOLLM2, "tokenizer.json"), hub(SMOLLM2, "tokenizer_config.json"):
            shutil.copy(file, folder)
        return folder

    return copy


def assert_replaced(original, converted, other, other_converted):
    drafted = restride.draft(original, converted)
    print(drafted.text)
    assert drafted.unexplained == []
    made = restride.convert(other, recipe=drafted.recipe, config=original, framework="torch")
    assert_equal(made, restride.convert(other_converted, framework="torch"))


def test_keras_hub(download, run_keras_hub):  # noqa: F811
    [run] = run_keras_hub([download(VIT_BASE)])
    assert_replaced(run.original, run.variables, perturbed(read_weights(run.original)), run.trained_variables)


@pytest.mark.parametrize(
    ("model", "options"), [(SMOLLM2, {"dtype": "float16"}), ("mixtral", {}), ("mixtral", {"quantize": True})]
)
def test_mlx_lm(download, with_tokenizer, tmp_path, model, options):
    original = download(model) if model == SMOLLM2 else tmp_path / "mixtral"
    if model != SMOLLM2:
        sizes = {"vocab_size": 96, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2}
        config = AutoConfig.for_model(model, **sizes, num_attention_heads=4, num_key_value_heads=2, rope_theta=1e6)
        randomized(AutoModelForCausalLM.from_config(config)).to(torch.bfloat16).save_pretrained(original)
    paths = []
    for name, weights in ("original", read_weights(original)), ("other", perturbed(read_weights(original))):
        paths += [with_tokenizer(weights, original / "config.json", tmp_path / name), tmp_path / f"{name}-mlx"]
        mlx_lm.convert(str(paths[-2]), str(paths[-1]), **options)
    assert_replaced(*paths)


def test_litgpt(download, with_tokenizer, tmp_path):
    packages, original = Path(sys.prefix) / ".litgpt", download(SMOLLM2)
    install = [sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable, "--no-deps", "--target"]
    requirements = Path(__file__).parent / "litgpt.txt"
    if (run := subprocess.run([*install, packages, "-r", requirements], capture_output=True, text=True)).returncode:
        missing(f"cannot install LitGPT: {run.stderr}")
    folders = [
        with_tokenizer(weights, original / "config.json", tmp_path / name)
        for name, weights in (("original", read_weights(original)), ("other", perturbed(read_weights(original))))
    ]
    script = (
        "import pathlib, sys; from litgpt.scripts.convert_hf_checkpoint import convert_hf_checkpoint as convert\n"
        "for folder in sys.argv[1:]: convert(pathlib.Path(folder), model_name='SmolLM2-135M-Instruct')"
    )
    environment = os.environ | {"PYTHONPATH": str(packages)}
    run = subprocess.run([sys.executable, "-c", script, *folders], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert_replaced(
        original, folders[0] / "lit_model.pth", folders[1] / "model.safetensors", folders[1] / "lit_model.pth"
    )
