"""A tensor with the facts that an array cannot carry: layout, device, quantization and logical sizes."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np

from restride import arguments
from restride.errors import InputError
from restride.reasons import Reason
from restride.tensors.device import Device, as_device, from_message, to_message
from restride.v1 import tensor_pb2


@dataclass(frozen=True, eq=False)
class Quantization:
    """Says that an element q stands for `scale * (q - zero_point)`. The call that is given it checks it.

    Args:
        scale: One number, or a vector with a value for each index of `axis`.
        zero_point: One whole number, or a vector like `scale`.
        axis: A layout letter, several letters for a merged axis, or the position of an axis in a tensor that has no
            layout.

    Example:
        >>> import numpy as np, restride
        >>> per_row = restride.Quantization([0.5, 0.25], [0, 0], axis="O")
        >>> weight = restride.Tensor(np.ones((2, 3), np.int8), "OI", quantization=per_row)
        >>> restride.connect().convert_layout(weight, None, "IO").quantization == per_row
        True
    """

    scale: Any
    zero_point: Any
    axis: str | int | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Quantization) and quantization_message(self) == quantization_message(other)


@dataclass(frozen=True, eq=False)
class Tensor:
    """An array with labels. A call that is given one returns one, so the labels follow the data.

    Args:
        array: The elements, as any tensor on the CPU.
        layout: The names of its axes, such as "NCHW".
        device: A label only: it moves nothing.
        quantization: What its integers stand for.
        sizes: The logical size of a layout letter, where a blocked or merged layout hides it.

    Raises:
        restride.InputError: A label has the wrong type, or the device is misspelt.

    Example:
        >>> import numpy as np, restride
        >>> blocked = restride.connect().convert_layout(restride.Tensor(np.ones(7), "C"), None, "C4c")
        >>> blocked.array.shape, blocked.layout, blocked.sizes
        ((2, 4), 'C4c', {'C': 7})
    """

    array: Any
    layout: str | None = None
    device: Device | str | None = None
    quantization: Quantization | None = None
    _: KW_ONLY
    sizes: Mapping[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.layout is not None:
            arguments.text("layout", self.layout)
        if self.device is not None:
            object.__setattr__(self, "device", as_device(self.device))
        if not isinstance(self.quantization, Quantization | None):
            raise arguments.wrong_type("quantization", self.quantization, "a restride.Quantization")
        object.__setattr__(self, "sizes", arguments.sizes(self.sizes))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        """The stored elements, without their labels."""
        return np.array(self.array, dtype) if copy else np.asarray(self.array, dtype)


def write_labels(tensor: Tensor, message: tensor_pb2.Tensor) -> None:
    message.layout = tensor.layout or ""
    message.sizes.update(tensor.sizes)
    if tensor.device is not None:
        message.device.CopyFrom(to_message(as_device(tensor.device)))
    if tensor.quantization is not None:
        message.quantization.CopyFrom(quantization_message(tensor.quantization))


def has_labels(message: tensor_pb2.Tensor) -> bool:
    return bool(message.layout) or message.HasField("device") or message.HasField("quantization")


def labelled(array: Any, message: tensor_pb2.Tensor) -> Tensor:
    return Tensor(
        array,
        message.layout or None,
        from_message(message.device) if message.HasField("device") else None,
        quantization_of(message.quantization) if message.HasField("quantization") else None,
        sizes=dict(sorted(message.sizes.items())),
    )


def quantization_message(quantization: Quantization) -> tensor_pb2.Quantization:
    zero_points = _vector("zero_point", 0 if quantization.zero_point is None else quantization.zero_point)
    if not all(-(2**63) <= value < 2**63 and value == int(value) for value in zero_points):
        raise InputError(Reason.INVALID_QUANTIZATION, "a zero point must be a whole number that fits in 64 bits.")
    try:
        scales = [float(value) for value in _vector("scale", quantization.scale)]
    except OverflowError:
        raise InputError(Reason.INVALID_QUANTIZATION, "a scale must fit in a float64.") from None
    message = tensor_pb2.Quantization(scale=scales, zero_point=map(int, zero_points))
    if isinstance(quantization.axis, str):
        message.axis = arguments.text("axis", quantization.axis)
    elif quantization.axis is not None:
        message.axis_index = arguments.as_int("axis", quantization.axis, bits=32)
    return message


def quantization_of(message: tensor_pb2.Quantization) -> Quantization:
    """Numbers for a whole tensor, and NumPy vectors along an axis."""
    axis = message.axis or (message.axis_index if message.HasField("axis_index") else None)
    zero_points = list(message.zero_point) or [0]
    if axis is None and len(message.scale) == len(zero_points) == 1:
        return Quantization(message.scale[0], zero_points[0])
    return Quantization(np.array(message.scale, np.float64), np.array(zero_points, np.int64), axis)


def _vector(name: str, value: Any) -> list[Any]:
    values = value.tolist() if hasattr(value, "tolist") else value
    values = list(values) if isinstance(values, list | tuple | range) else [values]
    numbers = [item.item() if isinstance(item, np.generic) else item for item in values]
    if not all(isinstance(number, int | float) for number in numbers):
        raise InputError(Reason.INVALID_QUANTIZATION, f"{name} must be a number, or a vector of numbers.")
    return numbers
