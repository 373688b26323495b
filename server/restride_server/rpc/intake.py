"""Paces the reading of requests whose size is unknown.

gRPC tells a message's size only once all of it is in memory, and a read cannot be paused. So such requests take turns,
and each counts as the largest message until it has arrived. Three rules keep a small request from waiting for others:

- A sender whose last request was small needs no turn for its next one.
- A turn is lost when no data is arriving. The slow sender's read goes on, under the watch of the `Shedder`.
- One extra turn goes to the newest request, in case it is small. If it proves large, it adds to what waiting calls
  hold, so the extra turn then pauses. It needs no pause while the queue is full, since a large request is then refused.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable

from cachetools import FIFOCache

from restride_server.rpc.memory import private_bytes

SMALL_REQUEST_BYTES = 512 << 10
"""A request that is expected to be no larger needs no turn."""

_LEAST_TURNS = 4
_LONGEST_TURN_SECONDS = 1.0
# Turns are lost after two reviews in a row with no request completed and less growth than this.
_REVIEW_SECONDS, _ARRIVING_BYTES = 0.025, 512 << 10
# The extra turn's pause, and for how long a request counts as new.
_PAUSE_SECONDS, _NEW_SECONDS = 0.5, 1.0
_REMEMBERED_SENDERS = 4096

_Turn = asyncio.Future[None]


class Intake:
    def __init__(self, memory_limit_bytes: int, message_limit_bytes: int, is_overfull: Callable[[], bool]) -> None:
        self._message_bytes = message_limit_bytes
        self._room_bytes = max(memory_limit_bytes // 8, _LEAST_TURNS * message_limit_bytes)
        self._is_overfull = is_overfull
        self._queue: dict[_Turn, float] = {}
        """When each arrived."""
        self._turns: dict[_Turn, float] = {}
        """When each began."""
        self._extra_turn: _Turn | None = None
        self._paused_until = 0.0
        self._small_senders: FIFOCache[Hashable, bool] = FIFOCache(_REMEMBERED_SENDERS)
        self._review: asyncio.TimerHandle | None = None
        self._quiet_reviews = 0

    @property
    def waiting(self) -> int:
        return len(self._queue)

    async def pace(self, read: Callable[[], Awaitable[bytes | None]], sender: Hashable, is_large: bool) -> bytes | None:
        """Calls `read` when its turn has come. `is_large` is set if the sender has said so."""
        is_trusted = not is_large and self._small_senders.pop(sender, False)
        message = await (read() if is_trusted else self._in_turn(read))
        if len(message or b"") <= SMALL_REQUEST_BYTES:
            self._small_senders[sender] = True
        return message

    def hold(self, change_bytes: int) -> None:
        """Requests that have been read and wait for the budget take the room of further reads."""
        self._room_bytes -= change_bytes
        self._give_turns()

    async def _in_turn(self, read: Callable[[], Awaitable[bytes | None]]) -> bytes | None:
        turn = asyncio.get_running_loop().create_future()
        self._queue[turn] = time.monotonic()
        self._give_turns()
        try:
            await asyncio.shield(turn)
            message = await read()
            if turn is self._extra_turn and len(message or b"") > SMALL_REQUEST_BYTES:
                self._paused_until = time.monotonic() + _PAUSE_SECONDS
            return message
        finally:
            self._queue.pop(turn, None)
            if self._turns.pop(turn, None):
                self._quiet_reviews = -1
                # By then this call has been admitted, has joined the queue or has been refused.
                asyncio.get_running_loop().call_soon(self._give_turns)

    def _give_turns(self) -> None:
        while self._queue and (len(self._turns) + 1) * self._message_bytes <= self._room_bytes:
            self._begin(next(iter(self._queue)))
        if not self._queue:
            return
        now, (newest, arrival) = time.monotonic(), next(reversed(self._queue.items()))
        is_new = now - arrival < _NEW_SECONDS
        if self._extra_turn not in self._turns and ((is_new and now >= self._paused_until) or self._is_overfull()):
            self._extra_turn = newest
            self._begin(newest)
        if (self._turns or is_new) and not self._review:
            self._review = asyncio.get_running_loop().call_later(_REVIEW_SECONDS, self._end_slow_turns, private_bytes())

    def _begin(self, turn: _Turn) -> None:
        del self._queue[turn]
        self._turns[turn] = time.monotonic()
        self._quiet_reviews = min(self._quiet_reviews, 0)
        turn.set_result(None)

    def _end_slow_turns(self, before_bytes: int) -> None:
        self._review = None
        self._quiet_reviews = self._quiet_reviews + 1 if private_bytes() - before_bytes < _ARRIVING_BYTES else 0
        cutoff = time.monotonic() - (0 if self._quiet_reviews >= 2 else _LONGEST_TURN_SECONDS)
        self._turns = {turn: start for turn, start in self._turns.items() if start > cutoff}
        self._give_turns()
