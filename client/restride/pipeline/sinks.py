"""Puts the outputs of a conversion into memory: into new tensors, or into the caller's own."""

from bisect import bisect_left
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import numpy as np

from restride.api.pack import with_quantization
from restride.arrays import operands
from restride.arrays.frameworks import to_framework
from restride.arrays.modules import is_module
from restride.arrays.pytorch import is_torch
from restride.arrays.staging import StagedTensor, is_on_device
from restride.arrays.trees import flattened
from restride.errors import Error, InputError, error_context, prefixed, sanitize
from restride.manifest.maps import storage_of
from restride.mapping.conversion import Conversion
from restride.mapping.windows import Data
from restride.pipeline.evidence import remember
from restride.pipeline.memory import memory_source
from restride.pipeline.run import deliver
from restride.pipeline.sources import made_by
from restride.pipeline.targets import target_of
from restride.reasons import Reason
from restride.remote.transport.interface import Session
from restride.tensors import views
from restride.tensors.dtypes import Array
from restride.tensors.overlaps import AddressedView, overlapping_pair
from restride.v1.pack_pb2 import Manifest, PackOptions


def collect(
    session: Session, conversion: Conversion, manifest: Manifest, framework: str, device: Any = None
) -> dict[str, Any]:
    """New tensors, which share no memory with the source. Those that the manifest ties come back tied."""
    outputs, firsts = conversion.tensor_map.outputs, dict[Hashable, int]()
    owners = [firsts.setdefault(storage_of(entry), index) for index, entry in enumerate(manifest.tensors)]
    arrays, tensors = {}, {}
    for index in firsts.values():
        spec = outputs[index].spec.addressable()
        arrays[index] = np.ndarray(spec.shape, spec.dtype.carrier, session.transport.allocate(spec.size_bytes))
    deliver(session, conversion, arrays)
    for index in firsts.values():
        with error_context(outputs[index].name):
            tensors[index] = to_framework(arrays.pop(index), outputs[index].spec.addressable().dtype, framework, device)
    results = {
        entry.name: with_quantization(tensors[owner], entry)
        for entry, owner in zip(manifest.tensors, owners, strict=True)
    }
    remember(results, manifest)
    return results


class Into:
    """The caller's tensors, checked to be writable."""

    def __init__(self, into: Any) -> None:
        self.given, self.tensors = into, flattened("into", into)
        with error_context("into"):
            source = memory_source(self.tensors)
            self.target = target_of(source, with_dtypes=True)
            self._quantized = {each.name: each.quantization for each in source.tensors if each.quantization is not None}
            self.data = {name: _writable(name, value) for name, value in self.tensors.items()}
            untied = (name for name, each in self.target.items() if each.storage == name)
            self._views = [view for name in untied if (view := _addressed(name, self.data[name]))]
            _check_apart(self._views)
            if is_module(into):
                _check_own(into, self.tensors)

    def describe(self, options: PackOptions) -> None:
        options.dtypes.update({name: each.dtype.code for name, each in self.target.items() if each.dtype})

    def check_quantization(self, manifest: Manifest) -> None:
        """Only a tensor's integers are written, so under another scale they would stand for other values."""
        for entry in manifest.tensors if self._quantized else ():
            own = self._quantized.get(entry.name)
            if own is not None and entry.HasField("quantization") and own != entry.quantization:
                raise InputError(
                    Reason.TARGET_MISMATCH,
                    f"{sanitize(entry.name)} has another scale or zero point than its tensor in into, and those cannot "
                    "be written. Leave out into, and use the new tensors.",
                )

    def write(self, session: Session, conversion: Conversion, *, may_alias: bool = False) -> None:
        """Writes outputs that fit `target`. With `may_alias`, some input may lie in the memory that is written."""
        tensor_map = conversion.tensor_map
        firsts: dict[Hashable, int] = {}
        rivals = []
        for index, output in enumerate(tensor_map.outputs):
            first = firsts.setdefault(self.target[output.name].storage, index)
            if first != index and tensor_map.content(output) != tensor_map.content(tensor_map.outputs[first]):
                rivals.append((tensor_map.outputs[first].name, index))
        if may_alias:
            conversion = self._with_snapshots(conversion)
        with self.writing():
            deliver(
                session, conversion, {index: self.data[tensor_map.outputs[index].name] for index in firsts.values()}
            )
            for name, index in rivals:
                self._check_equal(session, conversion, name, index)

    def results(self, manifest: Manifest) -> dict[str, Any]:
        """The tensors, once they hold what the manifest describes."""
        remember({entry.name: self.tensors[entry.name] for entry in manifest.tensors}, manifest)
        return self.tensors

    @contextmanager
    def writing(self) -> Iterator[None]:
        """A failure inside the block says that the tensors are partly written."""
        note = "The tensors of into may now hold a mix of old and new values."
        for value in self.tensors.values():
            operands.mark_written(value)
        try:
            yield
        except Error as error:
            raise type(error)(error.reason, f"{error.message} {note}", error.status) from None
        except BaseException as failure:
            failure.add_note(note)
            raise

    def _with_snapshots(self, conversion: Conversion) -> Conversion:
        """Copies each input that would be overwritten while it is still needed."""
        extents = sorted(view.extent for view in self._views)
        reaches = list(accumulate(((device, end) for device, _, end in extents), max))
        tensor_map, snapshots = conversion.tensor_map, dict[int, Data]()
        for index in {tensor_map.storage(source) for output in tensor_map.outputs for source in output.sources}:
            data = conversion.read(index)
            if view := _addressed("", data):
                device, begin, end = view.extent
                if (before := bisect_left(extents, (device, end))) and reaches[before - 1] > (device, begin):
                    snapshots[index] = data.snapshot() if isinstance(data, StagedTensor) else np.array(data)
        return Conversion(tensor_map, lambda index: snapshots[index] if index in snapshots else conversion.read(index))

    def _check_equal(self, session: Session, conversion: Conversion, name: str, index: int) -> None:
        """Two results go to one tensor, as when a file has both of a module's tied weights."""
        written, output = self.data[name], conversion.tensor_map.outputs[index]
        values = made_by(session, conversion, index)()
        if values.tobytes() != (written.whole() if isinstance(written, StagedTensor) else written).tobytes():
            raise InputError(
                Reason.REPLICAS_DIFFER,
                f"{sanitize(name)} and {sanitize(output.name)} are tied in into, but their new values differ. Untie "
                "them, or drop one with a rule.",
            )


def _writable(name: str, value: Any) -> Array | StagedTensor:
    if is_on_device(value):
        staged = StagedTensor(name, value)
        with error_context(name):
            views.check_no_overlap(staged.shape, staged.strides_elements, 1)
        return staged
    try:
        array = operands.writable(value, "it").array
        if not (array.dtype.isnative and views.has_whole_strides(array)):
            raise InputError(
                Reason.OUT_NOT_WRITABLE, "it needs the machine's byte order, and strides of whole elements."
            )
    except InputError as error:
        raise prefixed(name, error) from None
    return array


def _check_own(module: Any, tensors: Mapping[str, Any]) -> None:
    """A hook can make a state_dict of copies, and writing to those would change nothing."""
    own = [*module.parameters(), *module.buffers()]
    storages = {each.untyped_storage()._cdata for each in own if not each.is_sparse}
    for name, tensor in tensors.items():
        if not is_torch(tensor) or tensor.untyped_storage()._cdata not in storages:
            raise InputError(
                Reason.OUT_NOT_WRITABLE,
                f"{sanitize(name)}: the module's state_dict() gives a copy of it. Convert without into, and call "
                "load_state_dict.",
            )


def _check_apart(destinations: Iterable[AddressedView]) -> None:
    if pair := overlapping_pair(destinations):
        raise InputError(
            Reason.DESTINATION_OVERLAPS,
            f"{' and '.join(map(sanitize, sorted(pair)))} share memory, but are not the same view of it, so one would "
            "overwrite the other. Give each its own memory, or leave one out and drop it with a rule.",
        )


def _addressed(name: str, data: Data) -> AddressedView | None:
    if 0 in data.shape:
        return None
    if not isinstance(data, np.ndarray):
        return data.addressed(name) if isinstance(data, StagedTensor) else None
    return AddressedView(name, "cpu", data.ctypes.data, data.shape, data.strides, data.itemsize)
