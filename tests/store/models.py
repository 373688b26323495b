"""Small models for the store's tests, and what tells whether a fetched one is whole."""

import numpy as np

import restride
from restride_server.store.objects import open_objects

SHARDED = {"rule": [{"match": "*.weight", "from": "OI", "to": "IO", "shard": "O"}]}


def layers(seed=0, count=3, width=64):
    random = np.random.default_rng(seed)
    model = {"steps": np.array(seed), "empty": np.zeros((0, 3), np.float32)}
    for index in range(count):
        model[f"layers.{index}.weight"] = random.standard_normal((width, width // 2), np.float32)
        model[f"layers.{index}.bias"] = random.standard_normal(width).astype(np.float16)
    return model


def filled(value, mebibytes=1, count=4):
    """Every element is `value`, so a mix of two versions shows."""
    return {f"part.{index}": np.full((mebibytes << 18) // count, value, np.float32) for index in range(count)}


def value_of(weights):
    [value] = {float(each) for tensor in weights.values() for each in (tensor.min(), tensor.max())}
    return value


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name, value in expected.items():
        own, value = (each.array if isinstance(each, restride.Tensor) else each for each in (found[name], value))
        assert (own.dtype, own.shape) == (value.dtype, value.shape), name
        assert own.tobytes() == value.tobytes(), name


def keys_of(location, prefix="bundles"):
    return sorted(listed.key for listed in open_objects(location).list(prefix))


def uploads_of(location):
    """How many attempts to publish have objects in the store."""
    return len({key.rpartition("/")[2][:32] for key in keys_of(location)})


def stored_bytes(location):
    return sum(listed.size_bytes for listed in open_objects(location).list("bundles"))
