"""A server as the engine of a conversion: each batch is one call of ApplyMap, Encode or Decode."""

import sys
from collections.abc import Sequence

import numpy as np

from restride.cancellation import Cancellation
from restride.manifest.entries import PartWriter
from restride.mapping.interfaces import DecodeCall, EncodeCall
from restride.mapping.tensor_map import TensorMap
from restride.remote.protocol.operations import APPLY_MAP, GET_SERVER_INFO
from restride.remote.transport import codecs
from restride.remote.transport.interface import Session
from restride.tensors import views
from restride.tensors.dtypes import Array
from restride.v1.map_pb2 import ApplyMapRequest
from restride.v1.service_pb2 import GetServerInfoRequest

CALLS_PER_BUDGET = 4
"""A call takes this share of a server's budget, which leaves room for other calls."""


class RemoteEngine:
    is_local = False
    # Each replica needs work of its own.
    concurrency = 8

    def __init__(self, session: Session) -> None:
        self._transport = session.transport
        info, _ = session.invoke(GET_SERVER_INFO, GetServerInfoRequest())
        self.call_bytes = info.memory_limit_bytes // CALLS_PER_BUDGET or sys.maxsize

    def allocate(self, size_bytes: int, alignment_bytes: int = 64) -> Array:
        room = self._transport.allocate(size_bytes + (alignment_bytes if alignment_bytes > 64 else 0))
        return views.aligned(room, size_bytes, alignment_bytes)

    def apply(
        self, tensor_map: TensorMap, sources: Sequence[Array], buffers: Sequence[Array | None], stop: Cancellation
    ) -> Sequence[Array]:
        request = ApplyMapRequest(overflow=tensor_map.overflow)
        arrays = [array if self._transport.can_carry(array) else views.compacted(array) for array in sources]
        for array, source in zip(arrays, tensor_map.inputs, strict=True):
            views.describe(array, request.sources.add(), source.spec.dtype)
        writer = PartWriter(request.regions)
        for name, spec, parts in tensor_map.outputs:
            result = request.results.add(name=name, tensor={"dtype": spec.dtype.code, "shape": [spec.length]})
            writer.write(parts, result.parts)
        results = [
            np.empty(output.spec.size_bytes, np.uint8) if buffer is None else buffer
            for output, buffer in zip(tensor_map.outputs, buffers, strict=True)
        ]
        Session(self._transport, stop).invoke(APPLY_MAP, request, arrays, results)
        return results

    def encode(self, calls: Sequence[EncodeCall], stop: Cancellation) -> None:
        codecs.encode(Session(self._transport, stop), calls, self.call_bytes)

    def decode(self, calls: Sequence[DecodeCall], stop: Cancellation) -> None:
        codecs.decode(Session(self._transport, stop), calls, self.call_bytes)
