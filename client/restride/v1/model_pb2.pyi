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

class SentFile(_message.Message):
    __slots__ = ("name", "size_bytes")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    name: str
    size_bytes: int
    def __init__(self, name: _Optional[str] = ..., size_bytes: _Optional[int] = ...) -> None: ...

class Piece(_message.Message):
    __slots__ = ("tensor", "start", "shape")
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    tensor: int
    start: _containers.RepeatedScalarFieldContainer[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, tensor: _Optional[int] = ..., start: _Optional[_Iterable[int]] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...

class PublishPart(_message.Message):
    __slots__ = ("pieces",)
    PIECES_FIELD_NUMBER: _ClassVar[int]
    pieces: _containers.RepeatedCompositeFieldContainer[Piece]
    def __init__(self, pieces: _Optional[_Iterable[_Union[Piece, _Mapping]]] = ...) -> None: ...

class PublishHeader(_message.Message):
    __slots__ = ("name", "publish_id", "after_version", "tensors", "file", "targets", "keep", "files", "clears_targets", "sends_items", "sent_files", "step", "force", "metadata_json", "part", "part_ids", "abandons_parts", "shares_nothing")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PUBLISH_ID_FIELD_NUMBER: _ClassVar[int]
    AFTER_VERSION_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    CLEARS_TARGETS_FIELD_NUMBER: _ClassVar[int]
    SENDS_ITEMS_FIELD_NUMBER: _ClassVar[int]
    SENT_FILES_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    FORCE_FIELD_NUMBER: _ClassVar[int]
    METADATA_JSON_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    PART_IDS_FIELD_NUMBER: _ClassVar[int]
    ABANDONS_PARTS_FIELD_NUMBER: _ClassVar[int]
    SHARES_NOTHING_FIELD_NUMBER: _ClassVar[int]
    name: str
    publish_id: str
    after_version: int
    tensors: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.NamedTensor]
    file: _pack_pb2.PreparedFile
    targets: _containers.RepeatedCompositeFieldContainer[Target]
    keep: int
    files: ModelFiles
    clears_targets: bool
    sends_items: bool
    sent_files: _containers.RepeatedCompositeFieldContainer[SentFile]
    step: int
    force: bool
    metadata_json: str
    part: PublishPart
    part_ids: _containers.RepeatedScalarFieldContainer[str]
    abandons_parts: bool
    shares_nothing: bool
    def __init__(self, name: _Optional[str] = ..., publish_id: _Optional[str] = ..., after_version: _Optional[int] = ..., tensors: _Optional[_Iterable[_Union[_tensor_pb2.NamedTensor, _Mapping]]] = ..., file: _Optional[_Union[_pack_pb2.PreparedFile, _Mapping]] = ..., targets: _Optional[_Iterable[_Union[Target, _Mapping]]] = ..., keep: _Optional[int] = ..., files: _Optional[_Union[ModelFiles, _Mapping]] = ..., clears_targets: bool = ..., sends_items: bool = ..., sent_files: _Optional[_Iterable[_Union[SentFile, _Mapping]]] = ..., step: _Optional[int] = ..., force: bool = ..., metadata_json: _Optional[str] = ..., part: _Optional[_Union[PublishPart, _Mapping]] = ..., part_ids: _Optional[_Iterable[str]] = ..., abandons_parts: bool = ..., shares_nothing: bool = ...) -> None: ...

class PublishEnd(_message.Message):
    __slots__ = ("total_bytes", "digest")
    TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    total_bytes: int
    digest: str
    def __init__(self, total_bytes: _Optional[int] = ..., digest: _Optional[str] = ...) -> None: ...

class PublishRequest(_message.Message):
    __slots__ = ("header", "chunk", "end", "header_part", "padding")
    HEADER_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    HEADER_PART_FIELD_NUMBER: _ClassVar[int]
    PADDING_FIELD_NUMBER: _ClassVar[int]
    header: PublishHeader
    chunk: _exchange_pb2.Chunk
    end: PublishEnd
    header_part: _exchange_pb2.HeaderPart
    padding: bytes
    def __init__(self, header: _Optional[_Union[PublishHeader, _Mapping]] = ..., chunk: _Optional[_Union[_exchange_pb2.Chunk, _Mapping]] = ..., end: _Optional[_Union[PublishEnd, _Mapping]] = ..., header_part: _Optional[_Union[_exchange_pb2.HeaderPart, _Mapping]] = ..., padding: _Optional[bytes] = ...) -> None: ...

class PublishResponse(_message.Message):
    __slots__ = ("after_version", "version", "failure_message", "base_digests", "part_id", "warnings")
    AFTER_VERSION_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    FAILURE_MESSAGE_FIELD_NUMBER: _ClassVar[int]
    BASE_DIGESTS_FIELD_NUMBER: _ClassVar[int]
    PART_ID_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    after_version: int
    version: int
    failure_message: str
    base_digests: bytes
    part_id: str
    warnings: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, after_version: _Optional[int] = ..., version: _Optional[int] = ..., failure_message: _Optional[str] = ..., base_digests: _Optional[bytes] = ..., part_id: _Optional[str] = ..., warnings: _Optional[_Iterable[str]] = ...) -> None: ...

class FetchRequest(_message.Message):
    __slots__ = ("name", "version", "options", "device_type", "offset_bytes", "length_bytes", "accepts_mapping", "dry_run", "with_files", "with_manifest", "have_version", "recheck", "tag", "accepts_early")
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
    TAG_FIELD_NUMBER: _ClassVar[int]
    ACCEPTS_EARLY_FIELD_NUMBER: _ClassVar[int]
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
    tag: str
    accepts_early: bool
    def __init__(self, name: _Optional[str] = ..., version: _Optional[int] = ..., options: _Optional[_Union[_pack_pb2.PackOptions, _Mapping]] = ..., device_type: _Optional[_Union[_device_pb2.DeviceType, str]] = ..., offset_bytes: _Optional[int] = ..., length_bytes: _Optional[int] = ..., accepts_mapping: bool = ..., dry_run: bool = ..., with_files: bool = ..., with_manifest: bool = ..., have_version: _Optional[int] = ..., recheck: bool = ..., tag: _Optional[str] = ..., accepts_early: bool = ...) -> None: ...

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
    __slots__ = ("version", "size_bytes", "digest", "cached", "manifest", "files", "recipe", "warnings", "differences", "is_early", "data_start_bytes")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    CACHED_FIELD_NUMBER: _ClassVar[int]
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    RECIPE_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    DIFFERENCES_FIELD_NUMBER: _ClassVar[int]
    IS_EARLY_FIELD_NUMBER: _ClassVar[int]
    DATA_START_BYTES_FIELD_NUMBER: _ClassVar[int]
    version: int
    size_bytes: int
    digest: str
    cached: CachedFile
    manifest: _pack_pb2.Manifest
    files: ModelFiles
    recipe: _recipe_pb2.Recipe
    warnings: _containers.RepeatedScalarFieldContainer[str]
    differences: Differences
    is_early: bool
    data_start_bytes: int
    def __init__(self, version: _Optional[int] = ..., size_bytes: _Optional[int] = ..., digest: _Optional[str] = ..., cached: _Optional[_Union[CachedFile, _Mapping]] = ..., manifest: _Optional[_Union[_pack_pb2.Manifest, _Mapping]] = ..., files: _Optional[_Union[ModelFiles, _Mapping]] = ..., recipe: _Optional[_Union[_recipe_pb2.Recipe, _Mapping]] = ..., warnings: _Optional[_Iterable[str]] = ..., differences: _Optional[_Union[Differences, _Mapping]] = ..., is_early: bool = ..., data_start_bytes: _Optional[int] = ...) -> None: ...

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
    __slots__ = ("name", "after_version", "tag")
    NAME_FIELD_NUMBER: _ClassVar[int]
    AFTER_VERSION_FIELD_NUMBER: _ClassVar[int]
    TAG_FIELD_NUMBER: _ClassVar[int]
    name: str
    after_version: int
    tag: str
    def __init__(self, name: _Optional[str] = ..., after_version: _Optional[int] = ..., tag: _Optional[str] = ...) -> None: ...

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

class VersionsRequest(_message.Message):
    __slots__ = ("name", "tag")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TAG_FIELD_NUMBER: _ClassVar[int]
    name: str
    tag: str
    def __init__(self, name: _Optional[str] = ..., tag: _Optional[str] = ...) -> None: ...

class VersionsResponse(_message.Message):
    __slots__ = ("version", "published_at", "size_bytes", "step", "metadata_json", "tags")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    PUBLISHED_AT_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    METADATA_JSON_FIELD_NUMBER: _ClassVar[int]
    TAGS_FIELD_NUMBER: _ClassVar[int]
    version: int
    published_at: str
    size_bytes: int
    step: int
    metadata_json: str
    tags: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, version: _Optional[int] = ..., published_at: _Optional[str] = ..., size_bytes: _Optional[int] = ..., step: _Optional[int] = ..., metadata_json: _Optional[str] = ..., tags: _Optional[_Iterable[str]] = ...) -> None: ...

class TagRequest(_message.Message):
    __slots__ = ("name", "tag", "version", "removes")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TAG_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    REMOVES_FIELD_NUMBER: _ClassVar[int]
    name: str
    tag: str
    version: int
    removes: bool
    def __init__(self, name: _Optional[str] = ..., tag: _Optional[str] = ..., version: _Optional[int] = ..., removes: bool = ...) -> None: ...

class TagResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
