"""What a client needs to reach a server over TLS."""

import os
from dataclasses import dataclass, field

from restride.errors import InputError
from restride.reasons import Reason
from restride.remote.protocol.connections import Pem

_VARIABLES = {
    "ca": "RESTRIDE_TLS_CA",
    "certificate": "RESTRIDE_CLIENT_CERT",
    "key": "RESTRIDE_CLIENT_KEY",
    "server_name": "RESTRIDE_TLS_SERVER_NAME",
}


@dataclass(frozen=True, kw_only=True)
class Tls:
    """TLS settings for `connect`. Each certificate or key is the path of a PEM file, or its bytes.

    Args:
        ca: The authority that signed the server's certificate. The default is the system's roots.
        certificate: The client's own certificate, for mutual TLS.
        key: The private key of `certificate`.
        server_name: The name in the server's certificate, if it is not the host of the address.

    Raises:
        restride.InputError: Only one of `certificate` and `key` is given.

    Example:
        >>> import restride
        >>> tls = restride.Tls(ca="ca.pem", certificate="client.pem", key="client.key")
    """

    ca: Pem | None = None
    certificate: Pem | None = None
    key: Pem | None = field(default=None, repr=False)
    server_name: str | None = None

    def __post_init__(self) -> None:
        if (self.certificate is None) != (self.key is None):
            raise InputError(Reason.INVALID_TLS, "mutual TLS needs a certificate and its key, but only one was given.")


def tls_from_environment() -> Tls | None:
    settings = {name: os.environ[variable] for name, variable in _VARIABLES.items() if os.environ.get(variable)}
    switch = os.environ.get("RESTRIDE_TLS", "").strip().lower()
    if switch in ("0", "false", "no", "off"):
        return None
    return Tls(**settings) if settings or switch else None
