"""PlanPack, Pack and Split, as plain stubs and released clients call them. The SDK itself plans in the client."""

from functools import partial

import numpy as np
import pytest
from google.protobuf.json_format import ParseDict

from restride.v1.exchange_pb2 import ExchangeRequest
from restride.v1.pack_pb2 import Manifest, PackRequest, PlanPackRequest, SplitRequest
from restride.v1.tensor_pb2 import DataType, NamedTensor
from tests.rpc.wire import MIB, channels_last, chunk, data_of, end, failure_of, named_tensors, tensor_of

WEIGHT = np.arange(120, dtype=np.float32).reshape(10, 3, 2, 2) + 1
BIAS, STEPS = -np.arange(10, dtype=np.float32), np.array([7, 8, 9], np.int64)
MODEL = {"conv.weight": WEIGHT, "conv.bias": BIAS, "tied.conv.weight": WEIGHT, "steps": STEPS}
CHANNELS_LAST = {"recipe": {"preset": "channels-last"}}
# The weight's 480 bytes are followed by zeros, up to a multiple of 64.
BUCKETS = [np.concatenate([channels_last(WEIGHT).ravel(), np.zeros(8, np.float32), BIAS]), STEPS]

_WEIGHT_ENTRY = {
    "source": {"dtype": "DATA_TYPE_FLOAT32", "shape": [10, 3, 2, 2]},
    "shape": [10, 2, 2, 3],
    "transform": {"source_layout": "OIHW", "target_layout": "OHWI", "sizes": {"O": 10, "I": 3, "H": 2, "W": 2}},
    "role": "conv",
    "size_bytes": 480,
}
VERSION_1 = {
    "format_version": 1,
    "alignment_bytes": 64,
    "preset": "channels-last",
    "buckets": [{"dtype": "DATA_TYPE_FLOAT32", "size_bytes": 552}, {"dtype": "DATA_TYPE_INT64", "size_bytes": 24}],
    "tensors": [
        {"name": "conv.weight", **_WEIGHT_ENTRY},
        {
            "name": "conv.bias",
            "source": {"dtype": "DATA_TYPE_FLOAT32", "shape": [10]},
            "shape": [10],
            "role": "other",
            "offset_bytes": 512,
            "size_bytes": 40,
        },
        {"name": "tied.conv.weight", "tied_to": "conv.weight", **_WEIGHT_ENTRY},
        {
            "name": "steps",
            "source": {"dtype": "DATA_TYPE_INT64", "shape": [3]},
            "shape": [3],
            "role": "other",
            "bucket": 1,
            "size_bytes": 24,
        },
    ],
}
"""The manifest that Restride 0.2.0 makes for MODEL, without its reasons."""

FIELDS = {"PlanPack": "plan_pack", "Pack": "pack", "Split": "split"}


def unary(stub, method, request):
    return getattr(stub, method)(request, timeout=60)


def exchange(stub, method, request):
    """Takes and gives the messages of the unary call, and moves their data in chunks."""
    opening, body = ExchangeRequest(header={FIELDS[method]: request}), []
    for buffer, tensor in enumerate(tensors_in(getattr(opening.header, FIELDS[method]))):
        data = tensor.data
        body += [chunk(data[at : at + MIB], buffer, at) for at in range(0, len(data), MIB)]
        tensor.size_bytes = len(data)
        tensor.ClearField("data")
    total_bytes = sum(len(frame.chunk.data) for frame in body)
    replies = list(stub.Exchange(iter([opening, *body, end(total_bytes)]), timeout=60))
    response, data = getattr(replies[0].header, FIELDS[method]), data_of(replies)
    for tensor in tensors_in(response):
        tensor.data, data = data[: tensor.size_bytes], data[tensor.size_bytes :]
    assert not data
    return response


def tensors_in(message):
    return [*getattr(message, "buckets", ()), *(named.tensor for named in getattr(message, "tensors", ()))]


@pytest.fixture(params=[unary, exchange])
def call(request, stub):
    return partial(request.param, stub)


def model_tensors():
    tensors = named_tensors(MODEL)
    tensors[2].tied_to = "conv.weight"
    tensors[2].tensor.ClearField("data")
    return tensors


def plan(call, tensors, options):
    request = PlanPackRequest(tensors=tensors, options=options)
    for named in request.tensors:
        named.tensor.ClearField("data")
    return call("PlanPack", request)


def array_of(tensor):
    dtype = DataType.Name(tensor.dtype).removeprefix("DATA_TYPE_").lower()
    return np.frombuffer(tensor.data, dtype).reshape(tensor.shape)


def assert_arrays(tensors, expected):
    for tensor, array in zip(tensors, expected, strict=True):
        np.testing.assert_array_equal(array_of(tensor), array, strict=True)


def assert_is_the_model(tensors):
    assert [named.name for named in tensors] == list(MODEL)
    weight, bias, tied, steps = tensors
    assert (tied.tied_to, tied.tensor.shape, tied.tensor.data) == ("conv.weight", [10, 3, 2, 2], b"")
    assert_arrays([weight.tensor, bias.tensor, steps.tensor], [WEIGHT, BIAS, STEPS])


def split(call, packed):
    return call("Split", SplitRequest(manifest=packed.manifest, buckets=packed.buckets)).tensors


def test_a_plan_places_each_tensor_without_any_data(call):
    manifest = plan(call, model_tensors(), CHANNELS_LAST).manifest
    assert manifest.format_version == 2
    assert [bucket.size_bytes for bucket in manifest.buckets] == [bucket.nbytes for bucket in BUCKETS]
    assert [(entry.name, entry.shape, entry.bucket, entry.offset_bytes) for entry in manifest.tensors] == [
        ("conv.weight", [10, 2, 2, 3], 0, 0),
        ("conv.bias", [10], 0, 512),
        ("tied.conv.weight", [10, 2, 2, 3], 0, 0),
        ("steps", [3], 1, 0),
    ]


def test_a_pack_with_options_follows_their_plan_and_is_undone(call):
    packed = call("Pack", PackRequest(tensors=model_tensors(), options=CHANNELS_LAST))
    assert_arrays(packed.buckets, BUCKETS)
    assert packed.manifest == plan(call, model_tensors(), CHANNELS_LAST).manifest
    assert_is_the_model(split(call, packed))


@pytest.mark.parametrize("version", [1, 2])
def test_a_manifest_of_either_version_packs_and_splits(call, version):
    manifest = ParseDict(VERSION_1, Manifest()) if version == 1 else plan(call, model_tensors(), CHANNELS_LAST).manifest
    packed = call("Pack", PackRequest(tensors=model_tensors(), manifest=manifest))
    assert_arrays(packed.buckets, BUCKETS)
    assert_is_the_model(split(call, packed))
    assert_is_the_model(call("Split", SplitRequest(manifest=manifest, buckets=map(tensor_of, BUCKETS))).tensors)


def test_a_kept_plan_packs_each_calls_own_data(call):
    for weight in WEIGHT, -WEIGHT:
        packed = call("Pack", PackRequest(tensors=named_tensors({"conv.weight": weight}), options=CHANNELS_LAST))
        assert_arrays(packed.buckets, [channels_last(weight).ravel()])


def test_partial_blocks_are_padded_with_zeros_and_cut_again(call):
    request = PackRequest(tensors=named_tensors({"conv.weight": WEIGHT}), options={"recipe": {"preset": "onednn-8"}})
    padded = np.pad(WEIGHT, [(0, 6), (0, 5), (0, 0), (0, 0)]).reshape(2, 8, 1, 8, 2, 2)
    packed = call("Pack", request)
    assert_arrays(packed.buckets, [np.einsum("OoIiHW->OIHWio", padded).ravel()])
    assert_arrays([named.tensor for named in split(call, packed)], [WEIGHT])


def test_a_recipe_joins_transposes_and_widens_and_is_undone(call):
    q, k = np.arange(12, dtype=np.float16).reshape(4, 3), -np.arange(6, dtype=np.float16).reshape(2, 3)
    transform = {"source_layout": "OI", "target_layout": "IO"}
    recipe = {"rules": [{"matches": ["q", "k"], "rename": "qk", "join": "O", "transform": transform}]}
    options = {"recipe": recipe, "dtype": "float32"}
    packed = call("Pack", PackRequest(tensors=named_tensors({"q": q, "k": k}), options=options))
    assert [(entry.name, entry.shape) for entry in packed.manifest.tensors] == [("qk", [3, 6])]
    assert_arrays(packed.buckets, [np.concatenate([q, k]).T.astype(np.float32).ravel()])
    assert_arrays([named.tensor for named in split(call, packed)], [q, k])


def test_a_shard_holds_its_ranks_rows_and_cannot_be_undone(call):
    rule = {"match": "w", "transform": {"source_layout": "OIHW"}, "shard": "O"}
    options = {"recipe": {"rules": [rule]}, "shard": {"rank": 1, "world": 2}}
    packed = call("Pack", PackRequest(tensors=named_tensors({"w": WEIGHT}), options=options))
    assert_arrays(packed.buckets, [WEIGHT[5:].ravel()])
    assert failure_of(lambda: split(call, packed))[1] == "NOT_REVERSIBLE"


def test_evidence_decides_a_role_that_the_name_does_not_tell(call):
    table = WEIGHT.reshape(10, 12)
    for role, expected in ("dense", table.T), ("embedding", table):
        options = {"recipe": {"preset": "flax"}, "evidence": {"layers": [{"name": "a", "role": role}]}}
        packed = call("Pack", PackRequest(tensors=named_tensors({"a.weight": table}), options=options))
        assert_arrays(packed.buckets, [expected.ravel()])


def test_a_strided_source_is_read_where_it_lies(call):
    tensor = tensor_of(WEIGHT)
    tensor.shape[:], tensor.strides_elements[:], tensor.offset_bytes = [12, 10], [-1, 12], 44
    packed = call("Pack", PackRequest(tensors=[NamedTensor(name="w", tensor=tensor)]))
    assert_arrays(packed.buckets, [WEIGHT.reshape(10, 12).T[::-1].ravel()])


def test_buckets_of_several_chunks_end_at_their_limit(call):
    weights = np.arange(5 * 256 * 128 * 9, dtype=np.int32).reshape(5, 256, 128, 3, 3)
    tensors = named_tensors({f"{index}.conv.weight": weight for index, weight in enumerate(weights)})
    packed = call("Pack", PackRequest(tensors=tensors, options=CHANNELS_LAST | {"max_bucket_bytes": 3 * MIB}))
    assert_arrays(packed.buckets, [weights[at : at + 2].transpose(0, 1, 3, 4, 2).ravel() for at in (0, 2, 4)])
    assert_arrays([named.tensor for named in split(call, packed)], weights)


def test_a_pack_of_more_tensors_than_the_main_process_plans_is_the_same(call):
    weights = np.arange(4200 * 24, dtype=np.int32).reshape(4200, 2, 3, 2, 2)
    tensors = named_tensors({f"{index}.conv.weight": weight for index, weight in enumerate(weights)})
    packed = call("Pack", PackRequest(tensors=tensors, options=CHANNELS_LAST | {"alignment_bytes": 4}))
    assert_arrays(packed.buckets, [weights.transpose(0, 1, 3, 4, 2).ravel()])
    assert b"".join(named.tensor.data for named in split(call, packed)) == weights.tobytes()


def test_a_name_that_matches_nothing_is_a_warning(call):
    options = {"recipe": {"names": {"absent": "other"}}}
    planned = plan(call, model_tensors(), options)
    assert ["absent" in warning for warning in planned.warnings] == [True]
    assert call("Pack", PackRequest(tensors=model_tensors(), options=options)).warnings == planned.warnings


@pytest.mark.parametrize(
    "buckets",
    [BUCKETS[:1], [BUCKETS[0][:-1], STEPS], [BUCKETS[0].view(np.int32), STEPS]],
    ids=["few", "short", "dtype"],
)
def test_buckets_that_do_not_fit_the_manifest_are_refused(call, buckets):
    request = SplitRequest(manifest=VERSION_1, buckets=map(tensor_of, buckets))
    assert failure_of(lambda: call("Split", request))[:2] == ("INVALID_ARGUMENT", "BUCKET_MISMATCH")


def test_tensors_that_are_not_the_manifests_sources_are_refused(call):
    tensors = model_tensors()
    tensors[1].tensor.shape[:] = [2, 5]
    status, _, message = failure_of(lambda: call("Pack", PackRequest(tensors=tensors, manifest=VERSION_1)))
    assert (status, "conv.bias" in message) == ("INVALID_ARGUMENT", True)


def test_a_manifest_of_a_later_version_is_refused(call):
    request = SplitRequest(manifest=VERSION_1 | {"format_version": 99}, buckets=map(tensor_of, BUCKETS))
    assert failure_of(lambda: call("Split", request))[1] == "NEWER_FORMAT"
