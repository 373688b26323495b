"""Measures recipes against the scripts that they replace: `python -m benchmarks.convert [speed|reads|into|...]...`"""

import inspect
import json
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path
from subprocess import check_output
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch

import restride
from benchmarks.prepare import MIB, best_seconds, peak_anonymous_mib, run_parts, sync, write_zeros
from benchmarks.timing import print_table, take_turns
from restride.formats.locate import locate


class Port(NamedTuple):
    """A tensor-parallel form of a model, said once for a script and once as a recipe."""

    model: str
    dtype: str
    world: int
    fused: dict[str, list[str]]
    """The ending of each fused name, and those of its parts. Each part is sharded by rows."""
    sharded: dict[str, int]
    """The axis that is sharded, by the ending of a name."""

    def recipe(self) -> dict[str, Any]:
        fusing = {"from": "OI", "join": "O", "shard": "O"}
        rules = [
            {"match": [f"*{part}" for part in parts], "rename": f"*{ending}", **fusing}
            for ending, parts in self.fused.items()
        ]
        rules += [{"match": f"*{ending}", "from": "OI", "shard": "OI"[axis]} for ending, axis in self.sharded.items()]
        return {"dtype": self.dtype, "rule": rules}

    def recipe_text(self) -> str:
        rules = (
            ["[[rule]]", *(f"{key} = {json.dumps(each)}" for key, each in rule.items())]
            for rule in self.recipe()["rule"]
        )
        return "\n".join([f'dtype = "{self.dtype}"', *chain.from_iterable(rules)])


PORTS = {
    "SmolLM2-135M, bfloat16 to float16, 1 of 3": Port(
        "hf:HuggingFaceTB/SmolLM2-135M-Instruct",
        "float16",
        3,
        {
            "qkv_proj.weight": ["q_proj.weight", "k_proj.weight", "v_proj.weight"],
            "gate_up_proj.weight": ["gate_proj.weight", "up_proj.weight"],
        },
        {"o_proj.weight": 1, "down_proj.weight": 1, "embed_tokens.weight": 0},
    ),
    "T5-small, float32 to bfloat16, 1 of 2": Port(
        "hf:google-t5/t5-small",
        "bfloat16",
        2,
        {"Attention.qkv.weight": ["Attention.q.weight", "Attention.k.weight", "Attention.v.weight"]},
        {".o.weight": 1, ".wi.weight": 0, ".wo.weight": 1, "shared.weight": 0},
    ),
    "BERT-base, float32 to bfloat16, 1 of 2": Port(
        "hf:google-bert/bert-base-uncased",
        "bfloat16",
        2,
        {"qkv.weight": ["query.weight", "key.weight", "value.weight"]},
        {"intermediate.dense.weight": 0, "output.dense.weight": 1, "word_embeddings.weight": 0},
    ),
    "BART-large, float32 to bfloat16, 1 of 2": Port(
        "hf:facebook/bart-large-mnli",
        "bfloat16",
        2,
        {"qkv_proj.weight": ["q_proj.weight", "k_proj.weight", "v_proj.weight"]},
        {"attn.out_proj.weight": 1, "fc1.weight": 0, "fc2.weight": 1},
    ),
}


def script(port: Port, source: Path, output: Path) -> None:
    """As a careful person writes it: the file is mapped, and each share is cast straight into its place."""
    tensors, dtype = safetensors.torch.load_file(source), getattr(torch, port.dtype)
    results = {}
    for ending, parts in port.fused.items():
        for stem in [name.removesuffix(parts[0]) for name in tensors if name.endswith(parts[0])]:
            shares = [tensors.pop(stem + part).chunk(port.world)[0] for part in parts]
            fused = results[stem + ending] = torch.empty(sum(map(len, shares)), shares[0].shape[1], dtype=dtype)
            for place, share in zip(fused.split([*map(len, shares)]), shares, strict=True):
                place.copy_(share)
    for name, tensor in tensors.items():
        axis = next((axis for ending, axis in port.sharded.items() if name.endswith(ending)), None)
        share = tensor if axis is None else tensor.chunk(port.world, axis)[0]
        results[name] = (share.to(dtype) if share.is_floating_point() else share).contiguous()
    safetensors.torch.save_file(results, output)
    sync(output)


def as_commands(port: Port, source: Path, folder: Path) -> dict[str, Callable[[Path], object]]:
    """Each in a new process, as a person runs them. The script imports only what it needs."""
    (folder / "recipe.toml").write_text(port.recipe_text())
    program = ["import os, sys, types, torch, safetensors.torch", "from pathlib import Path", "Port = object"]
    program += [*map(inspect.getsource, (sync, script)), f"port = types.SimpleNamespace(**{port._asdict()})"]
    (folder / "script.py").write_text("\n".join([*program, "script(port, *map(Path, sys.argv[1:]))"]))
    flags = ["--recipe", str(folder / "recipe.toml"), "--shard", f"0/{port.world}"]
    return {
        "our command": lambda output: check_output(
            [sys.executable, "-m", "restride", "prepare", source, output, *flags]
        ),
        "its command": lambda output: check_output([sys.executable, folder / "script.py", source, output]),
    }


def ours(client: restride.Client, port: Port, source: Path, output: Path) -> None:
    client.prepare(source, output, recipe=port.recipe(), shard=(0, port.world))


def write(data: bytes, output: Path) -> None:
    with output.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def speed(client: restride.Client, folder: Path) -> None:
    rows = []
    for title, port in PORTS.items():
        source, expected, output = locate(port.model), folder / "expected", folder / "out.safetensors"
        script(port, source, expected)
        ours(client, port, source, output)
        torch.testing.assert_close(*map(safetensors.torch.load_file, (output, expected)), rtol=0, atol=0)
        output.unlink()
        contestants: dict[str, Callable[[Path], object]] = {
            "ours": partial(ours, client, port, source),
            "script": partial(script, port, source),
            "write": partial(write, expected.read_bytes()),
        }
        seconds = best_seconds(contestants, output, rounds=9)
        rows.append([title, seconds["ours"], seconds["script"] / seconds["ours"], seconds["ours"] / seconds["write"]])
    print_table(["fuse, cast and shard", "seconds", "speedup", "time / one write and fsync"], rows)


def commands(client: restride.Client, folder: Path) -> None:
    rows = []
    for title, port in PORTS.items():
        seconds = best_seconds(as_commands(port, locate(port.model), folder), folder / "out.safetensors", rounds=3)
        rows.append([title, seconds["our command"], seconds["its command"] / seconds["our command"]])
    print_table(["fuse, cast and shard, as commands", "seconds", "speedup"], rows)


def cold_run(run: Callable[[], object], source: Path) -> tuple[int, float]:
    """The bytes that come from the disk and the seconds that it takes, once the page cache has dropped the source."""
    with source.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    os.sync()
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_inblock, time.perf_counter()
    run()
    return (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before) * 512, time.perf_counter() - start


def reads(client: restride.Client, folder: Path) -> None:
    """Rows are 32 KiB long, as in a large model, so that a share of the columns is several pages."""
    source, output, world = folder / "source", folder / "out.safetensors", 4
    safetensors.torch.save_file({f"{index}.w": torch.ones(2048, 8192) for index in range(4)}, source)
    sync(source)
    rows = []
    for title, axis in (("by rows", 0), ("by columns", 1)):
        port, needed = Port("", "bfloat16", world, {}, {".w": axis}), source.stat().st_size / world
        runs = [partial(ours, client, port, source, output), partial(script, port, source, output)]
        samples = [[cold_run(run, source) for run in runs] for _ in range(5)]
        (own_bytes, own_seconds), (script_bytes, script_seconds) = np.median(samples, axis=0)
        rows.append([title, own_bytes / needed, script_bytes / needed, script_seconds / own_seconds])
    print_table([f"1 shard of {world}, from the disk", "bytes read / needed", "the script's", "speedup"], rows)


def into_row(client: restride.Client, model: str) -> list[object]:
    tensors = {name: each.clone() for name, each in safetensors.torch.load_file(locate(model)).items()}
    matrices = {name: each for name, each in tensors.items() if each.ndim == 2 and each.is_floating_point()}
    ours, theirs = (
        {name: torch.zeros(each.shape[::-1], dtype=torch.bfloat16) for name, each in matrices.items()} for _ in "ab"
    )

    def loop() -> None:
        for name, matrix in matrices.items():
            theirs[name].copy_(matrix.T)

    convert = partial(client.convert, matrices, recipe={"rule": [{"match": "*", "from": "OI", "to": "IO"}]}, into=ours)
    seconds = take_turns({"ours": convert, "torch": loop}, rounds=7, summary=statistics.median)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    return [seconds["ours"], seconds["torch"] / seconds["ours"]]


def into(client: restride.Client, folder: Path) -> None:
    models = {"GPT-2 small": "hf:openai-community/gpt2", "BERT-base": "hf:google-bert/bert-base-uncased"}
    print_table(
        ["every matrix transposed into bfloat16", "seconds", "speedup over copy_"],
        [[title, *into_row(client, model)] for title, model in models.items()],
    )


def experts(layers: int, count: int, shape: tuple[int, int]) -> dict[str, tuple[int, ...]]:
    return {f"layers.{layer}.experts.{index}.weight": shape for layer in range(layers) for index in range(count)}


STACK = {"match": "*.experts.{E}.weight", "rename": "*.experts", "stack": "E", "from": "OI"}


def memory(client: restride.Client, folder: Path) -> None:
    source = folder / "source"
    write_zeros(source, experts(5, 128, (2048, 1024)))
    rows = []
    for layout, dtype in (("EOI", None), ("EIO", "bfloat16"), ("IOE", None)):
        peak = peak_anonymous_mib(
            source, folder / "out.safetensors", recipe={"rule": [STACK | {"to": layout}]}, dtype=dtype
        )
        rows.append([f"to {layout}, {dtype or 'float32'}", round(peak)])
    print_table([f"{source.stat().st_size // MIB} MiB in stacks of 128 experts", "peak anonymous MiB"], rows)


if __name__ == "__main__":
    run_parts(__doc__, speed, commands, reads, into, memory)
