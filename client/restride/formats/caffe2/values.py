"""Decodes the arguments of Caffe2's operators, and the values that its GivenTensor*Fill operators store.

The readers and the server's fill operators both use this, so that a stored blob has one meaning.
"""

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from restride.errors import InputError
from restride.formats.model import checked_shape
from restride.formats.source import StoredTensor, loading
from restride.reasons import Reason
from restride.tensors import dtypes
from restride.tensors.dtypes import Array, DType
from restride.v1.graph_pb2 import Attribute, Node
from restride.v1.tensor_pb2 import Quantization

_STRING = 4
_TYPE_NAMES = {
    1: "float32",
    2: "int32",
    5: "bool",
    6: "uint8",
    7: "int8",
    8: "uint16",
    9: "int16",
    10: "int64",
    12: "float16",
    13: "float64",
}
DTYPES = {number: dtypes.from_name(name) for number, name in _TYPE_NAMES.items()}
FLOAT32, INT32, INT64 = DTYPES[1], DTYPES[2], DTYPES[10]


class _Given(NamedTuple):
    dtype: str
    field: str = ""
    """Where the values are, if not in `floats` or `ints` as the dtype has it."""
    quantized: bool = False


GIVEN_FILLS = {
    "GivenTensorFill": _Given("float32"),
    "GivenTensorDoubleFill": _Given("float64"),
    "GivenTensorBoolFill": _Given("bool"),
    "GivenTensorInt16Fill": _Given("int16"),
    "GivenTensorIntFill": _Given("int32"),
    "GivenTensorInt64Fill": _Given("int64"),
    "GivenTensorByteStringToUInt8Fill": _Given("uint8", "strings"),
    "Int8GivenTensorFill": _Given("uint8", "s", quantized=True),
    "Int8GivenIntTensorFill": _Given("int32", quantized=True),
}
_GIVEN_DTYPES = ("float32", "float64", "bool", "int16", "int32", "int64")

COPIES = frozenset(("Alias", "Copy", "CopyCPUToGPU", "CopyGPUToCPU", "CopyFromCPUInput", "EnsureCPUOutput"))
"""Operators whose one output has the values of their one input."""


class Values(NamedTuple):
    """The content of an argument, unread."""

    field: str
    length: int
    read: Callable[[], Array]


def values_in(attribute: Attribute | None) -> Values:
    held = Attribute() if attribute is None else attribute
    if held.HasField("s") or len(held.strings) == 1:
        field, data = ("s", held.s) if held.HasField("s") else ("strings", held.strings[0])
        return Values(field, len(data), lambda: np.frombuffer(data, np.uint8))
    if held.ints:
        return Values("ints", len(held.ints), lambda: np.fromiter(held.ints, np.int64, len(held.ints)))
    return Values("floats", len(held.floats), lambda: np.fromiter(held.floats, np.float32, len(held.floats)))


def invalid(message: str) -> InputError:
    return InputError(Reason.INVALID_OPERATOR, message)


def strings_refused() -> InputError:
    return InputError(Reason.UNSUPPORTED_DTYPE, "it fills a tensor of strings. Expected booleans or numbers.")


def argument(node: Node, name: str) -> Attribute | None:
    return next((attribute for attribute in node.attributes if attribute.name == name), None)


def number(node: Node, name: str, dtype: DType, default: float) -> float:
    """An argument, which must sit in the field of its type and fit it. An integer stays an int."""
    attribute, field = argument(node, name), "f" if dtype.numpy.kind == "f" else "i"
    if attribute is None:
        return default
    if not attribute.HasField("f" if field == "f" else "i"):
        raise invalid(f"its argument {name} is {dtype.name}, so it belongs in the field `{field}`, which is not set.")
    if field == "f":
        return attribute.f
    _check_fit(name, attribute.i, attribute.i, dtype)
    return attribute.i


def sizes(node: Node, name: str) -> list[int]:
    """An argument that is a shape. Absent, it has no axes."""
    attribute = argument(node, name)
    if attribute is not None and (attribute.HasField("i") or attribute.HasField("f") or attribute.floats):
        raise invalid(f"its argument {name} belongs in the field `ints`.")
    return [] if attribute is None else list(attribute.ints)


def chosen_dtype(node: Node, default: DType, allowed: Collection[str]) -> DType:
    """The type that the argument `dtype` names."""
    if argument(node, "dtype") is None:
        return default
    code = int(number(node, "dtype", INT32, 0))
    if code == _STRING:
        raise strings_refused()
    if _TYPE_NAMES.get(code) not in allowed:
        known = ", ".join(f"{each} ({name})" for each, name in _TYPE_NAMES.items() if name in allowed)
        raise InputError(Reason.UNSUPPORTED_DTYPE, f"its dtype is {code}. Expected one of {known}.")
    return DTYPES[code]


def given_dtype(node: Node) -> DType:
    dtype = dtypes.from_name(GIVEN_FILLS[node.op_type].dtype)
    return chosen_dtype(node, dtype, _GIVEN_DTYPES) if node.op_type == "GivenTensorFill" else dtype


def given_quantization(node: Node) -> Quantization | None:
    if not GIVEN_FILLS[node.op_type].quantized:
        return None
    scale, zero_point = number(node, "Y_scale", FLOAT32, 1.0), int(number(node, "Y_zero_point", INT32, 0))
    return Quantization(scale=[scale], zero_point=[zero_point])


def given_tensor(node: Node, shape: Collection[int], values: Values) -> StoredTensor:
    """The blob of an operator in GIVEN_FILLS. Whether integers fit their type is known only once they are read."""
    dtype = given_dtype(node)
    field = GIVEN_FILLS[node.op_type].field or ("floats" if dtype.numpy.kind == "f" else "ints")
    checked = checked_shape(shape, dtype, Reason.INVALID_OPERATOR)
    if values.length and values.field != field:
        raise invalid(f"its values are in the field `{values.field}`, but {dtype.name} values belong in `{field}`.")
    if values.length != math.prod(checked):
        raise invalid(f"found {values.length} values, but the shape {checked} needs {math.prod(checked)}.")

    def read() -> Array:
        array = values.read()
        if field == "ints" and len(array):
            _check_fit("values", int(array.min()), int(array.max()), dtype)
        return np.ascontiguousarray(array, dtype.numpy).reshape(checked)

    return StoredTensor(node.outputs[0], dtype, checked, loading(read), given_quantization(node))


def _check_fit(name: str, least: int, most: int, dtype: DType) -> None:
    if dtype.name == "bool":  # Any number but 0 is true.
        return
    low, high = np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max
    if least < low or most > high:
        found = least if least < low else most
        raise invalid(f"its argument {name} holds {found}, but {dtype.name} goes from {low} to {high}.")
