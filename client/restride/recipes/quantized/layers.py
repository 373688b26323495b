"""Reads a quantized layer's structure from its dtypes and shapes.

A companion with as many axes as the weight is a grid over it, and the coarsest grid tells where the layer can be cut.
For example, GPTQ stores a layer of 256 inputs and 64 outputs as

    qweight  int32 (32, 64)      scales  float16 (2, 64)      qzeros  int32 (2, 8)      g_idx  int32 (256,)

The coarsest grid is (2, 8). So qweight can be cut every (16, 8) indices, and scales every (1, 8). Any other cut would
go through a block that shares one scale, or through a word that packs eight zero points. A companion with fewer axes,
such as g_idx, follows the weight's axes that its lengths fit. If it fits none, the layer must stay whole.

A wrapper can keep `q.scale` beside `q.linear.weight`. But a model that was only cast to FP8 has no scales, and a table
of positions may have the shape of some. The shapes cannot tell these apart, so the user is asked.

A tensor is beside a weight if it is in the same module or, where a module has several weights, if its name extends the
weight's.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, islice
from typing import NamedTuple

from restride.recipes.roles import vocabulary
from restride.recipes.roles.layers import split_name
from restride.tensors import dtypes
from restride.tensors.inventory import inventory_of
from restride.tensors.spec import Shape
from restride.v1.tensor_pb2 import NamedTensor, Tensor

WORDS = {dtypes.from_name(name).code for name in ("int16", "uint16", "int32", "uint32")}
NARROW = {dtype.code for dtype in dtypes.ALL if dtype.width_bytes == 1 and dtype.name != "bool"}
QUANTIZED = WORDS | NARROW
_MOST_LEVELS = 2
"""How far below its weight's module a companion may lie."""
_SEPARATOR = re.compile(r"[._/]")
_MAY_BE_PACKED = WORDS | {dtypes.UINT8.code, dtypes.FLOAT4_PAIR.code}
_FLOATS = {dtype.code for dtype in dtypes.ALL if "float" in dtype.name}
_VALUES_PER_ELEMENT = (1, 2, 4, 8, 16, 32)
_SMALLEST_BLOCK = 8
"""Of a scale that has its weight's dtype, as NVFP4's has when both are stored as bytes."""
_SMALLEST_PARTIAL_BLOCK = 16
_MOST_PLACEMENTS = 64
_MOST_COMPARISONS = 100_000
"""Of kinds of weight with kinds of other tensor. Beyond it, the rank alone raises the doubt."""


def siblings(tensors: Sequence[NamedTensor]) -> dict[int, list[int]]:
    """For the position of each weight, those of the tensors beside it."""
    inventory = inventory_of(tensors)
    kinds = {kind for kind, tensor in enumerate(inventory.descriptions) if tensor.dtype in QUANTIZED}
    if not kinds:
        return {}
    return _Siblings(tensors, [position for position, kind in enumerate(inventory.kinds) if kind in kinds]).gather()


class _Siblings:
    """Gives each tensor to the weight that has the longest claim on its name."""

    def __init__(self, tensors: Sequence[NamedTensor], narrow: Sequence[int]) -> None:
        self._tensors = tensors
        self._names = [named.name for named in tensors]
        self._counts = [math.prod(named.tensor.shape) for named in tensors]
        # bitsandbytes can store its packed bytes in a float tensor, whose state is then named under it.
        holders = {prefix for position in narrow for prefix in _prefixes(self._names[position], ".")}
        weights = [at for at in narrow if _may_be_weight(tensors[at])]
        weights += [at for at, name in enumerate(self._names) if name in holders and name.endswith("weight")]
        names = {self._names[at] for at in weights}
        weights = [at for at in set(weights) if names.isdisjoint(_prefixes(self._names[at]))]
        self._weights = sorted(weights, key=lambda at: (-self._counts[at], self._names[at]))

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
            outside = (prefix for prefix in _prefixes(name, "_") if len(prefix) > len(module) and prefix in heads)
            module = next(outside, module)
            # A module with no weight of its own, such as q_proj.input_quantizer, is a part of the one above it.
            above = (module, *islice(_prefixes(module, "./"), _MOST_LEVELS))
            module = next((holder for holder in above if holder in heads or holder in with_weight), module)
            if heads.get(module, position) != position:
                owners[position] = heads[module]
        members: dict[int, list[int]] = {weight: [] for weight in self._weights if weight not in owners}
        for position, owner in sorted(owners.items()):
            while owner in owners:
                owner = owners[owner]
            members[owner].append(position)
        return members

    def _by_name(self) -> dict[int, int]:
        """The weight `a_b` owns `a_b_scale`, and also `a_scale`."""
        whole = {self._names[weight]: weight for weight in self._weights}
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


Axes = tuple[int | None, ...]
"""For each axis of a companion, the weight's axis that it follows. None for an axis of length 1 that follows none."""


class Companion(NamedTuple):
    readings: tuple[Axes, ...]
    """Each way to follow the weight that the shapes allow. A vector beside a square weight has two."""
    is_grid: bool = False
    """Set if it has the weight's axes, and so must be permuted as the weight is."""
    is_single: bool = False
    """Set if it has one value for the whole weight."""
    holds_groups: bool = False
    """Set for the numbers of the groups along an axis, which a cut or a join of that axis would make false."""

    @property
    def is_opaque(self) -> bool:
        """Whether a preset that permutes the weight can neither permute this alike nor leave it as it is."""
        if self.is_grid or not self.readings:
            return not self.is_grid
        return len(self.readings[0]) > 1 and not self.is_single


@dataclass(frozen=True, slots=True, eq=False)
class QuantizedLayer:
    """Its tensors are given by their positions in the model."""

    weight: int
    companions: Mapping[int, Companion]
    """The scales, zero points and the like. The bias is not one of them."""
    blocks: Mapping[int, Shape]
    """For every tensor of the layer and each of its axes: it may only be cut at multiples of this many indices."""
    is_packed: bool
    """Whether an element of the weight may hold several values."""


def quantized_layers(tensors: Sequence[NamedTensor]) -> dict[int, QuantizedLayer]:
    """The layer of each position that belongs to a quantized layer, its bias included."""
    layers = {}
    for weight, others in siblings(tensors).items():
        if layer := _layer(tensors, weight, others):
            layers.update(dict.fromkeys(layer.blocks, layer))
    return layers


def block_sizes(length: int, count: int) -> list[int]:
    """The sizes that `count` blocks can have to cover `length`: equal ones, or a power of two with a partial last."""
    if not 0 < count <= length:
        return []
    sizes = [length // count] if length % count == 0 else []
    power = 1 << (-(-length // count) - 1).bit_length()
    if count > 1 and -(-length // power) == count and (not sizes or power >= _SMALLEST_PARTIAL_BLOCK):
        sizes.append(power)
    return sizes


def is_packing(length: int, values: int) -> bool:
    """Whether `length` elements can pack this many values."""
    return any(length * count == values for count in _VALUES_PER_ELEMENT)


def placements(shape: Shape, rank: int) -> list[Axes]:
    """The ways to lay a companion's axes, in their order, along those of a weight of this rank."""
    if len(shape) == rank:
        return [tuple(range(rank))]
    long = [axis for axis, length in enumerate(shape) if length != 1]
    choices = islice(combinations(range(rank), len(long)), _MOST_PLACEMENTS)
    return [tuple(map(dict(zip(long, axes, strict=True)).get, range(len(shape)))) for axes in choices]


def _layer(tensors: Sequence[NamedTensor], weight: int, others: Sequence[int]) -> QuantizedLayer | None:
    name, tensor = tensors[weight].name, tensors[weight].tensor
    module, own = split_module(name)
    shapes = {position: tuple(tensors[position].tensor.shape) for position in (weight, *others)}
    shape = shapes[weight]
    biases = [at for at in others if _is_bias(tensors[at], len(shape))]
    grids = [at for at in others if is_grid(shapes[at], shape)]
    is_packed = (
        _has_packed_dtype(tensor)
        or any(max(map(int.__sub__, shapes[grid], shape)) > 0 for grid in grids)
        or any(len(shapes[bias]) == 1 and shapes[bias][0] not in shape and len(shape) == 2 for bias in biases)
    )
    coarsest = [
        min((length for length in column if length > 1), default=0)
        for column in zip(shape, *(shapes[grid] for grid in grids), strict=True)
    ]
    companions = {
        at: _companion(tensors[at].tensor, shape, [shapes[grid] for grid in grids], is_packed)
        for at in others
        if at not in biases
    }
    if not module:  # Everything in the model is beside such a weight.
        companions = {at: part for at, part in companions.items() if part.readings or tensors[at].name.startswith(name)}
    is_evident = tensor.HasField("quantization") or "quantized" in vocabulary.kinds("parameter", own)
    if not is_evident and not any(
        is_weights_name(own) or (companion.readings and may_be_scale(tensors[at].tensor, tensor))
        for at, companion in companions.items()
    ):
        return None

    blocks = {position: (1,) * len(shapes[position]) for position in (weight, *companions, *biases)}
    if grids:
        blocks |= {at: tuple(map(_block, shapes[at], coarsest)) for at in (weight, *grids)}
    elif is_packed:  # Only an axis with a scale for each index is known not to be the packed one.
        free = {
            axis
            for at, companion in companions.items()
            for reading in companion.readings
            for axis, length in zip(reading, shapes[at], strict=True)
            if axis is not None and length == shape[axis]
        }
        blocks[weight] = tuple(1 if axis in free else max(length, 1) for axis, length in enumerate(shape))
    return QuantizedLayer(weight, companions, blocks, is_packed)


def _companion(tensor: Tensor, weight: Shape, grids: Sequence[Shape], is_packed: bool) -> Companion:
    shape = tuple(tensor.shape)
    readings = placements(shape, len(weight))
    if math.prod(shape) == 1 or shape in grids:
        return Companion(tuple(readings), is_grid=shape in grids, is_single=shape not in grids)
    if len(shape) == len(weight):
        return Companion(())
    fits = is_packing if is_packed else int.__eq__
    readings = [
        reading
        for reading in readings
        if all(axis is None or fits(weight[axis], length) for axis, length in zip(reading, shape, strict=True))
    ]
    if is_packed and grids and len(shape) == 1 and tensor.dtype not in _FLOATS | NARROW:
        grouped = {(axis,) for axis, length in enumerate(weight) if all(grid[axis] < length for grid in grids)}
        return Companion(tuple(reading for reading in readings if reading in grouped), holds_groups=True)
    return Companion(tuple(readings))


def is_grid(shape: Shape, weight: Shape) -> bool:
    """It can be finer than a packed weight. But a column that is longer than the weight lists groups, not rows."""
    if len(shape) != len(weight) or math.prod(shape) < 2:
        return False
    return all(
        block_sizes(length, count) or (shape[-1] > 1 and is_packing(length, count))
        for length, count in zip(weight, shape, strict=True)
    )


def _block(length: int, count: int) -> int:
    """The size of `count` blocks that cover `length`. If the last may be partial, it suits both readings."""
    if count < 2 or length <= count:
        return 1
    return math.lcm(*block_sizes(length, count) or [length])


def _is_bias(named: NamedTensor, weight_rank: int) -> bool:
    return len(named.tensor.shape) < weight_rank and vocabulary.words(named.name)[-1:] == ["bias"]


def may_be_scale(tensor: Tensor, weight: Tensor) -> bool:
    """Tables of indices also lie side by side, but have no floats or bytes that follow their axes."""
    count = math.prod(tensor.shape)
    if tensor.dtype == weight.dtype:
        return tensor.dtype in NARROW and count * _SMALLEST_BLOCK <= math.prod(weight.shape)
    return tensor.dtype in _FLOATS | NARROW and (count > 1 or weight.dtype not in WORDS)


def _has_packed_dtype(tensor: Tensor) -> bool:
    if dtypes.of_message(tensor).has_blocks:
        return True
    return not tensor.HasField("quantization") and (tensor.dtype in _MAY_BE_PACKED or tensor.dtype not in NARROW)


def stray_scales(
    tensors: Sequence[NamedTensor], layers: Mapping[int, QuantizedLayer], changed: Iterable[int], left: Iterable[int]
) -> Iterator[tuple[int, int]]:
    """Each position in `left` that fits a weight in `changed` which has no scales of its own, with that weight."""
    weights = _by_kind(tensors, (at for at in changed if lacks_scales(tensors[at], layers.get(at))))
    if not weights:
        return
    others = _by_kind(tensors, (at for at in left if at not in layers and not _is_table(tensors[at].name)))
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


def lacks_scales(named: NamedTensor, layer: QuantizedLayer | None) -> bool:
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
