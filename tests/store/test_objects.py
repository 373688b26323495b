import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from restride_server.store.objects import open_objects
from tests.refusals import failed, refused
from tests.s3 import environment_for, free_ports


def test_small_objects_are_created_replaced_listed_and_deleted(location):
    objects = open_objects(location)
    assert objects.read("a/b/c") is None and list(objects.list("a")) == []
    assert objects.create("a/b/c", b"one") and not objects.create("a/b/c", b"two")
    objects.replace("a/bb/c", b"three")
    objects.replace("a/bb/c", b"four")
    assert (objects.read("a/b/c"), objects.read("a/bb/c")) == (b"one", b"four")
    assert sorted(each[:2] for each in objects.list("a")) == [("a/b/c", 3), ("a/bb/c", 4)]
    assert [each.key for each in objects.list("a/b")] == ["a/b/c"]
    objects.delete("a/b/c")
    objects.delete("a/b/c")
    assert objects.read("a/b/c") is None


def test_of_writers_that_race_for_a_key_exactly_one_wins(location):
    objects = open_objects(location)
    with ThreadPoolExecutor(4) as pool:
        won = list(pool.map(lambda index: objects.create("a/key", bytes([index])), range(4)))
    assert sum(won) == 1 and objects.read("a/key") == bytes([won.index(True)])


@pytest.mark.parametrize("size_bytes", [3 << 20, (20 << 20) + 1])
def test_a_large_object_comes_back_by_ranges(size_bytes, location):
    objects, data = open_objects(location), os.urandom(size_bytes)
    objects.upload("a/large", (memoryview(data)[at : at + 700_000] for at in range(0, len(data), 700_000)), 1 << 30)
    assert objects.read_range("a/large", 5, len(data) + 10) == data[5:]
    assert objects.read_range("a/large", len(data) + 1, len(data) + 2) == b""
    assert objects.read_range("a/absent", 0, 1) is None


def test_a_folder_syncs_an_object_and_every_folder_that_leads_to_it(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    open_objects(tmp_path / "store").create("a/b", b"data")
    assert set(synced) == {(tmp_path / part).stat().st_ino for part in ("", "store", "store/a", "store/a/b")}


@pytest.mark.parametrize("text", ["", " ", "gs://bucket/x", "s3://", "s3://bucket/../x", "s3://a b", __file__, 7])
def test_a_store_is_a_folder_or_a_bucket(text):
    with refused("INVALID_STORE", "Expected a folder, or s3://bucket/prefix"):
        open_objects(text)


def test_a_bucket_may_be_typed_as_people_do(s3):
    open_objects(location := s3.new_store()).create("a/b", b"data")
    for spelling in (location + "/", Path(location), " S3" + location[2:] + "\n"):
        assert open_objects(spelling).read("a/b") == b"data"


def test_a_missing_bucket_is_not_an_empty_store(s3):
    with failed("STORE_UNAVAILABLE", "s3://absent"):
        list(open_objects("s3://absent/x").list("versions"))


def test_a_wrong_key_is_reported_without_the_secret(s3, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "anothermadeupsecret")
    with failed("STORE_UNAVAILABLE", "403") as caught:
        open_objects(s3.new_store()).read("a/b")
    assert "madeupsecret" not in caught.value.message


def test_an_endpoint_that_is_down_is_a_clear_error(monkeypatch):
    for name, value in environment_for(f"http://127.0.0.1:{free_ports(1)[0]}").items():
        monkeypatch.setenv(name, value)
    with failed("STORE_UNAVAILABLE", "s3://models/x", "AWS_"):
        open_objects("s3://models/x").read("a/b")


def test_s3_refuses_in_a_forked_child_instead_of_hanging(s3):
    script = f"""
import os, restride
from restride_server.store.objects import open_objects
objects = open_objects({s3.new_store()!r})
objects.read("a/b")
if os.fork() == 0:
    try:
        objects.read("a/b")
    except restride.Error as error:
        print(error.reason, flush=True)
    os._exit(0)
os.wait()
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=30) == "STORE_AFTER_FORK\n"
