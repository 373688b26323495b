"""An S3 bucket as an object store, through obstore."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, BinaryIO

from restride.errors import Error, InputError, sanitize
from restride.io.s3 import Client
from restride.reasons import Reason
from restride_server.store.objects import Listed, Step

_PART_BYTES = 8 << 20
_PARTS_IN_FLIGHT = 4
_MOST_PARTS = 10_000


class S3Objects:
    def __init__(self, url: str) -> None:
        self._url, self._subject = url, f"the store at {sanitize(url)} cannot be used."
        self._client = Client(url, lambda cause: InputError(Reason.INVALID_STORE, f"{self._subject} {cause}"))
        self._store, self._exceptions = self._client.store, self._client.exceptions
        self.is_refused = False
        """Whether the last failure was one of the keys or the bucket, and not an outage."""

    def __str__(self) -> str:
        return self._url

    def _errors(self) -> AbstractContextManager[None]:
        def failure(cause: str, status: str) -> Error:
            self.is_refused = status != "UNAVAILABLE"
            return Error(Reason.STORE_UNAVAILABLE, f"{self._subject} {cause}", "UNAVAILABLE")

        return self._client.errors(failure)

    @contextmanager
    def _unless_absent(self) -> Iterator[None]:
        """S3 answers 404 for a missing bucket too, which must not look like an empty store."""
        with self._errors():
            try:
                yield
            except (FileNotFoundError, self._exceptions.NotFoundError) as error:
                if "NoSuchBucket" in str(error):
                    raise

    def read(self, key: str) -> bytes | None:
        with self._unless_absent():
            return bytes(self._store.get(key).bytes())
        return None

    def read_start(self, key: str, size_bytes: int) -> bytes | None:
        with self._unless_absent():
            return bytes(self._store.get_range(key, start=0, end=size_bytes))
        return None

    def create(self, key: str, data: bytes) -> bool:
        with self._errors(), suppress(self._exceptions.AlreadyExistsError):
            self._store.put(key, data, mode="create")
            return True
        return False

    def replace(self, key: str, data: bytes) -> None:
        with self._errors():
            self._store.put(key, data, use_multipart=False)

    def delete(self, key: str) -> None:
        with self._unless_absent():
            self._store.delete(key)

    def list(self, prefix: str) -> Iterator[Listed]:
        with self._errors():
            found = self._store.list(prefix, chunk_size=1000).collect()
        return (Listed(each["path"], each["size"], each["last_modified"].timestamp()) for each in found)

    def path_of(self, key: str) -> None:
        return None

    def start_upload(self, key: str) -> None:
        return None

    def finish_upload(self, key: str, file: BinaryIO, step: Step) -> None:
        size_bytes = os.fstat(file.fileno()).st_size
        part_bytes = max(_PART_BYTES, -(-size_bytes // _MOST_PARTS))

        def parts() -> Iterator[bytes]:
            for begin in range(0, size_bytes, part_bytes):
                step()
                yield os.pread(file.fileno(), part_bytes, begin)

        in_flight = max(1, _PARTS_IN_FLIGHT * _PART_BYTES // part_bytes)
        with self._errors():
            if size_bytes <= part_bytes:
                self._store.put(key, next(parts()), use_multipart=False)
            else:
                self._store.put(key, parts(), chunk_size=part_bytes, max_concurrency=in_flight)

    def download(self, key: str, write: Callable[[memoryview], object]) -> bool:
        """One request for each part, so that each has a time limit, and several at once."""

        def get(begin: int, end: int) -> Any:
            with self._unless_absent():
                return self._store.get_range(key, start=begin, end=end)

        size_bytes = None
        with self._unless_absent():
            size_bytes = self._store.head(key)["size"]
        if size_bytes is None:
            return False
        begins = deque(range(0, size_bytes, _PART_BYTES))
        ahead: deque[Future[Any]] = deque()
        with ThreadPoolExecutor(_PARTS_IN_FLIGHT, "s3") as pool:
            while begins or ahead:
                while begins and len(ahead) < _PARTS_IN_FLIGHT:
                    begin = begins.popleft()
                    ahead.append(pool.submit(get, begin, min(begin + _PART_BYTES, size_bytes)))
                if (part := ahead.popleft().result()) is None:
                    return False
                write(memoryview(part))
        return True
