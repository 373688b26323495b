"""Turns addresses and TLS settings into gRPC channels."""

import os
import re
import ssl
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import grpc
from google.protobuf.wrappers_pb2 import Int32Value

from restride.errors import InputError, sanitize
from restride.reasons import Reason
from restride.remote.protocol import operations
from restride.remote.protocol.connections import CONNECTION_OPTIONS, SERVICE, Pem, check_pair, is_loopback, read_pem
from restride.remote.protocol.frames import parse
from restride.remote.protocol.statuses import error_from

_VARIABLES = {
    "ca": "RESTRIDE_TLS_CA",
    "certificate": "RESTRIDE_CLIENT_CERT",
    "key": "RESTRIDE_CLIENT_KEY",
    "server_name": "RESTRIDE_TLS_SERVER_NAME",
}
_HEALTH_CHECK = "/grpc.health.v1.Health/Check"
_CLIENT_OPTIONS = (
    ("grpc.lb_policy_name", "round_robin"),
    ("grpc.dns_min_time_between_resolutions_ms", 2_000),
    ("grpc.service_config_disable_resolution", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    # A connection in the global pool could be one that a parent process opened.
    ("grpc.use_local_subchannel_pool", 1),
    # The transport retries by itself, at any size.
    ("grpc.enable_retries", 0),
    ("grpc.max_receive_message_length", -1),
)
_REST_SECONDS = 1.0
_HOST_AND_PORT = re.compile(r"(?:dns:(?://[^/]*/)?|ipv[46]:)?(\[[^\s\]]+\]|[^\s:/\[\]]+):([0-9]{1,5})")
_STATUSES = {1: "SERVING", 2: "NOT_SERVING"}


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


def _tls_from_environment() -> Tls | None:
    settings = {name: os.environ[variable] for name, variable in _VARIABLES.items() if os.environ.get(variable)}
    switch = os.environ.get("RESTRIDE_TLS", "").strip().lower()
    if switch in ("0", "false", "no", "off"):
        return None
    return Tls(**settings) if settings or switch else None


TlsChoice = bool | Tls | grpc.ChannelCredentials | None


def parse_addresses(address: str | Sequence[str]) -> list[str]:
    """One gRPC target for each server."""
    targets = []
    for text in address if isinstance(address, list | tuple | set) else [address]:
        scheme = next((scheme for scheme in ("ipv4:", "ipv6:") if str(text).strip().startswith(scheme)), "")
        targets += [scheme + part.strip().removeprefix(scheme) for part in str(text).split(",") if part.strip()]
    for target in targets or [""]:
        match = _HOST_AND_PORT.fullmatch(target)
        if not (target.startswith("unix:") or (match and 0 < int(match[2]) < 65536)):
            raise InputError(
                Reason.INVALID_ADDRESS,
                f"'{sanitize(target)}' is no address. Expected HOST:PORT, dns:///NAME:PORT, or several with commas. "
                "A folder or a bucket is given as store.",
            )
    return targets


class Dialer:
    """Opens channels with one set of TLS settings. It holds nothing of gRPC's own, so it outlives a fork."""

    def __init__(self, tls: TlsChoice) -> None:
        if tls is None:
            tls = _tls_from_environment()
        elif not isinstance(tls, bool | Tls | grpc.ChannelCredentials):
            raise InputError(
                Reason.INVALID_TLS, f"tls is a {type(tls).__name__}. Expected True or restride.Tls(ca=...)."
            )
        self._tls = Tls() if tls is True else tls
        if isinstance(self._tls, Tls):
            sources = self._tls.ca or ssl.get_default_verify_paths().cafile, self._tls.key, self._tls.certificate
            self._pems = [None if source is None else read_pem(source) for source in sources]
            # `ssl` loads a pair only from files, and a pipe has been used up. gRPC finds the rest when it connects.
            files = [path for path in sources[1:] if isinstance(path, str | os.PathLike) and os.path.isfile(path)]
            if len(files) == 2:
                check_pair(certificate=files[1], key=files[0])

    def open(self, target: str) -> grpc.Channel:
        options: list[tuple[str, Any]] = [*CONNECTION_OPTIONS, *_CLIENT_OPTIONS]
        match = _HOST_AND_PORT.fullmatch(target)
        if match and is_loopback(match[1]):
            options.append(("grpc.enable_http_proxy", 0))
        if isinstance(self._tls, grpc.ChannelCredentials):
            return grpc.secure_channel(target, self._tls, options)
        if not isinstance(self._tls, Tls):
            return grpc.insecure_channel(target, options)
        if self._tls.server_name:
            options.append(("grpc.ssl_target_name_override", self._tls.server_name))
        return grpc.secure_channel(target, grpc.ssl_channel_credentials(*self._pems), options)


class Endpoint:
    """One address, with its RPCs. They take and give serialized messages."""

    def __init__(self, target: str, dialer: Dialer) -> None:
        self.address = sanitize(target)
        self.channel = dialer.open(target)
        self.unary: dict[object, Any] = {
            operation: self.channel.unary_unary(f"/{SERVICE}/{operation.name}") for operation in operations.ALL
        }
        self.exchange: Any = self.channel.stream_stream(f"/{SERVICE}/Exchange")
        self.rests_until = 0.0

    def rest(self) -> None:
        """Leaves the next calls to the other endpoints, if there are any."""
        self.rests_until = time.monotonic() + _REST_SECONDS

    @contextmanager
    def reconnecting(self) -> Iterator[None]:
        """Keeps a call waiting. With none, an older grpcio moves a new connection on only every five seconds."""
        with ExitStack() as stack:
            with suppress(ValueError):  # The channel is closed.
                check: Any = self.channel.unary_unary(_HEALTH_CHECK)
                stack.callback(check.future(b"", wait_for_ready=True).cancel)
            yield


def health_of(target: str, timeout_seconds: float) -> str:
    """SERVING, NOT_SERVING or UNKNOWN. TLS is as the environment has it."""
    with Dialer(None).open(target) as channel:
        check: Any = channel.unary_unary(_HEALTH_CHECK)
        try:
            reply: bytes = check(b"", timeout_seconds)
        except grpc.RpcError as failure:
            raise error_from(failure, sanitize(target)) from None
    # A HealthCheckResponse is one number in field 1, as an Int32Value is.
    return _STATUSES.get(parse(Int32Value, reply).value, "UNKNOWN")
