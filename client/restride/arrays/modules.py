"""Reads the roles of a model's weights from the classes of its torch.nn.Module. No weight is read or computed."""

import sys
from typing import Any

from restride import arguments, limits
from restride.v1.evidence_pb2 import KnownLayer

_ROLES = {
    "conv_transpose": ("ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"),
    "conv": ("Conv1d", "Conv2d", "Conv3d"),
    "dense": ("Linear",),
    "embedding": ("Embedding", "EmbeddingBag"),
    "other": ("Bilinear", "LayerNorm", "RMSNorm"),
}
# These wrappers leave their own attribute out of the names in a state_dict.
_WRAPPED = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module")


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
