"""What a prepared file records is compared with what the caller says."""

import warnings

import numpy as np
import pytest

from tests.recipes.plans import refusal

MODEL = {"fc.weight": np.arange(16, dtype=np.float32).reshape(4, 4)}
BY_ROWS = {"rule": [{"match": "*", "from": "OI", "shard": "O"}]}
TRANSPOSED = {"rule": [{"match": "*", "from": "OI", "to": "IO"}]}


@pytest.mark.parametrize("steps", [[], [{"dtype": "float16"}], [{}, {"format": "safetensors"}]])
def test_a_shard_keeps_its_rank_when_it_is_prepared_again(embedded, tmp_path, steps):
    shards = [tmp_path / f"rank{rank}" for rank in range(2)]
    for rank, shard in enumerate(shards):
        embedded.prepare(MODEL, shard, recipe=BY_ROWS, shard=(rank, 2))
    for options in steps:
        for shard in shards:
            embedded.prepare(shard, f"{shard}+", **options)
        shards = [f"{shard}+" for shard in shards]
    back = {"recipe": BY_ROWS, "reverse": True, "like": MODEL}
    np.testing.assert_array_equal(embedded.convert(shards, **back)["fc.weight"], MODEL["fc.weight"])
    assert "rank 1 of 2" in refusal("SHARDS_MISMATCH", embedded.convert, shards[::-1], **back)
    refusal("MISSING_SHARD", embedded.convert, shards[:1], **back)


def test_one_file_cannot_be_two_ranks(embedded, tmp_path):
    np.savez(path := tmp_path / "half.npz", **{"fc.weight": np.ones((2, 4), np.float32)})
    refusal("SHARDS_MISMATCH", embedded.convert, [path, path], recipe=BY_ROWS, reverse=True, like=MODEL)


def test_a_rule_that_contradicts_the_stored_layout_gets_a_warning(embedded, tmp_path):
    embedded.prepare(MODEL, tmp_path / "cast", recipe=TRANSPOSED, dtype="float16")
    with pytest.warns(match="read as OI, but its file stores it as IO"):
        embedded.convert(tmp_path / "cast", recipe=TRANSPOSED)
    with warnings.catch_warnings(action="error"):
        embedded.convert(tmp_path / "cast", recipe={"rule": [{"match": "*", "from": "IO", "to": "OI"}]})


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_reversing_with_another_recipe_gets_a_warning(embedded, tmp_path, dtype):
    embedded.prepare(MODEL, tmp_path / "out", recipe=TRANSPOSED, dtype=dtype)
    with pytest.warns(match="another recipe"):
        embedded.convert(tmp_path / "out", recipe=BY_ROWS, reverse=True, like=MODEL)
    with warnings.catch_warnings(action="error"):
        embedded.convert(tmp_path / "out", recipe=TRANSPOSED, reverse=True, like=MODEL)
