"""MLX's quantized folders, against mlx-lm's own converter and its loader."""

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import tokenizers
import torch
import transformers

import restride
from tests.ports.checkpoints import assert_equal, read_config, read_weights
from tests.ports.llamas import SMOLLM2, save_wide


def with_tokenizer(folder):
    words = tokenizers.models.WordLevel({f"w{number}": number for number in range(96)}, unk_token="w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="w0").save_pretrained(folder)
    return folder


def assert_same_as_mlx_lms(original, tmp_path, prompt, options, **theirs):
    restride.prepare(original, found := tmp_path / "found", **options)
    mlx_lm.convert(str(original), expected := tmp_path / "expected", quantize=True, **theirs)
    assert_equal(read_weights(found), read_weights(expected))
    assert read_config(found)["quantization"] == read_config(expected)["quantization"]
    texts = [mlx_lm.generate(*mlx_lm.load(str(folder)), prompt, max_tokens=4) for folder in (found, expected)]
    assert texts[0] == texts[1] != ""
    return texts[0]


@pytest.fixture(autouse=True)
def on_the_cpu():
    with mx.stream(mx.cpu):
        yield


@pytest.mark.parametrize("is_tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize(("format", "bits", "group"), [("mlx4", 4, 64), ("mlx8", 8, 64), ("mlx4:32", 4, 32)])
def test_a_folder_is_what_mlx_lm_makes(format, bits, group, is_tied, tmp_path):
    original = with_tokenizer(save_wide(tmp_path / "original", "llama", tie_word_embeddings=is_tied))
    assert_same_as_mlx_lms(original, tmp_path, "w5 w17", {"quantize": format}, q_bits=bits, q_group_size=group)


def test_a_rule_gives_some_layers_another_width(tmp_path):
    original = with_tokenizer(save_wide(tmp_path / "original", "llama"))
    recipe = {"quantize": "mlx4", "rule": [{"match": "*.down_proj.weight", "quantize": "mlx8:32"}]}

    def widths(name, _):
        return {"group_size": 32, "bits": 8, "mode": "affine"} if name.endswith("down_proj") else True

    assert_same_as_mlx_lms(original, tmp_path, "w5 w17", {"recipe": recipe}, quant_predicate=widths)


@pytest.mark.real_model
@pytest.mark.parametrize("bits", [4, 8])
def test_smollm2_is_what_mlx_lm_makes(download, hub, bits, tmp_path):
    hub(SMOLLM2, "tokenizer.json")
    hub(SMOLLM2, "tokenizer_config.json")
    assert_same_as_mlx_lms(download(SMOLLM2), tmp_path, "One, two,", {"quantize": f"mlx{bits}"}, q_bits=bits)


def test_a_tied_model_in_memory_gives_the_folder_of_its_files(tmp_path):
    original = save_wide(tmp_path / "original", "gemma", tie_word_embeddings=True)
    restride.prepare(original, tmp_path / "expected", quantize="mlx4")
    restride.prepare(transformers.AutoModelForCausalLM.from_pretrained(original), tmp_path / "found", quantize="mlx4")
    assert_equal(read_weights(tmp_path / "found"), read_weights(tmp_path / "expected"))
    restride.verify(tmp_path / "found")
    mlx_lm.utils.load_model(tmp_path / "found", strict=True)


@pytest.mark.parametrize("scaling", [{"rope_type": "default"}, {"rope_type": "linear", "factor": 8.0}])
def test_mlx_lm_rotates_positions_as_the_source_does(scaling, tmp_path):
    """transformers 5 states them under a key that mlx-lm's Llama does not read."""
    original = save_wide(tmp_path / "original", "llama", rope_parameters={"rope_theta": 3.0, **scaling})
    restride.prepare(original, tmp_path / "found", quantize="mlx8", dtype="float32")
    restride.prepare(tmp_path / "found", tmp_path / "plain", dequantize=True)
    tokens = torch.arange(40)[None]
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain")(tokens).logits.detach()
    found = mlx_lm.utils.load_model(tmp_path / "found")[0](mx.array(tokens.numpy()))
    np.testing.assert_allclose(np.array(found), expected, atol=1e-4)
