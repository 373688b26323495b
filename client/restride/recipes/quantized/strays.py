"""Finds tensors that may hold a quantized weight's scales, although their names place them outside its module.

A wrapper can keep `q.scale` beside `q.linear.weight`. But a model that was only cast to FP8 has no scales, and a table
of positions may have the shape of some. The shapes cannot tell these apart, so the user is asked.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from restride.recipes.quantized.layers import QuantizedLayer, is_grid, may_be_scale
from restride.recipes.quantized.siblings import QUANTIZED
from restride.recipes.roles import vocabulary
from restride.recipes.roles.candidates import Shape
from restride.recipes.roles.layers import split_name
from restride.v1.tensor_pb2 import NamedTensor

_MOST_COMPARISONS = 100_000
"""Of kinds of weight with kinds of other tensor. Beyond it, the rank alone raises the doubt."""


def stray_scales(
    tensors: Sequence[NamedTensor], layers: Mapping[int, QuantizedLayer], changed: Iterable[int], left: Iterable[int]
) -> Iterator[tuple[int, int]]:
    """Each position in `left` that fits a weight in `changed` which has no scales of its own, with that weight."""
    weights = _by_kind(tensors, (each for each in changed if _lacks_scales(tensors[each], layers.get(each))))
    if not weights:
        return
    others = _by_kind(tensors, (each for each in left if each not in layers and not _is_table(tensors[each].name)))
    by_rank = defaultdict(list)
    for (_, shape), (first, *_) in weights.items():
        by_rank[len(shape)].append((shape, first))
    is_thorough = len(weights) * len(others) <= _MOST_COMPARISONS
    for (_, own), positions in others.items():
        tensor = tensors[positions[0]].tensor
        for shape, weight in by_rank[len(own)]:
            if not is_thorough or (
                own != shape and is_grid(own, shape) and may_be_scale(tensor, tensors[weight].tensor)
            ):
                yield from ((position, weight) for position in positions)
                break


def _lacks_scales(named: NamedTensor, layer: QuantizedLayer | None) -> bool:
    return named.tensor.dtype in QUANTIZED and not (
        named.tensor.HasField("quantization") or (layer and layer.companions)
    )


def _is_table(name: str) -> bool:
    """Whether its own name says what else it is, as pos_embed does."""
    return list(vocabulary.kinds("parameter", split_name(name)[1]))[-1:] == ["other"]


def _by_kind(tensors: Sequence[NamedTensor], positions: Iterable[int]) -> dict[tuple[int, Shape], list[int]]:
    kinds: dict[tuple[int, Shape], list[int]] = defaultdict(list)
    for position in positions:
        tensor = tensors[position].tensor
        kinds[tensor.dtype, tuple(tensor.shape)].append(position)
    return kinds
