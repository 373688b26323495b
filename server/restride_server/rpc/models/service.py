"""Gathers the RPCs of `ModelService`."""

from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

import grpc

from restride import arguments
from restride.remote.protocol.models import check_name, no_store
from restride.v1 import model_pb2
from restride_server.rpc import metrics
from restride_server.rpc.call import ServerCall
from restride_server.rpc.models.fetch import fetch
from restride_server.rpc.models.heartbeats import Replies, Work, beating_handler, read_request
from restride_server.rpc.models.publish import publish
from restride_server.rpc.models.serving import Serving
from restride_server.rpc.models.watchers import Watchers
from restride_server.rpc.resources import Resources
from restride_server.store.models import ModelStore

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
            "Publish": partial(publish, serving, watchers),
            "Fetch": partial(fetch, serving),
            "Watch": partial(_watch, watchers),
            "List": partial(_list, serving),
            "Delete": partial(_delete, serving),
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
    name = check_name(request.name)
    if request.after_version < 0:
        raise arguments.wrong_type("after_version", request.after_version, "0 or more")
    # This tells the client that it has the right address, so it will wait if the server restarts.
    await replies.send(b"")
    version = await watchers.wait(name, request.after_version)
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
