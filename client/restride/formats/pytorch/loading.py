"""Reads what `torch.save` wrote, without torch.

The file is a zip archive, as `saving.py` describes. Before torch 1.6 it was five pickles, followed by each storage's
length and bytes. In both, a tensor is a call in the pickle that views a storage, and here it becomes a `Saved`.
"""

import io
import math
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from operator import mul
from pathlib import Path
from typing import IO, Any

import numpy as np

from restride import limits
from restride.errors import Error, InputError, sanitize
from restride.formats.pytorch.saving import QUANTIZED_STORAGES, STORAGES
from restride.formats.pytorch.unpickling import Makers, Opaque, called, needs_code, unpickle
from restride.io.memory_map import open_weights
from restride.io.ranges import MappedFile, open_ranges
from restride.mapping.interfaces import Reader
from restride.mapping.windows import ArrayReader
from restride.reasons import Reason
from restride.tensors import dtypes
from restride.tensors.dtypes import Array, DType
from restride.tensors.spec import Shape
from restride.tensors.views import contiguous_strides

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
MEMBER_HEADER = struct.Struct("<4s22xHH")
"""A signature, and the lengths of the name and of the padding that stand before a member's bytes."""
# A pickle costs memory in proportion to its length, which compression would hide.
_FREE_BYTES, _MOST_RATIO = 1 << 20, 32
_STORED_DTYPES = {"Untyped": "uint8"} | {
    kind: name for table in (STORAGES, QUANTIZED_STORAGES) for name, kind in table.items()
}


@dataclass(frozen=True, slots=True)
class Storage:
    key: str
    dtype_name: str
    length: int
    offset: int = 0
    """Before torch 0.4, a storage could be a part of another."""

    @property
    def size_bytes(self) -> int:
        return self.length * dtypes.from_name(self.dtype_name).width_bytes


@dataclass(slots=True, eq=False)
class Saved:
    """A tensor. One that has no storage and no kind is a meta tensor."""

    dtype_name: str
    shape: Shape
    storage: Storage | None = None
    offset: int = 0
    strides: Shape = ()
    lazy: tuple[np.ufunc, ...] = ()
    """What must still be done to its stored values."""
    kind: str = ""
    """What it is, if not a dense tensor."""
    state: Any = None
    """The attributes of a subclass, or the scales of a quantized tensor."""

    @property
    def dtype(self) -> DType:
        return dtypes.from_name(self.dtype_name)

    @property
    def memory(self) -> object:
        """Equal for the tied tensors of one file."""
        place = self.storage.key if self.storage else id(self)
        return place, self.dtype_name, self.offset, self.shape, self.strides, self.lazy

    @property
    def fills_storage(self) -> bool:
        """Whether its storage holds just its elements, in C order."""
        is_plain = self.strides == contiguous_strides(self.shape, 1) and not (self.offset or self.lazy)
        return is_plain and self.storage is not None and self.storage.size_bytes == self.end_bytes

    @property
    def end_bytes(self) -> int:
        """How much of its storage it needs."""
        last = self.offset + sum(map(mul, self.shape, self.strides)) - sum(self.strides)
        return 0 if 0 in self.shape else (last + 1) * self.dtype.width_bytes


@contextmanager
def parsing() -> Iterator[None]:
    """A damaged pickle or archive fails in whatever way its reader happens to."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        # A KeyError's text is the pickle's own, and may be endless.
        is_plain = all(isinstance(argument, str | int | bytes) for argument in error.args)
        cause = sanitize(f"{type(error).__name__}: {error if is_plain else ''}")
        raise InputError(Reason.INVALID_FILE, f"the checkpoint is damaged or truncated ({cause}).") from None


def counts(values: Any) -> Shape:
    """A shape, strides or offsets, as a pickle gives them."""
    limits.RANK.check(len(values))
    for value in values:
        if type(value) is not int or not 0 <= value < 2**63:
            raise ValueError("a size or an offset is no count")
    return tuple(values)


def text(value: Any) -> str:
    if type(value) is not str:
        raise ValueError("a name is no text")
    limits.NAME_LENGTH.check(len(value))
    return value


def attribute(made: Opaque | Saved, name: str) -> Any:
    """Of an object that was not made. One with slots has a pair of dicts."""
    own, slots = (made.state, {}) if type(made.state) is dict else made.state
    return (slots if name in slots.keys() else own)[name]  # noqa: SIM118 (a list would be searched)


def dtype_name(named: Opaque) -> str:
    return named.name.removeprefix("torch.")


def _storage(identifier: Any) -> Storage | Opaque:
    if identifier[0] == "module":  # The old format keeps the source of a module's class.
        return Opaque(identifier[1].name)
    _, named, key, _, length, *view = identifier[:6]
    kind, offset = named.name.rpartition(".")[2].removesuffix("Storage"), view[0][1] if view and view[0] else 0
    key = str(counts([key])[0]) if type(key) is int else key  # LitGPT numbers its storages.
    return Storage(text(key), _STORED_DTYPES.get(kind, kind), *counts((length, offset)))


def _tensor(storage: Storage, offset: int, shape: Any, strides: Any, *rest: Any, dtype: Opaque | None = None) -> Saved:
    """`rest` is whether it has a gradient, its hooks, and its flags."""
    if len(shape) != len(strides):
        raise ValueError("a tensor needs a stride for each axis")
    flags = (rest[2] if len(rest) > 2 else None) or {}
    lazy = tuple(step for flag, step in (("conj", np.conjugate), ("neg", np.negative)) if flags.get(flag))
    name, [offset] = dtype_name(dtype) if dtype else storage.dtype_name, counts([storage.offset + offset])
    return Saved(name, counts(shape), storage, offset, counts(strides), lazy)


def _subclass(function: Opaque, subclass: Opaque, arguments: Any, state: Any) -> Saved | Opaque:
    made = called({} if MAKERS.get(function.name) is _subclass else MAKERS, function.name, arguments)
    if isinstance(made, Saved) and (made.kind or subclass.name in ("torch.Tensor", "torch.nn.parameter.Parameter")):
        return replace(made, state=state) if made.kind else made
    return Opaque(subclass.name, (made, state))


MAKERS: Makers = {
    "collections.Counter": lambda items: items,
    "torch.Size": lambda sizes: sizes,
    "torch._tensor._rebuild_from_type": _subclass,
    "torch._tensor._rebuild_from_type_v2": _subclass,
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": lambda *given: _tensor(*given[:6], *given[7:], dtype=given[6]),
    "torch._utils._rebuild_qtensor": lambda *given: replace(_tensor(*given[:4]), state=given[4]),
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda data, *_: data,
    "torch._utils._rebuild_device_tensor_from_numpy": lambda *_: Saved("uint8", (), kind="a pickled NumPy array"),
    "torch._utils._rebuild_meta_tensor_no_storage": lambda dtype, shape, *_: Saved(dtype_name(dtype), counts(shape)),
    "torch._utils._rebuild_sparse_tensor": lambda *_: Saved("uint8", (0, 0), kind="sparse"),
    "torch._utils._rebuild_nested_tensor": lambda *_: Saved("uint8", (), kind="nested"),
    "torch._utils._rebuild_wrapper_subclass": lambda subclass, dtype, shape, *_: Saved(
        dtype_name(dtype), counts(shape), kind=f"a {subclass.name.rpartition('.')[2]}"
    ),
}


def saved_object(file: IO[bytes]) -> Any:
    """What the next pickle holds, with a `Saved` for each tensor, and an `Opaque` for each object that needs code."""
    return unpickle(file, MAKERS, _storage)


class Archive:
    """A file in either format. Only the errors of opening and loading it name it."""

    def __init__(self, path: Path) -> None:
        self.file, self.members = open_ranges(path), dict[str, zipfile.ZipInfo]()
        self._starts: dict[str, int] = {}
        self._inflated = lru_cache(maxsize=1)(self.content)
        self._is_swapped = False

    def load(self) -> Any:
        """The object that was saved. The other methods need this one first."""
        with open_weights(self.file.path) as file, parsing():
            start = file.read(512)
            file.seek(0)
            if start[257:262] == b"ustar":
                raise needs_code(["torch's first format, a tar archive"])
            if not start.startswith(b"PK"):
                return self._load_legacy(file)
            with zipfile.ZipFile(file) as archive:
                self.members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
            if "constants.pkl" in self.members:
                raise needs_code(["TorchScript"])
            self._is_swapped = "byteorder" in self.members and self.record("byteorder") == b"big"
            pickled = self.members["data.pkl"]
            most_bytes = _FREE_BYTES + _MOST_RATIO * min(pickled.compress_size, self.file.size_bytes)
            limits.Limit("", most_bytes, "bytes in its pickle, once inflated").check(pickled.file_size)
            return saved_object(io.BytesIO(self.content("data.pkl").data))

    def _load_legacy(self, file: IO[bytes]) -> Any:
        if isinstance(first := unpickle(file, {}), Opaque):
            raise needs_code([first.name])
        if first != LEGACY_MAGIC:
            raise InputError(Reason.INVALID_FILE, "it is a pickle, but torch.save did not write it.")
        storages: dict[str, Storage] = {}

        def noted(identifier: Any) -> object:
            if isinstance(storage := _storage(identifier), Storage):
                storages[storage.key] = storage
            return storage

        _version, _system, root, keys = (unpickle(file, MAKERS, noted) for _ in range(4))
        end = file.tell()
        for storage in map(storages.pop, map(text, keys)):
            name = f"data/{storage.key}"
            self.members[name] = member = zipfile.ZipInfo(name)
            member.file_size, member.CRC = storage.size_bytes, 0
            self._starts[name], end = end + 8, end + 8 + member.file_size
        if end > self.file.size_bytes:
            raise ValueError(f"it has {self.file.size_bytes} bytes, but needs {end}")
        return root

    def record(self, name: str) -> bytes:
        """A member that holds text."""
        limits.HEADER_BYTES.check(self.members[name].file_size)
        return self.content(name).tobytes()

    def content(self, name: str) -> Array:
        member, start = self.members[name], self.start(name)
        with parsing():
            [data] = self.file.read([(start, start + member.compress_size)])
            if member.compress_type:
                data = np.frombuffer(zlib.decompressobj(-15).decompress(data.data, member.file_size or 1), np.uint8)
            # torch can be told to leave the checksums 0.
            if len(data) != member.file_size or member.CRC not in (0, zlib.crc32(data.data)):
                raise ValueError(f"{name} does not match its checksum")
        return data

    def start(self, name: str) -> int:
        """Where a member's bytes begin."""
        if name not in self._starts:
            member, size_bytes = self.members[name], self.file.size_bytes
            with parsing():
                begin, end = (min(max(0, member.header_offset + at), size_bytes) for at in (0, MEMBER_HEADER.size))
                signature, *lengths = MEMBER_HEADER.unpack(self.file.read([(begin, end)])[0].data)
                start = end + sum(lengths)
                is_cut = not member.compress_type and member.compress_size != member.file_size
                if signature != b"PK\3\4" or is_cut or start + member.compress_size > size_bytes:
                    raise ValueError(f"{name} is not where the archive's directory says")
            self._starts[name] = start
        return self._starts[name]

    def checked_member(self, tensor: Saved) -> str:
        """The name of the member that holds a tensor."""
        name = f"data/{tensor.storage and tensor.storage.key}"
        if tensor.end_bytes > (size_bytes := self.members[name].file_size if name in self.members else 0):
            message = f"it needs {tensor.end_bytes} bytes of its storage, but the checkpoint has {size_bytes}."
            raise InputError(Reason.INVALID_FILE, message)
        return name

    def reader(self, tensor: Saved) -> Reader:
        dtype, name = tensor.dtype, self.checked_member(tensor)
        if not math.prod(tensor.shape):
            return ArrayReader(np.empty(tensor.shape, dtype.carrier))
        file, start = self.file, self.start(name)
        if self.members[name].compress_type:
            file, start = MappedFile(file.path, self._inflated(name)), 0
        carrier = dtype.carrier.newbyteorder(">") if self._is_swapped else dtype.carrier
        return resolved(tensor, file.tensor(start + tensor.offset * dtype.width_bytes, carrier, *strided(tensor)))


def strided(tensor: Saved) -> tuple[Shape, Shape]:
    """Its shape and its strides. torch lets an axis of one element have any stride."""
    return tensor.shape, tuple(step if size > 1 else 0 for size, step in zip(tensor.shape, tensor.strides, strict=True))


def resolved(tensor: Saved, reader: Reader) -> Reader:
    """The values of a tensor that was lazily conjugated or negated, from those that are stored."""
    for step in tensor.lazy:
        with parsing():
            reader = ArrayReader(np.asarray(step(reader.read().view(tensor.dtype.numpy))))
    return reader
