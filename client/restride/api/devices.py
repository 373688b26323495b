"""The calls that convert devices."""

from restride import arguments
from restride.remote.protocol.operations import CONVERT_DEVICE, DEVICE_TO_OPTION, OPTION_TO_DEVICE
from restride.remote.transport.interface import Session
from restride.tensors.device import ConvertedDevice, Device, as_device, as_option, from_message, is_option, to_message
from restride.v1.device_pb2 import ConvertDeviceRequest, DeviceOption, DeviceToOptionRequest, OptionToDeviceRequest


def device_to_option(session: Session, device: Device | str, *, into: DeviceOption | None = None) -> DeviceOption:
    """Converts a device to Caffe2's `DeviceOption`.

    Args:
        device: A `Device`, a `torch.device`, or a string in torch's dialect.
        into: A `DeviceOption` to overwrite. It may be Caffe2's own message. All its other fields are cleared.

    Returns:
        `into`, or else a new `DeviceOption`.

    Raises:
        restride.InputError: The device is misspelt, or its type or index is invalid.

    Example:
        >>> import restride
        >>> option = restride.connect().device_to_option("cuda:3")
        >>> option.device_type, option.device_id
        (1, 3)
    """
    if into is not None and not is_option(into):
        raise arguments.wrong_type("into", into, "a DeviceOption")
    response, _ = session.invoke(DEVICE_TO_OPTION, DeviceToOptionRequest(device=to_message(as_device(device))))
    option = DeviceOption() if into is None else into
    option.ParseFromString(response.option.SerializeToString())
    return option


def option_to_device(session: Session, option_or_bytes: DeviceOption | bytes) -> Device:
    """Converts Caffe2's `DeviceOption` to a device.

    Args:
        option_or_bytes: A `restride.DeviceOption`, Caffe2's own message, or the bytes of either.

    Returns:
        The `Device` that it names.

    Raises:
        restride.InputError: The bytes are not a `DeviceOption`, or its type or index is invalid.

    Example:
        >>> import restride
        >>> print(restride.connect().option_to_device(restride.DeviceOption(device_type=1, device_id=3)))
        cuda:3
    """
    response, _ = session.invoke(OPTION_TO_DEVICE, OptionToDeviceRequest(option=as_option(option_or_bytes)))
    return from_message(response.device)


def convert_device(
    session: Session, text: str, *, source: str = "torch", target: str = "torch", index: int | None = None
) -> ConvertedDevice:
    """Translates one framework's name for a device into another's.

    Args:
        text: The device, as `source` spells or prints it.
        source: The dialect of `text`: "torch", "paddle", "megengine", "tensorflow", "jax", "dlpack" or "onnxruntime".
        target: The dialect of the result.
        index: The device's index, for "dlpack" and "onnxruntime", which keep it apart from the text.

    Returns:
        The new spelling, with the device that it names and a list of what `target` cannot express.

    Raises:
        restride.InputError: A dialect is unknown, `text` is misspelt, or `target` has no name for the device.

    Example:
        >>> import restride
        >>> result = restride.connect().convert_device("gpu1:2", source="megengine", target="torch")
        >>> result.text, result.lost
        ('cuda:1', ['stream 2'])
    """
    request = ConvertDeviceRequest(
        text=arguments.text("the device", str(text) if type(text).__module__ == "torch" else text),
        source=arguments.text("source", source),
        target=arguments.text("target", target),
        index=None if index is None else arguments.as_int("index", index, bits=32),
    )
    response, _ = session.invoke(CONVERT_DEVICE, request)
    given = response.index if response.HasField("index") else None
    option = as_option(response.option)
    return ConvertedDevice(response.text, given, from_message(response.device), option, list(response.lost))
