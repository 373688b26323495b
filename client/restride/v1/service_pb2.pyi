from restride.v1 import codec_pb2 as _codec_pb2
from restride.v1 import device_pb2 as _device_pb2
from restride.v1 import exchange_pb2 as _exchange_pb2
from restride.v1 import fill_pb2 as _fill_pb2
from restride.v1 import layout_pb2 as _layout_pb2
from restride.v1 import map_pb2 as _map_pb2
from restride.v1 import pack_pb2 as _pack_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class GetServerInfoRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetServerInfoResponse(_message.Message):
    __slots__ = ("version", "limits", "memory_limit_bytes", "kernel_path", "threads", "features")
    class LimitsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    VERSION_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_LIMIT_BYTES_FIELD_NUMBER: _ClassVar[int]
    KERNEL_PATH_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    version: str
    limits: _containers.ScalarMap[str, int]
    memory_limit_bytes: int
    kernel_path: str
    threads: int
    features: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, version: _Optional[str] = ..., limits: _Optional[_Mapping[str, int]] = ..., memory_limit_bytes: _Optional[int] = ..., kernel_path: _Optional[str] = ..., threads: _Optional[int] = ..., features: _Optional[_Iterable[str]] = ...) -> None: ...
