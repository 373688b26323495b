"""`make demo`, with and without a model."""

import subprocess
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

EXAMPLES = Path(__file__).parents[2] / "examples"


def output_of(script, *arguments):
    result = subprocess.run([sys.executable, EXAMPLES / script, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_demo_converts_reverses_publishes_and_fetches():
    output = output_of("demo.py")
    assert "blocks.*.qkv.weight (48, 64)" in output
    assert output.count("Checked with NumPy") == 2


def test_a_model_of_your_own_comes_back_unchanged(tmp_path):
    save_file({"fc.weight": np.arange(6.0).reshape(2, 3), "fc.bias": np.ones(2)}, tmp_path / "model.safetensors")
    assert "byte for byte" in output_of("round_trip.py", tmp_path / "model.safetensors")


def test_a_model_of_another_format_comes_back_with_the_same_tensors(tmp_path):
    np.savez(tmp_path / "model.npz", **{"fc.weight": np.arange(6.0).reshape(2, 3), "fc.bias": np.ones(2)})
    assert "All 2 restored tensors" in output_of("round_trip.py", tmp_path / "model.npz")
