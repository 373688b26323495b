"""A converted file or folder stands for the tensors and the config that it holds."""

import json
import types

import pytest
import safetensors.torch
import torch
import transformers

import restride
from tests.refusals import refused

IDS = torch.tensor([[1, 5, 2]])


@pytest.fixture(scope="module")
def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8, **sizes)).eval()


@pytest.fixture(scope="module")
def original(llama, tmp_path_factory):
    llama.save_pretrained(folder := tmp_path_factory.mktemp("original"))
    return folder


@pytest.fixture(params=[None, 8000], ids=["whole", "sharded"])
def fused(request, embedded, original, tmp_path):
    embedded.prepare(original, tmp_path / "fused", recipe="llama-fused", max_file_size=request.param)
    return tmp_path / "fused"


@pytest.fixture
def store(tmp_path):
    with restride.connect(store=tmp_path / "store", cache_dir=tmp_path / "cache") as client:
        yield client


def loaded(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


def weights_of(folder):
    files = [safetensors.torch.load_file(path) for path in folder.glob("*.safetensors")]
    return {name: tensor for file in files for name, tensor in file.items()}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_transformers_loads_a_file_that_is_written_into_a_models_folder(llama, original, run_cli, tmp_path, name):
    llama.config.save_pretrained(tmp_path / "model")
    assert run_cli("prepare", original, tmp_path / "model" / name).exit_code == 0
    assert torch.equal(loaded(tmp_path / "model")(IDS).logits, llama(IDS).logits)


def test_a_fused_folder_that_is_cast_stays_fused(embedded, llama, fused, tmp_path):
    embedded.prepare(fused, half := tmp_path / "half", dtype="bfloat16")
    attention = llama.model.layers[1].self_attn
    joined = torch.cat([attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight])
    assert torch.equal(weights_of(half)["model.layers.1.self_attn.qkv_proj.weight"], joined.bfloat16())
    expected = {name: tensor.bfloat16() for name, tensor in weights_of(fused).items()}
    torch.testing.assert_close(weights_of(half), expected, rtol=0, atol=0)
    assert config_of(half) == config_of(fused) | {"dtype": "bfloat16"}
    assert type(loaded(half)) is transformers.Phi3ForCausalLM


def test_a_fused_folder_that_is_published_stays_fused(store, llama, fused, tmp_path):
    store.publish("model", fused)
    store.pull("model", pulled := tmp_path / "pulled")
    for found in (weights_of(pulled), dict(store.fetch("model", framework="torch"))):
        torch.testing.assert_close(found, weights_of(fused), rtol=0, atol=0)
    assert config_of(pulled) == config_of(fused)
    model = loaded(pulled)
    assert type(model) is transformers.Phi3ForCausalLM
    torch.testing.assert_close(model(IDS).logits, llama(IDS).logits)


def test_restore_gives_a_fused_folder_its_original_weights_and_config(embedded, original, fused, tmp_path):
    embedded.restore(fused, back := tmp_path / "back")
    torch.testing.assert_close(weights_of(back), weights_of(original), rtol=0, atol=0)
    assert config_of(back) == config_of(original)
    assert files_of(back).keys() == files_of(original).keys()
    assert type(loaded(back)) is transformers.LlamaForCausalLM


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": "bfloat16"},
        {"preset": "flax"},
        {"recipe": "llama-fused"},
        {"recipe": "llama-fused", "dtype": "float16", "shard": (1, 2)},
        {"recipe": "llama-fused", "max_file_size": 8000},
        {"config": {"name": "é", "dtype": "float32"}, "dtype": "float16"},
    ],
    ids=str,
)
def test_pull_and_prepare_write_the_same_folder(store, original, tmp_path, options):
    store.publish("model", original)
    store.pull("model", tmp_path / "pulled", **options)
    store.prepare(original, tmp_path / "prepared", **options)
    pulled, prepared = files_of(tmp_path / "pulled"), files_of(tmp_path / "prepared")
    assert pulled.keys() == prepared.keys()
    for name in ("config.json", "generation_config.json"):
        assert pulled[name] == prepared[name]
    torch.testing.assert_close(weights_of(tmp_path / "pulled"), weights_of(tmp_path / "prepared"), rtol=0, atol=0)


def test_a_wrapper_that_shows_its_models_config_makes_no_folder(embedded, tmp_path):
    class Wrapper(torch.nn.Sequential):
        config = property(lambda self: self[0].config)

    inner = torch.nn.Linear(2, 2)
    inner.config = types.SimpleNamespace(to_dict=lambda: {"model_type": "linear"})
    with refused("REQUIREMENT_NOT_MET", "wrapper"):
        embedded.prepare(Wrapper(inner), tmp_path / "out")
    embedded.prepare(inner, tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text()) == {"model_type": "linear"}
