"""Opens a model in any form that a caller may give: a path, a tree of tensors, or a torch module."""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from restride import arguments
from restride.arrays.modules import describe_layers, is_module
from restride.arrays.trees import flattened, is_tree
from restride.formats.locate import locate
from restride.formats.opening import open_model, read_config
from restride.formats.source import Source
from restride.pipeline.evidence import describe_tensors, remembered_marks
from restride.pipeline.memory import memory_source
from restride.pipeline.sources import open_source, run_init_net
from restride.remote.transport.interface import Session
from restride.v1.pack_pb2 import PackOptions

ConfigArgument = str | os.PathLike[str] | Mapping[str, Any] | None


class GivenModel(NamedTuple):
    source: Source
    title: str
    """The path as it was given, for messages. Empty for a model in memory."""
    path: Path | None = None
    tensors: Mapping[str, Any] | None = None
    """The caller's own objects, if the model is in memory."""
    module: Any = None

    def describe(self, options: PackOptions) -> None:
        """Adds the evidence for roles that only a model in memory has."""
        if self.module is not None:
            describe_layers(self.module, options)
        describe_tensors((self.tensors or {}).items(), options)


def open_given(
    session: Session,
    given: Any,
    *,
    config: ConfigArgument = None,
    module: Any = None,
    key: str | None = None,
    as_stored: bool = False,
    with_companions: bool = False,
) -> GivenModel:
    """A prepared file stands for its original, unless `as_stored`. `with_companions` also downloads a tokenizer."""
    if is_tree(given):
        if key is not None:
            raise arguments.wrong_type("key", key, "left out, since the source is no checkpoint file")
        tensors = flattened("the model", given)
        source = replace(memory_source(tensors), metadata=remembered_marks(tensors))
        model = GivenModel(source, "", None, tensors, given if is_module(given) else None)
        # transformers' models carry their config.
        own = getattr(model.module, "config", None)
        config = own if config is None and hasattr(own, "to_dict") else config
    else:
        path = locate(given, prefer_unprepared=not as_stored, with_companions=with_companions)
        key = None if key is None else arguments.text("key", key)
        source = (
            open_model(path, partial(run_init_net, session), None, key)
            if as_stored
            else open_source(session, path, key)
        )
        model = GivenModel(source, os.fspath(given), path)
    if config is not None:
        model = model._replace(source=replace(model.source, config_json=config_json(config)))
    return model if module is None else model._replace(module=module)


def config_json(config: Any) -> str:
    if isinstance(config, str | os.PathLike):
        return read_config(Path(config) / "config.json" if os.path.isdir(config) else Path(config))
    try:
        return json.dumps(config.to_dict() if hasattr(config, "to_dict") else dict(config), default=_plain)
    except (TypeError, ValueError, RecursionError):
        raise arguments.wrong_type(
            "config", config, "the path of a config.json, or a dict that JSON can hold"
        ) from None


def _plain(value: Any) -> Any:
    """NumPy's numbers, and dtypes, turn up in configs that were never saved."""
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value).removeprefix("torch.")
