"""The images that scripts/check-image.sh has built. `make image` runs both."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

import restride
from tests.deploy.dns import start_dns
from tests.deploy.proxy import SETTINGS, settings_on_loopback
from tests.rpc.invoking import pack_on
from tests.servers import free_ports, start_server, wait_until

IMAGE = "localhost/restride"


def buildah(*arguments):
    return subprocess.check_output(["buildah", *arguments], text=True).strip()


@pytest.fixture(scope="module")
def container():
    return buildah("from", "--pull-never", IMAGE)


@pytest.fixture(scope="module")
def root(container):
    return Path(buildah("mount", container))


def config_of(image):
    return json.loads(buildah("inspect", "--type", "image", image))["Docker"]["config"]


@pytest.fixture(scope="module")
def config():
    return config_of(IMAGE)


def program_under(pid):
    """The process that buildah runs, below its own."""
    if "buildah" not in Path(f"/proc/{pid}/cmdline").read_text():
        return pid
    children = [child for file in Path(f"/proc/{pid}/task").glob("*/children") for child in file.read_text().split()]
    return program_under(int(children[0]))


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
        pid = program_under(runner.pid)
        try:
            address = line.removeprefix("listening on ").strip()
            assert Path(f"/proc/{pid}").stat().st_uid == 10001
            source = np.arange(8 * 3 * 224 * 224, dtype=np.float32).reshape(8, 3, 224, 224)
            with restride.connect(address, shared_memory=False) as client:
                assert np.array_equal(client.convert_layout(source, "NCHW", "NHWC"), source.transpose(0, 2, 3, 1))
            # Presets are data files, which a wheel can lose. Only the Pack RPC reads the server's own.
            packed, _ = pack_on(address, {"conv.weight": source[:, :, :3, :3].copy()}, "flax", shared_memory=False)
            assert packed.manifest.tensors[0].shape == [3, 3, 3, 8]
            form, *health_check = config["Healthcheck"]["Test"]
            assert form == "CMD"
            assert subprocess.run(inside(address, health_check)).returncode == 0
        finally:
            os.kill(pid, signal.SIGTERM)
        assert runner.wait(30) == 0
    assert subprocess.run(inside(address, health_check)).returncode == 1
    assert subprocess.check_output(["find", root, "-xdev", "-uid", "10001", "-not", "-type", "d"]) == b""


def test_the_images_user_owns_the_folders_of_the_volumes_and_can_use_s3_and_gguf(container, compose):
    for volume in compose()["services"]["restride"]["volumes"]:
        buildah("run", container, "--", "test", "-O", volume["target"], "-a", "-w", volume["target"])
    buildah("run", container, "--", "python", "-c", "import botocore, gguf, obstore")


def test_nginx_passes_calls_as_a_user_who_is_not_root_writes_only_under_tmp_and_stops_on_its_signal(compose):
    container, config = buildah("from", "--pull-never", f"{IMAGE}-nginx"), config_of(f"{IMAGE}-nginx")
    root, (port, status_port) = Path(buildah("mount", container)), free_ports(2)
    inside = ["buildah", "run", container, "--"]
    assert subprocess.check_output([*inside, "cat", config["Entrypoint"][-1]], text=True) == SETTINGS.read_text()
    _, *health_check, _ = compose()["services"]["nginx"]["healthcheck"]["test"]
    health_check = [*inside, *health_check, f"http://127.0.0.1:{status_port}"]

    with start_server() as server, start_dns(["127.0.0.1"]) as resolver:
        settings = settings_on_loopback(port, status_port, resolver, server.address.rpartition(":")[2])
        (root / config["Entrypoint"][-1].lstrip("/")).write_text(settings)
        with subprocess.Popen([*inside, *config["Entrypoint"]], stdin=subprocess.DEVNULL) as runner:
            wait_until(lambda: subprocess.run(health_check).returncode == 0, 60)
            pid = program_under(runner.pid)
            try:
                assert Path(f"/proc/{pid}").stat().st_uid == 65534
                source = np.arange(8 * 3 * 224 * 224, dtype=np.float32).reshape(8, 3, 224, 224)
                with restride.connect(f"127.0.0.1:{port}", shared_memory=False, timeout=60) as client:
                    assert np.array_equal(client.convert_layout(source, "NCHW", "NHWC"), source.transpose(0, 2, 3, 1))
            finally:
                os.kill(pid, signal.Signals[config["StopSignal"]])
            assert runner.wait(30) == 0
    assert subprocess.run(health_check).returncode == 1
    written = subprocess.check_output(["find", root, "-xdev", "-uid", "65534"], text=True).splitlines()
    assert written and all(Path(path).is_relative_to(root / "tmp") for path in written)
