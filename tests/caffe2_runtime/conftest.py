"""The check_*.py files here need a real Caffe2, so only scripts/check-caffe2.sh runs them."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture
def caffe2(tmp_path):
    """Runs (net, feeds) pairs, where a net is a path or text. Each gives a dict of outputs, or the error's text."""

    def run(jobs):
        folders = []
        for index, (net, feeds) in enumerate(jobs):
            folder = tmp_path / str(index)
            folder.mkdir()
            if isinstance(net, Path):
                (folder / f"net{net.suffix}").write_bytes(net.read_bytes())
            else:
                (folder / "net.pbtxt").write_text(net)
            np.savez(folder / "feeds.npz", **feeds)
            folders.append(folder)
        subprocess.run([os.environ["CAFFE2_PYTHON"], Path(__file__).with_name("run_nets.py"), *folders], check=True)
        return [
            (each / "error.txt").read_text() if (each / "error.txt").exists() else dict(np.load(each / "outputs.npz"))
            for each in folders
        ]

    return run
