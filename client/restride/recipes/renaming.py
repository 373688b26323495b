"""A recipe's `[names]`: replacements of whole, dot-separated parts of a name."""

from collections import defaultdict
from collections.abc import Mapping

from restride import limits
from restride.errors import sanitize
from restride.recipes.rules import invalid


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
        self._lengths = {first: sorted(each, reverse=True) for first, each in lengths.items()}

    def rename(self, name: str) -> str:
        if not self._replacements:
            return name
        parts, result, at = name.split("."), list[str](), 0
        while at < len(parts):
            keys = (tuple(parts[at : at + length]) for length in self._lengths.get(parts[at], ()))
            if key := next((key for key in keys if key in self._replacements), None):
                if self._replacements[key] != ".".join(key):
                    self._unused.discard(key)
                result += filter(None, [self._replacements[key]])
            else:
                result.append(parts[at])
            at += len(key) if key else 1
        if not result:
            raise invalid(f"[names] leaves nothing of the name {sanitize(name)}.")
        return ".".join(result)

    def warnings(self) -> list[str]:
        keys = sorted(".".join(parts) for parts in self._unused)
        return [f"the key {sanitize(key)} of [names] changed no name." for key in keys]
