"""The handlers of FillInputs and FillParameters."""

import math
from collections.abc import Sequence
from typing import TypeVar

from restride.errors import InputError, error_context
from restride.formats.graphs import read_model, read_net
from restride.formats.model import Model, check_graph
from restride.reasons import Reason
from restride.tensors.dtypes import Array
from restride.v1.fill_pb2 import (
    FillInputsRequest,
    FillInputsResponse,
    FillParametersRequest,
    FillParametersResponse,
    Net,
)
from restride.v1.graph_pb2 import GRAPH_FORMAT_CAFFE2, GRAPH_FORMAT_ONNX
from restride_server.fillers.blob import Blob
from restride_server.fillers.cancellation import checkpoint, stopping_when
from restride_server.kernel import CancelFlag
from restride_server.service.job import Job

_Response = TypeVar("_Response", FillInputsResponse, FillParametersResponse)


def fill_inputs(request: FillInputsRequest) -> Job[FillInputsResponse]:
    from restride_server.fillers.plan import plan_inputs  # Every embedded client would pay for it at the top.

    nets = _model(request.model), _net(request.init_net, "init_net"), _net(request.data_net, "data_net")
    return _job(FillInputsResponse(), plan_inputs(*nets, request.options, everything=request.include_parameters))


def fill_parameters(request: FillParametersRequest) -> Job[FillParametersResponse]:
    from restride_server.fillers.plan import plan_parameters

    blobs = plan_parameters(_model(request.model), _net(request.init_net, "init_net"), request.options)
    return _job(FillParametersResponse(), blobs)


def _model(net: Net) -> Model | None:
    if net.HasField("data"):
        return read_model(net.data)
    if net.HasField("graph") and net.graph.format not in (GRAPH_FORMAT_ONNX, GRAPH_FORMAT_CAFFE2):
        raise InputError(
            Reason.NOT_A_MODEL, "the graph has no format. Expected GRAPH_FORMAT_ONNX or GRAPH_FORMAT_CAFFE2."
        )
    return _net(net, "model")


def _net(net: Net, field: str) -> Model | None:
    with error_context(field):
        if net.HasField("data"):
            return read_net(net.data)
        check_graph(net.graph)
    return Model(net.graph, {}) if net.HasField("graph") else None


def _job(response: _Response, blobs: Sequence[Blob]) -> Job[_Response]:
    writes = []
    for blob in blobs:
        evidence = response.evidence.add(
            name=blob.name, proven=blob.proven, reason=blob.reason, shape_reason=blob.shape_reason
        )
        if blob.bounds is not None:
            evidence.range.low, evidence.range.high = blob.bounds
        if blob.write is None:
            evidence.withheld = True
            continue
        tensor = response.tensors.add(name=blob.name, tensor={"shape": blob.shape, **blob.dtype.fields}).tensor
        tensor.size_bytes = blob.dtype.size_bytes(math.prod(blob.shape))
        if blob.quantization is not None:
            tensor.quantization.CopyFrom(blob.quantization)
        writes.append((blob.write, blob.dtype))

    def run(inputs: Sequence[Array], outputs: Sequence[Array], cancel: CancelFlag | None) -> None:
        with stopping_when(lambda: cancel is not None and cancel.is_set()):
            for (write, dtype), buffer in zip(writes, outputs, strict=True):
                checkpoint()
                write(buffer.view(dtype.numpy))

    sizes_bytes = [named.tensor.size_bytes for named in response.tensors]
    return Job(response, sizes_bytes, run, max((blob.scratch_bytes for blob in blobs), default=0))
