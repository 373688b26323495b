"""Plans and packs for the tests of recipes, and the layouts that each target documents."""

import json
import tomllib
from types import SimpleNamespace

import numpy as np
import pytest
from torch import nn

import restride
from restride.arrays.trees import known_layers
from restride.recipes.parse import load_recipe
from restride.recipes.planner import plan_map
from restride.v1.pack_pb2 import PackOptions
from restride.v1.tensor_pb2 import DataType, NamedTensor, Tensor

# For each role that a target changes: where its first two axes go, with ... for the window, and whether that flips.
MOVES = {
    "flax": {
        "conv": ("ab...->...ba", False),
        "conv_transpose": ("ab...->...ab", True),
        "dense": ("ab->ba", False),
    },
    "mlx": {
        "conv": ("ab...->a...b", False),
        "conv_transpose": ("ab...->b...a", False),
        "dense_io": ("ab->ba", False),
    },
}


def plan(shapes, preset=None, *, rules=None, config=None, graph=None, layouts=None, module=None):
    """The decision for each name, from shapes alone."""
    layouts = layouts or {}
    tensors = [
        NamedTensor(name=name, tensor=Tensor(dtype=DataType.DATA_TYPE_FLOAT32, shape=shape, layout=layouts.get(name)))
        for name, shape in shapes.items()
    ]
    text = config if isinstance(config, str | None) else json.dumps(config)
    options = PackOptions(recipe=load_recipe(preset, {"rule": rules or []}), config_json=text, graph=graph)
    if module is not None:
        options.evidence.layers.extend(known_layers(module))
    tensor_map, explanations, *_ = plan_map(tensors, options)
    return {
        tensors[output.sources[0]].name: _decision(output, explanation)
        for output, explanation in zip(tensor_map.outputs, explanations, strict=True)
    }


def _decision(output, explanation):
    change = explanation.change and explanation.change.message()
    return SimpleNamespace(name=output.name, transform=change, role=explanation.role, reason=explanation.reason)


def refusal(reason, function, *args, **kwargs):
    """The message of the error that the call must raise."""
    with pytest.raises(restride.Error) as caught:
        function(*args, **kwargs)
    assert caught.value.reason == reason, caught.value.message
    assert isinstance(caught.value, ValueError)
    return caught.value.message


def printed_rules(message, **chosen):
    """The rules that a stop prints, with the keys that the user fills in."""
    return [rule | chosen for rule in tomllib.loads(message.partition("\n")[2])["rule"]]


def change(decision):
    return decision.transform and (decision.transform.source_layout, decision.transform.target_layout)


def shapes_of(module):
    return {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}


def role_of(module):
    """The truth, from a module's class."""
    if isinstance(module, nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d):
        return "conv_transpose"
    if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return "conv"
    if isinstance(module, nn.Linear):
        return "dense"
    return "dense_io" if type(module).__name__ == "Conv1D" else "other"


def roles_of(model):
    """The truth for each name of a state_dict."""
    roles = {}
    for name, tensor in model.state_dict().items():
        owner, _, parameter = name.replace("parametrizations.weight.original", "weight_").rpartition(".")
        is_weight = parameter in ("weight", "weight_0", "weight_1", "weight_g", "weight_v") and tensor.ndim > 1
        module = model.get_submodule(owner)
        roles[name] = role_of(module) if is_weight else "other"
        if isinstance(module, nn.MultiheadAttention | nn.RNNBase | nn.RNNCellBase) and tensor.ndim == 2:
            roles[name] = "dense"
    return roles


def misplanned(decisions, shapes, roles, preset):
    """The names whose plan moves a small stand-in otherwise than the target wants their role moved."""
    wrong = []
    for name, shape in shapes.items():
        sizes = (2, 3, 4, 5, 6, 7)[: len(shape)]
        expected = ours = np.arange(np.prod(sizes, dtype=int)).reshape(sizes)
        if roles[name] in MOVES[preset]:
            subscripts, flips = MOVES[preset][roles[name]]
            expected = np.einsum(subscripts, np.flip(expected, range(2, len(shape))) if flips else expected)
        if transform := decisions[name].transform:
            flipped = np.flip(ours, [transform.source_layout.index(letter) for letter in transform.flip])
            ours = np.einsum(f"{transform.source_layout}->{transform.target_layout}", flipped)
        if not np.array_equal(ours, expected):
            wrong.append(name)
    return wrong


def packed(client, tensors, **options):
    """The tensors as they lie in their pack."""
    pack = client.pack(tensors, **options)
    arrays = {}
    for entry in pack.manifest.tensors:
        bucket = np.asarray(getattr(pack.buckets[entry.bucket], "array", pack.buckets[entry.bucket]))
        span = bucket.view(np.uint8)[entry.offset_bytes : entry.offset_bytes + entry.size_bytes]
        arrays[entry.name] = span.view(bucket.dtype).reshape(entry.shape)
    return arrays
