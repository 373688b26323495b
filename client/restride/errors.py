"""The one family of exceptions that Restride raises, embedded and remote."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from restride.reasons import Reason

if TYPE_CHECKING:
    import grpc

_SHOWN_CHARACTERS = 200


class Error(Exception):
    """A failure, with a stable `reason` for programs and a message for people.

    Args:
        reason: A `Reason`, or plain text if a newer server gave one that this version lacks.
        message: What was found, what was expected, and what to do.
        status: The name of a gRPC status code.

    Example:
        >>> import restride
        >>> try:
        ...     restride.load("missing.safetensors")
        ... except restride.Error as error:
        ...     print(error.reason, error.status)
        FILE_NOT_FOUND NOT_FOUND
    """

    def __init__(self, reason: str, message: str, status: str = "FAILED_PRECONDITION") -> None:
        super().__init__(message)
        self.reason: Reason | str = Reason.__members__.get(reason, reason)
        self.message = message
        self.status = status

    @property
    def code(self) -> "grpc.StatusCode":
        """`status`, as gRPC's own enum."""
        import grpc  # Slow to import, and an embedded client never needs it otherwise.

        return grpc.StatusCode[self.status]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self.reason), self.message, self.status)


class InputError(Error, ValueError):
    """A refused input. The same call will be refused again."""

    def __init__(self, reason: str, message: str, status: str = "INVALID_ARGUMENT") -> None:
        super().__init__(reason, message, status)


def out_of_memory(size_bytes: int, purpose: str) -> Error:
    message = f"this process cannot allocate {size_bytes} bytes for {purpose}."
    return Error(Reason.OUT_OF_MEMORY, message, "RESOURCE_EXHAUSTED")


def warn(message: str) -> None:
    """Tells the user of something that does not stop the call. The command line prints it after "warning:"."""
    warnings.warn(message, UserWarning, stacklevel=2)


def printable(text: str) -> str:
    """A user's text with its control characters escaped, so that it stays text in a terminal or a log."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def sanitize(value: object) -> str:
    """A user's name, path or value, made printable and short enough for a message."""
    text = str(value)
    return printable(text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "...")


def abridged(names: Sequence[str], most: int) -> list[str]:
    """The first `most` names, and then one item such as "and 3 more" if there are others."""
    return [*names[:most], f"and {len(names) - most:,} more"] if len(names) > most else list(names)


def alternatives(words: Iterable[str]) -> str:
    """One or more words, as in "a, b or c"."""
    *others, last = words
    return f"{', '.join(others)} or {last}" if others else last


def prefixed(subject: object, error: Error) -> Error:
    """The same error, with a message that begins with the name of the tensor or file at fault, if it has one."""
    message = error.message if subject == "" else f"{sanitize(subject)}: {error.message}"
    return type(error)(error.reason, message, error.status)


@contextmanager
def error_context(subject: object) -> Iterator[None]:
    """Names `subject` in any refusal that comes from inside."""
    try:
        yield
    except InputError as error:
        raise prefixed(subject, error) from None
