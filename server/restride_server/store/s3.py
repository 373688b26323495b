"""An S3 bucket as an object store, through obstore."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import chain

from restride.errors import Error, InputError, sanitize
from restride.io.s3 import Client
from restride.reasons import Reason
from restride_server.store.objects import Listed

_PART_BYTES = 5 << 20  # The least that S3 takes.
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

    def read_range(self, key: str, begin: int, end: int) -> bytes | None:
        with self._unless_absent():
            try:
                return bytes(self._store.get_range(key, start=begin, end=end))
            except self._exceptions.BaseError as error:
                if "416 Range Not Satisfiable" not in str(error):
                    raise
                return b""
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

    def upload(self, key: str, parts: Iterable[memoryview], most_bytes: int) -> None:
        part_bytes, rest = max(_PART_BYTES, -(-most_bytes // _MOST_PARTS)), iter(parts)
        first, size_bytes = deque[memoryview](), 0
        for part in rest:
            first.append(part)
            if (size_bytes := size_bytes + len(part)) > part_bytes:
                break
        held = (first.popleft() for _ in range(len(first)))
        with self._errors():
            if size_bytes <= part_bytes:
                self._store.put(key, b"".join(held), use_multipart=False)
            else:
                in_flight = max(1, _PARTS_IN_FLIGHT * _PART_BYTES // part_bytes)
                self._store.put(key, chain(held, rest), chunk_size=part_bytes, max_concurrency=in_flight)
