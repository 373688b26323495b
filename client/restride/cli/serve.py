"""`restride serve`."""

from enum import StrEnum
from json import dumps
from pathlib import Path
from typing import Annotated, Any

import typer

from restride.cli.options import parse_size
from restride.errors import InputError, sanitize
from restride.installation import check_engine_installed
from restride.reasons import Reason
from restride.remote.protocol.connections import token_variable

DEFAULT_ADDRESS = "127.0.0.1:50051"
_LEAST_MEMORY_BYTES = 1 << 20
_MESSAGE_BYTES = range(2 << 20, 1 << 31)


class LogLevel(StrEnum):
    debug = "debug"
    info = "info"
    warning = "warning"
    error = "error"


def _flag(name: str, metavar: str | None, text: str, **rules: Any) -> Any:
    variable = "RESTRIDE_" + name.partition("/")[0].upper().replace("-", "_")
    return typer.Option("--" + name.replace("/", "/--"), envvar=variable, metavar=metavar, help=text, **rules)


def command(
    listen: Annotated[
        str, _flag("listen", "HOST:PORT", "Where to listen. Port 0 picks a free port.")
    ] = DEFAULT_ADDRESS,
    memory_limit: Annotated[
        str | None,
        _flag("memory-limit", "SIZE", "Memory for all calls together. Default: half of the cgroup or machine memory."),
    ] = None,
    queue_limit: Annotated[int, _flag("queue-limit", "N", "How many calls may wait in the queue.", min=0)] = 256,
    message_limit: Annotated[
        str, _flag("message-limit", "SIZE", "The largest gRPC message. Exchange carries larger jobs.")
    ] = "16MiB",
    stall_timeout: Annotated[
        float, _flag("stall-timeout", "SECONDS", "Drop a call whose client stops sending or reading.", min=0.1)
    ] = 30,
    drain_delay: Annotated[
        float, _flag("drain-delay", "SECONDS", "After SIGTERM, take new calls for this long.", min=0)
    ] = 0,
    drain_timeout: Annotated[
        float, _flag("drain-timeout", "SECONDS", "Then wait this long for calls in progress.", min=0)
    ] = 25,
    shared_memory: Annotated[
        bool, _flag("shared-memory/no-shared-memory", None, "Offer shared memory to clients on this host.")
    ] = True,
    token_file: Annotated[
        Path | None, _flag("token-file", "FILE", "Read the token from this file, in place of RESTRIDE_TOKEN.")
    ] = None,
    read_token_file: Annotated[
        Path | None,
        _flag(
            "read-token-file",
            "FILE",
            "Read the token for fetch, watch and list from this file, in place of RESTRIDE_READ_TOKEN.",
        ),
    ] = None,
    store: Annotated[
        str | None, _flag("store", "PLACE", "Keep published models in this folder, or at s3://bucket/prefix.")
    ] = None,
    cache_dir: Annotated[
        Path | None, _flag("cache-dir", "DIR", "Keep converted models here. Default: $XDG_CACHE_HOME/restride.")
    ] = None,
    cache_limit: Annotated[
        str, _flag("cache-limit", "SIZE", "The size limit of the cache of converted models.")
    ] = "20GiB",
    tls_cert: Annotated[Path | None, _flag("tls-cert", "FILE", "The server's certificate chain, as PEM.")] = None,
    tls_key: Annotated[Path | None, _flag("tls-key", "FILE", "The server's private key, as PEM.")] = None,
    tls_client_ca: Annotated[
        Path | None, _flag("tls-client-ca", "FILE", "Require client certificates that this authority signed.")
    ] = None,
    metrics_listen: Annotated[
        str | None, _flag("metrics-listen", "HOST:PORT", "Serve Prometheus metrics over HTTP here.")
    ] = None,
    log_level: Annotated[
        LogLevel,
        _flag("log-level", "LEVEL", "debug, info (every call), warning (failed calls) or error.", case_sensitive=False),
    ] = LogLevel.info,
    json: Annotated[bool, _flag("json", None, "Print the address as JSON.")] = False,
) -> None:
    """Run the gRPC server until SIGTERM.

    \b
    Example:
      restride serve --listen 127.0.0.1:50051 --store models
    """
    check_engine_installed()
    from restride_server.rpc.memory import default_budget_bytes
    from restride_server.rpc.server import serve
    from restride_server.rpc.settings import Settings

    settings = Settings(
        listen=listen,
        memory_limit_bytes=parse_size(memory_limit) if memory_limit else default_budget_bytes(),
        queue_limit=queue_limit,
        message_limit_bytes=parse_size(message_limit),
        stall_seconds=stall_timeout,
        drain_delay_seconds=drain_delay,
        drain_seconds=drain_timeout,
        shared_memory=shared_memory,
        token=_read_token(token_file) if token_file else token_variable("RESTRIDE_TOKEN"),
        read_token=_read_token(read_token_file) if read_token_file else token_variable("RESTRIDE_READ_TOKEN"),
        store=store,
        cache_dir=cache_dir,
        cache_limit_bytes=parse_size(cache_limit),
        tls_certificate=tls_cert,
        tls_key=tls_key,
        tls_client_ca=tls_client_ca,
        metrics_listen=metrics_listen,
        log_level=log_level,
    )
    if not _LEAST_MEMORY_BYTES <= settings.memory_limit_bytes < 1 << 63:
        raise typer.BadParameter("expected 1MiB or more, with a unit, as in 512MiB.", param_hint="--memory-limit")
    if settings.message_limit_bytes not in _MESSAGE_BYTES:
        raise typer.BadParameter("expected at least 2MiB, and less than 2GiB.", param_hint="--message-limit")
    if settings.read_token and settings.token.strip() in ("", settings.read_token.strip()):
        raise InputError(
            Reason.INVALID_TOKEN,
            "a read token is set, but workers could publish and delete all the same. Set RESTRIDE_TOKEN too, to "
            "another token.",
        )
    serve(
        settings,
        lambda address: print(dumps({"listening": address}) if json else f"listening on {address}", flush=True),
    )


def _read_token(path: Path) -> str:
    try:
        token = path.read_text("utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise InputError(Reason.INVALID_TOKEN, f"cannot read {sanitize(path)}: {error.strerror}.") from None
    if not token:
        raise InputError(Reason.INVALID_TOKEN, f"{sanitize(path)} is empty. Expected the token.")
    return token
