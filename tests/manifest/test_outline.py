"""A model of repeated layers is loaded from the outline of its manifest, with the same results and refusals."""

import gc
import json
import random

import numpy as np
import pytest
import safetensors.numpy

import restride
from fuzz.manifests import read_changed_header, read_changed_manifest
from restride.api import load
from restride.formats.safetensors import prepared
from tests.formats.models import read_raw
from tests.refusals import refused

TRANSPOSE = {"rule": [{"match": "*.weight", "from": "OI", "to": "IO"}]}


def layers():
    generator = np.random.default_rng(0)
    shapes = {"fc.weight": (6, 4), "fc.bias": (6,), "steps": ()}
    model = {
        f"layers.{at}.{name}": generator.random(shape, np.float32) for at in range(12) for name, shape in shapes.items()
    }
    return model | {"mask": np.arange(5, dtype=np.uint8), "head.weight": model["layers.7.fc.weight"]}


@pytest.mark.parametrize("read", [read_changed_header, read_changed_manifest])
def test_a_shortcut_accepts_only_what_the_full_reader_does(read):
    generator = random.Random(0)
    accepted = sum(read(generator.randrange) for _ in range(1000))
    assert 300 < accepted < 700


@pytest.mark.parametrize(
    ("name", "options"),
    [("p.safetensors", {}), ("p.safetensors", {"max_bucket_size": 1000}), ("folder", {"max_file_size": 500})],
)
def test_repeated_layers_load_without_their_whole_manifest(embedded, tmp_path, monkeypatch, name, options):
    model = layers()
    embedded.prepare(model, tmp_path / name, recipe=TRANSPOSE, **options)
    with monkeypatch.context() as patch:
        patch.delattr(prepared, "checked_map")
        patch.delattr(load, "from_text")
        loaded = restride.load(tmp_path / name)
    assert gc.isenabled()
    assert list(loaded) == list(model)
    for key, array in model.items():
        np.testing.assert_array_equal(loaded[key], array.T, strict=True)
    assert loaded["head.weight"] is loaded["layers.7.fc.weight"]
    with pytest.raises(restride.Error, match="its layout is IO"):
        embedded.convert({"late.weight": loaded["layers.11.fc.weight"]}, recipe=TRANSPOSE)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'"layers.9.fc.bias":{"dtype":"F32"', b'"layers.9.fc.bias":{"dtype":"I32"'),
        (b'"layers.9.fc.bias":{', b'"layers.9.fc.bian":{'),
        (b'"name\\":\\"layers.9.fc.bias', b'"name\\":\\"layers.9.fc.bian'),
        (b'"format":"pt"', b'"format":"tf"'),
    ],
)
def test_damage_to_a_late_layer_is_refused_as_verify_refuses_it(embedded, tmp_path, old, new):
    safetensors.numpy.save_file(layers(), tmp_path / "source.safetensors")
    embedded.prepare(tmp_path / "source.safetensors", path := tmp_path / "p.safetensors")
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    with pytest.raises(restride.Error) as expected:
        restride.verify(path)
    with pytest.raises(restride.Error) as found:
        restride.load(path)
    assert (found.value.reason, found.value.message) == (expected.value.reason, expected.value.message)


@pytest.mark.parametrize("read", [restride.load, restride.verify])
@pytest.mark.parametrize("lists_buckets", [True, False])
def test_an_index_with_the_manifest_of_a_bundle_is_refused(embedded, tmp_path, read, lists_buckets):
    embedded.prepare(layers(), tmp_path / "bundle.safetensors", format="bundle")
    header, _ = read_raw(tmp_path / "bundle.safetensors")
    metadata = header.pop("__metadata__")
    safetensors.numpy.save_file(layers(), tmp_path / "plain.safetensors", {"format": "pt"})
    homes = (
        dict.fromkeys(header, "bundle.safetensors") if lists_buckets else dict.fromkeys(layers(), "plain.safetensors")
    )
    (index := tmp_path / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": homes, "metadata": metadata})
    )
    with refused("DAMAGED_MANIFEST", "no valid format"):
        read(index)
