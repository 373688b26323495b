"""What a prepared file records is compared with what the caller says."""

import json
import warnings

import numpy as np
import pytest
import safetensors.numpy
import torch

import restride
from tests.formats.models import assert_same, iota
from tests.recipes.plans import refusal
from tests.refusals import refused

MODEL = {"fc.weight": np.arange(16, dtype=np.float32).reshape(4, 4)}
BY_ROWS = {"rule": [{"match": "*", "from": "OI", "shard": "O"}]}
TRANSPOSED = {"rule": [{"match": "*", "from": "OI", "to": "IO"}]}


@pytest.mark.parametrize("steps", [[], [{"dtype": "float16"}], [{}, {"format": "bundle"}]])
def test_a_shard_keeps_its_rank_when_it_is_prepared_again(embedded, tmp_path, steps):
    shards = [tmp_path / f"rank{rank}.safetensors" for rank in range(2)]
    for rank, shard in enumerate(shards):
        embedded.prepare(MODEL, shard, recipe=BY_ROWS, shard=(rank, 2))
    for options in steps:
        for shard in shards:
            embedded.prepare(shard, shard.with_stem(f"{shard.stem}+"), **options)
        shards = [shard.with_stem(f"{shard.stem}+") for shard in shards]
    back = {"recipe": BY_ROWS, "reverse": True, "like": MODEL}
    np.testing.assert_array_equal(embedded.convert(shards, **back)["fc.weight"], MODEL["fc.weight"])
    assert "rank 1 of 2" in refusal("SHARDS_MISMATCH", embedded.convert, shards[::-1], **back)
    refusal("MISSING_SHARD", embedded.convert, shards[:1], **back)


def test_one_file_cannot_be_two_ranks(embedded, tmp_path):
    np.savez(path := tmp_path / "half.npz", **{"fc.weight": np.ones((2, 4), np.float32)})
    refusal("SHARDS_MISMATCH", embedded.convert, [path, path], recipe=BY_ROWS, reverse=True, like=MODEL)


def test_a_rule_that_contradicts_the_stored_layout_is_refused(embedded, tmp_path):
    embedded.prepare(MODEL, tmp_path / "cast.safetensors", recipe=TRANSPOSED, dtype="float16")
    with refused("LAYOUT_MISMATCH", "fc.weight", "its layout is IO", "starts from OI"):
        embedded.convert(tmp_path / "cast.safetensors", recipe=TRANSPOSED)
    with warnings.catch_warnings(action="error"):
        embedded.convert(tmp_path / "cast.safetensors", recipe={"rule": [{"match": "*", "from": "IO", "to": "OI"}]})


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_reversing_with_another_recipe_is_refused(embedded, tmp_path, dtype):
    embedded.prepare(MODEL, tmp_path / "out.safetensors", recipe=TRANSPOSED, dtype=dtype)
    with refused("TARGET_MISMATCH", "fc.weight", "another recipe"):
        embedded.convert(tmp_path / "out.safetensors", recipe=BY_ROWS, reverse=True, like=MODEL)
    with warnings.catch_warnings(action="error"):
        embedded.convert(tmp_path / "out.safetensors", recipe=TRANSPOSED, reverse=True, like=MODEL)


@pytest.mark.parametrize("steps", [[], [{"dtype": "float16"}], [{"format": "bundle"}, {"format": "folder"}]], ids=str)
def test_a_shard_is_not_sharded_again(embedded, tmp_path, steps):
    embedded.prepare(MODEL, shard := tmp_path / "shard.safetensors", recipe=BY_ROWS, shard=(1, 2))
    for index, options in enumerate(steps):
        embedded.prepare(shard, shard := tmp_path / f"{index}.safetensors", **options)
    with refused("SHARDS_MISMATCH", "1/2"):
        embedded.convert(shard, recipe=BY_ROWS, shard=(0, 2))
    with restride.connect(store=tmp_path / "store", cache_dir=tmp_path / "cache") as store:
        store.publish("model", shard)
        with refused("SHARDS_MISMATCH", "1/2"):
            store.fetch("model", recipe=BY_ROWS, shard=(0, 2))


@pytest.mark.parametrize("format", ["safetensors", "bundle", "folder"])
@pytest.mark.parametrize("dtype", [None, "float16"])
def test_a_recipe_is_refused_on_its_own_output(embedded, tmp_path, format, dtype):
    embedded.prepare(MODEL, tmp_path / "once", recipe=TRANSPOSED, dtype=dtype, format=format)
    with refused("LAYOUT_MISMATCH", "fc.weight"):
        embedded.prepare(tmp_path / "once", tmp_path / "twice", recipe=TRANSPOSED, dtype=dtype)
    assert not (tmp_path / "twice").exists()


def test_the_stated_layout_outlives_a_cast_and_a_publish(tmp_path):
    with restride.connect(store=tmp_path / "store", cache_dir=tmp_path / "cache") as client:
        client.prepare(MODEL, tmp_path / "once", recipe=TRANSPOSED)
        client.prepare(tmp_path / "once", tmp_path / "cast", dtype="float16")
        client.publish("model", tmp_path / "cast")
        for call, source in (client.convert, tmp_path / "cast"), (client.fetch, "model"):
            with refused("LAYOUT_MISMATCH", "fc.weight"):
                call(source, recipe=TRANSPOSED)


PAIR = {"q": iota(4, 4), "k": iota(4, 4) + 16}
FUSE = {"match": ["q", "k"], "rename": "qk", "from": "OI", "join": "O"}


@pytest.mark.parametrize("dtype", [None, "float16"])
@pytest.mark.parametrize(
    "other",
    [
        {"match": ["k", "q"]},
        {"flip": ["I"]},
        {"order": {"O": [1, 0, 2, 3]}},
        {"from": "IO", "to": "OI"},
        {"from": "(HD)I", "sizes": {"H": 2}, "join": "D"},
    ],
    ids=str,
)
def test_reverse_refuses_a_recipe_that_gives_the_same_shapes_in_another_way(embedded, tmp_path, other, dtype):
    embedded.prepare(PAIR, tmp_path / "fused", recipe={"rule": [FUSE]}, dtype=dtype)
    with refused("TARGET_MISMATCH", "qk", "another recipe"):
        embedded.convert(tmp_path / "fused", recipe={"rule": [FUSE | other]}, reverse=True, like=PAIR)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "spelling",
    [
        {"from": "AB", "join": "A"},
        {"to": "OI", "shard": "O"},
        {"from": "(HD)I", "sizes": {"D": 2}, "join": "H"},
        {"order": {"I": [3, 2, 1, 0]}, "flip": ["I"]},
        {"dtype": "float64"},
    ],
    ids=str,
)
def test_reverse_takes_any_spelling_of_the_same_map(embedded, tmp_path, spelling):
    embedded.prepare(PAIR, tmp_path / "fused", recipe={"rule": [FUSE]}, dtype="float16")
    assert_same(embedded.convert(tmp_path / "fused", recipe={"rule": [FUSE | spelling]}, reverse=True, like=PAIR), PAIR)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "spelling", [{"from": "AB", "to": "BA"}, {"from": "IO", "to": "OI"}], ids=["other letters", "swapped letters"]
)
def test_reverse_takes_a_transposition_in_any_letters(embedded, tmp_path, spelling):
    embedded.prepare(MODEL, tmp_path / "flax", preset="flax")
    recipe = {"rule": [{"match": "*", **spelling}]}
    assert_same(embedded.convert(tmp_path / "flax", recipe=recipe, reverse=True, like=MODEL), MODEL)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("saver", ["safetensors", "torch", "prepare", "prepare with a cast"])
@pytest.mark.parametrize(
    ("original", "recipe"), [(MODEL, TRANSPOSED), (PAIR, {"rule": [FUSE | {"to": "IO"}]})], ids=["relaid", "joined"]
)
def test_reverse_takes_a_trained_model_that_was_saved_again(embedded, tmp_path, saver, original, recipe):
    embedded.prepare(original, tmp_path / "converted", recipe=recipe)
    trained, path = restride.load(tmp_path / "converted"), tmp_path / "trained.bin"
    for array in trained.values():
        array *= 2
    if saver == "safetensors":
        safetensors.numpy.save_file(trained, path)
    elif saver == "torch":
        torch.save({name: torch.tensor(array) for name, array in trained.items()}, path)
    else:
        embedded.prepare(trained, path, format="safetensors", dtype="float16" if "cast" in saver else None)
    expected = {name: array * 2 for name, array in original.items()}
    assert_same(embedded.convert(path, recipe=recipe, reverse=True, like=original), expected)


@pytest.mark.parametrize("recipe", [None, {"rule": [{"match": "lm_head.weight", "drop": True}]}])
@pytest.mark.parametrize("config", [{"tie_word_embeddings": True}, {"model_type": "gpt2"}])
def test_a_stored_copy_of_a_tied_embedding_follows_the_trained_one(embedded, config, recipe):
    table = np.arange(12, dtype=np.float32).reshape(4, 3)
    like = {"lm_head.weight": table.copy(), "model.embed_tokens.weight": table, "embed_positions.weight": -table}
    trained = {"model.embed_tokens.weight": table + 1, "embed_positions.weight": -table}
    back = embedded.convert(trained, recipe=recipe, reverse=True, like=like, config=config)
    assert_same(back, {"lm_head.weight": table + 1, **trained})


@pytest.mark.parametrize(("is_tied", "difference"), [(False, 0), (True, 1)])
def test_a_head_of_its_own_is_not_made_from_the_embedding(embedded, is_tied, difference):
    table = np.arange(12, dtype=np.float32).reshape(4, 3)
    like, config = {"wte.weight": table, "lm_head.weight": table + difference}, {"tie_word_embeddings": is_tied}
    with refused("TARGET_MISMATCH", "lm_head.weight"):
        embedded.convert({"wte.weight": table}, reverse=True, like=like, config=config)


@pytest.mark.parametrize("dtype", [None, "float32", "keep"])
def test_reverse_lists_a_narrowing_and_dtype_overrides_it(run_cli, tmp_path, dtype):
    trained, steps = np.float32([[1 + 2**-20, 2]]), np.arange(2)
    restride.prepare({"w": trained, "steps": steps}, tmp_path / "like", config={"dtype": "float32"}, dtype="float16")
    restride.prepare({"w": trained, "steps": steps}, tmp_path / "trained.safetensors")
    paths = tmp_path / "trained.safetensors", tmp_path / "back"
    result = run_cli(
        "prepare", *paths, "--reverse", "--like", tmp_path / "like", *(["--dtype", dtype] if dtype else [])
    )
    expected = trained if dtype else trained.astype(np.float16)
    assert_same(restride.load(tmp_path / "back"), {"w": expected, "steps": steps})
    assert json.loads((tmp_path / "back/config.json").read_text()) == {"dtype": expected.dtype.name}
    assert ("narrower dtype (w)" in result.stdout) == (dtype is None)
