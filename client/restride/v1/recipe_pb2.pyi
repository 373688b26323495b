from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Transform(_message.Message):
    __slots__ = ("source_layout", "target_layout", "sizes", "flip")
    class SizesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    SOURCE_LAYOUT_FIELD_NUMBER: _ClassVar[int]
    TARGET_LAYOUT_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    FLIP_FIELD_NUMBER: _ClassVar[int]
    source_layout: str
    target_layout: str
    sizes: _containers.ScalarMap[str, int]
    flip: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, source_layout: _Optional[str] = ..., target_layout: _Optional[str] = ..., sizes: _Optional[_Mapping[str, int]] = ..., flip: _Optional[_Iterable[str]] = ...) -> None: ...

class Rule(_message.Message):
    __slots__ = ("match", "role", "transform", "rename")
    MATCH_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    TRANSFORM_FIELD_NUMBER: _ClassVar[int]
    RENAME_FIELD_NUMBER: _ClassVar[int]
    match: str
    role: str
    transform: Transform
    rename: str
    def __init__(self, match: _Optional[str] = ..., role: _Optional[str] = ..., transform: _Optional[_Union[Transform, _Mapping]] = ..., rename: _Optional[str] = ...) -> None: ...

class Recipe(_message.Message):
    __slots__ = ("preset", "rules")
    PRESET_FIELD_NUMBER: _ClassVar[int]
    RULES_FIELD_NUMBER: _ClassVar[int]
    preset: str
    rules: _containers.RepeatedCompositeFieldContainer[Rule]
    def __init__(self, preset: _Optional[str] = ..., rules: _Optional[_Iterable[_Union[Rule, _Mapping]]] = ...) -> None: ...
