"""Changes the text of a header or a manifest, and checks that the shortcuts accept only what the full readers do."""

import re
from collections.abc import Callable
from functools import cache

import numpy as np
import xxhash

from restride.formats.safetensors import bundle, header
from restride.manifest import text as manifest_text
from restride.manifest.entries import stored_ties
from restride.manifest.outline import outline_of
from restride.manifest.read import read_manifest
from restride.pipeline.describe import describe, plan_model
from restride.pipeline.memory import memory_source
from restride.pipeline.options import checked_options
from restride.v1.pack_pb2 import Manifest

Choose = Callable[[int], int]
"""Gives a number below its argument."""

_TOKEN = re.compile(r"[0-9]+|[A-Za-z_.]+|.")
_ODD = ("", "0", "1", "2", "07", "-1", "64", "1.0", "1e1", "true", "9" * 19, "\\", "\n", " ", "\\u0030", "é", '"', "]")
_RULES = [
    {"match": ["*.q", "*.k"], "rename": "*.qk", "from": "OI", "to": "IO", "join": "O"},
    {"match": "*.conv", "from": "CW", "to": "CW4c", "dtype": "float16"},
]


@cache
def _manifest() -> Manifest:
    shapes = {"q": (4, 3), "k": (2, 3), "conv": (7, 2), "norm": (3,), "none": (0,)}
    model = {f"{layer}.{name}": np.zeros(shape, np.float32) for layer in range(8) for name, shape in shapes.items()}
    options = checked_options({"recipe": {"rule": _RULES}}).message
    manifest = plan_model(describe(memory_source(model | {"head": model["5.norm"]})), options).manifest
    manifest.file.source_header = "{}"
    bundle.frame(manifest)
    for entry in manifest.tensors:
        entry.digest = "f" * len(entry.digest)
    return manifest


def _changed(text: str, choose: Choose) -> str:
    tokens = _TOKEN.findall(text)
    numbers = [at for at, token in enumerate(tokens) if token.isdigit()]
    for _ in range(choose(3)):
        at, other = (numbers[choose(len(numbers))] if choose(2) else choose(len(tokens)) for _ in range(2))
        tokens[at] = _ODD[choose(len(_ODD))] if choose(2) else tokens[other]
    return "".join(tokens)


def read_changed_header(choose: Choose) -> bool:
    """Says whether the shortcut could have been taken."""
    sound = header.header_json(bundle.named_entries(_manifest().tensors), {"format": "pt"}).decode()
    raw = _changed(sound, choose).encode()
    try:
        found = header.parse_header(raw)
    except ValueError:
        return False
    # No writer begins with a space, so this is read in full.
    expected = header.parse_header(b" " + raw)
    assert (list(found.entries.items()), found.metadata) == (list(expected.entries.items()), expected.metadata)
    return True


def read_changed_manifest(choose: Choose) -> bool:
    """Says whether the shortcut was taken."""
    text = _changed(manifest_text.to_text(_manifest()), choose)
    text = xxhash.xxh3_64_hexdigest(text.encode()).join(text.rsplit(manifest_text.BLANK_DIGEST, 1))
    if (outline := outline_of(text)) is None:
        return False
    try:
        inputs, outputs, *_ = read_manifest(manifest := manifest_text.from_text(text)).tensor_map
    except ValueError as error:
        raise AssertionError("only the shortcut accepts it") from error
    places = [
        (own.name, own.spec, entry.bucket, entry.offset_bytes)
        for own, entry in zip(outputs, manifest.tensors, strict=True)
    ]
    assert list(zip(outline.names, outline.specs, outline.buckets, outline.offsets_bytes, strict=True)) == places
    assert list(zip(outline.source_names, outline.source_specs, strict=True)) == [own[:2] for own in inputs]
    assert [outline.tied_to.get(index, index) for index in range(len(outputs))] == stored_ties(manifest)
    assert outline.source_header == (manifest.file.source_header if manifest.file.HasField("source_header") else None)
    return True
