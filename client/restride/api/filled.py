"""What the fillers give: tensors, and why each holds what it does."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Evidence:
    """Where one tensor's values and sizes came from."""

    name: str
    proven: bool
    """Set if the graph or the caller decided the values. If not, they are a guess."""
    range: tuple[float, float] | None
    """The least and the greatest value that it may hold. None for stored values, and for those of a fill operator."""
    reason: str
    """The operator or the option that decided the values."""
    shape_reason: str = ""
    """What decided the sizes. Empty if the model fixes every size."""

    def __str__(self) -> str:
        return f"{self.reason}; {self.shape_reason}" if self.shape_reason else self.reason


@dataclass(frozen=True, slots=True, eq=False)
class Filled:
    """What `fill_inputs` and `fill_parameters` return."""

    tensors: dict[str, Any]
    """NumPy arrays, in the model's order. A blob that Caffe2 stores with a scale and a zero point is a `Tensor`."""
    nbytes: int
    """The size of all the tensors together."""
    evidence: dict[str, Evidence]
    """One for each tensor."""

    @property
    def names(self) -> list[str]:
        """The names of the tensors, in order."""
        return list(self.tensors)
