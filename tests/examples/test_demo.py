"""`make demo`, with and without a model."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

EXAMPLES = Path(__file__).parents[2] / "examples"


def output_of(script, *arguments, **options):
    result = subprocess.run([sys.executable, EXAMPLES / script, *arguments], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """Runs it where the libraries that `make demo` does not install fail to import. Gives its folder and its output."""
    scratch = tmp_path_factory.mktemp("demo")
    for library in ("torch", "transformers", "safetensors", "gguf"):
        (scratch / f"{library}.py").write_text("raise ImportError('the demo must not need this')")
    environment = os.environ | {"PYTHONPATH": str(scratch), "HF_HUB_OFFLINE": "1"}
    return scratch / "files", output_of("demo.py", scratch / "files", env=environment)


def test_the_demo_quantizes_converts_reverses_drafts_and_follows_a_trainer(demo):
    _, output = demo
    assert 'match = "*.down_proj.weight"' in output and "Version 4 " in output
    assert output.count("Checked: ") == 7


def test_the_quantized_model_of_the_demo_runs_in_transformers_like_its_source(demo):
    import torch
    from transformers import AutoModelForCausalLM

    folder, _ = demo
    logits = []
    for name in ("tiny", "tiny-fp8"):
        model, loading = AutoModelForCausalLM.from_pretrained(folder / name, output_loading_info=True)
        assert not any(loading.values()), loading
        logits.append(model(torch.arange(16)[None]).logits.float())
    assert 0 < (logits[1] - logits[0]).norm() / logits[0].norm() < 0.05


def test_a_model_of_your_own_comes_back_unchanged(tmp_path):
    save_file({"fc.weight": np.arange(6.0).reshape(2, 3), "fc.bias": np.ones(2)}, tmp_path / "model.safetensors")
    assert "byte for byte" in output_of("round_trip.py", tmp_path / "model.safetensors")


def test_a_model_of_another_format_comes_back_with_the_same_tensors(tmp_path):
    np.savez(tmp_path / "model.npz", **{"fc.weight": np.arange(6.0).reshape(2, 3), "fc.bias": np.ones(2)})
    assert "All 2 restored tensors" in output_of("round_trip.py", tmp_path / "model.npz")
