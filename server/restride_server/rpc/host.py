"""What an operation needs from the process that carries it out: the server's own, or a worker."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, Self, TypeVar

from restride.remote.protocol.operations import Operation
from restride.tensors.dtypes import Array
from restride.v1.exchange_pb2 import SharedMemoryOffer
from restride_server.rpc.planning import PlannedCall
from restride_server.rpc.settings import Settings
from restride_server.service.job import Job

# A response is held as a message, as serialized bytes, inside its frame and by gRPC.
_RESPONSE_COPIES = 4
# An array that views a buffer, and the kernel's hold on it.
_BUFFER_BYTES = 512

Result = TypeVar("Result")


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
