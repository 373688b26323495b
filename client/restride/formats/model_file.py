"""Opens the file or the bytes of a model that has a graph."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from restride.errors import InputError, error_context
from restride.io.memory_map import check_start, map_read_only, open_weights
from restride.reasons import Reason
from restride.tensors.dtypes import Array

ModelFile = str | os.PathLike[str] | bytes | bytearray | memoryview

_START_BYTES = 4096
# A protobuf message begins with the tag of one of its fields.
_ONNX_TAGS, _CAFFE2_TAGS = (b"\x08", b"\x3a"), (b"\x0a", b"\x12")
_CONTROL_BYTES = frozenset(range(32)).difference(b"\t\n\r")


class Encoding(Enum):
    ONNX = auto()
    CAFFE2_BINARY = auto()
    CAFFE2_TEXT = auto()


class Content(NamedTuple):
    data: Array
    folder: Path | None
    """None for bytes."""

    @property
    def encoding(self) -> Encoding | None:
        start = self.data[:_START_BYTES].tobytes()
        if start.startswith(_ONNX_TAGS):
            return Encoding.ONNX
        # The tag of a binary net's operator is a control character, and so is the length of a short name.
        if _CONTROL_BYTES.isdisjoint(start):
            return Encoding.CAFFE2_TEXT
        return Encoding.CAFFE2_BINARY if start.startswith(_CAFFE2_TAGS) else None


def not_a_model(cause: str) -> InputError:
    return InputError(Reason.NOT_A_MODEL, f"{cause}. Expected an ONNX model, or a Caffe2 net in binary or in text.")


@contextmanager
def opened(model: ModelFile) -> Iterator[Content]:
    """The model's content, never empty. A refusal from inside the block gets the file's name."""
    with ExitStack() as stack:
        if isinstance(model, str | os.PathLike):
            content = Content(map_read_only(stack.enter_context(open_weights(Path(model)))), Path(model).parent)
        elif isinstance(model, bytes | bytearray | memoryview):
            stack.enter_context(error_context("the model's bytes"))
            data = bytes(model)
            check_start(data)
            content = Content(np.frombuffer(data, np.uint8), None)
        else:
            raise not_a_model(f"found an object of type {type(model).__name__}, which is neither a path nor bytes")
        try:
            yield content
        except DecodeError:
            raise not_a_model("the content is damaged, or of another format") from None
