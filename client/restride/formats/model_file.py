"""Opens the file or the bytes of a model that has a graph."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from restride.errors import InputError, error_context
from restride.formats.detect import START_BYTES, Format, detect_graph
from restride.io.memory_map import check_start, map_read_only, open_weights
from restride.reasons import Reason
from restride.tensors.dtypes import Array

ModelFile = str | os.PathLike[str] | bytes | bytearray | memoryview


class Content(NamedTuple):
    data: Array
    folder: Path | None
    """None for bytes."""

    @property
    def format(self) -> Format:
        return detect_graph(self.data[:START_BYTES].tobytes())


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
