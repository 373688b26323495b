"""`llama-fused`, in transformers' Phi-3 classes."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, Phi3Config, Phi3ForCausalLM, Phi3Model

import restride
from tests.ports.checkpoints import assert_close, load_strictly, perturbed, real, write_weights
from tests.ports.llamas import SMOLLM2, TOKENS, logits_of, save_llama, stored_frequencies

RECIPE = "llama-fused"
WITHOUT_BIASES = ["tied", "llama-1", "mistral", real(SMOLLM2)]
MEMBERS = ["biases", "qwen2", "one-key-value-head", *WITHOUT_BIASES]


@pytest.fixture
def original(request, download, tmp_path):
    return download(SMOLLM2) if request.param == SMOLLM2 else save_llama(request.param, tmp_path / "original")


def ranks_of(client, original, world):
    """As tensors, since no folder can hold the members that have biases."""
    return [client.convert(original, recipe=RECIPE, shard=(rank, world), framework="torch") for rank in range(world)]


def load_rank(weights, whole, world):
    """A Phi-3 model of one rank's size. `whole` is the config of the original."""
    same = ("hidden_size", "num_hidden_layers", "rms_norm_eps", "rope_parameters", "tie_word_embeddings")
    divided = ("vocab_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    config = Phi3Config(
        **{key: getattr(whole, key) for key in same},
        **{key: max(getattr(whole, key) // world, 1) for key in divided},
        head_dim=getattr(whole, "head_dim", whole.hidden_size // whole.num_attention_heads),
        pad_token_id=None,
    )
    model = Phi3ForCausalLM(config).eval()
    # Phi-3 builds its linear layers without biases, but they use one if they are given it.
    for name in (name for name in weights if name.endswith(".bias")):
        layer = model.get_submodule(name.removesuffix(".bias"))
        layer.bias = torch.nn.Parameter(torch.empty(layer.out_features))
    missing, left_over = model.load_state_dict(weights, strict=False)
    assert (missing, left_over) == (["lm_head.weight"] * whole.tie_word_embeddings, [])
    return model


@torch.no_grad()
def tensor_parallel_logits(ranks):
    def summed(results, projections):
        """The all-reduce. Each rank has the whole bias of an output projection, and only the first adds it."""
        return sum(results) - sum(each.bias for each in projections[1:] if each.bias is not None)

    hidden = torch.cat([rank.model.embed_tokens.weight for rank in ranks])[TOKENS]
    rotation = ranks[0].model.rotary_emb(hidden, torch.arange(TOKENS.shape[1])[None])
    for layers in zip(*(rank.model.layers for rank in ranks), strict=True):
        attended = [each.self_attn(each.input_layernorm(hidden), rotation, None)[0] for each in layers]
        hidden = hidden + summed(attended, [each.self_attn.o_proj for each in layers])
        mixed = [each.mlp(each.post_attention_layernorm(hidden)) for each in layers]
        hidden = hidden + summed(mixed, [each.mlp.down_proj for each in layers])
    return torch.cat([rank.lm_head(rank.model.norm(hidden)) for rank in ranks], dim=-1)


@pytest.mark.parametrize("original", WITHOUT_BIASES, indirect=True)
@torch.no_grad()
def test_transformers_loads_the_folder_as_phi3_with_equal_logits(prepare, original):
    model = load_strictly(AutoModelForCausalLM, prepare(RECIPE, original))
    assert isinstance(model, Phi3ForCausalLM)
    assert_close(model(TOKENS).logits, logits_of(original))


@pytest.mark.parametrize("original", MEMBERS, indirect=True)
def test_three_ranks_summed_give_equal_logits(embedded, original):
    whole = AutoConfig.from_pretrained(original)
    ranks = [load_rank(weights, whole, 3) for weights in ranks_of(embedded, original, 3)]
    assert_close(tensor_parallel_logits(ranks), logits_of(original))


@pytest.mark.parametrize("original", ["mistral"], indirect=True)
@torch.no_grad()
def test_a_model_without_a_head_gives_equal_hidden_states(prepare, original, tmp_path):
    bare = AutoModelForCausalLM.from_pretrained(original).model
    bare.save_pretrained(tmp_path / "bare")
    fused = load_strictly(Phi3Model, prepare(RECIPE, tmp_path / "bare"))
    assert_close(fused(TOKENS).last_hidden_state, bare(TOKENS).last_hidden_state)


@pytest.mark.parametrize("original", ["biases"], indirect=True)
def test_more_ranks_than_query_heads_are_refused(embedded, original):
    with pytest.raises(restride.Error, match=r"H has 6 indices.* ranks that divides 6"):
        embedded.convert(original, recipe=RECIPE, shard=(0, 12))


@pytest.mark.parametrize("world", [1, 3])
@pytest.mark.parametrize("original", MEMBERS, indirect=True)
def test_trained_weights_go_back(embedded, assert_reverses, original, world, tmp_path):
    files = [
        write_weights(tmp_path / f"rank{rank}.safetensors", perturbed(weights))
        for rank, weights in enumerate(ranks_of(embedded, original, world))
    ]
    assert_reverses(RECIPE, files, original, dropped=stored_frequencies(original))
