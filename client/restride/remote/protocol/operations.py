"""The operations of the service, each described once for every transport and for the server."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, TypeVar

from google.protobuf.message import Message

from restride.v1 import codec_pb2, device_pb2, fill_pb2, layout_pb2, map_pb2, pack_pb2, service_pb2
from restride.v1.tensor_pb2 import Tensor

Request = TypeVar("Request", bound=Message)
Response = TypeVar("Response", bound=Message)

# Each partial block in a layout doubles the copies of its plan.
_QUICK_LAYOUT_LETTERS = 24
_SHORT_GRAPH_BYTES = 8 << 10

DECODING_INPUTS = ("codes", "scales", "zeros", "biases", "groups")
"""The fields of a `DecodeCall` that may have buffers, in their order."""


def _none(message: Any) -> tuple[()]:
    return ()


def _named(message: Any) -> Sequence[Tensor]:
    return [named.tensor for named in message.tensors]


def _always(request: Any) -> bool:
    return True


def _has_strided_destination(request: Any) -> bool:
    """The proof that such a destination does not overlap itself is a search."""
    return bool(request.destination.strides_elements)


def _is_intricate(request: layout_pb2.ConvertLayoutRequest) -> bool:
    """Blocks on both sides that do not divide each other make many copies, too."""
    layouts = request.tensor.layout, request.target_layout
    has_blocks = all(any(map(str.isdigit, text)) for text in layouts)
    return has_blocks or sum(map(len, layouts)) > _QUICK_LAYOUT_LETTERS or _has_strided_destination(request)


def _is_more_than_a_short_graph(request: fill_pb2.FillInputsRequest | fill_pb2.FillParametersRequest) -> bool:
    """A file's functions are inlined, a net's fill operators are evaluated, and a subgraph is walked many times."""
    if request.model.HasField("data") or request.HasField("init_net") or request.ByteSize() > _SHORT_GRAPH_BYTES:
        return True
    return any(attribute.graphs for node in request.model.graph.nodes for attribute in node.attributes)


@dataclass(frozen=True, eq=False)
class Operation(Generic[Request, Response]):
    """An RPC. Buffer i of a request or a response is the data of tensor i in `inputs` or `outputs`."""

    name: str
    request_type: type[Request]
    response_type: type[Response]
    _: KW_ONLY
    inputs: Callable[[Request], Sequence[Tensor]] = _none
    outputs: Callable[[Response], Sequence[Tensor]] = _none
    tensor_count: Callable[[Request], int] = lambda request: 0
    """How many tensors the plan will have, if the request can name many."""
    slow_to_plan: Callable[[Request], bool] = lambda request: False
    """Whether planning may take long even though the request is short."""
    unbounded_plan: Callable[[Request], bool] = lambda request: False
    """Whether the plan's size cannot be told from the request's. A server then measures it, in a worker process."""
    cached: bool = False
    """Whether the plan is kept for the next equal request."""
    always_streamed: bool = False
    """Set if the size of the result cannot be told from the request."""


DEVICE_TO_OPTION = Operation("DeviceToOption", device_pb2.DeviceToOptionRequest, device_pb2.DeviceToOptionResponse)
OPTION_TO_DEVICE = Operation("OptionToDevice", device_pb2.OptionToDeviceRequest, device_pb2.OptionToDeviceResponse)
CONVERT_DEVICE = Operation("ConvertDevice", device_pb2.ConvertDeviceRequest, device_pb2.ConvertDeviceResponse)
CONVERT_LAYOUT = Operation(
    "ConvertLayout",
    layout_pb2.ConvertLayoutRequest,
    layout_pb2.ConvertLayoutResponse,
    inputs=lambda request: [request.tensor],
    outputs=lambda response: [response.tensor],
    slow_to_plan=_is_intricate,
    cached=True,
)
RELAYOUT = Operation(
    "Relayout",
    layout_pb2.RelayoutRequest,
    layout_pb2.RelayoutResponse,
    inputs=lambda request: [request.source],
    outputs=lambda response: [response.tensor],
    slow_to_plan=_has_strided_destination,
    cached=True,
)
PLAN_OFFSETS = Operation("PlanOffsets", pack_pb2.PlanOffsetsRequest, pack_pb2.PlanOffsetsResponse)
PACK_FLAT = Operation(
    "PackFlat",
    pack_pb2.PackFlatRequest,
    pack_pb2.PackFlatResponse,
    inputs=lambda request: request.parts,
    outputs=lambda response: [response.flat],
    tensor_count=lambda request: len(request.parts),
    cached=True,
)
SPLIT_FLAT = Operation(
    "SplitFlat",
    pack_pb2.SplitFlatRequest,
    pack_pb2.SplitFlatResponse,
    inputs=lambda request: [request.flat],
    outputs=lambda response: response.parts,
    tensor_count=lambda request: len(request.parts),
    cached=True,
)
PLAN_PACK = Operation(
    "PlanPack",
    pack_pb2.PlanPackRequest,
    pack_pb2.PlanPackResponse,
    tensor_count=lambda request: len(request.tensors),
    slow_to_plan=_always,
)
PACK = Operation(
    "Pack",
    pack_pb2.PackRequest,
    pack_pb2.PackResponse,
    inputs=_named,
    outputs=lambda response: response.buckets,
    tensor_count=lambda request: len(request.tensors),
    slow_to_plan=_always,
    cached=True,
)
SPLIT = Operation(
    "Split",
    pack_pb2.SplitRequest,
    pack_pb2.SplitResponse,
    inputs=lambda request: request.buckets,
    outputs=_named,
    tensor_count=lambda request: max(len(request.manifest.tensors), len(request.manifest.sources)),
    slow_to_plan=_always,
    cached=True,
)
APPLY_MAP = Operation(
    "ApplyMap",
    map_pb2.ApplyMapRequest,
    map_pb2.ApplyMapResponse,
    inputs=lambda request: request.sources,
    outputs=lambda response: response.tensors,
    tensor_count=lambda request: max(len(request.sources), len(request.results)),
    slow_to_plan=_always,
    cached=True,
)
ENCODE = Operation(
    "Encode",
    codec_pb2.EncodeRequest,
    codec_pb2.EncodeResponse,
    inputs=lambda request: [call.values for call in request.calls],
    outputs=lambda response: response.tensors,
    tensor_count=lambda request: len(request.calls),
)
DECODE = Operation(
    "Decode",
    codec_pb2.DecodeRequest,
    codec_pb2.DecodeResponse,
    inputs=lambda request: [
        getattr(call, field) for call in request.calls for field in DECODING_INPUTS if call.HasField(field)
    ],
    outputs=lambda response: response.tensors,
    tensor_count=lambda request: len(request.calls),
)
FILL_INPUTS = Operation(
    "FillInputs",
    fill_pb2.FillInputsRequest,
    fill_pb2.FillInputsResponse,
    outputs=_named,
    slow_to_plan=_always,
    unbounded_plan=lambda request: request.HasField("data_net") or _is_more_than_a_short_graph(request),
    always_streamed=True,
)
FILL_PARAMETERS = Operation(
    "FillParameters",
    fill_pb2.FillParametersRequest,
    fill_pb2.FillParametersResponse,
    outputs=_named,
    slow_to_plan=_always,
    unbounded_plan=_is_more_than_a_short_graph,
    always_streamed=True,
)
GET_SERVER_INFO = Operation("GetServerInfo", service_pb2.GetServerInfoRequest, service_pb2.GetServerInfoResponse)

ALL: tuple[Operation[Any, Any], ...] = tuple(
    value for value in list(globals().values()) if isinstance(value, Operation)
)
