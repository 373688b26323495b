"""DTensors as `into`, in real gloo processes, and JAX arrays on several devices as a source."""

import json
import multiprocessing
import os
import subprocess
import sys

import pytest

import restride
from tests.servers import start_server

torch, transformers, peft = map(pytest.importorskip, ("torch", "transformers", "peft"))

from safetensors.torch import save_file  # noqa: E402

from tests.arrays import ranks  # noqa: E402


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A folder of sources, and the address of a server on which they are published."""
    folder = tmp_path_factory.mktemp("ranks")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=11, tie_word_embeddings=True, **sizes))
    base.save_pretrained(folder / "base")
    restride.prepare(folder / "base", folder / "int4", quantize="int4:32")
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    peft.get_peft_model(base, lora).save_pretrained(folder / "lora")
    files = {
        "qk": {"q": torch.randn(8, 5), "k": torch.randn(2, 5)},
        "wide": {"w": torch.randn(601, 500)},
        "folded": {f"{n}.{kind}": torch.randn(2, width) for n in range(3) for kind, width in (("g", 1), ("v", 3))},
    }
    with start_server("--store", str(folder / "store")) as server, restride.connect(server.address) as client:
        for name, tensors in files.items():
            save_file(tensors, folder / f"{name}.safetensors")
            client.publish(name, tensors)
        client.publish("net", ranks.Net(0))
        client.publish("int4", folder / "int4")
        yield folder, server.address


@pytest.fixture(scope="module", params=[3, 4])
def outcomes(request, models):
    """Of each rank."""
    world, context = request.param, multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "torch._inductor", ranks.__name__])
    processes = [context.Process(target=ranks.run, args=(rank, world, *models), daemon=True) for rank in range(world)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(180)
        process.kill()
    return [json.loads((models[0] / f"{world}-{rank}.json").read_text()) for rank in range(world)]


@pytest.mark.parametrize("case", [case.__name__ for case in ranks.CASES])
def test_each_rank_fills_its_own_part(outcomes, case):
    failures = [own.get(case, "an earlier case failed") for own in outcomes]
    assert not any(failures), "\n".join(dict.fromkeys(failures))


@pytest.fixture
def last_of_four():
    """A mesh whose other ranks don't exist."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=3, world_size=4, store=FakeStore())
    yield ranks.init_device_mesh("cpu", (4,))
    torch.distributed.destroy_process_group()


def test_a_rank_reads_only_its_own_rows_from_s3(last_of_four, s3, request, tmp_path):
    save_file(source := {"a": torch.randn(2001, 500), "b": torch.randn(2001, 500)}, tmp_path / "m.safetensors")
    into = ranks.zeros_like(source, last_of_four, [ranks.Shard(0)])
    url, s3_proxy = s3.upload(tmp_path / "m.safetensors"), request.getfixturevalue("s3_proxy")
    restride.convert(url, into=into)
    assert all(into[name].to_local().equal(source[name].chunk(4)[3]) for name in source)
    assert s3_proxy.read_bytes <= 1.2 * sum(tensor.to_local().nbytes for tensor in into.values())


def test_a_part_on_a_device_is_written_by_windows(last_of_four, monkeypatch):
    monkeypatch.setattr("restride.pipeline.sinks.is_on_device", lambda _: True)
    source = {"a": torch.randn(5, 11), "b": torch.randn(5, 2)}
    into = ranks.zeros_like(source, last_of_four, [ranks.Shard(1)], torch.bfloat16)
    restride.convert(source, into=into)
    assert into["a"].to_local().equal(source["a"][:, 9:].bfloat16())


JAX = """
import tracemalloc
from unittest import mock
import jax, ml_dtypes, numpy as np, restride
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
from safetensors.numpy import load_file
from tests.refusals import refused

mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("x", "y"))
values = np.random.default_rng(0).normal(size=(8, 12)).astype(ml_dtypes.bfloat16)
specs = [P("x"), P(None, "y"), P("y", "x"), P(("y", "x")), P()]
tree = {str(at): jax.device_put(values, NamedSharding(mesh, spec)) for at, spec in enumerate(specs)}
turned = restride.convert(tree, dtype="float32", recipe={"rule": [{"match": "*", "from": "OI", "to": "IO"}]})
assert len(turned) == 5 and all(np.array_equal(own, values.T) for own in turned.values())
with restride.connect(store="store") as client:
    client.publish("m", (pair for pair in tree.items()))
    assert all(own.tobytes() == values.tobytes() for own in client.fetch("m").values())

whole = np.arange(1 << 25, dtype=np.float32).reshape(4096, -1)
large = {"w": jax.device_put(whole, NamedSharding(mesh, P("x")))}
tracemalloc.start()
restride.prepare(large, "large.safetensors")
assert tracemalloc.get_traced_memory()[1] < whole.nbytes / 2
assert np.array_equal(load_file("large.safetensors")["w"], whole)

with mock.patch.object(type(large["w"]), "is_fully_addressable", False):
    with refused("UNSUPPORTED_TENSOR", "w:", "not fully addressable"):
        restride.convert(large)
large["w"].delete()
with refused("UNSUPPORTED_TENSOR", "w:", "deleted"):
    restride.convert(large)
"""


def test_a_jax_array_is_read_shard_by_shard(tmp_path, pytestconfig):
    pytest.importorskip("jax")
    settings = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4", "JAX_PLATFORMS": "cpu"}
    environment = os.environ | settings | {"PYTHONPATH": str(pytestconfig.rootpath)}
    subprocess.run([sys.executable, "-c", JAX], cwd=tmp_path, env=environment, check=True, timeout=120)
