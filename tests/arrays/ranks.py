"""What each rank of `test_distributed.py` does. Expected values come from torch's own gathering."""

import json
import os
import traceback
from contextlib import contextmanager
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import restride
from restride.pipeline.run import Runner
from restride.remote.transport.model_streams import Download
from tests.refusals import refused

FUSE = {"match": ["q", "k"], "rename": "qk", "from": "OI", "to": "IO", "join": "O"}


class Net(torch.nn.Module):
    """Its rows divide among no number of ranks, and some ranks get none of `gate` and of the tied pair."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.head = torch.nn.Embedding(2, 6), torch.nn.Linear(6, 2, bias=False)
        self.up, self.down = torch.nn.Linear(6, 10), torch.nn.Linear(10, 6)
        self.gate = torch.nn.Linear(6, 1)
        self.head.weight = self.embed.weight
        self.register_buffer("steps", torch.tensor(seed))

    def forward(self, tokens):
        hidden = self.down(self.up(self.embed(tokens)))
        return self.head(hidden) + self.gate(hidden)


def run(rank, world, folder, address):
    """Writes the outcome of each case: its failure, or an empty text."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/group{world}", timedelta(seconds=60), world, rank)
    outcomes = {}
    with restride.connect(address, shared_memory=False) as client:
        for case in CASES:
            try:
                case(init_device_mesh("cpu", (world,)), folder, client)
                outcomes[case.__name__] = ""
            except BaseException:
                outcomes[case.__name__] = traceback.format_exc()
                break
    (folder / f"{world}-{rank}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()


def zeros_like(tensors, mesh, placements, dtype=None):
    return {
        name: distribute_tensor(torch.zeros_like(tensor, dtype=dtype), mesh, placements, src_data_rank=None)
        for name, tensor in tensors.items()
    }


def assert_holds(into, expected):
    assert into.keys() <= expected.keys()
    for name, tensor in into.items():
        whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        assert torch.equal(whole, expected[name].to(whole.dtype)), name


def both(client, name, source, **options):
    """Fills `into` with `convert`, and with `fetch` from the version of this name."""
    yield lambda into: restride.convert(source, into=into, **options)
    yield lambda into: client.fetch(name, into=into, **options)


def sharded_net(mesh):
    net = Net(1).to(torch.bfloat16)
    if mesh.ndim == 2:
        parallelize_module(net, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    fully_shard(net.up, mesh=mesh["dp"] if mesh.ndim == 2 else mesh)
    return fully_shard(net, mesh=mesh["dp"] if mesh.ndim == 2 else mesh)


def square(mesh):
    return init_device_mesh("cpu", (mesh.size() // 2, 2) if mesh.size() == 4 else (1, 3), mesh_dim_names=("dp", "tp"))


def fsdp2_alone_and_over_tensor_parallelism(mesh, folder, client):
    expected, tokens = Net(0).state_dict(), torch.tensor([0, 1])
    for own in (mesh, square(mesh)) if mesh.size() == 4 else (mesh,):
        for fill in both(client, "net", Net(0)):
            net = sharded_net(own)
            net(tokens)  # This leaves the root's parameters gathered.
            fill(net)
            assert torch.allclose(net(tokens).float(), Net(0)(tokens), atol=0.05)
            assert_holds(net.state_dict(), expected)


def one_of_two_tied_names(mesh, folder, client):
    for fill in both(client, "net", Net(0), like=sharded_net(mesh)):
        net = sharded_net(mesh)
        fill(pair for pairs in (net.named_parameters(), net.named_buffers()) for pair in pairs)
        assert_holds(net.state_dict(), Net(0).state_dict())
    untied = {name: tensor for name, tensor in Net(0).state_dict().items() if name != "head.weight"}
    restride.convert(untied, into=(state := sharded_net(mesh).state_dict()))
    assert_holds(state, Net(0).state_dict())


def placements_with_a_rule_and_a_cast(mesh, folder, client):
    source, grid = load_file(folder / "qk.safetensors"), square(mesh)
    expected = {"qk": torch.cat([source["q"], source["k"]]).T * 2}
    layouts = [(mesh, [one]) for one in (Shard(0), Shard(1), Replicate(), _StridedShard(1, split_factor=2))]
    layouts += [(grid, pair) for pair in ([Shard(1), Shard(1)], [Shard(1), Shard(0)], [Replicate(), Shard(1)])]
    for own, placements in layouts:
        for fill in both(client, "qk", source, recipe={"rule": [FUSE | {"scale": 2}]}):
            fill(into := zeros_like(expected, own, placements, torch.float16))
            assert_holds(into, expected)


def backwards(mesh, folder, client):
    source = load_file(folder / "qk.safetensors")
    fused = {"qk": torch.cat([source["q"], source["k"]]).T}
    restride.convert(fused, recipe={"rule": [FUSE]}, reverse=True, into=(into := zeros_like(source, mesh, [Shard(0)])))
    assert_holds(into, source)


def a_stack_of_folded_weights(mesh, folder, client):
    source = load_file(folder / "folded.safetensors")
    rule = {"match": ["{n}.g", "{n}.v"], "rename": "w", "fold": "weight_norm", "stack": "n"}
    expected = restride.convert(source, recipe={"rule": [rule]})
    for fill in both(client, "folded", source, recipe={"rule": [rule]}):
        fill(into := zeros_like(expected, mesh, [Shard(0)]))
        assert_holds(into, expected)


def decoded_and_merged(mesh, folder, client):
    options = {"dequantize": True, "dtype": "float32"}
    plain = restride.convert(folder / "int4", framework="torch", **options)
    merged = restride.convert(folder / "int4", framework="torch", adapter=folder / "lora", **options)
    for placement in (Shard(0), Shard(-1)):
        for fill in both(client, "int4", folder / "int4", **options):
            fill(into := zeros_like(plain, mesh, [placement]))
            assert_holds(into, plain)
        restride.convert(folder / "int4", into=into, adapter=folder / "lora", **options)
        assert_holds(into, merged)


def ranks_outside_the_mesh(mesh, folder, client):
    pair, source = DeviceMesh("cpu", [2, 0]), Net(0).state_dict()
    for fill in both(client, "net", source):
        into = zeros_like({name: source[name] for name in source if name != "steps"}, pair, [Shard(0)])
        fill(into := into | zeros_like({"steps": source["steps"]}, pair, [Replicate()]))
        if pair.get_coordinate() is not None:
            assert into["up.weight"].to_local().equal(source["up.weight"].chunk(2)[pair.get_coordinate()[0]])
            assert into["steps"].to_local() == source["steps"]


@contextmanager
def no_collective():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield
    assert not [event.name for event in profile.events() if "c10d" in event.name or "gloo" in event.name]


def only_its_own_bytes(mesh, folder, client):
    source = load_file(folder / "wide.safetensors")
    for placement in (Shard(0), Shard(1)):
        into = zeros_like(source, mesh, [placement])
        own_bytes, fill, taken = into["w"].to_local().nbytes, Runner.fill, []

        def counting(runner, conversion, sink, fill=fill, taken=taken):
            parts = (part for at in sink.order for part in conversion.tensor_map.outputs[at].parts)
            taken += [4 * box.elements for part in parts for box in part.boxes]
            fill(runner, conversion, sink)

        with mock.patch.object(Runner, "fill", counting), no_collective():
            restride.convert(folder / "wide.safetensors", into=into)
        assert sum(taken) == own_bytes
        assert_holds(into, source)
        into = zeros_like(source, mesh, [placement])
        with mock.patch.object(Download, "_accept", autospec=True, side_effect=Download._accept) as accept:
            client.fetch("wide", into=into)
        assert own_bytes <= sum(len(call.args[2]) for call in accept.call_args_list) <= own_bytes + 8192
        assert_holds(into, source)


def refusals(mesh, folder, client):
    source = load_file(folder / "wide.safetensors")
    into = zeros_like(source, mesh, [Shard(0)])
    for fill in both(client, "wide", source):
        with refused("UNSUPPORTED_TENSOR", "w:", "Partial"):
            fill({"w": DTensor.from_local(source["w"].clone(), mesh, [Partial()])})
        with refused("UNSUPPORTED_TENSOR", "w:", "meta"):
            fill({"w": into["w"].to("meta")})
        # This rank's part has just the shape of the result.
        with refused("TARGET_MISMATCH", "misshapen", str(source["w"].shape[0] * mesh.size())):
            fill({"w": DTensor.from_local(source["w"].clone(), mesh, [Shard(0)])})
    for call in (restride.convert, lambda it: restride.prepare(it, folder / "no")):
        with refused("UNSUPPORTED_TENSOR", "w:", "DTensor"):
            call(into)
    assert not (folder / "no").exists()
    encoded = restride.convert(folder / "base", quantize="int4:32", framework="torch")
    for fill in both(client, "int4", folder / "base", quantize="int4:32"):
        with refused("INVALID_QUANTIZATION", "DTensor"):
            fill(zeros_like(encoded, mesh, [Shard(0)]))


CASES = (
    fsdp2_alone_and_over_tensor_parallelism,
    one_of_two_tied_names,
    placements_with_a_rule_and_a_cast,
    backwards,
    a_stack_of_folded_weights,
    decoded_and_merged,
    ranks_outside_the_mesh,
    only_its_own_bytes,
    refusals,
)
