"""Names a size by the key of the config that means it. A config has many small numbers, so the value is not enough."""

import math
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any, Literal

from restride.compare.names import words

_NO_SIZE = {
    "id",
    "ids",
    "token",
    "tok",
    "layer",
    "layers",
    "version",
    "seed",
    "step",
    "steps",
    "top",
    "window",
    "theta",
}
_HEADS, _WIDTHS = {"head", "heads", "groups"}, {"dim", "size", "channels", "width"}
_MODEL_WIDTHS = {"hidden_size", "n_embd", "d_model", "dim", "embed_dim", "n_state"}
_ATTENTION = {"attn", "attention", "mha", "q", "k", "v", "qkv", "wq", "wk", "wv", "query", "key", "value"}
_KEYS_AND_VALUES = {"k", "v", "kv", "wk", "wv", "key", "value", "qkv", "groups"}
_TOWERS = {"encoder", "decoder", "vision", "visual", "audio", "text"}
# Below this, a key that merely has the value is more likely a coincidence.
_TELLING_SIZE = 8

Role = Literal["count", "width", "experts", "total"]
"""What a letter is: the heads, the elements of one, the tensors of a stack, or a whole axis."""


class SizeNames:
    def __init__(self, config: Mapping[str, Any]) -> None:
        keys = dict(_integers(config))
        own = {key: words(key.rpartition(".")[2]) for key in keys}
        heads = {key: keys[key] for key in keys if own[key] & _HEADS and not own[key] & _WIDTHS}
        widths = {key: keys[key] for key in keys if own[key] & _HEADS and own[key] & _WIDTHS}
        self._model_widths = {key: keys[key] for key in keys if key.rpartition(".")[2] in _MODEL_WIDTHS}
        for width, count in product(self._model_widths, heads):
            if (
                _section(width) == _section(count)
                and not own[count] & _KEYS_AND_VALUES
                and keys[width] % keys[count] == 0
            ):
                widths[f"{width} / {count}"] = keys[width] // keys[count]
        rows = {
            f"{count} * {width}": heads[count] * widths[width]
            for count, width in product(heads, widths)
            if _section(count) == _section(width) and not width.endswith(f"/ {count}")
        }
        experts = {key: keys[key] for key in keys if own[key] & {"expert", "experts"} and not own[key] & _WIDTHS}
        self._others = {key: size for key, size in keys.items() if key not in heads | widths | experts}
        self._likely = {"count": heads, "width": widths, "experts": experts, "total": rows}

    def name(self, size: int, role: Role, hints: frozenset[str]) -> int | str:
        """`hints` are the words in the tensors' names."""
        is_likely = hints & _ATTENTION or role == "experts" or (size >= _TELLING_SIZE and role != "total")
        if is_likely and (fitting := [key for key, own in self._likely[role].items() if own == size]):
            is_kv = bool(hints & _KEYS_AND_VALUES)
            return max(
                fitting,
                key=lambda key: (len(words(key) & hints & _TOWERS), bool(words(key) & _KEYS_AND_VALUES) == is_kv),
            )
        fitting = [key for key, own in self._others.items() if own == size >= _TELLING_SIZE]
        return fitting[0] if len(fitting) == 1 else size

    def scales(self) -> dict[str, float]:
        """Those that models fold into their weights."""
        sizes = self._model_widths | {key: size for key, size in self._likely["width"].items() if "/" not in key}
        roots = {f"sqrt({key})": math.sqrt(size) for key, size in sizes.items()}
        return roots | {f"1 / {name}": 1 / root for name, root in roots.items()}


def _section(expression: str) -> str:
    return expression.split()[0].rpartition(".")[0]


def _integers(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, int]]:
    for key, value in config.items():
        if key.isidentifier() and key.isascii() and not words(key) & _NO_SIZE:
            if isinstance(value, dict) and prefix.count(".") < 2:
                yield from _integers(value, f"{prefix}{key}.")
            elif type(value) is int and 1 < value < 1 << 48:
                yield prefix + key, value
