"""One attempt at a request, the same in the server's process and in a worker."""

from typing import Any

from restride.remote.protocol.operations import Operation
from restride_server.rpc.exchange import exchange
from restride_server.rpc.host import Host
from restride_server.rpc.unary import answer


async def perform(host: Host, operation: Operation[Any, Any] | None, request: bytes) -> bytes | None:
    """Gives the reply to a unary request. With no operation, the request is the header of an Exchange."""
    if operation:
        return await answer(host, operation, request)
    await exchange(host, request)
    return None
