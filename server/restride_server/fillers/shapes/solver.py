"""Moves free symbols as little as it can from their defaults, until the operators' requirements hold.

For each broken requirement it tries every candidate size at once, as an array, on the symbols behind it: each
alone, and together, which keeps an image square. The move that breaks least elsewhere wins.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from restride.tensors.dtypes import Array
from restride_server.fillers.cancellation import checkpoint
from restride_server.fillers.domain.expressions import FUNCTIONS, Dim, ExpressionGraph, Requirement, Size, Strength
from restride_server.fillers.domain.symbols import Symbol

_CANDIDATES = np.unique(
    np.concatenate([np.arange(4097), np.arange(4096, 1 << 16, 32), np.arange(0, 1 << 20, 1000)])
).astype(np.float64)
_SIDES = np.union1d(np.arange(2.0, 32), np.arange(32, 1025, 8))
_LARGEST = 1 << 24
_ROUNDS = 6
_SINGLE_MOVES = 6
_MOST_ELEMENTS = 8
_SHORTLIST = 256
_LAST_RESORT = 20.0
"""The cost of shrinking an axis to one element, or none."""


class _Trial(NamedTuple):
    change: float
    """In the penalty."""
    cost: float
    values: dict[Size, float]


def _best(trials: Iterable[_Trial]) -> _Trial | None:
    return min(trials, key=lambda trial: (trial.change, trial.cost), default=None)


class Solver:
    def __init__(self, expressions: ExpressionGraph, symbols: Iterable[Symbol]) -> None:
        self._requirements = expressions.requirements
        self._symbols = {symbol.size: symbol for symbol in symbols}
        # In evaluations of a size. It keeps the time in proportion to the graph, whatever the graph.
        self._budget = 100_000 + 40 * expressions.length

    def solve(self) -> None:
        best = self._penalty(), self._assignment()
        for _ in range(_ROUNDS):
            urgent_first = sorted(self._requirements.values(), key=lambda need: need.strength is Strength.PREFERRED)
            moved = [self._repair(need) for need in urgent_first if not need.holds and self._budget > 0]
            if not any(moved):
                break
            if (penalty := self._penalty()) < best[0]:
                best = penalty, self._assignment()
        self.assign(best[1])

    def symbols_behind(self, requirement: Requirement) -> list[Symbol]:
        return [self._symbols[size] for size in self._behind(requirement.condition) if size in self._symbols]

    def _penalty(self) -> int:
        return sum(requirement.strength for requirement in self._requirements.values() if not requirement.holds)

    def _assignment(self) -> dict[Size, float]:
        return {size: size.value for size in self._symbols}

    def assign(self, values: Mapping[Size, float]) -> None:
        for size, value in self._evaluate(self._reach(values, lambda size: size.users), values).items():
            size.value = float(value)

    def _repair(self, requirement: Requirement) -> bool:
        behind = self._behind(requirement.condition)
        free = [self._symbols[size] for size in behind if size in self._symbols and not self._symbols[size].given]
        # A size that the requirement itself names may lie beyond the typical candidates.
        named = [term.value if isinstance(term, Size) else term for term in requirement.terms]
        candidates = np.append(_CANDIDATES, [int(value) for value in named if 0 < value < _LARGEST])
        best = _best(trial for move in _moves(free) if (trial := self._try(move, behind, candidates, {})))
        if best is None or best.change >= 0:
            if requirement.strength is Strength.PREFERRED:
                return False
            # A needed repair may break something that a later move mends.
            best = self._try_apart(free, behind) or self._try_ones(free, behind, candidates) or best
        if best is None:
            return False
        for size in best.values:
            self._symbols[size].reason = f"to suit {requirement.subject}"
        self.assign(best.values)
        return True

    def _try_apart(self, free: Sequence[Symbol], behind: Sequence[Size]) -> _Trial | None:
        """Gives two symbols a size each, as for an image whose number of patches is no square."""
        large = [symbol for symbol in free if symbol.size.value > 1]
        if len(large) < 2:
            return None
        for side in _SIDES[np.argsort(_distance(large[-1].default, _SIDES), kind="stable")]:
            if self._budget <= 0:
                break
            trial = self._try([large[-2]], behind, _SIDES, {large[-1].size: side})
            if trial and trial.change < 0:
                return trial
        return None

    def _try_ones(self, free: Sequence[Symbol], behind: Sequence[Size], candidates: Array) -> _Trial | None:
        """Moves one element of a filled shape, keeps at most one, and sets the rest to 1. That gives any product."""
        elements = [symbol for symbol in free if symbol.is_value][-_MOST_ELEMENTS:]
        trials = [
            self._try(
                [moved], behind, candidates, {element.size: 1.0 for element in elements if element not in (moved, kept)}
            )
            for moved in elements
            for kept in elements
            if self._budget > 0
        ]
        return _best(trial for trial in trials if trial and trial.change < 0)

    def _try(
        self, move: Sequence[Symbol], behind: Sequence[Size], candidates: Array, beside: dict[Size, Any]
    ) -> _Trial | None:
        """The best common size for these symbols, with others moved as `beside` says."""
        sizes = [symbol.size for symbol in move]
        candidates = candidates[candidates >= max(symbol.least for symbol in move)]
        valid = candidates[self._evaluate(behind, beside | dict.fromkeys(sizes, candidates))[behind[-1]] == 1]
        if not len(valid):
            return None
        defaults = {symbol.default for symbol in move}
        costs = np.max([_distance(default, valid) for default in defaults], axis=0)
        costs += _LAST_RESORT * sum(valid < min(default, 2) for default in defaults)
        nearest = np.argsort(costs, kind="stable")[:_SHORTLIST]
        valid, costs, changes = valid[nearest], costs[nearest], np.zeros(len(nearest))
        ahead = self._reach([*sizes, *beside], lambda size: size.users)
        for size, values in self._evaluate(ahead, beside | dict.fromkeys(sizes, valid)).items():
            if other := self._requirements.get(size):
                changes += int(other.strength) * (other.holds - (values == 1) * 1.0)
        best = int(np.argmin(changes))
        return _Trial(changes[best], costs[best], beside | dict.fromkeys(sizes, valid[best]))

    def _behind(self, condition: Dim) -> list[Size]:
        return self._reach([condition], lambda size: size.arguments)

    def _reach(self, start: Iterable[Dim], neighbours: Callable[[Size], Iterable[Dim]]) -> list[Size]:
        """In the order of their making, so that each comes after its arguments."""
        found: set[Size] = set()
        waiting = list(start)
        while waiting:
            size = waiting.pop()
            if isinstance(size, Size) and size not in found:
                found.add(size)
                waiting.extend(neighbours(size))
        self._budget -= len(found)
        return sorted(found, key=lambda size: size.index)

    def _evaluate(self, sizes: Sequence[Size], changed: Mapping[Size, Any]) -> dict[Size, Any]:
        self._budget -= len(sizes)
        values = dict(changed)
        for size in sizes:
            checkpoint()
            if any(argument in values for argument in size.arguments):
                values[size] = FUNCTIONS[size.function](
                    *(
                        values.get(argument, argument.value) if isinstance(argument, Size) else float(argument)
                        for argument in size.arguments
                    )
                )
        return values


def _moves(free: Sequence[Symbol]) -> list[Sequence[Symbol]]:
    """Groups come first, and later inputs before earlier ones, since the first of equal moves wins."""
    large = [symbol for symbol in free if symbol.size.value > 1]
    alike: dict[float, list[Symbol]] = {}
    for symbol in large:
        alike.setdefault(symbol.size.value, []).append(symbol)
    groups = [*list(alike.values())[:_SINGLE_MOVES], *([large] if len(alike) > 1 else [])]
    return [*(group for group in groups if len(group) > 1), *([symbol] for symbol in free[::-1][:_SINGLE_MOVES])]


def _distance(default: float, sizes: Array) -> Array:
    """How far each size is from the default. Round sizes are a little nearer."""
    whole = sizes.astype(np.int64) | 32
    return np.asarray(np.abs(np.log(np.maximum(sizes, 0.5) / max(default, 1))) - 0.05 * np.log2(whole & -whole))
