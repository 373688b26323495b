"""A trainer of two FSDP2 ranks and four workers, through the real nginx, on three replicas and S3."""

import asyncio
import multiprocessing
from contextlib import ExitStack, contextmanager

import pytest
import torch

import restride
from tests.deploy import trainer
from tests.deploy.fleet import READ_TOKEN, until
from tests.deploy.proxy import HOSTS, TOKEN, start_proxy, start_replicas
from tests.deploy.trainer import NAME

SHARDS = 3
_FUSED = {"q_proj": ("qkv_proj", "q_proj", "k_proj", "v_proj"), "gate_proj": ("gate_up_proj", "gate_proj", "up_proj")}
_SHARDED_AXES = {"embed_tokens": 0, "lm_head": 0, "o_proj": 1, "down_proj": 1}


def fused(state, rank):
    """A rank of Megatron's tensor parallelism."""
    result = {}
    for name, tensor in state.items():
        if (layer := name.split(".")[-2]) in _FUSED:
            joined, *parts = (name.replace(layer, other) for other in _FUSED[layer])
            result[joined] = torch.cat([state[part].chunk(SHARDS)[rank] for part in parts])
        elif layer in _SHARDED_AXES:
            result[name] = tensor.chunk(SHARDS, _SHARDED_AXES[layer])[rank]
        elif tensor.ndim == 1:
            result[name] = tensor
    return result


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype, name
        assert torch.equal(found[name].view(torch.int16), tensor.view(torch.int16)), name


class Worker:
    """Follows the tag `prod`, in place. Without a rank, it is a transformers module."""

    def __init__(self, rank=None):
        self.rank, self.versions = rank, []
        self.held = trainer.llama().bfloat16() if rank is None else None

    async def follow(self, address):
        options = {} if self.rank is None else {"recipe": "llama-fused", "shard": (self.rank, SHARDS)}
        async with restride.connect_async(address, token=READ_TOKEN, shared_memory=False) as client:
            async for version in client.watch(NAME, tag="prod"):
                if self.held is None:
                    self.held = await client.fetch(NAME, version, framework="torch", **options)
                else:
                    have = self.versions[-1] if self.versions else None
                    await client.fetch(NAME, version, into=self.held, have=have, **options)
                self.versions.append(version)

    def assert_holds(self, state):
        if self.rank is None:
            assert_same_bits(self.held.state_dict(), state)
        else:
            assert_same_bits(self.held, fused(state, self.rank))


@contextmanager
def start_trainer(folder, address):
    """Gives a pipe to each rank."""
    context, pipes = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload(["torch._dynamo", trainer.__name__])
    with ExitStack() as stack:
        for rank in range(trainer.RANKS):
            near, far = context.Pipe()
            with far:
                (process := context.Process(target=trainer.run, args=(rank, folder, address, far))).start()
            stack.callback(process.join)
            stack.callback(process.kill)
            pipes.append(stack.enter_context(near))
        yield pipes


async def ask(pipes, message):
    for pipe in pipes:
        pipe.send(message)
    await until(lambda: all(pipe.poll() for pipe in pipes))
    return [pipe.recv() for pipe in pipes]


@pytest.fixture
def deployment(program, compose, s3, tmp_path):
    """No replica can use what another has cached."""
    variables = {"RESTRIDE_STORE": s3.new_store(), "RESTRIDE_READ_TOKEN": READ_TOKEN, **s3.environment}
    with start_proxy(program("nginx"), HOSTS) as proxy, ExitStack() as stack:
        replicas = (
            start_replicas(compose, proxy, [host], RESTRIDE_CACHE_DIR=str(tmp_path / host), **variables)
            for host in HOSTS
        )
        yield proxy, [server for own in replicas for server in stack.enter_context(own)]


@pytest.mark.slow
async def test_workers_follow_a_tag_bit_for_bit_through_a_rollback_while_a_replica_dies(deployment, tmp_path):
    (proxy, servers), workers = deployment, [Worker(), *map(Worker, range(SHARDS))]

    async def promote(version):
        number = await client.tag(NAME, "prod", version)
        await until(lambda: all(worker.versions[-1:] == [number] for worker in workers))
        for worker in workers:
            worker.assert_holds(torch.load(tmp_path / f"{number * 10}.pt"))

    async def release(version, *, kills=False):
        answers = await ask(ranks, (version * 10, kills))
        if kills:
            uploading = [server for server in servers if server.metric("restride_memory_in_use_bytes")]
            victim = max(uploading, key=lambda server: server.metric("restride_watchers"))
            victim.process.kill()
            answers = await ask(ranks, "go on")
        assert answers == [version] * trainer.RANKS
        await promote(version)

    with start_trainer(tmp_path, proxy.address) as ranks:
        async with restride.connect_async(proxy.address, token=TOKEN) as client, asyncio.TaskGroup() as group:
            following = [group.create_task(worker.follow(proxy.address)) for worker in workers]
            await release(1)
            await release(2)
            await client.tag(NAME, "good", "prod")
            await release(3)
            await release(4, kills=True)
            await release(5)
            await promote("good")
            await release(6)
            stored = [(own.version, own.step, own.tags) for own in await client.versions(NAME)]
            for task in following:
                task.cancel()

    assert stored == [(2, 20, ["good"]), (5, 50, []), (6, 60, ["prod"])]
    assert all(worker.versions == [1, 2, 3, 4, 5, 2, 6] for worker in workers)
    assert all(any((tmp_path / host).iterdir()) for host in HOSTS)

    # After the first version, only differences went up, and came down.
    calls = [call for server in servers for call in server.logs("call")]
    publishes = [call for call in calls if call["operation"] == "Publish"]
    model_bytes = sum(tensor.nbytes for tensor in workers[0].held.parameters())
    assert 1.01 < sum(call.get("input_bytes", 0) for call in publishes) / model_bytes < 1.5
    fetches = [call for call in calls if call["operation"] == "Fetch" and call.get("version", 1) > 1]
    assert not any("no_differences" in call for call in fetches)
    assert 0.01 < sum(call.get("output_bytes", 0) for call in fetches) / model_bytes < 1.5
