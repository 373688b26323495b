"""What a version takes over from the one before it, and when it may take that one's place."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import restride
from restride_server.store.models import ModelStore
from restride_server.store.objects import FolderObjects
from tests.refusals import failed, refused
from tests.servers import run_restride
from tests.store.models import filled, value_of

SQUARE = np.arange(4, dtype=np.float32).reshape(2, 2)
TRANSPOSING = {"cpu": {"rule": [{"match": "w", "from": "OI", "to": "IO"}]}}


@pytest.fixture
def local(tmp_path):
    with restride.connect(store=tmp_path / "store") as client:
        yield client


def folder_of(path, tensors, config, vocabulary="one\n"):
    path.mkdir()
    save_file(tensors, path / "model.safetensors")
    (path / "config.json").write_text(json.dumps(config))
    (path / "vocab.txt").write_text(vocabulary)
    return path


def pulled(client, name, path):
    """The newest version's config and vocabulary."""
    client.pull(name, path, format="folder")
    config, vocabulary = path / "config.json", path / "vocab.txt"
    return config.exists() and json.loads(config.read_text()), vocabulary.exists() and vocabulary.read_text()


def never_called(*_):
    pytest.fail("data was sent")


@pytest.mark.parametrize("flag", [True, np.True_, np.array(True), torch.tensor(True)], ids=repr)
def test_a_bool_is_no_count_version_or_rank(local, flag):
    for value in 1, 2:
        local.publish("m", filled(value))
    for call in (
        lambda: local.publish("m", filled(3), keep=flag),
        lambda: local.delete("m", flag),
        lambda: local.fetch("m", flag),
        lambda: local.fetch("m", shard=(flag, 2)),
        lambda: local.watch("m", after=flag),
        lambda: restride.connect(store="unused", cache_limit=flag),
    ):
        with refused("INVALID_ARGUMENT", "bool"):
            call()
    assert local.list_models() == {"m": [1, 2]}


def test_targets_carry_over_until_they_are_cleared(store, name):
    store.publish(name, {"w": SQUARE}, targets=TRANSPOSING)
    for step in 1, 2:
        store.publish(name, {"w": SQUARE + step}, keep=1)
        assert np.array_equal(store.fetch(name, device="cpu")["w"], SQUARE.T + step)
    with refused("RULE_MATCHES_NOTHING", "carries over"):
        store.publish(name, {"other": SQUARE}, progress=never_called)
    for targets in {}, None:
        store.publish(name, {"w": SQUARE}, targets=targets)
        assert np.array_equal(store.fetch(name, device="cpu")["w"], SQUARE)


def test_targets_do_not_carry_over_to_their_own_result(local):
    local.publish("m", {"w": SQUARE}, targets=TRANSPOSING)
    with refused("INVALID_TARGET", "converted"):
        local.publish("m", local.fetch("m", device="cpu"))


def test_push_carries_over_unless_it_is_told_not_to(local, tmp_path):
    local.publish("m", {"w": SQUARE}, config={"width": 2}, targets=TRANSPOSING)
    np.savez(tmp_path / "next.npz", w=SQUARE)
    for flags, expected, config in ([], SQUARE.T, {"width": 2}), (["--no-targets", "--no-config"], SQUARE, False):
        assert run_restride("push", tmp_path / "next.npz", "m", "--store", tmp_path / "store", *flags).returncode == 0
        assert np.array_equal(local.fetch("m", device="cpu")["w"], expected)
        assert pulled(local, "m", tmp_path / f"out{len(flags)}")[0] == config


def test_the_config_and_the_tokenizer_carry_over_with_a_true_dtype(store, name, tmp_path):
    store.publish(name, folder_of(tmp_path / "in", {"w": SQUARE}, {"width": 2, "dtype": "float32"}))
    store.publish(name, {"w": SQUARE.astype(np.float16)}, keep=1)
    assert pulled(store, name, tmp_path / "out") == ({"width": 2, "dtype": "float16"}, "one\n")


KIND = {"model_type": "a", "vocab_size": 2}


@pytest.mark.parametrize("change", [{}, {"pad_token_id": 1}])
@pytest.mark.parametrize("tensors", [{"w": SQUARE}, {"w": SQUARE, "experts": SQUARE + 1}], ids=["same", "regrouped"])
def test_the_tokenizer_carries_over_to_the_same_kind_of_model(local, tmp_path, change, tensors):
    stored = {"w": SQUARE, "h.0.attn.bias": np.ones((9, 9)), **({"experts.0": SQUARE} if len(tensors) > 1 else {})}
    local.publish("m", folder_of(tmp_path / "in", stored, KIND | {"pad_token_id": 0}))
    local.publish("m", tensors, config=KIND | change, keep=1)
    assert pulled(local, "m", tmp_path / "out") == (KIND | change, "one\n")


@pytest.mark.parametrize(
    ("tensors", "change"),
    [({"w": SQUARE}, {"vocab_size": 3}), ({"w": SQUARE}, {"model_type": "b"}), ({"base_model.w": SQUARE}, {})],
)
def test_another_kind_of_model_takes_no_tokenizer_and_cannot_delete_it_unasked(local, tmp_path, tensors, change):
    local.publish("m", folder_of(tmp_path / "in", {"w": SQUARE}, KIND))
    with refused("INVALID_ARGUMENT", "without keep"):
        local.publish("m", tensors, config=KIND | change, keep=1)
    local.publish("m", tensors, config=KIND | change)
    assert pulled(local, "m", tmp_path / "out") == (KIND | change, False)


def test_a_checkpoint_with_no_tokenizer_keeps_its_own_files_and_gets_the_rest(local, tmp_path):
    local.publish("m", folder_of(tmp_path / "in", {"w": SQUARE}, KIND))
    checkpoint = folder_of(tmp_path / "step", {"w": -SQUARE}, KIND, "{}")
    (checkpoint / "vocab.txt").rename(checkpoint / "generation_config.json")
    local.publish("m", checkpoint, keep=1)
    assert pulled(local, "m", tmp_path / "out") == (KIND, "one\n")
    assert (tmp_path / "out/generation_config.json").exists()


def test_a_copy_of_a_tied_state_dict_is_still_the_model_of_its_folder(local, tmp_path):
    local.publish("m", folder_of(tmp_path / "in", {"wte.weight": SQUARE}, KIND))
    local.publish("m", {"wte.weight": SQUARE + 1, "lm_head.weight": SQUARE + 1}, keep=1)
    assert pulled(local, "m", tmp_path / "out") == (KIND, "one\n")
    with refused("INVALID_ARGUMENT", "lm_head.weight"):
        local.publish("m", {"wte.weight": SQUARE, "lm_head.weight": SQUARE + 1})


def test_a_whole_folder_replaces_a_damaged_version(local, tmp_path):
    folder = folder_of(tmp_path / "in", {"w": SQUARE}, KIND)
    local.publish("m", folder)
    next((tmp_path / "store").rglob("*.safetensors")).unlink()
    assert local.publish("m", folder, keep=1) == 2


def test_a_wrapped_module_takes_its_own_state_dict(local):
    trainer, worker = (torch.nn.DataParallel(torch.nn.Linear(2, 2)) for _ in range(2))
    for name, source in ("own", trainer.state_dict()), ("plain", trainer):
        torch.nn.init.normal_(trainer.module.weight)
        local.publish(name, source)
        local.fetch(name, into=worker, like=worker)
        assert torch.equal(worker.module.weight, trainer.module.weight)


def test_tensors_that_fit_no_config_become_a_folder_only_with_one(local, tmp_path):
    recipe = {"rule": [{"match": "w", "rename": "v"}], "config": {"model_type": "c"}, "require": {"model_type": ["b"]}}
    local.publish("m", folder_of(tmp_path / "in", {"w": SQUARE}, KIND))
    local.publish("fetched", local.fetch("m", recipe=recipe))
    local.prepare(tmp_path / "in", file := tmp_path / "v.safetensors", recipe=recipe)
    local.publish("file", file)
    for number, (call, source) in enumerate([(local.prepare, file), (local.pull, "file"), (local.pull, "fetched")]):
        with refused("REQUIREMENT_NOT_MET", "no config fits"):
            call(source, tmp_path / "out")
        call(source, tmp_path / f"out{number}", config={"model_type": "mine"})
    local.restore(file, tmp_path / "back")
    assert json.loads((tmp_path / "back/config.json").read_text()) == KIND


@pytest.mark.parametrize(
    "changed",
    [
        {"w": SQUARE[:1], "head": SQUARE[:1]},
        {"w": SQUARE, "head": SQUARE, "more": SQUARE + 1},
        {"w": SQUARE, "head": SQUARE + 1},
        {"w": SQUARE.astype(np.int8)},
        {"renamed": SQUARE},
    ],
    ids=["shape", "added", "untied", "quantized", "renamed"],
)
def test_a_config_does_not_carry_over_to_another_model(local, tmp_path, changed):
    local.publish("m", {"w": SQUARE, "head": SQUARE}, config={"width": 2})
    with refused("INVALID_ARGUMENT", "m@1", "config={}"):
        local.publish("m", changed, progress=never_called)
    assert local.publish("m", changed, config={}) == 2
    assert pulled(local, "m", tmp_path / "out") == (False, False)


def test_an_unrelated_model_takes_no_config_and_cannot_delete_it_unasked(local, tmp_path):
    local.publish("m", {"w": SQUARE}, config={"width": 2})
    with refused("INVALID_ARGUMENT", "config={}"):
        local.publish("m", {"other": np.ones(7)}, keep=1)
    local.publish("m", {"other": np.ones(7)})
    assert pulled(local, "m", tmp_path / "out") == (False, False)


def test_a_module_names_a_tied_tensor_twice_and_is_still_the_model_of_its_file(local, tmp_path):
    local.publish("m", folder_of(tmp_path / "in", {"w": SQUARE}, {"width": 2}))
    for tensors in {"head": SQUARE, "w": SQUARE}, {"w": SQUARE}:
        local.publish("m", tensors, keep=1)
    assert pulled(local, "m", tmp_path / "out") == ({"width": 2}, "one\n")


def test_a_rollback_has_its_own_config_and_files_and_the_current_targets(store, name, tmp_path):
    store.publish(name, folder_of(tmp_path / "old", {"w": SQUARE}, {"theta": 1}, "old\n"))
    store.publish(name, folder_of(tmp_path / "new", {"w": -SQUARE}, {"theta": 2}, "new\n"), targets=TRANSPOSING)
    store.publish(name, store.fetch(name, version=1), keep=1)
    assert pulled(store, name, tmp_path / "out") == ({"theta": 1}, "old\n")
    assert np.array_equal(store.fetch(name, device="cpu")["w"], SQUARE.T)


def test_fetched_weights_take_no_files_from_another_model_with_their_number(local, tmp_path):
    local.publish("a", {"w": SQUARE}, config={"model_type": "a"})
    local.publish("b", folder_of(tmp_path / "b", {"w": SQUARE}, {"model_type": "b"}))
    local.publish("b", local.fetch("a"))
    assert pulled(local, "b", tmp_path / "out") == ({"model_type": "a"}, False)


@pytest.mark.parametrize(
    "part",
    [{"w": np.ones(0), "b": np.ones(0)}, {"w": np.ones(0), "b": np.ones(2)}, {"b": np.ones(2)}],
    ids=["no values", "one emptied", "a subset"],
)
def test_keep_deletes_nothing_for_a_part_of_a_model(store, name, part):
    store.publish(name, {"w": SQUARE, "b": np.ones(2)})
    with refused("INVALID_ARGUMENT", "keep"):
        store.publish(name, part, keep=1)
    assert store.list_models()[name] == [1]


def test_keep_deletes_nothing_for_a_shard(local):
    local.publish("m", {"w": SQUARE})
    halving = {"recipe": {"rule": [{"match": "w", "from": "OI", "shard": "O"}]}, "shard": (0, 2)}
    for shard in local.fetch("m", **halving), local.convert({"w": SQUARE}, **halving):
        with refused("INVALID_ARGUMENT", "shard"):
            local.publish("m", shard, keep=1)


def test_keep_deletes_nothing_for_a_small_part_with_a_new_tensor(local):
    local.publish("m", {"w": np.ones((4, 4)), "b": np.ones(2)})
    with refused("INVALID_ARGUMENT", "keep"):
        local.publish("m", {"b": np.ones(2), "step": np.ones(1)}, keep=1)


def test_keep_deletes_nothing_for_a_version_that_was_written_wrongly(local, monkeypatch):
    local.publish("m", filled(1))
    upload = FolderObjects.upload

    def upload_and_decay(self, key, *given):
        upload(self, key, *given)
        if key.endswith(".safetensors"):
            self.path_of(key).write_bytes(self.read(key)[:-5] + b"decay")

    monkeypatch.setattr(FolderObjects, "upload", upload_and_decay)
    with failed("DAMAGED_TENSOR"):
        local.publish("m", filled(2), keep=1)
    assert value_of(local.fetch("m")) == 1


def test_keep_does_not_count_a_version_that_overtook_its_own(local, tmp_path):
    for model in filled(1), filled(2), {}:
        local.publish("m", model)
    ModelStore(tmp_path / "store").keep_newest("m", 1, published=2)
    assert local.list_models() == {"m": [2, 3]}


def test_an_optimizer_step_during_a_publish_makes_no_version(store, name):
    model = torch.nn.Linear(4, 4)
    model(torch.ones(4)).sum().backward()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    store.publish(name, model)
    for source in model, model.state_dict():
        with failed("SOURCE_CHANGED", "weight"):
            store.publish(name, source, keep=1, progress=lambda *_: optimizer.step())
    assert store.list_models()[name] == [1]


def test_tensors_of_inference_mode_have_no_counter_and_are_published(local):
    with torch.inference_mode():
        weights = {"w": torch.ones(2)}
    assert local.publish("m", weights) == 1


def test_the_digests_are_those_of_the_stored_bytes_whatever_changes_meanwhile(store, name):
    weights = filled(1)
    store.publish(name, weights, progress=lambda *_: [tensor.fill(2) for tensor in weights.values()])
    # A conversion checks the digest of each tensor that it reads.
    assert set(np.concatenate(list(store.fetch(name, dtype="float16").values())).tolist()) <= {1, 2}
