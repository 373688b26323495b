"""The client plans by itself, so a dry run needs neither the engine nor a server."""

import json
import socket
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import restride
from tests.formats.models import iota

MODEL = {"fc.weight": iota(4, 3), "fc.bias": iota(4)}


@pytest.fixture
def source(tmp_path):
    safetensors.numpy.save_file(MODEL, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.fixture
def unreachable():
    """A loopback port that is held, so that nothing else can listen on it."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def shapes_of(manifest):
    return {entry.name: tuple(entry.shape) for entry in manifest.tensors}


def test_a_dry_run_contacts_no_server(unreachable, source, run_cli, tmp_path):
    flax = {"fc.weight": (3, 4), "fc.bias": (4,)}
    with restride.connect(unreachable, timeout=1) as client:
        assert shapes_of(client.convert(source, preset="flax", dry_run=True)) == flax
        for name in ("out", "out.safetensors", "out.pt"):
            assert shapes_of(client.prepare(source, tmp_path / name, preset="flax", dry_run=True)) == flax
        trained = {name: np.ascontiguousarray(array.T) for name, array in MODEL.items()}
        back = client.convert(trained, preset="flax", reverse=True, like=source, dry_run=True)
        assert shapes_of(back) == {"fc.weight": (4, 3), "fc.bias": (4,)}
    outcome = run_cli("prepare", source, "--preset", "flax", "--dry-run", "--server", unreachable)
    assert outcome.exit_code == 0 and "(3, 4)" in outcome.stdout
    assert list(tmp_path.iterdir()) == [source]


WITHOUT_ENGINE = """
import json, sys
sys.modules["restride_server"] = None
import restride
from restride.cli.app import run

for call, arguments in (restride.convert, []), (restride.prepare, ["out"]):
    manifest = call("model.safetensors", *arguments, preset="flax", dry_run=True)
    try:
        call("model.safetensors", *arguments, preset="flax")
    except restride.Error as error:
        print(json.dumps([{entry.name: entry.shape[:] for entry in manifest.tensors}, error.reason]))
assert "grpc" not in sys.modules
run()
"""


def test_a_dry_run_needs_no_engine_and_a_real_one_says_that_it_does(source, tmp_path):
    command = [sys.executable, "-c", WITHOUT_ENGINE, "prepare", source, "out", "--preset", "flax", "--dry-run"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    converted, prepared, shown = run.stdout.split("\n", 2)
    expected = [{"fc.weight": [3, 4], "fc.bias": [4]}, "ENGINE_NOT_INSTALLED"]
    assert [json.loads(converted), json.loads(prepared)] == [expected] * 2
    assert "fc.weight" in shown and "(3, 4)" in shown
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("options", "format"),
    [({}, "safetensors"), ({"format": "bundle"}, "bundle"), ({"alignment": 128}, "bundle")],
    ids=str,
)
def test_a_dry_run_with_no_output_plans_one_entry_per_name_unless_asked_for_buckets(source, options, format):
    assert restride.prepare(source, "", dry_run=True, **options).file.format == format
