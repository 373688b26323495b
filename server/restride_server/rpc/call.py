"""One call's life at the server: its peer, its lease, its status, and its line in the log."""

import asyncio
import logging
import random
import time
import traceback
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import Any

import grpc

from restride.errors import Error, InputError, sanitize
from restride.reasons import Reason
from restride.remote.protocol import features, frames, statuses
from restride_server.rpc import metrics
from restride_server.rpc.admission import check_fits, draining, queue_full, spelled
from restride_server.rpc.intake import SMALL_REQUEST_BYTES
from restride_server.rpc.logs import log
from restride_server.rpc.request_size import REQUEST_COPIES, check_tensors_fit, plan_bytes
from restride_server.rpc.resources import Resources
from restride_server.rpc.threads import Result

# gRPC drops an oversized message as soon as it sees its length.
_AT_ONCE_SECONDS = 0.25


class ServerCall:
    def __init__(self, resources: Resources, context: Any, operation: str, transport: str) -> None:
        self.resources = resources
        self.context = context
        self.operation = operation
        self.transport = transport
        self.input_bytes = self.output_bytes = 0
        self.details: dict[str, object] = {}
        """More fields for its line in the log."""
        self._request_id = ""
        self._read_seconds = 0.0
        """How long the peer has kept this call waiting since it last sent a fair amount."""
        self._writing: asyncio.Timeout | None = None
        self.lease = resources.budget.new_lease()
        self.cleanup = ExitStack()
        """Closed when the work has ended."""
        self._held_bytes = 0
        self._metadata = context.invocation_metadata() or ()

    async def read_request(self) -> bytes:
        """The one message of a call that is not a stream of frames."""
        if (message := await self.read_first()) is None:
            raise InputError(Reason.MALFORMED_MESSAGE, "the call has no request message.")
        return message

    async def read_first(self) -> bytes | None:
        """The call's first message. It is read in turn, unless there is reason to expect a small one."""
        stated_bytes = self._stated_bytes()
        async with self.resources.shedder.watching():
            if stated_bytes is not None and stated_bytes <= SMALL_REQUEST_BYTES:
                return await self._read_first(is_small=True)
            sender = self.context.peer(), self.operation
            return await self.resources.intake.pace(self._read_first, sender, is_large=stated_bytes is not None)

    def _stated_bytes(self) -> int | None:
        text = dict(self._metadata).get(frames.REQUEST_BYTES_KEY, "")
        if not (text.isascii() and text.isdigit() and len(text) < 20):
            return None
        if int(text) > self.resources.settings.message_limit_bytes:
            raise self._too_large(f"the request has {text} bytes, which is")
        return int(text)

    async def _read_first(self, is_small: bool = False) -> bytes | None:
        start = time.monotonic()
        if (message := await self._read()) is not None:
            self.hold(len(message))
            return message
        # gRPC reports an oversized message, a cancellation and an empty stream alike. Only the last leaves it open.
        is_at_once = time.monotonic() - start < _AT_ONCE_SECONDS
        try:
            await asyncio.sleep(_AT_ONCE_SECONDS)
        except asyncio.CancelledError:
            if is_small or not is_at_once or self._is_past_deadline():
                raise
            raise self._too_large("unless the client cancelled just as it began to send, the request is") from None
        return None

    def _too_large(self, subject: str) -> InputError:
        limit = spelled(self.resources.settings.message_limit_bytes)
        message = f"{subject} too large for the server's --message-limit of {limit}. Use the Exchange RPC."
        return InputError(Reason.REQUEST_TOO_LARGE, message, "RESOURCE_EXHAUSTED")

    async def read(self) -> bytes | None:
        """The next message, or None once the peer has stopped sending."""
        if self.lease.size_bytes >= self.resources.settings.message_limit_bytes:
            return await self._read()
        async with self.resources.shedder.watching(is_admitted=self.lease.size_bytes > 0):
            return await self._read()

    async def _read(self) -> bytes | None:
        start = time.monotonic()
        try:
            async with asyncio.timeout(self.resources.settings.stall_seconds - self._read_seconds):
                message = await self.context.read()
        except TimeoutError:
            raise self._stalled("sent") from None
        except grpc.aio.BaseError:
            raise asyncio.CancelledError from None
        if message is grpc.aio.EOF:
            return None
        # Each 16 KiB earns a second, so that a trickle cannot hold memory for ever.
        self._read_seconds = max(0.0, self._read_seconds + time.monotonic() - start - len(message) / (16 << 10))
        # A client that sends everything before it reads anything has not stalled.
        if self._writing and not self._writing.expired():
            self._writing.reschedule(asyncio.get_running_loop().time() + self.resources.settings.stall_seconds)
        return message  # type: ignore[no-any-return]

    async def write(self, message: bytes) -> None:
        try:
            async with asyncio.timeout(self.resources.settings.stall_seconds) as self._writing:
                await self.context.write(message)
        except TimeoutError:
            raise self._stalled("read") from None
        except grpc.aio.BaseError:
            raise asyncio.CancelledError from None
        finally:
            self._writing = None

    def _stalled(self, verb: str) -> Error:
        seconds = self.resources.settings.stall_seconds
        message = f"the client {verb} next to nothing for {seconds:g} seconds, the server's --stall-timeout."
        return Error(Reason.PEER_STALLED, message, "DEADLINE_EXCEEDED")

    def hold(self, size_bytes: int) -> None:
        """Says how much of its request the call holds outside its lease, until it is next admitted."""
        if size_bytes != self._held_bytes:
            self.resources.intake.hold(size_bytes - self._held_bytes)
            self._held_bytes = size_bytes

    def check_request_fits(self, size_bytes: int) -> None:
        limit_bytes = self.resources.budget.limit_bytes
        check_fits(size_bytes * REQUEST_COPIES, limit_bytes, f"a request of {size_bytes} bytes needs")

    async def admit_description(self, description_bytes: int, tensor_count: int = 0) -> None:
        """Makes the lease large enough to parse and plan a request in this process. A large one is planned alone."""
        self.check_request_fits(description_bytes)
        limit_bytes = self.resources.budget.limit_bytes
        check_tensors_fit(tensor_count, limit_bytes)
        self.hold(description_bytes)
        await self.admit_job(min(plan_bytes(description_bytes, tensor_count), limit_bytes))

    async def admit_job(self, size_bytes: int) -> None:
        """Makes the call's lease this large. It may wait, and then first gives up what it had."""
        check_fits(size_bytes, self.resources.budget.limit_bytes)
        if not self.resize(size_bytes):
            if self.resources.waiting >= self.resources.settings.queue_limit:
                raise queue_full(f"{self.resources.waiting} calls wait already")
            async with self.resources.shedder.watching():
                await self.resources.budget.acquire(self.lease, size_bytes)
            self._on_admission(size_bytes)

    def resize(self, size_bytes: int) -> bool:
        """As `admit_job`, but if there is no room now, nothing changes."""
        growth_bytes = size_bytes - self.lease.size_bytes
        if is_resized := self.resources.budget.resize(self.lease, size_bytes):
            self._on_admission(growth_bytes)
        return is_resized

    def _on_admission(self, growth_bytes: int) -> None:
        self.hold(0)
        if growth_bytes > 0:
            self.resources.make_room(growth_bytes)

    def release(self) -> None:
        self.resize(0)

    async def carry_out(self, work: Callable[["ServerCall"], Awaitable[Result]]) -> Result | Error:
        """Runs the call's work, and accounts for it. A failure comes back as a value, with the memory freed."""
        start, outcome = time.monotonic(), None
        self.resources.active_calls += 1
        try:
            if self.resources.draining:
                raise draining()
            await self._confirm_features()
            with self.cleanup:
                return await work(self)
        except BaseException as failure:
            outcome = self._as_error(failure)
            # The frames hold the buffers, and a traceback may live long.
            traceback.clear_frames(failure.__traceback__)
            self.release()
            if not isinstance(failure, Exception):
                raise
            return outcome
        finally:
            self.resources.active_calls -= 1
            # The response leaves first.
            asyncio.get_running_loop().call_soon(self._account, outcome, time.monotonic() - start)

    async def _confirm_features(self) -> None:
        if needed := features.named_in(self._metadata):
            features.check_available(needed, features.Feature, "the server")
            try:
                await self.context.send_initial_metadata(features.as_metadata(needed))
            except grpc.aio.BaseError:
                raise asyncio.CancelledError from None

    def _as_error(self, failure: BaseException) -> Error:
        if isinstance(failure, Error):
            return type(failure)(failure.reason, failure.message, failure.status)
        if isinstance(failure, asyncio.CancelledError):
            status = "DEADLINE_EXCEEDED" if self._is_past_deadline() else "CANCELLED"
            return Error(status, "the client stopped the call.", status)
        if isinstance(failure, MemoryError):
            return Error(
                Reason.OUT_OF_MEMORY, "the server ran out of memory. Lower --memory-limit.", "RESOURCE_EXHAUSTED"
            )
        log(logging.ERROR, "unexpected error", request_id=self.request_id(), traceback=traceback.format_exc().rstrip())
        return Error(
            Reason.INTERNAL, f"the server failed. Its log has the cause, under {self.request_id()}.", "INTERNAL"
        )

    def _is_past_deadline(self) -> bool:
        left_seconds = self.context.time_remaining()
        return bool(left_seconds is not None and left_seconds < 0.01)

    def request_id(self) -> str:
        """The client's, or else a new one."""
        if not self._request_id:
            given = dict(self._metadata).get(statuses.REQUEST_ID_KEY)
            self._request_id = sanitize(given) if given and given.isascii() else f"{random.getrandbits(64):016x}"
        return self._request_id

    def set_status(self, error: Error) -> None:
        self.context.set_code(error.code)
        self.context.set_details(statuses.status_text(error.message))
        self.context.set_trailing_metadata((*statuses.trailers(error), (statuses.REQUEST_ID_KEY, self.request_id())))

    def _account(self, error: Error | None, seconds: float) -> None:
        code = error.status if error else "OK"
        metrics.count_call(self.operation, self.transport, code, seconds, self.input_bytes, self.output_bytes)
        log(
            logging.WARNING if error else logging.INFO,
            "call",
            request_id=self.request_id(),
            operation=self.operation,
            transport=self.transport,
            code=code,
            milliseconds=round(seconds * 1000, 3),
            input_bytes=self.input_bytes,
            output_bytes=self.output_bytes,
            **self.details,
            **({"reason": error.reason, "message": sanitize(error.message)} if error else {}),
        )
