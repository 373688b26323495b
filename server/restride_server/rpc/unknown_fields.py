"""Refuses a request with fields that this server doesn't know, since ignoring one could give a wrong result."""

from collections.abc import Iterable, Mapping
from typing import Any

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from restride.remote.protocol.features import too_old

# These are data that other programs and later versions write, and that the server passes on.
_OPEN_MESSAGES = {"restride.v1.DeviceOption", "restride.v1.Manifest"}


def check_own_fields(message: Message) -> None:
    """Looks no deeper than the message itself."""
    if len(unknown := UnknownFieldSet(message)):
        field = f"field {unknown[0].field_number} of {message.DESCRIPTOR.full_name}"
        raise too_old("the server", f"it does not know {field}")


def check_all_fields(message: Message) -> None:
    if message.DESCRIPTOR.full_name in _OPEN_MESSAGES or not _has_unknown_fields(message):
        return
    check_own_fields(message)
    for field, value in message.ListFields():
        for inner in _as_many(value) if field.message_type else ():
            if isinstance(inner, Message):
                check_all_fields(inner)


def _has_unknown_fields(message: Message) -> bool:
    """At any depth. The protobuf runtime finds this out far faster than a walk in Python."""
    known = type(message)()
    known.CopyFrom(message)
    known.DiscardUnknownFields()
    return bool(known.ByteSize() != message.ByteSize())


def _as_many(value: Any) -> Iterable[object]:
    if isinstance(value, Message):
        return [value]
    return value.values() if isinstance(value, Mapping) else value
