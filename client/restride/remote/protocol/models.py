"""What both ends of `ModelService` know: its name, its heartbeat, its items, and the rules for names and metadata."""

import json
import os
import re
from enum import IntEnum
from pathlib import Path

from restride import arguments, limits
from restride.errors import Error, InputError, sanitize
from restride.io.atomic import is_inner_name
from restride.reasons import Reason

MODEL_SERVICE = "restride.v1.ModelService"
HEARTBEAT_SECONDS = 1.0

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")
TAG = re.compile(r"[A-Za-z][A-Za-z0-9._-]{0,127}")

DIGEST_BYTES = 16
"""The length of the XXH3-128 that ends an item. It names content, for which 64 bits are too few."""
NO_DIGEST = bytes(DIGEST_BYTES)


class Item(IntEnum):
    """The first byte of an item, which says what stands between it and the digest."""

    WHOLE = 0
    KEPT = 1
    """Nothing: the base has these bytes."""
    DIFFERENCE = 2


def check_name(name: object) -> str:
    """Checks a model's name. It becomes one part of a path or a key, and must stay inside the store."""
    if not (isinstance(name, str) and NAME.fullmatch(name)):
        has_version = isinstance(name, str) and re.search("[@:]", name)
        hint = " A version goes after @ in a command, and in Python is an argument of its own." if has_version else ""
        raise InputError(
            Reason.INVALID_MODEL_NAME,
            f"{sanitize(repr(name))} cannot be a model's name. A name has up to 128 ASCII letters, digits, '-', '_' "
            f"and '.', and starts with a letter or a digit.{hint}",
        )
    return name


def check_tag(tag: object, label: str = "the tag") -> str:
    """Checks a tag, whose first letter tells it from a version's number."""
    if not (isinstance(tag, str) and TAG.fullmatch(tag)):
        raise InputError(
            Reason.INVALID_ARGUMENT,
            f"{label} is {sanitize(repr(tag))}, but a tag has up to 128 ASCII letters, digits, '-', '_' and '.', and "
            "starts with a letter. Give a version's number as an integer.",
        )
    return tag


def check_metadata(text: str) -> str:
    limits.METADATA_BYTES.check(len(text.encode()))
    try:
        is_object = isinstance(values := json.loads(text or "{}"), dict) and json.dumps(values, allow_nan=False)
    except (ValueError, RecursionError):
        is_object = False
    if not is_object:
        raise arguments.wrong_type("metadata", text, "a JSON object, in which every number is finite")
    return text


def check_file_name(name: str) -> str:
    """A model's other files are written into a reader's folder, and must stay inside it."""
    if not is_inner_name(name):
        raise InputError(Reason.INVALID_ARGUMENT, f"{sanitize(repr(name))} cannot be the name of a model's file.")
    return name


def no_store(remedy: str) -> Error:
    return Error(Reason.NO_STORE, f"there is no model store to use. {remedy}")


def form_changed() -> Error:
    return Error(
        Reason.FORM_CHANGED,
        "the download broke off, and the server that resumed it converts this model differently. Fetch again, and run "
        "the same version of Restride on every replica.",
        "ABORTED",
    )


def configured_cache_dir() -> Path | None:
    folder = os.environ.get("RESTRIDE_CACHE_DIR")
    return Path(folder).expanduser() if folder else None
