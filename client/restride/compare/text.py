"""Writes a drafted recipe as TOML, with comments."""

import json
import re
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from restride.compare.folding import Folded, Step
from restride.compare.names import grouped, kind_of, pattern_of
from restride.errors import abridged, printable

_LISTED_KINDS = 20
_LINE_COLUMNS = 80


def recipe_text(
    settings: Mapping[str, Any], folded: Folded, unexplained: Sequence[str], unproven: Sequence[str]
) -> str:
    lines = ["# Drafted by restride from the values of two models."]
    lines += _listed("The recipe does not make these tensors of the target:", unexplained)
    lines += _listed("These are unproven, since their values fit another source or layout too:", unproven)
    if not (settings or folded.rules or folded.names):
        settings = {"dtype": "keep"}  # A file with no key is refused.
    lines += [f"{key} = {_toml(value)}" for key, value in settings.items()]
    for keys, steps in folded.rules:
        lines += ["", *_heading(_comment(keys, steps)), *(_setting(key, value) for key, value in keys.items())]
    if folded.names:
        lines += ["", "[names]", *(f"{_key(key)} = {_toml(value)}" for key, value in folded.names.items())]
    return "\n".join([*lines, ""])


def _heading(comment: str) -> list[str]:
    return textwrap.wrap(comment, _LINE_COLUMNS, initial_indent="[[rule]]  # ", subsequent_indent="          # ")


def _setting(key: str, value: Any) -> str:
    """A list of names that is too long for one line gets a line for each."""
    line = f"{key} = {_toml(value)}"
    if len(line) <= _LINE_COLUMNS or key not in ("match", "rename") or not isinstance(value, list):
        return line
    return "\n".join([f"{key} = [", *(f"    {_toml(name)}," for name in value), "]"])


def _listed(title: str, names: Sequence[str]) -> list[str]:
    patterns = [printable(pattern_of(group)) for group in grouped(names, kind_of)]
    return [f"# {title}", *(f"#   {line}" for line in abridged(patterns, _LISTED_KINDS))] if names else []


def _comment(keys: Mapping[str, Any], steps: Sequence[Step]) -> str:
    if "drop" in keys:
        return "Nothing more comes from these." if len(steps) != 1 else "Nothing more comes from this."
    if "role" in keys:
        return "An exception to a later rule."
    how = Counter(step.how for step in steps).most_common(1)[0][0] or "renamed"
    doubts = sum(not step.is_proven for step in steps)
    sentences = [f"{how[0].upper()}{how[1:]}."]
    sentences += ["The source is used again."] if "keep" in keys else []
    sentences += [f"{'It is' if doubts == len(steps) else f'{doubts} of {len(steps)} are'} unproven."] if doubts else []
    return " ".join(sentences)


def _key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else _toml(key)


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{_key(key)} = {_toml(own)}' for key, own in value.items())} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, str):
        escaped = (own if own.isprintable() else f"\\U{ord(own):08x}" for own in re.sub(r'(["\\])', r"\\\1", value))
        return f'"{"".join(escaped)}"'
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 1e15 else value)
