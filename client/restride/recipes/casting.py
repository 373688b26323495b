"""Decides the dtype of each output: that of its destination, else its rule's, else the model's."""

from collections.abc import Mapping, Sequence

from restride.errors import InputError
from restride.mapping.tensor_map import Output
from restride.reasons import Reason
from restride.recipes.quantized.layers import QuantizedLayer
from restride.recipes.rules import KEEP_DTYPE
from restride.tensors import casts, dtypes
from restride.tensors.dtypes import DType
from restride.v1.pack_pb2 import PackOptions


class Casting:
    def __init__(self, options: PackOptions) -> None:
        name = options.dtype or options.recipe.dtype
        self._model_wide = None if name in ("", KEEP_DTYPE) else dtypes.from_name(name)
        if self._model_wide:
            casts.check_target(self._model_wide)
        self._destinations = dict(options.dtypes)
        self.overflow = casts.checked_overflow(options.overflow or options.recipe.overflow)
        self.is_needed = bool(
            self._model_wide or self._destinations or any(rule.dtype for rule in options.recipe.rules)
        )

    def dtype_of(
        self, output: Output, rule_dtype: str, layers: Mapping[int, QuantizedLayer], *, has_scales: bool
    ) -> DType:
        """`has_scales` is set for a tensor that carries its own quantization."""
        sources = output.sources
        own = dtype = output.spec.dtype
        if rule_dtype:
            dtype = own if rule_dtype == KEEP_DTYPE else dtypes.from_name(rule_dtype)
        elif self._model_wide and casts.is_wide_float(own) and layers.keys().isdisjoint(sources):
            dtype = self._model_wide
        if output.name in self._destinations:
            destination = dtypes.from_code(self._destinations[output.name])
            dtype = destination if casts.is_float(dtype) and casts.is_float(destination) else dtype
        if dtype is not own:
            check_not_quantized(sources, own, dtype, layers, has_scales=has_scales)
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
            "Dequantize the model first, or keep this tensor's dtype.",
        )
