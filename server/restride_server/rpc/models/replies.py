"""How a call of `ModelService` reads its request, and answers with heartbeats among its responses."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import grpc

from restride.errors import Error
from restride.reasons import Reason
from restride.remote.protocol import frames
from restride.remote.protocol.models import HEARTBEAT_SECONDS
from restride.remote.protocol.operations import Request
from restride_server.rpc.call import ServerCall
from restride_server.rpc.handlers import stream_handler
from restride_server.rpc.planning import check_all_fields
from restride_server.rpc.resources import Resources


class Replies:
    """A call's responses. gRPC takes one write at a time."""

    def __init__(self, call: ServerCall) -> None:
        self._call = call
        self._lock = asyncio.Lock()
        self._beats: asyncio.Task[None] | None = None
        # Most calls are over before the first beat, and a timer costs less than a task.
        self._timer = asyncio.get_running_loop().call_later(HEARTBEAT_SECONDS, self._start_beating)

    async def send(self, frame: bytes) -> None:
        async with self._lock:
            await self._call.write(frame)

    def _start_beating(self) -> None:
        self._beats = asyncio.create_task(self._beat())

    async def _beat(self) -> None:
        with suppress(Error):
            while True:
                await self.send(b"")
                await asyncio.sleep(HEARTBEAT_SECONDS)

    async def finish(self, last_frame: bytes | None = None) -> None:
        """Waits for a beat that is on its way, and sends no more."""
        async with self._lock:
            self.stop()
        if last_frame is not None:
            await self.send(last_frame)

    def stop(self) -> None:
        self._timer.cancel()
        if self._beats:
            self._beats.cancel()


Work = Callable[[ServerCall, Replies], Awaitable[None]]


def beating_handler(resources: Resources, name: str, work: Work) -> "grpc.RpcMethodHandler[Any, Any]":
    async def with_beats(call: ServerCall) -> None:
        replies = Replies(call)
        try:
            await work(call, replies)
            await replies.finish()
        except Error as error:
            if error.reason != Reason.PEER_STALLED:
                await replies.finish()
            raise
        finally:
            replies.stop()

    return stream_handler(resources, name, with_beats)


async def read_request(call: ServerCall, request_type: type[Request]) -> Request:
    message = await call.read_request()
    await call.admit_description(len(message))
    request = frames.parse(request_type, message)
    check_all_fields(request)
    return request
