"""The one loop from readers, through an engine, to a sink.

Outputs are cut into slabs, and small ones are gathered into batches, so memory stays bounded however large a tensor is.
A slab of a weight that is quantized is encoded as soon as it is made, into a range of each of its tensors.
Threads make the next batches while the caller's thread hands the finished ones to the sink, in order.
"""

import math
import sys
import threading
from collections import deque
from collections.abc import Callable, Container, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from contextvars import copy_context
from functools import partial
from itertools import chain, islice, starmap
from typing import NamedTuple, TypeVar

import numpy as np

from restride.cancellation import Cancellation
from restride.io import memory_map, ranges, s3
from restride.mapping.boxes import Box, Boxes
from restride.mapping.checks import check_inputs
from restride.mapping.interfaces import Conversion, EncodeCall, Encoding, Engine, Reader, Sink, Window
from restride.mapping.pieces import located
from restride.mapping.tensor_map import Input, Output, Part, TensorMap, restrict, slabs
from restride.mapping.windows import ArrayReader, gather, windows
from restride.tensors.dtypes import Array
from restride.tensors.spec import TensorSpec
from restride.tensors.views import as_bytes
from restride.values.encoding import bands, encode_calls, encoded_bytes

_BATCH_BYTES, _BATCH_PARTS = 8 << 20, 1024
_FIRST_BATCH_BYTES = 3 << 20
# A slab of a transposition reads a little of every row, so thin ones would waste most of each cache line.
_SLABS, _LARGEST_SLAB_BYTES = 16, 32 << 20
_IN_FLIGHT_BYTES = 64 << 20
# A compressed input is held whole, however little of it a batch takes.
_OPENED_BYTES = 32 << 20
# The engine would not keep the plan of a larger batch.
_AT_ONCE_TENSORS = 3000
# About what the description of a part costs a server.
_PART_BYTES = 1024
_READAHEAD_BYTES = 1 << 20
# A batch from S3 waits for most of its time, and holds its inputs in memory. So there are more, and smaller ones.
_S3_BATCHES, _S3_CALL_BYTES = 6, 16 << 20

Progress = Callable[[int, int], object]
"""Takes the bytes that are done, and the bytes in all."""

Item = TypeVar("Item")

_Buffer = Callable[[int, int, int], Array | None]
"""As `Sink.buffer`."""

_ReaderOf = Callable[[int], Reader]
"""Takes the index of any input."""


class Chunk(NamedTuple):
    """The next bytes of an output."""

    position: int
    offset_bytes: int
    data: Array


class _Slab(NamedTuple):
    position: int
    """The index of the output."""
    offset_bytes: int
    output: Output
    """Restricted to the slab's elements."""
    encoding: Encoding | None = None
    """If it has one, `output` and `offset_bytes` are of its weight."""

    @property
    def result_bytes(self) -> int:
        size_bytes = self.output.spec.size_bytes
        return encoded_bytes(self.encoding, size_bytes) if self.encoding else size_bytes


class Runner:
    """Runs one job. Without an engine, it takes only maps that keep their elements in order, and starts no thread.

    A job that reads from S3 always has threads. Make its runner in the thread that opened the sources.
    """

    def __init__(
        self, engine: Engine | None, cancellation: Cancellation | None = None, *, copies: bool = False
    ) -> None:
        """With `copies`, no chunk is a view of an input, so it cannot change between its digest and its write."""
        self.engine, self._cancellation, self._copies = engine, cancellation or Cancellation(), copies
        self._s3_job = copy_context() if s3.reads_s3() else None
        self._has_checked_inputs = False
        self._progress: Progress | None = None
        self._done_bytes = self._total_bytes = 0

    def report_to(self, progress: Progress | None, total_bytes: int) -> None:
        self._progress, self._total_bytes = progress, total_bytes

    def check_inputs(self, conversion: Conversion) -> None:
        """Padding and replicas are checked once, before the first output is made."""
        if not self._has_checked_inputs:
            check_inputs(conversion)
            self._has_checked_inputs = True

    def fill(self, conversion: Conversion, sink: Sink) -> None:
        tensor_map, _, arrays, _ = conversion
        if arrays is not None and len(arrays) <= _AT_ONCE_TENSORS and self.engine and self.engine.is_local:
            # From memory to memory, nothing needs bounding, and one batch saves microseconds on every tensor.
            outputs = [tensor_map.outputs[position] for position in sink.order]
            buffers = [
                sink.buffer(at, 0, output.spec.size_bytes) for at, output in zip(sink.order, outputs, strict=True)
            ]
            if all(buffer is not None for buffer in buffers):
                self.engine.apply(tensor_map._replace(outputs=outputs), arrays, buffers, self._cancellation)
                return
        with closing(self.chunks(conversion, sink.order, sink.buffer)) as chunks:
            for chunk in chunks:
                sink.write(*chunk)

    def chunks(
        self, conversion: Conversion, order: Sequence[int], buffer: _Buffer = lambda *_: None
    ) -> Generator[Chunk, None, None]:
        """For a sink that pulls, as an upload does. Once this ends or is closed, nothing reads the inputs."""
        self.check_inputs(conversion)
        stop = Cancellation()
        with self._cancellation.stopping(stop.cancel), closing(self._results(conversion, order, buffer, stop)) as made:
            for size_bytes, chunks in made:
                yield from chunks
                stop.check()
                self._done_bytes += size_bytes
                if self._progress:
                    self._progress(self._done_bytes, self._total_bytes)

    def _results(
        self, conversion: Conversion, order: Sequence[int], buffer: _Buffer, stop: Cancellation
    ) -> Generator[tuple[int, list[Chunk]], None, None]:
        """The bytes and the chunks of each batch in turn."""
        tasks = self._tasks(conversion, order, buffer, stop)
        firsts = list(islice(tasks, 2))
        threads = _S3_BATCHES if self._s3_job else self.engine.concurrency if self.engine else 0
        if not threads or len(firsts) < 2:
            yield from ((size_bytes, task()) for size_bytes, task in chain(_emptying(firsts), tasks))
            return
        ahead: deque[tuple[int, Future[list[Chunk]]]] = deque()
        with ThreadPoolExecutor(threads, "restride-batch") as pool:
            try:
                for size_bytes, task in chain(_emptying(firsts), tasks):
                    while ahead and (
                        len(ahead) > threads
                        or sum(held_bytes for held_bytes, _ in ahead) + size_bytes > _IN_FLIGHT_BYTES
                    ):
                        yield ahead[0][0], ahead.popleft()[1].result()
                    ahead.append((size_bytes, pool.submit(task)))
                while ahead:
                    yield ahead[0][0], ahead.popleft()[1].result()
            except BaseException:
                stop.cancel()
                raise

    def _tasks(
        self, conversion: Conversion, order: Sequence[int], buffer: _Buffer, stop: Cancellation
    ) -> Iterator[tuple[int, Callable[[], list[Chunk]]]]:
        tensor_map, open_input = conversion.tensor_map, _reading_ahead(conversion, order)
        held: dict[int, _Once] = {}
        wanted = set(order) if conversion.encodings else set()
        call_bytes = self.engine.call_bytes if self.engine else sys.maxsize
        call_bytes = min(call_bytes, _S3_CALL_BYTES) if self._s3_job else call_bytes

        def is_in_place(position: int) -> bool:
            return bool(self.engine and self.engine.is_local) and buffer(position, 0, 0) is not None

        # A sink that writes has nothing to do until the first batch is made.
        starts_small = order and self.engine and self.engine.is_local and not (self._s3_job or is_in_place(order[0]))
        first_bytes = _FIRST_BATCH_BYTES if starts_small else _BATCH_BYTES
        for batch in _batches(conversion, order, call_bytes, first_bytes, is_in_place):
            # Opening may check a digest or inflate, so a reader is kept for as long as each next batch needs it.
            needed = {tensor_map.untied(source) for slab in batch for source in slab.output.sources}
            held = {index: held.get(index) or _Once(partial(open_input, index)) for index in needed}
            reader_of = partial(_held, tensor_map, held)
            make = partial(self._make, tensor_map, batch, reader_of, buffer, wanted, stop)
            if self._s3_job:
                make = partial(s3.stoppable(stop, self._s3_job).run, _fetched, tensor_map, batch, reader_of, make)
            yield sum(slab.result_bytes for slab in batch), make

    def _make(
        self,
        tensor_map: TensorMap,
        batch: Sequence[_Slab],
        reader_of: _ReaderOf,
        buffer: _Buffer,
        wanted: Container[int],
        stop: Cancellation,
    ) -> list[Chunk]:
        """Each slab goes to its sink's buffer, or else into chunks. Of an encoding's outputs, only `wanted` do."""
        engine = self.engine
        buffers = [None if coded else buffer(at, offset, own.spec.size_bytes) for at, offset, own, coded in batch]
        is_local = engine is not None and engine.is_local
        changed = [
            at
            for at, (slab, own) in enumerate(zip(batch, buffers, strict=True))
            if not _keeps_order(tensor_map, slab.output)
            or (is_local and _gains_from_engine(slab.output, reader_of, has_buffer=own is not None))
        ]
        made: dict[int, Array] = {}
        if changed:
            assert engine is not None
            outputs = [batch[at].output for at in changed]
            restricted, sources = _restricted(tensor_map, outputs, reader_of, in_pieces=is_local)
            results = engine.apply(restricted, sources, [buffers[at] for at in changed], stop)
            made = dict(zip(changed, results, strict=True))
        chunks, calls = list[Chunk](), list[EncodeCall]()
        for at, ((position, offset_bytes, output, encoding), own) in enumerate(zip(batch, buffers, strict=True)):
            if encoding:
                runs = [made[at]] if at in made else _copied(output, reader_of, None)
                values = runs[0] if len(runs) == 1 else np.concatenate(runs)
                for call, unplaced in encode_calls(encoding, offset_bytes, values, buffer, wanted):
                    calls.append(call)
                    chunks += starmap(Chunk, unplaced)
                continue
            for data in [made[at]] if at in made else _copied(output, reader_of, own):
                if own is None:
                    chunks.append(
                        Chunk(position, offset_bytes, data.copy() if self._copies and at not in made else data)
                    )
                    offset_bytes += len(data)
        if calls:
            assert engine is not None
            engine.encode(calls, stop)
        return chunks


def _fetched(
    tensor_map: TensorMap, batch: Sequence[_Slab], reader_of: _ReaderOf, make: Callable[[], list[Chunk]]
) -> list[Chunk]:
    """Makes a batch once all that it takes from S3 has come."""
    position, _, output, encoding = batch[0]
    is_slab = output.spec.length < (encoding.weight if encoding else tensor_map.outputs[position]).spec.length
    parts = ((at, boxes) for slab in batch for at, boxes in slab.output.parts if isinstance(at, int))
    # Opening a stored piece may take a request of its own.
    reads = ranges.each_read(lambda part: located(reader_of(part[0]), part[1]), parts)
    with ranges.fetching(chain.from_iterable(reads), is_slab=is_slab):
        return make()


def _emptying(items: list[Item]) -> Iterator[Item]:
    """A task holds its readers, which must not outlive it."""
    while items:
        yield items.pop(0)


def _work(conversion: Conversion, order: Iterable[int]) -> Iterator[_Slab]:
    """What the map must make, each whole."""
    done = set[int]()
    for position in order:
        if (encoding := conversion.encodings.get(position)) is None:
            yield _Slab(position, 0, conversion.tensor_map.outputs[position])
        elif position not in done:
            done.update(encoding.outputs)
            yield _Slab(position, 0, encoding.weight, encoding)


def _batches(
    conversion: Conversion, order: Iterable[int], call_bytes: int, first_bytes: int, is_in_place: Callable[[int], bool]
) -> Iterator[list[_Slab]]:
    """Neighbouring outputs together, or one slab of a large output. With its inputs, each fits in `call_bytes`.

    The first batch gathers `first_bytes`, and the next ones twice as much each, up to the usual size.
    """
    tensor_map, batch, opened = conversion.tensor_map, list[_Slab](), set[int]()
    batch_bytes = batch_cost_bytes = opened_bytes = parts = 0
    most_bytes = min(first_bytes, _BATCH_BYTES)
    for work in _work(conversion, order):
        position, _, output, encoding = work
        length, size_bytes, width_bytes = output.spec.length, output.spec.size_bytes, output.spec.dtype.width_bytes
        if not length:
            continue
        specs = {source: tensor_map.inputs[source].spec for source in output.sources}
        element_cost_bytes = width_bytes + max((spec.dtype.width_bytes for spec in specs.values()), default=0)
        cost_bytes = length * element_cost_bytes + _PART_BYTES * len(output.parts)
        if batch and (
            batch_bytes + size_bytes > most_bytes
            or batch_cost_bytes + cost_bytes > call_bytes
            or parts >= _BATCH_PARTS
            or (opened_bytes >= min(_OPENED_BYTES, call_bytes) and not opened.issuperset(specs))
        ):
            yield batch
            batch, opened, most_bytes = [], set(), min(2 * most_bytes, _BATCH_BYTES)
            batch_bytes = batch_cost_bytes = opened_bytes = parts = 0
        if size_bytes <= _BATCH_BYTES and cost_bytes <= call_bytes:
            batch.append(work)
            batch_bytes, batch_cost_bytes = batch_bytes + size_bytes, batch_cost_bytes + cost_bytes
            parts += len(output.parts)
            opened_bytes += sum(spec.size_bytes for source, spec in specs.items() if source not in opened)
            opened.update(specs)
            continue
        slab_bytes = min(max(size_bytes // _SLABS, _BATCH_BYTES), _LARGEST_SLAB_BYTES)
        if is_in_place(position):  # Nothing is held or handed on, so small slabs would only cost time.
            slab_bytes = _LARGEST_SLAB_BYTES
        most_elements = min(slab_bytes // width_bytes, call_bytes // element_cost_bytes)
        shape = output.spec.addressable().shape
        for elements in bands(encoding, most_elements) if encoding else slabs(shape, most_elements):
            yield [_Slab(position, elements.start * width_bytes, restrict(output, elements), encoding)]
    if batch:
        yield batch


def _keeps_order(tensor_map: TensorMap, output: Output) -> bool:
    """Whether it is runs of its inputs, with no cast, as after a rename or a plain join."""
    return all(
        isinstance(source, int)
        and tensor_map.inputs[source].spec.dtype is output.spec.dtype
        and all(box.is_run for box in boxes)
        for source, boxes in output.parts
    )


def _gains_from_engine(output: Output, reader_of: _ReaderOf, *, has_buffer: bool) -> bool:
    """Of an output that keeps its order. A reader that computes its values writes them into the buffer itself."""
    reads = _reads(output, reader_of)
    return (has_buffer and any(isinstance(reader, ArrayReader) for reader, _ in reads)) or not _are_runs(reads)


def _reads(output: Output, reader_of: _ReaderOf) -> list[tuple[Reader, Boxes]]:
    """Where the elements lie, of an output that has no constant."""
    return [read for source, boxes in output.parts for read in located(reader_of(int(source)), boxes)]


def _are_runs(reads: Iterable[tuple[Reader, Boxes]]) -> bool:
    return all(reader.strides_elements is None and all(box.is_run for box in boxes) for reader, boxes in reads)


def _copied(output: Output, reader_of: _ReaderOf, buffer: Array | None) -> list[Array]:
    """The bytes of an output that keeps its order: in `buffer`, or else where they lie if that is possible."""
    carrier, reads = output.spec.dtype.carrier, _reads(output, reader_of)
    if not _are_runs(reads):
        values = np.empty(output.spec.length, carrier) if buffer is None else buffer.view(carrier)
        for reader, boxes in reads:
            gather(reader, boxes, values)
        return [as_bytes(values)]
    runs = sorted(((box, reader) for reader, boxes in reads for box in boxes), key=lambda run: run[0].offset)
    return [
        as_bytes(
            reader.read(
                Window((box.elements,), box.source_offset, (1,)),
                None if buffer is None else buffer.view(carrier)[box.offset : box.offset + box.elements],
            )
        )
        for box, reader in runs
    ]


def _restricted(
    tensor_map: TensorMap, outputs: Sequence[Output], reader_of: _ReaderOf, *, in_pieces: bool
) -> tuple[TensorMap, list[Array]]:
    """A map of these outputs alone, and its inputs: each tensor that a part reads whole, and else a window a box.

    With `in_pieces`, each stored piece counts as a tensor. A server is sent one window, since parts cost it memory.
    """
    inputs, arrays, made = list[Input](), list[Array](), []
    for name, spec, parts in outputs:
        own_parts = []
        for source, boxes in parts:
            if isinstance(source, bytes):
                own_parts.append(Part(source, boxes))
                continue
            whole, dtype = reader_of(source), tensor_map.inputs[source].spec.addressable().dtype
            for reader, taken in located(whole, boxes) if in_pieces else [(whole, boxes)]:
                if sum(box.elements for box in taken) == math.prod(reader.shape):
                    reads = [(reader.read(), taken)]
                else:
                    reads = [(reader.read(window), (box,)) for window, box in windows(reader, taken)]
                for array, own_boxes in reads:
                    own_parts.append(Part(len(arrays), own_boxes))
                    inputs.append(Input("", TensorSpec(dtype, array.shape, array.size)))
                    arrays.append(array)
        made.append(Output(name, spec.addressable(), tuple(own_parts)))
    return TensorMap(inputs, made, tensor_map.overflow), arrays


def _reading_ahead(conversion: Conversion, order: Iterable[int]) -> Callable[[int], Reader]:
    """Of a large input that the outputs take only a part of, just that part is read from the disk."""
    tensor_map, taken = conversion.tensor_map, dict[int, list[Box]]()
    for work in _work(conversion, order):
        for source, boxes in work.output.parts:
            if isinstance(source, int) and tensor_map.inputs[source].spec.size_bytes >= _READAHEAD_BYTES:
                taken.setdefault(tensor_map.untied(source), []).extend(boxes)

    def open_input(index: int) -> Reader:
        reader, boxes = conversion.open(index), tuple(taken.get(index, ()))
        if 0 < sum(box.elements for box in boxes) < tensor_map.inputs[index].spec.length:
            for piece, own in located(reader, boxes):
                if isinstance(piece, ArrayReader) and piece.strides_elements is None:
                    for window, _ in windows(piece, own):
                        memory_map.read_ahead(piece.read(window))
        return reader

    return open_input


class _Once:
    """An input that is opened by the first thread to need it."""

    def __init__(self, open_input: Callable[[], Reader]) -> None:
        self._open, self._lock = open_input, threading.Lock()
        self._reader: Reader | None = None

    def get(self) -> Reader:
        with self._lock:
            if self._reader is None:
                self._reader = self._open()
            return self._reader


def _held(tensor_map: TensorMap, held: Mapping[int, _Once], index: int) -> Reader:
    return held[tensor_map.untied(index)].get()
