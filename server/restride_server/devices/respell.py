"""From one dialect to another, with an account of what was lost."""

from restride import limits
from restride.errors import InputError, sanitize
from restride.reasons import Reason
from restride.tensors.device import ConvertedDevice, Device, checked
from restride.tensors.device_options import to_option
from restride_server.devices.dialects import DIALECTS, Dialect


def respell(text: str, index: int | None, source: str, target: str) -> ConvertedDevice:
    limits.DEVICE_LENGTH.check(len(text))
    reader, writer = _dialect(source), _dialect(target)
    device, extras = reader.read(text)
    if index is not None:
        if device.index not in (None, index):
            raise InputError(
                Reason.INVALID_DEVICE_INDEX, f"{sanitize(text)} has index {device.index}, but index is {index}."
            )
        device = checked(Device(device.type, index))
    name = next((name for name, kind in writer.types.items() if kind == device.type), None)
    if name is None:
        raise InputError(Reason.UNSUPPORTED_DEVICE, f"{target} has no name for a device of type {device.type.name}.")
    if (device.index or 0) > writer.highest_index:
        raise InputError(
            Reason.INVALID_DEVICE_INDEX,
            f"{target} would wrap index {device.index} to another device. Its highest is {writer.highest_index}.",
        )
    spelling = writer.write(name, device.index, extras)
    lost = [f"index {device.index}"] if spelling.index != device.index else []
    lost += [f"{key} {value}" for key, value in extras.items() if key not in spelling.kept]
    return ConvertedDevice(spelling.text, spelling.index, device, to_option(device), lost)


def _dialect(name: str) -> Dialect:
    if name not in DIALECTS:
        raise InputError(Reason.UNKNOWN_DIALECT, f"dialect {sanitize(name)} is not one of {', '.join(DIALECTS)}.")
    return DIALECTS[name]
