"""Caffe2's rules between a device and its DeviceOption."""

from typing import Any

from google.protobuf.message import DecodeError

from restride import arguments
from restride.errors import InputError
from restride.reasons import Reason
from restride.tensors.device import Device, DeviceType, checked
from restride.v1.device_pb2 import DeviceOption

# A CPU keeps its index in numa_node_id, and the remaining types drop theirs.
_WITH_DEVICE_ID = (DeviceType.CUDA, DeviceType.HIP, DeviceType.METAL, DeviceType.XPU, DeviceType.TPU, DeviceType.VULKAN)


def to_option(device: Device) -> DeviceOption:
    option = DeviceOption(device_type=checked(device).type)  # type: ignore[arg-type]
    if device.type in _WITH_DEVICE_ID:
        option.device_id = -1 if device.index is None else device.index
    elif device.type == DeviceType.CPU and device.index is not None:
        option.numa_node_id = device.index
    return option


def to_device(option: DeviceOption) -> Device:
    kind = checked(Device(option.device_type)).type  # type: ignore[arg-type]
    if kind in _WITH_DEVICE_ID:
        return checked(Device(kind, option.device_id))
    has_index = kind == DeviceType.CPU and option.HasField("numa_node_id")
    return checked(Device(kind, option.numa_node_id if has_index else None))


def is_option(value: object) -> bool:
    return type(value).__name__ == "DeviceOption" and hasattr(value, "SerializeToString")


def as_option(value: Any) -> DeviceOption:
    """A copy of a `DeviceOption` of any package, or one parsed from its bytes."""
    if not (is_option(value) or isinstance(value, bytes | bytearray | memoryview)):
        raise arguments.wrong_type("the option", value, "a DeviceOption or its bytes")
    data = value.SerializeToString() if is_option(value) else bytes(value)
    try:
        return DeviceOption.FromString(data)
    except DecodeError:
        raise InputError(Reason.INVALID_OPTION, f"these {len(data)} bytes are no whole, valid DeviceOption.") from None
