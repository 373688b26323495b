"""Folds what was done to each tensor into few rules and a table of `[names]`.

Steps that differ only in the numbers of their names make a template. The templates show which parts of names are
replaced. Each template then gets the pattern that takes the most others along, of those that give every tensor which
they match exactly its own step. If the pattern for all layers would take an exception, the exception goes first.
"""

import json
import re
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, product
from operator import sub
from typing import Any, NamedTuple

from restride.compare.names import NUMBER, grouped, kind_of, shared_start
from restride.compare.rules import COUNTER
from restride.errors import InputError
from restride.recipes.matching import Renamer
from restride.recipes.patterns import NameIndex, Pattern, Template, as_glob

_PLACEHOLDERS = "nmijkl"
_MOST_WISHES, _MOST_TEMPLATES, _MOST_PARTS = 400, 2000, 16
_ANY = "{part}"
DROP = {"drop": True}


@dataclass(frozen=True, eq=False)
class Step:
    """What one rule does to one group of tensors."""

    sources: tuple[str, ...]
    targets: tuple[str, ...]
    keys: Mapping[str, Any]
    members: Sequence[str]
    """The sources by their own names, where `sources` has one for each stack."""
    how: str = ""
    is_proven: bool = True


class FoldedRule(NamedTuple):
    keys: dict[str, Any]
    steps: list[Step]


class Folded(NamedTuple):
    rules: list[FoldedRule]
    names: dict[str, str]
    unspoken: list[Step]
    """Those whose names no pattern can spell."""


class _Template(NamedTuple):
    match: tuple[str, ...]
    rename: tuple[str, ...]
    steps: list[Step]

    @property
    def keys(self) -> Mapping[str, Any]:
        return self.steps[0].keys

    @property
    def kind(self) -> str:
        return ".".join("0" if part.isdigit() else part for part in self.steps[0].members[0].split("."))


def fold(steps: Sequence[Step], names: Sequence[str]) -> Folded:
    """Of the sources with these names, those that no step takes are dropped."""
    used = {name for step in steps for name in step.members}
    steps = [*steps, *(_dropped(name) for name in names if name not in used)]
    folded = _Folder(steps, names, has_table=True).fold()
    if folded.unspoken:  # `[names]` also acts on what an exception has renamed, and may spoil it.
        return min(folded, _Folder(steps, names, has_table=False).fold(), key=lambda own: len(own.unspoken))
    return folded


def _dropped(name: str) -> Step:
    return Step((name,), (), DROP, [name])


def _numbers(names: Iterable[str]) -> list[str]:
    return [number for name in names for number in NUMBER.findall(name)]


def _distinct(values: Iterable[Hashable]) -> int:
    return len(set(values))


class _Folder:
    def __init__(self, steps: Sequence[Step], names: Sequence[str], *, has_table: bool) -> None:
        self._names, self._index = names, NameIndex(names)
        self._pending: dict[str, list[Step]] = {name: [] for name in names}
        """Of each source that no rule has taken for good."""
        for step in steps:
            for name in dict.fromkeys(step.members):
                self._pending[name].append(step)
        kinds = {kind_of(name) for name in names}
        self._kinds_after = Counter(kind[: found.end()] for kind in kinds for found in NUMBER.finditer(kind))
        self._templates = self._templates_of(steps)
        self._table = _names_table(self._templates) if has_table else {}
        self._renamer = Renamer(self._table)
        self._examples = NameIndex(list({template.steps[0].members[0] for template in self._templates}))
        self._alike: dict[str, dict[str, _Template]] = defaultdict(dict)
        """By their keys, one template of each kind."""
        for template in self._templates:
            self._alike[json.dumps(template.keys)].setdefault(template.kind, template)
        self._rules: list[FoldedRule] = []
        self._done, self._unspoken = set[Step](), list[Step]()
        self._spelled = set[str]()
        """The names that `[names]` gets."""
        self._drops: list[Step] = []

    def fold(self) -> Folded:
        self._write_all(self._templates, set())
        while self._drops:
            drops, self._drops = self._drops, []
            self._write_all(self._templates_of(drops), set())
        self._spelled |= self._pending.keys()
        for key in list(self._table):
            without = Renamer({other: value for other, value in self._table.items() if other != key})
            if all(_renamed(without, name) == _renamed(self._renamer, name) for name in self._spelled if key in name):
                del self._table[key]
        return Folded(self._rules, self._table, self._unspoken)

    def _templates_of(self, steps: Iterable[Step]) -> list[_Template]:
        def kind(step: Step) -> Hashable:
            return len(step.sources), kind_of("\n".join(step.sources + step.targets)), json.dumps(step.keys)

        return [template for group in grouped(steps, kind) for template in self._generalized(group)]

    def _generalized(self, steps: list[Step]) -> list[_Template]:
        """Steps of one kind, with a placeholder for each number that varies. They are parted if it takes that."""
        first, count = steps[0], len(steps[0].sources)
        names = (*(re.sub(r"[*{}]", "?", name) for name in first.sources), *first.targets)
        columns = zip(*(_numbers(step.sources + step.targets) for step in steps), strict=True)
        placeholders, patterns = dict[str, tuple[str, ...]](), list[str]()
        for at, parts in enumerate(map(NUMBER.split, names)):
            for place, column in zip(range(1, len(parts), 2), columns, strict=False):
                if _distinct(column) == 1:
                    continue
                same = [name for name, own in placeholders.items() if own == column]
                if at == 0:
                    if len(placeholders) == len(_PLACEHOLDERS) or not self._counts_layers(names[0], place, column):
                        return self._parted(steps, column)
                    placeholders[name := _PLACEHOLDERS[len(placeholders)]] = column
                elif same:
                    name = min(same, key=lambda own: f"{{{own}}}" in parts)
                elif at < count or not placeholders or any(number != str(int(number)) for number in column):
                    return self._parted(steps, column)
                else:
                    shifts = {
                        name: list(map(sub, map(int, column), map(int, own))) for name, own in placeholders.items()
                    }
                    name = min(shifts, key=lambda own: _distinct(shifts[own]))
                    if _distinct(shifts[name]) > 1:
                        return self._parted(steps, shifts[name])
                    name += f"{shifts[name][0]:+}"
                parts[place] = f"{{{name}}}"
            patterns.append("".join(parts).replace(COUNTER, _counter(first.keys)))
        return [_Template(tuple(patterns[:count]), tuple(patterns[count:]), steps)]

    def _counts_layers(self, name: str, place: int, column: Sequence[str]) -> bool:
        """The numbers of `layers.0` and `block_0.*` do, and those of `fc1` and `fc2` are parts of names."""
        parts = NUMBER.split(name)
        before = kind_of("".join(parts[: place + 1]))
        is_alone = f".{before}".endswith(".0") and parts[place + 1][:1] in ("", ".")
        return is_alone or _distinct(column) > 3 or self._kinds_after[before] > 2

    def _parted(self, steps: list[Step], keys: Iterable[Hashable]) -> list[_Template]:
        groups = grouped(steps, dict(zip(steps, keys, strict=True)).__getitem__)
        return [template for group in groups for template in self._generalized(group)]

    def _is_plain(self, template: _Template) -> bool:
        """Whether `[names]` does all that it needs."""
        steps = template.steps
        return not template.keys and all(_renamed(self._renamer, step.sources[0]) == step.targets[0] for step in steps)

    def _write_all(self, templates: Iterable[_Template], waiting: set[Step]) -> None:
        """With `waiting`, they are in the way of those steps, so even a plain one needs a rule."""
        ranked = sorted(
            ((self._is_plain(template), template) for template in templates),
            key=lambda own: (own[0], own[1].keys != DROP, not own[1].keys, len(own[1].steps) > 1),
        )
        queue = deque(template for is_plain, template in ranked if waiting or not is_plain)
        while queue:
            template = queue.popleft()
            steps = [step for step in template.steps if step not in self._done]
            if not steps or self._write(template._replace(steps=steps)):
                continue
            own = set(steps)
            matched = [self._pending[name] for pattern in template.match for name in self._matching(pattern)]
            others = dict.fromkeys(step for pending in matched if own.isdisjoint(pending) for step in pending)
            if others and len(others) <= len(steps) and waiting.isdisjoint(others):
                self._write_all(self._templates_of(others), waiting | own)
                if self._write(template):
                    continue
            if len(steps) == 1 and template.match == self._generalized(steps)[0].match:
                self._unspoken += steps
                self._done.update(steps)
            else:
                columns = zip(*(_numbers(step.sources) for step in steps), strict=True)
                varying = [column for column in columns if _distinct(column) > 1]
                queue.extendleft(self._parted(steps, min(varying, key=_distinct, default=steps))[::-1])

    def _matching(self, pattern: str) -> Iterator[str]:
        names = (self._names[at] for at in self._index.matching(as_glob(pattern)))
        return (name for name in names if name in self._pending)

    def _write(self, template: _Template) -> bool:
        """Adds the most general rule that is right, if any is."""

        def rank(spelling: tuple[tuple[str, ...], tuple[str, ...]]) -> tuple[int, ...]:
            pattern = spelling[0][0]
            takes = sum(1 for _ in self._examples.matching(as_glob(pattern)))
            is_lone = len(template.steps) == 1 and takes <= 1
            is_whole = all(part == "*" or "*" not in part for part in pattern.split(".")) and _ANY not in pattern
            stars, explicit = pattern.count("*"), len(re.findall(r"(?:^|\.)[A-Za-z_]", pattern))
            return -takes, len(spelling[1]), not is_whole, stars if is_lone else stars > 1, explicit < 2, len(pattern)

        is_literal = len(self._templates) > _MOST_TEMPLATES
        spellings = list(_spellings(template, self._renamer, is_literal=is_literal))
        kinds, kind = self._alike[json.dumps(template.keys)], template.kind
        alike = (own for other, own in kinds.items() if other != kind and own.steps[0] not in self._done)
        for other in () if is_literal else islice(alike, _MOST_PARTS):
            spellings += _shared_spellings(template, other, self._renamer)
        spellings = list(dict.fromkeys(spellings))
        for match, rename in sorted(spellings, key=rank) if len(spellings) > 1 else spellings:
            steps = self._steps_made(match, rename, template.keys)
            if steps and steps.keys() | self._done.intersection(template.steps) >= set(template.steps):
                break
        else:
            return False
        members = dict.fromkeys(name for step in steps for name in step.members)
        for name in members:
            self._pending[name] = [step for step in self._pending[name] if step not in steps]
        keeps = any(self._pending[name] for name in members)
        for name in members:
            if not keeps:
                del self._pending[name]
            elif not self._pending[name]:
                self._drops += (drop := [_dropped(name)])
                self._pending[name] = drop
        self._done.update(steps)
        self._spelled.update(name for spelled in steps.values() for name in spelled)
        keys: dict[str, Any] = {"match": list(match) if "join" in template.keys else match[0]}
        keys |= {"rename": list(rename) if len(rename) > 1 else rename[0]} if rename else {}
        keys |= template.keys or ({} if rename else {"role": "other"})
        self._rules.append(FoldedRule(keys | ({"keep": True} if keeps else {}), list(steps)))
        return True

    def _steps_made(
        self, match: Sequence[str], rename: Sequence[str], keys: Mapping[str, Any]
    ) -> dict[Step, list[str]] | None:
        """With the names that the rule gives. None if it would do to a tensor what none of its steps does."""
        made = dict[Step, list[str]]()
        try:
            for part, text in enumerate(match):
                for name, source, spelled in self._outcomes(text, rename, keys):
                    wanted = keys, len(match), (source,), tuple(map(self._renamer.rename, spelled))
                    steps = {
                        step: spelled
                        for step in self._pending[name]
                        if (step.keys, len(step.sources), step.sources[part : part + 1], step.targets) == wanted
                    }
                    if not steps:
                        return None
                    made |= steps
        except InputError:
            return None
        return made

    def _outcomes(
        self, match: str, rename: Sequence[str], keys: Mapping[str, Any]
    ) -> Iterator[tuple[str, str, list[str]]]:
        """Each name that a pattern takes, that name as a step has it, and the names that the rule gives."""
        pattern, counter = Pattern(match, digits=keys.get("stack", "")), _counter(keys)
        own, *renames = (
            Template(text.replace(counter, COUNTER), match.count("*"), pattern.placeholders)
            for text in (match, *rename)
        )
        for name in self._matching(match):
            if (captures := pattern.captures(name)) is not None:
                spelled = [template.filled(captures) for template in renames] or ([] if keys == DROP else [name])
                yield name, own.filled(captures) if "stack" in keys else name, spelled


def _counter(keys: Mapping[str, Any]) -> str:
    """The placeholder that counts a rule's stack. If it has none, one that no name has."""
    return f"{{{keys.get('stack') or keys.get('unstack') or COUNTER}}}"


def _renamed(renamer: Renamer, name: str) -> str:
    try:
        return renamer.rename(name)
    except InputError:  # Nothing is left of it.
        return ""


def _parts(name: str) -> list[str]:
    return name.split(".") if name else []


def _between(renamer: Renamer, head: Sequence[str], tail: Sequence[str], target: str) -> list[str] | None:
    """What must stand between the start and the end of a name, for `[names]` to make the target of it."""
    start, end = (_parts(_renamed(renamer, ".".join(own))) for own in (head, tail))
    parts = _parts(target)
    middle = parts[len(start) : len(parts) - len(end)]
    return middle if [*start, *middle, *end] == parts else None


def _spellings(
    template: _Template, renamer: Renamer, *, is_literal: bool = False
) -> Iterator[tuple[tuple[str, ...], tuple[str, ...]]]:
    """Ways to write `match` and `rename`, with a * for the start of the names, for their end, or for neither."""
    names = [name.split(".") for name in template.match]
    first, counter = names[0], _counter(template.keys)
    most = 0 if is_literal else min(min(map(len, names)) - 1, _MOST_PARTS)
    heads = min(shared_start(*names), most)
    tails = min(shared_start(*(name[::-1] for name in names)), 0 if "from" in template.keys else most)
    is_renamed = [_renamed(renamer, name) for name in template.match[: len(template.rename)]] != list(template.rename)
    for head, tail in product(range(heads + 1), range(tails + 1)):
        start, end = first[:head], first[len(first) - tail :]
        if head + tail > most or counter in ".".join(start + end):
            continue
        stars = ["*"][:head], ["*"][:tail]
        match = tuple(".".join([*stars[0], *name[head : len(name) - tail], *stars[1]]) for name in names)
        if not is_renamed and "join" not in template.keys:
            yield match, ()
            if template.keys == DROP:
                continue
        middles = [_between(renamer, start, end, target) for target in template.rename]
        spelled = [".".join([*start, *middle, *end]) for middle in middles if middle is not None]
        if tuple(_renamed(renamer, name) for name in spelled) == template.rename:
            yield match, tuple(".".join([*stars[0], *(middle or ()), *stars[1]]) for middle in middles)


def _shared_spellings(
    template: _Template, other: _Template, renamer: Renamer
) -> Iterator[tuple[tuple[str, ...], tuple[str, ...]]]:
    """Those that take another template too, by a wildcard in the last part in which their names differ."""
    parts, theirs = template.match[0].split("."), other.match[0].split(".")
    shared = shared_start(parts[::-1], theirs[::-1])
    if len(template.match) > 1 or shared >= min(len(parts), len(theirs)):
        return
    *head, own = parts[: len(parts) - shared]
    tail, rival = parts[len(parts) - shared :], theirs[-shared - 1]
    if not template.rename or (_renamed(renamer, template.match[0]),) == template.rename:
        start, end = own[: shared_start(own, rival)], own[len(own) - shared_start(own[::-1], rival[::-1]) :]
        for word in f"*{start}*", f"*{end}":
            if len(word.strip("*")) > 3 and "{" not in own + rival:
                yield (".".join([word, *tail]),), ()
    elif "{" not in own:
        part = f".{_renamed(renamer, own)}."
        rename = tuple(f".{_ANY}.".join(f".{name}.".rsplit(part, 1))[1:-1] for name in template.rename)
        yield from _spellings(template._replace(match=(".".join([*head, _ANY, *tail]),), rename=rename), renamer)


def _names_table(templates: Sequence[_Template]) -> dict[str, str]:
    """`[names]` also acts on what a rule has renamed, so a key is given up if it would spoil such a name."""
    wishes = Counter[tuple[str, str]]()
    for template in templates:
        for wish in _wishes(template):
            wishes[wish] += len(template.steps)
    banned = set[str]()
    while True:
        table = _granted([wish for wish, _ in wishes.most_common(_MOST_WISHES)], banned)
        renamer = Renamer(table)
        spoiled = [name for template in templates if not any(_spellings(template, renamer)) for name in template.rename]
        if not (culprits := {key for key in table if any(f".{key}." in f".{name}." for name in spoiled)}):
            return table
        banned |= culprits


def _wishes(template: _Template) -> Iterator[tuple[str, str]]:
    """The runs of parts between the placeholders, each with what should become of it."""
    counter = _counter(template.keys)
    sides = []
    for name in (*template.match[:1], *template.rename[:1]):
        sides.append([own.strip(".") for own in re.split(r"([^.]*\{[^.]*)", name.replace(counter, "_"))])
    if len(sides) < 2 or len(sides[0]) != len(sides[1]) or "?" in template.match[0]:
        return
    is_one_to_one = len(template.match) == len(template.rename) == 1 and COUNTER in counter
    pairs = list(zip(*sides, strict=True))
    # What stands before a number that a rule must change is spelled by that rule.
    begin = max((at + 1 for at in range(1, len(pairs), 2) if pairs[at][0] != pairs[at][1]), default=0)
    yield from (wish for wish in pairs[begin : len(pairs) - (not is_one_to_one) : 2] if wish[0])


def _granted(wishes: Sequence[tuple[str, str]], banned: set[str]) -> dict[str, str]:
    """For each wish in turn, the shortest keys that grant it and break none that is granted."""
    table, granted = dict[str, str](), {old: new for old, new in reversed(wishes) if old == new}
    aligned = Counter(pair for old, new in wishes for pair in set(_aligned(old, new)))
    for old, new in wishes:
        if old in granted:
            continue
        for entries in _entries(Renamer(table), old, new, aligned):
            keys = entries.keys()
            if keys & (banned | table.keys()) or any(key.isdigit() or "" in key.split(".") for key in keys):
                continue
            renamer = Renamer(table | entries)
            touched = [own for own in granted if any(key in own for key in keys)]
            if _renamed(renamer, old) == new and all(_renamed(renamer, own) == granted[own] for own in touched):
                table |= entries
                granted[old] = new
                break
    return table


def _aligned(old: str, new: str) -> list[tuple[str, str]]:
    return list(zip(_parts(old), _parts(new), strict=True)) if old.count(".") == new.count(".") and new else []


def _entries(renamer: Renamer, old: str, new: str, aligned: Counter[tuple[str, str]]) -> Iterator[dict[str, str]]:
    """Parts get keys of their own only if other names replace them alike, as `aligned` counts."""
    parts = old.split(".")
    if _renamed(renamer, old) == new:
        yield {}
    changed = [(part, own) for part, own in _aligned(old, new) if _renamed(renamer, part) != own]
    if changed and sum(aligned[pair] < 2 for pair in changed) < 2:
        yield dict(changed)
    for length in range(1, len(parts) + 1) if len(parts) <= _MOST_PARTS else ():
        for begin in reversed(range(len(parts) - length + 1)):
            if (middle := _between(renamer, parts[:begin], parts[begin + length :], new)) is not None:
                yield {".".join(parts[begin : begin + length]): ".".join(middle)}
