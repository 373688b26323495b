"""Calls RPCs that the SDK's methods never send, through the SDK's transport."""

from contextlib import closing

from restride.remote.protocol.operations import PACK
from restride.remote.transport.interface import Session
from restride.remote.transport.remote import RemoteTransport
from restride.tensors import dtypes, views
from restride.v1.pack_pb2 import PackRequest


def invoke(address, operation, request, inputs=(), **connection):
    """The response, and its buffers as bytes in NumPy arrays."""
    with closing(RemoteTransport(address, **connection)) as transport:
        return Session(transport).invoke(operation, request, inputs)


def pack_on(address, arrays, preset="", **connection):
    """One Pack call, which leaves the whole plan to the server."""
    request = PackRequest(options={"recipe": {"preset": preset}})
    for name, array in arrays.items():
        views.describe(array, request.tensors.add(name=name).tensor, dtypes.as_dtype(array.dtype))
    return invoke(address, PACK, request, list(arrays.values()), **connection)
