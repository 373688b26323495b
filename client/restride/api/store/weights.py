"""What `fetch` returns."""

from functools import cache
from typing import Any

from restride.v1.pack_pb2 import Manifest


class Weights(dict[str, Any]):
    """One version's tensors by name. They stay valid after the version is deleted or its server stops."""

    def __init__(self, tensors: Any = (), version: int = 0, manifest: Manifest | None = None) -> None:
        super().__init__(tensors)
        self.version = version
        """The version that they all belong to."""
        self.manifest = Manifest() if manifest is None else manifest
        """What was done to each tensor, why, and what was lost."""


@cache
def register_with_jax() -> None:
    """JAX looks inside a dict, but not inside a subclass. This makes it take `Weights` for a plain dict."""
    from jax import tree_util

    tree_util.register_pytree_with_keys(
        Weights,
        lambda weights: (
            [(tree_util.DictKey(name), weights[name]) for name in sorted(weights)],
            tuple(sorted(weights)),
        ),
        lambda names, tensors: dict(zip(names, tensors, strict=True)),  # type: ignore[arg-type, return-value]
    )
