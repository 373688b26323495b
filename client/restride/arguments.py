"""Checks that a caller's Python values fit the fields of a request. The service checks what they mean."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

from restride.errors import InputError, sanitize
from restride.reasons import Reason


def wrong_type(name: str, value: object, expected: str) -> InputError:
    return InputError(Reason.INVALID_ARGUMENT, f"{name} is {sanitize(repr(value))}, but it must be {expected}.")


def whole_number(name: str, value: Any) -> int:
    """Python and torch let a bool stand for 0 or 1, but whoever passes one means a switch, and not a number."""
    if isinstance(value, bool) or str(getattr(value, "dtype", "")).rpartition(".")[2] == "bool":
        raise wrong_type(name, value, "a whole number, and not a bool")
    try:
        return operator.index(value)
    except TypeError:
        raise wrong_type(name, value, "a whole number") from None


def as_int(name: str, value: Any, bits: int = 64) -> int:
    number = whole_number(name, value)
    if not -(1 << bits - 1) <= number < 1 << bits - 1:
        raise InputError(Reason.INVALID_ARGUMENT, f"{name} does not fit in {bits} bits.")
    return number


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise wrong_type(name, value, "a string")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise wrong_type(name, value, "valid Unicode") from None
    return value


def items(name: str, value: object, expected: str) -> list[Any]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable) or getattr(value, "ndim", 1) == 0:
        raise wrong_type(name, value, expected)
    return list(value)


def shape(value: object) -> tuple[int, ...]:
    return tuple(as_int("a size", size) for size in items("a shape", value, "a sequence of sizes, such as (3, 4)"))


def sizes(value: object) -> dict[str, int]:
    """The logical sizes of layout letters, by upper-case letter."""
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise wrong_type("sizes", value, 'a mapping such as {"C": 7}')
    by_letter = {text("a key of sizes", letter).upper(): as_int("a size", size) for letter, size in value.items()}
    if len(by_letter) < len(value):
        raise wrong_type("sizes", value, "a mapping that names each letter once, in either case")
    return by_letter


def at_least(least: int, label: str, value: Any) -> int:
    number = as_int(label, value)
    if number < least:
        raise wrong_type(label, value, f"{least} or more")
    return number
