from restride.v1 import device_pb2 as _device_pb2
from restride.v1 import evidence_pb2 as _evidence_pb2
from restride.v1 import exchange_pb2 as _exchange_pb2
from restride.v1 import pack_pb2 as _pack_pb2
from restride.v1 import recipe_pb2 as _recipe_pb2
from restride.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Target(_message.Message):
    __slots__ = ("device_type", "recipe")
    DEVICE_TYPE_FIELD_NUMBER: _ClassVar[int]
    RECIPE_FIELD_NUMBER: _ClassVar[int]
    device_type: _device_pb2.DeviceType
    recipe: _recipe_pb2.Recipe
    def __init__(self, device_type: _Optional[_Union[_device_pb2.DeviceType, str]] = ..., recipe: _Optional[_Union[_recipe_pb2.Recipe, _Mapping]] = ...) -> None: ...

class ModelFiles(_message.Message):
    __slots__ = ("contents", "evidence")
    class ContentsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    CONTENTS_FIELD_NUMBER: _ClassVar[int]
    EVIDENCE_FIELD_NUMBER: _ClassVar[int]
    contents: _containers.ScalarMap[str, bytes]
    evidence: _evidence_pb2.RoleEvidence
    def __init__(self, contents: _Optional[_Mapping[str, bytes]] = ..., evidence: _Optional[_Union[_evidence_pb2.RoleEvidence, _Mapping]] = ...) -> None: ...

class PublishHeader(_message.Message):
    __slots__ = ("name", "publish_id", "after_version", "tensors", "file", "targets", "keep", "files", "clears_targets")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PUBLISH_ID_FIELD_NUMBER: _ClassVar[int]
    AFTER_VERSION_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    CLEARS_TARGETS_FIELD_NUMBER: _ClassVar[int]
    name: str
    publish_id: str
    after_version: int
    tensors: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.NamedTensor]
    file: _pack_pb2.PreparedFile
    targets: _containers.RepeatedCompositeFieldContainer[Target]
    keep: int
    files: ModelFiles
    clears_targets: bool
    def __init__(self, name: _Optional[str] = ..., publish_id: _Optional[str] = ..., after_version: _Optional[int] = ..., tensors: _Optional[_Iterable[_Union[_tensor_pb2.NamedTensor, _Mapping]]] = ..., file: _Optional[_Union[_pack_pb2.PreparedFile, _Mapping]] = ..., targets: _Optional[_Iterable[_Union[Target, _Mapping]]] = ..., keep: _Optional[int] = ..., files: _Optional[_Union[ModelFiles, _Mapping]] = ..., clears_targets: bool = ...) -> None: ...

class PublishEnd(_message.Message):
    __slots__ = ("total_bytes", "digest")
    TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    total_bytes: int
    digest: str
    def __init__(self, total_bytes: _Optional[int] = ..., digest: _Optional[str] = ...) -> None: ...

class PublishRequest(_message.Message):
    __slots__ = ("header", "chunk", "end", "header_part")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    HEADER_PART_FIELD_NUMBER: _ClassVar[int]
    header: PublishHeader
    chunk: _exchange_pb2.Chunk
    end: PublishEnd
    header_part: _exchange_pb2.HeaderPart
    def __init__(self, header: _Optional[_Union[PublishHeader, _Mapping]] = ..., chunk: _Optional[_Union[_exchange_pb2.Chunk, _Mapping]] = ..., end: _Optional[_Union[PublishEnd, _Mapping]] = ..., header_part: _Optional[_Union[_exchange_pb2.HeaderPart, _Mapping]] = ...) -> None: ...

class PublishResponse(_message.Message):
    __slots__ = ("after_version", "version", "failure_message", "warnings")
    AFTER_VERSION_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    FAILURE_MESSAGE_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    after_version: int
    version: int
    failure_message: str
    warnings: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, after_version: _Optional[int] = ..., version: _Optional[int] = ..., failure_message: _Optional[str] = ..., warnings: _Optional[_Iterable[str]] = ...) -> None: ...

class FetchRequest(_message.Message):
    __slots__ = ("name", "version", "options", "device_type", "offset_bytes", "length_bytes", "accepts_mapping", "dry_run", "with_files", "with_manifest", "have_version", "recheck")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_TYPE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_BYTES_FIELD_NUMBER: _ClassVar[int]
    LENGTH_BYTES_FIELD_NUMBER: _ClassVar[int]
    ACCEPTS_MAPPING_FIELD_NUMBER: _ClassVar[int]
    DRY_RUN_FIELD_NUMBER: _ClassVar[int]
    WITH_FILES_FIELD_NUMBER: _ClassVar[int]
    WITH_MANIFEST_FIELD_NUMBER: _ClassVar[int]
    HAVE_VERSION_FIELD_NUMBER: _ClassVar[int]
    RECHECK_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: int
    options: _pack_pb2.PackOptions
    device_type: _device_pb2.DeviceType
    offset_bytes: int
    length_bytes: int
    accepts_mapping: bool
    dry_run: bool
    with_files: bool
    with_manifest: bool
    have_version: int
    recheck: bool
    def __init__(self, name: _Optional[str] = ..., version: _Optional[int] = ..., options: _Optional[_Union[_pack_pb2.PackOptions, _Mapping]] = ..., device_type: _Optional[_Union[_device_pb2.DeviceType, str]] = ..., offset_bytes: _Optional[int] = ..., length_bytes: _Optional[int] = ..., accepts_mapping: bool = ..., dry_run: bool = ..., with_files: bool = ..., with_manifest: bool = ..., have_version: _Optional[int] = ..., recheck: bool = ...) -> None: ...

class Difference(_message.Message):
    __slots__ = ("tensor", "base_digest", "offset_bytes", "size_bytes")
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    BASE_DIGEST_FIELD_NUMBER: _ClassVar[int]
    OFFSET_BYTES_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    tensor: int
    base_digest: str
    offset_bytes: int
    size_bytes: int
    def __init__(self, tensor: _Optional[int] = ..., base_digest: _Optional[str] = ..., offset_bytes: _Optional[int] = ..., size_bytes: _Optional[int] = ...) -> None: ...

class Differences(_message.Message):
    __slots__ = ("tensors", "start_bytes", "saved_bytes")
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    START_BYTES_FIELD_NUMBER: _ClassVar[int]
    SAVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[Difference]
    start_bytes: int
    saved_bytes: int
    def __init__(self, tensors: _Optional[_Iterable[_Union[Difference, _Mapping]]] = ..., start_bytes: _Optional[int] = ..., saved_bytes: _Optional[int] = ...) -> None: ...

class CachedFile(_message.Message):
    __slots__ = ("folder", "name", "inode", "modified_ns")
    FOLDER_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    INODE_FIELD_NUMBER: _ClassVar[int]
    MODIFIED_NS_FIELD_NUMBER: _ClassVar[int]
    folder: bytes
    name: str
    inode: int
    modified_ns: int
    def __init__(self, folder: _Optional[bytes] = ..., name: _Optional[str] = ..., inode: _Optional[int] = ..., modified_ns: _Optional[int] = ...) -> None: ...

class FetchHeader(_message.Message):
    __slots__ = ("version", "size_bytes", "digest", "cached", "manifest", "files", "recipe", "warnings", "differences")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    CACHED_FIELD_NUMBER: _ClassVar[int]
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    RECIPE_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    DIFFERENCES_FIELD_NUMBER: _ClassVar[int]
    version: int
    size_bytes: int
    digest: str
    cached: CachedFile
    manifest: _pack_pb2.Manifest
    files: ModelFiles
    recipe: _recipe_pb2.Recipe
    warnings: _containers.RepeatedScalarFieldContainer[str]
    differences: Differences
    def __init__(self, version: _Optional[int] = ..., size_bytes: _Optional[int] = ..., digest: _Optional[str] = ..., cached: _Optional[_Union[CachedFile, _Mapping]] = ..., manifest: _Optional[_Union[_pack_pb2.Manifest, _Mapping]] = ..., files: _Optional[_Union[ModelFiles, _Mapping]] = ..., recipe: _Optional[_Union[_recipe_pb2.Recipe, _Mapping]] = ..., warnings: _Optional[_Iterable[str]] = ..., differences: _Optional[_Union[Differences, _Mapping]] = ...) -> None: ...

class FetchResponse(_message.Message):
    __slots__ = ("header", "chunk", "end", "failure_message")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    FAILURE_MESSAGE_FIELD_NUMBER: _ClassVar[int]
    header: FetchHeader
    chunk: _exchange_pb2.Chunk
    end: _exchange_pb2.End
    failure_message: str
    def __init__(self, header: _Optional[_Union[FetchHeader, _Mapping]] = ..., chunk: _Optional[_Union[_exchange_pb2.Chunk, _Mapping]] = ..., end: _Optional[_Union[_exchange_pb2.End, _Mapping]] = ..., failure_message: _Optional[str] = ...) -> None: ...

class WatchRequest(_message.Message):
    __slots__ = ("name", "after_version")
    NAME_FIELD_NUMBER: _ClassVar[int]
    AFTER_VERSION_FIELD_NUMBER: _ClassVar[int]
    name: str
    after_version: int
    def __init__(self, name: _Optional[str] = ..., after_version: _Optional[int] = ...) -> None: ...

class WatchResponse(_message.Message):
    __slots__ = ("version",)
    VERSION_FIELD_NUMBER: _ClassVar[int]
    version: int
    def __init__(self, version: _Optional[int] = ...) -> None: ...

class ListRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListResponse(_message.Message):
    __slots__ = ("name", "versions")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    name: str
    versions: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., versions: _Optional[_Iterable[int]] = ...) -> None: ...

class DeleteRequest(_message.Message):
    __slots__ = ("name", "version", "all_versions")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    ALL_VERSIONS_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: int
    all_versions: bool
    def __init__(self, name: _Optional[str] = ..., version: _Optional[int] = ..., all_versions: bool = ...) -> None: ...

class DeleteResponse(_message.Message):
    __slots__ = ("versions",)
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    versions: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, versions: _Optional[_Iterable[int]] = ...) -> None: ...
