"""Made-up models, and the check that a draft converts other weights than those that it saw."""

import zlib

import ml_dtypes
import numpy as np

import restride

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
CONFIG = {
    "model_type": "llama",
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "num_hidden_layers": 3,
    "vocab_size": 100,
    "bos_token_id": 2,
    "eos_token_id": 6,
}


def weights(shapes, seed=0, dtype=BFLOAT16):
    return {
        name: np.random.default_rng([seed, zlib.crc32(name.encode())]).normal(0, 0.05, shape).astype(dtype)
        for name, shape in shapes.items()
    }


def llama_shapes(config=CONFIG, *, biases=False, experts=0):
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden)}
    for n in range(config["num_hidden_layers"]):
        layer = {f"self_attn.{kind}_proj": (keys if kind in "kv" else hidden, hidden) for kind in "qkvo"}
        mlp = {"gate_proj": (inner, hidden), "up_proj": (inner, hidden), "down_proj": (hidden, inner)}
        for prefix in [f"mlp.experts.{e}" for e in range(experts)] or ["mlp"]:
            layer |= {f"{prefix}.{name}": shape for name, shape in mlp.items()}
        for name, shape in layer.items():
            shapes[f"model.layers.{n}.{name}.weight"] = shape
            shapes |= {f"model.layers.{n}.{name}.bias": shape[:1]} if biases else {}
        shapes |= {f"model.layers.{n}.{name}_layernorm.weight": (hidden,) for name in ("input", "post_attention")}
    return shapes | {"model.norm.weight": (hidden,), "lm_head.weight": (config["vocab_size"], hidden)}


def as_initialized(model):
    """Norms of ones and biases of zeros."""
    return {
        name: np.zeros_like(array) if name.endswith("bias") else np.ones_like(array) if "norm" in name else array
        for name, array in model.items()
    }


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        assert (found[name].dtype, found[name].shape) == (array.dtype, array.shape), name
        assert found[name].tobytes() == array.tobytes(), name


def assert_replaces(script, shapes, *, config=None, dtype=BFLOAT16, prepared=lambda model: model):
    """Drafts from what the script makes of one model, and converts another as the script does."""
    source, other = prepared(weights(shapes, 1, dtype)), weights(shapes, 2, dtype)
    drafted = restride.draft(source, script(source), config)
    print(drafted.text)
    assert drafted.unexplained == []
    assert_same(restride.convert(other, recipe=drafted.recipe, config=config), script(other))
    return drafted
