"""The patterns of `match`, and the templates of `rename`. Neither is a regular expression, and neither can blow up."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from operator import itemgetter
from typing import Any, Generic, TypeVar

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
_DIGIT = re.compile(r"[0-9]")
_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_MOST_LITERALS = 64

Result = TypeVar("Result")
Captures = tuple[str, ...]
"""What the wildcards took of a name: each * in turn, and then the placeholders."""


def skeleton_of(name: str) -> bytes:
    """The name with a zero for each digit. The tensors of repeated layers have few, and each part keeps its place."""
    return name.encode("utf-8", "surrogatepass").translate(_ZEROS)


def slicer(slices: Sequence[slice]) -> Callable[[str], Captures]:
    if len(slices) > 1:
        return itemgetter(*slices)
    return (lambda name: (name[slices[0]],)) if slices else lambda _: ()


class ByName(Generic[Result]):
    """Caches a function that treats all digits of a name alike, except where it finds one of some literal texts.

    So `layers.10.w1` and `layers.27.w1` share a result, unless a literal is such as `layers.10`.
    """

    def __init__(self, function: Callable[[str], Result], literals: Iterable[str]) -> None:
        self._function = function
        self._literals = {_DIGIT.sub("0", literal) for literal in literals if _DIGIT.search(literal)}
        self._telling: dict[bytes, Callable[[str], Hashable]] = {}
        self._results: dict[Hashable, Result] = {}

    def get(self, name: str, skeleton: bytes) -> Result:
        key: Hashable = skeleton
        if self._literals:
            telling = self._telling.get(skeleton) or self._telling.setdefault(skeleton, self._telling_parts(name))
            key = skeleton, telling(name)
        try:
            return self._results[key]
        except KeyError:
            pass
        return self._results.setdefault(key, self._function(name))

    def _telling_parts(self, name: str) -> Callable[[str], Hashable]:
        """Gives the parts of an alike name where a literal may lie."""
        if len(self._literals) > _MOST_LITERALS:
            return str
        zeroed, slices = _DIGIT.sub("0", name), []
        for literal in self._literals:
            if (first := zeroed.find(literal)) >= 0:
                slices.append(slice(first, zeroed.rfind(literal) + len(literal)))
        return slicer(slices)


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

    def __init__(self, text: str, *, digits: str = "", order: Sequence[str] = ()) -> None:
        """`digits` names a placeholder that matches only digits. `order` is that of the placeholders' captures."""
        self.glob, self.placeholders = as_glob(text), order or placeholders_in(text)
        self._tokens = list(filter(None, _MATCH_TOKEN.split(text)))
        self._special = {"*", "?", *(f"{{{name}}}" for name in self.placeholders)}
        self._digits = f"{{{digits}}}"
        _WILDCARDS.check(sum(token in self._special for token in self._tokens))
        self._may_match = compile_pattern(self.glob).match
        self.capturers = ByName(self._capturer, (token for token in self._tokens if token not in self._special))

    def captures(self, name: str) -> Captures | None:
        capture = self.capturers.get(name, skeleton_of(name))
        return capture(name) if capture else None

    def _capturer(self, name: str) -> Callable[[str], Captures] | None:
        if not self._may_match(name):
            return None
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
                stars.append(slice(at, end))
            elif token == "?" or token not in self._special:
                end = at + len(token)
            else:
                farthest = next((end for end in range(at, len(name)) if not self._takes(token, name[end])), len(name))
                end = next(end for end in reversed(ends) if end <= farthest)
                placeholders[token[1:-1]] = slice(at, end)
            at = end
        return slicer([*stars, *(placeholders[own] for own in self.placeholders)])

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


class Template:
    """Makes new names from captures. Its faults are reported when it is filled."""

    def __init__(self, text: str, stars: int, placeholders: Sequence[str]) -> None:
        """`stars` and `placeholders` say what the captures are."""
        self._text, self._stars, self._placeholders = text, stars, placeholders
        self._slots: list[tuple[re.Match[str], int | None]] = []
        """Each wildcard, with the index of its capture."""
        unused_stars = iter(range(stars))
        indices = {name: index for index, name in enumerate(placeholders, stars)}
        for token in _RENAME_TOKEN.finditer(text):
            self._slots.append((token, indices.get(token[1]) if token[1] else next(unused_stars, None)))
        self._format = _RENAME_TOKEN.sub("%s", text.replace("%", "%%"))
        self._malformed = [braces for braces in _BRACES.findall(text) if not _RENAME_TOKEN.fullmatch(braces)]
        self._plain: Callable[[Captures], Any] | None = None
        if self._slots and not self._malformed and all(at is not None and not token[2] for token, at in self._slots):
            self._plain = itemgetter(*(at for _, at in self._slots))

    def filled(self, captures: Captures) -> str:
        if self._plain:
            return str(self._format % self._plain(captures))
        if self._malformed:
            raise InputError(
                Reason.UNKNOWN_PLACEHOLDER,
                f"rename has {sanitize(self._malformed[0])}, but a placeholder is written as {{n}}, {{n+1}} or "
                "{n-1}.",
            )
        return self._format % tuple(self._value(token, index, captures) for token, index in self._slots)

    def _value(self, token: re.Match[str], index: int | None, captures: Captures) -> str:
        name, shift = token.groups()
        if index is None:
            raise self._unknown(name)
        text = captures[index]
        if shift is None:
            return text
        if not _NUMBER.fullmatch(text) or (number := int(text) + int(shift.replace(" ", ""))) < 0:
            raise InputError(
                Reason.INVALID_RECIPE,
                f"rename has {token[0]}, but {{{name}}} matched {sanitize(text)}. A shift needs a number, and must "
                "give 0 or more.",
            )
        return str(number)

    def _unknown(self, name: str | None) -> InputError:
        if name is None:
            fault = f"has {self._text.count('*')} *, but match has only {self._stars}."
        else:
            known = [f"{{{placeholder}}}" for placeholder in self._placeholders]
            hint = did_you_mean(f"{{{name}}}", known) or (f" It has {', '.join(known)}." if known else "")
            fault = f"uses {{{name}}}, which match does not have.{hint}"
        return InputError(Reason.UNKNOWN_PLACEHOLDER, f"rename = {sanitize(self._text)} {fault}")


class NameIndex:
    """Finds the names that a pattern of * and ? matches, without trying each pattern on each name."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._holders: dict[bytes, dict[str, list[int]]] = {}

    @cached_property
    def _skeletons(self) -> list[bytes]:
        return list(map(skeleton_of, self._names))

    @cached_property
    def _by_part(self) -> dict[bytes, list[tuple[list[int], list[slice]]]]:
        """By the skeleton of a part of a name: the positions of some alike names, and where they have such a part."""
        alike, by_part = defaultdict(list), defaultdict(list)
        for position, skeleton in enumerate(self._skeletons):
            alike[skeleton].append(position)
        for positions in alike.values():
            places, begin = defaultdict(list), 0
            for part in _SEPARATORS.split(self._names[positions[0]]):
                places[skeleton_of(part)].append(slice(begin, begin + len(part)))
                begin += len(part) + 1
            for skeleton, slices in places.items():
                by_part[skeleton].append((positions, slices))
        return by_part

    def _holding(self, part: str) -> list[int]:
        """The positions of the names that have this whole part."""
        if (skeleton := skeleton_of(part)) not in self._holders:
            groups, holders = self._by_part.get(skeleton, ()), defaultdict[str, list[int]](list)
            for positions, slices in groups:
                if b"0" not in skeleton:
                    holders[part] += positions
                    continue
                for position in positions:
                    for own in {self._names[position][place] for place in slices}:
                        holders[own].append(position)
            self._holders[skeleton] = {own: sorted(positions) for own, positions in holders.items()}
        return self._holders[skeleton].get(part, [])

    @cached_property
    def _by_name(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self._names)}

    def candidates(self, pattern: str) -> Sequence[int]:
        if not has_wildcard(pattern):
            return [self._by_name[pattern]] if pattern in self._by_name else []
        # A part of the pattern with no wildcard is a whole part of every name that matches.
        holders = [self._holding(part) for part in _SEPARATORS.split(pattern) if not has_wildcard(part)]
        return min(holders, key=len) if holders else range(len(self._names))

    def matching(self, pattern: str) -> Iterator[int]:
        """The positions of the names that `pattern` matches whole."""
        if not has_wildcard(pattern):
            return iter(self.candidates(pattern))
        match = compile_pattern(pattern).match
        return (position for position in self.candidates(pattern) if match(self._names[position]))

    def captures(self, pattern: Pattern) -> dict[int, Captures]:
        """By the position of each name that it matches."""
        names, skeletons, capturer = self._names, self._skeletons, pattern.capturers.get
        return {
            position: capture(names[position])
            for position in self.candidates(pattern.glob)
            if (capture := capturer(names[position], skeletons[position]))
        }
