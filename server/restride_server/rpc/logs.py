"""One JSON object a line, on standard error."""

import faulthandler
import json
import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from io import FileIO
from typing import BinaryIO

_logger = logging.getLogger("restride.server")
_STANDARD_ERROR = 2
_FLUSH_SECONDS, _LAST_LINES_SECONDS = 0.05, 0.4
_MOST_PENDING = 10_000


def log(level: int, event: str, **fields: object) -> None:
    if _logger.isEnabledFor(level):
        record = logging.LogRecord(_logger.name, level, "", 0, event, None, None)
        record.fields = fields
        _logger.handle(record)


class _Batches(logging.Handler):
    """Writes from a thread. A log that nobody reads then loses its oldest lines, and never stops the server."""

    def __init__(self) -> None:
        super().__init__()
        self._pending: deque[logging.LogRecord] = deque(maxlen=_MOST_PENDING)
        self.finished = threading.Event()

    def emit(self, record: logging.LogRecord) -> None:
        self._pending.append(record)

    def write_until_finished(self, descriptor: int, stray: BinaryIO) -> None:
        with suppress(OSError), open(descriptor, "w", closefd=False) as stream:
            last = False
            while not last:
                last = self.finished.wait(_FLUSH_SECONDS)
                for text in (stray.read() or b"").decode(errors="replace").splitlines():
                    log(logging.WARNING, "library output", message=text)
                while self._pending:
                    stream.write(self._line(self._pending.popleft()))
                stream.flush()

    def _line(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "event": self.format(record)}
        return json.dumps(line | getattr(record, "fields", {})) + "\n"


@contextmanager
def writing_logs(level: str) -> Iterator[Callable[[], None]]:
    """Gives a function that writes the last lines, for a process that exits without leaving the block."""
    handler = _Batches()
    _logger.setLevel(level.upper())
    logging.root.addHandler(handler)
    with _diverted_standard_error() as diverted:
        writer = threading.Thread(target=handler.write_until_finished, args=diverted, name="log", daemon=True)
        writer.start()

        def finish() -> None:
            handler.finished.set()
            writer.join(_LAST_LINES_SECONDS)

        try:
            yield finish
        finally:
            finish()
            logging.root.removeHandler(handler)


@contextmanager
def _diverted_standard_error() -> Iterator[tuple[int, BinaryIO]]:
    """gRPC's C core writes plain text to standard error. This gives the real one, and a pipe that gets such text."""
    real, (reading, writing) = os.dup(_STANDARD_ERROR), os.pipe()
    # If the pipe is full, text is lost and nothing waits.
    os.set_blocking(reading, False)
    os.set_blocking(writing, False)
    os.dup2(writing, _STANDARD_ERROR)
    os.close(writing)
    # After a crash, nothing would be left to read the pipe.
    faulthandler.enable(real)
    try:
        yield real, FileIO(reading)
    finally:
        os.dup2(real, _STANDARD_ERROR)
