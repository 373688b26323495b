"""Checkpoints of many ranks beside torch's readers: `python -m benchmarks.checkpoints [speed|memory|planning]...`"""

import math
import shutil
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

import restride
from benchmarks.prepare import MIB, peak_anonymous_mib, run_parts, sync
from benchmarks.timing import print_table, take_turns

_LAYER = [(576, 576), (192, 576), (192, 576), (576, 576), (1536, 576), (1536, 576), (576, 1536), (576,), (576,)]
SMOLLM2 = [(49152, 576), *_LAYER * 30, (576,)]


def train(folder: Path) -> None:
    """One step of AdamW under FSDP2, on parameters with the shapes of SmolLM2-135M."""
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    model = torch.nn.ModuleList(torch.nn.Module() for _ in SMOLLM2)
    for layer, shape in zip(model, SMOLLM2, strict=True):
        layer.weight = torch.nn.Parameter(torch.rand(shape))
        fully_shard(layer, mesh=mesh)
        layer.weight.grad = torch.ones_like(layer.weight)
    (optimizer := torch.optim.AdamW(model.parameters())).step()
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.save(state, checkpoint_id=folder / "checkpoint")


def save_cast(state: dict[str, torch.Tensor], output: Path) -> None:
    output.mkdir()
    save_file({name: tensor.bfloat16() for name, tensor in state.items()}, output / "model.safetensors")
    sync(output / "model.safetensors")


def with_load(checkpoint: Path, output: Path) -> None:
    reader = dcp.FileSystemReader(checkpoint)
    entries = reader.read_metadata().state_dict_metadata
    names = [name for name in entries if name.startswith("model.")]
    state = {name: torch.empty(entries[name].size, dtype=entries[name].properties.dtype) for name in names}
    dcp.load(state, storage_reader=reader, no_dist=True)
    save_cast({name.removeprefix("model."): tensor for name, tensor in state.items()}, output)


def with_torch_save(checkpoint: Path, output: Path) -> None:
    dcp_to_torch_save(checkpoint, whole := output.with_suffix(".pt"))
    save_cast(torch.load(whole, mmap=True)["model"], output)
    whole.unlink()


def speed(client: restride.Client, folder: Path) -> None:
    imports = "from benchmarks.checkpoints import Path, train; from tests.formats.ranks import launch"
    subprocess.run([sys.executable, "-c", f"{imports}; launch(train, Path({str(folder)!r}), 4)"], check=True)
    checkpoint, recipe = folder / "checkpoint", {"rule": [{"match": "*", "dtype": "bfloat16"}]}
    contestants = {
        "ours": lambda: client.prepare(checkpoint, folder / "ours", recipe=recipe, config={}),
        "load": lambda: with_load(checkpoint, folder / "load"),
        "save": lambda: with_torch_save(checkpoint, folder / "save"),
    }
    seconds = take_turns(contestants, before=lambda name: shutil.rmtree(folder / name, ignore_errors=True))
    ours, theirs = (load_file(folder / name / "model.safetensors") for name in ("ours", "load"))
    assert all(torch.equal(ours[name], tensor) for name, tensor in theirs.items())
    print_table(
        ["FSDP2 with AdamW to a bfloat16 folder", "seconds", "x dcp.load", "x dcp_to_torch_save"],
        [["SmolLM2-135M, 4 ranks", seconds["ours"], *(seconds[peer] / seconds["ours"] for peer in ("load", "save"))]],
    )


def write_ranks(folder: Path, shapes: list[tuple[int, int]], ranks: int) -> Path:
    """torch's own writer saves each rank's rows in turn, so that many ranks need no processes."""

    def item(name: str, shape: tuple[int, int], rank: int) -> WriteItem:
        rows = shape[0] // ranks
        chunk = ChunkStorageMetadata(torch.Size((rank * rows, 0)), torch.Size((rows, shape[1])))
        data = TensorWriteData(chunk, TensorProperties(torch.float32), torch.Size(shape))
        return WriteItem(MetadataIndex(name, chunk.offsets), WriteItemType.SHARD, tensor_data=data)

    plans = [SavePlan([item(f"{at}.weight", shape, rank) for at, shape in enumerate(shapes)]) for rank in range(ranks)]
    plans, metadata = create_default_global_save_plan(plans)
    folder.mkdir()
    writer = dcp.FileSystemWriter(folder, sync_files=False)
    planner = SimpleNamespace(resolve_data=lambda item: torch.ones(item.tensor_data.chunk.sizes))
    writer.finish(metadata, [writer.write_data(plan, planner).wait() for plan in writer.prepare_global_plan(plans)])
    return folder


def memory(client: restride.Client, folder: Path) -> None:
    shapes = [(65536, 4096), *[(4096, 4096)] * 64]
    checkpoint, size_mib = write_ranks(folder / "checkpoint", shapes, 8), 4 * sum(map(math.prod, shapes)) // MIB
    transpose = {"rule": [{"match": "*", "from": "OI", "to": "IO"}]}
    jobs = {"cast": {"dtype": "bfloat16"}, "cast and transposed": {"dtype": "bfloat16", "recipe": transpose}}
    peaks = {name: peak_anonymous_mib(checkpoint, folder / "out.safetensors", **job) for name, job in jobs.items()}
    print_table(
        ["peak anonymous memory, 8 ranks", "model, MiB", "peak, MiB"],
        [[name, size_mib, round(peak_mib)] for name, peak_mib in peaks.items()],
    )


def planning(client: restride.Client, folder: Path) -> None:
    rows = []
    for ranks in (8, 80):
        checkpoint = write_ranks(folder / str(ranks), [(160, 16)] * 1000, ranks)
        jobs = {
            "plan": lambda source=checkpoint: client.prepare(source, "", dtype="bfloat16", dry_run=True),
            "run": lambda source=checkpoint: client.prepare(source, folder / "out.safetensors", dtype="bfloat16"),
        }
        seconds = take_turns(jobs, rounds=2)
        rows.append([ranks, seconds["plan"], seconds["plan"] / ranks * 1e3, seconds["run"]])
    print_table(["ranks of 1,000 tensors", "dry run, s", "microseconds a chunk", "prepare, s"], rows)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    run_parts(__doc__, speed, memory, planning)
