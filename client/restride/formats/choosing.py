"""Decides which of a folder's files is its model, on disk or on the Hugging Face Hub.

An index stands for its shards. What remains is ranked: safetensors before PyTorch checkpoints before .npz, and within
each format the libraries' standard names first, and `model.safetensors` before its variant `model.fp16.safetensors`.
The best file is the model only if every other is a copy of it, or is plainly something else. ONNX and GGUF files
count only if there are none of these. For example:

    model.safetensors, pytorch_model.bin                    model.safetensors: one name in two formats
    the same, but the first holds only a head               ambiguous: it is too small to be a copy
    adapter_model.safetensors, pytorch_model.bin            pytorch_model.bin: adapters come last
    style.safetensors, pytorch_model.bin                    ambiguous: two names
    model.safetensors, model.safetensors.index.json         ambiguous: one of them is left from an earlier save
"""

import fnmatch
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import PurePosixPath
from typing import NamedTuple

from restride.errors import InputError, sanitize, warn
from restride.formats.folder.index import INDEX_NAME, Index, is_index, read_index
from restride.formats.folder.listing import (
    CONFIG,
    GGUF_PART,
    NAME_RANKS,
    RANK_METADATA,
    RANK_MODEL,
    SHARD_NAME,
    STANDARD_NAME,
    TRAINING_STATE,
    VARIANT,
    VOCABULARY,
    WEIGHTS_KEY,
    Listing,
    config_value,
    read_config,
)
from restride.formats.safetensors.bundle import MANIFEST_KEY
from restride.formats.safetensors.header import Header, open_file
from restride.io.atomic import is_inner_name
from restride.io.memory_map import open_weights
from restride.reasons import Reason

_SAFETENSORS, _NPZ = "*.safetensors", "*.npz"
_FORMATS = (_SAFETENSORS, "*.bin", "*.pt", "*.pth", "*.ckpt", _NPZ)
_GRAPHS = ("predict_net.*", "model.onnx", "onnx/model.onnx", "*.onnx", "onnx/*.onnx")
_CAFFE2_NETS = ("init_net.*", "predict_net.*")
_ADAPTER = re.compile(r"(adapter_model|(\d+_)?adapters?|pytorch_lora_weights)\..*")
_BESIDE_GGUF = re.compile(r"mmproj|(^|\.)imatrix\.gguf$")
_RANK_FILE = re.compile(rf".*\.distcp|{RANK_METADATA.pattern}|(?!model_world_size_1_){RANK_MODEL.pattern}")
_SAFETENSORS_RANK = re.compile(r"shard-\d+-model-\d+-of-\d+\.safetensors")
_RANK = re.compile(r"(?:(?<=consolidated\.)|(?<=rank)|(?<=rank[_-]))\d+")
# A copy may have floats of twice the width, and repeat tied tensors.
_MOST_COPY_RATIO = 3
_ARCHIVE_BYTES = 16 << 10
# Every format lists its tensors' names at its start, as plain text.
_NAMES_BYTES = 4 << 20
_MOST_SOUGHT = 200


class _Candidate(NamedTuple):
    name: str
    format: str
    shards: Index | None = None
    """Set if the file is an index."""

    @property
    def stem(self) -> str:
        """The same for a model's copies in other formats and variants."""
        text = re.sub(r"\.index(\..*)?\.json$", "", VARIANT.sub("", self.name))
        return text.rpartition(".")[0].replace("pytorch_model", "model")

    @property
    def is_standard(self) -> bool:
        return STANDARD_NAME.fullmatch(self.name) is not None

    @property
    def is_variant(self) -> bool:
        standard = STANDARD_NAME.fullmatch(self.name)
        return bool(standard[2] or standard[4] not in (None, ".index.json") if standard else VARIANT.search(self.name))

    @property
    def rank(self) -> tuple[int, bool, bool, bool]:
        """The least is the best."""
        is_plain_file = self.shards is None and not self.is_standard
        return _FORMATS.index(self.format), not self.is_standard, self.is_variant, is_plain_file


def choose_model(listing: Listing, *, prefer_graph: bool, prefer_unprepared: bool = False) -> str | None:
    """The name of the model's file or index. With `prefer_unprepared`, earlier outputs don't hide their source."""
    if prefer_graph and (graph := _choose_graph(listing)):
        return graph
    named = _named_by_config(listing)
    if named is not None and is_inner_name(named) and listing.has(named):
        return named
    chosen = _choose(listing, prefer_unprepared)
    # A folder from an earlier release has its source's config, which names the source's file.
    if named is not None and not (chosen and _has_manifest(listing, chosen)):
        raise InputError(
            Reason.FILE_NOT_FOUND,
            f"{sanitize(listing.subject)}: the config's {WEIGHTS_KEY} is {sanitize(named)}, but the folder has no such "
            "file. Correct the config, or name the file to read.",
            "NOT_FOUND",
        )
    return chosen


def _named_by_config(listing: Listing) -> str | None:
    if CONFIG in listing.names:
        # A config that cannot be read is refused when the model is opened, unless the caller gives another.
        with suppress(InputError):
            if isinstance(name := config_value(read_config(listing.fetch(CONFIG)), WEIGHTS_KEY), str):
                return name.removeprefix("./")
    return None


def _choose(listing: Listing, prefer_unprepared: bool) -> str | None:
    names = sorted(name for name in listing.names if "/" not in name and not name.startswith("."))
    indexes = indexes_in(listing, names, thorough=sum(_format(name) is not None for name in names) > 1)
    indexed = {file for index in indexes.values() for file in index.files}
    files = [_Candidate(name, format) for name in names if name not in indexed and (format := _format(name))]
    sharded = [_Candidate(name, _format(index.files[0]) or "*.bin", index) for name, index in indexes.items()]

    # These count only if there is nothing else, in this order.
    empty = [model for model in sharded if not any(file in listing.names for file in indexes[model.name].files)]
    outputs = [file for file in files if prefer_unprepared and not file.is_standard and _is_prepared(listing, file)]
    adapters = [candidate for candidate in files + sharded if _ADAPTER.fullmatch(candidate.name)]
    training_state = [file for file in files if TRAINING_STATE.fullmatch(file.name)]
    last = {candidate.name for candidate in (*empty, *outputs, *adapters, *training_state)}

    models = [candidate for candidate in files + sharded if candidate.name not in last]
    # Beside a checkpoint of many ranks lie the other files of its training, and perhaps the model that was made of it.
    has_ranks = any(map(is_of_ranks, names))
    if (has_ranks or not models) and (checkpoint := _choose_checkpoint(listing)):
        whole = [model for model in models if model.is_standard or model.shards]
        if foreign := [model.name for model in whole if not _is_prepared(listing, model)]:
            file = sanitize(foreign[0])
            way = "name its .metadata" if checkpoint == ".metadata" else f"move {file} out of the folder"
            raise InputError(
                Reason.AMBIGUOUS_SOURCE,
                f"{sanitize(listing.subject)}: found both a checkpoint of many ranks and {file}, which may hold other "
                f"weights. To read that file, name it. To read the checkpoint, {way}.",
            )
        if prefer_unprepared or not whole:
            return checkpoint
    # A file beside an adapter, such as a value head, is no base model if the folder has only the adapter's config.
    if adapters and "adapter_config.json" in names and CONFIG not in names:
        models = [model for model in models if model.is_standard] or adapters
    if chosen := _choose_weights(listing, models):
        for index in empty:
            if index.format == chosen.format and not index.is_variant:
                _check_can_ignore(listing, index, chosen)
        return chosen.name
    if other := _choose_graph(listing) or _choose_gguf(listing, names):
        return other
    for name in names:
        if name.endswith(".distcp"):
            raise InputError(
                Reason.PARTIAL_CHECKPOINT,
                f"{sanitize(listing.subject)}: found {sanitize(name)}, but no .metadata, which is written last. The "
                "save did not finish, or this hidden file was not copied with the whole folder.",
            )
        check_not_a_rank(listing.subject, name)
    found = (_choose_weights(listing, group) for group in (empty, outputs, adapters, training_state))
    return next((best.name for best in found if best), None)


def _check_can_ignore(listing: Listing, index: _Candidate, chosen: _Candidate) -> None:
    """For an index that has none of its shards, beside a model of the same format."""
    if chosen.shards is None and _lacks_most(listing, chosen, index):
        raise InputError(
            Reason.MISSING_SHARD,
            f"{sanitize(listing.subject)}: the shards of {sanitize(index.name)} are missing, and "
            f"{sanitize(chosen.name)} lacks most of its tensors. Get the shards, or name the file to read.",
            "NOT_FOUND",
        )
    warn(f"{sanitize(listing.subject)}: {sanitize(index.name)} is ignored, because its shards are missing.")


def is_of_ranks(name: str) -> bool:
    return name.endswith(".distcp") or RANK_MODEL.fullmatch(name) is not None


def _choose_checkpoint(listing: Listing) -> str | None:
    """The file that stands for a checkpoint of many ranks."""
    if ".metadata" in listing.names and not any(map(_SAFETENSORS_RANK.fullmatch, listing.names)):
        return ".metadata"
    worlds = {found["world"]: name for name in sorted(listing.names)[::-1] if (found := RANK_MODEL.fullmatch(name))}
    if len(worlds) > 1:
        raise InputError(
            Reason.AMBIGUOUS_SOURCE,
            f"{sanitize(listing.subject)}: found the files of saves by {' and '.join(sorted(worlds))} ranks. Keep one.",
        )
    return min([*worlds.values(), *filter(RANK_METADATA.fullmatch, listing.names)], default=None)


def part_of_model(listing: Listing, name: str) -> str | None:
    """If a file that the user named is only one of a model's files, says so, and names the whole."""
    if GGUF_PART.fullmatch(name):  # Such a file says itself what it is a part of.
        return None
    is_numbered = SHARD_NAME.search(name) is not None
    for other in listing.names:
        with suppress(InputError):
            for index in indexes_in(listing, [other], thorough=is_numbered).values():
                if name in index.files and len(index.files) > 1:
                    count = len(index.files)
                    return f"is one of {count} shards. For the whole model, name its index, {sanitize(other)}."
    if is_numbered:
        return "is named like one shard of several. For the whole model, name its index, which was not found."
    return None


def other_ranks(listing: Listing, name: str) -> list[str]:
    """The files whose names differ from this one only in a rank, if the ranks count from 0 with no gaps."""
    alike = sorted(other for other in listing.names if _RANK.sub("#", other) == _RANK.sub("#", name))
    axes = zip(*(map(int, _RANK.findall(other)) for other in alike), strict=False)
    counts_from_zero = all(max(ranks) + 1 == len(set(ranks)) for ranks in axes)
    return [other for other in alike if other != name] if counts_from_zero else []


def check_not_a_rank(subject: str, name: str) -> None:
    if _RANK_FILE.fullmatch(name):
        raise InputError(
            Reason.PARTIAL_CHECKPOINT,
            f"{sanitize(subject)}: {sanitize(name)} is only one rank's file of a distributed checkpoint. Name the "
            "whole folder, with the files of all ranks.",
        )
    if _SAFETENSORS_RANK.fullmatch(name):
        raise one_rank(f"{sanitize(subject)}: {sanitize(name)}")


def one_rank(subject: str) -> InputError:
    return InputError(
        Reason.PARTIAL_CHECKPOINT,
        f"{subject} holds only one rank's pieces of a distributed checkpoint. The model is the whole folder, with the "
        "files of all ranks, but nothing says how many those are. Save with enable_consolidation=True, or run torch."
        "distributed.checkpoint._consolidate_hf_safetensors.consolidate_safetensors_files, and use the result.",
    )


def is_caffe2(name: str) -> bool:
    return any(PurePosixPath(name).match(pattern) for pattern in _CAFFE2_NETS)


def _format(name: str) -> str | None:
    format = f"*{PurePosixPath(name).suffix}"
    # Most .bin files, such as training_args.bin, are not weights.
    is_other_binary = format == "*.bin" and not re.search(r"model(\.[\w-]+|-\d+-of-\d+(\.\w+)?)?\.bin$", name)
    return format if format in _FORMATS and not is_other_binary else None


def indexes_in(listing: Listing, names: Iterable[str], *, thorough: bool) -> dict[str, Index]:
    """Without `thorough`, only files with "index" in their names are looked at."""
    indexes = {}
    for name in names:
        if not name.endswith(".json") or name.startswith(".") or "/" in name:
            continue
        if INDEX_NAME.fullmatch(name):
            # TensorFlow's and Flax's shards have indexes too.
            if not re.search(r"\.(h5|msgpack)\.index", name):
                indexes[name] = read_index(listing.fetch(name))
        elif "index" in name or (thorough and "config" not in name and not VOCABULARY.match(name)):
            with suppress(InputError):
                if is_index(path := listing.fetch(name)):
                    indexes[name] = read_index(path)
    return indexes


def _choose_weights(listing: Listing, candidates: Sequence[_Candidate]) -> _Candidate | None:
    if not candidates:
        return None
    best, *others = sorted(candidates, key=lambda candidate: (candidate.rank, candidate.name))
    check_not_a_rank(listing.subject, best.name)
    if rivals := [other.name for other in others if _is_rival(listing, best, other)]:
        raise _ambiguous(listing, [best.name, *rivals])
    if best.shards is None and SHARD_NAME.search(best.name):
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
        return (other.format, other.is_variant) == (best.format, best.is_variant) or _lacks_most(listing, best, other)
    if best.is_standard:
        is_shard = other.format == best.format and SHARD_NAME.search(other.name) is not None
        return is_shard or _may_be_stray(listing, best, other)
    return other.stem != best.stem and other.format != _NPZ and not _is_prepared(listing, best)


def _lacks_most(listing: Listing, file: _Candidate, sharded: _Candidate) -> bool:
    """A copy in one file may lack the tied names, but has most of them."""
    header = header_of(listing, file.name)
    if header is None or MANIFEST_KEY in header.metadata or sharded.shards is None:
        return False
    return 2 * len(header.entries.keys() & sharded.shards.homes.keys()) < len(sharded.shards.homes)


def _may_be_stray(listing: Listing, best: _Candidate, other: _Candidate) -> bool:
    """Whether a file with a standard name, such as a head that was saved alone, may hide the real model.

    A file of the same name must be a plausible copy: it shares tensors, and is not much larger. A file of another name
    counts only if it fails both tests, since a training checkpoint is larger, and a small companion shares nothing.
    """
    header = header_of(listing, best.name) if listing.is_local and other.format != _NPZ else None
    if header is None or MANIFEST_KEY in header.metadata:
        return False
    with suppress(InputError), open_weights(listing.fetch(other.name)) as file:
        size_bytes = listing.fetch(other.name).stat().st_size - (0 if other.format == _SAFETENSORS else _ARCHIVE_BYTES)
        is_larger = size_bytes > _MOST_COPY_RATIO * listing.fetch(best.name).stat().st_size
        if is_larger and other.stem == best.stem:
            return True
        if not is_larger and other.stem != best.stem:
            return False
        start = file.read(_NAMES_BYTES)
        # Libraries add and remove prefixes when they convert a model.
        endings = {".".join(name.split(".")[-2:]).encode(errors="replace") for name in header.entries}
        return not any(ending in start for ending in sorted(endings)[:_MOST_SOUGHT])
    return False


def header_of(listing: Listing, name: str) -> Header | None:
    """None unless this is a sound safetensors file."""
    if _format(name) == _SAFETENSORS:
        with suppress(InputError):
            return open_file(listing.fetch(name)).header
    return None


def _has_manifest(listing: Listing, name: str) -> bool:
    if INDEX_NAME.fullmatch(name):
        return MANIFEST_KEY in read_index(listing.fetch(name)).metadata
    header = header_of(listing, name)
    return header is not None and MANIFEST_KEY in header.metadata


def _is_prepared(listing: Listing, file: _Candidate) -> bool:
    return listing.is_local and _has_manifest(listing, file.name)


def _choose_graph(listing: Listing) -> str | None:
    for pattern in _GRAPHS:
        visible = (name for name in listing.names if name.count("/") == pattern.count("/") and name[0] != ".")
        if found := sorted(fnmatch.filter(visible, pattern)):
            if len(found) > 1 and not is_caffe2(found[0]):
                raise _ambiguous(listing, found)
            return found[0]
    return None


def _choose_gguf(listing: Listing, names: Sequence[str]) -> str | None:
    """A split model is read through its first part. A projector or an importance matrix may lie beside a model."""
    found = [name for name in names if name.lower().endswith(".gguf")]
    firsts = [name for name in found if not (part := GGUF_PART.fullmatch(name)) or int(part["number"]) == 1]
    models = [name for name in firsts if not _BESIDE_GGUF.search(name)] or firsts or found[:1]
    if len(models) > 1:
        raise _ambiguous(listing, models)
    return models[0] if models else None


def _ambiguous(listing: Listing, names: Sequence[str]) -> InputError:
    are_numbered = names[0].endswith((".pt", ".pth")) and len({re.sub(r"\d+", "", name) for name in names}) == 1
    return InputError(
        Reason.AMBIGUOUS_SOURCE,
        f"{sanitize(listing.subject)}: found several files that could be the model: {sanitize(', '.join(names))}. "
        f"Name the one to read.{f' If they hold the DTensors of ranks: {NAME_RANKS}' if are_numbered else ''}",
    )
