"""Times planning and loading a model of repeated layers, beside an earlier commit: `python -m benchmarks.planning`"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import restride
from benchmarks.prepare import dense_layers, write_zeros
from benchmarks.timing import describe_machine, print_table
from restride_server.kernel import _native

RELEASE = "17176a4"
"""The commit of the last release."""
Shapes = dict[str, tuple[int, ...]]

# One call in a new process, after a small one that makes the imports. It has one thread and waits for no disk.
_TIMED = """
import json, sys, time, numpy, ml_dtypes, restride
step, path, options, home = *sys.argv[1:3], json.loads(sys.argv[3]), sys.argv[4]
assert restride.__file__.startswith(home), restride.__file__
client, load = restride.connect(), restride.load
client.prepare({"bias": numpy.zeros(2, "f")}, "", preset="flax", dry_run=True)
start = time.process_time()
result = client.prepare(path, "", dry_run=True, **options) if step == "plan" else load(path)
print(time.process_time() - start)
"""


def mixture(count: int) -> Shapes:
    """With the names of Qwen3-MoE, and 128 experts in each layer."""
    layer: Shapes = {f"self_attn.{part}_proj.weight": (8, 8) for part in "qkvo"}
    layer |= {"input_layernorm.weight": (8,), "post_attention_layernorm.weight": (8,), "mlp.gate.weight": (128, 8)}
    expert = {"gate": (4, 8), "up": (4, 8), "down": (8, 4)}
    layer |= {f"mlp.experts.{at}.{part}_proj.weight": shape for at in range(128) for part, shape in expert.items()}
    layers = {f"model.layers.{at}.{name}": layer[name] for at in range(round(count / len(layer))) for name in layer}
    return {"model.embed_tokens.weight": (32, 8), **layers, "model.norm.weight": (8,), "lm_head.weight": (32, 8)}


def attention_and_experts(count: int) -> Shapes:
    projections = {f"layers.{layer}.{part}.weight": (8, 4) for layer in range(count // 4) for part in "qkv"}
    return projections | {f"layers.{at // 50}.experts.{at % 50}.weight": (8, 4) for at in range(count // 4)}


class Case(NamedTuple):
    shapes: Callable[[int], Shapes]
    options: dict[str, Any]
    output: str = "out.safetensors"


_STACK = {"match": "*.experts.{E}.weight", "rename": "*.experts", "stack": "E", "from": "OI", "to": "EIO"}
_QKV = {"match": [f"*.{part}.weight" for part in "qkv"], "rename": "*.qkv.weight", "from": "(HD)I"}
_QKV |= {"sizes": {"D": "head_dim"}, "join": "H", "shard": "H"}
_GATE_UP = {"match": ["*.gate_proj.weight", "*.up_proj.weight"], "rename": "*.gate_up_proj.weight", "from": "OI"}
_PARALLEL = [_GATE_UP | {"join": "O", "shard": "O"}, {"match": "*.down_proj.weight", "from": "OI", "shard": "I"}]
CASES = {
    "unchanged": Case(mixture, {}),
    "cast": Case(mixture, {"dtype": "bfloat16"}),
    "flax": Case(mixture, {"preset": "flax"}),
    "sharded": Case(mixture, {"recipe": {"rule": _PARALLEL}, "dtype": "bfloat16", "shard": (1, 2)}),
    "stacked": Case(
        attention_and_experts,
        {"recipe": {"rule": [_QKV, _STACK], "names": {"layers": "blocks"}}, "dtype": "bfloat16", "shard": (0, 2)},
    ),
    "dense": Case(lambda count: dense_layers([(8, 4)] * (count // 2)), {"preset": "flax"}),
    "folder": Case(mixture, {"dtype": "bfloat16", "format": "folder", "max_file_size": 1 << 20}, "out"),
}


def checked_out(commit: str, folder: Path) -> Path:
    """It gets today's kernel, which neither step runs."""
    archive = subprocess.check_output(["git", "archive", commit, "client", "server"], cwd=Path(__file__).parents[1])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    shutil.copy(_native.__file__, folder / "server/restride_server/kernel")
    return folder


def seconds_in(home: Path, step: str, path: Path, options: dict[str, Any]) -> float:
    """Without `site`, so that an editable install cannot take the place of the code in `home`."""
    paths = os.pathsep.join([str(home / "client"), str(home / "server"), *sys.path])
    is_own = Path(restride.__file__).is_relative_to(home)
    command = [sys.executable, *([] if is_own else ["-S"]), "-c", _TIMED, step, path, json.dumps(options), home]
    return float(subprocess.check_output(command, env=os.environ | ({} if is_own else {"PYTHONPATH": paths})))


def row(case: Case, count: int, rounds: int, homes: list[Path]) -> list[float]:
    with tempfile.TemporaryDirectory() as name:
        (source := Path(name) / "source").mkdir()
        (source / "config.json").write_text(json.dumps({"head_dim": 2}))
        write_zeros(source / "model.safetensors", case.shapes(count))
        restride.prepare(source, output := Path(name) / case.output, **case.options)
        figures = []
        for step, path in (("plan", source), ("load", output)):
            samples = [[seconds_in(home, step, path, case.options) for home in homes] for _ in range(rounds)]
            ours, earlier = map(min, zip(*samples, strict=True))
            figures += [ours, earlier / ours]
        return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--against", default=RELEASE, metavar="COMMIT")
    parser.add_argument("--tensors", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    print(describe_machine(), end="\n\n")
    with tempfile.TemporaryDirectory() as folder:
        homes = [Path(restride.__file__).parents[1], checked_out(given.against, Path(folder))]
        print_table(
            [f"{given.tensors:,} tensors", "plan, s", f"x {given.against}", "load, s", f"x {given.against}"],
            [[name, *row(CASES[name], given.tensors, given.rounds, homes)] for name in given.cases or CASES],
        )


if __name__ == "__main__":
    main()
