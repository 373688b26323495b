"""The calls that list, tag, watch and delete the versions of a model."""

import json
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple

from restride import arguments
from restride.remote.protocol.models import check_name, check_tag
from restride.remote.transport.interface import Session
from restride.v1.model_pb2 import TagRequest, VersionsRequest


class VersionInfo(NamedTuple):
    """One version of a model, as `versions` describes it."""

    version: int
    """Its number."""
    published_at: datetime
    """In UTC."""
    size_bytes: int
    """Of all its tensors, however few of them were stored anew."""
    step: int | None
    """As it was published."""
    metadata: dict[str, Any]
    """As it was published, or empty."""
    tags: list[str]
    """The tags that name it, sorted."""


def versions(session: Session, name: str) -> list[VersionInfo]:
    """Describes the versions of a model.

    Args:
        name: The model.

    Returns:
        A record for each version, oldest first, with `version`, `published_at`, `size_bytes`, `step`, `metadata` and
        `tags`.

    Raises:
        restride.Error: The store lacks the model (`MODEL_NOT_FOUND`), or cannot be read.

    Example:
        >>> import numpy as np, restride
        >>> client = restride.connect(store="models")
        >>> _ = client.publish("policy", {"w": np.ones(2)}, step=500, metadata={"reward": 0.7})
        >>> [(record.version, record.step, record.metadata) for record in client.versions("policy")]
        [(1, 500, {'reward': 0.7})]
    """
    return [
        VersionInfo(
            found.version,
            datetime.fromisoformat(found.published_at),
            found.size_bytes,
            found.step if found.HasField("step") else None,
            json.loads(found.metadata_json or "{}"),
            found.tags[:],
        )
        for found in session.transport.models().versions(session, VersionsRequest(name=check_name(name)))
    ]


def number_of(session: Session, name: str, label: str, version: int | str, least: int = 1) -> int:
    """A version that the caller gave as its number, or as a tag."""
    if not isinstance(version, str):
        return arguments.at_least(least, label, version)
    request = VersionsRequest(name=check_name(name), tag=check_tag(version, label))
    return session.transport.models().versions(session, request)[0].version


def tag(session: Session, name: str, tag: str, version: int | str) -> int:
    """Points a movable name at a version, which is then kept beyond `keep`. It stands wherever a version does.

    Args:
        name: The model.
        tag: Up to 128 ASCII letters, digits, "-", "_" and ".", starting with a letter.
        version: A number, or another tag. It may be older than the one that the tag names now.

    Returns:
        The version's number.

    Raises:
        restride.Error: The store lacks the version (`MODEL_NOT_FOUND`), or cannot be written.

    Example:
        >>> import numpy as np, restride
        >>> client = restride.connect(store="models")
        >>> _ = [client.publish("policy", {"w": np.full(2, value)}) for value in (1, 2)]
        >>> client.tag("policy", "prod", 1)
        1
        >>> client.fetch("policy", "prod")["w"]
        array([1, 1])
    """
    request = TagRequest(
        name=check_name(name), tag=check_tag(tag), version=number_of(session, name, "version", version)
    )
    session.transport.models().tag(session, request)
    return request.version


def untag(session: Session, name: str, tag: str) -> None:
    """Removes a tag. Its version stays, until `keep` or `delete` removes it.

    Args:
        name: The model.
        tag: The tag.

    Raises:
        restride.Error: The model has no such tag (`MODEL_NOT_FOUND`), or the store cannot be written.

    Example:
        >>> import numpy as np, restride
        >>> client = restride.connect(store="models")
        >>> _ = client.tag("policy", "prod", client.publish("policy", {"w": np.ones(2)}))
        >>> client.untag("policy", "prod")
        >>> client.versions("policy")[0].tags
        []
    """
    session.transport.models().tag(session, TagRequest(name=check_name(name), tag=check_tag(tag), removes=True))


def watch(session: Session, name: str, after: int | str = 0, *, tag: str | None = None) -> Iterator[int]:
    """Waits for new versions of a model, or for a tag to move. It outlasts a restart of the server.

    Args:
        name: The model. It need not exist yet.
        after: Only versions above this one count. With `tag`, any other version does.
        tag: Gives the version that it names, each time that differs from the last, backwards too. It need not exist.

    Returns:
        An endless iterator of versions. A reader that falls behind skips to the latest. The client's `timeout` does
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
    return _watch(session, *watch_arguments(name, after, tag))


def watch_arguments(name: str, after: int | str, tag: str | None) -> tuple[str, str, int | str]:
    after = check_tag(after, "after") if isinstance(after, str) else arguments.at_least(0, "after", after)
    return check_name(name), "" if tag is None else check_tag(tag), after


def next_version(session: Session, name: str, tag: str, after: int | str) -> int:
    return session.transport.models().wait(session, name, tag, number_of(session, name, "after", after, 0))


def _watch(session: Session, name: str, tag: str, after: int | str) -> Iterator[int]:
    while True:
        yield (after := next_version(session, name, tag, after))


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
    return session.transport.models().models(session)


def delete(session: Session, name: str, version: int | str | None = None) -> list[int]:
    """Removes one version of a model, or all. A number is never used again, and fetched tensors stay valid.

    Args:
        name: The model.
        version: It must have no tag. The default is every version, and every tag.

    Returns:
        The versions that were removed.

    Raises:
        restride.Error: The store lacks the model or the version (`MODEL_NOT_FOUND`), the version has a tag
            (`VERSION_TAGGED`), or the store cannot be written.

    Example:
        >>> import numpy as np, restride
        >>> client = restride.connect(store="models")
        >>> _ = client.publish("policy", {"w": np.ones(2)})
        >>> client.delete("policy")
        [1]
        >>> client.publish("policy", {"w": np.ones(2)})
        2
    """
    number = None if version is None else number_of(session, name, "version", version)
    return session.transport.models().delete(session, check_name(name), number)
