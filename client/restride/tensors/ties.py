"""Ties: several names for one tensor, as a language model's embedding and its head often are.

Whatever can tell that two tensors are one gives them an equal *tie key*. Each is then *tied to* the first of them.
"""

from collections.abc import Hashable, Iterable

Ties = list[int]
"""For each tensor, the index of the first that it is tied to, or its own."""


def ties_of(tie_keys: Iterable[Hashable]) -> Ties:
    firsts: dict[Hashable, int] = {}
    return [firsts.setdefault(key, index) for index, key in enumerate(tie_keys)]


def untied(ties: Ties) -> list[int]:
    """The indices that stand for all."""
    return [index for index, tied_to in enumerate(ties) if tied_to == index]
