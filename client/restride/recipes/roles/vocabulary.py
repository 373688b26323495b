"""Reads names by the words of data/names.toml."""

import re
from functools import lru_cache

from restride.recipes import data
from restride.recipes.roles.candidates import Role

_NAMES = data.read("names")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_NUMBER = re.compile(r"\d+")
_KINDS = {
    section: {kind: re.compile("|".join(text.replace("*", ".*").split())) for kind, text in _NAMES[section].items()}
    for section in ("parameter", "module", "path")
}

EXACT = {name: tuple(map(Role, roles.split())) for name, roles in _NAMES["exact"].items()}
EITHER_ORDER = frozenset(_NAMES["either_order"]["names"])
WIDENING = frozenset(_NAMES["either_order"]["widening"])


def words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def without_numbers(name: str) -> str:
    return _NUMBER.sub("#", name)


def kinds(section: str, name: str) -> dict[str, str]:
    """The kinds of a section that `name` has a word of, each with that word. The kind of the last word comes last."""
    return _kinds(section, without_numbers(name))


@lru_cache(maxsize=4096)
def _kinds(section: str, name: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for word in words(name):
        for kind, pattern in _KINDS[section].items():
            if pattern.fullmatch(word):
                found.pop(kind, None)
                found[kind] = word
    return found
