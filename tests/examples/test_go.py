"""examples/go, generated from today's protos and built with the Go libraries that Debian packages."""

import os
import shutil
import subprocess
import zlib
from pathlib import Path

import numpy as np
import pytest

from tests.servers import start_server

ROOT = Path(__file__).parents[2]
DEBIAN_LIBRARIES = Path("/usr/share/gocode")

# With no cache, Go compiles its standard library and gRPC first.
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def example(program, tmp_path_factory):
    for plugin in ("protoc-gen-go", "protoc-gen-go-grpc"):
        program(plugin)
    workspace = tmp_path_factory.mktemp("go")
    folder = shutil.copytree(ROOT / "examples/go", workspace / "src/restride.example/client")
    shutil.copytree(ROOT / "protos", workspace / "src/protos")
    subprocess.run([program("buf"), "generate"], cwd=folder, check=True)
    settings = {"GO111MODULE": "off", "GOPATH": f"{workspace}:{DEBIAN_LIBRARIES}"}
    subprocess.run([program("go"), "build"], cwd=folder, env=os.environ | settings, check=True)
    assert not subprocess.check_output([program("gofmt"), "-l", *folder.glob("*.go")])
    return folder / "client"


@pytest.fixture(scope="module")
def address():
    with start_server(env={"RESTRIDE_TOKEN": "sesame"}) as server:
        yield server.address


def run(example, address, token):
    return subprocess.run(
        [example, "-server", address], env={"RESTRIDE_TOKEN": token}, capture_output=True, text=True, timeout=90
    )


def crc32(*shape):
    counting = np.arange(np.prod(shape), dtype="<f4").reshape(shape)
    return f"{zlib.crc32((np.moveaxis(counting, 1, -1) if len(shape) > 1 else counting).tobytes()):08x}"


def test_converts_a_device_changes_a_layout_and_streams_a_pack(example, address):
    result = run(example, address, "sesame")
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.splitlines() == [
        "device: paddle's gpu:1 is torch's cuda:1",
        "layout: NHWC [1 1 3 2] [0 3 1 4 2 5]",
        f"pack: conv1.weight [5 3 3 3] at 0, crc32 {crc32(5, 3, 3, 3)}",
        f"pack: conv1.bias [5] at 576, crc32 {crc32(5)}",
        f"pack: conv2.weight [512 3 3 512] at 640, crc32 {crc32(512, 512, 3, 3)}",
    ]


def test_shows_the_reason_of_a_failure(example, address):
    result = run(example, address, "wrong")
    assert result.returncode == 1
    assert result.stderr.startswith("UNAUTHENTICATED: ")
