"""Has the engine make or undo the layout changes of a manifest, in calls that fit the server's budget."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from restride import dtypes, views
from restride.dtypes import Array
from restride.operations import GET_SERVER_INFO, PACK, SPLIT
from restride.transport.interface import Session
from restride.v1.pack_pb2 import Manifest, ManifestEntry, PackRequest, SplitRequest
from restride.v1.service_pb2 import GetServerInfoRequest
from restride.v1.tensor_pb2 import DataType
from restride.files.manifest import FORMAT_VERSION, source_name
from restride.workflows.batches import cut_batches
from restride.workflows.pieces import change_in_pieces

_ALIGNMENT_BYTES = 64
# A call takes this share of the budget, which leaves room for its temporaries and for other calls.
_CALLS_PER_BUDGET = 4
# About what a tensor's description costs the server.
_DESCRIPTION_BYTES = 1024

_Call = Callable[[Sequence[ManifestEntry], Sequence[Array]], Sequence[Array]]


class Changes:
    """Tensors that have no transform pass through without a call."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def apply(self, entries: Sequence[ManifestEntry], arrays: Sequence[Array]) -> list[Array]:
        """The tensors as a pack holds them."""
        return self._change(entries, arrays, self._pack, undo=False)

    def undo(self, entries: Sequence[ManifestEntry], stored_bytes: Sequence[Array]) -> list[Array]:
        """The tensors as they were given."""
        arrays = [
            data if entry.source.packed_bits else _typed(data, entry, entry.shape)
            for entry, data in zip(entries, stored_bytes, strict=True)
        ]
        return self._change(entries, arrays, self._split, undo=True)

    @cached_property
    def _call_bytes(self) -> int:
        """The most that one call may send and receive."""
        info, _ = self._session.invoke(GET_SERVER_INFO, GetServerInfoRequest())
        return info.memory_limit_bytes // _CALLS_PER_BUDGET or 1 << 62

    def _change(self, entries: Sequence[ManifestEntry], arrays: Sequence[Array], call: _Call, undo: bool) -> list[Array]:
        results = list(arrays)
        changed = [index for index, entry in enumerate(entries) if entry.HasField("transform")]
        if not changed:
            return results
        costs_bytes = [_source_bytes(entries[i]) + entries[i].size_bytes + _DESCRIPTION_BYTES for i in changed]
        for batch in cut_batches(costs_bytes, self._call_bytes):
            indices = [changed[position] for position in batch.indices]
            if batch.size_bytes > self._call_bytes:
                [index] = indices
                results[index] = change_in_pieces(entries[index], arrays[index], call, undo, self._call_bytes)
                continue
            for index, result in zip(indices, call([entries[i] for i in indices], [arrays[i] for i in indices]), strict=True):
                results[index] = result
        return results

    def _pack(self, entries: Sequence[ManifestEntry], arrays: Sequence[Array]) -> Sequence[Array]:
        request = PackRequest(manifest=_batch_manifest(entries))
        if not self._session.transport.in_process:
            arrays = [views.dense(array) for array in arrays]
        end = 0
        for entry, array in zip(request.manifest.tensors, arrays, strict=True):
            entry.bucket, entry.offset_bytes = 0, end + -end % _ALIGNMENT_BYTES
            end = entry.offset_bytes + entry.size_bytes
            tensor = request.tensors.add(name=source_name(entry), tensor=entry.source).tensor
            views.describe(array, tensor)
            tensor.dtype = entry.source.dtype
        request.manifest.buckets.add(dtype=DataType.DATA_TYPE_UINT8, size_bytes=end)
        _, [bucket] = self._session.invoke(PACK, request, arrays)
        return [
            _typed(bucket[entry.offset_bytes :][: entry.size_bytes], entry, entry.shape)
            for entry in request.manifest.tensors
        ]

    def _split(self, entries: Sequence[ManifestEntry], arrays: Sequence[Array]) -> Sequence[Array]:
        """Each tensor is a bucket of its own, so that it is sent from where it lies."""
        request = SplitRequest(manifest=_batch_manifest(entries))
        buckets = [np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in arrays]
        for index, (entry, bucket) in enumerate(zip(request.manifest.tensors, buckets, strict=True)):
            entry.bucket, entry.offset_bytes = index, 0
            request.manifest.buckets.add(dtype=DataType.DATA_TYPE_UINT8, size_bytes=entry.size_bytes)
            views.describe(bucket, request.buckets.add())
        _, outputs = self._session.invoke(SPLIT, request, buckets)
        return [_typed(data, entry, entry.source.shape) for entry, data in zip(entries, outputs, strict=True)]


def _batch_manifest(entries: Sequence[ManifestEntry]) -> Manifest:
    manifest = Manifest(format_version=FORMAT_VERSION, alignment_bytes=_ALIGNMENT_BYTES, tensors=entries)
    for entry in manifest.tensors:
        for field in ("tied_to", "reason", "digest"):
            entry.ClearField(field)
    return manifest


def _source_bytes(entry: ManifestEntry) -> int:
    return dtypes.size_bytes(dtypes.from_code(entry.source.dtype), math.prod(entry.source.shape))


def _typed(data: Array, entry: ManifestEntry, shape: Sequence[int]) -> Array:
    return data.view(dtypes.from_code(entry.source.dtype).numpy).reshape(tuple(shape))
