"""Gemma is Llama with a scaled embedding, and with norms that add one to their weights."""

import pytest
import torch
import transformers

import restride
from tests.ports.checkpoints import assert_close, load_strictly, randomized, read_config, read_weights
from tests.ports.llamas import TOKENS, logits_of
from tests.refusals import refused

RECIPE = """
keep_config = true

[require]
model_type = ["gemma"]
rope_scaling = ["unset"]
"rope_parameters.rope_type" = ["unset", "default"]

[[rule]]
match = "*norm.weight"
shift = 1

[[rule]]
match = "model.embed_tokens.weight"
rename = "lm_head.weight"
keep = true

[[rule]]
match = "*.embed_tokens.weight"
scale = "sqrt(hidden_size)"

[config]
model_type = "llama"
architectures = ["LlamaForCausalLM"]
tie_word_embeddings = false
"""


@pytest.fixture
def recipe(tmp_path):
    (path := tmp_path / "gemma.toml").write_text(RECIPE)
    return path


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    sizes = {"vocab_size": 96, "hidden_size": 48, "intermediate_size": 60, "head_dim": 16}
    config = transformers.GemmaConfig(**sizes, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=1)
    torch.manual_seed(0)
    randomized(transformers.GemmaForCausalLM(config)).save_pretrained(folder := tmp_path_factory.mktemp("gemma"))
    return folder


def test_llamas_classes_give_gemmas_logits(prepare, recipe, gemma):
    llama = load_strictly(transformers.AutoModelForCausalLM, prepare(recipe, gemma))
    assert type(llama) is transformers.LlamaForCausalLM
    assert_close(llama(TOKENS).logits, logits_of(gemma))


def test_the_recipe_runs_backwards(prepare, recipe, gemma):
    back = prepare(recipe, prepare(recipe, gemma), "--reverse", "--like", gemma)
    torch.testing.assert_close(read_weights(back), read_weights(gemma), rtol=0, atol=2**-23)
    assert read_config(back) == read_config(gemma)
    assert_close(logits_of(back), logits_of(gemma))


def test_a_head_that_stays_tied_is_refused(recipe, gemma, tmp_path):
    recipe.write_text(RECIPE.replace("tie_word_embeddings = false", ""))
    with refused("REQUIREMENT_NOT_MET", "tie_word_embeddings"):
        restride.prepare(gemma, tmp_path / "out", recipe=recipe)
