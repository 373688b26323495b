"""Folders made of training checkpoints, against what transformers saves and loads."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

import restride
from tests.refusals import refused

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

SIZES = {"vocab_size": 40, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}


def config_of(family="llama", **changes):
    return AutoConfig.for_model(family, **SIZES | changes)


def trained(folder, family="llama", **changes):
    """Saves a model as `base`, and as the checkpoint `step`."""
    torch.manual_seed(0)
    (model := AutoModelForCausalLM.from_config(config_of(family, **changes))).save_pretrained(folder / "base")
    dcp.save({"app": {"model": model.state_dict()}}, checkpoint_id=folder / "step")
    return model


@pytest.mark.parametrize(
    ("family", "other", "words"),
    [
        ("llama", config_of(num_hidden_layers=3), "3 layers, but they have 2"),
        ("llama", config_of(hidden_size=64), "hidden size is 64"),
        ("llama", config_of("qwen3_moe"), "128 experts, but they have none"),
        ("mixtral", config_of("mixtral", num_local_experts=4), "4 experts, but they have 8"),
        ("mixtral", config_of(), "no experts, but they have 8"),
    ],
)
def test_another_models_config_is_refused(embedded, tmp_path, family, other, words):
    trained(tmp_path, family)
    other.save_pretrained(tmp_path / "other")
    for source, config in (("step", "other/config.json"), ("base", "other")):
        with refused("INVALID_CONFIG", words):
            embedded.prepare(tmp_path / source, tmp_path / "out", config=tmp_path / config)
        embedded.prepare(tmp_path / source, tmp_path / "out.safetensors", config=tmp_path / config)


def test_a_tokenizer_is_no_config(embedded, tmp_path):
    from tokenizers import Tokenizer, models

    trained(tmp_path)
    Tokenizer(models.BPE()).save(str(tmp_path / "tokenizer.json"))
    with refused("INVALID_CONFIG", "no model's config.json"):
        embedded.prepare(tmp_path / "step", tmp_path / "out", config=tmp_path / "tokenizer.json")


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ({"num_hidden_layers": 1, "vocab_size": 37}, {}),
        ({}, {"quantize": "int4"}),
        ({}, {"recipe": "llama-fused", "shard": (1, 2)}),
        ({}, {"recipe": {"names": {"layers": "blocks"}}}),
    ],
)
def test_further_layers_padding_codes_shards_and_new_names_fit(embedded, tmp_path, changes, options):
    trained(tmp_path)
    config_of(**changes).save_pretrained(tmp_path / "other")
    embedded.prepare(tmp_path / "step", tmp_path / "out", config=tmp_path / "other", **options)
    assert json.loads((tmp_path / "out/config.json").read_text())["hidden_size"] == 128


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", "_orig_mod."),
        ("", "module._fsdp_wrapped_module."),
        ("", "base_model.model."),
        ("layers.1.", "layers.1._checkpoint_wrapped_module."),
    ],
)
def test_a_wrappers_names_are_refused_with_the_table_that_mends_them(embedded, tmp_path, old, new):
    state = {name.replace(old, new, 1): tensor for name, tensor in trained(tmp_path).state_dict().items()}
    with pytest.raises(ValueError, match="a wrapper's") as error:
        embedded.prepare(state, tmp_path / "out", config=config_of())
    (recipe := tmp_path / "names.toml").write_text(str(error.value).partition("table:\n")[2])
    embedded.prepare(state, tmp_path / "out", config=config_of(), recipe=recipe)
    assert load_file(tmp_path / "out/model.safetensors").keys() == load_file(tmp_path / "base/model.safetensors").keys()


def test_a_peft_models_state_is_refused_but_its_saved_adapter_is_not(embedded, tmp_path):
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(trained(tmp_path), LoraConfig(r=2, target_modules=["q_proj"]))
    with refused("REQUIREMENT_NOT_MET", "save_pretrained", "--adapter"):
        embedded.prepare(model.state_dict(), tmp_path / "out", config=tmp_path / "base")
    model.save_pretrained(tmp_path / "adapter")
    shutil.copy(tmp_path / "base/config.json", tmp_path / "adapter")
    embedded.prepare(tmp_path / "adapter", tmp_path / "out")
    assert (tmp_path / "out/adapter_model.safetensors").exists()


@pytest.mark.parametrize("has_like", [False, True])
def test_a_tied_head_is_left_out_as_save_pretrained_does(embedded, tmp_path, has_like):
    model, base = trained(tmp_path, tie_word_embeddings=True), tmp_path / "base"
    embedded.prepare(tmp_path / "step", tmp_path / "out", config=base, like=base if has_like else None)
    assert load_file(tmp_path / "out/model.safetensors").keys() == load_file(base / "model.safetensors").keys()
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path / "out").lm_head.weight, model.lm_head.weight)


def test_a_tied_head_stays_where_it_is_wanted(embedded, tmp_path):
    state = trained(tmp_path, tie_word_embeddings=True).state_dict()
    rule = {"match": "lm_head.weight", "dtype": "float16"}
    for options in ({"like": {name: own.clone() for name, own in state.items()}}, {"recipe": {"rule": [rule]}}):
        embedded.prepare(tmp_path / "step", tmp_path / "out", config=tmp_path / "base", **options)
        assert load_file(tmp_path / "out/model.safetensors").keys() == state.keys()
    assert embedded.convert(tmp_path / "step", config=tmp_path / "base").keys() == state.keys()


def test_a_head_of_other_values_is_never_left_out(embedded, tmp_path):
    trained(tmp_path)
    with refused("TARGET_MISMATCH", "left over"):
        like = {name: own for name, own in load_file(tmp_path / "base/model.safetensors").items() if "head" not in name}
        embedded.convert(tmp_path / "step", config=config_of(tie_word_embeddings=True), like=like)


def test_the_advice_for_mixtrals_stacked_experts_works(embedded, tmp_path):
    trained(tmp_path, "mixtral", num_local_experts=2)
    step, base = tmp_path / "step", tmp_path / "base"
    with pytest.raises(ValueError, match="--recipe mixtral-stacked --reverse --like"):
        embedded.prepare(step, tmp_path / "out", config=base, quantize="fp8-block")
    embedded.prepare(step, tmp_path / "plain", recipe="mixtral-stacked", reverse=True, like=base)
    assert embedded.prepare(tmp_path / "plain", tmp_path / "out", quantize="fp8-block").encodings


def test_a_pull_refuses_a_wrappers_names(tmp_path):
    with restride.connect(store=tmp_path / "store") as client:
        client.publish("m", {"_orig_mod.fc.weight": np.ones((2, 2), np.float32)}, config={"model_type": "llama"})
        with pytest.raises(restride.InputError, match="names"):
            client.pull("m", tmp_path / "out")
