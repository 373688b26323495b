"""The one loop from a source, through a tensor map, to a sink: restrict, have the engine apply, and hand on.

Small outputs go in batches and large ones in slabs, so memory stays bounded however large a tensor is.
"""

import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np

from restride.io import readahead
from restride.mapping import windows
from restride.mapping.boxes import Box, run
from restride.mapping.checks import check_inputs
from restride.mapping.conversion import Conversion, Read
from restride.mapping.restrict import restrict, slabs
from restride.mapping.tensor_map import Output, TensorMap
from restride.mapping.windows import Data
from restride.pipeline.applying import apply_map, as_bytes, runs_of
from restride.pipeline.batches import in_order, stoppable
from restride.remote.protocol.operations import GET_SERVER_INFO
from restride.remote.transport.interface import Session
from restride.tensors.dtypes import Array
from restride.v1.service_pb2 import GetServerInfoRequest

_BATCH_BYTES, _BATCH_PARTS = 8 << 20, 1024
# A slab of a transposition reads a little of every row, so thin ones would waste most of each cache line.
_SLABS, _LARGEST_SLAB_BYTES = 16, 32 << 20
# A call takes this share of a server's budget, which leaves room for other calls.
_CALLS_PER_BUDGET = 4
# About what the description of a part costs a server.
_PART_BYTES = 1024
_READAHEAD_BYTES = 1 << 20


class _Piece(NamedTuple):
    position: int
    """The index of the output."""
    elements: range
    output: Output
    """Restricted to those elements."""


def stream(
    session: Session, conversion: Conversion, positions: Iterable[int]
) -> Generator[tuple[int, Array], None, None]:
    """The bytes of the outputs with these indices, in order, in chunks. An output with no elements has none."""

    def make(session: Session, pieces: Sequence[_Piece], read: Read) -> list[tuple[int, Array]]:
        chunks = [runs_of(conversion.tensor_map, piece.output, read) for piece in pieces]
        changed = [piece.output for piece, runs in zip(pieces, chunks, strict=True) if runs is None]
        made = iter(apply_map(session, conversion.tensor_map, changed, read))
        return [
            (piece.position, each) for piece, runs in zip(pieces, chunks, strict=True) for each in runs or [next(made)]
        ]

    return _run(session, conversion, positions, make)


def deliver(session: Session, conversion: Conversion, destinations: Mapping[int, Data]) -> None:
    """Writes outputs, by index, into tensors of their dtypes and shapes. No destination may overlap an input."""
    outputs, targets = list(conversion.tensor_map.outputs), {}
    for position, destination in destinations.items():
        outputs[position], targets[position] = windows.in_memory_order(outputs[position], destination)
    tensor_map = conversion.tensor_map._replace(outputs=outputs)

    def make(session: Session, pieces: Sequence[_Piece], read: Read) -> list[tuple[int, Array]]:
        changed, buffers, staged = [], [], []
        for position, elements, output in pieces:
            target = targets[position]
            if isinstance(target, np.ndarray) and target.flags.c_contiguous:
                buffer = as_bytes(target.reshape(-1)[elements.start : elements.stop])
            else:
                buffer = session.transport.allocate(output.spec.size_bytes)
                staged.append((target, elements, buffer.view(output.spec.dtype.carrier)))
            if runs := runs_of(tensor_map, output, read):
                np.concatenate(runs, out=buffer)
            else:
                changed.append(output)
                buffers.append(buffer)
        apply_map(session, tensor_map, changed, read, buffers)
        for target, elements, values in staged:
            for window, view in windows.paired(target, run(elements.start, 0, len(elements)), values):
                windows.write(target, window, view)
        return []

    with closing(_run(session, Conversion(tensor_map, conversion.read), destinations, make)) as nothing:
        list(nothing)


def _run(
    session: Session,
    conversion: Conversion,
    positions: Iterable[int],
    make: Callable[[Session, Sequence[_Piece], Read], list[tuple[int, Array]]],
) -> Generator[tuple[int, Array], None, None]:
    session, tensor_map = stoppable(session), conversion.tensor_map
    check_inputs(tensor_map, conversion.read)
    call_bytes, positions = _call_bytes(session), list(positions)
    read = _reading_ahead(conversion, positions)

    def tasks() -> Iterator[tuple[int, Callable[[], list[tuple[int, Array]]]]]:
        held: dict[int, _Once] = {}
        for pieces in _batches(tensor_map, positions, call_bytes):
            # Reading may check a digest or inflate, so an input is kept for as long as each next batch needs it.
            needed = {tensor_map.storage(source) for piece in pieces for source in piece.output.sources}
            held = {index: held.get(index) or _Once(partial(read, index)) for index in needed}
            size_bytes = sum(piece.output.spec.size_bytes for piece in pieces)
            yield size_bytes, partial(make, session, pieces, partial(_get, held))

    yield from in_order(session, tasks())


def _reading_ahead(conversion: Conversion, positions: Iterable[int]) -> Read:
    """Of a large input that the outputs take only a part of, just that part is read from the disk."""
    tensor_map, taken = conversion.tensor_map, dict[int, list[Box]]()
    for position in positions:
        for source, boxes in tensor_map.outputs[position].parts:
            if not isinstance(source, bytes) and tensor_map.inputs[source].spec.size_bytes >= _READAHEAD_BYTES:
                taken.setdefault(tensor_map.storage(source), []).extend(boxes)

    def read(index: int) -> Data:
        data = conversion.read(index)
        boxes = tuple(taken.get(index, ()))
        if isinstance(data, np.ndarray) and data.flags.c_contiguous and sum(box.elements for box in boxes) < data.size:
            for window, _ in windows.windows(data, boxes):
                readahead.request(windows.view(data, *window))
        return data

    return read


def _call_bytes(session: Session) -> int:
    """The most that one call may send and receive. An embedded engine has no budget."""
    info, _ = session.invoke(GET_SERVER_INFO, GetServerInfoRequest())
    return info.memory_limit_bytes // _CALLS_PER_BUDGET or sys.maxsize


def _batches(tensor_map: TensorMap, positions: Iterable[int], call_bytes: int) -> Iterator[list[_Piece]]:
    """Neighbouring outputs together, or one slab of a large output. With its inputs, each fits in `call_bytes`."""
    batch: list[_Piece] = []
    batch_bytes = batch_cost_bytes = parts = 0
    for position in positions:
        output = tensor_map.outputs[position]
        length, size_bytes = output.spec.length, output.spec.size_bytes
        if not length:
            continue
        widths = [tensor_map.inputs[source].spec.dtype.width_bytes for source in output.sources]
        element_cost_bytes = size_bytes // length + max(widths, default=0)
        cost_bytes = length * element_cost_bytes + _PART_BYTES * len(output.parts)
        if batch and (
            batch_bytes + size_bytes > _BATCH_BYTES
            or batch_cost_bytes + cost_bytes > call_bytes
            or parts >= _BATCH_PARTS
        ):
            yield batch
            batch, batch_bytes, batch_cost_bytes, parts = [], 0, 0, 0
        if size_bytes <= _BATCH_BYTES and cost_bytes <= call_bytes:
            batch.append(_Piece(position, range(length), output))
            batch_bytes, batch_cost_bytes = batch_bytes + size_bytes, batch_cost_bytes + cost_bytes
            parts += len(output.parts)
            continue
        slab_bytes = min(max(size_bytes // _SLABS, _BATCH_BYTES), _LARGEST_SLAB_BYTES)
        for elements in slabs(output.spec, min(slab_bytes * length // size_bytes, call_bytes // element_cost_bytes)):
            yield [_Piece(position, elements, restrict(output, elements))]
    if batch:
        yield batch


class _Once:
    """An input that is read by the first thread to need it."""

    def __init__(self, read: Callable[[], Data]) -> None:
        self._read, self._lock = read, threading.Lock()
        self._data: Data | None = None

    def get(self) -> Data:
        with self._lock:
            if self._data is None:
                self._data = self._read()
            return self._data


def _get(held: Mapping[int, _Once], index: int) -> Data:
    return held[index].get()
