"""What an entry says of its origin, for readers that don't follow its parts."""

import pytest

import restride
from restride.v1.tensor_pb2 import DataType
from tests.formats.models import iota

MODEL = {"w": iota(4, 6), "v": iota(2, 6)}
RELAID = {"match": "w", "from": "OI", "to": "IO"}


@pytest.fixture(params=["planned", "stored"])
def entries(request, embedded, tmp_path):
    def by_name(rule, model=MODEL, **options):
        is_planned = request.param == "planned"
        manifest = embedded.prepare(model, tmp_path / "m.st", recipe={"rule": [rule]}, dry_run=is_planned, **options)
        manifest = manifest if is_planned else restride.verify(tmp_path / "m.st")
        assert manifest.format_version == 2
        return {entry.name: entry for entry in manifest.tensors}

    return by_name


@pytest.mark.parametrize(
    ("keys", "options", "names"),
    [
        ({}, {}, ["w"]),
        ({"rename": "kernel"}, {}, ["kernel"]),
        ({"dtype": "float16"}, {}, ["w"]),
        ({"shard": "O"}, {"shard": (1, 2)}, ["w"]),
        ({"resize": {"O": 8}}, {}, ["w"]),
        ({"split": "O", "rename": ["a", "b"]}, {}, ["a", "b"]),
    ],
    ids=str,
)
def test_an_entry_that_one_source_makes_describes_it(entries, keys, options, names):
    found = entries(RELAID | keys, **options)
    for entry in map(found.get, names):
        assert (entry.source.dtype, entry.source.shape) == (DataType.DATA_TYPE_FLOAT32, [4, 6])
        assert (entry.HasField("source_name"), entry.source_name) == ((False, "") if entry.name == "w" else (True, "w"))
        assert (entry.transform.source_layout, entry.transform.target_layout, entry.layout) == ("OI", "IO", "IO")
    assert found["v"].source.shape == [2, 6]
    assert not found["v"].HasField("transform") and not found["v"].HasField("source_name")


def test_an_entry_of_several_sources_names_none_of_them(entries):
    entry = entries(RELAID | {"match": ["w", "v"], "rename": "wv", "join": "O"})["wv"]
    assert not entry.HasField("source") and not entry.HasField("source_name")
    assert (entry.shape, entry.layout) == ([6, 6], "IO")


def test_an_entry_whose_axes_keep_their_order_has_no_transform(entries):
    entry = entries({"match": "w", "from": "OI", "shard": "O"}, shard=(0, 2))["w"]
    assert (entry.shape, entry.source.shape, entry.HasField("transform")) == ([2, 6], [4, 6], False)


def test_an_entry_is_tied_only_if_it_shares_the_others_bytes(entries):
    found = entries(RELAID, dict.fromkeys(["embed", "head", "w"], MODEL["w"]))
    assert {name: entry.tied_to for name, entry in found.items()} == {"embed": "", "head": "embed", "w": ""}
