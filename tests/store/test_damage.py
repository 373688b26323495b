"""Damage in the store or the cache is found by its digests, and never served."""

import os
import random
from contextlib import ExitStack
from functools import partial

import pytest

import restride
from fuzz.store import publish_changed_items, use_changed_store
from restride_server.store import retention
from restride_server.store.models import ModelStore
from restride_server.store.objects import open_objects
from restride_server.store.records import record_key
from tests.refusals import failed
from tests.servers import start_server
from tests.store.models import filled, keys_of, uploads_of, value_of


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


DAMAGE = {
    "tensor": lambda data: flipped(data, len(data) - 5),
    "manifest": lambda data: data.replace(b"part.2", b"part.7"),
    "length": lambda data: flipped(data, 6),
    "cut": lambda data: data[:-4096],
    "empty": lambda data: b"",
}


def damage_in_place(path, damage):
    """As a disk does it: with no new inode, and no new time."""
    status, data = path.stat(), damage(path.read_bytes())
    path.chmod(0o644)
    with path.open("r+b") as file:
        file.write(data)
        file.truncate()
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("suffix", ["-0.safetensors", "-index.json.gz"])
@pytest.mark.parametrize("kind", ["tensor", "cut", "empty", "missing", "another model"])
def test_a_damaged_object_is_refused_and_can_be_deleted(kind, suffix, location, tmp_path):
    objects, trainer = open_objects(location), restride.connect(store=location)
    trainer.publish("other", filled(2))
    trainer.publish("policy", filled(1))
    other, key = (key for key in keys_of(location) if key.endswith(suffix))
    if kind == "missing":
        objects.delete(key)
    else:
        objects.replace(key, DAMAGE[kind](objects.read(key)) if kind in DAMAGE else objects.read(other))
    client = restride.connect(store=location, cache_dir=tmp_path / "cache")
    for dtype in None, "float16":
        with pytest.raises(restride.Error, match="policy@1 is damaged in the store") as caught:
            client.fetch("policy", dtype=dtype)
        assert caught.value.reason.startswith("DAMAGED_") and caught.value.status == "DATA_LOSS"
    assert not list(tmp_path.glob("cache/*"))
    assert client.delete("policy") == [1] and uploads_of(location) == 1


def test_a_damaged_tokenizer_is_refused(location, embedded, tmp_path):
    embedded.prepare(filled(1), tmp_path / "source", format="folder")
    (tmp_path / "source/vocab.txt").write_text("one two")
    objects, client = open_objects(location), restride.connect(store=location)
    client.publish("policy", tmp_path / "source")
    [key] = (key for key in keys_of(location) if key.endswith(".file"))
    objects.replace(key, objects.read(key).replace(b"two", b"too"))
    with failed("DAMAGED_STORE", key):
        client.pull("policy", tmp_path / "out", format="folder")


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_cache_file_from_an_earlier_run_is_built_again(kind, location, tmp_path):
    def fetched():
        client = restride.connect(store=location, cache_dir=tmp_path / "cache")
        return [value_of(client.fetch("policy", dtype=dtype)) for dtype in ("float16", None)]

    restride.connect(store=location).publish("policy", filled(1))
    assert fetched() == [1, 1]
    files = list((tmp_path / "cache").iterdir())
    for path in files:
        damage_in_place(path, DAMAGE[kind])
    assert len(files) == 2 and fetched() == [1, 1]
    for path in files:
        restride.verify(path)


def test_a_copy_that_decays_after_it_was_checked_is_downloaded_again(s3, tmp_path):
    client = restride.connect(store=s3.new_store(), cache_dir=tmp_path)
    client.publish("policy", filled(1))
    damage_in_place(*tmp_path.glob("*.copy"), DAMAGE["tensor"])
    assert value_of(client.fetch("policy", dtype="float16")) == 1


@pytest.mark.parametrize("transport", ["embedded", "mapped", "streamed"])
def test_a_form_that_decays_after_it_was_checked_is_built_again(transport, tmp_path):
    with ExitStack() as stack:
        if transport == "embedded":
            client = restride.connect(store=tmp_path / "store", cache_dir=tmp_path / "cache")
        else:
            server = stack.enter_context(start_server("--store", tmp_path / "store", "--cache-dir", tmp_path / "cache"))
            client = stack.enter_context(restride.connect(server.address, shared_memory=transport == "mapped"))
        client.publish("policy", filled(1))

        def pulled(dtype):
            client.pull("policy", tmp_path / "pulled.safetensors", dtype=dtype)
            return restride.load(tmp_path / "pulled.safetensors")

        def written(dtype, have=None):
            into = {name: tensor.astype(dtype or "float32") for name, tensor in filled(0).items()}
            return client.fetch("policy", dtype=dtype, into=into, have=have)

        for read in (lambda dtype: client.fetch("policy", dtype=dtype)), pulled, written, partial(written, have=1):
            for dtype in "float16", None:
                for path in (tmp_path / "cache").glob("*.safetensors"):
                    path.unlink()
                read(dtype)
                [form] = (tmp_path / "cache").glob("*.safetensors")
                damage_in_place(form, DAMAGE["tensor"])
                assert value_of(read(dtype)) == 1
                restride.verify(form)


def test_an_emptied_record_is_damage_and_not_a_deletion(location):
    with restride.connect(store=location) as client:
        assert [client.publish("policy", filled(value)) for value in (1, 2)] == [1, client.fetch("policy").version]
        open_objects(location).replace(record_key("policy", 2), b"")
        for reader in client, restride.connect(store=location):
            with failed("DAMAGED_STORE", "policy@2"):
                reader.fetch("policy")
        assert client.delete("policy", 2) == [2]
        assert value_of(client.fetch("policy")) == 1


def test_a_cached_file_that_is_sound_but_anothers_is_not_served(tmp_path):
    def connect():
        return restride.connect(store=tmp_path / "store", cache_dir=tmp_path / "cache")

    client = connect()
    for value in 1, 2:
        client.publish("policy", filled(value))
        client.fetch("policy"), client.fetch("policy", dtype="float16")
    copies = set((tmp_path / "cache").glob("*-published.safetensors"))
    for first, second in copies, set((tmp_path / "cache").iterdir()) - copies:
        first.rename(tmp_path / "aside"), second.rename(first), (tmp_path / "aside").rename(second)
    for version in 1, 2:
        assert value_of(connect().fetch("policy", version)) == version
        assert value_of(connect().fetch("policy", version, dtype="float16")) == version
        assert value_of(client.fetch("policy", version, dtype="float16")) == version


def test_another_form_of_the_same_version_is_not_served_in_a_forms_place(tmp_path):
    def fetched(dtype):
        return restride.connect(store=tmp_path / "store", cache_dir=cache).fetch("policy", dtype=dtype)["part.0"].dtype

    restride.connect(store=tmp_path / "store").publish("policy", filled(1))
    cache = tmp_path / "cache"
    fetched("float16")
    [form] = cache.glob("*.safetensors")
    for dtype in "float64", None:
        before = set(cache.iterdir())
        fetched(dtype)
        [other] = set(cache.iterdir()) - before
        other.replace(form)
        assert fetched("float16") == "float16"


@pytest.mark.parametrize("size_bytes", [15, 40, 47, 64])
@pytest.mark.parametrize("number", [1, 2])
def test_a_record_cut_to_the_size_of_a_tombstone_is_damage_and_keeps_its_bundle(
    number, size_bytes, location, monkeypatch
):
    objects, client = open_objects(location), restride.connect(store=location)
    assert [client.publish("policy", filled(value)) for value in (1, 2)] == [1, client.fetch("policy").version]
    objects.replace(key := record_key("policy", number), objects.read(key)[:size_bytes])
    for reader in client, restride.connect(store=location):
        with failed("DAMAGED_STORE", f"policy@{number}"):
            reader.fetch("policy", None if number == 2 else number)
    if (number, size_bytes) != (1, 47):
        assert client.list_models() == {"policy": [1, 2]}
    with monkeypatch.context() as patch:
        patch.setattr(retention, "GARBAGE_SECONDS", -60)
        assert ModelStore(location).tidy() == 0 and uploads_of(location) == 2
    assert client.delete("policy", number) == [number]
    assert value_of(client.fetch("policy")) == 3 - number


@pytest.mark.parametrize("target", [use_changed_store, publish_changed_items])
def test_what_the_fuzzer_changes_is_refused_or_does_no_harm(target):
    for seed in range(50):
        target(random.Random(seed).randrange)
