"""Checks the arguments that several calls of the store share."""

import re
from typing import Any

from restride import arguments
from restride.tensors.device import Device, DeviceType, as_device, checked, parse_index

# torch has no spelling for some types, such as "tpu".
_TYPES = {each.name.lower(): each for each in DeviceType}
_PRINTED = re.compile(r"([a-z_]+)(?::(0|[1-9][0-9]{0,18}))?")


def at_least(least: int, label: str, value: Any) -> int:
    number = arguments.as_int(label, value)
    if number < least:
        raise arguments.wrong_type(label, value, f"{least} or more")
    return number


def device_of(value: Any) -> Device:
    """Takes every device as it prints, and in torch's spelling."""
    found = _PRINTED.fullmatch(value) if isinstance(value, str) else None
    if found and found[1] in _TYPES:
        return Device(_TYPES[found[1]], parse_index(found[2]))
    return checked(as_device(value))
