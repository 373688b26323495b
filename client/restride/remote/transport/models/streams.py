"""The responses of one `ModelService` call, which is given up if its heartbeats stop."""

import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import nullcontext
from itertools import chain
from typing import Any

import grpc

from restride.cancellation import Cancellation
from restride.errors import Error
from restride.reasons import Reason
from restride.remote.protocol import frames
from restride.remote.protocol.models import HEARTBEAT_SECONDS, MODEL_SERVICE
from restride.remote.protocol.statuses import error_from
from restride.remote.transport.channels import Endpoint
from restride.v1.model_pb2 import FetchResponse

SILENT_BEATS = 10

Responses = Generator[bytes, None, None]
Start = Callable[[str, bytes | Iterator[bytes]], Responses]
"""Starts the RPC of this name."""


def responses(
    endpoint: Endpoint,
    method: str,
    request: bytes | Iterator[bytes],
    metadata: tuple[tuple[str, str], ...],
    deadline: float | None,
    cancellation: Cancellation | None,
    on_answer: Callable[[], object],
) -> Responses:
    """Every message but the heartbeats. Closing the generator cancels the call."""
    path, channel = f"/{MODEL_SERVICE}/{method}", endpoint.channel
    start: Any = channel.unary_stream(path) if isinstance(request, bytes) else channel.stream_stream(path)
    first = request if isinstance(request, bytes) else next(request)
    metadata = (*metadata, (frames.REQUEST_BYTES_KEY, str(len(first))))
    request = request if isinstance(request, bytes) else chain([first], request)
    stream = start(request, None if deadline is None else deadline - time.monotonic(), metadata)
    watchdog, whole_message = _Watchdog(stream.cancel), None
    try:
        with cancellation.stopping(stream.cancel) if cancellation else nullcontext():
            for frame in stream:
                watchdog.messages += 1
                watchdog.is_waiting = False
                on_answer()
                if frame and frame[0] >> 3 == FetchResponse.FAILURE_MESSAGE_FIELD_NUMBER:
                    whole_message = frames.parse(FetchResponse, frame).failure_message
                elif frame:
                    yield frame
                watchdog.is_waiting = True
    except grpc.RpcError as failure:
        if cancellation:
            cancellation.check()
        endpoint.rest()
        if watchdog.gave_up:
            message = f"{endpoint.address} sent nothing for {SILENT_BEATS * HEARTBEAT_SECONDS:g} seconds."
            raise Error(Reason.SERVER_UNAVAILABLE, f"{message} Check that it still runs.", "UNAVAILABLE") from None
        raise error_from(failure, endpoint.address, whole_message) from None
    finally:
        watchdog.finished.set()
        stream.cancel()


class _Watchdog:
    """It counts beats and not seconds, so that a pause of this process is not held against the server."""

    def __init__(self, give_up: Callable[[], object]) -> None:
        self.messages = 0
        self.is_waiting = True
        self.gave_up = False
        self.finished = threading.Event()
        threading.Thread(target=self._watch, args=[give_up], name="restride-watchdog", daemon=True).start()

    def _watch(self, give_up: Callable[[], object]) -> None:
        seen = missed_beats = 0
        while not self.finished.wait(HEARTBEAT_SECONDS):
            missed_beats = missed_beats + 1 if self.is_waiting and self.messages == seen else 0
            seen = self.messages
            if missed_beats == SILENT_BEATS:
                self.gave_up = True
                give_up()
