"""A shard reads from the disk only the pages that hold its elements."""

import os
import resource
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's count of the blocks that were read")


def bytes_read(path, run):
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
    run()
    return (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before) * 512


@pytest.mark.parametrize("axis", [0, 1])
def test_a_shard_leaves_the_rest_on_the_disk(embedded, tmp_path, axis):
    path, matrix = tmp_path / "model.safetensors", np.arange(1 << 24, dtype=np.int32).reshape(256, -1)
    save_file({"w": matrix}, path)
    if bytes_read(path, path.read_bytes) < matrix.nbytes:
        pytest.skip("the temporary folder is not on a disk that counts its reads")

    def shard():
        return embedded.convert(
            path, recipe={"rule": [{"match": "w", "from": "OI", "shard": "OI"[axis]}]}, shard=(3, 8)
        )

    np.testing.assert_array_equal(shard()["w"], np.split(matrix, 8, axis)[3])
    assert bytes_read(path, shard) < matrix.nbytes / 3


def test_a_fingerprint_that_is_taken_after_the_shard_reads_only_its_samples(embedded, tmp_path):
    path, matrix = tmp_path / "model.safetensors", np.ones((2048, 8192), np.float32)
    save_file({"w": matrix}, path)
    if bytes_read(path, path.read_bytes) < matrix.nbytes:
        pytest.skip("the temporary folder is not on a disk that counts its reads")
    recipe = {"rule": [{"match": "w", "from": "OI", "shard": "I"}]}

    def shard():
        embedded.prepare(path, tmp_path / "shard.safetensors", recipe=recipe, shard=(0, 4))

    shard()
    assert bytes_read(path, shard) < matrix.nbytes / 2  # A quarter of a row touches 3 of its 8 pages.
