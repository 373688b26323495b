"""Bounds the cost of a regular expression from a config before it is tried, since nothing interrupts a match."""

import math
import re
import warnings
from functools import lru_cache
from re import _parser  # type: ignore[attr-defined]
from typing import Any

_MOST_WAYS = 2e9
INVALID = (re.error, ValueError, OverflowError, RecursionError)
"""What a text raises that is no regular expression."""


def name_size(name: str) -> tuple[int, int]:
    """Its length, rounded up so that many names share it, and its dots."""
    return len(name) + -len(name) % 16, name.count(".")


@lru_cache(4096)
def affordable(pattern: str, length: int, dots: int) -> re.Pattern[str] | None:
    """The compiled pattern, unless it could take too long on a name of this `name_size`."""
    with warnings.catch_warnings(action="ignore"):
        compiled = re.compile(pattern)
        return compiled if length * _ways(_parser.parse(pattern), length, dots) < _MOST_WAYS else None


def _ways(nodes: Any, length: int, dots: int) -> float:
    """The most ways in which a parsed regular expression can be tried on a text of this length and so many dots."""
    ways = 1.0
    for position, (operator, operand) in enumerate(nodes):
        if operator.name == "BRANCH":
            ways *= sum(_ways(branch, length, dots) for branch in operand[1])
        elif operator.name.endswith("_REPEAT"):
            least, most, body = operand
            most = least + min(most - least, length)
            once, stops = _ways(body, length, dots), most - least + 1
            if list(nodes[position + 1 : position + 2]) == [(_parser.LITERAL, ord("."))]:
                stops = min(stops, dots + 1)
            ways *= max(least, 1) * stops * (once ** min(most, 30) if once > 1 else 1)
        elif operator.name in ("SUBPATTERN", "ASSERT", "ASSERT_NOT"):
            ways *= _ways(operand[-1], length, dots)
        elif operator.name in ("ATOMIC_GROUP", "GROUPREF_EXISTS"):
            ways = math.inf
        ways = min(ways, _MOST_WAYS)
    return ways
