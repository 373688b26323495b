"""Reads Caffe2 models: a folder with init_net.* and predict_net.*, or either net."""

import dataclasses
import os
import re
from pathlib import Path

from restride.errors import InputError, error_context, sanitize
from restride.formats.caffe2.graph import parse_net
from restride.formats.model import Model, ModelFile, Syntax, opened
from restride.formats.source import Opening, Source
from restride.reasons import Reason
from restride.v1.graph_pb2 import GRAPH_FORMAT_CAFFE2, Graph

_INIT, _PREDICT = "init_net", "predict_net"
_INIT_NAME = re.compile(r"(?<![a-z])init(?![a-z])")
# In order of preference: a model zoo ships a net both ways, and binary is the exact one.
_SUFFIXES = (".pb", ".pbtxt", ".prototxt", ".txt")


def read_net(net: ModelFile) -> Model:
    """One net, which may have no operators."""
    with opened(net) as content:
        if content.syntax is Syntax.ONNX:
            raise InputError(Reason.NOT_A_MODEL, "found an ONNX model, but expected a Caffe2 net.")
        return parse_net(content)


def files(path: Path) -> list[Path]:
    """The nets that a folder or either net's file may stand for."""
    if path.is_dir() or _has_standard_name(path):
        folder = path if path.is_dir() else path.parent
        return [file for stem in (_INIT, _PREDICT) for file in folder.glob(f"{stem}.*")]
    return [path, *filter(None, (_init_beside(path), _predict_beside(path)))]


def read_folder(folder: Path) -> Model:
    """The predict net with its init net. A missing predict net reads as an empty one."""
    init, predict = _find(folder, _INIT), _find(folder, _PREDICT)
    if init is None and predict is None:
        raise InputError(
            Reason.NOT_A_MODEL, f"{sanitize(folder)}: found no model in the folder. Name the model's file instead."
        )
    init_net = None if init is None else read_net(init)
    model = Model(Graph(format=GRAPH_FORMAT_CAFFE2), {}) if predict is None else read_net(predict)
    return dataclasses.replace(model, init_net=init_net)


def read(path: Path, opening: Opening) -> Source:
    """The blobs that the init net leaves, with the predict net as the graph. Random fills take the seed 0."""
    init, predict = _pair(path)
    net, graph = read_net(init), None if predict is None else read_net(predict).graph
    with error_context(init):
        names = dict.fromkeys(name for node in net.graph.nodes for name in node.outputs)
        filled = {} if names.keys() <= net.stored.keys() else opening.run_init_net(net.graph)
    tensors = {**filled, **net.stored}
    return Source([tensors[name] for name in names if name in tensors], graph)


def _find(folder: Path, stem: str) -> Path | None:
    found = sorted(path for path in folder.glob(f"{stem}.*") if not path.is_dir())
    for suffix in _SUFFIXES:
        if folder / (stem + suffix) in found:
            return folder / (stem + suffix)
    if len(found) > 1:
        names = ", ".join(path.name for path in found)
        raise InputError(Reason.AMBIGUOUS_SOURCE, f"{sanitize(folder)}: found {sanitize(names)}. Name one.")
    return found[0] if found else None


def _has_standard_name(path: Path) -> bool:
    return path.name.startswith((f"{_INIT}.", f"{_PREDICT}."))


def _beside(path: Path, stem: str, *names: str) -> Path | None:
    """The other net of a pair: the folder's own for a standard name, else the first of `names` that exists."""
    twins = (path.with_name(name) for name in names if name not in (path.name, ""))
    return _find(path.parent, stem) if _has_standard_name(path) else next(filter(os.path.isfile, twins), None)


def _init_beside(path: Path) -> Path | None:
    return _beside(path, _INIT, path.name.replace("predict", "init"), f"{path.stem}_init{path.suffix}")


def _predict_beside(path: Path) -> Path | None:
    return _beside(path, _PREDICT, path.name.replace("init", "predict"), path.name.replace("_init", ""))


def _pair(path: Path) -> tuple[Path, Path | None]:
    """The init net and the predict net that a folder or either file stands for."""
    if path.is_dir():
        init, predict = _find(path, _INIT), _find(path, _PREDICT)
    elif _INIT_NAME.search(path.name) or all("Fill" in node.op_type for node in read_net(path).graph.nodes):
        return path, _predict_beside(path)
    else:
        init, predict = _init_beside(path), path
    if init is None:
        cause = "found no init_net.pb or init_net.pbtxt, in which a Caffe2 model keeps its weights."
        if predict is None:
            cause = (
                "found no weights in this folder: no safetensors, PyTorch, .npz or ONNX file, and no init_net.pb. If "
                "they are in a subfolder, as in a diffusers pipeline, name that subfolder."
            )
        raise InputError(Reason.FILE_NOT_FOUND, f"{sanitize(path)}: {cause}", "NOT_FOUND")
    return init, predict
