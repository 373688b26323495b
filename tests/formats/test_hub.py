"""Downloads through the real huggingface_hub, from a small hub on loopback."""

import hashlib
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub.hf_api
import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import load_file, save

import restride
from restride.formats.locate import locate
from tests.formats.gguf_files import write_gguf
from tests.refusals import failed

WEIGHTS = save({"w": np.ones(2)})
GATE = "Access to model a/b is restricted. " + "You must be on the authorized list. " * 8 + "Ask for access."


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        if hub.is_silent:
            hub.closing.wait()
            return None
        parts = [unquote(part) for part in urlsplit(self.path).path.split("/")[1:]]
        is_listing = parts[:2] == ["api", "models"]
        owner, name, _, revision, *file = [*parts[2:], "revision", "main"][:4] if is_listing else parts
        if revision in hub.revisions:
            commit = hashlib.sha1(repr(hub.revisions[revision]).encode()).hexdigest()
            hub.commits[commit] = dict(hub.revisions[revision])
        else:
            commit = revision
        if (owner, name) != ("a", "b") or commit not in hub.commits:
            return self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        files = hub.commits[commit]
        if is_listing:
            listing = {"id": "a/b", "sha": commit, "siblings": [{"rfilename": each} for each in files]}
            return self.reply(200, json.dumps(listing).encode(), {})
        if hub.is_gated:
            return self.reply(403, b"", {"X-Error-Code": "GatedRepo", "X-Error-Message": GATE})
        hub.downloaded.add("/".join(file))
        content = files["/".join(file)]
        hub.files.update(hub.next_commit)
        return self.reply(200, content, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def mock_hub(tmp_path, monkeypatch):
    """Serves the repository a/b. `files` is its main branch, which gets `next_commit` at the first download."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.files, hub.downloaded, hub.closing = {}, set(), threading.Event()
        hub.revisions, hub.is_silent, hub.is_gated = {"main": hub.files}, False, False
        hub.commits, hub.next_commit = {}, {}
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_ETAG_TIMEOUT": 10,
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        # Older versions copy these settings into each module that uses them.
        for module in [module for name, module in sys.modules.items() if name.startswith("huggingface_hub.")]:
            for name in settings.keys() & vars(module).keys():
                monkeypatch.setattr(module, name, settings[name])
        assert huggingface_hub.hf_hub_url("a/b", "config.json").startswith(endpoint)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.closing.set()
        hub.shutdown()


def refusal(source):
    with pytest.raises(restride.Error) as caught:
        locate(source)
    return caught.value


def test_only_the_shards_and_the_config_are_downloaded(mock_hub):
    index = json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}).encode()
    wanted = {"model.safetensors.index.fp16.json": index, "1.safetensors": b"1", "2.safetensors": b"2"}
    others = "pytorch_model.bin tf_model.h5 onnx/model.onnx tokenizer.json adapter_model.safetensors"
    mock_hub.files.update({**wanted, "config.json": b"{}", **dict.fromkeys(others.split(), b"x")})
    assert locate("hf:a/b").name == "model.safetensors.index.fp16.json"
    assert mock_hub.downloaded == {*wanted, "config.json"}
    with pytest.warns(UserWarning, match="index.fp16.json"):
        locate("hf:a/b/1.safetensors")


@pytest.mark.parametrize(
    ("source", "revision"),
    [
        ("hf:a/b/unet", "main"),
        ("hf://a/b/unet", "main"),
        ("hf://models/a/b/unet", "main"),
        ("hf://models/a/b@v2/unet", "v2"),
        ("hf:a/b@v2/unet/model.safetensors", "v2"),
        ("hf:a/b@refs/pr/1/unet", "refs/pr/1"),
        ("hf://a/b@refs%2Fpr%2F1/unet", "refs/pr/1"),
    ],
)
def test_a_file_or_folder_of_a_revision_comes_with_its_own_config(mock_hub, source, revision):
    files = {"config.json": b"{}", "model.safetensors": b"x"}
    mock_hub.revisions[revision] = {**files, "unet/config.json": b"{}", "unet/model.safetensors": WEIGHTS}
    assert locate(source).read_bytes() == WEIGHTS
    assert mock_hub.downloaded == {"unet/config.json", "unet/model.safetensors"}


def test_a_model_folder_gets_the_repositorys_tokenizer(embedded, mock_hub, tmp_path):
    mock_hub.files.update({"model.safetensors": WEIGHTS, "tokenizer.json": b"[1]", "README.md": b"x"})
    embedded.prepare("hf:a/b", tmp_path / "out", format="folder")
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"model.safetensors", "tokenizer.json"}


def test_a_side_file_is_downloaded_to_decode_a_model(embedded, mock_hub):
    layer = {"fc.weight": np.full((2, 8), 0x42, np.uint8), "fc.weight_scale": np.full((2, 1), 0x40, np.uint8)}
    layer["fc.weight_scale_2"] = np.array(0.25, np.float32)
    side_file = b'{"quantization": {"quant_algo": "NVFP4"}}'
    mock_hub.files.update({"model.safetensors": save(layer), "hf_quant_config.json": side_file})
    embedded.convert("hf:a/b")
    assert mock_hub.downloaded == {"model.safetensors"}
    assert embedded.convert("hf:a/b", dequantize=True)["fc.weight"].tolist() == [[0.5, 1] * 8] * 2


MODULES = {"modules.json": b'[{"path": "1_Pooling"}]', "1_Pooling/config.json": b"{}"}


def test_only_the_models_own_files_are_downloaded_and_the_rest_are_listed(embedded, mock_hub, tmp_path):
    own = {"model.safetensors": WEIGHTS, "config.json": b'{"auto_map": {"AutoModel": "net.Net"}}', **MODULES}
    own |= {"net.py": b"from .layers import Layer", "layers.py": b""}
    others = ["model.fp16.safetensors", "onnx/model.onnx", "pytorch_model.bin", "train.py"]
    mock_hub.files.update(own | dict.fromkeys(others, b"x"))
    manifest = embedded.prepare("hf:a/b", tmp_path / "out")
    assert mock_hub.downloaded == own.keys() == manifest.file.folder_files.keys()
    assert manifest.file.left_out == ["model.fp16.safetensors", "onnx/", "pytorch_model.bin", "train.py"]

    snapshot = locate("hf:a/b").parent
    assert embedded.prepare(snapshot, tmp_path / "again").file.folder_files.keys() == own.keys()


def test_every_file_comes_from_one_commit(embedded, mock_hub, tmp_path):
    mock_hub.files.update({"model.safetensors": WEIGHTS, "config.json": b'{"step": 1}', "vocab.txt": b"old"})
    mock_hub.next_commit = {"model.safetensors": save({"w": np.zeros(2)}), "config.json": b"{}", "vocab.txt": b"new"}
    embedded.prepare("hf:a/b", out := tmp_path / "out")
    assert load_file(out / "model.safetensors")["w"].tolist() == [1, 1]
    assert ((out / "vocab.txt").read_text(), json.loads((out / "config.json").read_text())) == ("old", {"step": 1})


def test_with_no_hub_a_folder_is_written_only_from_a_cache_that_is_known_to_be_whole(
    embedded, mock_hub, monkeypatch, tmp_path
):
    def offline():
        with monkeypatch.context() as patch:
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
            return embedded.prepare("hf:a/b", tmp_path / "out").file.folder_files.keys()

    mock_hub.files.update({"model.safetensors": WEIGHTS, **MODULES})
    huggingface_hub.hf_hub_download("a/b", "model.safetensors")
    with failed("DOWNLOAD_FAILED", "may lack", "snapshots"):
        offline()
    locate("hf:a/b")
    with failed("DOWNLOAD_FAILED", "lacks modules.json"):
        offline()
    embedded.prepare("hf:a/b", tmp_path / "online")
    assert offline() == mock_hub.files.keys()


@pytest.mark.parametrize("trouble", ["offline", "silent"])
def test_what_another_tool_cached_serves_when_the_hub_does_not(mock_hub, monkeypatch, trouble):
    mock_hub.files.update({"model.safetensors": WEIGHTS, "README.md": b"x"})
    huggingface_hub.hf_hub_download("a/b", "model.safetensors")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", trouble == "offline")
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
    mock_hub.is_silent = True
    assert locate("hf:a/b").read_bytes() == WEIGHTS
    for source in ("hf:a/b@v2", "hf:a/b/other.safetensors"):
        assert (refusal(source).reason, refusal(source).status) == ("DOWNLOAD_FAILED", "UNAVAILABLE")


def test_a_gated_repository_gives_the_whole_message_and_is_not_worth_retrying(mock_hub):
    mock_hub.files["model.safetensors"], mock_hub.is_gated = WEIGHTS, True
    error = refusal("hf:a/b")
    assert (error.reason, error.status) == ("DOWNLOAD_FAILED", "PERMISSION_DENIED")
    assert GATE in error.message


def test_a_missing_repository_or_file_is_named(mock_hub):
    assert refusal("hf:a/b/none.bin").reason == "FILE_NOT_FOUND"
    error = refusal("hf:no/such")
    assert (error.reason, error.status) == ("DOWNLOAD_FAILED", "NOT_FOUND")
    assert error.message.startswith("hf:no/such: ")


def test_a_gguf_file_is_downloaded_with_its_parts_and_no_other_model(mock_hub, embedded, tmp_path):
    write_gguf(tmp_path / "m.gguf", {"a": np.ones(2), "b": np.ones(3)}, split_max_tensors=1)
    parts = {f"f64/{path.name}": path.read_bytes() for path in tmp_path.glob("*.gguf")}
    mock_hub.files.update(parts | {"other.gguf": b"GGUF"})
    for source in ("hf:a/b/f64/m-00001-of-00002.gguf", "hf:a/b/f64"):
        assert list(embedded.convert(source)) == ["a", "b"]
    assert mock_hub.downloaded == parts.keys()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("folder", ["dcp", "verl"])
def test_a_checkpoint_of_ranks_is_downloaded_without_the_other_files_of_its_training(mock_hub, tmp_path, folder):
    import torch
    import torch.distributed.checkpoint as dcp

    dcp.save({"w": torch.ones(2)}, checkpoint_id=tmp_path / "saved/dcp")
    (tmp_path / "saved/verl/huggingface").mkdir(parents=True)
    (tmp_path / "saved/verl/huggingface/config.json").write_text("{}")
    torch.save({"w": torch.ones(2)}, tmp_path / "saved/verl/model_world_size_1_rank_0.pt")
    files = (file for file in (tmp_path / "saved" / folder).rglob("*") if file.is_file())
    own = {file.relative_to(tmp_path / "saved").as_posix(): file.read_bytes() for file in files}
    mock_hub.files.update(own | {f"{folder}/optim_world_size_1_rank_0.pt": b"unread"})
    assert restride.convert(f"hf:a/b/{folder}")["w"].tolist() == [1, 1]
    assert mock_hub.downloaded == set(own)
