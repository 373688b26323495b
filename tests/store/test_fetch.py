"""What is fetched, over every transport and from both kinds of store."""

import json
import pickle
from functools import partial

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import restride
from restride.arrays.pytorch import StagedTensor
from restride.pipeline import memory as in_memory
from restride.pipeline import run, sinks
from tests.refusals import failed, refused
from tests.store.models import SHARDED, assert_same, filled, layers


def test_a_model_comes_back_as_it_was_published(store, name):
    model = layers()
    assert store.publish(name, model) == 1
    weights = store.fetch(name)
    assert isinstance(weights, restride.Weights) and isinstance(weights, dict)
    assert_same(weights, model)
    assert weights.version == 1
    assert [entry.name for entry in weights.manifest.tensors] == list(model)
    assert pickle.loads(pickle.dumps(weights)).version == 1


def test_each_reader_gets_its_own_layout_dtype_and_shard(store, name):
    store.publish(name, model := layers(width=2048))
    for rank in range(2):
        weights = store.fetch(name, recipe=SHARDED, dtype="bfloat16", shard=(rank, 2))
        expected = {
            key: (np.split(value, 2)[rank].T if key.endswith("weight") else value).astype(ml_dtypes.bfloat16)
            for key, value in model.items()
        }
        assert_same(weights, expected | {"steps": model["steps"]})


def test_strided_tied_and_quantized_tensors_survive(store, name):
    large = np.arange(3000 * 1000, dtype=np.float32).reshape(3000, 1000)
    quantized = restride.Tensor(np.arange(6, dtype=np.int8), quantization=restride.Quantization([0.5], [1]))
    model = {"a": large.T, "b": large[::-7, 1::2], "c": large[0], "big": large[1].astype(">f4"), "q": quantized}
    store.publish(name, model | {"tied": model["c"], "wide": np.broadcast_to(large[2], (3, 1000))})
    weights = store.fetch(name)
    assert_same(weights, model | {"big": large[1], "tied": large[0], "wide": np.tile(large[2], (3, 1))})
    assert weights["tied"] is weights["c"]
    assert weights["q"].quantization == quantized.quantization


def test_a_model_with_no_data_or_many_tensors_is_a_model(store, name):
    for model in {"empty": np.zeros(0)}, {f"tensor.{index}": np.array([index]) for index in range(4000)}:
        store.publish(name, model)
        assert_same(store.fetch(name), model)


def test_the_classes_of_a_published_module_decide_roles(store, name):
    module = torch.nn.ModuleDict({"a": torch.nn.Embedding(5, 3), "b": torch.nn.Linear(5, 3, bias=False)})
    store.publish(name, module)
    weights = store.fetch(name, preset="flax", framework="torch")
    assert torch.equal(weights["a.weight"], module["a"].weight)
    assert torch.equal(weights["b.weight"], module["b"].weight.T)


def test_a_file_is_published_with_its_config_and_a_prepared_one_as_what_it_holds(store, embedded, name, tmp_path):
    save_file(model := layers(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"heads": 4}))
    embedded.prepare(tmp_path / "model.safetensors", tmp_path / "prepared.safetensors", recipe=SHARDED)
    embedded.restore(tmp_path / "prepared.safetensors", tmp_path / "restored.safetensors")
    store.publish(name, tmp_path / "prepared.safetensors")
    assert np.array_equal(store.fetch(name)["layers.1.weight"], model["layers.1.weight"].T)

    recipe = {"rule": [{"match": "*.weight", "from": "(HD)I", "to": "HDI", "sizes": {"H": "heads"}}]}
    for file in "model.safetensors", "restored.safetensors":
        store.publish(name, tmp_path / file)
        weights = store.fetch(name, recipe=recipe)
        assert sorted(weights) == sorted(load_file(tmp_path / "model.safetensors"))
        assert np.array_equal(weights["layers.1.weight"], model["layers.1.weight"].reshape(4, 16, 32))


def test_a_device_picks_its_target(store, name, tmp_path):
    (tmp_path / "cpu.toml").write_text('dtype = "float64"')
    targets = {"cuda": {"dtype": "float16"}, "cpu": tmp_path / "cpu.toml", "tpu": {"dtype": "bfloat16"}}
    store.publish(name, filled(1), targets=targets)
    (tmp_path / "cpu.toml").unlink()

    def dtype(**options):
        return str(store.fetch(name, **options)["part.0"].dtype)

    assert [dtype(device=each) for each in ("cuda:1", "cpu", "tpu", None)] == [
        "float16",
        "float64",
        "bfloat16",
        "float32",
    ]
    assert dtype(device="tpu:0") == dtype(device=restride.Device(restride.DeviceType.TPU, 1)) == "bfloat16"
    store.pull(name, tmp_path / "pulled.safetensors", device="tpu:1")
    assert str(restride.load(tmp_path / "pulled.safetensors")["part.0"].dtype) == "bfloat16"
    assert dtype(device="cpu", framework="torch") == "torch.float64"
    assert dtype(device="cuda", recipe={}) == dtype(device="cuda", dtype="float32") == "float32"
    with refused("NO_TARGET", "cpu, cuda, tpu", "metal"):
        store.fetch(name, device="mps")
    store.publish(name, filled(1), targets={})
    assert dtype(device="mps") == "float32"


def test_a_target_that_cannot_be_built_stops_the_publish(store, name):
    with refused("INVALID_TARGET", "cuda"):
        store.publish(name, filled(1), targets={"cuda:0": {}})
    with refused("INVALID_TARGET", "metal"):
        store.publish(name, filled(1), targets={"mps": {}, "metal": {}})
    with refused("RULE_MATCHES_NOTHING", "the cuda target"):
        store.publish(name, filled(1), targets={"cuda": SHARDED})
    with refused("CAST_OVERFLOW", "the cuda target"):
        store.publish(name, filled(1e30), targets={"cuda": {"dtype": "float16"}})
    assert name not in store.list_models()


def test_warnings_reach_the_publisher_and_every_reader(store, name):
    recipe = {"names": {"absent": "other"}}
    with pytest.warns(UserWarning, match="the cpu target.*absent"):
        store.publish(name, filled(1), targets={"cpu": recipe})
    for _ in range(2):
        with pytest.warns(UserWarning, match="absent"):
            store.fetch(name, recipe=recipe)


def test_a_refusal_of_any_length_arrives_whole(store, embedded, name):
    store.publish(name, model := {f"block_{letter * 150}.kernel": np.zeros((2, 3)) for letter in "abcdefghijklmnop"})
    with pytest.raises(restride.InputError) as expected:
        embedded.convert(model, preset="flax")
    with refused(expected.value.reason, expected.value.message):
        store.fetch(name, preset="flax")


def test_a_readers_writes_are_its_own(store, name):
    store.publish(name, filled(1))
    first, second = store.fetch(name), store.fetch(name, framework="torch")
    first["part.0"][:] = 2
    second["part.0"] += 2
    assert (first["part.0"][0], second["part.0"][0]) == (2, 3)
    assert_same(store.fetch(name), filled(1))


def test_jax_takes_the_weights_as_a_tree(store, name):
    import jax

    store.publish(name, filled(2))
    assert jax.jit(lambda weights: weights["part.1"][0] * 2)(store.fetch(name, framework="jax")) == 4


def network():
    module = torch.nn.Sequential(torch.nn.Conv2d(600, 600, 3), torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    module[2].weight = module[1].weight
    return module


def test_into_casts_to_the_destinations_and_keeps_their_strides(store, name):
    store.publish(name, trained := network())
    for worker in network().to(memory_format=torch.channels_last), network().to(torch.bfloat16):
        strides, counter = worker[0].weight.stride(), worker[0].weight._version
        assert store.fetch(name, into=worker).version == 1
        for key, value in trained.state_dict().items():
            assert torch.equal(worker.state_dict()[key], value.to(worker[0].weight.dtype))
        assert worker[0].weight.stride() == strides and worker[0].weight._version > counter


def test_tensors_on_a_device_are_published_and_fetched_in_bounded_slabs(store, name, monkeypatch):
    """The CPU stands in for the device: only torch's own operations touch these tensors."""
    for module in in_memory, sinks:
        monkeypatch.setattr(module, "is_on_device", torch.is_tensor)
    for limit in "_BATCH_BYTES", "_LARGEST_SLAB_BYTES":
        monkeypatch.setattr(run, limit, 256)
    counts = {"read": [], "write": []}

    def counted(method, original):
        return lambda self, window, *rest: counts[method].append(np.prod(window.shape)) or original(self, window, *rest)

    for method in counts:
        monkeypatch.setattr(StagedTensor, method, counted(method, getattr(StagedTensor, method)))
    model = {"w": torch.rand(41, 60)[1:, ::2], "steps": torch.tensor(7), "empty": torch.zeros(0, 3)}
    store.publish(name, model | {"tied": model["w"]})
    into = {"w": torch.zeros(30, 40, dtype=torch.bfloat16).T, "steps": torch.tensor(0), "empty": torch.zeros(0, 3)}
    store.fetch(name, device="cuda:0", into=into | {"tied": into["w"]})
    assert torch.equal(into["w"], model["w"].bfloat16()) and into["steps"] == 7
    assert max(counts["read"]) <= 64 and max(counts["write"]) <= 128


def test_a_quantized_tensor_is_written_only_under_its_own_scale(store, embedded, name):
    def model(value, scale):
        return {"q": restride.Tensor(np.full(3, value, np.int8), quantization=restride.Quantization([scale], [1]))}

    store.publish(name, model(7, 0.1))
    for write in partial(store.fetch, name), partial(embedded.convert, model(7, 0.1)):
        with refused("TARGET_MISMATCH", "q has another scale"):
            write(into=(other := model(0, 0.2)))
        assert not other["q"].array.any()
        assert list(write(into=model(0, 0.1))["q"].array) == [7, 7, 7]


def test_ties_may_differ_between_the_model_and_into(store, name):
    shared = np.ones(3)
    store.publish(name, {"a": shared, "b": shared, "c": np.full(3, 2.0)})
    store.fetch(name, into=(untied := {key: np.zeros(3) for key in "abc"}))
    assert [list(each) for each in untied.values()] == [[1] * 3, [1] * 3, [2] * 3]
    with refused("REPLICAS_DIFFER", "a and c"):
        store.fetch(name, into={"a": (both := np.zeros(3)), "b": np.zeros(3), "c": both})
    assert not both.any()


def test_a_result_that_does_not_fit_is_refused_before_anything_is_written(store, name):
    store.publish(name, filled(1))
    wrong = filled(0) | {"part.3": np.zeros(2, np.float32)}
    for keyword in "like", "into":
        with refused("TARGET_MISMATCH", f"{name}@1", "part.3"):
            store.fetch(name, **{keyword: wrong})
    assert not wrong["part.0"].any()
    assert store.fetch(name, like=filled(0)).version == 1


@pytest.mark.parametrize(
    "options",
    [{"version": 0}, {"version": "1"}, {"shard": 1}, {"into": {"a": np.zeros(1)}, "framework": "torch"}],
    ids=str,
)
def test_a_wrong_argument_is_refused(options, tmp_path):
    with refused("INVALID_ARGUMENT"):
        restride.connect(store=tmp_path).fetch("policy", **options)


def test_with_no_store_every_call_says_so(client):
    calls = client.list_models, lambda: client.publish("a", filled(1)), lambda: client.fetch("a")
    for call in *calls, lambda: next(client.watch("a")), lambda: client.delete("a"):
        with failed("NO_STORE", "store"):
            call()


def test_a_server_cannot_be_given_a_store_by_its_client(server, tmp_path):
    with refused("INVALID_ARGUMENT", "store"):
        restride.connect(server.address, store=tmp_path)
