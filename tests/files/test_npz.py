import numpy as np
import pytest

import restride
from tests.files.models import assert_same, flip_bit, iota, small_model


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_archive_comes_back_with_its_names_order_and_values(embedded, tmp_path, save):
    save(tmp_path / "m.npz", **small_model())
    embedded.prepare(tmp_path / "m.npz", tmp_path / "p", preset="flax")
    embedded.restore(tmp_path / "p", tmp_path / "r")
    assert_same(restride.load(tmp_path / "r"), small_model())
    assert list(restride.load(tmp_path / "r")) == list(small_model())


@pytest.mark.parametrize("suffix", ["npy", "npz"])
@pytest.mark.parametrize("target", ["AB", "BA"])
def test_fortran_order_and_big_endian_give_the_values_as_indexed(client, tmp_path, suffix, target):
    stored = np.asfortranarray(iota(2, 3)).astype(">f4")
    path = tmp_path / f"w.{suffix}"
    np.save(path, stored) if suffix == "npy" else np.savez(path, w=stored)
    client.prepare(path, tmp_path / "p", recipe={"rule": [{"match": "w", "from": "AB", "to": target}]})
    assert_same(restride.load(tmp_path / "p"), {"w": iota(2, 3) if target == "AB" else iota(2, 3).T})


@pytest.mark.parametrize("array", [np.array(3.0), np.zeros((0, 2))])
def test_a_scalar_or_empty_npy_keeps_its_shape(embedded, tmp_path, array):
    np.save(tmp_path / "w.npy", array)
    embedded.prepare(tmp_path / "w.npy", tmp_path / "p")
    assert_same(restride.load(tmp_path / "p"), {"w": array})


def test_objects_are_refused_and_never_unpickled(embedded, tmp_path):
    np.savez(tmp_path / "m.npz", options=np.array({"a": 1}))
    with pytest.raises(restride.Error, match=r"m\.npz: options: ") as caught:
        embedded.prepare(tmp_path / "m.npz", tmp_path / "p")
    assert caught.value.reason == "UNSUPPORTED_DTYPE"


def test_a_damaged_member_is_named_and_leaves_no_output(embedded, tmp_path):
    np.savez(tmp_path / "m.npz", w=iota(10_000))
    flip_bit(tmp_path / "m.npz", 30_000)
    with pytest.raises(restride.Error, match=r"m\.npz: w\.npy: .*CRC") as caught:
        embedded.prepare(tmp_path / "m.npz", tmp_path / "p")
    assert caught.value.reason == "INVALID_FILE"
    assert [path.name for path in tmp_path.iterdir()] == ["m.npz"]
