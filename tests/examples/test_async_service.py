import asyncio
import io
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import aiohttp
import numpy as np
import pytest

from tests.servers import start_server

EXAMPLE = Path(__file__).parents[2] / "examples/async_service.py"


@contextmanager
def start_example(*flags):
    with subprocess.Popen([sys.executable, EXAMPLE, "--port", "0", *flags], stdout=subprocess.PIPE, text=True) as child:
        try:
            yield f"http://{child.stdout.readline().split()[-1]}/layout"
        finally:
            child.terminate()
    assert child.returncode == 0


@pytest.fixture(scope="module", params=["embedded", "remote"])
def url(request):
    if request.param == "embedded":
        pytest.importorskip("restride_server")
        with start_example() as url:
            yield url
    else:
        with start_server() as server, start_example("--server", server.address) as url:
            yield url


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


BAD_BODIES = {"RANK_MISMATCH": npy(np.zeros((2, 3))), "NOT_NPY": b"text"}


async def post(url, body):
    async with aiohttp.request("POST", url, data=io.BytesIO(body)) as response:
        return response.status, await (response.read() if response.ok else response.json())


async def test_concurrent_requests_each_get_their_own_result(url):
    arrays = [np.random.default_rng(side).random((2, 3, side, side), np.float32) for side in range(1, 500, 50)]
    answers = await asyncio.gather(*(post(f"{url}?from=NCHW&to=HWCN", npy(array)) for array in arrays))
    for array, (status, body) in zip(arrays, answers, strict=True):
        assert status == 200
        np.testing.assert_array_equal(np.load(io.BytesIO(body)), array.transpose(2, 3, 1, 0), strict=True)


@pytest.mark.parametrize("reason", BAD_BODIES)
async def test_a_refused_input_is_a_bad_request(url, reason):
    status, answer = await post(url, BAD_BODIES[reason])
    assert (status, answer["reason"]) == (400, reason)
