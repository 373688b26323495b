"""Has the engine make some outputs of a tensor map, in one call that carries only the elements that they need."""

from collections.abc import Iterator, Sequence

import numpy as np

from restride.errors import Error
from restride.manifest.parts import PartWriter
from restride.mapping import windows
from restride.mapping.boxes import Boxes
from restride.mapping.conversion import Read
from restride.mapping.tensor_map import Output, Part, TensorMap
from restride.reasons import Reason
from restride.remote.protocol.operations import APPLY_MAP
from restride.remote.transport.interface import Session
from restride.tensors import views
from restride.tensors.dtypes import Array
from restride.v1.map_pb2 import ApplyMapRequest


def as_bytes(array: Array) -> Array:
    """A view of a C-contiguous array."""
    return array.reshape(-1).view(np.uint8)


def runs_of(tensor_map: TensorMap, output: Output, read: Read) -> list[Array] | None:
    """The output's bytes as views of its inputs, if they lie there in order, as after a rename or a plain join."""
    for source, boxes in output.parts:
        if isinstance(source, bytes) or tensor_map.inputs[source].spec.dtype is not output.spec.dtype:
            return None
        if not all(box.is_run for box in boxes):
            return None
    runs = {}
    for source, boxes in output.parts:
        data = read(tensor_map.storage(int(source)))
        if not isinstance(data, np.ndarray) or not data.flags.c_contiguous:
            return None
        flat = data.reshape(-1)
        runs.update({box.offset: flat[box.source_offset :][: box.elements].view(np.uint8) for box in boxes})
    return [runs[offset] for offset in sorted(runs)]


def apply_map(
    session: Session,
    tensor_map: TensorMap,
    outputs: Sequence[Output],
    read: Read,
    buffers: Sequence[Array] | None = None,
) -> Sequence[Array]:
    """The bytes of each output, in `buffers` if they are given."""
    if not outputs:
        return []
    request, arrays = ApplyMapRequest(overflow=tensor_map.overflow), list[Array]()
    writer = PartWriter(request.regions)
    for output in outputs:
        spec = output.spec.addressable()
        result = request.results.add(name=output.name, tensor={"dtype": spec.dtype.code, "shape": [spec.length]})
        for source, boxes in output.parts:
            if isinstance(source, bytes):
                writer.write([Part(source, boxes)], result.parts)
                continue
            for array, own_boxes in _needed(tensor_map, Part(source, boxes), read):
                writer.write([Part(len(arrays), own_boxes)], result.parts)
                arrays.append(array if session.transport.can_carry(array) else views.compacted(array))
                views.describe(arrays[-1], request.sources.add(), tensor_map.inputs[source].spec.addressable().dtype)
    try:
        return session.invoke(APPLY_MAP, request, arrays, buffers)[1]
    except Error as error:
        has_cast = any(tensor_map.inputs[i].spec.dtype is not each.spec.dtype for each in outputs for i in each.sources)
        if error.reason != Reason.SERVER_TOO_OLD or has_cast:
            raise
    # A server of version 0.1 plans such maps but cannot apply them. Copies alone need no engine.
    buffers = buffers or [np.empty(output.spec.size_bytes, np.uint8) for output in outputs]
    for output, buffer in zip(outputs, buffers, strict=True):
        _copy(tensor_map, output, read, buffer)
    return buffers


def _needed(tensor_map: TensorMap, part: Part, read: Read) -> Iterator[tuple[Array, Boxes]]:
    """The whole input if the part reads all of it, and else a view for each box. Each comes with its own boxes."""
    index = tensor_map.storage(int(part.source))
    data = read(index)
    if isinstance(data, np.ndarray) and sum(box.elements for box in part.boxes) == data.size:
        yield data, part.boxes
    else:
        yield from ((windows.read(data, window), (box,)) for window, box in windows.windows(data, part.boxes))


def _copy(tensor_map: TensorMap, output: Output, read: Read, buffer: Array) -> None:
    element = f"V{output.spec.addressable().dtype.width_bytes}"
    for source, boxes in output.parts:
        data = np.frombuffer(source, element) if isinstance(source, bytes) else read(tensor_map.storage(source))
        for window, target in windows.paired(data, boxes, buffer.view(element)):
            np.copyto(target, windows.read(data, window).view(element))
