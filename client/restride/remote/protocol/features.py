"""Features: how a client makes sure that a server understood all of its request.

Protobuf skips the fields that it doesn't know, so an old server would ignore a new option and answer with success.
Instead, a call names features in its metadata. A server that has them all repeats them in its own first metadata, and
any other refuses. A server from before features does neither, so the client takes silence as no.

The SDK always names `strict_requests`. A server that has it refuses every field that it doesn't know, so a new field
needs no feature of its own.
"""

from collections.abc import Collection, Iterable
from enum import StrEnum, auto
from typing import Any

from restride.errors import Error, sanitize
from restride.reasons import Reason

FEATURES_KEY = "restride-features"


class Feature(StrEnum):
    """On the wire, each is its name in lower case."""

    CASTS = auto()
    RECIPES = auto()
    STRICT_REQUESTS = auto()
    TENSOR_MAP = auto()
    ROLE_EVIDENCE = auto()


def as_metadata(features: Iterable[str]) -> tuple[tuple[str, str], ...]:
    return ((FEATURES_KEY, ",".join(sorted(features))),)


def check_confirmed(rpc: Any, address: str) -> None:
    """Refuses the answer of a server that is too old. Each call checks before it uses one, as replicas may differ."""
    check_available([Feature.STRICT_REQUESTS], named_in(rpc.initial_metadata()), f"the server at {address}")


def named_in(metadata: Any) -> set[str]:
    values = (value for key, value in metadata or () if key == FEATURES_KEY)
    return {name.strip() for value in values for name in value.split(",")} - {""}


def check_available(needed: Collection[str], available: Iterable[str], server: str) -> None:
    if missing := sorted(set(needed).difference(available)):
        noun = "features" if len(missing) > 1 else "feature"
        raise too_old(server, f"it lacks the {noun} {sanitize(', '.join(missing))}")


def too_old(server: str, cause: str) -> Error:
    message = f"{server} is too old for this call: {cause}. Upgrade Restride there, on every replica."
    return Error(Reason.SERVER_TOO_OLD, message, "UNIMPLEMENTED")
