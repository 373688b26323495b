"""The released code itself, from the history, beside this code on one store or one connection."""

import os
import shutil
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import numpy as np
import pytest

import restride
from restride_server.kernel import _native
from tests.compatibility.released import COMMIT, SAMPLES
from tests.conftest import missing
from tests.formats.models import assert_same, iota
from tests.manual import ROOT
from tests.servers import start_server

pytestmark = pytest.mark.slow

PRELUDE = """
import sys
import numpy as np
import restride
assert restride.__file__.startswith(sys.argv[1]), restride.__file__
place, model = sys.argv[2], {"w": np.arange(6, dtype=np.float32).reshape(2, 3)}

def refusal(call, *given, **options):
    try:
        call(*given, **options)
    except restride.Error as error:
        return error.reason, str(error)
    return "", ""
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """Runs a script on it. It borrows today's kernel, which spares a build."""
    folder = tmp_path_factory.mktemp("release")
    command = ["git", "archive", "--output", folder / "source.tar", COMMIT, "client", "server"]
    if not shutil.which("git") or subprocess.run(command, cwd=ROOT, capture_output=True).returncode:
        missing(f"the released commit, {COMMIT}, is not in this clone")
    with tarfile.open(folder / "source.tar") as archive:
        archive.extractall(folder, filter="data")
    shutil.copy(_native.__file__, folder / "server/restride_server/kernel")
    # Without `site`, no editable install can lead an import to today's code.
    paths = os.pathsep.join([str(folder / "client"), str(folder / "server"), *filter(None, sys.path)])
    environment = {**os.environ, "PYTHONPATH": paths, "RESTRIDE_CACHE_DIR": str(folder / "cache")}

    def run(script, place):
        command = [sys.executable, "-S", "-c", PRELUDE + script, folder, place]
        subprocess.run(command, cwd=folder, env=environment, check=True)

    return run


def contents_of(store):
    return {path: path.read_bytes() for path in Path(store).rglob("*") if path.is_file()}


def age(store):
    for path in contents_of(store):
        os.utime(path, (time.time() - 3 * 86400,) * 2)


def test_it_refuses_new_versions_by_name_and_removes_nothing_of_them(release, tmp_path):
    age(store := shutil.copytree(SAMPLES / "store-v2", tmp_path / "store"))
    (store / "bundles/other").mkdir()
    (garbage := store / f"bundles/other/{'0' * 32}.safetensors").touch()
    os.utime(garbage, (0, 0))
    before = contents_of(store)
    script = """
client = restride.connect(store=place)
assert client.list_models() == {"policy": [2], "trained": [3, 4]}
for call in client.fetch, client.delete:
    for name, number in ("policy", 2), ("trained", 3), ("trained", 4):
        reason, message = refusal(call, name, number)
        assert reason == "NEWER_FORMAT" and f"{name}@{number}" in message, message
for name in "policy", "trained":
    assert refusal(client.delete, name)[0] == "NEWER_FORMAT"
    assert refusal(client.publish, name, model, config={}, keep=1)[0] in ("", "NEWER_FORMAT")
client.publish("other", model)
"""
    release(script, store)
    assert before.pop(garbage) == b"" and not garbage.exists(), "it did not collect"
    assert before.items() <= contents_of(store).items()


def test_both_write_to_one_name_in_turn(release, tmp_path):
    client, model = restride.connect(store=tmp_path / "store", cache_dir=tmp_path / "cache"), {"w": iota(2, 3)}
    release("assert restride.connect(store=place).publish('m', model) == 1", tmp_path / "store")
    assert client.publish("m", model) == 2
    age(tmp_path / "store")
    script = """
client = restride.connect(store=place)
assert client.delete("m", 1) == [1]
assert client.publish("m", {"w": -model["w"]}, config={}, keep=1) == 3
"""
    release(script, tmp_path / "store")
    cold = restride.connect(store=tmp_path / "store", cache_dir=tmp_path / "cold")
    assert_same(cold.fetch("m", 2), model)
    assert_same(cold.fetch("m"), {"w": -model["w"]})
    assert client.publish("m", model, keep=1) == 4
    assert len({path.name[:32] for path in tmp_path.glob("store/bundles/m/*")}) == 1


def test_its_collector_leaves_a_part_that_no_record_names_yet(release, tmp_path):
    store = shutil.copytree(SAMPLES / "store-v2", tmp_path / "store")
    shutil.rmtree(store / "versions")
    age(store)
    before = contents_of(store)
    release("restride.connect(store=place).publish('other', model)", store)
    assert before.items() <= contents_of(store).items()


@pytest.mark.parametrize("shared_memory", [False, True])
def test_its_client_works_with_this_server(shared_memory, release, tmp_path):
    store = shutil.copytree(SAMPLES / "store-v2", tmp_path / "store")
    script = f"""
with restride.connect(place, shared_memory={shared_memory}) as client:
    for number in 1, 2:
        assert client.publish("m", model, keep=1, targets={{"cuda": {{"dtype": "float16"}}}}) == number
    assert next(client.watch("m")) == 2 and client.list_models()["m"] == [2]
    assert np.array_equal(client.fetch("m")["w"], model["w"])
    assert client.fetch("m", device="cuda")["w"].dtype == np.float16
    into = {{"w": np.zeros((2, 3), np.float32)}}
    client.fetch("m", into=into)
    assert np.array_equal(into["w"], model["w"])
    assert np.diagonal(client.fetch("trained")["rows"]).tolist() == [0, -1, -2, -3]
    client.pull("policy", "pulled", format="folder")
    assert open("pulled/vocab.txt").read().split() == ["one", "two"]
    assert refusal(client.delete, "trained", 3)[0] == "VERSION_TAGGED" and client.delete("trained", 4) == [4]
"""
    with start_server("--store", store, "--cache-dir", tmp_path / "cache") as server:
        release(script.replace('"pulled', f'"{tmp_path}/pulled'), server.address)
    np.testing.assert_array_equal(
        restride.connect(store=store, cache_dir=tmp_path / "cold").fetch("m")["w"], iota(2, 3)
    )
