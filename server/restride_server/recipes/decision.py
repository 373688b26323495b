"""What a recipe decides for one tensor."""

from dataclasses import dataclass

from restride.v1.recipe_pb2 import Transform


@dataclass(frozen=True, slots=True)
class Decision:
    name: str
    """The tensor's name in the pack."""
    transform: Transform | None = None
    role: str = ""
    reason: str = ""
