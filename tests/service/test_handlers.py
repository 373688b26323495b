"""Requests that the SDK never makes, as a client in another language might send them."""

import numpy as np
import pytest

from restride.remote.protocol import operations
from restride.v1.layout_pb2 import RelayoutRequest
from restride.v1.pack_pb2 import PackRequest, PlanPackRequest
from restride.v1.tensor_pb2 import DATA_TYPE_INT4, DATA_TYPE_INT32, NamedTensor, Tensor
from restride_server.service.handlers import plan_job
from tests.refusals import refused


def int32(shape, size_bytes, **fields):
    return Tensor(dtype=DATA_TYPE_INT32, shape=shape, size_bytes=size_bytes, **fields)


def run(job, *inputs):
    outputs = [np.full(size_bytes, 0xFF, np.uint8) for size_bytes in job.output_sizes_bytes]
    job.run(inputs, outputs, None)
    return outputs


@pytest.mark.parametrize(
    ("reason", "tensor"),
    [
        ("DATA_SIZE_MISMATCH", int32([4], 15)),
        ("DATA_SIZE_MISMATCH", int32([4], 20)),
        ("DATA_SIZE_MISMATCH", int32([4], -16, strides_elements=[1])),
        ("VIEW_OUT_OF_BOUNDS", int32([4], 16, offset_bytes=1)),
        ("VIEW_OUT_OF_BOUNDS", int32([4], 16, strides_elements=[-1], offset_bytes=11)),
        ("VIEW_OUT_OF_BOUNDS", int32([5], 16, strides_elements=[2**62])),
        ("VIEW_OUT_OF_BOUNDS", int32([2, 2], 16, strides_elements=[-(2**63), 2**63 - 1], offset_bytes=4)),
        ("RANK_MISMATCH", int32([2, 2], 16, strides_elements=[1])),
        ("INVALID_SHAPE", int32([-2, -2], 16)),
        ("LIMIT_EXCEEDED", int32([2**32, 2**32], 4, strides_elements=[0, 0])),
        ("LIMIT_EXCEEDED", int32([1] * 33, 4)),
        ("UNSUPPORTED_DTYPE", Tensor(shape=[1], size_bytes=1)),
        ("UNSUPPORTED_DTYPE", int32([2], 1, packed_bits=4)),
    ],
)
def test_a_view_that_does_not_fit_its_buffer_is_refused(reason, tensor):
    with refused(reason):
        plan_job(operations.RELAYOUT, RelayoutRequest(source=tensor))


@pytest.mark.parametrize(
    ("reason", "destination"),
    [
        ("DESTINATION_OVERLAPS", int32([2, 2], 0, strides_elements=[1, -1], offset_bytes=4)),
        ("VIEW_OUT_OF_BOUNDS", int32([4], 0, strides_elements=[-1])),
        ("VIEW_OUT_OF_BOUNDS", int32([4], 16, strides_elements=[2])),
        ("LIMIT_EXCEEDED", int32([4], 0, strides_elements=[2**60])),
    ],
)
def test_a_bad_destination_is_refused(reason, destination):
    with refused(reason):
        plan_job(operations.RELAYOUT, RelayoutRequest(source=int32([4], 16), destination=destination))


def test_a_strided_destination_gets_just_enough_buffer():
    destination = int32([1, 3], 0, strides_elements=[2**62, 2])
    job = plan_job(operations.RELAYOUT, RelayoutRequest(source=int32([3], 12), destination=destination))
    [output] = run(job, np.arange(3, dtype=np.int32))
    assert output.view(np.int32).tolist() == [0, -1, 1, -1, 2] and job.leaves_gaps


def test_an_odd_number_of_packed_elements_rounds_up_to_whole_bytes():
    tensor = Tensor(dtype=DATA_TYPE_INT4, shape=[3], packed_bits=4, size_bytes=2)
    job = plan_job(operations.PACK, PackRequest(tensors=[NamedTensor(name="w", tensor=tensor)]))
    assert run(job, b"\x21\x03")[0].tobytes() == b"\x21\x03"


def test_offsets_past_2_to_the_31_elements_do_not_wrap():
    tensors = [NamedTensor(name=name, tensor=int32([2**31 + 1], 0)) for name in "ab"]
    manifest = plan_job(operations.PLAN_PACK, PlanPackRequest(tensors=tensors)).response.manifest
    assert manifest.tensors[1].offset_bytes == 2**33 + 64


@pytest.mark.parametrize("tied", [("b", [2]), ("c", [2]), ("a", [1, 2])])
def test_a_tie_needs_an_earlier_tensor_of_its_shape(tied):
    tensors = [
        NamedTensor(name="a", tensor=int32([2], 8)),
        NamedTensor(name="b", tied_to=tied[0], tensor=int32(tied[1], 0)),
    ]
    with refused("INVALID_TIE"):
        plan_job(operations.PACK, PackRequest(tensors=tensors))


def test_a_pack_follows_a_manifest_and_zeroes_every_gap():
    tensors = [NamedTensor(name=name, tensor=int32([1], 4)) for name in "ab"]
    manifest = plan_job(operations.PLAN_PACK, PlanPackRequest(tensors=tensors)).response.manifest
    manifest.buckets[0].size_bytes, manifest.tensors[0].offset_bytes, manifest.tensors[1].offset_bytes = 20, 12, 4
    [bucket] = run(
        plan_job(operations.PACK, PackRequest(tensors=tensors, manifest=manifest)), np.int32([1]), np.int32([2])
    )
    assert bucket.view(np.int32).tolist() == [0, 2, 0, 1, 0]
    with refused("INVALID_MANIFEST"):
        plan_job(operations.PACK, PackRequest(tensors=tensors[::-1], manifest=manifest))
