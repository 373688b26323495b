"""The fixtures that all tests share. Nothing here needs the engine until it is asked for."""

import contextlib
import io
import os
import shutil
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings

import restride
from restride.remote.protocol import memfd
from tests.s3 import environment_for, start_proxy, start_s3
from tests.servers import start_server

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

RUNNING = pytest.StashKey[pytest.Item]()
SLOW_FOLDERS = {"deploy", "examples", "fillers", "ports", "rpc", "store"}


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than the cores, because tests of servers spend much of their time waiting."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return cores + 1


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Workers take whole files in this order, so the quick ones at the end let them finish together."""
    items.sort(key=lambda item: item.path.parent.name not in SLOW_FOLDERS)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    item.config.stash[RUNNING] = item


def missing(reason):
    """Skips in a lone clone. CI must have everything."""
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def server():
    with start_server() as running:
        yield running


@pytest.fixture(scope="session")
def embedded():
    if find_spec("restride_server") is None:
        pytest.skip("only the client is installed")
    with restride.connect() as client:
        yield client


@pytest.fixture(scope="session", params=["embedded", "tcp", "shm"])
def client(request):
    """Runs a test embedded, over TCP and over shared memory."""
    if request.param == "embedded":
        yield request.getfixturevalue("embedded")
        return
    if request.param == "shm" and not memfd.SUPPORTED:
        pytest.skip("this system has no memfd")
    address = request.getfixturevalue("server").address
    with restride.connect(address, timeout=120, shared_memory=request.param == "shm") as remote:
        yield remote


@pytest.fixture(scope="session")
def shared():
    """The folder of reference vectors and models, which lies beside the checkout.

    A fork has none, even in CI. Where it exists, a test fails on opening a file that it lacks.
    """
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("the reference files are not part of the repository, and there is no ../shared")
    return folder


@pytest.fixture(scope="session")
def program():
    """Finds a program on PATH."""
    return lambda name: shutil.which(name) or missing(f"{name} is not on PATH")


@pytest.fixture(scope="session")
def hub(pytestconfig):
    """Downloads a file of a model on Hugging Face, and gives its path."""
    import huggingface_hub

    def download(repository, filename):
        assert pytestconfig.stash[RUNNING].get_closest_marker("real_model"), "mark a test that downloads as real_model"
        try:
            return Path(huggingface_hub.hf_hub_download(repository, filename))
        except Exception as error:
            return missing(f"cannot download {repository}/{filename}: {error}")

    return download


@pytest.fixture(scope="session")
def s3_server(program):
    with start_s3(program("weed")) as running:
        yield running


@pytest.fixture
def s3(s3_server, monkeypatch):
    """The S3 server, with this process and its children pointed at it."""
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    return s3_server


@pytest.fixture
def s3_proxy(s3, monkeypatch):
    """A proxy before the S3 server, with this process and its children pointed at it."""
    with start_proxy(s3.endpoint) as proxy:
        for name, value in environment_for(proxy.endpoint).items():
            monkeypatch.setenv(name, value)
        yield proxy


class Outcome(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str


@pytest.fixture
def run_cli():
    """Runs the `restride` command in this process."""
    from restride.cli.app import invoke

    def run(*arguments):
        with (
            contextlib.redirect_stdout(io.StringIO()) as stdout,
            contextlib.redirect_stderr(io.StringIO()) as stderr,
            pytest.raises(SystemExit) as stopped,
        ):
            invoke([str(argument) for argument in arguments])
        return Outcome(stopped.value.code or 0, stdout.getvalue(), stderr.getvalue())

    return run
