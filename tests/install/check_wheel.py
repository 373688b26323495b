"""What must hold where the wheel is installed. `make check-wheel` makes such an environment."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import typer

import restride
import restride_server
from restride.cli.app import app

ROOT = Path(__file__).parents[2]
UV = [sys.executable, "-m", "uv", "--quiet"]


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
