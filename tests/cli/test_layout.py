import json

import ml_dtypes
import numpy as np
import pytest

from tests.api.calls.oracle import iota, lay_out, same_bits


@pytest.fixture
def array_file(tmp_path):
    np.save(tmp_path / "in.npy", np.asfortranarray(iota((1, 7, 2, 3), ">i2")))
    return tmp_path / "in.npy"


def test_blocks_an_array_and_takes_it_back_in_place(run_cli, array_file, server):
    result = run_cli("layout", array_file, array_file, "--from", "NCHW", "--to", "NCHW8c", "--json")
    assert json.loads(result.stdout)["sizes"]["C"] == 7
    assert same_bits(np.load(array_file), lay_out(iota((1, 7, 2, 3), "int16"), "NCHW", "NCHW8c"))
    options = ("--from", "NCHW8c", "--to", "NCHW", "--size", "C=7", "--server", server.address)
    assert run_cli("layout", array_file, array_file, *options).exit_code == 0
    assert same_bits(np.load(array_file), iota((1, 7, 2, 3), "int16"))


@pytest.mark.parametrize(
    ("source", "output", "words"),
    [("NCW", "out.npy", "RANK_MISMATCH"), ("N(CD)HW", "out.npy", "--size"), ("NCHW", "no/out.npy", "CANNOT_WRITE")],
)
def test_a_refusal_is_one_message_and_no_file(run_cli, array_file, source, output, words):
    result = run_cli("layout", array_file, array_file.parent / output, "--from", source, "--to", source[1:] + "N")
    assert result.exit_code == 1 and words in result.stderr and result.stderr.count("\n") == 1
    assert list(array_file.parent.iterdir()) == [array_file]


def test_a_bad_size_is_a_usage_error(run_cli, array_file):
    assert run_cli("layout", array_file, array_file, "--from", "NCHW", "--to", "NHWC", "--size", "7").exit_code == 2


def test_casts_with_a_scale_and_a_shift(run_cli, array_file, tmp_path):
    flags = ("--dtype", "float16", "--scale", "1,2,3,4,5,6,7", "--shift", "-0.5", "--axis", "C", "--json")
    result = run_cli("layout", array_file, tmp_path / "out.npy", "--from", "NCHW", "--to", "NHWC", *flags)
    expected = iota((1, 7, 2, 3)).transpose(0, 2, 3, 1) * np.arange(1, 8) - 0.5
    assert json.loads(result.stdout)["dtype"] == "float16"
    assert same_bits(np.load(tmp_path / "out.npy"), expected.astype("float16"))


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e5m2"])
def test_a_dtype_that_npy_cannot_name_comes_with_the_way_to_read_it(run_cli, array_file, dtype):
    result = run_cli("layout", array_file, array_file, "--from", "NCHW", "--to", "NCHW", "--dtype", dtype)
    assert f".view(ml_dtypes.{dtype})" in result.stderr
    assert same_bits(np.load(array_file).view(getattr(ml_dtypes, dtype)), iota((1, 7, 2, 3), dtype))


def test_an_overflow_names_the_file_and_leaves_no_output(run_cli, tmp_path):
    np.save(source := tmp_path / "in.npy", np.array([1, 1e6], "float32"))
    command = ("layout", source, tmp_path / "out.npy", "--from", "C", "--to", "C", "--dtype", "float16")
    result = run_cli(*command)
    assert result.exit_code == 1 and "CAST_OVERFLOW" in result.stderr and "in.npy" in result.stderr
    assert list(tmp_path.iterdir()) == [source]
    assert run_cli(*command, "--overflow", "saturate").exit_code == 0
    assert np.load(tmp_path / "out.npy").tolist() == [1, 65504]
    assert run_cli(*command, "--scale", "1/255").exit_code == 2
