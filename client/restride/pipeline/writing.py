"""Moves a model's tensors into a file or a folder."""

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import BinaryIO, Self

import xxhash

from restride.errors import error_context
from restride.formats import bundle, folder
from restride.io.appending import Appender, write_at_start
from restride.io.atomic import replacing
from restride.mapping.conversion import Conversion
from restride.pipeline.run import stream
from restride.remote.transport.interface import Session
from restride.tensors.dtypes import Array
from restride.v1.pack_pb2 import Manifest

Progress = Callable[[int, int], object]
"""Takes the bytes that are done, and the bytes in all."""
Span = tuple[int, int]
"""The offset and the size of a tensor in a file's data, in bytes."""
Chunks = Callable[[Iterable[int]], Generator[tuple[int, Array], None, None]]
"""Gives the bytes of the tensors with these indices, in order, as `pipeline.stream` does."""


class Writer:
    """Writes tensors, as one file or one folder."""

    def __init__(self, chunks: Chunks, progress: Progress | None) -> None:
        self._chunks, self._progress = chunks, progress
        self._done_bytes = self._total_bytes = 0

    @classmethod
    def converting(cls, session: Session, conversion: Conversion, progress: Progress | None) -> Self:
        """Writes the outputs of a conversion."""

        def chunks(positions: Iterable[int]) -> Generator[tuple[int, Array], None, None]:
            with closing(stream(session, conversion, positions)) as made:
                for chunk in made:
                    yield chunk
                    session.check()

        return cls(chunks, progress)

    def write_prepared(self, output: Path, manifest: Manifest) -> None:
        """Writes the file that `manifest` plans for the results, and fills in its digests."""
        with error_context(output):
            frame = bundle.frame(manifest)
        with replacing(output) as file:
            self.write_into(file, manifest, frame)

    def write_into(self, file: BinaryIO, manifest: Manifest, frame: bundle.Frame) -> None:
        """As `write_prepared`, for a new file that is open already."""
        offsets_bytes, self._total_bytes = dict(enumerate(frame.placement.offsets_bytes)), frame.placement.data_bytes
        self._write_entries(manifest, file, frame.data_start, offsets_bytes, self._total_bytes)
        write_at_start(file.fileno(), frame.header(manifest))

    def write_folder(self, output: Path, manifest: Manifest, contents: folder.Contents) -> None:
        """As `write_prepared`, for a model folder."""
        self._total_bytes = sum(entry.size_bytes for entry in manifest.tensors)
        folder.write_folder(output, manifest, contents, partial(self._write_entries, manifest))

    def write_plain(self, output: Path, header: bytes, spans: Sequence[Span]) -> None:
        """Writes a file with no manifest."""
        self._total_bytes = sum(size_bytes for _, size_bytes in spans)
        with replacing(output) as file:
            write_at_start(file.fileno(), header)
            self._write_data(Appender(file.fileno(), len(header)), dict(enumerate(spans)), self._total_bytes)

    def _write_entries(
        self, manifest: Manifest, file: BinaryIO, data_start: int, offsets_bytes: Mapping[int, int], data_bytes: int
    ) -> None:
        spans = {index: (offset, manifest.tensors[index].size_bytes) for index, offset in offsets_bytes.items()}
        digests = self._write_data(Appender(file.fileno(), data_start), spans, data_bytes)
        for index, span in spans.items():
            manifest.tensors[index].digest = digests[span]

    def _write_data(self, appender: Appender, spans: Mapping[int, Span], data_bytes: int) -> dict[Span, str]:
        """Puts each output, by index, in its span, and returns the digests. Tied tensors may share a span."""
        owners = {span: index for index, span in spans.items()}
        data_start, digests = appender.position, dict.fromkeys(owners, xxhash.xxh3_64_hexdigest(b""))
        with closing(self._chunks([owners[span] for span in sorted(owners)])) as chunks:
            for index, own_chunks in groupby(chunks, itemgetter(0)):
                appender.pad_to(data_start + spans[index][0])
                digest = xxhash.xxh3_64()
                for _, chunk in own_chunks:
                    appender.append(chunk.data, digest.update)
                    if self._progress:
                        self._progress(self._done_bytes + appender.position - data_start, self._total_bytes)
                digests[spans[index]] = digest.hexdigest()
        appender.pad_to(data_start + data_bytes)
        appender.flush()
        self._done_bytes += data_bytes
        if self._progress:
            self._progress(self._done_bytes, self._total_bytes)
        return digests
