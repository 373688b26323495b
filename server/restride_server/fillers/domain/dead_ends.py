"""Steers the sizes away from branches that give an operator a tensor of the wrong rank.

A rank can depend on a size: torch exports `x.squeeze(-1)` as an If that squeezes only when the axis has one element.
Such a condition is a *choice*. When a rule meets a rank that its operator cannot take, the way that the choices before
it went is recorded as a dead end, and this walk and every later one require that at least one of them goes otherwise.

For example, with 31 frames the If leaves (1, 128, 31) alone, and the LSTM after it gets one axis too many. The dead end
is {frames == 1: False}. The solver shortens the audio until there is one frame, and the next walk squeezes.
"""

from collections.abc import Iterable
from typing import NamedTuple

from restride_server.fillers.domain.expressions import (
    Dim,
    ExpressionGraph,
    Requirement,
    Size,
    Strength,
    at_most,
    decide,
    equal,
)

_MOST_CHOICES = 3
"""Only the latest are suspected, since each walk rules out one combination of them."""


class _DeadEnd(NamedTuple):
    taken: tuple[tuple[str, bool], ...]
    strength: Strength
    subject: str


class DeadEnds:
    def __init__(self, earlier: "DeadEnds | None") -> None:
        self._found: dict[_DeadEnd, None] = earlier._found if earlier else {}
        self._conditions: dict[str, Size] = {}

    def choose(self, name: str, condition: Dim) -> tuple[str, ...]:
        """Records a choice of this walk. Gives its name, or nothing if no size can change it."""
        if not isinstance(condition, Size):
            return ()
        self._conditions[name] = condition
        return (name,)

    def add(self, choices: Iterable[str], strength: Strength, subject: str) -> None:
        if taken := tuple((name, decide(self._conditions[name])) for name in choices):
            self._found[_DeadEnd(taken, strength, subject)] = None

    def avoid(self, expressions: ExpressionGraph) -> None:
        for taken, strength, subject in self._found:
            if all(name in self._conditions for name, _ in taken):
                is_false = [(equal(self._conditions[name], 0), was_true) for name, was_true in taken]
                changes = sum(zero if was_true else 1 - zero for zero, was_true in is_false)
                template = "gets a tensor with the wrong number of axes"
                expressions.require(Requirement(at_most(1, changes), strength, subject, template, ()))


def latest(*choices: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for names in choices for name in names))[-_MOST_CHOICES:]
