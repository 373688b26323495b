"""The patterns of `match`, and the templates of `rename`. Neither is a regular expression, and neither can blow up."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from restride import limits
from restride.errors import InputError, sanitize
from restride.reasons import Reason
from restride.recipes.parse import did_you_mean

PATTERN_TRIES = limits.Limit("pattern_tries", 20_000_000, "comparisons of a pattern with a name")
_WILDCARDS = limits.Limit("wildcards", 32, "wildcards and placeholders in a pattern that captures")
_SEPARATORS = re.compile(r"[./]")
_PLACEHOLDER = re.compile(r"\{([A-Za-z_][A-Za-z0-9_]*)\}")
_MATCH_TOKEN = re.compile(r"([*?]|\{[A-Za-z_][A-Za-z0-9_]*\})")
_RENAME_TOKEN = re.compile(r"\*|\{([A-Za-z_][A-Za-z0-9_]*) *([+-] *[0-9]{1,18})?\}")
_BRACES = re.compile(r"\{[^{}]*\}")
_NUMBER = re.compile(r"[0-9]{1,18}")


class Captures(NamedTuple):
    stars: tuple[str, ...] = ()
    placeholders: Mapping[str, str] = {}


def has_wildcard(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """Only * and ? are special. fnmatch never backtracks across a *."""
    return re.compile(fnmatch.translate(pattern.replace("[", "[[]")))


def placeholders_in(pattern: str) -> list[str]:
    return _PLACEHOLDER.findall(pattern)


def as_glob(pattern: str) -> str:
    """A pattern with no placeholders that matches at least the same names."""
    return _PLACEHOLDER.sub("?*", pattern)


class Pattern:
    """Finds what each wildcard takes of a name.

    Backtracking could take exponential time. So a pass from the right first finds, for each token, the positions from
    which the rest of the pattern can match. A pass from the left then gives each * the nearest such position, and each
    placeholder the farthest.
    """

    def __init__(self, text: str, *, digits: str = "") -> None:
        """`digits` names a placeholder that matches only digits."""
        self.placeholders = placeholders_in(text)
        self._tokens = list(filter(None, _MATCH_TOKEN.split(text)))
        self._special = {"*", "?", *(f"{{{name}}}" for name in self.placeholders)}
        self._digits = f"{{{digits}}}"
        _WILDCARDS.check(sum(token in self._special for token in self._tokens))

    def captures(self, name: str) -> Captures | None:
        starts: list[Sequence[int]] = [[len(name)]]
        for token in reversed(self._tokens):
            if not (found := self._starts(token, name, starts[-1])):
                return None
            starts.append(found)
        if starts.pop()[0]:
            return None
        stars, placeholders, at = [], {}, 0
        for token, ends in zip(self._tokens, reversed(starts), strict=True):
            if token == "*":
                end = next(end for end in ends if end >= at)
                stars.append(name[at:end])
            elif token == "?" or token not in self._special:
                end = at + len(token)
            else:
                farthest = next((end for end in range(at, len(name)) if not self._takes(token, name[end])), len(name))
                end = next(end for end in reversed(ends) if end <= farthest)
                placeholders[token[1:-1]] = name[at:end]
            at = end
        return Captures(tuple(stars), placeholders)

    def _starts(self, token: str, name: str, ends: Sequence[int]) -> Sequence[int]:
        """Where the token can start, if it is to stop at one of `ends`. Both ascend."""
        if token == "*":
            return range(ends[-1] + 1)
        if token == "?":
            return [end - 1 for end in ends if end]
        if token not in self._special:
            return [end - len(token) for end in ends if name.endswith(token, 0, end)]
        starts, at = [], len(name)
        for end in reversed(ends):
            at = min(at, end)
            while at and self._takes(token, name[at - 1]):
                at -= 1
                starts.append(at)
        return starts[::-1]

    def _takes(self, token: str, character: str) -> bool:
        return "0" <= character <= "9" if token == self._digits else character != "."


def filled(template: str, captures: Captures) -> str:
    """The new name."""
    for braces in _BRACES.findall(template):
        if not _RENAME_TOKEN.fullmatch(braces):
            raise InputError(
                Reason.UNKNOWN_PLACEHOLDER,
                f"rename has {sanitize(braces)}, but a placeholder is written as {{n}}, {{n+1}} or {{n-1}}.",
            )
    stars = iter(captures.stars)

    def value(token: re.Match[str]) -> str:
        name, shift = token.groups()
        text = captures.placeholders.get(name) if name else next(stars, None)
        if text is None:
            raise _unknown(template, name, captures)
        if shift is None:
            return text
        if not _NUMBER.fullmatch(text) or (number := int(text) + int(shift.replace(" ", ""))) < 0:
            raise InputError(
                Reason.INVALID_RECIPE,
                f"rename has {token[0]}, but {{{name}}} matched {sanitize(text)}. A shift needs a number, and must "
                "give 0 or more.",
            )
        return str(number)

    return _RENAME_TOKEN.sub(value, template)


def _unknown(template: str, name: str | None, captures: Captures) -> InputError:
    if name is None:
        fault = f"has {template.count('*')} *, but match has only {len(captures.stars)}."
    else:
        known = [f"{{{each}}}" for each in captures.placeholders]
        hint = did_you_mean(f"{{{name}}}", known) or (f" It has {', '.join(known)}." if known else "")
        fault = f"uses {{{name}}}, which match does not have.{hint}"
    return InputError(Reason.UNKNOWN_PLACEHOLDER, f"rename = {sanitize(template)} {fault}")


class NameIndex:
    """Finds the names that a pattern of * and ? matches, without trying each pattern on each name."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names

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

    def candidates(self, pattern: str) -> Sequence[int]:
        if not has_wildcard(pattern):
            return [self._by_name[pattern]] if pattern in self._by_name else []
        # A part of the pattern with no wildcard is a whole part of every name that matches.
        holders = [self._by_part.get(part, []) for part in _SEPARATORS.split(pattern) if not has_wildcard(part)]
        return min(holders, key=len) if holders else range(len(self._names))

    def matching(self, pattern: str) -> Iterator[int]:
        """The positions of the names that `pattern` matches whole."""
        if not has_wildcard(pattern):
            return iter(self.candidates(pattern))
        match = compile_pattern(pattern).match
        return (position for position in self.candidates(pattern) if match(self._names[position]))
