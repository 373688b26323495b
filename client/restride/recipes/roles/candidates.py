"""What a tensor can be to its model, and what the evidence leaves open."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from restride.recipes.phrases import NAME_EVIDENCE
from restride.tensors.spec import Shape


class Role(StrEnum):
    CONV = "conv"
    DEPTHWISE = "depthwise"
    CONV_TRANSPOSE = "conv_transpose"
    DENSE = "dense"
    DENSE_IO = "dense_io"
    EMBEDDING = "embedding"
    OTHER = "other"


WINDOW_LETTERS = {2: "", 3: "W", 4: "HW", 5: "DHW"}
"""By the rank of a weight."""

CONVOLUTIONS = (Role.CONV, Role.DEPTHWISE, Role.CONV_TRANSPOSE)
RANKS = dict.fromkeys(CONVOLUTIONS, (3, 4, 5)) | dict.fromkeys((Role.DENSE, Role.DENSE_IO), (2,))
"""The ranks of the roles that a preset can change."""


def pytorch_order(role: Role, rank: int) -> str:
    return ("IO" if role in (Role.CONV_TRANSPOSE, Role.DENSE_IO) else "OI") + WINDOW_LETTERS[rank]


class CandidateRole(NamedTuple):
    """One thing that a tensor may be."""

    role: Role
    groups: int = 1
    layout: str = ""
    """The order of its axes, if that is not PyTorch's."""
    is_stated: bool = False
    """Set if the tensor itself states that layout. In a target's layout, it is then taken to be flipped already."""


def having(candidates: Iterable[CandidateRole], *roles: Role) -> list[CandidateRole]:
    return [candidate for candidate in candidates if candidate.role in roles]


def roles_of(candidates: Iterable[CandidateRole]) -> list[Role]:
    return [candidate.role for candidate in candidates]


@dataclass(frozen=True, slots=True)
class InferenceResult:
    candidates: tuple[CandidateRole, ...]
    """All that the evidence allows, the likeliest first."""
    reason: str


def single(role: Role, reason: str) -> InferenceResult:
    return InferenceResult((CandidateRole(role),), reason)


def by_name(role: Role, what: str) -> InferenceResult:
    """The result for a role that rests on a name alone, which a plan's summary counts."""
    return single(role, f"{NAME_EVIDENCE} {what}")


def either(roles: tuple[Role, ...], reason: str) -> InferenceResult:
    return InferenceResult(tuple(map(CandidateRole, roles)), reason)


def unknown(shape: Shape, reason: str) -> InferenceResult:
    """The result for a tensor that may be anything of its rank."""
    if len(shape) == 2:
        return either((Role.DENSE, Role.DENSE_IO, Role.EMBEDDING, Role.OTHER), reason)
    depthwise = (CandidateRole(Role.DEPTHWISE, shape[0]),) if shape[1] == 1 else ()
    return InferenceResult(
        (CandidateRole(Role.CONV), *depthwise, CandidateRole(Role.CONV_TRANSPOSE), CandidateRole(Role.OTHER)), reason
    )
