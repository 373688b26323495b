"""The handlers of ConvertLayout and Relayout."""

from collections.abc import Iterable

from restride.errors import InputError, error_context, sanitize
from restride.mapping import tensor_map
from restride.reasons import Reason
from restride.recipes.arranging import arrange, stated_sizes
from restride.recipes.steps import Steps
from restride.tensors import layout
from restride.tensors.device import DeviceType, checked, from_message
from restride.tensors.dtypes import DType
from restride.tensors.layout import check_axes
from restride.tensors.spec import TensorSpec, spec_of
from restride.v1.device_pb2 import Device
from restride.v1.layout_pb2 import ConvertLayoutRequest, ConvertLayoutResponse, RelayoutRequest, RelayoutResponse
from restride.v1.tensor_pb2 import NamedTensor, Tensor
from restride_server.kernel import Copy, Input, Output
from restride_server.lowering.casts import plan_with_cast, target_dtype
from restride_server.lowering.relayout import (
    StridedView,
    contiguous,
    destination_view,
    lower,
    plan_relayout,
    source_view,
)
from restride_server.service.job import Job, copy_job


def convert_layout(request: ConvertLayoutRequest) -> Job[ConvertLayoutResponse]:
    tensor = request.tensor
    _check_devices(tensor, request.target_device, request.destination.device)
    spec, own, target = spec_of(tensor), layout.parse(tensor.layout), layout.parse(request.target_layout)
    steps = Steps(own, target)
    if set(own.letters) != set(target.letters):
        check_axes(own, target, spec.shape, stated_sizes(tensor, steps))
    # Even between equal layouts, `sizes` marks padding, which a cast must leave at zero.
    rewrites_padding = request.HasField("cast") and bool(tensor.sizes)
    [converted], [explanation], *_ = arrange(steps, [[NamedTensor(tensor=tensor)]], rewrites_padding=rewrites_padding)
    if explanation.change is None and not request.HasField("cast"):
        raise InputError(
            Reason.SAME_LAYOUT,
            f"{sanitize(tensor.layout)} and {sanitize(request.target_layout)} are one layout. To copy, use relayout.",
        )
    source = source_view(tensor, spec, Input(0))
    dtype = target_dtype(request.cast, tensor, spec)
    converted = _as_dtype(converted, dtype)
    after, change = converted.spec, explanation.change
    if request.HasField("destination") and (wanted := _destination(request.destination, after)).shape != after.shape:
        raise InputError(
            Reason.SHAPE_MISMATCH, f"the destination has shape {wanted.shape}, but the result {after.shape}."
        )
    destination, result = _result(request, after)
    result.layout = request.target_layout
    if change:
        result.sizes.update(change.target_sizes)
    if explanation.quantization:
        result.quantization.CopyFrom(explanation.quantization)
    if request.HasField("target_device") or tensor.HasField("device"):
        result.device.CopyFrom(request.target_device if request.HasField("target_device") else tensor.device)

    def copies(view: StridedView) -> Iterable[Copy]:
        return lower(
            tensor_map.TensorMap([tensor_map.Input("", spec)], [converted]), converted, lambda _: view, destination
        )

    plan = plan_with_cast(request.cast, tensor, dtype, source, change.sizes if change else None, copies)
    return copy_job(
        ConvertLayoutResponse(tensor=result), [result.size_bytes], plan, gaps=result.size_bytes > after.size_bytes
    )


def relayout(request: RelayoutRequest) -> Job[RelayoutResponse]:
    tensor = request.source
    _check_devices(tensor, request.destination.device)
    before = arrange(Steps(), [[NamedTensor(tensor=tensor)]]).outputs[0].spec
    source = source_view(tensor, before, Input(0))
    after = before.as_dtype(target_dtype(request.cast, tensor, before))
    if request.HasField("destination"):
        after = _destination(request.destination, after)
    if after.elements != before.elements:
        raise InputError(
            Reason.COUNT_MISMATCH,
            f"the source, {before.shape}, has {before.elements} elements, but the destination, {after.shape}, "
            f"has {after.elements}.",
        )
    destination, result = _result(request, after)
    _keep_labels(tensor, result, same_axes=after.shape == before.shape)
    plan = plan_with_cast(
        request.cast, tensor, after.dtype, source, None, lambda view: plan_relayout(view, destination)
    )
    return copy_job(
        RelayoutResponse(tensor=result), [result.size_bytes], plan, gaps=result.size_bytes > after.size_bytes
    )


def _as_dtype(output: tensor_map.Output, dtype: DType) -> tensor_map.Output:
    """A tensor that can be cast is not quantized, so its padding is zeros."""
    if dtype is output.spec.dtype:
        return output
    data, *padding = output.parts
    zeros = (part._replace(source=bytes(dtype.width_bytes)) for part in padding)
    return output._replace(spec=output.spec.as_dtype(dtype), parts=(data, *zeros))


def _check_devices(source: Tensor, *targets: Device) -> None:
    device = checked(from_message(source.device))
    if device.type != DeviceType.CPU:
        raise InputError(
            Reason.DEVICE_NOT_CPU, f"the tensor is labelled {device}, but only a CPU's tensors can be copied."
        )
    for target in map(from_message, targets):
        if checked(target).type != device.type:
            raise InputError(Reason.DEVICE_MISMATCH, f"the target device is {target}, but the tensor is on {device}.")


def _destination(tensor: Tensor, result: TensorSpec) -> TensorSpec:
    with error_context("the destination"):
        wanted = spec_of(tensor)
    if wanted.dtype is not result.dtype:
        raise InputError(
            Reason.DTYPE_MISMATCH,
            f"the destination is {wanted.dtype.name}, but the result is {result.dtype.name}. To cast, give the "
            "destination's type as dtype.",
        )
    return wanted


def _result(request: ConvertLayoutRequest | RelayoutRequest, after: TensorSpec) -> tuple[StridedView, Tensor]:
    result = after.message()
    if not request.HasField("destination"):
        return contiguous(after, Output(0)), result
    destination, result.size_bytes = destination_view(request.destination, after, Output(0))
    result.strides_elements.extend(request.destination.strides_elements)
    result.offset_bytes = request.destination.offset_bytes
    return destination, result


def _keep_labels(source: Tensor, result: Tensor, *, same_axes: bool) -> None:
    """What speaks of axes holds only while the shape is the same."""
    if source.HasField("device"):
        result.device.CopyFrom(source.device)
    if source.HasField("quantization"):
        if not same_axes and (source.quantization.axis or source.quantization.HasField("axis_index")):
            raise InputError(
                Reason.INVALID_QUANTIZATION, "the quantization runs along an axis that another shape lacks."
            )
        result.quantization.CopyFrom(source.quantization)
    if same_axes:
        result.layout = source.layout
        result.sizes.update(source.sizes)
