"""Tells whether shards belong together: whether they are all the ranks of one model, in their order."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

import numpy as np
import xxhash

from restride.errors import InputError, sanitize
from restride.formats.source import Source
from restride.io.memory_map import read_ahead
from restride.io.ranges import each_read, fetching
from restride.manifest.marks import FINGERPRINT_KEY, SHARD_KEY, stated_metadata
from restride.mapping.boxes import run
from restride.mapping.interfaces import Conversion, Reader, Window
from restride.mapping.windows import ArrayReader, gather
from restride.pipeline.evidence import remembered_manifest
from restride.reasons import Reason
from restride.recipes.matching import matched_names
from restride.tensors.spec import TensorSpec
from restride.v1.pack_pb2 import Manifest
from restride.v1.recipe_pb2 import Recipe

_RUNS, _RUNS_IN_ALL, _RUN_ELEMENTS, _LEAST_ELEMENTS, _SHARE = 64, 1024, 1024, 256, 32
_NUMBER = re.compile(r"([0-9]{1,18})")


def mark_shard(manifest: Manifest, conversion: Conversion, recipe: Recipe) -> None:
    """Gives the manifest of a shard the fingerprint of the tensors that are divided. Replicas can be compared.

    A digest of all of them would have each rank read the whole model. Training changes values throughout a tensor, so
    runs from all over each tell two versions apart. On S3 each run is a request, so they are few, and small
    beside a shard.
    """
    if not manifest.shard.world:
        return
    inputs = conversion.tensor_map.inputs[: len(manifest.sources)]
    divided = matched_names(recipe, "shard", [source.name for source in inputs])
    indices = [index for index, source in enumerate(inputs) if source.name in divided]
    most_runs = min(max(_RUNS_IN_ALL // max(len(indices), 1), 1), _RUNS)

    def sample(index: int) -> bytes:
        with suppress(InputError):  # If this rank needs the tensor, the run refuses it.
            reader, spec = conversion.open(conversion.tensor_map.untied(index)), inputs[index].spec.addressable()
            return xxhash.xxh3_64_digest(_sample(reader, spec, manifest.shard.world, most_runs))
        return b""

    # A caller's function holds its whole tensor, so those go one at a time.
    is_applied = any(own.is_applied for own in manifest.sources)
    digests = map(sample, indices) if is_applied else each_read(sample, indices, is_small=True)
    manifest.file.metadata[FINGERPRINT_KEY] = xxhash.xxh3_64_hexdigest(b"".join(digests))


def _sample(reader: Reader, spec: TensorSpec, world: int, most_runs: int) -> bytes:
    """A run from the middle of each of some equal parts of a tensor."""
    elements = min(max(spec.length // (_SHARE * world), _LEAST_ELEMENTS), spec.length)
    count, length = min(max(elements // _RUN_ELEMENTS, 1), most_runs), min(elements, _RUN_ELEMENTS)
    step = spec.length // count
    if isinstance(reader, ArrayReader) and reader.strides_elements is None:
        runs = reader.read(Window((count, length), (step - length) // 2, (step, 1)))
        if count > 1:
            read_ahead(runs, is_partly_read=True)
        return runs.tobytes()
    boxes = tuple(box for at in range(count) for box in run(at * step + (step - length) // 2, at * length, length))
    with fetching([(reader, boxes)]):
        return gather(reader, boxes, np.empty(count * length, spec.dtype.carrier)).tobytes()


def check_belong_together(shards: Sequence[Source]) -> None:
    """Shards that Restride made say which rank they are, and of which model. Of others, only the paths can tell."""
    if not shards:
        raise InputError(Reason.MISSING_SHARD, "the list of shards is empty.")
    first, paths, fingerprints = None, set(), set()
    for rank, source in enumerate(shards):
        title, path, manifest = sanitize(source.title or "a shard in memory"), source.path, source.manifest
        metadata = source.metadata
        if len(shards) > 1 and source.given and (manifest := remembered_manifest(source.given.values())):
            metadata = stated_metadata(manifest)
        if path and os.path.realpath(path) in paths:
            raise _mismatch(f"{title} is given twice. Give every rank once.")
        paths.add(path and os.path.realpath(path))
        own_rank, _, world = metadata.get(SHARD_KEY, "").partition("/")
        if not (world.isdecimal() and len(world) < 20):
            continue
        own = f"{title} is rank {sanitize(own_rank)} of {world}"
        if int(world) != len(shards):
            reason = Reason.MISSING_SHARD if int(world) > len(shards) else Reason.SHARDS_MISMATCH
            raise InputError(reason, f"{own}, but the list has {len(shards)}. Give every rank once, in rank order.")
        if own_rank != str(rank):
            raise _mismatch(f"{own}, but it stands in place {rank}. Give them in rank order.")
        if manifest and manifest.HasField("shard"):
            first = first or manifest
            if (manifest.sources, manifest.file.config_json) != (first.sources, first.file.config_json):
                raise _mismatch(f"{own} of another model than the shards before it.")
            if _steps(manifest) != _steps(first):
                raise _mismatch(f"{own}, but from another recipe than the shards before it.")
        fingerprints.add(metadata.get(FINGERPRINT_KEY))
        if len(fingerprints - {None}) > 1:
            raise _mismatch(f"{own} of a model with other values than the shards before it. Use one version for all.")
    if not all(SHARD_KEY in source.metadata for source in shards):
        _check_ascending([source.title for source in shards])


def _check_ascending(titles: Sequence[str]) -> None:
    """A shell sorts names as text, and so puts rank10 before rank2."""
    pieces = [_NUMBER.split(title) for title in titles]
    if len({tuple(own[::2]) for own in pieces}) == 1 and len(pieces[0]) > 1:
        numbered = [([*map(int, own[1::2])], title) for own, title in zip(pieces, titles, strict=True)]
        for (earlier, before), (later, after) in pairwise(numbered):
            if later <= earlier:
                raise _mismatch(
                    f"{sanitize(before)} stands before {sanitize(after)}, so the shards are not in the order of their "
                    "numbers. Give them in rank order, as in rank{0..11}.pt."
                )


def _steps(manifest: Manifest) -> dict[str, tuple[str, str]]:
    return {entry.name: (entry.layout, entry.steps) for entry in manifest.tensors}


def _mismatch(message: str) -> InputError:
    return InputError(Reason.SHARDS_MISMATCH, message)
