"""Pack.views(), and the `out` of pack and split."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import restride
from restride import Pack, Quantization, Tensor
from tests.api.calls.oracle import iota, same_bits
from tests.refusals import refused

RECIPE = {"rule": [{"match": "w", "from": "OI", "to": "IO", "rename": "kernel"}]}


def model(first=0, rows=3):
    table = iota((2, 2), ml_dtypes.bfloat16, first)
    return {
        "w": iota((rows, 500), "float32", first),
        "steps": iota((), "int64", first),
        "none": iota((0, 2), "float32"),
        "embed": table,
        "head": table,
    }


def packed(tensors):
    return {"kernel" if name == "w" else name: array.T if name == "w" else array for name, array in tensors.items()}


def assert_same(found, expected):
    assert list(found) == list(expected)
    assert [name for name in expected if not same_bits(found[name], expected[name])] == []


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_views_show_the_packed_tensors_in_place(client):
    pack = client.pack(model(), recipe=RECIPE)
    for buckets in pack.buckets, [bucket.view(np.uint8) for bucket in pack.buckets]:
        views = Pack(buckets, pack.manifest).views()
        assert_same(views, packed(model()))
        assert views["embed"] is views["head"] and np.shares_memory(views["kernel"], pack.buckets[0])


def test_a_quantized_view_has_its_labels(client):
    weight = Tensor(iota((2, 3), "int8"), "OI", quantization=Quantization([1, 2], [0, 0], "O"))
    view = client.pack({"w": weight}, recipe=RECIPE).views()["kernel"]
    assert (view.layout, view.quantization, view.array.shape) == ("IO", weight.quantization, (3, 2))


def test_torch_views_work_on_any_device_and_carry_gradients(embedded, torch):
    pack = embedded.pack({"w": torch.ones(2, 3), "b": torch.ones(2), "h": torch.ones(3).bfloat16()}, recipe=RECIPE)
    moved = Pack([bucket.view(torch.uint8).to("meta") for bucket in pack.buckets], pack.manifest).views()
    assert [(view.is_meta, view.dtype) for view in moved.values()] == [(True, torch.float32)] * 2 + [
        (True, torch.bfloat16)
    ]
    pack.buckets[0].requires_grad_()
    pack.views()["b"].sum().backward()
    assert pack.buckets[0].grad.nonzero().flatten().tolist() == [16, 17]


def test_views_of_the_wrong_buckets_are_refused(embedded):
    pack = embedded.pack({"w": iota((4,))})
    for buckets in [], [iota((3,))], [iota((4,), "float32")], [iota((8,))[::2]], [iota((4,), ">i4")]:
        with refused("BUCKET_MISMATCH"):
            Pack(buckets, pack.manifest).views()


@pytest.mark.parametrize("rows", [3, 1200])
def test_packing_into_an_earlier_pack_updates_its_views(client, rows):
    pack = client.pack(model(0, rows), recipe=RECIPE)
    views, reassembled = pack.views(), Pack(pack.buckets, pickle.loads(pickle.dumps(pack.manifest)))
    cases = (pack, {}), (pack, {"recipe": RECIPE}), (reassembled, {}), (reassembled, {"recipe": RECIPE})
    for step, (out, options) in enumerate(cases, 1):
        assert client.pack(dict(reversed(model(step, rows).items())), out=out, **options) is out
        assert_same(views, packed(model(step, rows)))


def test_a_pack_can_be_filled_from_its_own_views(client):
    pack = client.pack({"a": iota((40, 40)), "b": iota((40, 40), first=9)})
    views = pack.views()
    client.pack({"a": views["b"].T, "b": views["a"].T}, out=pack)
    assert_same(views, {"a": iota((40, 40), first=9).T, "b": iota((40, 40)).T})


@pytest.mark.parametrize(
    ("reason", "words", "changes", "options"),
    [
        ("TARGET_MISMATCH", "Missing: w. Not in the pack: v.", {"w": None, "v": iota((1,))}, {}),
        ("TARGET_MISMATCH", "w: it is float32 of shape (500, 3)", {"w": iota((500, 3), "float32")}, {}),
        ("TARGET_MISMATCH", "steps: it is int32", {"steps": iota(())}, {}),
        ("TARGET_MISMATCH", "quantization", {"steps": Tensor(iota((), "int64"), quantization=Quantization(2, 0))}, {}),
        ("TARGET_MISMATCH", "options", {}, {"recipe": {"rule": [{"match": "w", "role": "other", "rename": "kernel"}]}}),
        ("TARGET_MISMATCH", "options", {}, {"recipe": RECIPE, "device": "cuda:1"}),
        ("INVALID_MANIFEST", "head", {"head": iota((2, 2), ml_dtypes.bfloat16)}, {}),
        ("INVALID_ARGUMENT", "an earlier restride.Pack", {}, {"out": {}}),
    ],
)
def test_an_earlier_pack_that_does_not_fit_is_refused_untouched(client, reason, words, changes, options):
    pack = client.pack(model(), recipe=RECIPE)
    named = {name: value for name, value in (model(1) | changes).items() if value is not None}
    with refused(reason, words):
        client.pack(named, **{"out": pack, **options})
    assert_same(pack.views(), packed(model()))


@pytest.mark.parametrize("rows", [3, 1200])
def test_split_writes_into_tensors_with_any_strides(client, rows):
    pack = client.pack(model(5, rows), recipe=RECIPE)
    untied = {name: array.copy(order="F") for name, array in model(0, rows).items()}
    for out in model(0, rows), untied:
        assert client.split(pack, out=out) is out
        assert_same(out, model(5, rows))


def test_split_needs_one_of_two_tied_names(client):
    out = model()
    del out["embed"]
    assert same_bits(client.split(client.pack(model(5)), out=out)["head"], model(5)["head"])


def test_split_may_write_over_the_buckets_that_it_reads(client):
    pack = client.pack({"w": iota((50, 50))}, recipe=RECIPE)
    assert same_bits(client.split(pack, out={"w": pack.views()["kernel"]})["w"], iota((50, 50)))


@pytest.mark.parametrize(
    ("reason", "words", "changes"),
    [
        ("TARGET_MISMATCH", "Missing: embed, head.", {"embed": None, "head": None}),
        ("TARGET_MISMATCH", "Not in the pack: 7.", {7: iota((1,))}),
        ("TARGET_MISMATCH", "steps: out has shape (1,)", {"steps": iota((1,), "int64")}),
        ("DTYPE_MISMATCH", "steps: out is int32", {"steps": iota(())}),
        ("OUT_NOT_WRITABLE", "steps", {"steps": np.int64(0)}),
    ],
)
def test_an_out_that_does_not_fit_a_split_is_refused_untouched(client, reason, words, changes):
    out = {name: value for name, value in (model() | changes).items() if value is not None}
    with refused(reason, words):
        client.split(client.pack(model(5)), out=out)
    assert same_bits(out["w"], model()["w"])


def test_a_module_goes_into_a_pack_and_back_and_autograd_notices(client, torch):
    source, target = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    pack = client.pack(target.state_dict())
    version = pack.buckets[0]._version
    client.pack(source.state_dict(), out=pack)
    loss = target(torch.ones(3, requires_grad=True)).sum()
    client.split(pack, out=dict(target.named_parameters()))
    assert torch.equal(target.weight, source.weight) and pack.buckets[0]._version > version
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("rows", [3, 1200])
def test_split_writes_into_arrays_of_the_other_byte_order(client, rows, order):
    named = {"w": iota((rows, 500), "float32"), "steps": iota((), "int64", 258), "b": iota((2, 3), "int16")}
    out = {name: np.zeros(array.shape, array.dtype.newbyteorder(), order) for name, array in named.items()}
    assert client.split(client.pack(named, recipe=RECIPE), out=out) is out
    for name, array in named.items():
        assert out[name].tobytes() == array.byteswap().tobytes()


def test_tensors_of_out_that_overlap_without_being_tied_are_refused_untouched(client):
    memory = np.zeros(6, np.int32)
    with refused("DESTINATION_OVERLAPS", "a and b"):
        client.split(client.pack({"a": iota((4,)), "b": iota((4,))}), out={"a": memory[:4], "b": memory[2:]})
    assert not memory.any()


def test_split_refuses_a_destination_with_another_scale(embedded):
    def codes(scale):
        return {"w": restride.Tensor(np.full(2, 3, np.int8), quantization=restride.Quantization(scale, 0))}

    with refused("TARGET_MISMATCH", "scale"):
        embedded.split(embedded.pack(codes(0.5)), out=codes(2.0))
