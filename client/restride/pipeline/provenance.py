"""Compares what a caller says about prepared files with what their manifests record."""

import os
from collections.abc import Iterator, Sequence

from restride.errors import InputError, sanitize
from restride.formats.source import Source
from restride.manifest.marks import SHARD_KEY
from restride.mapping.boxes import Boxes, are_same
from restride.mapping.tensor_map import Output, TensorMap, keeps_tensors
from restride.reasons import Reason
from restride.tensors import layout
from restride.v1.pack_pb2 import Manifest


def check_belong_together(shards: Sequence[Source]) -> None:
    """Prepared shards say which rank they are, and of which model."""
    if not shards:
        raise InputError(Reason.MISSING_SHARD, "the list of shards is empty.")
    first, paths = None, set()
    for rank, source in enumerate(shards):
        title, path, manifest = source.title, source.path, source.manifest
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
        if manifest and manifest.HasField("shard"):
            first = first or manifest
            if (manifest.sources, manifest.file.config_json) != (first.sources, first.file.config_json):
                raise InputError(Reason.SHARDS_MISMATCH, f"{own} of another model than the shards before it.")
            if _steps(manifest) != _steps(first):
                raise InputError(Reason.SHARDS_MISMATCH, f"{own}, but from another recipe than the shards before it.")


def check_made_by(source: Source, forwards: TensorMap, layouts: Sequence[str]) -> None:
    """Refuses to invert `forwards`, whose outputs have these layouts, on a file that was made in another way."""
    if source.made_by is None:
        return
    for name in _in_other_layouts(source, forwards, layouts) or _made_otherwise(source.made_by, forwards):
        raise InputError(
            Reason.TARGET_MISMATCH,
            f"its manifest says that {sanitize(name)} was made by another recipe than this one, so reverse would "
            "misplace its values. Use the recipe that made it, or restore.",
        )


def _in_other_layouts(source: Source, forwards: TensorMap, layouts: Sequence[str]) -> list[str]:
    stated = {tensor.name: layout.parse(tensor.layout) for tensor in source.tensors if tensor.layout}
    pairs = ((output.name, text) for output, text in zip(forwards.outputs, layouts, strict=True) if text)
    return [name for name, text in pairs if name in stated and layout.parse(text).reorders(stated[name])]


def _made_otherwise(recorded: TensorMap, forwards: TensorMap) -> Iterator[str]:
    """The outputs that the two maps fill differently, apart from casts, if both start from one model.

    A file that was converted twice records only the second step. One that was merely saved or cast records nothing.
    """
    own, other = ({(source.name, source.spec.shape) for source in side.inputs} for side in (recorded, forwards))
    if not (own <= other or other <= own) or keeps_tensors(recorded):
        return
    firsts = {source.name: forwards.inputs[forwards.untied(at)].name for at, source in enumerate(forwards.inputs)}

    def reads(tensor_map: TensorMap, output: Output) -> dict[str, Boxes]:
        found: dict[str, Boxes] = {}
        for source, boxes in output.parts:
            if isinstance(source, int) and boxes:
                name = tensor_map.inputs[source].name
                first = firsts.get(name) or firsts.get(tensor_map.inputs[tensor_map.untied(source)].name, name)
                found[first] = found.get(first, ()) + boxes
        return found

    made = {output.name: output for output in recorded.outputs}
    for output in forwards.outputs:
        if output.name in made:
            was, would_be = reads(recorded, made[output.name]), reads(forwards, output)
            if was.keys() != would_be.keys() or not all(are_same(was[name], would_be[name]) for name in was):
                yield output.name


def _steps(manifest: Manifest) -> dict[str, tuple[str, str]]:
    return {entry.name: (entry.layout, entry.steps) for entry in manifest.tensors}
