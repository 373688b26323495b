import base64
import json
import random
import zlib

import numpy as np
import pytest
import safetensors.numpy
import xxhash
from google.protobuf import json_format

import restride
from restride import limits
from restride.api.load import verify
from restride.formats.safetensors.prepared import open_prepared
from restride.manifest import text as manifest_text
from restride.manifest.entries import FORMAT_VERSION
from restride.v1.pack_pb2 import Manifest
from tests.formats.models import assert_same, edit_manifest, flip_bit, iota, read_raw, small_model, write_raw


@pytest.fixture(params=["bundle", "safetensors"])
def prepared(request, embedded, tmp_path):
    safetensors.numpy.save_file(small_model(), tmp_path / "source", metadata={"format": "pt"})
    embedded.prepare(
        tmp_path / "source", tmp_path / "p.safetensors", preset="flax", device="cuda:1", format=request.param
    )
    return tmp_path / "p.safetensors"


def test_a_bundle_can_be_read_with_the_safetensors_library_and_protobuf_alone(embedded, tmp_path):
    safetensors.numpy.save_file(small_model(), tmp_path / "source")
    returned = embedded.prepare(
        tmp_path / "source", tmp_path / "p.safetensors", preset="channels-last", device="cuda:1", format="bundle"
    )
    with safetensors.safe_open(tmp_path / "p.safetensors", "numpy") as file:
        manifest = json_format.Parse(file.metadata()["restride"], Manifest())
        buckets = [file.get_tensor(f"bucket.{index}") for index in range(len(file.keys()))]
    assert manifest == returned
    assert manifest.device_option == b"\x08\x01\x10\x01"
    expected = small_model() | {"conv.weight": iota(4, 3, 2, 5).transpose(0, 2, 3, 1)}
    for entry in manifest.tensors:
        stored = buckets[entry.bucket][entry.offset_bytes :][: entry.size_bytes].tobytes()
        assert stored == expected[entry.name].tobytes()
        assert entry.digest == xxhash.xxh3_64_hexdigest(stored)


def test_a_flipped_bit_anywhere_is_noticed(embedded, prepared, tmp_path):
    size, data_bytes = prepared.stat().st_size, len(read_raw(prepared)[1])
    generator = random.Random(0)
    header_positions = generator.sample(range(size - data_bytes), 200)
    for position in [*range(8), *header_positions, *range(size - data_bytes - 64, size, 3)]:
        mask = 1 << generator.randrange(8)
        flip_bit(prepared, position, mask)
        with pytest.raises(restride.Error):
            verify(prepared)
        if position % 8 == 0:
            with pytest.raises(restride.Error):
                embedded.restore(prepared, tmp_path / "r.safetensors")
        flip_bit(prepared, position, mask)
    verify(prepared)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["p.safetensors", "source"]


def test_every_damaged_tensor_is_named(prepared):
    for values in (iota(6, 4).T, iota(4, 3, 2, 5).transpose(2, 3, 1, 0)):
        flip_bit(prepared, prepared.read_bytes().index(values.tobytes()))
    with pytest.raises(restride.Error, match=r"conv\.weight is damaged.*Also damaged: fc\.weight\.$") as caught:
        verify(prepared)
    assert caught.value.reason == "DAMAGED_TENSOR"


def test_padding_must_be_zero(embedded, tmp_path):
    np.save(tmp_path / "w.npy", iota(3))
    embedded.prepare(tmp_path / "w.npy", tmp_path / "p.safetensors", format="bundle")
    flip_bit(tmp_path / "p.safetensors", -1)
    with pytest.raises(restride.Error) as caught:
        verify(tmp_path / "p.safetensors")
    assert caught.value.reason == "DAMAGED_PADDING"


def test_unknown_fields_are_ignored(embedded, prepared, tmp_path):
    def add_fields(manifest):
        for message in (manifest, manifest["file"], manifest["tensors"][0], manifest["tensors"][1]["source"]):
            message["from_the_future"] = {"a": [1]}

    edit_manifest(prepared, add_fields)
    embedded.restore(prepared, tmp_path / "r.safetensors")
    assert (tmp_path / "r.safetensors").read_bytes() == (tmp_path / "source").read_bytes()


@pytest.mark.parametrize("read", [verify, restride.load])
@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda manifest: manifest.update(format_version=FORMAT_VERSION + 1, tensors=7), "NEWER_FORMAT"),
        (lambda manifest: manifest["tensors"].pop(), "DAMAGED_MANIFEST"),
        (lambda manifest: [entry.get("shape", []).reverse() for entry in manifest["tensors"]], "DAMAGED_MANIFEST"),
        (lambda manifest: manifest.update(tensors=[[]]), "DAMAGED_MANIFEST"),
    ],
)
def test_a_newer_or_altered_manifest_is_refused(prepared, read, edit, reason):
    edit_manifest(prepared, edit)
    with pytest.raises(restride.Error) as caught:
        read(prepared)
    assert caught.value.reason == reason


@pytest.mark.parametrize("fault", [{"offset_bytes": 1 << 20}, {"bucket": -1}, {"size_bytes": 1}, {"tied_to": "none"}])
def test_a_manifest_that_contradicts_itself_is_refused_even_with_a_right_digest(prepared, fault):
    def edit(fields):
        fields["tensors"][0].update(fault)
        fields.update(json.loads(manifest_text.seal(json_format.ParseDict(fields, Manifest()))))

    edit_manifest(prepared, edit)
    with pytest.raises(restride.Error, match="contradicts") as caught:
        restride.load(prepared)
    assert (caught.value.reason, caught.value.status) == ("DAMAGED_MANIFEST", "DATA_LOSS")


def test_a_plain_file_cannot_be_verified(prepared, tmp_path):
    with pytest.raises(restride.Error) as caught:
        verify(tmp_path / "source")
    assert caught.value.reason == "NOT_PREPARED"


@pytest.mark.parametrize("read", [verify, restride.load])
def test_a_gguf_file_is_refused_with_the_calls_that_take_it(tmp_path, read):
    (tmp_path / "m.gguf").write_bytes(b"GGUF" + (3).to_bytes(4, "little") + bytes(16))
    with pytest.raises(restride.Error, match=r"m\.gguf.* it is a GGUF file.* convert or prepare"):
        read(tmp_path / "m.gguf")


def test_a_manifest_too_long_for_a_header_is_compressed(embedded, tmp_path, monkeypatch):
    model = {f"layers.{index}.fc.weight": iota(2, 3) + index for index in range(500)}
    safetensors.numpy.save_file(model, tmp_path / "source")
    recipe = {"rule": [{"match": "*", "from": "OI", "to": "IO"}]}
    monkeypatch.setattr(limits, "HEADER_BYTES", limits.HEADER_BYTES._replace(most=80_000))
    embedded.prepare(tmp_path / "source", tmp_path / "p.safetensors", recipe=recipe, format="bundle")
    embedded.restore(tmp_path / "p.safetensors", tmp_path / "r.safetensors")
    assert (
        "compressed_manifest" in json.loads(read_raw(tmp_path / "p.safetensors")[0]["__metadata__"]["restride"])["file"]
    )
    assert_same(restride.load(tmp_path / "p.safetensors"), {name: array.T for name, array in model.items()})
    assert (tmp_path / "r.safetensors").read_bytes() == (tmp_path / "source").read_bytes()


def test_an_alignment_that_no_header_can_reach_is_refused(embedded, tmp_path):
    np.save(tmp_path / "w.npy", iota(3))
    with pytest.raises(restride.Error, match="safetensors allows") as caught:
        embedded.prepare(tmp_path / "w.npy", tmp_path / "p.safetensors", alignment=1 << 27)
    assert caught.value.reason == "LIMIT_EXCEEDED"


def test_a_file_that_the_safetensors_library_saved_again_is_still_whole(embedded, prepared, tmp_path):
    metadata = read_raw(prepared)[0]["__metadata__"]
    safetensors.numpy.save_file(safetensors.numpy.load_file(prepared), tmp_path / "again", metadata)
    assert_same(restride.load(tmp_path / "again"), restride.load(prepared))
    embedded.restore(tmp_path / "again", tmp_path / "r.safetensors")
    assert (tmp_path / "r.safetensors").read_bytes() == (tmp_path / "source").read_bytes()


def test_a_field_that_a_later_writer_covers_with_the_digest_is_ignored(prepared):
    expected = restride.load(prepared)
    header, data = read_raw(prepared)
    fields = json.loads(header["__metadata__"]["restride"])
    fields["file"].update(digest="0" * 16, later=1)
    fields["file"]["digest"] = xxhash.xxh3_64_hexdigest(json.dumps(fields).encode())
    header["__metadata__"]["restride"] = json.dumps(fields)
    assert_same(restride.load(write_raw(prepared.with_name("later"), header, data)), expected)


def test_a_manifest_in_protobufs_own_spelling_is_the_same_manifest(prepared):
    expected = verify(prepared)

    def respell(fields):
        fields.clear()
        fields.update(json_format.MessageToDict(expected))

    edit_manifest(prepared, respell)
    assert verify(prepared) == expected


def test_a_small_compressed_manifest_cannot_stand_for_millions_of_entries(tmp_path):
    packed = zlib.compress(Manifest(tensors=[{}]).SerializeToString() * 2_000_000)
    manifest = {"format_version": 1, "file": {"compressed_manifest": base64.b64encode(packed).decode()}}
    write_raw(tmp_path / "p.safetensors", {"__metadata__": {"restride": json.dumps(manifest)}})
    with pytest.raises(restride.Error, match="does not end within") as caught:
        restride.load(tmp_path / "p.safetensors")
    assert caught.value.reason == "DAMAGED_MANIFEST"


def test_a_manifest_that_compresses_very_well_is_still_read(embedded, tmp_path, monkeypatch):
    np.save(tmp_path / "w.npy", iota(3))
    (tmp_path / "config.json").write_text("{}" + " " * 200_000)
    monkeypatch.setattr(limits, "HEADER_BYTES", limits.HEADER_BYTES._replace(most=200_100))
    embedded.prepare(tmp_path / "w.npy", tmp_path / "p.safetensors", format="bundle")
    assert "compressed_manifest" in read_raw(tmp_path / "p.safetensors")[0]["__metadata__"]["restride"]
    assert_same(restride.load(tmp_path / "p.safetensors"), {"w": iota(3)})


@pytest.mark.parametrize("field", ["device_option", "graph"])
def test_bytes_that_another_writer_sealed_must_still_parse(embedded, prepared, tmp_path, field):
    manifest, (header, data) = open_prepared(prepared).manifest, read_raw(prepared)
    setattr(manifest.file if field == "graph" else manifest, field, b"\xff")
    header["__metadata__"]["restride"] = manifest_text.seal(manifest)
    with pytest.raises(restride.Error, match=f"q: the manifest is damaged: its {field} does not parse"):
        embedded.restore(write_raw(tmp_path / "q", header, data), tmp_path / "r.safetensors")
