import zipfile

import pytest
import torch

import restride
from tests.refusals import refused

HALVES = {"rule": [{"match": "0.weight", "from": "OIHW", "shard": "O"}]}


def network():
    return torch.nn.Sequential(torch.nn.Conv2d(4, 4, 4), torch.nn.Conv2d(4, 4, 4))


def test_a_preset_does_not_permute_its_own_pytorch_file_again(tmp_path):
    model = network()
    restride.prepare(model, tmp_path / "mlx.pt", preset="mlx")
    again = restride.convert(tmp_path / "mlx.pt", preset="mlx", framework="torch")
    assert torch.equal(again["0.weight"], model[0].weight.permute(0, 2, 3, 1))


def test_a_shard_in_a_pytorch_file_is_not_divided_again(tmp_path):
    restride.prepare(network(), tmp_path / "rank0.pt", recipe=HALVES, shard=(0, 2))
    with refused("SHARDS_MISMATCH", "0/2"):
        restride.convert(tmp_path / "rank0.pt", recipe=HALVES, shard=(0, 2))


@pytest.mark.parametrize("content", [b"[]", b"{", b"\xff"])
def test_damaged_marks_are_refused(tmp_path, content):
    torch.save(network().state_dict(), tmp_path / "archive.pt")
    with zipfile.ZipFile(tmp_path / "archive.pt", "a") as archive:
        archive.writestr("archive/restride.json", content)
    with refused("INVALID_FILE", "damaged"):
        restride.convert(tmp_path / "archive.pt")
