"""Certificates and keys, read the same way by client and server."""

import os
import ssl
from pathlib import Path

from restride.errors import InputError, sanitize
from restride.reasons import Reason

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
