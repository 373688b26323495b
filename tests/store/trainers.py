"""What each rank of `test_ranks.py` does. Expected values come from torch's own gathering."""

import json
import os
import time
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh

import restride
from restride.api.store import publishing
from tests.arrays.ranks import sharded_net, square
from tests.refusals import failed, refused
from tests.store.models import keys_of, stored_bytes


def run(rank, world, folder, address, location):
    """Writes the outcome of each case: its failure, or an empty text."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/group", timedelta(seconds=60), world, rank)
    outcomes = {}
    with restride.connect(address, timeout=60) as client:
        for case in CASES:
            try:
                case(init_device_mesh("cpu", (world,)), client, location)
                outcomes[case.__name__] = ""
            except BaseException:
                outcomes[case.__name__] = traceback.format_exc()
            (folder / f"{rank}.json").write_text(json.dumps(outcomes))
            if outcomes[case.__name__]:
                break
    os._exit(0)


def assert_published(client, name, version, tensors, dtype=None):
    fetched = client.fetch(name, version, framework="torch")
    assert fetched.keys() == tensors.keys()
    for key, tensor in tensors.items():
        whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        whole = whole.to(dtype) if dtype and whole.is_floating_point() else whole
        assert fetched[key].dtype == whole.dtype and torch.equal(fetched[key], whole), key


def spread(mesh, placements, shape=(301, 203), seed=0):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return distribute_tensor(values, mesh, placements, src_data_rank=None)


def fsdp_with_tensor_parallelism_trains_and_publishes(mesh, client, location):
    net = sharded_net(square(mesh)).float()
    optimizer = torch.optim.SGD(net.parameters(), 0.1, foreach=False)
    with client.publisher("net", dtype="bfloat16", keep=2) as publisher:
        for step in range(3):
            future = publisher.publish(net, step=step)
            expected = {
                key: own.full_tensor() if isinstance(own, DTensor) else own for key, own in net.state_dict().items()
            }
            net(torch.tensor([0, 1])).sum().backward()
            optimizer.step()
            assert future.result() == step + 1
            assert_published(client, "net", step + 1, expected, torch.bfloat16)
    fetched = client.fetch("net")
    assert fetched["head.weight"] is fetched["embed.weight"]


def every_placement_sends_only_its_changes(mesh, client, location):
    flat = square(mesh)
    model = {
        "rows": spread(mesh, [Shard(0)]),
        "columns": spread(mesh, [Shard(1)], (1500, 1101)),
        "deep": spread(mesh, [Shard(2)], (2, 3, 5)),
        "tiles": spread(flat, [Shard(1), Shard(0)]),
        "hybrid": spread(flat, [Replicate(), Shard(0)]),
        "scalar": spread(mesh, [Replicate()], ()),
        "empty": spread(mesh, [Shard(0)], (0, 3)),
        "plain": torch.arange(5),
    }
    with client.publisher("placed") as publisher:
        publisher.publish(model).result()
        dist.barrier()
        before = stored_bytes(location)
        dist.barrier()
        for name in "rows", "columns", "tiles":
            model[name].to_local()[::9, ::7] += 1e-3
        assert_published(client, "placed", publisher.publish(model).result(), model)
    assert stored_bytes(location) - before < 150_000
    assert_published(client, "placed", client.publish("placed", model, keep=1), model)


def pieces_are_stored_whole_again(mesh, client, location):
    model = {"columns": spread(mesh, [Shard(1)], (64, 64))}
    with client.publisher("dense", keep=1) as publisher:
        for _ in range(6):
            model["columns"].to_local().mul_(1.0001)
            assert_published(client, "dense", publisher.publish(model).result(), model)
            dist.barrier()
    assert len({key[:46] for key in keys_of(location, "bundles/dense") if "changes" in key}) < 4 * mesh.size()


def the_stages_of_a_pipeline_make_one_model(mesh, client, location):
    stages = [DeviceMesh("cpu", [0, 1]), DeviceMesh("cpu", list(range(2, mesh.size())))]
    stage = int(dist.get_rank() > 1)
    model = {f"stage{stage}": spread(stages[stage], [Shard(0)], seed=stage), "norm.running_mean": torch.ones(1) * stage}
    fetched = client.fetch("staged", client.publish("staged", model), framework="torch")
    assert torch.equal(fetched[f"stage{stage}"], model[f"stage{stage}"].full_tensor())
    assert len(fetched) == 3 and fetched["norm.running_mean"] == 0


def a_refusal_reaches_every_rank(mesh, client, location):
    rank, model = dist.get_rank(), {"w": spread(mesh, [Shard(0)])}
    client.publish("refused", model, step=5)
    with refused("STALE_STEP"):
        client.publish("refused", model, step=5)
    with refused("SHARDS_MISMATCH", "step"):
        client.publish("refused", model, step=6 + rank)
    with refused("SHARDS_MISMATCH", "different values", "mine"):
        client.publish("refused", model | {"mine": torch.tensor(rank)})
    with refused("INVALID_ARGUMENT", "rank 2", "keep"):
        client.publish("refused", iter(model.items()), keep=0 if rank == 2 else 1)
    with refused("FILE_NOT_FOUND", "rank 3"):
        client.publish("refused", model, config=location / "absent.json" if rank == 3 else None)
    with refused("UNSUPPORTED_TENSOR", "Partial"):
        client.publish("refused", {"w": DTensor.from_local(torch.ones(2), mesh, [Partial()])})
    with refused("INVALID_ARGUMENT", "keep would delete"):
        client.publish("refused", {"w": spread(mesh, [Shard(0)], (0, 2)), "v": model["w"] + 1}, keep=1)
    with client.publisher("refused", dtype="float16") as publisher:
        model["w"].to_local()[0, 0] = 1e9 if rank == 1 else 0
        publisher.publish(model)
        model["w"].to_local()[0, 0] = 0
        with refused("CAST_OVERFLOW", "rank 1"):
            publisher.publish(model)
        assert publisher.publish(model).result() == 2
    dist.barrier()
    assert not keys_of(location, "markers")
    assert len({key[:48] for key in keys_of(location, "bundles/refused")}) == 2 * (mesh.size() + 1)
    dist.barrier()


def a_base_that_goes_between_the_parts_and_the_commit_is_not_needed(mesh, client, location):
    def deleting_first(ranks, prepared, send):
        def sending(header, pieces):
            if header.part_ids and not (header.shares_nothing or header.abandons_parts):
                client.delete("gone")
            return send(header, pieces)

        return together(ranks, prepared, sending)

    model, together = {"w": spread(mesh, [Shard(0)])}, publishing.publish_together
    client.publish("gone", model)
    publishing.publish_together = deleting_first
    try:
        assert_published(client, "gone", client.publish("gone", model), model)
    finally:
        publishing.publish_together = together


def a_slow_rank_is_waited_for_and_a_late_one_only_fails_that_publish(mesh, client, location):
    def slowly(*_):
        time.sleep(3 if dist.get_rank() == 1 else 0)

    model, hurried = (
        {"w": spread(mesh, [Shard(0)])},
        restride.connect(store=location, cache_dir=location.parent / "cache"),
    )
    hurried._session.transport.models().timeout_seconds = 2
    with hurried.publisher("slow", progress=slowly) as publisher:
        dist.barrier()
        assert publisher.publish(model).result() == 1
        time.sleep(4 if dist.get_rank() == 2 else 0)
        assert publisher.publish(model).exception().reason == "RANK_FAILED"
        with failed("RANK_FAILED"):
            publisher.publish(model)
        dist.barrier()
        assert publisher.publish(model).result() == 2


def if_a_rank_dies_the_others_fail_and_no_version_appears(mesh, client, location):
    def die(*_):
        if dist.get_rank() == 1:
            os._exit(0)

    start = time.monotonic()
    with failed("RANK_FAILED", "another rank has stopped"):
        client.publish("doomed", {"w": spread(mesh, [Shard(0)])}, progress=die)
    assert "doomed" not in client.list_models() and time.monotonic() - start < 30


CASES = [
    fsdp_with_tensor_parallelism_trains_and_publishes,
    every_placement_sends_only_its_changes,
    pieces_are_stored_whole_again,
    the_stages_of_a_pipeline_make_one_model,
    a_refusal_reaches_every_rank,
    a_base_that_goes_between_the_parts_and_the_commit_is_not_needed,
    a_slow_rank_is_waited_for_and_a_late_one_only_fails_that_publish,
    if_a_rank_dies_the_others_fail_and_no_version_appears,
]
