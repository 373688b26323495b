"""Reads the graph of an ONNX or Caffe2 model, for the fillers."""

import os
from pathlib import Path

from restride.formats.caffe2.format import read_folder, read_net
from restride.formats.caffe2.graph import parse_net
from restride.formats.model import Model, ModelFile, Syntax, not_a_model, opened
from restride.formats.onnx.format import parse_onnx

__all__ = ["read_model", "read_net"]


def read_model(model: ModelFile) -> Model:
    """Reads an ONNX model, a Caffe2 net or a Caffe2 model's folder. For bytes, no path is ever opened."""
    if isinstance(model, str | os.PathLike) and os.path.isdir(model):
        return read_folder(Path(model))
    with opened(model) as content:
        if content.syntax is Syntax.ONNX:
            return parse_onnx(content)
        net = parse_net(content)
        if not net.graph.nodes:
            raise not_a_model("found no operators")
        return net
