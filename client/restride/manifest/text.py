"""A manifest as the JSON text that a prepared file holds, and the digest that guards it."""

import base64
import json
import zlib
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import xxhash
from google.protobuf import json_format
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError

from restride.bulk import pausing_gc
from restride.errors import InputError, sanitize
from restride.manifest.entries import check_format_version
from restride.manifest.marks import FINGERPRINT_KEY
from restride.reasons import Reason
from restride.v1.device_pb2 import DeviceOption
from restride.v1.graph_pb2 import Graph
from restride.v1.pack_pb2 import Manifest
from restride.v1.recipe_pb2 import Transform
from restride.v1.tensor_pb2 import Tensor

BLANK_DIGEST = "0" * 16

_MOST_INFLATED_BYTES = 1 << 30
# zlib alone would let a few kilobytes stand for millions of entries.
_MOST_INFLATION = 32
_HASHED_CHARACTERS = 1 << 16
_SHARED_BYTES = 256


def to_fields(message: Any) -> dict[str, Any]:
    """Protobuf's JSON mapping, in the one spelling that equal messages share.

    json_format takes ten times as long as a message's own constructor. So this spelling is one that both accept: the
    fields' own names, and integers as numbers. Parts of the result may be shared, so don't change it.
    """
    if _has_floats(message.DESCRIPTOR):  # They may be no JSON numbers.
        return dict(sorted(json_format.MessageToDict(message, preserving_proto_field_name=True).items()))
    fields = {}
    for field, value in message.ListFields():
        name, encode = _encoder(field)
        fields[name] = encode(value) if encode else value
    return fields


def _shared_fields(message: Any) -> dict[str, Any]:
    """Alike layers repeat their small messages, such as a source's description."""
    kind: Any = type(message)
    if kind in (Tensor, Transform) and len(serialized := message.SerializeToString()) <= _SHARED_BYTES:
        return _parsed_fields(kind, serialized)
    return to_fields(message)


@lru_cache(256)
def _parsed_fields(kind: Any, serialized: bytes) -> dict[str, Any]:
    return to_fields(kind.FromString(serialized))


@cache
def _has_floats(descriptor: Any) -> bool:
    return any(field.type in (FieldDescriptor.TYPE_DOUBLE, FieldDescriptor.TYPE_FLOAT) for field in descriptor.fields)


@cache
def _encoder(field: Any) -> tuple[str, Callable[[Any], Any] | None]:
    """A field's name, and what makes JSON of its value, unless it is JSON already."""
    one: Callable[[Any], Any] | None = None
    if _is_map(field):
        return field.name, lambda value: dict(sorted(value.items()))
    if field.message_type:
        one = to_fields if _is_repeated(field) else _shared_fields
    elif field.enum_type:
        names = {number: value.name for number, value in field.enum_type.values_by_number.items()}
        one = lambda number: names.get(number, number)  # noqa: E731
    elif field.type == FieldDescriptor.TYPE_BYTES:
        one = lambda data: base64.b64encode(data).decode()  # noqa: E731
    if not _is_repeated(field):
        return field.name, one
    return field.name, lambda values: list(map(one, values)) if one else values[:]


def _is_map(field: Any) -> bool:
    return bool(field.message_type and field.message_type.GetOptions().map_entry)


def _is_repeated(field: Any) -> bool:
    return isinstance(field.default_value, list)


@pausing_gc()
def to_text(manifest: Manifest) -> str:
    return json.dumps(to_fields(manifest), ensure_ascii=False, check_circular=False, separators=(",", ":"))


def seal(manifest: Manifest, draft: str = "") -> str:
    """Sets the manifest's own digest, which is that of its text with zeros in its place, and returns its text.

    `draft` is its text from when the digests, and perhaps a shard's fingerprint, were blank. Filling those in is much
    quicker than writing the text again.
    """
    manifest.file.digest, blank = BLANK_DIGEST, f'"digest":"{BLANK_DIGEST}"'
    first, *pieces = draft.split(blank, len(manifest.tensors)) if draft else [to_text(manifest)]
    text = first + "".join(
        f'"digest":"{entry.digest}"{rest}' for entry, rest in zip(manifest.tensors, pieces, strict=False)
    )
    if fingerprint := manifest.file.metadata.get(FINGERPRINT_KEY):
        text = text.replace(f'"{FINGERPRINT_KEY}":"{BLANK_DIGEST}"', f'"{FINGERPRINT_KEY}":"{fingerprint}"', 1)
    manifest.file.digest = xxhash.xxh3_64_hexdigest(text.encode())
    # Only the names of a folder's files follow it, and their digests are never blank.
    return f'"digest":"{manifest.file.digest}"'.join(text.rsplit(blank, 1))


def to_compressed_text(manifest: Manifest) -> str:
    """For a manifest whose plain text would not fit in a header."""
    wrapper = Manifest(format_version=manifest.format_version)
    serialized = manifest.SerializeToString(deterministic=True)
    wrapper.file.compressed_manifest = zlib.compress(serialized).ljust(len(serialized) // _MOST_INFLATION + 1, b"\0")
    return to_text(wrapper)


@pausing_gc()
def from_text(text: str) -> Manifest:
    """Reads a manifest, and refuses one that is newer than this reader or that was altered."""
    manifest = parse_unsealed(text)
    # As it was written, with any fields that a later Restride added, or else as it would be written now.
    if not is_sealed(text, manifest.file.digest) and not is_sealed(to_text(manifest), manifest.file.digest):
        raise damaged("it does not match its own digest.")
    return manifest


def parse_unsealed(text: str) -> Manifest:
    """As `from_text`, without the check of its digest."""
    try:
        manifest = _parse(text)
        DeviceOption.FromString(manifest.device_option)
    except InputError:
        raise
    except DecodeError:
        raise damaged("its device_option does not parse.") from None
    except (ValueError, TypeError, AttributeError, ArithmeticError, RecursionError, json_format.Error) as error:
        raise damaged(sanitize(error)) from None
    return manifest


def graph_of(manifest: Manifest) -> Graph | None:
    try:
        return Graph.FromString(manifest.file.graph) if manifest.file.graph else None
    except DecodeError:
        raise damaged("its graph does not parse.") from None


def damaged(cause: str, subject: str = "manifest") -> InputError:
    return InputError(Reason.DAMAGED_MANIFEST, f"the {subject} is damaged: {cause}", "DATA_LOSS")


def is_sealed(text: str, digest: str) -> bool:
    if len(digest) != len(BLANK_DIGEST):
        return False
    at, hashed = text.rfind(digest), xxhash.xxh3_64()
    # In pieces, so that a text of many megabytes is not copied to fresh memory.
    for begin in range(0, max(at, 0), _HASHED_CHARACTERS):
        hashed.update(text[begin : min(begin + _HASHED_CHARACTERS, at)].encode())
    hashed.update(BLANK_DIGEST.encode())
    for begin in range(at + len(digest), len(text), _HASHED_CHARACTERS):
        hashed.update(text[begin : begin + _HASHED_CHARACTERS].encode())
    return at >= 0 and hashed.hexdigest() == digest


def _parse(text: str) -> Manifest:
    fields = json.loads(text)
    # A newer version may have changed anything else.
    check_format_version(int(fields.get("format_version", fields.get("formatVersion", 0))))
    try:
        manifest = Manifest(**_decoded(fields, Manifest.DESCRIPTOR))
    except InputError:
        raise
    except (TypeError, ValueError):
        manifest = json_format.ParseDict(json.loads(text), Manifest(), ignore_unknown_fields=True)
    if not (compressed := manifest.file.compressed_manifest):
        return manifest
    most_bytes, inflater = min(_MOST_INFLATION * len(compressed), _MOST_INFLATED_BYTES), zlib.decompressobj()
    try:
        serialized = inflater.decompress(compressed, most_bytes)
        if not inflater.eof:
            raise damaged(f"its compressed form does not end within {most_bytes} bytes.")
        return Manifest.FromString(serialized)
    except (DecodeError, zlib.error) as error:
        raise damaged(sanitize(error)) from None


def _decoded(fields: dict[str, Any], descriptor: Any) -> dict[str, Any]:
    """The fields as a message's constructor takes them, which is with bytes in place of base64. It works in place."""
    for field in _fields_with_bytes(descriptor):
        if (value := fields.get(field.name)) is None:
            continue
        if not field.message_type:
            fields[field.name] = _from_base64(field.name, value)
        else:
            for message in value if isinstance(value, list) else [value]:
                _decoded(message, field.message_type)
    return fields


def _from_base64(name: str, text: str) -> bytes:
    """Protobuf allows either alphabet, with or without padding. A stray character, which decoders skip, is damage."""
    digits = text.replace("-", "+").replace("_", "/").rstrip("=")
    data = base64.b64decode(digits + "==")
    if base64.b64encode(data).decode().rstrip("=") != digits:
        raise damaged(f"its {name} is not valid base64.")
    return data


@cache
def _fields_with_bytes(descriptor: Any) -> list[Any]:
    return [
        field
        for field in descriptor.fields
        if field.type == FieldDescriptor.TYPE_BYTES or (field.message_type and _fields_with_bytes(field.message_type))
    ]
