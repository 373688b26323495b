from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class KnownLayer(_message.Message):
    __slots__ = ("name", "role", "groups", "class_name", "shape")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    CLASS_NAME_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    name: str
    role: str
    groups: int
    class_name: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., role: _Optional[str] = ..., groups: _Optional[int] = ..., class_name: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...

class TensorOrigin(_message.Message):
    __slots__ = ("preset", "role", "reason", "by_rule", "layout", "groups")
    PRESET_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    BY_RULE_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    preset: str
    role: str
    reason: str
    by_rule: bool
    layout: str
    groups: int
    def __init__(self, preset: _Optional[str] = ..., role: _Optional[str] = ..., reason: _Optional[str] = ..., by_rule: bool = ..., layout: _Optional[str] = ..., groups: _Optional[int] = ...) -> None: ...

class RoleEvidence(_message.Message):
    __slots__ = ("stored_for", "origins", "layers")
    class OriginsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: TensorOrigin
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[TensorOrigin, _Mapping]] = ...) -> None: ...
    STORED_FOR_FIELD_NUMBER: _ClassVar[int]
    ORIGINS_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    stored_for: str
    origins: _containers.MessageMap[str, TensorOrigin]
    layers: _containers.RepeatedCompositeFieldContainer[KnownLayer]
    def __init__(self, stored_for: _Optional[str] = ..., origins: _Optional[_Mapping[str, TensorOrigin]] = ..., layers: _Optional[_Iterable[_Union[KnownLayer, _Mapping]]] = ...) -> None: ...
