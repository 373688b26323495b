"""Each shipped recipe on the families that share its tensor names. A folder is right in its loader, or refused."""

import json

import mlx.core as mx
import mlx_lm.utils
import numpy as np
import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM

import restride
from tests.ports.checkpoints import assert_close, load_strictly, randomized, read_config
from tests.ports.llamas import TOKENS, logits_of
from tests.refusals import refused

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
TEXT = SIZES | {"vocab_size": 96, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
IMAGE = SIZES | {"image_size": 8, "patch_size": 4}
EXPERTS = TEXT | {"num_local_experts": 3, "num_experts_per_tok": 2}
GPT = {"vocab_size": 96, "n_embd": 24, "n_layer": 1, "n_head": 4, "bos_token_id": 0, "eos_token_id": 0}
WHISPER = {"vocab_size": 96, "d_model": 24, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 8}
WHISPER |= dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0)
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 16}
MISSING = object()
spellings = pytest.mark.parametrize("version", [4, 5], ids=["transformers-4", "transformers-5"])


def saved(folder, model_type, keys, *, version=5, edits=(), auto=AutoModelForCausalLM):
    """`edits` change the saved config, as an older release or a person would have written it."""
    keys = json.loads(json.dumps(keys))  # transformers changes the tables that it is given.
    randomized(auto.from_config(transformers.AutoConfig.for_model(model_type, **keys))).save_pretrained(folder)
    config = read_config(folder)
    if version == 4 and (rope := config.pop("rope_parameters", None)):
        config |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        config |= {"rope_scaling": None if rope["rope_type"] == "default" else rope, "torch_dtype": config.pop("dtype")}
    config = {key: value for key, value in (config | dict(edits)).items() if value is not MISSING}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def theta(value, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": value} | more}


def assert_refused(recipe, original, *words):
    with refused("REQUIREMENT_NOT_MET", *words):
        restride.prepare(original, output := original / "out", recipe=recipe)
    assert not output.exists()


@spellings
@pytest.mark.parametrize(
    ("model_type", "keys", "edits"),
    [
        ("llama", theta(50.0), {}),
        ("llama", {"head_dim": 12}, {}),
        ("llama", {"hidden_act": "gelu_pytorch_tanh"}, {}),
        ("llama", {}, dict.fromkeys(["rms_norm_eps", "head_dim", "pad_token_id", "eos_token_id"], MISSING)),
        ("mistral", {"sliding_window": 3}, {}),
        ("mistral", {"sliding_window": None}, {"head_dim": None}),
    ],
)
@torch.no_grad()
def test_a_fused_llama_gives_the_logits_of_the_original(tmp_path, model_type, keys, edits, version):
    original = saved(tmp_path / "original", model_type, TEXT | keys, version=version, edits=edits)
    restride.prepare(original, tmp_path / "fused", recipe="llama-fused")
    fused = load_strictly(AutoModelForCausalLM, tmp_path / "fused")
    assert fused.config.rms_norm_eps == transformers.AutoConfig.from_pretrained(original).rms_norm_eps
    assert_close(fused(TOKENS).logits, logits_of(original))


@spellings
@pytest.mark.parametrize(
    ("model_type", "keys", "edits", "word"),
    [
        ("llama", {"attention_bias": True}, {}, "attention_bias"),
        ("llama", {"mlp_bias": True}, {}, "mlp_bias"),
        ("llama", theta(50.0, **LLAMA3), {}, "llama3"),
        ("llama", theta(50.0, rope_type="linear", factor=2.0), {}, "linear"),
        ("llama", theta(50.0, partial_rotary_factor=0.5), {}, "partial_rotary_factor"),
        ("llama", {}, {"sliding_window": 3}, "sliding_window"),
        ("llama", {}, {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ("llama", {}, {"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ("mistral", {}, {"sliding_window": MISSING}, "sliding_window is missing"),
        ("mistral", {}, {"layer_types": ["full_attention"]}, "layer_types"),
    ],
)
def test_a_llama_that_phi3_would_run_differently_is_not_fused(tmp_path, model_type, keys, edits, word, version):
    assert_refused("llama-fused", saved(tmp_path, model_type, TEXT | keys, version=version, edits=edits), word)


@pytest.mark.parametrize(
    "family", ["qwen2", "qwen3", "gemma", "gemma2", "granite", "olmo", "olmo2", "helium", "cohere"]
)
def test_other_families_with_llamas_names_are_refused(tmp_path, family):
    original = saved(tmp_path, family, TEXT | {"head_dim": 8})
    assert_refused("llama-fused", original, family)
    if not family.startswith("qwen"):
        assert_refused("llama-megatron", original, family)


@pytest.mark.parametrize("family", ["minimax", "minimax_m2", "phimoe"])
@torch.no_grad()
def test_other_families_with_mixtrals_names_are_stacked_only_for_transformers(tmp_path, family):
    original = saved(tmp_path / "original", family, EXPERTS | {"head_dim": 8})
    restride.prepare(original, tmp_path / "stacked", recipe="mixtral-stacked")
    assert_close(load_strictly(AutoModelForCausalLM, tmp_path / "stacked")(TOKENS).logits, logits_of(original))
    assert_refused("mixtral-mlx", original, family)


@spellings
def test_mlx_lm_reads_mixtrals_rotary_base(tmp_path, version):
    original = saved(tmp_path / "original", "mixtral", EXPERTS | theta(50.0), version=version)
    restride.prepare(original, tmp_path / "mlx", recipe="mixtral-mlx")
    model, _ = mlx_lm.utils.load_model(tmp_path / "mlx")
    assert_close(torch.from_numpy(np.array(model(mx.array(TOKENS.numpy())))), logits_of(original))


@pytest.mark.parametrize(
    ("recipe", "model_type", "keys", "word"),
    [
        ("mixtral-mlx", "mixtral", EXPERTS | {"sliding_window": 3}, "sliding_window"),
        ("mixtral-mlx", "mixtral", EXPERTS | {"hidden_act": "gelu"}, "hidden_act"),
        ("mixtral-mlx", "mixtral", EXPERTS | {"head_dim": 12}, "head_dim is 12, not unset or 8"),
        ("mixtral-mlx", "mixtral", EXPERTS | theta(50.0, rope_type="linear", factor=2.0), "linear"),
        ("whisper-mlx", "whisper", WHISPER | {"activation_function": "relu"}, "activation_function"),
        ("whisper-mlx", "whisper", WHISPER | {"tie_word_embeddings": False}, "tie_word_embeddings"),
        ("vit-keras-hub", "vit", IMAGE | {"hidden_act": "relu"}, "hidden_act"),
        ("vit-keras-hub", "vit", IMAGE | {"qkv_bias": False}, "qkv_bias"),
        ("vit-keras-hub", "deit", IMAGE, "deit"),
        ("vit-keras-hub", "vit_mae", IMAGE, "vit_mae"),
        ("gpt2-flax-nnx", "gpt2", GPT | {"scale_attn_weights": False}, "scale_attn_weights"),
        ("gpt2-flax-nnx", "gpt2", GPT | {"scale_attn_by_inverse_layer_idx": True}, "inverse_layer"),
    ],
)
@pytest.mark.filterwarnings("ignore:the key .* changed no name")
def test_a_model_that_the_target_would_run_differently_is_refused(tmp_path, recipe, model_type, keys, word):
    auto = AutoModelForCausalLM if model_type == "mixtral" else AutoModel
    assert_refused(recipe, saved(tmp_path, model_type, keys, auto=auto), word)


def test_gpt_bigcodes_transposed_attention_is_not_taken_for_gpt2s(tmp_path):
    original = saved(tmp_path, "gpt_bigcode", GPT | {"multi_query": False})
    with refused("SHAPE_MISMATCH", "c_attn"):
        restride.convert(original, recipe="gpt2-flax-nnx")
