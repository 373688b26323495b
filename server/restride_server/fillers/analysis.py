"""Works out the sizes of the tensors to be filled, and the values that their consumers accept.

This is abstract interpretation in three passes, and none of them runs the model. The forward pass (`shapes/walk.py`)
gives each value an abstract value: its shape as expressions over the symbolic dimensions, and its elements if it is
small. Operators add requirements on those expressions. The solver (`shapes/solver.py`) moves the dimensions from their
defaults until the requirements hold. The backward pass (`ranges/propagate.py`) carries value constraints from each
operator to the inputs of the model, where the constraints of all consumers are intersected.

For example, take `ids: int64[batch, length]`, a `table` of shape (1000, 8) and `positions` of shape (20, 8):

    shifted = Add(ids, 2)
    rows = Gather(table, shifted)
    y = Add(rows, positions)

    forward     `rows` is (batch, length, 8), so the last Add requires that length is 20 or 1, and prefers 20.
    solver      batch keeps its default of 1. The default length, 32, breaks the requirement, and moves to 20.
    backward    Gather fails unless `shifted` is in [-1000, 999], and typically gets [0, 999]. The first Add turns
                these into [-1002, 997] and [-2, 997] for `ids`, which is drawn from the typical range.

The passes repeat in two cases. If the solver changes a condition that the walk relied on, such as the branch of an If,
the graph is walked again. And if the backward pass pins an input to one value, such as a mask of ones, that value may
decide more shapes, so all three passes run again with it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from restride.errors import sanitize
from restride_server.fillers.domain.constraints import Usage
from restride_server.fillers.domain.expressions import Dim, Requirement, Strength
from restride_server.fillers.domain.steps import MOST_TRACED, AbstractValue, Step
from restride_server.fillers.domain.symbols import Symbols
from restride_server.fillers.model_inputs import ModelInput, make_sizes, roles_of
from restride_server.fillers.overrides import contradiction
from restride_server.fillers.ranges import hints
from restride_server.fillers.ranges.propagate import propagate
from restride_server.fillers.shapes.solver import Solver
from restride_server.fillers.shapes.walk import Walker

_MOST_WALKS, _MOST_ROUNDS, _MOST_LISTED = 8, 3, 6


@dataclass(frozen=True, slots=True)
class Analysis:
    abstract_values: Mapping[str, AbstractValue]
    symbols: Symbols
    broken: Sequence[Requirement]
    """What the graph seems to need, and these sizes don't give."""


@dataclass(frozen=True, slots=True)
class Problem:
    walker: Walker
    model_inputs: Sequence[ModelInput]
    known: Mapping[str, AbstractValue]
    """The blobs that an init net or a data net writes."""
    given: Mapping[str, int]
    bind_formulas: bool = True


def analyse(problem: Problem) -> Analysis:
    with np.errstate(all="ignore"):
        analysis = _settle(problem)
        if analysis.broken and any(name not in analysis.symbols.by_name for name in roles_of(problem.model_inputs)):
            # A name such as "past_sequence_length + 1" tells how the model was traced, which it may not need.
            unbound = _settle(replace(problem, bind_formulas=False))
            analysis = analysis if unbound.broken else unbound
    _refuse_contradictions(analysis)
    return analysis


def _settle(problem: Problem) -> Analysis:
    assumed = {
        model_input.name: model_input.range[0]
        for model_input in problem.model_inputs
        if model_input.range and model_input.range[0] == model_input.range[1]
    }
    for _ in range(_MOST_ROUNDS):
        abstract_values, symbols, steps = _solve(problem, assumed)
        propagate(steps, problem.walker)
        found = {
            model_input.name: _only_value(model_input, abstract_values[model_input.name])
            for model_input in problem.model_inputs
            if model_input.name not in assumed
        }
        if not (new := {name: value for name, value in found.items() if value is not None}):
            break
        assumed |= new
    requirements = symbols.expressions.requirements.values()
    needed = [requirement for requirement in requirements if requirement.strength >= Strength.NEEDED]
    return Analysis(abstract_values, symbols, [requirement for requirement in needed if not requirement.holds])


def _solve(problem: Problem, assumed: Mapping[str, float]) -> tuple[dict[str, AbstractValue], Symbols, list[Step]]:
    roles = roles_of(problem.model_inputs)
    values = {
        model_input.name: math.floor(model_input.range[1]) for model_input in problem.model_inputs if model_input.range
    }
    symbols = None
    for walks in range(1, _MOST_WALKS + 1):
        symbols = Symbols(problem.given, values, symbols)
        sizes = make_sizes(roles, problem.given, symbols, bind_formulas=problem.bind_formulas)
        abstract_values = {
            model_input.name: _abstract_value(model_input, sizes, symbols, assumed.get(model_input.name))
            for model_input in problem.model_inputs
        }
        steps = problem.walker.walk({**problem.known, **abstract_values}, symbols)
        if walks == _MOST_WALKS:
            break
        solver = Solver(symbols.expressions, symbols.by_name.values())
        solver.assign(symbols.adopt_roles())
        solver.solve()
        if symbols.expressions.decisions_hold():
            break
    assert symbols is not None
    return abstract_values, symbols, steps


def _abstract_value(
    model_input: ModelInput, sizes: Mapping[str, Dim], symbols: Symbols, value: float | None
) -> AbstractValue:
    abstract = AbstractValue(model_input.name, integer=model_input.integer, plain=True, fed=True)
    abstract.origin = abstract
    if model_input.axes is not None:
        abstract.shape = tuple(sizes[axis] if isinstance(axis, str) else axis for axis in model_input.axes)
    if value is not None:
        abstract.uniform = abstract.top = value
        if model_input.axes is not None and not model_input.symbols and abstract.count <= MOST_TRACED:
            abstract.hold(np.full(abstract.sizes, value))
    if (
        model_input.axes is not None
        and len(model_input.axes) <= 1
        and (model_input.integer or model_input.dtype is None)
    ):
        abstract.alike = symbols.count(f"{model_input.name}[:]", model_input.name, "count") if value is None else value
    return abstract


def _only_value(model_input: ModelInput, abstract: AbstractValue) -> float | None:
    """The value of a mask or a flag."""
    if model_input.range or abstract.counts or abstract.constraint.pattern:
        return None
    typical = abstract.constraint.used_as(Usage.MASK, *([Usage.FLAG] if model_input.integer else []))
    if typical is None:
        return None if abstract.constraint.typical else hints.mask_value(model_input)
    interval = typical.interval.flat() & abstract.constraint.flat().needed & abstract.constraint.flat().safe
    return float(interval.low) if interval.low == interval.high else None


def _refuse_contradictions(analysis: Analysis) -> None:
    """Sizes that the caller gave are refused if they break the model. Ours are kept, since a rule may be too strict."""
    solver = Solver(analysis.symbols.expressions, analysis.symbols.by_name.values())
    for requirement in analysis.broken[:_MOST_LISTED]:
        given = [symbol for symbol in solver.symbols_behind(requirement) if symbol.given]
        if given:
            sizes = " and ".join(
                f"{sanitize(symbol.name)} = {symbol.size.value:.0f}" for symbol in given[:_MOST_LISTED]
            )
            raise contradiction(f"with {sizes}, {requirement}.")
    for requirement in analysis.broken:
        if requirement.strength is Strength.CERTAIN:
            raise contradiction(f"{requirement}.")
