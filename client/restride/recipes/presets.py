"""Turns a role into a transform.

A preset's file has one entry for each role that it changes:

    from, to   the layouts, with * for the letters of the window. `from` is in PyTorch's order
    flip       the letters of the axes to reverse
    groups     the letter whose size is the number of groups
    ranks      the ranks that the target has a layer for, if not all
    grouped    the entry to use instead where there is more than one group

A framework's preset also has `gru_gates`: the order of a GRU's reset, update and new gates, as the letters r, z and n.
"""

import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

from restride.errors import InputError, sanitize
from restride.reasons import Reason
from restride.recipes import data
from restride.recipes.parse import did_you_mean
from restride.recipes.roles.candidates import CONVOLUTIONS, RANKS, WINDOW_LETTERS, CandidateRole, Role, pytorch_order
from restride.tensors import layout
from restride.tensors.layout import Axis
from restride.tensors.spec import Shape
from restride.v1.evidence_pb2 import TensorOrigin
from restride.v1.recipe_pb2 import Transform
from restride.v1.tensor_pb2 import Tensor

NAMES = tuple(sorted(path.stem for path in (data.FOLDER / "presets").glob("*.toml")))

_AXIS = re.compile(r"\(\w+\)|\w")
_LAYERS = {
    Role.DENSE: "dense layer",
    Role.DENSE_IO: "dense layer",
    Role.CONV: "convolution",
    Role.DEPTHWISE: "depthwise convolution",
    Role.CONV_TRANSPOSE: "transposed convolution",
}


class Lacking(NamedTuple):
    """The target has no such layer."""

    layer: str


@dataclass(frozen=True, eq=False)
class Preset:
    name: str
    entries: dict[str, Any]


@cache
def load_preset(name: str) -> Preset:
    if name not in NAMES:
        raise InputError(
            Reason.UNKNOWN_PRESET,
            f"there is no preset {sanitize(name)}.{did_you_mean(name, NAMES)} The presets are {', '.join(NAMES)}.",
        )
    return Preset(name, data.read(f"presets/{name}"))


@lru_cache(maxsize=4096)
def transform_for(preset: Preset, candidate: CandidateRole, rank: int) -> Transform | Lacking | None:
    """What the preset does to a tensor of this role. None leaves it alone.

    The result is cached, so copy it before you change it.
    """
    role = candidate.role
    if role not in RANKS:
        return None
    if candidate.layout:
        rank = len(layout.parse(candidate.layout).letters)
    entry = preset.entries.get(role)
    if entry is None:
        return None
    grouped = candidate.groups > 1 and "grouped" in entry
    if grouped:
        entry = entry["grouped"]
    if rank not in entry.get("ranks", RANKS[role]):
        return Lacking(f"{'grouped ' if grouped else ''}{rank - 2}-D {_LAYERS[role]}")
    source, target, flip = (entry.get(key, "").replace("*", WINDOW_LETTERS[rank]) for key in ("from", "to", "flip"))
    if candidate.layout.upper() == target.upper() and (candidate.is_stated or not flip):
        return None
    if candidate.layout:
        source = _reordered(source, pytorch_order(role, rank), candidate.layout)
    sizes = {entry["groups"]: candidate.groups} if "groups" in entry else {}
    return Transform(source_layout=source, target_layout=target, sizes=sizes, flip=list(flip))


def transform_applied(preset: Preset, candidate: CandidateRole, shape: Shape) -> Transform | None:
    """What has been done to a tensor of this role and stored shape, if it is laid out for the preset."""
    if candidate.layout or candidate.role == Role.DENSE_IO:  # Each tells the stored order itself.
        return None
    is_split = candidate.role == Role.DEPTHWISE and "groups" in preset.entries[Role.DEPTHWISE] and shape[-2] > 1
    if candidate.role == Role.DEPTHWISE and not is_split:
        candidate = CandidateRole(Role.CONV)
    transform = transform_for(preset, CandidateRole(candidate.role), len(shape))
    if not isinstance(transform, Transform):
        return None
    if is_split:
        transform = Transform(source_layout=transform.source_layout, target_layout=transform.target_layout)
        transform.sizes.update({"C": shape[-2], "I": 1})
    return transform


def blocking_of(origin: TensorOrigin, tensor: Tensor) -> Transform | None:
    """From PyTorch's order to the blocks that an earlier conversion's preset gave a tensor, if they can be undone."""
    if origin.preset not in NAMES or origin.role not in CONVOLUTIONS or not tensor.sizes:
        return None
    candidate = CandidateRole(Role(origin.role), tensor.sizes.get("G", 1))
    rank = len(tensor.sizes.keys() - {"G"})
    applied = transform_for(load_preset(origin.preset), candidate, rank) if rank in WINDOW_LETTERS else None
    if not isinstance(applied, Transform):
        return None
    target = layout.parse(applied.target_layout)
    if not target.has_blocks or target.text != tensor.layout or set(target.letters) != set(tensor.sizes):
        return None
    return Transform(source_layout=applied.source_layout, target_layout=target.text, sizes=tensor.sizes)


def effect(transform: Transform) -> Hashable:
    """Equal for transforms that move the bytes alike, such as OIW to WIO and IOW to WOI."""
    letters = [letter for letter in transform.source_layout if letter.isalpha()]
    by_position = {ord(letter): ord("A") + position for position, letter in enumerate(letters)}
    sizes = "".join(f"{letter}{size}" for letter, size in sorted(transform.sizes.items()))
    parts = (transform.source_layout, transform.target_layout.upper(), sizes, "".join(transform.flip))
    return tuple(part.translate(by_position) for part in parts)


def _reordered(source: str, order: str, stored: str) -> str:
    """An entry's `from`, which may split an axis, for a tensor that lies in `stored` and not in `order`."""
    if source == order:
        return stored
    if sorted(stored) != sorted(order):
        raise InputError(
            Reason.LAYOUT_MISMATCH,
            f"its layout {stored} is blocked or merged, so the preset cannot split it into groups as {source}. "
            "Give it a rule with from and to.",
        )
    axes = dict(zip(order, _AXIS.findall(source), strict=True))
    return "".join(axes[letter] for letter in stored)


def remaining(applied: Transform | None, wanted: Transform | None) -> Transform | None:
    """Both start from the same array. The result starts from what `applied` made, and ends where `wanted` does.

    They may spell that array differently. If one has `(CM)IHW` and the other `OIHW`, O stands for CM throughout.
    """
    if applied is None:
        return wanted
    if wanted is None:
        wanted = Transform(source_layout=applied.source_layout, target_layout=applied.source_layout)
    ours: dict[str, str] = {}
    theirs: dict[str, str] = {}
    for own, other in zip(*(layout.parse(change.source_layout).axes for change in (applied, wanted)), strict=True):
        if len(own.letters) == len(other.letters):
            ours.update(zip(own.letters, other.letters, strict=True))
        elif len(own.letters) == 1:
            ours[own.letters] = other.letters
        else:
            theirs[other.letters] = own.letters
    source, target = _respelled(applied.target_layout, ours), _respelled(wanted.target_layout, theirs)
    flip = {ours.get(letter, letter) for letter in applied.flip} ^ set(wanted.flip)
    if source == target and not flip:
        return None
    sizes = {**{ours.get(letter, letter): size for letter, size in applied.sizes.items()}, **wanted.sizes}
    return Transform(source_layout=source, target_layout=target, sizes=sizes, flip=sorted(flip))


def _respelled(text: str, letters: Mapping[str, str]) -> str:
    axes = [
        Axis("".join(letters.get(letter, letter) for letter in axis.letters), axis.block)
        for axis in layout.parse(text).axes
    ]
    if any(axis.block and len(axis.letters) > 1 for axis in axes):
        raise InputError(
            Reason.LAYOUT_MISMATCH, f"its groups cannot be blocked as {text}. Give it a rule with from and to."
        )
    return "".join(map(str, axes))
