"""The files that a model's folder holds beside its weights."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

CONFIG = "config.json"
TEMPLATES_FOLDER = "additional_chat_templates"

# No pattern matches code, which a model's folder may also hold.
_PATTERNS = (
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
    f"{TEMPLATES_FOLDER}/*.jinja",
    "*processor_config.json",
    "tokenizer*.json",
    "tokenizer.model",
    "tokenizer.model.v[0-9]",
    "special_tokens_map.json",
    "added_tokens.json",
    "*vocab*.json",
    "vocab.txt",
    "vocab.bpe",
    "merges.txt",
    "bpe.codes",
    "dict.txt",
    "normalizer.json",
    "tekken.json",
    "tiktoken.model",
    "*.tiktoken",
    "*piece*.model",
    "spm*.model",
    "*.spm",
)


def companions(names: Iterable[str]) -> list[str]:
    """Those of a folder's files that are its generation config, chat templates, tokenizer and processor."""
    return sorted(
        name
        for name in names
        if not name.startswith(".")
        and any(name.count("/") == pattern.count("/") and fnmatchcase(name, pattern) for pattern in _PATTERNS)
    )
