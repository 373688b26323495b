"""The model store as its two users see it: the server, and a client with no server. Every call here blocks."""

import math
import os
import re
import time
from contextlib import suppress
from pathlib import Path

from restride import arguments
from restride.errors import Error, InputError, sanitize, warn
from restride.reasons import Reason
from restride.remote.protocol.models import check_name
from restride.v1.model_pb2 import FetchRequest, PublishHeader
from restride.v1.pack_pb2 import PackOptions
from restride_server.store import targets
from restride_server.store.cache import DEFAULT_LIMIT_BYTES, Cache
from restride_server.store.catalog import Catalog, Version
from restride_server.store.folder import FolderObjects
from restride_server.store.forms import Forms
from restride_server.store.garbage import collect_garbage
from restride_server.store.objects import Objects
from restride_server.store.publishing import Publication
from restride_server.store.s3 import S3Objects

POLL_SECONDS = 0.2
"""How often a watcher looks for versions that other processes publish."""
TIDY_SECONDS = 3600.0
# `Path("s3://a")` keeps only one slash, and would otherwise be taken for a folder named "s3:".
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+]+):/+(.*)", re.DOTALL)
_BUCKET_AND_PREFIX = re.compile(r"[A-Za-z0-9._-]+(/[^/?#%\s]+)*")


class ModelStore:
    """Threads may share it."""

    def __init__(self, location: object, cache_dir: Path | None = None, cache_limit_bytes: int | None = None) -> None:
        self._objects = open_objects(location)
        self.catalog = Catalog(self._objects)
        self.cache = Cache(cache_dir, DEFAULT_LIMIT_BYTES if cache_limit_bytes is None else cache_limit_bytes)
        self.forms = Forms(self._objects, self.catalog, self.cache)
        self._tidied_at = -math.inf

    def publication(self, header: PublishHeader) -> Publication:
        return Publication(self._objects, self.catalog, self.cache, self.forms, header)

    def resolve(self, request: FetchRequest) -> tuple[Version, PackOptions]:
        """The version that a request asks for, and how it is to be converted."""
        if request.version < 0:
            raise arguments.wrong_type("version", request.version, "1 or more")
        version = self.catalog.find(check_name(request.name), request.version)
        return version, targets.options_for(request, version)

    def delete(self, name: str, number: int | None) -> list[int]:
        """Removes one version, or for None all. Returns their numbers."""
        check_name(name)
        numbers = self.catalog.versions(name) if number is None else [number]
        if not numbers or (number is not None and not self.catalog.has(name, number)):
            raise self.catalog.not_found(name, number or 0)
        self._delete(name, numbers)
        return numbers

    def keep_newest(self, name: str, count: int, published: int) -> None:
        """This follows a publish that has succeeded, so it only warns. Later calls remove what it leaves.

        Only the version `published` is known to be a whole model, so later ones do not count, and it must still exist.
        """
        if count:
            try:
                self._delete(name, self.catalog.superseded(name, published, count))
            except Error as error:
                warn(f"{name}@{published} is published, but older versions still take up space: {error.message}")

    def _delete(self, name: str, numbers: list[int]) -> None:
        contents = {record.bundle_digest for number in numbers if (record := self.catalog.delete(name, number))}
        if contents:
            with suppress(Error):
                contents.discard(self.catalog.find(name, 0).record.bundle_digest)
        for content in contents:
            self.cache.discard_content(content)

    def tidy(self) -> int:
        """Collects the store's garbage, unless this process has just done so. Returns how many objects it removed."""
        if time.monotonic() - self._tidied_at < TIDY_SECONDS / 2:
            return 0
        self._tidied_at = time.monotonic()
        return collect_garbage(self._objects, self.catalog)


def open_objects(location: object) -> Objects:
    text = os.fsdecode(location) if isinstance(location, str | os.PathLike) else ""
    if url := _URL.fullmatch(text.strip()):
        place = url[2].rstrip("/")
        if url[1].lower() == "s3" and _BUCKET_AND_PREFIX.fullmatch(place) and not {".", ".."} & set(place.split("/")):
            return S3Objects(f"s3://{place}")
    elif text.strip() and "\0" not in text:
        folder = Path(os.path.expanduser(text))
        if os.path.isdir(folder) or not os.path.lexists(folder):
            return FolderObjects(folder)
    raise InputError(
        Reason.INVALID_STORE, f"the store is '{sanitize(location)}'. Expected a folder, or s3://bucket/prefix."
    )
