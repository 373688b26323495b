"""The servers of one client. Calls go to each in turn, and are tried again when that may help."""

import itertools
import math
import os
import random
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import TypeVar

from restride.cancellation import Cancellation
from restride.errors import Error, InputError, sanitize
from restride.reasons import Reason
from restride.remote.protocol import features
from restride.remote.protocol.connections import bearer
from restride.remote.transport.channels import Dialer, Endpoint, TlsChoice, parse_addresses
from restride.remote.transport.interface import client_closed

Result = TypeVar("Result")

# An address that has never answered is more likely mistyped than restarting.
_FIRST_CONTACT_SECONDS = 3.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 1.0
_JITTER = random.SystemRandom()

_PATIENCE_SECONDS: dict[str, float] = {
    Reason.SERVER_UNAVAILABLE: 20.0,
    Reason.SERVER_DRAINING: 20.0,
    Reason.STREAM_TRUNCATED: 20.0,
    Reason.PEER_STALLED: 20.0,
    Reason.QUEUE_FULL: 120.0,
}
"""The failures that may pass, and for how long a call with no timeout is tried again after the first of them."""
_inherited: list[list[Endpoint]] = []
"""A parent's channels. To use or even to free one in a forked child can hang."""


class Servers:
    def __init__(self, address: str | Sequence[str], timeout: float | None, token: str | None, tls: TlsChoice) -> None:
        if isinstance(timeout, bool) or not (timeout is None or (isinstance(timeout, int | float) and timeout > 0)):
            raise InputError(
                Reason.INVALID_TIMEOUT, f"timeout is {sanitize(timeout)}. Expected seconds above 0, or None."
            )
        self._targets, self._dialer = parse_addresses(address), Dialer(tls)
        # gRPC's deadlines overflow long before a float does.
        self.timeout_seconds = None if timeout is None else min(timeout, 1e7)
        if token is None:
            token = os.environ.get("RESTRIDE_TOKEN") or os.environ.get("RESTRIDE_READ_TOKEN", "")
        self.metadata = features.as_metadata([features.Feature.STRICT_REQUESTS])
        if authorization := bearer(token):
            self.metadata += (("authorization", authorization),)
        self._answered = self._closed = False
        self._lock, self._endpoints = threading.Lock(), list[Endpoint]()

    def deadline(self) -> float | None:
        """That of a call which starts now, on the clock of `time.monotonic`."""
        return None if self.timeout_seconds is None else time.monotonic() + self.timeout_seconds

    def retrying(
        self,
        attempt: Callable[[Endpoint], Result],
        deadline: float | None,
        cancellation: Cancellation | None,
        least_attempts: int = 1,
    ) -> Result:
        """Tries one server after another. With no deadline, patience starts to run out after `least_attempts`."""
        failures, first_failure = 0, math.inf
        while True:
            endpoint = self._next_endpoint()
            try:
                result = attempt(endpoint)
            except Error as error:
                self._check_open()
                failures, first_failure = failures + 1, min(first_failure, time.monotonic())
                if failures < least_attempts:
                    first_failure = time.monotonic()
                pause_seconds = self._pause_after(error, failures, first_failure, deadline)
                if pause_seconds is None:
                    raise
                endpoint.rest()
                with endpoint.reconnecting():
                    _pause(pause_seconds, cancellation)
            except Exception:
                # Another thread may have closed the channel or a segment under this call.
                self._check_open()
                raise
            else:
                self._answered = True
                return result

    def note_answer(self) -> None:
        self._answered = True

    def may_pass(self, error: Error) -> bool:
        """Whether waiting may cure it. It cannot cure an address that has never answered."""
        return self._answered and error.reason in _PATIENCE_SECONDS

    def _pause_after(self, error: Error, failures: int, first_failure: float, deadline: float | None) -> float | None:
        """The seconds to wait before the next try, or None to give up."""
        if error.reason not in _PATIENCE_SECONDS:
            return None
        self._answered |= error.reason != Reason.SERVER_UNAVAILABLE
        if deadline is None:
            deadline = first_failure + (_PATIENCE_SECONDS[error.reason] if self._answered else _FIRST_CONTACT_SECONDS)
        if failures < len(self._targets):
            return 0.0
        longest = _FIRST_PAUSE_SECONDS * 2.0 ** min(failures - len(self._targets), 10)
        pause_seconds = min(longest, _LONGEST_PAUSE_SECONDS) * _JITTER.uniform(0.5, 1)
        # The last try keeps enough time to fail with its own cause.
        left_seconds = deadline - time.monotonic() - 0.1
        return min(pause_seconds, left_seconds) if left_seconds > 0 else None

    def _next_endpoint(self) -> Endpoint:
        with self._lock:
            self._check_open()
            if not self._endpoints:
                self._endpoints = [Endpoint(target, self._dialer) for target in self._targets]
                # Many short-lived clients must not all begin with the same server.
                self._turns = itertools.count(_JITTER.randrange(len(self._targets)))
            if len(self._endpoints) == 1:
                return self._endpoints[0]
            now = time.monotonic()
            if choices := [endpoint for endpoint in self._endpoints if endpoint.rests_until <= now]:
                return choices[next(self._turns) % len(choices)]
            return min(self._endpoints, key=lambda endpoint: endpoint.rests_until)

    def _check_open(self) -> None:
        if self._closed:
            raise client_closed() from None

    def after_fork(self) -> None:
        """Has a forked child open channels of its own."""
        _inherited.append(self._endpoints)
        self._lock, self._endpoints = threading.Lock(), []

    def close(self) -> None:
        with self._lock:
            endpoints, self._endpoints, self._closed = self._endpoints, [], True
        for endpoint in endpoints:
            endpoint.channel.close()


def _pause(seconds: float, cancellation: Cancellation | None) -> None:
    woken = threading.Event()
    with cancellation.stopping(woken.set) if cancellation else nullcontext():
        woken.wait(seconds)
