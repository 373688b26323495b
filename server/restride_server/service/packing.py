"""The handlers of PlanPack, Pack and Split."""

from collections.abc import Sequence

from restride.errors import InputError, error_context, prefixed
from restride.manifest import write
from restride.manifest.read import StoredMap, read_manifest, with_ties_of
from restride.mapping.invert import invert
from restride.reasons import Reason
from restride.recipes.planner import inputs_of
from restride.tensors import dtypes
from restride.tensors.spec import copy_description, spec_of
from restride.tensors.ties import untied
from restride.v1 import pack_pb2 as messages
from restride.v1.tensor_pb2 import Tensor
from restride_server.kernel import Input
from restride_server.lowering.relayout import StridedView, contiguous, source_view
from restride_server.service.job import Job
from restride_server.service.maps import map_job


def plan_pack(request: messages.PlanPackRequest) -> Job[messages.PlanPackResponse]:
    _, manifest, warnings = write.plan_pack(list(request.tensors), request.options)
    return Job(messages.PlanPackResponse(manifest=manifest, warnings=warnings))


def pack(request: messages.PackRequest) -> Job[messages.PackResponse]:
    tensors = list(request.tensors)
    warnings: Sequence[str] = ()
    if request.HasField("manifest"):
        manifest, stored = _stored(request.manifest)
        tensor_map, ties = with_ties_of(inputs_of(tensors), stored), stored.ties
    else:
        tensor_map, manifest, warnings = write.plan_pack(tensors, request.options)
        ties = tensor_map.ties()
    sources: list[StridedView] = []
    for index, (named, source) in enumerate(zip(tensors, tensor_map.inputs, strict=True)):
        try:
            tied_to = source.tied_to
            sources.append(
                source_view(named.tensor, source.spec, Input(index)) if tied_to is None else sources[tied_to]
            )
        except InputError as error:
            raise prefixed(source.name, error) from None
    response = messages.PackResponse(
        manifest=manifest, buckets=map(_bucket_tensor, manifest.buckets), warnings=warnings
    )
    places = [(manifest.tensors[at].bucket, manifest.tensors[at].offset_bytes, at) for at in untied(ties)]
    return map_job(response, tensor_map, sources, [bucket.size_bytes for bucket in manifest.buckets], places)


def split(request: messages.SplitRequest) -> Job[messages.SplitResponse]:
    manifest, (stored, span_ties) = _stored(request.manifest)
    _check_buckets(request.buckets, manifest)
    inverse = invert(stored, span_ties)
    ties = inverse.ties()
    response = messages.SplitResponse()
    for index, (source, tied_to) in enumerate(zip(stored.inputs, ties, strict=True)):
        named = response.tensors.add(name=source.name)
        copy_description(manifest.sources[index].tensor, named.tensor)
        if tied_to != index:
            named.tied_to = stored.inputs[tied_to].name
        else:
            named.tensor.size_bytes = source.spec.size_bytes
    sources = [
        contiguous(output.spec, Input(entry.bucket), entry.offset_bytes)
        for output, entry in zip(stored.outputs, manifest.tensors, strict=True)
    ]
    sizes_bytes = [named.tensor.size_bytes for named in response.tensors]
    return map_job(response, inverse, sources, sizes_bytes, [(index, 0, index) for index in untied(ties)])


def _stored(given: messages.Manifest) -> tuple[messages.Manifest, StoredMap]:
    """Reading upgrades a manifest in place, and a request may be shared between calls."""
    manifest = messages.Manifest()
    manifest.CopyFrom(given)
    return manifest, read_manifest(manifest)


def _bucket_tensor(bucket: messages.Bucket) -> Tensor:
    length = bucket.size_bytes // dtypes.from_code(bucket.dtype).width_bytes
    return Tensor(dtype=bucket.dtype, shape=[length], size_bytes=bucket.size_bytes)


def _check_buckets(tensors: Sequence[Tensor], manifest: messages.Manifest) -> None:
    if len(tensors) != len(manifest.buckets):
        raise InputError(
            Reason.BUCKET_MISMATCH, f"there are {len(tensors)} buckets, but the manifest has {len(manifest.buckets)}."
        )
    for index, (tensor, bucket) in enumerate(zip(tensors, manifest.buckets, strict=True)):
        with error_context(f"bucket {index}"):
            found, expected = spec_of(tensor), spec_of(_bucket_tensor(bucket))
            is_bytes = found.dtype is dtypes.UINT8 and found.shape == (bucket.size_bytes,)
            if (
                not (found == expected or is_bytes)
                or tensor.offset_bytes
                or tensor.strides_elements[:] not in ([], [1])
            ):
                raise InputError(
                    Reason.BUCKET_MISMATCH,
                    f"it is {found.dtype.name} of shape {found.shape}, but the manifest has contiguous "
                    f"{expected.dtype.name} of shape {expected.shape}.",
                )
            source_view(tensor, found, Input(index))
