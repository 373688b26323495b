import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from restride import Device, DeviceOption, DeviceType, Pack, Quantization, Tensor
from restride.manifest.entries import FORMAT_VERSION
from restride.recipes.parse import load_recipe
from restride.remote.protocol.operations import PACK, SPLIT
from restride.tensors import views
from restride.v1.pack_pb2 import PackOptions, PackRequest, SplitRequest
from tests.api.calls.oracle import DTYPES, iota, lay_out, layouts, noise, restrided, same_bits
from tests.refusals import refused


def stored(pack, entry):
    data = pack.buckets[entry.bucket].view(np.uint8)[entry.offset_bytes :][: entry.size_bytes]
    return data.view(pack.buckets[entry.bucket].dtype).reshape(entry.shape)


def rules(*listed):
    return {"rule": [dict(zip(("match", "from", "to", "flip", "sizes"), rule, strict=False)) for rule in listed]}


@settings(max_examples=100)
@given(data=st.data())
def test_any_pack_matches_numpy_and_splits_back(client, data):
    named, expected, listed = {}, [], []
    for index in range(data.draw(st.integers(1, 4))):
        shape = data.draw(st.lists(st.integers(0, 9), min_size=1, max_size=3))
        letters, name = "OIW"[: len(shape)], f"t{index}"
        source, target = data.draw(layouts(letters)), data.draw(layouts(letters))
        flip = data.draw(st.lists(st.sampled_from(letters), unique=True))
        logical = noise(shape, data.draw(st.sampled_from(DTYPES[:3])), index)
        named[name] = data.draw(restrided(lay_out(logical, letters, source)))
        expected.append(lay_out(np.flip(logical, [letters.index(letter) for letter in flip]), letters, target))
        listed.append((name, source, target, flip, dict(zip(letters, shape, strict=True))))
    alignment = data.draw(st.sampled_from([1, 64, 4096]))
    pack = client.pack(named, alignment=alignment, recipe=rules(*listed))

    for index, bucket in enumerate(pack.buckets):
        whole = b""
        for array in (array for array in expected if array.dtype == bucket.dtype):
            whole += bytes(-len(whole) % alignment) + array.tobytes()
        assert bucket.tobytes() == whole, index
        assert not whole or bucket.ctypes.data % alignment == 0
    assert all(same_bits(stored(pack, e), array) for e, array in zip(pack.manifest.tensors, expected, strict=True))
    back = client.split(pack)
    assert list(back) == list(named) and all(same_bits(back[name], named[name]) for name in named)


def test_scalars_empties_and_mixed_dtypes(client):
    named = {"a": iota((3,), "float16"), "n": np.int64(7), "none": iota((0, 4)), "b": iota((2, 2), "float16")}
    pack = client.pack(named)
    assert [(bucket.dtype.name, bucket.size) for bucket in pack.buckets] == [
        ("float16", 36),
        ("int64", 1),
        ("int32", 0),
    ]
    assert stored(pack, pack.manifest.tensors[3]).ctypes.data % 64 == 0
    back = client.split(pickle.loads(pickle.dumps(pack)))
    assert all(same_bits(back[name], np.asarray(named[name])) for name in named)
    assert not np.shares_memory(back["a"], pack.buckets[0])
    assert client.split(client.pack({})) == {}


def test_tied_tensors_are_stored_once_and_come_back_tied(client):
    table = iota((4, 4), ">f4")
    pack = client.pack({"wte": table, "equal": table.copy(), "head": table[...], "turned": table.T})
    assert [entry.offset_bytes for entry in pack.manifest.tensors] == [0, 64, 0, 128]
    back = client.split(pack)
    assert np.shares_memory(back["wte"], back["head"]) and not np.shares_memory(back["wte"], back["equal"])
    assert np.array_equal(back["head"], table) and np.array_equal(back["turned"], table.T)


def test_tied_tensors_share_a_span_only_with_the_same_transform(client):
    table = iota((4, 4))
    pack = client.pack({"wte": table, "head1": table, "head2": table}, recipe=rules(("head?", "OI", "IO")))
    assert [entry.offset_bytes for entry in pack.manifest.tensors] == [0, 64, 64]
    assert same_bits(stored(pack, pack.manifest.tensors[1]), table.T)
    back = client.split(pack)
    assert np.shares_memory(back["head1"], back["head2"]) and all(same_bits(each, table) for each in back.values())


def test_each_tensor_comes_back_in_the_form_it_was_given(client):
    torch = pytest.importorskip("torch")
    z = torch.tensor([1j])
    labelled = Tensor(iota((2, 3), "int8"), "OI", "cuda:1", Quantization([1, 2], [3, 4], "O"))
    named = {"z": z, "conj": z.conj(), "same": z, "numpy": iota((2,)), "torch": torch.ones(2).int(), "q": labelled}
    pack = client.pack(named, recipe=rules(("q", "OI", "OI4i", ["O"])))
    assert [type(bucket) for bucket in pack.buckets] == [torch.Tensor, np.ndarray, np.ndarray]
    assert pack.buckets[2].tolist() == [3, 4, 5, 4, 0, 1, 2, 3]
    assert pack.manifest.tensors[-1].quantization.scale == [2, 1]
    back = client.split(pack)
    assert [type(value) for value in back.values()] == [type(value) for value in named.values()]
    assert back["same"] is back["z"] and back["conj"].item() == -1j
    for result in (back["q"], client.split(Pack(pack.buckets, pack.manifest))["q"]):
        assert (result.layout, result.device) == ("OI", Device(DeviceType.CUDA, 1))
        assert result.quantization == labelled.quantization and same_bits(result.array, labelled.array)


def test_the_device_is_recorded_whole(client):
    assert client.pack({}, device="cuda:3").manifest.device_option.hex() == "08011003"
    option = DeviceOption(device_type=1, random_seed=7)
    assert client.pack({}, device=option).manifest.device_option == option.SerializeToString()
    assert not client.pack({}).manifest.HasField("device_option")


def test_a_bucket_ends_before_it_outgrows_its_limit(client):
    named = {str(index): iota((size,), "uint8") for index, size in enumerate([60, 60, 60, 500, 1])}
    assert [bucket.size for bucket in client.pack(named, max_bucket_size=128).buckets] == [124, 60, 500, 1]


def test_changing_a_manifest_does_not_change_the_next_pack(client):
    client.pack({"a": iota((2,))}).manifest.Clear()
    assert client.pack({"a": iota((2,))}).manifest.tensors[0].name == "a"


def test_bad_packs_are_refused_with_the_name_of_the_tensor(client):
    with refused("INVALID_ALIGNMENT", "48"):
        client.pack({"a": iota((2,))}, alignment=48)
    with refused("DUPLICATE_NAME"):
        client.pack([("a", iota((2,))), ("a", iota((3,)))])
    with refused("RANK_MISMATCH", "conv1.weight: ", "(4, 5, 3)", "NCW"):
        client.pack({"conv1.weight": iota((4, 5, 3))}, recipe=rules(("*", "NCHW", "NHWC")))
    with refused("LAYOUT_MISMATCH", "w: "):
        client.pack({"w": Tensor(iota((2, 3)), "IO")}, recipe=rules(("*", "OI", "IO")))
    with refused("UNSUPPORTED_DTYPE", "\\x1b[31m: "):
        client.pack({"\x1b[31m": np.array(["a"])})
    with refused("UNKNOWN_DEVICE_TYPE"):
        client.pack({}, device=DeviceOption(device_type=99))
    with refused("LIMIT_EXCEEDED"):
        client.pack({"a" * 5000: iota((2,))})
    with refused("INVALID_ARGUMENT"):
        client.pack([iota((2,))])


@pytest.mark.parametrize(
    ("field", "value"),
    [("offset_bytes", 4), ("offset_bytes", 0), ("offset_bytes", 2**62), ("offset_bytes", -8), ("bucket", 1)],
)
def test_an_altered_manifest_is_refused(client, field, value):
    pack = client.pack({"a": iota((2,)), "b": iota((2,))})
    setattr(pack.manifest.tensors[1], field, value)
    with refused("INVALID_MANIFEST"):
        client.split(pack)


def test_buckets_must_be_those_of_the_manifest(client):
    pack = client.pack({"a": iota((2,))})
    for buckets in ([], [pack.buckets[0][:1]], [pack.buckets[0].view("float32")]):
        with refused("BUCKET_MISMATCH"):
            client.split(Pack(buckets, pack.manifest))
    pack.manifest.format_version = FORMAT_VERSION + 1
    with refused("NEWER_FORMAT"):
        client.split(pack)


def test_the_ragged_edges_of_one_rpc_are_limited(embedded):
    """`pack` and `split` send their work in batches, so only a caller of the RPCs meets this limit."""
    letters = "ABCDEFGHIJ"
    recipe = rules(("*", letters, letters + "".join(f"2{k.lower()}" for k in letters)))
    named = {str(index): np.broadcast_to(np.array(1, np.uint8), (3,) * 10) for index in range(200)}
    request = PackRequest(options=PackOptions(recipe=load_recipe(None, recipe)))
    for name, array in named.items():
        views.describe(array, request.tensors.add(name=name).tensor)
    with refused("LIMIT_EXCEEDED", "200 tensors", "ragged"):
        embedded._session.invoke(PACK, request, list(named.values()))

    pack = embedded.pack({"0": named["0"]}, recipe=recipe)
    request = SplitRequest(manifest=pack.manifest)
    manifest = request.manifest
    for index in range(1, 25):
        for field in manifest.buckets, manifest.sources, manifest.tensors:
            field.append(field[0])
        entry = manifest.tensors[index]
        manifest.sources[index].name, entry.name, entry.bucket = str(index), str(index), index
        entry.parts[0].source = index
    for bucket in (buckets := pack.buckets * 25):
        views.describe(bucket, request.buckets.add())
    with refused("LIMIT_EXCEEDED", "25 tensors", "ragged"):
        embedded._session.invoke(SPLIT, request, buckets)


def test_buckets_are_a_list(embedded):
    with refused("INVALID_ARGUMENT", "buckets"):
        embedded.split(Pack(None, embedded.pack({}).manifest))
