"""Measures the model store against a safetensors file and a torch script: `python -m benchmarks.store [PART]...`

The model is GPT-2 in float32. Each reader wants bfloat16, and half of each large matrix.
"""

import argparse
import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import safetensors.torch
import torch

import restride
from benchmarks.prepare import MIB, sync, write_zeros
from benchmarks.store_peers import AXES, download, script, serving_files, touched
from benchmarks.timing import describe_machine, print_table, take_turns
from restride.formats.locate import locate
from restride_server.rpc.memory import promised_bytes
from tests.servers import Server, start_server

MODEL = "hf:openai-community/gpt2"
READERS = 8
RECIPE = {"rule": [{"match": f"*{end}", "from": "AB", "shard": "AB"[axis]} for end, axis in AXES.items()]}
FORM: dict[str, Any] = {"recipe": RECIPE, "dtype": "bfloat16", "shard": (0, 2), "framework": "torch"}


def replica(folder: Path, *flags: str) -> Any:
    return start_server("--store", folder / "store", "--cache-dir", tempfile.mkdtemp(dir=folder), *flags)


def fetch(client: restride.Client) -> dict[str, torch.Tensor]:
    return touched(client.fetch("gpt2", **FORM))


def size_bytes(tensors: dict[str, torch.Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def loopback_bytes(work: Callable[[], object]) -> int:
    """With the headers of TCP and HTTP/2."""
    before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
    work()
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before


def cached(folder: Path, file: Path) -> None:
    with (
        replica(folder) as server,
        serving_files(file.parent) as url,
        restride.connect(server.address, shared_memory=True) as near,
        restride.connect(server.address, shared_memory=False) as far,
    ):
        near.publish("gpt2", file)
        expected = script(file)
        for fetched in fetch(near), fetch(far):
            assert fetched.keys() == expected.keys() and all(torch.equal(fetched[k], expected[k]) for k in expected)
        os.sync()
        # In pairs, since the downloads' writing would slow the script on a local file.
        seconds = take_turns({"mapped": lambda: fetch(near), "script": lambda: touched(script(file))}, rounds=9)
        seconds |= take_turns(
            {
                "streamed": lambda: fetch(far),
                "download": lambda: touched(script(download(f"{url}/{file.name}", folder / "download"))),
            }
        )
        sent = loopback_bytes(lambda: fetch(far)) / size_bytes(expected)
    print_table(
        ["a cached fetch, touching every page", "ms", "the rival, ms", "speedup", "bytes sent / the result's"],
        [
            [title, 1000 * seconds[ours], 1000 * seconds[rival], seconds[rival] / seconds[ours], ratio]
            for title, ours, rival, ratio in [
                ("on one host, against the script", "mapped", "script", None),
                ("over TCP, against nginx and the script", "streamed", "download", f"{sent:.3f}"),
            ]
        ],
    )


def timed(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def first(folder: Path, file: Path) -> None:
    model, samples = safetensors.torch.load_file(file), []
    with replica(folder) as server, restride.connect(server.address) as client, ThreadPoolExecutor(READERS) as pool:

        def train() -> None:
            model["ln_f.bias"] = model["ln_f.bias"] + 1
            client.publish("gpt2", model, keep=1)
            os.sync()

        for _ in range(7):
            train()
            samples.append((timed(fetch, client), timed(lambda: touched(script(file)))))
        train()
        before = server.metric("restride_conversions_total")
        list(pool.map(fetch, [client] * READERS))
        conversions = int(server.metric("restride_conversions_total") - before)
    ours, rival = map(statistics.median, zip(*samples, strict=True))
    print_table(
        ["the first fetch of a form", "ms", "the script, ms", "speedup", f"conversions for {READERS} readers at once"],
        [["on one host", 1000 * ours, 1000 * rival, rival / ours, conversions]],
    )


def read_in_step(address: str, file: Path, steps: Any) -> None:
    """Each pair of waits lets the parent measure."""
    client, held = restride.connect(address), []
    for load in lambda: client.fetch("warm-up", framework="torch"), lambda: fetch(client), lambda: script(file):
        held.append(load())
        steps.wait()
        steps.wait()


def readers(folder: Path, file: Path) -> None:
    context = multiprocessing.get_context("spawn")
    steps, totals_bytes = context.Barrier(READERS + 1), []
    with replica(folder) as server, restride.connect(server.address) as client:
        client.publish("gpt2", file)
        client.publish("warm-up", {"w": np.ones(1)})
        children = [context.Process(target=read_in_step, args=(server.address, file, steps)) for _ in range(READERS)]
        for child in children:
            child.start()
        for _ in range(3):
            steps.wait(300)
            totals_bytes.append(sum(psutil.Process(child.pid).memory_full_info().pss for child in children))
            steps.wait(300)
        for child in children:
            child.join()
    copies = np.diff(totals_bytes) / size_bytes(script(file))
    print_table([f"{READERS} readers on one host", "fetch", "the script"], [["copies in memory (PSS)", *copies]])


def publish(folder: Path, file: Path) -> None:
    model = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(file).items()}
    client, samples = restride.connect(store=folder / "store", cache_dir=folder / "cache"), []

    def save() -> None:
        safetensors.torch.save_file(model, folder / "saved")
        sync(folder / "saved")

    for _ in range(7):
        samples.append((timed(client.publish, "saved", model), timed(save)))
        client.delete("saved")
        (folder / "saved").unlink()
        os.sync()
    ours, rival = map(statistics.median, zip(*samples, strict=True))
    print_table(
        ["an embedded publish", "ms", "save_file with fsync, ms", "speedup"],
        [["to a folder", 1000 * ours, 1000 * rival, rival / ours]],
    )


def wake_up_seconds(publishing: Server, watching: Server, file: Path) -> list[float]:
    delays = []
    with (
        restride.connect(publishing.address) as trainer,
        restride.connect(watching.address) as worker,
        ThreadPoolExecutor(1) as pool,
    ):
        versions = worker.watch("gpt2", after=trainer.publish("gpt2", file))
        for _ in range(7):
            woken = pool.submit(lambda: (next(versions), time.perf_counter()))
            version, returned = trainer.publish("gpt2", file), time.perf_counter()
            assert woken.result()[0] == version
            delays.append(woken.result()[1] - returned)
            trainer.delete("gpt2", version - 1)
    return delays


def watch(folder: Path, file: Path) -> None:
    with replica(folder) as one, replica(folder) as other:
        delays = {"the same replica": wake_up_seconds(one, one, file), "another": wake_up_seconds(one, other, file)}
    print_table(
        ["from a publish's return to a watcher's wake-up, on", "median, ms", "longest, ms"],
        [[title, 1000 * statistics.median(each), 1000 * max(each)] for title, each in delays.items()],
    )


def large(folder: Path, file: Path) -> None:
    """One tensor alone is four times the budget, and all are transposed."""
    budget_bytes, shapes = 256 * MIB, {f"{index}.weight": (4096, 4096) for index in range(64)}
    write_zeros(folder / "large", shapes | {"large.weight": (32768, 8192)})
    with (
        replica(folder, "--memory-limit", str(budget_bytes)) as server,
        restride.connect(server.address, shared_memory=False) as client,
    ):
        recipe = {"dtype": "bfloat16", "rule": [{"match": "*", "from": "OI", "to": "IO"}]}
        seconds = [timed(client.publish, "large", folder / "large")]
        seconds.append(timed(lambda: client.pull("large", folder / "pulled.safetensors", recipe=recipe)))
        assert restride.load(folder / "pulled.safetensors")["large.weight"].shape == (8192, 32768)
        peak_bytes = server.memory_bytes("VmHWM")
    print_table(
        ["through a budget of 256 MiB", "publish, s", "pull, s", "the server's peak, MiB", "the formula, MiB"],
        [["a model of 5 GiB", *seconds, peak_bytes // MIB, promised_bytes(budget_bytes) // MIB]],
    )


PARTS = {part.__name__: part for part in (cached, first, readers, publish, watch, large)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    print(f"{describe_machine()}\n")
    for part in parser.parse_args().parts or PARTS:
        with tempfile.TemporaryDirectory(prefix="restride-bench-") as folder:
            # Freshly written, as the store's files are, so that the page cache holds them alike.
            PARTS[part](Path(folder), Path(shutil.copyfile(locate(MODEL), Path(folder, "model.safetensors"))))


if __name__ == "__main__":
    main()
