"""Tells a model's format: by its content, and by its name only where the content is damaged or ambiguous."""

import os
import zipfile
from enum import Enum, auto
from pathlib import Path

from restride.errors import InputError, sanitize
from restride.formats.npz import SUFFIX, array_members
from restride.formats.shards import INDEX_NAME, is_index
from restride.io.memory_map import open_weights
from restride.reasons import Reason


class Format(Enum):
    SAFETENSORS = auto()
    NPY = auto()
    NPZ = auto()
    PYTORCH = auto()
    ONNX = auto()
    CAFFE2_BINARY = auto()
    CAFFE2_TEXT = auto()
    CAFFE2_FOLDER = auto()
    INDEX = auto()
    """JSON that says which shard holds each tensor."""
    UNKNOWN = auto()


START_BYTES = 4096
"""How much of a file decides its format."""

_TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
_BY_SUFFIX = {".safetensors": Format.SAFETENSORS, ".npy": Format.NPY, ".npz": Format.NPZ}
_PICKLE_PROTOCOL = b"\x80"
# A protobuf message begins with the tag of one of its fields.
_ONNX_IR_VERSION, _ONNX_GRAPH, _CAFFE2_NAME, _CAFFE2_OPERATOR = b"\x08", b"\x3a", b"\x0a", b"\x12"
_CONTROL_BYTES = frozenset(range(32)).difference(b"\t\n\r")


def detect(path: Path) -> Format:
    """The format of the file or folder that `locate` gave."""
    if os.path.isdir(path):
        return Format.CAFFE2_FOLDER
    if INDEX_NAME.fullmatch(path.name):
        return Format.INDEX
    with open_weights(path) as file:
        start = file.read(START_BYTES)
    if start[4:9] == b"\0\0\0\0{":
        return Format.SAFETENSORS
    if start.startswith(b"\x93NUMPY"):
        return Format.NPY
    if start.startswith(b"PK"):
        return _zip_format(path)
    if is_index(path):
        return Format.INDEX
    if path.suffix in _TORCH_SUFFIXES:
        return Format.ONNX if start.startswith(_ONNX_IR_VERSION) else Format.PYTORCH
    if start.startswith(_PICKLE_PROTOCOL):
        return Format.PYTORCH
    return _BY_SUFFIX.get(path.suffix) or detect_graph(start)


def detect_graph(start: bytes) -> Format:
    """The format of content that should be an ONNX model or a Caffe2 net, from its first `START_BYTES`."""
    if start.startswith((_ONNX_IR_VERSION, _ONNX_GRAPH)):
        return Format.ONNX
    # The tag of a binary net's operator is a control character, and so is the length of a short name.
    if _CONTROL_BYTES.isdisjoint(start):
        return Format.CAFFE2_TEXT
    return Format.CAFFE2_BINARY if start.startswith((_CAFFE2_NAME, _CAFFE2_OPERATOR)) else Format.UNKNOWN


def _zip_format(path: Path) -> Format:
    try:
        with zipfile.ZipFile(path) as archive:
            has_only_arrays = all(member.filename.endswith(SUFFIX) for member in array_members(archive))
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        raise InputError(
            Reason.TRUNCATED_FILE,
            f"{sanitize(path)}: the zip archive is truncated or damaged: it has no valid directory.",
        ) from None
    return Format.NPZ if has_only_arrays else Format.PYTORCH
