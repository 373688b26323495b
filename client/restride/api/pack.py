"""Named tensors in aligned buffers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from restride import arguments
from restride.arrays import operands
from restride.arrays.frameworks import to_framework
from restride.arrays.operands import Wrapping
from restride.arrays.pytorch import is_torch
from restride.errors import InputError
from restride.manifest.read import read_manifest
from restride.pipeline.buckets import Buckets
from restride.pipeline.evidence import remember
from restride.pipeline.results import named_results
from restride.reasons import Reason
from restride.tensors import dtypes
from restride.tensors.dtypes import DType
from restride.tensors.spec import TensorSpec
from restride.v1.pack_pb2 import Manifest


@dataclass(frozen=True, eq=False)
class Pack:
    """Named tensors in a few aligned buffers. `Client.pack` makes one, or you make it again from its two parts.

    Args:
        buckets: 1-D arrays, one dtype each. A bucket is a torch tensor if all its tensors were.
        manifest: Where each tensor lies, what was done to it, and why.

    Example:
        >>> import numpy as np, restride
        >>> client = restride.connect()
        >>> sent = client.pack({"w": np.ones(2)})
        >>> manifest = restride.Manifest.FromString(sent.manifest.SerializeToString())
        >>> client.split(restride.Pack(sent.buckets, manifest))
        {'w': array([1., 1.])}
    """

    buckets: Sequence[Any]
    manifest: Manifest = field(repr=False)
    _wrappings: Sequence[Wrapping] = field(default=(), repr=False)
    """How each tensor was given. Without these, `split` goes by the buckets and the manifest."""
    _options: bytes = field(default=b"", repr=False)
    """The options that it was made with, so that packing into it with the same ones needs no new plan."""

    def views(self) -> dict[str, Any]:
        """The tensors as they lie in the buckets, with their packed names, layouts and dtypes. Nothing is copied.

        The buckets may be torch tensors on any device, so a pack can move in a few transfers and be viewed there.

        Returns:
            Views by name: torch tensors of a torch bucket, and NumPy arrays of any other. Tied tensors are one view,
            and quantized ones are `Tensor`s.

        Raises:
            restride.InputError: The buckets do not fit the manifest.

        Example:
            >>> import numpy as np, restride
            >>> pack = restride.connect().pack({"a": np.zeros(2), "b": np.ones(1)}, alignment=8)
            >>> pack.views()["a"] += 5
            >>> pack.buckets
            [array([5., 5., 1.])]
        """
        layout = buckets_of(self.manifest)
        given = arguments.items("buckets", self.buckets, "a list of tensors")
        buckets = [bucket if is_torch(bucket) else operands.as_array(bucket).array for bucket in given]
        check_buckets(buckets, self.manifest)
        outputs = layout.stored.tensor_map.outputs

        def view(index: int) -> Any:
            bucket, offset_bytes = layout.places[index]
            return _view(buckets[bucket], offset_bytes, outputs[index].spec.addressable())

        tensors = named_results(layout.manifest, view)
        if self.manifest.preset:
            remember(tensors, layout.manifest)
        return tensors


def buckets_of(manifest: object) -> Buckets:
    if not isinstance(manifest, Manifest):
        raise arguments.wrong_type("the manifest", manifest, "a restride.Manifest")
    return _read(manifest.SerializeToString(deterministic=True))


# A training loop comes back with the same few manifests at every step.
@lru_cache(8)
def _read(serialized: bytes) -> Buckets:
    manifest = Manifest.FromString(serialized)
    return Buckets(manifest, read_manifest(manifest))


def check_buckets(buckets: Sequence[Any], manifest: Manifest) -> None:
    """Each is a NumPy array or a torch tensor, and must hold its bucket's elements, or its bytes, side by side."""
    if len(buckets) != len(manifest.buckets):
        raise InputError(
            Reason.BUCKET_MISMATCH, f"there are {len(buckets)} buckets, but the manifest has {len(manifest.buckets)}."
        )
    for index, (bucket, expected) in enumerate(zip(buckets, manifest.buckets, strict=True)):
        found, dtype, shape = _dtype_of(bucket), dtypes.from_code(expected.dtype), tuple(bucket.shape)
        if is_torch(bucket):
            is_plain = bucket.is_contiguous() and not operands.is_copied_by_torch(bucket)
        else:
            is_plain = bucket.flags.c_contiguous and bucket.dtype.isnative
        # NumPy has no type for some of torch's, and holds their bits.
        is_typed = found in (dtype, dtypes.UINT8) or (not dtype.in_numpy and found.carrier == dtype.carrier)
        if not is_plain or not is_typed or shape != (expected.size_bytes // found.width_bytes,):
            raise InputError(
                Reason.BUCKET_MISMATCH,
                f"bucket {index} is {found.name} of shape {shape}, but the manifest has contiguous {dtype.name} of "
                f"shape ({expected.size_bytes // dtype.width_bytes},).",
            )


def _dtype_of(bucket: Any) -> DType:
    return dtypes.as_dtype(bucket.dtype)


def _view(bucket: Any, offset_bytes: int, spec: TensorSpec) -> Any:
    if not is_torch(bucket):
        return np.ndarray(spec.shape, spec.dtype.numpy, bucket.view(np.uint8), offset_bytes)
    own = _dtype_of(bucket)
    data = bucket[offset_bytes // own.width_bytes : (offset_bytes + spec.size_bytes) // own.width_bytes]
    if own is not spec.dtype:
        data = data.view(to_framework(np.empty(0, spec.dtype.carrier), spec.dtype, "torch").dtype)
    return data.view(spec.shape)
