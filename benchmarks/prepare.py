"""Measures prepare and load against their peers: `python -m benchmarks.prepare [speed|load|memory|count]...`"""

import argparse
import gc
import mmap
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

import restride
from benchmarks.timing import describe_machine, print_table, take_turns
from restride.formats.locate import locate
from restride.formats.safetensors import header as own_format

MODELS = {"GPT-2 small": "hf:openai-community/gpt2", "ViT-base": "hf:google/vit-base-patch16-224"}
MIB = 1 << 20


def sync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def copy(source: Path, output: Path) -> None:
    shutil.copyfile(source, output)
    sync(output)


def script(source: Path, output: Path, axes_of: Callable[[str, np.ndarray], tuple[int, ...] | None]) -> None:
    tensors = safetensors.numpy.load_file(source)
    for name, array in tensors.items():
        if axes := axes_of(name, array):
            tensors[name] = np.ascontiguousarray(array.transpose(axes))
    safetensors.numpy.save_file(tensors, output)
    sync(output)


def best_seconds(contestants: dict[str, Callable[[Path], object]], output: Path, rounds: int) -> dict[str, float]:
    """As `take_turns`, with the last output removed and the disk at rest before the clock starts.

    A virtual machine may hand free pages back to its host, and whoever next fills the page cache then pays several
    times over. That strikes contestants at random, so the best sample says more than the median.
    """
    samples: dict[str, list[float]] = {name: [] for name in contestants}
    for turn in range(rounds):
        for name in contestants if turn % 2 else reversed(contestants):
            gc.collect()
            start = time.perf_counter()
            contestants[name](output)
            samples[name].append(time.perf_counter() - start)
            output.unlink()
            os.sync()
    return {name: min(seconds) for name, seconds in samples.items()}


def speed_row(client: restride.Client, source: Path, output: Path) -> list[object]:
    """The first script transposes by rank, as people's do. The second is told which tensors need it."""
    changes = {entry.name: entry.transform for entry in client.prepare(source, output, preset="flax").tensors}
    needed = {name: tuple(map(change.source_layout.index, change.target_layout)) for name, change in changes.items()}
    by_rank = {2: (1, 0), 4: (2, 3, 1, 0)}
    output.unlink()
    seconds = best_seconds(
        {
            "ours": lambda output: client.prepare(source, output, preset="flax"),
            "by rank": lambda output: script(source, output, lambda _, array: by_rank.get(array.ndim)),
            "told": lambda output: script(source, output, lambda name, _: needed[name]),
            "copy": lambda output: copy(source, output),
        },
        output,
        rounds=7,
    )
    ours = seconds["ours"]
    return [ours, seconds["by rank"] / ours, seconds["told"] / ours, ours / seconds["copy"]]


def speed(client: restride.Client, folder: Path) -> None:
    print_table(
        ["prepare --preset flax", "seconds", "x a script by rank", "x a script that is told", "time / a copy's"],
        [[name, *speed_row(client, locate(model), folder / "out.safetensors")] for name, model in MODELS.items()],
    )


def touch(tensors: dict) -> None:
    for tensor in tensors.values():
        np.asarray(tensor).reshape(-1).view(np.uint8)[:: mmap.PAGESIZE].sum()


def load_row(client: restride.Client, source: Path, folder: Path) -> list[object]:
    import safetensors.torch

    # Both files are freshly written, so that the page cache holds them alike.
    client.prepare(source, folder / "bundle", preset="flax", format="bundle")
    copy(source, folder / "plain")
    seconds = take_turns(
        {
            "numpy": lambda: touch(restride.load(folder / "bundle")),
            "torch": lambda: touch(restride.load(folder / "bundle", framework="torch")),
            "peer": lambda: touch(safetensors.torch.load_file(folder / "plain")),
        },
        rounds=15,
        summary=statistics.median,
    )
    return [*(seconds[name] * 1000 for name in ("numpy", "torch", "peer")), seconds["peer"] / seconds["torch"]]


def load(client: restride.Client, folder: Path) -> None:
    print_table(
        ["load, touching every page", "NumPy, ms", "torch, ms", "safetensors.torch, ms", "x safetensors"],
        [[name, *load_row(client, locate(model), folder)] for name, model in MODELS.items()],
    )


def write_zeros(path: Path, shapes: dict[str, tuple[int, ...]], dtypes: dict[str, str] | None = None) -> None:
    """A model whose data is a hole in the file, so that it takes no time to make. By default it is float32."""
    entries, end = {}, 0
    for name, shape in shapes.items():
        dtype = restride.tensors.dtypes.from_name((dtypes or {}).get(name, "float32"))
        entries[name] = own_format.entry_for(dtype, shape, end)
        end = entries[name].end
    header = own_format.header_json(entries, {})
    data_start = len(header) + -len(header) % 8 + own_format.LENGTH_BYTES
    path.write_bytes(own_format.framed(header, data_start))
    os.truncate(path, data_start + end)


def dense_layers(shapes: list[tuple[int, int]]) -> dict[str, tuple[int, ...]]:
    layers: dict[str, tuple[int, ...]] = {}
    for index, shape in enumerate(shapes):
        layers |= {f"layers.{index}.fc.weight": shape, f"layers.{index}.fc.bias": shape[:1]}
    return layers


def peak_anonymous_mib(source: Path, output: Path, **options: Any) -> float:
    """Of `prepare`, sampled every millisecond from outside a fresh process, interpreter included."""
    program = f"import restride; restride.connect().prepare({str(source)!r}, {str(output)!r}, **{options!r})"
    process = subprocess.Popen([sys.executable, "-c", program])
    peak_kib = 0
    while process.poll() is None:
        lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
        peak_kib = max([peak_kib, *(int(line.split()[1]) for line in lines if line.startswith("RssAnon"))])
        time.sleep(0.001)
    output.unlink()
    return peak_kib / 1024


def memory(client: restride.Client, folder: Path) -> None:
    write_zeros(folder / "large", dense_layers([(50257, 768)] * 2 + [(6400, 1600)] * 126))
    sources = {name: locate(model) for name, model in MODELS.items()} | {"10 x GPT-2, all transposed": folder / "large"}
    rows = []
    for name, source in sources.items():
        largest_mib = max(entry.size_bytes for entry in client.prepare(source, "", dry_run=True).tensors) / MIB
        figures = (
            source.stat().st_size / MIB,
            peak_anonymous_mib(source, folder / "out.safetensors", preset="flax"),
            256 + 2 * largest_mib,
        )
        rows.append([name, *map(round, figures)])
    print_table(["peak anonymous memory", "model, MiB", "peak, MiB", "256 + 2 x largest, MiB"], rows)


def count(client: restride.Client, folder: Path) -> None:
    steps = {
        "prepare, s": lambda: client.prepare(folder / "many", folder / "out.safetensors", preset="flax"),
        "restore, s": lambda: client.restore(folder / "out.safetensors", folder / "back.safetensors"),
    }
    rows = []
    for tensors in (10_000, 100_000):
        write_zeros(folder / "many", dense_layers([(8, 4)] * (tensors // 2)))
        rows.append([tensors])
        for step in steps.values():
            start = time.perf_counter()
            step()
            rows[-1].append(time.perf_counter() - start)
    print_table(["tensors", *steps], rows)


def run_parts(description: str | None, *functions: Callable[[restride.Client, Path], None]) -> None:
    """Runs those that the command line names, or all, each with a client and an empty folder."""
    parts = {part.__name__: part for part in functions}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", metavar="PART", type=lambda name: parts.get(name) or parser.error(name))
    print(describe_machine(), end="\n\n")
    for part in parser.parse_args().parts or parts.values():
        with restride.connect() as client, tempfile.TemporaryDirectory() as folder:
            part(client, Path(folder))


if __name__ == "__main__":
    run_parts(__doc__, speed, load, memory, count)
