"""Hands the tensors of a manifest to a caller."""

from collections.abc import Callable
from typing import Any

from restride.errors import InputError, prefixed
from restride.manifest.entries import stored_ties
from restride.tensors.tensor import Tensor, quantization_of
from restride.v1.pack_pb2 import Manifest, ManifestEntry


def named_results(manifest: Manifest, make: Callable[[int], Any]) -> dict[str, Any]:
    """`make` gives the array of an entry, by its index. Tied entries get one array, and quantized ones a `Tensor`."""
    arrays, results = dict[int, Any](), {}
    for entry, tied_to in zip(manifest.tensors, stored_ties(manifest), strict=True):
        if tied_to not in arrays:
            try:
                arrays[tied_to] = make(tied_to)
            except InputError as error:
                raise prefixed(entry.name, error) from None
        results[entry.name] = _quantized(arrays[tied_to], entry) if entry.HasField("quantization") else arrays[tied_to]
    return results


def _quantized(array: Any, entry: ManifestEntry) -> Tensor:
    # The change may have removed an axis.
    sizes = {letter: size for letter, size in entry.transform.sizes.items() if letter in entry.layout.upper()}
    quantization = quantization_of(entry.quantization)
    return Tensor(array, entry.layout or None, quantization=quantization, sizes={**sizes, **entry.sizes})
