"""Volumes and S3 servers that lack something, are full, or refuse."""

import errno
import os
import subprocess
import sys

import pytest

import restride
from restride.remote.transport.channels import health_of
from restride_server.store import catalog
from tests.refusals import failed, refused
from tests.s3 import environment_for
from tests.servers import start_server, wait_until
from tests.store.models import filled, uploads_of, value_of

FULL_DISK = """
import contextlib, os, pathlib, sys
import numpy as np
import restride
disk = pathlib.Path(sys.argv[1])
client = restride.connect(store=disk / "store")
for _ in range(2):
    client.publish("policy", {"w": np.ones(1 << 15)})
# A reader holds the bundles, so removing one frees nothing. Then a backup links to a record.
held = [path.open("rb") for path in disk.glob("store/bundles/policy/*")]
os.link(record := disk / "store/versions/policy/000000000002.json", disk / "backup")
backup = record.read_bytes()
for version in 1, 2:
    with contextlib.suppress(OSError):
        (disk / f"filler{version}").write_bytes(bytes(2 << 20))
    assert os.statvfs(disk).f_bavail == 0 and client.delete("policy", version) == [version]
    held.clear()
assert client.list_models() == {} and (disk / "backup").read_bytes() == backup
assert not list(disk.glob("store/bundles/policy/*"))
"""


def answer(status, code):
    return status, f"<Error><Code>{code}</Code></Error>".encode()


def test_deleting_works_on_a_full_disk(program, tmp_path):
    mounted = [program("unshare"), "--map-root-user", "--mount", "sh", "-c"]
    mounted += [f'mount -t tmpfs -o size=2m none {tmp_path} && exec "$@"', "sh"]
    if subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make namespaces")
    subprocess.run([*mounted, sys.executable, "-c", FULL_DISK, tmp_path], check=True)


def test_a_volume_with_no_hard_links_is_refused_before_any_upload(tmp_path, monkeypatch):
    def link(*_):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    monkeypatch.setattr(os, "link", link)
    with refused("INVALID_STORE", "no hard links"):
        restride.connect(store=tmp_path / "store").publish("policy", filled(1))
    assert [path.name for path in (tmp_path / "store").rglob("*")] == ["versions"]


def test_a_server_that_ignores_the_condition_is_refused_before_any_upload(s3, s3_proxy):
    def accept(request):
        if request.command == "PUT":
            uploads.append(len(request.body))
            return 200, b"", ("ETag", '"1"')
        return None

    uploads, s3_proxy.intercept, client = [], accept, restride.connect(store=s3.new_store())
    for _ in range(2):
        with refused("INVALID_STORE", "If-None-Match"):
            client.publish("policy", filled(1))
    assert max(uploads) < 100


@pytest.mark.parametrize("conflicts", [2, 1000])
def test_a_conflict_is_tried_again_after_pauses_and_a_lasting_one_ends(conflicts, s3, s3_proxy, monkeypatch):
    def conflict(request):
        if "If-None-Match" in request.headers and request.path.endswith(".json") and len(pauses) < conflicts:
            return answer(409, "ConditionalRequestConflict")
        return None

    pauses, s3_proxy.intercept, client = [], conflict, restride.connect(store=s3.new_store())
    monkeypatch.setattr(catalog, "time", type("Clock", (), {"sleep": pauses.append}))
    if conflicts == 2:
        assert client.publish("policy", filled(1)) == value_of(client.fetch("policy")) == 1
    else:
        with failed("STORE_UNAVAILABLE", "conflict", "000000000001.json"):
            client.publish("policy", filled(1))
        assert 3 < sum(pauses) < 7
    assert 0 < pauses[0] <= pauses[1] and s3_proxy.requests < 40


def test_space_that_cannot_be_freed_is_reported(s3, s3_proxy):
    def deny(request):
        if request.command == "DELETE" or "?delete" in request.path:
            return answer(403, "AccessDenied")
        return None

    s3_proxy.intercept, client = deny, restride.connect(store=(location := s3.new_store()))
    client.publish("policy", filled(1))
    with pytest.warns(UserWarning, match="policy@2 is published, but older versions still take up space"):
        assert client.publish("policy", filled(2), keep=1) == 2
    with failed("STORE_UNAVAILABLE", "403"):
        client.delete("policy")
    assert uploads_of(location) == 2


def test_a_server_with_wrong_keys_is_not_serving(s3):
    with start_server("--store", s3.new_store(), env={"AWS_SECRET_ACCESS_KEY": "anothermadeupsecret"}) as server:
        assert health_of(server.address, 5) == "NOT_SERVING"
        assert "keys were refused" in wait_until(lambda: server.logs("cannot use the store"))[0]["message"]


@pytest.mark.slow
def test_health_follows_the_keys_and_not_an_outage(s3, s3_proxy):
    with start_server("--store", s3.new_store(), env=environment_for(s3_proxy.endpoint)) as server:
        s3_proxy.intercept = lambda _: answer(503, "SlowDown")
        wait_until(lambda: server.logs("cannot use the store"), 30)
        assert health_of(server.address, 5) == "SERVING"
        s3_proxy.intercept = lambda _: answer(403, "InvalidAccessKeyId")
        wait_until(lambda: health_of(server.address, 5) == "NOT_SERVING")
        s3_proxy.intercept = lambda _: None
        wait_until(lambda: health_of(server.address, 5) == "SERVING")
