"""Writes what `torch.save` writes for a state dict, without torch, and one slab at a time.

The file is an uncompressed zip archive. `data.pkl` is a pickle of the dict, in which each tensor is a call that views a
storage, and `data/KEY` holds that storage's bytes. Each starts on a multiple of 64 bytes, so that torch can map it.
One more member, which torch ignores, holds the manifest.
"""

import pickle
import struct
import zipfile
from contextlib import closing
from typing import IO, BinaryIO

from restride import limits
from restride.errors import InputError, error_context
from restride.manifest.entries import stored_ties
from restride.manifest.text import seal, to_compressed_text
from restride.mapping.interfaces import Fill
from restride.reasons import Reason
from restride.tensors import dtypes
from restride.tensors.dtypes import Array
from restride.tensors.quantization import whole_axis
from restride.tensors.spec import TensorSpec, checked_spec, spec_of
from restride.tensors.ties import untied
from restride.tensors.views import contiguous_strides
from restride.v1.pack_pb2 import Manifest, ManifestEntry

MANIFEST_MEMBER = "archive/restride.json"
_ALIGNMENT_BYTES = 64
# A member's header has 30 bytes, its name, 20 for sizes of 64 bits, and 4 that open the field which pads it.
_HEADER_BYTES = 30 + 20 + 4
STORAGES = {
    "bool": "Bool",
    "uint8": "Byte",
    "int8": "Char",
    "int16": "Short",
    "int32": "Int",
    "int64": "Long",
    "float16": "Half",
    "bfloat16": "BFloat16",
    "float32": "Float",
    "float64": "Double",
    "complex64": "ComplexFloat",
    "complex128": "ComplexDouble",
}
QUANTIZED_STORAGES = {"int8": "QInt8", "uint8": "QUInt8", "int32": "QInt32"}
_UNTYPED = {
    *("uint16", "uint32", "uint64", "complex32", dtypes.FLOAT4_PAIR.name),
    *(f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")),
}
"""torch's newer dtypes, which have no class of storage."""
_PACKED_FLOAT4 = dtypes.packed(dtypes.from_name("float4_e2m1fn"), 4)


def write_archive(file: BinaryIO, manifest: Manifest, fill: Fill) -> None:
    records = {"data.pkl": pickled_state_dict(manifest), "byteorder": b"little", "version": b"3\n"}
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in records.items():
            with _new_member(archive, file, name) as member:
                member.write(content)
        storages = {index: manifest.tensors[index].size_bytes for index in untied(stored_ties(manifest))}
        for index, size_bytes in storages.items():
            if not size_bytes:
                _new_member(archive, file, f"data/{index}").close()
        with closing(_StorageSink(archive, file, storages)) as sink:
            fill(sink)
        for entry in manifest.tensors:  # A fetched form has them. Here the archive's own checksums do that job.
            entry.digest = ""
        text = seal(manifest).encode()
        is_short = len(text) <= limits.HEADER_BYTES.most
        archive.writestr(zipfile.ZipInfo(MANIFEST_MEMBER), text if is_short else to_compressed_text(manifest))


def pickled_state_dict(manifest: Manifest) -> bytes:
    """Tied tensors view one storage, whose key is the index of the first."""
    items = []
    for entry, tied_to in zip(manifest.tensors, stored_ties(manifest), strict=True):
        with error_context(entry.name):
            items += [_plain(entry.name), _tensor(entry, str(tied_to))]
    return b"".join([pickle.PROTO, b"\2", pickle.EMPTY_DICT, pickle.MARK, *items, pickle.SETITEMS, pickle.STOP])


class _StorageSink:
    """An archive takes one member at a time, so a weight's scales wait until its codes are whole."""

    def __init__(self, archive: zipfile.ZipFile, file: BinaryIO, sizes_bytes: dict[int, int]) -> None:
        self._archive, self._file, self._sizes_bytes, self.order = archive, file, sizes_bytes, list(sizes_bytes)
        self._member: IO[bytes] | None = None
        self._waiting: dict[int, list[Array]] = {}
        self._left_bytes = 0

    def buffer(self, index: int, offset_bytes: int, size_bytes: int) -> None:
        return None

    def write(self, index: int, offset_bytes: int, data: Array) -> None:
        self._waiting.setdefault(index, []).append(data)
        while self._waiting and (chunks := self._waiting[first := next(iter(self._waiting))]):
            if self._member is None or not self._left_bytes:
                self.close()
                self._member = _new_member(self._archive, self._file, f"data/{first}")
                self._left_bytes = self._sizes_bytes[first]
            self._left_bytes -= self._member.write(chunks.pop(0).data)
            if not self._left_bytes:
                del self._waiting[first]

    def close(self) -> None:
        if self._member:
            self._member.close()


def _new_member(archive: zipfile.ZipFile, file: BinaryIO, name: str) -> IO[bytes]:
    info = zipfile.ZipInfo(f"archive/{name}")
    padding_bytes = -(file.tell() + _HEADER_BYTES + len(info.filename)) % _ALIGNMENT_BYTES
    info.extra = struct.pack("<2sH", b"FB", padding_bytes) + bytes(padding_bytes)
    return archive.open(info, "w", force_zip64=True)


def _tensor(entry: ManifestEntry, key: str) -> bytes:
    spec = _as_torch_holds_it(spec_of(entry))
    name, strides = spec.dtype.name, contiguous_strides([size or 1 for size in spec.shape], 1)
    view = [_plain(0), _plain(spec.shape), _plain(strides)]
    no_gradient = [_plain(False), _call("collections", "OrderedDict")]
    if entry.HasField("quantization"):
        if name not in QUANTIZED_STORAGES:
            raise _cannot_hold(f"torch has no quantized tensors of {name}")
        storage = _storage("torch", f"{QUANTIZED_STORAGES[name]}Storage", key, spec.length)
        return _call("torch._utils", "_rebuild_qtensor", storage, *view, _quantizer(entry), *no_gradient)
    if name in STORAGES:
        storage = _storage("torch", f"{STORAGES[name]}Storage", key, spec.length)
        return _call("torch._utils", "_rebuild_tensor_v2", storage, *view, *no_gradient)
    if name not in _UNTYPED:
        raise _cannot_hold(f"torch has no dtype {name}")
    storage = _storage("torch.storage", "UntypedStorage", key, spec.size_bytes)
    return _call("torch._utils", "_rebuild_tensor_v3", storage, *view, *no_gradient, _global("torch", name))


def _as_torch_holds_it(spec: TensorSpec) -> TensorSpec:
    """torch counts pairs of float4, where safetensors and ONNX count the values."""
    if spec.dtype is _PACKED_FLOAT4 and spec.shape and spec.shape[-1] % 2 == 0:
        return checked_spec(dtypes.FLOAT4_PAIR, (*spec.shape[:-1], spec.shape[-1] // 2))
    return spec


def _quantizer(entry: ManifestEntry) -> bytes:
    quantization = entry.quantization
    scales, zero_points = quantization.scale[:], quantization.zero_point[:] or [0]
    if not (quantization.axis or quantization.HasField("axis_index")):
        return _tuple(_global("torch", "per_tensor_affine"), _plain(scales[0]), _plain(zero_points[0]))
    axis = whole_axis(quantization.axis, entry.layout) if quantization.axis else quantization.axis_index
    if axis is None:
        raise _cannot_hold(f"torch cannot state scales along {quantization.axis} of {entry.layout}")
    vectors = (_plain(vector if len(vector) > 1 else vector * entry.shape[axis]) for vector in (scales, zero_points))
    return _tuple(_global("torch", "per_channel_affine"), *vectors, _plain(axis % len(entry.shape)))


def _cannot_hold(cause: str) -> InputError:
    return InputError(Reason.UNSUPPORTED_DTYPE, f"{cause}, so a PyTorch file cannot hold it. Write safetensors.")


def _storage(module: str, kind: str, key: str, length: int) -> bytes:
    fields = _plain("storage"), _global(module, kind), _plain(key), _plain("cpu"), _plain(length)
    return _tuple(*fields) + pickle.BINPERSID


def _call(module: str, name: str, *arguments: bytes) -> bytes:
    return _global(module, name) + _tuple(*arguments) + pickle.REDUCE


def _global(module: str, name: str) -> bytes:
    """The standard pickler would import it to check that it exists."""
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(*items: bytes) -> bytes:
    return b"".join([pickle.MARK, *items, pickle.TUPLE])


def _plain(value: object) -> bytes:
    """The opcodes of numbers and text, without those that open and end a pickle."""
    return pickle.dumps(value, 2)[2:-1]
