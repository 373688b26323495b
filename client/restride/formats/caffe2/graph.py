"""Turns one Caffe2 net, binary or text, into a Graph and its stored blobs."""

import functools
import re

import numpy as np
from google.protobuf import text_format
from google.protobuf.message import DecodeError

from restride import limits
from restride.errors import InputError, error_context, sanitize
from restride.formats import wire
from restride.formats.caffe2.values import COPIES, GIVEN_FILLS, Values, given_tensor, sizes, values_in
from restride.formats.model import Content, Describer, Encoding, Model, not_a_model
from restride.formats.schemas.caffe2_pb2 import Caffe2Argument, Caffe2Net, Caffe2Operator
from restride.formats.source import StoredTensor
from restride.reasons import Reason
from restride.tensors.dtypes import Array
from restride.v1.graph_pb2 import GRAPH_FORMAT_CAFFE2, Attribute, Graph, Node

_SCHEMA = wire.Schema(Caffe2Net, Caffe2Net, Caffe2Argument, ("floats", "ints", "s", "strings"))
_NUMBERS = {"floats": np.float32, "ints": np.int64}
_FIRST_FIELD = re.compile(rb"(?:\xef\xbb\xbf)?\s*+(?:#[^\n]*+\s*+)*\w++\s*+[:{<]")
_OPERATOR = re.compile(r"op(?<!\wop)[\s:]*+[{<]")


def parse_net(content: Content) -> Model:
    if content.encoding is Encoding.CAFFE2_TEXT:
        parsed = wire.Parsed(parse_text(content.data))
    elif content.encoding is Encoding.CAFFE2_BINARY:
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
