import json
import os

import numpy as np
import pytest
import safetensors.numpy
import torch

import restride
from tests.refusals import refused

WEIGHTS = {
    "a.weight": np.arange(256, dtype=np.float32).reshape(8, 32),
    "b.weight": np.arange(1024, dtype=np.float32).reshape(16, 64),
    "c.mask": np.arange(3, dtype=np.uint8),
    "d.count": np.array(7),
    "e.empty": np.zeros((0, 2), np.float16),
}
TRANSPOSE = {"rule": [{"match": "*.weight", "from": "OI", "to": "IO"}]}
COPIED = ["generation_config.json", "tokenizer.json", "merges.txt", "additional_chat_templates/tools.jinja"]
SIZES = pytest.mark.parametrize("max_file_size", [None, 2000], ids=["whole", "sharded"])


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    (folder / "additional_chat_templates").mkdir(parents=True)
    safetensors.numpy.save_file(WEIGHTS, folder / "model.safetensors")
    (folder / "config.json").write_text('{"model_type": "mine", "name": "é"}', encoding="utf-8-sig")
    for name in [*COPIED, "README.md", "modeling_mine.py", "trainer_state.json"]:
        (folder / name).write_text("" if name == "merges.txt" else name)
    return folder


def files_of(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write(client, source, max_file_size=None, **options):
    out = source.parent / "out"
    client.prepare(source, out, format="folder", recipe=TRANSPOSE, max_file_size=max_file_size, **options)
    return out


@SIZES
def test_a_folder_is_loaded_verified_and_restored(embedded, source, tmp_path, max_file_size):
    reports = []
    out = write(embedded, source, max_file_size, progress=lambda *report: reports.append(report))
    weights = {name for name in files_of(out) if "safetensors" in name}
    assert files_of(out).keys() - weights == {"config.json", *COPIED}
    assert all(files_of(out)[name] == files_of(source)[name] for name in COPIED)
    assert json.loads((out / "config.json").read_text()) == {"model_type": "mine", "name": "é"}
    assert reports == sorted(reports) and reports[-1] == (sum(each.nbytes for each in WEIGHTS.values()),) * 2

    shards = {path.name: safetensors.numpy.load_file(path) for path in out.glob("*.safetensors")}
    if max_file_size:
        index = json.loads((out / "model.safetensors.index.json").read_text())
        assert index["weight_map"] == {name: file for file, shard in shards.items() for name in shard}
        assert index["metadata"]["total_size"] == reports[-1][1]
        assert sorted(shards) == [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]
        for sizes in ([each.nbytes for each in shard.values() if each.size] for shard in shards.values()):
            assert sum(sizes) <= max_file_size or len(sizes) == 1
    else:
        assert weights == {"model.safetensors"}
    for found in ({name: each for shard in shards.values() for name, each in shard.items()}, restride.load(out)):
        assert found.keys() == WEIGHTS.keys()
        for name, array in WEIGHTS.items():
            np.testing.assert_array_equal(found[name], array.T if "weight" in name else array, strict=True)

    assert len(restride.verify(out).tensors) == len(WEIGHTS)
    embedded.restore(out, tmp_path / "restored.safetensors")
    assert (tmp_path / "restored.safetensors").read_bytes() == (source / "model.safetensors").read_bytes()
    embedded.prepare(out, tmp_path / "again.safetensors")
    np.testing.assert_array_equal(restride.load(tmp_path / "again.safetensors")["b.weight"], WEIGHTS["b.weight"].T)


@pytest.mark.parametrize("max_file_size", [None, 4000], ids=["whole", "sharded"])
def test_transformers_loads_the_folder(embedded, tmp_path, max_file_size):
    import tokenizers
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=8, tie_word_embeddings=True, **sizes)
    model = transformers.LlamaForCausalLM(config).eval()
    source, out = tmp_path / "source", tmp_path / "out"
    config.save_pretrained(source)
    torch.save(model.state_dict(), source / "pytorch_model.bin")
    transformers.GenerationConfig(max_new_tokens=7).save_pretrained(source)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "hello": 5}, "?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template="hello").save_pretrained(source)

    embedded.prepare(source, out, format="folder", max_file_size=max_file_size)
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    assert (len(list(out.glob("*.safetensors"))) > 1) == bool(max_file_size)
    ids = torch.tensor([[1, 5, 2]])
    assert torch.equal(loaded(ids).logits, model(ids).logits)
    assert loaded.generation_config.max_new_tokens == 7
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    assert (tokenizer.convert_tokens_to_ids("hello"), tokenizer.chat_template) == (5, "hello")


def test_the_commands_write_and_read_a_folder(run_cli, source, tmp_path):
    out = tmp_path / "out"
    assert run_cli("prepare", source, f"{out}/", "--format", "folder", "--max-file-size", "2KB").exit_code == 0
    assert "not prepared" not in run_cli("inspect", out).stdout
    assert (
        "model.safetensors.index.json" in json.loads(run_cli("inspect", out, "--json").stdout)["file"]["folder_files"]
    )
    assert "is intact" in run_cli("verify", out).stdout
    assert "byte for byte" in run_cli("restore", out, tmp_path / "restored.safetensors").stdout
    assert "OUTPUT_IS_SOURCE" in run_cli("restore", out, out / "model-00001-of-00003.safetensors").stderr
    assert "format folder" in run_cli("prepare", source, tmp_path / "p.safetensors", "--max-file-size", "2KB").stderr


def test_an_empty_folder_and_an_earlier_output_are_replaced(embedded, source, tmp_path):
    (tmp_path / "out").mkdir(0o700)
    whole = files_of(write(embedded, source))
    assert "model.safetensors" not in files_of(write(embedded, source, 2000))
    assert files_of(write(embedded, source)) == whole
    assert sorted(os.listdir(tmp_path)) == ["out", "source"]
    assert (tmp_path / "out").stat().st_mode & 0o777 == 0o700


def flip_last_byte(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def weights_of(out):
    return max(out.glob("*.safetensors"), key=lambda path: path.stat().st_size)


@SIZES
@pytest.mark.parametrize(
    "change",
    [
        lambda out: (out / "notes.txt").touch(),
        lambda out: (out / ".git").mkdir(),
        lambda out: (out / "additional_chat_templates/mine.jinja").touch(),
        lambda out: (out / "config.json").write_text("{}"),
        lambda out: flip_last_byte(weights_of(out)),
    ],
)
def test_a_folder_with_a_users_work_in_it_is_never_replaced(embedded, source, max_file_size, change):
    out = write(embedded, source, max_file_size)
    change(out)
    before = files_of(out)
    with refused("OUTPUT_HAS_OTHER_FILES"):
        write(embedded, source)
    assert files_of(out) == before


def test_a_file_that_appears_meanwhile_is_kept(embedded, source, tmp_path):
    out = write(embedded, source)
    with refused("OUTPUT_HAS_OTHER_FILES", "notes.txt"):
        write(embedded, source, progress=lambda *_: (out / "notes.txt").touch())
    assert (out / "notes.txt").exists() and sorted(os.listdir(tmp_path)) == ["out", "source"]


def test_a_failure_leaves_the_old_folder_and_nothing_else(embedded, source, tmp_path):
    before = files_of(write(embedded, source))
    with pytest.raises(ZeroDivisionError):
        write(embedded, source, 2000, progress=lambda done, total: 1 / (total - done))
    assert files_of(tmp_path / "out") == before and sorted(os.listdir(tmp_path)) == ["out", "source"]


def test_what_cannot_become_the_folder_is_refused(embedded, source, tmp_path, monkeypatch):
    out = write(embedded, source)
    for same in (source, out):
        with refused("OUTPUT_IS_SOURCE"):
            embedded.prepare(same, same, format="folder")
    with refused("CANNOT_WRITE", "is a file"):
        embedded.prepare(source, source / "README.md", format="folder")
    with refused("INVALID_ARGUMENT", "max_file_size"):
        write(embedded, source, 0)
    with refused("INVALID_RECIPE", "file_stem"):
        embedded.prepare(source, out, recipe={"file_stem": "../model"})
    monkeypatch.chdir(out)
    with refused("CANNOT_WRITE", "current folder"):
        embedded.prepare(source, ".", format="folder")


@pytest.mark.parametrize(
    ("damage", "reason", "word"),
    [
        (lambda out: flip_last_byte(weights_of(out)), "DAMAGED_TENSOR", "b.weight"),
        (lambda out: weights_of(out).unlink(), "MISSING_SHARD", "of-00003"),
        (lambda out: safetensors.numpy.save_file(WEIGHTS, weights_of(out)), "DAMAGED_MANIFEST", "a.weight"),
        (lambda out: (out / "tokenizer.json").unlink(), "DAMAGED_FOLDER", "tokenizer.json"),
    ],
)
def test_damage_to_a_folder_is_named(embedded, source, damage, reason, word):
    damage(out := write(embedded, source, 2000))
    with refused(reason, word):
        restride.verify(out)
