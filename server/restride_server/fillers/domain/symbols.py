"""The symbolic dimensions of a model's inputs, and the size that each has unless something says otherwise."""

import ast
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from restride_server.fillers.domain.dead_ends import DeadEnds
from restride_server.fillers.domain.expressions import UNKNOWN, Dim, ExpressionGraph, Size, apply, quotient

DEFAULTS = {
    "batch": 1,
    "rows": 16,
    "sequence": 32,
    "past": 16,
    "total": 48,
    "image": 224,
    "map": 32,
    "channels": 3,
    "frames": 128,
    "samples": 16000,
    "items": 64,
    "count": 4,
    "padding": 0,
}
"""By role. `rows` is the batch of a model whose examples are a few numbers each, `map` a side of a volume or of a
feature map, and `count` a value such as k."""

# The first match wins.
_ROLES_BY_NAME = {
    "batch": re.compile(r"batch|^(b|bs|bsz)$"),
    "total": re.compile(r"total.*(seq|len)"),
    "past": re.compile(r"past|cache"),
    "channels": re.compile(r"channel"),
    "image": re.compile(r"height|width"),
    "sequence": re.compile(r"seq|len|token|time|phoneme"),
}
_ARITHMETIC: dict[type, Callable[[Dim, Dim], Dim]] = {
    ast.Add: lambda a, b: a + b,
    ast.Sub: lambda a, b: a - b,
    ast.Mult: lambda a, b: a * b,
    ast.Div: quotient,
    ast.FloorDiv: quotient,
}
_LONGEST_FORMULA = 128


@dataclass(eq=False, slots=True)
class Symbol:
    name: str
    size: Size
    role: str
    default: float
    given: bool
    reason: str
    settled: bool = False
    """Set once its role is known, so that no operator suggests another."""
    is_value: bool = False
    """Set if it is an element of a tensor to be filled, and not the length of an axis."""
    suggested: float | None = None
    """A default that beats its role's."""

    @property
    def wanted(self) -> float:
        return DEFAULTS[self.role] if self.suggested is None else self.suggested

    @property
    def least(self) -> int:
        return 0 if self.role in ("past", "padding") else 1


class Symbols:
    """The symbols of one walk. It starts from the roles and sizes that the last walk ended with."""

    def __init__(self, given: Mapping[str, int], values: Mapping[str, int], earlier: "Symbols | None") -> None:
        """`given` has sizes by a dimension's name, and `values` by that of a tensor which holds sizes."""
        self.expressions = ExpressionGraph()
        self.dead_ends: DeadEnds = DeadEnds(earlier.dead_ends if earlier else None)
        self.by_name: dict[str, Symbol] = {}
        self._by_size: dict[Dim, Symbol] = {}
        self._given, self._values = given, values
        self._earlier: Mapping[str, Symbol] = earlier.by_name if earlier else {}

    def get(self, name: str, role: str, *, settled: bool = False) -> Size:
        return self._symbol(name, role, self._given.get(name), settled)

    def count(self, name: str, tensor: str, role: str) -> Size:
        """A symbol for a value in a tensor to be filled."""
        size = self._symbol(name, role, self._values.get(tensor), False)
        self.by_name[name].is_value = True
        return size

    def _symbol(self, name: str, role: str, given: int | None, settled: bool) -> Size:
        if name not in self.by_name:
            size = Size(self.expressions, "symbol", (), DEFAULTS[role] if given is None else given)
            reason = "by default" if given is None else "as given"
            symbol = Symbol(name, size, role, size.value, given is not None, reason, settled)
            if earlier := self._earlier.get(name):
                symbol = replace(earlier, size=size)
                size.value = earlier.size.value
            self.by_name[name] = self._by_size[size] = symbol
        return self.by_name[name].size

    def of(self, dim: Dim) -> Symbol | None:
        return self._by_size.get(dim)

    def with_role(self, role: str) -> Symbol | None:
        return next((symbol for symbol in self.by_name.values() if symbol.role == role), None)

    def suggest(self, dim: Dim, role: str) -> None:
        """Takes the first operator's word on what an axis is. `adopt_roles` then changes its default."""
        if isinstance(dim, Size) and dim.function == "add" and not isinstance(dim.arguments[1], Size):
            dim = dim.arguments[0]  # Padding doesn't change what an axis counts.
        symbol = self._by_size.get(dim)
        if symbol is not None and not symbol.settled:
            symbol.role, symbol.settled = role, True

    def suggest_value(self, dim: Dim, value: float) -> None:
        """Gives a symbol that `count` made another default."""
        if (symbol := self._by_size.get(dim)) and symbol.is_value and value >= 0:
            symbol.suggested = value

    def settle(self, dim: Dim) -> None:
        """Keeps later operators from changing an axis's role."""
        if symbol := self._by_size.get(dim):
            symbol.settled = True

    def adopt_roles(self) -> dict[Size, float]:
        """The defaults that changed."""
        stale = [symbol for symbol in self.by_name.values() if not symbol.given and symbol.default != symbol.wanted]
        for symbol in stale:
            symbol.default = symbol.wanted
        return {symbol.size: symbol.default for symbol in stale}


def role_by_name(name: str) -> str | None:
    lowered = name.lower()
    return next((role for role, pattern in _ROLES_BY_NAME.items() if pattern.search(lowered)), None)


def parse_formula(name: str) -> ast.expr | None:
    """The syntax of a dimension's name such as "past_sequence_length + 1". None for a plain name."""
    if name.isidentifier() or len(name) > _LONGEST_FORMULA or not re.fullmatch(r"[\w+*/(), -]+", name, re.ASCII):
        return None
    try:
        return ast.parse(name.strip(), mode="eval").body
    except SyntaxError:
        return None


def formula_names(formula: ast.expr) -> list[str]:
    functions = {node.func for node in ast.walk(formula) if isinstance(node, ast.Call)}
    return [node.id for node in ast.walk(formula) if isinstance(node, ast.Name) and node not in functions]


def evaluate(formula: ast.expr, symbols: Symbols | None) -> Dim:
    """With no symbols, each name counts as 1, which shows whether the formula can be evaluated at all."""
    match formula:
        case ast.Name() if symbols is None:
            return 1
        case ast.Name(id=name) if symbols and name in symbols.by_name:
            return symbols.by_name[name].size
        case ast.Constant(value=int(value)) if value < 1 << 32:
            return value
        case ast.BinOp(left=left, op=operator, right=right) if type(operator) in _ARITHMETIC:
            return _ARITHMETIC[type(operator)](evaluate(left, symbols), evaluate(right, symbols))
        case ast.Call(func=ast.Name(id="floor"), args=[argument]):
            return apply("floor", evaluate(argument, symbols))
    return UNKNOWN
