"""Opens a model of any format as a `Source`, with its config."""

import json
import os
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from restride import limits
from restride.errors import InputError, error_context, sanitize, warn
from restride.formats.folder.companions import CONFIG
from restride.formats.folder.index import read_index
from restride.formats.safetensors.header import open_file
from restride.formats.safetensors.prepared import has_manifest, of_file, of_index
from restride.formats.source import Opening, Source, StoredTensor
from restride.formats.table import FOLDER, PYTORCH, SAFETENSORS, Format, detect
from restride.io.memory_map import read_chunks, reading
from restride.reasons import Reason
from restride.v1.graph_pb2 import Graph
from restride.v1.pack_pb2 import Manifest

_OTHER_FORMATS = "Restride also reads safetensors, .npz, .npy and PyTorch checkpoints."
_DEEPSPEED_KEYS = frozenset(("ds_version", "ds_config", "param_shapes"))
_CONSOLIDATE = (
    "Consolidate the checkpoint with the script that DeepSpeed saved in its folder, and use the result: "
    "python zero_to_fp32.py CHECKPOINT_FOLDER OUTPUT_FOLDER"
)


def open_model(
    path: Path, run_init_net: Callable[[Graph], Mapping[str, StoredTensor]], key: str | None = None
) -> Source:
    """The model at a path that `locate` gave. `key` chooses an entry of a checkpoint."""

    def read(path: Path, format: Format, key: str | None) -> Source:
        try:
            return format.module.read(path, Opening(run_init_net, read_shard, key))
        except InputError as error:
            if error.reason != Reason.NOT_A_MODEL:
                raise
            raise InputError(error.reason, f"{error.message} {_OTHER_FORMATS}") from None

    def read_shard(shard: Path) -> Source:
        if (format := detect(shard)) is FOLDER:
            raise InputError(Reason.INVALID_FILE, f"{sanitize(shard)}: expected a shard, but this is an index.")
        return read(shard, format, None)

    format = detect(path)
    if key is not None and not format.has_entries:
        raise InputError(
            Reason.INVALID_ARGUMENT,
            f"{sanitize(path)}: a key chooses an entry of one PyTorch checkpoint, which this is not. To leave tensors "
            "out of any model, use a rule with `drop`.",
        )
    source = read(path, format, key)
    with error_context(path):
        if source.manifest is None and source.graph is None:
            _check_not_placeholders(source, is_checkpoint=format is PYTORCH)
        _check_names(source)
    return replace(source, path=path)


def manifest_of(path: Path) -> Manifest | None:
    """The manifest of a model that Restride wrote, or None for any other."""
    format = detect(path)
    if format is FOLDER and has_manifest((index := read_index(path)).metadata):
        return of_index(index).manifest
    if format is SAFETENSORS and has_manifest((file := open_file(path)).header.metadata):
        return of_file(file).manifest
    return None


def config_beside(path: Path) -> str | None:
    """The text of the config.json beside a file, if there is one."""
    return read_config(config) if os.path.lexists(config := path.parent / CONFIG) else None


def read_config(path: Path) -> str:
    """The text of a config.json."""
    with reading(path):
        limits.HEADER_BYTES.check(path.stat().st_size)
    content = b"".join(read_chunks(path))
    text = content.decode(json.detect_encoding(content), errors="replace")
    if not text:
        warn(f"{sanitize(path)}: the file is empty, so the model has no config.")
    elif "\ufffd" in text:
        warn(f"{sanitize(path)}: some characters are not valid UTF-8, and are read as U+FFFD. Save the file as UTF-8.")
    return text


def _check_not_placeholders(source: Source, *, is_checkpoint: bool) -> None:
    """ZeRO-3 keeps the weights with the optimizer's state. The model itself holds tensors of shape (0,)."""
    empty = [tensor.name for tensor in source.tensors if tensor.shape == (0,)]
    weights = [name for name in empty if name.endswith("weight")]
    matrices = sum(len(tensor.shape) > 1 for tensor in source.tensors)
    is_deepspeed = not _DEEPSPEED_KEYS.isdisjoint(name.partition(".")[0] for name in source.left_out)
    if len(weights) > (0 if is_deepspeed else matrices) or (is_checkpoint and len(empty) == len(source.tensors)):
        raise InputError(
            Reason.PARTIAL_CHECKPOINT,
            f"its weights, such as {sanitize((weights or empty)[0])}, have the shape (0,) and hold no data, as in one "
            f"rank's file of DeepSpeed ZeRO-3. {_CONSOLIDATE}",
        )
    if is_deepspeed and all(tensor.name.startswith("optimizer_state_dict.") for tensor in source.tensors):
        raise InputError(
            Reason.PARTIAL_CHECKPOINT,
            f"it holds only one rank's share of a DeepSpeed ZeRO optimizer, and no model. {_CONSOLIDATE}",
        )
    if weights:
        warn(
            f"{sanitize(weights[0])} has the shape (0,) and holds no data. DeepSpeed ZeRO-3 saves such placeholders if "
            "the model was not consolidated."
        )


def _check_names(source: Source) -> None:
    names = [tensor.name for tensor in source.tensors]
    for name, count in Counter(names).most_common(1):
        if count > 1:
            raise InputError(Reason.DUPLICATE_NAME, f"{count} tensors are named {sanitize(name)}.")
    for name in (*names, *source.left_out):
        if not name.isascii() and name.encode(errors="replace").decode() != name:
            raise InputError(Reason.INVALID_FILE, f"the name {sanitize(name)} is not valid Unicode.")
