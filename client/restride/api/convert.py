"""Converts a model into tensors in memory."""

from typing import Any, Unpack

from restride import arguments
from restride.arrays.frameworks import check_framework, to_framework
from restride.arrays.pytorch import is_torch
from restride.formats.source import within_memory
from restride.io.watching import check_sources, watching_sources
from restride.manifest.entries import stored_ties
from restride.pipeline.adapter import AdapterArgument
from restride.pipeline.apply import ApplyArgument
from restride.pipeline.evidence import remember
from restride.pipeline.open import ConfigArgument
from restride.pipeline.options import Options, checked_options
from restride.pipeline.plan import Given, plan_conversion
from restride.pipeline.results import named_results
from restride.pipeline.run import Runner
from restride.pipeline.shards import mark_shard
from restride.pipeline.sinks import Into, new_arrays
from restride.remote.transport.interface import Session
from restride.tensors.ties import untied


def convert(
    session: Session,
    source: Any,
    *,
    reverse: bool = False,
    config: ConfigArgument = None,
    module: Any = None,
    adapter: AdapterArgument = None,
    apply: ApplyArgument = None,
    into: Any = None,
    framework: str | None = None,
    key: str | None = None,
    dry_run: bool = False,
    **options: Unpack[Options],
) -> Any:
    """Converts a model's names, layouts, dtypes and shards in one pass, and gives the tensors.

    Args:
        source: A path that `prepare` reads, a mapping of tensors, nested mappings and lists, (name, tensor) pairs,
            or a `torch.nn.Module`. With `reverse`, a list is the shards in rank order.
        reverse: Runs the recipe backwards. `like` is then the original model.
        config: A dict, a file, a model's folder or `hf:owner/name`, in place of the model's config.json.
        module: A `torch.nn.Module` on any device, whose layers' classes decide roles.
        adapter: A PEFT LoRA folder or `hf:owner/name`, which is merged into the source before any rule.
        apply: From a pattern to a function, which gets each source tensor that matches as a NumPy array, and returns
            its new values. It runs after the adapter, and before any rule.
        into: Existing tensors, or a module, to write into. Floats are cast to their dtypes. Of a DTensor, only this
            rank's part is read and written.
        framework: "numpy", "torch", "jax" or "mlx". By default torch tensors give torch, and all else NumPy.
        key: The entry of a PyTorch checkpoint that holds the model.
        dry_run: Plans and checks, but reads no data, and needs no engine.
        **options: `preset`, `recipe`, `dtype`, `overflow`, `dequantize`, `quantize`, `shard` and `like`. See `Options`.

    Returns:
        A flat dict from names to tensors: those of `into`, if it is given. With `dry_run`, the `Manifest`.

    Raises:
        restride.Error: The recipe does not fit the model, or the result does not fit `like` or `into`. Both are found
            before any data is read. A fault in the data, such as an overflow, may leave `into` partly written.

    Example:
        >>> import numpy as np, restride
        >>> weights = {"q": np.ones((4, 3), np.float32), "k": np.zeros((2, 3), np.float32)}
        >>> fuse = {"match": ["q", "k"], "rename": "qk", "from": "OI", "to": "IO", "join": "O"}
        >>> restride.convert(weights, recipe={"rule": [fuse]})["qk"].shape
        (3, 6)
    """
    checked = checked_options(options)
    if framework is not None:
        if into is not None:
            raise arguments.wrong_type("framework", framework, "left out with into, whose own tensors are the result")
        check_framework(framework)
    destinations = None if into is None else Into(into)
    with within_memory("the model"), watching_sources():
        planned = plan_conversion(
            session, Given(source, reverse, config, module, key, adapter, apply), checked, into=destinations
        )
        conversion, manifest = planned.conversion, planned.manifest
        if dry_run:
            return manifest
        mark_shard(manifest, conversion, checked.message.recipe)
        runner = Runner(session.engine(), session.cancellation)
        if destinations:
            destinations.check_mappings()
            destinations.write_checked(runner, conversion)
            results = destinations.tensors
        else:
            is_all_torch = all(model.given and all(map(is_torch, model.given.values())) for model in planned.sources)
            library = framework or ("torch" if is_all_torch else "numpy")
            arrays, outputs = (
                new_arrays(runner, conversion, untied(stored_ties(manifest))),
                conversion.tensor_map.outputs,
            )
            results = named_results(
                manifest, lambda at: to_framework(arrays.pop(at), outputs[at].spec.addressable().dtype, library)
            )
        check_sources()
    remember(results, manifest)
    return results
