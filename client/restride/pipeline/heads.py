"""Finds a language model's head that is only a copy of its embedding.

A safetensors file cannot tie tensors, and a state dict loses its ties when it is cast or moved to the CPU.
"""

import re
from collections.abc import Container
from contextlib import suppress
from dataclasses import replace
from itertools import combinations

from restride.errors import InputError
from restride.formats.source import Source, StoredTensor
from restride.manifest.entries import sources_of, unencoded
from restride.mapping.windows import read_slabs
from restride.recipes.arithmetic import TOKEN_TABLE
from restride.recipes.config import ModelConfig, stated_ties
from restride.v1.pack_pb2 import Manifest

_TABLE = re.compile(r"embed|(^|\.)(wte|shared|lm_head|output|proj_out|decoder|head)\.weight$")
_MOST_TABLES = 32


def with_tied_head(model: Source) -> Source:
    """Ties the tables whose bits are equal, unless the config says that its head is its own."""
    tables = [tensor for tensor in model.tensors if len(tensor.shape) == 2 and _TABLE.search(tensor.name)]
    if len(tables) < 2 or any(tie is False for tie in stated_ties(ModelConfig(model.config_json).root)):
        return model
    firsts: dict[str, str] = {}
    for first, second in combinations((table for table in tables[:_MOST_TABLES] if not table.tied_to), 2):
        if second.name not in firsts and first.name not in firsts and are_equal(first, second):
            firsts[second.name] = first.name
    tensors = [own._replace(tied_to=firsts.get(own.tied_to or own.name, own.tied_to)) for own in model.tensors]
    return replace(model, tensors=tensors)


def without_tied_head(model: Source, manifest: Manifest, like: Container[str] | None) -> Source | None:
    """The model as `save_pretrained` stores it, if its head is a copy that the plan keeps and `like` does not want."""
    head = next((tensor for tensor in model.tensors if tensor.name.split(".")[-2:] == ["lm_head", "weight"]), None)
    if head is None:
        return None
    index = model.tensors.index(head)
    made = [entry.name for entry in unencoded(manifest) if sources_of(entry) == [index]]
    if not made or any(name in (like or ()) for name in made):
        return None
    ties = stated_ties(ModelConfig(model.config_json).root)
    # Where the key is missing, its default depends on the family, and only `like` shows it.
    if False in ties or not (True in ties or (like and model.config_json)):
        return None
    if not any(are_equal(head, tensor) for tensor in model.tensors if TOKEN_TABLE.search(tensor.name)):
        return None
    tensors = [own._replace(tied_to=None) if own.tied_to == head.name else own for own in model.tensors]
    del tensors[index]
    return replace(model, tensors=tensors, left_out=[*model.left_out, head.name], safetensors_header=None)


def are_equal(first: StoredTensor, second: StoredTensor) -> bool:
    is_alike = (first.dtype, first.shape, first.quantization) == (second.dtype, second.shape, second.quantization)
    if not is_alike or first.dtype.has_blocks:
        return False
    with suppress(InputError):  # `like` need not have data.
        pairs = zip(*(read_slabs(tensor.open(), tensor.dtype.carrier) for tensor in (first, second)), strict=True)
        return all(own.tobytes() == other.tobytes() for own, other in pairs)
    return False
