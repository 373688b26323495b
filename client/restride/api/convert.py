"""Converts a model into tensors in memory."""

from typing import Any

from restride import arguments
from restride.arrays.frameworks import check_framework
from restride.arrays.pytorch import is_torch
from restride.formats.source import within_memory
from restride.io.watching import check_sources, watching_sources
from restride.pipeline.open import ConfigArgument
from restride.pipeline.options import pack_options
from restride.pipeline.plan import plan_conversion
from restride.pipeline.sinks import Into, collect
from restride.recipes.parse import RecipeArgument
from restride.remote.transport.interface import Session


def convert(
    session: Session,
    source: Any,
    *,
    preset: str | None = None,
    recipe: RecipeArgument = None,
    dtype: Any = None,
    overflow: str | None = None,
    shard: tuple[int, int] | None = None,
    like: Any = None,
    reverse: bool = False,
    config: ConfigArgument = None,
    module: Any = None,
    into: Any = None,
    framework: str | None = None,
    key: str | None = None,
    dry_run: bool = False,
) -> Any:
    """Converts a model's names, layouts, dtypes and shards in one pass, and gives the tensors.

    Args:
        source: A path that `prepare` reads, a mapping of tensors, nested mappings and lists, or a `torch.nn.Module`.
            With `reverse`, a list is the shards in rank order.
        preset: The layouts of a target, such as "mlx" or "flax".
        recipe: A TOML file, the name of a shipped recipe, or a dict.
        dtype: Casts the floats of 16 bits and more, in place of the recipe's `dtype`.
        overflow: What a cast does with a value that is too large: "refuse" (the default), "saturate" or "ieee".
        shard: `(rank, world)`, for that rank's share.
        like: A model, in any form of `source`, whose names and shapes the result must have.
        reverse: Runs the recipe backwards. `like` is then the original model.
        config: A dict or a path, in place of the model's config.json.
        module: A `torch.nn.Module` on any device, whose layers' classes decide roles.
        into: Existing tensors, or a module, to write into. Floats are cast to their dtypes.
        framework: "numpy", "torch", "jax" or "mlx". By default torch tensors give torch, and all else NumPy.
        key: The entry of a PyTorch checkpoint that holds the model.
        dry_run: Plans and checks, but reads no data.

    Returns:
        A flat dict from names to tensors: those of `into`, if it is given. With `dry_run`, the `Manifest`.

    Raises:
        restride.Error: The recipe does not fit the model, or the result does not fit `like` or `into`. Both are found
            before any data is read. A fault in the data, such as an overflow, may leave `into` partly written.

    Example:
        >>> import numpy as np, restride
        >>> weights = {"q": np.ones((4, 3), np.float32), "k": np.zeros((2, 3), np.float32)}
        >>> fuse = {"match": ["q", "k"], "rename": "qk", "from": "OI", "to": "IO", "join": "O"}
        >>> restride.connect().convert(weights, recipe={"rule": [fuse]})["qk"].shape
        (3, 6)
    """
    options = pack_options(session, preset=preset, recipe=recipe, dtype=dtype, overflow=overflow, shard=shard)
    if framework is not None:
        if into is not None:
            raise arguments.wrong_type("framework", framework, "left out with into, whose own tensors are the result")
        check_framework(framework)
    destinations = None if into is None else Into(into)
    with within_memory("the model"), watching_sources():
        manifest, _, conversion, model, sources = plan_conversion(
            session,
            source,
            options,
            "bundle",
            recipe=recipe,
            like=like,
            reverse=reverse,
            config=config,
            module=module,
            key=key,
            into=destinations,
        )
        if dry_run:
            return manifest
        if destinations:
            may_alias = any(each.tensors for each in (model, *sources))
            destinations.write(session, conversion, may_alias=may_alias)
            results = destinations.results(manifest)
        else:
            is_all_torch = all(each.tensors and all(map(is_torch, each.tensors.values())) for each in sources)
            results = collect(session, conversion, manifest, framework or ("torch" if is_all_torch else "numpy"))
        check_sources()
    return results
