"""A model store that this process uses directly, with no server."""

import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from restride.errors import Error, warn
from restride.reasons import Reason
from restride.remote.transport.interface import Fetched, Session, TensorBytes
from restride.v1.model_pb2 import FetchRequest, PublishHeader
from restride_server.store.models import POLL_SECONDS, ModelStore

_sleepers: set[threading.Event] = set()
"""The watchers in this process. A publish wakes them all, and each looks at its own store."""


class EmbeddedModels:
    def __init__(
        self, location: object, cache_dir: Path | None, cache_limit_bytes: int | None, check_open: Callable[[], None]
    ) -> None:
        self._store, self._check_open = ModelStore(location, cache_dir, cache_limit_bytes), check_open
        self._has_answered = False
        """Whether the store has ever answered a watcher. If so, watchers wait out its failures."""

    def publish(self, session: Session, header: PublishHeader, data: TensorBytes) -> int:
        self._check_open()
        self._tidy()
        with closing(self._store.publication(header)) as publication:
            version = publication.begin(session)
            for warning in publication.warnings:
                warn(warning)
            if version is None:
                with closing(data()) as parts:
                    for part in parts:
                        publication.write(part)
                version = publication.commit(session)
        for sleeper in _sleepers.copy():
            sleeper.set()
        self._store.keep_newest(header.name, header.keep)
        return version

    @contextmanager
    def fetch(self, session: Session, request: FetchRequest) -> Iterator[Fetched]:
        self._check_open()
        (version, options), forms = self._store.resolve(request), self._store.forms
        if request.dry_run:
            yield Fetched(forms.planned_header(session, version, options))
            return
        form = forms.obtain(session, version, options)
        with form.entry.file as file:
            yield Fetched(forms.header(form, version, options, request), file)

    def wait(self, session: Session, name: str, after: int) -> int:
        woken = threading.Event()
        _sleepers.add(woken)
        try:
            while True:
                self._check_open()
                session.check()
                woken.clear()
                try:
                    newest, self._has_answered = self._store.catalog.newest_number(name), True
                    if newest > after:
                        return newest
                except Error as error:
                    if not (self._has_answered and error.reason == Reason.STORE_UNAVAILABLE):
                        raise
                woken.wait(POLL_SECONDS)
        finally:
            _sleepers.remove(woken)

    def versions(self, session: Session) -> dict[str, list[int]]:
        self._check_open()
        return self._store.catalog.models()

    def delete(self, session: Session, name: str, version: int | None) -> list[int]:
        self._check_open()
        deleted = self._store.delete(name, version)
        self._tidy()
        return deleted

    def _tidy(self) -> None:
        """With no server, those who change the store collect its garbage."""
        with suppress(Error):
            self._store.tidy()
