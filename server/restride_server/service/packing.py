"""The handlers of PlanPack, Pack and Split."""

from collections.abc import Sequence

from restride.errors import InputError, error_context, prefixed, sanitize
from restride.manifest.maps import from_manifest, to_manifest
from restride.mapping.invert import invert
from restride.mapping.tensor_map import TensorMap
from restride.mapping.validate import inconsistent
from restride.reasons import Reason
from restride.recipes.inputs import inputs_of
from restride.recipes.planner import plan_map
from restride.tensors import dtypes
from restride.tensors.device_options import to_device
from restride.tensors.spec import copy_description, spec_of
from restride.v1 import pack_pb2 as messages
from restride.v1.tensor_pb2 import NamedTensor, Tensor
from restride_server.kernel import Input
from restride_server.lowering.offsets import DEFAULT_ALIGNMENT_BYTES, check_alignment
from restride_server.lowering.strided import StridedView, contiguous, source_view
from restride_server.service.job import Job
from restride_server.service.maps import map_job


def plan_pack(request: messages.PlanPackRequest) -> Job[messages.PlanPackResponse]:
    _, manifest, warnings = _plan(list(request.tensors), request.options)
    return Job(messages.PlanPackResponse(manifest=manifest, warnings=warnings))


def pack(request: messages.PackRequest) -> Job[messages.PackResponse]:
    tensors = list(request.tensors)
    if request.HasField("manifest"):
        manifest, warnings = request.manifest, list[str]()
        tensor_map, owners = from_manifest(manifest)
        tensor_map = _following(tensors, tensor_map, owners)
    else:
        tensor_map, manifest, warnings = _plan(tensors, request.options)
        owners = tensor_map.owners()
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
    places = [(each.bucket, each.offset_bytes, at) for at, each in enumerate(manifest.tensors) if owners[at] == at]
    return map_job(response, tensor_map, sources, [bucket.size_bytes for bucket in manifest.buckets], places)


def split(request: messages.SplitRequest) -> Job[messages.SplitResponse]:
    stored, span_owners = from_manifest(request.manifest)
    _check_buckets(request.buckets, request.manifest)
    inverse = invert(stored, span_owners)
    owners = inverse.owners()
    response = messages.SplitResponse()
    for index, (source, owner) in enumerate(zip(stored.inputs, owners, strict=True)):
        named = response.tensors.add(name=source.name)
        copy_description(source.labels or source.spec.message(), named.tensor)
        if owner != index:
            named.tied_to = stored.inputs[owner].name
        else:
            named.tensor.size_bytes = source.spec.size_bytes
    sources = [
        contiguous(output.spec, Input(entry.bucket), entry.offset_bytes)
        for output, entry in zip(stored.outputs, request.manifest.tensors, strict=True)
    ]
    sizes_bytes = [named.tensor.size_bytes for named in response.tensors]
    return map_job(response, inverse, sources, sizes_bytes, [(index, 0, index) for index in set(owners)])


def _plan(
    tensors: Sequence[NamedTensor], options: messages.PackOptions
) -> tuple[TensorMap, messages.Manifest, list[str]]:
    alignment_bytes = options.alignment_bytes if options.HasField("alignment_bytes") else DEFAULT_ALIGNMENT_BYTES
    check_alignment(alignment_bytes)
    if options.max_bucket_bytes < 0:
        raise InputError(Reason.INVALID_ARGUMENT, f"max_bucket_bytes is {options.max_bucket_bytes}, which is negative.")
    if options.HasField("device"):
        to_device(options.device)
    tensor_map, warnings = plan_map(tensors, options)
    manifest = to_manifest(tensor_map, alignment_bytes, options.max_bucket_bytes)
    manifest.preset = options.recipe.preset
    if options.HasField("device"):
        manifest.device_option = options.device.SerializeToString()
    return tensor_map, manifest, warnings


def _bucket_tensor(bucket: messages.Bucket) -> Tensor:
    length = bucket.size_bytes // dtypes.from_code(bucket.dtype).width_bytes
    return Tensor(dtype=bucket.dtype, shape=[length], size_bytes=bucket.size_bytes)


def _following(tensors: Sequence[NamedTensor], stored: TensorMap, owners: Sequence[int]) -> TensorMap:
    """The stored map with the ties of the given tensors, if they are its inputs."""
    if len(tensors) != len(stored.inputs):
        raise inconsistent(f"it has {len(stored.inputs)} entries for {len(tensors)} tensors")
    inputs = []
    for index, (given, expected) in enumerate(zip(inputs_of(tensors), stored.inputs, strict=True)):
        if (given.name, given.spec) != (expected.name, expected.spec):
            raise inconsistent(f"entry {index} has another name, dtype or shape than the tensor {sanitize(given.name)}")
        inputs.append(expected._replace(tied_to=given.tied_to))
    tensor_map = stored._replace(inputs=inputs)
    for index, (output, owner) in enumerate(zip(stored.outputs, owners, strict=True)):
        if owner != index and tensor_map.content(output) != tensor_map.content(stored.outputs[owner]):
            raise inconsistent(f"{sanitize(output.name)} shares its span with a tensor that it is not tied to")
    return tensor_map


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
