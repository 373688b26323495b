"""A model in memory as one flat dict of tensors: from a mapping, nested mappings and lists, or a torch module."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from restride import arguments, limits
from restride.arrays.modules import is_module
from restride.arrays.pytorch import is_torch
from restride.errors import InputError, sanitize
from restride.reasons import Reason

_DEPTH = limits.Limit("tree_depth", 100, "levels of nested mappings and lists")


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
