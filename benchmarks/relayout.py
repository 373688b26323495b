"""The executor beside its peers and a true copy: `python -m benchmarks.relayout`.

Needs a C compiler, torch, jax, onnx, onnxruntime, OpenCV and, for `--chart`, matplotlib. oneDNN joins in if libdnnl is
installed.
"""

import argparse
import multiprocessing
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from benchmarks import relayout_cases
from benchmarks.relayout_calls import HEADER, measure_calls
from benchmarks.relayout_cases import Case
from benchmarks.relayout_copy import evict, true_copies
from benchmarks.timing import describe_machine, print_table, take_turns
from restride_server.kernel import kernel_path, thread_count

# A peer that takes this many times as long as the best one is timed only once. Casts are reported peer by peer.
_FAR_BEHIND, _FAR_BEHIND_IN_A_CAST = 3, 12


@dataclass(frozen=True)
class Speeds:
    """As fractions of a true copy's. For a cast, that copy has as many bytes in and out together."""

    copy_gb_per_second: float
    restride: float
    peers: dict[str, float]

    @property
    def over_best_peer(self) -> float:
        return self.restride / max(self.peers.values())


@dataclass(frozen=True)
class Result:
    name: str
    warm: Speeds
    """Each call follows one just like it."""
    cold: Speeds
    """Each call starts with its arrays in no cache."""


def measure(case: Case, rounds: int) -> Result:
    # The peers size their pools on import, which must wait until the process has its affinity.
    from benchmarks.relayout_peers import PEERS, Contestant, with_restride

    x = case.source()
    expected = case.expected(x)
    out = case.empty(expected.shape, expected.dtype)
    makers = {"Restride": with_restride, **PEERS}
    contestants = {name: made for name, make in makers.items() if (made := make(case, x, out))}
    for name, contestant in contestants.items():
        out.view(np.uint8).fill(127)
        result = np.asarray(contestant.run())
        # Peers may scale in another order, or fuse the multiplication and the addition.
        is_close = case.is_normalised and name in PEERS and np.allclose(result, expected, atol=1e-5)
        if not is_close and not np.array_equal(result.view(np.uint8), expected.view(np.uint8)):
            raise AssertionError(f"{name} is wrong on {case.name}")

    copied_bytes = (x.nbytes + out.nbytes) // 2
    ends = [np.ones(copied_bytes, np.uint8) for _ in range(2)] if case.target else [x, out]
    copies = true_copies(*ends, thread_count())
    contestants |= {name: Contestant(run) for name, run in copies.items()}
    runs = {name: contestant.run for name, contestant in contestants.items()}

    def cool(name: str) -> None:
        given = [(array.ctypes.data, array.nbytes) for array in (ends if name in copies else (x, out))]
        for memory in contestants[name].own_memory() or given:
            evict(*memory)

    def speeds(seconds: Mapping[str, float]) -> Speeds:
        limit = min(seconds[name] for name in copies)
        peers = {name: limit / seconds[name] for name in PEERS if name in seconds}
        return Speeds(copied_bytes / limit / 1e9, limit / seconds["Restride"], peers)

    first = take_turns(runs, rounds=1, before=lambda _: None)
    best_peer = min(first[name] for name in PEERS if name in first)
    slowest = (_FAR_BEHIND_IN_A_CAST if case.target else _FAR_BEHIND) * best_peer
    runs = {name: run for name, run in runs.items() if name not in PEERS or first[name] < slowest}
    warm = take_turns(runs, rounds=rounds, before=lambda name: runs[name]())
    return Result(case.name, speeds(first | warm), speeds(take_turns(runs, rounds=rounds, before=cool)))


def use_cores(count: int) -> None:
    # Idle OpenMP threads that spin would take a core from the next contestant.
    os.environ["OMP_WAIT_POLICY"] = "passive"
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:count])
    else:
        os.environ["RESTRIDE_THREADS"] = os.environ["OMP_NUM_THREADS"] = str(count)


def peers_in(results: Sequence[Result]) -> list[str]:
    return list(dict.fromkeys(peer for result in results for peer in result.warm.peers))


def report(results: Sequence[Result]) -> None:
    def row_of(warm: Speeds, cold: Speeds) -> list[float | None]:
        over_peers = [warm.restride / warm.peers[peer] if peer in warm.peers else None for peer in peers]
        return [
            warm.copy_gb_per_second,
            warm.restride,
            *over_peers,
            warm.over_best_peer,
            cold.restride,
            cold.over_best_peer,
        ]

    peers = peers_in(results)
    rows = [row_of(result.warm, result.cold) for result in results]
    columns = [[value for value in column if value] for column in zip(*rows, strict=True)]
    print_table(
        [
            "case",
            "copy GB/s",
            "/ copy",
            *(f"/ {peer}" for peer in peers),
            "/ best peer",
            "cold / copy",
            "cold / best peer",
        ],
        [
            *([result.name, *row] for result, row in zip(results, rows, strict=True)),
            ["geometric mean", *map(geometric_mean, columns)],
            ["lowest", *map(min, columns)],
        ],
    )
    print(f"Below 0.95 of the best peer, warm: {sum(result.warm.over_best_peer < 0.95 for result in results)}\n")


def draw(results_by_cores: dict[int, list[Result]], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4 + 3.5 * len(results_by_cores), 6), layout="constrained")
    panels = figure.subplots(1, len(results_by_cores), sharex=True, sharey=True, squeeze=False)[0]
    for panel, (cores, results) in zip(panels, results_by_cores.items(), strict=True):
        names = [result.name for result in results]
        panel.barh(names, [result.warm.restride for result in results], 0.7, color="#a8cbee", label="Restride")
        for peer, marker in zip(peers_in(results), "os^Dv", strict=False):
            panel.plot([r.warm.peers.get(peer, np.nan) for r in results], names, marker, markersize=5, label=peer)
        panel.axvline(1, color="grey", linewidth=1)
        panel.set(title=f"{cores} core{'s' * (cores > 1)}", xlabel="speed, where a true copy is 1")
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=7, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "restride"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    suites = [
        "calls",
        "models",
        "more-models",
        "matrices",
        "unchanged",
        "channels",
        "casts",
        "images",
        "random",
        "sizes",
    ]
    parser.add_argument("--suites", nargs="+", choices=suites, default=suites)
    parser.add_argument("--cores", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5, help="samples of each contestant, of which the best counts")
    parser.add_argument("--count", type=int, default=40, help="how many random shapes")
    parser.add_argument("--seed", type=int, default=0, help="of the random shapes")
    parser.add_argument("--chart", type=Path, help="draw the models suite into this .svg or .png file")
    arguments = parser.parse_args()
    cases = {
        "models": relayout_cases.MODEL_CASES,
        "more-models": relayout_cases.MORE_MODEL_CASES,
        "matrices": relayout_cases.MATRIX_CASES,
        "unchanged": relayout_cases.UNCHANGED_CASES,
        "channels": relayout_cases.CHANNEL_CASES,
        "casts": relayout_cases.CAST_CASES,
        "images": relayout_cases.IMAGE_CASES,
        "random": relayout_cases.random_cases(arguments.count, arguments.seed),
        "sizes": relayout_cases.size_cases(),
    }

    print(f"{describe_machine()}, {kernel_path()} kernels. Each ratio is Restride's speed over another's.\n")
    charted = {}
    for cores in arguments.cores:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), use_cores, (cores,)) as process:
            for suite in sorted(arguments.suites, key=suites.index):
                print(f"{suite}, cores: {cores}\n")
                if suite == "calls":
                    print_table(HEADER, process.submit(measure_calls, arguments.rounds).result())
                    continue
                results = [process.submit(measure, case, arguments.rounds).result() for case in cases[suite]]
                report(results)
                if suite == "models":
                    charted[cores] = results
    if arguments.chart and charted:
        draw(charted, arguments.chart)


if __name__ == "__main__":
    main()
