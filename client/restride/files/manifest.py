"""A manifest as the JSON text that a prepared file holds, and the digest that guards it."""

import json
import zlib
from typing import Any

import xxhash
from google.protobuf import json_format
from google.protobuf.message import DecodeError

from restride.errors import InputError, shown
from restride.pack import check_format_version
from restride.v1.pack_pb2 import Manifest, ManifestEntry
from restride.v1.tensor_pb2 import DataType, Quantization

_MOST_INFLATED_BYTES = 1 << 30
_DTYPE_NAMES = {code: name for name, code in DataType.items()}


def to_fields(manifest: Manifest) -> dict[str, Any]:
    """The manifest in protobuf's JSON mapping, with the fields' own names, and the same for equal manifests."""
    head = Manifest(**{field.name: value for field, value in manifest.ListFields() if field.name != "tensors"})
    fields = json_format.MessageToDict(head, preserving_proto_field_name=True)
    fields["alignment_bytes"] = manifest.alignment_bytes
    fields["buckets"] = [{"dtype": _DTYPE_NAMES[b.dtype], "size_bytes": b.size_bytes} for b in manifest.buckets]
    if manifest.file.metadata:
        fields["file"]["metadata"] = dict(sorted(manifest.file.metadata.items()))
    fields["tensors"] = [_entry_fields(entry) for entry in manifest.tensors]
    return fields


def to_text(manifest: Manifest) -> str:
    return json.dumps(to_fields(manifest), ensure_ascii=False, separators=(",", ":"))


def to_compressed_text(manifest: Manifest) -> str:
    """For a manifest whose plain text would not fit in a header."""
    wrapper = Manifest(format_version=manifest.format_version)
    wrapper.file.compressed_manifest = zlib.compress(manifest.SerializeToString(deterministic=True))
    return json_format.MessageToJson(wrapper, preserving_proto_field_name=True, indent=None)


def from_text(text: str) -> Manifest:
    """Reads a manifest, and refuses one that is newer than this reader or that was altered."""
    try:
        manifest = _parse(json.loads(text))
    except InputError:
        raise
    except (ValueError, TypeError, AttributeError, RecursionError, json_format.Error, DecodeError, zlib.error) as error:
        raise InputError("DAMAGED_MANIFEST", f"the manifest is damaged: {shown(error)}") from None
    if manifest.file.digest != digest(manifest):
        raise InputError("DAMAGED_MANIFEST", "the manifest is damaged: it does not match its own digest.")
    return manifest


def digest(manifest: Manifest) -> str:
    """Covers the values of format version 1, not their spelling, so that it holds when later fields are added."""
    file = manifest.file
    values = [
        manifest.format_version,
        manifest.device_option.hex() if manifest.HasField("device_option") else None,
        manifest.alignment_bytes,
        manifest.preset,
        [[bucket.dtype, bucket.size_bytes] for bucket in manifest.buckets],
        [_entry_values(entry) for entry in manifest.tensors],
        file.format,
        *map(xxhash.xxh3_64_hexdigest, (file.source_header.encode(), file.config_json.encode(), file.graph)),
        sorted(file.metadata.items()),
        file.left_out[:],
    ]
    return xxhash.xxh3_64_hexdigest(json.dumps(values, separators=(",", ":")).encode())


def _entry_values(entry: ManifestEntry) -> list[object]:
    source, change = entry.source, entry.transform
    return [
        entry.name,
        entry.source_name if entry.HasField("source_name") else None,
        [source.dtype, source.shape[:], source.layout, sorted(source.sizes.items()), source.packed_bits],
        _quantization_values(source.quantization) if source.HasField("quantization") else None,
        entry.shape[:],
        [change.source_layout, change.target_layout, sorted(change.sizes.items()), change.flip[:]]
        if entry.HasField("transform")
        else None,
        _quantization_values(entry.quantization) if entry.HasField("quantization") else None,
        entry.role,
        entry.reason,
        entry.bucket,
        entry.offset_bytes,
        entry.size_bytes,
        entry.tied_to if entry.HasField("tied_to") else None,
        entry.digest,
    ]


def _quantization_values(quantization: Quantization) -> list[object]:
    axis_index = quantization.axis_index if quantization.HasField("axis_index") else None
    return [[scale.hex() for scale in quantization.scale], quantization.zero_point[:], quantization.axis, axis_index]


# json_format takes ten times as long as a message's own constructor, which would make it most of the cost of `load`.
# So entries are written in a form that both accept: the fields' own names, and integers as numbers.


def _entry_fields(message: Any) -> dict[str, Any]:
    if isinstance(message, Quantization):
        return json_format.MessageToDict(message, preserving_proto_field_name=True)
    fields = {}
    for field, value in message.ListFields():
        if field.name == "dtype":
            value = _DTYPE_NAMES[value]
        elif field.name == "sizes":
            value = dict(sorted(value.items()))
        elif field.message_type:
            value = _entry_fields(value)
        elif not isinstance(value, str | int):
            value = value[:]
        fields[field.name] = value
    return fields


def _parse_entry(fields: dict[str, Any]) -> ManifestEntry:
    try:
        return ManifestEntry(**fields)
    except (TypeError, ValueError):
        return json_format.ParseDict(fields, ManifestEntry(), ignore_unknown_fields=True)


def _parse(fields: dict[str, Any]) -> Manifest:
    # A newer version may have changed anything else.
    check_format_version(int(fields.get("format_version", fields.get("formatVersion", 0))))
    entries = fields.pop("tensors", [])
    manifest = json_format.ParseDict(fields, Manifest(), ignore_unknown_fields=True)
    if compressed := manifest.file.compressed_manifest:
        return Manifest.FromString(zlib.decompressobj().decompress(compressed, _MOST_INFLATED_BYTES))
    manifest.tensors.extend(map(_parse_entry, entries))
    return manifest
