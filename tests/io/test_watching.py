"""A source that changes while it is read. A truncation can end the process, so those jobs run in a child."""

import os
import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from safetensors.numpy import load_file, save_file

import restride

SOURCES = {
    "in.safetensors": "in.safetensors",
    "in.npy": "in.npy",
    "in.npz": "in.npz",
    "in.pt": "in.pt",
    "in.onnx": "in.onnx",
    "external.onnx": "external.data",
    "prepared.safetensors": "prepared.safetensors",
}
"""Each source, and the file that holds its data."""

TRUNCATING = """
import os, sys, restride

client = restride.connect(sys.argv[1] or None, shared_memory=False)
for source, file in zip(sys.argv[2::2], sys.argv[3::2]):
    content = open(file, "rb").read()
    for recipe in (None, {"rule": [{"match": "*", "from": "OI", "to": "IO"}]}):
        try:
            client.prepare(source, "out.safetensors", recipe=recipe, progress=lambda *_: os.truncate(file, 0))
        except restride.Error as error:
            print(error.reason, os.path.basename(error.message.split(":")[0]), flush=True)
        with open(file, "wb") as restored:
            restored.write(content)
"""


@pytest.fixture(scope="module")
def folder(embedded, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    weights = {f"w{index}": np.ones((1024, 2048), np.float32) for index in range(6)}
    save_file(weights, folder / "in.safetensors")
    np.save(folder / "in.npy", np.ones((4096, 3072), np.float32))
    np.savez(folder / "in.npz", **weights)
    torch.save({name: torch.from_numpy(array) for name, array in weights.items()}, folder / "in.pt")
    initializers = [onnx.numpy_helper.from_array(array, name) for name, array in weights.items()]
    model = onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], initializers))
    onnx.save(model, folder / "in.onnx")
    onnx.save(model, folder / "external.onnx", save_as_external_data=True, location="external.data")
    embedded.prepare(folder / "in.safetensors", folder / "prepared.safetensors", format="bundle")
    save_file({"old": np.ones(1)}, folder / "out.safetensors")
    return folder


@pytest.mark.parametrize("remote", [False, True])
def test_a_truncated_source_is_an_error_and_no_crash(folder, request, remote):
    address = request.getfixturevalue("server").address if remote else ""
    sources = dict(list(SOURCES.items())[:1]) if remote else SOURCES
    command = [sys.executable, "-c", TRUNCATING, address, *(name for pair in sources.items() for name in pair)]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.splitlines() == [f"SOURCE_CHANGED {file}" for file in sources.values() for _ in range(2)]
    assert list(load_file(folder / "out.safetensors")) == ["old"] and not list(folder.glob(".restride-*"))


@pytest.mark.parametrize("source", ["in.safetensors", "in.pt", "external.onnx"])
def test_a_source_that_is_rewritten_in_place_gives_no_mix(embedded, folder, source):
    path = folder / SOURCES[source]
    before = path.stat()

    def rewrite(done, total):
        with path.open("r+b") as file:
            file.seek(before.st_size // 2 // 64 * 64)
            file.write(bytes(4))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    with pytest.raises(restride.Error) as caught:
        embedded.prepare(folder / source, folder / "out.safetensors", progress=rewrite)
    assert caught.value.reason == "SOURCE_CHANGED"
    assert list(load_file(folder / "out.safetensors")) == ["old"]


def test_a_source_that_is_replaced_by_a_rename_is_read_to_its_end(embedded, tmp_path):
    def replace(done, total):
        np.save(tmp_path / "new.npy", np.zeros(3))
        os.replace(tmp_path / "new.npy", tmp_path / "w.npy")

    np.save(tmp_path / "w.npy", np.ones(3))
    embedded.prepare(tmp_path / "w.npy", tmp_path / "out.safetensors", progress=replace)
    assert restride.load(tmp_path / "out.safetensors")["w"].tolist() == [1, 1, 1]


OTHER_MAPPING = """
import mmap, os, resource
from restride.io.watching import watching_sources

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
with open("file", "w+b") as file, watching_sources():
    file.truncate(4096)
    mapped = mmap.mmap(file.fileno(), 0)
    file.truncate(0)
    mapped[0]
"""


def test_a_bus_error_in_other_memory_is_not_hidden(tmp_path):
    assert subprocess.run([sys.executable, "-c", OTHER_MAPPING], cwd=tmp_path).returncode == -signal.SIGBUS
