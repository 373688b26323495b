"""What an output holds besides its tensors."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

MAX_FILE_BYTES = 5_000_000_000


class Contents(NamedTuple):
    """A format that has no place for one of these ignores it."""

    config: Mapping[str, Any] | None = None
    companions: Mapping[str, Callable[[], Iterable[bytes]]] = {}
    """What reads each of the tokenizer's files and the like, by its name."""
    file_stem: str = "model"
    max_file_bytes: int = MAX_FILE_BYTES
    """The most tensor data in one file of a folder. A larger tensor gets a file of its own."""
