"""The names in a recipe: the tensors that each rule matches, grouped for joins and stacks, and `[names]`."""

import difflib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, repeat
from typing import NamedTuple

from restride import limits
from restride.bulk import records
from restride.errors import InputError, error_context, sanitize
from restride.mapping.tensor_map import Input
from restride.reasons import Reason
from restride.recipes.parse import SETTINGS, misplaced
from restride.recipes.patterns import (
    PATTERN_TRIES,
    ByName,
    Captures,
    NameIndex,
    Pattern,
    Template,
    as_glob,
    placeholders_in,
    skeleton_of,
    slicer,
)
from restride.recipes.rules import CheckedRule, checked_rules, invalid
from restride.tensors import casts
from restride.v1.recipe_pb2 import Recipe

_NAMES_TO_COMPARE = 2000
_DIGITS = frozenset("0123456789")


class Group(NamedTuple):
    """The tensors that one rule treats together."""

    rule: CheckedRule
    positions: tuple[int, ...]
    """For each part of a join, each tensor of its stack."""
    captures: Captures
    """As `template_of` takes them."""
    magnitudes: Mapping[int, int] = {}
    """For a fold, whose members are the directions: the position of each one's g."""

    @property
    def members(self) -> list[tuple[int, ...]]:
        """The stack of each part."""
        length = len(self.positions) // (1 if self.magnitudes else len(self.rule.patterns))
        return [self.positions[at : at + length] for at in range(0, len(self.positions), length)]


class Matches(NamedTuple):
    groups: list[Group]
    """In the order of the rules."""
    unmatched: list[int]
    """The tensors that no rule took for good."""


def match_rules(rules: Sequence[CheckedRule], names: Sequence[str]) -> Matches:
    """The first rule that matches a tensor takes it, unless that rule has `keep`."""
    index = NameIndex(names)
    tries = sum(len(index.candidates(as_glob(pattern))) for rule in rules for pattern in rule.patterns)
    PATTERN_TRIES.check(tries)
    if tries > limits.TENSORS.most:
        _check_count(rules, index)
    takers: dict[int, CheckedRule] = {}
    groups: list[Group] = []
    for rule in rules:
        with error_context(rule.title):
            found = [_matching(rule, pattern, index) for pattern in rule.patterns]
            free = [
                part if takers.keys().isdisjoint(part.keys()) else {at: part[at] for at in part if at not in takers}
                for part in found
            ]
            if not any(free) and not rule.message.optional:
                rivals = (takers[position] for part in found for position in part)
                raise _shadowed(next(rivals)) if any(found) else _unmatched(rule.patterns[0], names)
            groups += _groups(rule, free, names)
        if not rule.message.keep:
            takers.update(zip(chain(*free), repeat(rule)))
    return Matches(groups, [position for position in range(len(names)) if position not in takers])


def _check_count(rules: Sequence[CheckedRule], index: NameIndex) -> None:
    """With `keep`, rules can make far more groups than there are tensors. Counting them costs less than making them."""
    count, taken = 0, set[int]()
    for rule in rules:
        with error_context(rule.title):
            free = [_positions(rule, pattern, index) - taken for pattern in rule.patterns]
        if not (rule.message.drop or rule.counter):
            limits.TENSORS.check(count := count + len(free[0]) * (len(rule.renames) or 1))
        if not rule.message.keep:
            taken.update(*free)


def _positions(rule: CheckedRule, text: str, index: NameIndex) -> set[int]:
    if as_glob(text) == text:
        return set(index.matching(text))
    return set(_matching(rule, text, index))


def folded(group: Group, inputs: Sequence[Input]) -> Group:
    """The group of a fold, with each pair as one member. The patterns may come in either order: g is the smaller."""
    magnitudes = {}
    for pair in zip(*group.members, strict=True):
        length, direction = sorted(pair, key=lambda position: inputs[position].spec.elements)
        small, shape = inputs[length].spec.shape, inputs[direction].spec.shape
        fits = len(small) == len(shape) and all(own in (1, size) for own, size in zip(small, shape, strict=True))
        if not shape or (small and not fits) or not casts.is_wide_float(inputs[length].spec.dtype):
            raise InputError(
                Reason.SHAPE_MISMATCH,
                f"{group.rule.title}: {sanitize(inputs[length].name)} {small} cannot be the magnitudes of "
                f"{sanitize(inputs[direction].name)} {shape}. Expected floats, with each axis of the same length or 1.",
            )
        magnitudes[direction] = length
    return group._replace(positions=tuple(magnitudes), magnitudes=magnitudes)


def matching_any(patterns: Iterable[str], names: Sequence[str]) -> set[str]:
    index = NameIndex(names)
    return {names[position] for pattern in patterns for position in index.matching(as_glob(pattern))}


def matched_names(recipe: Recipe, key: str, names: Sequence[str]) -> set[str]:
    """Those that any rule with this key matches, such as "drop", whatever the rules before it do."""
    index, rules = NameIndex(names), [rule for rule in checked_rules(recipe) if getattr(rule.message, key)]
    patterns = ((rule, pattern) for rule in rules for pattern in rule.patterns)
    return {names[position] for rule, pattern in patterns for position in _matching(rule, pattern, index)}


def template_of(rule: CheckedRule, text: str) -> Template:
    """It takes a group's captures, and after them the index of a result that is unstacked."""
    shared = [name for name in placeholders_in(rule.patterns[0]) if name != rule.message.stack]
    return Template(text, rule.patterns[0].count("*"), [*shared, rule.counter] if rule.message.unstack else shared)


def _order(rule: CheckedRule) -> list[str]:
    """Of the placeholders' captures. The one that counts a stack is the last."""
    return sorted(placeholders_in(rule.patterns[0]), key=lambda name: name == rule.message.stack)


def _matching(rule: CheckedRule, text: str, index: NameIndex) -> dict[int, Captures]:
    glob = as_glob(text)
    if glob == text and not (rule.message.matches or rule.counter or any("*" in name for name in rule.renames)):
        return dict.fromkeys(index.matching(glob), ())
    pattern = Pattern(text, digits=rule.message.stack, order=_order(rule))
    if len(set(pattern.placeholders)) < len(pattern.placeholders):
        raise invalid("match has one placeholder twice. Give each its own name.")
    return index.captures(pattern)


def _groups(rule: CheckedRule, found: Sequence[dict[int, Captures]], names: Sequence[str]) -> Iterable[Group]:
    if rule.message.stack:
        return _stacks(rule, found, names)
    if not rule.message.matches:
        return records(Group, repeat(rule), zip(found[0]), found[0].values())
    parts = [dict(zip(part.values(), part, strict=True)) for part in found]
    if any(len(part) < len(own) or part.keys() != parts[0].keys() for part, own in zip(parts, found, strict=True)):
        return _stacks(rule, found, names)  # It says which part is missing.
    return records(Group, repeat(rule), zip(*(map(part.get, parts[0]) for part in parts), strict=True), parts[0])


def _stacks(rule: CheckedRule, found: Sequence[dict[int, Captures]], names: Sequence[str]) -> Iterator[Group]:
    """Without `stack`, each part of a join is a stack of one."""
    gathered: dict[Captures, list[dict[int, int]]] = defaultdict(lambda: [{} for _ in found])
    is_stack = bool(rule.message.stack)
    for part, own in enumerate(found):
        for position, captures in own.items():
            shared, number = (captures[:-1], int(captures[-1].lstrip("0")[:18] or 0)) if is_stack else (captures, 0)
            if (rival := gathered[shared][part].setdefault(number, position)) != position:
                raise invalid(f"{sanitize(names[rival])} and {sanitize(names[position])} would take the same place.")
    for captures, parts in gathered.items():
        count = 1 + max(chain(*parts))
        for pattern, stacked in zip(rule.patterns, parts, strict=True):
            if len(stacked) < count:
                number = next(number for number in range(count) if number not in stacked)
                present = next(position for numbered in parts for position in numbered.values())
                raise _missing(rule, pattern, captures, number, names[present], names)
        yield Group(rule, tuple([part[number] for part in parts for number in range(count)]), captures)


def _missing(
    rule: CheckedRule, pattern: str, captures: Captures, number: int, present: str, names: Sequence[str]
) -> InputError:
    stack = rule.message.stack
    name = Template(pattern, pattern.count("*"), _order(rule)).filled((*captures, str(number)))
    kind = "fold" if rule.message.fold else "join"
    need = f"A stack counts {{{stack}}} from 0 with no gaps." if stack else f"A {kind} needs all its parts."
    if not stack and name not in names:
        need += _nearest(name, names)
    return InputError(
        Reason.MISSING_PART,
        f"{sanitize(present)} belongs with {sanitize(name)}, which is missing or was taken by an earlier rule. {need} "
        "Correct or narrow the pattern, or give these tensors an earlier rule of their own.",
    )


def _unmatched(pattern: str, names: Sequence[str]) -> InputError:
    return InputError(
        Reason.RULE_MATCHES_NOTHING,
        "it matches no tensor. A pattern must match the whole original name, before any renaming, and only *, ? and "
        f"{{name}} are special.{_nearest(pattern, names)} If the model is already converted, use reverse. If some "
        "models of the family lack the tensor, add optional = true.",
    )


def _shadowed(taker: CheckedRule) -> InputError:
    return InputError(
        Reason.RULE_MATCHES_NOTHING,
        f"it has no effect: earlier rules, such as {taker.title}, take all that it matches, and a tensor goes only to "
        "the first rule that matches it. Put this rule first, merge the two, or add optional = true.",
    )


def _nearest(text: str, names: Sequence[str]) -> str:
    nearest = difflib.get_close_matches(sanitize(text), map(sanitize, names[:_NAMES_TO_COMPARE]), n=1, cutoff=0.4)
    return f" The nearest name is {nearest[0]}." if nearest else ""


class Renamer:
    """Reads a name once from left to right. The longest key wins, and replaced text is not read again."""

    def __init__(self, names: Mapping[str, str]) -> None:
        limits.RULES.check(len(names))
        self._replacements = {tuple(key.split(".")): value for key, value in names.items()}
        self._unused = set(self._replacements)
        lengths = defaultdict(set)
        for parts, value in self._replacements.items():
            limits.NAME_LENGTH.check(max(len(value), len(key := ".".join(parts))))
            if not all(parts):
                raise invalid(
                    f"[names] has the key '{sanitize(key)}'. A key is whole parts of a name, with no dot at its ends."
                )
            lengths[parts[0]].add(len(parts))
        self._lengths = {first: sorted(own, reverse=True) for first, own in lengths.items()}
        self._templates = ByName(self._template, names)

    def rename(self, name: str) -> str:
        if not self._replacements:
            return name
        template, kept = self._templates.get(name, skeleton_of(name))
        return template % kept(name)

    def _template(self, name: str) -> tuple[str, Callable[[str], Captures]]:
        """The new name with %s for each part that it keeps, and what takes those of an alike name."""
        parts, result, kept, at, begin = name.split("."), list[str](), [], 0, 0
        while at < len(parts):
            keys = (tuple(parts[at : at + length]) for length in self._lengths.get(parts[at], ()))
            if key := next((key for key in keys if key in self._replacements), None):
                if self._replacements[key] != ".".join(key):
                    self._unused.discard(key)
                result += filter(None, [self._replacements[key].replace("%", "%%")])
            elif _DIGITS.isdisjoint(parts[at]):
                result.append(parts[at].replace("%", "%%"))
            else:
                result.append("%s")
                kept.append(slice(begin, begin + len(parts[at])))
            taken = key or (parts[at],)
            at, begin = at + len(taken), begin + len(".".join(taken)) + 1
        if not result:
            raise invalid(f"[names] leaves nothing of the name {sanitize(name)}.")
        return ".".join(result), slicer(kept)

    def check_unused(self) -> list[str]:
        """A warning for each key that changed no name. Refuses one that is a setting of the recipe."""
        keys = sorted(".".join(parts) for parts in self._unused)
        if setting := next((key for key in keys if key in SETTINGS), None):
            raise misplaced(setting, "names")
        return [f"the key {sanitize(key)} of [names] changed no name." for key in keys]
