"""Gathers the tensors of a quantized layer, and checks that their shapes fit the scheme that was stated for it."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from restride.errors import InputError, sanitize
from restride.mapping.interfaces import Reader
from restride.reasons import Reason
from restride.tensors.dtypes import DType
from restride.tensors.spec import Shape
from restride.values import ggml
from restride.values.schemes import AWQ, GPT_OSS, GPTQ, ROWS, WHOLE, Scheme
from restride.values.table import beside

_WIDE_FLOATS = ("float32", "bfloat16", "float16")
_SCALE_DTYPES = (*_WIDE_FLOATS, "float8_e4m3fn", "float8_e8m0fnu")
_INDICES = ("int32", "int64")


class Stored(Protocol):
    """A source's tensor."""

    @property
    def name(self) -> str: ...
    @property
    def dtype(self) -> DType: ...
    @property
    def shape(self) -> Shape: ...
    @property
    def open(self) -> Callable[[], Reader]: ...


class StoredLayer(NamedTuple):
    name: str
    """Of the decoded weight."""
    scheme: Scheme
    stack: Shape
    outputs: int
    inputs: int
    parts: Mapping[str, Stored]
    """Those that it has of "codes", "scales", "zeros", "biases", "factor", "groups" and "shape"."""

    @property
    def shape(self) -> Shape:
        """Of the decoded weight."""
        if len(self.parts["codes"].shape) == 1:
            return (self.inputs,)
        sides = (self.inputs, self.outputs) if self.scheme.order == GPT_OSS else (self.outputs, self.inputs)
        return (*self.stack, *sides)

    @property
    def block(self) -> tuple[int, int]:
        rows, columns = self.scheme.block
        return rows or self.outputs or 1, columns or self.inputs or 1

    @property
    def grid(self) -> tuple[int, int]:
        """The rows and columns of one matrix's scales."""
        rows, columns = self.block
        return -(-self.outputs // rows), -(-self.inputs // columns)


def weight_of(codes: str) -> str:
    """The name of the weight that a tensor of codes stands for."""
    if f".{codes}".endswith(".qweight"):
        return codes.removesuffix("qweight") + "weight"
    return codes.removesuffix("_packed") if codes.endswith("_packed") else codes.removesuffix("_blocks")


def scales_of(weight: str, scheme: Scheme, tensors: Mapping[str, Stored]) -> Stored | None:
    return next((tensors[name] for ending in scheme.scales if (name := beside(weight, ending)) in tensors), None)


def stored_layer(weight: str, codes: Stored, scheme: Scheme, tensors: Mapping[str, Stored]) -> StoredLayer:
    """Of all its data, only a tensor that states its shape is read."""
    _check_dtype(codes, scheme.code_dtypes, scheme)
    if not scheme.scales:
        shape = ggml.value_shape(scheme.name, codes.shape)
        *stack, outputs, inputs = shape if len(shape) > 1 else (1, *shape)
        return StoredLayer(weight, scheme, tuple(stack), outputs, inputs, {"codes": codes})
    if (scales := scales_of(weight, scheme, tensors)) is None:
        raise _missing(beside(weight, scheme.scales[0]), scheme)
    parts = {"codes": codes, "scales": scales}
    for role in ("zeros", "biases", "factor", "groups", "shape"):
        if ending := getattr(scheme, role):
            if (name := beside(weight, ending)) in tensors:
                parts[role] = tensors[name]
            elif ending not in scheme.optional:
                raise _missing(name, scheme)
    *stack, outputs, inputs = _weight_shape(scheme, parts)
    layer = StoredLayer(weight, scheme, tuple(stack), outputs, inputs, parts)
    _check_parts(layer)
    return layer


def _weight_shape(scheme: Scheme, parts: Mapping[str, Stored]) -> Shape:
    """Outputs, then inputs."""
    shape, word_bits = parts["codes"].shape, 8 * parts["codes"].dtype.width_bytes
    if scheme.order == GPT_OSS:
        shape = (*shape[:-2], 16 * shape[-2]) if len(shape) > 2 and shape[-1] == 16 else ()
    if len(shape) < 2 or (scheme.order in (GPTQ, AWQ) and len(shape) > 2):
        raise _invalid(f"its shape is {parts['codes'].shape}, which {scheme.name} codes cannot have")
    *stack, rows, words = shape
    if scheme.order == GPTQ:
        rows, words = words, rows
    if stated := parts.get("shape"):
        _check(stated, _INDICES, [(len(shape),)], scheme)
        own = tuple(stated.open().read().view(stated.dtype.carrier).tolist())
        if own[:-1] != shape[:-1] or own[-1] < 0 or -(-own[-1] * scheme.bits // word_bits) != words:
            raise _invalid(f"{sanitize(stated.name)} says {own}, but its codes of {scheme.bits} bits are {shape}")
        return own
    if words * word_bits % scheme.bits or (scheme.order == AWQ and rows % 2):
        raise _invalid(f"its shape is {shape}, which holds no whole rows of {scheme.bits}-bit codes")
    count = words * word_bits // scheme.bits
    return (count, rows) if scheme.order == AWQ else (*stack, rows, count)


def _check_parts(layer: StoredLayer) -> None:
    _, scheme, stack, outputs, inputs, parts = layer
    rows, columns = layer.grid
    ones = [(1,) * rank for rank in range(len(stack) + 3)]
    grids = [(*stack, rows, columns)]
    packed = [(*stack, -(-rows * scheme.bits // 32), columns)]
    if scheme.order in (GPTQ, AWQ):
        grids, packed = [(columns, rows)], [packed[0][::-1]]
    elif scheme.block == (WHOLE, WHOLE):
        grids += [stack, (*stack, 1), *ones]
    elif scheme.block == (1, WHOLE):
        grids.append((*stack, outputs))
    elif scheme.block[0] > 1:  # As ModelOpt stores them.
        grids.append((*stack, rows, 1, columns, 1))
    if "biases" in parts and inputs % layer.block[1]:  # MLX has no short blocks, so its width must be another.
        raise _invalid(
            f"codes of {scheme.bits} bits give rows of {inputs}, which groups of {scheme.block[1]} don't fit"
        )
    scales = parts["scales"]
    is_packed = scheme.element == "uint" and "zeros" in parts and parts["zeros"].dtype.name == "int32"
    expected: dict[str, tuple[Sequence[str], Sequence[Shape]]] = {
        "scales": ((*_SCALE_DTYPES, "uint8") if scheme.byte_scales else _WIDE_FLOATS, grids),
        "zeros": (("int32",), packed) if is_packed or scheme.order != ROWS else (("int8",), [scales.shape]),
        "biases": ((scales.dtype.name,), grids),
        "factor": (_WIDE_FLOATS, [stack, (*stack, 1), (*stack, 1, 1), *ones]),
        "groups": (_INDICES, [(inputs,)]),
    }
    for role, tensor in parts.items():
        if role in expected:
            _check(tensor, *expected[role], scheme, (*stack, outputs, inputs))


def _check(tensor: Stored, dtypes: Sequence[str], shapes: Sequence[Shape], scheme: Scheme, weight: Shape = ()) -> None:
    _check_dtype(tensor, dtypes, scheme)
    if tensor.shape not in shapes:
        block = " x ".join(str(side or "all") for side in scheme.block)
        subject = f"{scheme.name} in blocks of {block}" + (f", on a weight of {weight}," if weight else "")
        raise _invalid(f"{sanitize(tensor.name)} has the shape {tensor.shape}, but {subject} needs {shapes[0]}")


def _check_dtype(tensor: Stored, dtypes: Sequence[str], scheme: Scheme) -> None:
    if tensor.dtype.name not in dtypes:
        raise _invalid(f"{sanitize(tensor.name)} is {tensor.dtype.name}, but {scheme.name} needs {' or '.join(dtypes)}")


def _missing(name: str, scheme: Scheme) -> InputError:
    return InputError(
        Reason.INVALID_QUANTIZATION,
        f"it holds {scheme.name} codes, but the model lacks {sanitize(name)}. If the model has several files, name "
        "its folder.",
    )


def _invalid(fault: str) -> InputError:
    return InputError(Reason.INVALID_QUANTIZATION, f"{fault}. Check that the config is this model's own.")
