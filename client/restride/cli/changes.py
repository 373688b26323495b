"""The table of what a manifest does: one row for all the tensors that are treated alike."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from restride.manifest.entries import sources_of
from restride.tensors import dtypes
from restride.v1.pack_pb2 import Manifest, ManifestEntry
from restride.v1.tensor_pb2 import Tensor

HEADER = ("count", "sources", "result", "reason")
_NUMBER = re.compile(r"(\d+)")
_LONE_NUMBER = re.compile(r"(?<![A-Za-z0-9])\d+")
_RULE_PATTERNS = re.compile(r"^(rule \d+) \(.*?\)(?=;|$)")
_RULE = re.compile(r"^rule \d+")
_BACKWARDS = re.compile(r"the recipe backwards, from (.*)")


class Change(NamedTuple):
    """What happened to make one tensor, or to drop one. Names come with their shapes."""

    sources: tuple[str, ...]
    result: str
    steps: str
    """Besides a cast."""
    cast: str
    reason: str

    @property
    def is_change(self) -> bool:
        return bool(self.steps or self.cast)


def changes_of(manifest: Manifest, *, all_roles: bool = False) -> list[Change]:
    """A role that changed nothing is given as a reason only with `all_roles`."""
    sources = [(source.name, source.tensor) for source in manifest.sources]
    made_of = list(map(sources_of, manifest.tensors))
    changes = [
        _change(entry, [sources[at] for at in own], all_roles)
        for entry, own in zip(manifest.tensors, made_of, strict=True)
    ]
    read = {index for own in made_of for index in own}
    dropped = (source for index, source in enumerate(sources) if index not in read)
    return changes + [Change((_titled(name, tensor.shape),), "", "dropped", "", "") for name, tensor in dropped]


def _kind(change: Change, number: re.Pattern[str]) -> Hashable:
    sources = tuple(dict.fromkeys(number.sub("0", source) for source in change.sources))
    reason = masked(change.reason), *_RULE.findall(change.reason)
    return sources, number.sub("0", change.result), change.steps, change.cast, reason


def _groups(changes: Sequence[Change]) -> Iterable[list[Change]]:
    """Numbers that are parts of a word, as in fc1 and fc2, may differ only if the shapes are alike too."""
    by_layer: dict[Hashable, list[Change]] = defaultdict(list)
    groups: dict[Hashable, list[Change]] = defaultdict(list)
    for change in changes:
        by_layer[_kind(change, _LONE_NUMBER)].append(change)
    for group in by_layer.values():
        shape = pattern([change.result for change in group]).rpartition(" (")[2]
        groups[_kind(group[0], _NUMBER), shape] += group
    return groups.values()


def rows(changes: Sequence[Change]) -> Iterator[list[str]]:
    """Tensors are alike if they differ only in the numbers of their names and shapes, which then show as *."""
    for group in _groups(changes):
        first, by_kind = group[0], defaultdict(list)
        for source in (source for change in group for source in change.sources):
            by_kind[masked(source)].append(source)
        counts = Counter(map(masked, first.sources))
        sources = [pattern(each) + f" x{counts[kind]}" * (counts[kind] > 1) for kind, each in by_kind.items()]
        what = ", ".join(filter(None, [first.steps, first.cast and f"cast to {first.cast}"])) or "unchanged"
        why = pattern([change.reason for change in group])
        lines = [what, why] if len(sources) > 1 else [": ".join(filter(None, [what, why]))]
        columns = [f"{len(group):,}"], sources, [pattern([change.result for change in group])], lines
        yield from map(list, zip_longest(*columns, fillvalue=""))


def masked(text: str) -> str:
    return _NUMBER.sub("0", text)


def pattern(texts: Sequence[str]) -> str:
    """The texts with a * for each number in which they differ."""
    columns = zip(*map(_NUMBER.split, set(texts)), strict=True)
    return "".join(column[0] if len(set(column)) == 1 else "*" for column in columns)


def _titled(name: str, shape: Sequence[int]) -> str:
    return f"{name} {tuple(shape)}"


def _change(entry: ManifestEntry, sources: Sequence[tuple[str, Tensor]], all_roles: bool) -> Change:
    result, dtype, change = _titled(entry.name, entry.shape), dtypes.of_message(entry), entry.transform
    if backwards := _BACKWARDS.fullmatch(entry.reason):
        return Change((backwards[1],), result, "the recipe backwards", "", "")
    steps = entry.steps
    if not steps and entry.HasField("transform"):
        flip = f", {' and '.join(change.flip)} reversed" if change.flip else ""
        steps = f"{change.source_layout} to {change.target_layout}{flip}"
    elif not steps and [name for name, _ in sources] != [entry.name]:
        steps = "renamed"
    is_cast = any(dtypes.of_message(tensor) is not dtype for _, tensor in sources)
    reason = _RULE_PATTERNS.sub(r"\1", entry.reason.removeprefix("no rule matches it"))
    facts = [f"{entry.role} ({reason})" if entry.role else reason]
    if entry.role and steps == "renamed" and not all_roles:
        facts = _RULE.findall(reason)
    if entry.HasField("tied_to"):
        facts.append(f"tied to {entry.tied_to}")
    titles = tuple(_titled(name, tensor.shape) for name, tensor in sources)
    return Change(titles, result, steps, dtype.name if is_cast else "", "; ".join(filter(None, facts)))
