"""The RPCs of `ModelService`. docs/rpc.md specifies them."""

from collections.abc import Callable, Coroutine
from contextlib import nullcontext
from functools import partial
from typing import Any

import grpc

from restride import arguments
from restride.remote.protocol import frames
from restride.remote.protocol.models import DIGEST_BYTES, check_name, check_tag, no_store
from restride.v1 import model_pb2
from restride.v1.exchange_pb2 import End
from restride.v1.model_pb2 import PublishHeader, PublishRequest, PublishResponse
from restride_server.rpc import metrics
from restride_server.rpc.call import ServerCall
from restride_server.rpc.framing import next_frame, out_of_turn, read_header
from restride_server.rpc.models.fetching import fetch
from restride_server.rpc.models.replies import Replies, Work, beating_handler, read_request
from restride_server.rpc.models.serving import Serving, Watchers, admit_window
from restride_server.rpc.planning import check_all_fields
from restride_server.rpc.resources import Resources
from restride_server.store.models import ModelStore
from restride_server.store.publishing import new_attempt

# The chunks that are being read and written, gRPC's buffer, and on S3 the parts that are on their way.
_PUBLISH_BYTES, _PUBLISH_TO_S3_BYTES = 32 << 20, 96 << 20
# What a byte of a header, and each tensor in it, take while the data comes.
_HEADER_FACTOR, _TENSOR_BYTES = 4, 3 << 10
# Of the base's digests, in one response.
_DIGESTS_BYTES = DIGEST_BYTES << 16

Chore = Callable[[], Coroutine[Any, Any, None]]


def model_service(resources: Resources) -> "tuple[dict[str, grpc.RpcMethodHandler[Any, Any]], list[Chore]]":
    """The handlers by name, and what must run beside them. With no store, nothing is ever written."""
    settings, chores = resources.settings, list[Chore]()
    names = model_pb2.DESCRIPTOR.services_by_name["ModelService"].methods_by_name
    works: dict[str, Work] = dict.fromkeys(names, _refuse)
    if settings.store:
        store = ModelStore(settings.store, settings.cache_dir, settings.cache_limit_bytes)
        store.cache.make_folder()
        serving = Serving(store, settings.memory_limit_bytes)
        watchers = Watchers(serving, resources)
        works = {
            "Publish": partial(_publish, serving, watchers),
            "Fetch": partial(fetch, serving),
            "Watch": partial(_watch, watchers),
            "List": partial(_list, serving),
            "Delete": partial(_delete, serving),
            "Versions": partial(_versions, serving),
            "Tag": partial(_tag, serving, watchers),
        }
        chores.append(serving.keep_tidy)
        metrics.watch(
            watchers=lambda: watchers.count,
            cache_bytes=store.cache.used_bytes,
            cache_limit_bytes=lambda: store.cache.limit_bytes,
        )
        store.forms.on_conversion = metrics.CONVERSIONS.inc
    return {name: beating_handler(resources, name, work) for name, work in works.items()}, chores


async def _refuse(call: ServerCall, replies: Replies) -> None:
    raise no_store("Start the server with --store DIR or --store s3://bucket/prefix.")


async def _watch(watchers: Watchers, call: ServerCall, replies: Replies) -> None:
    request = await read_request(call, model_pb2.WatchRequest)
    call.release()
    name, tag = check_name(request.name), request.tag and check_tag(request.tag)
    if request.after_version < 0:
        raise arguments.wrong_type("after_version", request.after_version, "0 or more")
    # This tells the client that it has the right address, so it will wait if the server restarts.
    await replies.send(b"")
    version = await watchers.wait(name, tag, request.after_version)
    await replies.finish(model_pb2.WatchResponse(version=version).SerializeToString())


async def _list(serving: Serving, call: ServerCall, replies: Replies) -> None:
    await read_request(call, model_pb2.ListRequest)
    for name, versions in (await serving.look_up(serving.store.catalog.models)).items():
        await replies.send(model_pb2.ListResponse(name=name, versions=versions).SerializeToString())


async def _delete(serving: Serving, call: ServerCall, replies: Replies) -> None:
    request = await read_request(call, model_pb2.DeleteRequest)
    if not request.all_versions and request.version < 1:
        raise arguments.wrong_type("version", request.version, "1 or more, unless all_versions is set")
    versions = await serving.look_up(lambda: serving.store.delete(request.name, request.version or None))
    await replies.finish(model_pb2.DeleteResponse(versions=versions).SerializeToString())


async def _versions(serving: Serving, call: ServerCall, replies: Replies) -> None:
    request = await read_request(call, model_pb2.VersionsRequest)
    for version in await serving.look_up(partial(serving.store.versions, request)):
        await replies.send(version.SerializeToString())


async def _tag(serving: Serving, watchers: Watchers, call: ServerCall, replies: Replies) -> None:
    request = await read_request(call, model_pb2.TagRequest)
    # A watcher that comes later may already know where another call has moved the tag since.
    waiting = watchers.waiting(request.name, request.tag)
    await serving.look_up(partial(serving.store.tag, request))
    call.details |= {"model": request.name, "tag": request.tag, "version": request.version}
    watchers.announce(request.name, request.tag, request.version, waiting)
    await replies.finish(b"")


async def _publish(serving: Serving, watchers: Watchers, call: ServerCall, replies: Replies) -> None:
    header, store = await _read_header(call), serving.store
    attempt = new_attempt(store, header)
    call.details["model"] = header.name
    try:
        if (outcome := await serving.work_on(call, attempt.begin)) is None:
            # The header now holds what has carried over, too.
            held_bytes = header.ByteSize() * _HEADER_FACTOR + attempt.piece_count * _TENSOR_BYTES
            held_bytes += 2 * max((file.size_bytes for file in header.sent_files), default=0)
            await admit_window(call, (_PUBLISH_TO_S3_BYTES if store.is_remote else _PUBLISH_BYTES) + held_bytes)
            digests = attempt.base_digests if header.sends_items else b""
            for begin in range(0, len(digests), _DIGESTS_BYTES):
                reply = PublishResponse(base_digests=digests[begin : begin + _DIGESTS_BYTES])
                await replies.send(reply.SerializeToString())
            accepted = PublishResponse(after_version=attempt.after_version, warnings=attempt.warnings)
            await replies.send(accepted.SerializeToString())
            chunks = _Chunks(call, attempt.buffer_sizes_bytes)
            await serving.receive(attempt.receive, chunks.read)
            async with serving.converting(call, held_bytes) if header.targets else nullcontext():
                outcome = await serving.work_on(call, partial(attempt.commit, sent_digest=chunks.digest))
        if outcome.version:
            call.details["version"] = outcome.version
            watchers.announce(header.name, "", outcome.version)
    finally:
        await serving.clean_up(attempt.close)
    call.release()
    await serving.look_up(lambda: store.keep_newest(header.name, header.keep, outcome.version))
    await replies.finish(outcome.SerializeToString())


async def _read_header(call: ServerCall) -> PublishHeader:
    serialized = b"".join(await read_header(call, PublishRequest))
    await call.admit_description(len(serialized))
    header = await call.resources.threads.plan(partial(frames.parse, PublishHeader, serialized))
    await call.admit_description(len(serialized), len(header.tensors))
    await call.resources.threads.plan(partial(check_all_fields, header))
    return header


class _Chunks:
    """The data of a publish. Without the sizes of its buffers, it is one buffer of any length."""

    def __init__(self, call: ServerCall, sizes_bytes: list[int] | None) -> None:
        self._call, self._is_sized = call, sizes_bytes is not None
        self._cursor = frames.ChunkCursor([1 << 62] if sizes_bytes is None else sizes_bytes)
        self.digest = ""
        """The end frame's."""

    async def read(self) -> memoryview | None:
        cursor = self._cursor
        while True:
            content = frames.chunk_or_message(PublishRequest, await next_frame(self._call.read))
            if isinstance(content, tuple):
                return cursor.accept(*content)
            if content.HasField("end"):
                cursor.total_bytes = cursor.total_bytes if self._is_sized else cursor.position
                cursor.finish(End(total_bytes=content.end.total_bytes))
                self._call.input_bytes, self.digest = cursor.total_bytes, content.end.digest
                return None
            if not content.HasField("padding"):
                raise out_of_turn(content, "a chunk or the end")
