"""Measures quantizing and dequantizing against their peers: `python -m benchmarks.quantize [codecs|files|memory]...`

ggml is a peer if llama-quantize is on PATH. torch.compile needs a C++ compiler, and takes minutes on the first run.
"""

import argparse
import json
import math
import multiprocessing
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import restride
from benchmarks.prepare import MIB, peak_anonymous_mib, sync, write_zeros
from benchmarks.relayout import use_cores
from benchmarks.timing import describe_machine, print_table, take_turns
from restride.values.table import FORMATS

GIB = 1 << 30
WEIGHT = "model.layers.0.mlp.up_proj.weight"
PEERS = ("torch", "torch.compile", "MLX", "ggml", "gguf")
_FP8_CONFIG = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_FAR_BEHIND = 3
"""A peer that is so many times slower than the best one is not timed again."""

Run = Callable[[], object]


def random_matrix(shape: tuple[int, int], seed: int = 0) -> Any:
    import torch

    return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * 0.02).bfloat16()


def check_close(title: str, theirs: Any, ours: Any, original: Any = None) -> None:
    """Of decoded values. An encoder, which is given its `original`, may round the other way but not lose more."""
    if theirs.equal(ours):
        return
    theirs, ours = theirs.float(), ours.float()
    if original is None:
        is_close = ((theirs - ours).abs() <= ours.abs().amax(-1, keepdim=True) / 64).all()
    else:
        their_error, our_error = (theirs - original).abs(), (ours - original).abs()
        is_close = their_error.norm() <= 1.1 * our_error.norm() and their_error.max() <= 2 * our_error.max()
    if not is_close:
        raise AssertionError(f"{title} differs from Restride by more than one rounding")


def best_setting(job: Any, settings: Iterable[Any]) -> tuple[float, Any]:
    """The seconds of the fastest, and that setting."""
    runs = {setting: setting.bound(job) for setting in settings}
    seconds = take_turns(runs, rounds=2, before=lambda _: None)
    best = min(seconds, key=seconds.__getitem__)
    return seconds[best], best


class Timed(NamedTuple):
    ours: float
    allocating: float
    """Ours without `into`."""
    copy: float
    peers: dict[str, float]
    best_peer: str
    """With its setting, and whether its bytes are ours."""

    @property
    def speedup(self) -> float:
        return min(self.peers.values()) / self.ours


def time_codec(client: restride.Client, action: str, format: str, options: argparse.Namespace) -> Timed:
    import torch

    from benchmarks import quantize_peers as peers

    def decoded(tensors: Mapping[str, Any]) -> Any:
        return client.convert(tensors, dequantize=True, dtype="bfloat16")[WEIGHT]

    original = random_matrix(options.shape)
    stored = client.convert({WEIGHT: original}, quantize=format)
    values = decoded(stored)
    if action == "encode":
        convert, job_values = partial(client.convert, {WEIGHT: original}, quantize=format), original
    else:
        convert, job_values = partial(client.convert, stored, dequantize=True, dtype="bfloat16"), values.clone()
    into = stored if action == "encode" else {WEIGHT: job_values}
    job = peers.Job(action, format, job_values, [stored[name] for name in FORMATS[format].names(WEIGHT)])
    written = list(into.values())[: len(FORMATS[format].tensors)]
    expected = [tensor.view(torch.uint8).clone() for tensor in written]

    def checked(name: str, run: Run) -> str:
        for tensor in written:
            tensor.view(torch.uint8).zero_()
        run()
        if all(tensor.view(torch.uint8).equal(own) for tensor, own in zip(written, expected, strict=True)):
            return "equal"
        theirs, given = (decoded(stored), original) if action == "encode" else (job_values, None)
        check_close(f"{name}, to {action} {format},", theirs, values, given)
        return "close"

    runs, seconds, notes = {"ours": partial(convert, into=into)}, {}, {}
    if checked("into=", runs["ours"]) != "equal":
        raise AssertionError(f"into= changes the result, to {action} {format}")
    torch.compiler.reset()
    for name in options.peers:
        if name == "MLX" and (run := peers.with_mlx(job)):
            notes[name] = checked(name, lambda run=run: peers.copy_from_mlx(job, run()))
            runs[name], seconds[name] = run, take_turns({name: run}, rounds=1, before=lambda _: None)[name]
        elif name != "MLX" and (settings := peers.SLAB_PEERS[name](job)):
            seconds[name], setting = best_setting(job, settings)
            runs[name] = setting.bound(job)
            notes[name] = f"{setting.rows} rows, {checked(name, runs[name])}"
    runs = {name: run for name, run in runs.items() if seconds.get(name, 0) < _FAR_BEHIND * min(seconds.values())}
    copies = dict(peers.plain_copy(original, values))
    seconds |= take_turns({**runs, **copies, "allocating": convert}, rounds=options.rounds)
    best = min(notes, key=seconds.__getitem__)
    copy, others = min(seconds[name] for name in copies), {name: seconds[name] for name in notes}
    return Timed(seconds["ours"], seconds["allocating"], copy, others, f"{best}, {notes[best]}")


def time_codecs(cores: int, options: argparse.Namespace) -> dict[str, Timed]:
    """For a new process, since libraries size their pools when they are imported."""
    use_cores(cores)
    with restride.connect() as client:
        return {
            f"{action} {format}": time_codec(client, action, format, options)
            for action in ("encode", "decode")
            for format in options.formats
        }


def codecs(options: argparse.Namespace, folder: Path) -> None:
    rows, columns = options.shape
    print(
        f"A bfloat16 matrix of {rows}x{columns}, in millions of weights a second. Everyone writes into existing memory,"
        "\nexcept in the column for new results. MLX reuses its own. The copy is of the bfloat16 matrix.\n",
        flush=True,
    )
    millions, by_cores = rows * columns / 1e6, {}
    for cores in options.cores:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            by_cores[cores] = results = pool.submit(time_codecs, cores, options).result()
        table = []
        for title, timed in results.items():
            seconds = [timed.ours, timed.allocating, timed.copy, *map(timed.peers.get, options.peers)]
            table.append([title, *(own and round(millions / own) for own in seconds), timed.best_peer, timed.speedup])
        print_table(
            [f"cores: {cores}", "Restride", "new results", "a copy", *options.peers, "best peer", "speedup"], table
        )
        summary = []
        for action in ("encode", "decode", ""):
            speedups = {title: timed.speedup for title, timed in results.items() if title.startswith(action)}
            worst = min(speedups, key=speedups.__getitem__)
            summary.append([action or "both", geometric_mean(speedups.values()), speedups[worst], worst])
        print_table(["speedup over the best peer", "geometric mean", "worst", "which is"], summary)
    if {1, 2} <= by_cores.keys():
        pairs = {title: (one, by_cores[2][title]) for title, one in by_cores[1].items()}
        table = [
            [title, one.ours / two.ours, one.copy / two.copy, two.copy / two.ours]
            for title, (one, two) in pairs.items()
        ]
        figures = list(zip(*table, strict=True))[1:]
        table += [["geometric mean", *map(geometric_mean, figures)], ["worst", *map(min, figures)]]
        print_table(["two cores / one", "Restride", "a copy", "Restride / a copy, on two"], table)


def layer_shapes(layer: int, shape: tuple[int, int]) -> dict[str, tuple[int, int]]:
    hidden, inner = shape
    shapes = {f"self_attn.{part}_proj": (hidden, hidden) for part in "qkvo"}
    shapes |= {"mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden), "mlp.down_proj": (hidden, inner)}
    return {f"model.layers.{layer}.{module}.weight": own for module, own in shapes.items()}


def layer_count(weights: float, shape: tuple[int, int]) -> int:
    return math.ceil(weights / sum(map(math.prod, layer_shapes(0, shape).values())))


def weight_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.safetensors"))


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in weight_files(folder))


def write_index(folder: Path, files_by_tensor: Mapping[str, str]) -> None:
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files_by_tensor}))


def write_models(client: restride.Client, folder: Path, options: argparse.Namespace) -> None:
    """The same layers in bfloat16 and in FP8, with a file for each layer."""
    from safetensors.torch import save_file

    matrices = [random_matrix(own, seed) for seed, own in enumerate(layer_shapes(0, options.shape).values())]
    for kind, config in (("bfloat16", {}), ("fp8-block", {"quantization_config": _FP8_CONFIG})):
        (model := folder / kind).mkdir()
        (model / "config.json").write_text(json.dumps({"dtype": "bfloat16", **config}))
        index = {}
        for layer in range(layer_count(options.files_gib * GIB, options.shape)):
            tensors = dict(zip(layer_shapes(layer, options.shape), matrices, strict=True))
            tensors = client.convert(tensors, quantize=kind) if config else tensors
            save_file(tensors, model / (name := f"model-{layer:05}.safetensors"), {"format": "pt"})
            index |= dict.fromkeys(tensors, name)
        write_index(model, index)


def best_script(
    client: restride.Client, action: str, format: str, source: Path, options: argparse.Namespace
) -> Callable[[Path], None]:
    """A script with the fastest torch codec, compiled already.

    Each thread maps a file, fills buffers that it keeps, and saves and syncs them. There is one thread more than there
    are cores, so that the disk's time is hidden.
    """
    import torch
    from safetensors.torch import load_file, save_file

    from benchmarks import quantize_peers as peers

    names, own = FORMATS[format].names, threading.local()
    samples = {shape: random_matrix(shape) for shape in layer_shapes(0, options.shape).values()}
    stored = {shape: [*client.convert({WEIGHT: one}, quantize=format).values()] for shape, one in samples.items()}
    jobs = [peers.Job(action, format, samples[shape], stored[shape]) for shape in samples]
    makers = [peers.with_torch, *([peers.with_compile] if "torch.compile" in options.peers else [])]
    torch.compiler.reset()
    settings = {job.values.shape: best_setting(job, [s for make in makers for s in make(job)])[1] for job in jobs}

    def convert_file(output: Path, layer: int, path: Path) -> dict[str, str]:
        tensors, shapes, results = load_file(path), layer_shapes(layer, options.shape), {}
        if not hasattr(own, "buffers"):
            like = stored if action == "encode" else {shape: [one] for shape, one in samples.items()}
            own.buffers = [
                [torch.empty_like(one) if one.ndim > 1 else one.clone() for one in like[shape]]
                for shape in shapes.values()
            ]
        for (name, shape), buffers in zip(shapes.items(), own.buffers, strict=True):
            if action == "encode":
                job = peers.Job(action, format, tensors[name], buffers)
            else:
                job = peers.Job(action, format, buffers[0], [tensors[part] for part in names(name)])
            settings[shape].bound(job, threads=1)()
            results |= zip(names(name) if action == "encode" else [name], buffers, strict=True)
        save_file(results, output / path.name)
        sync(output / path.name)
        return dict.fromkeys(results, path.name)

    def script(output: Path) -> None:
        output.mkdir()
        paths = weight_files(source)
        with ThreadPoolExecutor(peers.CORES + 1) as pool:
            indices = list(pool.map(partial(convert_file, output), range(len(paths)), paths))
        write_index(output, {name: file for index in indices for name, file in index.items()})

    return script


def only_write(data: bytes, size_bytes: int, count: int, output: Path) -> None:
    """As `count` files at once, each synced. The same few MiB are written again and again, so nothing is read."""

    def write(number: int) -> None:
        with (output / str(number)).open("wb") as file:
            for begin in range(0, size_bytes // count, len(data)):
                file.write(memoryview(data)[: size_bytes // count - begin])
        sync(output / str(number))

    output.mkdir()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write, range(count)))


def files_row(client: restride.Client, folder: Path, format: str | None, options: argparse.Namespace) -> list[object]:
    """Without a format, it decodes."""
    import torch

    from benchmarks import quantize_peers as peers

    source, output = folder / ("bfloat16" if format else "fp8-block"), folder / "output"
    converter = peers.compressed_tensors_converter(source, format)

    def with_converter(output: Path) -> None:
        torch.set_num_threads(peers.CORES)
        converter(output)
        torch.set_num_threads(1)
        for path in weight_files(output):
            sync(path)

    def clear(_: str = "") -> None:
        shutil.rmtree(output, ignore_errors=True)
        os.sync()

    def first_weight(model: Path) -> Any:
        recipe = {"rule": [{"match": WEIGHT, "dtype": "bfloat16"}, {"match": "*", "drop": True}]}
        return client.convert(model, dequantize=True, recipe=recipe, framework="torch")[WEIGHT]

    ours = partial(client.prepare, source, **({"quantize": format} if format else {"dequantize": True}))
    script = best_script(client, "encode" if format else "decode", format or "fp8-block", source, options)
    ours(output)
    size_bytes, config, expected = folder_bytes(output), (output / "config.json").read_text(), first_weight(output)
    with weight_files(output)[0].open("rb") as file:
        data = file.read(8 * MIB)
    rivals = {"script": script} | ({"converter": with_converter} if converter else {})
    seconds = {}
    for name, rival in rivals.items():
        clear()
        start = time.perf_counter()
        rival(output)
        seconds[name] = time.perf_counter() - start
        if name == "script":
            (output / "config.json").write_text(config)
        check_close(f"the {name}", first_weight(output), expected, first_weight(source) if format else None)
    if seconds.get("converter", 0) > _FAR_BEHIND * seconds["script"]:
        del rivals["converter"]
    writes = {f"write {count}": partial(only_write, data, size_bytes, count) for count in (1, 16)}
    runs = {name: partial(run, output) for name, run in {"ours": ours, **rivals, **writes}.items()}
    seconds |= take_turns(runs, rounds=options.file_rounds, before=clear)
    clear()
    speedups = [seconds[name] / seconds["ours"] if name in seconds else None for name in ("converter", "script")]
    sizes = [folder_bytes(source) // MIB, size_bytes // MIB]
    title = f"{source.name} to {format or 'bfloat16'}"
    return [title, *sizes, seconds["ours"], *speedups, *(seconds["ours"] / seconds[name] for name in writes)]


def files(options: argparse.Namespace, folder: Path) -> None:
    os.environ |= {"OMP_WAIT_POLICY": "passive", "TQDM_DISABLE": "1"}
    print("From files in the page cache to files on the disk: everyone syncs, and imports are excluded.\n", flush=True)
    with restride.connect() as client:
        write_models(client, folder, options)
        rows = [files_row(client, folder, format, options) for format in (None, "fp8-block", "int4")]
    rivals = ["x compressed-tensors", "x the best script", "time / one write's", "time / overlapped writes'"]
    print_table(["prepare", "MiB in", "MiB out", "seconds", *rivals], rows)


def memory(options: argparse.Namespace, folder: Path) -> None:
    """The model is a hole in its file, but the adapter is random, so the result is not zero."""
    from safetensors.torch import save_file

    rank, embedding = 32, (32 * options.shape[0], options.shape[0])
    weights = options.memory_gib * GIB - 2 * math.prod(embedding)
    shapes, types, factors = {"model.embed_tokens.weight": embedding}, {"model.embed_tokens.weight": "bfloat16"}, {}
    for layer in range(max(1, layer_count(weights, options.shape))):
        for name, (outputs, inputs) in layer_shapes(layer, options.shape).items():
            shapes |= {name: (outputs, inputs), f"{name}_scale_inv": (outputs // 128, inputs // 128)}
            types[name], module = "float8_e4m3fn", f"base_model.model.{name.removesuffix('.weight')}"
            factors[f"{module}.lora_A.weight"] = random_matrix((rank, inputs))
            factors[f"{module}.lora_B.weight"] = random_matrix((outputs, rank))
    model, adapter = folder / "model", folder / "adapter"
    model.mkdir()
    write_zeros(model / "model.safetensors", shapes, types)
    (model / "config.json").write_text(json.dumps({"dtype": "bfloat16", "quantization_config": _FP8_CONFIG}))
    adapter.mkdir()
    save_file(factors, adapter / "adapter_model.safetensors")
    modules = sorted({name.split(".")[-3] for name in factors})
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": modules}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    rows = []
    for format in ("int4", "mlx4"):
        start = time.perf_counter()
        peak = peak_anonymous_mib(model, folder / "out.safetensors", adapter=str(adapter), quantize=format)
        rows.append([f"fp8-block to {format}", round(peak), time.perf_counter() - start])
    title = f"{folder_bytes(model) // MIB} MiB, with an adapter of rank {rank}"
    print_table([title, "peak anonymous MiB", "seconds"], rows)


def main() -> None:
    parts = {part.__name__: part for part in (codecs, files, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", type=lambda name: parts.get(name) or parser.error(name))
    parser.add_argument("--shape", nargs=2, type=int, default=(4096, 7168), help="both multiples of 256")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS), help="for codecs")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS, help="torch is always one")
    parser.add_argument("--cores", nargs="+", type=int, default=(1, 2), help="for codecs")
    parser.add_argument("--rounds", type=int, default=7, help="for codecs")
    parser.add_argument("--file-rounds", type=int, default=3)
    parser.add_argument("--files-gib", type=float, default=1, help="of the FP8 model. In bfloat16 it is twice that")
    parser.add_argument("--memory-gib", type=float, default=5)
    options = parser.parse_args()
    options.shape, options.peers = tuple(options.shape), list(dict.fromkeys(["torch", *options.peers]))
    print(describe_machine(), end="\n\n", flush=True)
    for part in options.parts or parts.values():
        with tempfile.TemporaryDirectory() as folder:
            part(options, Path(folder))


if __name__ == "__main__":
    main()
