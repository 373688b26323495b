"""Reads what Restride has published by the rules of docs/store-format.md alone."""

import gzip
import json
import math

import ml_dtypes  # noqa: F401  It gives NumPy the name bfloat16.
import numpy as np
import pytest
import xxhash
from safetensors import deserialize

import restride
from tests.values.test_differences import as_specified


def record_of(store, name, version):
    if isinstance(version, str):
        version = json.loads((store / f"tags/{name}/{version}.json").read_text())["version"]
    record = json.loads((store / f"versions/{name}/{version:012}.json").read_text())
    digest = record.pop("digest")
    assert xxhash.xxh3_64_hexdigest(json.dumps(record, sort_keys=True, separators=(",", ":")).encode()) == digest
    assert record["format_version"] == 2
    return record


def index_of(objects, record):
    stored = (objects / f"{record['upload_id']}-index.json.gz").read_bytes()
    text = gzip.decompress(stored)
    assert (xxhash.xxh3_64_hexdigest(stored), len(text)) == (record["index_digest"], record["index_bytes"])
    return json.loads(text)


def bytes_at(objects, place):
    return (objects / place["object"]).read_bytes()[place["offset_bytes"] :][: place["size_bytes"]]


def differences_in(objects, generation):
    found = {}
    for object_name, size_bytes in generation["differences"].items():
        data, offset = (objects / object_name).read_bytes(), 0
        end = size_bytes - 8 - int.from_bytes(data[size_bytes - 8 :], "little")
        for name, start, length in json.loads(gzip.decompress(data[end:-8])):
            found[name, tuple(start)], offset = data[offset : offset + length], offset + length
        assert offset == end
    return found


def piece_of(objects, index, entry, piece):
    data, name = bytes_at(objects, piece), entry["name"]
    ranges = ",".join(f"{at}:{at + size}" for at, size in zip(piece["start"], piece["shape"], strict=True))
    label = name if piece["shape"] == entry.get("shape", []) else f"{name}[{ranges}]"
    assert dict(deserialize((objects / piece["object"]).read_bytes()))[label]["data"] == data
    for generation in index["history"]:
        if piece["stored"] < generation["number"] <= piece["changed"]:
            difference = differences_in(objects, generation).get((name, tuple(piece["start"])))
            data = data if difference is None else as_specified(data, difference)
    assert xxhash.xxh3_128_hexdigest(data) == piece["digest"]
    return data


def read(store, name, version):
    """The record, the index, the manifest and the tensors."""
    objects = store / "bundles" / name
    index = index_of(objects, record := record_of(store, name, version))
    manifest, tensors = json.loads(json.loads(index["header"])["__metadata__"]["restride"]), {}
    for entry in manifest["tensors"]:
        dtype = np.dtype(entry["dtype"].removeprefix("DATA_TYPE_").lower())
        tensor = tensors[entry["tied_to"]] if "tied_to" in entry else np.empty(entry.get("shape", ()), dtype)
        for piece in index["tensors"].get(entry["name"], ()):
            place = tuple(slice(at, at + size) for at, size in zip(piece["start"], piece["shape"], strict=True))
            tensor[place] = np.frombuffer(piece_of(objects, index, entry, piece), dtype).reshape(piece["shape"])
        tensors[entry["name"]] = tensor
    assert manifest["file"]["digest"] == record["bundle_digest"] == index["history"][-1]["bundle_digest"]
    assert sum(piece["size_bytes"] for own in index["tensors"].values() for piece in own) == record["size_bytes"]
    return record, index, manifest, tensors


def described(tensors):
    return {name: (tensor.dtype, tensor.shape, tensor.tobytes()) for name, tensor in tensors.items()}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A store whose first version is deleted, and what each version held."""
    folder, random, states = tmp_path_factory.mktemp("format"), np.random.default_rng(0), {}
    shapes = {"embed": (700, 1000), "sometimes": (50, 60), "frozen": (50, 60), "dense": (40,), "empty": (0, 3)}
    model = {name: random.normal(size=shape).astype("bfloat16") for name, shape in shapes.items()}
    model |= {"head": model["embed"], "count": np.array(0)}
    (folder / "config.json").write_text('{"model_type": "made-up"}')
    (folder / "vocab.txt").write_text("a b c")
    client = restride.connect(store=folder / "store", cache_dir=tmp_path_factory.mktemp("cache"))
    with client.publisher("policy", config=folder, keep=3) as publisher:
        for step in range(1, 5):
            for name in ("embed", "sometimes")[: 1 + (step % 2 == 0)]:
                bits = model[name].reshape(-1).view(np.uint16)
                bits[random.integers(0, bits.size, math.isqrt(bits.size))] += np.uint16(step * 50)
            model["dense"][:], model["count"][()] = random.normal(size=40), step
            states[publisher.publish(model, step=step, metadata={"é": step}).result()] = described(model)
    client.tag("policy", "prod", 3)
    return folder / "store", states


@pytest.mark.parametrize(("version", "number"), [(2, 2), ("prod", 3), (4, 4)])
def test_a_version_with_differences_is_read_as_specified(published, version, number):
    store, states = published
    record, index, manifest, tensors = read(store, "policy", version)
    assert described(tensors) == states[number]
    assert [(piece["stored"], piece["changed"]) for piece in index["tensors"]["embed"]] == [(1, number)]
    assert (record["step"], json.loads(record["metadata_json"])) == (number, {"é": number})
    assert json.loads(manifest["file"]["config_json"])["model_type"] == "made-up"
    assert bytes_at(store / "bundles/policy", index["files"]["vocab.txt"]) == b"a b c"


def test_a_deleted_version_leaves_a_tombstone_and_no_marker(published):
    tombstone = (published[0] / "versions/policy/000000000001.json").read_bytes()
    assert len(tombstone) == 47 and json.loads(tombstone).keys() == {"deleted"}
    assert not list(published[0].glob("markers/*/*"))
