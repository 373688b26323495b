"""Turns a recipe, as a TOML file or a dict, into its message. The service checks what the message means."""

import difflib
import glob
import json
import os
import re
import tomllib
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from restride import limits
from restride.errors import InputError, error_context, sanitize
from restride.reasons import Reason
from restride.tensors import dtypes
from restride.v1.recipe_pb2 import Recipe, Rule, Size

RECIPE_BYTES = limits.Limit("recipe_bytes", 16 << 20, "bytes in a recipe or a config.json")
_SHIPPED = Path(__file__).parent / "shipped"
_TEXT_SETTINGS = ("dtype", "overflow", "quantize", "file_stem")
_FLAG_SETTINGS = ("dequantize", "keep_config")
SETTINGS = ("preset", *_TEXT_SETTINGS, *_FLAG_SETTINGS, "from_like")
_RECIPE_KEYS = ("rule", "names", "config", "require", "gguf", *SETTINGS)
_TEXT_KEYS = ("role", "join", "split", "stack", "unstack", "shard", "dtype", "fold", "quantize")
_FACTOR_KEYS = ("scale", "shift")
_FLAG_KEYS = ("replicate", "drop", "keep", "optional")
_RULE_KEYS = (
    *("match", "rename", "from", "to", "sizes", "flip", "parts", "order", "resize"),
    *(*_TEXT_KEYS, *_FACTOR_KEYS, *_FLAG_KEYS),
)
_KEY_HINTS = {key: f" Put {key} above the first [[rule]]." for key in _RECIPE_KEYS} | dict.fromkeys(
    ("transpose", "permute"), ' To reorder axes, give a rule from and to, such as from = "OI" and to = "IO".'
)

RecipeArgument = str | os.PathLike[str] | Mapping[str, Any] | None


def shipped_recipes() -> dict[str, Path]:
    """The recipes that come with Restride, by name."""
    return {path.stem: path for path in sorted(_SHIPPED.glob("*.toml"))}


def load_recipe(preset: str | None, recipe: RecipeArgument) -> Recipe:
    """The recipe that a call's `preset` and `recipe` arguments make together."""
    if preset is not None:
        _text("preset", preset)
    if recipe is None or isinstance(recipe, Mapping):
        return _recipe(preset, recipe or {})
    if not isinstance(recipe, str | os.PathLike):
        raise _invalid("recipe", recipe, "the path of a TOML file, the name of a shipped recipe, or a dict")
    name = os.fspath(recipe)
    with error_context(name):
        return _recipe(preset, _read(name if os.path.isfile(name) else shipped_recipes().get(name, name)))


def did_you_mean(word: str, known: Collection[str]) -> str:
    """A sentence that offers the nearest of the known words, or nothing if none is near."""
    spellings, word = {spelling.lower(): spelling for spelling in known}, sanitize(word).lower()
    # An abbreviation, such as num_heads, is nearer to its long form than to a word that only looks like it.
    longer = [spelling for spelling in spellings if set(word.split("_")) < set(spelling.split("_"))]
    nearest = difflib.get_close_matches(word, longer, n=1) or difflib.get_close_matches(word, spellings, n=1)
    return f" Did you mean {sanitize(spellings[nearest[0]])}?" if nearest else ""


def misplaced(setting: str, table: str, advice: str = "") -> InputError:
    return InputError(
        Reason.INVALID_RECIPE,
        f"{setting} stands in [{table}], but it is a key of the recipe itself. In TOML a key belongs to the last table "
        f"above it, so move it to the top of the file.{advice}",
    )


def requirements(table: Mapping[Any, Any]) -> Iterator[tuple[str, list[Any]]]:
    """Each key of `[require]`, with dots for nesting, and the values that it may have."""
    for key, allowed in table.items():
        _text("a key of [require]", key)
        if isinstance(allowed, Mapping) and allowed:
            yield from ((f"{key}.{inner}", values) for inner, values in requirements(allowed))
        elif isinstance(allowed, list | tuple) and allowed:
            yield key, list(allowed)
        elif key in SETTINGS:
            raise misplaced(key, "require", " To require a value of the config, put it in a list.")
        else:
            raise _invalid(f"{sanitize(key)} in [require]", allowed, 'a list of values, such as ["unset", "silu"]')


def _read(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            content = file.read(RECIPE_BYTES.most + 1)
    except FileNotFoundError:
        hint = (
            did_you_mean(os.fspath(path), [*shipped_recipes(), *glob.glob("*.toml")])
            or ' To use a preset, pass it as preset, or write preset = "NAME" in a recipe.'
        )
        raise InputError(
            Reason.FILE_NOT_FOUND,
            f"there is no such recipe file, and no shipped recipe of that name.{hint}",
            "NOT_FOUND",
        ) from None
    except (OSError, ValueError) as error:
        raise InputError(Reason.INVALID_RECIPE, f"the recipe cannot be read: {sanitize(error)}.") from None
    RECIPE_BYTES.check(len(content))
    try:
        table = tomllib.loads(text := content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(
            Reason.INVALID_RECIPE, "the recipe is not UTF-8 text, as TOML must be. Save it as UTF-8."
        ) from None
    except (ValueError, RecursionError) as error:
        cause = f"{sanitize(error)}.{_culprit(text, str(error))}"
        raise InputError(Reason.INVALID_RECIPE, f"the recipe is not valid TOML: {cause}") from None
    if not table:
        raise InputError(Reason.INVALID_RECIPE, "the recipe is empty. Write its rules, or leave the recipe out.")
    _check_config_table(table)
    return table


def _culprit(text: str, error: str) -> str:
    """Quotes the line, and names a character that only looks like TOML's own, such as a curly quote."""
    if not (place := re.search(r"line (\d+), column (\d+)\)$", error)):
        return ""
    line = text.split("\n")[int(place[1]) - 1]
    found = line[int(place[2]) - 1 :][:1]
    lookalike = "" if found.isascii() else f" The character there is U+{ord(found):04X} {unicodedata.name(found, '')}."
    return f"{lookalike} The line is: {sanitize(line.strip())}"


def _check_config_table(table: Mapping[str, Any]) -> None:
    """A model's config may have any key. So a setting is at home there if it is a reference, or also at the top."""
    for key, value in _table("config", table, "a table").items():
        if key in SETTINGS and key not in table and not str(value).startswith("{"):
            raise misplaced(key, "config", f" If the config needs it too, give {key} in both places.")
    if settings := _table("gguf", table, "a table").keys() & SETTINGS:
        raise misplaced(min(settings), "gguf")


def _recipe(preset: str | None, table: Mapping[str, Any]) -> Recipe:
    _check_keys(table, _RECIPE_KEYS)
    own = _text("preset", table["preset"]) if "preset" in table else None
    if preset and own and preset != own:
        raise InputError(
            Reason.PRESET_CONFLICT,
            f"the recipe's preset is {sanitize(own)}, but {sanitize(preset)} was asked for. Give only one.",
        )
    rules = table.get("rule", [])
    if not isinstance(rules, list | tuple):
        raise _invalid("rule", rules, "a list of rules: in TOML, begin each with [[rule]]")
    limits.RULES.check(len(rules))
    fields: dict[str, Any] = _text_fields(table, _TEXT_SETTINGS)
    fields |= {key: _flag(key, table[key]) for key in _FLAG_SETTINGS if key in table}
    patterns = table.get("from_like", [])
    patterns = [patterns] if isinstance(patterns, str) else _list("from_like", patterns, "a list of patterns")
    limits.RULES.check(len(patterns))
    message = Recipe(
        preset=preset or own or "", from_like=[_text("an item of from_like", text) for text in patterns], **fields
    )
    for number, rule in enumerate(rules, 1):
        with error_context(f"rule {number}"):
            message.rules.append(_rule(rule))
    for key, value in _table("names", table, 'a table such as { layers = "blocks" }').items():
        message.names[_text("a key of [names]", key)] = _replacement(key, value)
    if "config" in table:
        message.config_json = _json("config", table)
    if "gguf" in table:
        message.gguf_json = _json("gguf", table)
    if "require" in table:
        message.require_json = _json("require", table)
        list(requirements(table["require"]))  # A mistake is refused whatever the output is.
    return message


def _json(key: str, table: Mapping[str, Any]) -> str:
    try:
        return json.dumps(_table(key, table, "a table"), default=dict)
    except (TypeError, ValueError, RecursionError):
        raise _invalid(key, table[key], "a table of what JSON can hold. Put a date in quotes") from None


def _replacement(key: str, value: object) -> str:
    if key in SETTINGS and not isinstance(value, str | Mapping):
        raise misplaced(key, "names")
    if not isinstance(value, Mapping):
        return "" if value == "" else _text(f"the value of {sanitize(key)} in [names]", value)
    while isinstance(value, Mapping) and value:
        part, value = next(iter(value.items()))
        key += f".{part}"
    hint = f' Put a key with dots in quotes: "{sanitize(key)}" = ...'
    raise InputError(Reason.INVALID_RECIPE, f"[names] holds a table, which TOML makes of a key with dots.{hint}")


def _rule(table: object) -> Rule:
    if not isinstance(table, Mapping):
        raise _invalid("the rule", table, "a table with match, and what to do")
    _check_keys(table, _RULE_KEYS)
    fields: dict[str, Any] = _text_fields(table, _TEXT_KEYS)
    fields |= {key: _flag(key, table[key]) for key in _FLAG_KEYS if key in table}
    fields |= {key: _factor(key, table[key]) for key in _FACTOR_KEYS if key in table}
    for key, plural in (("match", "matches"), ("rename", "renames")):
        if isinstance(value := table.get(key), list | tuple) and value:
            fields[plural] = [_text(f"an item of {key}", item) for item in value]
        elif key in table:
            fields[key] = _text(key, value)
    rule = Rule(**fields)
    if "from" in table:
        rule.transform.source_layout = _text("from", table["from"])
    if "to" in table:
        rule.transform.target_layout = _text("to", table["to"])
    for letter in _list("flip", table.get("flip", []), 'a list of letters such as ["H", "W"]'):
        rule.transform.flip.append(_text("a letter of flip", letter))
    for letter, size in _by_letter("sizes", table, "a table such as { C = 64 }"):
        if isinstance(size, str | list | tuple):
            rule.sizes[letter].CopyFrom(_size(f"sizes.{sanitize(letter)}", size))
        else:
            rule.transform.sizes[letter] = _count(f"sizes.{sanitize(letter)}", size)
    for letter, size in _by_letter("resize", table, "a table such as { O = 50304 }"):
        rule.resize[letter].CopyFrom(_size(f"resize.{sanitize(letter)}", size))
    for letter, order in _by_letter("order", table, "a table such as { G = [1, 0, 2] }"):
        key = f"order.{sanitize(letter)}"
        rule.order[letter].indices.extend(_count(key, index) for index in _list(key, order, "a list such as [1, 0, 2]"))
    rule.parts.extend(_size("parts", size) for size in _list("parts", table.get("parts", []), "a list of sizes"))
    return rule


def _size(key: str, value: object) -> Size:
    options = value if isinstance(value, list | tuple) and value else [value]
    return Size(
        alternatives=[_text(key, option) if isinstance(option, str) else str(_count(key, option)) for option in options]
    )


def _factor(key: str, value: object) -> str:
    if isinstance(value, str):
        return _text(key, value)
    if isinstance(value, bool) or not isinstance(value, Real) or not -1e38 < float(value) < 1e38:
        raise _invalid(key, value, 'a number that float32 holds, or text such as "sqrt(hidden_size)"')
    return repr(float(value))


def _count(key: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 0 <= int(value) < 2**63:
        raise _invalid(key, value, "a whole number, 0 or more")
    return int(value)


def _flag(key: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise _invalid(key, value, "true or false")
    return value


def _list(key: str, value: object, expected: str) -> list[Any]:
    if not isinstance(value, list | tuple | range):
        raise _invalid(key, value, expected)
    return list(value)


def _table(key: str, table: Mapping[str, Any], expected: str) -> Mapping[Any, Any]:
    value = table.get(key, {})
    if not isinstance(value, Mapping):
        raise _invalid(key, value, expected)
    return value


def _by_letter(key: str, table: Mapping[str, Any], expected: str) -> list[tuple[str, Any]]:
    return [(_text(f"a key of {key}", letter), value) for letter, value in _table(key, table, expected).items()]


def _check_keys(table: Mapping[Any, Any], known: Collection[str]) -> None:
    for key in table:
        if key not in known:
            hint = _KEY_HINTS.get(key) or did_you_mean(str(key), known)
            raise InputError(
                Reason.UNKNOWN_RECIPE_KEY, f"unknown key {sanitize(key)}.{hint} The keys here are {', '.join(known)}."
            )


def _text_fields(table: Mapping[str, Any], keys: Collection[str]) -> dict[str, str]:
    fields = {key: _text(key, table[key]) for key in keys if key in table}
    return {key: dtypes.full_name(text) if key == "dtype" else text for key, text in fields.items()}


def _text(key: str, value: object) -> str:
    if not isinstance(value, str) or not value or any("\ud800" <= c <= "\udfff" for c in value):
        raise _invalid(key, value, "text that is not empty")
    return value


def _invalid(key: str, found: object, expected: str) -> InputError:
    return InputError(Reason.INVALID_RECIPE, f"{key} is {sanitize(repr(found))}, but it must be {expected}.")
