"""`convert`: sources and destinations in memory, `like`, and `reverse`."""

import json
from collections import namedtuple

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import nn

import restride
from restride.pipeline import memory as in_memory
from restride.pipeline import run as pipeline
from restride.pipeline import sinks as results
from tests.formats.models import assert_same, iota
from tests.refusals import refused

TRANSPOSE = {"rule": [{"match": "*w*", "from": "OI", "to": "IO"}]}
MODEL = {"q": iota(4, 3), "k": iota(2, 3) + 50, "norm": iota(3), "mask": iota(2)}
FUSE = {"match": ["q", "k"], "rename": "qk", "from": "OI", "to": "IO", "join": "O", "shard": "O"}
RECIPE = {"rule": [FUSE, {"match": "mask", "drop": True}]}


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(5, 3), nn.Linear(3, 5, bias=False)
        self.head.weight = self.embed.weight


def test_trees_are_flattened_and_results_share_no_memory_with_them(client):
    tree = {"layers": [{"w": iota(2, 3)}, {"b": iota(2), "absent": None}], "scalar": np.float32(3)}
    flat = client.convert(tree, recipe=TRANSPOSE)
    assert_same(flat, {"layers.0.w": iota(2, 3).T, "layers.1.b": iota(2), "scalar": np.array(3, np.float32)})
    assert not np.shares_memory(flat["layers.1.b"], tree["layers"][1]["b"])


def test_sources_may_be_any_view(client):
    views = {
        "w0": iota(6, 4)[::-2, 1:],
        "w1": np.broadcast_to(iota(3), (2, 3)),
        "w2": iota(2, 3).astype(">f4"),
        "w3": iota(0, 3),
    }
    expected = {name: view.T.astype(np.float16) for name, view in views.items()}
    assert_same(client.convert(views, recipe=TRANSPOSE, dtype="float16"), expected)


def test_a_module_gives_torch_tensors_its_ties_and_the_roles_of_its_layers(embedded):
    model = nn.ModuleDict({"tied": Tied(), "mystery": nn.ConvTranspose1d(2, 2, 3, bias=False)})
    converted = embedded.convert(model, preset="mlx", dtype=torch.bfloat16)
    assert converted["tied.head.weight"] is converted["tied.embed.weight"]
    assert torch.equal(converted["mystery.weight"], model["mystery"].weight.permute(1, 2, 0).bfloat16())
    assert isinstance(embedded.convert(model, framework="numpy")["mystery.weight"], np.ndarray)


def test_like_lists_every_difference_and_pairs_nothing(embedded):
    like = {"layer.kernel": iota(3, 2), "layer.bias": torch.empty(3, device="meta"), "same": iota(1)}
    words = (
        "1 missing",
        "layer.kernel (3, 2), nearest layer.weight",
        "1 left over",
        "layer.bias is (2,), but `like` has (3,)",
    )
    with refused("TARGET_MISMATCH", *words):
        embedded.convert({"layer.weight": iota(3, 2), "layer.bias": iota(2), "same": iota(1)}, like=like)


def test_of_tied_names_one_is_enough(embedded):
    with torch.device("meta"):
        like = Tied()
    assert list(embedded.convert({"embed.weight": iota(5, 3)}, like=like.state_dict())) == ["embed.weight"]
    model = Tied()
    embedded.convert({"head.weight": iota(5, 3)}, into=model)
    assert model.embed.weight.tolist() == iota(5, 3).tolist()
    embedded.convert({"head.weight": iota(5, 3) + 1, "embed.weight": iota(5, 3) + 1}, into=model)
    with refused("REPLICAS_DIFFER", "tied in into"):
        embedded.convert({"head.weight": iota(5, 3), "embed.weight": iota(5, 3) + 1}, into=model)


def test_into_takes_any_strides_and_casts_once_to_each_dtype(client):
    # Rounding this to bfloat16 first would lose it.
    weight = iota(4, 6) + 1 / 64
    into = {"w0": torch.zeros(4, 6, dtype=torch.float16).T, "w1": np.zeros((6, 8))[::-1, ::2], "w2": torch.zeros(6, 4)}
    version = into["w2"]._version
    written = client.convert(dict.fromkeys(into, weight), recipe=TRANSPOSE, dtype="bfloat16", into=into)
    assert all(written[name] is into[name] and into[name].tolist() == weight.T.tolist() for name in into)
    assert into["w2"]._version > version


def test_into_may_be_the_source(embedded):
    tensors = {"w": iota(300, 300), "a": iota(3), "b": iota(3) + 5}
    embedded.convert(tensors, recipe=TRANSPOSE | {"names": {"a": "b", "b": "a"}}, into=tensors)
    assert_same(tensors, {"w": iota(300, 300).T, "a": iota(3) + 5, "b": iota(3)})


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        (np.zeros(4), "TARGET_MISMATCH"),
        (np.zeros(3, int), "TARGET_MISMATCH"),
        (np.broadcast_to(iota(3), 3), "OUT_NOT_WRITABLE"),
        (torch.empty(3, device="meta"), "UNSUPPORTED_TENSOR"),
    ],
)
def test_a_refusal_leaves_into_untouched(embedded, other, reason):
    into = {"a": np.zeros(3), "b": other}
    with refused(reason, "b"):
        embedded.convert({"a": iota(3), "b": iota(3)}, into=into)
    assert not into["a"].any()


def test_an_overflow_names_the_tensor_and_leaves_no_file(client, tmp_path):
    model = {"large": np.array([1e6], np.float32)}
    with refused("CAST_OVERFLOW", "large", "mix of old and new"):
        client.convert(model, into={"large": np.zeros(1, np.float16)})
    for format in ("bundle", "folder"):
        with refused("CAST_OVERFLOW", "large"):
            client.prepare(model, tmp_path / "out", dtype="float16", format=format)
    assert not list(tmp_path.iterdir())
    assert client.convert(model, dtype="float16", overflow="saturate")["large"] == 65504


def test_tensors_on_a_device_are_staged_in_bounded_windows(client, monkeypatch):
    """The CPU stands in for the device: only torch's own operations touch these tensors."""
    for module in (in_memory, results):
        monkeypatch.setattr(module, "is_on_device", torch.is_tensor)
    monkeypatch.setattr(pipeline, "_BATCH_BYTES", 256)
    read, sizes = results.StagedTensor.read, []
    monkeypatch.setattr(
        results.StagedTensor, "read", lambda self, window: sizes.append(np.prod(window.shape)) or read(self, window)
    )
    source, into = torch.rand(41, 60)[1:, ::2], torch.zeros(40, 30, dtype=torch.bfloat16).T
    client.convert({"w": source}, recipe=TRANSPOSE, into={"w": into})
    assert torch.equal(into, source.T.bfloat16())
    assert max(sizes) <= 128


def shards_of(client, folder, model=MODEL, world=2):
    paths = [folder / f"rank{rank}.safetensors" for rank in range(world)]
    for rank, path in enumerate(paths):
        client.prepare(model, path, recipe=RECIPE, shard=(rank, world))
    return paths


def test_reverse_takes_trained_shards_back_and_copies_what_was_dropped(client, tmp_path):
    shards = [client.convert(MODEL, recipe=RECIPE, shard=(rank, 2), dtype="bfloat16") for rank in range(2)]
    trained = [{name: (array * 2).astype(ml_dtypes.bfloat16) for name, array in shard.items()} for shard in shards]
    expected = {name: array * (1 if name == "mask" else 2) for name, array in MODEL.items()}
    assert_same(client.convert(trained, recipe=RECIPE, reverse=True, like=MODEL), expected)
    into = {name: array.astype(np.float64) for name, array in MODEL.items()}
    client.convert(trained, recipe=RECIPE, reverse=True, into=into)
    assert_same(into, {name: array.astype(np.float64) for name, array in expected.items()})


def test_reverse_leaves_out_a_dropped_tensor_that_only_the_target_has(embedded):
    recipe = {"rule": [*RECIPE["rule"], {"match": "*.steps", "drop": True, "optional": True}]}
    trained = embedded.convert(MODEL, recipe=recipe) | {"norm.steps": iota(1)}
    with pytest.warns(UserWarning, match="drops norm.steps from the source"):
        assert_same(embedded.convert(trained, recipe=recipe, reverse=True, like=MODEL), MODEL)


@pytest.mark.parametrize("name", ["mask", "unknown"])
def test_reverse_refuses_any_other_tensor_that_is_left_over(embedded, name):
    trained = embedded.convert(MODEL, recipe=RECIPE) | {name: iota(2) + 1}
    with pytest.raises(restride.Error, match=f"1 left over:\n  {name} "):
        embedded.convert(trained, recipe=RECIPE, reverse=True, like=MODEL)


def test_reverse_gives_a_folder_the_originals_config_and_files(embedded, run_cli, tmp_path):
    (original := tmp_path / "original").mkdir()
    safetensors.numpy.save_file(MODEL, original / "model.safetensors")
    (original / "config.json").write_text('{"a": 1}')
    (original / "tokenizer.json").write_text("{}")
    (tmp_path / "r.toml").write_text(
        'file_stem = "w"\n[[rule]]\nmatch = "q"\nfrom = "OI"\nto = "IO"\nshard = "O"\n[config]\nb = "{a}"'
    )
    common = "--recipe", tmp_path / "r.toml", "--format", "folder"
    for rank in "01":
        assert run_cli("prepare", original, tmp_path / rank, "--shard", f"{rank}/2", *common).exit_code == 0
    back = tmp_path / "back"
    outcome = run_cli("prepare", tmp_path / "0", tmp_path / "1", back, "--reverse", "--like", original, *common)
    assert outcome.exit_code == 0, outcome.stderr
    assert_same(safetensors.numpy.load_file(back / "model.safetensors"), MODEL)
    assert json.loads((back / "config.json").read_text()) == {"a": 1}
    assert (back / "tokenizer.json").exists()


def test_shards_that_are_missing_or_do_not_belong_together_are_refused(embedded, tmp_path):
    first, second = shards_of(embedded, tmp_path)
    (other := tmp_path / "other").mkdir()
    later = shards_of(embedded, other, MODEL | {"norm": iota(3) + 1})[1]
    for shards, reason, word in (
        (first, "MISSING_SHARD", "rank 0 of 2"),
        ([second, first], "SHARDS_MISMATCH", "rank order"),
        ([first, later], "REPLICAS_DIFFER", "norm"),
        (restride.load(first), "TARGET_MISMATCH", "qk"),
    ):
        with refused(reason, word):
            embedded.prepare(shards, tmp_path / "out", recipe=RECIPE, reverse=True, like=MODEL)
    assert not (tmp_path / "out").exists()
    for options in ({}, {"like": MODEL, "shard": (0, 2)}):
        with refused("INVALID_ARGUMENT"):
            embedded.convert([first, second], recipe=RECIPE, reverse=True, **options)


def test_the_outputs_of_keep_are_replicas(embedded):
    recipe = {"rule": [{"match": "w", "rename": "t", "from": "OI", "to": "IO", "keep": True}]}
    like = {"w": torch.empty(2, 3, device="meta")}
    assert_same(
        embedded.convert({"w": iota(2, 3), "t": iota(2, 3).T}, recipe=recipe, reverse=True, like=like),
        {"w": iota(2, 3)},
    )
    with refused("REPLICAS_DIFFER"):
        embedded.convert({"w": iota(2, 3), "t": iota(3, 2)}, recipe=recipe, reverse=True, like=like)


def test_a_dropped_name_follows_the_tensor_that_it_is_tied_to(embedded):
    recipe = {"rule": [{"match": "head.weight", "drop": True}]}
    back = embedded.convert({"embed.weight": iota(5, 3)}, recipe=recipe, reverse=True, like=Tied())
    assert back["head.weight"] is back["embed.weight"]
    assert back["head.weight"].tolist() == iota(5, 3).tolist()


def test_restore_undoes_a_conversion_that_lost_nothing_and_refuses_any_other(embedded, tmp_path):
    safetensors.numpy.save_file(MODEL, source := tmp_path / "source.safetensors")
    padded = {"match": "norm", "from": "C", "resize": {"C": 8}}
    embedded.prepare(source, tmp_path / "whole.safetensors", recipe={"rule": [FUSE, padded]}, dtype="float64")
    embedded.restore(tmp_path / "whole.safetensors", tmp_path / "back.safetensors")
    assert (tmp_path / "back.safetensors").read_bytes() == source.read_bytes()
    held = {"qk": np.concatenate([MODEL["q"], MODEL["k"]]).T, "norm": np.pad(iota(3), (0, 5)), "mask": iota(2)}
    assert_same(
        embedded.convert(tmp_path / "whole.safetensors", dtype="float16"), {n: a.astype("f2") for n, a in held.items()}
    )

    embedded.prepare(source, tmp_path / "lossy.safetensors", recipe=RECIPE, dtype="float16")
    with refused("NOT_REVERSIBLE", "narrower", "dropped (mask)", "reverse"):
        embedded.restore(tmp_path / "lossy.safetensors", tmp_path / "back.safetensors")
    assert sorted(embedded.convert(tmp_path / "lossy.safetensors")) == ["norm", "qk"]
    with refused("OUTPUT_IS_SOURCE"):
        embedded.prepare(source, source, recipe=RECIPE)


def test_pack_takes_a_recipe_that_joins_and_a_dtype(client):
    pack = client.pack(MODEL, recipe={"rule": [FUSE]}, dtype="float64")
    assert pack.buckets[0][:18].tolist() == np.concatenate([MODEL["q"], MODEL["k"]]).T.ravel().tolist()
    assert_same(client.split(pack), MODEL)


def test_anything_with_a_shape_will_do_in_like_and_only_tensors_are_tied(embedded):
    spec = namedtuple("Spec", "shape dtype")((2, 3), "float16")
    for value in (spec, torch.zeros(2, 3).to_sparse(), np.empty((2, 3), object)):
        assert_same(embedded.convert({"a": iota(2, 3)}, like={"a": value}), {"a": iota(2, 3)})
    for reverse in (False, True):
        with refused("TARGET_MISMATCH", "1 missing", "b (2, 3)"):
            embedded.convert({"a": iota(2, 3)}, like={"a": spec, "b": spec}, reverse=reverse)
    with refused("UNSUPPORTED_TENSOR", "weight of like", "lazy"):
        embedded.convert({"weight": iota(2, 3)}, like=nn.LazyLinear(2))


def test_no_tensor_that_a_module_nests_in_its_state_is_left_out(embedded):
    class Packed(nn.Module):
        def get_extra_state(self):
            return {"kind": "packed", "params": (torch.arange(3.0), None)}

    results = embedded.convert(Packed(), framework="numpy")
    assert_same(results, {"_extra_state.params.0": np.arange(3, dtype=np.float32)})


@pytest.mark.parametrize("format", ["folder", "bundle"])
def test_stored_tensors_go_with_the_config_that_describes_them(embedded, tmp_path, format):
    config, recipe = {"n": 1, "dtype": "float32"}, {"keep_config": True, "config": {"m": "{n}"}}
    embedded.prepare(MODEL, tmp_path / "first", format=format, config=config, recipe=recipe, dtype="float16")
    expected = {"n": 1, "dtype": "float16"} | ({"m": 1} if format == "folder" else {})
    embedded.prepare(tmp_path / "first", tmp_path / "again", format="folder")
    embedded.prepare(MODEL, tmp_path / "back", format="folder", reverse=True, like=tmp_path / "first")
    for name in ("again", "back"):
        assert json.loads((tmp_path / name / "config.json").read_text()) == expected


def copied_as(first, second):
    return {"rule": [{"match": "a", "rename": "b", "dtype": first, "keep": True}, {"match": "a", "dtype": second}]}


@pytest.mark.parametrize("dtypes", [("float16", "bfloat16"), ("bfloat16", "float8_e4m3fn"), ("float32", "float16")])
def test_replicas_of_two_dtypes_may_differ_only_by_their_rounding(embedded, dtypes):
    values = np.random.default_rng(0).normal(size=2000) * np.logspace(-9, 6, 2000)
    model, recipe = {"a": np.float32([3, 0, np.nan, *values])}, copied_as(*dtypes)
    results = embedded.convert(model, recipe=recipe, overflow="saturate")
    back = embedded.convert(results, recipe=recipe, reverse=True, like=model)
    np.testing.assert_array_equal(back["a"], results["b"].astype(np.float32))
    results["a"].view(np.uint8)[0] += 1
    with refused("REPLICAS_DIFFER", "a and b"):
        embedded.convert(results, recipe=recipe, reverse=True, like=model)


@pytest.mark.parametrize("values", [np.float16([1.001, 2049, -0.3]), np.int8([-128, 3, 127])])
def test_restore_takes_the_replica_that_lost_nothing(embedded, tmp_path, values):
    embedded.prepare({"a": values}, tmp_path / "both.safetensors", recipe=copied_as("bfloat16", "keep"))
    embedded.restore(tmp_path / "both.safetensors", tmp_path / "back.safetensors")
    assert_same(restride.load(tmp_path / "back.safetensors"), {"a": values})


def test_a_reverse_that_cannot_finish_is_refused_in_a_dry_run(embedded):
    cast, like = {"rule": [{"match": "a", "dtype": "float32"}]}, {"a": np.int8([1])}
    with refused("UNSUPPORTED_CAST", "a:", "back to int8"):
        embedded.convert({"a": np.float32([1])}, recipe=cast, reverse=True, like=like, dry_run=True)
    drop, like = {"rule": [{"match": "b", "drop": True}]}, {"a": iota(1), "b": torch.empty(1, device="meta")}
    with refused("UNSUPPORTED_TENSOR", "b:", "like must have its data"):
        embedded.convert({"a": iota(1)}, recipe=drop, reverse=True, like=like, dry_run=True)


def test_overflow_holds_for_the_cast_back_to_the_originals_dtype(embedded):
    trained, like = {"a": np.float32([1e9])}, {"a": np.float16([1])}
    for options in ({"overflow": "saturate"}, {"recipe": {"overflow": "saturate"}}):
        assert_same(embedded.convert(trained, reverse=True, like=like, **options), {"a": np.float16([65504])})


def test_shards_of_two_recipes_are_refused(embedded, tmp_path):
    model, rule = {"a": iota(8)}, {"match": "a", "from": "O", "shard": "O"}
    shards = [tmp_path / f"{rank}.safetensors" for rank in range(2)]
    embedded.prepare(model, shards[0], recipe={"rule": [rule]}, shard=(0, 2))
    embedded.prepare(model, shards[1], recipe={"rule": [rule | {"parts": [4, 4]}]}, shard=(1, 2))
    with refused("SHARDS_MISMATCH", "another recipe"):
        embedded.convert(shards, recipe={"rule": [rule]}, reverse=True, like=model)


def test_lazy_mlx_arrays_are_a_source(embedded):
    mx = pytest.importorskip("mlx.core")
    results = embedded.convert({"a": mx.arange(3).astype(mx.bfloat16), "b": [mx.ones(2) + 1]}, dtype="float32")
    assert_same(results, {"a": np.float32([0, 1, 2]), "b.0": np.float32([2, 2])})


@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
def test_tensors_of_into_may_interleave_but_not_overlap(embedded, zeros):
    memory = zeros((4, 4))
    for a, b in (memory, memory.T), (memory[:3], memory[2:]), (memory[:, :2], memory[0]):
        with refused("DESTINATION_OVERLAPS", "a and b share memory"):
            embedded.convert({"a": iota(*a.shape), "b": iota(*b.shape)}, into={"a": a, "b": b})
    assert not memory.any()
    embedded.convert({"a": iota(4, 2), "b": -iota(4, 2)}, into={"a": memory[:, :2], "b": memory[:, 2:]})
    assert memory.tolist() == np.hstack([iota(4, 2), -iota(4, 2)]).tolist()


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize("source_order", "<>")
def test_into_may_have_the_other_byte_order(client, dtype, source_order):
    model = {"w0": iota(4, 6), "w1": iota(4, 6) + 30, "b": iota(5), "steps": np.array(258), "z": np.complex64([1 + 2j])}
    swapped = np.dtype(dtype).newbyteorder()
    into = {"w0": np.zeros((6, 4), swapped), "w1": np.zeros((8, 6), swapped)[::-2].T, "b": np.zeros(5, swapped)}
    into |= {name: np.zeros_like(model[name], model[name].dtype.newbyteorder()) for name in ("steps", "z")}
    source = {name: array.astype(array.dtype.newbyteorder(source_order)) for name, array in model.items()}
    client.convert(source, recipe=TRANSPOSE, into=into)
    assert {name: array.tolist() for name, array in into.items()} == {name: a.T.tolist() for name, a in model.items()}
    assert not any(array.dtype.isnative for array in into.values())
