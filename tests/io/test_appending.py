import os

import numpy as np
import pytest

from restride.io.appending import Appender


@pytest.mark.parametrize("most_bytes", [1 << 30, 700_001])
def test_buffers_of_any_size_arrive_in_order_even_if_the_system_takes_a_part(tmp_path, monkeypatch, most_bytes):
    def write_some(descriptor, buffers, position):
        assert len(buffers) <= os.sysconf("SC_IOV_MAX")
        return os.pwrite(descriptor, b"".join(buffers)[:most_bytes], position)

    monkeypatch.setattr(os, "pwritev", write_some)
    generator = np.random.default_rng(0)
    buffers = [generator.bytes(size) for size in (5, 0, 9 << 20, *[3] * 3000, 2 << 20, 1)]
    seen = []
    with (tmp_path / "file").open("wb") as file:
        appender = Appender(file.fileno(), 3)
        appender.pad_to(10)
        for buffer in buffers:
            appender.append(memoryview(buffer), seen.append)
        appender.flush()
    assert (tmp_path / "file").read_bytes() == bytes(10) + b"".join(buffers)
    assert b"".join(seen) == b"".join(buffers)
