"""Roles from the classes of a torch.nn.Module, and guesses that say what they are."""

import json
from itertools import product

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils import parametrizations

from tests.recipes.plans import MOVES, misplanned, plan, refusal, roles_of, shapes_of
from tests.recipes.typical import MODELS, named
from tests.refusals import refused


def roles(manifest):
    return {entry.name: entry.role for entry in manifest.tensors if len(entry.shape) > 1}


def misleading():
    return named(
        conv=nn.ConvTranspose2d(4, 4, 3),
        deconv=nn.Conv2d(4, 4, 4),
        embed_tokens=nn.Linear(4, 4, bias=False),
        q_proj=nn.Embedding(4, 4),
        fc=nn.LayerNorm((4, 4), bias=False),
    )


TRUTH = {
    "conv.weight": "conv_transpose",
    "deconv.weight": "conv",
    "embed_tokens.weight": "dense",
    "q_proj.weight": "embedding",
    "fc.weight": "other",
}


@pytest.mark.parametrize("build", MODELS, ids=lambda build: build.__name__)
def test_the_module_settles_every_typical_model(build):
    with torch.device("meta"):
        model = build()
    shapes = shapes_of(model)
    for preset in MOVES:
        assert misplanned(plan(shapes, preset, module=model), shapes, roles_of(model), preset) == []


def test_classes_come_before_names_in_every_call(embedded, tmp_path):
    model = misleading()
    with torch.device("meta"):
        empty = misleading()
    save_file(model.state_dict(), tmp_path / "in")
    assert roles(embedded.convert(model, preset="flax", dry_run=True)) == TRUTH
    assert roles(embedded.pack(model.state_dict(), preset="flax", module=empty).manifest) == TRUTH
    assert roles(embedded.prepare(tmp_path / "in", tmp_path / "out.safetensors", preset="flax", module=empty)) == TRUTH


def test_a_rule_comes_before_the_module(embedded):
    recipe = {"rule": [{"match": "q_proj.weight", "role": "dense"}]}
    assert roles(embedded.convert(misleading(), preset="flax", recipe=recipe, dry_run=True))["q_proj.weight"] == "dense"


@pytest.mark.parametrize(("own", "stored"), [("", "module."), ("model", ""), ("", "_orig_mod.")])
def test_a_wrappers_prefix_does_not_part_the_module_from_its_weights(embedded, own, stored):
    model = misleading()
    module = named(**{own: model}) if own else model
    manifest = embedded.convert(model.state_dict(prefix=stored), preset="flax", module=module, dry_run=True)
    assert roles(manifest) == {stored + name: role for name, role in TRUTH.items()}


@pytest.mark.parametrize(("inputs", "outputs", "groups"), [(8, 16, 2), (8, 16, 8), (8, 8, 8), (1, 8, 1)])
def test_the_module_gives_a_convolutions_groups(inputs, outputs, groups):
    model = named(x=nn.Conv2d(inputs, outputs, 3, groups=groups))
    assert plan(shapes_of(model), "onednn-8", module=model)["x.weight"].transform.sizes.get("G", 1) == groups


@pytest.mark.parametrize("wrap", [parametrizations.weight_norm, parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_a_normalized_layer_keeps_its_class_and_is_not_run(embedded, wrap):
    model = named(conv=wrap(nn.ConvTranspose1d(4, 4, 3)))
    before = {name: each.clone() for name, each in model.state_dict().items()}
    assert set(roles(embedded.convert(model, preset="mlx", dry_run=True)).values()) == {"conv_transpose"}
    assert all(torch.equal(each, before[name]) for name, each in model.state_dict().items())


def test_transformers_conv1d_is_stored_in_out(embedded):
    from transformers.pytorch_utils import Conv1D

    assert roles(embedded.convert(named(fc=Conv1D(4, 4)), preset="mlx", dry_run=True)) == {"fc.weight": "dense_io"}


def test_a_module_that_is_not_the_sources_is_refused(embedded):
    with refused("MODULE_MISMATCH", "other", "conv"):
        embedded.convert(misleading().state_dict(), preset="flax", module=named(other=nn.Linear(2, 2)))
    with refused("ROLE_UNDECIDED", "another shape"):
        embedded.convert({"fc.weight": torch.zeros(6, 4)}, preset="flax", module=named(fc=nn.Linear(6, 4)))
    with pytest.raises(ValueError, match=r"torch\.nn\.Module"):
        embedded.convert({"fc.weight": torch.zeros(6, 4)}, module="fc")


@pytest.mark.parametrize(
    ("block", "window", "bias"),
    list(
        product(
            ["up_blocks.0", "upsample", "decoder.up1", "upsampler.block", "decoder.upconv2"], [2, 3, 4], [True, False]
        )
    ),
)
def test_a_depthwise_layer_under_an_upsampling_block_stops_the_job(block, window, bias):
    layer = nn.ConvTranspose2d(8, 8, window, 2, groups=8, bias=bias)
    shapes = {f"{block}.conv1.{name}": shape for name, shape in shapes_of(layer).items()}
    shapes |= {f"{block}.conv2.weight": (4, 8, 1, 1), "stem.conv.weight": (8, 3, 3, 3)}
    for preset in ("flax", "mlx", "keras", "onednn-8"):
        assert "conv_transpose" in refusal("ROLE_UNDECIDED", plan, shapes, preset)


def test_every_summary_counts_the_roles_that_rest_on_a_name_alone(run_cli, tmp_path):
    model = named(
        conv=nn.Conv2d(1, 8, 3, bias=False),
        q_proj=nn.Linear(4, 6, bias=False),
        embed_tokens=nn.Embedding(9, 4),
        shown_by_its_bias=nn.Linear(4, 6),
    )
    save_file(model.state_dict(), source := tmp_path / "in")
    prepare = ("prepare", source, tmp_path / "out.safetensors", "--preset", "flax")
    for command in (
        (*prepare, "--dry-run"),
        prepare,
        ("inspect", tmp_path / "out.safetensors"),
        ("verify", tmp_path / "out.safetensors"),
    ):
        assert "3 roles from names alone" in run_cli(*command).stdout
    assert json.loads(run_cli(*prepare, "--json").stdout)["roles_from_names_alone"] == 3
