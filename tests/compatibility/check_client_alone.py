"""What must hold where only restride-client is installed. `make check-client` makes such an environment."""

from pathlib import Path

import numpy as np
import pytest

import restride
from restride.recipes.parse import shipped_recipes
from tests.servers import start_server


def test_connecting_with_no_address_says_what_to_install():
    with pytest.raises(restride.Error, match="install") as refusal:
        restride.connect()
    assert refusal.value.reason == "ENGINE_NOT_INSTALLED"


def test_a_dry_run_needs_no_engine(tmp_path):
    model = {"conv.weight": np.ones((4, 3, 2, 5), np.float32)}
    manifest = restride.prepare(model, tmp_path / "out.safetensors", preset="flax", dry_run=True)
    assert manifest.tensors[0].shape == [2, 5, 3, 4]


def test_the_shipped_recipes_are_installed():
    sources = Path(__file__).parents[2] / "client/restride/recipes/shipped"
    installed = shipped_recipes().values()
    assert {path.name for path in installed} == {path.name for path in sources.iterdir()}
    assert sources not in {path.parent for path in installed}


@pytest.mark.parametrize("shared_memory", [True, False])
def test_publishing_and_pulling_need_no_engine(shared_memory, tmp_path):
    matrix = np.arange(6, dtype=np.float32).reshape(2, 3)
    with (
        start_server("--store", tmp_path / "store", "--cache-dir", tmp_path / "cache") as server,
        restride.connect(server.address, shared_memory=shared_memory) as client,
    ):
        client.publish("policy", {"w": matrix.T})
        client.pull("policy", tmp_path / "out", dtype="float16", format="folder")
    np.testing.assert_array_equal(restride.load(tmp_path / "out")["w"], matrix.T.astype(np.float16), strict=True)
