"""The tensors that are to be filled at random, and the symbols of their sizes."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from restride import limits
from restride.errors import sanitize
from restride.tensors.dtypes import DType
from restride.v1.graph_pb2 import Value
from restride_server.fillers.domain.expressions import UNKNOWN, Dim, Requirement, Size, Strength, equal
from restride_server.fillers.domain.steps import is_integer
from restride_server.fillers.domain.symbols import Symbols, evaluate, formula_names, parse_formula, role_by_name
from restride_server.fillers.overrides import check_names, contradiction

Axes = tuple[int | str, ...]
"""A size, or the name of a symbol, for each axis."""

_ANONYMOUS = re.compile(r"\W*|-1|None")
_MOST_IN_A_ROW = 1024


@dataclass(frozen=True, slots=True)
class ModelInput:
    name: str
    dtype: DType | None
    """None where its consumers decide."""
    axes: Axes | None
    range: tuple[float, float] | None = None

    @property
    def integer(self) -> bool:
        return self.dtype is not None and is_integer(self.dtype.code)

    @property
    def symbols(self) -> list[str]:
        return [axis for axis in self.axes or () if isinstance(axis, str)]


def declared_axes(value: Value) -> Axes | None:
    """An axis with neither a size nor a name gets a symbol of its own."""
    if not value.HasField("shape"):
        return None
    limits.RANK.check(len(value.shape.dimensions))
    axes: list[int | str] = []
    for axis, dim in enumerate(value.shape.dimensions):
        if dim.HasField("size") and dim.size >= 0:
            axes.append(dim.size)
        else:
            axes.append(f"{value.name}:{axis}" if _ANONYMOUS.fullmatch(dim.name) else dim.name)
    return tuple(axes)


def given_sizes(
    model_inputs: Sequence[ModelInput], shapes: Mapping[str, Sequence[int]], dims: Mapping[str, int]
) -> dict[str, int]:
    """The size of each symbol that the caller has set, by its name or through the shape of a tensor."""
    known = dict.fromkeys(name for model_input in model_inputs for name in model_input.symbols)
    formulas = filter(None, map(parse_formula, known))
    known |= dict.fromkeys(name for formula in formulas for name in formula_names(formula))
    check_names(dims, known, "dimension")
    sizes, givers = dict(dims), dict.fromkeys(dims, "--dim")
    for model_input in model_inputs:
        if model_input.name not in shapes or model_input.axes is None:
            continue
        shape = shapes[model_input.name]
        pairs = list(zip(model_input.axes, shape, strict=False))
        if len(model_input.axes) != len(shape) or any(isinstance(axis, int) and axis != size for axis, size in pairs):
            declared = sanitize(", ".join(map(str, model_input.axes)))
            raise contradiction(
                f"{sanitize(model_input.name)}: its shape is given as {shape}, but the model has ({declared})."
            )
        for axis, size in pairs:
            if isinstance(axis, str):
                giver = givers.setdefault(axis, f"the shape of {sanitize(model_input.name)}")
                if sizes.setdefault(axis, size) != size:
                    raise contradiction(
                        f"{sanitize(model_input.name)}: its shape {shape} makes {sanitize(axis)} {size}, "
                        f"but {giver} makes it {sizes[axis]}."
                    )
    return sizes


def roles_of(model_inputs: Sequence[ModelInput]) -> dict[str, tuple[str, bool]]:
    """For each symbol: what it seems to count, and whether that is sure enough to ignore what operators suggest."""
    roles: dict[str, tuple[str, bool]] = {}
    holders = defaultdict(list)
    for model_input in sorted(model_inputs, key=lambda model_input: -len(model_input.axes or ())):
        for position, axis in enumerate(model_input.axes or ()):
            if isinstance(axis, str):
                holders[axis].append(model_input)
                named = None if axis == f"{model_input.name}:{position}" else role_by_name(axis)
                role = named or _role_by_place(model_input, position)
                # Where one input has it first and another later, the later is likely a state with its layers first.
                if axis not in roles or (not named and role == "batch" and len(model_input.axes or ()) > 1):
                    roles[axis] = role, named in ("batch", "past", "total", "channels")
    for name, (role, settled) in roles.items():
        if role == "batch" and all(map(_is_rows, holders[name])) and any(holder.integer for holder in holders[name]):
            roles[name] = "rows", settled
    return roles


def _role_by_place(model_input: ModelInput, position: int) -> str:
    axes = model_input.axes or ()
    if position == 0:
        return "batch"
    if position == len(axes) - 2 and role_by_name(model_input.name) == "past":
        return "past"
    is_image = len(axes) == 4 and ((axes[1] in (1, 3) and position > 1) or axes[3] in (1, 3))
    return "image" if is_image else "sequence"


def _is_rows(model_input: ModelInput) -> bool:
    fixed = math.prod(axis for axis in model_input.axes or () if isinstance(axis, int))
    return len(model_input.symbols) == 1 and fixed <= _MOST_IN_A_ROW


def make_sizes(
    roles: Mapping[str, tuple[str, bool]], given: Mapping[str, int], symbols: Symbols, *, bind_formulas: bool
) -> dict[str, Dim]:
    """A size for each name. One such as "past + 1" follows from others, or with `bind_formulas` off only tries to."""
    formulas = {name: formula for name in roles if (formula := parse_formula(name)) is not None}
    sizes: dict[str, Dim] = {}
    for name, (role, settled) in roles.items():
        if name not in formulas:
            sizes[name] = symbols.get(name, role, settled=settled)
    for name, formula in formulas.items():
        role, settled = roles[name]
        if evaluate(formula, None) is not UNKNOWN:
            for part in formula_names(formula):
                symbols.get(part, role_by_name(part) or role)
        size = evaluate(formula, symbols)
        if not (bind_formulas and isinstance(size, Size) and size.value >= 1 and name not in given):
            _prefer(symbols, name, symbols.get(name, role, settled=settled), size)
            size = symbols.by_name[name].size
        sizes[name] = size
    total, past, new = (symbols.with_role(role) for role in ("total", "past", "sequence"))
    if total and past and new:
        _prefer(symbols, total.name, total.size, past.size + new.size)
    return sizes


def _prefer(symbols: Symbols, name: str, size: Size, expected: Dim) -> None:
    if expected is not UNKNOWN:
        subject, terms = f"the name {sanitize(name)}", (expected, size)
        symbols.expressions.require(
            Requirement(equal(size, expected), Strength.PREFERRED, subject, "says {}, not {}", terms)
        )
