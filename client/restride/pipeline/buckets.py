"""The buckets of a pack, as the sink of `pack` and as the readers of `split`."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from restride.manifest.read import StoredMap
from restride.mapping.interfaces import Conversion
from restride.mapping.invert import invert
from restride.mapping.tensor_map import TensorMap
from restride.mapping.windows import from_arrays
from restride.pipeline.sinks import BytesSink
from restride.tensors.dtypes import Array
from restride.tensors.spec import Shape, TensorSpec
from restride.tensors.ties import Ties, untied
from restride.v1.pack_pb2 import Manifest


class Buckets:
    """Where a sound manifest puts its tensors. It is shared between calls, so nothing may change it."""

    def __init__(self, manifest: Manifest, stored: StoredMap) -> None:
        self.manifest, self.stored = manifest, stored
        self.places = [(entry.bucket, entry.offset_bytes) for entry in manifest.tensors]
        self.order = sorted(untied(stored.ties), key=self.places.__getitem__)

    @cached_property
    def _gaps(self) -> list[tuple[int, slice]]:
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

    @cached_property
    def ties_of_sources(self) -> Ties:
        return self._inverse.ties()

    @cached_property
    def source_specs(self) -> dict[str, TensorSpec]:
        """Of what `split` gives, by name."""
        return {output.name: output.spec.addressable() for output in self._inverse.outputs}

    @cached_property
    def has_layouts(self) -> bool:
        return bool(self.manifest.preset) or any(entry.layout for entry in self.manifest.tensors)

    @cached_property
    def tied_names(self) -> list[str]:
        """Each source's `tied_to`, as a request has it."""
        inputs = self.stored.tensor_map.inputs
        return ["" if source.tied_to is None else inputs[source.tied_to].name for source in inputs]

    @cached_property
    def _views(self) -> list[tuple[Shape, np.dtype[Any], int, int]]:
        specs = (source.spec.addressable() for source in self._inverse.inputs)
        return [(spec.shape, spec.dtype.carrier, *place) for spec, place in zip(specs, self.places, strict=True)]

    def undoing(self, buckets: Sequence[Array]) -> Conversion:
        """From the bytes of the buckets back to the tensors that were packed."""

        arrays = [np.ndarray(shape, carrier, buckets[at], offset) for shape, carrier, at, offset in self._views]
        return from_arrays(self._inverse, arrays)

    def sink(self, buckets: Sequence[Array]) -> BytesSink:
        """Into the bytes of the buckets, whose gaps it fills with zeros at once."""
        for bucket, gap in self._gaps:
            buckets[bucket][gap] = 0
        return BytesSink(self.order, [buckets[at] for at, _ in self.places], [offset for _, offset in self.places])
