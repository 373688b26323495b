"""A repeated embedded call skips Python, and must act exactly as the first one does."""

import copy
import inspect
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import restride
from tests.api.calls.oracle import DTYPES, iota, noise, restrided, same_bits
from tests.refusals import refused

pytest.importorskip("restride_server", reason="only the client is installed")


@pytest.fixture
def fresh():
    with restride.connect() as client:
        yield client


def python_frames(call, *args, **kwargs):
    """The names of the Python functions that a call enters."""
    names = []
    sys.setprofile(lambda frame, event, _: names.append(frame.f_code.co_name) if event == "call" else None)
    try:
        call(*args, **kwargs)
    finally:
        sys.setprofile(None)
    return names


@pytest.mark.parametrize("dtype", ["float32", ml_dtypes.bfloat16])
def test_a_repeat_on_other_arrays_runs_no_python(fresh, dtype):
    def calls():
        x = iota((2, 3, 4), dtype)
        return [
            python_frames(fresh.relayout, x.T, out=np.empty(24, dtype)),
            python_frames(fresh.relayout, x[::-1]),
            python_frames(fresh.convert_layout, x, "CW4c", "WC", sizes={"C": 7}),
        ]

    assert all(calls())
    assert calls() == [[], [], []]


@settings(max_examples=150)
@given(data=st.data())
def test_repeats_match_numpy(embedded, data):
    shape, dtype = data.draw(st.lists(st.integers(0, 3), max_size=3)), data.draw(st.sampled_from(DTYPES))
    source, out = (data.draw(restrided(noise(shape, dtype))) for _ in range(2))
    for seed in range(3):
        source[...] = noise(shape, dtype, seed)
        assert embedded.relayout(source, out=out) is out and same_bits(out, source)
        result = embedded.relayout(source)
        assert same_bits(result, source) and result.flags.c_contiguous and result.flags.writeable
        assert not result.size or result.ctypes.data % 64 == 0


def test_each_result_is_a_new_array_that_outlives_the_client(fresh):
    results = [fresh.convert_layout(iota((600, 1000), first=first), "HW", "WH") for first in range(3)]
    fresh.close()
    assert all(same_bits(result, iota((600, 1000), first=first).T) for first, result in enumerate(results))


def test_a_repeat_makes_the_checks_that_its_signature_cannot(fresh):
    source, out = iota((40, 40)).T, np.empty((40, 40), "int32")
    fresh.relayout(source, out=out)
    out.flags.writeable = False
    with refused("OUT_NOT_WRITABLE"):
        fresh.relayout(source, out=out)
    assert same_bits(fresh.relayout(source, out=source.T), iota((40, 40)).T)
    fresh.close()
    with pytest.raises(restride.Error) as caught:
        fresh.relayout(source, out=np.empty((40, 40), "int32"))
    assert caught.value.reason == "CLIENT_CLOSED"


def test_an_overlapping_first_call_leaves_no_wrong_program(fresh):
    square, out = iota((5, 5)), np.empty((5, 5), "int32").T
    fresh.relayout(square, out=square.T)
    assert same_bits(fresh.relayout(iota((5, 5)), out=out), iota((5, 5)))


def test_calls_that_differ_in_one_thing_are_not_confused(fresh):
    x = iota((2, 4), "int16")
    for _ in range(2):
        assert same_bits(fresh.relayout(x, out=np.empty(8, "int16")), x.ravel())
        with refused("DTYPE_MISMATCH"):
            fresh.relayout(x, out=np.empty(8, "uint16"))
        assert fresh.relayout(x, out=np.empty(8, ">i2")).tolist() == list(range(8))
        assert same_bits(fresh.relayout(x), x) and same_bits(fresh.relayout(x.astype(">i2")), x)
        for dtype in ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2:
            assert fresh.relayout(x.astype(dtype)).dtype == dtype
        sizes = {}
        for sizes["C"] in 6, 7:
            assert fresh.convert_layout(x, "C4c", "C", sizes=sizes).shape == (sizes["C"],)
        with refused("INVALID_ARGUMENT"):
            fresh.convert_layout(x, "C4c", "C", sizes={"C": 7.0})
        with pytest.raises(TypeError):
            fresh.relayout(x, np.empty(8, "int16"))
        assert same_bits(fresh.relayout(view=x), x)


def test_a_repeated_cast_follows_its_vectors_and_still_refuses_an_overflow(fresh):
    x, scale = iota((2, 3), "uint8"), np.ones(3)
    options = {"dtype": np.float16, "scale": scale, "shift": np.float32(1), "axis": "C"}
    for factor in 2, 3, 2:
        scale[1] = factor
        assert same_bits(fresh.convert_layout(x, "WC", "CW", **options), (x * scale + 1).T.astype("float16"))
    assert python_frames(fresh.convert_layout, x, "WC", "CW", **options) == []
    assert fresh.relayout(np.array([1.0]), dtype="float16").tolist() == [1]
    with refused("CAST_OVERFLOW"):
        fresh.relayout(np.array([1e9]), dtype="float16")


def test_threads_share_the_cache_while_it_fills_and_empties(fresh):
    def work(first):
        large = iota((300, 200), first=first)
        for length in range(first, first + 400):
            assert same_bits(fresh.relayout(iota((length,))), iota((length,)))
            assert same_bits(fresh.relayout(large.T), large.T)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, [0, 400, 800]))


def test_repeats_on_torch_tensors_tell_autograd(fresh):
    torch = pytest.importorskip("torch")
    out = torch.zeros(3, 2, dtype=torch.bfloat16)
    for count in 1, 2, 3:
        x = torch.arange(count, count + 6, dtype=torch.bfloat16).reshape(2, 3)
        version = out._version
        assert fresh.relayout(x.T, out=out) is out and torch.equal(out, x.T) and out._version > version
        assert torch.equal(fresh.convert_layout(x, "OI", "IO"), x.T)


def test_a_client_and_its_calls_can_be_pickled_and_copied(fresh):
    fresh.relayout(iota((2, 3)))
    for call in pickle.loads(pickle.dumps(fresh.relayout)), copy.deepcopy(fresh).relayout:
        assert same_bits(call(iota((2, 3))), iota((2, 3)))


def test_the_calls_keep_their_signatures_and_can_be_overridden(fresh, monkeypatch):
    assert list(inspect.signature(fresh.relayout).parameters)[:2] == ["view", "out"]
    assert fresh.relayout.__doc__ == restride.Client.relayout.__doc__
    monkeypatch.setattr(restride.Client, "relayout", lambda self, view: "overridden")
    assert restride.connect().relayout(iota((2,))) == "overridden"
