"""What the calls of one server share."""

import asyncio
import gc

from restride.remote.protocol import memfd
from restride_server.rpc import memory, metrics
from restride_server.rpc.admission import Budget, Shedder
from restride_server.rpc.intake import Intake
from restride_server.rpc.processes.forks import Forks
from restride_server.rpc.segments import Segments
from restride_server.rpc.settings import Settings
from restride_server.rpc.threads import Threads

# Getting memory back takes as long as a copy, so a short pause between calls must not return it.
_IDLE_SECONDS = 1.5
_LEAST_RESERVE_BYTES = 16 << 20
# Mapped libraries, the process that forks workers, and what can arrive between two measurements.
_UNMEASURED_BYTES = 80 << 20


class Resources:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        limit_bytes = settings.memory_limit_bytes
        self.budget = Budget(limit_bytes, max(limit_bytes // 16, _LEAST_RESERVE_BYTES))
        self.intake = Intake(limit_bytes, settings.message_limit_bytes, lambda: self.waiting > settings.queue_limit)
        self.shedder = Shedder(self._excess_bytes)
        self.threads = Threads()
        self.forks = Forks()
        self.segments = Segments() if settings.shared_memory and memfd.SUPPORTED else None
        self.active_calls = 0
        self.admitted_bytes = 0
        """Since memory was last returned."""
        self.draining = False
        metrics.watch(
            memory_limit_bytes=lambda: self.budget.limit_bytes,
            memory_in_use_bytes=lambda: self.budget.used_bytes,
            queue_length=lambda: self.waiting,
            active_calls=lambda: self.active_calls,
            shared_segments=lambda: len(self.segments or ()),
        )

    @property
    def waiting(self) -> int:
        """The length of the queue: calls that wait for memory, or to be read."""
        return self.budget.waiting + self.intake.waiting

    def make_room(self, size_bytes: int) -> None:
        """Idle segments stay mapped only within the part of the budget that no job holds."""
        self.admitted_bytes += size_bytes
        if self.segments:
            self.segments.shed(self.budget.limit_bytes - self.budget.used_bytes + size_bytes)

    def _excess_bytes(self) -> int:
        """How far the server is past the memory that it may use, once it has returned what lies idle."""
        elsewhere_bytes = sum(lease.size_bytes for lease in self.budget.leases if lease.is_elsewhere)
        allowed_bytes = memory.promised_bytes(self.budget.limit_bytes) - _UNMEASURED_BYTES - elsewhere_bytes
        if memory.private_bytes() + (self.segments.idle_bytes if self.segments else 0) <= allowed_bytes:
            return 0
        self._return_memory()
        return memory.private_bytes() - allowed_bytes

    async def return_idle_memory(self) -> None:
        while True:
            before_bytes = self.admitted_bytes
            await asyncio.sleep(_IDLE_SECONDS)
            quiet = self.admitted_bytes - before_bytes < 1 << 20 and self.budget.used_bytes < 1 << 20
            if quiet and self.admitted_bytes >= 1 << 20:
                self.admitted_bytes = 0
                gc.collect()
                self._return_memory()

    def _return_memory(self) -> None:
        if self.segments:
            self.segments.shed(0)
        memory.return_freed_buffers()
