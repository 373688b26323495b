"""What the fields of a manifest mean. It must be of the newest version."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from restride.errors import InputError
from restride.mapping.boxes import Box, Boxes
from restride.mapping.invert import not_reversible
from restride.mapping.tensor_map import Part
from restride.mapping.validate import Loss, LossKind, inconsistent
from restride.reasons import Reason
from restride.tensors.ties import Ties, ties_of
from restride.v1 import map_pb2
from restride.v1.pack_pb2 import Manifest, ManifestEntry

FORMAT_VERSION = 3
"""The newest version. It is written only if values were computed or copied, since 0.2 would restore those wrongly."""
MOVES_VERSION = 2
"""That of a manifest whose parts say everything. Version 1 is upgraded to it as it is read."""

LOSS_KINDS: dict[LossKind, Any] = {kind: map_pb2.LossKind.Value(f"LOSS_KIND_{kind.name}") for kind in LossKind}


def check_format_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise InputError(
            Reason.NEWER_FORMAT,
            f"the manifest has format version {version}, and this Restride reads up to {FORMAT_VERSION}. Upgrade it.",
        )


def sources_of(entry: ManifestEntry) -> list[int]:
    """The indices of the tensors that it was made of."""
    return list(dict.fromkeys(part.source for part in entry.parts if part.HasField("source")))


def unencoded(manifest: Manifest) -> Sequence[ManifestEntry]:
    """The entries, with each encoded weight in place of the tensors that hold it."""
    if not manifest.encodings:
        return manifest.tensors
    weights = {encoding.tensors[0]: encoding.weight for encoding in manifest.encodings}
    others = {index for encoding in manifest.encodings for index in encoding.tensors[1:]}
    return [weights.get(index, entry) for index, entry in enumerate(manifest.tensors) if index not in others]


def note_computed(manifest: Manifest, names: Iterable[str]) -> None:
    """Records that the values of these sources are not in the result."""
    kind, distinct = LOSS_KINDS[LossKind.COMPUTED], dict.fromkeys(names)
    noted = {loss.source for loss in manifest.losses if loss.kind == kind} if distinct else set()
    for name in distinct:
        if name not in noted:
            manifest.losses.add(kind=kind, source=name)
            manifest.format_version = FORMAT_VERSION


def check_nothing_computed(manifest: Manifest) -> None:
    """Refuses a manifest whose parts alone would give other values than its sources had."""
    if lost := [loss for loss in stored_losses(manifest) if loss.kind == LossKind.COMPUTED]:
        if manifest.encodings:
            raise not_reversible(lost, "For the values that the quantized weights stand for, use dequantize.")
        if any(source.decoded_from or source.is_merged or source.is_applied for source in manifest.sources):
            raise not_reversible(lost, "Use the original model.")
        raise not_reversible(lost)


def stored_ties(manifest: Manifest) -> Ties:
    return ties_of(map(_tie_key, manifest.tensors))


def stored_losses(manifest: Manifest) -> list[Loss]:
    kinds = {number: kind for kind, number in LOSS_KINDS.items()}
    return [Loss(kinds[loss.kind], loss.source) for loss in manifest.losses if loss.kind in kinds]


def describe_only_source(manifest: Manifest, entry: ManifestEntry, index: int) -> None:
    """Repeats in an entry the one source that it is made of, so that a reader need not follow its parts."""
    source = manifest.sources[index]
    entry.source.CopyFrom(source.tensor)
    if source.name != entry.name:
        entry.source_name = source.name


def _tie_key(entry: ManifestEntry) -> Hashable:
    return entry.tied_to if entry.HasField("tied_to") else entry.name, entry.bucket, entry.offset_bytes, *entry.shape[:]


class PartWriter:
    def __init__(self, regions: Any) -> None:
        """`regions` is the repeated field that the parts will refer to."""
        self._regions = regions
        self._indices: dict[Boxes, int] = {}

    def write(self, parts: Iterable[Part], into: Any) -> None:
        for source, boxes in parts:
            region = self._indices.setdefault(boxes, len(self._indices))
            if region == len(self._regions):
                self._regions.add(boxes=[box._asdict() for box in boxes])
            if isinstance(source, bytes):
                into.add(constant=source, region=region)
            else:
                into.add(source=source, region=region)


def read_regions(regions: Iterable[map_pb2.Region]) -> list[Boxes]:
    return [
        tuple(
            Box(tuple(box.shape), box.source_offset, tuple(box.source_strides), box.offset, tuple(box.strides))
            for box in region.boxes
        )
        for region in regions
    ]


def read_parts(parts: Iterable[map_pb2.Part], regions: Sequence[Boxes]) -> tuple[Part, ...]:
    read = []
    for part in parts:
        origin = part.WhichOneof("origin")
        if origin is None or not 0 <= part.region < len(regions):
            raise inconsistent(f"a part needs a source or a constant, and one of the {len(regions)} regions")
        read.append(Part(getattr(part, origin), regions[part.region]))
    return tuple(read)
