"""Checks what the caller gave, and gathers it by the name of the tensor."""

import difflib
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

from restride.errors import InputError, error_context, sanitize
from restride.formats.model import checked_shape
from restride.reasons import Reason
from restride.tensors import dtypes
from restride.tensors.dtypes import DType
from restride.v1.fill_pb2 import FillOptions
from restride_server.fillers.domain.blocks import Block

_Entry = TypeVar("_Entry")
_C_NAMES = {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "at::Half": "float16",
    "c10::Half": "float16",
    "int": "int32",
    "long": "int64",
    "long long": "int64",
    "short": "int16",
    "signed char": "int8",
    "unsigned char": "uint8",
    "unsigned short": "uint16",
    **{f"{sign}int{bits}_t": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
_TYPES = {dtype.name: dtype for dtype in dtypes.ALL if dtype.in_numpy}
_TYPES |= {alias: _TYPES[name] for alias, name in _C_NAMES.items()}
_MOST_COMPARED, _LONGEST_COMPARED, _MOST_LISTED = 5000, 200, 8
_LARGEST_SIZE = 1 << 48


@dataclass(frozen=True, slots=True)
class Overrides:
    shapes: dict[str, tuple[int, ...]]
    dims: dict[str, int]
    dtypes: dict[str, DType]
    ranges: dict[str, tuple[float, float]]


def invalid(message: str) -> InputError:
    return InputError(Reason.INVALID_OVERRIDE, message)


def contradiction(message: str) -> InputError:
    return InputError(Reason.CONTRADICTORY_CONSTRAINTS, message)


def check_names(given: Collection[str], known: Collection[str], kind: str) -> None:
    unknown = min((name for name in given if name not in known), default=None)
    if unknown is None:
        return
    names = {name[:_LONGEST_COMPARED].lower(): name for name in reversed(list(islice(known, _MOST_COMPARED)))}
    typed = unknown[:_LONGEST_COMPARED].lower()
    nearest = difflib.get_close_matches(typed, names, 1, 0.5) or [name for name in names if typed in name][-1:]
    if nearest:
        advice = f"Did you mean {sanitize(names[nearest[0]])}?"
    else:
        listed = ", ".join(map(sanitize, islice(known, _MOST_LISTED))) or "none"
        advice = f"It has {listed}{' and more' if len(known) > _MOST_LISTED else ''}."
    raise InputError(Reason.UNKNOWN_NAME, f"the model has no {kind} named {sanitize(unknown)}. {advice}")


def gather(options: FillOptions, block: Block) -> Overrides:
    """What is given by name wins over what is given by operator."""
    shapes: dict[str, tuple[int, ...]] = {}
    types: dict[str, DType] = {}
    for name, sizes in _by_operator("input_dims", [operator.inputs for operator in options.input_dims], block):
        _agree(shapes, name, _shape(name, sizes.sizes), block, "input_dims")
    for name, text in _by_operator("input_types", [operator.inputs for operator in options.input_types], block):
        _agree(types, name, _type(name, text), block, "input_types")
    # A blob that is written again and again has no one shape.
    for name in _rewritten(block).difference(block.reads) if shapes else ():
        shapes.pop(name, None)
    shapes.update((name, _shape(name, shape.sizes)) for name, shape in sorted(options.shapes.items()))
    types.update((name, _type(name, text)) for name, text in sorted(options.dtypes.items()))
    ranges = {name: (bounds.low, bounds.high) for name, bounds in sorted(options.ranges.items())}
    for name, (low, high) in ranges.items():
        if not (math.isfinite(low) and math.isfinite(high) and low <= high):
            raise invalid(
                f"{sanitize(name)}: its range is {low:g} to {high:g}. Expected finite numbers, the least first."
            )
    for name, size in sorted(options.dims.items()):
        if not 0 <= size <= _LARGEST_SIZE:
            raise invalid(f"the dimension {sanitize(name)} is {size}. Expected a size from 0 to {_LARGEST_SIZE}.")
    return Overrides(shapes, dict(options.dims), types, ranges)


def _shape(name: str, sizes: Sequence[int]) -> tuple[int, ...]:
    with error_context(name):
        return checked_shape(sizes, dtypes.UINT8, Reason.INVALID_OVERRIDE)


def _type(name: str, text: str) -> DType:
    if text.strip() not in _TYPES:
        raise InputError(
            Reason.UNSUPPORTED_DTYPE,
            f"{sanitize(name)}: the type {sanitize(text)} is unknown. Expected NumPy's name for it, such as float32, "
            "int64 or bool, or C's, such as float or int64_t.",
        )
    return _TYPES[text.strip()]


def _agree(found: dict[str, _Entry], name: str, entry: _Entry, block: Block, field: str) -> None:
    if found.setdefault(name, entry) != entry and name not in block.writes:
        a, b = (getattr(given, "name", given) for given in (found[name], entry))
        raise contradiction(f"{sanitize(name)}: {field} gives it {a} for one operator and {b} for another.")


def _by_operator(field: str, entries: Sequence[Sequence[_Entry]], block: Block) -> Iterator[tuple[str, _Entry]]:
    """Pairs each entry with an input. A list covers all of an operator's inputs, or those that none produces."""
    if not entries:
        return
    nodes = []
    written: set[str] = set()
    for node in block.nodes:
        fed = [name for name in node.inputs if name and name not in written]
        nodes.append((node, fed))
        written.update(node.outputs)
    fed_nodes = [(node, fed) for node, fed in nodes if fed]
    if len(entries) not in (len(nodes), len(fed_nodes)):
        raise invalid(f"{field} has {len(entries)} entries. Expected one for each of the {len(nodes)} operators.")
    chosen = nodes if len(entries) == len(nodes) else fed_nodes
    for index, ((node, fed), entry) in enumerate(zip(chosen, entries, strict=True)):
        forms = (node.inputs, fed, [name for name in fed if name not in written])
        names = next((form for form in forms if len(form) == len(entry)), None)
        if names is None:
            raise invalid(
                f"{field}[{index}] has {len(entry)} entries, but its operator, {sanitize(node.op_type)}, has "
                f"{len(node.inputs)} inputs, of which no operator produces {len(fed)}."
            )
        yield from zip(names, entry, strict=True)


def _rewritten(block: Block) -> set[str]:
    counts = Counter(name for node in block.nodes for name in node.outputs if name not in node.inputs)
    return {name for name, count in counts.items() if count > 1}
