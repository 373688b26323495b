import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.api.calls.oracle import DTYPES, iota, noise, restrided, same_bits, vectors
from tests.refusals import refused


def test_offsets_match_megengine(client, shared):
    for case in vectors(shared, "param_pack"):
        if case.get("error"):
            with refused("INVALID_ALIGNMENT"):
                client.plan_offsets(case["shapes"], case["itemsize"], alignment=case["alignment"])
        elif not case["quirk"]:
            offsets = client.plan_offsets(case["shapes"], case["itemsize"], alignment=case["alignment"])
            assert same_bits(offsets, np.array(case["offsets"], np.int64))


def test_a_scalar_counts_one_element_and_offsets_do_not_wrap(client):
    assert client.plan_offsets([[3], [], [5]], 4).tolist() == [0, 3, 16, 17, 32, 37]
    assert client.plan_offsets([[2**31 - 1], [1]], 1, alignment=1).tolist() == [0, 2**31 - 1, 2**31 - 1, 2**31]
    assert client.plan_offsets([[65536, 32768], [8]], 4).tolist() == [0, 2**31, 2**31, 2**31 + 8]
    assert client.plan_offsets([[65536, 65536], [8]], 4).tolist() == [0, 2**32, 2**32, 2**32 + 8]


@settings(max_examples=60)
@given(data=st.data())
def test_pack_and_split_match_numpy(client, data):
    dtype = np.dtype(data.draw(st.sampled_from(DTYPES)))
    shapes = data.draw(st.lists(st.lists(st.integers(0, 5), max_size=3), min_size=1, max_size=5))
    parts = [data.draw(restrided(noise(shape, dtype, seed))) for seed, shape in enumerate(shapes)]
    offsets = client.plan_offsets(shapes, dtype.itemsize, alignment=data.draw(st.sampled_from([1, 16, 256])))
    expected = np.zeros(offsets[-1], dtype)
    for part, begin in zip(parts, offsets[::2], strict=True):
        expected[begin : begin + math.prod(part.shape)] = part.ravel()
    assert same_bits(client.pack_flat(parts, offsets.astype(np.int32)), expected)
    flat = data.draw(restrided(expected))
    for found, part in zip(client.split_flat(flat, offsets, shapes), parts, strict=True):
        assert same_bits(found, part) and not np.shares_memory(found, flat)


def test_torch_parts_give_torch(client):
    torch = pytest.importorskip("torch")
    flat = client.pack_flat([torch.ones(2), torch.ones(1)], torch.tensor([0, 2, 3, 4]))
    assert torch.equal(flat, torch.tensor([1.0, 1, 0, 1]))
    assert torch.equal(client.split_flat(flat, [1, 4], [(3,)])[0], flat[1:])


@pytest.mark.parametrize(
    ("reason", "offsets"),
    [
        ("OFFSETS_OVERLAP", [0, 2, 1, 4]),
        ("OFFSETS_OVERLAP", [3, 5, 0, 3]),
        ("COUNT_MISMATCH", [0, 2, 2, 6]),
        ("INVALID_OFFSETS", [-2, 0, 0, 3]),
        ("INVALID_OFFSETS", [0, 2, 2]),
        ("INVALID_OFFSETS", np.array([[0, 2], [2, 5]])),
        ("INVALID_OFFSETS", np.array([0.0, 2, 2, 5])),
        ("INVALID_OFFSETS", np.array([0, 0, 2, 0, 2, 0, 5])[::2]),
    ],
)
def test_bad_offsets_are_refused(client, reason, offsets):
    with refused(reason):
        client.pack_flat([iota((2,)), iota((3,))], offsets)
    with refused(reason):
        client.split_flat(iota((5,)), offsets, [(2,), (3,)])


def test_too_many_parts_are_refused_before_any_is_looked_at(client):
    with refused("LIMIT_EXCEEDED", "1000001 tensors"):
        client.pack_flat(["no tensor"] * 1_000_001, [0, 1])


def test_bad_parts_are_refused(client):
    with refused("DTYPE_MISMATCH", "part 1"):
        client.pack_flat([iota((2,)), iota((3,), "float32")], [0, 2, 2, 5])
    with refused("NO_PARTS"):
        client.pack_flat([], [])
    with refused("OFFSETS_OVERRUN"):
        client.split_flat(iota((4,)), [0, 5], [(5,)])
    with refused("COUNT_MISMATCH"):
        client.split_flat(iota((6,)), [0, 5], [(5,)])
    with refused("RANK_MISMATCH"):
        client.split_flat(iota((2, 2)), [0, 4], [(4,)])
    with refused("INVALID_SHAPE", "part 0"):
        client.plan_offsets([(-1,)], 4)
    with refused("LIMIT_EXCEEDED"):
        client.plan_offsets([(2**62, 2**62)], 4)
    with refused("INVALID_ARGUMENT"):
        client.plan_offsets([(1,)], 0)
