"""The tensors of a request as the inputs of a tensor map."""

from collections.abc import Sequence

from restride.errors import InputError, prefixed, sanitize
from restride.mapping.tensor_map import Input, check_names
from restride.reasons import Reason
from restride.tensors.spec import spec_of
from restride.v1.tensor_pb2 import NamedTensor


def inputs_of(tensors: Sequence[NamedTensor]) -> list[Input]:
    """Checks the tensors' names, shapes and ties."""
    names = [named.name for named in tensors]
    check_names(names)
    untied: dict[str, int] = {}
    inputs: list[Input] = []
    for name, named in zip(names, tensors, strict=True):
        try:
            spec = spec_of(named.tensor)
        except InputError as error:
            raise prefixed(name, error) from None
        owner = None
        if not named.HasField("tied_to"):
            untied[name] = len(inputs)
        elif (owner := untied.get(named.tied_to)) is None or inputs[owner].spec != spec:
            raise InputError(
                Reason.INVALID_TIE,
                f"{sanitize(name)}: it is tied to {sanitize(named.tied_to)}, which must be an earlier, untied tensor "
                "of the same dtype and shape.",
            )
        inputs.append(Input(name, spec, (), owner, named.tensor))
    return inputs
