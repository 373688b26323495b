"""Adapters that peft saved, against peft's own merge."""

import copy
import json
import shutil
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import restride
from tests.refusals import failed, refused
from tests.servers import start_server

torch = pytest.importorskip("torch")
peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

_TOKENS = torch.arange(12).reshape(2, 6)
_SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}


def _base(kind, dtype=torch.float32):
    torch.manual_seed(0)
    if kind == "gpt2":
        config = transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=2, n_head=4, n_positions=16)
    else:
        config = transformers.LlamaConfig(**_SIZES, num_attention_heads=4, tie_word_embeddings=kind == "tied")
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def _trained(base, folder, *, tokens=None, **options):
    """Saves an adapter with random weights, and gives peft's model."""
    model = copy.deepcopy(base)
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 7, **options})).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.normal_(0, 0.1)
    model.save_pretrained(folder, save_embedding_layers=True if tokens else "auto")
    return model


def _assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype, name
        assert torch.equal(found[name], tensor), name


def _loaded(folder, loader=transformers.AutoModelForCausalLM):
    model, report = loader.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


_CASES = {
    "linear": ("untied", {"target_modules": "all-linear"}),
    "patterns": (
        "tied",
        {
            "target_modules": "all-linear",
            "use_rslora": True,
            "rank_pattern": {r"layers\.1\..*_proj": 2, "q_proj": 6, "model.layers.0.mlp.up_proj": 3},
            "alpha_pattern": {"^model.layers.0.self_attn.v_proj": 3, "(k|o)_proj": 1.5, "proj": 99},
        },
    ),
    "inputs first": ("gpt2", {"target_modules": ["c_attn", "c_proj"]}),
    "inputs first and a head": ("gpt2", {"target_modules": ["attn.c_proj", "lm_head"]}),
    "biases": ("gpt2", {"target_modules": ["c_fc"], "bias": "all", "lora_bias": True}),
    "embedding and head": ("untied", {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied embedding": ("tied", {"target_modules": ["embed_tokens"]}),
    "tied head": ("tied", {"target_modules": ["lm_head"]}),
    "tied embedding and head": ("tied", {"target_modules": ["embed_tokens", "lm_head"]}),
    "saved head": ("tied", {"modules_to_save": ["lm_head", "norm"]}),
    "saved embedding": ("tied", {"modules_to_save": ["embed_tokens"]}),
    "saved head and adapted embedding": ("tied", {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]}),
    "saved and kept tied": ("tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "resized": ("tied", {"tokens": 56}),
    "resized and saved": ("untied", {"tokens": 56, "modules_to_save": ["embed_tokens", "lm_head"]}),
}


@pytest.mark.parametrize(
    ("case", "dtype"),
    [(case, "float32") for case in _CASES]
    + [(case, "bfloat16") for case in ("linear", "patterns", "inputs first", "saved head", "tied head")]
    + [("linear", "float16")],
)
def test_a_merged_model_equals_pefts(tmp_path, case, dtype):
    kind, options = _CASES[case]
    (base := _base(kind, getattr(torch, dtype))).save_pretrained(tmp_path / "base")
    expected = _trained(base, tmp_path / "lora", **options).merge_and_unload()
    restride.prepare(tmp_path / "base", tmp_path / "out", adapter=tmp_path / "lora")
    model = _loaded(tmp_path / "out")
    _assert_same(model.state_dict(), expected.state_dict())
    assert model.config.tie_word_embeddings == expected.config.tie_word_embeddings
    with torch.no_grad():
        torch.testing.assert_close(model(_TOKENS).logits, expected(_TOKENS).logits)
    _assert_same(restride.convert(base, adapter=tmp_path / "lora"), expected.state_dict())


def test_an_adapter_that_is_tied_like_its_base_gives_the_logits_that_it_was_trained_to(tmp_path):
    (base := _base("tied")).save_pretrained(tmp_path / "base")
    trained = _trained(base, tmp_path / "lora", target_modules=["embed_tokens"], ensure_weight_tying=True)
    restride.prepare(tmp_path / "base", tmp_path / "out", adapter=tmp_path / "lora")
    with torch.no_grad():
        torch.testing.assert_close(_loaded(tmp_path / "out")(_TOKENS).logits, trained(_TOKENS).logits)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    (base := _base("tied", torch.bfloat16)).save_pretrained(folder / "base")
    merged = _trained(base, folder / "lora", modules_to_save=["lm_head"]).merge_and_unload()
    return folder / "base", folder / "lora", merged.state_dict()


def test_rules_see_the_merged_weights_on_every_transport(client, llama):
    base, lora, expected = llama
    recipe = {"rule": [{"match": "*.q_proj.weight", "from": "OI", "to": "IO", "shard": "I"}]}
    found = client.convert(base, adapter=lora, recipe=recipe, shard=(1, 2), dtype="float32", framework="torch")
    _assert_same(found, {name: (own.T[16:] if "q_proj" in name else own).float() for name, own in expected.items()})


async def test_the_async_client_merges_too(server, llama):
    base, lora, expected = llama
    async with restride.connect_async(server.address) as client:
        _assert_same(await client.convert(base, adapter=lora, framework="torch"), expected)


def test_the_commands_merge(run_cli, llama, tmp_path):
    base, lora, expected = llama
    assert run_cli("prepare", base, tmp_path / "out", "--adapter", lora).exit_code == 0
    assert run_cli("push", base, "tuned", "--adapter", lora, "--store", tmp_path / "store").exit_code == 0
    assert run_cli("pull", "tuned", tmp_path / "pulled", "--store", tmp_path / "store").exit_code == 0
    for folder in ("out", "pulled"):
        _assert_same((model := _loaded(tmp_path / folder)).state_dict(), expected)
        assert not model.config.tie_word_embeddings


def test_a_model_can_be_merged_into_itself(tmp_path):
    base = _base("tied")
    expected = _trained(base, tmp_path, target_modules=["q_proj", "embed_tokens"]).merge_and_unload()
    restride.convert(base, adapter=tmp_path, into=base)
    _assert_same(base.state_dict(), expected.state_dict())


def test_a_pickled_adapter_is_found_by_its_folder_or_its_file(tmp_path):
    model = _trained(base := _base("untied"), tmp_path / "unused")
    model.save_pretrained(tmp_path, safe_serialization=False)
    expected = model.merge_and_unload().state_dict()
    for adapter in (tmp_path, tmp_path / "adapter_model.bin"):
        _assert_same(restride.convert(base, adapter=adapter), expected)


def test_a_prefix_that_only_one_side_has_is_ignored(tmp_path):
    base = _base("gpt2")
    expected = _trained(base, tmp_path / "outer", modules_to_save=["lm_head"]).merge_and_unload()
    base.config.architectures = ["GPT2LMHeadModel"]
    restride.prepare(base.transformer.state_dict(), tmp_path / "out", config=base.config, adapter=tmp_path / "outer")
    _assert_same(_loaded(tmp_path / "out").state_dict(), expected.state_dict())
    inner = _trained(base.transformer, tmp_path / "inner").merge_and_unload().state_dict()
    found = restride.convert(base, adapter=tmp_path / "inner")
    _assert_same({name: found[f"transformer.{name}"] for name in inner}, inner)


def test_a_checkpoint_with_other_names_than_its_modules_is_merged(tmp_path):
    torch.manual_seed(0)
    sizes = {**_SIZES, "num_attention_heads": 4}
    vision = transformers.CLIPVisionConfig(**sizes, image_size=8, patch_size=4)
    config = transformers.LlavaConfig(vision_config=vision, text_config=transformers.LlamaConfig(**sizes))
    (base := transformers.LlavaForConditionalGeneration(config)).save_pretrained(tmp_path / "base")
    expected = _trained(base, tmp_path / "lora", target_modules=["q_proj", "linear_1", "lm_head"]).merge_and_unload()
    restride.prepare(tmp_path / "base", tmp_path / "out", adapter=tmp_path / "lora")
    _assert_same(_loaded(tmp_path / "out", type(base)).state_dict(), expected.state_dict())


def test_convolutions_and_a_saved_batch_norm_are_merged(tmp_path):
    torch.manual_seed(0)
    layers = {"a": torch.nn.Conv2d(3, 8, 3), "b": torch.nn.Conv1d(8, 4, 5), "norm": torch.nn.BatchNorm2d(8)}
    base = torch.nn.ModuleDict(layers)
    expected = _trained(base, tmp_path, target_modules=["a", "b"], modules_to_save=["norm"]).merge_and_unload()
    torch.testing.assert_close(dict(restride.convert(base, adapter=tmp_path)), dict(expected.state_dict()))


def test_a_folder_gets_the_adapters_tokenizer_and_not_the_adapter(llama, tmp_path):
    base, lora = (shutil.copytree(folder, tmp_path / folder.name) for folder in llama[:2])
    shutil.copytree(lora, base, dirs_exist_ok=True)
    (base / "tokenizer.json").write_text('"base"')
    (base / "chat_template.jinja").write_text("base")
    restride.prepare(base, tmp_path / "same", adapter=base)
    _assert_same(_loaded(tmp_path / "same").state_dict(), llama[2])
    assert not list((tmp_path / "same").glob("adapter*"))
    assert (tmp_path / "same/chat_template.jinja").exists()
    (lora / "tokenizer.json").write_text('"tuned"')
    restride.prepare(base, tmp_path / "own", adapter=lora)
    assert (tmp_path / "own/tokenizer.json").read_text() == '"tuned"'
    assert not (tmp_path / "own/chat_template.jinja").exists()


_A, _B = np.ones((2, 4), np.float32), np.ones((4, 2), np.float32)
_WEIGHTS = {"fc.weight": np.zeros((4, 4), np.float16)}


def _written(folder, tensors=None, **config):
    tensors = {"fc.lora_A.weight": _A, "fc.lora_B.weight": _B} | (tensors or {})
    named = {f"base_model.model.{name}": own for name, own in tensors.items() if own is not None}
    folder.mkdir(exist_ok=True)
    save_file(named, folder / "adapter_model.safetensors")
    text = json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 2, **config})
    (folder / "adapter_config.json").write_text(text, encoding="utf-8-sig")
    return folder


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("peft_type", "IA3"),
        ("use_dora", True),
        ("use_qalora", True),
        ("target_parameters", ["experts.down_proj"]),
        ("alora_invocation_tokens", [1]),
        ("trainable_token_indices", [1]),
        ("layer_replication", [[0, 1]]),
        *(("init_lora_weights", init) for init in ("pissa_niter_4", "olora", "corda", "loftq")),
        ("rank_pattern", {"(a|a?)+b": 2}),
    ],
)
def test_what_is_more_than_a_sum_is_refused_by_name(tmp_path, key, value):
    with refused("UNSUPPORTED_ADAPTER", key):
        restride.convert(_WEIGHTS, adapter=_written(tmp_path, **{key: value}), dry_run=True)


@pytest.mark.parametrize("config", [{"r": 0}, {"lora_alpha": "8"}, {"rank_pattern": {"(": 2}}, {"alpha_pattern": [1]}])
def test_a_malformed_config_is_refused(tmp_path, config):
    with refused("INVALID_CONFIG", "adapter_config.json"):
        restride.convert(_WEIGHTS, adapter=_written(tmp_path, **config), dry_run=True)


@pytest.mark.parametrize(
    ("tensors", "reason", "word"),
    [
        ({"other.lora_A.weight": _A, "other.lora_B.weight": _B}, "ADAPTER_MISMATCH", "other.weight"),
        ({"score.weight": _A}, "ADAPTER_MISMATCH", "score.weight"),
        ({"fc.lora_B.bias": _A[0]}, "ADAPTER_MISMATCH", "fc.bias"),
        ({"fc.lora_B.weight": None}, "ADAPTER_MISMATCH", "one A and one B"),
        ({"fc.lora_A.weight": _A[:1], "fc.lora_B.weight": _B[:, :1].copy()}, "ADAPTER_MISMATCH", "rank 2"),
        ({"fc.lora_B.weight": _B[:3]}, "ADAPTER_MISMATCH", "(3, 2)"),
        ({"fc.base_layer.weight": _A}, "ADAPTER_MISMATCH", "(2, 4)"),
        ({"fc.lora_magnitude_vector": _A[0]}, "UNSUPPORTED_ADAPTER", "lora_magnitude_vector"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_in_a_dry_run(tmp_path, tensors, reason, word):
    with refused(reason, word):
        restride.convert(_WEIGHTS, adapter=_written(tmp_path, tensors), dry_run=True)


def test_sources_that_do_not_fit_are_refused(tmp_path):
    lora, weight = _written(tmp_path / "lora"), _WEIGHTS["fc.weight"]
    for name, dtype in (("fc.weight", ml_dtypes.float8_e4m3fn), ("fc.weight_packed", np.int32)):
        with refused("UNSUPPORTED_ADAPTER", "fc.weight", "dequantize"):
            restride.convert({name: weight.astype(dtype), "fc.weight_scale": _A[0]}, adapter=lora)
    with refused("ADAPTER_MISMATCH", "student.", "teacher."):
        restride.convert({"student.fc.weight": weight, "teacher.fc.weight": weight + 1}, adapter=lora)
    turn = {"rule": [{"match": "fc.weight", "from": "OI", "to": "IO"}]}
    restride.prepare(_WEIGHTS, tmp_path / "turned.safetensors", recipe=turn)
    with refused("ADAPTER_MISMATCH", "fc.weight", "layout"):
        restride.convert(tmp_path / "turned.safetensors", adapter=lora)
    with refused("UNSUPPORTED_ADAPTER", "adapter_config.json"):
        restride.convert(_WEIGHTS, adapter=tmp_path / "turned.safetensors")
    with refused("NOT_REVERSIBLE", "adapter"):
        restride.convert(_WEIGHTS, adapter=lora, reverse=True, like=_WEIGHTS)


def test_a_source_that_was_only_cast_is_merged(tmp_path):
    restride.prepare(_WEIGHTS, tmp_path / "cast.safetensors", dtype="float32")
    restride.prepare(tmp_path / "cast.safetensors", tmp_path / "out.safetensors", adapter=_written(tmp_path / "lora"))
    np.testing.assert_array_equal(load_file(tmp_path / "out.safetensors")["fc.weight"], _B @ _A)


def test_a_vocabulary_that_grows_in_only_one_table_is_refused(tmp_path):
    weights = {**_WEIGHTS, "embed_tokens.weight": _A, "lm_head.weight": _A + 1}
    with refused("ADAPTER_MISMATCH", "lm_head.weight", "from 2 to 4"):
        restride.convert(weights, adapter=_written(tmp_path, {"embed_tokens.weight": _B @ _A}))


@pytest.mark.parametrize(("factor", "reason"), [(np.nan, "NOT_FINITE"), (-1e5, "CAST_OVERFLOW")])
def test_values_that_the_dtype_cannot_hold_leave_no_output(tmp_path, factor, reason):
    lora = _written(tmp_path / "lora", {"fc.lora_A.weight": _A * factor})
    with refused(reason, "fc.weight"):
        restride.prepare(_WEIGHTS, tmp_path / "out.safetensors", adapter=lora)
    assert list(tmp_path.iterdir()) == [lora]


def test_the_adapters_files_are_protected_and_watched(tmp_path):
    lora = _written(tmp_path / "lora")
    for output in (lora, lora / "adapter_model.safetensors"):
        with refused("OUTPUT_IS_SOURCE"):
            restride.prepare(_WEIGHTS, output, adapter=lora)

    def append(*_):
        with (lora / "adapter_model.safetensors").open("ab") as file:
            file.write(b" ")

    with failed("SOURCE_CHANGED", "adapter_model.safetensors"):
        restride.prepare(_WEIGHTS, tmp_path / "out.safetensors", adapter=lora, progress=append)


def test_a_large_model_is_merged_in_place_under_other_names(tmp_path):
    weights = {"fc.weight": np.zeros((3000, 1024), np.float32), "other": np.full((3000, 1024), 5, np.float32)}
    factors = {"fc.lora_A.weight": np.ones((2, 1024), np.float32), "fc.lora_B.weight": np.ones((3000, 2), np.float32)}
    swap = {"rule": [{"match": "fc.weight", "rename": "other"}, {"match": "other", "rename": "fc.weight"}]}
    restride.convert(dict(reversed(weights.items())), adapter=_written(tmp_path, factors), recipe=swap, into=weights)
    assert (weights["other"] == 2).all()
    assert (weights["fc.weight"] == 5).all()


def test_a_server_stores_the_merged_model(llama, tmp_path):
    base, lora, expected = llama
    with start_server("--store", str(tmp_path)) as server, restride.connect(server.address) as client:
        client.publish("tuned", base, adapter=lora)
        _assert_same(client.fetch("tuned", framework="torch"), expected)


def test_an_adapter_on_the_hub_is_fetched_with_its_tokenizer(tmp_path, monkeypatch):
    lora = _written(tmp_path / "repository")
    (lora / "tokenizer.json").write_text("{}")
    info = SimpleNamespace(sha="0" * 40, siblings=[SimpleNamespace(rfilename=file.name) for file in lora.iterdir()])
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.model_info", lambda *_, **__: info)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, name, **__: lora / name)
    restride.prepare(_WEIGHTS, tmp_path / "out", adapter="hf:owner/lora")
    np.testing.assert_array_equal(load_file(tmp_path / "out/model.safetensors")["fc.weight"], _B @ _A)
    assert (tmp_path / "out/tokenizer.json").exists()


def test_a_quantized_base_is_merged_once_it_is_decoded(tmp_path):
    weights = {"fc.weight": np.full((4, 4), 3, ml_dtypes.float8_e4m3fn), "fc.weight_scale_inv": _A[:1, :1] / 2}
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    found = restride.convert(weights, config=config, adapter=_written(tmp_path), dequantize=True)
    np.testing.assert_array_equal(found["fc.weight"].astype(np.float32), 1.5 + _B @ _A)


def test_a_merged_file_cannot_be_restored_or_replace_its_base(tmp_path):
    save_file(_WEIGHTS, base := tmp_path / "base.safetensors")
    with refused("OUTPUT_IS_SOURCE"):
        restride.prepare(base, base, adapter=(lora := _written(tmp_path / "lora")))
    restride.prepare(base, tmp_path / "out.safetensors", adapter=lora)
    with restride.connect() as client, refused("NOT_REVERSIBLE"):
        client.restore(tmp_path / "out.safetensors", tmp_path / "back.safetensors")


def test_a_patterns_control_characters_do_not_reach_the_message(tmp_path):
    with refused("INVALID_CONFIG", r"unknown extension ?\x1b"):
        restride.convert(_WEIGHTS, adapter=_written(tmp_path, rank_pattern={"(?\x1b)": 2}), dry_run=True)


def test_an_adapter_is_not_carried_beside_weights_that_a_rule_scales(tmp_path):
    save_file(_WEIGHTS, _written(tmp_path / "base") / "model.safetensors")
    with refused("REQUIREMENT_NOT_MET", "adapter_model.safetensors"):
        restride.prepare(tmp_path / "base", tmp_path / "out", recipe={"rule": [{"match": "fc.weight", "scale": 2}]})


def test_an_adapter_on_fetched_weights_unties_their_config_and_brings_its_tokenizer(tmp_path):
    table, base = np.ones((8, 4), np.float32), tmp_path / "base"
    restride.prepare({"model.embed_tokens.weight": table}, base, config={"tie_word_embeddings": True})
    (base / "tokenizer.json").write_text("{}")
    saved = {"fc.lora_A.weight": None, "fc.lora_B.weight": None, "lm_head.weight": 2 * table}
    (_written(tmp_path / "lora", saved, modules_to_save=["lm_head"]) / "tokenizer.json").write_text('{"tuned": 1}')
    with restride.connect(store=tmp_path / "store") as client:
        client.publish("base", base)
        client.publish("tuned", client.fetch("base"), adapter=tmp_path / "lora")
        client.pull("tuned", tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["tie_word_embeddings"] is False
    assert json.loads((tmp_path / "out/tokenizer.json").read_text()) == {"tuned": 1}
