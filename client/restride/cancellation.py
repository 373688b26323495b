"""Stops work that other threads are doing."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from restride.errors import Error
from restride.reasons import Reason


class Cancellation:
    """Lets one thread stop the calls that others are making."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stops: list[Callable[[], object]] = []
        self.cancelled = False

    def cancel(self) -> None:
        with self._lock:
            self.cancelled = True
            stops = list(self._stops)
        for stop in stops:
            stop()

    def check(self) -> None:
        if self.cancelled:
            raise Error(Reason.CANCELLED, "the call was cancelled.", "CANCELLED")

    @contextmanager
    def stopping(self, stop: Callable[[], object]) -> Iterator[None]:
        """Calls `stop` if a cancellation comes during the block, and then raises CANCELLED at its end."""
        with self._lock:
            self.check()
            self._stops.append(stop)
        try:
            yield
        finally:
            with self._lock:
                self._stops.remove(stop)
        self.check()
