"""Writes an .npz file. NumPy's own writer takes the names as keyword arguments, and so refuses some."""

import os
import zipfile
from collections.abc import Mapping

from numpy.lib import format as npy

from restride.errors import InputError, sanitize
from restride.io.atomic import replacing
from restride.reasons import Reason
from restride.tensors.dtypes import Array

_USER_DEFINED = 2
_MOST_NAME_BYTES = 0xFFFF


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
