import json
import os
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import restride
from restride.formats.locate import locate
from tests.refusals import refused


def refusal(source):
    with pytest.raises(restride.Error) as caught:
        locate(source)
    return caught.value


def touch(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_text("x")


@pytest.mark.parametrize(
    ("names", "weights", "graph"),
    [
        ("model.safetensors pytorch_model.bin onnx/model.onnx", "model.safetensors", "onnx/model.onnx"),
        ("adapter_model.safetensors pytorch_model.bin", "pytorch_model.bin", None),
        ("adapter_model.safetensors optimizer.pt", "adapter_model.safetensors", None),
        ("model.fp16.safetensors model.safetensors", "model.safetensors", None),
        ("model.fp16.safetensors pytorch_model.fp16.bin", "model.fp16.safetensors", None),
        ("diffusion_pytorch_model.fp16.bin", "diffusion_pytorch_model.fp16.bin", None),
        ("v1.safetensors v1.ckpt inputs.npz", "v1.safetensors", None),
        ("pytorch_model.bin training_args.bin optimizer.pt", "pytorch_model.bin", None),
        ("net.safetensors ._net.safetensors", "net.safetensors", None),
        ("onnx/model.onnx onnx/model_int8.onnx", "onnx/model.onnx", None),
        ("init_net.pb predict_net.pb", "", None),
    ],
)
def test_a_folder_gives_its_model(tmp_path, names, weights, graph):
    touch(tmp_path, names)
    assert locate(tmp_path) == tmp_path / weights
    assert locate(tmp_path, prefer_graph=True) == tmp_path / (graph or weights)


@pytest.mark.parametrize(
    "names",
    [
        "a.safetensors b.safetensors",
        "style.safetensors pytorch_model.bin",
        "diffusion_pytorch_model.safetensors model.safetensors",
        "model.safetensors model-00001-of-00002.safetensors",
    ],
)
def test_a_folder_with_two_models_is_refused_with_their_names(tmp_path, names):
    touch(tmp_path, names)
    error = refusal(tmp_path)
    assert error.reason == "AMBIGUOUS_SOURCE"
    assert ", ".join(names.split()) in error.message


def save_torch(path, tensors):
    torch = pytest.importorskip("torch")
    torch.save({name: torch.from_numpy(array) for name, array in tensors.items()}, path)


HEAD = {"head.weight": np.ones((2, 8), np.float32)}
BODY = {"net.fc.weight": np.ones((128, 128), np.float32)}


@pytest.mark.parametrize(
    ("name", "real"),
    [
        ("pytorch_model.bin", BODY | HEAD),
        ("pytorch_model.bin", {"fc.weight": HEAD["head.weight"]}),
        ("consolidated.00.pth", BODY),
        ("llama.safetensors", BODY),
    ],
)
def test_a_stray_file_with_a_standard_name_does_not_hide_the_model(tmp_path, name, real):
    save_file(HEAD, tmp_path / "model.safetensors")
    save_file(real, tmp_path / name) if name.endswith(".safetensors") else save_torch(tmp_path / name, real)
    with refused("AMBIGUOUS_SOURCE", "model.safetensors", name):
        locate(tmp_path)


def test_copies_checkpoints_and_small_companions_are_no_rivals(tmp_path):
    [weight] = BODY.values()
    save_file({"model.net.fc.weight": weight.astype(np.float16)}, tmp_path / "model.safetensors")
    save_torch(tmp_path / "pytorch_model.bin", BODY)
    save_torch(tmp_path / "last.ckpt", BODY | {f"optimizer.{index}": weight + index for index in range(2)})
    save_torch(tmp_path / "projector.pt", HEAD)
    save_file({f"{index}.m": weight for index in range(2)}, tmp_path / "optimizer.safetensors")
    (tmp_path / "model.pt").write_text("version https://git-lfs.github.com/spec/v1")
    assert locate(tmp_path) == tmp_path / "model.safetensors"


def test_a_folder_with_its_models_in_subfolders_says_so(embedded, tmp_path):
    touch(tmp_path, "unet/diffusion_pytorch_model.safetensors")
    with refused("FILE_NOT_FOUND", "name that subfolder"):
        embedded.prepare(tmp_path, tmp_path / "out")


def test_a_hub_name_without_its_prefix_gets_a_hint():
    error = refusal("timm/resnet18.a1_in1k")
    assert error.reason == "FILE_NOT_FOUND"
    assert "hf:owner/name" in error.message


def test_a_hub_name_needs_an_owner():
    assert refusal("hf:resnet").reason == "INVALID_SOURCE"


def test_a_missing_hub_library_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    error = refusal("hf:a/b")
    assert error.reason == "MISSING_DEPENDENCY"
    assert "pip install" in error.message


def test_one_shard_without_its_index_is_not_taken_for_the_model(tmp_path):
    touch(tmp_path, "model-00001-of-00002.safetensors")
    assert refusal(tmp_path).reason == "MISSING_SHARD"
    touch(tmp_path, "whole/model-00001-of-00001.safetensors")
    assert locate(tmp_path / "whole").name == "model-00001-of-00001.safetensors"


def save_shards(folder, index, pattern="model-{:05}-of-00002.safetensors", count=2):
    homes = {f"w{number}": pattern.format(number) for number in range(1, count + 1)}
    for name, file in homes.items():
        save_file({name: np.full(2, int(name[1:]))}, folder / file)
    (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": homes}))


@pytest.mark.parametrize(
    ("index", "pattern"),
    [
        ("model.safetensors.index.fp16.json", "model.fp16-{:05}-of-00002.safetensors"),
        (
            "diffusion_pytorch_model.safetensors.index.fp16.json",
            "diffusion_pytorch_model-{:05}-of-00002.fp16.safetensors",
        ),
        (
            "diffusion_pytorch_model.safetensors.fp16.index.json",
            "diffusion_pytorch_model.fp16-{:05}-of-00002.safetensors",
        ),
        ("shards.json", "part{}.safetensors"),
    ],
)
def test_an_index_is_known_by_its_content(embedded, tmp_path, index, pattern):
    save_shards(tmp_path, index, pattern)
    (tmp_path / "results.json").write_text('{"loss": 1}')
    for source in (tmp_path, tmp_path / index):
        assert [entry.name for entry in embedded.prepare(source, "", dry_run=True).tensors] == ["w1", "w2"]
        assert {name: array[0] for name, array in restride.load(source).items()} == {"w1": 1, "w2": 2}


@pytest.mark.parametrize("other", ["adapter_model.safetensors", "consolidated.safetensors", "model.fp16.safetensors"])
def test_an_index_wins_over_the_files_beside_it(tmp_path, other):
    save_shards(tmp_path, "model.safetensors.index.json")
    save_shards(tmp_path, "model.safetensors.index.fp16.json", "model.fp16-{:05}-of-00002.safetensors")
    save_file({"w1": np.zeros(2)}, tmp_path / other)
    assert locate(tmp_path).name == "model.safetensors.index.json"


@pytest.mark.parametrize(
    ("index", "pattern"),
    [
        ("model.safetensors.index.json", "model-{:05}-of-00002.safetensors"),
        ("model.safetensors.index.fp16.json", "model.fp16-{:05}-of-00002.safetensors"),
        ("pytorch_model.bin.index.json", "pytorch_model-{:05}-of-00002.bin"),
    ],
)
def test_a_stray_file_is_never_taken_for_a_sharded_model(tmp_path, index, pattern):
    save_shards(tmp_path, index, pattern)
    save_file({"stray": np.zeros(2)}, tmp_path / "model.safetensors")
    with refused("AMBIGUOUS_SOURCE", f"model.safetensors, {index}"):
        locate(tmp_path)


def test_a_copy_of_a_sharded_checkpoint_in_one_file_is_no_rival(tmp_path):
    save_shards(tmp_path, "pytorch_model.bin.index.json", "pytorch_model-{:05}-of-00002.bin")
    save_file({"w1": np.zeros(2), "w2": np.zeros(2)}, tmp_path / "model.safetensors")
    assert locate(tmp_path).name == "model.safetensors"


def test_an_index_with_no_shards_left_gives_way_with_a_warning(tmp_path):
    save_shards(tmp_path, "model.safetensors.index.json")
    for shard in tmp_path.glob("*.safetensors"):
        shard.unlink()
    touch(tmp_path, "model.safetensors")
    with pytest.warns(UserWarning, match="index.json is ignored"):
        assert locate(tmp_path).name == "model.safetensors"


def test_one_shard_is_read_with_a_warning_that_names_the_index(run_cli, tmp_path):
    save_shards(tmp_path, "model.safetensors.index.json", "part{}.safetensors")
    outcome = run_cli("prepare", tmp_path / "part2.safetensors", tmp_path / "p.safetensors")
    assert outcome.stderr.startswith("warning: ") and "model.safetensors.index.json" in outcome.stderr
    assert list(restride.load(tmp_path / "p.safetensors")) == ["w2"]


def test_shards_hold_no_descriptors(embedded, tmp_path):
    resource = pytest.importorskip("resource")
    save_shards(tmp_path, "model.safetensors.index.json", "{}.safetensors", 1100)
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, before[1]))
    try:
        embedded.prepare(tmp_path, tmp_path / "p.safetensors")
        assert len(restride.load(tmp_path)) == 1100
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
    assert restride.load(tmp_path / "p.safetensors")["w1100"][0] == 1100


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"weight_map": {\n"w1": "a.safetensors",\n}}', "not valid JSON"),
        ('{"weight_map": {"w1": "a.safetensors", "w1": "b.safetensors"}}', "w1 two different values"),
        ('{"weight_map": {}}', "weight_map of names"),
    ],
)
def test_a_damaged_index_is_refused_with_its_cause(embedded, tmp_path, text, words):
    (tmp_path / "model.safetensors.index.json").write_text(text)
    with refused("INVALID_FILE", "model.safetensors.index.json", words):
        embedded.prepare(tmp_path, tmp_path / "p.safetensors")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_dangling_link_is_named(embedded, tmp_path, name):
    save_file({"w": np.zeros(2)}, tmp_path / "model.safetensors")
    (tmp_path / name).unlink(missing_ok=True)
    (tmp_path / name).symlink_to("../blobs/gone")
    with refused("FILE_NOT_FOUND", name, "link to ../blobs/gone"):
        embedded.prepare(tmp_path, tmp_path / "p.safetensors")


@pytest.mark.parametrize(("mode", "source"), [(0, "m"), (0, "m/model.safetensors"), (0o444, "m")])
def test_a_folder_without_permission_cannot_be_read(embedded, tmp_path, monkeypatch, mode, source):
    monkeypatch.chdir(tmp_path)
    os.mkdir("m")
    save_file({"w": np.zeros(2)}, "m/model.safetensors")
    embedded.prepare("m", "", dry_run=True)
    me = os.geteuid()
    tmp_path.chmod(0o755)
    os.chmod("m", mode)
    os.seteuid(me or 12345)
    try:
        with refused("READ_FAILED", "Permission denied"):
            embedded.prepare(source, "", dry_run=True)
    finally:
        os.seteuid(me)
        os.chmod("m", 0o755)
