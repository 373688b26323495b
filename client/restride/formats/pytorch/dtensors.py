"""Reads a folder with one `torch.save` file of DTensors for each rank, as verl writes.

A DTensor holds its rank's elements, its coordinate in a mesh of ranks, and a placement for each axis of the mesh. The
mesh's own attributes differ between releases of torch, so its shape is taken from the coordinates of all the ranks.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from operator import mul
from pathlib import Path
from typing import NamedTuple

from restride import limits
from restride.errors import InputError, error_context, sanitize
from restride.formats.folder.listing import RANK_MODEL
from restride.formats.pytorch.chunks import Chunk, chunked_tensor, saved_by
from restride.formats.pytorch.loading import Archive, Saved, attribute, counts, parsing
from restride.formats.pytorch.nesting import model_tensors
from restride.formats.pytorch.unpickling import Opaque
from restride.formats.source import Opening, Source, StoredTensor, with_ties
from restride.io.ranges import each_read
from restride.mapping.crops import Cut, crop_of
from restride.mapping.pieces import Region
from restride.reasons import Reason
from restride.tensors.spec import Shape

_RANKS = limits.Limit("ranks", 1 << 16, "ranks")
_STRETCHES = limits.Limit("stretches", 1024, "stretches in a strided shard")

_Placement = tuple[int, ...]
"""Empty for replicas. Otherwise the axis that it cuts, and the number of stretches that it cuts one by one."""


class _Share(NamedTuple):
    """What one rank has of a tensor. A plain tensor has no placements."""

    archive: Archive
    local: Saved
    shape: Shape
    placements: tuple[_Placement, ...] = ()
    coordinate: Shape = ()


def read(path: Path, opening: Opening) -> Source:
    shares, left_out = dict[str, list[_Share]](), dict[str, None]()
    with saved_by(len(paths := files(path))):
        ranks = each_read(partial(_read_rank, opening.key), paths)
    for found, others in ranks:
        left_out.update(dict.fromkeys(others))
        for name, share in found:
            shares.setdefault(name, []).append(share)
    tensors = []
    with error_context(path.parent):
        if len(ranks) > 1 and not any(own[0].placements for own in shares.values()):
            raise InputError(
                Reason.PARTIAL_CHECKPOINT,
                "its files hold no DTensors, so nothing says how they make a model. Rename them. Then merge them "
                "with reverse if they are shards, or use one if each rank saved the whole model.",
            )
        for name, own in shares.items():
            with error_context(name):
                tensors.append(_joined(name, own))
    tie_keys = (tuple((*share[2:], share.archive, share.local.memory) for share in own) for own in shares.values())
    return Source(with_ties(tensors, tie_keys), metadata={"format": "pt"}, left_out=list(left_out), is_of_ranks=True)


def files(path: Path) -> list[Path]:
    named = RANK_MODEL.fullmatch(path.name)
    assert named is not None
    with error_context(path):
        _RANKS.check(world := int(named["world"]))
    return [path.parent / f"model_world_size_{world}_rank_{rank}.pt" for rank in range(world)]


def _read_rank(key: str | None, path: Path) -> tuple[list[tuple[str, _Share]], list[str]]:
    checkpoint, shares = (archive := Archive(path)).load(), []
    with error_context(path):
        found, left_out = model_tensors(checkpoint, key)
        if len(dict(found)) < len(found):
            raise InputError(Reason.DUPLICATE_NAME, "two of its tensors have the same name.")
        for name, saved in found:
            with error_context(name), parsing():
                shares += [(name, share) for share in _share(archive, saved)]
    return shares, left_out


def _share(archive: Archive, saved: Saved) -> Iterator[_Share]:
    """A rank outside the tensor's mesh has none."""
    share = _Share(archive, saved, saved.shape)
    if saved.kind == "a DTensor":
        spec = attribute(saved, "_spec")
        if (coordinate := attribute(attribute(spec, "mesh"), "_coordinate_on_dim")) is None:
            return
        placed = zip(attribute(spec, "placements"), counts(coordinate), strict=True)
        placements = tuple(_placement(placement, len(saved.shape)) for placement, _ in placed)
        share = _Share(archive, attribute(saved, "_local_tensor"), saved.shape, placements, tuple(coordinate))
    if share.local.kind or share.local.state or not share.local.storage:
        raise InputError(Reason.UNSUPPORTED_TENSOR, "expected a plain, dense tensor with data, or a DTensor of one.")
    archive.checked_member(share.local)
    yield share


def _placement(placement: Opaque, rank: int) -> _Placement:
    kind = placement.name.rpartition(".")[2]
    if kind == "Replicate":
        return ()
    if kind not in ("Shard", "_StridedShard"):
        raise InputError(
            Reason.UNSUPPORTED_TENSOR,
            f"it has the placement {sanitize(kind)}, so its ranks don't simply hold parts of it. Redistribute it to "
            "Shard or Replicate before saving.",
        )
    stretches = attribute(placement, "split_factor") if kind == "_StridedShard" else 1
    return counts((range(rank)[attribute(placement, "dim")], stretches))


def _joined(name: str, shares: Sequence[_Share]) -> StoredTensor:
    first, chunks = shares[0], []
    for share in shares:
        if (share.shape, share.placements, share.local.dtype) != (first.shape, first.placements, first.local.dtype):
            names = (sanitize(own.archive.file.path.name) for own in (first, share))
            raise InputError(Reason.SHARDS_MISMATCH, f"its shape, dtype or placements differ in {' and '.join(names)}.")
    mesh = tuple(max(axis) + 1 for axis in zip(*(share.coordinate for share in shares), strict=True))
    for archive, local, shape, placements, coordinate in shares:
        expected, parts = _parts(shape, placements, mesh, coordinate)
        # An empty share may have lost its axes.
        if local.shape != expected and (parts or local.end_bytes):
            raise InputError(
                Reason.SHARDS_MISMATCH,
                f"{sanitize(archive.file.path.name)} has a share of shape {local.shape}, but at {coordinate} of a mesh "
                f"of {mesh} it should have {expected}. The files may come from different saves.",
            )
        for start, region in parts:
            part = local
            if region.shape != local.shape:
                part = replace(local, shape=region.shape, offset=local.offset + sum(map(mul, start, local.strides)))
            checksum = partial(_checksum, archive, part)
            chunks.append(Chunk(region, archive.file.path, partial(archive.reader, part), checksum))
        limits.TENSOR_PIECES.check(len(chunks))
    return chunked_tensor(name, first.local.dtype, first.shape, chunks)


def _checksum(archive: Archive, tensor: Saved) -> int:
    return archive.members[archive.checked_member(tensor)].CRC if tensor.fills_storage else 0


@lru_cache(maxsize=4096)
def _parts(
    shape: Shape, placements: Sequence[_Placement], mesh: Shape, coordinate: Shape
) -> tuple[Shape, list[tuple[Shape, Region]]]:
    """The shape of one rank's share, and its rectangles, each after where it starts in that share."""
    axes = zip(placements, mesh, coordinate, strict=True)
    cuts = [Cut(placement[0], rank, ranks, placement[1]) for placement, ranks, rank in axes if placement]
    _STRETCHES.check(math.prod(cut.groups or 1 for cut in cuts))
    crop = crop_of(shape, cuts)
    return crop.shape, list(crop.rectangles())
