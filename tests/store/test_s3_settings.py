"""The `AWS_*` variables, and servers that stall or lack a request. Every address is on loopback."""

import json
import os
import threading

import pytest

import restride
from restride.io.s3 import Client
from restride_server.store.objects import open_objects
from tests.refusals import refused
from tests.s3 import KEY, SECRET, environment_for, free_ports, start_proxy
from tests.store.models import filled, keys_of, uploads_of, value_of


@pytest.fixture(autouse=True)
def no_other_credentials(own_environment, monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("BOTO_CONFIG", str(tmp_path / "boto"))


@pytest.fixture
def stub(no_other_credentials, monkeypatch):
    """An endpoint that has no objects, and keeps its requests."""
    with start_proxy("") as server:
        server.seen = []
        server.intercept = lambda request: server.seen.append((request.path, request.headers)) or (404, b"")
        for name, value in environment_for(server.endpoint).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("AWS_METADATA_ENDPOINT", server.endpoint)
        yield server


def request_to(stub):
    assert open_objects("s3://models/x").read("key") is None
    return stub.seen[-1]


@pytest.mark.parametrize(
    ("host", "is_virtual", "expected"),
    [
        ("localhost", "false", "localhost:{}/models/x/key"),
        ("localhost", "true", "models.localhost:{}/x/key"),
        ("models.localhost", "true", "models.localhost:{}/x/key"),
        ("127.0.0.1", "true", "127.0.0.1:{}/models/x/key"),
    ],
)
def test_a_proxy_gets_the_bucket_in_the_host_or_in_the_path(host, is_virtual, expected, stub, monkeypatch):
    [port] = free_ports(1)
    for name, value in environment_for(f"http://{host}:{port}/").items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("AWS_PROXY_URL", stub.endpoint)
    monkeypatch.setenv("AWS_VIRTUAL_HOSTED_STYLE_REQUEST", is_virtual)
    assert request_to(stub)[0] == "http://" + expected.format(port)


def test_plain_http_can_be_forbidden(stub, monkeypatch):
    monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
    request_to(stub)
    monkeypatch.setenv("AWS_ALLOW_HTTP", "false")
    with refused("INVALID_STORE", "AWS_ALLOW_HTTP"):
        request_to(stub)


@pytest.mark.parametrize("kind", ["file", "process"])
def test_a_profile_gives_what_the_variables_leave_out(kind, stub, monkeypatch, tmp_path):
    config = f"[profile madeup]\nregion = eu-west-3\nendpoint_url = {stub.endpoint}/profile\n"
    if kind == "file":
        keys = f"[madeup]\naws_access_key_id = profilekey\naws_secret_access_key = {SECRET}\n"
        (tmp_path / "credentials").write_text(keys)
    else:
        keys = {"Version": 1, "AccessKeyId": "profilekey", "SecretAccessKey": SECRET}
        (tmp_path / "keys.json").write_text(json.dumps(keys))
        config += f"credential_process = cat {tmp_path}/keys.json\n"
    (tmp_path / "config").write_text(config)
    monkeypatch.setenv("AWS_PROFILE", "madeup")
    path, headers = request_to(stub)
    assert path == "/models/x/key" and f"={KEY}/" in headers["Authorization"]
    for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION":
        monkeypatch.delenv(name)
    signature = request_to(stub)[1]["Authorization"]
    assert "=profilekey/" in signature and "/eu-west-3/" in signature
    for name in [name for name in os.environ if name.startswith("AWS_ENDPOINT")]:
        monkeypatch.delenv(name)
    # No request is sent, so that a fault here cannot reach the default endpoint.
    assert f"{stub.endpoint}/profile" in Client("s3://models", ValueError).store.config.values()
    monkeypatch.setenv("AWS_ENDPOINT_URL", stub.endpoint)
    monkeypatch.setenv("AWS_PROFILE", "absent")
    with refused("INVALID_STORE", "AWS_PROFILE", "absent"):
        request_to(stub)


def test_a_request_that_times_out_is_still_inside_the_window_for_retries(stub):
    store = Client("s3://models", ValueError).store
    assert store.client_options["timeout"] == "1m" and store.retry_config["retry_timeout"].total_seconds() > 120


def test_a_part_that_stalls_is_sent_again(s3, s3_proxy, monkeypatch, tmp_path):
    def stall_once(request):
        is_second_part = "partNumber=2" in request.path or request.headers.get("Range", "").startswith("bytes=4194")
        if is_second_part and (count := attempts.get(request.command, 0)) < 2:
            attempts[request.command] = count + 1
            return None if count else (done.wait(), (500, b""))[1]
        return None

    location, attempts, done = s3.new_store(), {}, threading.Event()
    restride.connect(store=location).publish("first", filled(1))  # A new server takes seconds over its first write.
    s3_proxy.intercept = stall_once
    monkeypatch.setenv("AWS_TIMEOUT", "3s")
    try:
        restride.connect(store=location).publish("policy", filled(1, 9, count=1))
        assert value_of(restride.connect(store=location, cache_dir=tmp_path / "cache").fetch("policy")) == 1
    finally:
        done.set()
    assert attempts == {"PUT": 2, "GET": 2}


def test_space_is_freed_on_a_server_with_no_bulk_delete(s3, s3_proxy):
    s3_proxy.intercept = lambda request: (404, b"") if "?delete" in request.path else None
    client = restride.connect(store=(location := s3.new_store()))
    for value in 1, 2:
        client.publish("policy", filled(value), keep=1)
    assert uploads_of(location) == 1
    assert client.delete("policy") == [2] and not keys_of(location)
