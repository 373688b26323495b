"""The handlers of ApplyMap, PlanPack, Pack and Split, and the job that every operation on a map comes down to."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from restride.errors import InputError, error_context, prefixed
from restride.manifest import write
from restride.manifest.entries import read_parts, read_regions
from restride.manifest.read import StoredMap, read_pack, with_ties_of
from restride.mapping.checks import check_inputs
from restride.mapping.interfaces import Conversion
from restride.mapping.invert import invert
from restride.mapping.tensor_map import Input, Output, TensorMap, bounded, too_many_pieces
from restride.mapping.validate import validate
from restride.mapping.windows import ArrayReader
from restride.reasons import Reason
from restride.recipes.planner import inputs_of
from restride.remote.protocol.operations import Response
from restride.tensors import casts, dtypes, views
from restride.tensors.dtypes import Array
from restride.tensors.spec import copy_description, spec_of
from restride.tensors.ties import untied
from restride.v1 import pack_pb2 as messages
from restride.v1.map_pb2 import ApplyMapRequest, ApplyMapResponse
from restride.v1.tensor_pb2 import Tensor
from restride_server import kernel
from restride_server.kernel import CancelFlag, Copy, CopyPlan
from restride_server.lowering.relayout import StridedView, contiguous, lower, plan_zeros, source_view
from restride_server.service.job import Job, copy_job

# A plan is made before its job is admitted, so it may not outgrow its request.
_COPIES_A_CALL, _COPIES_A_TENSOR = 20_000, 16

Place = tuple[int, int, int]
"""An output buffer, an offset in it, and the index of the output that goes there."""


def apply_map(request: ApplyMapRequest) -> Job[ApplyMapResponse]:
    regions, inputs, sources, outputs = read_regions(request.regions), [], [], []
    for index, tensor in enumerate(request.sources):
        with error_context(name := f"source {index}"):
            inputs.append(Input(name, spec_of(tensor)))
            sources.append(source_view(tensor, inputs[-1].spec, kernel.Input(index)))
    for result in request.results:
        with error_context(result.name):
            outputs.append(Output(result.name, spec_of(result.tensor), read_parts(result.parts, regions)))
    tensor_map = TensorMap(inputs, list(bounded(outputs, len(outputs))), casts.checked_overflow(request.overflow))
    validate(tensor_map)
    response = ApplyMapResponse(tensors=[output.spec.message() for output in outputs])
    return map_job(response, tensor_map, sources, spare_copies=sum(map(len, regions)))


def map_job(
    response: Response, tensor_map: TensorMap, sources: Sequence[StridedView], *, spare_copies: int
) -> Job[Response]:
    """Writes each output to a buffer of its own."""
    sizes_bytes = [output.spec.size_bytes for output in tensor_map.outputs]
    places = [(index, 0, index) for index in range(len(sizes_bytes))]
    return _placing_job(response, tensor_map, sources, sizes_bytes, places, spare_copies=spare_copies)


def _placing_job(
    response: Response,
    tensor_map: TensorMap,
    sources: Sequence[StridedView],
    sizes_bytes: Sequence[int],
    places: Iterable[Place],
    *,
    spare_copies: int = 0,
) -> Job[Response]:
    """Checks the inputs' padding and replicas, writes each output at its place, and fills the gaps with zeros."""
    tensor_count = max(len(tensor_map.inputs), len(tensor_map.outputs))
    plan = _bounded(_copies(tensor_map, sources, sizes_bytes, places), tensor_count, spare_copies)
    job = copy_job(response, sizes_bytes, plan)
    if not any(source.checks for source in tensor_map.inputs):
        return job

    def run(inputs: Sequence[Array], outputs: Sequence[Array], cancel: CancelFlag | None) -> None:
        def reader(index: int) -> ArrayReader:
            shape, (buffer, offset_bytes, strides_bytes) = sources[index].shape, sources[index].view
            assert isinstance(buffer, kernel.Input)
            memory, carrier = views.span(inputs[buffer.index]), tensor_map.inputs[index].spec.dtype.carrier
            return ArrayReader(np.ndarray(shape, carrier, memory, offset_bytes, strides_bytes))

        check_inputs(Conversion(tensor_map, reader))
        job.run(inputs, outputs, cancel)

    # The checks need each input whole, so this job cannot be cut into stages.
    return replace(job, run=run, plan=None)


def _copies(
    tensor_map: TensorMap, sources: Sequence[StridedView], sizes_bytes: Sequence[int], places: Iterable[Place]
) -> Iterable[Copy]:
    """In the order in which the bytes lie."""
    buffers, ends = [kernel.Output(index) for index in range(len(sizes_bytes))], [0] * len(sizes_bytes)
    for buffer, begin, index in sorted(places):
        output = tensor_map.outputs[index]
        if output.spec.length:
            yield from plan_zeros(buffers[buffer], ends[buffer], begin)
            try:
                yield from lower(
                    tensor_map, output, sources.__getitem__, contiguous(output.spec, buffers[buffer], begin)
                )
            except InputError as error:
                raise prefixed(output.name, error) from None
            ends[buffer] = begin + output.spec.size_bytes
    for filled, end, size_bytes in zip(buffers, ends, sizes_bytes, strict=True):
        yield from plan_zeros(filled, end, size_bytes)


def _bounded(copies: Iterable[Copy], tensor_count: int, spare_copies: int) -> CopyPlan:
    most = _COPIES_A_CALL + _COPIES_A_TENSOR * tensor_count + spare_copies
    plan = tuple(islice(copies, most + 1))
    if len(plan) > most:
        raise too_many_pieces(tensor_count, most)
    return plan


def plan_pack(request: messages.PlanPackRequest) -> Job[messages.PlanPackResponse]:
    _, manifest, warnings, *_ = write.plan_pack(list(request.tensors), request.options)
    return Job(messages.PlanPackResponse(manifest=manifest, warnings=warnings))


def pack(request: messages.PackRequest) -> Job[messages.PackResponse]:
    tensors = list(request.tensors)
    warnings: Sequence[str] = ()
    if request.HasField("manifest"):
        manifest, stored = _stored(request.manifest)
        tensor_map, ties = with_ties_of(inputs_of(tensors), stored), stored.ties
    else:
        tensor_map, manifest, warnings, *_ = write.plan_pack(tensors, request.options)
        ties = tensor_map.ties()
    sources: list[StridedView] = []
    for index, (named, source) in enumerate(zip(tensors, tensor_map.inputs, strict=True)):
        try:
            tied_to = source.tied_to
            sources.append(
                source_view(named.tensor, source.spec, kernel.Input(index)) if tied_to is None else sources[tied_to]
            )
        except InputError as error:
            raise prefixed(source.name, error) from None
    response = messages.PackResponse(
        manifest=manifest, buckets=map(_bucket_tensor, manifest.buckets), warnings=warnings
    )
    places = [(manifest.tensors[at].bucket, manifest.tensors[at].offset_bytes, at) for at in untied(ties)]
    return _placing_job(response, tensor_map, sources, [bucket.size_bytes for bucket in manifest.buckets], places)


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
        contiguous(output.spec, kernel.Input(entry.bucket), entry.offset_bytes)
        for output, entry in zip(stored.outputs, manifest.tensors, strict=True)
    ]
    sizes_bytes = [named.tensor.size_bytes for named in response.tensors]
    return _placing_job(response, inverse, sources, sizes_bytes, [(index, 0, index) for index in untied(ties)])


def _stored(given: messages.Manifest) -> tuple[messages.Manifest, StoredMap]:
    """Reading upgrades a manifest in place, and a request may be shared between calls."""
    manifest = messages.Manifest()
    manifest.CopyFrom(given)
    return manifest, read_pack(manifest)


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
            source_view(tensor, found, kernel.Input(index))
