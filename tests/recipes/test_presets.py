"""A preset gives the same tensors from a converted file as from the original."""

from itertools import product

import pytest
import safetensors.numpy
import torch
from torch import nn

from restride.recipes.presets import NAMES
from tests.formats.models import assert_same
from tests.refusals import refused

# No count of channels fills a block, except in the square layers, whose shapes hide any wrong order.
LAYERS = {
    "dense": lambda: nn.Linear(5, 7),
    "square dense": lambda: nn.Linear(4, 4),
    "1-D": lambda: nn.Conv1d(5, 11, 3),
    "2-D": lambda: nn.Conv2d(21, 19, (3, 2)),
    "3-D": lambda: nn.Conv3d(3, 9, (2, 3, 2)),
    "square": lambda: nn.Conv2d(8, 8, 8),
    "pointwise": lambda: nn.Conv2d(17, 3, 1),
    "one input": lambda: nn.Conv2d(1, 6, 3),
    "grouped": lambda: nn.Conv2d(15, 30, (3, 2), groups=3),
    "grouped 1-D": lambda: nn.Conv1d(4, 6, 3, groups=2),
    "grouped 3-D": lambda: nn.Conv3d(4, 6, 2, groups=2),
    "depthwise": lambda: nn.Conv2d(20, 20, (3, 2), groups=20),
    "depthwise 1-D": lambda: nn.Conv1d(9, 9, 3, groups=9),
    "multiplied": lambda: nn.Conv2d(10, 20, (3, 2), groups=10),
    "transposed": lambda: nn.ConvTranspose2d(21, 19, (3, 2)),
    "transposed 1-D": lambda: nn.ConvTranspose1d(3, 9, 4),
    "square transposed": lambda: nn.ConvTranspose2d(3, 3, 3),
    "grouped transposed": lambda: nn.ConvTranspose2d(15, 30, (3, 2), groups=3),
    "depthwise transposed": lambda: nn.ConvTranspose2d(10, 10, (3, 2), groups=10),
}
LACKING = {
    *product(["flax", "keras", "mlx"], ["grouped transposed", "depthwise transposed"]),
    ("mlx", "grouped 3-D"),
}
"""The layers that a framework doesn't have."""


def model_of(kind):
    """The name tells nothing, so only the manifest can tell a later preset the layer's role."""
    torch.manual_seed(0)
    return nn.ModuleDict({"layer": LAYERS[kind]()})


@pytest.mark.parametrize("cast", ["none", "with the first", "in between"])
@pytest.mark.parametrize(("first", "kind"), [pair for pair in product(NAMES, LAYERS) if pair not in LACKING])
def test_a_preset_gives_the_same_from_any_other_presets_file(embedded, tmp_path, first, kind, cast):
    model, dtype = model_of(kind), None if cast == "none" else "float16"
    path = tmp_path / "first.safetensors"
    embedded.prepare(model, path, preset=first, dtype=dtype if cast == "with the first" else None)
    if cast == "in between":
        embedded.prepare(path, path := tmp_path / "cast.safetensors", dtype=dtype)
    for second in NAMES:
        if (second, kind) in LACKING:
            with refused("UNSUPPORTED_BY_PRESET", "layer.weight"):
                embedded.convert(path, preset=second)
        else:
            expected = embedded.convert(model, preset=second, dtype=dtype, framework="numpy")
            assert_same(embedded.convert(path, preset=second), expected)


@pytest.mark.parametrize(("first", "second"), list(product(NAMES, NAMES)))
def test_a_third_preset_still_ends_in_the_layouts_that_flax_documents(embedded, tmp_path, first, second):
    torch.manual_seed(0)
    model = nn.ModuleDict({kind: make() for kind, make in LAYERS.items() if ("mlx", kind) not in LACKING})
    embedded.prepare(model, tmp_path / "1.safetensors", preset=first)
    embedded.prepare(tmp_path / "1.safetensors", tmp_path / "2.safetensors", preset=second)
    embedded.prepare(tmp_path / "2.safetensors", tmp_path / "3.safetensors", preset="flax")
    expected = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    for kind, layer in model.items():
        weight, window = layer.weight.detach(), list(range(2, layer.weight.ndim))
        moved = weight.flip(window).permute(*window, 0, 1) if "transposed" in kind else weight.permute(*window, 1, 0)
        expected[f"{kind}.weight"] = moved.numpy()
    assert_same(safetensors.numpy.load_file(tmp_path / "3.safetensors"), expected)
