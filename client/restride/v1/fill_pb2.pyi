from restride.v1 import graph_pb2 as _graph_pb2
from restride.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Net(_message.Message):
    __slots__ = ("graph", "data")
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    graph: _graph_pb2.Graph
    data: bytes
    def __init__(self, graph: _Optional[_Union[_graph_pb2.Graph, _Mapping]] = ..., data: _Optional[bytes] = ...) -> None: ...

class Sizes(_message.Message):
    __slots__ = ("sizes",)
    SIZES_FIELD_NUMBER: _ClassVar[int]
    sizes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, sizes: _Optional[_Iterable[int]] = ...) -> None: ...

class Range(_message.Message):
    __slots__ = ("low", "high")
    LOW_FIELD_NUMBER: _ClassVar[int]
    HIGH_FIELD_NUMBER: _ClassVar[int]
    low: float
    high: float
    def __init__(self, low: _Optional[float] = ..., high: _Optional[float] = ...) -> None: ...

class OperatorDims(_message.Message):
    __slots__ = ("inputs",)
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    inputs: _containers.RepeatedCompositeFieldContainer[Sizes]
    def __init__(self, inputs: _Optional[_Iterable[_Union[Sizes, _Mapping]]] = ...) -> None: ...

class OperatorTypes(_message.Message):
    __slots__ = ("inputs",)
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    inputs: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, inputs: _Optional[_Iterable[str]] = ...) -> None: ...

class FillOptions(_message.Message):
    __slots__ = ("shapes", "dims", "dtypes", "ranges", "input_dims", "input_types", "seed")
    class ShapesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Sizes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Sizes, _Mapping]] = ...) -> None: ...
    class DimsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class DtypesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class RangesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Range
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Range, _Mapping]] = ...) -> None: ...
    SHAPES_FIELD_NUMBER: _ClassVar[int]
    DIMS_FIELD_NUMBER: _ClassVar[int]
    DTYPES_FIELD_NUMBER: _ClassVar[int]
    RANGES_FIELD_NUMBER: _ClassVar[int]
    INPUT_DIMS_FIELD_NUMBER: _ClassVar[int]
    INPUT_TYPES_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    shapes: _containers.MessageMap[str, Sizes]
    dims: _containers.ScalarMap[str, int]
    dtypes: _containers.ScalarMap[str, str]
    ranges: _containers.MessageMap[str, Range]
    input_dims: _containers.RepeatedCompositeFieldContainer[OperatorDims]
    input_types: _containers.RepeatedCompositeFieldContainer[OperatorTypes]
    seed: int
    def __init__(self, shapes: _Optional[_Mapping[str, Sizes]] = ..., dims: _Optional[_Mapping[str, int]] = ..., dtypes: _Optional[_Mapping[str, str]] = ..., ranges: _Optional[_Mapping[str, Range]] = ..., input_dims: _Optional[_Iterable[_Union[OperatorDims, _Mapping]]] = ..., input_types: _Optional[_Iterable[_Union[OperatorTypes, _Mapping]]] = ..., seed: _Optional[int] = ...) -> None: ...

class Evidence(_message.Message):
    __slots__ = ("name", "range", "proven", "reason", "shape_reason", "withheld")
    NAME_FIELD_NUMBER: _ClassVar[int]
    RANGE_FIELD_NUMBER: _ClassVar[int]
    PROVEN_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    SHAPE_REASON_FIELD_NUMBER: _ClassVar[int]
    WITHHELD_FIELD_NUMBER: _ClassVar[int]
    name: str
    range: Range
    proven: bool
    reason: str
    shape_reason: str
    withheld: bool
    def __init__(self, name: _Optional[str] = ..., range: _Optional[_Union[Range, _Mapping]] = ..., proven: bool = ..., reason: _Optional[str] = ..., shape_reason: _Optional[str] = ..., withheld: bool = ...) -> None: ...

class FillInputsRequest(_message.Message):
    __slots__ = ("model", "init_net", "options", "data_net", "include_parameters")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    INIT_NET_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    DATA_NET_FIELD_NUMBER: _ClassVar[int]
    INCLUDE_PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    model: Net
    init_net: Net
    options: FillOptions
    data_net: Net
    include_parameters: bool
    def __init__(self, model: _Optional[_Union[Net, _Mapping]] = ..., init_net: _Optional[_Union[Net, _Mapping]] = ..., options: _Optional[_Union[FillOptions, _Mapping]] = ..., data_net: _Optional[_Union[Net, _Mapping]] = ..., include_parameters: bool = ...) -> None: ...

class FillInputsResponse(_message.Message):
    __slots__ = ("tensors", "evidence")
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    EVIDENCE_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.NamedTensor]
    evidence: _containers.RepeatedCompositeFieldContainer[Evidence]
    def __init__(self, tensors: _Optional[_Iterable[_Union[_tensor_pb2.NamedTensor, _Mapping]]] = ..., evidence: _Optional[_Iterable[_Union[Evidence, _Mapping]]] = ...) -> None: ...

class FillParametersRequest(_message.Message):
    __slots__ = ("model", "init_net", "options")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    INIT_NET_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    model: Net
    init_net: Net
    options: FillOptions
    def __init__(self, model: _Optional[_Union[Net, _Mapping]] = ..., init_net: _Optional[_Union[Net, _Mapping]] = ..., options: _Optional[_Union[FillOptions, _Mapping]] = ...) -> None: ...

class FillParametersResponse(_message.Message):
    __slots__ = ("tensors", "evidence")
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    EVIDENCE_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.NamedTensor]
    evidence: _containers.RepeatedCompositeFieldContainer[Evidence]
    def __init__(self, tensors: _Optional[_Iterable[_Union[_tensor_pb2.NamedTensor, _Mapping]]] = ..., evidence: _Optional[_Iterable[_Union[Evidence, _Mapping]]] = ...) -> None: ...
