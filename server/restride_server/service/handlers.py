"""The service: from an operation and its request to a job. Both the server and the embedded client start here."""

from collections.abc import Callable
from typing import Any

from restride import limits
from restride.remote.protocol import operations
from restride.remote.protocol.features import Feature
from restride.remote.protocol.operations import Operation, Request, Response
from restride.tensors.device import from_message, parse_torch, to_device, to_message, to_option
from restride.v1 import device_pb2 as messages
from restride.v1.service_pb2 import GetServerInfoRequest, GetServerInfoResponse
from restride.version import __version__
from restride_server.devices.dialects import respell
from restride_server.kernel import kernel_path, thread_count
from restride_server.service import codecs, fill, flat, layouts, maps
from restride_server.service.job import Job, cached_job

_LONGEST_CACHED_REQUEST_BYTES = 256 << 10


def device_to_option(request: messages.DeviceToOptionRequest) -> Job[messages.DeviceToOptionResponse]:
    device = parse_torch(request.text) if request.HasField("text") else from_message(request.device)
    return Job(messages.DeviceToOptionResponse(option=to_option(device)))


def option_to_device(request: messages.OptionToDeviceRequest) -> Job[messages.OptionToDeviceResponse]:
    return Job(messages.OptionToDeviceResponse(device=to_message(to_device(request.option))))


def convert_device(request: messages.ConvertDeviceRequest) -> Job[messages.ConvertDeviceResponse]:
    given = request.index if request.HasField("index") else None
    result = respell(request.text, given, request.source or "torch", request.target or "torch")
    response = messages.ConvertDeviceResponse(
        text=result.text, index=result.index, device=to_message(result.device), option=result.option, lost=result.lost
    )
    return Job(response)


def _server_info(request: GetServerInfoRequest) -> Job[GetServerInfoResponse]:
    stated = {limit.name: limit.most for limit in limits.ALL}
    return Job(
        GetServerInfoResponse(
            version=__version__,
            limits=stated,
            kernel_path=kernel_path(),
            threads=thread_count(),
            features=sorted(Feature),
        )
    )


_HANDLERS: dict[Operation[Any, Any], Callable[[Any], Job[Any]]] = {
    operations.CONVERT_LAYOUT: layouts.convert_layout,
    operations.RELAYOUT: layouts.relayout,
    operations.PACK_FLAT: flat.pack_flat,
    operations.SPLIT_FLAT: flat.split_flat,
    operations.PACK: maps.pack,
    operations.SPLIT: maps.split,
    operations.APPLY_MAP: maps.apply_map,
    operations.ENCODE: codecs.encode,
    operations.DECODE: codecs.decode,
    operations.DEVICE_TO_OPTION: device_to_option,
    operations.OPTION_TO_DEVICE: option_to_device,
    operations.CONVERT_DEVICE: convert_device,
    operations.PLAN_OFFSETS: flat.plan_offsets,
    operations.PLAN_PACK: maps.plan_pack,
    operations.FILL_INPUTS: fill.fill_inputs,
    operations.FILL_PARAMETERS: fill.fill_parameters,
    operations.GET_SERVER_INFO: _server_info,
}


def plan_job(operation: Operation[Request, Response], request: Request) -> Job[Response]:
    """Checks a request whose tensors have sizes and no data. A repeated request for copies is planned only once."""
    handler = _HANDLERS[operation]
    if operation.cached and len(serialized := request.SerializeToString()) <= _LONGEST_CACHED_REQUEST_BYTES:
        return cached_job((operation.name, serialized), len(serialized), lambda: handler(request))
    return handler(request)
