"""Models that are saved as several files, with an index that says which file holds each tensor."""

import json
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple

from restride import limits
from restride.errors import InputError, sanitize
from restride.io.memory_map import open_weights
from restride.io.watching import job_notes
from restride.reasons import Reason

WEIGHT_MAP = "weight_map"
INDEX_NAME = re.compile(r".*\.index(\.[\w-]+)?\.json")
"""Such as model.safetensors.index.fp16.json. A file of this name counts as an index even if it is damaged."""

# The index of a folder that Restride wrote also holds its manifest.
_INDEX_BYTES = limits.Limit("index_bytes", 1 << 30, "bytes in an index")
_START_BYTES = 64


class Index(NamedTuple):
    path: Path
    homes: Mapping[str, str]
    """The file that holds each tensor, relative to the index's folder."""
    metadata: Mapping[str, Any]

    @property
    def files(self) -> list[str]:
        return sorted(set(self.homes.values()))

    def shard(self, file: str) -> Path:
        """The path of one of `files`, which must exist."""
        path = self.path.parent / file
        try:
            if path.is_file():
                return path
        except PermissionError:
            return path  # Opening it says so.
        except OSError:
            pass
        cause = "is a symbolic link that leads nowhere" if os.path.islink(path) else "is missing"
        raise InputError(
            Reason.MISSING_SHARD, f"{sanitize(self.path)}: the shard {sanitize(file)} {cause}.", "NOT_FOUND"
        )

    def counted(self, file: str, names: Collection[str]) -> set[str]:
        """Which of the tensors in `file` are part of the model. Some writers repeat a tensor in several shards."""
        counted = {name for name in names if self.homes.get(name, file) == file}
        if len(counted) < len(names) and (unlisted := counted - self.homes.keys()):
            stale = min(set(names) - counted)
            raise InputError(
                Reason.SHARDS_MISMATCH,
                f"{sanitize(self.path)}: {sanitize(file)} holds {sanitize(stale)}, which the index puts in "
                f"{sanitize(self.homes[stale])}, and {sanitize(min(unlisted))}, which the index omits. So that shard "
                "is left from another save. Save or download the model again, into an empty folder.",
            )
        return counted

    def check_complete(self, found: set[str]) -> None:
        if missing := self.homes.keys() - found:
            name = min(missing)
            raise InputError(
                Reason.MISSING_SHARD,
                f"{sanitize(self.path)}: the index puts {sanitize(name)} in {sanitize(self.homes[name])}, which lacks "
                "it.",
            )


def is_index(path: Path) -> bool:
    """Whether a file is a JSON object that mentions a weight map, or has the name of an index."""
    if INDEX_NAME.fullmatch(path.name):
        return True
    with open_weights(path) as file:
        start = file.read(_START_BYTES)
        encoding = json.detect_encoding(start)
        # The length of a safetensors header may begin as JSON does.
        if start[4:9] == b"\0\0\0\0{" or not re.match(r'\s*\{\s*("|$)', start.decode(encoding, errors="ignore")):
            return False
        text = (start + file.read(limits.HEADER_BYTES.most)).decode(encoding, errors="ignore")
    return re.search(rf'"{WEIGHT_MAP}"\s*:', text) is not None


def read_index(path: Path) -> Index:
    """A job reads it once, though it needs it both to choose a folder's model and to open that."""
    notes = job_notes()
    if (Index, path) not in notes:
        notes[Index, path] = _read_index(path)
    index: Index = notes[Index, path]
    return index


def _read_index(path: Path) -> Index:
    with open_weights(path) as file:
        _INDEX_BYTES.check(path.stat().st_size)
        try:
            fields = json.loads(file.read(), object_pairs_hook=_consistent_keys)
        except InputError:
            raise
        except (ValueError, RecursionError) as error:
            raise InputError(Reason.INVALID_FILE, f"the index is not valid JSON: {sanitize(error)}.") from None
        homes = fields.get(WEIGHT_MAP) if isinstance(fields, dict) else None
        if not (homes and isinstance(homes, dict) and set(map(type, homes.values())) == {str}):
            raise InputError(
                Reason.INVALID_FILE, f"expected an index of shards: JSON with a {WEIGHT_MAP} of names to files."
            )
        files = {spelled: _relative_name(spelled) for spelled in set(homes.values())}
    metadata = fields.get("metadata")
    if any(spelled != file for spelled, file in files.items()):
        homes = {name: files[spelled] for name, spelled in homes.items()}
    return Index(path, homes, metadata if isinstance(metadata, dict) else {})


def _consistent_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key, value in pairs:
            if fields[key] != value:
                raise InputError(Reason.INVALID_FILE, f"the index gives {sanitize(key)} two different values.")
    return fields


def _relative_name(file: str) -> str:
    # Windows' rules know both separators, so a file is refused alike everywhere.
    if PureWindowsPath(file).anchor or ".." in PureWindowsPath(file).parts:
        raise InputError(Reason.INVALID_FILE, f"the shard {sanitize(file)} lies outside the index's folder.")
    return str(PurePosixPath(file))
