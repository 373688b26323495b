"""Who may call: the bearer token, and TLS."""

import hashlib
import hmac
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from restride.errors import Error, InputError
from restride.reasons import Reason
from restride.remote.protocol.connections import SERVICE, check_pair, read_pem
from restride.remote.protocol.models import MODEL_SERVICE
from restride_server.rpc.call import ServerCall
from restride_server.rpc.resources import Resources
from restride_server.rpc.settings import Settings

_HEALTH = "/grpc.health.v1.Health/"
_FOR_READERS = {
    *(f"/{MODEL_SERVICE}/{name}" for name in ("Fetch", "Watch", "List")),
    # `pull --device` asks for the option that it records.
    *(f"/{SERVICE}/{name}" for name in ("GetServerInfo", "DeviceToOption")),
    *(f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo" for version in ("v1", "v1alpha")),
}


class TokenCheck(grpc.aio.ServerInterceptor):
    """Refuses a call without a token that allows it, before its request is read. Health needs none."""

    def __init__(self, authorization: str, read_authorization: str | None, resources: Resources) -> None:
        self._digest = _digest(authorization)
        self._read_digest = _digest(read_authorization) if read_authorization else b""
        self._resources = resources

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any) -> Any:
        given, method = (
            dict(handler_call_details.invocation_metadata or ()).get("authorization", ""),
            handler_call_details.method,
        )
        digest = _digest(given)
        is_reader = hmac.compare_digest(digest, self._read_digest)
        if (
            hmac.compare_digest(digest, self._digest)
            or method.startswith(_HEALTH)
            or (is_reader and method in _FOR_READERS)
        ):
            return await continuation(handler_call_details)

        async def refuse(_: ServerCall) -> Error:
            if is_reader:
                message = "the read token may only fetch, watch and list. This call needs the server's RESTRIDE_TOKEN."
                raise Error(Reason.PERMISSION_DENIED, message, "PERMISSION_DENIED")
            found = "the token is wrong" if given else "the call has no token"
            advice = "Pass the server's as token=, in RESTRIDE_TOKEN, or in the header `authorization: Bearer TOKEN`."
            raise Error(Reason.UNAUTHENTICATED, f"{found}. {advice}", "UNAUTHENTICATED")

        async def handle(_: object, context: Any) -> None:
            call = ServerCall(self._resources, context, "Unauthenticated", "none")
            call.set_status(await call.carry_out(refuse))

        return grpc.stream_stream_rpc_method_handler(handle)


def _digest(authorization: str) -> bytes:
    """Digests have one length, so comparing them tells nothing of the token's. The scheme's case means nothing."""
    scheme, _, token = authorization.partition(" ")
    return hashlib.sha256(f"{scheme.lower()} {token}".encode(errors="replace")).digest()


def server_credentials(settings: Settings) -> grpc.ServerCredentials | None:
    certificate, key, client_ca = settings.tls_certificate, settings.tls_key, settings.tls_client_ca
    if not (certificate or key or client_ca):
        return None
    if not (certificate and key):
        raise InputError(Reason.INVALID_TLS, "TLS needs both --tls-cert and --tls-key.")
    pair = read_pem(key), read_pem(certificate)
    check_pair(certificate, key)
    return grpc.ssl_server_credentials([pair], read_pem(client_ca) if client_ca else None, bool(client_ca))
