"""The server's side of a call that a worker carries out. The lease follows the worker's measured size."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from typing import Any

import psutil

from restride.remote.protocol.operations import Operation
from restride_server.rpc.admission import NoRoomError, never_fits
from restride_server.rpc.call import ServerCall
from restride_server.rpc.host import Cost, offer_shared_memory, use_segment
from restride_server.rpc.memory import private_bytes
from restride_server.rpc.processes.link import PLAN_FORM, ServerEnd
from restride_server.rpc.request_size import REQUEST_COPIES, plan_bytes
from restride_server.rpc.settings import Settings
from restride_server.rpc.threads import outlast

_MEASURE_SECONDS = 0.005
# The pages that a worker copies from the fork server as it touches them, its page tables, and frames on their way.
_WORKER_BYTES = 10 << 20


def first_lease_bytes(settings: Settings, request_bytes: int, description_bytes: int) -> int:
    """A guess. The lease grows with the plan, and a good guess only makes it likelier that there is room for that."""
    guess_bytes = min(plan_bytes(description_bytes), settings.memory_limit_bytes // 4)
    return min(_WORKER_BYTES + request_bytes * REQUEST_COPIES + guess_bytes, settings.memory_limit_bytes)


async def carry_out(
    call: ServerCall, operation: Operation[Any, Any] | None, parts: Sequence[bytes], description_bytes: int
) -> bytes:
    """As `perform`, in a new worker."""
    forks = call.resources.forks
    async with AsyncExitStack() as planning:
        await planning.enter_async_context(forks.lane(description_bytes))
        async with forks.worker() as (link, process):
            call.lease.is_elsewhere = True
            meter = _Meter(call, process, sum(map(len, parts)))
            await link.send((call.resources.settings, operation and operation.name), parts)
            while True:
                (verb, argument), data = await (link.receive() if meter.is_settled else meter.watch(link))
                match verb:
                    case "plan":
                        call.operation = argument
                        await link.send(None)
                    case "job":
                        meter.settle(argument)
                        await planning.aclose()
                        await link.send(None)
                    case "read":
                        message = await call.read()
                        await link.send(message is not None, [message or b""])
                    case "write":
                        await call.write(data)
                    case "offer":
                        offer = offer_shared_memory(call)
                        await link.send(None, [offer.SerializeToString()] if offer else [])
                    case "segment":
                        socket.send_fds(link.connection, [b"\0"], [use_segment(call, argument).descriptor])
                    case "failed":
                        raise argument
                    case _:
                        return data


async def plan_form(
    call: ServerCall, request: bytes, held_bytes: int, reserve: Callable[[int], Awaitable[None]]
) -> bytes:
    """As `plan_model`, in a new worker, from pickled arguments to a pickled result.

    The server holds `held_bytes` for the call meanwhile. `reserve` is told what the plan will take, before it comes.
    """
    forks = call.resources.forks
    async with forks.lane(len(request)), forks.worker() as (link, process):
        call.lease.is_elsewhere = True
        try:
            meter = _Meter(call, process, len(request) + held_bytes, "planning these tensors")
            await link.send((call.resources.settings, PLAN_FORM), [request])
            while True:
                (verb, argument), data = await meter.watch(link)
                match verb:
                    case "form":
                        await reserve(argument)
                        await link.send(None)
                    case "failed":
                        raise argument
                    case _:
                        return data
        finally:
            call.lease.is_elsewhere = False


class _Meter:
    def __init__(
        self, call: ServerCall, process: psutil.Process, request_bytes: int, work: str = "planning this request"
    ) -> None:
        self.is_settled = False
        self._work = work
        self._call, self._process = call, process
        self._limit_bytes = call.resources.budget.limit_bytes
        self._request_bytes = request_bytes
        self._inherited_bytes = private_bytes(process)
        self._peak_bytes = 0

    async def watch(self, link: ServerEnd) -> tuple[Any, bytes]:
        """The worker's next message. Until it comes, the lease keeps ahead of the plan."""
        message = asyncio.create_task(link.receive())
        try:
            while not (await asyncio.wait([message], timeout=_MEASURE_SECONDS))[0]:
                need_bytes = self._measure()
                self._check(need_bytes, f"{self._work} takes more than")
                if self._capped(need_bytes * 9 // 8) > self._call.lease.size_bytes:
                    self._resize(self._capped(need_bytes * 5 // 4), or_wait_for_bytes=self._capped(need_bytes * 2))
            return message.result()
        finally:
            message.cancel()
            await outlast(message)

    def settle(self, cost: Cost) -> None:
        """The plan is made. The lease becomes what it has kept, and what its job needs."""
        self._call.input_bytes, self._call.output_bytes = cost.input_bytes, cost.output_bytes
        need_bytes = self._measure() + cost.data_bytes + cost.overhead_bytes
        self._check(need_bytes, "the job and its plan need")
        again_bytes = self._capped(max(need_bytes, self._peak_bytes) * 5 // 4)
        self._resize(self._capped(need_bytes), or_wait_for_bytes=again_bytes)
        self.is_settled = True

    def _measure(self) -> int:
        size_bytes = max(private_bytes(self._process) - self._inherited_bytes, 0) + self._request_bytes
        self._peak_bytes = max(self._peak_bytes, size_bytes)
        return size_bytes

    def _check(self, need_bytes: int, what: str) -> None:
        """A call that has the whole budget may pass it by a quarter, so that data of that size can have a plan."""
        if need_bytes > self._limit_bytes + max(self._limit_bytes // 4, _WORKER_BYTES):
            raise never_fits(need_bytes, self._limit_bytes, what)

    def _capped(self, size_bytes: int) -> int:
        return min(size_bytes + _WORKER_BYTES, self._limit_bytes)

    def _resize(self, size_bytes: int, or_wait_for_bytes: int) -> None:
        if not self._call.resize(size_bytes):
            raise NoRoomError(or_wait_for_bytes)
