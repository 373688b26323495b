"""The buckets of a pack, as the sink of `pack` and as the readers of `split`."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from restride.manifest.read import StoredMap
from restride.mapping.interfaces import Conversion
from restride.mapping.invert import invert
from restride.mapping.tensor_map import TensorMap
from restride.mapping.windows import ArrayReader
from restride.tensors.dtypes import Array
from restride.tensors.ties import untied
from restride.v1.pack_pb2 import Manifest


class Buckets:
    """Where a sound manifest puts its tensors. It is shared between calls, so nothing may change it."""

    def __init__(self, manifest: Manifest, stored: StoredMap) -> None:
        self.manifest, self.stored = manifest, stored
        self.places = [(entry.bucket, entry.offset_bytes) for entry in manifest.tensors]
        self.order = sorted(untied(stored.ties), key=self.places.__getitem__)

    @cached_property
    def gaps(self) -> list[tuple[int, slice]]:
        """The bytes of each bucket that no tensor has."""
        gaps, ends = [], [0] * len(self.manifest.buckets)
        for index in self.order:
            (bucket, begin), size_bytes = self.places[index], self.stored.tensor_map.outputs[index].spec.size_bytes
            gaps.append((bucket, slice(ends[bucket], begin)))
            ends[bucket] = max(ends[bucket], begin + size_bytes)
        gaps += [(at, slice(ends[at], bucket.size_bytes)) for at, bucket in enumerate(self.manifest.buckets)]
        return [(bucket, gap) for bucket, gap in gaps if gap.start < gap.stop]

    @cached_property
    def buckets_of_sources(self) -> list[tuple[int, int]]:
        """The index of a packed tensor with that of each bucket that it went to."""
        outputs = zip(self.stored.tensor_map.outputs, self.places, strict=True)
        return [(source, bucket) for output, (bucket, _) in outputs for source in output.sources]

    @cached_property
    def _inverse(self) -> TensorMap:
        return invert(*self.stored)

    def undoing(self, buckets: Sequence[Array]) -> Conversion:
        """From the bytes of the buckets back to the tensors that were packed."""

        def reader(index: int) -> ArrayReader:
            (bucket, offset_bytes), spec = self.places[index], self._inverse.inputs[index].spec.addressable()
            return ArrayReader(np.ndarray(spec.shape, spec.dtype.carrier, buckets[bucket], offset_bytes))

        return Conversion(self._inverse, reader)


class BucketSink:
    """Has every output made in its place in the bytes of the buckets, and fills the gaps with zeros."""

    def __init__(self, layout: Buckets, buckets: Sequence[Array]) -> None:
        self.order, self._places, self._buckets = layout.order, layout.places, buckets
        for bucket, gap in layout.gaps:
            buckets[bucket][gap] = 0

    def buffer(self, index: int, offset_bytes: int, size_bytes: int) -> Array:
        bucket, begin = self._places[index]
        return self._buckets[bucket][begin + offset_bytes : begin + offset_bytes + size_bytes]

    def write(self, index: int, offset_bytes: int, data: Array) -> None:
        self.buffer(index, offset_bytes, len(data))[:] = data
