import hashlib
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided

from restride import Quantization, Tensor
from tests.api.calls.oracle import DTYPES, iota, noise, restrided, same_bits, vectors
from tests.refusals import refused


def view_of(buffer, side):
    return as_strided(buffer[side["offset"] :], side["shape"], [s * buffer.itemsize for s in side["strides"]])


def test_matches_megengine(client, shared):
    for case in vectors(shared, "relayout"):
        source = (np.arange(case["src_size"]) % 127 + 1).astype(case["dtype"])
        destination = np.zeros(case["dst_size"], case["dtype"])
        client.relayout(view_of(source, case["src"]), out=view_of(destination, case["dst"]))
        assert hashlib.sha256(destination).hexdigest() == case["sha256"], case["id"]


@settings(max_examples=200)
@given(data=st.data())
def test_any_view_to_any_view_matches_numpy(client, data):
    factors = data.draw(st.lists(st.integers(0, 6), max_size=5))
    shuffled, cut = data.draw(st.permutations(factors)), data.draw(st.integers(0, 5))
    dtype = data.draw(st.sampled_from(DTYPES))
    source = data.draw(restrided(noise([size if data.draw(st.integers(0, 4)) else 1 for size in factors], dtype)))
    source = np.broadcast_to(source, factors)
    out = data.draw(restrided(noise([math.prod(shuffled[:cut]), *shuffled[cut:]], dtype, 2)))
    before = out.base.copy()
    kept = out.copy()
    assert client.relayout(source, out=out) is out
    assert same_bits(out, source.reshape(out.shape))
    out[...] = kept
    assert same_bits(out.base, before), "bytes between the elements changed"


def test_without_out_it_gives_a_contiguous_copy(client):
    for view in (np.asfortranarray(iota((2, 3))), iota((2, 3)), iota(()), np.broadcast_to(iota((3,)), (2, 3))):
        result = client.relayout(view)
        assert same_bits(result, view) and result.flags.c_contiguous and result.flags.writeable
        assert not np.shares_memory(result, view)


def test_an_out_that_overlaps_the_source_acts_as_if_that_were_copied_first(client):
    square, line = iota((70, 70)), iota((5000,))
    client.relayout(square.T, out=square)
    client.relayout(line[:-1], out=line[1:])
    assert same_bits(square, iota((70, 70)).T) and same_bits(line[1:], iota((4999,)))


def test_an_interleaved_out_that_does_not_overlap_is_accepted(client):
    out = as_strided(np.zeros(8, "int32"), (3, 2), (8, 12))
    assert same_bits(client.relayout(iota((3, 2)), out=out), iota((3, 2)))


def test_either_byte_order_and_odd_strides(client):
    records = np.zeros((3, 2), [("pad", "u1"), ("value", "<i4")])
    client.relayout(iota((2, 3), ">i4").T, out=records["value"])
    assert same_bits(client.relayout(records["value"]), iota((2, 3)).T) and not records["pad"].any()
    assert client.relayout(iota((4,)), out=np.zeros(4, ">i4")).tolist() == [0, 1, 2, 3]


def test_labels_stay_with_the_same_shape(client):
    labelled = Tensor(iota((2, 3), "int8").T, "OI", quantization=Quantization([1, 2, 3], [0, 0, 0], "O"))
    result = client.relayout(labelled)
    assert (result.layout, result.quantization) == ("OI", labelled.quantization)
    with refused("INVALID_QUANTIZATION"):
        client.relayout(labelled, out=np.empty(6, "int8"))


def test_an_array_from_empty_serves_on_both_sides(client):
    source, out = client.empty((300, 400), "int32"), client.empty((400, 300), "int32")
    source[...] = iota((300, 400))
    assert same_bits(client.relayout(source.T, out=out), iota((300, 400)).T)


@pytest.mark.parametrize(
    ("reason", "out"),
    [
        ("DESTINATION_OVERLAPS", np.broadcast_to(np.zeros(2, "int32"), (2, 2))),
        ("DESTINATION_OVERLAPS", as_strided(np.zeros(3, "int32")[1:], (2, 2), (4, -4))),
        ("OUT_NOT_WRITABLE", np.frombuffer(bytes(16), "int32")),
        ("COUNT_MISMATCH", np.zeros(5, "int32")),
        ("COUNT_MISMATCH", np.zeros(10, "int32")[::2]),
        ("DTYPE_MISMATCH", np.zeros(4, "uint32")),
        ("DEVICE_MISMATCH", Tensor(np.zeros(4, "int32"), device="cuda")),
        ("NOT_A_TENSOR", [0, 0, 0, 0]),
    ],
)
def test_a_bad_out_is_refused_untouched(client, reason, out):
    with refused(reason):
        client.relayout(iota((2, 2), first=1), out=out)
    assert not np.any(np.asarray(out))
