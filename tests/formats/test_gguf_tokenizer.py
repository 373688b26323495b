"""The tokenizer in a GGUF file. llama.cpp must cut a text as the `tokenizers` library does."""

import json

import numpy as np
import pytest
import safetensors.numpy
import tokenizers
from tokenizers import normalizers, pre_tokenizers, processors

import restride
from tests.formats.gguf_files import PRE_TOKENIZERS, TEXT, keys_of, llama_cpp_tokens, trained_tokenizer

ROWS = 384
TABLE = {"general.architecture": "llama"}


@pytest.fixture
def convert(embedded, tmp_path):
    """Saves a model with this tokenizer and these other files, and gives its GGUF file."""

    def run(tokenizer, files=None, table=None, rows=ROWS):
        (folder := tmp_path / "model").mkdir(exist_ok=True)
        safetensors.numpy.save_file({"token_embd.weight": np.ones((rows, 1), np.float32)}, folder / "model.safetensors")
        for name, content in ({"tokenizer.json": tokenizer and tokenizer.to_str()} | (files or {})).items():
            if content is not None:
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), "utf-8-sig")
        embedded.prepare(folder, tmp_path / "m.gguf", recipe={"gguf": TABLE | (table or {})})
        return tmp_path / "m.gguf"

    return run


def values_of(path):
    return {key.removeprefix("tokenizer.").removeprefix("ggml."): value for key, (value, _) in keys_of(path).items()}


def adding(tokenizer, template):
    ids = [(token, tokenizer.token_to_id(token)) for token in ("<|begin|>", "<|end|>")]
    added = processors.TemplateProcessing(single=template, special_tokens=ids)
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), added])
    return tokenizer


@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_llama_cpp_cuts_a_text_as_each_pre_tokenizer_does(convert, program, pre):
    text = f"{TEXT}<|end|> a<think>b"
    cuts = {name: trained_tokenizer(name).encode(text).ids for name in PRE_TOKENIZERS}
    assert len(set(map(tuple, cuts.values()))) == len(cuts), "the text must tell the pre-tokenizers apart"
    path = convert(trained_tokenizer(pre))
    assert values_of(path)["pre"] == pre
    assert llama_cpp_tokens(program, path, text) == cuts[pre]


@pytest.mark.real_model
@pytest.mark.parametrize(
    ("repository", "pre"),
    [
        ("openai-community/gpt2", "gpt-2"),
        ("HuggingFaceTB/SmolLM2-135M", "smollm"),
        ("HuggingFaceTB/SmolLM3-3B", "llama-bpe"),  # It has Llama 3's tokenizer.
        ("HuggingFaceTB/SmolLM3-3B", "qwen2"),
    ],
)
def test_llama_cpp_cuts_a_text_as_a_published_tokenizer_does(convert, hub, program, repository, pre):
    tokenizer = tokenizers.Tokenizer.from_file(str(path := hub(repository, "tokenizer.json")))
    if pre == "qwen2":  # transformers' own definition, around a large vocabulary.
        from transformers import Qwen2Tokenizer

        model = json.loads(path.read_text())["model"]
        tokenizer = Qwen2Tokenizer(model["vocab"], [tuple(merge) for merge in model["merges"]]).backend_tokenizer
    files = {"tokenizer.json": tokenizer.to_str() if pre == "qwen2" else path.read_text()}
    written = convert(None, files, rows=tokenizer.get_vocab_size() + 3)
    assert pre.encode() in written.read_bytes()[:300]
    text = TEXT + json.__doc__
    assert llama_cpp_tokens(program, written, text) == tokenizer.encode(text).ids


@pytest.mark.parametrize("template", ["$A", "<|begin|> $A", "<|end|> $A"])
def test_llama_cpp_adds_the_tokens_that_the_post_processor_adds(convert, program, template):
    tokenizer = adding(trained_tokenizer("llama-bpe"), template)
    path = convert(tokenizer, {"tokenizer_config.json": {"bos_token": "<|begin|>", "eos_token": "<|end|>"}})
    assert llama_cpp_tokens(program, path, "It's") == tokenizer.encode("It's").ids


def test_the_vocabulary_has_a_token_for_each_row_and_the_special_ids(convert):
    tokenizer = adding(trained_tokenizer("qwen2"), "$A <|end|>")
    count, begin = tokenizer.get_vocab_size(), tokenizer.token_to_id("<|begin|>")
    settings = {
        "eos_token": {"content": "<|end|>"},
        "added_tokens_decoder": {str(count): {"content": "<|fim|>", "special": False}},
    }
    files = {"tokenizer_config.json": settings, "special_tokens_map.json": {"pad_token": "<|fim|>"}}
    found = values_of(convert(tokenizer, files | {"config.json": {"bos_token_id": begin, "eos_token_id": [1, 2]}}))
    assert found["tokens"][: count + 1] == [*map(tokenizer.id_to_token, range(count)), "<|fim|>"]
    assert len(set(found["tokens"])) == ROWS
    assert found["token_type"] == [1] * begin + [3, 3, 4, 3] + [5] * (ROWS - count - 1)
    assert [found[f"{name}_token_id"] for name in ("bos", "eos", "padding")] == [begin, begin + 1, count]
    assert (found["add_bos_token"], found["add_eos_token"]) == (False, True)


def test_the_settings_say_what_is_added_if_no_post_processor_does(convert):
    settings = {"bos_token": "<|begin|>", "add_bos_token": True}
    assert values_of(convert(trained_tokenizer("qwen2"), {"tokenizer_config.json": settings}))["add_bos_token"]


@pytest.mark.parametrize(
    ("files", "tools"),
    [
        ({"tokenizer_config.json": {"chat_template": "main"}}, None),
        ({"chat_template.json": {"chat_template": "main"}}, None),
        ({"tokenizer_config.json": {"chat_template": "old"}, "chat_template.jinja": "main"}, None),
        ({"chat_template.jinja": "main", "additional_chat_templates/tool_use.jinja": "tools"}, "tools"),
        (
            {
                "tokenizer_config.json": {
                    "chat_template": [
                        {"name": "default", "template": "main"},
                        {"name": "tool_use", "template": "tools"},
                    ]
                }
            },
            "tools",
        ),
    ],
)
def test_the_chat_template_is_found_wherever_transformers_saves_it(convert, files, tools):
    found = values_of(convert(trained_tokenizer("smollm"), files))
    assert (found["chat_template"], found.get("chat_template.tool_use")) == ("main", tools)


@pytest.mark.parametrize(
    ("stage", "value"),
    [
        ("pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True)),
        ("pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)),
        ("pre_tokenizer", pre_tokenizers.Sequence([pre_tokenizers.Digits(), PRE_TOKENIZERS["gpt-2"]])),
        ("normalizer", normalizers.Lowercase()),
    ],
)
def test_an_unknown_pre_tokenizer_must_be_named(convert, tmp_path, stage, value):
    setattr(tokenizer := trained_tokenizer("gpt-2"), stage, value)
    with pytest.raises(restride.Error, match=r"tokenizer\.ggml\.pre") as caught:
        convert(tokenizer)
    assert caught.value.reason == "UNKNOWN_PRE_TOKENIZER" and not (tmp_path / "m.gguf").exists()
    assert values_of(convert(tokenizer, table={"tokenizer.ggml.pre": "falcon"}))["pre"] == "falcon"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True)),), "SentencePiece.*like="),
        ((tokenizers.Tokenizer(tokenizers.models.Unigram()),), "SentencePiece.*like="),
        ((None, {"tokenizer.model": "pieces"}), "no tokenizer.json"),
        ((None, None, {"tokenizer.ggml.model": "gpt2"}), "no tokenizer.json"),
        ((None, {"tokenizer.json": "{"}), "tokenizer.json: it is no JSON"),
        ((None, {"tokenizer.json": {"model": []}}), "not as transformers saves it"),
        ((trained_tokenizer("qwen2"), None, None, 300), "300 rows"),
        ((adding(trained_tokenizer("qwen2"), "<|begin|> <|end|> $A"),), "add_bos_token"),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_not_match_is_refused(convert, arguments, words):
    with pytest.raises(restride.Error, match=words):
        convert(*arguments)
