"""Opens a model in any form that a caller may give: a path, a tree of tensors, or a torch module."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from restride import arguments
from restride.arrays import operands
from restride.arrays.trees import check_module, is_tree
from restride.errors import InputError, sanitize
from restride.formats.choosing import other_ranks, part_of_model
from restride.formats.folder.companions import companions, file_stem, further_weights
from restride.formats.folder.listing import Listing, read_config
from restride.formats.locate import Located, find_config, find_model
from restride.formats.opening import open_model
from restride.formats.source import Companions, Source, StoredTensor
from restride.formats.table import FOLDER, detect
from restride.io.s3 import stop_job_with
from restride.manifest.marks import UNFIT_CONFIG_KEY
from restride.manifest.text import graph_of
from restride.mapping.tensor_map import keeps_tensors
from restride.mapping.windows import ArrayReader
from restride.pipeline.configs import fitted, overlaid, small_files
from restride.pipeline.describe import describe
from restride.pipeline.memory import tree_source
from restride.reasons import Reason
from restride.recipes.config import cast_dtype, stating_dtype
from restride.remote.protocol.operations import FILL_PARAMETERS
from restride.remote.transport.interface import Session
from restride.tensors.spec import quantization_in, spec_of
from restride.v1.fill_pb2 import FillParametersRequest, Net
from restride.v1.graph_pb2 import Graph
from restride.v1.pack_pb2 import Manifest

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
    """Only a Caffe2 net that computes its weights needs the session.

    `prefer_unprepared` is for the model that a job converts: see `find_model`. `with_companions` is for a job whose
    result stands for the whole model: it finds the model's other files, and refuses one file of several.
    """
    check_module(module)
    stop_job_with(session.cancellation)
    base = find_config(config) if isinstance(config, str | os.PathLike) else None
    config, listings = (base.path, [base.listing]) if base else (config, [])
    if is_tree(given):
        if key is not None:
            raise arguments.wrong_type("key", key, "left out, since the source is no checkpoint file")
        source = tree_source(given)
        # transformers' models carry their config.
        own = getattr(source.module, "config", None)
        if config is None and hasattr(own, "to_dict"):
            config, holders = own, [layer for layer in source.module.modules() if vars(layer).get("config") is own]
            # A wrapper such as PEFT's shows the config of the model inside it, whose tensors have other names.
            if holders and holders[0] is not source.module:
                source = replace(source, metadata={**source.metadata, UNFIT_CONFIG_KEY: "true"})
            elif holders:
                config = _as_saved(source.module)
        source = source if config is None else replace(source, config_json=config_json(config))
    else:
        located = find_model(given, prefer_unprepared=prefer_unprepared)
        listings.append(located.listing)
        key = None if key is None else arguments.text("key", key)
        source = replace(open_model(located.path, partial(_run_init_net, session), key), title=os.fspath(given))
        if config is not None:
            metadata = {key: value for key, value in source.metadata.items() if key != UNFIT_CONFIG_KEY}
            source = replace(source, config_json=config_json(config), metadata=metadata)
        elif source.graph is None:
            source = replace(source, config_json=_held_config(source, located))
        if source.manifest and source.made_by and keeps_tensors(source.made_by):
            source = replace(source, graph=graph_of(source.manifest))
        source = replace(source, file_stem=_file_stem(source, located))
        if with_companions:
            _check_is_whole(source, located)
            source = replace(source, companions=companions_of(source, located))
        else:
            located.warn_if_part()
            if prefer_unprepared:
                _check_no_further_weights(source, located)
    if base and base.is_folder:
        source = _with_base(source, base.listing, with_companions=with_companions)
    source = replace(source, side_file=partial(_side_file, listings))
    return source if module is None else replace(source, module=module)


def _as_saved(module: Any) -> dict[str, Any]:
    """A model that was built from a config leaves these keys null, until `save_pretrained` fills them in."""
    # FSDP2 makes a subclass, with this prefix.
    filled: dict[str, Any] = {"architectures": [type(module).__name__.removeprefix("FSDP")]}
    filled |= dict.fromkeys(("dtype", "torch_dtype"), getattr(module, "dtype", None))
    config: dict[str, Any] = module.config.to_dict()
    return config | {key: value for key, value in filled.items() if config.get(key, "") is None}


def _with_base(source: Source, base: Listing, *, with_companions: bool) -> Source:
    """`base` is the model folder that its config comes from."""
    tensors, own = describe(source).tensors, source.companions
    if with_companions:
        given = small_files(base, source.config_json, tensors)
        paths = overlaid(own.paths, given.paths)
        own = Companions(paths, sorted({*own.left_out, *own.paths, *given.left_out} - paths.keys()))
    return replace(source, config_json=fitted(source.config_json, tensors), companions=own, has_base=True)


def _side_file(listings: Sequence[Listing], name: str) -> str:
    """One beside a config that the caller named outranks the model's own."""
    return next((read_config(listing.fetch(name)) for listing in listings if listing.has(name)), "")


def companions_of(source: Source, located: Located) -> Companions:
    tensors = {tensor.name for tensor in source.tensors}
    return companions(
        located.listing, _weights_files(located), tensors, source.config_json, is_folder=located.is_folder
    )


def _weights_files(located: Located) -> set[str]:
    """By their names in the model's folder."""
    home = located.path if located.path.is_dir() else located.path.parents[located.name.count("/")]
    files = detect(located.path).files(located.path)
    return {located.name, *(file.relative_to(home).as_posix() for file in files if file.is_relative_to(home))}


def _file_stem(source: Source, located: Located) -> str:
    file = (source.manifest or Manifest()).file
    stem = file_stem(Path(located.name).name, is_folder=located.is_folder, is_own=bool(file.folder_files))
    return stem if stem or file.folder_files else file.file_stem


def _check_is_whole(source: Source, located: Located) -> None:
    if located.is_folder:
        return
    cause = part_of_model(located.listing, located.name)
    # A manifest says which rank its file is, and so does whatever is made of that file.
    if not (cause or source.manifest) and (ranks := other_ranks(located.listing, located.name)):
        cause = (
            f"is one rank's file, beside {sanitize(', '.join(ranks))}. For the whole model, merge them with reverse. "
            "If each rank saved the whole model, rename this file."
        )
    if cause:
        raise InputError(Reason.PARTIAL_CHECKPOINT, f"{sanitize(source.title)}: it {cause}")


def _check_no_further_weights(source: Source, located: Located) -> None:
    """Some loaders read every safetensors file beside an index, and only a folder has a place for those."""
    if located.is_folder and detect(located.path) is FOLDER:
        tensors = {tensor.name for tensor in source.tensors}
        if further := further_weights(located.listing, _weights_files(located), tensors):
            raise InputError(
                Reason.AMBIGUOUS_SOURCE,
                f"{sanitize(source.title)}: tensors that the index lacks are in {sanitize(', '.join(further))}. To "
                f"keep them, write a folder. To leave them out, name the index, {sanitize(located.name)}.",
            )


def _held_config(source: Source, located: Located) -> str:
    """A model's config lies beside it. A lone file that Restride wrote also holds one in its manifest."""

    def beside() -> str | None:
        return None if (path := located.config_path) is None else config_json(path)

    manifest = source.manifest
    if manifest is None or manifest.file.folder_files:
        return beside() or ""
    file = manifest.file
    own = file.converted_config_json if file.HasField("converted_config_json") else file.config_json
    return stating_dtype((beside() if located.is_folder or not own else None) or own, cast_dtype(manifest))


def _run_init_net(session: Session, init_net: Graph) -> dict[str, StoredTensor]:
    """The blobs of the operators that compute their values. The large stored ones are not sent, and don't come back."""
    response, buffers = session.invoke(FILL_PARAMETERS, FillParametersRequest(init_net=Net(graph=init_net)))
    blobs = {}
    for named, buffer in zip(response.tensors, buffers, strict=True):
        tensor, (dtype, shape, _) = named.tensor, spec_of(named.tensor)
        reader = partial(ArrayReader, operands.typed(buffer, tensor))
        blobs[named.name] = StoredTensor(named.name, dtype, shape, reader, quantization_in(tensor))
    return blobs


def config_json(config: Any) -> str:
    if isinstance(config, Path):
        if text := read_config(config):
            return text
        raise InputError(Reason.INVALID_CONFIG, f"{sanitize(config)}: the file is empty. Repair or remove it.")
    try:
        return json.dumps(config.to_dict() if hasattr(config, "to_dict") else dict(config), default=_plain)
    except (TypeError, ValueError, RecursionError):
        raise arguments.wrong_type(
            "config", config, "a config.json, a model's folder, or a dict that JSON can hold"
        ) from None


def _plain(value: Any) -> Any:
    """NumPy's numbers, and dtypes, turn up in configs that were never saved."""
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value).removeprefix("torch.")
