import zipfile

import numpy as np
import pytest

import restride
from restride.formats.numpy_files import write_npz
from tests.formats.models import assert_same, flip_bit, iota, small_model


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_archive_comes_back_with_its_names_order_and_values(embedded, tmp_path, save):
    save(tmp_path / "m.npz", **small_model())
    embedded.prepare(tmp_path / "m.npz", tmp_path / "p.safetensors", preset="flax")
    embedded.restore(tmp_path / "p.safetensors", tmp_path / "r.safetensors")
    assert_same(restride.load(tmp_path / "r.safetensors"), small_model())
    assert list(restride.load(tmp_path / "r.safetensors")) == list(small_model())


@pytest.mark.parametrize("suffix", ["npy", "npz"])
@pytest.mark.parametrize("target", ["AB", "BA"])
def test_fortran_order_and_big_endian_give_the_values_as_indexed(client, tmp_path, suffix, target):
    stored = np.asfortranarray(iota(2, 3)).astype(">f4")
    path = tmp_path / f"w.{suffix}"
    np.save(path, stored) if suffix == "npy" else np.savez(path, w=stored)
    client.prepare(path, tmp_path / "p.safetensors", recipe={"rule": [{"match": "w", "from": "AB", "to": target}]})
    assert_same(restride.load(tmp_path / "p.safetensors"), {"w": iota(2, 3) if target == "AB" else iota(2, 3).T})


@pytest.mark.parametrize("array", [np.array(3.0), np.zeros((0, 2))])
def test_a_scalar_or_empty_npy_keeps_its_shape(embedded, tmp_path, array):
    np.save(tmp_path / "w.npy", array)
    embedded.prepare(tmp_path / "w.npy", tmp_path / "p.safetensors")
    assert_same(restride.load(tmp_path / "p.safetensors"), {"w": array})


def test_objects_are_refused_and_never_unpickled(embedded, tmp_path):
    np.savez(tmp_path / "m.npz", options=np.array({"a": 1}))
    with pytest.raises(restride.Error, match=r"m\.npz: options: ") as caught:
        embedded.prepare(tmp_path / "m.npz", tmp_path / "p.safetensors")
    assert caught.value.reason == "UNSUPPORTED_DTYPE"


def test_a_damaged_member_is_named_and_leaves_no_output(embedded, tmp_path):
    np.savez(tmp_path / "m.npz", w=iota(10_000))
    flip_bit(tmp_path / "m.npz", 30_000)
    with pytest.raises(restride.Error, match=r"m\.npz: w\.npy: .*CRC") as caught:
        embedded.prepare(tmp_path / "m.npz", tmp_path / "p.safetensors")
    assert caught.value.reason == "INVALID_FILE"
    assert [path.name for path in tmp_path.iterdir()] == ["m.npz"]


@pytest.mark.parametrize("shape", [(-1, -1), (True,), (0, 1 << 70)])
@pytest.mark.parametrize("name", ["w.npy", "w.npz"])
def test_a_shape_that_no_array_has_is_refused(embedded, tmp_path, shape, name):
    with open(tmp_path / "w.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        file.write(bytes(4))
    with zipfile.ZipFile(tmp_path / "w.npz", "w") as archive:
        archive.write(tmp_path / "w.npy", "w.npy")
    with pytest.raises(restride.Error, match=name) as caught:
        embedded.prepare(tmp_path / name, tmp_path / "p.safetensors")
    assert caught.value.reason in ("INVALID_FILE", "LIMIT_EXCEEDED")


def test_an_archive_that_was_zipped_by_hand_is_read_unless_it_is_damaged(embedded, tmp_path):
    np.save(tmp_path / "w.npy", iota(50))
    with zipfile.ZipFile(tmp_path / "m.npz", "w", zipfile.ZIP_LZMA) as archive:
        archive.write(tmp_path / "w.npy", "fc/w.npy")
        archive.mkdir("fc")
        archive.writestr("__MACOSX/fc/._w.npy", "attributes")
    embedded.prepare(tmp_path / "m.npz", tmp_path / "p.safetensors")
    assert_same(restride.load(tmp_path / "p.safetensors"), {"fc/w": iota(50)})
    flip_bit(tmp_path / "m.npz", 47, 255)
    with pytest.raises(restride.Error, match="damaged"):
        embedded.prepare(tmp_path / "m.npz", tmp_path / "p.safetensors")


@pytest.mark.parametrize("name", ["a\0b", "a.npy", "a" * 70_000], ids=["nul", "shadowed", "long"])
def test_a_name_that_would_not_be_read_back_is_not_written(tmp_path, name):
    with pytest.raises(restride.Error, match="cannot hold the name"):
        write_npz(tmp_path / "out.npz", {"a": iota(1), name: iota(2)})
    assert not list(tmp_path.iterdir())
