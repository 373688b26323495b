"""Reads weights that are laid out for another framework, as a format mark or an earlier conversion says.

Inference knows PyTorch's names and orders. So it is shown each tensor as PyTorch would hold it if it were an ordinary
layer's weight: Flax's `conv.kernel` of shape (3, 3, 4, 16) is shown as `conv.weight` of shape (16, 4, 3, 3). The role
that it finds then tells what the framework's preset would have done to that weight, and only the rest is left to do.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from restride.recipes.roles import vocabulary
from restride.recipes.roles.candidates import WINDOW_LETTERS, CandidateRole, InferenceResult, Role, by_name, roles_of
from restride.recipes.roles.layers import split_name
from restride.tensors.spec import Shape


class Convention(NamedTuple):
    window_first: bool
    """Set for (*, in, out) and (in, out). The others have (out, *, in) and (out, in)."""
    shows_transposed: bool
    """Whether a transposed convolution has its channels in another order than an ordinary one."""
    splits_depthwise: bool = False
    """Set where a depthwise kernel is (*, channels, multiplier)."""


CONVENTIONS = {
    "channels-last": Convention(window_first=False, shows_transposed=True),
    "mlx": Convention(window_first=False, shows_transposed=False),
    "flax": Convention(window_first=True, shows_transposed=False),
    "keras": Convention(window_first=True, shows_transposed=True, splits_depthwise=True),
}

_KERNELS = ("kernel", "depthwise_kernel")
_TABLES = ("embedding", "embeddings")
_TENSORFLOW_SUFFIX = re.compile(r":\d+$")


class ForeignWeights:
    """The tensors of a model that lie in a known convention."""

    def __init__(self, shapes: Mapping[str, Shape], presets: Mapping[str, str]) -> None:
        self._shapes = shapes
        self.conventions = {name: CONVENTIONS[preset] for name, preset in presets.items() if preset in CONVENTIONS}
        self._dotted = {name: _TENSORFLOW_SUFFIX.sub("", name).replace("/", ".") for name in self.conventions}
        self._biases = {
            split_name(dotted)[0]: shapes[name] for name, dotted in self._dotted.items() if self._own(name) == "bias"
        }
        self.names: dict[str, str] = {}
        """As PyTorch would spell them."""
        taken = set(shapes)
        for name, dotted in self._dotted.items():
            own = self._own(name)
            spelled = f"{dotted.removesuffix(own)}weight" if own in _KERNELS else dotted
            if spelled not in taken:
                taken.add(spelled)
                self.names[name] = spelled

    def shape(self, name: str) -> Shape:
        """In PyTorch's order."""
        shape = self._shapes[name]
        if len(shape) not in WINDOW_LETTERS:
            return shape
        if self._is_depthwise(name):
            return (shape[-2] * shape[-1], 1, *shape[:-2])
        if self.conventions[name].window_first:
            return (shape[-1], shape[-2], *shape[:-2])
        return (shape[0], shape[-1], *shape[1:-1])

    def corrected(self, name: str, result: InferenceResult) -> InferenceResult:
        """What inference found for the tensor as it was shown, with what the convention itself says."""
        shape, own, convention = self._shapes[name], self._own(name), self.conventions[name]
        if len(shape) == 2:
            return self._matrix(own, convention, result)
        if self._is_depthwise(name):
            return InferenceResult((CandidateRole(Role.DEPTHWISE, shape[-2]),), "it is a depthwise kernel")
        candidates = result.candidates
        if convention.splits_depthwise and shape[-1] == 1 and shape[-2] > 1 and self._bias(name) != (1,):
            return InferenceResult(
                (*candidates, CandidateRole(Role.DEPTHWISE, shape[-2])), "a depthwise kernel has the same shape"
            )
        if own == "kernel" and (len(self._bias(name)) > 1 or (len(shape) == 3 and "conv" not in name.lower())):
            return InferenceResult(
                tuple(dict.fromkeys((CandidateRole(Role.OTHER), *candidates))),
                "a projection for several heads has such a kernel too, and needs from and to",
            )
        return result

    def _matrix(self, own: str, convention: Convention, result: InferenceResult) -> InferenceResult:
        if own in _TABLES:
            return by_name(Role.EMBEDDING, f"{own}, which is what its framework calls a table")
        if not convention.window_first:
            return result
        roles = roles_of(result.candidates)
        if own == "kernel" and roles[0] != Role.DENSE_IO and roles != [Role.DENSE]:
            return by_name(Role.DENSE, "kernel, which is what its framework calls a dense layer's weight")
        # The matrix was shown transposed, so one that looked like (in, out) is stored (out, in).
        outputs_first = CandidateRole(Role.DENSE, layout="OI")
        candidates = (outputs_first if own.role == Role.DENSE_IO else own for own in result.candidates)
        return InferenceResult(tuple(candidates), result.reason)

    def _is_depthwise(self, name: str) -> bool:
        shape = self._shapes[name]
        if not self.conventions[name].splits_depthwise or len(shape) not in (3, 4) or shape[-2] < 2:
            return False
        if self._own(name) == "depthwise_kernel" or (shape[-1] > 1 and self._bias(name) == (shape[-2] * shape[-1],)):
            return True
        layer = split_name(self._dotted[name])[0].rpartition(".")[2]
        return shape[-1] == 1 and "depthwise" in vocabulary.kinds("module", layer)

    def _own(self, name: str) -> str:
        return split_name(self._dotted[name])[1]

    def _bias(self, name: str) -> Shape:
        return self._biases.get(split_name(self._dotted[name])[0], ())
