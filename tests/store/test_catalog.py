import json
import os
import random
import secrets
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import restride
from restride_server.store import records
from restride_server.store.catalog import Catalog
from restride_server.store.models import ModelStore
from restride_server.store.objects import FolderObjects, open_objects
from tests.refusals import failed, refused
from tests.store.models import filled


def new_record(publish_id=None, step=None):
    ids = publish_id or secrets.token_hex(16), "2026-01-01T00:00:00+00:00", secrets.token_hex(16)
    return records.Record("m", *ids, 7, "0" * 16, step=step)


def delete(catalog, number):
    record = catalog.read_if_sound("m", number)
    catalog.bury("m", number, record.publish_id if record else "")


@pytest.fixture
def objects(location):
    return open_objects(location)


def test_publishers_that_race_and_delete_get_different_numbers_with_no_gaps(objects):
    def publish(_):
        catalog = Catalog(objects)
        number, _ = catalog.commit(new_record(), catalog.highest_number("m"))
        delete(catalog, number)
        return number

    count = 4 if objects.path_of("") is None else 64
    with ThreadPoolExecutor(min(8, count // 2)) as pool:
        assert sorted(pool.map(publish, range(count))) == list(range(1, count + 1))
    assert Catalog(objects).models() == {}


def test_a_repeated_publish_finds_its_version_even_after_a_delete(objects):
    catalog = Catalog(objects)
    assert catalog.commit(new_record(), 0) == (1, True)
    assert catalog.commit(new_record("a" * 32), 0) == (2, True)
    assert catalog.commit(new_record(), 0) == (3, True)
    assert catalog.commit(new_record("a" * 32), 0) == (2, False)
    delete(catalog, 2)
    assert catalog.commit(new_record("a" * 32), 0) == (2, False)
    assert catalog.number_of("m", "a" * 32, 0) == 2 and catalog.number_of("m", "a", 0) is None
    assert catalog.models() == {"m": [1, 3]}


def test_the_newest_version_follows_what_other_processes_do(objects):
    reader, writer = Catalog(objects), Catalog(objects)
    assert reader.newest_number("m") == 0
    for number in (1, 2):
        writer.commit(new_record(), 0)
        assert reader.find("m", 0).number == number
    delete(writer, 2)
    assert reader.newest_number("m") == 1
    with refused("MODEL_NOT_FOUND", "version 2 of m was deleted. The store has version 1."):
        reader.find("m", 2)
    with refused("MODEL_NOT_FOUND", "version 3 of m does not exist"):
        reader.find("m", 3)
    with refused("MODEL_NOT_FOUND", "no model named other"):
        reader.find("other", 0)


def test_a_damaged_record_is_reported_and_can_be_deleted(objects):
    catalog, record = Catalog(objects), new_record()
    catalog.commit(record, 0)
    objects.replace(records.record_key("m", 1), record.serialized().replace(b'"size_bytes": 7', b'"size_bytes": 8'))
    with failed("DAMAGED_STORE", "m@1", "versions/m/000000000001.json"):
        catalog.find("m", 0)
    assert catalog.commit(new_record(), 0) == (2, True)
    delete(catalog, 1)
    assert catalog.models() == {"m": [2]}


def test_a_record_of_a_later_format_is_refused_by_name():
    with refused("NEWER_FORMAT", "format version 3"):
        records.parse("m", 1, json.dumps({"format_version": 3, "anything": "x" * 100}).encode())


def test_of_publishers_that_race_with_one_step_only_one_commits(objects):
    def publish(step):
        with suppress(restride.InputError):
            return Catalog(objects).commit(new_record(step=step), 0, step)[0]

    with ThreadPoolExecutor(2 if objects.path_of("") is None else 8) as pool:
        assert list(filter(None, pool.map(publish, [5] * 4))) == [1]


def test_a_record_that_a_killed_process_staged_is_invisible_and_then_collected(tmp_path):
    objects, staged = open_objects(tmp_path), tmp_path / "versions/m/0123456789abcdef.partial"
    staged.parent.mkdir(parents=True)
    staged.write_bytes(b"x" * 500)
    os.utime(staged, (0, time.time() - 25 * 3600))
    assert Catalog(objects).models() == {}
    assert ModelStore(tmp_path).tidy() == 1 and not staged.exists()


def test_catalogs_that_share_a_store_agree_with_a_plain_list(tmp_path):
    objects, chance, live, highest = open_objects(tmp_path), random.Random(0), [], 0
    catalogs = [Catalog(objects) for _ in range(3)]
    for _ in range(60):
        actor, burst = chance.choice(catalogs), chance.choice([1, 1, 2, 20])
        for _ in range(burst if (is_publishing := chance.random() < 0.5) else 0):
            live.append(highest := highest + 1)
            assert actor.commit(new_record(), actor.highest_number("m")) == (highest, True)
        for _ in range(0 if is_publishing else min(burst, len(live))):
            delete(actor, live.pop(chance.choice([-1, -1, -1, len(live) // 2])))
        reader = chance.choice(catalogs)
        assert (reader.newest_number("m"), reader.highest_number("m")) == (max(live, default=0), highest)
        if live:
            assert [number for number in reader.superseded("m", live[-1], 3) if number in live] == live[:-3]
    shutil.rmtree(tmp_path / "versions")
    assert [catalog.highest_number("m") for catalog in catalogs] == [0, 0, 0]


def test_a_version_that_a_listing_missed_is_not_forgotten(tmp_path):
    catalog = Catalog(open_objects(tmp_path))
    for _ in range(3):
        catalog.commit(new_record(), 0)
    assert catalog.note_listing("m", {1: 300, 3: 300}) == [1, 2, 3]


def test_a_publish_and_a_poll_cost_the_same_after_a_long_history(tmp_path, monkeypatch):
    def cost(deleted_count):
        (folder := tmp_path / str(deleted_count) / "versions/m").mkdir(parents=True)
        for number in range(1, deleted_count + 1):
            (folder / f"{number:012}.json").write_text(json.dumps({"deleted": f"{number:032x}"}))
        client = restride.connect(store=folder.parents[1])
        for turn in range(6):
            if turn == 4:
                touched.clear()
            newest = client.publish("m", filled(turn), keep=3)
        client.delete("m", newest)
        assert [next(client.watch("m")) for _ in range(5)] == [newest - 1] * 5
        return len(touched)

    touched, read, listing = [], FolderObjects.read, FolderObjects.list
    monkeypatch.setattr(FolderObjects, "read", lambda *given: touched.append(given) or read(*given))
    monkeypatch.setattr(FolderObjects, "list", lambda *given: touched.extend(found := list(listing(*given))) or found)
    assert cost(10) == cost(500) < 160
