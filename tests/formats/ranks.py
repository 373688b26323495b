"""Has torch save checkpoints from several gloo processes, each beside the whole tensors that it should equal.

python -m tests.formats.ranks FOLDER [megatron]
"""

import multiprocessing
import os
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": 50,
    "tie_word_embeddings": False,
}


def llama_weights():
    shapes = {"model.embed_tokens": (50, 128), "model.norm": (128,), "lm_head": (50, 128)}
    layer = {f"self_attn.{kind}_proj": (128, 128) for kind in "qkvo"}
    layer |= {"mlp.gate_proj": (256, 128), "mlp.up_proj": (256, 128), "mlp.down_proj": (128, 256)}
    layer |= {"input_layernorm": (128,), "post_attention_layernorm": (128,)}
    shapes |= {f"model.layers.0.{name}": shape for name, shape in layer.items()}
    return {f"{name}.weight": torch.randn(shape) / 8 for name, shape in shapes.items()}


def save_whole(folder, state):
    whole = {name: value.full_tensor() if isinstance(value, DTensor) else value for name, value in state.items()}
    if dist.get_rank() == 0:
        torch.save(whole, folder.with_suffix(".pt"))


def save_by_rank(folder, state):
    folder.mkdir(exist_ok=True)
    ending = f"world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt"
    torch.save(state, folder / f"model_{ending}")
    for other in ("optim", "extra_state"):
        torch.save({"moment": torch.ones(2, 2)}, folder / f"{other}_{ending}")


def save_each_way(folder, state, **beside):
    folder.mkdir(exist_ok=True)
    save_whole(folder, state)
    dcp.save({"model": state, **beside}, checkpoint_id=folder / "dcp")
    dcp.save({"model": state, **beside}, checkpoint_id=folder / "own_metadata", use_collectives=False)
    writer = dcp.FileSystemWriter(folder / "safetensors", serialization_format=SerializationFormat.SAFETENSORS)
    dcp.save({"model": {name: value.contiguous() for name, value in state.items()}, "step": 3}, storage_writer=writer)
    save_by_rank(folder / "verl", state)


def trained(mesh, tensor_mesh=None):
    """FSDP2 after one step of AdamW. Its 10 and 2 rows leave chunks that are short and empty."""
    model = torch.nn.Sequential(torch.nn.Linear(6, 10), torch.nn.Linear(10, 6), torch.nn.Linear(6, 2))
    model.register_buffer("counts", torch.arange(5))
    if tensor_mesh:
        parallelize_module(model, tensor_mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    model(torch.randn(4, 6)).sum().backward()
    optimizer.step()
    return get_state_dict(model, optimizer)


def three_ranks(root):
    mesh = init_device_mesh("cpu", (3,))
    state, optimizer = trained(mesh)
    state |= {
        "columns": distribute_tensor(torch.randn(5, 7).bfloat16(), mesh, [Shard(1)]),
        "transposed": distribute_tensor(torch.randn(7, 5), mesh, [Shard(0)]).t(),
        "replicated": distribute_tensor(torch.randn(3, 5).double(), mesh, [Replicate()]).t(),
        "middle": distribute_tensor(torch.randn(2, 4, 3).to(torch.float8_e4m3fn).view(torch.uint8), mesh, [Shard(1)]),
        "scalar": torch.tensor(2.5),
        "empty": torch.zeros(0, 4),
    }
    save_each_way(root / "three", state, optimizer=optimizer, step=3)
    llama = {name: distribute_tensor(weight, mesh, [Shard(0)]) for name, weight in llama_weights().items()}
    save_whole(root / "llama", llama)
    dcp.save(llama, checkpoint_id=root / "llama")
    save_by_rank(root / "tied", dict.fromkeys("ab", llama["lm_head.weight"]) | {"c": llama["lm_head.weight"].clone()})
    save_by_rank(root / "partial", {"w": DTensor.from_local(torch.ones(2, 2), mesh, [Partial()])})
    unlike = {"w": llama["lm_head.weight"], "own": torch.full((2,), dist.get_rank())}
    unlike["norm.running_mean"] = torch.full((2,), 1.0 + dist.get_rank())
    unlike["same"] = torch.arange(6.0).view(2, 3).T.contiguous() if dist.get_rank() else torch.arange(6.0).view(2, 3).T
    save_by_rank(root / "unlike", unlike)
    save_by_rank(root / "unlike_views", unlike | {"own": torch.arange(9)[dist.get_rank() :][:2]})
    dcp.save(unlike, checkpoint_id=root / "unlike_dcp", use_collectives=False)


def four_ranks(root):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    state, optimizer = trained(mesh["data"], mesh["tensor"])
    assert isinstance(state["0.weight"].placements[0], _StridedShard)
    state |= {
        "grid": distribute_tensor(torch.randn(5, 7), mesh, [Shard(1), Shard(0)]),
        "twice": distribute_tensor(torch.randn(5, 3), mesh, [Shard(0), Shard(0)]),
        "hybrid": distribute_tensor(torch.randn(5, 3), mesh, [Replicate(), Shard(0)]),
    }
    save_each_way(root / "four", state, optimizer=optimizer)
    whole = torch.randn(11, 3)
    strided = {"w": distribute_tensor(whole, mesh, [_StridedShard(0, split_factor=3), Shard(1)], src_data_rank=None)}
    save_whole(root / "strided", {"w": whole})
    save_by_rank(root / "strided", strided)


def megatron_ranks(root):
    """Two stages of two layers each, over two ranks of tensor parallelism."""
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor

    # Its writer waits for a GPU, and puts one flag on it.
    torch.cuda.synchronize, torch.cuda.current_device = lambda: None, lambda: "cpu"
    stage, rank = divmod(dist.get_rank(), 2)
    cuts = {"decoder.layers.mlp.linear_fc1.weight": 0, "decoder.layers.mlp.linear_fc2.weight": 1}
    whole = {name: torch.randn(4, 8, 6).bfloat16() for name in cuts} | {"output_layer.weight": torch.randn(8, 6)}
    state = {"iteration": 7, "rng": ShardedObject("rng_state", [1], (4,), (dist.get_rank(),))}
    for name, axis in cuts.items():
        for layer in (2 * stage, 2 * stage + 1):
            own, offsets = whole[name][layer].chunk(2, axis)[rank], ((0, layer, 4), (axis + 1, rank, 2))
            for key in (name, f"optimizer.state.exp_avg.{name}"):
                state[f"{key}{layer}"] = ShardedTensor.from_rank_offsets(key, own, *offsets, prepend_axis_num=1)
    own = whole["output_layer.weight"].chunk(2)[rank]
    state["head"] = ShardedTensor.from_rank_offsets("output_layer.weight", own, (0, rank, 2), replica_id=stage)
    (root / "megatron").mkdir(exist_ok=True)
    dist.barrier()
    dist_checkpointing.save(state, str(root / "megatron"))
    save_whole(root / "megatron", whole)


def run_rank(job, root, rank, world):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", store=dist.FileStore(str(root / job.__name__), world), rank=rank, world_size=world)
    job(root)
    dist.barrier()


def launch(job, root, world):
    """The ranks are forked, so that torch is imported once. Nothing has started a thread by then."""
    if sys.platform == "linux":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=run_rank, args=(job, root, rank, world)) for rank in range(world)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    if any(process.exitcode for process in ranks):
        sys.exit(f"{job.__name__} failed")


if __name__ == "__main__":
    if sys.argv[2:]:
        import megatron.core as _  # noqa: F401

        launch(megatron_ranks, Path(sys.argv[1]), 4)
    else:
        import torch._dynamo  # The optimizer imports it.

        launch(three_ranks, Path(sys.argv[1]), 3)
        launch(four_ranks, Path(sys.argv[1]), 4)
