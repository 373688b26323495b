"""One rank of a real FSDP2 trainer, which takes a step whenever the test tells it to."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from transformers import LlamaConfig, LlamaForCausalLM

import restride
from tests.deploy.proxy import TOKEN

NAME, RANKS, VOCABULARY = "policy", 2, 3003


def llama():
    """Two ranks divide its vocabulary unevenly, and its embedding is larger than a segment of a difference."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 192, "intermediate_size": 384, "num_attention_heads": 6, "num_key_value_heads": 3}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=2, tie_word_embeddings=True, **sizes))


def run(rank, folder, address, test):
    """Answers each step with its version. If told to pause, it first sends None from amid its upload, and waits."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/group", timedelta(seconds=120), RANKS, rank)
    model, mesh, pauses = llama(), init_device_mesh("cpu", (RANKS,)), False
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer, batches = torch.optim.AdamW(model.parameters(), 3e-6), torch.Generator().manual_seed(rank)

    def progress(done_bytes, total_bytes):
        nonlocal pauses
        if pauses and done_bytes > total_bytes / 2:
            pauses = False
            test.send(None)
            test.recv()

    with (
        restride.connect(address, token=TOKEN, timeout=120) as client,
        client.publisher(NAME, dtype="bfloat16", keep=2, progress=progress) as publisher,
    ):
        while True:
            step, pauses = test.recv()
            tokens = torch.randint(VOCABULARY, (2, 16), generator=batches)
            (loss := model(tokens, labels=tokens).loss).backward()
            optimizer.step()
            optimizer.zero_grad()
            future = publisher.publish(model, step=step, metadata={"loss": loss.detach()})
            gathered = {name: tensor.full_tensor().bfloat16() for name, tensor in model.state_dict().items()}
            if rank == 0:
                torch.save(gathered, folder / f"{step}.pt")
            test.send(future.result())
