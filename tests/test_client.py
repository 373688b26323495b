import asyncio
import inspect
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import numpy as np
import pytest

import restride
from tests.api.calls.oracle import iota, same_bits
from tests.refusals import refused


@pytest.fixture(params=["embedded", "remote"])
def address(request):
    return request.getfixturevalue("server").address if request.param == "remote" else None


def calls(client_class):
    methods = inspect.getmembers(client_class, inspect.isfunction)
    return {name: inspect.signature(method) for name, method in methods if not name.startswith("_")}


def test_both_clients_have_the_same_calls():
    blocking, awaited = calls(restride.Client), calls(restride.AsyncClient)
    # Each has its own kind of iterator, and of publisher.
    for name in "watch", "publisher":
        assert blocking.pop(name).parameters == awaited.pop(name).parameters
    assert blocking == awaited
    assert all(inspect.iscoroutinefunction(getattr(restride.AsyncClient, name)) for name in blocking)


def test_every_public_name_exists():
    assert all(hasattr(restride, name) for name in restride.__all__) and not hasattr(restride, "nothing")


def test_the_engine_has_the_version_of_its_distribution(client):
    assert client.server_info().version == restride.__version__ == version("restride")


async def test_async_calls_run_side_by_side(address):
    arrays = [iota((size, 3)) for size in range(1, 20)]
    async with restride.connect_async(address) as client:
        results = await asyncio.gather(*(client.convert_layout(x, "OI", "IO") for x in arrays))
        with refused("SAME_LAYOUT"):
            await client.convert_layout(arrays[0], "OI", "OI")
    assert all(same_bits(result, x.T) for result, x in zip(results, arrays, strict=True))


async def test_a_cancelled_call_writes_nothing_afterwards(address):
    reading, cancelled = threading.Event(), threading.Event()

    class Slow:
        def __array__(self, dtype=None, copy=None):
            reading.set()
            cancelled.wait(10)
            return np.ones(8)

    out = np.zeros(8)
    async with restride.connect_async(address) as client:
        task = asyncio.create_task(client.relayout(Slow(), out=out))
        await asyncio.to_thread(reading.wait, 10)
        for _ in range(3):
            task.cancel()
            await asyncio.sleep(0.02)
        assert not task.done()
        cancelled.set()
        with pytest.raises(asyncio.CancelledError):
            await task
    assert not out.any()


def test_threads_share_a_client(client):
    arrays = [iota((size % 7 + 1, 50)) for size in range(100)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda x: client.relayout(x.T), arrays))
    assert all(same_bits(result, x.T) for result, x in zip(results, arrays, strict=True))


def test_a_closed_client_says_so(address):
    with restride.connect(address) as client:
        pass
    with pytest.raises(restride.Error) as caught:
        client.relayout(iota((2,)))
    assert caught.value.reason == "CLIENT_CLOSED"


def test_embedding_needs_the_engine(monkeypatch):
    script = """
import sys, restride
class Hide:
    def find_spec(self, name, *rest):
        if name == "restride_server":
            raise ModuleNotFoundError(name=name)
sys.meta_path.insert(0, Hide())
try:
    restride.connect()
except restride.Error as error:
    print(error.reason, error.code.name)
"""
    assert (
        subprocess.check_output([sys.executable, "-c", script], text=True)
        == "ENGINE_NOT_INSTALLED FAILED_PRECONDITION\n"
    )


@pytest.mark.parametrize("name", ["RESTRIDE_KERNEL", "RESTRIDE_STREAM"])
def test_a_bad_setting_of_the_executor_is_one_error_that_names_it(name, monkeypatch, run_cli):
    monkeypatch.setenv(name, "fastest")
    with restride.connect() as client, refused("INVALID_ARGUMENT", f"{name} is 'fastest'"):
        client.relayout(iota((2, 3)).T)
    outcome = run_cli("serve", "--listen", "127.0.0.1:0")
    assert outcome.exit_code and f"{name} is 'fastest'" in outcome.stderr and "Traceback" not in outcome.stderr
