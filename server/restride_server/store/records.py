"""The keys of the store, and the record that makes a version visible. docs/store-format.md specifies both."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import xxhash

from restride.errors import Error, InputError
from restride.reasons import Reason
from restride.remote.protocol.models import NAME

FORMAT_VERSION = 2
VERSIONS, BUNDLES, TAGS, MARKERS, DAMAGED = "versions", "bundles", "tags", "markers", "damaged"

PUBLISH_ID = re.compile(r"[A-Za-z0-9]{1,32}")
RECORD_KEY = re.compile(rf"{VERSIONS}/({NAME.pattern})/([0-9]{{12}})\.json")
UPLOAD_ID = re.compile(r"[0-9a-f]{32}")
OBJECT_NAME = re.compile(rf"({UPLOAD_ID.pattern})(-[0-9a-z]+)?(\.[a-z]+)+")
"""Under a model's folder in `BUNDLES`. Only format 1 has no hyphen, so its writers never take the others for theirs."""

TOMBSTONE_SIZES_BYTES = range(15, 65)
"""A listing tells a deleted version by its record's size. Any other is longer, or has been cut short."""


@dataclass(frozen=True, slots=True)
class Tombstone:
    """What is left of a deleted version. It keeps the number taken, and its publish from being repeated."""

    publish_id: str

    def serialized(self) -> bytes:
        return json.dumps({"deleted": self.publish_id}).encode()


@dataclass(frozen=True, slots=True)
class Record:
    name: str
    publish_id: str
    published_at: str
    upload_id: str
    """Names the version's objects. Each attempt of a publish has its own."""
    size_bytes: int
    """Of the tensors. In format 1, of their bundle."""
    bundle_digest: str
    """The digest of the bundle's manifest, which covers every tensor's."""
    files_digest: str = ""
    """Covers its other files, and the evidence for its roles."""
    targets: dict[str, Any] = field(default_factory=dict)
    """From the name of a device type to a `Recipe`, in protobuf's JSON mapping."""
    index_digest: str = ""
    """Empty in format 1, which has one bundle in place of an index."""
    index_bytes: int = 0
    """Before it was compressed."""
    step: int | None = None
    metadata_json: str = ""

    def serialized(self) -> bytes:
        values = {"format_version": FORMAT_VERSION, **asdict(self)}
        return json.dumps({**values, "digest": _digest(values)}, indent=1).encode() + b"\n"


def record_key(name: str, version: int) -> str:
    return f"{VERSIONS}/{name}/{version:012}.json"


def object_key(name: str, object_name: str) -> str:
    return f"{BUNDLES}/{name}/{object_name}"


def damage_key(name: str) -> str:
    return f"{DAMAGED}/{name}.json"


def parse(name: str, version: int, serialized: bytes) -> Record | Tombstone:
    try:
        values = json.loads(serialized)
        if len(serialized) in TOMBSTONE_SIZES_BYTES:
            return Tombstone(values["deleted"])
        if values["format_version"] > FORMAT_VERSION:
            raise InputError(
                Reason.NEWER_FORMAT,
                f"{name}@{version} has the store's format version {int(values['format_version'])}, and this Restride "
                f"reads up to {FORMAT_VERSION}. Upgrade it.",
            )
        if values.pop("digest") == _digest(values):
            values["name"] = name  # A model's folders may have been copied under another name.
            record = Record(**{own.name: values[own.name] for own in fields(Record) if own.name in values})
            if UPLOAD_ID.fullmatch(record.upload_id):
                return record
    except InputError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        pass
    raise damaged(name, version, f"its record, {record_key(name, version)}, does not match its digest.")


def damaged(name: str, version: int, cause: str, reason: str = Reason.DAMAGED_STORE) -> Error:
    message = f"{name}@{version} is damaged in the store: {cause} Delete this version, and publish the model again."
    return Error(reason, message, "DATA_LOSS")


def _digest(values: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(values, sort_keys=True, separators=(",", ":")).encode())


@contextmanager
def ignoring(*reasons: str) -> Iterator[None]:
    """Suppresses an `Error` whose reason is one of these, or starts with one."""
    try:
        yield
    except Error as error:
        if not error.reason.startswith(reasons):
            raise
