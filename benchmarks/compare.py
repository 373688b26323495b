"""`draft` and `diff` against reading both models, and how they grow with the number of experts.

Reading is safetensors' own `load_file` into NumPy's memory, from the page cache. It downloads three models.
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
DRAFTS = [
    (SMOLLM2, {"recipe": "llama-megatron"}),
    ("openai/whisper-tiny", {"recipe": "whisper-mlx", "dtype": "float16"}),
    ("google/vit-base-patch16-224", {"recipe": "vit-keras-hub"}),
]


def downloaded(repository: str) -> Path:
    huggingface_hub.hf_hub_download(repository, "config.json")
    return Path(huggingface_hub.hf_hub_download(repository, "model.safetensors"))


def read(*files: Path) -> None:
    for file in files:
        safetensors.numpy.load_file(file)


def against_reading(call: Callable[..., object], *files: Path) -> list[float]:
    """Seconds for reading and for the call, their ratio, and the call's peak of allocated memory in MiB."""
    seconds = take_turns({"read": partial(read, *files), "call": partial(call, *files)}, rounds=2)
    tracemalloc.start()
    call(*files)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return [seconds["read"], seconds["call"], seconds["call"] / seconds["read"], peak_bytes / 2**20]


def complete_draft(source: Path, target: Path) -> None:
    assert restride.draft(source, target).unexplained == []


def drafts(folder: Path) -> None:
    rows = []
    for repository, options in DRAFTS:
        restride.prepare(source := downloaded(repository), target := folder / "target.safetensors", **options)
        rows.append([f"{repository}, `{options['recipe']}`", *against_reading(complete_draft, source, target)])
    print_table(["draft", "reading (s)", "draft (s)", "ratio", "memory (MiB)"], rows)


def diffs(folder: Path) -> None:
    source, rng = downloaded(SMOLLM2), np.random.default_rng(0)
    model = safetensors.numpy.load_file(source)
    key, value = (f"model.layers.7.self_attn.{kind}_proj.weight" for kind in "kv")

    def tuned(array: np.ndarray) -> np.ndarray:
        return (array.astype(np.float32) + rng.standard_normal(array.shape, np.float32) / 500).astype(array.dtype)

    others = {
        "a copy": lambda: model,
        "k and v swapped in one layer": lambda: model | {key: model[value], value: model[key]},
        "every tensor changed a little": lambda: {name: tuned(array) for name, array in model.items()},
        "every tensor unrelated": lambda: {name: tuned(np.zeros_like(array)) for name, array in model.items()},
    }
    rows = []
    for title, make in others.items():
        safetensors.numpy.save_file(make(), other := folder / "other.safetensors")
        rows.append([title, *against_reading(restride.diff, source, other)])
    print_table(["diff of SmolLM2 and", "reading (s)", "diff (s)", "ratio", "memory (MiB)"], rows)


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
