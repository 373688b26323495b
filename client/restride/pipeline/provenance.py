"""Compares what a caller says about prepared files with what their manifests record."""

import os
from collections.abc import Sequence

from restride.errors import InputError, sanitize, warn
from restride.formats.source import Source
from restride.manifest.marks import SHARD_KEY
from restride.mapping.tensor_map import Output, TensorMap
from restride.pipeline.open import GivenModel
from restride.reasons import Reason
from restride.v1.pack_pb2 import Manifest


def check_belong_together(shards: Sequence[GivenModel]) -> None:
    """Prepared shards say which rank they are, and of which model."""
    if not shards:
        raise InputError(Reason.MISSING_SHARD, "the list of shards is empty.")
    first, paths = None, set()
    for rank, (source, title, path, *_) in enumerate(shards):
        if path and os.path.realpath(path) in paths:
            raise InputError(Reason.SHARDS_MISMATCH, f"{sanitize(title)} is given twice. Give every rank once.")
        paths.add(path and os.path.realpath(path))
        own_rank, _, world = source.metadata.get(SHARD_KEY, "").partition("/")
        if not (world.isdecimal() and len(world) < 20):
            continue
        own = f"{sanitize(title)} is rank {sanitize(own_rank)} of {world}"
        if int(world) != len(shards):
            reason = Reason.MISSING_SHARD if int(world) > len(shards) else Reason.SHARDS_MISMATCH
            raise InputError(reason, f"{own}, but the list has {len(shards)}. Give every rank once, in rank order.")
        if own_rank != str(rank):
            raise InputError(Reason.SHARDS_MISMATCH, f"{own}, but it stands in place {rank}. Give them in rank order.")
        if source.prepared and (manifest := source.prepared.manifest).HasField("shard"):
            first = first or manifest
            if (manifest.sources, manifest.file.config_json) != (first.sources, first.file.config_json):
                raise InputError(Reason.SHARDS_MISMATCH, f"{own} of another model than the shards before it.")
            if _forms(manifest) != _forms(first):
                raise InputError(Reason.SHARDS_MISMATCH, f"{own}, but from another recipe than the shards before it.")


def warn_if_misread(source: Source, planned: TensorMap) -> None:
    """A file that lost something stands for its stored tensors, whose axes a rule's `from` may put in the old order."""
    if source.prepared is None:
        return
    stored = source.prepared.tensor_map.outputs
    for output in planned.outputs:
        if output.change and output.sources and not output.role:
            tensor, stated = stored[output.sources[0]], output.change.source.text
            if tensor.layout != stated and sorted(tensor.layout) == sorted(stated):
                warn(
                    f"{sanitize(tensor.name)} is read as {stated}, but its file stores it as {tensor.layout}. A "
                    "file that lost something stands for the tensors that it stores. Convert the original instead."
                )
                return


def warn_if_other_recipe(source: Source, forwards: TensorMap) -> None:
    """`forwards` is about to be inverted, but the file may record that it was made in another way."""
    if source.prepared is None:
        return
    recorded = source.prepared.tensor_map
    # A file that was prepared a second time records only that second step.
    if [(each.name, each.spec.shape) for each in recorded.inputs] != [
        (each.name, each.spec.shape) for each in forwards.inputs
    ]:
        return
    made = {output.name: output for output in recorded.outputs if recorded.shard[1] > 1 or _moves(output)}
    for output in forwards.outputs:
        if output.name in made and set(made[output.name].parts) != set(output.parts):
            warn(f"{sanitize(output.name)} was made by another recipe than this one, so its values may be misplaced.")
            return


def _forms(manifest: Manifest) -> dict[str, tuple[str, str]]:
    return {entry.name: (entry.layout, entry.steps) for entry in manifest.tensors}


def _moves(output: Output) -> bool:
    return len(output.parts) > 1 or not all(box.is_run for part in output.parts for box in part.boxes)
