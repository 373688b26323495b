"""A server as the engine of a conversion: each batch is one call of ApplyMap, Encode or Decode.

Small calls of the codecs go together, and a large one goes as bands of rows.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from restride.cancellation import Cancellation
from restride.manifest.entries import PartWriter
from restride.mapping.interfaces import DecodeCall, EncodeCall
from restride.mapping.tensor_map import TensorMap
from restride.remote.protocol.operations import APPLY_MAP, DECODE, DECODING_INPUTS, ENCODE, GET_SERVER_INFO
from restride.remote.transport.interface import Session
from restride.tensors import dtypes, views
from restride.tensors.dtypes import Array, DType
from restride.v1.codec_pb2 import DecodeRequest, EncodeRequest
from restride.v1.map_pb2 import ApplyMapRequest
from restride.v1.service_pb2 import GetServerInfoRequest
from restride.v1.tensor_pb2 import Tensor
from restride.values.table import format_named

CALLS_PER_BUDGET = 4
"""A call takes this share of a server's budget, which leaves room for other calls."""

# About what a server takes for each call besides its data.
_OVERHEAD_BYTES = 16 << 10
_ZEROS, _GROUPS = dtypes.from_name("int16"), dtypes.from_name("int32")

_Call = TypeVar("_Call", EncodeCall, DecodeCall)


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
        bands = (band for call in calls if call.values.size for band in _encoding_bands(call, self.call_bytes))
        for batch in _batches(bands, _encoding_bytes, self.call_bytes):
            request = EncodeRequest()
            inputs = [
                _described(call.values, call.dtype, request.calls.add(name=call.name, format=call.format).values)
                for call in batch
            ]
            Session(self._transport, stop).invoke(
                ENCODE, request, inputs, [result for call in batch for result in call.results]
            )

    def decode(self, calls: Sequence[DecodeCall], stop: Cancellation) -> None:
        bands = (
            band for call in calls if call.result.size for band in _decoding_bands(_trimmed(call), self.call_bytes)
        )
        for batch in _batches(bands, _decoding_bytes, self.call_bytes):
            request, inputs = DecodeRequest(), []
            for call in batch:
                message = request.calls.add(
                    name=call.name,
                    element=call.element,
                    bits=call.bits,
                    result={"dtype": call.dtype.code, "shape": call.result.shape},
                    block_rows=call.block[0],
                    block_columns=call.block[1],
                    factor=call.factor,
                    zero=call.zero,
                )
                types = dtypes.UINT8, call.scale_dtype, _ZEROS, call.scale_dtype, _GROUPS
                for field, dtype in zip(DECODING_INPUTS, types, strict=True):
                    if (array := getattr(call, field)) is not None and dtype:
                        inputs.append(_described(array, dtype, getattr(message, field)))
            results = [
                call.result if call.result.flags.c_contiguous else np.empty_like(call.result, order="C")
                for call in batch
            ]
            Session(self._transport, stop).invoke(DECODE, request, inputs, results)
            for call, result in zip(batch, results, strict=True):
                if result is not call.result:
                    call.result[:] = result


def _described(array: Array, dtype: DType, message: Tensor) -> Array:
    dense = np.ascontiguousarray(array).view(dtype.carrier)
    views.describe(dense, message, dtype)
    return dense


def _encoding_bytes(call: EncodeCall) -> int:
    return call.values.nbytes + sum(result.nbytes for result in call.results)


def _decoding_bytes(call: DecodeCall) -> int:
    arrays = call.result, call.codes, call.scales, call.zeros, call.biases, call.groups
    return sum(array.nbytes for array in arrays if array is not None)


def _encoding_bands(call: EncodeCall, call_bytes: int) -> Iterator[EncodeCall]:
    """Cuts a call into bands of rows, each at least one block high."""
    rows, block_rows = len(call.values), format_named(call.format).block[0]
    codes, *grids = map(views.as_bytes, call.results)
    codes, grids = codes.reshape(rows, -1), [grid.reshape(-(-rows // block_rows), -1) for grid in grids]
    block_bytes = block_rows * (call.values[0].nbytes + codes[0].nbytes) + sum(grid[0].nbytes for grid in grids)
    step = max(call_bytes // block_bytes, 1) * block_rows
    for begin in range(0, rows, step):
        band, blocks = slice(begin, begin + step), slice(begin // block_rows, (begin + step) // block_rows)
        yield call._replace(values=call.values[band], results=[codes[band], *(grid[blocks] for grid in grids)])


def _trimmed(call: DecodeCall) -> DecodeCall:
    """The call without the codes and scales that lie beyond the result, which a local engine would pass over."""
    columns = call.result.shape[1]
    size_bytes = -(-columns * call.bits // 8)
    codes = call.codes if call.codes.itemsize == 1 else np.ascontiguousarray(call.codes).view(np.uint8)
    blocks = -(-columns // call.block[1]) if call.groups is None else None
    return _with_grids(call._replace(codes=codes if call.scales is None else codes[:, :size_bytes]), np.s_[:, :blocks])


def _with_grids(call: DecodeCall, index: slice | tuple[slice, slice]) -> DecodeCall:
    scales, zeros, biases = (None if grid is None else grid[index] for grid in (call.scales, call.zeros, call.biases))
    return call._replace(scales=scales, zeros=zeros, biases=biases)


def _decoding_bands(call: DecodeCall, call_bytes: int) -> Iterator[DecodeCall]:
    """Cuts a call into bands. Each is whole blocks or lies within one, since a block may be as high as the matrix."""
    rows, block_rows = len(call.result), call.block[0]

    def band(begin: int, end: int) -> DecodeCall:
        cut = call._replace(codes=call.codes[begin:end], result=call.result[begin:end])
        return _with_grids(cut, slice(begin // block_rows, -(-end // block_rows)))

    shared_bytes = _decoding_bytes(band(0, 0))
    step = max((call_bytes - shared_bytes) // (_decoding_bytes(band(0, 1)) - shared_bytes), 1)
    whole = max(step // block_rows, 1) * block_rows
    for start in range(0, rows, whole):
        end = min(start + whole, rows)
        for begin in range(start, end, step):
            yield band(begin, min(begin + step, end))


def _batches(calls: Iterable[_Call], size_of: Callable[[_Call], int], call_bytes: int) -> Iterator[list[_Call]]:
    batch, batch_bytes = list[_Call](), 0
    for call in calls:
        size_bytes = size_of(call) + _OVERHEAD_BYTES
        if batch and batch_bytes + size_bytes > call_bytes:
            yield batch
            batch, batch_bytes = [], 0
        batch.append(call)
        batch_bytes += size_bytes
    if batch:
        yield batch
