"""What an operation needs from the process that carries it out: the server's own, or a worker."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, Self

from restride.remote.protocol.operations import Operation
from restride.tensors.dtypes import Array
from restride.v1.exchange_pb2 import SharedMemoryOffer
from restride_server.rpc.admission import NoRoomError
from restride_server.rpc.call import ServerCall
from restride_server.rpc.planning import PlannedCall
from restride_server.rpc.request_size import MOST_TENSORS, plan_bytes
from restride_server.rpc.segments import Segment
from restride_server.rpc.settings import Settings
from restride_server.rpc.threads import Result
from restride_server.service.job import Job

# A response is held as a message, as serialized bytes, inside its frame and by gRPC.
_RESPONSE_COPIES = 4
# An array that views a buffer, and the kernel's hold on it.
_BUFFER_BYTES = 512
# Such a request is planned in a few milliseconds.
_SMALL_DESCRIPTION_BYTES = 8 << 10
_COPY_BYTES = 1024
# A job's overhead is counted from this size up. Below it, the lease is the larger of data and overhead.
_NOTABLE_BYTES = 64 << 10


class Cost(NamedTuple):
    """What a planned job needs, besides its plan."""

    input_bytes: int
    output_bytes: int
    scratch_bytes: int
    overhead_bytes: int
    """Its messages and its views of the buffers."""
    copy_count: int

    @classmethod
    def of(cls, planned: PlannedCall, messages_bytes: int) -> Self:
        job, input_sizes_bytes = planned
        views_bytes = _BUFFER_BYTES * (len(input_sizes_bytes) + len(job.output_sizes_bytes))
        overhead_bytes = messages_bytes + views_bytes + _RESPONSE_COPIES * job.response.ByteSize()
        sizes_bytes = sum(input_sizes_bytes), sum(job.output_sizes_bytes), job.scratch_bytes
        return cls(*sizes_bytes, overhead_bytes, len(job.plan or ()))

    @property
    def data_bytes(self) -> int:
        return self.input_bytes + self.output_bytes + self.scratch_bytes


class Host(Protocol):
    """Either `admit` method may end the attempt, which then starts again from the request."""

    settings: Settings
    is_duplex: bool
    """Whether a read can go on while a write waits. If not, no result may be sent until the input is complete."""

    def admit_plan(self, operation: Operation[Any, Any], request: Any, tensor_count: int) -> None: ...

    def admit_job(self, cost: Cost) -> None: ...

    async def plan(self, work: Callable[[], Result], *, inline: bool = False) -> Result:
        """`inline` is for work that is shorter than the trip to a thread."""

    async def run(self, job: Job[Any], inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        """Fills every byte of the outputs, whatever they held before."""

    async def read(self) -> bytes | None:
        """The client's next message, or None once it has stopped sending."""

    async def write(self, message: bytes) -> None: ...

    def offer_shared_memory(self) -> SharedMemoryOffer | None:
        """Its ticket is good until nothing of this call can write any more."""

    def segment(self, key: bytes) -> Array:
        """The memory of a segment that a client has handed over."""


class NeedsWorkerError(Exception):
    """The plan may be too large or too slow for the server's own process."""


class LocalHost:
    """The server's own process, which suits the operations whose plans are small."""

    is_duplex = True

    def __init__(self, call: ServerCall, description_bytes: int) -> None:
        self.settings = call.resources.settings
        self.read, self.write = call.read, call.write
        self._call = call
        self._is_small = description_bytes <= _SMALL_DESCRIPTION_BYTES
        self._plan_bytes = plan_bytes(description_bytes)

    def admit_plan(self, operation: Operation[Any, Any], request: Any, tensor_count: int) -> None:
        self._call.operation = operation.name
        if operation.unbounded_plan(request) or tensor_count > MOST_TENSORS:
            raise NeedsWorkerError
        self._plan_bytes = max(self._plan_bytes, plan_bytes(0, tensor_count))
        if self._plan_bytes > max(_NOTABLE_BYTES, self._call.lease.size_bytes):
            self._resize(self._plan_bytes)

    def admit_job(self, cost: Cost) -> None:
        self._call.input_bytes, self._call.output_bytes = cost.input_bytes, cost.output_bytes
        rest_bytes = cost.overhead_bytes + max(self._plan_bytes, cost.copy_count * _COPY_BYTES)
        is_notable = rest_bytes > _NOTABLE_BYTES
        self._resize(cost.data_bytes + rest_bytes if is_notable else max(cost.data_bytes, rest_bytes))

    def _resize(self, size_bytes: int) -> None:
        """A job whose data alone fits may have the whole budget, and a little more for its small plan."""
        size_bytes = min(size_bytes, self.settings.memory_limit_bytes)
        if not self._call.resize(size_bytes):
            raise NoRoomError(size_bytes)

    async def plan(self, work: Callable[[], Result], *, inline: bool = False) -> Result:
        return await self._call.resources.threads.plan(work, inline=inline, small=self._is_small)

    async def run(self, job: Job[Any], inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        await self._call.resources.threads.run(job, inputs, outputs)

    def offer_shared_memory(self) -> SharedMemoryOffer | None:
        return offer_shared_memory(self._call)

    def segment(self, key: bytes) -> Array:
        return use_segment(self._call, key).memory


def offer_shared_memory(call: ServerCall) -> SharedMemoryOffer | None:
    segments = call.resources.segments
    return None if segments is None else call.cleanup.enter_context(segments.offering())


def use_segment(call: ServerCall, key: bytes) -> Segment:
    segments, budget = call.resources.segments, call.resources.budget
    assert segments is not None, "a placement follows an offer"
    call.transport, call.lease.is_elsewhere = "shared_memory", True
    segment = call.cleanup.enter_context(segments.using(key))
    # The placement's other segments count as idle until they too are in use.
    asyncio.get_running_loop().call_soon(segments.shed, budget.limit_bytes - budget.used_bytes)
    return segment
