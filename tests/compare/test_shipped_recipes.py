"""From what each shipped recipe makes of a tiny model in bfloat16, a draft converts other weights exactly."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers

import restride
from restride.recipes.parse import shipped_recipes
from tests.compare.models import assert_same, weights
from tests.ports.checkpoints import read_config

SIZES = {"vocab_size": 96, "hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 3}
LLAMA = SIZES | {"num_attention_heads": 6, "num_key_value_heads": 2}
QWEN_MOE = "qwen3_moe", LLAMA | {"num_experts": 11, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
WHISPER = {"d_model": 32, "vocab_size": 96, "num_mel_bins": 8, "max_source_positions": 20, "max_target_positions": 12}
WHISPER |= {f"{own}_token_id": 0 for own in ("pad", "bos", "eos", "decoder_start")}
WHISPER |= {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 40}.items()
}
MODELS = {
    "experts-unstacked": QWEN_MOE,
    "gpt2-flax-nnx": ("gpt2", {"vocab_size": 96, "n_embd": 48, "n_head": 4, "n_layer": 3, "n_positions": 16}),
    "llama-fused": ("llama", LLAMA | {"attention_bias": True}),
    "llama-gguf": ("llama", LLAMA | {"attention_bias": True}),
    "llama-megatron": ("qwen2", LLAMA),
    "mixtral-mlx": ("mixtral", LLAMA | {"num_local_experts": 12}),
    "mixtral-stacked": ("mixtral", LLAMA | {"num_local_experts": 12}),
    "qwen-gguf": ("qwen3", LLAMA | {"head_dim": 12}),
    "qwen-moe-mlx": QWEN_MOE,
    "vit-keras-hub": ("vit", SIZES | {"num_attention_heads": 4, "image_size": 12, "patch_size": 4}),
    "whisper-mlx": ("whisper", WHISPER),
}
CLASSES = {"vit": transformers.AutoModelForImageClassification, "whisper": transformers.AutoModelForSpeechSeq2Seq}


def initialized(recipe, folder):
    """As transformers makes it, with norms of ones and biases of zeros."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(MODELS[recipe][0], **MODELS[recipe][1])
    model = CLASSES.get(config.model_type, transformers.AutoModelForCausalLM).from_config(config).bfloat16()
    model.save_pretrained(folder)
    return restride.convert(model if recipe == "experts-unstacked" else folder, framework="numpy"), read_config(folder)


@pytest.mark.filterwarnings("ignore:the key .* changed no name")
@pytest.mark.parametrize("recipe", sorted(MODELS))
def test_a_draft_does_what_the_shipped_recipe_does(recipe, tmp_path):
    new, config = initialized(recipe, tmp_path)
    trained, other = (weights({name: array.shape for name, array in new.items()}, seed) for seed in (1, 2))
    for source in trained, new:
        drafted = restride.draft(source, restride.convert(source, recipe=recipe, config=config), config)
        assert drafted.unexplained == [] and bool(drafted.unproven) == (source is new)
        assert len(drafted.recipe.get("rule", [])) <= max(shipped_recipes()[recipe].read_text().count("[[rule]]"), 3)
        expected = restride.convert(other, recipe=recipe, config=config)
        assert_same(restride.convert(other, recipe=drafted.recipe, config=config), expected)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:the key .* changed no name")
def test_a_checkpoint_of_chunks_is_compared_with_a_gguf_file(tmp_path):
    new, config = initialized("llama-gguf", tmp_path / "model")
    model = weights({name: array.shape for name, array in new.items()})
    dcp.save(restride.convert(model, framework="torch"), checkpoint_id=tmp_path / "ranks")
    renamed = restride.convert(model, recipe="llama-gguf", config=config)
    restride.prepare(renamed, tmp_path / "model.gguf", recipe={"gguf": {"general.architecture": "llama"}})
    assert restride.diff(tmp_path / "ranks", model).equal
    result = restride.diff(tmp_path / "ranks", tmp_path / "model.gguf")
    assert {tensor.status for tensor in result.tensors.values()} == {"derived"} and result.unused == []
    drafted = restride.draft(tmp_path / "ranks", tmp_path / "model.gguf", tmp_path / "model")
    assert drafted.unexplained == [] and "num_key_value_heads" in json.dumps(drafted.recipe)
