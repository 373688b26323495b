"""An `order` of many indices costs in proportion to them, whatever else its rule does."""

import numpy as np
import pytest

import restride
from restride.mapping import boxes
from restride.recipes import arranging
from tests.refusals import refused


def shuffled(size):
    return np.random.default_rng(0).permutation(size).tolist()


@pytest.mark.parametrize("layout", ["VD", "DV"])
@pytest.mark.parametrize(("shard", "world"), [("V", 1), ("V", 2), ("D", 2), (None, 2)])
def test_reverse_of_a_cut_and_ordered_tensor_meets_few_pairs_of_boxes(monkeypatch, layout, shard, world):
    size, pairs, intersect = 400, [], boxes.intersect
    table = np.arange((size + 5) * 4, dtype=np.float32).reshape(-1, 4)
    model = {"w": table if layout == "VD" else table.T.copy(), "b": np.ones(2, np.float32)}
    rule = {"match": "w", "from": layout, "resize": {"V": size}, "order": {"V": shuffled(size)}}
    recipe = {"rule": [rule | ({"shard": shard} if shard else {}), {"match": "b", "from": "O", "shard": "O"}]}
    shards = [restride.convert(model, recipe=recipe, shard=(rank, world)) for rank in range(world)]
    trained = [{name: -tensor for name, tensor in own.items()} for own in shards]
    monkeypatch.setattr(boxes, "intersect", lambda *both: pairs.append(both) or intersect(*both))
    back = restride.convert(trained, recipe=recipe, reverse=True, like=model)["w"]
    np.testing.assert_array_equal(back if layout == "VD" else back.T, np.concatenate([-table[:size], table[size:]]))
    assert len(pairs) < 20 * size


@pytest.mark.parametrize("shape", [(3,), (3, 2)])
def test_a_letter_is_padded_and_ordered_before_it_is_unstacked(shape):
    table, order = np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape), [4, 0, 3, 2, 1]
    rule = {"match": "w", "rename": "w.{E}", "from": "EO"[: len(shape)], "resize": {"E": 5}, "unstack": "E"}
    recipe = {"rule": [rule | {"order": {"E": order}}]}
    rows = restride.convert({"w": table}, recipe=recipe)
    padded = np.concatenate([table, np.zeros((2, *shape[1:]), np.float32)])
    np.testing.assert_array_equal([rows[f"w.{index}"] for index in range(5)], padded[order])
    np.testing.assert_array_equal(restride.convert(rows, recipe=recipe, reverse=True, like={"w": table})["w"], table)


def test_too_many_pieces_are_refused_before_any_is_made(monkeypatch):
    monkeypatch.setattr(arranging, "parts_of", None)
    rule = {"match": "w", "rename": "w.{E}", "from": "EV", "unstack": "E", "order": {"V": shuffled(4000)}}
    with refused("LIMIT_EXCEEDED", "pieces"):
        restride.convert({"w": np.zeros((1000, 4000), np.uint8)}, recipe={"rule": [rule]}, dry_run=True)
