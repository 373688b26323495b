"""The server and the SDK on a Python that lacks some of Linux's calls."""

import os
import subprocess
import sys

import pytest

from tests.servers import start_server

# conda builds its Python against an old C library.
CONDA = """
import fcntl, os
for module, prefixes in [(os, ("memfd_", "MFD_")), (fcntl, ("F_ADD_SEALS", "F_GET_SEALS", "F_SEAL_"))]:
    for name in [name for name in vars(module) if name.startswith(prefixes)]:
        delattr(module, name)
"""
# psutil chooses its own code by `sys.platform` when it is imported, so only Restride's memfd is told of the change.
NO_LINUX_CALLS = f"""{CONDA}
import mmap, psutil
for name in ("sched_getaffinity", "posix_fallocate", "posix_fadvise", "O_TMPFILE", "pipe2", "eventfd", "pidfd_open"):
    delattr(os, name)
del mmap.MAP_POPULATE
import restride.remote.protocol.memfd
restride.remote.protocol.memfd.SUPPORTED = False
"""
PROGRAM = """
import sys, numpy as np, restride
with restride.connect(sys.argv[1], timeout=60) as client:
    x = np.arange(4 << 20, dtype=np.int32).reshape(2048, 2048)
    assert np.array_equal(client.convert_layout(x, "AB", "BA"), x.T)
    parts = [np.full(100, index, np.int32) for index in range(5000)]
    flat = client.pack_flat(parts, client.plan_offsets([(100,)] * 5000, 4, alignment=4))
    assert np.array_equal(flat, np.concatenate(parts))
"""


@pytest.mark.parametrize(
    ("changes", "transport"), [(CONDA, "shared_memory"), (NO_LINUX_CALLS, "stream")], ids=["conda", "not Linux"]
)
def test_calls_work_in_the_server_and_in_a_worker(tmp_path, changes, transport):
    (tmp_path / "sitecustomize.py").write_text(changes)
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    with start_server(env=env) as server:
        subprocess.run([sys.executable, "-c", PROGRAM, server.address], env=os.environ | env, check=True)
        for operation in "ConvertLayout", "PackFlat":
            assert server.metric("restride_calls_total", operation=operation, transport=transport, code="OK") == 1
