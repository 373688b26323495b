"""Finds the change that is left to make, for a weight that has had another one already."""

from collections.abc import Mapping

from restride.errors import InputError
from restride.reasons import Reason
from restride.tensors import layout
from restride.tensors.layout import Axis
from restride.v1.recipe_pb2 import Transform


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
    for own, other in zip(*(layout.parse(each.source_layout).axes for each in (applied, wanted)), strict=True):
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
