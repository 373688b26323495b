"""Where the outputs of a tensor map lie in the buckets of a manifest."""

from collections.abc import Hashable, Sequence
from itertools import pairwise

from restride import limits
from restride.errors import InputError, prefixed, sanitize
from restride.mapping.tensor_map import Output, TensorMap
from restride.mapping.validate import inconsistent
from restride.reasons import Reason
from restride.tensors import dtypes
from restride.tensors.dtypes import DType
from restride.tensors.spec import TensorSpec
from restride.tensors.ties import Ties
from restride.v1.pack_pb2 import Manifest, ManifestEntry

DEFAULT_ALIGNMENT_BYTES = 64


def check_alignment(alignment_bytes: int) -> None:
    if alignment_bytes < 1 or alignment_bytes & (alignment_bytes - 1):
        raise InputError(
            Reason.INVALID_ALIGNMENT, f"the alignment is {alignment_bytes} bytes, but must be a power of two."
        )
    limits.ALIGNMENT_BYTES.check(alignment_bytes)


def place(manifest: Manifest, outputs: Sequence[Output], ties: Ties, max_bucket_bytes: int) -> list[tuple[int, int]]:
    """The bucket and the offset of each output. It adds buckets as they are needed, with one open for each dtype."""
    most_bytes, alignment_bytes = max_bucket_bytes or limits.BUFFER_BYTES.most, manifest.alignment_bytes
    bucket_dtypes, ends = list[DType](), list[int]()
    open_buckets: dict[DType, int] = {}
    places: list[tuple[int, int]] = []
    needs: dict[TensorSpec, tuple[DType, int, int]] = {}
    for (_, spec, _), tied_to in zip(outputs, ties, strict=True):
        if tied_to != len(places):
            places.append(places[tied_to])
            continue
        if (need := needs.get(spec)) is None:
            dtype = spec.addressable().dtype
            need = needs[spec] = dtype, spec.size_bytes, max(alignment_bytes, dtype.width_bytes)
        dtype, size_bytes, step_bytes = need
        bucket = open_buckets.get(dtype)
        begin = 0 if bucket is None else ends[bucket] + -ends[bucket] % step_bytes
        if bucket is None or (begin and begin + size_bytes > most_bytes):
            bucket, begin = len(ends), 0
            open_buckets[dtype] = bucket
            bucket_dtypes.append(dtype)
            ends.append(0)
        ends[bucket] = begin + size_bytes
        places.append((bucket, begin))
    for dtype, size_bytes in zip(bucket_dtypes, ends, strict=True):
        manifest.buckets.add(dtype=dtype.code, size_bytes=size_bytes)
    return places


def checked_ties(manifest: Manifest, tensor_map: TensorMap) -> Ties:
    """Only entries that say that they are tied, and are the same change of the same memory, may share any bytes."""
    buckets = _checked_buckets(manifest)
    outputs = tensor_map.outputs
    positions: dict[str, int] = {}
    firsts: dict[Hashable, int] = {}
    ties, spans = [], []
    for index, (entry, output) in enumerate(zip(manifest.tensors, outputs, strict=True)):
        span = entry.bucket, entry.offset_bytes, entry.size_bytes
        try:
            _check_span(entry, output.spec, buckets)
            stated = positions.get(entry.tied_to) if entry.HasField("tied_to") else index
            if stated is None:
                raise inconsistent("it must be tied to an earlier entry")
        except InputError as error:
            raise prefixed(output.name, error) from None
        positions[output.name] = index
        tied_to = firsts.setdefault((stated, span), index)
        if tied_to != index and tensor_map.tie_key(outputs[tied_to]) != tensor_map.tie_key(output):
            tied_to = index
        ties.append(tied_to)
        if tied_to == index and span[2]:
            spans.append((*span, index))
    spans.sort()
    for (bucket, begin, size_bytes, first), (next_bucket, next_begin, _, second) in pairwise(spans):
        if bucket == next_bucket and begin + size_bytes > next_begin:
            names = f"{sanitize(outputs[first].name)} and {sanitize(outputs[second].name)}"
            raise inconsistent(f"{names} overlap in bucket {bucket}")
    return ties


def _checked_buckets(manifest: Manifest) -> list[tuple[DType, int]]:
    alignment_bytes = manifest.alignment_bytes
    limits.ALIGNMENT_BYTES.check(alignment_bytes)
    if alignment_bytes < 0 or alignment_bytes.bit_count() > 1:
        raise inconsistent(f"its alignment of {alignment_bytes} bytes is no power of two")
    limits.TENSORS.check(len(manifest.buckets))
    buckets = [(dtypes.from_code(bucket.dtype), bucket.size_bytes) for bucket in manifest.buckets]
    for index, (dtype, size_bytes) in enumerate(buckets):
        limits.BUFFER_BYTES.check(size_bytes)
        if size_bytes < 0 or size_bytes % dtype.width_bytes:
            raise inconsistent(f"bucket {index} has {size_bytes} bytes, which is no number of its elements")
    return buckets


def _check_span(entry: ManifestEntry, spec: TensorSpec, buckets: Sequence[tuple[DType, int]]) -> None:
    begin, size_bytes = entry.offset_bytes, entry.size_bytes
    if size_bytes != spec.size_bytes:
        raise inconsistent(f"it has {size_bytes} bytes, but its dtype and shape take {spec.size_bytes}")
    if not 0 <= entry.bucket < len(buckets):
        raise inconsistent(f"it lies in bucket {entry.bucket}, of {len(buckets)}")
    dtype, bucket_bytes = buckets[entry.bucket]
    if dtype not in (spec.dtype, dtypes.UINT8):
        raise inconsistent(f"it is {spec.dtype.name}, in a bucket of {dtype.name}")
    if not 0 <= begin <= bucket_bytes - size_bytes:
        raise inconsistent(f"it has {size_bytes} bytes from {begin}, in a bucket of {bucket_bytes}")
    if begin % spec.dtype.width_bytes:
        raise inconsistent(f"it starts at byte {begin}, which is no multiple of the width of {spec.dtype.name}")
