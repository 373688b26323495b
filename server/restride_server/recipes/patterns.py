"""Finds the names that a pattern matches, without trying each pattern on each name."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

from restride import limits

PATTERN_TRIES = limits.Limit("pattern_tries", 20_000_000, "comparisons of a pattern with a name")
_SEPARATORS = re.compile(r"[./]")


def has_wildcard(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """Only * and ? are special. fnmatch never backtracks across a *, so no pattern can blow up."""
    return re.compile(fnmatch.translate(pattern.replace("[", "[[]")))


class NameIndex:
    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._tries = 0

    @cached_property
    def _by_part(self) -> dict[str, list[int]]:
        positions = defaultdict(list)
        for position, name in enumerate(self._names):
            for part in set(_SEPARATORS.split(name)):
                positions[part].append(position)
        return positions

    @cached_property
    def _by_name(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self._names)}

    def matching(self, pattern: str) -> Iterator[int]:
        """The positions of the names that `pattern` matches whole."""
        if not has_wildcard(pattern):
            return iter([self._by_name[pattern]] if pattern in self._by_name else [])
        # A part of the pattern with no wildcard is a whole part of every name that matches.
        holders = [self._by_part.get(part, []) for part in _SEPARATORS.split(pattern) if not has_wildcard(part)]
        candidates: Sequence[int] = min(holders, key=len) if holders else range(len(self._names))
        self._tries += len(candidates)
        PATTERN_TRIES.check(self._tries)
        match = compile_pattern(pattern).match
        return (position for position in candidates if match(self._names[position]))
