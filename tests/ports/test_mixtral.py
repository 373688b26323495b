"""`mixtral-stacked` and `mixtral-mlx`, against the loaders of transformers and mlx-lm."""

import mlx.core as mx
import mlx_lm.utils
import numpy as np
import pytest
import torch
from mlx.utils import tree_flatten
from transformers import MixtralConfig, MixtralForCausalLM

from tests.ports.checkpoints import (
    assert_close,
    assert_equal,
    load_strictly,
    perturbed,
    randomized,
    read_weights,
    write_weights,
)
from tests.ports.llamas import TOKENS, logits_of

# With more than ten experts, their numeric order is not the order of their names.
MEMBERS = {
    "12-experts": {"num_local_experts": 12, "num_hidden_layers": 2, "tie_word_embeddings": False},
    "tied": {"num_local_experts": 3, "num_hidden_layers": 11, "tie_word_embeddings": True},
}


@pytest.fixture(scope="module", params=MEMBERS)
def original(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixtral")
    sizes = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 64}
    config = MixtralConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, **MEMBERS[request.param])
    # In several files, as the real checkpoints are.
    randomized(MixtralForCausalLM(config)).save_pretrained(folder, max_shard_size="200KB")
    assert "model.layers.1.block_sparse_moe.experts.2.w3.weight" in read_weights(folder)
    return folder


def torch_parameters(folder):
    """What transformers' loader makes of a checkpoint. Tied parameters are listed once."""
    return {name: each.detach() for name, each in load_strictly(MixtralForCausalLM, folder).named_parameters()}


def mlx_parameters(folder):
    model, _ = mlx_lm.utils.load_model(folder, strict=True)
    return {name: torch.from_numpy(np.array(each)) for name, each in tree_flatten(model.parameters())}


LOADERS = [("mixtral-stacked", torch_parameters), ("mixtral-mlx", mlx_parameters)]


@pytest.mark.parametrize(("recipe", "parameters"), LOADERS)
def test_the_folder_holds_what_the_loader_makes_of_the_original(prepare, original, recipe, parameters):
    folder, expected = prepare(recipe, original), parameters(original)
    assert_equal(read_weights(folder), expected)
    assert_equal(parameters(folder), expected)


@pytest.mark.parametrize(("recipe", "parameters"), LOADERS)
def test_trained_weights_go_back(assert_reverses, original, recipe, parameters, tmp_path):
    trained = write_weights(tmp_path / "trained.safetensors", perturbed(parameters(original)))
    assert_reverses(recipe, [trained], original)


@torch.no_grad()
def test_a_module_of_transformers_is_filled_in_place(embedded, original):
    model = MixtralForCausalLM(MixtralConfig.from_pretrained(original)).eval()
    embedded.convert(original, recipe="mixtral-stacked", into=model)
    assert_close(model(TOKENS).logits, logits_of(original))


def test_mlx_lm_gives_the_logits_of_transformers(prepare, original):
    model, _ = mlx_lm.utils.load_model(prepare("mixtral-mlx", original))
    assert_close(torch.from_numpy(np.array(model(mx.array(TOKENS.numpy())))), logits_of(original))


def test_experts_that_mlx_quantized_are_stacked_with_their_scales(prepare, original, tmp_path):
    weights = {name: mx.array(each.numpy()) for name, each in read_weights(original).items()}
    for layer in [name.removesuffix("weight") for name in weights if ".experts." in name]:
        quantized = mx.quantize(weights[f"{layer}weight"], group_size=32, bits=4)
        weights |= dict(zip([f"{layer}weight", f"{layer}scales", f"{layer}biases"], quantized, strict=True))
    config = MixtralConfig.from_pretrained(original)
    config.quantization = {"group_size": 32, "bits": 4}
    config.save_pretrained(source := tmp_path / "quantized")
    mx.save_safetensors(str(source / "model.safetensors"), weights, {"format": "mlx"})

    assert_equal(read_weights(prepare("mixtral-mlx", source)), mlx_parameters(source))
