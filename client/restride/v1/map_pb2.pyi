from restride.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class LossKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    LOSS_KIND_UNSPECIFIED: _ClassVar[LossKind]
    LOSS_KIND_CAST: _ClassVar[LossKind]
    LOSS_KIND_DROP: _ClassVar[LossKind]
    LOSS_KIND_CUT: _ClassVar[LossKind]
    LOSS_KIND_SHARD: _ClassVar[LossKind]
    LOSS_KIND_COMPUTED: _ClassVar[LossKind]
LOSS_KIND_UNSPECIFIED: LossKind
LOSS_KIND_CAST: LossKind
LOSS_KIND_DROP: LossKind
LOSS_KIND_CUT: LossKind
LOSS_KIND_SHARD: LossKind
LOSS_KIND_COMPUTED: LossKind

class Box(_message.Message):
    __slots__ = ("shape", "source_offset", "source_strides", "offset", "strides")
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    SOURCE_OFFSET_FIELD_NUMBER: _ClassVar[int]
    SOURCE_STRIDES_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    STRIDES_FIELD_NUMBER: _ClassVar[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    source_offset: int
    source_strides: _containers.RepeatedScalarFieldContainer[int]
    offset: int
    strides: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, shape: _Optional[_Iterable[int]] = ..., source_offset: _Optional[int] = ..., source_strides: _Optional[_Iterable[int]] = ..., offset: _Optional[int] = ..., strides: _Optional[_Iterable[int]] = ...) -> None: ...

class Region(_message.Message):
    __slots__ = ("boxes",)
    BOXES_FIELD_NUMBER: _ClassVar[int]
    boxes: _containers.RepeatedCompositeFieldContainer[Box]
    def __init__(self, boxes: _Optional[_Iterable[_Union[Box, _Mapping]]] = ...) -> None: ...

class Part(_message.Message):
    __slots__ = ("source", "constant", "region")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    CONSTANT_FIELD_NUMBER: _ClassVar[int]
    REGION_FIELD_NUMBER: _ClassVar[int]
    source: int
    constant: bytes
    region: int
    def __init__(self, source: _Optional[int] = ..., constant: _Optional[bytes] = ..., region: _Optional[int] = ...) -> None: ...

class MapSource(_message.Message):
    __slots__ = ("name", "tensor", "tied_to", "padding", "decoded_from", "is_merged", "is_applied")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    TIED_TO_FIELD_NUMBER: _ClassVar[int]
    PADDING_FIELD_NUMBER: _ClassVar[int]
    DECODED_FROM_FIELD_NUMBER: _ClassVar[int]
    IS_MERGED_FIELD_NUMBER: _ClassVar[int]
    IS_APPLIED_FIELD_NUMBER: _ClassVar[int]
    name: str
    tensor: _tensor_pb2.Tensor
    tied_to: int
    padding: _containers.RepeatedCompositeFieldContainer[Part]
    decoded_from: str
    is_merged: bool
    is_applied: bool
    def __init__(self, name: _Optional[str] = ..., tensor: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., tied_to: _Optional[int] = ..., padding: _Optional[_Iterable[_Union[Part, _Mapping]]] = ..., decoded_from: _Optional[str] = ..., is_merged: bool = ..., is_applied: bool = ...) -> None: ...

class Loss(_message.Message):
    __slots__ = ("kind", "source")
    KIND_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    kind: LossKind
    source: str
    def __init__(self, kind: _Optional[_Union[LossKind, str]] = ..., source: _Optional[str] = ...) -> None: ...

class Shard(_message.Message):
    __slots__ = ("rank", "world")
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORLD_FIELD_NUMBER: _ClassVar[int]
    rank: int
    world: int
    def __init__(self, rank: _Optional[int] = ..., world: _Optional[int] = ...) -> None: ...

class MapResult(_message.Message):
    __slots__ = ("name", "tensor", "parts")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    name: str
    tensor: _tensor_pb2.Tensor
    parts: _containers.RepeatedCompositeFieldContainer[Part]
    def __init__(self, name: _Optional[str] = ..., tensor: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., parts: _Optional[_Iterable[_Union[Part, _Mapping]]] = ...) -> None: ...

class ApplyMapRequest(_message.Message):
    __slots__ = ("sources", "results", "regions", "overflow")
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    REGIONS_FIELD_NUMBER: _ClassVar[int]
    OVERFLOW_FIELD_NUMBER: _ClassVar[int]
    sources: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Tensor]
    results: _containers.RepeatedCompositeFieldContainer[MapResult]
    regions: _containers.RepeatedCompositeFieldContainer[Region]
    overflow: str
    def __init__(self, sources: _Optional[_Iterable[_Union[_tensor_pb2.Tensor, _Mapping]]] = ..., results: _Optional[_Iterable[_Union[MapResult, _Mapping]]] = ..., regions: _Optional[_Iterable[_Union[Region, _Mapping]]] = ..., overflow: _Optional[str] = ...) -> None: ...

class ApplyMapResponse(_message.Message):
    __slots__ = ("tensors",)
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Tensor]
    def __init__(self, tensors: _Optional[_Iterable[_Union[_tensor_pb2.Tensor, _Mapping]]] = ...) -> None: ...
