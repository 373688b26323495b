"""`llama-gguf` and `qwen-gguf`, against llama.cpp."""

import json
from itertools import count

import gguf
import numpy as np
import pytest
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import restride
from tests.formats.gguf_files import (
    TEXT,
    keys_of,
    llama_cpp_logits,
    llama_cpp_tokens,
    tensors_of,
    trained_tokenizer,
    write_gguf,
)
from tests.ports.checkpoints import assert_close, assert_equal, randomized, read_config, read_weights, real
from tests.ports.llamas import SMOLLM2

PROMPT = "We've 777 apples; you'd want 31415926 of THEM, and it's 12 o'clock"
SIZES = {
    "vocab_size": 384,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "tie_word_embeddings": False,
    "rope_theta": 500,
    "rms_norm_eps": 0.01,
}
LLAMA_3_1 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
MEMBERS = {
    "llama": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True, "num_hidden_layers": 11}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "transformers-4": ("llama", {"num_key_value_heads": 4}),
    "mistral": ("mistral", {"head_dim": 32, "sliding_window": None}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 32}),
}


def save(member, folder, dtype=torch.float32, **changes):
    model_type, own = MEMBERS[member]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | own | changes)
    randomized(transformers.AutoModelForCausalLM.from_config(config)).to(dtype).save_pretrained(folder)
    tokenizer = trained_tokenizer("qwen2" if "qwen" in member else "llama-bpe")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>").save_pretrained(folder)
    if member == "transformers-4":
        change_config(folder, "rope_parameters", "head_dim", "num_key_value_heads", rope_theta=500, rope_scaling=None)
    return folder


def change_config(folder, *removed, **changes):
    config = {key: value for key, value in read_config(folder).items() if key not in removed}
    (folder / "config.json").write_text(json.dumps(config | changes))


def recipe_for(folder):
    return "qwen-gguf" if "qwen" in read_config(folder)["model_type"] else "llama-gguf"


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.fixture
def to_gguf(run_cli, tmp_path):
    numbers = count()

    def run(folder, *arguments):
        output = tmp_path / f"model{next(numbers)}.gguf"
        outcome = run_cli("prepare", folder, output, "--recipe", recipe_for(folder), *arguments)
        assert outcome.exit_code == 0 and "warning" not in outcome.stderr.lower(), outcome.stderr
        return output

    return run


@pytest.fixture
def assert_runs(program):
    @torch.no_grad()
    def check(path, model, tolerance=1e-4):
        tokens, logits = llama_cpp_logits(program, path, PROMPT)
        assert len(tokens) > 16
        assert_close(torch.from_numpy(logits), model(torch.tensor([tokens])).logits[0, -1], tolerance)

    return check


@pytest.fixture
def smollm2(download, hub):
    def fetch():
        hub(SMOLLM2, "tokenizer.json"), hub(SMOLLM2, "tokenizer_config.json")
        return download(SMOLLM2)

    return fetch


@pytest.mark.parametrize("member", [*MEMBERS, real(SMOLLM2)])
def test_llama_cpp_gives_the_logits_of_transformers(to_gguf, assert_runs, smollm2, tmp_path, member):
    folder = smollm2() if member == SMOLLM2 else save(member, tmp_path / "original")
    assert_runs(to_gguf(folder, "--dtype", "float32"), load(folder))


@pytest.mark.parametrize("member", ["biases", "qwen2", "qwen3"])
def test_matrices_keep_their_dtype_and_the_file_runs_backwards(to_gguf, prepare, assert_runs, tmp_path, member):
    path = to_gguf(folder := save(member, tmp_path / "original", torch.bfloat16))
    assert {(kind, len(shape)) for kind, shape, _ in tensors_of(path).values()} == {("BF16", 2), ("F32", 1)}
    assert_runs(path, load(folder), 0.05)
    assert_equal(read_weights(prepare(recipe_for(folder), path, "--reverse", "--like", folder)), read_weights(folder))


def test_pull_writes_the_file_that_prepare_does(to_gguf, tmp_path):
    folder = save("qwen3", tmp_path / "original")
    with restride.connect(store=tmp_path / "store") as client:
        client.publish("m", folder)
        client.pull("m", tmp_path / "pulled.gguf", recipe="qwen-gguf", quantize="q8_0")
    assert (tmp_path / "pulled.gguf").read_bytes() == to_gguf(folder, "--quantize", "q8_0").read_bytes()


@pytest.mark.parametrize("format", ["fp8-row", "int4:32", "mlx4:32"])
@pytest.mark.parametrize("member", ["llama", "qwen3"])
def test_a_quantized_folder_must_be_decoded_on_its_way(embedded, to_gguf, tmp_path, member, format):
    embedded.prepare(save(member, tmp_path / "original"), folder := tmp_path / "quantized", quantize=format)
    with pytest.raises(restride.Error) as caught:
        embedded.prepare(folder, tmp_path / "m.gguf", recipe=recipe_for(folder))
    assert caught.value.reason in ("INVALID_QUANTIZATION", "QUANTIZED_LAYER_CUT", "RULE_MATCHES_NOTHING")
    embedded.prepare(folder, tmp_path / "decoded", dequantize=True)
    direct, stepwise = (to_gguf(source, "--quantize", "q8_0") for source in (folder, tmp_path / "decoded"))
    assert direct.read_bytes() == stepwise.read_bytes()


@pytest.mark.parametrize(
    ("member", "changes"),
    [
        ("llama", {"model_type": "gemma"}),
        ("llama", {"hidden_act": "gelu"}),
        ("llama", {"rope_parameters": LLAMA_3_1}),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}),
        ("tied", {"tie_word_embeddings": False}),
        ("transformers-4", {"rope_scaling": {"type": "linear", "factor": 2}}),
        ("mistral", {"sliding_window": 8}),
        ("qwen2", {"use_sliding_window": True}),
        ("qwen3", {"rope_scaling": {"rope_type": "yarn", "factor": 4}}),
    ],
)
def test_a_model_that_llama_cpp_would_run_wrongly_is_refused(embedded, tmp_path, member, changes):
    change_config(folder := save(member, tmp_path / "original"), **changes)
    with pytest.raises(restride.Error, match=next(iter(changes))) as caught:
        embedded.prepare(folder, tmp_path / "m.gguf", recipe=recipe_for(folder))
    assert caught.value.reason == "REQUIREMENT_NOT_MET"


def test_llama_3_1_takes_its_scaled_positions_from_like(embedded, to_gguf, assert_runs, tmp_path):
    unscaled = to_gguf(save("llama", tmp_path / "unscaled"))
    tuned = save("llama", tmp_path / "tuned", rope_scaling=LLAMA_3_1)
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](load(tuned).config, "cpu")
    factors = (500 ** -(np.arange(8) / 8) / scaled.numpy()).astype(np.float32)

    def copy_keys(writer):
        for field in list(gguf.GGUFReader(unscaled).fields.values())[4:]:
            writer.add_key_value(field.name, field.contents(), field.types[0], field.types[-1])

    zeros = {name: np.zeros(shape, np.float16) for name, (_, shape, _) in tensors_of(unscaled).items()}
    base = write_gguf(tmp_path / "base.gguf", {"rope_freqs.weight": factors} | zeros, copy_keys)
    (tuned / "tokenizer.json").unlink()
    assert_runs(path := to_gguf(tuned, "--like", base), load(tuned))
    with restride.connect(store=tmp_path / "store") as client:
        client.publish("m", tuned)
        client.pull("m", tmp_path / "pulled.gguf", recipe="llama-gguf", like=base)
    assert (tmp_path / "pulled.gguf").read_bytes() == path.read_bytes()

    with pytest.raises(restride.Error, match="rope_type"):
        embedded.prepare(tuned, tmp_path / "m.gguf", recipe="llama-gguf", like=unscaled)
    change_config(tuned, model_type="gemma")
    with pytest.raises(restride.Error, match="model_type"):
        embedded.prepare(tuned, tmp_path / "m.gguf", recipe="llama-gguf", like=base)


def ggml_rows(weight, heads):
    """Each head's two halves, interleaved."""
    return torch.stack(weight.unflatten(0, (heads, 2, -1)).unbind(1), dim=2).flatten(0, 2)


@pytest.mark.parametrize(
    ("member", "format"),
    [("llama", "q8_0"), ("qwen3", "q4_0"), pytest.param(SMOLLM2, "q8_0", marks=pytest.mark.real_model, id="SmolLM2")],
)
def test_an_adapter_is_merged_and_encoded_in_one_command(
    to_gguf, program, assert_runs, smollm2, tmp_path, member, format
):
    import peft

    folder = smollm2() if member == SMOLLM2 else save(member, tmp_path / "original", torch.bfloat16)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    tuned = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"))
    generator = torch.Generator().manual_seed(0)
    for parameter in filter(lambda parameter: parameter.requires_grad, tuned.parameters()):
        # The products of these are exact, so the order of a sum cannot change a bit.
        parameter.data = torch.randint(-15, 16, parameter.shape, generator=generator) / 256
    tuned.save_pretrained(tmp_path / "lora")
    path = to_gguf(folder, "--adapter", tmp_path / "lora", "--quantize", format)

    merged, kind = tuned.merge_and_unload().float(), gguf.GGMLQuantizationType[format.upper()]
    config, expected = merged.config, {}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers)
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads} if member != "qwen3" else {}
    for name, parameter in merged.named_parameters():
        own_heads, weight = heads.get(name.split(".")[-2]), parameter.data
        own_kind = kind if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
        data = gguf.quantize((ggml_rows(weight, own_heads) if own_heads else weight).numpy(), own_kind)
        expected[names.get_name(name, [".weight"])] = (own_kind.name, tuple(weight.shape), data.tobytes())
        parameter.data = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), own_kind), own_kind))
    found = tensors_of(path)
    assert found.keys() == expected.keys()
    assert [name for name in expected if found[name] != expected[name]] == []
    assert keys_of(path)["general.file_type"][0] == gguf.LlamaFileType[f"MOSTLY_{kind.name}"]
    # llama.cpp also rounds the activations to 8 bits.
    assert_runs(path, merged, 0.1)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    assert llama_cpp_tokens(program, path, TEXT) == tokenizer(TEXT).input_ids
