"""Runs the client in a Python from which everything that Windows lacks has been removed."""

import re
import subprocess
import sys

import numpy as np
import pytest

from tests.servers import start_server

SCRIPT = """
import asyncio, concurrent.futures.thread, ctypes, mmap, os, shutil, signal, socket, sys, zoneinfo
import grpc, ml_dtypes, numpy as np, typer

missing = {
    os: '''chown fchmod fchown fdatasync fork fstatvfs getegid geteuid getgid getuid lockf memfd_create posix_fadvise
        posix_fallocate pread preadv pwrite pwritev readv register_at_fork sched_getaffinity sendfile statvfs sync
        sysconf uname writev O_CLOEXEC O_DIRECTORY O_NOFOLLOW O_NONBLOCK O_TMPFILE''',
    mmap: " ".join(name for name in dir(mmap) if name.startswith(("MAP_", "PROT_", "MADV_"))),
    signal: "SIGBUS SIGHUP SIGKILL SIGPIPE pthread_sigmask",
    socket: "AF_UNIX",
}
for module, names in missing.items():
    for name in names.split():
        vars(module).pop(name, None)
sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "grp", "restride_server"]))
sys.platform, ctypes.CDLL, shutil._use_fd_functions = "win32", None, False

import restride
from restride.cli.app import run

client = restride.connect(sys.argv[1])
recipe = {"rule": [{"match": "w", "from": "OI", "to": "IO"}]}
for format, options in (("bundle", {}), ("folder", {"max_file_size": 100})):
    for _ in range(2):
        client.prepare("in.npz", format, recipe=recipe, format=format, **options)
    restride.verify(format)
    assert np.array_equal(restride.load(format)["w"], np.load("in.npz")["w"].T)
    client.restore(format, "restored.safetensors")
    assert np.array_equal(restride.load("restored.safetensors")["w"], np.load("in.npz")["w"])
assert sorted(os.listdir()) == ["bundle", "folder", "in.npz", "restored.safetensors"]

client.publish("model", "in.npz")
for shared_memory in (None, False):
    reader = restride.connect(sys.argv[1], shared_memory=shared_memory)
    assert np.array_equal(reader.fetch("model", recipe=recipe)["w"], np.load("in.npz")["w"].T)
    for format in ("bundle", "safetensors", "folder"):
        reader.pull("model", format, recipe=recipe, format=format)
        assert np.array_equal(restride.load(format)["w"], np.load("in.npz")["w"].T)

sys.argv[1:] = [*sys.argv[2:], "--server", sys.argv[1]]
run()
"""


@pytest.mark.parametrize("command", ["prepare folder again.safetensors", "pull model again.safetensors"])
def test_the_client_uses_no_call_that_windows_lacks(tmp_path, command):
    (work := tmp_path / "work").mkdir()
    np.savez(work / "in.npz", w=np.arange(3 << 20, dtype=np.float32).reshape(1024, -1), b=np.ones(3))
    with start_server("--store", tmp_path / "store", "--cache-dir", tmp_path / "cache") as server:
        script = [sys.executable, "-c", SCRIPT, server.address, *command.split()]
        run = subprocess.run(script, cwd=work, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert re.match("Wrote .*again", run.stdout)
