"""The parts of a tensor map as protobuf messages, and back. Boxes that tensors share are listed once, as a region."""

from collections.abc import Iterable, Sequence
from typing import Any

from restride.mapping.boxes import Box, Boxes
from restride.mapping.tensor_map import Part
from restride.mapping.validate import inconsistent
from restride.v1 import map_pb2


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
