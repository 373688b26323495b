"""The handler of ApplyMap, and the job that every operation on a tensor map comes down to."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from restride.errors import InputError, error_context, prefixed
from restride.manifest.entries import read_parts, read_regions
from restride.mapping.checks import check_inputs
from restride.mapping.interfaces import Conversion
from restride.mapping.tensor_map import Input, Output, TensorMap, bounded, too_many_pieces
from restride.mapping.validate import validate
from restride.mapping.windows import ArrayReader
from restride.remote.protocol.operations import Response
from restride.tensors import casts, views
from restride.tensors.dtypes import Array
from restride.tensors.spec import spec_of
from restride.v1.map_pb2 import ApplyMapRequest, ApplyMapResponse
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
    sizes_bytes = [output.spec.size_bytes for output in outputs]
    places = [(index, 0, index) for index in range(len(outputs))]
    return map_job(response, tensor_map, sources, sizes_bytes, places, spare_copies=sum(map(len, regions)))


def map_job(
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
            _, shape, (buffer, offset_bytes, strides_bytes) = sources[index]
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
    for each, end, size_bytes in zip(buffers, ends, sizes_bytes, strict=True):
        yield from plan_zeros(each, end, size_bytes)


def _bounded(copies: Iterable[Copy], tensor_count: int, spare_copies: int) -> CopyPlan:
    most = _COPIES_A_CALL + _COPIES_A_TENSOR * tensor_count + spare_copies
    plan = tuple(islice(copies, most + 1))
    if len(plan) > most:
        raise too_many_pieces(tensor_count, most)
    return plan
