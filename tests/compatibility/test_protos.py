import shutil
import subprocess
from pathlib import Path

import pytest

PROTOS = Path(__file__).parents[2] / "protos"
RELEASED = Path(__file__).with_name("protos.binpb")


@pytest.fixture
def buf(program):
    def run(*arguments, folder=PROTOS):
        result = subprocess.run([program("buf"), *arguments], cwd=folder, capture_output=True, text=True)
        return result.returncode, result.stdout + result.stderr

    return run


def test_protos_pass_lint(buf):
    assert buf("lint") == (0, "")


def test_everything_released_is_still_there(buf):
    assert buf("breaking", "--against", RELEASED) == (0, "")


def test_the_image_is_current(buf):
    """Whatever the image lacks looks deleted, when the two change places."""
    assert buf("breaking", RELEASED, "--against", ".") == (0, ""), "run `make snapshot`"


def test_a_renumbered_field_is_caught(buf, tmp_path):
    copy = shutil.copytree(PROTOS, tmp_path / "protos")
    file = copy / "restride/v1/tensor.proto"
    file.write_text(file.read_text().replace("bytes data = 15;", "bytes data = 1500;"))
    status, complaints = buf("breaking", "--against", RELEASED, folder=copy)
    assert status != 0
    assert '"data" on message "Tensor" was deleted' in complaints
