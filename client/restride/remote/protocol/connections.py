"""What both ends must agree on to connect: limits, certificates and the bearer token."""

import ipaddress
import os
import ssl
from pathlib import Path

from restride.errors import InputError, sanitize
from restride.reasons import Reason

SERVICE = "restride.v1.RestrideService"

CONNECTION_OPTIONS = (
    # A dead peer is found only if both ends allow these pings.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.http2.max_frame_size", 4 << 20),
)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


Pem = str | os.PathLike[str] | bytes
"""The path of a PEM file, or its contents."""


def read_pem(source: Pem) -> bytes:
    try:
        pem = source if isinstance(source, bytes) else Path(source).read_bytes()
    except OSError as error:
        # A key's text, given where its path belongs, must not end up in a message.
        name = "PEM text, given as a path" if "-----BEGIN" in str(source) else sanitize(source)
        raise InputError(Reason.INVALID_TLS, f"cannot read {name}: {error.strerror}.") from None
    except (TypeError, ValueError):
        raise InputError(Reason.INVALID_TLS, f"this {type(source).__name__} is neither a path nor PEM bytes.") from None
    if b"-----BEGIN" not in pem:
        name = "the bytes given" if isinstance(source, bytes) else sanitize(source)
        raise InputError(
            Reason.INVALID_TLS, f"found no -----BEGIN line in {name}. Expected a certificate or a key as PEM."
        )
    return pem


def check_pair(certificate: str | os.PathLike[str], key: str | os.PathLike[str]) -> None:
    """Refuses files that don't belong together. gRPC would only fail to listen or to connect."""
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_cert_chain(certificate, key, password="")
    except ssl.SSLError:
        message = f"{sanitize(key)} is not the unencrypted private key of the certificate {sanitize(certificate)}."
        raise InputError(Reason.INVALID_TLS, message) from None


def token_variable(name: str) -> str:
    """An empty variable is unset. White space alone is more likely a secret that went missing."""
    token = os.environ.get(name, "")
    if token and not token.strip():
        raise InputError(Reason.INVALID_TOKEN, f"{name} holds only white space. Set it to the token, or unset it.")
    return token


def bearer(token: str) -> str | None:
    """The value of the `authorization` header, or None for no token. A file's trailing newline is no part of one."""
    if not isinstance(token, str):
        raise InputError(Reason.INVALID_TOKEN, f"the token is of type {type(token).__name__}. Expected a string.")
    token = token.strip()
    if not (token.isascii() and token.isprintable()):
        raise InputError(
            Reason.INVALID_TOKEN, "the token has characters that no header can hold. Expected printable ASCII."
        )
    return f"Bearer {token}" if token else None
