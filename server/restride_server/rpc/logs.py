"""One JSON object a line, on standard error."""

import json
import logging
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

_logger = logging.getLogger("restride.server")
_FLUSH_SECONDS = 0.05
_MOST_PENDING = 10_000


def log(level: int, event: str, *, with_traceback: bool = False, **fields: object) -> None:
    if _logger.isEnabledFor(level):
        if with_traceback:
            fields["traceback"] = logging.Formatter().formatException(sys.exc_info())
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

    def write_until_finished(self) -> None:
        with suppress(OSError), open(sys.stderr.fileno(), "w", closefd=False) as stream:
            last = False
            while not last:
                last = self.finished.wait(_FLUSH_SECONDS)
                while self._pending:
                    stream.write(self._line(self._pending.popleft()))
                stream.flush()

    def _line(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "event": self.format(record)}
        return json.dumps(line | getattr(record, "fields", {})) + "\n"


@contextmanager
def writing_logs(level: str) -> Iterator[None]:
    handler = _Batches()
    writer = threading.Thread(target=handler.write_until_finished, name="log", daemon=True)
    writer.start()
    _logger.setLevel(level.upper())
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
        handler.finished.set()
        writer.join(1)
