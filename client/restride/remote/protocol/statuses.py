"""How an Error crosses the wire as a gRPC status, and comes back as the same Error."""

import re
from typing import Any

import grpc

from restride.errors import Error, InputError, printable
from restride.reasons import Reason
from restride.remote.protocol.features import too_old

REASON_KEY = "restride-reason"
REFUSED_KEY = "restride-refused"
REQUEST_ID_KEY = "x-request-id"

CUT_MARK = " [...cut: Exchange gives the whole message]"
# Peers and proxies drop a status whose trailers pass 4 to 8 KiB.
_STATUS_TEXT_BYTES = 3500

_TLS_FAILURE = re.compile(r"SSL_ERROR_SSL|CERTIFICATE_VERIFY_FAILED|verification check failed|not in peer cert", re.I)
_UNUSABLE_PEM = "Failed to create security handshaker"
# A proxy whose server dies reports any of these, according to how far the call had come.
_BROKEN_CONNECTION = {"UNAVAILABLE", "INTERNAL", "UNKNOWN", "CANCELLED"}


def status_text(message: str) -> str:
    """As much of a message as a status can hold."""
    size_bytes = 0
    for index, character in enumerate(message):
        # gRPC spells each byte that is not plain ASCII as %XX.
        size_bytes += 1 if " " <= character <= "~" and character != "%" else 3 * len(character.encode())
        if size_bytes > _STATUS_TEXT_BYTES:
            return message[:index] + CUT_MARK
    return message


def trailers(error: Error) -> tuple[tuple[str, str], ...]:
    reason = (REASON_KEY, str(error.reason))
    return (reason, (REFUSED_KEY, "input")) if isinstance(error, InputError) else (reason,)


def error_from(failure: grpc.RpcError, address: str, whole_message: str | None = None) -> Error:
    status, text = failure.code().name, whole_message or failure.details() or ""
    metadata: Any = failure.trailing_metadata()
    found = dict(metadata or ())
    if REASON_KEY in found:
        kind = InputError if REFUSED_KEY in found else Error
        return kind(found[REASON_KEY], "\n".join(map(printable, text.split("\n"))), status)
    text = printable(text)
    if status == "DEADLINE_EXCEEDED":
        return _deadline_exceeded(address)
    if _UNUSABLE_PEM in text:
        message = "gRPC cannot load the client's TLS settings. Check the CA, and that the key is the certificate's."
        return InputError(Reason.INVALID_TLS, message)
    if status == "UNAVAILABLE" and _TLS_FAILURE.search(text):
        advice = "Check the CA, the server's name, and that the server has TLS on"
        return Error(Reason.TLS_HANDSHAKE_FAILED, f"no TLS connection to {address}. {advice}. ({text})", status)
    # A proxy that has no healthy server may drop the route itself.
    if status in _BROKEN_CONNECTION or (status == "UNIMPLEMENTED" and "404" in text):
        advice = "Check that `restride serve` runs there, and that both ends agree on TLS"
        return Error(Reason.SERVER_UNAVAILABLE, f"no answer from {address}. {advice}. ({text})", "UNAVAILABLE")
    if status == "UNIMPLEMENTED" and "method not found" in text.lower():
        return too_old(f"the server at {address}", "it does not have this RPC")
    return Error(Reason.RPC_FAILED, f"{address} answered {status}: {text}", status)


def _deadline_exceeded(address: str) -> Error:
    message = f"the call to {address} did not finish within its timeout. Allow more time."
    return Error(Reason.DEADLINE_EXCEEDED, message, "DEADLINE_EXCEEDED")
