from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DeviceType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DEVICE_TYPE_CPU: _ClassVar[DeviceType]
    DEVICE_TYPE_CUDA: _ClassVar[DeviceType]
    DEVICE_TYPE_MKLDNN: _ClassVar[DeviceType]
    DEVICE_TYPE_OPENGL: _ClassVar[DeviceType]
    DEVICE_TYPE_OPENCL: _ClassVar[DeviceType]
    DEVICE_TYPE_IDEEP: _ClassVar[DeviceType]
    DEVICE_TYPE_HIP: _ClassVar[DeviceType]
    DEVICE_TYPE_COMPILE_TIME_MAX_DEVICE_TYPES: _ClassVar[DeviceType]
    DEVICE_TYPE_METAL: _ClassVar[DeviceType]
    DEVICE_TYPE_XPU: _ClassVar[DeviceType]
    DEVICE_TYPE_TPU: _ClassVar[DeviceType]
    DEVICE_TYPE_VULKAN: _ClassVar[DeviceType]
    DEVICE_TYPE_ONLY_FOR_TEST: _ClassVar[DeviceType]
DEVICE_TYPE_CPU: DeviceType
DEVICE_TYPE_CUDA: DeviceType
DEVICE_TYPE_MKLDNN: DeviceType
DEVICE_TYPE_OPENGL: DeviceType
DEVICE_TYPE_OPENCL: DeviceType
DEVICE_TYPE_IDEEP: DeviceType
DEVICE_TYPE_HIP: DeviceType
DEVICE_TYPE_COMPILE_TIME_MAX_DEVICE_TYPES: DeviceType
DEVICE_TYPE_METAL: DeviceType
DEVICE_TYPE_XPU: DeviceType
DEVICE_TYPE_TPU: DeviceType
DEVICE_TYPE_VULKAN: DeviceType
DEVICE_TYPE_ONLY_FOR_TEST: DeviceType

class Device(_message.Message):
    __slots__ = ("type", "index")
    TYPE_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    type: DeviceType
    index: int
    def __init__(self, type: _Optional[_Union[DeviceType, str]] = ..., index: _Optional[int] = ...) -> None: ...

class DeviceOption(_message.Message):
    __slots__ = ("device_type", "device_id", "random_seed", "node_name", "numa_node_id", "extra_info")
    DEVICE_TYPE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_ID_FIELD_NUMBER: _ClassVar[int]
    RANDOM_SEED_FIELD_NUMBER: _ClassVar[int]
    NODE_NAME_FIELD_NUMBER: _ClassVar[int]
    NUMA_NODE_ID_FIELD_NUMBER: _ClassVar[int]
    EXTRA_INFO_FIELD_NUMBER: _ClassVar[int]
    device_type: DeviceType
    device_id: int
    random_seed: int
    node_name: str
    numa_node_id: int
    extra_info: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, device_type: _Optional[_Union[DeviceType, str]] = ..., device_id: _Optional[int] = ..., random_seed: _Optional[int] = ..., node_name: _Optional[str] = ..., numa_node_id: _Optional[int] = ..., extra_info: _Optional[_Iterable[str]] = ...) -> None: ...

class DeviceToOptionRequest(_message.Message):
    __slots__ = ("device", "text")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    device: Device
    text: str
    def __init__(self, device: _Optional[_Union[Device, _Mapping]] = ..., text: _Optional[str] = ...) -> None: ...

class DeviceToOptionResponse(_message.Message):
    __slots__ = ("option",)
    OPTION_FIELD_NUMBER: _ClassVar[int]
    option: DeviceOption
    def __init__(self, option: _Optional[_Union[DeviceOption, _Mapping]] = ...) -> None: ...

class OptionToDeviceRequest(_message.Message):
    __slots__ = ("option",)
    OPTION_FIELD_NUMBER: _ClassVar[int]
    option: DeviceOption
    def __init__(self, option: _Optional[_Union[DeviceOption, _Mapping]] = ...) -> None: ...

class OptionToDeviceResponse(_message.Message):
    __slots__ = ("device",)
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    device: Device
    def __init__(self, device: _Optional[_Union[Device, _Mapping]] = ...) -> None: ...

class ConvertDeviceRequest(_message.Message):
    __slots__ = ("text", "source", "target", "index")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    text: str
    source: str
    target: str
    index: int
    def __init__(self, text: _Optional[str] = ..., source: _Optional[str] = ..., target: _Optional[str] = ..., index: _Optional[int] = ...) -> None: ...

class ConvertDeviceResponse(_message.Message):
    __slots__ = ("text", "index", "device", "option", "lost")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    OPTION_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    text: str
    index: int
    device: Device
    option: DeviceOption
    lost: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, text: _Optional[str] = ..., index: _Optional[int] = ..., device: _Optional[_Union[Device, _Mapping]] = ..., option: _Optional[_Union[DeviceOption, _Mapping]] = ..., lost: _Optional[_Iterable[str]] = ...) -> None: ...
