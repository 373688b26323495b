"""Pairs of names and tensors, as a source, as `into` and as `like`."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import restride
from tests.refusals import refused

torch = pytest.importorskip("torch")

VALUES = {"a": np.full(4, 1.0), "b": np.full(4, 2.0), "c": np.full(4, 1.0), "d": np.full(4, 1.0)}
TURN = {"rule": [{"match": "w", "from": "OI", "to": "IO"}]}


def tied_model():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    model[1].weight = model[0].weight
    return model


def one_buffer(wrap, view):
    buffer = wrap(np.empty(4))
    for name, values in VALUES.items():
        buffer[:] = wrap(values)
        yield name, view(buffer)


SOURCES = {
    "list": lambda: list(VALUES.items()),
    "items": VALUES.items,
    "zip": lambda: zip(VALUES, VALUES.values(), strict=True),
    "freed": lambda: ((name, torch.tensor(values)) for name, values in VALUES.items()),
    "buffer": lambda: one_buffer(np.asarray, lambda buffer: buffer),
    "views": lambda: one_buffer(torch.from_numpy, lambda buffer: buffer[:]),
    "labelled": lambda: one_buffer(np.asarray, restride.Tensor),
}


@pytest.mark.parametrize("pairs", SOURCES.values(), ids=SOURCES)
def test_pairs_keep_the_values_that_they_came_with_and_gain_no_ties(pairs, tmp_path):
    manifest = restride.prepare(pairs(), tmp_path / "out.safetensors")
    assert not any(entry.HasField("tied_to") for entry in manifest.tensors)
    with restride.connect(store=tmp_path / "store") as client:
        client.publish("m", pairs())
        for result in restride.convert(pairs()), load_file(tmp_path / "out.safetensors"), client.fetch("m"):
            np.testing.assert_equal({name: np.asarray(tensor) for name, tensor in result.items()}, VALUES)


def test_a_generator_of_lasting_tensors_keeps_their_ties_and_layouts():
    state = tied_model().state_dict()
    result = restride.convert(pair for pair in state.items())
    assert result["0.weight"] is result["1.weight"] and torch.equal(result["1.bias"], state["1.bias"])
    turned = restride.convert({"w": np.eye(2)}, recipe=TURN)
    with refused("LAYOUT_MISMATCH"):
        restride.convert((pair for pair in turned.items()), recipe=TURN)


def test_named_parameters_serve_as_source_into_and_like():
    source, target = tied_model(), tied_model()
    restride.convert(source.named_parameters(), into=target.named_parameters(), like=target.named_parameters())
    assert all(map(torch.equal, source.parameters(), target.parameters()))
    result = restride.convert({"a": VALUES["a"]}, recipe={"from_like": ["b", "c", "d"]}, like=SOURCES["buffer"]())
    np.testing.assert_equal(result, VALUES)


def test_in_reverse_pairs_are_one_shard_and_other_lists_are_shards():
    whole, recipe = np.arange(8.0).reshape(4, 2), {"rule": [{"match": "w", "from": "OI", "shard": "O"}]}
    for source in [("w", whole)], [[("w", whole[:2])], iter([("w", whole[2:])])]:
        restride.convert(source, recipe=recipe, reverse=True, into=iter([("w", back := np.zeros((4, 2)))]))
        np.testing.assert_equal(back, whole)
    assert list(restride.convert([(whole, whole + 1), [whole + 2]])) == ["0.0", "0.1", "1.0"]


def test_bad_pairs_are_refused():
    with refused("DUPLICATE_NAME", "named a"):
        restride.convert(iter([("a", np.ones(1)), ("a", np.ones(1))]))
    with refused("INVALID_ARGUMENT", "named_parameters"):
        restride.convert(tied_model().parameters())


def test_an_iterator_that_is_used_up_is_no_empty_model(embedded, tmp_path):
    pairs = tied_model().named_parameters()
    embedded.convert(pairs, dry_run=True)
    with refused("INVALID_ARGUMENT", "only once"):
        embedded.prepare(pairs, tmp_path / "m.safetensors")


def test_a_path_that_can_be_iterated_is_a_path(embedded, tmp_path):
    class Iterable:
        def __fspath__(self):
            return str(tmp_path / "m.safetensors")

        def __iter__(self):
            yield self.__fspath__()

    embedded.prepare(VALUES, tmp_path / "m.safetensors")
    assert embedded.convert(Iterable()).keys() == VALUES.keys()
