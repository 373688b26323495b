"""Starts the gRPC server, with its bearer token and TLS, and stops it cleanly."""

import asyncio
import gc
import hashlib
import hmac
import logging
import os
import resource
import signal
import socket
import sys
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import grpc
import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2
from prometheus_client import start_http_server

from restride.errors import Error, InputError, sanitize
from restride.reasons import Reason
from restride.remote.protocol.connections import CONNECTION_OPTIONS, SERVICE, bearer, check_pair, is_loopback, read_pem
from restride.remote.protocol.models import MODEL_SERVICE
from restride_server.kernel import kernel_path
from restride_server.rpc import memory
from restride_server.rpc.call import ServerCall
from restride_server.rpc.handlers import restride_service
from restride_server.rpc.logs import log, writing_logs
from restride_server.rpc.models.service import model_service
from restride_server.rpc.resources import Resources
from restride_server.rpc.settings import Settings
from restride_server.rpc.threads import finished
from restride_server.service.engine import check_executor_settings
from restride_server.store.objects import S3Objects, open_objects
from restride_server.store.records import VERSIONS

_OPTIONS = (
    # Otherwise a second server would silently share the port.
    ("grpc.so_reuseport", 0),
    # Otherwise flow control buffers far ahead of the reader, outside the budget.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    # A client looks its name up again only when a connection ends. Calls in flight go on for as long as they need.
    ("grpc.max_connection_age_ms", 120_000),
    # A burst of calls waits for the event loop, and meets the bounded queue there.
    ("grpc.server.max_pending_requests", 100_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
)
_WIND_DOWN_SECONDS = 0.25
_BUCKET_CHECK_SECONDS = 5.0
_HEALTH = "/grpc.health.v1.Health/"
_FOR_READERS = {
    *(f"/{MODEL_SERVICE}/{name}" for name in ("Fetch", "Watch", "List", "Versions")),
    # `pull --device` asks for the option that it records.
    *(f"/{SERVICE}/{name}" for name in ("GetServerInfo", "DeviceToOption")),
    *(f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo" for version in ("v1", "v1alpha")),
}


def serve(settings: Settings, on_ready: Callable[[str], None]) -> None:
    """Serves until SIGTERM or SIGINT, and then until the calls in progress have finished."""
    check_executor_settings()
    # The event loop waits this long for the GIL each time that a planner has it.
    sys.setswitchinterval(0.0002)
    memory.keep_freed_buffers(settings.memory_limit_bytes)
    with suppress(ValueError, OSError):
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with writing_logs(settings.log_level) as flush_logs:
        uvloop.run(_serve(settings, on_ready, flush_logs))


def _options(settings: Settings) -> list[tuple[str, int]]:
    # A window of two chunks keeps a stream flowing. But each waiting call may fill its own, so a small budget has less.
    least_bytes = min(max(settings.memory_limit_bytes // 128, 256 << 10), 2 << 20)
    window_bytes = max(settings.memory_limit_bytes // (2 * settings.queue_limit + 1), least_bytes)
    return [
        *CONNECTION_OPTIONS,
        *_OPTIONS,
        ("grpc.http2.lookahead_bytes", min(window_bytes, 8 << 20)),
        ("grpc.max_receive_message_length", settings.message_limit_bytes),
    ]


async def _serve(settings: Settings, on_ready: Callable[[str], None], flush_logs: Callable[[], None]) -> None:
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    resources = Resources(settings)
    authorization = bearer(settings.token)
    server = grpc.aio.server(
        interceptors=[_TokenCheck(authorization, bearer(settings.read_token), resources)] if authorization else None,
        options=_options(settings),
    )
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, restride_service(resources))])
    model_handlers, model_chores = model_service(resources)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(MODEL_SERVICE, model_handlers)])
    healthiness = health.aio.HealthServicer()
    objects = open_objects(settings.store) if settings.store else None
    await _set_health(healthiness, not isinstance(objects, S3Objects))
    health_pb2_grpc.add_HealthServicer_to_server(healthiness, server)
    _add_reflection(server)

    address = _listen(server, settings, has_token=bool(authorization))
    metrics_address = _serve_metrics(settings.metrics_listen) if settings.metrics_listen else None
    await server.start()
    chores = [asyncio.create_task(chore()) for chore in (resources.return_idle_memory, *model_chores)]
    if resources.segments is not None:
        chores.append(asyncio.create_task(resources.segments.serve()))
    if isinstance(objects, S3Objects):
        chores.append(asyncio.create_task(_follow_bucket(objects, healthiness, checked := asyncio.Event())))
        with suppress(TimeoutError):
            await asyncio.wait_for(checked.wait(), _BUCKET_CHECK_SECONDS)
    gc.freeze()
    log(
        logging.INFO,
        "serving",
        address=address,
        metrics_address=metrics_address,
        memory_limit_bytes=settings.memory_limit_bytes,
        kernel_path=kernel_path(),
    )
    on_ready(address)

    await signals.get()
    await healthiness.enter_graceful_shutdown()
    log(logging.INFO, "draining", active_calls=resources.active_calls)
    drained, impatient = asyncio.create_task(_drain(resources)), asyncio.create_task(signals.get())
    await asyncio.wait([drained, impatient], return_when=asyncio.FIRST_COMPLETED)
    unfinished_calls = resources.active_calls
    stopped = asyncio.ensure_future(server.stop(0 if unfinished_calls or impatient.done() else 1))
    await asyncio.wait([stopped], timeout=_WIND_DOWN_SECONDS if unfinished_calls else None)
    for task in (*chores, drained, impatient):
        task.cancel()
    # gRPC prints a traceback for each call that is still winding down when the loop closes.
    tasks = asyncio.all_tasks() - {asyncio.current_task()} | {drained}
    _, stuck = await asyncio.wait(tasks, timeout=_WIND_DOWN_SECONDS)
    log(logging.INFO, "stopped", unfinished_calls=unfinished_calls)
    if stuck or unfinished_calls:
        # A thread cannot be interrupted, and Python would wait for it.
        flush_logs()
        os._exit(0)


async def _set_health(healthiness: health.aio.HealthServicer, is_serving: bool) -> None:
    statuses = health_pb2.HealthCheckResponse
    for service in "", SERVICE, MODEL_SERVICE:
        await healthiness.set(service, statuses.SERVING if is_serving else statuses.NOT_SERVING)


async def _follow_bucket(objects: S3Objects, healthiness: health.aio.HealthServicer, checked: asyncio.Event) -> None:
    """The server is healthy once S3 has taken its keys, and until it refuses them. An outage changes nothing."""
    thread, was_failing = ThreadPoolExecutor(1, "health"), False
    while True:
        try:
            await finished(thread, lambda: objects.read(f"{VERSIONS}/.health"))
        except Error as error:
            if objects.is_refused:
                await _set_health(healthiness, False)
            if not was_failing:
                log(logging.ERROR, "cannot use the store", reason=error.reason, message=error.message)
            was_failing = True
        else:
            await _set_health(healthiness, True)
            was_failing = False
        checked.set()
        await asyncio.sleep(_BUCKET_CHECK_SECONDS)


def _add_reflection(server: grpc.aio.Server) -> None:
    servicer = reflection.aio.ReflectionServicer([SERVICE, MODEL_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME])
    codec = reflection_pb2.ServerReflectionRequest.FromString, reflection_pb2.ServerReflectionResponse.SerializeToString
    methods = {"ServerReflectionInfo": grpc.stream_stream_rpc_method_handler(servicer.ServerReflectionInfo, *codec)}
    # The two versions differ in name alone, and tools ask for either.
    names = reflection.SERVICE_NAME, reflection.SERVICE_NAME.replace("v1alpha", "v1")
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, methods) for name in names])


async def _drain(resources: Resources) -> None:
    """The port stays open meanwhile, so that health can say NOT_SERVING."""
    await asyncio.sleep(resources.settings.drain_delay_seconds)
    resources.draining = True
    with suppress(TimeoutError):
        async with asyncio.timeout(resources.settings.drain_seconds):
            while resources.active_calls or resources.budget.leases:
                await asyncio.sleep(0.02)


def _host_and_port(address: str, flag: str) -> tuple[str, int]:
    host, colon, port = address.strip().rpartition(":")
    if not (colon and port.isascii() and port.isdigit() and len(port) <= 5 and int(port) < 65536):
        raise InputError(
            Reason.INVALID_ADDRESS, f"{flag} is '{sanitize(address)}'. Expected HOST:PORT, as in 127.0.0.1:50051."
        )
    return host or "0.0.0.0", int(port)


def _cannot_listen(host: str, port: int, cause: str | None) -> Error:
    return Error(Reason.CANNOT_LISTEN, f"cannot listen on {sanitize(host)}:{port}: {cause}. Choose another address.")


def _listen(server: grpc.aio.Server, settings: Settings, has_token: bool) -> str:
    host, port = _host_and_port(settings.listen, "--listen")
    credentials = _credentials(settings)
    try:
        # gRPC hides the cause of a failure, and prints lines of its own.
        family, *_, place = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[-1]
        socket.create_server(place, family=family).close()
        target = f"{host}:{port}"
        port = server.add_secure_port(target, credentials) if credentials else server.add_insecure_port(target)
    except OSError as error:
        raise _cannot_listen(host, port, error.strerror) from None
    except (RuntimeError, UnicodeError):
        raise _cannot_listen(host, port, "gRPC cannot bind it") from None
    if not (is_loopback(host) or credentials or has_token):
        advice = "anyone who can reach this address may call. Set RESTRIDE_TOKEN, or --tls-cert and --tls-key."
        log(logging.WARNING, "listening beyond loopback with no TLS and no token", message=advice)
    return f"{host}:{port}"


def _serve_metrics(address: str) -> str:
    host, port = _host_and_port(address, "--metrics-listen")
    try:
        return f"{host}:{start_http_server(port, host.strip('[]'))[0].server_port}"
    except OSError as error:
        raise _cannot_listen(host, port, error.strerror) from None


class _TokenCheck(grpc.aio.ServerInterceptor):
    """Refuses a call without a token that allows it, before its request is read. Health needs none."""

    def __init__(self, authorization: str, read_authorization: str | None, resources: Resources) -> None:
        self._digest = _digest(authorization)
        self._read_digest = _digest(read_authorization) if read_authorization else b""
        self._resources = resources

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any) -> Any:
        given = dict(handler_call_details.invocation_metadata or ()).get("authorization", "")
        digest, method = _digest(given), handler_call_details.method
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


def _credentials(settings: Settings) -> grpc.ServerCredentials | None:
    certificate, key, client_ca = settings.tls_certificate, settings.tls_key, settings.tls_client_ca
    if not (certificate or key or client_ca):
        return None
    if not (certificate and key):
        raise InputError(Reason.INVALID_TLS, "TLS needs both --tls-cert and --tls-key.")
    pair = read_pem(key), read_pem(certificate)
    check_pair(certificate, key)
    return grpc.ssl_server_credentials([pair], read_pem(client_ca) if client_ca else None, bool(client_ca))
