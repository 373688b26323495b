"""What a file says of its own layouts comes before any guess, and what Restride writes is true."""

import os
from itertools import product

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import save_file
from torch import nn

import restride
from tests.compatibility.released import SAMPLES
from tests.recipes.plans import packed
from tests.refusals import refused

os.environ["KERAS_BACKEND"] = "jax"

MARKS = {"mlx": "mlx", "flax": "flax", "keras": "tf"}
PRESETS = [*MARKS, "channels-last", "onednn-8"]


def iota(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


MODEL = {
    "conv.weight": iota(16, 4, 3, 2),
    "conv.bias": iota(16),
    "conv1d.weight": iota(8, 8, 8),
    "dwconv.weight": iota(16, 1, 3, 3),
    "dwconv.bias": iota(16),
    "deconv.weight": iota(16, 6, 2, 3),
    "deconv.bias": iota(6),
    "embed_tokens.weight": iota(9, 6),
    "q_proj.weight": iota(6, 6),
    "fc.weight": iota(5, 6),
    "fc.bias": iota(5),
}


def laid_out(preset):
    """MODEL as each framework documents its layers."""
    orders = {
        "mlx": {"conv": "oihw->ohwi", "conv1d": "oiw->owi", "dwconv": "oihw->ohwi", "deconv": "iohw->ohwi"},
        "flax": {"conv": "oihw->hwio", "conv1d": "oiw->wio", "dwconv": "oihw->hwio", "deconv": "iohw->hwio"},
        "keras": {"conv": "oihw->hwio", "conv1d": "oiw->wio", "dwconv": "oihw->hwoi", "deconv": "iohw->hwoi"},
    }[preset] | ({} if preset == "mlx" else {"q_proj": "oi->io", "fc": "oi->io"})
    model = MODEL | ({"deconv.weight": MODEL["deconv.weight"][..., ::-1, ::-1]} if preset == "flax" else {})
    return model | {
        f"{name}.weight": np.einsum(order, model[f"{name}.weight"]).copy() for name, order in orders.items()
    }


def saved(path, tensors, mark):
    save_file(tensors, path, mark and {"format": mark})
    return path


def metadata(path):
    with safe_open(path, "np") as file:
        return file.metadata() or {}


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(found[name], array, name)


@pytest.mark.parametrize(("source", "target"), list(product(MARKS, MARKS)))
def test_a_marked_file_is_read_in_its_own_frameworks_layouts(embedded, tmp_path, source, target):
    embedded.prepare(
        saved(tmp_path / "in", laid_out(source), MARKS[source]), tmp_path / "out.safetensors", preset=target
    )
    assert_same(restride.load(tmp_path / "out.safetensors"), laid_out(target))


def test_the_layers_that_mlx_saves_give_its_outputs_in_flax(embedded, tmp_path):
    import mlx.core as mx
    import mlx.nn
    from flax import linen

    conv, x = mlx.nn.Conv2d(4, 16, 3), iota(1, 5, 5, 4) / 100
    mx.save_safetensors(
        str(path := tmp_path / "in.safetensors"),
        {"conv.weight": conv.weight, "conv.bias": conv.bias},
        {"format": "mlx"},
    )
    result = embedded.convert(path, preset="flax")
    parameters = {"kernel": result["conv.weight"], "bias": result["conv.bias"]}
    found = linen.Conv(16, (3, 3), padding="VALID").apply({"params": parameters}, x)
    np.testing.assert_allclose(found, conv(mx.array(x)), atol=1e-5)


@pytest.mark.parametrize(("mark", "spelling"), [("flax", "net.{}.{}"), ("tf", "net/{}/{}:0")])
def test_a_marked_file_may_have_its_own_frameworks_names(embedded, tmp_path, mark, spelling):
    parts = {("conv", "kernel"): iota(3, 2, 4, 16), ("mix", "kernel"): iota(6, 6), ("words", "embedding"): iota(9, 6)}
    source = saved(tmp_path / "in", {spelling.format(*name): array for name, array in parts.items()}, mark)
    conv, mix, words = parts.values()
    expected = zip(parts, (conv.transpose(3, 0, 1, 2), mix.T, words), strict=True)
    assert_same(embedded.convert(source, preset="mlx"), {spelling.format(*name): array for name, array in expected})


@pytest.mark.parametrize(("preset", "mark"), list(product(PRESETS, ["pt", None])))
def test_the_output_has_a_true_mark_and_restore_gives_the_sources_back(embedded, tmp_path, preset, mark):
    embedded.prepare(
        saved(tmp_path / "in", MODEL, mark), tmp_path / "out.safetensors", preset=preset, format="safetensors"
    )
    found = metadata(tmp_path / "out.safetensors")
    assert (found["format"], found.get("restride.layout")) == (
        (MARKS[preset], None) if preset in MARKS else ("pt", preset)
    )
    embedded.restore(tmp_path / "out.safetensors", tmp_path / "back.safetensors")
    assert metadata(tmp_path / "back.safetensors").get("format") == mark


@pytest.mark.parametrize(
    ("mark", "options", "expected"),
    [
        (None, {}, ("pt", None)),
        ("pt", {"dtype": "float16"}, ("pt", None)),
        ("mlx", {"dtype": "float16"}, ("mlx", None)),
        ("pt", {"recipe": {"rule": [{"match": "fc.weight", "from": "OI", "to": "IO"}]}}, ("pt", "rules")),
        ("mlx", {"recipe": {"rule": [{"match": "conv.weight", "from": "OHWI", "to": "OIHW"}]}}, ("pt", "rules")),
    ],
)
def test_a_change_without_a_preset_keeps_the_mark_only_while_it_is_true(embedded, tmp_path, mark, options, expected):
    embedded.prepare(saved(tmp_path / "in", MODEL, mark), tmp_path / "out.safetensors", format="safetensors", **options)
    found = metadata(tmp_path / "out.safetensors")
    assert (found["format"], found.get("restride.layout")) == expected


def test_a_file_in_blocks_is_not_read_as_pytorchs_even_without_its_manifest(embedded, tmp_path):
    embedded.prepare(
        saved(tmp_path / "in", MODEL, "pt"), tmp_path / "out.safetensors", preset="onednn-8", format="safetensors"
    )
    marks = {key: metadata(tmp_path / "out.safetensors")[key] for key in ("format", "restride.layout")}
    save_file(restride.load(tmp_path / "out.safetensors"), tmp_path / "copy", marks)
    with refused("ROLE_UNDECIDED", "onednn-8"):
        embedded.convert(tmp_path / "copy", preset="flax")


@pytest.mark.parametrize("name", ["mlx-entries.safetensors", "mlx-bundle.safetensors"])
def test_the_manifest_outranks_the_false_mark_of_a_released_file(embedded, name):
    """The samples hold MODEL in MLX's layouts."""
    old = SAMPLES / "0.1.0" / name
    assert metadata(old)["format"] == "pt"
    assert_same(embedded.convert(old, preset="flax"), laid_out("flax"))
    assert_same(packed(embedded, restride.load(old), preset="mlx"), laid_out("mlx"))


@pytest.mark.parametrize(("preset", "framework"), list(product(PRESETS, ["numpy", "torch", "jax", "mlx"])))
def test_loaded_tensors_are_not_permuted_twice(embedded, tmp_path, preset, framework):
    embedded.prepare(saved(tmp_path / "in", MODEL, "pt"), tmp_path / "out.safetensors", preset=preset)
    loaded = restride.load(tmp_path / "out.safetensors", framework=framework)
    assert_same(packed(embedded, loaded, preset=preset), restride.load(tmp_path / "out.safetensors"))


@pytest.mark.parametrize("way", ["marked file", "lossy file", "convert", "views"])
@pytest.mark.parametrize("target", MARKS)
def test_whatever_restride_hands_out_keeps_its_layouts_known(embedded, tmp_path, way, target):
    if way == "marked file":
        given = restride.load(saved(tmp_path / "in", laid_out("mlx"), "mlx"))
    elif way == "lossy file":
        embedded.prepare(MODEL, given := tmp_path / "half.safetensors", preset="mlx", dtype="float16")
    else:
        given = (
            embedded.convert(MODEL, preset="mlx") if way == "convert" else embedded.pack(MODEL, preset="mlx").views()
        )
    assert_same(embedded.convert(given, preset=target), laid_out(target))
    embedded.prepare(given, tmp_path / "again.safetensors", format="safetensors")
    assert metadata(tmp_path / "again.safetensors")["format"] == "mlx"
    assert_same(embedded.convert(tmp_path / "again.safetensors", preset=target), laid_out(target))


def test_a_preset_that_is_applied_twice_moves_a_matrix_stored_in_out_once(embedded):
    gpt2 = {"c_attn.weight": iota(4, 12), "c_attn.bias": iota(12), "c_proj.weight": iota(4, 4)}
    once = embedded.convert(gpt2, preset="mlx")
    assert_same(embedded.convert(once, preset="mlx"), {name: array.T for name, array in gpt2.items()})
    assert_same(embedded.convert(once, preset="flax"), gpt2)


def test_a_module_tells_the_roles_of_a_marked_file(embedded, tmp_path):
    model = nn.ModuleDict({"a": nn.ConvTranspose2d(4, 4, (3, 2)), "b": nn.Conv2d(4, 4, (3, 2))})
    source = saved(tmp_path / "in", embedded.convert(model, preset="mlx", framework="numpy"), "mlx")
    with refused("ROLE_UNDECIDED", "a.weight", "b.weight"):
        embedded.convert(source, preset="keras")
    result = embedded.convert(source, preset="keras", module=model, framework="torch")
    for name, layer in model.items():
        assert torch.equal(result[f"{name}.weight"], layer.weight.permute(2, 3, 1, 0))


def test_tensors_that_were_written_in_place_or_wrapped_are_not_permuted_twice(tmp_path):
    weights = {"fc.weight": np.arange(16.0).reshape(4, 4)}
    expected = weights["fc.weight"].T.tolist()
    with restride.connect(store=tmp_path) as client:
        client.publish("model", weights)
        for write, source in (client.convert, weights), (client.fetch, "model"):
            into = {"fc.weight": np.zeros((4, 4))}
            write(source, preset="flax", into=into)
            assert client.convert(into, preset="flax")["fc.weight"].tolist() == expected
            wrapped = {"fc.weight": restride.Tensor(into["fc.weight"])}
            assert client.convert(wrapped, preset="flax")["fc.weight"].tolist() == expected
            write(source, into=into)
            assert client.convert(into, preset="flax")["fc.weight"].tolist() == expected
        assert client.convert({"a": np.ones(2, "u1")}, into={"a": bytearray(2)}) == {"a": b"\1\1"}


@pytest.mark.parametrize(
    "first",
    [{"preset": "onednn-8"}, {"recipe": {"rule": [{"match": "conv.weight", "from": "OIHW", "to": "OIHW8i8o"}]}}],
)
def test_a_preset_starts_from_the_blocks_of_a_file_or_of_an_array(embedded, tmp_path, first):
    model = {"conv.weight": iota(16, 8, 3, 3), "a.table": np.ones((2,) * 6, "f4")}
    embedded.prepare(model, file := tmp_path / "lossy.safetensors", dtype="float16", **first)
    expected = model | {"conv.weight": model["conv.weight"].transpose(2, 3, 1, 0)}
    assert_same(embedded.convert(file, preset="flax"), expected)
    arrays = embedded.convert(model, **first)
    assert_same(embedded.convert(arrays, preset="flax"), expected)
    for source in arrays, file:
        left = embedded.convert(source, preset="flax", recipe={"rule": [{"match": "conv.*", "role": "other"}]})
        assert left["conv.weight"].shape == (2, 1, 3, 3, 8, 8)
