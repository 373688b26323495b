"""Features: how a client makes sure that a server understood all of its request.

Protobuf skips the fields that it doesn't know, so an old server would ignore a new option and answer with success.
Instead, a call names the features that it needs in its metadata. A server that has them all repeats them in its own
first metadata, and any other refuses. A server from before features does neither, so the client takes silence as no.
"""

from collections.abc import Collection, Iterable
from enum import StrEnum, auto
from typing import Any

from restride.errors import Error, sanitize
from restride.reasons import Reason

FEATURES_KEY = "restride-features"


class Feature(StrEnum):
    """What this version can do that 0.1 could not. On the wire, each is its name in lower case."""

    CASTS = auto()
    RECIPES = auto()
    STRICT_REQUESTS = auto()
    TENSOR_MAP = auto()
    ROLE_EVIDENCE = auto()


def as_metadata(features: Iterable[str]) -> tuple[tuple[str, str], ...]:
    names = ",".join(sorted(features))
    return ((FEATURES_KEY, names),) if names else ()


def named_in(metadata: Any) -> set[str]:
    values = (value for key, value in metadata or () if key == FEATURES_KEY)
    return {name.strip() for value in values for name in value.split(",")} - {""}


def check_available(needed: Collection[str], available: Iterable[str], server: str) -> None:
    if missing := sorted(set(needed).difference(available)):
        raise too_old(server, f"it lacks the feature{'s' * (len(missing) > 1)} {sanitize(', '.join(missing))}")


def too_old(server: str, cause: str) -> Error:
    message = f"{server} is too old for this call: {cause}. Upgrade Restride there, on every replica."
    return Error(Reason.SERVER_TOO_OLD, message, "UNIMPLEMENTED")
