"""Watches, lists and deletes the versions of models."""

from collections.abc import Iterator

from restride import arguments
from restride.remote.protocol.models import check_name
from restride.remote.transport.interface import Session


def watch(session: Session, name: str, after: int = 0) -> Iterator[int]:
    """Waits for new versions of a model, which need not exist yet. It outlasts a restart of the server.

    Args:
        name: The model.
        after: Only versions above this one count.

    Returns:
        An endless iterator of versions. A reader that falls behind skips to the newest. The client's `timeout` does
        not apply. On an async client, use `async for`.

    Raises:
        restride.Error: There is no store, the server has never answered, or the client is closed.

    Example:
        >>> import numpy as np, restride
        >>> client = restride.connect(store="models")
        >>> [client.publish("policy", {"w": np.ones(2)}) for _ in range(3)]
        [1, 2, 3]
        >>> next(client.watch("policy", after=1))
        3
    """
    return _watch(session, *watch_arguments(name, after))


def watch_arguments(name: str, after: int) -> tuple[str, int]:
    return check_name(name), arguments.at_least(0, "after", after)


def next_version(session: Session, name: str, after: int) -> int:
    return session.transport.models().wait(session, name, after)


def _watch(session: Session, name: str, after: int) -> Iterator[int]:
    while True:
        yield (after := next_version(session, name, after))


def list_models(session: Session) -> dict[str, list[int]]:
    """Lists the models in the store.

    Returns:
        A dict from each name to its versions, ascending.

    Raises:
        restride.Error: There is no store (`NO_STORE`), or it cannot be read.

    Example:
        >>> import numpy as np, restride
        >>> client = restride.connect(store="models")
        >>> _ = [client.publish("policy", {"w": np.ones(2)}, keep=2) for _ in range(3)]
        >>> client.list_models()
        {'policy': [2, 3]}
    """
    return session.transport.models().versions(session)


def delete(session: Session, name: str, version: int | None = None) -> list[int]:
    """Removes one version of a model, or all. A number is never used again, and fetched tensors stay valid.

    Args:
        name: The model.
        version: The default is every version.

    Returns:
        The versions that were removed.

    Raises:
        restride.Error: The store lacks the model or the version (`MODEL_NOT_FOUND`), or cannot be written.

    Example:
        >>> import numpy as np, restride
        >>> client = restride.connect(store="models")
        >>> _ = client.publish("policy", {"w": np.ones(2)})
        >>> client.delete("policy")
        [1]
        >>> client.publish("policy", {"w": np.ones(2)})
        2
    """
    number = None if version is None else arguments.at_least(1, "version", version)
    return session.transport.models().delete(session, check_name(name), number)
