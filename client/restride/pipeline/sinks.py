"""The sinks in memory: new arrays, the caller's own tensors, and the buckets of a pack."""

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from restride.arrays import gate, operands
from restride.arrays.distributed import is_dtensor, local_part
from restride.arrays.pytorch import StagedTensor, is_on_device, is_torch
from restride.arrays.trees import flattened, is_module
from restride.errors import Error, InputError, error_context, prefixed, sanitize
from restride.formats.source import Source, StoredTensor
from restride.io.aliases import FileMapping, aliases, is_mapped, written_files
from restride.io.watching import watched_files
from restride.mapping import windows
from restride.mapping.crops import Crop, cropped
from restride.mapping.interfaces import Conversion, Reader
from restride.mapping.tensor_map import Output, TensorMap
from restride.mapping.windows import ArrayReader
from restride.pipeline.run import Runner
from restride.pipeline.targets import TargetTensor, check_fits, with_wrapped_names
from restride.reasons import Reason
from restride.recipes.cropping import write_crop
from restride.tensors import dtypes, views
from restride.tensors.dtypes import Array, DType
from restride.tensors.overlaps import AddressedView, Extent, are_apart, nearness, overlapping_pair
from restride.tensors.tensor import quantization_message
from restride.tensors.ties import Ties, ties_of
from restride.v1.pack_pb2 import Manifest, ManifestEntry, PackOptions
from restride.v1.tensor_pb2 import Quantization, Tensor

Destination = Array | StagedTensor


class BytesSink(NamedTuple):
    """Has every output made in place: in its block of memory, from its offset on."""

    order: Sequence[int]
    blocks: Mapping[int, Array] | Sequence[Array]
    offsets_bytes: Mapping[int, int] | Sequence[int]

    def buffer(self, index: int, offset_bytes: int, size_bytes: int) -> Array:
        begin = self.offsets_bytes[index] + offset_bytes
        return self.blocks[index][begin : begin + size_bytes]

    def write(self, index: int, offset_bytes: int, data: Array) -> None:
        self.buffer(index, offset_bytes, len(data))[:] = data


class MemorySink:
    """Writes each output to all its destinations. A lone one in C order on the host is made in place."""

    def __init__(self, destinations: Mapping[int, Sequence[Destination]]) -> None:
        self.order, self._destinations = list(destinations), destinations

    def buffer(self, index: int, offset_bytes: int, size_bytes: int) -> Array | None:
        tensors = self._destinations[index]
        only = tensors[0]
        if len(tensors) > 1 or not (isinstance(only, np.ndarray) and only.flags.c_contiguous and only.dtype.isnative):
            return None
        return np.ndarray(size_bytes, np.uint8, only, offset_bytes)

    def read(self, index: int, offset_bytes: int, size_bytes: int) -> Array:
        """What an output's first destination holds now: the `buffer` if there is one, and else a copy."""
        if (own := self.buffer(index, offset_bytes, size_bytes)) is not None:
            return own
        tensor = self._destinations[index][0]
        begin, count = offset_bytes // tensor.itemsize, size_bytes // tensor.itemsize
        if isinstance(tensor, StagedTensor) or _has_windows(tensor):
            reader = tensor if isinstance(tensor, StagedTensor) else ArrayReader(tensor)
            return views.as_bytes(windows.read_run(reader, range(begin, begin + count), f"V{tensor.itemsize}"))
        return views.as_bytes(tensor.flat[begin : begin + count].astype(tensor.dtype.newbyteorder("=")))

    def write(self, index: int, offset_bytes: int, data: Array) -> None:
        for tensor in self._destinations[index]:
            begin, values = offset_bytes // tensor.itemsize, data.view(f"V{tensor.itemsize}")
            if isinstance(tensor, StagedTensor):
                for window, part in windows.scattered(tensor, begin, values):
                    tensor.write(window, part)
            elif _has_windows(tensor):
                for window, part in windows.scattered(ArrayReader(tensor), begin, values):
                    np.copyto(windows.view(tensor, *window), part.view(tensor.dtype))
            else:
                tensor.flat[begin : begin + len(values)] = data.view(tensor.dtype.newbyteorder("="))


def deliver(runner: Runner, conversion: Conversion, destinations: Mapping[int, Sequence[Destination]]) -> None:
    """Writes outputs, by index, into tensors of their dtypes and shapes. No destination may overlap an input."""
    outputs, ordered = list(conversion.tensor_map.outputs), dict(destinations)
    for index, tensors in destinations.items() if runner.engine else ():
        first = tensors[0]
        is_lone = len(tensors) == 1 and index not in conversion.encodings
        if is_lone and isinstance(first, np.ndarray) and not first.flags.c_contiguous and _has_windows(first):
            outputs[index], permuted = windows.in_memory_order(outputs[index], first)
            ordered[index] = [permuted]
    runner.fill(conversion._replace(tensor_map=conversion.tensor_map._replace(outputs=outputs)), MemorySink(ordered))


def new_arrays(runner: Runner, conversion: Conversion, indices: Iterable[int]) -> dict[int, Array]:
    """These outputs, in their dtypes' carriers. They share no memory with the inputs."""
    assert runner.engine is not None
    specs = {index: conversion.tensor_map.outputs[index].spec.addressable() for index in indices}
    memory = {index: runner.engine.allocate(spec.size_bytes) for index, spec in specs.items()}
    runner.fill(conversion, BytesSink(list(specs), memory, dict.fromkeys(specs, 0)))
    return {index: np.ndarray(spec.shape, spec.dtype.carrier, memory[index]) for index, spec in specs.items()}


def apart_from(
    destinations: Collection[Destination], sources: Sequence[Array], extents: Sequence[Extent] = ()
) -> list[Array]:
    """The sources, with a copy of each that a write might change. `extents` are the destinations', if known."""
    extents = extents or [_extent(destination) for destination in destinations]
    # Both sides must be mapped, and the shorter one settles that sooner.
    if all(any(map(is_mapped, side)) for side in sorted((destinations, sources), key=len)):
        extents = [*extents, *aliases(extents, written_files(extents))]
    is_near = nearness(extents)
    return [np.array(array) if is_near(_extent(array)) else array for array in sources]


class Into:
    """The caller's tensors, checked to be writable. `subject` is the keyword that they were given as."""

    def __init__(self, into: Any, subject: str = "into") -> None:
        self.tensors, self._subject = flattened(subject, into), subject
        self.given = into if is_module(into) else self.tensors
        self._crops: dict[str, Crop] = {}
        self.target: dict[str, TargetTensor] = {}
        self._untied: dict[str, Destination] = {}
        self._quantized: dict[str, Quantization] = {}
        firsts: dict[Hashable, str] = {}
        with error_context(subject):
            for name, value in self.tensors.items():
                destination, dtype, key = self._writable(name, value)
                if (first := firsts.setdefault(key, name)) == name:
                    self._untied[name] = destination
                shape = self._crops[name].whole_shape if name in self._crops else destination.shape
                self.target[name] = TargetTensor(shape, first, dtype)
            self._extents = sorted(map(_extent, self._untied.values()))
            if not are_apart(self._extents):
                _check_apart(self._untied)
            if is_module(into):
                _check_own(into, self.tensors)
                self.target = with_wrapped_names(self.target, into)
                self._crops = with_wrapped_names(self._crops, into)

    def _writable(self, name: str, value: Any) -> tuple[Destination, DType, Hashable]:
        """With its dtype and its tie key."""
        try:
            if type(value) is not np.ndarray and is_dtensor(value):
                local, crop = local_part(value)
                if crop.shape != crop.whole_shape:
                    self._crops[name] = crop
                return *self._writable("", local)[:2], gate.tie_key(value)
            if type(value) is not np.ndarray and is_on_device(value):
                staged = gate.stager("", value)()
                if staged.strides_elements:
                    views.check_no_overlap(staged.shape, staged.strides_elements, 1)
                return staged, dtypes.as_dtype(value.dtype), gate.tie_key(value)
            array, dtype, _, labels = operands.writable(value, "the destination")
            if labels and labels.quantization:
                self._quantized[name] = quantization_message(labels.quantization)
        except InputError as error:
            raise prefixed(name, error) from None
        return array, dtype, gate.tie_key(value, array)

    @property
    def dtypes(self) -> dict[str, DType]:
        return {name: tensor.dtype for name, tensor in self.target.items() if tensor.dtype}

    def describe(self, options: PackOptions) -> None:
        """Has floats cast to the dtypes of their destinations, and only this rank's part made of each DTensor."""
        options.dtypes.update({name: dtype.code for name, dtype in self.dtypes.items()})
        for name, crop in self._crops.items():
            write_crop(crop, options.crops[name])

    def check_fits(self, manifest: Manifest, title: str) -> None:
        check_fits(manifest, self.target, title, f"`{self._subject}`")
        self.check_scales((entry.name, entry) for entry in manifest.tensors)

    def check_scales(self, results: Iterable[tuple[str, ManifestEntry | Tensor]]) -> None:
        """Only a tensor's integers are written, so under another scale they would stand for other values."""
        for name, result in results if self._quantized else ():
            own = self._quantized.get(name)
            if own is not None and result.HasField("quantization") and own != result.quantization:
                raise InputError(
                    Reason.TARGET_MISMATCH,
                    f"{sanitize(name)} has another scale or zero point than its tensor in {self._subject}, and those "
                    f"cannot be written. Leave out {self._subject}, and use the new tensors.",
                )

    def rivals(self, tensor_map: TensorMap) -> list[tuple[int, int]]:
        """Pairs of outputs that go to one tensor but may differ, as when a file has both of a module's tied weights."""
        if len(self._untied) == len(self.target):
            return []
        outputs = tensor_map.outputs
        keys = (self.target[name].tie_key if name in self.target else index for index, (name, *_) in enumerate(outputs))
        return [
            (first, index)
            for index, first in enumerate(ties_of(keys))
            if first != index and tensor_map.tie_key(outputs[index]) != tensor_map.tie_key(outputs[first])
        ]

    def apart_from(self, sources: Sequence[Array]) -> list[Array]:
        return apart_from(self._untied.values(), sources, self._extents)

    @cached_property
    def _mappings(self) -> list[FileMapping]:
        is_view = (isinstance(own, np.ndarray) and own.base is not None for own in self._untied.values())
        return written_files(self._extents) if any(is_view) else []

    def guarded(self, source: Source, *, at_once: bool = True) -> Source:
        """The same model, with a copy of each tensor that lies where a destination does.

        The copy is made when the tensor is first opened, which must be before the first write: so by default, now.
        """
        if not source.given:
            return source
        is_near, snapshots = nearness([*self._extents, *aliases(self._extents, self._mappings)]), dict[str, Reader]()

        def opened(tensor: StoredTensor) -> Reader:
            key = tensor.tied_to or tensor.name
            reader = snapshots.get(key) or tensor.open()
            if isinstance(reader, ArrayReader) and is_near(_extent(reader.array)):
                reader = snapshots[key] = ArrayReader(np.array(reader.array))
            elif isinstance(reader, StagedTensor) and is_near(_extent(reader)):
                reader = snapshots[key] = reader.snapshot()
            return reader

        without_data = dict(source.without_data)
        for tensor in source.tensors if at_once else ():
            try:
                opened(tensor)
            except InputError as error:  # A job that needs it is refused before its first write.
                without_data.setdefault(tensor.name, error)
        tensors = [tensor._replace(open=partial(opened, tensor)) for tensor in source.tensors]
        return replace(source, tensors=tensors, without_data=without_data)

    def check_mappings(self) -> None:
        """Refuses destinations that map a file which is being read, or each other."""
        for path, status in watched_files().items():
            if any(mapping.is_of(status) for mapping in self._mappings):
                raise InputError(
                    Reason.OUTPUT_IS_SOURCE,
                    f"{self._subject} is a writable mapping of {sanitize(path)}, which is being read. Write into "
                    "other tensors, or load the source into memory first.",
                )
        others = list(aliases(self._extents, self._mappings))
        if others and any(map(nearness(self._extents), others)):
            raise InputError(
                Reason.DESTINATION_OVERLAPS,
                f"two tensors of {self._subject} map the same bytes of a file, so one would overwrite the other. Give "
                "each its own memory.",
            )

    def write(self, runner: Runner, conversion: Conversion, order: Iterable[int], ties: Ties | None = None) -> None:
        """Of the outputs that go to one tensor, it writes the first in `order`. Tied outputs are made only once."""
        destinations = self.destinations(conversion.tensor_map, order, ties)
        with self.writing():
            deliver(runner, conversion, destinations)

    def destinations(
        self, tensor_map: TensorMap, order: Iterable[int], ties: Ties | None = None
    ) -> dict[int, list[Destination]]:
        """The tensors that each untied output goes to. Each is there once."""
        outputs, ties = tensor_map.outputs, ties or tensor_map.ties()
        left, destinations = dict[Any, Destination](self._untied), dict[int, list[Destination]]()
        for index in order:
            own = self.target.get(outputs[index].name)
            if own and own.tie_key in left:
                destinations.setdefault(ties[index], []).append(left.pop(own.tie_key))
        return destinations

    def write_checked(self, runner: Runner, conversion: Conversion, ties: Ties | None = None) -> None:
        """As `write`, and rivals must be equal. `ties` are those of the outputs, if they are known already."""
        if self._crops:
            outputs = [self._cropped(output) for output in conversion.tensor_map.outputs]
            conversion, ties = conversion._replace(tensor_map=conversion.tensor_map._replace(outputs=outputs)), None
        tensor_map = conversion.tensor_map
        for pair in self.rivals(tensor_map):
            first, second = new_arrays(runner, conversion, pair).values()
            if not np.array_equal(views.as_bytes(first), views.as_bytes(second)):
                raise self.differ(*(tensor_map.outputs[index].name for index in pair))
        self.write(runner, conversion, range(len(tensor_map.outputs)), ties)

    def _cropped(self, output: Output) -> Output:
        """A map that runs backwards was planned without `describe`, so its outputs are still whole."""
        crop = self._crops.get(output.name)
        return cropped(output, crop) if crop and crop.whole_shape == output.spec.shape else output

    def differ(self, first: str, second: str) -> InputError:
        return InputError(
            Reason.REPLICAS_DIFFER,
            f"{sanitize(first)} and {sanitize(second)} are tied in {self._subject}, but their new values differ. Untie "
            "them, or drop one with a rule.",
        )

    @contextmanager
    def writing(self) -> Iterator[None]:
        """A failure inside the block says that the tensors are partly written."""
        note = f"The tensors of {self._subject} may now hold a mix of old and new values."
        for value in self.tensors.values():
            if type(value) is not np.ndarray:
                operands.mark_written(value)
        try:
            yield
        except Error as error:
            raise type(error)(error.reason, f"{error.message} {note}", error.status) from None
        except BaseException as failure:
            failure.add_note(note)
            raise


def _has_windows(array: Array) -> bool:
    """A field of an array of records may not, nor may an array in the other byte order."""
    return array.dtype.isnative and views.has_whole_strides(array)


def _check_own(module: Any, tensors: Mapping[str, Any]) -> None:
    """A hook can make a state_dict of copies, and writing to those would change nothing."""
    own = [*module.parameters(), *module.buffers()]
    storages = {gate.storage_key(tensor) for tensor in own if not tensor.is_sparse}
    for name, tensor in tensors.items():
        if not is_torch(tensor) or gate.storage_key(tensor) not in storages:
            raise InputError(
                Reason.OUT_NOT_WRITABLE,
                f"{sanitize(name)}: the module's state_dict() gives a copy of it. Convert without into, and call "
                "load_state_dict.",
            )


def _check_apart(destinations: Mapping[str, Destination]) -> None:
    if pair := overlapping_pair(_addressed(name, tensor) for name, tensor in destinations.items() if all(tensor.shape)):
        raise InputError(
            Reason.DESTINATION_OVERLAPS,
            f"{' and '.join(map(sanitize, sorted(pair)))} share memory, but are not the same view of it, so one would "
            "overwrite the other. Give each its own memory, or leave one out and drop it with a rule.",
        )


def _extent(tensor: Destination) -> Extent:
    if isinstance(tensor, np.ndarray) and tensor.flags.c_contiguous:
        return "cpu", (address := gate.address(tensor)), address + tensor.nbytes
    return _addressed("", tensor).extent if all(tensor.shape) else ("cpu", 0, 0)


def _addressed(name: str, tensor: Destination) -> AddressedView:
    if isinstance(tensor, StagedTensor):
        return tensor.addressed(name)
    return AddressedView(name, "cpu", gate.address(tensor), tensor.shape, tensor.strides, tensor.itemsize)
