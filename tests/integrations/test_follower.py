"""What the vLLM plug-in does apart from vLLM. Its ranks are threads here, and its engine is a dict."""

import pickle
import sys
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import EntryPoint
from itertools import count

import pytest
import torch

import restride
from restride.integrations.follower import Follower, parse_settings
from tests.manual import ROOT
from tests.servers import start_server, wait_until

NAMES = (f"policy-{number}" for number in count())
ELEMENTS = 1 << 18


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("follower")
    with start_server("--store", folder / "store", "--cache-dir", folder / "cache") as server:
        yield server


class Policy:
    """A new name in the store, with what was published under it."""

    def __init__(self, server, client, extra):
        self.server, self.client, self.name, self.extra, self.versions = server, client, next(NAMES), extra, {}

    def publish(self, config=None, **changes):
        """Changes every hundredth element of the embedding. A tensor that is None is left out."""
        embedding = torch.randn(ELEMENTS, generator=torch.Generator().manual_seed(0)).bfloat16()
        embedding[::100] = len(self.versions)
        tensors = {"embedding": embedding, "head": embedding, "norm": torch.ones(4)} | changes
        tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
        version = self.client.publish(self.name, tensors, config=config or {"rope": {"theta": 1e4}, "use_cache": True})
        self.versions[version] = tensors
        return version

    def settings(self, **given):
        return parse_settings("extra", {"server": self.server.address, "name": self.name, **self.extra, **given})

    def follower(self, **given):
        return Follower(self.settings(**given), lambda value: [value])


@pytest.fixture(params=[{}, {"shared_memory": False}], ids=["mapped", "streamed"])
def policy(store, request):
    with restride.connect(store.address) as client:
        policy = Policy(store, client, request.param)
        policy.publish()
        yield policy


class Engine:
    """Its first `failures` loads stop after one tensor."""

    def __init__(self, follower, failures=0):
        self.tensors, self.failures = {name: tensor.clone() for name, tensor in follower.tensors().items()}, failures

    def load(self, tensors):
        for name, tensor in tensors.items():
            self.tensors[name].copy_(tensor)
            if self.failures:
                self.failures -= 1
                raise MemoryError("the device is full")

    def holds(self, tensors):
        return self.tensors.keys() == tensors.keys() and all(self.tensors[key].equal(tensors[key]) for key in tensors)


def on_two_ranks(run):
    barrier, slots = threading.Barrier(2, timeout=30), [b"", b""]

    def rank_main(rank):
        def gather(value):
            slots[rank] = pickle.dumps(value)
            barrier.wait()
            values = [pickle.loads(slot) for slot in slots]
            barrier.wait()
            return values

        return run(rank, gather)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(rank_main, range(2)))


def test_an_engine_moves_forwards_and_back(policy):
    follower = policy.follower()
    engine = Engine(follower)
    assert engine.holds(policy.versions[1])
    for version in policy.publish(), policy.publish(), "1":
        follower.update({"version": version}, engine.load)
        assert follower.version == int(version) and engine.holds(policy.versions[int(version)])


def test_a_tag_is_read_only_at_the_start_and_at_an_update(policy):
    policy.publish()
    policy.client.tag(policy.name, "prod", 1)
    follower = policy.follower(version="prod")
    policy.client.tag(policy.name, "prod", 2)
    follower.release()
    engine = Engine(follower)
    assert engine.holds(policy.versions[1])
    follower.update({"version": "prod"}, engine.load)
    assert follower.version == 2 and engine.holds(policy.versions[2])


def test_an_update_downloads_only_its_changes(policy):
    def sent_bytes():
        wait_until(lambda: not policy.server.metric("restride_active_calls"))
        return policy.server.metric("restride_tensor_bytes_total", direction="sent")

    follower, version = policy.follower(), policy.publish()
    before = sent_bytes()
    follower.update({"version": version}, Engine(follower).load)
    assert (0 < sent_bytes() - before < 2 * ELEMENTS / 100) if policy.extra else sent_bytes() == before


def test_a_rank_that_cannot_map_the_cache_patches_a_copy_of_its_own(policy, monkeypatch):
    monkeypatch.setattr("restride.remote.transport.models.open_cached", lambda *arguments: None)
    follower = policy.follower()
    address = follower.tensors()["embedding"].data_ptr()
    follower.update({"version": policy.publish()}, (engine := Engine(follower)).load)
    assert engine.holds(policy.versions[2]) and follower.tensors()["embedding"].data_ptr() == address


def test_a_version_may_leave_out_a_tied_name_or_add_one(policy):
    without_head = policy.publish(head=None, config={"rope": {"theta": 1e4}, "use_cache": False})
    for start, end, names in (1, without_head, ["head", "norm"]), (without_head, 1, ["norm"]):
        follower = policy.follower(version=start)
        follower.update({"version": end}, (engine := Engine(follower)).load)
        expected = policy.versions[end] | {"head": policy.versions[end]["embedding"]}
        assert engine.holds({name: expected[name] for name in ["embedding", *names]})


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"norm": None}, "norm"),
        ({"norm": torch.ones(5)}, "norm"),
        ({"bias": torch.ones(4)}, "bias"),
        ({"head": torch.zeros(ELEMENTS).bfloat16()}, "head"),
        ({"config": {"rope": {"theta": 5e5}}}, r"rope\.theta = 500000\.0, and not 10000\.0"),
    ],
)
def test_another_model_is_refused_and_the_next_version_is_not(policy, changes, named):
    follower = policy.follower()
    engine = Engine(follower)
    with pytest.raises(restride.InputError, match=f"(?s){named}.*@1 is still being served.*restart"):
        follower.update({"version": policy.publish(**changes)}, engine.load)
    assert engine.holds(policy.versions[1]) and Engine(follower).holds(policy.versions[1])
    follower.update({"version": policy.publish()}, engine.load)
    assert engine.holds(policy.versions[3])


@pytest.mark.parametrize(
    ("update_info", "reason"),
    [({"version": version}, "MODEL_NOT_FOUND") for version in (9, "prod")]
    + [(info, "INVALID_ARGUMENT") for info in ({}, {"verison": 1}, {"version": 0}, {"version": True}, [1])],
)
def test_a_bad_request_never_reaches_the_engine(policy, update_info, reason):
    with pytest.raises(restride.Error, match="@1 is still being served") as refused:
        policy.follower().update(update_info, pytest.fail)
    assert refused.value.reason == reason


def test_ranks_that_find_different_versions_all_take_the_first_ranks(policy):
    policy.publish()
    followers = on_two_ranks(lambda rank, gather: Follower(policy.settings(version=rank + 1), gather))
    assert all(follower.version == 1 and Engine(follower).holds(policy.versions[1]) for follower in followers)


def test_if_one_rank_fails_as_it_loads_all_go_back(policy):
    policy.publish()

    def run(rank, gather):
        follower = Follower(policy.settings(version=1), gather)
        engine = Engine(follower, failures=rank)
        with pytest.raises(restride.Error, match=r"^rank 1: MemoryError: the device is full\. .*@1 is still"):
            follower.update({"version": 2}, engine.load)
        assert follower.version == 1 and engine.holds(policy.versions[1])
        follower.update({"version": 2}, engine.load)
        assert engine.holds(policy.versions[2])

    on_two_ranks(run)


def test_an_engine_that_cannot_go_back_stops(policy):
    follower = policy.follower()
    with pytest.raises(SystemExit, match="parts of two versions"):
        follower.update({"version": policy.publish()}, Engine(follower, failures=2).load)


def test_a_store_needs_no_server_and_converts_as_asked(tmp_path):
    place = {"store": str(tmp_path / "store"), "cache_dir": str(tmp_path / "cache")}
    with restride.connect(**place) as client:
        client.publish("policy", {"w": torch.full((2,), 0.1)})
    follower = Follower(parse_settings("extra", place | {"name": "policy", "dtype": "bfloat16"}), lambda value: [value])
    assert follower.tensors()["w"].equal(torch.full((2,), 0.1).bfloat16())


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("policy", "must be a JSON object"),
        ({"server": "127.0.0.1:1"}, "needs name, and either server or store"),
        ({"name": "policy"}, "needs name, and either server or store"),
        ({"name": "policy", "server": "127.0.0.1:1", "store": "models"}, "either server or store"),
        ({"name": "policy", "server": "127.0.0.1:1", "shard": [0, 2]}, "unknown key 'shard'"),
        ({"name": "policy", "server": "127.0.0.1:1", "token": "made-up"}, "Set RESTRIDE_READ_TOKEN instead"),
    ],
)
def test_bad_settings_are_refused(config, message):
    with pytest.raises(restride.InputError, match=message):
        parse_settings("extra", config)


@pytest.mark.parametrize("project", ["pyproject.toml", "client/pyproject.toml"])
def test_both_distributions_offer_a_plug_in_that_cannot_stop_another_vllm(project, caplog, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    entry_points = tomllib.loads((ROOT / project).read_text())["project"]["entry-points"]
    EntryPoint("restride", entry_points["vllm.general_plugins"]["restride"], "").load()()
    assert "plug-in is off" in caplog.text
