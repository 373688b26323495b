"""The handlers of DeviceToOption, OptionToDevice and ConvertDevice."""

from restride.tensors.device import from_message, parse_torch, to_device, to_message, to_option
from restride.v1 import device_pb2 as messages
from restride_server.devices.dialects import respell
from restride_server.service.job import Job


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
