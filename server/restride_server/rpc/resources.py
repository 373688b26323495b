"""What the calls of one server share."""

import asyncio
import os

from restride_server.rpc import memory, metrics
from restride_server.rpc.admission import Budget
from restride_server.rpc.segments import Segments
from restride_server.rpc.settings import Settings
from restride_server.rpc.workers import Workers

# Getting memory back takes as long as a copy, so a short pause between calls must not return it.
_IDLE_SECONDS = 1.5
_LEAST_INTAKE = 4
# Small calls that arrive together wait only for the event loop, which is no cause to refuse them.
_BURST_CALLS = 4096


class Resources:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.budget = Budget(settings.memory_limit_bytes, settings.queue_limit)
        self.planning = Budget(settings.memory_limit_bytes // 4, settings.queue_limit)
        """For large requests and their plans. A call takes from this first, so the two budgets cannot deadlock."""
        intake_bytes = max(settings.memory_limit_bytes // 8, _LEAST_INTAKE * settings.message_limit_bytes)
        self.intake = Budget(intake_bytes, settings.queue_limit + _BURST_CALLS)
        """For unary requests that are being read. Each counts as the largest message."""
        self.workers = Workers()
        self.segments = Segments() if settings.shared_memory and hasattr(os, "memfd_create") else None
        self.active_calls = 0
        self.admitted_bytes = 0
        """Since memory was last returned."""
        self.draining = False
        metrics.watch(
            memory_limit_bytes=lambda: self.budget.limit_bytes,
            memory_in_use_bytes=lambda: self.budget.used_bytes,
            queue_length=lambda: self.budget.waiting + self.planning.waiting + self.intake.waiting,
            active_calls=lambda: self.active_calls,
            shared_segments=lambda: len(self.segments or ()),
        )

    def make_room(self, size_bytes: int) -> None:
        """Idle segments stay mapped only within the part of the budget that no job holds."""
        self.admitted_bytes += size_bytes
        if self.segments:
            self.segments.shed(self.budget.limit_bytes - self.budget.used_bytes + size_bytes)

    async def return_idle_memory(self) -> None:
        while True:
            before_bytes = self.admitted_bytes
            await asyncio.sleep(_IDLE_SECONDS)
            quiet = self.admitted_bytes - before_bytes < 1 << 20 and self.budget.used_bytes < 1 << 20
            if quiet and self.admitted_bytes >= 1 << 20 and not self.planning.used_bytes:
                self.admitted_bytes = 0
                if self.segments:
                    self.segments.shed(0)
                memory.return_freed_buffers()
