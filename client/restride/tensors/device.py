"""Devices: their default spelling, which is torch's, and Caffe2's rules for their `DeviceOption`."""

import re
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from google.protobuf.message import DecodeError

from restride import arguments, limits
from restride.errors import InputError, sanitize
from restride.reasons import Reason
from restride.v1 import device_pb2
from restride.v1.device_pb2 import DeviceOption

_TORCH_OTHERS = ("xla", "fpga", "meta", "hpu", "mtia", "lazy", "ipu", "ve", "maia", "privateuseone")
_TORCH = re.compile(r"([a-z]+)(?::(0|[1-9][0-9]*))?")


class DeviceType(IntEnum):
    """The kinds of device. The numbers are Caffe2's, except 1000 to 1003, which are Restride's own."""

    CPU = 0
    CUDA = 1
    MKLDNN = 2
    OPENGL = 3
    OPENCL = 4
    IDEEP = 5
    HIP = 6
    COMPILE_TIME_MAX_DEVICE_TYPES = 10
    METAL = 1000
    XPU = 1001
    TPU = 1002
    VULKAN = 1003
    ONLY_FOR_TEST = 20901


_BY_NUMBER = {int(member): member for member in DeviceType}

TORCH_TYPES = {
    "cpu": DeviceType.CPU,
    "cuda": DeviceType.CUDA,
    "mkldnn": DeviceType.MKLDNN,
    "opengl": DeviceType.OPENGL,
    "opencl": DeviceType.OPENCL,
    "ideep": DeviceType.IDEEP,
    "hip": DeviceType.HIP,
    "mps": DeviceType.METAL,
    "metal": DeviceType.METAL,
    "xpu": DeviceType.XPU,
    "vulkan": DeviceType.VULKAN,
}


@dataclass(frozen=True, slots=True)
class Device:
    """A kind of device, and which one of that kind.

    Args:
        type: The kind of device.
        index: Which one. None and -1 both mean no particular one.

    Raises:
        restride.InputError: Either is not a whole number of 32 bits.

    Example:
        >>> import restride
        >>> print(restride.Device(restride.DeviceType.CUDA, 1))
        cuda:1
    """

    type: DeviceType
    index: int | None = None

    def __post_init__(self) -> None:
        number = arguments.as_int("a device's type", self.type, bits=32)
        index = None if self.index is None else arguments.as_int("a device's index", self.index, bits=32)
        object.__setattr__(self, "type", _BY_NUMBER.get(number, number))
        object.__setattr__(self, "index", None if index == -1 else index)

    def __str__(self) -> str:
        name = self.type.name.lower() if self.type in _BY_NUMBER else f"type {self.type}"
        return name if self.index is None else f"{name}:{self.index}"


@dataclass(frozen=True, slots=True)
class ConvertedDevice:
    """What `convert_device` returns."""

    text: str
    """As the target spells it."""
    index: int | None
    """The index that the target is given, in the text or beside it."""
    device: Device
    option: device_pb2.DeviceOption
    lost: list[str]
    """What the source said and the target cannot, such as "index 1" or "stream 2"."""


def as_device(value: object) -> Device:
    """A `Device`, a `torch.device` or a string in torch's dialect."""
    if isinstance(value, Device):
        return value
    if isinstance(value, device_pb2.Device):
        return from_message(value)
    if isinstance(value, DeviceType):
        return Device(value)
    if isinstance(value, str) or type(value).__module__ == "torch":
        return parse_torch(str(value))
    raise arguments.wrong_type("the device", value, 'a restride.Device or a string such as "cuda:1"')


def parse_torch(text: str) -> Device:
    limits.DEVICE_LENGTH.check(len(text))
    found = _TORCH.fullmatch(text)
    if found and found[1] in _TORCH_OTHERS:
        raise without_type("torch", found[1])
    if not found or found[1] not in TORCH_TYPES:
        raise misspelt("torch", text, "cpu, cuda or cuda:1")
    return Device(TORCH_TYPES[found[1]], parse_index(found[2]))


def parse_index(digits: str | None) -> int | None:
    if digits and int(digits) >= 1 << 31:
        raise InputError(Reason.INVALID_DEVICE_INDEX, f"device index {sanitize(digits)} does not fit in 32 bits.")
    return int(digits) if digits else None


def misspelt(dialect: str, text: str, examples: str) -> InputError:
    return InputError(
        Reason.INVALID_DEVICE,
        f"'{sanitize(text)}' is not how {dialect} spells a device. Expected a form such as {examples}.",
    )


def without_type(dialect: str, name: str) -> InputError:
    return InputError(
        Reason.UNSUPPORTED_DEVICE,
        f"{dialect}'s device {sanitize(name)} has no DeviceType, and is not mapped to another.",
    )


def to_message(device: Device) -> device_pb2.Device:
    return device_pb2.Device(type=device.type, index=device.index)  # type: ignore[arg-type]


def from_message(message: device_pb2.Device) -> Device:
    return Device(message.type, message.index if message.HasField("index") else None)  # type: ignore[arg-type]


def checked(device: Device) -> Device:
    """Refuses the numbers that parse but name no device."""
    if device.type not in _BY_NUMBER:
        known = ", ".join(f"{member.name} {member.value}" for member in DeviceType)
        raise InputError(Reason.UNKNOWN_DEVICE_TYPE, f"device type {device.type} is not one of {known}.")
    if device.index is not None and device.index < 0:
        raise InputError(
            Reason.INVALID_DEVICE_INDEX, f"device index {device.index} is below -1, which stands for none."
        )
    return device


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


def device_of(value: Any) -> Device:
    """Takes every device as it prints, and in torch's spelling, which has none for some types, such as "tpu"."""
    found = re.fullmatch(r"([a-z_]+)(?::(0|[1-9][0-9]{0,18}))?", value) if isinstance(value, str) else None
    if found and found[1].upper() in DeviceType.__members__:
        return Device(DeviceType[found[1].upper()], parse_index(found[2]))
    return checked(as_device(value))
