"""NumPy's files: one array in .npy, several in .npz. Nothing is ever unpickled."""

import os
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from restride import limits
from restride.errors import InputError, error_context, sanitize
from restride.formats.source import Opening, Source, StoredTensor, loading
from restride.io.atomic import replacing
from restride.io.memory_map import map_read_only, open_weights, reading
from restride.mapping.windows import ArrayReader
from restride.reasons import Reason
from restride.tensors import dtypes
from restride.tensors.dtypes import Array

NPY_SUFFIX, NPY_MAGIC = ".npy", b"\x93NUMPY"
_USER_DEFINED = 2
_MOST_NAME_BYTES = 0xFFFF


def read(path: Path, opening: Opening) -> Source:
    with open_weights(path) as file:
        start = file.read(len(NPY_MAGIC))
    is_archive = start.startswith(b"PK") or (start != NPY_MAGIC and path.suffix != NPY_SUFFIX)
    return _read_npz(path) if is_archive else read_npy(path)


def read_npy(path: Path) -> Source:
    """The array, named after its file."""
    with open_weights(path) as file, _parsing():
        shape, dtype, stored_dtype, is_fortran = _read_header(file, path.stat().st_size)
        array = np.ndarray(shape, stored_dtype, map_read_only(file), file.tell(), order="F" if is_fortran else "C")
    return Source([StoredTensor(path.stem, dtype, shape, partial(ArrayReader, array))])


def _read_npz(path: Path) -> Source:
    tensors = []
    with reading(path), _parsing():
        archive = zipfile.ZipFile(path)
        limits.TENSORS.check(len(archive.infolist()))
        for member in array_members(archive):
            name = member.filename.removesuffix(NPY_SUFFIX)
            with error_context(name), _parsing(), archive.open(member) as file:
                shape, dtype, *_ = _read_header(file, member.file_size)
            tensors.append(StoredTensor(name, dtype, shape, loading(partial(_read_member, path, archive, member))))
    return Source(tensors)


def array_members(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    """An archive that was zipped by hand also lists its folders, and on a Mac each file's attributes."""
    files = (member for member in archive.infolist() if not member.filename.endswith("/"))
    return [member for member in files if not member.filename.startswith("__MACOSX/")]


@contextmanager
def _parsing() -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError, OSError):
        raise
    except Exception as error:  # NumPy's header parser and each of zip's codecs fail in ways of their own.
        raise InputError(Reason.INVALID_FILE, f"the NumPy file is damaged: {sanitize(error)}") from None


def _read_header(file: IO[bytes], file_bytes: int) -> tuple[tuple[int, ...], dtypes.DType, np.dtype[Any], bool]:
    """The shape, the dtype, that dtype in the file's byte order, and whether the array is in Fortran order."""
    read: Any = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran, numpy_dtype = read(file)
    dtype = dtypes.from_numpy(numpy_dtype)
    if any(isinstance(size, bool) or size < 0 for size in shape):
        raise ValueError(f"its shape is {shape}.")
    expected_bytes = file.tell() + dtype.size_bytes(limits.checked_count(shape, dtype.width_bytes))
    if file_bytes < expected_bytes:
        raise InputError(
            Reason.TRUNCATED_FILE, f"the array is truncated: it has {file_bytes} bytes, but needs {expected_bytes}."
        )
    return shape, dtype, numpy_dtype, is_fortran


def _read_member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    with reading(path), error_context(member.filename), _parsing(), archive.open(member) as file:
        array = npy.read_array(file)
    return array if array.dtype.isnative else array.byteswap(inplace=True).view(array.dtype.newbyteorder("="))


def write_npz(path: str | os.PathLike[str], arrays: Mapping[str, Array]) -> None:
    """The same arrays give the same file. A type that NumPy lacks, such as bfloat16, is written as raw bytes."""
    for name in arrays:
        # zip cuts a name at a NUL, and NumPy looks "x.npy" up as the file that holds "x".
        shadowed = name.endswith(".npy") and name.removesuffix(".npy") in arrays
        if "\0" in name or len(f"{name}.npy".encode()) > _MOST_NAME_BYTES or shadowed:
            raise InputError(
                Reason.CANNOT_WRITE,
                f"{sanitize(path)}: an .npz file cannot hold the name {sanitize(name)}. In Python, fill_inputs gives "
                "it.",
            )
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            plain = array.view(f"V{array.itemsize}") if array.dtype.isbuiltin == _USER_DEFINED else array
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                npy.write_array(member, plain, allow_pickle=False)
