"""`draft` and `diff` against reading both models, and how they grow with the number of experts.

Loading is safetensors' `load_file`, and scanning reads the files into one small buffer, both from the page cache.
It downloads three models. Its arguments may name some of its parts: drafts, diffs and experts.
"""

import sys
import tempfile
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path

import huggingface_hub
import ml_dtypes
import numpy as np
import safetensors.numpy

import restride
from benchmarks.timing import describe_machine, print_table, take_turns

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
COLUMNS = ["seconds", "times loading both", "times scanning both", "memory (MiB)"]
DRAFTS = [
    (SMOLLM2, {"recipe": "llama-megatron"}),
    ("openai/whisper-tiny", {"recipe": "whisper-mlx", "dtype": "float16"}),
    ("google/vit-base-patch16-224", {"recipe": "vit-keras-hub"}),
]


def downloaded(repository: str) -> Path:
    huggingface_hub.hf_hub_download(repository, "config.json")
    return Path(huggingface_hub.hf_hub_download(repository, "model.safetensors"))


def load(*files: Path) -> None:
    for file in files:
        safetensors.numpy.load_file(file)


def scan(*files: Path) -> None:
    buffer = bytearray(1 << 20)
    for file in files:
        with file.open("rb", buffering=0) as opened:
            while opened.readinto(buffer):
                pass


def against_reading(call: Callable[..., object], *files: Path) -> list[float]:
    """The cells under `COLUMNS`. The run that measures memory is also the warm-up."""
    tracemalloc.start()
    call(*files)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    contestants = {run.__name__: partial(run, *files) for run in (load, scan)} | {"call": partial(call, *files)}
    seconds = take_turns(contestants, rounds=3, before=lambda _: None)
    return [seconds["call"], seconds["call"] / seconds["load"], seconds["call"] / seconds["scan"], peak_bytes / 2**20]


def complete_draft(source: Path, target: Path) -> None:
    assert restride.draft(source, target).unexplained == []


def drafts(folder: Path) -> None:
    rows = []
    for repository, options in DRAFTS:
        restride.prepare(source := downloaded(repository), target := folder / "target.safetensors", **options)
        rows.append([f"{repository}, `{options['recipe']}`", *against_reading(complete_draft, source, target)])
    print_table(["draft", *COLUMNS], rows)


def diffs(folder: Path) -> None:
    source, rng = downloaded(SMOLLM2), np.random.default_rng(0)
    model = safetensors.numpy.load_file(source)
    key, value = (f"model.layers.7.self_attn.{kind}_proj.weight" for kind in "kv")

    def tuned(array: np.ndarray, deviation: float = 0.005) -> np.ndarray:
        noise = rng.standard_normal(array.shape, np.float32) * deviation
        return (array.astype(np.float32) + noise).astype(array.dtype)

    others = {
        "a copy": lambda: model,
        "k and v swapped in one layer": lambda: model | {key: model[value], value: model[key]},
        "every tensor changed a little": lambda: {name: tuned(array) for name, array in model.items()},
        "every tensor unrelated": lambda: {name: tuned(np.zeros_like(array), 0.15) for name, array in model.items()},
    }
    rows = []
    for title, make in others.items():
        safetensors.numpy.save_file(make(), other := folder / "other.safetensors")
        rows.append([title, *against_reading(restride.diff, source, other)])
    print_table(["diff of SmolLM2 and", *COLUMNS], rows)


def experts(folder: Path) -> None:
    """One layer, whose experts each have a matrix of 32 x 16 in bfloat16. The stack has them transposed."""
    rows = []
    for count in 2_000, 20_000:
        stack = np.random.default_rng(0).normal(0, 0.02, (count, 32, 16)).astype(ml_dtypes.bfloat16)
        apart, stacked = folder / "apart.safetensors", folder / "stacked.safetensors"
        safetensors.numpy.save_file({f"experts.{at}.weight": own for at, own in enumerate(stack)}, apart)
        safetensors.numpy.save_file({"experts.kernel": stack.swapaxes(1, 2).copy()}, stacked)
        calls = {
            "stack": partial(complete_draft, apart, stacked),
            "unstack": partial(complete_draft, stacked, apart),
            "diff": partial(restride.diff, apart, stacked),
        }
        rows.append([f"{count:,}", *take_turns(calls, rounds=1, before=lambda _: None).values()])
    print_table(["experts", "draft a stack (s)", "draft an unstack (s)", "diff (s)"], rows)


def main() -> None:
    print(f"{describe_machine()}\n")
    for part in drafts, diffs, experts:
        if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            with tempfile.TemporaryDirectory() as folder:
                part(Path(folder))


if __name__ == "__main__":
    main()
