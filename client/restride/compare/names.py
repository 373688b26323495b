"""Tensors' names by their kinds. Names of one kind differ only in their numbers, as those of the layers do."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache
from itertools import takewhile
from typing import Any, NamedTuple, TypeVar

NUMBER = re.compile(r"([0-9]{1,40})")  # `int` refuses thousands of digits.
_DIGITS = re.compile(r"([0-9]+)")
_LAYER_NUMBER = re.compile(r"(?<![A-Za-z0-9])[0-9]+")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")

_Item = TypeVar("_Item")


class Name(NamedTuple):
    kind: str
    numbers: tuple[int, ...]


def parsed(name: str) -> Name:
    return Name(kind_of(name), tuple(map(int, NUMBER.findall(name))))


def kind_of(name: str) -> str:
    """The name with 0 for each number."""
    return NUMBER.sub("0", name)


def layer_kind_of(name: str) -> str:
    """The name with 0 for each of its `layer_numbers`."""
    return _LAYER_NUMBER.sub("0", name)


def layer_numbers(name: str) -> list[str]:
    """The numbers that are no part of a word, unlike those of fc1 and fc2."""
    return _LAYER_NUMBER.findall(name)


def pattern_of(names: Iterable[str]) -> str:
    """Names of one kind, with a * for each number in which they differ."""
    columns = zip(*map(_DIGITS.split, set(names)), strict=True)
    return "".join(column[0] if len(set(column)) == 1 else "*" for column in columns)


def grouped(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    """The items that have equal keys, in the order in which they come."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def shared_start(*sequences: Sequence[Any]) -> int:
    """How many items all of them begin with."""
    columns = zip(*sequences, strict=False)
    return sum(1 for _ in takewhile(lambda column: column.count(column[0]) == len(column), columns))


@lru_cache(4096)
def words(kind: str) -> frozenset[str]:
    return frozenset(word.lower() for word in _WORD.findall(kind))
