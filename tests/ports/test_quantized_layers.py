"""GPTQ, AWQ and ModelOpt's formats, against libraries that encode and decode them on a CPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import restride
from tests.conftest import missing


@pytest.mark.slow
def test_layers_have_the_values_that_autoround_and_modelopt_give(tmp_path):
    packages, here, saved = Path(sys.prefix) / ".quantizers", Path(__file__).parent, tmp_path / "layers.pt"
    install = [sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable, "--no-deps", "--target"]
    installed = subprocess.run([*install, packages, "-r", here / "quantizers.txt"], capture_output=True, text=True)
    if installed.returncode:
        missing(f"cannot install AutoRound and ModelOpt: {installed.stderr}")
    command, environment = [sys.executable, here / "quantized_layers.py", saved], {"PYTHONPATH": str(packages)}
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    layers = torch.load(saved)
    assert len(layers) == 21
    for tensors, settings, values in layers:
        decoded = restride.convert(tensors, config={"quantization_config": settings}, dequantize=True, dtype="float32")
        assert list(decoded) == ["weight"]
        assert torch.equal(decoded["weight"], values), settings
