"""GGUF's quantized types. Such a tensor is uint8, and each of its rows is whole blocks that hold their own scales."""

from typing import NamedTuple

from restride.errors import InputError, sanitize
from restride.reasons import Reason
from restride.tensors.spec import Shape


class BlockType(NamedTuple):
    code: int
    """Its number in a file, and in `gguf.GGMLQuantizationType`."""
    block_values: int
    block_bytes: int


# ggml's names in lower case. "mxfp4" alone is compressed-tensors' format.
_TYPES = {
    "q4_0": BlockType(2, 32, 18),
    "q4_1": BlockType(3, 32, 20),
    "q5_0": BlockType(6, 32, 22),
    "q5_1": BlockType(7, 32, 24),
    "q8_0": BlockType(8, 32, 34),
    "q8_1": BlockType(9, 32, 40),
    "q2_k": BlockType(10, 256, 84),
    "q3_k": BlockType(11, 256, 110),
    "q4_k": BlockType(12, 256, 144),
    "q5_k": BlockType(13, 256, 176),
    "q6_k": BlockType(14, 256, 210),
    "q8_k": BlockType(15, 256, 292),
    "iq2_xxs": BlockType(16, 256, 66),
    "iq2_xs": BlockType(17, 256, 74),
    "iq3_xxs": BlockType(18, 256, 98),
    "iq1_s": BlockType(19, 256, 50),
    "iq4_nl": BlockType(20, 32, 18),
    "iq3_s": BlockType(21, 256, 110),
    "iq2_s": BlockType(22, 256, 82),
    "iq4_xs": BlockType(23, 256, 136),
    "iq1_m": BlockType(29, 256, 56),
    "tq1_0": BlockType(34, 256, 54),
    "tq2_0": BlockType(35, 256, 66),
    "gguf-mxfp4": BlockType(39, 32, 17),
    "gguf-nvfp4": BlockType(40, 64, 36),
    "q1_0": BlockType(41, 128, 18),
}
_FORMATS = {type.code: format for format, type in _TYPES.items()}


def block_type(format: str) -> BlockType:
    if format not in _TYPES:
        raise InputError(
            Reason.UNKNOWN_QUANTIZATION, f"its format is {sanitize(format)}, which this version of Restride lacks."
        )
    return _TYPES[format]


def ggml_type(format: str) -> int:
    return block_type(format).code


def format_of(ggml_type: int) -> str:
    """Empty for a type that has no blocks, such as F16, and for one that is unknown."""
    return _FORMATS.get(ggml_type, "")


def value_shape(format: str, shape: Shape) -> Shape:
    """The shape in values of a tensor that has this shape in bytes."""
    _, block_values, block_bytes = block_type(format)
    if not shape or shape[-1] % block_bytes:
        raise InputError(
            Reason.INVALID_QUANTIZATION,
            f"its shape is {shape}, but a row of {format} is whole blocks of {block_bytes} bytes.",
        )
    return (*shape[:-1], shape[-1] // block_bytes * block_values)
