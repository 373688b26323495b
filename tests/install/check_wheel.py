"""What must hold where the wheel is installed. `make check-wheel` makes such an environment."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import typer

import restride
import restride_server
from restride.cli.app import app
from tests.deploy.features import use_the_store
from tests.servers import start_server

ROOT = Path(__file__).parents[2]
UV = [sys.executable, "-m", "uv", "--quiet"]
LINEAR = "model.layers.0.mlp.down_proj.weight"


def run(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)


def test_the_code_comes_from_the_wheel_and_no_compiler_is_found():
    assert all(Path(package.__file__).is_relative_to(sys.prefix) for package in (restride, restride_server))
    assert not any(map(shutil.which, ["cc", "c++", "gcc", "g++", "clang", "cmake"]))


@pytest.mark.parametrize("package", ["client/restride", "server/restride_server"])
def test_the_wheel_has_every_file_but_the_native_sources(package):
    installed = Path(sysconfig.get_path("purelib"), Path(package).name)
    sources = [file.relative_to(ROOT / package) for file in (ROOT / package).rglob("*") if file.is_file()]
    wanted = [file for file in sources if file.suffix not in (".pyc", ".so") and "native" not in file.parts]
    assert wanted and [file for file in wanted if not (installed / file).is_file()] == []


def test_the_installed_command_prepares_and_restores_a_model(tmp_path):
    weight = np.arange(8 * 3 * 5 * 5, dtype=np.float32).reshape(8, 3, 5, 5)
    np.savez(tmp_path / "model.npz", **{"conv.weight": weight})
    for arguments in (
        "prepare model.npz flax.safetensors --preset flax",
        "inspect flax.safetensors",
        "restore flax.safetensors back.safetensors",
    ):
        result = run("restride", *arguments.split(), cwd=tmp_path)
        assert result.returncode == 0, result.stderr
    assert np.array_equal(restride.load(tmp_path / "flax.safetensors")["conv.weight"], weight.transpose(2, 3, 1, 0))
    assert np.array_equal(restride.load(tmp_path / "back.safetensors")["conv.weight"], weight)


def write_safetensors(path, tensors):
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, tensor in tensors.items():
        header[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": [end, end := end + tensor.nbytes]}
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + b"".join(tensor.tobytes() for tensor in tensors.values()))


def read_safetensors(path):
    dtypes = {"F32": np.float32, "BF16": ml_dtypes.bfloat16, "F8_E4M3": ml_dtypes.float8_e4m3fn}
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    return {
        name: np.frombuffer(data[start:][slice(*entry["data_offsets"])], dtypes[entry["dtype"]]).reshape(entry["shape"])
        for name, entry in json.loads(data[8:start]).items()
        if name != "__metadata__"
    }


@pytest.fixture
def prepare_folder(tmp_path, monkeypatch):
    """Runs the README's first job offline, on a small Llama. Gives its weight, and the output's tensors and config."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    weight = np.random.default_rng(0).standard_normal((128, 256), np.float32)
    (model := tmp_path / "model").mkdir()
    write_safetensors(model / "model.safetensors", {"model.embed_tokens.weight": weight.T.copy(), LINEAR: weight})
    (model / "config.json").write_text('{"model_type": "llama", "dtype": "float32", "tie_word_embeddings": true}')
    (model / "tokenizer.json").write_text('{"version": "1.0"}')

    def prepare(*flags):
        result = run("restride", "prepare", "model", "out", *flags, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        out = tmp_path / "out"
        assert (out / "tokenizer.json").read_text() == (model / "tokenizer.json").read_text()
        return weight, read_safetensors(out / "model.safetensors"), json.loads((out / "config.json").read_text())

    return prepare


def test_the_installed_command_casts_a_model_folder(prepare_folder):
    weight, tensors, config = prepare_folder("--dtype", "bfloat16")
    assert tensors[LINEAR].tobytes() == weight.astype(ml_dtypes.bfloat16).tobytes()
    assert config["dtype"] == "bfloat16"


def test_the_installed_command_quantizes_a_model_folder(prepare_folder):
    weight, tensors, config = prepare_folder("--quantize", "fp8-row")
    assert tensors[LINEAR].dtype == ml_dtypes.float8_e4m3fn
    decoded = tensors[LINEAR].astype(np.float32) * tensors[f"{LINEAR}_scale"]
    np.testing.assert_allclose(decoded, weight, rtol=2**-4, atol=1e-4)  # E4M3 has three bits of mantissa.
    assert config["quantization_config"]["quant_method"] == "compressed-tensors"


def test_the_installed_server_follows_a_trainer_quantizes_and_decodes_gguf(tmp_path):
    with (
        start_server("--store", tmp_path / "store", "--cache-dir", tmp_path / "cache") as server,
        restride.connect(server.address, shared_memory=False) as client,
    ):
        use_the_store(client, tmp_path)


@pytest.mark.parametrize("command", typer.main.get_command(app).commands)
def test_every_command_has_its_help(run_cli, command):
    outcome = run_cli(command, "--help")
    assert outcome.exit_code == 0 and "--help" in outcome.stdout


@pytest.fixture
def connect_with(tmp_path):
    """Installs these in turn in a new environment, which borrows this one's dependencies, and embeds the engine."""
    python = tmp_path / "venv/bin/python"
    subprocess.run([*UV, "venv", "--python", sys.executable, tmp_path / "venv"], check=True)
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    def connect(*sources):
        for source in sources:
            subprocess.run([*UV, "pip", "install", "--python", python, "--no-deps", source], check=True)
        return run(python, "-c", "import restride; restride.connect()")

    return connect


def test_a_client_of_the_same_version_does_no_harm(connect_with):
    result = connect_with(os.environ["RESTRIDE_TEST_WHEEL"], ROOT / "client")
    assert result.returncode == 0, result.stderr


def test_a_client_of_another_version_gives_advice_that_mends_the_installation(connect_with, tmp_path):
    other = shutil.copytree(ROOT / "client", tmp_path / "client")
    (other / "restride/version.py").write_text('__version__ = "0.0.1"\n')
    wheel = os.environ["RESTRIDE_TEST_WHEEL"]

    last_line = connect_with(wheel, other).stderr.splitlines()[-1]
    assert "both restride and restride-client" in last_line
    assert "pip uninstall --yes restride restride-client" in last_line

    subprocess.run([*UV, "pip", "uninstall", "--python", tmp_path / "venv", "restride", "restride-client"], check=True)
    result = connect_with(wheel)
    assert result.returncode == 0, result.stderr
