"""A manifest stores a tensor map, and everything that reads one accepts and refuses the same."""

import json

import numpy as np
import pytest
import safetensors.numpy
from google.protobuf import json_format

import restride
from restride.manifest import text as manifest_text
from restride.remote.protocol.operations import PACK
from restride.tensors import views
from restride.v1.pack_pb2 import Manifest, PackRequest
from tests.formats.models import assert_same, edit_manifest, iota
from tests.mapping.files import JOINED, K, Q, joining_map, write_map
from tests.refusals import refused


@pytest.mark.parametrize("format", ["bundle", "safetensors"])
def test_a_join_is_stored_as_version_2_and_restored(client, tmp_path, format):
    path = write_map(tmp_path / "p.safetensors", joining_map(), [Q, K], format)
    assert restride.verify(path).format_version == 2
    assert_same(restride.load(path), {"qk": JOINED})
    client.restore(path, tmp_path / "r.safetensors")
    assert_same(safetensors.numpy.load_file(tmp_path / "r.safetensors"), {"q": Q, "k": K})


def test_the_text_of_version_2_is_protobufs_own_json(tmp_path):
    manifest = restride.verify(write_map(tmp_path / "p.safetensors", joining_map(), [Q, K]))
    manifest.tensors[0].parts.add(constant=b"\xff\0", region=1)
    assert json_format.Parse(manifest_text.seal(manifest), Manifest()) == manifest
    assert manifest_text.from_text(manifest_text.seal(manifest)) == manifest


def pack_following(client, manifest, named):
    request = PackRequest(manifest=manifest)
    for name, array in named.items():
        views.describe(array, request.tensors.add(name=name).tensor)
    return client._session.invoke(PACK, request, list(named.values()))[1]


def test_pack_and_split_follow_a_manifest_of_version_2(client, tmp_path):
    manifest = restride.verify(write_map(tmp_path / "p.safetensors", joining_map(), [Q, K]))
    [bucket] = pack_following(client, manifest, {"q": Q, "k": K})
    assert bucket.tobytes() == JOINED.tobytes()
    assert_same(client.split(restride.Pack([bucket], manifest)), {"q": Q, "k": K})


FAULTS = {
    "overlap": lambda fields: fields["tensors"][1].update(offset_bytes=0),
    "unaligned": lambda fields: fields["tensors"][0].update(offset_bytes=1),
    "tie": lambda fields: fields["tensors"][0].update(tied_to="q"),
    "bucket dtype": lambda fields: fields["buckets"][0].update(dtype="DATA_TYPE_INT32"),
    "alignment": lambda fields: fields.update(alignment_bytes=48),
}
# Version 1 makes its map from each entry's source and transform. In version 2 they only inform, and the parts count.
FAULTS_OF_VERSION = {
    1: {
        "transform": lambda fields: fields["tensors"][0]["transform"].update(target_layout="OI"),
        "sizes": lambda fields: fields["tensors"][0]["transform"].update(sizes={"O": 3}),
        "source name": lambda fields: fields["tensors"][1].update(source_name="k"),
    },
    2: {
        "part": lambda fields: fields["tensors"][0]["parts"][0].update(region=1),
        "source shape": lambda fields: fields["sources"][0]["tensor"].update(shape=[1, 3]),
        "source name": lambda fields: fields["sources"][1].update(name="k"),
    },
}


def to_version_1(fields):
    fields["format_version"] = 1
    for key in ("sources", "regions", "overflow"):
        del fields[key]
    for entry in fields["tensors"]:
        for key in ("parts", "dtype", "layout"):
            del entry[key]


@pytest.mark.parametrize(
    ("version", "fault"), [(version, fault) for version, own in FAULTS_OF_VERSION.items() for fault in FAULTS | own]
)
def test_every_reader_refuses_the_same_manifests(embedded, tmp_path, version, fault):
    named, recipe = {"k": K, "q": Q}, {"rule": [{"match": "*", "from": "OI", "to": "IO"}]}
    np.savez(tmp_path / "m.npz", **named)
    manifest = embedded.prepare(tmp_path / "m.npz", path := tmp_path / "p.safetensors", recipe=recipe, format="bundle")
    buckets = pack_following(embedded, manifest, named)

    def change(alter):
        def edit(fields):
            alter(fields)
            manifest.Clear()
            fields.update(json.loads(manifest_text.seal(json_format.ParseDict(fields, manifest))))

        edit_manifest(path, edit)

    if version == 1:
        change(to_version_1)
        assert restride.verify(path).format_version == 2
    change((FAULTS | FAULTS_OF_VERSION[version])[fault])
    for read in (restride.verify, restride.load, lambda path: embedded.restore(path, tmp_path / "r.safetensors")):
        with refused("DAMAGED_MANIFEST"):
            read(path)
    with pytest.raises(restride.InputError):
        embedded.split(restride.Pack(buckets, manifest))
    with pytest.raises(restride.InputError):
        pack_following(embedded, manifest, named)


def test_pack_refuses_data_in_padding(client):
    recipe = {"rule": [{"match": "w", "from": "C4c", "to": "C", "sizes": {"C": 7}}]}
    values = iota(2, 4) + 1
    with refused("PADDING_HOLDS_DATA", "w: it has values beyond the stated sizes"):
        client.pack({"w": values}, recipe=recipe)
    values[1, 3] = 0
    assert_same(client.split(client.pack({"w": values}, recipe=recipe)), {"w": values})


def test_a_prepared_file_goes_to_another_target_in_one_pass(embedded, tmp_path, monkeypatch):
    from restride_server.service.engine import NativeEngine

    weight = iota(64, 32, 3, 3)
    np.save(tmp_path / "w.npy", weight)
    embedded.prepare(
        tmp_path / "w.npy",
        tmp_path / "a.safetensors",
        recipe={"rule": [{"match": "w", "from": "OIHW", "to": "OHWI8o"}]},
    )
    apply, moved_bytes = NativeEngine.apply, []

    def counting(*arguments):
        outputs = apply(*arguments)
        moved_bytes.extend(output.nbytes for output in outputs)
        return outputs

    monkeypatch.setattr(NativeEngine, "apply", counting)
    embedded.prepare(
        tmp_path / "a.safetensors",
        tmp_path / "b.safetensors",
        recipe={"rule": [{"match": "w", "from": "OHWI8o", "to": "HWIO"}]},
    )
    assert moved_bytes == [weight.nbytes]
    assert_same(restride.load(tmp_path / "b.safetensors"), {"w": weight.transpose(2, 3, 1, 0)})
