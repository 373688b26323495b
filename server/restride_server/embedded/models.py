"""The model store, for a client with no server."""

import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from copy import deepcopy
from pathlib import Path

from restride.errors import Error, warn
from restride.reasons import Reason
from restride.remote.transport.interface import Fetched, Items, Session
from restride.v1.model_pb2 import (
    FetchRequest,
    PublishHeader,
    PublishResponse,
    TagRequest,
    VersionsRequest,
    VersionsResponse,
)
from restride_server.store.models import POLL_SECONDS, ModelStore, is_news
from restride_server.store.planner import Planner
from restride_server.store.publishing import new_attempt

_sleepers: set[threading.Event] = set()
"""The watchers in this process. A publish or a tag wakes them all, and each looks at its own store."""


def _wake_watchers() -> None:
    for sleeper in _sleepers.copy():
        sleeper.set()


class EmbeddedModels:
    timeout_seconds: float | None = None

    def __init__(
        self, location: object, cache_dir: Path | None, cache_limit_bytes: int | None, check_open: Callable[[], None]
    ) -> None:
        self._store, self._check_open = ModelStore(location, cache_dir, cache_limit_bytes), check_open
        self._has_answered = False
        """Whether the store has ever answered a watcher. If so, watchers wait out its failures."""

    def publish(self, session: Session, header: PublishHeader, items: Items) -> PublishResponse:
        self._tidy()
        # An attempt fills in what carries over, and the caller may repeat it.
        with closing(new_attempt(self._store, deepcopy(header))) as attempt:
            if (outcome := attempt.begin(session, Planner())) is None:
                for warning in attempt.warnings:
                    warn(warning)
                with closing(items(attempt.base_digests)) as data:
                    attempt.receive(session, data)
                outcome = attempt.commit(session, Planner())
        _wake_watchers()
        self._store.keep_newest(header.name, header.keep, outcome.version)
        return outcome

    @contextmanager
    def fetch(self, session: Session, request: FetchRequest) -> Iterator[Fetched]:
        (version, options), forms = self._store.resolve(request), self._store.forms
        if request.dry_run:
            yield Fetched(forms.planned_header(session, version, options, request, Planner()))
            return
        form = forms.obtain(session, version, options, Planner(), recheck=request.recheck)
        with form.entry.file as file:
            yield Fetched(forms.header(form, version, options, request), file)

    def wait(self, session: Session, name: str, tag: str, after: int) -> int:
        woken = threading.Event()
        _sleepers.add(woken)
        try:
            while True:
                self._check_open()
                session.check()
                woken.clear()
                try:
                    version, self._has_answered = self._store.watched(name, tag), True
                    if is_news(version, tag, after):
                        return version
                except Error as error:
                    if not (self._has_answered and error.reason == Reason.STORE_UNAVAILABLE):
                        raise
                woken.wait(POLL_SECONDS)
        finally:
            _sleepers.remove(woken)

    def versions(self, session: Session, request: VersionsRequest) -> list[VersionsResponse]:
        return self._store.versions(request)

    def tag(self, session: Session, request: TagRequest) -> None:
        self._store.tag(request)
        _wake_watchers()

    def models(self, session: Session) -> dict[str, list[int]]:
        return self._store.catalog.models()

    def delete(self, session: Session, name: str, version: int | None) -> list[int]:
        deleted = self._store.delete(name, version)
        self._tidy()
        return deleted

    def _tidy(self) -> None:
        """With no server, those who change the store collect its garbage."""
        with suppress(Error):
            self._store.tidy()
