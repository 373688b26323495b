"""A model in memory: its tensors as one flat dict, and the roles that the classes of its layers tell."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from restride import arguments, limits
from restride.arrays.pytorch import is_torch
from restride.errors import InputError, sanitize
from restride.reasons import Reason
from restride.v1.evidence_pb2 import KnownLayer

_DEPTH = limits.Limit("tree_depth", 100, "levels of nested mappings and lists")
_ROLES = {
    "conv_transpose": ("ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"),
    "conv": ("Conv1d", "Conv2d", "Conv3d"),
    "dense": ("Linear",),
    "embedding": ("Embedding", "EmbeddingBag"),
    "other": ("Bilinear", "LayerNorm", "RMSNorm"),
}
# These wrappers leave their own attribute out of the names in a state_dict.
_WRAPPED = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def is_tree(value: object) -> bool:
    """A named tuple with a shape describes one tensor."""
    is_sequence = isinstance(value, list | tuple) and not hasattr(value, "shape")
    return is_sequence or isinstance(value, Mapping) or is_module(value)


def flattened(subject: str, tree: Any) -> dict[str, Any]:
    """Keys and indices are joined with dots. None is no tensor, and is left out."""
    if not is_tree(tree):
        raise arguments.wrong_type(subject, tree, "a mapping from names to tensors, or a torch.nn.Module")
    tensors = {}
    for name, value in _leaves((), tree):
        if name in tensors:
            raise InputError(Reason.DUPLICATE_NAME, f"{subject} has two tensors that are named {sanitize(name)}.")
        if is_torch(value) and sys.modules["torch"].nn.parameter.is_lazy(value):
            raise InputError(
                Reason.UNSUPPORTED_TENSOR,
                f"{sanitize(name)} of {subject} has no shape yet. Run its lazy module once, which gives it one.",
            )
        tensors[arguments.text("a tensor's name", name)] = value
        limits.TENSORS.check(len(tensors))
    return tensors


def _leaves(path: tuple[str, ...], value: Any) -> Iterator[tuple[str, Any]]:
    _DEPTH.check(len(path))
    if is_module(value):
        # A module may keep extra state of any type beside its tensors, and a quantized layer keeps its own in a tuple.
        entries = _leaves(path, value.state_dict(keep_vars=True))
        yield from ((name, each) for name, each in entries if is_torch(each) or hasattr(each, "shape"))
    elif is_tree(value):
        for key, child in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves((*path, str(key)), child)
    elif value is not None:
        yield ".".join(path), value


def is_module(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def check_module(module: object) -> None:
    if module is not None and not is_module(module):
        raise arguments.wrong_type("module", module, "a torch.nn.Module")


def known_layers(module: Any) -> list[KnownLayer]:
    """The layers whose class, or a base class of it, tells the role of their weight."""
    nn = sys.modules["torch"].nn
    classes = {role: tuple(getattr(nn, name) for name in names if hasattr(nn, name)) for role, names in _ROLES.items()}
    layers = []
    for path, layer in module.named_modules(remove_duplicate=False):
        role = next((role for role, kinds in classes.items() if isinstance(layer, kinds)), None)
        if role := role or _conv1d_role(layer):
            name = ".".join(part for part in path.split(".") if part not in _WRAPPED)
            layers.append(_known_layer(name, layer, role, nn))
    limits.TENSORS.check(len(layers))
    return layers


def _conv1d_role(layer: Any) -> str | None:
    """GPT-2's Conv1D, in transformers and wherever it was copied to, is a dense layer that stores (in, out)."""
    return (
        "dense_io" if hasattr(layer, "nf") and any(each.__name__ == "Conv1D" for each in type(layer).__mro__) else None
    )


def _known_layer(name: str, layer: Any, role: str, nn: Any) -> KnownLayer:
    # Reading `layer.weight` would run a parametrization, and spectral norm's changes the module.
    weight = layer._parameters.get("weight")
    shape = () if weight is None or nn.parameter.is_lazy(weight) else tuple(weight.shape)
    groups = layer.groups if role.startswith("conv") else 1
    if role == "conv" and 1 < groups == layer.in_channels:
        role = "depthwise"
    elif role == "dense" and shape == (layer.in_features, layer.out_features) != shape[::-1]:
        role = "dense_io"
    class_name = type(layer).__name__.removeprefix("Parametrized")
    return KnownLayer(name=name, role=role, groups=groups, class_name=class_name, shape=shape)
