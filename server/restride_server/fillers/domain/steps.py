"""What is known of each tensor of a graph, and the steps that make one from others."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from restride.errors import sanitize
from restride.tensors import dtypes
from restride.tensors.dtypes import Array
from restride.v1.graph_pb2 import Attribute, Node
from restride_server.fillers.domain.constraints import UNCONSTRAINED, ValueConstraint
from restride_server.fillers.domain.dead_ends import latest
from restride_server.fillers.domain.expressions import (
    UNKNOWN,
    Dim,
    Requirement,
    Size,
    Strength,
    at_most,
    decide,
    equal,
    value_of,
)
from restride_server.fillers.domain.symbols import Symbols

MOST_TRACED = 64
"""The most elements of a tensor whose values are followed one by one. Shapes and paddings are shorter."""
_INTEGERS = {dtype.code for dtype in dtypes.ALL if dtype.name == "bool" or "int" in dtype.name}
_ABSENT = Attribute()
_DOMAINS = frozenset(("", "ai.onnx.ml", "com.microsoft", "com.microsoft.nchwc"))
"""In any other, a familiar name may mean something else."""
_KEEP_ORDER = frozenset(("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze"))


class Unknown(Exception):
    """A rule needs what the graph doesn't tell. What it has found until then stands."""


@dataclass(eq=False, slots=True)
class AbstractValue:
    name: str = ""
    shape: tuple[Dim, ...] | None = None
    data: Array | None = None
    """The values, as numbers or as an object array of sizes."""
    integer: bool = False
    uniform: float | None = None
    """The value of every element, where they are all alike."""
    top: Dim = UNKNOWN
    """The greatest element, where it follows from sizes alone."""
    tops: tuple[Dim, ...] = ()
    """The same for each column, if it stacks coordinates along its last axis."""
    ramp: bool = False
    """Set if it counts positions, up to `top`."""
    plain: bool = False
    """Set if it is stored or fed, or only rearranged since."""
    fed: bool = False
    """Set if its values depend on those of a tensor to be filled."""
    origin: "AbstractValue | None" = None
    """That tensor, if there is only one."""
    alike: Dim | None = None
    """The value of every element, if all of the origin's were its symbol."""
    counts: tuple[Dim, ...] = ()
    """For a tensor to be filled whose values serve as sizes: one symbol for each element, or one for all."""
    unchecked: str = ""
    """For a tensor to be filled: an operator that its values may break, in a way that no rule can tell."""
    sized_by: "frozenset[AbstractValue]" = frozenset()
    """The size operands, made from tensors to be filled, that decide its shape."""
    declared: bool = False
    """Set if part of its shape is only the file's word."""
    choices: tuple[str, ...] = ()
    """The latest conditions on sizes that its rank may depend on."""
    maker: "Step | None" = None
    depth: int = 0
    """The operators on the longest path from a tensor to be filled."""
    gain: float = 1
    """The power that the layer which makes it should aim at, since what follows halves it or adds to it."""
    item_shape: tuple[Dim, ...] | None = None
    """For a sequence of tensors."""
    constraint: ValueConstraint = UNCONSTRAINED

    @property
    def dims(self) -> tuple[Dim, ...]:
        if self.shape is None:
            raise Unknown
        return self.shape

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(map(number, self.dims))

    @property
    def count(self) -> int:
        return math.prod(self.sizes)

    @property
    def constant(self) -> Array | None:
        """The values for the present sizes, in a form that broadcasts to the tensor's shape."""
        if self.fed:
            return None
        if self.uniform is not None:
            return np.array(self.uniform)
        if self.data is None:
            return None
        if self.data.dtype != object:
            return self.data.astype(np.float64)
        values = np.array([value_of(dim) for dim in self.data.flat]).reshape(self.data.shape)
        return None if np.isnan(values).any() else values

    @property
    def source(self) -> "AbstractValue | None":
        """The tensor to be filled that it rearranges."""
        return self.origin if self.plain else None

    def hold(self, data: Any) -> None:
        self.data = data = np.asarray(data)
        self.shape = data.shape
        if data.size == 1:
            self.top = data.item()
            self.uniform = None if isinstance(self.top, Size) else float(self.top)
        elif data.size and data.dtype != object:
            self.uniform = float(data.flat[0]) if data.min() == data.max() else None
            self.ramp = self.integer and np.array_equal(data.ravel(), np.arange(data.size))
            self.top = data.size - 1 if self.ramp else UNKNOWN if self.uniform is None else self.uniform

    def distrust(self, operator: str) -> None:
        """Leaves the tensors that it is made from unproven."""
        if self.origin is not None:
            self.origin.unchecked = self.origin.unchecked or operator
        elif self.fed:
            self.constraint &= ValueConstraint(doubt=operator)

    def take_elements(self, other: "AbstractValue") -> None:
        """For a tensor that has the same elements as `other`, in another arrangement."""
        self.uniform, self.top, self.ramp = other.uniform, other.top, other.ramp
        self.plain, self.alike = other.plain, other.alike


def number(dim: Dim) -> int:
    """A size's present value."""
    value = value_of(dim)
    if not math.isfinite(value):
        raise Unknown
    return int(value)


def fixed(dim: Dim) -> int:
    if isinstance(dim, Size):
        raise Unknown
    return int(dim)


def is_integer(code: int) -> bool:
    return code in _INTEGERS


_logger = logging.getLogger("restride.fillers")


@dataclass(eq=False, slots=True)
class Step:
    node: Node
    inputs: Sequence[AbstractValue]
    outputs: Sequence[AbstractValue]
    symbols: Symbols
    strength: Strength
    """The most that its requirements count: little, in a branch that may not run."""
    checked: bool = True
    """Cleared if it needs something of a shape that could not be stated."""
    counted: tuple[int, ...] = ()
    """The inputs whose values the solver chooses."""

    def __getitem__(self, slot: int) -> AbstractValue:
        return self.inputs[slot] if slot < len(self.inputs) else AbstractValue()

    def __str__(self) -> str:
        return sanitize(f"{self.node.op_type} {self.node.name or self.out.name}")

    @property
    def operator(self) -> str:
        """The name that its rules go by. Empty for an operator of an unknown domain."""
        return self.node.op_type if self.node.domain in _DOMAINS else ""

    @property
    def out(self) -> AbstractValue:
        return self.outputs[0] if self.outputs else AbstractValue()

    def has(self, slot: int) -> bool:
        return bool(self[slot].name)

    def constrain(self, slot: int, constraint: ValueConstraint) -> None:
        abstract = self[slot]
        if abstract.fed and constraint is not UNCONSTRAINED:
            abstract.constraint &= constraint if self.strength >= Strength.NEEDED else constraint.loosened()

    def doubt(self, slot: int) -> None:
        self.constrain(slot, ValueConstraint(doubt=str(self)))

    def attribute(self, name: str) -> Attribute:
        for attribute in self.node.attributes:
            if attribute.name == name:
                return attribute
        return _ABSENT

    def integer(self, name: str, default: int = 0) -> int:
        attribute = self.attribute(name)
        return attribute.i if attribute.HasField("i") else default

    def text(self, name: str) -> str:
        return self.attribute(name).s.decode(errors="replace")

    def values(self, slot: int, name: str = "") -> list[Dim]:
        """A list that is an input, or in older operator sets the attribute `name`. Empty if it is neither."""
        if not self.has(slot):
            return list(self.attribute(name).ints) if name else []
        abstract = self[slot]
        if abstract.data is not None:
            return list(abstract.data.ravel().tolist())
        count = math.prod(map(fixed, abstract.dims))
        if count > MOST_TRACED:
            raise Unknown
        return [UNKNOWN if abstract.uniform is None else abstract.uniform] * count

    def integers(self, slot: int, name: str = "") -> list[int]:
        return [fixed(value) for value in self.values(slot, name)]

    def counts(self, slot: int, name: str = "", role: str = "count") -> list[Dim]:
        """As `values`, for sizes. If they come straight from a tensor to be filled, the solver chooses them."""
        values, abstract = self.values(slot, name), self[slot]
        origin = abstract.origin
        if origin is None or not values or UNKNOWN not in values:
            return values
        if len(values) == 1 and abstract.alike is not None and origin.alike is not None:
            self._count(slot, origin, (origin.alike,))
            self.symbols.suggest(origin.alike, role)
            return [abstract.alike]
        if abstract.plain and origin.shape == (len(values),):
            counts = (self.symbols.count(f"{origin.name}[{index}]", origin.name, role) for index in range(len(values)))
            self._count(slot, origin, tuple(counts))
            while abstract.maker is not None and abstract.maker.node.op_type in _KEEP_ORDER:
                abstract = abstract.maker[0]
            if abstract is not origin:
                origin.distrust(str(self))
            return list(origin.counts)
        return values

    def _count(self, slot: int, origin: AbstractValue, counts: tuple[Dim, ...]) -> None:
        if origin.counts not in ((), counts):
            origin.distrust(str(self))
        origin.counts, self.counted = counts, (*self.counted, slot)

    def expect_rank(self, fits: bool) -> None:
        """Ends the rule if the operator cannot take its operands' ranks, and has the next walk try other branches."""
        if not fits:
            choices = latest(*(operand.choices for operand in self.inputs))
            self.symbols.dead_ends.add(choices, min(self.strength, Strength.NEEDED), str(self))
            raise Unknown

    def ranked(self, slot: int, rank: int) -> tuple[Dim, ...]:
        self.expect_rank(len(self[slot].dims) == rank)
        return self[slot].dims

    def position(self, axis: int, rank: int) -> int:
        """An axis, counted from the front."""
        self.expect_rank(-rank <= axis < rank)
        return axis % rank

    def axis(self, default: int = 0, slot: int = 0) -> int:
        return self.position(self.integer("axis", default), len(self[slot].dims))

    def require(self, condition: Dim, template: str, *terms: Dim, strength: Strength = Strength.NEEDED) -> None:
        if condition is UNKNOWN:
            self.checked &= strength < Strength.NEEDED
        elif condition != 1:
            strength = min(strength, self.strength)
            # `require` would ignore it too, but naming the step is slow.
            earlier = self.symbols.expressions.requirements.get(condition)
            if earlier is None or earlier.strength < strength:
                self.symbols.expressions.require(Requirement(condition, strength, str(self), template, terms))

    def match(self, found: Dim, expected: Dim, what: str, strength: Strength = Strength.NEEDED) -> None:
        self.require(equal(found, expected), f"gets {{}} {what}, but needs {{}}", found, expected, strength=strength)

    def fit(self, found: Dim, most: Dim, what: str, strength: Strength = Strength.NEEDED) -> None:
        self.require(at_most(found, most), f"needs {{}} {what}, but has {{}}", found, most, strength=strength)

    def broadcast(self, *shapes: Sequence[Dim]) -> tuple[Dim, ...]:
        result: list[Dim] = [1] * max(map(len, shapes))
        for shape in shapes:
            for axis, dim in enumerate(shape, len(result) - len(shape)):
                result[axis] = self._stretched(result[axis], dim)
        return tuple(result)

    def _stretched(self, a: Dim, b: Dim) -> Dim:
        if UNKNOWN in (a, b) and 1 not in (a, b):
            self.checked = False
        if a is b or b == 1 or a == b:
            return a
        if a == 1:
            return b
        # The simpler size stands for both.
        a, b = sorted((a, b), key=lambda dim: math.inf if dim is UNKNOWN else getattr(dim, "index", -1))
        if b is not UNKNOWN:
            template = "combines axes of sizes {} and {}"
            self.require(at_most(1, equal(a, b) + equal(a, 1) + equal(b, 1)), template, a, b)
            self.require(equal(a, b), template, a, b, strength=Strength.PREFERRED)
        return b if decide(equal(a, 1)) and not decide(equal(b, 1)) else a


Rule = Callable[[Step], None]


def table(rules: dict[str, Rule]) -> dict[str, Rule]:
    """Rules by operator, from rules by a list of operators with spaces between them."""
    return {operator: rule for operators, rule in rules.items() for operator in operators.split()}


def run_rule(rule: Rule, step: Step) -> bool:
    """Whether the rule got to its end.

    A rule stops on purpose by raising Unknown. Any other error means a malformed node, which is the runtime's to
    refuse, or a fault in the rule. Either way nothing that the node reads is proven, and the tests fail on the log
    line.
    """
    try:
        rule(step)
    except Unknown:
        return False
    except (LookupError, ValueError, ArithmeticError):
        _logger.debug("the rule for %s failed", step, exc_info=True)
        for operand in step.inputs:
            operand.distrust(str(step))
        return False
    return True
