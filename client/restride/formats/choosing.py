"""Decides which of a folder's files is its model, on disk or on the Hugging Face Hub.

An index stands for its shards. What remains is ranked: safetensors before PyTorch checkpoints before .npz, and within
each format the libraries' standard names first, and `model.safetensors` before its variant `model.fp16.safetensors`.
The best file is the model only if every other is a copy of it, or is plainly something else. For example:

    model.safetensors, pytorch_model.bin                    model.safetensors: one name in two formats
    the same, but the first holds only a head               ambiguous: it is too small to be a copy
    adapter_model.safetensors, pytorch_model.bin            pytorch_model.bin: adapters come last
    style.safetensors, pytorch_model.bin                    ambiguous: two names
    model.safetensors, model.safetensors.index.json         ambiguous: one of them is left from an earlier save
"""

import fnmatch
import os
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from restride.errors import InputError, sanitize, warn
from restride.formats.folder.companions import companions
from restride.formats.folder.index import INDEX_NAME, Index, is_index, read_index
from restride.formats.safetensors.bundle import MANIFEST_KEY
from restride.formats.safetensors.header import Header, open_file
from restride.io.memory_map import open_weights
from restride.reasons import Reason

_SAFETENSORS, _NPZ = "*.safetensors", "*.npz"
_FORMATS = (_SAFETENSORS, "*.bin", "*.pt", "*.pth", "*.ckpt", _NPZ)
_GRAPHS = ("predict_net.*", "model.onnx", "onnx/model.onnx", "*.onnx", "onnx/*.onnx")
_CAFFE2_NETS = ("init_net.*", "predict_net.*")
_STANDARD_NAME = re.compile(r"(model|diffusion_pytorch_model|pytorch_model)(\.[\w-]+)?\.(safetensors|bin)(\.index.*)?")
_VARIANT = re.compile(r"\.(fp8|fp16|bf16|fp32|ema|non_ema)(?=[.-])")
_SHARD_NAME = re.compile(r"-\d+-of-0*(?:[2-9]|[1-9]\d+)\.")
_ADAPTER = re.compile(r"(adapter_model|(\d+_)?adapters?|pytorch_lora_weights)\..*")
_TRAINING_STATE = re.compile(r"(optimizer|scheduler|scaler|rng_state(_\d+)?)\.(pth?|safetensors)")
# A copy may have floats of twice the width, and repeat tied tensors.
_MOST_COPY_RATIO = 3
_ARCHIVE_BYTES = 16 << 10
# Every format lists its tensors' names at its start, as plain text.
_NAMES_BYTES = 4 << 20
_MOST_SOUGHT = 200


class Listing(NamedTuple):
    subject: str
    """The folder, as the user named it."""
    names: Collection[str]
    """Its files, with / in the names of those in its subfolders."""
    fetch: Callable[[str], Path]
    """Gives the local path of one of them."""
    is_local: bool = True
    """False if `fetch` may have to download the file."""


class _Candidate(NamedTuple):
    name: str
    format: str
    shards: Index | None = None
    """Set if the file is an index."""

    @property
    def stem(self) -> str:
        """The same for a model's copies in other formats and variants."""
        text = re.sub(r"\.index(\..*)?\.json$", "", _VARIANT.sub("", self.name))
        return text.rpartition(".")[0].replace("pytorch_model", "model")

    @property
    def is_standard(self) -> bool:
        return _STANDARD_NAME.fullmatch(self.name) is not None

    @property
    def is_variant(self) -> bool:
        standard = _STANDARD_NAME.fullmatch(self.name)
        return bool(standard[2] or standard[4] not in (None, ".index.json") if standard else _VARIANT.search(self.name))

    @property
    def rank(self) -> tuple[int, bool, bool, bool]:
        """The least is the best."""
        is_plain_file = self.shards is None and not self.is_standard
        return _FORMATS.index(self.format), not self.is_standard, self.is_variant, is_plain_file


def choose_model(listing: Listing, *, prefer_graph: bool = False, prefer_unprepared: bool = False) -> str | None:
    """The name of the model's file or index. With `prefer_unprepared`, earlier outputs don't hide their source."""
    if prefer_graph and (graph := _choose_graph(listing)):
        return graph
    names = sorted(name for name in listing.names if "/" not in name and not name.startswith("."))
    indexes = _indexes(listing, names, thorough=sum(_format(name) is not None for name in names) > 1)
    indexed = {file for index in indexes.values() for file in index.files}
    files = [_Candidate(name, format) for name in names if name not in indexed and (format := _format(name))]
    sharded = [_Candidate(name, _format(index.files[0]) or "*.bin", index) for name, index in indexes.items()]

    # These count only if there is nothing else, in this order.
    empty = [each for each in sharded if each.shards and not any(file in listing.names for file in each.shards.files)]
    outputs = [each for each in files if prefer_unprepared and not each.is_standard and _is_prepared(listing, each)]
    adapters = [each for each in files + sharded if _ADAPTER.fullmatch(each.name)]
    training_state = [each for each in files if _TRAINING_STATE.fullmatch(each.name)]
    last = {each.name for each in (*empty, *outputs, *adapters, *training_state)}

    if chosen := _choose_weights(listing, [each for each in files + sharded if each.name not in last]):
        for each in empty:
            if each.format == chosen.format and not each.is_variant:
                warn(f"{sanitize(listing.subject)}: {sanitize(each.name)} is ignored, because its shards are missing.")
        return chosen.name
    if graph := _choose_graph(listing):
        return graph
    found = (_choose_weights(listing, group) for group in (empty, outputs, adapters, training_state))
    return next((each.name for each in found if each), None)


def warn_if_shard(listing: Listing, name: str) -> None:
    """Warns that a file which the user named is only a part of a model."""
    is_numbered = _SHARD_NAME.search(name) is not None
    for other in listing.names:
        with suppress(InputError):
            for index in _indexes(listing, [other], thorough=is_numbered).values():
                if name in index.files and len(index.files) > 1:
                    count = len(index.files)
                    warn(
                        f"{sanitize(name)} is one of {count} shards, and is read alone. For the whole model, name "
                        f"its index, {sanitize(other)}."
                    )
                    return
    if is_numbered:
        warn(f"{sanitize(name)} is named like one shard of several, and is read alone. Its index was not found.")


def is_caffe2(name: str) -> bool:
    return any(PurePosixPath(name).match(pattern) for pattern in _CAFFE2_NETS)


def _format(name: str) -> str | None:
    format = f"*{PurePosixPath(name).suffix}"
    # Most .bin files, such as training_args.bin, are not weights.
    is_other_binary = format == "*.bin" and not re.search(r"model(\.[\w-]+|-\d+-of-\d+(\.\w+)?)?\.bin$", name)
    return format if format in _FORMATS and not is_other_binary else None


def _indexes(listing: Listing, names: Iterable[str], *, thorough: bool) -> dict[str, Index]:
    """Without `thorough`, only files with "index" in their names are looked at."""
    indexes = {}
    for name in names:
        if not name.endswith(".json") or name.startswith(".") or "/" in name:
            continue
        if INDEX_NAME.fullmatch(name):
            # TensorFlow's and Flax's shards have indexes too.
            if not re.search(r"\.(h5|msgpack)\.index", name):
                indexes[name] = read_index(listing.fetch(name))
        elif "index" in name or (thorough and "config" not in name and not companions([name])):
            with suppress(InputError):
                if is_index(path := listing.fetch(name)):
                    indexes[name] = read_index(path)
    return indexes


def _choose_weights(listing: Listing, candidates: Sequence[_Candidate]) -> _Candidate | None:
    if not candidates:
        return None
    best, *others = sorted(candidates, key=lambda each: (each.rank, each.name))
    if rivals := [each.name for each in others if _is_rival(listing, best, each)]:
        raise _ambiguous(listing, [best.name, *rivals])
    if best.shards is None and _SHARD_NAME.search(best.name):
        raise InputError(
            Reason.MISSING_SHARD,
            f"{sanitize(listing.subject)}: found the shard {sanitize(best.name)}, but not the others or their index.",
            "NOT_FOUND",
        )
    return best


def _is_rival(listing: Listing, best: _Candidate, other: _Candidate) -> bool:
    """Whether `other` could as well be the model."""
    if other.rank == best.rank:
        return True
    if best.shards is not None:
        return not best.is_standard and other.is_standard and other.stem != best.stem
    if other.shards is not None:
        if (other.format, other.is_variant) == (best.format, best.is_variant):
            return True
        # A copy in one file may lack the tied names, but has most of them.
        header = _header(listing, best)
        if header is None or MANIFEST_KEY in header.metadata:
            return False
        return 2 * len(header.entries.keys() & other.shards.homes.keys()) < len(other.shards.homes)
    if best.is_standard:
        is_shard = other.format == best.format and _SHARD_NAME.search(other.name) is not None
        return is_shard or _may_be_stray(listing, best, other)
    return other.stem != best.stem and other.format != _NPZ and not _is_prepared(listing, best)


def _may_be_stray(listing: Listing, best: _Candidate, other: _Candidate) -> bool:
    """Whether a file with a standard name, such as a head that was saved alone, may hide the real model.

    A file of the same name must be a plausible copy: it shares tensors, and is not much larger. A file of another name
    counts only if it fails both tests, since a training checkpoint is larger, and a small companion shares nothing.
    """
    header = _header(listing, best) if listing.is_local and other.format != _NPZ else None
    if header is None or MANIFEST_KEY in header.metadata:
        return False
    with suppress(InputError), open_weights(listing.fetch(other.name)) as file:
        size_bytes = os.fstat(file.fileno()).st_size - (0 if other.format == _SAFETENSORS else _ARCHIVE_BYTES)
        is_larger = size_bytes > _MOST_COPY_RATIO * listing.fetch(best.name).stat().st_size
        if is_larger == (other.stem == best.stem):
            return is_larger
        start = file.read(_NAMES_BYTES)
        # Libraries add and remove prefixes when they convert a model.
        endings = {".".join(name.split(".")[-2:]).encode(errors="replace") for name in header.entries}
        return not any(ending in start for ending in sorted(endings)[:_MOST_SOUGHT])
    return False


def _header(listing: Listing, file: _Candidate) -> Header | None:
    if file.format == _SAFETENSORS:
        with suppress(InputError):
            return open_file(listing.fetch(file.name)).header
    return None


def _is_prepared(listing: Listing, file: _Candidate) -> bool:
    header = _header(listing, file) if listing.is_local else None
    return header is not None and MANIFEST_KEY in header.metadata


def _choose_graph(listing: Listing) -> str | None:
    for pattern in _GRAPHS:
        visible = (name for name in listing.names if name.count("/") == pattern.count("/") and name[0] != ".")
        if found := sorted(fnmatch.filter(visible, pattern)):
            if len(found) > 1 and not is_caffe2(found[0]):
                raise _ambiguous(listing, found)
            return found[0]
    return None


def _ambiguous(listing: Listing, names: Sequence[str]) -> InputError:
    return InputError(
        Reason.AMBIGUOUS_SOURCE,
        f"{sanitize(listing.subject)}: found several files that could be the model: {sanitize(', '.join(names))}. "
        "Name the one to read.",
    )
