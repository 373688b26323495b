"""Sources on S3. SeaweedFS serves them, and a proxy before it counts bytes and requests."""

import asyncio
import json
import re
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import restride
from tests.refusals import failed, refused
from tests.s3 import BUCKET, KEY, SECRET, environment_for
from tests.servers import free_ports

ROWS = {"rule": [{"match": "*", "from": "OI", "shard": "O"}]}
COLUMNS = {"rule": [{"match": "*", "from": "OI", "shard": "I"}]}
TRANSPOSE = {"rule": [{"match": "*", "from": "OI", "to": "IO"}]}


def weights(count, rows, columns):
    random = np.random.default_rng(0)
    return {f"layers.{at}.up_proj.weight": random.random((rows, columns), np.float32) for at in range(count)}


def size_bytes(tensors):
    return sum(tensor.nbytes for tensor in tensors.values())


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype
        assert np.array_equal(found[name], tensor), name


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


SMALL = weights(3, 32, 64)


@pytest.fixture
def stored(s3, s3_proxy, tmp_path):
    """Saves tensors as model.safetensors, and gives the URL of its copy."""

    def store(tensors, url=None, *, prepared=False):
        path = tmp_path / "model.safetensors"
        restride.prepare(tensors, path) if prepared else save_file(tensors, path)
        return s3.upload(path, url)

    return store


@pytest.fixture(scope="module")
def large(s3_server, tmp_path_factory):
    """One tensor of several slabs, in a plain file and in a prepared one."""
    tensors, folder = weights(1, 4096, 2048), tmp_path_factory.mktemp("large")
    save_file(tensors, folder / "plain.safetensors")
    restride.prepare(tensors, folder / "prepared.safetensors")
    return tensors, s3_server.upload(folder), folder


@pytest.fixture
def folder(tmp_path):
    (path := tmp_path / "a model é#1%").mkdir()
    homes = {name: f"model-0000{at}-of-00003.safetensors" for at, name in enumerate(SMALL, 1)}
    for name, home in homes.items():
        save_file({name: SMALL[name]}, path / home)
    files = {
        "model.safetensors.index.json": json.dumps({"weight_map": homes}),
        "config.json": '{"hidden_size": 64, "auto_map": {"AutoModel": "code.Model"}}',
        "code.py": "",
        "tokenizer.json": json.dumps(list(range(50_000))),
        "additional_chat_templates/tools.jinja": "{{ tools }}",
        "optimizer.pt": "unread",
        "logs/run.txt": "private",
    }
    for name, text in files.items():
        (path / name).parent.mkdir(exist_ok=True)
        (path / name).write_text(text)
    return path


def test_every_kind_of_tensor_arrives_also_from_data_that_is_not_aligned(s3, stored, tmp_path):
    tensors = SMALL | {"scalar": np.array(3.0), "empty": np.zeros((0, 2), np.int8), "flags": np.array([True, False])}
    url = stored(tensors)
    assert_same(restride.convert(url), tensors)
    raw = (path := tmp_path / "model.safetensors").read_bytes()
    length = int.from_bytes(raw[:8], "little")
    path.write_bytes((length + 1).to_bytes(8, "little") + raw[8 : 8 + length] + b" " + raw[8 + length :])
    recipe = {"rule": [{"match": "layers.*", "from": "OI", "to": "IO"}]}
    expected = tensors | {name: tensor.T for name, tensor in SMALL.items()}
    assert_same(restride.convert(Path(s3.upload(path)), recipe=recipe), expected)


@pytest.mark.parametrize("ending", ["", "/", "/model.safetensors.index.json"])
def test_a_folder_gives_the_same_files_as_on_disk(s3, folder, tmp_path, ending):
    restride.prepare(s3.upload(folder) + ending, tmp_path / "remote", dtype="float16")
    restride.prepare(f"{folder}{ending}", tmp_path / "local", dtype="float16")
    assert contents(tmp_path / "remote") == contents(tmp_path / "local")
    assert (tmp_path / "remote/additional_chat_templates/tools.jinja").exists()


def test_a_folder_is_judged_as_on_disk(s3, folder, tmp_path):
    with refused("PARTIAL_CHECKPOINT", "one of 3 shards"):
        restride.prepare(f"{s3.upload(folder)}/model-00001-of-00003.safetensors", tmp_path / "out")
    (folder / "model-00002-of-00003.safetensors").unlink()
    with refused("MISSING_SHARD", url := s3.upload(folder), "model-00002-of-00003.safetensors"):
        restride.convert(url)
    save_file(SMALL, folder / "model.safetensors")
    with refused("AMBIGUOUS_SOURCE"):
        restride.convert(s3.upload(folder))


def test_a_published_folder_keeps_its_files(s3, folder, tmp_path):
    with restride.connect(store=tmp_path / "store", cache_dir=tmp_path / "cache") as client:
        client.publish("model", s3.upload(folder))
        client.pull("model", tmp_path / "out")
    assert_same(load_file(tmp_path / "out/model.safetensors"), SMALL)
    assert (tmp_path / "out/tokenizer.json").read_bytes() == (folder / "tokenizer.json").read_bytes()


def test_like_config_and_adapter_may_be_on_s3(s3, folder, tmp_path):
    url, name = s3.upload(folder), "layers.0.up_proj"
    trained = {name: tensor.T for name, tensor in SMALL.items()}
    assert_same(restride.convert(trained, recipe=TRANSPOSE, reverse=True, like=url), SMALL)
    for config in (url, f"{url}/config.json"):
        assert json.loads(restride.convert(SMALL, config=config, dry_run=True).file.config_json)["hidden_size"] == 64
    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 1, "lora_alpha": 1}')
    halves = {"A": np.ones((1, 64), np.float32), "B": np.ones((32, 1), np.float32)}
    halves = {f"base_model.model.{name}.lora_{half}.weight": tensor for half, tensor in halves.items()}
    save_file(halves, adapter / "adapter_model.safetensors")
    merged = restride.convert(url, adapter=s3.upload(adapter))
    assert_same(merged, SMALL | {f"{name}.weight": SMALL[f"{name}.weight"] + 1})


@pytest.mark.parametrize(("name", "options"), [("a.safetensors", {"alignment": 4096}), ("a", {"max_file_size": 9000})])
def test_the_commands_take_what_restride_prepared(s3, folder, tmp_path, run_cli, name, options):
    restride.prepare(folder, tmp_path / name, recipe=TRANSPOSE, **options)
    url = s3.upload(tmp_path / name)
    assert run_cli("inspect", url, "--json") == run_cli("inspect", tmp_path / name, "--json")
    assert "3 tensors" in run_cli("inspect", s3.upload(folder)).stdout
    assert "is intact" in run_cli("verify", url).stdout
    assert run_cli("restore", url, tmp_path / "back.safetensors").exit_code == 0
    assert_same(load_file(tmp_path / "back.safetensors"), SMALL)


def test_shards_on_s3_and_on_disk_belong_together(s3, stored, tmp_path):
    url, paths = stored(SMALL), [tmp_path / f"{rank}.safetensors" for rank in range(2)]
    restride.prepare(url, paths[0], recipe=ROWS, shard=(0, 2))
    restride.prepare(tmp_path / "model.safetensors", paths[1], recipe=ROWS, shard=(1, 2))
    assert_same(restride.convert([s3.upload(path) for path in paths], recipe=ROWS, reverse=True, like=url), SMALL)


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pytorch_file_is_read_in_few_requests(s3, s3_proxy, tmp_path, is_zip):
    torch, tensors = pytest.importorskip("torch"), weights(100, 8, 16)
    state = {name: torch.from_numpy(tensor).T for name, tensor in tensors.items()}
    torch.save(state, tmp_path / "model.pt", _use_new_zipfile_serialization=is_zip)
    assert_same(restride.convert(s3.upload(tmp_path / "model.pt")), {name: own.T for name, own in tensors.items()})
    assert s3_proxy.requests < len(tensors) + 30


def test_a_dry_run_reads_only_the_header(large, s3_proxy):
    restride.convert(f"{large[1]}/plain.safetensors", dtype="float16", dry_run=True)
    assert s3_proxy.read_bytes < 10_000


@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize(("count", "rows", "world"), [(2, 2048, 8), (24, 128, 4)])
def test_a_shard_by_rows_reads_little_more_than_itself(stored, s3_proxy, prepared, count, rows, world):
    tensors = weights(count, rows, 512)
    shard = restride.convert(stored(tensors, prepared=prepared), recipe=ROWS, shard=(1, world))
    assert_same(shard, {name: np.split(tensor, world)[1] for name, tensor in tensors.items()})
    assert s3_proxy.read_bytes < 1.1 * size_bytes(shard)


@pytest.mark.parametrize("format", ["fp8-block", "mxfp4"])
def test_so_does_a_shard_that_is_quantized(stored, s3_proxy, tmp_path, format):
    tensors, recipe = weights(12, 512, 256), {"rule": [ROWS["rule"][0] | {"quantize": format}]}
    restride.prepare(stored(tensors), tmp_path / "remote.safetensors", recipe=recipe, shard=(1, 2))
    assert s3_proxy.read_bytes < 1.2 * size_bytes(tensors) / 2
    restride.prepare(tensors, tmp_path / "local.safetensors", recipe=recipe, shard=(1, 2))
    found, expected = (restride.verify(tmp_path / f"{name}.safetensors") for name in ("remote", "local"))
    assert {entry.name: entry.digest for entry in found.tensors} == {own.name: own.digest for own in expected.tensors}


@pytest.mark.parametrize("file", ["plain", "prepared"])
@pytest.mark.parametrize(
    ("options", "expect"),
    [
        ({}, lambda tensor: tensor),
        ({"recipe": TRANSPOSE}, np.transpose),
        ({"recipe": COLUMNS, "shard": (1, 2)}, lambda tensor: tensor[:, 1024:]),
    ],
    ids=["copy", "transpose", "columns"],
)
def test_a_large_tensor_comes_once_in_few_requests(large, s3_proxy, file, options, expect):
    tensors, url, _ = large
    result = restride.convert(f"{url}/{file}.safetensors", **options)
    assert_same(result, {name: expect(tensor) for name, tensor in tensors.items()})
    assert s3_proxy.read_bytes < 1.05 * size_bytes(tensors)
    assert s3_proxy.requests < 100


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"recipe": TRANSPOSE}])
def test_memory_stays_far_below_the_size_of_a_tensor(s3, tmp_path, options):
    save_file({"w": np.zeros((16384, 8192), np.float32)}, path := tmp_path / "model.safetensors")
    script, peak_kib = f"import restride; restride.prepare({s3.upload(path)!r}, {str(path)!r}, **{options})", 0
    with subprocess.Popen([sys.executable, "-c", script]) as job:
        while job.poll() is None:
            found = re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{job.pid}/status").read_text())
            peak_kib = max([peak_kib, *map(int, found)])
            time.sleep(0.005)
    assert job.returncode == 0
    assert 0 < peak_kib < 300 << 10


def test_small_tensors_share_requests_or_overlap_them(stored, s3_proxy):
    url = stored(tensors := weights(200, 64, 64))
    assert_same(restride.convert(url), tensors)
    assert s3_proxy.requests < 10
    s3_proxy.latency_seconds = 0.02
    restride.convert(url, recipe=ROWS, shard=(0, 2))
    assert s3_proxy.most_in_flight >= 8


def test_the_samples_of_a_shards_fingerprint_come_many_at_once(stored, s3_proxy, tmp_path):
    url, together = stored(weights(40, 64, 64)), threading.Barrier(40, timeout=20)

    def intercept(request):
        first, _, last = request.headers.get("Range", "bytes=0-0").removeprefix("bytes=").partition("-")
        if int(last) + 1 - int(first) == 1024:
            together.wait()

    s3_proxy.intercept = intercept
    restride.prepare(url, tmp_path / "shard.safetensors", recipe=ROWS, shard=(0, 2))
    assert s3_proxy.most_in_flight >= 40
    assert not together.broken


@pytest.mark.parametrize("recipe", [None, TRANSPOSE])
def test_damage_is_found_in_a_tensor_that_is_read_in_slabs(s3, large, tmp_path, recipe):
    with open(path := shutil.copy(large[2] / "prepared.safetensors", tmp_path), "r+b") as file:
        file.seek(20 << 20)
        file.write(b"damage")
    with refused("DAMAGED_TENSOR", url := s3.upload(Path(path)), "layers.0.up_proj.weight"):
        restride.prepare(url, tmp_path / "out.safetensors", recipe=recipe)
    assert not (tmp_path / "out.safetensors").exists()
    with refused("DAMAGED_TENSOR", url):
        restride.verify(url)


@pytest.mark.parametrize("change", ["values", "size", "deleted", "values, on a server that ignores conditions"])
def test_an_object_that_changes_fails_the_job(stored, s3_proxy, tmp_path, change):
    url, once = stored(SMALL), threading.Lock()

    def intercept(request):
        if request.headers.get("Range", "bytes=0-").startswith("bytes=0-") or not once.acquire(blocking=False):
            return None
        if "ignores" in change:
            first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
            whole = f"bytes {first}-{last}/{(tmp_path / 'model.safetensors').stat().st_size}"
            return 206, bytes(last + 1 - first), ("Content-Range", whole), ("ETag", '"another"')
        stored(weights(1, 2, 2) if change == "size" else {name: -tensor for name, tensor in SMALL.items()}, url)
        return (404, b"") if change == "deleted" else None

    s3_proxy.intercept = intercept
    with failed("SOURCE_CHANGED", url):
        restride.prepare(url, tmp_path / "out.safetensors")
    assert not (tmp_path / "out.safetensors").exists()


def test_a_busy_server_is_asked_again_and_a_file_needs_no_right_to_list(stored, s3_proxy):
    url, failures = stored(SMALL), [(503, b"")] * 2

    def intercept(request):
        if not request.path.endswith("model.safetensors"):
            return 403, b""
        return failures.pop() if failures and request.command == "GET" else None

    s3_proxy.intercept = intercept
    assert_same(restride.convert(url), SMALL)
    assert not failures


def test_what_is_missing_or_cut_is_named(s3, stored, tmp_path):
    url = stored(SMALL)
    with refused("FILE_NOT_FOUND", f"{url[:-1]}: no such file"):
        restride.convert(url[:-1])
    with refused("FILE_NOT_FOUND", "s3://absent/model", "bucket does not exist"):
        restride.convert("s3://absent/model")
    whole = (path := tmp_path / "model.safetensors").read_bytes()
    for kept in (0, 20, len(whole) - 1):
        path.write_bytes(whole[:kept])
        with refused("TRUNCATED_FILE", url):
            restride.convert(s3.upload(path, url))


@pytest.mark.parametrize("key", ["a/../b", "a//b", "./a", "a\nb"])
def test_a_key_that_no_folder_holds_is_refused_unasked(s3_proxy, key):
    with refused("INVALID_SOURCE", "expected s3://bucket/key"):
        restride.convert(f"s3://{BUCKET}/{key}")
    assert s3_proxy.requests == 0


def test_an_index_cannot_leave_its_folder(s3, folder):
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"w": "../other.safetensors"}}')
    with refused("INVALID_FILE", "outside the index's folder"):
        restride.convert(s3.upload(folder))


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "wrongsecret"}, "keys were refused"),
        ({"AWS_SESSION_TOKEN": "wrongsecret\n"}, "AWS_SESSION_TOKEN holds a line break"),
        ({"AWS_ENDPOINT_URL_S3": "127.0.0.1:1"}, "no URL"),
        (None, "does not answer"),
    ],
)
def test_wrong_settings_are_explained_without_their_secrets(stored, monkeypatch, variables, words):
    url = stored(SMALL)
    for name, value in (variables or environment_for(f"http://me:wrongsecret@127.0.0.1:{free_ports(1)[0]}")).items():
        monkeypatch.setenv(name, value)
    with failed("DOWNLOAD_FAILED", words) as caught:
        restride.convert(url)
    assert not any(secret in caught.value.message for secret in (KEY, SECRET, "wrongsecret"))


def test_secrets_in_an_answer_or_in_the_url_are_not_repeated(s3_proxy, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "madeuptoken")
    s3_proxy.intercept = lambda request: (403, f"{request.headers['x-amz-security-token']} of {KEY}".encode())
    for url in (f"s3://{BUCKET}/model", keyed := f"s3://{KEY}:{SECRET}@{BUCKET}/model", Path(keyed)):
        with pytest.raises(restride.Error, match=f"s3://{BUCKET}/model") as caught:
            restride.convert(url)
        assert "madeup" not in caught.value.message


def test_missing_credentials_are_refused_before_there_is_a_client(s3_proxy, monkeypatch):
    monkeypatch.setattr("obstore.store.S3Store", None)
    monkeypatch.setattr("os.environ", {"AWS_EC2_METADATA_DISABLED": "true"})
    with failed("DOWNLOAD_FAILED", "no credentials"):
        restride.convert(f"s3://{BUCKET}/model")


@pytest.mark.parametrize("stalled", ["HEAD", "data"])
def test_cancelling_waits_for_no_request_and_starts_no_more(large, s3_proxy, stalled):
    waiting, released = threading.Event(), threading.Event()

    def intercept(request):
        if stalled == request.command or not request.headers.get("Range", "bytes=0-").startswith("bytes=0-"):
            waiting.set()
            released.wait(20)

    async def cancel():
        async with restride.connect_async() as client:
            task = asyncio.create_task(client.convert(f"{large[1]}/plain.safetensors", recipe=ROWS, shard=(0, 2)))
            await asyncio.to_thread(waiting.wait, 20)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task

    s3_proxy.intercept, start = intercept, time.monotonic()
    asyncio.run(cancel())
    assert time.monotonic() - start < 10
    released.set()
    time.sleep(0.3)
    assert s3_proxy.read_bytes < 1 << 20


def test_other_formats_and_outputs_are_refused(s3, stored, tmp_path, monkeypatch, run_cli):
    np.savez(tmp_path / "model.npz", **SMALL)
    (tmp_path / "model.gguf").write_bytes(b"GGUF" + bytes(60))
    for name in ("model.npz", "model.gguf"):
        with refused("INVALID_SOURCE", url := s3.upload(tmp_path / name), "Download"):
            restride.convert(url)
    with refused("INVALID_SOURCE", "use convert"):
        restride.load(stored(SMALL))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "s3:" / BUCKET).mkdir(parents=True)
    for output in (f"s3://{BUCKET}/out", Path(f"s3://{BUCKET}/out.safetensors")):
        with refused("CANNOT_WRITE", "on S3"):
            restride.prepare(SMALL, output)
    assert "on S3" in run_cli("prepare", "model.npz", f"s3://{BUCKET}/out").stderr


def test_obstore_is_needed_only_for_s3(s3, tmp_path):
    script = f"""
import sys, numpy, restride
sys.modules["obstore"] = None
restride.prepare(dict(w=numpy.ones(2)), "a.safetensors")
restride.convert("a.safetensors")
restride.convert("s3://{BUCKET}/a")
"""
    errors = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True).stderr
    assert "restride[s3]" in errors
