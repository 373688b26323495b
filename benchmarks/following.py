"""Measures workers that follow a trainer, against a safetensors file on S3: `python -m benchmarks.following [PART]...`

The model is SmolLM2-135M in bfloat16. The store is on SeaweedFS, and each hop is a link of 100 MB/s.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from obstore.store import S3Store

import restride
from benchmarks.links import Link, start_link
from benchmarks.timing import describe_machine, print_table, take_turns
from restride.formats.locate import locate
from tests.s3 import BUCKET, KEY, REGION, SECRET, environment_for, start_s3
from tests.servers import start_server

MODEL = "hf:HuggingFaceTB/SmolLM2-135M"
BYTES_PER_SECOND, SHARE, ROUNDS = 100e6, 0.015, 5
WORKERS: dict[str, dict[str, Any]] = {
    "a whole worker": {},
    "one of 3 llama-fused ranks": {"recipe": "llama-fused", "shard": (1, 3)},
    "an fp8-row worker": {"quantize": "fp8-row"},
}

Model = dict[str, torch.Tensor]


class Replica(NamedTuple):
    address: str
    to_s3: Link


class Site:
    """Makes servers and clients, each behind a link of its own."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack, self._s3 = stack, stack.enter_context(start_s3())
        self._folder, self._store = stack.enter_context(tempfile.TemporaryDirectory()), self._s3.new_store()

    def _link(self, address: str) -> Link:
        return self._stack.enter_context(start_link(address.removeprefix("http://"), BYTES_PER_SECOND))

    def replica(self) -> Replica:
        link, flags = self._link(self._s3.endpoint), ["--cache-dir", tempfile.mkdtemp(dir=self._folder)]
        server = start_server("--store", self._store, *flags, env=environment_for(f"http://{link.address}"))
        return Replica(self._stack.enter_context(server).address, link)

    def client(self, replica: Replica) -> tuple[restride.Client, Link]:
        link = self._link(replica.address)
        return self._stack.enter_context(restride.connect(link.address, shared_memory=False)), link

    def bucket(self) -> S3Store:
        endpoint = f"http://{self._link(self._s3.endpoint).address}"
        settings = {"access_key_id": KEY, "secret_access_key": SECRET, "region": REGION}
        settings |= {"endpoint": endpoint, "aws_endpoint_url_s3": endpoint}
        return S3Store(BUCKET, config=settings, client_options={"allow_http": True})  # type: ignore[arg-type]


def loaded() -> Model:
    return {name: tensor.clone() for name, tensor in safetensors.torch.load_file(locate(MODEL)).items()}


def bits_of(tensor: Any) -> np.ndarray:
    array = (
        tensor.view(getattr(torch, f"int{8 * tensor.itemsize}")).numpy() if isinstance(tensor, torch.Tensor) else tensor
    )
    array = array.array if isinstance(array, restride.Tensor) else array
    return array.view(f"u{array.itemsize}")


def nudge(model: Model, share: float = SHARE, random: np.random.Generator = np.random.default_rng(0)) -> None:  # noqa: B008
    """Changes this share of the elements. As in training, most move by one unit in the last place."""
    for tensor in model.values():
        bits = bits_of(tensor).view(np.int16).reshape(-1)
        chosen = np.flatnonzero(random.random(len(bits), np.float32) < share)
        units = (random.integers(0, 2, len(chosen), np.int16) * 2 - 1) * random.geometric(0.85, len(chosen))
        # The smallest values would wrap around to NaN.
        bits[chosen] += np.where(bits[chosen] & 0x7FFF < 64, abs(units), units).astype(np.int16)


def scramble(model: Model) -> None:
    """Leaves no element anything in common with what it was."""
    for tensor in model.values():
        tensor.normal_(0, 0.1)


def adamw_steps(model: Model, rate: float) -> Callable[[Model], None]:
    """Steps of next-token training on this file's own text, with float32 masters. Three have been taken already."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = MODEL.removeprefix("hf:")
    trained = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    batches = iter(
        AutoTokenizer.from_pretrained(folder)(Path(__file__).read_text(), return_tensors="pt").input_ids.split(128, 1)
    )
    optimizer = torch.optim.AdamW(trained.parameters(), rate)
    for parameter in trained.parameters():  # After a long run, masters lie anywhere between two bfloat16 values.
        parameter.data.view(torch.int32).add_(
            torch.randint(-0x7FFF, 0x8000, parameter.shape, dtype=torch.int32) * (parameter != 0)
        )

    def step(model: Model) -> None:
        trained(tokens := next(batches), labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        for name, tensor in model.items():
            tensor.copy_(trained.get_parameter(name).detach())

    for _ in range(3):
        step(model)
    return step


def changed_elements(before: dict[str, np.ndarray], after: Any) -> int:
    return sum(np.count_nonzero(bits_of(after[name]) != own) for name, own in before.items())


def copy_of(model: Any) -> dict[str, np.ndarray]:
    return {name: bits_of(tensor).copy() for name, tensor in model.items()}


def sizes(site: Site) -> None:
    """All that crosses a link is counted, with the headers of HTTP and of S3's requests."""
    replica, rows, config = site.replica(), [], locate(MODEL).parent / "config.json"
    (trainer, up), (worker, down) = site.client(replica), site.client(replica)
    for title, rate in ("1.5%, at random", 0.0), ("AdamW, 1e-6", 1e-6), ("AdamW, 1e-5", 1e-5):
        model, samples = loaded(), []
        step = adamw_steps(model, rate) if rate else nudge
        with trainer.publisher("policy", config=config, keep=2) as publisher:
            publisher.publish(model).result()
            held = [worker.fetch("policy", **options) for options in WORKERS.values()]
            for _ in range(3):
                before, counts = copy_of(model), (up.up_bytes, replica.to_s3.up_bytes)
                step(model)
                publisher.publish(model).result()
                changed = changed_elements(before, model)
                sample = [100 * changed / sum(own.size for own in before.values())]
                sample += [(up.up_bytes - counts[0]) / changed, (replica.to_s3.up_bytes - counts[1]) / changed]
                for weights, options in zip(held, WORKERS.values(), strict=True):
                    before, count = copy_of(weights), down.down_bytes
                    worker.fetch("policy", into=weights, have=weights.version, **options)
                    sample.append((down.down_bytes - count) / changed_elements(before, weights))
                samples.append(sample)
        for weights, options in zip(held, WORKERS.values(), strict=True):
            assert not changed_elements(copy_of(restride.convert(model, config=config, **options)), weights)
        rows.append([title, *map(statistics.median, zip(*samples, strict=True))])
    print_table(
        ["bytes for each changed element", "% changed", "up", "stored", *(f"to {own}" for own in WORKERS)], rows
    )


def frozen(site: Site) -> None:
    replica, model = site.replica(), loaded()
    trainer, up = site.client(replica)
    trainer.publish("policy", model, config=MODEL)
    changed = [model[f"model.layers.{layer}.self_attn.q_proj.weight"].add_(1) for layer in range(5)]
    counts, changed_bytes = (up.up_bytes, replica.to_s3.up_bytes), sum(tensor.nbytes for tensor in changed)
    trainer.publish("policy", model, config=MODEL)
    extra = [
        (now - count - changed_bytes) / 1e3
        for now, count in zip((up.up_bytes, replica.to_s3.up_bytes), counts, strict=True)
    ]
    print_table(
        ["a plain publish", "their KB", "KB more, sent", "KB more, stored"],
        [[f"5 of {len(model)} tensors changed", changed_bytes / 1e3, *extra]],
    )


def by_file(up: S3Store, down: S3Store, model: Model, held: Model) -> None:
    """Nothing touches a disk, and each transfer has several requests in flight."""
    up.put("policy.safetensors", safetensors.torch.save(model), max_concurrency=4)
    size_bytes, step_bytes = down.head("policy.safetensors")["size"], 8 << 20
    memory = np.empty(size_bytes, np.uint8)

    def get(begin: int) -> None:
        part = down.get_range("policy.safetensors", start=begin, end=min(begin + step_bytes, size_bytes))
        memory[begin : begin + step_bytes] = np.frombuffer(part, np.uint8)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(get, range(0, size_bytes, step_bytes)))
    data_start = 8 + int(memory[:8].view("<u8")[0])
    for name, entry in json.loads(memory[8:data_start].tobytes()).items():
        np.copyto(bits_of(held[name]).reshape(-1).view(np.uint8), memory[data_start:][slice(*entry["data_offsets"])])


@contextmanager
def following(
    site: Site, near: Replica, far: Replica, options: dict[str, Any], model: Model
) -> Iterator[Callable[[], None]]:
    """Gives a call that publishes, and returns once a watching worker holds the new weights."""
    (trainer, _), (worker, _), config = site.client(near), site.client(far), locate(MODEL).parent / "config.json"
    with trainer.publisher("policy", config=config, keep=3) as publisher:
        weights = worker.fetch("policy", publisher.publish(model).result(), **options)

        def step() -> None:
            publisher.publish(model)
            version = next(worker.watch("policy", after=weights.version))
            worker.fetch("policy", version, into=weights, have=weights.version, **options)

        yield step
    assert not changed_elements(copy_of(restride.convert(model, config=config, **options)), weights)


def delay(site: Site) -> None:
    one, other, model, held, rows = site.replica(), site.replica(), loaded(), loaded(), []
    file = partial(by_file, site.bucket(), site.bucket(), model, held)
    fused = WORKERS["one of 3 llama-fused ranks"]
    for title, change, far, options in [
        ("1.5% changed", nudge, one, {}),
        ("1.5% changed, a worker on another replica", nudge, other, {}),
        ("1.5% changed, one of 3 llama-fused ranks", nudge, one, fused),
        ("all changed, by a few units", partial(nudge, share=1), one, {}),
        ("all changed, to unrelated values", scramble, one, {}),
    ]:

        def before(name: str) -> None:
            if name == "restride":
                change(model)  # noqa: B023
            os.sync()

        with following(site, one, far, options, model) as step:
            before("restride"), step()
            seconds = take_turns(
                {"file": file, "restride": step}, rounds=ROUNDS, summary=statistics.median, before=before
            )
        rows.append([title, seconds["restride"], seconds["file"], seconds["file"] / seconds["restride"]])
    print_table(["from publish to a worker that holds the weights", "s", "by a file, s", "speedup"], rows)


def hops(site: Site) -> None:
    one, other, model, samples = site.replica(), site.replica(), loaded(), []
    (trainer, _), (worker, _) = site.client(one), site.client(other)
    for _ in range(3):
        scramble(model)
        times = [time.perf_counter()]
        trainer.publish("policy", model, config=locate(MODEL).parent / "config.json", keep=1)
        times.append(time.perf_counter())
        worker.fetch("policy", recipe="llama-fused")
        samples.append(np.diff([*times, time.perf_counter()]))
    hop_seconds = sum(tensor.nbytes for tensor in model.values()) / BYTES_PER_SECOND
    titles = "a whole publish, on to S3", "a llama-fused form, from S3 through a cold replica"
    print_table(
        ["over two hops", "s", "times one hop's"],
        [[title, seconds, seconds / hop_seconds] for title, seconds in zip(titles, np.median(samples, 0), strict=True)],
    )


def blocking(site: Site) -> None:
    from transformers import AutoModelForCausalLM

    module = AutoModelForCausalLM.from_pretrained(MODEL.removeprefix("hf:"), dtype=torch.float32)
    copies = {name: own.detach().bfloat16() for name, own in module.named_parameters()}
    trainer, futures = site.client(site.replica())[0], []
    with trainer.publisher("policy", dtype="bfloat16", keep=1) as publisher:
        contestants = {
            "restride": lambda: futures.append(publisher.publish(module)),
            "new": lambda: {name: own.detach().bfloat16() for name, own in module.named_parameters()},
            "kept": lambda: [copies[name].copy_(own.detach()) for name, own in module.named_parameters()],
        }
        seconds = take_turns(
            contestants, rounds=11, summary=statistics.median, before=lambda _: futures and futures[-1].result()
        )
    print_table(
        [
            "publisher.publish blocks",
            "ms",
            "over torch's cast into new tensors",
            "over its cast into tensors that it keeps",
        ],
        [
            [
                "float32 to bfloat16",
                1000 * seconds["restride"],
                *(seconds["restride"] / seconds[peer] for peer in ("new", "kept")),
            ]
        ],
    )


PARTS = {part.__name__: part for part in (sizes, frozen, delay, hops, blocking)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    print(f"{describe_machine()}\n")
    for part in parser.parse_args().parts or PARTS:
        with ExitStack() as stack:
            PARTS[part](Site(stack))


if __name__ == "__main__":
    main()
