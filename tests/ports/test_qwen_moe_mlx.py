"""`qwen-moe-mlx`, against mlx-lm."""

import mlx.core as mx
import mlx_lm.utils
import numpy as np
import pytest
import torch
from mlx import nn
from mlx.utils import tree_flatten
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from tests.ports.checkpoints import assert_close, perturbed, randomized, read_weights, write_weights
from tests.ports.llamas import TOKENS, logits_of

MEMBERS = {
    "12-experts": {"num_experts": 12, "head_dim": 32, "norm_topk_prob": True},
    "tied-with-a-dense-layer": {"num_experts": 3, "tie_word_embeddings": True, "mlp_only_layers": [0]},
}


@pytest.fixture(scope="module", params=MEMBERS)
def original(request, tmp_path_factory):
    sizes = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 128, "moe_intermediate_size": 64}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    torch.manual_seed(0)
    model = Qwen3MoeForCausalLM(Qwen3MoeConfig(**sizes, **counts, rope_theta=500, **MEMBERS[request.param]))
    randomized(model).save_pretrained(folder := tmp_path_factory.mktemp("qwen"))
    assert "model.layers.1.mlp.experts.2.up_proj.weight" in read_weights(folder)
    return folder


def mlx_logits(model):
    return torch.from_numpy(np.array(model(mx.array(TOKENS.numpy()))))


def test_mlx_lm_gives_the_logits_of_transformers(prepare, original):
    model, _ = mlx_lm.utils.load_model(prepare("qwen-moe-mlx", original), strict=True)
    assert_close(mlx_logits(model), logits_of(original))


def test_quantized_experts_are_those_that_mlx_makes(prepare, original):
    found, _ = mlx_lm.utils.load_model(prepare("qwen-moe-mlx", original, "--quantize", "mlx4"), strict=True)
    expected, _ = mlx_lm.utils.load_model(prepare("qwen-moe-mlx", original))
    nn.quantize(expected, class_predicate=lambda name, layer: hasattr(layer, "to_quantized") and name[-5:] != ".gate")
    parameters = dict(tree_flatten(found.parameters()))
    assert "model.layers.1.mlp.switch_mlp.down_proj.scales" in parameters
    for name, array in tree_flatten(expected.parameters()):
        np.testing.assert_array_equal(np.array(parameters[name]), np.array(array), name, strict=True)
    assert_close(mlx_logits(found), mlx_logits(expected))


def test_trained_weights_go_back(prepare, assert_reverses, original, tmp_path):
    trained = perturbed(read_weights(prepare("qwen-moe-mlx", original)))
    assert_reverses("qwen-moe-mlx", [write_weights(tmp_path / "trained.safetensors", trained)], original)
