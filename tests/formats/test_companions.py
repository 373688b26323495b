"""Which files belong to a model, and what is refused as only a part of one."""

import io
import json
import os

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save

import restride
from tests.refusals import refused

ONES = np.ones((2, 2), np.float32)
BODY, HEAD = save({"body.weight": ONES}), save({"head.weight": 2 * ONES})
SHARDED = {
    "model.safetensors.index.json": {"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}},
    "one.safetensors": save({"a": ONES}),
    "two.safetensors": save({"b": ONES}),
}
MODULES = {
    "model.safetensors": BODY,
    "modules.json": [{"path": ""}, {"path": "parts/1_Dense"}, {"path": "2_Normalize"}],
    "parts/1_Dense/config.json": {},
    "parts/1_Dense/model.safetensors": HEAD,
}
PRIVATE = [".env", "ds_config.json", "optimizer.pt", "token", "train.jsonl", "train.py", "training_args.bin"]


def make(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return folder


def files_of(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def store(tmp_path):
    with restride.connect(store=tmp_path / "store") as client:
        yield client


@pytest.fixture
def carry(store, tmp_path):
    """Prepares a folder, and publishes and pulls it. Gives the files of the result, and what was left out."""

    def run(files, **options):
        source = make(tmp_path / "source", files)
        manifest = store.prepare(source, tmp_path / "out", **options)
        store.publish("m", source)
        store.pull("m", tmp_path / "pulled", **options)
        assert files_of(tmp_path / "pulled") == files_of(tmp_path / "out")
        restride.verify(tmp_path / "out")
        return files_of(tmp_path / "out"), list(manifest.file.left_out)

    return run


@pytest.mark.parametrize(
    "own",
    [
        MODULES,
        {"LICENSE": b"", "NOTICE.txt": b"", "hf_quant_config.json": {}, "qformer_tokenizer/vocab.txt": b""},
        {"adapter_config.json": {}, "adapter_model.safetensors": save({"lora_A": ONES})},
        {"head.safetensors": HEAD},
        {"config.json": {"vision": {"stats": "assets/stats.npy"}}, "assets/stats.npy": b""},
        {
            "tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["words.Slow", None]}},
            "words.py": b"from . import a\nfrom .deep.b import (\n B)\nFILES = {'vocab_file': 'words.dat'}\n1 / 0",
            "words.dat": b"",
            "a.py": b"from .words import FILES\nfrom .newer import c",
            "newer.py": b"from .last import d\nnot yet Python",
            "last.py": b"",
            "deep/__init__.py": b"",
            "deep/b.py": b"def f():\n from ..up import x\n from ...outside import y",
            "up.py": b"",
        },
        {
            "modules.json": [{"path": "", "type": "custom.Module"}],
            "custom.py": b"",
            "router_config.json": {"types": {"query_0_Dense": "sentence_transformers.Dense"}},
            "query_0_Dense/config.json": {},
        },
    ],
    ids=["modules", "side files", "adapter", "head", "named", "code", "router"],
)
def test_a_folder_keeps_the_models_files_and_lists_the_rest(carry, own):
    config = {"_name_or_path": "train.py", "train_file": "train.jsonl", "pooling": "token", "env": ".env"}
    own = {"model.safetensors": BODY, "config.json": config, **own}
    others = dict.fromkeys([*PRIVATE, "checkpoint-5/tokenizer.json"], b"secret")
    others |= {"optimizer.safetensors": HEAD, "best.safetensors": BODY, "inputs.safetensors": save({"ids": ONES})}
    found, left_out = carry(own | others, dtype="float16")
    assert found.keys() == own.keys()
    assert left_out == sorted(name.replace("tokenizer.json", "") for name in others)


def test_an_adapter_stays_the_model_when_a_head_lies_beside_it(carry):
    files = {"adapter_config.json": {}, "adapter_model.safetensors": BODY, "value_head.safetensors": HEAD}
    assert carry(files)[0].keys() == files.keys()


def test_the_command_names_all_that_stayed_behind(run_cli, tmp_path):
    names = [f"notes-on-experiment-{number}.txt" for number in range(20)]
    source = make(tmp_path / "source", MODULES | dict.fromkeys([*names, "parts/1_Dense/run.log"], b""))
    shown = run_cli("prepare", source, tmp_path / "out").stdout
    assert all(name in shown for name in [*names, "parts/1_Dense/run.log"])


def test_a_lone_file_neither_takes_nor_names_its_neighbours(embedded, tmp_path):
    make(tmp_path, {"mine.safetensors": BODY, "other.safetensors": HEAD, "taxes.pdf": b""})
    file = embedded.prepare(tmp_path / "mine.safetensors", tmp_path / "out").file
    assert (list(file.folder_files), file.left_out) == (["model.safetensors"], [])


def test_restore_keeps_the_modules_and_the_name_of_the_weights(embedded, tmp_path):
    files = {name.replace("model.s", "weights.s") if "/" not in name else name: data for name, data in MODULES.items()}
    embedded.prepare(make(tmp_path / "source", files), tmp_path / "out", recipe={"file_stem": "other"})
    embedded.restore(tmp_path / "out", tmp_path / "back")
    assert files_of(tmp_path / "back").keys() == files.keys()


def test_reverse_takes_further_weights_from_the_trained_model(embedded, tmp_path):
    dense = {"parts/1_Dense/model.safetensors": save({"head.weight": 3 * ONES})}
    original, trained = make(tmp_path / "original", MODULES), make(tmp_path / "trained", MODULES | dense)
    embedded.prepare(trained, tmp_path / "out", reverse=True, like=original)
    assert dense.items() <= files_of(tmp_path / "out").items()


@pytest.mark.parametrize("path", ["../elsewhere", "/elsewhere", "a/../../elsewhere", "..\\elsewhere"])
def test_a_module_outside_the_folder_is_refused(carry, path):
    with refused("INVALID_FILE", "modules.json", "elsewhere"):
        carry({"model.safetensors": BODY, "modules.json": [{"path": path}]})


def test_a_name_or_a_link_never_brings_a_file_from_outside(carry, tmp_path):
    make(tmp_path, {"private.txt": b"secret", "base/vocab.txt": b"shared"})
    files = {"model.safetensors": BODY, "config.json": {"a": "../private.txt", "b": str(tmp_path / "private.txt")}}
    (make(tmp_path / "source", files) / "vocab.txt").symlink_to("../base/vocab.txt")
    assert carry(files)[0].keys() == {*files, "vocab.txt"}
    (tmp_path / "source/LICENSE").symlink_to("../private.txt")
    with refused("INVALID_FILE", "LICENSE", "outside"):
        carry(files)


def test_weights_beside_the_index_are_carried_or_stop_the_job(carry, embedded, tmp_path):
    extra = save({"mtp.proj": ONES})
    found, left_out = carry(SHARDED | {"mtp.safetensors": extra, "consolidated.safetensors": BODY})
    assert (found["mtp.safetensors"], left_out) == (extra, ["consolidated.safetensors"])
    with refused("AMBIGUOUS_SOURCE", "mtp.safetensors"):
        embedded.prepare(tmp_path / "source", tmp_path / "one.safetensors")
    with refused("AMBIGUOUS_SOURCE", "mtp.safetensors"):
        embedded.convert(tmp_path / "source")
    assert list(embedded.convert(tmp_path / "source/model.safetensors.index.json")) == ["a", "b"]
    with refused("DUPLICATE_NAME", "mtp.safetensors"):
        carry({}, recipe={"file_stem": "mtp"})
    with refused("AMBIGUOUS_SOURCE", "model-00003-of-00003.safetensors"):
        carry({"model-00003-of-00003.safetensors": HEAD})


@pytest.mark.parametrize("name", ["real.safetensors", "weights/real.safetensors"])
def test_the_file_that_the_config_names_is_read(carry, tmp_path, name):
    found, _ = carry({"model.safetensors": BODY, name: HEAD, "config.json": {"transformers_weights": name}})
    written = json.loads(found["config.json"])["transformers_weights"]
    assert list(load_file(tmp_path / "out" / written)) == ["head.weight"]
    (tmp_path / "source" / name).unlink()
    with refused("FILE_NOT_FOUND", "transformers_weights", name):
        carry({})


def test_a_shard_from_another_save_is_refused(embedded, tmp_path):
    assert list(embedded.convert(make(tmp_path, SHARDED | {"one.safetensors": save({"a": ONES, "c": ONES})}))) == [
        *"acb"
    ]
    with refused("SHARDS_MISMATCH", "one.safetensors", "another save"):
        embedded.convert(make(tmp_path, {"one.safetensors": save(dict.fromkeys("abc", ONES))}))
    with refused("SHARDS_MISMATCH"):
        restride.load(tmp_path)


def test_a_head_is_not_taken_for_a_model_whose_shards_are_missing(embedded, tmp_path):
    make(tmp_path, {"model.safetensors.index.json": SHARDED["model.safetensors.index.json"], "head.safetensors": HEAD})
    with refused("MISSING_SHARD", "head.safetensors lacks"):
        embedded.convert(tmp_path)


@pytest.mark.parametrize(
    ("files", "name", "whole"),
    [
        (SHARDED, "one.safetensors", "model.safetensors.index.json"),
        ({"model-00001-of-00002.safetensors": BODY}, "model-00001-of-00002.safetensors", "index"),
        (dict.fromkeys(["rank0.safetensors", "rank1.safetensors"], BODY), "rank1.safetensors", "rank0.safetensors"),
    ],
)
def test_one_file_of_several_is_neither_published_nor_made_a_folder(store, tmp_path, files, name, whole):
    source = make(tmp_path / "source", files) / name
    with refused("PARTIAL_CHECKPOINT", whole):
        store.publish("m", source)
    with refused("PARTIAL_CHECKPOINT", whole):
        store.prepare(source, tmp_path / "out")
    assert store.list_models() == {}


@pytest.mark.filterwarnings("ignore")
def test_one_ranks_file_of_a_distributed_checkpoint_is_refused(embedded, tmp_path):
    import torch.distributed.checkpoint as dcp

    state = {"w": torch.ones(2, 2)}
    dcp.save(state, checkpoint_id=tmp_path / "dcp")
    dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path / "ranks"), save_distributed=True))
    dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path / "whole")))
    pieces = {"DCP_SHARDING_INFO": json.dumps({"w": {"saved_offsets": [2, 0]}})}
    make(tmp_path, {"renamed.safetensors": save({"w": ONES}, pieces)})
    [shard] = tmp_path.glob("ranks/shard-*")
    for source in ("dcp/__0_0.distcp", shard, "ranks", "renamed.safetensors"):
        with refused("PARTIAL_CHECKPOINT", "whole folder"):
            embedded.convert(tmp_path / source)
    assert list(embedded.convert(tmp_path / "whole")) == list(embedded.convert(tmp_path / "dcp")) == ["w"]


@pytest.mark.parametrize(
    "beside",
    [
        {"head": {"fc.weight": torch.ones(3, 2), "classifier.weight": torch.ones(5, 3)}},
        {"critic": {"fc.weight": torch.ones(2, 2)}},
        {"heads": [{"inner": {"proj": torch.ones(3, 2)}}]},
        {"head_ema": {"fc.weight": torch.ones(3, 2)}},
    ],
)
def test_a_checkpoint_with_a_second_module_asks_for_a_key(embedded, tmp_path, beside):
    torch.save({"state_dict": {"fc.weight": torch.ones(2, 2)}, **beside}, tmp_path / "m.pt")
    with refused("AMBIGUOUS_SOURCE", *beside, "key="):
        embedded.convert(tmp_path / "m.pt")


@pytest.mark.parametrize("key", ["random_projection", "head_config", "optimus_decoder", "criterion"])
def test_a_weight_matrix_is_not_dropped_for_a_word_in_its_entrys_key(embedded, tmp_path, key):
    torch.save({"model": {"fc.weight": torch.ones(2, 2)}, key: {"weight": torch.ones(3, 3)}}, tmp_path / "m.pt")
    with refused("AMBIGUOUS_SOURCE", key):
        embedded.convert(tmp_path / "m.pt")


def test_a_training_loops_own_tensors_need_no_key(embedded, tmp_path):
    model = {"fc.weight": torch.ones(2, 2)}
    beside = {"criterion": {"weight": torch.ones(4)}, "stats": {"confusion": torch.ones(4, 4)}}
    beside |= {"adam": {"state": {0: {"exp_avg": torch.ones(2, 2)}}}, "teacher": {"weight": torch.ones(3, 3)}}
    torch.save({"model": model, **beside}, tmp_path / "m.pt")
    assert list(embedded.convert(tmp_path / "m.pt")) == ["fc.weight"]


def test_neither_code_nor_a_config_brings_a_private_file(carry):
    literals = ["hf_token.txt", "credentials.json", "gcp-key.json", "a.jsonl", "a.pem", "a.key", "a.env", "a.log"]
    literals += ["train.csv", "secrets/a.txt", ".hidden.txt"]
    kept = ["keypoints.json", "my_tokenizer.dat", "my_special_tokens.txt", "pretrained.npy", "else.txt"]
    code = f"""
FILES = {literals + kept[:-1]}
API_KEY_FILE = "b.txt"
login({{"password": "c.txt"}}, token="d.txt")
if __name__ == "__main__":
    open("e.txt")
else:
    open("else.txt")
"""
    config = {"auto_map": {"AutoModel": "net.M"}, "openai_key_file": "f.txt", "apiKey": "g.txt", "a": "passwords.txt"}
    own = {"model.safetensors": BODY, "config.json": config, "net.py": code.encode(), **dict.fromkeys(kept, b"")}
    private = [*literals, "passwords.txt", *(f"{letter}.txt" for letter in "bcdefg")]
    found, left_out = carry(own | dict.fromkeys(private, b"secret"))
    assert found.keys() == own.keys()
    assert left_out == sorted(name.replace("/a.txt", "/") for name in private)


def test_a_modules_shards_are_carried_whatever_its_tensors_are_called(carry):
    index = {"weight_map": {"embed_tokens.key": "one.safetensors"}}
    files = {"modules.json": [{"path": "a"}], "a/model.safetensors.index.json": index, "a/one.safetensors": HEAD}
    assert carry({"model.safetensors": BODY, **files})[1] == []


ADAPTER = {"adapter_config.json": {}, "adapter_model.safetensors": save({"lora_A": ONES})}
RENAME_BODY = {"rule": [{"match": "body.weight", "rename": "trunk.weight"}]}
SHARD_ALL = {"rule": [{"match": "*.weight", "from": "OI", "shard": "O"}]}
CONV = {"head.safetensors": save({"conv.weight": np.ones((4, 3, 2, 2), np.float32)})}


@pytest.mark.parametrize(
    ("beside", "options"),
    [
        (ADAPTER, {"recipe": RENAME_BODY}),
        (ADAPTER, {"recipe": SHARD_ALL, "shard": (0, 2)}),
        ({"head.safetensors": HEAD}, {"recipe": SHARD_ALL, "shard": (0, 2)}),
        ({"head.safetensors": HEAD}, {"recipe": {"rule": [{"match": "*.weight", "from": "OI", "to": "IO"}]}}),
        ({"head.safetensors": HEAD}, {"recipe": {"names": {"weight": "kernel"}}}),
        (CONV, {"preset": "channels-last"}),
    ],
)
def test_further_weights_that_would_miss_the_conversion_stop_a_folder(store, tmp_path, beside, options):
    source = make(tmp_path / "source", {"model.safetensors": BODY, "config.json": {}, **beside})
    store.publish("m", source)
    for job, model in ((store.prepare, source), (store.pull, "m")):
        with refused("REQUIREMENT_NOT_MET", max(beside)):
            job(model, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("beside", "options"),
    [
        (ADAPTER, {"recipe": {"rule": [{"match": "*", "dtype": "float16"}]}}),
        ({"head.safetensors": HEAD}, {"recipe": RENAME_BODY}),
        ({"head.safetensors": HEAD}, {"recipe": SHARD_ALL}),
        ({"head.safetensors": HEAD}, {"preset": "channels-last"}),
        (MODULES, {"recipe": SHARD_ALL, "shard": (0, 2)}),
    ],
)
def test_further_weights_that_the_conversion_does_not_concern_are_carried(store, tmp_path, beside, options):
    source = make(tmp_path / "source", {"model.safetensors": BODY, "config.json": {"a": 1}, **beside})
    store.publish("m", source)
    for job, model in ((store.prepare, source), (store.pull, "m")):
        job(model, tmp_path / "out", **options)
        assert files_of(tmp_path / "out").keys() == files_of(source).keys()


def test_reverse_keeps_the_originals_adapter_but_refuses_one_for_the_converted_model(embedded, tmp_path):
    original = make(tmp_path / "original", {"model.safetensors": BODY, "config.json": {}, **ADAPTER})
    trained = make(tmp_path / "trained", {"model.safetensors": save({"trunk.weight": ONES}), "config.json": {}})
    embedded.prepare(trained, tmp_path / "out", reverse=True, like=original, recipe=RENAME_BODY)
    with refused("REQUIREMENT_NOT_MET", "adapter_model"):
        embedded.prepare(make(trained, ADAPTER), tmp_path / "out", reverse=True, like=original, recipe=RENAME_BODY)


def test_links_may_lead_into_the_weights_cache_unless_that_holds_the_home(embedded, tmp_path, monkeypatch):
    make(tmp_path / "cache", {"0/abc": BODY, "1/abc": {}})
    (source := tmp_path / "source").mkdir()
    (source / "model.safetensors").symlink_to("../cache/0/abc")
    (source / "tokenizer.json").symlink_to("../cache/1/abc")
    assert "tokenizer.json" in embedded.prepare(source, tmp_path / "out").file.folder_files
    for home in ("cache", "cache/me"):
        monkeypatch.setenv("HOME", str(tmp_path / home))
        with refused("INVALID_FILE", "tokenizer.json", "outside"):
            embedded.prepare(source, tmp_path / "out")


def test_numbers_with_gaps_are_not_ranks(store, tmp_path):
    source = make(tmp_path / "source", dict.fromkeys(["lora_rank0.safetensors", "lora_rank8.safetensors"], BODY))
    assert [store.publish("m", path) for path in source.iterdir()] == [1, 2]


def test_a_shard_that_restride_wrote_stays_marked_in_a_folder_and_in_the_store(store, tmp_path):
    for rank in range(2):
        store.prepare({"a.weight": ONES}, tmp_path / f"rank{rank}.safetensors", recipe=SHARD_ALL, shard=(rank, 2))
    store.publish("m", shard := tmp_path / "rank1.safetensors")
    for manifest in (store.prepare(shard, tmp_path / "out"), store.pull("m", tmp_path / "pulled")[1]):
        assert manifest.file.metadata["restride.shard"] == "1/2"


@pytest.mark.parametrize("state", [b"\xff\x00", b"", bytearray(b"x"), io.BytesIO(b"x"), None], ids=type)
def test_the_extra_state_in_a_ranks_file_is_left_out_and_listed(embedded, tmp_path, state):
    ranks = [tmp_path / f"rank{rank}.pt" for rank in range(2)]
    for rank, path in enumerate(ranks):
        torch.save({"fc.weight": torch.full((1, 2), float(rank)), "fc._extra_state": state}, path)
    assert embedded.prepare(ranks[0], "", dry_run=True).file.left_out == ["fc._extra_state"]
    recipe = {"rule": [{"match": "fc.weight", "from": "OI", "shard": "O"}]}
    out = tmp_path / "out.safetensors"
    manifest = embedded.prepare(ranks, out, reverse=True, recipe=recipe, like={"fc.weight": ONES})
    assert load_file(out)["fc.weight"].tolist() == [[0, 0], [1, 1]]
    assert manifest.file.left_out == ["fc._extra_state"]


def test_saved_meta_tensors_serve_as_like_and_are_refused_as_data(store, tmp_path):
    meta = {name: torch.empty(2, 2, device="meta") for name in "ab"}
    torch.save(meta, like := tmp_path / "meta.pt")
    for reverse in (False, True):
        found = store.convert({"a": ONES, "b": 2 * ONES}, like=like, reverse=reverse)
        assert (found["a"].sum(), found["b"].sum()) == (4, 8)
    with refused("TARGET_MISMATCH"):
        store.convert({"a": ONES}, like=like)

    torch.save({"a": torch.ones(2, 2), "b": meta["b"]}, mixed := tmp_path / "mixed.pt")
    into = {name: np.zeros((2, 2), np.float32) for name in "ab"}
    for job in (
        lambda: store.convert(mixed, into=into),
        lambda: store.publish("m", mixed),
        lambda: store.prepare(mixed, tmp_path / "out", dry_run=True),
    ):
        with refused("UNSUPPORTED_TENSOR", "b is a meta tensor"):
            job()
    assert not into["a"].any() and store.list_models() == {}


@pytest.mark.parametrize(("content", "cause"), [(b'{"name": "\xe9"}', "UTF-8"), (b"", "empty")])
def test_a_config_that_is_not_text_is_refused(carry, content, cause):
    with refused("INVALID_CONFIG", "config.json", cause):
        carry({"model.safetensors": BODY, "config.json": content})


@pytest.mark.parametrize("name", ["parts/1_Dense/config.json", "parts/1_Dense/new.txt", "parts/new/a.txt"])
def test_a_folder_is_replaced_only_while_its_subfolders_are_as_written(embedded, tmp_path, name):
    source, out = make(tmp_path / "source", MODULES), tmp_path / "out"
    for _ in range(2):
        embedded.prepare(source, out)
    with refused("OUTPUT_IS_SOURCE"):
        embedded.prepare(out / "parts/1_Dense", out)
    with refused("OUTPUT_HAS_OTHER_FILES"):
        embedded.prepare(source, out, progress=lambda *_: make(out, {name: b"mine"}))
    with refused("OUTPUT_HAS_OTHER_FILES"):
        embedded.prepare(source, out)
    assert (out / name).read_bytes() == b"mine" and sorted(os.listdir(tmp_path)) == ["out", "source"]


def test_a_job_that_dies_between_the_renames_leaves_the_old_folder_for_good(embedded, tmp_path, monkeypatch):
    source, out, rename = make(tmp_path / "source", MODULES), tmp_path / "out", os.rename
    embedded.prepare(source, out)
    before = files_of(out)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(os, "rename", lambda old, new: 1 / 0 if new == out else rename(old, new))
        embedded.prepare(source, out, dtype="float16")
    embedded.prepare(source, tmp_path / "unrelated")
    assert [files_of(kept) for kept in tmp_path.glob("out*")] == [before]


@pytest.mark.parametrize(
    ("output", "reason"),
    [
        ("notes", "OUTPUT_HAS_OTHER_FILES"),
        ("notes/a.safetensors", "OUTPUT_HAS_OTHER_FORMAT"),
        ("missing/out", "CANNOT_WRITE"),
        ("missing/out.pt", "CANNOT_WRITE"),
    ],
)
def test_a_dry_run_refuses_the_outputs_that_the_real_run_does(store, tmp_path, output, reason):
    source = make(tmp_path / "source", MODULES)
    make(tmp_path, {"notes/a.safetensors": b"some text of mine"})
    store.publish("m", source)
    for dry_run in (True, False):
        with refused(reason):
            store.prepare(source, tmp_path / output, dry_run=dry_run)
        with refused(reason):
            store.pull("m", tmp_path / output, dry_run=dry_run)
        with refused("OUTPUT_IS_SOURCE"):
            store.prepare(source, source, dry_run=dry_run)
    store.prepare(source, tmp_path / "new", dry_run=True)
    assert not (tmp_path / "new").exists()
