"""Finds the values that an ONNX model keeps in other files, none of which may lie outside its folder."""

import functools
import os
from collections.abc import Callable
from contextvars import copy_context
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import NamedTuple

import numpy as np

from restride.errors import InputError, sanitize
from restride.formats.schemas.onnx_pb2 import OnnxTensor
from restride.io.memory_map import map_read_only, open_weights
from restride.io.watching import watch_file
from restride.reasons import Reason
from restride.tensors.dtypes import Array


class Place(NamedTuple):
    location: str
    offset_bytes: int
    size_bytes: int


def place_of(tensor: OnnxTensor, size_bytes: int) -> Place:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, offset, length = entries.get("location", ""), entries.get("offset", "0"), entries.get("length")
    if not location or "\0" in location:
        raise InputError(Reason.INVALID_FILE, "its data is external, but it names no file.")
    # Windows' rules know both separators, so a file is refused alike everywhere.
    if PureWindowsPath(location).anchor or ".." in PureWindowsPath(os.path.normpath(location)).parts:
        raise _outside(location)
    if not (offset.isdecimal() and len(offset) < 20):
        raise InputError(
            Reason.INVALID_FILE, f"its external data has the offset {sanitize(offset)}. Expected a number."
        )
    if length not in (None, "0", str(size_bytes)):
        raise InputError(
            Reason.INVALID_FILE,
            f"its external data has the length {sanitize(length)}, but its shape needs {size_bytes} bytes.",
        )
    return Place(str(PurePosixPath(location)), int(offset), size_bytes)


def _outside(location: str) -> InputError:
    return InputError(
        Reason.EXTERNAL_DATA_OUTSIDE_FOLDER,
        f"its external data {sanitize(location)} leads out of the model's folder. Copy that file into the folder.",
    )


def _roots(folder: Path) -> list[Path]:
    """The folder, and for a snapshot in Hugging Face's cache the stores that its files are links into."""
    roots = [folder]
    for parent in folder.parents:
        if parent.name == "snapshots" and parent.parent.name.startswith("models--"):
            roots += [parent.parent / "blobs", parent.parent.parent / "blobs"]
    return roots


def _map(path: Path) -> Array:
    with open_weights(path) as file:
        return map_read_only(file)


class ExternalFiles:
    """The files beside one model. With no folder, as for a model's bytes, none is ever opened."""

    def __init__(self, folder: Path | None) -> None:
        self._roots = [] if folder is None else _roots(folder.resolve())
        self._found: dict[str, tuple[Path, int | None]] = {}
        # A process can have only so many mappings, and a model may have a file for each tensor. Other threads do the
        # reading, and the context lets them map files under this thread's watch.
        context = copy_context()
        self._map: Callable[[Path], Array] = functools.lru_cache(8)(lambda path: context.copy().run(_map, path))

    def obstacle(self, place: Place) -> InputError | None:
        """Why the values cannot be read, which need not stop a caller that wants the graph alone."""
        location, stop = sanitize(place.location), place.offset_bytes + place.size_bytes
        if not self._roots:
            return InputError(
                Reason.EXTERNAL_DATA_MISSING, f"its values are in {location}. Give the model's path, not its bytes."
            )
        _, size_bytes = self._find(place.location)
        if size_bytes is None:
            return InputError(
                Reason.EXTERNAL_DATA_MISSING, f"its values are in {location}, but the model's folder has no such file."
            )
        if size_bytes < stop:
            return InputError(
                Reason.TRUNCATED_FILE,
                f"its values end at byte {stop} of {location}, which has only {size_bytes} bytes.",
            )
        return None

    def read(self, place: Place) -> Array:
        if error := self.obstacle(place):
            raise error
        if not place.size_bytes:
            return np.empty(0, np.uint8)
        path, _ = self._find(place.location)
        return self._map(path)[place.offset_bytes : place.offset_bytes + place.size_bytes]

    def _find(self, location: str) -> tuple[Path, int | None]:
        if location not in self._found:
            path = Path(os.path.realpath(self._roots[0] / location))
            if not any(path.is_relative_to(root) for root in self._roots):
                raise _outside(location)
            self._found[location] = path, None
            if os.path.isfile(path):
                watch_file(path)
                self._found[location] = path, os.path.getsize(path)
        return self._found[location]
