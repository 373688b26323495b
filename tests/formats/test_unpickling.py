"""The inert unpickler, against the standard library's own, and PyTorch files that only it can read."""

import collections
import io
import pickle
import sys
import time
import tracemalloc
import zipfile

import pytest
import torch

from restride.formats.pytorch.unpickling import Key, unpickle
from tests.formats.test_pytorch import assert_equal, weights
from tests.refusals import refused


def loads(content):
    return unpickle(io.BytesIO(content), {})


@pytest.mark.parametrize("protocol", range(6))
def test_plain_values_are_as_the_standard_library_reads_them(protocol):
    ordered, window = collections.OrderedDict(a=1), collections.deque([1, 2])
    given = {
        "numbers": [0, 255, -70_000, 2**100, 0.5, True, None],
        "tuples": [(), (1,), (1, 2), (1, 2, 3), (1, 2, 3, 4)],
        "text": ["é\n" * 200, *map(str, range(2000))],
        "twice": [ordered, ordered, window, window, collections.defaultdict(list, a=[1])],
    }
    expected = given | {"twice": [{"a": 1}, {"a": 1}, [1, 2], [1, 2], {"a": [1]}]}
    assert loads(pickle.dumps(given, protocol)) == expected


def test_python_2s_ordered_dict_is_a_list_of_pairs():
    assert loads(b"\x80\x02ccollections\nOrderedDict\nq\x01]](U\x01aK\x07ea\x85R.") == {"a": 7}


@pytest.mark.parametrize("content", [b"cthis\nd\n)R.", b"(ithis\nd\n.", b"(cthis\nd\no.", b"Vthis\nVd\n\x93)}\x92."])
def test_no_way_of_making_an_object_imports_its_module(content):
    assert loads(content).name == "this.d"
    assert "this" not in sys.modules


def test_a_key_is_never_hashed():
    doubled, deep = b")" + b"2\x86" * 200, b")" + b"\x85" * 200_000
    for key in (doubled, deep):
        [found] = loads(b"}" + key + b"Ns.")
        assert isinstance(found, Key)
        assert len(str(found)) < 20
        assert loads(b"(" + key + b"\x91.").name == "builtins.frozenset"


def archive(path, pickled, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as file:
        file.writestr("archive/data.pkl", pickled)
    return path


PAIRS = b"ccollections\nOrderedDict\nq\x00(" + b"NN\x86" * 1000 + b"l\x85q\x01"


@pytest.mark.parametrize(
    "content",
    [
        b"Nr\xff\xff\xff\x7f.",
        b"\x96" + (1 << 33).to_bytes(8, "little") + b".",
        b"\x8e" + (1 << 33).to_bytes(8, "little") + b".",
        b"\x82\x01.",
        PAIRS + b"h\x00h\x01R" * 10_000 + b".",
        b")" + b"2\x86" * 22 + b"2\x93.",
    ],
    ids=["memo", "bytearray", "bytes", "extension", "pairs", "name"],
)
def test_a_short_pickle_takes_little_memory(embedded, tmp_path, content):
    tracemalloc.start()
    try:
        with refused("INVALID_FILE", "m.pt", "damaged"):
            embedded.convert(archive(tmp_path / "m.pt", content))
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


def test_a_long_list_of_arguments_is_not_copied_for_each_call():
    content = b"cm\nf\n(" + b"N" * 1000 + b"tR."
    assert unpickle(io.BytesIO(content), {"m.f": lambda *given: given}).name == "m.f"


def test_one_large_object_is_not_searched_under_each_of_many_keys(embedded, tmp_path):
    large = [[] for _ in range(20_000)]
    torch.save({"w": torch.ones(1), "others": [{print: large} for _ in large]}, tmp_path / "m.pt")
    start = time.process_time()
    assert list(embedded.convert(tmp_path / "m.pt")) == ["w"]
    assert time.process_time() - start < 10


def test_a_counter_is_a_dict(embedded, tmp_path):
    torch.save(collections.Counter(weights()), tmp_path / "m.pt")
    assert_equal(embedded.convert(tmp_path / "m.pt", framework="torch"), weights())


def test_a_pickle_that_compression_hides_is_refused_unread(embedded, tmp_path):
    with refused("LIMIT_EXCEEDED", "once inflated"):
        embedded.convert(archive(tmp_path / "m.pt", b"]" * (8 << 20) + b".", zipfile.ZIP_DEFLATED))


@pytest.mark.parametrize("protocol", [1, 3, 4, 5])
@pytest.mark.parametrize("zipped", [True, False])
def test_every_protocol_is_read(embedded, tmp_path, protocol, zipped):
    checkpoint = {"model": weights(), "ids": {1, 2}, "raw": bytearray(3), "exit": sys.exit}
    torch.save(checkpoint, tmp_path / "m.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert_equal(embedded.convert(tmp_path / "m.pt", framework="torch"), weights())


def rewritten(path, change):
    with zipfile.ZipFile(path) as old:
        members = {name: change(name.partition("/")[2], old.read(name)) for name in old.namelist()}
    with zipfile.ZipFile(path, "w") as new:
        for name, content in members.items():
            new.writestr(name, content)
    return path


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_a_big_endian_file_reads_as_in_torch(embedded, tmp_path, dtype):
    torch.save({"w": torch.tensor([[1, 2], [3, 4]], dtype=dtype)}, path := tmp_path / "m.pt")
    rewritten(path, lambda name, content: b"big" if name == "byteorder" else content)
    assert_equal(embedded.convert(path, framework="torch"), torch.load(path))


def test_a_tensor_cannot_leave_its_storage(embedded, tmp_path):
    torch.save({"w": torch.ones(4), "next": torch.ones(4)}, path := tmp_path / "m.pt")
    with refused("INVALID_FILE", "m.pt: w: it needs 16 bytes"):
        embedded.convert(rewritten(path, lambda name, content: content[:12] if name == "data/0" else content))
