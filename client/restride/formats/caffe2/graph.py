"""Reads a Caffe2 net into a graph, with the values that its operators store.

The readers and the server's fill operators both use this, so that a stored blob has one meaning.
"""

import functools
import math
import re
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
from google.protobuf import text_format
from google.protobuf.message import DecodeError

from restride import limits
from restride.errors import InputError, error_context, sanitize
from restride.formats import wire
from restride.formats.model import Content, Describer, Model, Syntax, checked_shape, not_a_model
from restride.formats.schemas.caffe2_pb2 import Caffe2Argument, Caffe2Net, Caffe2Operator
from restride.formats.source import StoredTensor, loading
from restride.reasons import Reason
from restride.tensors import dtypes
from restride.tensors.dtypes import Array, DType
from restride.v1.graph_pb2 import GRAPH_FORMAT_CAFFE2, Attribute, Graph, Node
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
_GIVEN_DTYPES = ("float32", "float64", "bool", "int16", "int32", "int64")
COPIES = frozenset(("Alias", "Copy", "CopyCPUToGPU", "CopyGPUToCPU", "CopyFromCPUInput", "EnsureCPUOutput"))
"""Operators whose one output has the values of their one input."""
_SCHEMA = wire.Schema(Caffe2Net, Caffe2Net, Caffe2Argument, ("floats", "ints", "s", "strings"))
_NUMBERS = {"floats": np.float32, "ints": np.int64}
_FIRST_FIELD = re.compile(rb"(?:\xef\xbb\xbf)?\s*+(?:#[^\n]*+\s*+)*\w++\s*+[:{<]")
_OPERATOR = re.compile(r"op(?<!\wop)[\s:]*+[{<]")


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
        known = ", ".join(f"{listed} ({name})" for listed, name in _TYPE_NAMES.items() if name in allowed)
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


def parse_net(content: Content) -> Model:
    if content.syntax is Syntax.CAFFE2_TEXT:
        parsed = wire.Parsed(parse_text(content.data))
    elif content.syntax is Syntax.CAFFE2_BINARY:
        parsed = wire.parse(content.data, _SCHEMA)
    else:
        raise not_a_model("the content is of another format")
    graph = Graph(format=GRAPH_FORMAT_CAFFE2)
    converter = _Converter(parsed)
    return Model(graph, converter.net(parsed.root, graph, 0))


class _Converter:
    def __init__(self, parsed: wire.Parsed) -> None:
        self._parsed = parsed
        self._describer = Describer()
        self._nodes = 0

    def net(self, net: Caffe2Net, into: Graph, depth: int) -> dict[str, StoredTensor]:
        """Fills a Graph, and gives the blobs that hold stored values once the net has run."""
        limits.GRAPH_DEPTH.check(depth)
        self._nodes += len(net.op)
        limits.GRAPH_NODES.check(self._nodes)
        into.name = net.name
        for names, values in ((net.external_input, into.inputs), (net.external_output, into.outputs)):
            for name in names:
                values.add(name=name)
        for argument in net.arg:
            self._attribute(argument, into.attributes.add(name=argument.name), depth)
        stored: dict[str, StoredTensor] = {}
        for index, operator in enumerate(net.op):
            if not operator.type:
                raise not_a_model(f"operator {index} has no type")
            node = into.nodes.add(
                op_type=operator.type, name=operator.name, inputs=operator.input, outputs=operator.output
            )
            blob = self._node(operator, node, depth)
            if node.op_type in COPIES and len(node.inputs) == len(node.outputs) == 1 and node.inputs[0] in stored:
                blob = stored[node.inputs[0]]._replace(name=node.outputs[0])
            for name in node.outputs:
                stored.pop(name, None)
            if blob is not None:
                stored[blob.name] = blob
        return stored

    def _node(self, operator: Caffe2Operator, node: Node, depth: int) -> StoredTensor | None:
        # A shape that comes from an input is known only when the net runs, so those values stay in the node.
        is_stored = operator.type in GIVEN_FILLS and not operator.input and len(operator.output) == 1
        values = values_in(None)
        for argument in operator.arg:
            if is_stored and argument.name == "values":
                values = self._values(argument)
            else:
                self._attribute(argument, node.attributes.add(name=argument.name), depth)
        if not is_stored:
            return None
        limits.NAME_LENGTH.check(len(node.outputs[0]))
        subject = f"{node.outputs[0]} ({node.op_type})"
        with error_context(subject):
            blob = given_tensor(node, sizes(node, "shape"), values)
            self._describer.describe(blob, node.attributes.add(name="values").tensor)
        return blob._replace(open=error_context(subject)(blob.open))

    def _values(self, argument: Caffe2Argument) -> Values:
        for field in ("s", "strings"):
            if len(runs := self._parsed.runs(argument, field)) == 1:
                return Values(field, runs[0].elements, runs[0].payload)
        for field in _NUMBERS:
            if length := self._parsed.count(argument, field):
                return Values(field, length, functools.partial(self._numbers, argument, field))
        return values_in(Attribute(s=argument.s if argument.HasField("s") else None, strings=argument.strings))

    def _numbers(self, argument: Caffe2Argument, field: str) -> Array:
        try:
            return self._parsed.numbers(argument, field, _NUMBERS[field])
        except DecodeError:
            raise InputError(Reason.INVALID_FILE, f"the field {field} of an argument is damaged.") from None

    def _attribute(self, argument: Caffe2Argument, into: Attribute, depth: int) -> None:
        if argument.HasField("i"):
            into.i = argument.i
        if argument.HasField("f"):
            into.f = argument.f
        if argument.HasField("s"):
            into.s = argument.s
        into.floats.extend(argument.floats)
        into.ints.extend(argument.ints)
        into.strings.extend(argument.strings)
        if argument.lifted:
            self._put_back(argument, into)
        for net in [argument.n] if argument.HasField("n") else argument.nets:
            self.net(net, into.graphs.add(), depth + 1)

    def _put_back(self, argument: Caffe2Argument, into: Attribute) -> None:
        """A long argument that is no stored blob, such as a mask or a list of parameters, is part of the graph."""
        for field in _NUMBERS:
            if self._parsed.runs(argument, field):
                getattr(into, field).extend(self._numbers(argument, field).tolist())
        into.strings.extend(run.payload().tobytes() for run in self._parsed.runs(argument, "strings"))
        for run in self._parsed.runs(argument, "s"):
            into.s = run.payload().tobytes()


def parse_text(data: Array) -> Caffe2Net:
    if not _FIRST_FIELD.match(data.data):
        raise not_a_model("the content is text of another format")
    try:
        text = str(data.data, "utf-8-sig")
    except UnicodeDecodeError:
        raise not_a_model("the content is text, but not UTF-8") from None
    operators = len(_OPERATOR.findall(text))
    limits.GRAPH_NODES.check(operators)
    net = Caffe2Net()
    try:
        # Text with no operator is an empty net only if it holds nothing else.
        text_format.Parse(text, net, allow_unknown_field=operators > 0)
    except RecursionError:
        raise InputError(
            Reason.LIMIT_EXCEEDED, f"found more than {limits.GRAPH_DEPTH.most} levels of nesting."
        ) from None
    except (text_format.ParseError, ValueError) as error:
        raise not_a_model(f"the text does not parse ({_cause(error)})") from None
    return net


def _cause(error: Exception) -> str:
    # The library quotes the whole line before the cause, and a line may hold megabytes.
    where, _, rest = str(error).partition(" : ")
    return sanitize(f"line {where.split(':')[0]}: {rest.rpartition(chr(39) + ': ')[2]}" if rest else error).rstrip(".")
