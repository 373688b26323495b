"""Decides the dtype of each output: that of its destination, else its rule's, else the model's."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

from restride.errors import InputError
from restride.mapping.tensor_map import Input, Output
from restride.reasons import Reason
from restride.recipes.quantized.layers import QuantizedLayer
from restride.recipes.rules import KEEP_DTYPE, quantizes
from restride.tensors import casts, dtypes
from restride.tensors.dtypes import DType
from restride.v1.pack_pb2 import PackOptions


class Casting:
    def __init__(
        self, options: PackOptions, inputs: Sequence[Input], layers: Callable[[], Mapping[int, QuantizedLayer]]
    ) -> None:
        """`layers` is called only if there is a cast, since finding them takes time."""
        self._inputs, self._layers = inputs, layers
        name = options.dtype or options.recipe.dtype
        self._model_wide = None if name in ("", KEEP_DTYPE) else dtypes.from_name(name)
        if self._model_wide:
            casts.check_target(self._model_wide)
            if not casts.is_wide_float(self._model_wide):
                raise InputError(
                    Reason.UNSUPPORTED_CAST,
                    f"a cast of the whole model to {name} has no scales, and would round its norms too. For FP8 "
                    'weights, use quantize, such as "fp8-block". To cast some tensors, give dtype in their rule.',
                )
        self.destinations = {} if quantizes(options) else dict(options.dtypes)
        self.overflow = casts.checked_overflow(options.overflow or options.recipe.overflow)
        self.is_needed = bool(self._model_wide or self.destinations or any(rule.dtype for rule in options.recipe.rules))

    def spares(self, output: Output) -> bool:
        """Whether a model-wide cast to 16 bits leaves this float vector alone.

        Where a 16-bit model keeps a vector wider, such as a router's bias, its values need the precision.
        """
        if not (self._model_wide and self._model_wide.width_bytes == 2) or output.spec.dtype.width_bytes <= 2:
            return False
        shapes = (self._inputs[source].spec.shape for source in output.sources)
        is_vector = all(sum(length > 1 for length in shape) <= 1 for shape in shapes)
        return is_vector and self._is_plain_float(output.spec.dtype, output.sources) and self._is_16_bit_model

    @cached_property
    def _is_16_bit_model(self) -> bool:
        """By the bytes that a model-wide cast applies to."""
        layers = self._layers()
        counts = Counter(own.spec for at, own in enumerate(self._inputs) if own.tied_to is None and at not in layers)
        sizes_bytes = {
            spec: spec.size_bytes * count for spec, count in counts.items() if casts.is_wide_float(spec.dtype)
        }
        narrow_bytes = sum(size_bytes for spec, size_bytes in sizes_bytes.items() if spec.dtype.width_bytes == 2)
        return 2 * narrow_bytes > sum(sizes_bytes.values())

    def _is_plain_float(self, dtype: DType, positions: Sequence[int]) -> bool:
        return casts.is_wide_float(dtype) and self._layers().keys().isdisjoint(positions)

    def dtype_of(self, output: Output, rule_dtype: str, *, has_scales: bool) -> DType:
        """`has_scales` is set for a tensor that carries its own quantization."""
        sources = output.sources
        own = dtype = output.spec.dtype
        if rule_dtype:
            dtype = own if rule_dtype == KEEP_DTYPE else dtypes.from_name(rule_dtype)
        elif self._model_wide and self._is_plain_float(own, sources) and not self.spares(output):
            dtype = self._model_wide
        if output.name in self.destinations:
            destination = dtypes.from_code(self.destinations[output.name])
            dtype = destination if casts.is_float(dtype) and casts.is_float(destination) else dtype
        if dtype is not own:
            check_not_quantized(sources, own, dtype, self._layers(), has_scales=has_scales)
            casts.check_cast(output.spec, dtype)
        return dtype


def check_not_quantized(
    positions: Sequence[int], own: DType, target: DType, layers: Mapping[int, QuantizedLayer], *, has_scales: bool
) -> None:
    """Refuses to cast what is made of these tensors, if its values mean nothing without their scales."""
    quantized = [position for position in positions if position in layers]
    is_weight = any(layers[position].weight == position for position in quantized)  # Its floats may be packed bytes.
    if has_scales or is_weight or (quantized and not casts.is_wide_float(own)):
        raise InputError(
            Reason.UNSUPPORTED_CAST,
            f"it holds quantized values, and a cast from {own.name} to {target.name} would not apply their scales. "
            "Add dequantize, or keep this tensor's dtype.",
        )
