from restride.v1 import codec_pb2 as _codec_pb2
from restride.v1 import device_pb2 as _device_pb2
from restride.v1 import fill_pb2 as _fill_pb2
from restride.v1 import layout_pb2 as _layout_pb2
from restride.v1 import map_pb2 as _map_pb2
from restride.v1 import pack_pb2 as _pack_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ExchangeRequest(_message.Message):
    __slots__ = ("header", "chunk", "end", "header_part", "placement")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    HEADER_PART_FIELD_NUMBER: _ClassVar[int]
    PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    header: RequestHeader
    chunk: Chunk
    end: End
    header_part: HeaderPart
    placement: Placement
    def __init__(self, header: _Optional[_Union[RequestHeader, _Mapping]] = ..., chunk: _Optional[_Union[Chunk, _Mapping]] = ..., end: _Optional[_Union[End, _Mapping]] = ..., header_part: _Optional[_Union[HeaderPart, _Mapping]] = ..., placement: _Optional[_Union[Placement, _Mapping]] = ...) -> None: ...

class ExchangeResponse(_message.Message):
    __slots__ = ("header", "chunk", "end", "failure_message")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    FAILURE_MESSAGE_FIELD_NUMBER: _ClassVar[int]
    header: ResponseHeader
    chunk: Chunk
    end: End
    failure_message: str
    def __init__(self, header: _Optional[_Union[ResponseHeader, _Mapping]] = ..., chunk: _Optional[_Union[Chunk, _Mapping]] = ..., end: _Optional[_Union[End, _Mapping]] = ..., failure_message: _Optional[str] = ...) -> None: ...

class RequestHeader(_message.Message):
    __slots__ = ("device_to_option", "option_to_device", "convert_device", "convert_layout", "relayout", "plan_offsets", "pack_flat", "split_flat", "plan_pack", "pack", "split", "fill_inputs", "fill_parameters", "apply_map", "encode", "decode", "accepts_shared_memory")
    DEVICE_TO_OPTION_FIELD_NUMBER: _ClassVar[int]
    OPTION_TO_DEVICE_FIELD_NUMBER: _ClassVar[int]
    CONVERT_DEVICE_FIELD_NUMBER: _ClassVar[int]
    CONVERT_LAYOUT_FIELD_NUMBER: _ClassVar[int]
    RELAYOUT_FIELD_NUMBER: _ClassVar[int]
    PLAN_OFFSETS_FIELD_NUMBER: _ClassVar[int]
    PACK_FLAT_FIELD_NUMBER: _ClassVar[int]
    SPLIT_FLAT_FIELD_NUMBER: _ClassVar[int]
    PLAN_PACK_FIELD_NUMBER: _ClassVar[int]
    PACK_FIELD_NUMBER: _ClassVar[int]
    SPLIT_FIELD_NUMBER: _ClassVar[int]
    FILL_INPUTS_FIELD_NUMBER: _ClassVar[int]
    FILL_PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    APPLY_MAP_FIELD_NUMBER: _ClassVar[int]
    ENCODE_FIELD_NUMBER: _ClassVar[int]
    DECODE_FIELD_NUMBER: _ClassVar[int]
    ACCEPTS_SHARED_MEMORY_FIELD_NUMBER: _ClassVar[int]
    device_to_option: _device_pb2.DeviceToOptionRequest
    option_to_device: _device_pb2.OptionToDeviceRequest
    convert_device: _device_pb2.ConvertDeviceRequest
    convert_layout: _layout_pb2.ConvertLayoutRequest
    relayout: _layout_pb2.RelayoutRequest
    plan_offsets: _pack_pb2.PlanOffsetsRequest
    pack_flat: _pack_pb2.PackFlatRequest
    split_flat: _pack_pb2.SplitFlatRequest
    plan_pack: _pack_pb2.PlanPackRequest
    pack: _pack_pb2.PackRequest
    split: _pack_pb2.SplitRequest
    fill_inputs: _fill_pb2.FillInputsRequest
    fill_parameters: _fill_pb2.FillParametersRequest
    apply_map: _map_pb2.ApplyMapRequest
    encode: _codec_pb2.EncodeRequest
    decode: _codec_pb2.DecodeRequest
    accepts_shared_memory: bool
    def __init__(self, device_to_option: _Optional[_Union[_device_pb2.DeviceToOptionRequest, _Mapping]] = ..., option_to_device: _Optional[_Union[_device_pb2.OptionToDeviceRequest, _Mapping]] = ..., convert_device: _Optional[_Union[_device_pb2.ConvertDeviceRequest, _Mapping]] = ..., convert_layout: _Optional[_Union[_layout_pb2.ConvertLayoutRequest, _Mapping]] = ..., relayout: _Optional[_Union[_layout_pb2.RelayoutRequest, _Mapping]] = ..., plan_offsets: _Optional[_Union[_pack_pb2.PlanOffsetsRequest, _Mapping]] = ..., pack_flat: _Optional[_Union[_pack_pb2.PackFlatRequest, _Mapping]] = ..., split_flat: _Optional[_Union[_pack_pb2.SplitFlatRequest, _Mapping]] = ..., plan_pack: _Optional[_Union[_pack_pb2.PlanPackRequest, _Mapping]] = ..., pack: _Optional[_Union[_pack_pb2.PackRequest, _Mapping]] = ..., split: _Optional[_Union[_pack_pb2.SplitRequest, _Mapping]] = ..., fill_inputs: _Optional[_Union[_fill_pb2.FillInputsRequest, _Mapping]] = ..., fill_parameters: _Optional[_Union[_fill_pb2.FillParametersRequest, _Mapping]] = ..., apply_map: _Optional[_Union[_map_pb2.ApplyMapRequest, _Mapping]] = ..., encode: _Optional[_Union[_codec_pb2.EncodeRequest, _Mapping]] = ..., decode: _Optional[_Union[_codec_pb2.DecodeRequest, _Mapping]] = ..., accepts_shared_memory: bool = ...) -> None: ...

class ResponseHeader(_message.Message):
    __slots__ = ("device_to_option", "option_to_device", "convert_device", "convert_layout", "relayout", "plan_offsets", "pack_flat", "split_flat", "plan_pack", "pack", "split", "fill_inputs", "fill_parameters", "apply_map", "encode", "decode", "shared_memory", "chunk_bytes")
    DEVICE_TO_OPTION_FIELD_NUMBER: _ClassVar[int]
    OPTION_TO_DEVICE_FIELD_NUMBER: _ClassVar[int]
    CONVERT_DEVICE_FIELD_NUMBER: _ClassVar[int]
    CONVERT_LAYOUT_FIELD_NUMBER: _ClassVar[int]
    RELAYOUT_FIELD_NUMBER: _ClassVar[int]
    PLAN_OFFSETS_FIELD_NUMBER: _ClassVar[int]
    PACK_FLAT_FIELD_NUMBER: _ClassVar[int]
    SPLIT_FLAT_FIELD_NUMBER: _ClassVar[int]
    PLAN_PACK_FIELD_NUMBER: _ClassVar[int]
    PACK_FIELD_NUMBER: _ClassVar[int]
    SPLIT_FIELD_NUMBER: _ClassVar[int]
    FILL_INPUTS_FIELD_NUMBER: _ClassVar[int]
    FILL_PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    APPLY_MAP_FIELD_NUMBER: _ClassVar[int]
    ENCODE_FIELD_NUMBER: _ClassVar[int]
    DECODE_FIELD_NUMBER: _ClassVar[int]
    SHARED_MEMORY_FIELD_NUMBER: _ClassVar[int]
    CHUNK_BYTES_FIELD_NUMBER: _ClassVar[int]
    device_to_option: _device_pb2.DeviceToOptionResponse
    option_to_device: _device_pb2.OptionToDeviceResponse
    convert_device: _device_pb2.ConvertDeviceResponse
    convert_layout: _layout_pb2.ConvertLayoutResponse
    relayout: _layout_pb2.RelayoutResponse
    plan_offsets: _pack_pb2.PlanOffsetsResponse
    pack_flat: _pack_pb2.PackFlatResponse
    split_flat: _pack_pb2.SplitFlatResponse
    plan_pack: _pack_pb2.PlanPackResponse
    pack: _pack_pb2.PackResponse
    split: _pack_pb2.SplitResponse
    fill_inputs: _fill_pb2.FillInputsResponse
    fill_parameters: _fill_pb2.FillParametersResponse
    apply_map: _map_pb2.ApplyMapResponse
    encode: _codec_pb2.EncodeResponse
    decode: _codec_pb2.DecodeResponse
    shared_memory: SharedMemoryOffer
    chunk_bytes: int
    def __init__(self, device_to_option: _Optional[_Union[_device_pb2.DeviceToOptionResponse, _Mapping]] = ..., option_to_device: _Optional[_Union[_device_pb2.OptionToDeviceResponse, _Mapping]] = ..., convert_device: _Optional[_Union[_device_pb2.ConvertDeviceResponse, _Mapping]] = ..., convert_layout: _Optional[_Union[_layout_pb2.ConvertLayoutResponse, _Mapping]] = ..., relayout: _Optional[_Union[_layout_pb2.RelayoutResponse, _Mapping]] = ..., plan_offsets: _Optional[_Union[_pack_pb2.PlanOffsetsResponse, _Mapping]] = ..., pack_flat: _Optional[_Union[_pack_pb2.PackFlatResponse, _Mapping]] = ..., split_flat: _Optional[_Union[_pack_pb2.SplitFlatResponse, _Mapping]] = ..., plan_pack: _Optional[_Union[_pack_pb2.PlanPackResponse, _Mapping]] = ..., pack: _Optional[_Union[_pack_pb2.PackResponse, _Mapping]] = ..., split: _Optional[_Union[_pack_pb2.SplitResponse, _Mapping]] = ..., fill_inputs: _Optional[_Union[_fill_pb2.FillInputsResponse, _Mapping]] = ..., fill_parameters: _Optional[_Union[_fill_pb2.FillParametersResponse, _Mapping]] = ..., apply_map: _Optional[_Union[_map_pb2.ApplyMapResponse, _Mapping]] = ..., encode: _Optional[_Union[_codec_pb2.EncodeResponse, _Mapping]] = ..., decode: _Optional[_Union[_codec_pb2.DecodeResponse, _Mapping]] = ..., shared_memory: _Optional[_Union[SharedMemoryOffer, _Mapping]] = ..., chunk_bytes: _Optional[int] = ...) -> None: ...

class HeaderPart(_message.Message):
    __slots__ = ("total_bytes", "data")
    TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    total_bytes: int
    data: bytes
    def __init__(self, total_bytes: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class Chunk(_message.Message):
    __slots__ = ("buffer", "offset_bytes", "data")
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    OFFSET_BYTES_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    buffer: int
    offset_bytes: int
    data: bytes
    def __init__(self, buffer: _Optional[int] = ..., offset_bytes: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class End(_message.Message):
    __slots__ = ("total_bytes",)
    TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    total_bytes: int
    def __init__(self, total_bytes: _Optional[int] = ...) -> None: ...

class SharedMemoryOffer(_message.Message):
    __slots__ = ("socket_name", "ticket", "proof")
    SOCKET_NAME_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    socket_name: str
    ticket: bytes
    proof: bytes
    def __init__(self, socket_name: _Optional[str] = ..., ticket: _Optional[bytes] = ..., proof: _Optional[bytes] = ...) -> None: ...

class Placement(_message.Message):
    __slots__ = ("segment_keys", "segments", "offsets_bytes")
    SEGMENT_KEYS_FIELD_NUMBER: _ClassVar[int]
    SEGMENTS_FIELD_NUMBER: _ClassVar[int]
    OFFSETS_BYTES_FIELD_NUMBER: _ClassVar[int]
    segment_keys: _containers.RepeatedScalarFieldContainer[bytes]
    segments: _containers.RepeatedScalarFieldContainer[int]
    offsets_bytes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, segment_keys: _Optional[_Iterable[bytes]] = ..., segments: _Optional[_Iterable[int]] = ..., offsets_bytes: _Optional[_Iterable[int]] = ...) -> None: ...
