"""A publish goes on to the store while it arrives, and a form is sent while it is built."""

import threading
from contextlib import ExitStack

import numpy as np
import pytest

import restride
from restride.remote.transport.model_streams import Download
from tests.s3 import environment_for
from tests.servers import start_server, wait_until
from tests.store.models import SHARDED, assert_same, filled, keys_of, layers, value_of
from tests.store.test_have import CONFIG, FORMS, llama


@pytest.fixture
def chunks(monkeypatch):
    """For each chunk that arrives, whether it came before the digests."""
    seen, accept = [], Download._accept
    monkeypatch.setattr(
        Download, "_accept", lambda own, *given: seen.append(own.header.is_early) or accept(own, *given)
    )
    return seen


@pytest.fixture
def held_back(s3, s3_proxy, chunks, tmp_path):
    """Publishes a model, and starts cold replicas to which S3 gives its last object only once `may_go` is true."""

    def arrange(model, may_go=lambda: chunks, replicas=1):
        def hold(request):
            if request.command == "GET" and request.path.endswith(last):
                wait_until(may_go, 30)

        restride.connect(store=(location := s3.new_store())).publish("policy", model)
        last = max((key for key in keys_of(location) if key.endswith("tensors")), key=lambda key: (len(key), key))
        s3_proxy.intercept, environment = hold, environment_for(s3_proxy.endpoint)
        flags = (("--store", location, "--cache-dir", tmp_path / str(number)) for number in range(replicas))
        return [stack.enter_context(start_server(*own, "--no-shared-memory", env=environment)) for own in flags]

    with ExitStack() as stack:
        yield arrange


def test_a_publish_reaches_the_store_before_it_has_all_been_sent(location):
    def wait_for_the_store(done_bytes, total_bytes):
        if total_bytes // 2 < done_bytes < total_bytes:
            arrived.append(wait_until(lambda: keys_of(location)))

    arrived = []
    with start_server("--store", location) as server, restride.connect(server.address) as client:
        client.publish("policy", filled(1, 48, count=24), progress=wait_for_the_store)
        assert arrived and value_of(client.fetch("policy")) == 1


@pytest.mark.parametrize("options", [{}, {"dtype": "float16"}], ids=["published", "cast"])
def test_a_cold_replica_sends_what_it_has_while_the_rest_is_on_s3(options, held_back, chunks, embedded):
    [server] = held_back(model := filled(3, 48, count=24))
    with restride.connect(server.address) as client:
        weights = client.fetch("policy", **options)
        assert chunks[0] and weights.manifest == client.fetch("policy", **options).manifest
    assert_same(weights, embedded.convert(model, **options))


def test_an_early_download_resumes_on_another_replica(held_back, chunks, monkeypatch):
    killed, accept = threading.Event(), Download._accept
    servers = held_back(filled(3, 48, count=24), killed.is_set, replicas=2)

    def killing(*given):
        if len(chunks) == 2:
            next(own for own in servers if own.metric("restride_active_calls")).process.kill()
            killed.set()
        return accept(*given)

    monkeypatch.setattr(Download, "_accept", killing)
    with restride.connect([server.address for server in servers], shared_memory=False) as client:
        assert value_of(client.fetch("policy", dtype="float16")) == 3
    assert chunks[0] and not chunks[-1]


def test_damage_in_early_data_is_found_before_a_file_is_written(held_back, chunks, monkeypatch, tmp_path):
    [server], accept = held_back(filled(3, 48, count=24)), Download._accept

    def damaging(own, offset_bytes, data):
        assert not (tmp_path / "out.safetensors").exists()
        return accept(own, offset_bytes, data if chunks else memoryview(bytes(len(data))))

    monkeypatch.setattr(Download, "_accept", damaging)
    with restride.connect(server.address) as client:
        client.pull("policy", tmp_path / "out.safetensors", dtype="float16")
    assert chunks[0] and value_of(restride.load(tmp_path / "out.safetensors")) == 3


def test_every_kind_of_form_is_the_same_early_as_late(embedded, tmp_path):
    model = {name: np.tile(own, (32, 1)) if "embed" in name else own for name, own in llama().items()}
    with start_server("--store", tmp_path) as server, restride.connect(server.address, shared_memory=False) as client:
        client.publish("llama", model, config=CONFIG)
        for options in FORMS.values():
            early, late = (client.fetch("llama", **options) for _ in range(2))
            assert early.manifest == late.manifest
            assert_same(early, embedded.convert(model, config=CONFIG, **options))
        client.publish("layers", model := layers(width=2048))
        options = {"recipe": SHARDED, "shard": (1, 2), "alignment": 1 << 20, "max_bucket_size": 6 << 20}
        client.pull("layers", tmp_path / "pulled.safetensors", **options)
    embedded.prepare(model, tmp_path / "prepared.safetensors", **options)
    assert_same(*(restride.load(tmp_path / f"{name}.safetensors") for name in ("pulled", "prepared")))
