from restride.v1 import device_pb2 as _device_pb2
from restride.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ConvertLayoutRequest(_message.Message):
    __slots__ = ("tensor", "target_layout", "target_device", "destination")
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    TARGET_LAYOUT_FIELD_NUMBER: _ClassVar[int]
    TARGET_DEVICE_FIELD_NUMBER: _ClassVar[int]
    DESTINATION_FIELD_NUMBER: _ClassVar[int]
    tensor: _tensor_pb2.Tensor
    target_layout: str
    target_device: _device_pb2.Device
    destination: _tensor_pb2.Tensor
    def __init__(self, tensor: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., target_layout: _Optional[str] = ..., target_device: _Optional[_Union[_device_pb2.Device, _Mapping]] = ..., destination: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...

class ConvertLayoutResponse(_message.Message):
    __slots__ = ("tensor",)
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    tensor: _tensor_pb2.Tensor
    def __init__(self, tensor: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...

class RelayoutRequest(_message.Message):
    __slots__ = ("source", "destination")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    DESTINATION_FIELD_NUMBER: _ClassVar[int]
    source: _tensor_pb2.Tensor
    destination: _tensor_pb2.Tensor
    def __init__(self, source: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., destination: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...

class RelayoutResponse(_message.Message):
    __slots__ = ("tensor",)
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    tensor: _tensor_pb2.Tensor
    def __init__(self, tensor: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...
