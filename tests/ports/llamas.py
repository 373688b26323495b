"""Tiny members of the Llama family, which three ranks can share."""

import json

import torch
import transformers

from tests.ports.checkpoints import randomized, read_config, read_weights, write_weights

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
TOKENS = torch.tensor([[5, 17, 88, 3, 41, 64, 9, 95], [70, 2, 33, 33, 12, 50, 91, 7]])
_SIZES = {
    "vocab_size": 96,
    "hidden_size": 48,
    "intermediate_size": 60,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "tie_word_embeddings": False,
}
_MEMBERS = {
    "tied": ("llama", {"tie_word_embeddings": True, "num_hidden_layers": 11}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama-1": ("llama", {"num_key_value_heads": 6}),
    "one-key-value-head": ("llama", {"num_key_value_heads": 1, "attention_bias": True}),
    "mistral": ("mistral", {"head_dim": 12}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 12}),
}


def save_llama(member, folder):
    model_type, changes = _MEMBERS[member]
    config = transformers.AutoConfig.for_model(model_type, **_SIZES | changes)
    randomized(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    if member == "llama-1":
        _make_old(folder)
    return folder


def _make_old(folder):
    """The first checkpoints store their rotary frequencies, and their configs lack the later keys."""
    frequencies = {f"model.layers.{n}.self_attn.rotary_emb.inv_freq": torch.rand(4) for n in range(2)}
    weights = {name: each.clone() for name, each in read_weights(folder).items()}
    write_weights(folder / "model.safetensors", weights | frequencies)
    config = read_config(folder)
    del config["num_key_value_heads"], config["head_dim"], config["pad_token_id"]
    (folder / "config.json").write_text(json.dumps(config))


def stored_frequencies(folder):
    return [name for name in read_weights(folder) if name.endswith("inv_freq")]


@torch.no_grad()
def logits_of(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(TOKENS).logits


def save_wide(folder, model_type, auto=transformers.AutoModelForCausalLM, **changes):
    """A tiny model in bfloat16 whose layers every quantized format's blocks divide."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64}
    counts = {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0}
    torch.manual_seed(0)
    keys = {key: value for key, value in (_SIZES | sizes | counts | changes).items() if value is not None}
    config = transformers.AutoConfig.for_model(model_type, **keys)
    randomized(auto.from_config(config)).bfloat16().save_pretrained(folder)
    return folder
