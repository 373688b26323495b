"""`pull`, and the commands."""

import json
import os
import pty
import subprocess

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import restride
from tests.servers import RESTRIDE
from tests.store.models import SHARDED, layers


@pytest.fixture
def folder(tmp_path):
    """Its dtypes alternate and are large, so a bundle and a plain file hold its tensors in very different orders."""
    (folder := tmp_path / "source").mkdir()
    model = layers() | {f"z.{index}": np.full(3 << 20, index, ("f4", "i4")[index % 2]) for index in range(3)}
    save_file(model, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"dtype": "float32", "width": 64}))
    (folder / "tokenizer (copy).json").write_text("{}")
    (folder / "train.py").write_text("")
    return folder


def contents(path):
    return {each.name: each.read_bytes() for each in path.iterdir()} if path.is_dir() else path.read_bytes()


def test_pull_writes_the_bytes_that_prepare_does(store, embedded, name, folder, tmp_path):
    store.publish(name, folder)
    cases = [
        {},
        {"format": "bundle"},
        {"format": "pytorch"},
        {"format": "safetensors", "device": "cuda:1"},
        {"format": "bundle", "recipe": SHARDED, "shard": (1, 2), "alignment": 4096, "max_bucket_size": 1 << 20},
        {"format": "folder", "max_file_size": 13 << 20, "config": {"width": 1}},
        {"format": "folder", "dtype": "float16", "recipe": {"file_stem": "weights", "config": {"d": "{width}"}}},
    ]
    for index, options in enumerate(cases):
        pulled, prepared = tmp_path / f"pulled-{index}", tmp_path / f"prepared-{index}"
        assert store.pull(name, pulled, **options) == (1, embedded.prepare(folder, prepared, **options))
        assert contents(pulled) == contents(prepared), options
    assert "tokenizer (copy).json" in contents(pulled) and "train.py" not in contents(pulled)


def test_a_dry_run_converts_nothing(store_servers, embedded, name, folder):
    server = store_servers("folder")
    with restride.connect(server.address) as client:
        client.publish(name, folder)
        before = server.metric("restride_conversions_total")
        options = {"dtype": "float16", "dry_run": True}
        assert client.pull(name, "", **options) == (1, embedded.prepare(folder, "", **options))
    assert server.metric("restride_conversions_total") == before


@pytest.mark.parametrize("flag", ["--store", "--server"])
def test_the_commands_push_pull_list_and_delete(flag, run_cli, store_servers, name, folder, tmp_path):
    def run(*arguments):
        outcome = run_cli(
            *arguments, flag, tmp_path / "store" if flag == "--store" else store_servers("folder").address
        )
        assert outcome.exit_code == 0, outcome.stderr
        return outcome.stdout

    (tmp_path / "half.toml").write_text('dtype = "float16"\n[config]\nsize = "{width}"')
    assert run("push", folder, name, "--target", f"cuda={tmp_path}/half.toml") == f"Published {name}@1.\n"
    assert [json.loads(run("push", folder, name, "--json"))["version"] for _ in range(3)] == [2, 3, 4]
    assert run("delete", f"{name}@2") == f"Deleted {name}@2.\n"
    assert f"{name}  1, 3-4" in run("list")

    assert f"Wrote {name}@1" in run("pull", f"{name}@1", tmp_path / "out", "--device", "cuda:0", "--format", "folder")
    expected = load_file(folder / "model.safetensors")["layers.0.weight"].astype(np.float16)
    assert np.array_equal(load_file(tmp_path / "out/model.safetensors")["layers.0.weight"], expected)
    assert json.loads((tmp_path / "out/config.json").read_text()) == {"size": 64}
    assert json.loads(run("pull", name, "--dry-run", "--json"))["version"] == 4

    assert json.loads(run("delete", name, "--all", "--json"))["versions"] == [1, 3, 4]
    assert name not in json.loads(run("list", "--json"))


def test_a_flag_beats_the_variables_and_two_places_are_refused(run_cli, server, tmp_path, monkeypatch):
    assert "--store" in run_cli("list").stderr
    monkeypatch.setenv("RESTRIDE_STORE", str(tmp_path))
    assert run_cli("list").stdout == "The store has no models.\n"
    monkeypatch.setenv("RESTRIDE_SERVER", server.address)
    assert "both set" in run_cli("list").stderr
    assert run_cli("list", "--store", tmp_path).exit_code == 0
    assert "NO_STORE" in run_cli("list", "--server", server.address).stderr


@pytest.mark.parametrize("model", ["policy@", "policy@latest", "policy@0", "policy@-1"])
def test_a_mistyped_version_deletes_nothing(model, run_cli, tmp_path):
    client = restride.connect(store=tmp_path)
    client.publish("policy", layers())
    assert run_cli("delete", model, "--store", tmp_path).exit_code
    assert client.list_models() == {"policy": [1]}


def test_push_and_pull_show_progress_on_a_terminal(folder, tmp_path):
    for title, arguments in ("Publishing", ["push", folder, "m"]), ("Fetching", ["pull", "m", tmp_path / "out"]):
        screen, terminal = pty.openpty()
        command = [*RESTRIDE, *arguments, "--store", tmp_path / "store"]
        subprocess.run(command, stderr=terminal, check=True, timeout=60, env={**os.environ, "TERM": "xterm"})
        shown = os.read(screen, 1 << 16).decode(errors="replace")
        os.close(screen), os.close(terminal)
        assert title in shown and "MiB" in shown


def test_a_module_that_was_built_from_a_config_is_published_as_save_pretrained_would(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=11, **sizes))
    client = restride.connect(store=tmp_path / "store")
    client.publish("policy", model, dtype="bfloat16")
    client.pull("policy", tmp_path / "ours")
    model.bfloat16().save_pretrained(tmp_path / "theirs")
    ours, theirs = (json.loads((tmp_path / name / "config.json").read_text()) for name in ("ours", "theirs"))
    assert (ours["architectures"], ours["dtype"]) == (theirs["architectures"], theirs["dtype"])
