"""Parses a protobuf file without reading the weights in it.

A walk over the wire format copies the message, and leaves out the bulk fields of its large tensors. The protobuf
library parses that slim copy. Each such tensor gets a key, in its field `lifted`, to where its values lie in the file.
"""

import functools
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError

from restride import limits
from restride.errors import InputError
from restride.reasons import Reason
from restride.tensors.dtypes import Array
from restride.varint import read_varint, varint

_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_WIDTHS = {_FIXED64: 8, _FIXED32: 4}
_FIXED_TYPES = {FieldDescriptor.TYPE_FLOAT: 4, FieldDescriptor.TYPE_FIXED32: 4, FieldDescriptor.TYPE_FIXED64: 8}
_LIFTED_FIELD = 2000
_COPIED_BYTES = 2048
"""A message up to this size is copied unseen."""
_SCAN_BYTES = 1 << 20


class Schema(NamedTuple):
    """What the walk must know of a format. The first three are message classes."""

    root: Any
    graph: Any
    tensor: Any
    bulk_fields: Collection[str]


class Run(NamedTuple):
    """Neighbouring elements of one field, as they lie in the file."""

    encoded: Array
    """With their tags."""
    elements: int
    view: Array | None
    """None for varints, which have to be decoded."""

    def payload(self) -> Array:
        """The bytes of a string."""
        return self.encoded[len(self.encoded) - self.elements :]


@dataclass(frozen=True, slots=True)
class Parsed:
    root: Any
    lifted: Mapping[int, Mapping[str, list[Run]]] = field(default_factory=dict)

    def runs(self, tensor: Any, name: str) -> list[Run]:
        """What was left in the file of a tensor's field."""
        return self.lifted.get(tensor.lifted, {}).get(name, [])

    def count(self, tensor: Any, name: str) -> int:
        """The length of a repeated field of numbers."""
        return sum(run.elements for run in self.runs(tensor, name)) or len(getattr(tensor, name))

    def numbers(self, tensor: Any, name: str, dtype: Any) -> Array:
        """A repeated field of numbers, as `dtype`, which has the field's width. A view where the file allows it."""
        parts = [
            _decode(type(tensor).FromString(run.encoded.tobytes()), name, dtype) if run.view is None else run.view
            for run in self.runs(tensor, name)
        ] or [_decode(tensor, name, dtype)]
        numbers: Array = (parts[0] if len(parts) == 1 else np.concatenate(parts)).view(dtype)
        return numbers


def _decode(message: Any, name: str, dtype: Any) -> Array:
    numbers = getattr(message, name)
    return np.fromiter(numbers, dtype, len(numbers))


def parse(data: Array, schema: Schema) -> Parsed:
    """Raises DecodeError where `data` is no such message, and InputError where it is cut short or past a limit."""
    walk = _Walk(data, schema, _COPIED_BYTES)
    slim = walk.message(0, len(data), schema.root.DESCRIPTOR, 0)
    try:
        return Parsed(schema.root.FromString(slim), walk.lifted)
    except DecodeError:
        # The library gives no cause. A walk into every message finds out whether it is the depth.
        _Walk(data, schema, 0).message(0, len(data), schema.root.DESCRIPTOR, 0)
        raise


@functools.cache
def _fields(descriptor: Any) -> dict[int, Any]:
    return {field.number: field for field in descriptor.fields}


class _Walk:
    def __init__(self, data: Array, schema: Schema, copied_bytes: int) -> None:
        self.lifted: dict[int, dict[str, list[Run]]] = {}
        self._array = data
        self._bytes = data.data
        self._schema = schema
        self._copied_bytes = copied_bytes

    def message(self, begin: int, end: int, descriptor: Any, depth: int) -> bytes:
        """The slim copy of the message between two offsets."""
        if descriptor is self._schema.graph.DESCRIPTOR:
            limits.GRAPH_DEPTH.check(depth)
            depth += 1
        fields = _fields(descriptor)
        bulk = self._schema.bulk_fields if descriptor is self._schema.tensor.DESCRIPTOR else ()
        counts: Counter[int] = Counter()
        runs: dict[str, list[Run]] = {}
        slim = bytearray()
        at = begin
        while at < end:
            start = at
            number, kind, payload, at = self._field(at, end)
            known = fields.get(number)
            counted = 0 if known is None else number
            counts[counted] += 1
            if counts[counted] > limits.GRAPH_NODES.most:
                raise InputError(
                    Reason.LIMIT_EXCEEDED,
                    f"found more than {limits.GRAPH_NODES.most} nodes or other entries in a graph.",
                )
            if known is None:
                continue
            if known.name in bulk:
                run = self._packed(known, start, payload, at) if kind == _SIZED else self._tagged(known, start, end)
                runs.setdefault(known.name, []).append(run)
                at = start + len(run.encoded)
            elif kind == _SIZED and at - payload > self._copied_bytes and known.message_type is not None:
                inner = self.message(payload, at, known.message_type, depth)
                slim += varint(number << 3 | _SIZED) + varint(len(inner)) + inner
            else:
                slim += self._bytes[start:at]
        if runs:
            self.lifted[begin] = runs
            slim += varint(_LIFTED_FIELD << 3 | _VARINT) + varint(begin)
        return bytes(slim)

    def _field(self, at: int, end: int) -> tuple[int, int, int, int]:
        """A field's number and wire type, and where its payload begins and ends."""
        tag, payload = self._number(at, end)
        kind = tag & 7
        if tag < 8 or kind not in (_VARINT, _SIZED, _FIXED32, _FIXED64):
            raise DecodeError
        if kind == _VARINT:
            _, stop = self._number(payload, end)
        elif kind == _SIZED:
            size, payload = self._number(payload, end)
            stop = payload + size
        else:
            stop = payload + _WIDTHS[kind]
        if stop > end:
            raise self._overrun(stop, end)
        return tag >> 3, kind, payload, stop

    def _number(self, at: int, end: int) -> tuple[int, int]:
        try:
            number, stop = read_varint(self._bytes, at)
        except IndexError:
            raise self._overrun(end + 1, end) from None
        except ValueError:
            raise DecodeError from None
        if stop > end:
            raise self._overrun(stop, end)
        return number, stop

    def _overrun(self, stop: int, end: int) -> Exception:
        if end < len(self._bytes) or stop > limits.BUFFER_BYTES.most:
            return DecodeError()
        return InputError(
            Reason.TRUNCATED_FILE,
            f"the file has {end} bytes, but what it begins needs at least {stop}. It is cut short, or is no model.",
        )

    def _packed(self, known: Any, start: int, payload: int, stop: int) -> Run:
        """A string, or numbers under one tag."""
        encoded, values = self._array[start:stop], self._array[payload:stop]
        if known.type == FieldDescriptor.TYPE_BYTES:
            return Run(encoded, len(values), values)
        if width := _FIXED_TYPES.get(known.type):
            if len(values) % width:
                raise DecodeError
            return Run(encoded, len(values) // width, values.view(f"<u{width}"))
        if len(values) and values[-1] > 127:
            raise DecodeError
        chunks = (values[at : at + _SCAN_BYTES] for at in range(0, len(values), _SCAN_BYTES))
        return Run(encoded, sum(int(np.count_nonzero(chunk < 128)) for chunk in chunks), None)

    def _tagged(self, known: Any, start: int, end: int) -> Run:
        """Numbers with a tag each, as Caffe2 writes millions of them. Every bulk field's tag is one byte."""
        tag, width = self._bytes[start], _FIXED_TYPES.get(known.type)
        if tag >> 3 != known.number or known.type == FieldDescriptor.TYPE_BYTES or _WIDTHS.get(tag & 7) != width:
            raise DecodeError
        at, elements, window = start, 0, 256
        while True:
            chunk = self._array[at : min(at + window, end)]
            if width:
                tags = chunk[: len(chunk) - width : width + 1] if len(chunk) > width else chunk[:0]
            else:
                stops = np.flatnonzero(chunk < 128)[1::2] + 1
                tags = chunk[np.concatenate(([0], stops))[:-1]]
            others = np.flatnonzero(tags != tag)
            found = int(others[0]) if len(others) else len(tags)
            if not found:
                break
            at += found * (width + 1) if width else int(stops[found - 1])
            elements += found
            window = min(window * 16, _SCAN_BYTES)
        encoded = self._array[start:at]
        view = np.ndarray((elements,), f"<u{width}", encoded, 1, (width + 1,)) if width else None
        return Run(encoded, elements, view)
