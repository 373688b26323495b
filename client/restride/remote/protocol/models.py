"""What both ends of `ModelService` know: its name, its heartbeat, and the rules for a model's name."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

import xxhash

from restride.errors import Error, InputError, sanitize
from restride.io.atomic import is_inner_name
from restride.reasons import Reason

MODEL_SERVICE = "restride.v1.ModelService"
HEARTBEAT_SECONDS = 1.0

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")


def check_name(name: object) -> str:
    """A name is one part of a path or a key, so these characters keep it inside the store."""
    if not (isinstance(name, str) and NAME.fullmatch(name)):
        raise InputError(
            Reason.INVALID_MODEL_NAME,
            f"{sanitize(repr(name))} cannot be a model's name. A name has up to 128 ASCII letters, digits, '-', '_' "
            "and '.', and starts with a letter or a digit.",
        )
    return name


def check_file_name(name: str) -> str:
    """A model's other files are written into a reader's folder, and must stay inside it."""
    if not is_inner_name(name):
        raise InputError(Reason.INVALID_ARGUMENT, f"{sanitize(repr(name))} cannot be the name of a model's file.")
    return name


def no_store(remedy: str) -> Error:
    return Error(Reason.NO_STORE, f"there is no model store to use. {remedy}")


def joined_digest(digests: Iterable[str]) -> str:
    """The digest in a `PublishEnd`, from those of the buffers that are not empty."""
    return xxhash.xxh3_64_hexdigest("".join(digests).encode())


def configured_cache_dir() -> Path | None:
    folder = os.environ.get("RESTRIDE_CACHE_DIR")
    return Path(folder).expanduser() if folder else None
