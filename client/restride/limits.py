"""The stated limits. All lie well above real use."""

from collections.abc import Sequence
from typing import NamedTuple

from restride.errors import InputError
from restride.reasons import Reason


class Limit(NamedTuple):
    name: str
    most: int
    counts: str

    def check(self, found: int) -> None:
        if found > self.most:
            raise InputError(Reason.LIMIT_EXCEEDED, f"found {found} {self.counts}, but the limit is {self.most}.")


RANK = Limit("rank", 32, "axes")
TENSORS = Limit("tensors", 1_000_000, "tensors")
NAME_LENGTH = Limit("name_length", 4096, "characters in a name")
LAYOUT_LENGTH = Limit("layout_length", 128, "characters in a layout")
DEVICE_LENGTH = Limit("device_length", 512, "characters in a device")
RAGGED_PIECES = Limit("ragged_pieces", 1024, "pieces at the ragged edges of one layout change")
TENSOR_PIECES = Limit("tensor_pieces", 65_536, "strided pieces between two tensors")
MAP_PIECES = Limit("map_pieces", 1_000_000, "strided pieces in a model, beyond 16 for each tensor")
BUFFER_BYTES = Limit("buffer_bytes", 1 << 48, "bytes in one buffer")
ALIGNMENT_BYTES = Limit("alignment_bytes", 1 << 30, "bytes of alignment")
HEADER_BYTES = Limit("header_bytes", 100_000_000, "bytes in a header")
RULES = Limit("rules", 10_000, "rules in a recipe")
GRAPH_NODES = Limit("graph_nodes", 1_000_000, "nodes in a graph")
GRAPH_DEPTH = Limit("graph_depth", 16, "levels of nested subgraphs")
MODEL_BYTES = Limit("model_bytes", 4 << 40, "bytes in a published model or one of its forms")
METADATA_BYTES = Limit("metadata_bytes", 64 << 10, "bytes of JSON in a version's metadata")

ALL = tuple(value for value in list(globals().values()) if isinstance(value, Limit))


def checked_count(shape: Sequence[int], width_bytes: int) -> int:
    """The number of elements, if an array can have this shape."""
    RANK.check(len(shape))
    count = 1
    for size in shape:
        if size < 0:
            raise InputError(Reason.INVALID_SHAPE, f"the shape {tuple(shape)} has a negative size.")
        count *= size or 1
    BUFFER_BYTES.check(count * width_bytes)
    return 0 if 0 in shape else count
