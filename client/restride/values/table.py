"""The table of the quantized formats that Restride writes, and the tensors that each makes of a weight.

A weight is outputs then inputs on its last two axes, and any axes before them are a stack.
"""

import math
from functools import cache
from typing import NamedTuple

from restride.errors import InputError, sanitize
from restride.reasons import Reason
from restride.tensors import dtypes
from restride.tensors.spec import Shape, TensorSpec, checked_spec

NONE = "none"
"""The value of `quantize` that encodes nothing."""

FP8, COMPRESSED_TENSORS, MLX, GGUF = "fp8", "compressed-tensors", "mlx", "gguf"
"""The families. A loader reads the formats of one."""

_WHOLE_ROW = 0
_SAME = ""
"""In place of a dtype: the weight's."""


class QuantizedFormat(NamedTuple):
    name: str
    """With its group, if that is not the usual one."""
    family: str
    bits: float
    """What a value takes in the tensor of codes. GGUF's blocks have their scales in them."""
    block: tuple[int, int]
    """The rows and columns that share a scale."""
    tensors: tuple[tuple[str, str], ...]
    """How the name of each ends in place of "weight", and its dtype. The codes come first."""
    groups: range | tuple[int, ...] = ()
    """The other numbers of columns that a block may have."""
    shape_name: str = ""
    """How the name of a last tensor ends, which states the weight's shape."""

    @property
    def encoder(self) -> str:
        return self.name.partition(":")[0]

    def divides(self, shape: Shape) -> bool:
        rows, columns = self.block
        return len(shape) > 1 and all(shape) and shape[-2] % rows == 0 and shape[-1] % (columns or 1) == 0

    def coded_specs(self, weight: TensorSpec) -> list[TensorSpec]:
        """The codes, the scales and any biases: what an encoder writes."""
        *stack, rows, columns = weight.shape
        codes, *others = (dtypes.from_name(name) if name else weight.dtype for _, name in self.tensors)
        words = int(columns * self.bits) // (8 * codes.width_bytes)
        grid = math.ceil(rows / self.block[0]), math.ceil(columns / (self.block[1] or columns))
        return [checked_spec(codes, (*stack, rows, words)), *(checked_spec(dtype, (*stack, *grid)) for dtype in others)]

    def specs(self, weight: TensorSpec) -> list[TensorSpec]:
        shape = [checked_spec(dtypes.from_name("int64"), (len(weight.shape),))] if self.shape_name else []
        return [*self.coded_specs(weight), *shape]

    def names(self, weight: str) -> list[str]:
        """Of `specs`."""
        endings = [ending for ending, _ in self.tensors] + ([self.shape_name] if self.shape_name else [])
        return [beside(weight, ending) for ending in endings]


def is_modules_weight(weight: str) -> bool:
    return weight == "weight" or weight.endswith(".weight")


def beside(weight: str, ending: str) -> str:
    """The name of another tensor of the weight's layer. One not named "weight", such as a stack, keeps its name."""
    if ending.startswith("weight"):
        return weight + ending.removeprefix("weight")
    return weight.removesuffix("weight") + ending if is_modules_weight(weight) else f"{weight}.{ending}"


_E4M3 = ("weight", "float8_e4m3fn")
_AFFINE = (("weight", "uint32"), ("scales", _SAME), ("biases", _SAME))
_BLOCKS = (("weight", "uint8"),)

FORMATS = {
    format.name: format
    for format in (
        QuantizedFormat("fp8-block", FP8, 8, (128, 128), (_E4M3, ("weight_scale_inv", "float32"))),
        QuantizedFormat("fp8-row", COMPRESSED_TENSORS, 8, (1, _WHOLE_ROW), (_E4M3, ("weight_scale", _SAME))),
        QuantizedFormat(
            "int4",
            COMPRESSED_TENSORS,
            4,
            (1, 128),
            (("weight_packed", "int32"), ("weight_scale", _SAME)),
            groups=range(16, 4097, 16),
            shape_name="weight_shape",
        ),
        QuantizedFormat(
            "mxfp4", COMPRESSED_TENSORS, 4, (1, 32), (("weight_packed", "uint8"), ("weight_scale", "uint8"))
        ),
        QuantizedFormat("mlx4", MLX, 4, (1, 64), _AFFINE, groups=(32, 64, 128)),
        QuantizedFormat("mlx8", MLX, 8, (1, 64), _AFFINE, groups=(32, 64, 128)),
        QuantizedFormat("q8_0", GGUF, 8.5, (1, 32), _BLOCKS),
        QuantizedFormat("q4_0", GGUF, 4.5, (1, 32), _BLOCKS),
    )
}


@cache
def format_named(name: str) -> QuantizedFormat:
    """The format that a value of `quantize` names, such as "int4:32". Case does not count, since GGUF's is upper."""
    encoder, has_group, group = name.lower().partition(":")
    if (format := FORMATS.get(encoder)) is None:
        cause = f"quantize is {sanitize(name)}, which is not one of {', '.join(FORMATS)}."
        advice = " For K-quants, write a GGUF file and run llama-quantize on it." if "_k" in encoder else ""
        raise InputError(Reason.UNKNOWN_QUANTIZATION, cause + advice)
    if not has_group or group == str(format.block[1]):
        return format
    if not (group.isascii() and group.isdecimal() and len(group) < 9 and int(group) in format.groups):
        groups = format.groups
        allowed = f"a multiple of 16 up to {groups[-1]}" if isinstance(groups, range) else ", ".join(map(str, groups))
        cause = f"its group must be {allowed}" if groups else f"{encoder} has blocks of one size"
        raise InputError(Reason.UNKNOWN_QUANTIZATION, f"quantize is {sanitize(name)}, but {cause}.")
    return format._replace(name=f"{encoder}:{int(group)}", block=(1, int(group)))


def is_gguf_type(name: str) -> bool:
    """Whether a tensor's `format` names a type of GGUF's blocks, such as "q4_k". Its MXFP4 is "gguf-mxfp4"."""
    format = FORMATS.get(name.partition(":")[0])
    return bool(name) and (format is None or format.family == GGUF)
