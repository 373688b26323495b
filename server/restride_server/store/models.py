"""The model store as its two users see it: the server, and a client with no server. Every call here blocks."""

import math
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from restride import arguments
from restride.errors import Error, InputError, sanitize, warn
from restride.reasons import Reason
from restride.remote.protocol.models import check_name, check_tag
from restride.v1.model_pb2 import FetchRequest, TagRequest, VersionsRequest, VersionsResponse
from restride.v1.pack_pb2 import PackOptions
from restride_server.store import targets
from restride_server.store.cache import DEFAULT_LIMIT_BYTES, Cache
from restride_server.store.catalog import Catalog, Version
from restride_server.store.copies import LocalCopies
from restride_server.store.forms import Forms
from restride_server.store.index import Indexes
from restride_server.store.objects import open_objects, side_by_side
from restride_server.store.records import Record
from restride_server.store.retention import Retention

POLL_SECONDS = 0.2
"""How often a watcher looks for versions that other processes publish."""
TIDY_SECONDS = 3600.0


class ModelStore:
    """Threads may share it."""

    def __init__(self, location: object, cache_dir: Path | None = None, cache_limit_bytes: int | None = None) -> None:
        self.objects = objects = open_objects(location)
        self.is_remote = objects.path_of("") is None
        self.catalog = Catalog(objects)
        self.cache = Cache(cache_dir, DEFAULT_LIMIT_BYTES if cache_limit_bytes is None else cache_limit_bytes)
        self.indexes = Indexes(objects, self.catalog)
        self.retention = Retention(objects, self.catalog, self.indexes)
        self.copies = LocalCopies(self.indexes, self.cache, is_remote=self.is_remote)
        self.forms = Forms(self.catalog, self.copies)
        self._tidied_at = -math.inf

    def resolve(self, request: FetchRequest) -> tuple[Version, PackOptions]:
        """The version that a request asks for, and how it is to be converted."""
        if request.version < 0 or (request.version and request.tag):
            raise arguments.wrong_type("version", request.version, "1 or more, or 0 beside a tag")
        name = check_name(request.name)
        version = self._tagged(name, request.tag) if request.tag else self.catalog.find(name, request.version)
        return version, targets.options_for(request, version)

    def _tagged(self, name: str, tag: str) -> Version:
        number = self.retention.tagged(name, check_tag(tag))
        while number:
            try:
                return self.catalog.find(name, number)
            except InputError:
                # The tag may have moved on, and its version been deleted, since it was read.
                missing, number = number, self.retention.tagged(name, tag)
                if number == missing:
                    raise
        raise self._no_tag(name, tag)

    def _no_tag(self, name: str, tag: str) -> InputError:
        if not self.catalog.newest_number(name):
            return self.catalog.not_found(name, 0)
        tags = sanitize(", ".join(self.retention.tag_names(name)))
        others = f"Its tags are {tags}." if tags else "It has no tags."
        return InputError(Reason.MODEL_NOT_FOUND, f"{name} has no tag {tag}. {others}", "NOT_FOUND")

    def watched(self, name: str, tag: str) -> int:
        """The version that a watcher wants to know: the tag's, or else the newest. 0 if there is none."""
        return self.retention.tagged(name, tag) if tag else self.catalog.newest_number(name)

    def versions(self, request: VersionsRequest) -> list[VersionsResponse]:
        name = check_name(request.name)
        if request.tag:
            found = [self._tagged(name, request.tag)]
        else:
            numbers = self.catalog.versions(name)
            read = zip(numbers, side_by_side(self.objects, partial(self.catalog.read, name), numbers), strict=True)
            found = [Version(number, record) for number, record in read if isinstance(record, Record)]
        if not found:
            raise self.catalog.not_found(name, 0)
        tags: dict[int, list[str]] = {}
        for tag, number in self.retention.tags(name).items():
            tags.setdefault(number, []).append(tag)
        return [
            VersionsResponse(
                version=number,
                published_at=record.published_at,
                size_bytes=record.size_bytes,
                step=record.step,
                metadata_json=record.metadata_json,
                tags=tags.get(number),
            )
            for number, record in found
        ]

    def tag(self, request: TagRequest) -> None:
        name, tag = check_name(request.name), check_tag(request.tag)
        if request.removes:
            if not self.retention.untag(name, tag):
                raise self._no_tag(name, tag)
        elif request.version < 1:
            raise arguments.wrong_type("version", request.version, "1 or more, unless removes is set")
        else:
            self.retention.tag(name, tag, request.version)

    def delete(self, name: str, number: int | None) -> list[int]:
        """Removes one version, or for None all of them and their tags. Returns their numbers."""
        check_name(name)
        numbers = self.catalog.versions(name) if number is None else [number]
        if not numbers or (number is not None and not self.catalog.has(name, number)):
            raise self.catalog.not_found(name, number or 0)
        if number is None:
            self.retention.untag(name, None)
        if spared := self._delete(name, numbers):
            tags = [tag for tag, tagged in self.retention.tags(name).items() if tagged == spared[0]]
            cause = f"has the tag {tags[0]}" if tags else "is being tagged"
            raise InputError(
                Reason.VERSION_TAGGED,
                f"{name}@{spared[0]} {cause}, so workers may be using it. Move the tag or remove it first.",
                "FAILED_PRECONDITION",
            )
        return numbers

    def keep_newest(self, name: str, count: int, published: int) -> None:
        """Deletes all but the newest `count` versions up to `published`, the only one known to be a whole model.

        That publish has succeeded, so a failure here is only a warning. Later calls remove what this one leaves.
        """
        if count and published:
            try:
                self._delete(name, self.catalog.superseded(name, published, count))
            except Error as error:
                warn(f"{name}@{published} is published, but older versions still take up space: {error.message}")

    def _delete(self, name: str, numbers: list[int]) -> list[int]:
        """Deletes versions, and their files in the cache. Returns those that it spared for their tags."""
        deleted, spared = self.retention.delete(name, numbers) if numbers else ({}, [])
        if contents := {record.bundle_digest for record in deleted.values() if record}:
            with suppress(Error):
                contents.discard(self.catalog.find(name, 0).record.bundle_digest)
        for content in contents:
            self.cache.discard_content(content)
        return spared

    def tidy(self) -> int:
        """Collects the store's garbage, unless this process has just done so. Returns how many objects it removed."""
        if time.monotonic() - self._tidied_at < TIDY_SECONDS / 2:
            return 0
        self._tidied_at = time.monotonic()
        return self.retention.collect_garbage()


def is_news(version: int, tag: str, after: int) -> bool:
    """Whether a watcher that knows `after` is to be told. A tag may also move backwards."""
    return version not in (0, after) if tag else version > after
