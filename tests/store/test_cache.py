"""Building a form once, sharing it, and evicting it."""

import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import restride
from restride_server.rpc.memory import promised_bytes
from tests.refusals import failed, refused
from tests.servers import start_server, wait_until
from tests.store.models import filled, value_of
from tests.store.relay import start_relay

# As conda builds it, this Python has no memfd_create.
READER = """
import os, sys
del os.memfd_create
import restride
weights = restride.connect(sys.argv[1], shared_memory=True).fetch(sys.argv[2])
weights["part.0"][0] += 1
print(weights["part.0"][:2], *{line.split()[-1] for line in open("/proc/self/maps") if ".safetensors" in line})
"""


def conversions(*servers):
    return sum(server.metric("restride_conversions_total") for server in servers)


def test_readers_that_ask_at_once_cause_one_conversion_even_on_replicas_that_share_a_cache(location):
    with (
        start_server("--store", location) as one,
        start_server("--store", location) as other,
        restride.connect([one.address, other.address]) as client,
        ThreadPoolExecutor(8) as pool,
    ):
        client.publish("policy", filled(1, 32))
        # These differ as requests, but plan the same file.
        requests = [{"dtype": "float16"}, {"recipe": {"dtype": "float16"}}] * 4
        assert [value_of(each) for each in pool.map(lambda how: client.fetch("policy", **how), requests)] == [1] * 8
        assert conversions(one, other) == 1


def test_a_target_is_ready_when_its_version_appears(store_servers, name, tmp_path):
    server = store_servers("folder")
    with restride.connect(server.address) as client:
        before = conversions(server)
        client.publish(name, filled(0.375), targets={"cuda": {"dtype": "float16"}})
        assert conversions(server) == before + 1
        client.fetch(name, device="cuda:0")
        client.pull(name, tmp_path / "out", device="cuda:1")
        assert conversions(server) == before + 1


def test_the_least_recently_used_form_is_evicted_and_its_readers_are_not_disturbed(tmp_path):
    (folder := tmp_path / "cache").mkdir()
    (folder / "notes.txt").write_text("not the cache's")
    with (
        start_server("--store", tmp_path / "store", "--cache-dir", folder, "--cache-limit", "2.5MiB") as server,
        restride.connect(server.address, shared_memory=True) as client,
    ):
        for value in 1, 2, 3:
            client.publish("policy", filled(value, 2))
        held = [client.fetch("policy", version, dtype="float16") for version in (1, 2, 1, 3, 1)]
        assert conversions(server) == 3 and server.metric("restride_cache_bytes") <= 2.5 * 2**20
        held.append(client.fetch("policy", 2, dtype="float16"))
        assert conversions(server) == 4
        held.append(client.fetch("policy", 2, dtype="float64"))
    assert list(map(value_of, held)) == [1, 2, 1, 3, 1, 2, 2]
    assert sorted(path.suffix for path in folder.iterdir()) == [".safetensors", ".txt"]
    assert not any(path.stat().st_mode & 0o222 for path in folder.glob("*.safetensors"))


def test_a_container_maps_the_cache_from_a_read_only_volume(program, tmp_path):
    """It has a network and mounts of its own, and sees the server's folder only at another path."""
    unshare, cache, volume = (
        [program("unshare"), "--map-root-user", "--net", "--mount"],
        tmp_path / "cache",
        tmp_path / "v",
    )
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make namespaces")
    volume.mkdir()
    mounts = f'mount --bind -o ro {cache} {volume} && mount -t tmpfs none {cache} && exec "$@"'
    with (
        start_server("--store", tmp_path / "store", "--cache-dir", cache) as server,
        start_relay(server.address, tmp_path / "s"),
        restride.connect(server.address) as client,
    ):
        client.publish("policy", filled(1))
        command = [*unshare, "sh", "-c", mounts, "sh", sys.executable, "-c", READER, f"unix:{tmp_path}/s", "policy"]
        unmounted = subprocess.run(command, capture_output=True, text=True)
        assert "cannot open the server's cached file" in unmounted.stderr
        shown = subprocess.check_output(command, text=True, env={**os.environ, "RESTRIDE_CACHE_DIR": str(volume)})
        assert shown.startswith("[2. 1.] ") and Path(shown.split()[-1]).parent == volume
        assert server.metric("restride_tensor_bytes_total", direction="sent") == 0
        assert value_of(client.fetch("policy")) == 1


@pytest.mark.parametrize(
    ("readers", "umask", "modes"),
    [("", 0o000, (0o700, 0o400)), ("group", 0o077, (0o750, 0o440)), ("all", 0o077, (0o755, 0o444))],
)
def test_only_the_operator_lets_others_read_the_cache(readers, umask, modes, tmp_path, monkeypatch, request):
    def fetched_modes():
        restride.connect(store=tmp_path / "store", cache_dir=folder).fetch("policy", dtype="float16")
        return stat.S_IMODE(folder.stat().st_mode), *{stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}

    request.addfinalizer(partial(os.umask, os.umask(umask)))
    monkeypatch.setenv("RESTRIDE_CACHE_READERS", readers)
    restride.connect(store=tmp_path / "store").publish("policy", filled(1))
    folder = tmp_path / "cache"
    assert fetched_modes() == modes
    monkeypatch.setenv("RESTRIDE_CACHE_READERS", "owner")
    assert fetched_modes() == (modes[0], 0o400)
    monkeypatch.setenv("RESTRIDE_CACHE_READERS", "everyone")
    with refused("INVALID_ARGUMENT", "RESTRIDE_CACHE_READERS", "owner, group or all"):
        fetched_modes()


def test_a_reader_that_cannot_map_gets_a_stream(tmp_path):
    with start_server("--store", tmp_path / "store", "--no-shared-memory") as server:
        with restride.connect(server.address) as client:
            client.publish("policy", filled(1))
            assert value_of(client.fetch("policy")) == 1
        assert (
            1 << 20 < wait_until(lambda: server.metric("restride_tensor_bytes_total", direction="sent")) < 1.05 * 2**20
        )
        assert server.metric("restride_calls_total", code="CANCELLED") == 0
        with restride.connect(server.address, shared_memory=True) as client, failed("SHARED_MEMORY_UNAVAILABLE"):
            client.fetch("policy")


def test_a_model_far_larger_than_the_budget_passes_through(location):
    budget_bytes = 32 << 20
    with (
        start_server("--store", location, "--memory-limit", budget_bytes) as server,
        restride.connect(server.address, shared_memory=False) as client,
    ):
        matrix = np.resize(np.arange(2039, dtype=np.float32), (1 << 14, 1 << 12))
        client.publish("policy", {"w": matrix})
        weights = client.fetch("policy", dtype="float16", recipe={"rule": [{"match": "w", "from": "OI", "to": "IO"}]})
        assert np.array_equal(weights["w"][::61], matrix.T[::61])
        assert server.memory_bytes("VmHWM") < promised_bytes(budget_bytes)
        wait_until(lambda: not server.metric("restride_memory_in_use_bytes"))


def test_a_server_with_no_store_writes_nothing(tmp_path):
    with (
        start_server("--cache-dir", tmp_path / "cache", env={"HOME": str(tmp_path)}) as server,
        restride.connect(server.address) as client,
        failed("NO_STORE"),
    ):
        client.publish("policy", filled(1))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("layout", [{}, {"from": "EO"}], ids=["plain", "rearranged"])
def test_a_plan_takes_its_room_from_the_budget_or_is_refused(layout, tmp_path):
    recipe = {"rule": [{"match": "w", "unstack": "E", "rename": "w.{E}", **layout}]}
    with (
        start_server("--store", tmp_path / "store", "--memory-limit", "32MiB") as server,
        restride.connect(server.address) as client,
    ):
        client.publish("few", {"w": (few := np.arange(5000).reshape(2500, 2))})
        assert np.array_equal(list(client.fetch("few", recipe=recipe).values()), few)
        client.publish("many", many := {"w": np.zeros((900_000, 1), np.uint8)})
        for call in (
            lambda: client.fetch("many", recipe=recipe),
            lambda: client.pull("many", "", recipe=recipe, dry_run=True),
            lambda: client.publish("many", many, targets={"cpu": recipe}),
            lambda: client.publish("many", {str(index): many["w"][index] for index in range(10_000)}),
        ):
            with refused("MEMORY_LIMIT_EXCEEDED", "tensors", "--memory-limit"):
                call()
        assert client.list_models() == {"few": [1], "many": [1]}
        assert server.memory_bytes("VmHWM") < (1.5 * 32 + 150) * 2**20
        wait_until(lambda: not server.metric("restride_memory_in_use_bytes"))
