"""Finds the tensors that may be quantized weights, and those that lie beside each.

A tensor is beside a weight if it is in the same module or, where a module has several weights, if its name extends the
weight's.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from restride.recipes.roles import vocabulary
from restride.tensors import dtypes
from restride.v1.tensor_pb2 import NamedTensor

WORDS = {dtypes.from_name(name).code for name in ("int16", "uint16", "int32", "uint32")}
NARROW = {dtype.code for dtype in dtypes.ALL if dtype.width_bytes == 1 and dtype.name != "bool"}
QUANTIZED = WORDS | NARROW
_MOST_LEVELS = 2
"""How far below its weight's module a companion may lie."""
_SEPARATOR = re.compile(r"[._/]")


def siblings(tensors: Sequence[NamedTensor]) -> dict[int, list[int]]:
    """For the position of each weight, those of the tensors beside it."""
    narrow = [position for position, named in enumerate(tensors) if named.tensor.dtype in QUANTIZED]
    return _Siblings(tensors, narrow).gather() if narrow else {}


class _Siblings:
    """Gives each tensor to the weight that has the longest claim on its name."""

    def __init__(self, tensors: Sequence[NamedTensor], narrow: Sequence[int]) -> None:
        self._tensors = tensors
        self._names = [named.name for named in tensors]
        self._counts = [math.prod(named.tensor.shape) for named in tensors]
        # bitsandbytes can store its packed bytes in a float tensor, whose state is then named under it.
        holders = {prefix for position in narrow for prefix in _prefixes(self._names[position], ".")}
        weights = [each for each in narrow if _may_be_weight(tensors[each])]
        weights += [each for each, name in enumerate(self._names) if name in holders and name.endswith("weight")]
        names = {self._names[each] for each in weights}
        weights = [each for each in set(weights) if names.isdisjoint(_prefixes(self._names[each]))]
        self._weights = sorted(weights, key=lambda each: (-self._counts[each], self._names[each]))

    def gather(self) -> dict[int, list[int]]:
        owners = self._by_name()
        with_parts = set(owners.values())
        heads = self._heads(owners)
        with_weight = {module for module, own in map(split_module, self._names) if own in ("weight", "kernel")}
        for position, name in enumerate(self._names):
            if position in owners or position in with_parts:
                continue
            module = split_module(name)[0]
            # Such as q_proj_scale, which is named after the module q_proj but lies outside it.
            outside = (each for each in _prefixes(name, "_") if len(each) > len(module) and each in heads)
            module = next(outside, module)
            # A module with no weight of its own, such as q_proj.input_quantizer, is a part of the one above it.
            above = (module, *islice(_prefixes(module, "./"), _MOST_LEVELS))
            module = next((each for each in above if each in heads or each in with_weight), module)
            if heads.get(module, position) != position:
                owners[position] = heads[module]
        members: dict[int, list[int]] = {each: [] for each in self._weights if each not in owners}
        for position, owner in sorted(owners.items()):
            while owner in owners:
                owner = owners[owner]
            members[owner].append(position)
        return members

    def _by_name(self) -> dict[int, int]:
        """The weight `a_b` owns `a_b_scale`, and also `a_scale`."""
        whole = {self._names[each]: each for each in self._weights}
        stems: dict[str, int] = {}
        for position in self._weights:
            stem, _, last = self._names[position].rpartition("_")
            if last.isalpha() and split_module(stem)[1]:
                stems.setdefault(stem, position)
        owners = {}
        for position, name in enumerate(self._names):
            for prefix in _prefixes(name):
                owner = whole.get(prefix, stems.get(prefix, position))
                if prefix in whole or (self._counts[position] < self._counts[owner] and _is_part(name, prefix)):
                    owners[position] = owner
                    break
        with_parts = {
            owner for position, owner in owners.items() if self._names[position].startswith(self._names[owner])
        }
        return {position: owner for position, owner in owners.items() if position not in with_parts}

    def _heads(self, owners: Mapping[int, int]) -> dict[str, int]:
        """The largest quantized weight of each module that has no ordinary one."""
        weights = set(self._weights)
        unquantized = {
            module
            for position, (module, own) in enumerate(map(split_module, self._names))
            if own in ("weight", "kernel") and position not in weights
        }
        heads: dict[str, int] = {}
        for position in self._weights:
            module, own = split_module(self._names[position])
            if position not in owners and module not in unquantized and (module or is_weights_name(own)):
                heads.setdefault(module, position)
        return heads


def _may_be_weight(named: NamedTensor) -> bool:
    """Masks and indices are integers too."""
    if named.tensor.HasField("quantization"):
        return len(named.tensor.shape) > 1
    kind, word = [("", ""), *vocabulary.kinds("parameter", split_module(named.name)[1]).items()][-1]
    return len(named.tensor.shape) > 1 and (kind != "other" or word.startswith("emb"))


def is_weights_name(own: str) -> bool:
    return not vocabulary.kinds("parameter", own).keys().isdisjoint(("suspect", "quantized"))


def _is_part(name: str, stem: str) -> bool:
    """Whether the name goes on from the stem as a part's does, and not as that of another layer."""
    return name[len(stem)] == "_" and split_module(name)[0] == split_module(stem)[0]


def split_module(name: str) -> tuple[str, str]:
    """A tensor's module and its own name. Parts of a weight, such as weight.absmax, are in the weight's module."""
    start = f".{name}".find(".weight.")
    if start < 0:
        start = max(name.rfind("."), name.rfind("/")) + 1
    return name[: max(start - 1, 0)], name[start:]


def _prefixes(name: str, separators: str = "._/") -> Iterator[str]:
    """The longest first."""
    for found in reversed(list(_SEPARATOR.finditer(name))):
        if found[0] in separators:
            yield name[: found.start()]
