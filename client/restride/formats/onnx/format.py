"""Reads ONNX models, with no need of the onnx package."""

from pathlib import Path

from restride.errors import InputError
from restride.formats import wire
from restride.formats.model import Content, Model, ModelFile, Syntax, not_a_model, opened
from restride.formats.onnx.graph import convert
from restride.formats.onnx.tensors import BULK_FIELDS, TensorDecoder
from restride.formats.schemas.onnx_pb2 import OnnxGraph, OnnxModel, OnnxTensor
from restride.formats.source import Opening, Source
from restride.reasons import Reason

_SCHEMA = wire.Schema(OnnxModel, OnnxGraph, OnnxTensor, BULK_FIELDS)
_FIRST_VERSION_WITH_OPERATOR_SETS = 3


def read(path: Path, opening: Opening) -> Source:
    return read_onnx(path)


def read_onnx(file: ModelFile) -> Source:
    """The model's graph and its stored tensors, all of which can be read."""
    with opened(file) as content:
        model = parse_onnx(content)
        if model.unreadable:
            raise model.unreadable
    return Source(list(model.stored.values()), model.graph)


def files(path: Path) -> list[Path]:
    return [path, *(path.parent / name for name in external_locations(path))]


def external_locations(model: ModelFile) -> list[str]:
    """The files that hold the model's external data, relative to its folder. They need not exist."""
    with opened(model) as content:
        parsed = _parse(content)
        decoder = TensorDecoder(parsed, None)
        convert(parsed.root, decoder)
    return list(decoder.locations)


def parse_onnx(content: Content) -> Model:
    parsed = _parse(content)
    return convert(parsed.root, TensorDecoder(parsed, content.folder))


def _parse(content: Content) -> wire.Parsed:
    if content.syntax is not Syntax.ONNX:
        raise not_a_model("the content is not ONNX")
    parsed = wire.parse(content.data, _SCHEMA)
    if not parsed.root.HasField("graph"):
        raise not_a_model("found no graph")
    if parsed.root.ir_version >= _FIRST_VERSION_WITH_OPERATOR_SETS and not parsed.root.operator_sets:
        raise InputError(Reason.TRUNCATED_FILE, "found no opset_import after the graph. The file may be cut short.")
    return parsed
