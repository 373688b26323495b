"""Opens a model in any form that a caller may give: a path, a tree of tensors, or a torch module."""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from restride import arguments
from restride.arrays import operands
from restride.arrays.trees import check_module, is_tree
from restride.formats.locate import locate
from restride.formats.opening import config_beside, open_model, read_config
from restride.formats.source import Source, StoredTensor
from restride.manifest.text import graph_of
from restride.mapping.tensor_map import keeps_tensors
from restride.mapping.windows import ArrayReader
from restride.pipeline.memory import tree_source
from restride.recipes.config import cast_dtype, stating_dtype
from restride.remote.protocol.operations import FILL_PARAMETERS
from restride.remote.transport.interface import Session
from restride.tensors.spec import spec_of
from restride.v1.fill_pb2 import FillParametersRequest, Net
from restride.v1.graph_pb2 import Graph

ConfigArgument = str | os.PathLike[str] | Mapping[str, Any] | None


def open_source(
    session: Session,
    given: Any,
    *,
    config: ConfigArgument = None,
    module: Any = None,
    key: str | None = None,
    prefer_unprepared: bool = False,
    with_companions: bool = False,
) -> Source:
    """The last two keywords are those of `locate`. Only a Caffe2 net that computes its weights needs the session."""
    check_module(module)
    if is_tree(given):
        if key is not None:
            raise arguments.wrong_type("key", key, "left out, since the source is no checkpoint file")
        source = tree_source(given)
        # transformers' models carry their config.
        own = getattr(source.module, "config", None)
        config = own if config is None and hasattr(own, "to_dict") else config
    else:
        path = locate(given, prefer_unprepared=prefer_unprepared, with_companions=with_companions)
        source = open_model(path, partial(_run_init_net, session), None if key is None else arguments.text("key", key))
        source = replace(source, title=os.fspath(given))
        if config is None and source.graph is None:
            source = replace(source, config_json=_held_config(source, path, is_folder=os.path.isdir(given)))
        if source.manifest and source.made_by and keeps_tensors(source.made_by):
            source = replace(source, graph=graph_of(source.manifest))
    if config is not None:
        source = replace(source, config_json=config_json(config))
    return source if module is None else replace(source, module=module)


def _held_config(source: Source, path: Path, *, is_folder: bool) -> str:
    """A model's config lies beside it. A lone file that Restride wrote also holds one in its manifest."""
    manifest = source.manifest
    if manifest is None or manifest.file.folder_files:
        return config_beside(path) or ""
    file = manifest.file
    own = file.converted_config_json if file.HasField("converted_config_json") else file.config_json
    beside = config_beside(path) if is_folder or not own else None
    return stating_dtype(own if beside is None else beside, cast_dtype(manifest))


def _run_init_net(session: Session, init_net: Graph) -> dict[str, StoredTensor]:
    """The blobs of the operators that compute their values. The large stored ones are not sent, and don't come back."""
    response, buffers = session.invoke(FILL_PARAMETERS, FillParametersRequest(init_net=Net(graph=init_net)))
    blobs = {}
    for named, buffer in zip(response.tensors, buffers, strict=True):
        tensor, (dtype, shape, _) = named.tensor, spec_of(named.tensor)
        quantization = tensor.quantization if tensor.HasField("quantization") else None
        reader = partial(ArrayReader, operands.typed(buffer, tensor))
        blobs[named.name] = StoredTensor(named.name, dtype, shape, reader, quantization)
    return blobs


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
