"""The names and descriptions of a model's tensors, with each distinct description held once."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from restride.v1.tensor_pb2 import NamedTensor, Tensor


@dataclass(frozen=True, eq=False)
class Inventory(Sequence[NamedTensor]):
    """A model repeats a few kinds of tensor, so whatever depends only on the kind can be worked out once.

    It is also a sequence of messages, which are made when the first is asked for.
    """

    names: Sequence[str]
    kinds: Sequence[int]
    """Of each tensor: the index of its description. They are numbered as they first appear."""
    descriptions: Sequence[Tensor]
    tied_to: Mapping[int, str]
    """By the position of each tensor that is tied, in ascending order."""

    def description(self, position: int) -> Tensor:
        return self.descriptions[self.kinds[position]]

    def named(self, position: int) -> NamedTensor:
        name, tied_to = self.names[position], self.tied_to.get(position)
        return NamedTensor(name=name, tensor=self.description(position), tied_to=tied_to)

    @cached_property
    def _messages(self) -> list[NamedTensor]:
        return list(map(self.named, range(len(self))))

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: Any) -> Any:
        return self._messages[index]

    def __iter__(self) -> Iterator[NamedTensor]:
        return iter(self._messages)


def inventory_of(tensors: Sequence[NamedTensor]) -> Inventory:
    if isinstance(tensors, Inventory):
        return tensors
    names, kinds, descriptions, tied_to = list[str](), list[int](), list[Tensor](), {}
    known: dict[bytes, int] = {}
    for named in tensors:
        if named.HasField("tied_to"):
            tied_to[len(names)] = named.tied_to
        names.append(named.name)
        kinds.append(kind := known.setdefault((tensor := named.tensor).SerializeToString(), len(known)))
        if kind == len(descriptions):
            descriptions.append(tensor)
    inventory = Inventory(names, kinds, descriptions, tied_to)
    vars(inventory)["_messages"] = tensors
    return inventory
