"""Changes to a valid GGUF file, and to the files of a valid tokenizer and a `[gguf]` table."""

import copy
import json

from fuzz.requests import Below
from restride.formats.gguf import header
from restride.formats.gguf.metadata import metadata_of
from restride.tensors import dtypes
from restride.v1.pack_pb2 import Manifest
from restride.v1.recipe_pb2 import Recipe

_METADATA = {
    header.ALIGNMENT_KEY: header.packed(header.UINT32, 2),
    "t": header.packed(header.STRING, ["a", "bc"]),
    "s": header.packed(header.FLOAT32, [1.0]),
}
_ENTRIES = [
    header.Entry("q", dtypes.UINT8, (1, 18), "q4_0", 0),
    header.Entry("i", dtypes.from_name("int8"), (2,), "", 18),
]
_FILE = header.pack_header(_METADATA, _ENTRIES) + bytes(24)
_TEMPLATE = {
    "type": "TemplateProcessing",
    "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {}}],
    "special_tokens": {"<s>": {"ids": [3]}},
}
_DOCUMENTS = {
    "tokenizer.json": {
        "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": [["a", "b"]]},
        "added_tokens": [{"id": 3, "content": "<s>", "special": True}],
        "normalizer": None,
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False},
        "post_processor": {"type": "Sequence", "processors": [_TEMPLATE]},
    },
    "tokenizer_config.json": {
        "bos_token": {"content": "<s>"},
        "added_tokens_decoder": {"5": {"content": "<|x|>"}},
        "chat_template": [{"name": "default", "template": "t"}, {"name": "tools", "template": "u"}],
    },
    "config": {"eos_token_id": [1], "n": 2},
    "gguf": {"general": {"architecture": "m", "alignment": 8}, "m.block_count": "{n}", "m.rope.freq_base": 1, "x": [1]},
}
_VALUES = [
    None,
    True,
    -1,
    2,
    2**70,
    0.5,
    float("nan"),
    float("inf"),
    "",
    "\ud800",
    "{n}",
    [],
    [1],
    ["a", 1],
    {},
    {"\ud800": 1},
]


def parse_changed_file(below: Below) -> None:
    content = bytearray(_FILE)
    for _ in range(1 + below(6)):
        content[below(len(content))] = below(256)
    parsed = header.parse_header(memoryview(content)[: len(content) - below(2) * below(len(content))])
    again = header.parse_header(memoryview(header.pack_header(parsed.metadata, parsed.entries) + content))
    assert (again.metadata, again.entries) == (parsed.metadata, parsed.entries)
    for key in parsed.metadata:
        header.scalar(parsed.metadata, key)


def describe_changed_model(below: Below) -> None:
    documents = copy.deepcopy(_DOCUMENTS)
    for _ in range(1 + below(3)):
        holder, key = documents, list(documents)[below(len(documents))]
        while (inner := holder[key]) and isinstance(inner, dict | list) and below(6):
            holder, key = inner, (list(inner) if isinstance(inner, dict) else range(len(inner)))[below(len(inner))]
        holder[key] = copy.deepcopy(_VALUES[below(len(_VALUES))])
    texts = {name: json.dumps(document) for name, document in documents.items()}
    files = {name: [text.encode()].copy for name, text in texts.items()}
    manifest = Manifest(file={"config_json": texts["config"]})
    header.parse_header(
        memoryview(header.pack_header(metadata_of(manifest, Recipe(gguf_json=texts["gguf"]), files, None)))
    )
