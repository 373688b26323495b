"""Where a manifest puts each tensor in a safetensors file: in the buckets of a bundle, or one entry per name."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from restride import limits
from restride.bulk import pausing_gc
from restride.errors import InputError
from restride.formats.safetensors.header import LENGTH_BYTES, Entry, entry_for, framed, header_json
from restride.manifest import text as manifest_text
from restride.reasons import Reason
from restride.tensors import dtypes
from restride.tensors.spec import spec_of
from restride.tensors.views import round_up
from restride.v1.pack_pb2 import Manifest, ManifestEntry

FORMATS = ("bundle", "safetensors")
MANIFEST_KEY = "restride"

_WIDEST_ELEMENT_BYTES = max(dtype.width_bytes for dtype in dtypes.ALL)
# Real digests compress less well than blank ones, by less than this for each.
_COMPRESSED_DIGEST_BYTES = 48


@dataclass(frozen=True, slots=True)
class Placement:
    entries: Mapping[str, Entry]
    """What the safetensors header lists."""
    offsets_bytes: Sequence[int]
    """Where each tensor of the manifest starts in the data."""
    data_bytes: int


@dataclass(frozen=True, slots=True)
class Frame:
    """The room for a header, which is set aside before the digests in it are known."""

    placement: Placement
    data_start: int
    draft: str
    """The manifest's text with blank digests. Empty if it has to be compressed."""

    def header(self, manifest: Manifest) -> bytes:
        """All that comes before the data. It seals the manifest."""
        text = manifest_text.seal(manifest, self.draft)
        text = text if self.draft else manifest_text.to_compressed_text(manifest)
        return framed(_header_json(manifest, self.placement, text), self.data_start)


def bucket_name(index: int) -> str:
    return f"bucket.{index}"


def file_alignment_bytes(manifest: Manifest) -> int:
    """What the data, and each bucket in it, starts on a multiple of."""
    return max(manifest.alignment_bytes if manifest.file.format == "bundle" else 0, _WIDEST_ELEMENT_BYTES)


def place(manifest: Manifest) -> Placement:
    if manifest.file.format == "bundle":
        return _place_buckets(manifest)
    return placed(manifest, named_entries(manifest.tensors))


@pausing_gc()
def frame(manifest: Manifest) -> Frame:
    """Lays out the file, and blanks the manifest's digests."""
    manifest.file.digest = manifest_text.BLANK_DIGEST
    for entry in manifest.tensors:
        entry.digest = manifest_text.BLANK_DIGEST
    placement = place(manifest)
    alignment_bytes = file_alignment_bytes(manifest)
    for compressed in (False, True):
        text = manifest_text.to_compressed_text(manifest) if compressed else manifest_text.to_text(manifest)
        size_bytes = len(_header_json(manifest, placement, text))
        if compressed:
            size_bytes += _COMPRESSED_DIGEST_BYTES * (len(manifest.tensors) + 1)
        data_start = round_up(LENGTH_BYTES + size_bytes, alignment_bytes)
        if data_start - LENGTH_BYTES <= limits.HEADER_BYTES.most:
            return Frame(placement, data_start, "" if compressed else text)
    raise InputError(
        Reason.LIMIT_EXCEEDED,
        f"{len(manifest.tensors)} tensors at an alignment of {alignment_bytes} need a header of {data_start} bytes, "
        f"but safetensors allows {limits.HEADER_BYTES.most}.",
    )


def _header_json(manifest: Manifest, placement: Placement, text: str) -> bytes:
    metadata = {**dict(sorted(manifest.file.metadata.items())), MANIFEST_KEY: text}
    return header_json(placement.entries, metadata)


def _place_buckets(manifest: Manifest) -> Placement:
    alignment_bytes = file_alignment_bytes(manifest)
    buckets, end = [], 0
    for bucket in manifest.buckets:
        buckets.append(entry_for(dtypes.UINT8, (round_up(bucket.size_bytes, alignment_bytes),), end))
        end = buckets[-1].end
    return placed(manifest, {bucket_name(index): bucket for index, bucket in enumerate(buckets)})


def named_entries(tensors: Iterable[ManifestEntry]) -> dict[str, Entry]:
    """One entry per name. Widest elements first, which aligns every element with no gap."""
    specs = [(entry.name, spec_of(entry)) for entry in tensors]
    entries, end = {}, 0
    for name, spec in sorted(specs, key=lambda item: -item[1].dtype.width_bytes):
        entries[name] = own = entry_for(spec.dtype, spec.shape, end)
        end = own.end
    return entries


def placed(manifest: Manifest, entries: Mapping[str, Entry]) -> Placement:
    if manifest.file.format == "bundle":
        starts = [entries[bucket_name(index)].begin for index in range(len(entries))]
        offsets_bytes = [starts[entry.bucket] + entry.offset_bytes for entry in manifest.tensors]
    else:
        offsets_bytes = [entries[entry.name].begin for entry in manifest.tensors]
    return Placement(entries, offsets_bytes, max((entry.end for entry in entries.values()), default=0))
