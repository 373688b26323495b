"""The table of formats. A format is one row here, and one module that is imported when it is first needed."""

import re
import zipfile
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import NamedTuple, Protocol, cast

from restride.errors import InputError, sanitize
from restride.formats.folder.index import INDEX_NAME, is_index
from restride.formats.folder.listing import RANK_METADATA, RANK_MODEL
from restride.formats.numpy_files import NPY_MAGIC, NPY_SUFFIX, array_members
from restride.formats.source import Contents, Opening, Source
from restride.io.memory_map import open_weights
from restride.io.s3 import is_folder
from restride.mapping.interfaces import Fill
from restride.reasons import Reason
from restride.v1.pack_pb2 import Manifest

_START_BYTES = 64


class Readable(Protocol):
    """What the module of every format defines. That of a format with several files also defines `files`."""

    def read(self, path: Path, opening: Opening) -> Source: ...


class Writable(Readable, Protocol):
    """What the module of a format with `outputs` also defines."""

    def check(self, manifest: Manifest, contents: Contents) -> None:
        """Refuses a plan that the format cannot hold."""

    def is_own(self, path: Path) -> bool:
        """Whether what exists at this path is surely of this format, so that an output may replace it."""

    def write(self, path: Path, manifest: Manifest, fill: Fill, contents: Contents) -> None:
        """Writes the manifest's tensors, whole or not at all. It completes the manifest with their digests."""


class Format(NamedTuple):
    title: str
    module_name: str
    has_signature: Callable[[Path, bytes], object]
    """Takes a file and its first bytes. The first row that answers yes reads it."""
    suffixes: tuple[str, ...] = ()
    """They choose the format of an output, and of a source too damaged to have a signature."""
    outputs: tuple[str, ...] = ()
    """The values of `format` that write it, the default first."""
    has_entries: bool = False
    """Whether `key` can choose among several models in one file."""

    @property
    def module(self) -> Writable:
        return cast(Writable, import_module(f"restride.formats.{self.module_name}"))

    def files(self, path: Path) -> list[Path]:
        """All that the model at this path is made of."""
        return self.module.files(path) if hasattr(self.module, "files") else [path]


def _starts(pattern: bytes) -> Callable[[Path, bytes], object]:
    return lambda _, start: re.match(pattern, start, re.DOTALL)


def _is_numpy(path: Path, start: bytes) -> bool:
    if not start.startswith(b"PK"):
        return start.startswith(NPY_MAGIC)
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            return all(member.filename.endswith(NPY_SUFFIX) for member in array_members(archive))
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        raise InputError(
            Reason.TRUNCATED_FILE,
            f"{sanitize(path)}: the zip archive is truncated or damaged: it has no valid directory.",
        ) from None


def _is_onnx(path: Path, start: bytes) -> bool:
    """Its signature is one byte, the tag of its version or its graph, which a damaged file may have by chance."""
    return start[:1] in b"\x08\x3a" and path.suffix not in (".safetensors", *GGUF.suffixes, *NUMPY.suffixes)


SAFETENSORS = Format(
    "safetensors",
    "safetensors.format",
    _starts(rb".{4}\0{4}\{"),
    (".safetensors", ".sft", ".st"),
    ("safetensors", "bundle"),
)
GGUF = Format("GGUF", "gguf.format", _starts(b"GGUF"), (".gguf",), ("gguf",))
NUMPY = Format("NumPy", "numpy_files", _is_numpy, (".npy", ".npz"))
PYTORCH = Format(
    "PyTorch", "pytorch.format", _starts(rb"PK|\x80"), (".pt", ".pth", ".bin", ".ckpt"), ("pytorch",), has_entries=True
)
DISTRIBUTED = Format("distributed checkpoint", "pytorch.distributed", lambda *_: False, has_entries=True)
DTENSORS = Format("checkpoint of DTensors", "pytorch.dtensors", lambda *_: False, has_entries=True)
FOLDER = Format("model folder", "folder.format", lambda path, _: is_index(path), (), ("folder",))
ONNX = Format("ONNX", "onnx.format", _is_onnx)
# A net has no signature, and may be text. Whatever no other row claims is tried as one.
CAFFE2 = Format("Caffe2", "caffe2.format", lambda *_: False)

FORMATS = (SAFETENSORS, GGUF, NUMPY, PYTORCH, DISTRIBUTED, DTENSORS, FOLDER, ONNX, CAFFE2)


def detect(path: Path) -> Format:
    """The format of the file or folder that `locate` gave: by its content, and else by its name."""
    if is_folder(path):
        return CAFFE2
    if INDEX_NAME.fullmatch(path.name):
        return FOLDER
    if path.name == ".metadata" or RANK_METADATA.fullmatch(path.name):
        return DISTRIBUTED
    if RANK_MODEL.fullmatch(path.name):
        return DTENSORS
    with open_weights(path) as file:
        start = file.read(_START_BYTES)
    by_content = (format for format in FORMATS if format.has_signature(path, start))
    return next(by_content, None) or next((format for format in FORMATS if path.suffix in format.suffixes), CAFFE2)
