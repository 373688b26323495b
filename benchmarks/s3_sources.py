"""Sources on S3, beside downloading the file first. It needs SeaweedFS's `weed`, which serves them on loopback.

A proxy in a process of its own counts the bytes, and adds latency to each request.
"""

import multiprocessing
import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
from obstore.store import S3Store
from safetensors.numpy import save_file

import restride
from benchmarks.timing import describe_machine, print_table, take_turns
from tests.s3 import BUCKET, environment_for, start_proxy, start_s3

MIB = 1 << 20
_LAYER = [(576, 576), (192, 576), (192, 576), (576, 576), (1536, 576), (1536, 576), (576, 1536)]
MODELS = {"SmolLM2-135M's matrices": [(49152, 576), *_LAYER * 30], "1,000 small tensors": [(128, 256)] * 1000}
_ROWS = {"rule": [{"match": "*", "from": "OI", "shard": "O"}]}
JOBS: dict[str, dict[str, Any]] = {
    "cast": {"dtype": "bfloat16"},
    "transpose": {"recipe": {"rule": [{"match": "*", "from": "OI", "to": "IO"}]}},
    "rows, 1 of 8": {"recipe": _ROWS, "shard": (1, 8)},
}
# The defaults of the AWS command line.
_PART_BYTES, _PARTS_IN_FLIGHT = 8 * MIB, 10


def _serve(endpoint: str, pipe: Connection) -> None:
    """Takes a latency in seconds, and answers with the bytes and the requests since the last one."""
    with start_proxy(endpoint) as proxy:
        pipe.send(proxy.endpoint)
        while True:
            proxy.latency_seconds = pipe.recv()
            pipe.send((proxy.read_bytes, proxy.requests))
            proxy.reset()


def download_first(store: S3Store, url: str, output: Path, options: dict[str, Any]) -> None:
    key, path = url.removeprefix(f"s3://{BUCKET}/"), output.with_name("download.safetensors")
    with path.open("wb") as file, ThreadPoolExecutor(_PARTS_IN_FLIGHT) as pool:

        def get(begin: int) -> None:
            os.pwrite(file.fileno(), store.get_range(key, start=begin, length=_PART_BYTES), begin)

        list(pool.map(get, range(0, store.head(key)["size"], _PART_BYTES)))
    restride.prepare(path, output, **options)
    path.unlink()


def measure(url: str, output: Path, pipe: Connection) -> None:
    def counts(latency_ms: int) -> tuple[int, int]:
        pipe.send(latency_ms / 1000)
        return pipe.recv()

    store, rows = S3Store(BUCKET, client_options={"allow_http": True}), []
    for job, options in JOBS.items():
        direct = partial(restride.prepare, url, output, **options)
        counts(0)
        needed_bytes = sum(4 * np.prod(entry.shape) for entry in direct().tensors)
        read_bytes, requests = counts(0)
        for latency_ms in (0, 30):
            counts(latency_ms)
            contestants = {"direct": direct, "download": partial(download_first, store, url, output, options)}
            ours, theirs = take_turns(contestants, rounds=3, before=lambda _: output.unlink()).values()
            rows.append([job, latency_ms, read_bytes / needed_bytes, requests, ours, theirs, theirs / ours])
    print_table(["job", "latency, ms", "read / needed", "requests", "Restride, s", "download first, s", "gain"], rows)


def main() -> None:
    if not shutil.which("weed"):
        print("Skipped: weed is not on PATH.\n")
        return
    print(describe_machine(), end="\n\n")
    pipe, far_end = (context := multiprocessing.get_context("spawn")).Pipe()
    with start_s3() as server, tempfile.TemporaryDirectory() as folder:
        context.Process(target=_serve, args=(server.endpoint, far_end), daemon=True).start()
        os.environ.update(environment_for(pipe.recv()))
        random, path = np.random.default_rng(0), Path(folder, "model.safetensors")
        for title, shapes in MODELS.items():
            save_file({f"w{index}": random.random(shape, np.float32) for index, shape in enumerate(shapes)}, path)
            print(f"{title}, {path.stat().st_size // MIB} MiB of float32\n")
            measure(server.upload(path), Path(folder, "output.safetensors"), pipe)


if __name__ == "__main__":
    main()
