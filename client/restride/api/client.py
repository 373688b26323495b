"""The two clients. Each call is one blocking function of a session, which both bind as a method."""

import os
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar

from restride import arguments
from restride.api import comparing, convert, devices, fill, flat, layouts, packing
from restride.api import prepare as preparing
from restride.api.store import fetching, publishing
from restride.api.store import versions as versioning
from restride.arrays.gate import as_caller
from restride.cancellation import Cancellation
from restride.installation import check_engine_installed, has_engine
from restride.remote.protocol.operations import GET_SERVER_INFO
from restride.remote.transport.interface import AbsentTransport, Session, Transport
from restride.remote.transport.methods import present_as_method
from restride.v1.service_pb2 import GetServerInfoRequest, GetServerInfoResponse

_P = ParamSpec("_P")
_R = TypeVar("_R")
# Further calls of one async client wait their turn.
_ASYNC_CALLS = 64


def server_info(session: Session) -> GetServerInfoResponse:
    """Describes the engine that answers this client's calls.

    Returns:
        Its version, features, limits, memory budget, kernel and number of threads.

    Raises:
        restride.Error: No server can be reached, or it refuses this client's token.

    Example:
        >>> import restride
        >>> restride.connect().server_info().version == restride.__version__
        True
    """
    return session.invoke(GET_SERVER_INFO, GetServerInfoRequest())[0]


if TYPE_CHECKING:
    from restride.remote.transport.channels import TlsChoice


_REPEATED_CALLS: tuple[Callable[..., Any], ...] = (layouts.convert_layout, layouts.relayout)


def connect(
    address: str | Sequence[str] | None = None,
    *,
    timeout: float | None = None,
    token: str | None = None,
    tls: "TlsChoice" = None,
    shared_memory: bool | None = None,
    store: str | os.PathLike[str] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_limit: int | None = None,
) -> "Client":
    """Makes a client of one or more servers, or of an engine in this process.

    Args:
        address: A server's "host:port", or a list of replicas. None gives the embedded engine, which ignores the
            next four arguments.
        timeout: The seconds that one call may take, retries included.
        token: The server's bearer token. The default is the variable `RESTRIDE_TOKEN`, or else `RESTRIDE_READ_TOKEN`.
        tls: True, to trust the system's roots, or a `Tls`.
        shared_memory: False forbids it, and True requires it. By default it is used if the server is on this host.
        store: With no address: the model store, as a folder or "s3://bucket/prefix".
        cache_dir: Where that store's converted forms go. The default is `RESTRIDE_CACHE_DIR`, or ~/.cache/restride.
        cache_limit: The bytes above which forms are evicted. The default is 20 GiB.

    Returns:
        The client. It first contacts a server when a call needs one. Close it, or use it in a `with` block.

    Raises:
        restride.Error: An argument is invalid, or there is no address and only the client is installed
            (`ENGINE_NOT_INSTALLED`).

    Example:
        >>> import numpy as np, restride
        >>> with restride.connect() as client:
        ...     client.convert_layout(np.zeros((2, 3)), "OI", "IO").shape
        (3, 2)
    """
    embedded = _embedded_options(address, store, cache_dir, cache_limit)
    return Client(_transport(address, embedded, timeout=timeout, token=token, tls=tls, shared_memory=shared_memory))


def connect_async(
    address: str | Sequence[str] | None = None,
    *,
    timeout: float | None = None,
    token: str | None = None,
    tls: "TlsChoice" = None,
    shared_memory: bool | None = None,
    store: str | os.PathLike[str] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_limit: int | None = None,
) -> "AsyncClient":
    """Makes a client whose methods are awaited.

    Args:
        address: As in `connect`.
        timeout: As in `connect`.
        token: As in `connect`.
        tls: As in `connect`.
        shared_memory: As in `connect`.
        store: As in `connect`.
        cache_dir: As in `connect`.
        cache_limit: As in `connect`.

    Returns:
        The client. Await its `close()`, or use it in an `async with` block.

    Raises:
        restride.Error: As in `connect`.

    Example:
        >>> import asyncio, numpy as np, restride
        >>> async def transposed(x):
        ...     async with restride.connect_async() as client:
        ...         return await client.convert_layout(x, "OI", "IO")
        >>> asyncio.run(transposed(np.zeros((2, 3)))).shape
        (3, 2)
    """
    embedded = _embedded_options(address, store, cache_dir, cache_limit)
    return AsyncClient(
        _transport(address, embedded, timeout=timeout, token=token, tls=tls, shared_memory=shared_memory)
    )


def _embedded_options(address: object, store: object, cache_dir: Any, cache_limit: int | None) -> dict[str, Any]:
    for label, value in ("store", store), ("cache_dir", cache_dir), ("cache_limit", cache_limit):
        if address is not None and value is not None:
            raise arguments.wrong_type(label, value, "left out with an address, since a server has its own")
    return {
        "store": store,
        "cache_dir": None if cache_dir is None else Path(cache_dir),
        "cache_limit_bytes": None if cache_limit is None else arguments.at_least(0, "cache_limit", cache_limit),
    }


def _transport(address: str | Sequence[str] | None, embedded: dict[str, Any], **options: Any) -> Transport:
    if address is None:
        check_engine_installed()
        from restride_server.embedded.transport import EmbeddedTransport

        return EmbeddedTransport(**embedded)
    from restride.remote.transport.remote import RemoteTransport

    return RemoteTransport(address, **options)


def _blocking(call: Callable[Concatenate[Session, _P], _R]) -> "Callable[Concatenate[Client, _P], _R]":
    def method(self: "Client", /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        return call(self._session, *args, **kwargs)

    present_as_method(method, call, "Client")
    return method


def _awaitable(
    call: Callable[Concatenate[Session, _P], _R],
) -> "Callable[Concatenate[AsyncClient, _P], Coroutine[Any, Any, _R]]":
    async def method(self: "AsyncClient", /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        return await self._in_thread(as_caller(lambda session: call(session, *args, **kwargs)))

    present_as_method(method, call, "AsyncClient")
    return method


def _with_async_publisher(
    call: Callable[Concatenate[Session, _P], publishing.Publisher],
) -> "Callable[Concatenate[AsyncClient, _P], AsyncPublisher]":
    def method(self: "AsyncClient", /, *args: _P.args, **kwargs: _P.kwargs) -> "AsyncPublisher":
        return AsyncPublisher(self, call(self._session, *args, **kwargs))

    present_as_method(method, call, "AsyncClient")
    return method


def local_client() -> "Client":
    """As `connect()`, but where no engine is installed, only a call that needs one fails. A dry run does not."""
    return connect() if has_engine() else Client(AbsentTransport())


class Client:
    """Made by `connect`. Threads may share it, and it works after `fork`."""

    def __init__(self, transport: Transport) -> None:
        self._session = Session(transport)
        for call in _REPEATED_CALLS:
            # Even a method's own frame costs as much as a small copy. A method that was overridden stays in charge.
            is_ours = getattr(getattr(type(self), call.__name__), "__wrapped__", None) is call
            if is_ours and (method := transport.bind(call)):
                setattr(self, call.__name__, method)

    device_to_option = _blocking(devices.device_to_option)
    option_to_device = _blocking(devices.option_to_device)
    convert_device = _blocking(devices.convert_device)
    convert_layout = _blocking(layouts.convert_layout)
    relayout = _blocking(layouts.relayout)
    plan_offsets = _blocking(flat.plan_offsets)
    pack_flat = _blocking(flat.pack_flat)
    split_flat = _blocking(flat.split_flat)
    pack = _blocking(packing.pack)
    split = _blocking(packing.split)
    fill_inputs = _blocking(fill.fill_inputs)
    fill_parameters = _blocking(fill.fill_parameters)
    convert = _blocking(convert.convert)
    prepare = _blocking(preparing.prepare)
    restore = _blocking(preparing.restore)
    publish = _blocking(publishing.publish)
    publisher = _blocking(publishing.publisher)
    diff = _blocking(comparing.diff)
    draft = _blocking(comparing.draft)
    fetch = _blocking(fetching.fetch)
    pull = _blocking(fetching.pull)
    watch = _blocking(versioning.watch)
    versions = _blocking(versioning.versions)
    tag = _blocking(versioning.tag)
    untag = _blocking(versioning.untag)
    list_models = _blocking(versioning.list_models)
    delete = _blocking(versioning.delete)
    server_info = _blocking(server_info)
    empty = _blocking(layouts.empty)

    def close(self) -> None:
        """Releases the client's connections and memory. Earlier results stay valid. Closing it again does nothing.

        Example:
            >>> import restride
            >>> client = restride.connect()
            >>> client.close()
            >>> client.server_info()
            Traceback (most recent call last):
            restride.errors.Error: ...closed...
        """
        self._session.transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncClient:
    """Made by `connect_async`. Calls run in its own threads, so none holds up the event loop."""

    def __init__(self, transport: Transport) -> None:
        self._session = Session(transport)
        self._pools: dict[int, ThreadPoolExecutor] = {}

    device_to_option = _awaitable(devices.device_to_option)
    option_to_device = _awaitable(devices.option_to_device)
    convert_device = _awaitable(devices.convert_device)
    convert_layout = _awaitable(layouts.convert_layout)
    relayout = _awaitable(layouts.relayout)
    plan_offsets = _awaitable(flat.plan_offsets)
    pack_flat = _awaitable(flat.pack_flat)
    split_flat = _awaitable(flat.split_flat)
    pack = _awaitable(packing.pack)
    split = _awaitable(packing.split)
    fill_inputs = _awaitable(fill.fill_inputs)
    fill_parameters = _awaitable(fill.fill_parameters)
    convert = _awaitable(convert.convert)
    prepare = _awaitable(preparing.prepare)
    restore = _awaitable(preparing.restore)
    publish = _awaitable(publishing.publish)
    publisher = _with_async_publisher(publishing.publisher)
    diff = _awaitable(comparing.diff)
    draft = _awaitable(comparing.draft)
    fetch = _awaitable(fetching.fetch)
    pull = _awaitable(fetching.pull)
    versions = _awaitable(versioning.versions)
    tag = _awaitable(versioning.tag)
    untag = _awaitable(versioning.untag)
    list_models = _awaitable(versioning.list_models)
    delete = _awaitable(versioning.delete)
    server_info = _awaitable(server_info)
    empty = _awaitable(layouts.empty)

    def watch(self, name: str, after: int | str = 0, *, tag: str | None = None) -> AsyncIterator[int]:
        return self._watch(*versioning.watch_arguments(name, after, tag))

    watch.__doc__ = versioning.watch.__doc__

    async def _watch(self, name: str, tag: str, after: int | str) -> AsyncIterator[int]:
        while True:
            # A thread of its own, so that any number of watchers hold up no other call.
            with ThreadPoolExecutor(1, "restride-watch") as own:
                after = await self._in_thread(partial(versioning.next_version, name=name, tag=tag, after=after), own)
            yield after

    async def close(self) -> None:
        """As `Client.close`.

        Example:
            >>> import asyncio, restride
            >>> asyncio.run(restride.connect_async().close())
        """
        import asyncio

        # Not in this client's own threads, which may all be held by the calls that closing ends.
        await asyncio.to_thread(self._session.transport.close)
        if pool := self._pools.pop(os.getpid(), None):
            pool.shutdown(wait=False)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _in_thread(self, call: Callable[[Session], _R], pool: ThreadPoolExecutor | None = None) -> _R:
        import asyncio  # Slow to import, and a blocking client never needs it.

        # A forked child has none of its parent's threads.
        pool = (
            pool
            or self._pools.get(os.getpid())
            or self._pools.setdefault(os.getpid(), ThreadPoolExecutor(_ASYNC_CALLS))
        )
        cancellation = Cancellation()
        work = pool.submit(call, Session(self._session.transport, cancellation))
        result = asyncio.wrap_future(work)
        try:
            return await asyncio.shield(result)
        except asyncio.CancelledError:
            work.cancel()
            cancellation.cancel()
            # Once the caller goes on, nothing may still write into its arrays.
            while not result.done():
                with suppress(asyncio.CancelledError, Exception):
                    await asyncio.shield(result)
            raise


class AsyncPublisher:
    """Made by `AsyncClient.publisher`. It is a `Publisher` whose methods are awaited."""

    def __init__(self, client: AsyncClient, publisher: publishing.Publisher) -> None:
        self._client, self._publisher = client, publisher

    async def publish(
        self, source: Any, step: int | None = None, metadata: Mapping[str, Any] | None = None, *, force: bool = False
    ) -> Future[int]:
        start = partial(self._publisher._publish, source=source, step=step, metadata=metadata, force=force)
        return await self._client._in_thread(as_caller(start))

    async def close(self) -> None:
        await self._client._in_thread(self._publisher._close)

    publish.__doc__, close.__doc__ = publishing.Publisher.publish.__doc__, publishing.Publisher.close.__doc__

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, exception: BaseException | None, traceback: object) -> None:
        with publishing.noted_on(exception):
            await self.close()
