"""The calls that publish, list, watch and delete the versions of a model."""

import os
import secrets
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from contextvars import copy_context
from dataclasses import replace
from typing import Any

from restride import arguments
from restride.api.store.attaching import attach, attach_origin, origin_config
from restride.api.store.fetching import Weights
from restride.errors import InputError, error_context, sanitize
from restride.formats.source import within_memory
from restride.io.watching import check_sources, forget_sources, watching_sources
from restride.mapping.interfaces import Conversion
from restride.mapping.tensor_map import identity
from restride.pipeline.adapter import AdapterArgument, merged
from restride.pipeline.changes import watching_tensors
from restride.pipeline.describe import describe
from restride.pipeline.heads import with_tied_head
from restride.pipeline.open import ConfigArgument, open_source
from restride.pipeline.run import Progress, Runner
from restride.reasons import Reason
from restride.recipes.parse import RecipeArgument, load_recipe
from restride.recipes.planner import inputs_of
from restride.remote.protocol.models import check_name
from restride.remote.transport.interface import Session
from restride.tensors.device import device_of
from restride.v1.model_pb2 import PublishHeader, Target


def publish(
    session: Session,
    name: str,
    source: Any,
    config: ConfigArgument = None,
    module: Any = None,
    targets: Mapping[Any, RecipeArgument] | None = None,
    keep: int | None = None,
    *,
    adapter: AdapterArgument = None,
    key: str | None = None,
    progress: Progress | None = None,
) -> int:
    """Stores a model as a new version, which appears whole or not at all. Its tensors must not change meanwhile.

    Args:
        name: Up to 128 ASCII letters, digits, "-", "_" and ".", starting with a letter or a digit.
        source: Anything that `convert` takes. The tokenizer and the like are stored too, if they lie beside a file.
        config: As in `prepare`. If neither it nor the source has one, the newest version's config and files carry over.
            `{}` publishes the tensors alone.
        module: A `torch.nn.Module` on any device, whose layers' classes decide roles.
        targets: From a type of device, such as "cuda", to the recipe that such a reader gets by default. If it is
            left out, the newest version's carry over. `{}` clears them.
        keep: Afterwards, deletes all but this many of the newest versions.
        adapter: A PEFT LoRA folder or `hf:owner/name`, which is merged into the source. The version holds the result.
        key: The entry of a PyTorch checkpoint that holds the model.
        progress: Called with the bytes that are sent and the bytes in all, perhaps from another thread.

    Returns:
        The new version: 1, 2, 3 and so on for each name.

    Raises:
        restride.Error: There is no store (`NO_STORE`) or it cannot be written, the source cannot be read, a target
            or the config that would carry over does not fit it, or a torch tensor changes (`SOURCE_CHANGED`).

    Example:
        >>> import numpy as np, restride
        >>> client = restride.connect(store="models")
        >>> client.publish("policy", {"w": np.ones(4, np.float32)}, targets={"cuda": {"dtype": "float16"}})
        1
        >>> client.fetch("policy", device="cuda:0")["w"].dtype
        dtype('float16')
    """
    header = PublishHeader(name=check_name(name), publish_id=secrets.token_hex(16), targets=_targets(targets))
    header.keep = 0 if keep is None else arguments.at_least(1, "keep", keep)
    header.clears_targets = targets is not None and not targets
    models = session.transport.models()
    with within_memory(source if isinstance(source, str | os.PathLike) else "the model"), watching_sources():
        model = open_source(
            session, source, config=config, module=module, key=key, prefer_unprepared=True, with_companions=True
        )
        report = watching_tensors([model], progress)
        origin = origin_config(source, model) if isinstance(source, Weights) else None
        model = model if origin is None else replace(model, config_json=origin)
        model = with_tied_head(model) if model.given else model
        model = merged(model, adapter, session.engine, with_companions=True).source
        tensors, file, _ = describe(model)
        header.tensors.extend(tensors)
        header.file.CopyFrom(file)
        attach(model, header)
        if origin is not None:
            attach_origin(session, source, header)
        conversion = model.conversion(identity(inputs_of(tensors)))
        # The bytes may be read in another thread, and which files are watched is known only in this one.
        context = copy_context()

        def data() -> Generator[memoryview, None, None]:
            yield from _bytes_of(context.run(Runner, None, session.cancellation), conversion, report)
            context.run(check_sources)

        version = models.publish(session, header, data)
        # The version is made, whatever has happened to the source since it was read.
        forget_sources()
    return version


def _targets(targets: Mapping[Any, RecipeArgument] | None) -> list[Target]:
    if not isinstance(targets, Mapping | None):
        raise arguments.wrong_type("targets", targets, 'a dict of recipes, such as {"cuda": {"dtype": "bfloat16"}}')
    messages = []
    for label, recipe in (targets or {}).items():
        with error_context(f"the {label} target"):
            device = device_of(label)
            if device.index is not None:
                kind = sanitize(str(device).partition(":")[0])
                raise InputError(Reason.INVALID_TARGET, f"a target is for a type of device. Write it as {kind}.")
            messages.append(Target(device_type=device.type, recipe=load_recipe(None, recipe)))  # type: ignore[arg-type]
    return messages


def _bytes_of(runner: Runner, conversion: Conversion, progress: Progress | None) -> Iterator[memoryview]:
    inputs = conversion.tensor_map.inputs
    order = [index for index, source in enumerate(inputs) if source.tied_to is None]
    runner.report_to(progress, sum(inputs[index].spec.size_bytes for index in order))
    with closing(runner.chunks(conversion, order)) as chunks:
        yield from (chunk.data.data for chunk in chunks)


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
