"""Each preset, proved by its target's own layer against PyTorch's."""

import inspect
import os
from itertools import product

import numpy as np
import pytest
import torch
from torch import nn

from tests.recipes.plans import packed, refusal

os.environ["KERAS_BACKEND"] = "jax"

WINDOWS = {1: (3,), 2: (3, 2), 3: (2, 3, 4)}
# Input channels, output channels and groups.
CONVOLUTIONS = {"plain": (4, 6, 1), "grouped": (4, 6, 2), "depthwise": (4, 4, 4), "multiplied": (4, 8, 4)}
LACKING = {
    ("mlx", "grouped", 3): "grouped 3-D convolution",
    ("mlx", "depthwise", 3): "3-D depthwise convolution",
    ("mlx", "multiplied", 3): "3-D depthwise convolution",
    ("keras", "depthwise", 3): "3-D depthwise convolution",
    ("keras", "multiplied", 3): "3-D depthwise convolution",
}
TARGETS = ["mlx", "flax", "keras"]


def run_mlx(torch_layer, weight, bias, x):
    import mlx.core as mx
    import mlx.nn

    if isinstance(torch_layer, nn.Linear):
        layer = mlx.nn.Linear(torch_layer.in_features, torch_layer.out_features)
    else:
        window, stride = (each if len(each) > 1 else each[0] for each in (torch_layer.kernel_size, torch_layer.stride))
        groups = {"groups": torch_layer.groups} if torch_layer.groups > 1 else {}
        kind = getattr(mlx.nn, type(torch_layer).__name__)
        layer = kind(torch_layer.in_channels, torch_layer.out_channels, window, stride, **groups)
    layer.load_weights([("weight", mx.array(weight)), ("bias", mx.array(bias))], strict=True)
    return layer(mx.array(x))


def run_flax(torch_layer, weight, bias, x):
    from flax import linen

    if isinstance(torch_layer, nn.Linear):
        layer = linen.Dense(torch_layer.out_features)
    else:
        shape = (torch_layer.out_channels, torch_layer.kernel_size, torch_layer.stride, "VALID")
        is_transposed = torch_layer.transposed
        layer = (
            linen.ConvTranspose(*shape) if is_transposed else linen.Conv(*shape, feature_group_count=torch_layer.groups)
        )
    return layer.apply({"params": {"kernel": weight, "bias": bias}}, x)


def run_keras(torch_layer, weight, bias, x):
    from keras import layers

    empty = {"kernel_initializer": "zeros"}  # Random ones take seconds to compile.
    if isinstance(torch_layer, nn.Linear):
        layer = layers.Dense(torch_layer.out_features, **empty)
    else:
        outputs, groups, rank = torch_layer.out_channels, torch_layer.groups, len(torch_layer.kernel_size)
        shape = (torch_layer.kernel_size, torch_layer.stride)
        if torch_layer.transposed:
            layer = getattr(layers, f"Conv{rank}DTranspose")(outputs, *shape, **empty)
        elif 1 < groups == torch_layer.in_channels:
            kind = getattr(layers, f"DepthwiseConv{rank}D")
            layer = kind(*shape, depth_multiplier=outputs // groups, depthwise_initializer="zeros")
        else:
            layer = getattr(layers, f"Conv{rank}D")(outputs, *shape, groups=groups, **empty)
    layer.build(x.shape)
    layer.set_weights([weight, bias])
    return layer(x)


def assert_same_outputs(target, torch_layer, weight, bias):
    is_dense = isinstance(torch_layer, nn.Linear)
    x = (
        torch.randn(2, torch_layer.in_features)
        if is_dense
        else torch.randn(2, torch_layer.in_channels, *(5, 6, 7)[: len(torch_layer.kernel_size)])
    )
    expected = torch_layer(x).detach().movedim(1, -1).numpy()
    run = {"mlx": run_mlx, "flax": run_flax, "keras": run_keras}[target]
    outputs = run(torch_layer, weight, bias, x.movedim(1, -1).contiguous().numpy())
    np.testing.assert_allclose(np.asarray(outputs), expected, rtol=0, atol=1e-5)


def prepare(client, target, layer, name, **others):
    tensors = {key: value.numpy() for key, value in nn.ModuleDict({**others, name: layer}).state_dict().items()}
    arrays = packed(client, tensors, preset=target)
    return arrays[f"{name}.weight"], arrays[f"{name}.bias"]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(("target", "kind", "rank"), list(product(TARGETS, CONVOLUTIONS, WINDOWS)))
def test_a_convolution_gives_pytorchs_outputs_or_is_refused_by_name(embedded, target, kind, rank):
    inputs, outputs, groups = CONVOLUTIONS[kind]
    convolution = getattr(nn, f"Conv{rank}d")
    layer = convolution(inputs, outputs, WINDOWS[rank], groups=groups)
    call = (embedded, target, layer, "1")
    feeder = {"0": convolution(3, inputs, 1)}
    if (target, kind, rank) in LACKING:
        message = refusal("UNSUPPORTED_BY_PRESET", prepare, *call, **feeder)
        assert all(part in message for part in ("1.weight", target, LACKING[target, kind, rank]))
    else:
        assert_same_outputs(target, layer, *prepare(*call, **feeder))


@pytest.mark.parametrize(("target", "rank", "outputs"), list(product(TARGETS, WINDOWS, [4, 6])))
def test_a_transposed_convolution_gives_pytorchs_outputs(embedded, target, rank, outputs):
    layer = getattr(nn, f"ConvTranspose{rank}d")(4, outputs, WINDOWS[rank], stride=2)
    assert_same_outputs(target, layer, *prepare(embedded, target, layer, "deconv"))


@pytest.mark.parametrize(("target", "rank"), list(product(TARGETS, WINDOWS)))
def test_a_grouped_transposed_convolution_is_refused_by_name(embedded, target, rank):
    layer = getattr(nn, f"ConvTranspose{rank}d")(4, 6, WINDOWS[rank], groups=2)
    message = refusal("UNSUPPORTED_BY_PRESET", prepare, embedded, target, layer, "up")
    assert f"grouped {rank}-D transposed convolution" in message


def test_the_refused_layers_are_still_missing_from_their_targets():
    import mlx.nn
    from flax import linen
    from keras import layers

    kinds = [mlx.nn.Conv3d, linen.ConvTranspose]
    kinds += [getattr(mlx.nn, f"ConvTranspose{rank}d") for rank in WINDOWS]
    kinds += [getattr(layers, f"Conv{rank}DTranspose") for rank in WINDOWS]
    assert not [kind for kind in kinds if any("group" in name for name in inspect.signature(kind.__init__).parameters)]
    assert not hasattr(layers, "DepthwiseConv3D")


@pytest.mark.parametrize(("target", "outputs"), list(product(TARGETS, [5, 7])))
def test_a_dense_layer_gives_pytorchs_outputs(embedded, target, outputs):
    layer = nn.Linear(5, outputs)
    assert_same_outputs(target, layer, *prepare(embedded, target, layer, "fc"))


@pytest.mark.parametrize("target", TARGETS)
def test_a_dense_layer_stored_in_out_gives_pytorchs_outputs(embedded, target):
    layer = nn.Linear(5, 15)
    tensors = {"c_attn.weight": layer.weight.detach().numpy().T.copy(), "c_attn.bias": layer.bias.detach().numpy()}
    assert_same_outputs(target, layer, *packed(embedded, tensors, preset=target).values())


@pytest.mark.parametrize(
    ("target", "kind", "rank", "dim"), list(product(TARGETS, ["Conv", "ConvTranspose"], WINDOWS, [0, 2]))
)
def test_weight_norms_halves_still_combine_into_the_weight(embedded, target, kind, rank, dim):
    stride = 1 if kind == "Conv" else 2
    layer, plain = (getattr(nn, f"{kind}{rank}d")(4, 6, WINDOWS[rank], stride) for _ in range(2))
    normed = nn.utils.parametrizations.weight_norm(plain, dim=dim)
    normed.parametrizations.weight.original0.data.uniform_(1, 2)
    layer.load_state_dict({"weight": normed.weight, "bias": normed.bias})
    tensors = {f"conv.{name}": value.numpy() for name, value in normed.state_dict().items()}
    bias, g, v = packed(embedded, tensors, preset=target).values()
    norm = np.sqrt(np.square(v).sum(tuple(np.flatnonzero(np.equal(g.shape, 1))), keepdims=True))
    assert_same_outputs(target, layer, g * v / norm, bias)
