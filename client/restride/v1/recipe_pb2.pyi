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

class Size(_message.Message):
    __slots__ = ("alternatives",)
    ALTERNATIVES_FIELD_NUMBER: _ClassVar[int]
    alternatives: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, alternatives: _Optional[_Iterable[str]] = ...) -> None: ...

class Order(_message.Message):
    __slots__ = ("indices",)
    INDICES_FIELD_NUMBER: _ClassVar[int]
    indices: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, indices: _Optional[_Iterable[int]] = ...) -> None: ...

class Rule(_message.Message):
    __slots__ = ("match", "role", "transform", "rename", "matches", "renames", "sizes", "join", "split", "parts", "stack", "unstack", "order", "resize", "shard", "replicate", "dtype", "drop", "keep", "optional", "scale", "shift", "fold", "quantize")
    class SizesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Size
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Size, _Mapping]] = ...) -> None: ...
    class OrderEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Order
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Order, _Mapping]] = ...) -> None: ...
    class ResizeEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Size
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Size, _Mapping]] = ...) -> None: ...
    MATCH_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    TRANSFORM_FIELD_NUMBER: _ClassVar[int]
    RENAME_FIELD_NUMBER: _ClassVar[int]
    MATCHES_FIELD_NUMBER: _ClassVar[int]
    RENAMES_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    JOIN_FIELD_NUMBER: _ClassVar[int]
    SPLIT_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    STACK_FIELD_NUMBER: _ClassVar[int]
    UNSTACK_FIELD_NUMBER: _ClassVar[int]
    ORDER_FIELD_NUMBER: _ClassVar[int]
    RESIZE_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    REPLICATE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    DROP_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    OPTIONAL_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    SHIFT_FIELD_NUMBER: _ClassVar[int]
    FOLD_FIELD_NUMBER: _ClassVar[int]
    QUANTIZE_FIELD_NUMBER: _ClassVar[int]
    match: str
    role: str
    transform: Transform
    rename: str
    matches: _containers.RepeatedScalarFieldContainer[str]
    renames: _containers.RepeatedScalarFieldContainer[str]
    sizes: _containers.MessageMap[str, Size]
    join: str
    split: str
    parts: _containers.RepeatedCompositeFieldContainer[Size]
    stack: str
    unstack: str
    order: _containers.MessageMap[str, Order]
    resize: _containers.MessageMap[str, Size]
    shard: str
    replicate: bool
    dtype: str
    drop: bool
    keep: bool
    optional: bool
    scale: str
    shift: str
    fold: str
    quantize: str
    def __init__(self, match: _Optional[str] = ..., role: _Optional[str] = ..., transform: _Optional[_Union[Transform, _Mapping]] = ..., rename: _Optional[str] = ..., matches: _Optional[_Iterable[str]] = ..., renames: _Optional[_Iterable[str]] = ..., sizes: _Optional[_Mapping[str, Size]] = ..., join: _Optional[str] = ..., split: _Optional[str] = ..., parts: _Optional[_Iterable[_Union[Size, _Mapping]]] = ..., stack: _Optional[str] = ..., unstack: _Optional[str] = ..., order: _Optional[_Mapping[str, Order]] = ..., resize: _Optional[_Mapping[str, Size]] = ..., shard: _Optional[str] = ..., replicate: bool = ..., dtype: _Optional[str] = ..., drop: bool = ..., keep: bool = ..., optional: bool = ..., scale: _Optional[str] = ..., shift: _Optional[str] = ..., fold: _Optional[str] = ..., quantize: _Optional[str] = ...) -> None: ...

class Recipe(_message.Message):
    __slots__ = ("preset", "rules", "names", "dtype", "overflow", "config_json", "keep_config", "file_stem", "require_json", "quantize", "dequantize", "from_like", "gguf_json")
    class NamesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    PRESET_FIELD_NUMBER: _ClassVar[int]
    RULES_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    OVERFLOW_FIELD_NUMBER: _ClassVar[int]
    CONFIG_JSON_FIELD_NUMBER: _ClassVar[int]
    KEEP_CONFIG_FIELD_NUMBER: _ClassVar[int]
    FILE_STEM_FIELD_NUMBER: _ClassVar[int]
    REQUIRE_JSON_FIELD_NUMBER: _ClassVar[int]
    QUANTIZE_FIELD_NUMBER: _ClassVar[int]
    DEQUANTIZE_FIELD_NUMBER: _ClassVar[int]
    FROM_LIKE_FIELD_NUMBER: _ClassVar[int]
    GGUF_JSON_FIELD_NUMBER: _ClassVar[int]
    preset: str
    rules: _containers.RepeatedCompositeFieldContainer[Rule]
    names: _containers.ScalarMap[str, str]
    dtype: str
    overflow: str
    config_json: str
    keep_config: bool
    file_stem: str
    require_json: str
    quantize: str
    dequantize: bool
    from_like: _containers.RepeatedScalarFieldContainer[str]
    gguf_json: str
    def __init__(self, preset: _Optional[str] = ..., rules: _Optional[_Iterable[_Union[Rule, _Mapping]]] = ..., names: _Optional[_Mapping[str, str]] = ..., dtype: _Optional[str] = ..., overflow: _Optional[str] = ..., config_json: _Optional[str] = ..., keep_config: bool = ..., file_stem: _Optional[str] = ..., require_json: _Optional[str] = ..., quantize: _Optional[str] = ..., dequantize: bool = ..., from_like: _Optional[_Iterable[str]] = ..., gguf_json: _Optional[str] = ...) -> None: ...
