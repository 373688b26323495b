"""The standard gRPC health check. Its own package would pin the application's protobuf."""

from typing import Any

import grpc
from google.protobuf.wrappers_pb2 import Int32Value

from restride.errors import sanitize
from restride.reasons import Reason
from restride.remote.protocol.frames import parse
from restride.remote.protocol.statuses import error_from
from restride.remote.transport.channels import HEALTH_CHECK, Dialer

_STATUSES = {1: "SERVING", 2: Reason.NOT_SERVING}


def health_of(target: str, timeout_seconds: float) -> str:
    """SERVING, NOT_SERVING or UNKNOWN. TLS is as the environment has it."""
    with Dialer(None).open(target) as channel:
        check: Any = channel.unary_unary(HEALTH_CHECK)
        try:
            reply: bytes = check(b"", timeout_seconds)
        except grpc.RpcError as failure:
            raise error_from(failure, sanitize(target)) from None
    # A HealthCheckResponse is one number in field 1, as an Int32Value is.
    return _STATUSES.get(parse(Int32Value, reply).value, "UNKNOWN")
