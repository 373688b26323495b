"""The image that scripts/check-image.sh has built. `make image` runs both."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

import restride

IMAGE = "localhost/restride"


def buildah(*arguments):
    return subprocess.check_output(["buildah", *arguments], text=True).strip()


@pytest.fixture(scope="module")
def container():
    return buildah("from", "--pull-never", IMAGE)


@pytest.fixture(scope="module")
def root(container):
    return Path(buildah("mount", container))


@pytest.fixture(scope="module")
def config():
    return json.loads(buildah("inspect", "--type", "image", IMAGE))["Docker"]["config"]


def innermost(pid):
    """The process that buildah runs, below its own."""
    children = [child for file in Path(f"/proc/{pid}/task").glob("*/children") for child in file.read_text().split()]
    return innermost(int(children[0])) if children else pid


def test_the_image_has_no_compiler_and_no_sources(root):
    tools = re.compile(r"(.*-)?(cc|c\+\+|gcc|g\+\+|clang|as|ld|make|cmake|pip3?)(-[0-9]+)?")
    programs = [*root.glob("usr/bin/*"), *root.glob("opt/*/bin/*")]
    assert root / "opt/restride/bin/restride" in programs
    assert [program.name for program in programs if tools.fullmatch(program.name)] == []
    assert not (root / "source").exists()


def test_the_server_answers_as_a_user_who_is_not_root_writes_nothing_and_stops_on_sigterm(container, root, config):
    def inside(address, command):
        return ["buildah", "run", "--env", f"RESTRIDE_LISTEN={address}", container, "--", *command]

    command = inside("127.0.0.1:0", config["Entrypoint"] + config["Cmd"])
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True) as runner:
        line = runner.stdout.readline()
        pid = innermost(runner.pid)
        try:
            address = line.removeprefix("listening on ").strip()
            assert Path(f"/proc/{pid}").stat().st_uid == 10001
            source = np.arange(8 * 3 * 224 * 224, dtype=np.float32).reshape(8, 3, 224, 224)
            with restride.connect(address, shared_memory=False) as client:
                assert np.array_equal(client.convert_layout(source, "NCHW", "NHWC"), source.transpose(0, 2, 3, 1))
                # Presets are data files, which a wheel can lose.
                assert client.pack({"conv.weight": source[:, :, :3, :3]}, preset="flax").buckets[0].size == 216
            form, *health_check = config["Healthcheck"]["Test"]
            assert form == "CMD"
            assert subprocess.run(inside(address, health_check)).returncode == 0
        finally:
            os.kill(pid, signal.SIGTERM)
        assert runner.wait(30) == 0
    assert subprocess.run(inside(address, health_check)).returncode == 1
    assert subprocess.check_output(["find", root, "-xdev", "-uid", "10001"]) == b""
