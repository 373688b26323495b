"""Writes an .npz file. NumPy's own writer takes the names as keyword arguments, and so refuses some."""

import os
import zipfile
from collections.abc import Mapping

from numpy.lib import format as npy

from restride.dtypes import Array
from restride.files.atomic import replacing

_USER_DEFINED = 2


def write_npz(path: str | os.PathLike[str], arrays: Mapping[str, Array]) -> None:
    """The same arrays give the same file. A type that NumPy lacks, such as bfloat16, is written as raw bytes."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            plain = array.view(f"V{array.itemsize}") if array.dtype.isbuiltin == _USER_DEFINED else array
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                npy.write_array(member, plain, allow_pickle=False)
