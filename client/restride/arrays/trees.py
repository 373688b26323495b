"""A model in memory: its tensors as one flat dict, and the roles that the classes of its layers tell."""

import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from restride import arguments, limits
from restride.arrays.pytorch import is_torch
from restride.errors import InputError, sanitize
from restride.reasons import Reason
from restride.tensors.tensor import Tensor
from restride.v1.evidence_pb2 import KnownLayer

_DEPTH = limits.Limit("tree_depth", 100, "levels of nested mappings and lists")
_ROLES = {
    "conv_transpose": ("ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"),
    "conv": ("Conv1d", "Conv2d", "Conv3d"),
    "dense": ("Linear",),
    "embedding": ("Embedding", "EmbeddingBag"),
    "other": ("Bilinear", "LayerNorm", "RMSNorm"),
}
# Where wrappers keep the module that they wrap. DDP and its like use "module", which any model may use too.
_WRAPPED = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_orig_mod")
_PARALLEL = frozenset(("DataParallel", "DistributedDataParallel", "DeepSpeedEngine"))


def is_tree(value: object) -> bool:
    """Whether this is a model in memory."""
    return _is_branch(value) or is_pairs(value)


def is_pairs(value: Any) -> bool:
    """Whether this gives (name, tensor) pairs. A list of anything else is a branch, whose indices are its names."""
    if isinstance(value, list | tuple):
        return bool(value) and _is_pair(value[0])
    is_other = isinstance(value, str | bytes | bytearray | io.IOBase | os.PathLike | Mapping) or hasattr(value, "shape")
    return isinstance(value, Iterable) and not (is_other or is_module(value))


def _is_pair(item: object) -> bool:
    return isinstance(item, list | tuple) and len(item) == 2 and isinstance(item[0], str)


def _checked_pair(item: Any) -> Any:
    if not _is_pair(item):
        raise arguments.wrong_type("one of the pairs", type(item), "a name and a tensor, as named_parameters() gives")
    return item


def _is_branch(value: object) -> bool:
    """A named tuple with a shape describes one tensor."""
    is_sequence = isinstance(value, list | tuple) and not hasattr(value, "shape")
    return is_sequence or isinstance(value, Mapping) or is_module(value)


def flattened(
    subject: str, tree: Any, left_out: list[str] | None = None, taken: Callable[[str, Any], Any] | None = None
) -> dict[str, Any]:
    """Keys and indices are joined with dots. None is left out, as is extra state, whose names go to `left_out`.

    `taken` gives what to keep of a named tensor, before the next is asked for.
    """
    if not is_tree(tree):
        raise arguments.wrong_type(subject, tree, "a mapping from names to tensors, such pairs, or a torch.nn.Module")
    tensors, left_out = {}, [] if left_out is None else left_out
    for name, value, is_of_module in _leaves("", tree, 0, is_of_module=False):
        if name in tensors:
            raise InputError(Reason.DUPLICATE_NAME, f"{subject} has two tensors that are named {sanitize(name)}.")
        if not name.isascii():
            arguments.text("a tensor's name", name)
        if is_torch(value):
            if sys.modules["torch"].nn.parameter.is_lazy(value):
                raise InputError(
                    Reason.UNSUPPORTED_TENSOR,
                    f"{sanitize(name)} of {subject} has no shape yet. Run its lazy module once, which gives it one.",
                )
        elif is_extra_state(name, value) or (is_of_module and not hasattr(value, "shape")):
            left_out.append(name)
            continue
        elif value is None:
            continue
        tensors[name] = taken(name, value) if taken else value
        limits.TENSORS.check(len(tensors))
    if not tensors and isinstance(tree, Iterator):
        message = f"{subject} gave no tensors. An iterator can be used only once, so make a new one for each call."
        raise InputError(Reason.INVALID_ARGUMENT, message)
    # Bytes offer a buffer, but beside torch's tensors they are a checkpoint's other state, as they are in its file.
    if (blobs := [name for name, value in tensors.items() if type(value) is bytes]) and any(
        map(is_torch, tensors.values())
    ):
        left_out += blobs
        return {name: value for name, value in tensors.items() if type(value) is not bytes}
    return tensors


def is_extra_state(name: object, value: Any) -> bool:
    """Whether this entry of a state dict is no tensor, but an object that a module keeps beside its tensors."""
    if isinstance(name, str) and "_extra_state" in name:
        return not (is_torch(value) or hasattr(value, "shape") or isinstance(value, Tensor))
    return type(value) is io.BytesIO


def _leaves(prefix: str, tree: Any, depth: int, *, is_of_module: bool) -> Iterator[tuple[str, Any, bool]]:
    """Each with its name, and whether a module gave it. A quantized layer keeps its tensors in a tuple."""
    _DEPTH.check(depth + 1)
    if is_module(tree):
        plain, is_of_module = _plain_names(tree), True
        children: Any = ((plain(name), value) for name, value in tree.state_dict(keep_vars=True).items())
    elif is_pairs(tree):
        children = map(_checked_pair, tree)
    else:
        children = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
    for key, child in children:
        if type(child) is np.ndarray or is_torch(child) or not _is_branch(child):
            yield prefix + str(key), child, is_of_module
        else:
            yield from _leaves(f"{prefix}{key!s}.", child, depth + 1, is_of_module=is_of_module)


def wrapped_names(tree: Any) -> dict[str, str]:
    """For a module in a wrapper: each key of its own state dict that differs from the tensor's name, with that name."""
    if not is_module(tree) or all(unwrapped(layer) is layer for layer in tree.modules()):
        return {}
    plain = _plain_names(tree)
    return {key: name for key in tree.state_dict(keep_vars=True) if (name := plain(key)) != key}


def unwrapped(module: Any) -> Any:
    """The model inside torch.compile, DDP, FSDP and their like."""
    names = (*_WRAPPED, "module") if _is_parallel(module) else _WRAPPED
    return next((unwrapped(module._modules[name]) for name in names if name in module._modules), module)


def _is_parallel(module: Any) -> bool:
    return "module" in module._modules and any(kind.__name__ in _PARALLEL for kind in type(module).__mro__)


def _plain_names(module: Any) -> Callable[[str], str]:
    """Gives a path in the module as it would be with no wrapper, at any level."""

    def parts_of(path: str) -> tuple[str, ...]:
        return tuple(part for part in path.split(".") if part not in _WRAPPED) if path else ()

    layers = module.named_modules(remove_duplicate=False)
    inner = {(*parts_of(path), "module") for path, layer in layers if _is_parallel(layer)}

    def plain(path: str) -> str:
        parts = parts_of(path)
        return ".".join([part for at, part in enumerate(parts, 1) if parts[:at] not in inner] if inner else parts)

    return plain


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
    layers, plain = [], _plain_names(module)
    for path, layer in module.named_modules(remove_duplicate=False):
        role = next((role for role, kinds in classes.items() if isinstance(layer, kinds)), None)
        if role := role or _conv1d_role(layer):
            layers.append(_known_layer(plain(path), layer, role, nn))
    limits.TENSORS.check(len(layers))
    return layers


def _conv1d_role(layer: Any) -> str | None:
    """GPT-2's Conv1D, in transformers and wherever it was copied to, is a dense layer that stores (in, out)."""
    is_conv1d = hasattr(layer, "nf") and any(kind.__name__ == "Conv1D" for kind in type(layer).__mro__)
    return "dense_io" if is_conv1d else None


def _known_layer(name: str, layer: Any, role: str, nn: Any) -> KnownLayer:
    # Reading `layer.weight` would run a parametrization, and spectral norm's changes the module.
    weight = layer._parameters.get("weight")
    shape = () if weight is None or nn.parameter.is_lazy(weight) else tuple(weight.shape)
    groups = layer.groups if role.startswith("conv") else 1
    if role == "conv" and groups > 1 and groups == layer.in_channels:
        role = "depthwise"
    elif role == "dense" and shape == (layer.in_features, layer.out_features) and shape != shape[::-1]:
        role = "dense_io"
    class_name = type(layer).__name__.removeprefix("Parametrized")
    return KnownLayer(name=name, role=role, groups=groups, class_name=class_name, shape=shape)
