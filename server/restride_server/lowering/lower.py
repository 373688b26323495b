"""Turns the outputs of a tensor map into strided copies."""

from collections.abc import Callable, Iterator

from restride.mapping.boxes import Boxes
from restride.mapping.tensor_map import Output, TensorMap
from restride.mapping.windows import from_memory
from restride_server.kernel import Cast, Constant, Copy, View
from restride_server.lowering.strided import StridedView


def lower(
    tensor_map: TensorMap, output: Output, source_of: Callable[[int], StridedView], destination: StridedView
) -> Iterator[Copy]:
    """The copies that fill one output. `source_of` says where an untied input lies."""
    dtype = output.spec.dtype
    for source, boxes in output.parts:
        cast = None
        if isinstance(source, bytes):
            width_bytes, view = dtype.width_bytes, View(Constant(source), 0, ())
        else:
            strided = source_of(tensor_map.untied(source))
            width_bytes, view, boxes = strided.width_bytes, strided.view, _in_memory(strided, boxes)
            spec = tensor_map.inputs[source].spec
            if spec.dtype is not dtype:
                cast = Cast(spec.dtype.name, dtype.name, tensor_map.overflow, subject=output.name)
        for box in _in_memory(destination, tuple(box.inverse() for box in boxes)):
            yield Copy(
                width_bytes,
                box.shape,
                _scaled(view, box.offset, box.strides, width_bytes),
                _scaled(destination.view, box.source_offset, box.source_strides, destination.width_bytes),
                cast,
            )


def _in_memory(strided: StridedView, boxes: Boxes) -> Boxes:
    return from_memory(strided.shape, [stride // strided.width_bytes for stride in strided.view.strides_bytes], boxes)


def _scaled(view: View, offset: int, strides: tuple[int, ...], width_bytes: int) -> View:
    return View(view.buffer, view.offset_bytes + offset * width_bytes, tuple([each * width_bytes for each in strides]))
