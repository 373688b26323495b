"""Turns the files of a byte-level BPE tokenizer into the keys from which llama.cpp builds its own."""

import json
import re
from collections.abc import Mapping
from typing import Any

from restride import limits
from restride.errors import InputError, error_context, sanitize
from restride.formats.source import Files
from restride.reasons import Reason

_PREFIX = "tokenizer.ggml."
_NORMAL, _CONTROL, _USER_DEFINED, _UNUSED = 1, 3, 4, 5
# The second spelling of "sep" is llama.cpp's.
_SPECIAL = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}
_CONTROL_TOKEN = re.compile(r"<\|.*\|>|<\uff5c.*\uff5c>")
_TEMPLATE_FILE = re.compile(r"chat_template\.jinja|additional_chat_templates/(.+)\.jinja")
_USE_LIKE = "pass like= with a GGUF file that has this tokenizer, such as the base model's"


def _split(digits: str) -> list[dict[str, Any]]:
    words = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}"
    pattern = words + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return [split, _BYTES | {"use_regex": False}]


_BYTES: dict[str, Any] = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
# llama.cpp has each built in under a name. With the wrong one a model still runs, but on other tokens.
_PRE_TOKENIZERS = {
    "gpt-2": [_BYTES],
    "smollm": [{"type": "Digits", "individual_digits": True}, _BYTES],
    "llama-bpe": _split(r"\p{N}{1,3}"),
    "qwen2": _split(r"\p{N}"),
}


def tokenizer_keys(
    files: Files, stated: Mapping[str, Any], config: Mapping[str, Any], rows: int | None
) -> dict[str, Any]:
    """`stated` is the recipe's metadata, which wins. `rows` is the embedding's number, if there is one."""
    if _PREFIX + "tokens" in stated or stated.get(_PREFIX + "model", "gpt2") != "gpt2":
        return {}
    if "tokenizer.json" not in files:
        if _PREFIX + "model" not in stated and files.keys().isdisjoint(("tokenizer.model", "tokenizer_config.json")):
            return {}
        raise InputError(
            Reason.FILE_NOT_FOUND,
            f"a GGUF file holds its tokenizer, but the model has no tokenizer.json. Put one beside it, or {_USE_LIKE}.",
            "NOT_FOUND",
        )
    tokenizer = _json(files, "tokenizer.json")
    settings = _json(files, "special_tokens_map.json") | _json(files, "tokenizer_config.json")
    try:
        with error_context("tokenizer.json"):
            pre = _pre_tokenizer(tokenizer, stated.get(_PREFIX + "pre"))
            tokens, types = _vocabulary(tokenizer, settings, rows)
            merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer["model"]["merges"]]
            keys = {"model": "gpt2", "pre": pre, "tokens": tokens, "token_type": types, "merges": merges}
            keys |= _special_keys(tokenizer, settings, config, tokens, stated)
        return {_PREFIX + key: value for key, value in keys.items()} | _chat_templates(files, settings)
    except InputError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
        raise InputError(
            Reason.INVALID_CONFIG,
            f"tokenizer.json or tokenizer_config.json is not as transformers saves it ({sanitize(repr(error))}). Save "
            "the tokenizer again.",
        ) from None


def _text(files: Files, name: str) -> str:
    content = bytearray()
    with error_context(name):
        for chunk in files[name]():
            content += chunk
            limits.HEADER_BYTES.check(len(content))
        try:
            return content.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise InputError(Reason.INVALID_CONFIG, "it is not UTF-8 text. Save it as UTF-8.") from None


def _json(files: Files, name: str) -> dict[str, Any]:
    text = _text(files, name) if name in files else "{}"
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(
            Reason.INVALID_CONFIG, f"{name}: it is no JSON object: {sanitize(error)}. Repair it."
        ) from None


def _steps(step: Any, key: str) -> list[dict[str, Any]]:
    """One stage of a tokenizer, as a flat list."""
    if step and step["type"] == "Sequence":
        return [inner for member in step[key] for inner in _steps(member, key)]
    return [step] if step else []


def _pre_tokenizer(tokenizer: Mapping[str, Any], stated: str | None) -> str:
    model = tokenizer["model"]
    has_affixes = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    if model.get("type", "BPE") != "BPE" or "merges" not in model or model.get("byte_fallback") or has_affixes:
        raise InputError(
            Reason.UNKNOWN_PRE_TOKENIZER,
            f"it is another kind than the byte-level BPE that Restride writes, such as SentencePiece. So {_USE_LIKE}.",
        )
    if stated:
        return stated
    steps = [
        {"use_regex": True} | {key: value for key, value in step.items() if key != "trim_offsets"}
        if step["type"] == "ByteLevel"
        else step
        for step in _steps(tokenizer.get("pre_tokenizer"), "pretokenizers")
    ]
    normalizers = [step["type"] for step in _steps(tokenizer.get("normalizer"), "normalizers")]
    name = next((name for name, known in _PRE_TOKENIZERS.items() if steps == known), None)
    if name is None:
        cause = "its pre-tokenizer is not that of GPT-2, Llama 3, Qwen2 or SmolLM"
    elif normalizers and (name, normalizers) != ("qwen2", ["NFC"]):
        cause = f"it has the normalizer {sanitize(', '.join(normalizers))}, which llama.cpp's {name} lacks"
    elif model.get("ignore_merges") and name != "llama-bpe":
        cause = f"it sets ignore_merges, which llama.cpp's {name} does not"
    else:
        return name
    raise InputError(
        Reason.UNKNOWN_PRE_TOKENIZER,
        f"{cause}. Give llama.cpp's name for it as \"{_PREFIX}pre\" in the recipe's [gguf], or {_USE_LIKE}.",
    )


def _vocabulary(
    tokenizer: Mapping[str, Any], settings: Mapping[str, Any], rows: int | None
) -> tuple[list[str], list[int]]:
    """Each id's text and type. llama.cpp wants exactly one for each row of the embedding."""
    added = {int(id): token for id, token in (settings.get("added_tokens_decoder") or {}).items()}
    added = {token["id"]: token for token in tokenizer.get("added_tokens") or ()} | added
    known = {id: (text, _NORMAL) for text, id in tokenizer["model"]["vocab"].items()}
    for id, token in added.items():
        is_control = token.get("special") or _CONTROL_TOKEN.fullmatch(token["content"])
        known[id] = token["content"], _CONTROL if is_control else _USER_DEFINED
    count = max(known) + 1 if rows is None else rows
    limits.HEADER_BYTES.check(16 * count)
    if outside := [id for id in known if not 0 <= id < count]:
        raise InputError(
            Reason.SHAPE_MISMATCH,
            f"the token {sanitize(known[outside[0]][0])} has the id {outside[0]}, but the embedding has {count} rows. "
            "Use the model's own tokenizer, or resize the embedding.",
        )
    pairs = [known.get(id) or (f"[PAD{id}]", _UNUSED) for id in range(count)]
    return [text for text, _ in pairs], [type for _, type in pairs]


def _special_keys(
    tokenizer: Mapping[str, Any],
    settings: Mapping[str, Any],
    config: Mapping[str, Any],
    tokens: list[str],
    stated: Mapping[str, Any],
) -> dict[str, Any]:
    """The ids of the special tokens, and whether a text gets one at its start and at its end."""
    ids, keys = {text: id for id, text in enumerate(tokens)}, dict[str, Any]()
    for short, name in _SPECIAL.items():
        token: Any = settings.get(f"{short}_token")
        id = ids.get(token["content"] if isinstance(token, dict) else token, config.get(f"{short}_token_id"))
        id = id[0] if id and isinstance(id, list) else id
        if type(id) is int and 0 <= id < len(tokens):
            keys[f"{name}_token_id"] = id
    around = _added_around(tokenizer)
    for index, end in enumerate(("bos", "eos")):
        flag, key = f"add_{end}_token", f"{end}_token_id"
        if around is None:
            keys[flag] = settings.get(flag) is True and key in keys
            continue
        added = around[index]
        keys[flag] = bool(added)
        if added and (end == "bos" or key not in keys):
            keys[key] = added[0]
        if added and added != [keys[key]] and _PREFIX + flag not in stated:
            raise InputError(
                Reason.INVALID_CONFIG,
                f"it adds the ids {sanitize(added)} to each text, but llama.cpp can add only the {end} token there. "
                f'Decide with "{_PREFIX}{flag}" in the recipe\'s [gguf].',
            )
    return keys


def _added_around(tokenizer: Mapping[str, Any]) -> tuple[list[int], list[int]] | None:
    """The ids that the post-processor puts before and after a text, if it deals with that at all."""
    for step in _steps(tokenizer.get("post_processor"), "processors"):
        if step["type"] in ("RobertaProcessing", "BertProcessing"):
            return [step["cls"][1]], [step["sep"][1]]
        if step["type"] == "TemplateProcessing":
            before, after = list[int](), list[int]()
            side = before
            for piece in step["single"]:
                if "Sequence" in piece:
                    side = after
                else:
                    side += step["special_tokens"][piece["SpecialToken"]["id"]]["ids"]
            return before, after
    return None


def _chat_templates(files: Files, settings: Mapping[str, Any]) -> dict[str, Any]:
    """As in transformers, a template's own file wins over the settings."""
    found = filter(None, map(_TEMPLATE_FILE.fullmatch, sorted(files)))
    templates = {match[1] or "default": _text(files, match[0]) for match in found}
    if not templates:
        given = settings.get("chat_template") or _json(files, "chat_template.json").get("chat_template") or []
        templates = {"default": given} if isinstance(given, str) else {item["name"]: item["template"] for item in given}
    named = {re.sub("[^A-Za-z0-9]", "_", name): text for name, text in templates.items() if name != "default"}
    keys: dict[str, Any] = {f"tokenizer.chat_template.{name}": text for name, text in named.items()}
    keys |= {"tokenizer.chat_templates": list(named), "tokenizer.chat_template": templates.get("default")}
    return {key: value for key, value in keys.items() if value}
