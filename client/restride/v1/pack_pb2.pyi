from restride.v1 import device_pb2 as _device_pb2
from restride.v1 import evidence_pb2 as _evidence_pb2
from restride.v1 import graph_pb2 as _graph_pb2
from restride.v1 import map_pb2 as _map_pb2
from restride.v1 import recipe_pb2 as _recipe_pb2
from restride.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PartShape(_message.Message):
    __slots__ = ("shape",)
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, shape: _Optional[_Iterable[int]] = ...) -> None: ...

class PlanOffsetsRequest(_message.Message):
    __slots__ = ("parts", "itemsize_bytes", "alignment_bytes")
    PARTS_FIELD_NUMBER: _ClassVar[int]
    ITEMSIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    ALIGNMENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    parts: _containers.RepeatedCompositeFieldContainer[PartShape]
    itemsize_bytes: int
    alignment_bytes: int
    def __init__(self, parts: _Optional[_Iterable[_Union[PartShape, _Mapping]]] = ..., itemsize_bytes: _Optional[int] = ..., alignment_bytes: _Optional[int] = ...) -> None: ...

class PlanOffsetsResponse(_message.Message):
    __slots__ = ("offsets_elements",)
    OFFSETS_ELEMENTS_FIELD_NUMBER: _ClassVar[int]
    offsets_elements: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, offsets_elements: _Optional[_Iterable[int]] = ...) -> None: ...

class PackFlatRequest(_message.Message):
    __slots__ = ("parts", "offsets_elements")
    PARTS_FIELD_NUMBER: _ClassVar[int]
    OFFSETS_ELEMENTS_FIELD_NUMBER: _ClassVar[int]
    parts: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Tensor]
    offsets_elements: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, parts: _Optional[_Iterable[_Union[_tensor_pb2.Tensor, _Mapping]]] = ..., offsets_elements: _Optional[_Iterable[int]] = ...) -> None: ...

class PackFlatResponse(_message.Message):
    __slots__ = ("flat",)
    FLAT_FIELD_NUMBER: _ClassVar[int]
    flat: _tensor_pb2.Tensor
    def __init__(self, flat: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...

class SplitFlatRequest(_message.Message):
    __slots__ = ("flat", "offsets_elements", "parts")
    FLAT_FIELD_NUMBER: _ClassVar[int]
    OFFSETS_ELEMENTS_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    flat: _tensor_pb2.Tensor
    offsets_elements: _containers.RepeatedScalarFieldContainer[int]
    parts: _containers.RepeatedCompositeFieldContainer[PartShape]
    def __init__(self, flat: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., offsets_elements: _Optional[_Iterable[int]] = ..., parts: _Optional[_Iterable[_Union[PartShape, _Mapping]]] = ...) -> None: ...

class SplitFlatResponse(_message.Message):
    __slots__ = ("parts",)
    PARTS_FIELD_NUMBER: _ClassVar[int]
    parts: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Tensor]
    def __init__(self, parts: _Optional[_Iterable[_Union[_tensor_pb2.Tensor, _Mapping]]] = ...) -> None: ...

class CropAxis(_message.Message):
    __slots__ = ("size", "bounds")
    SIZE_FIELD_NUMBER: _ClassVar[int]
    BOUNDS_FIELD_NUMBER: _ClassVar[int]
    size: int
    bounds: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, size: _Optional[int] = ..., bounds: _Optional[_Iterable[int]] = ...) -> None: ...

class Crop(_message.Message):
    __slots__ = ("axes",)
    AXES_FIELD_NUMBER: _ClassVar[int]
    axes: _containers.RepeatedCompositeFieldContainer[CropAxis]
    def __init__(self, axes: _Optional[_Iterable[_Union[CropAxis, _Mapping]]] = ...) -> None: ...

class PackOptions(_message.Message):
    __slots__ = ("alignment_bytes", "device", "recipe", "max_bucket_bytes", "graph", "config_json", "dtype", "overflow", "shard", "dtypes", "quantize", "dequantize", "crops", "evidence")
    class DtypesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _tensor_pb2.DataType
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_tensor_pb2.DataType, str]] = ...) -> None: ...
    class CropsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Crop
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Crop, _Mapping]] = ...) -> None: ...
    ALIGNMENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    RECIPE_FIELD_NUMBER: _ClassVar[int]
    MAX_BUCKET_BYTES_FIELD_NUMBER: _ClassVar[int]
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    CONFIG_JSON_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    OVERFLOW_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    DTYPES_FIELD_NUMBER: _ClassVar[int]
    QUANTIZE_FIELD_NUMBER: _ClassVar[int]
    DEQUANTIZE_FIELD_NUMBER: _ClassVar[int]
    CROPS_FIELD_NUMBER: _ClassVar[int]
    EVIDENCE_FIELD_NUMBER: _ClassVar[int]
    alignment_bytes: int
    device: _device_pb2.DeviceOption
    recipe: _recipe_pb2.Recipe
    max_bucket_bytes: int
    graph: _graph_pb2.Graph
    config_json: str
    dtype: str
    overflow: str
    shard: _map_pb2.Shard
    dtypes: _containers.ScalarMap[str, _tensor_pb2.DataType]
    quantize: str
    dequantize: bool
    crops: _containers.MessageMap[str, Crop]
    evidence: _evidence_pb2.RoleEvidence
    def __init__(self, alignment_bytes: _Optional[int] = ..., device: _Optional[_Union[_device_pb2.DeviceOption, _Mapping]] = ..., recipe: _Optional[_Union[_recipe_pb2.Recipe, _Mapping]] = ..., max_bucket_bytes: _Optional[int] = ..., graph: _Optional[_Union[_graph_pb2.Graph, _Mapping]] = ..., config_json: _Optional[str] = ..., dtype: _Optional[str] = ..., overflow: _Optional[str] = ..., shard: _Optional[_Union[_map_pb2.Shard, _Mapping]] = ..., dtypes: _Optional[_Mapping[str, _tensor_pb2.DataType]] = ..., quantize: _Optional[str] = ..., dequantize: bool = ..., crops: _Optional[_Mapping[str, Crop]] = ..., evidence: _Optional[_Union[_evidence_pb2.RoleEvidence, _Mapping]] = ...) -> None: ...

class Bucket(_message.Message):
    __slots__ = ("dtype", "size_bytes")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    dtype: _tensor_pb2.DataType
    size_bytes: int
    def __init__(self, dtype: _Optional[_Union[_tensor_pb2.DataType, str]] = ..., size_bytes: _Optional[int] = ...) -> None: ...

class ManifestEntry(_message.Message):
    __slots__ = ("name", "source_name", "source", "shape", "transform", "quantization", "role", "reason", "bucket", "offset_bytes", "size_bytes", "tied_to", "digest", "dtype", "packed_bits", "layout", "parts", "steps", "sizes", "groups", "format", "arithmetic", "left_alone", "whole_shape")
    class SizesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    SOURCE_NAME_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    TRANSFORM_FIELD_NUMBER: _ClassVar[int]
    QUANTIZATION_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    BUCKET_FIELD_NUMBER: _ClassVar[int]
    OFFSET_BYTES_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    TIED_TO_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    PACKED_BITS_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    ARITHMETIC_FIELD_NUMBER: _ClassVar[int]
    LEFT_ALONE_FIELD_NUMBER: _ClassVar[int]
    WHOLE_SHAPE_FIELD_NUMBER: _ClassVar[int]
    name: str
    source_name: str
    source: _tensor_pb2.Tensor
    shape: _containers.RepeatedScalarFieldContainer[int]
    transform: _recipe_pb2.Transform
    quantization: _tensor_pb2.Quantization
    role: str
    reason: str
    bucket: int
    offset_bytes: int
    size_bytes: int
    tied_to: str
    digest: str
    dtype: _tensor_pb2.DataType
    packed_bits: int
    layout: str
    parts: _containers.RepeatedCompositeFieldContainer[_map_pb2.Part]
    steps: str
    sizes: _containers.ScalarMap[str, int]
    groups: int
    format: str
    arithmetic: Arithmetic
    left_alone: str
    whole_shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., source_name: _Optional[str] = ..., source: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., shape: _Optional[_Iterable[int]] = ..., transform: _Optional[_Union[_recipe_pb2.Transform, _Mapping]] = ..., quantization: _Optional[_Union[_tensor_pb2.Quantization, _Mapping]] = ..., role: _Optional[str] = ..., reason: _Optional[str] = ..., bucket: _Optional[int] = ..., offset_bytes: _Optional[int] = ..., size_bytes: _Optional[int] = ..., tied_to: _Optional[str] = ..., digest: _Optional[str] = ..., dtype: _Optional[_Union[_tensor_pb2.DataType, str]] = ..., packed_bits: _Optional[int] = ..., layout: _Optional[str] = ..., parts: _Optional[_Iterable[_Union[_map_pb2.Part, _Mapping]]] = ..., steps: _Optional[str] = ..., sizes: _Optional[_Mapping[str, int]] = ..., groups: _Optional[int] = ..., format: _Optional[str] = ..., arithmetic: _Optional[_Union[Arithmetic, _Mapping]] = ..., left_alone: _Optional[str] = ..., whole_shape: _Optional[_Iterable[int]] = ...) -> None: ...

class Arithmetic(_message.Message):
    __slots__ = ("scale", "shift", "magnitudes")
    SCALE_FIELD_NUMBER: _ClassVar[int]
    SHIFT_FIELD_NUMBER: _ClassVar[int]
    MAGNITUDES_FIELD_NUMBER: _ClassVar[int]
    scale: float
    shift: float
    magnitudes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, scale: _Optional[float] = ..., shift: _Optional[float] = ..., magnitudes: _Optional[_Iterable[int]] = ...) -> None: ...

class Encoding(_message.Message):
    __slots__ = ("weight", "tensors")
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    weight: ManifestEntry
    tensors: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, weight: _Optional[_Union[ManifestEntry, _Mapping]] = ..., tensors: _Optional[_Iterable[int]] = ...) -> None: ...

class EncodingError(_message.Message):
    __slots__ = ("mean", "worst", "worst_name")
    MEAN_FIELD_NUMBER: _ClassVar[int]
    WORST_FIELD_NUMBER: _ClassVar[int]
    WORST_NAME_FIELD_NUMBER: _ClassVar[int]
    mean: float
    worst: float
    worst_name: str
    def __init__(self, mean: _Optional[float] = ..., worst: _Optional[float] = ..., worst_name: _Optional[str] = ...) -> None: ...

class Manifest(_message.Message):
    __slots__ = ("format_version", "device_option", "alignment_bytes", "preset", "buckets", "tensors", "file", "sources", "regions", "losses", "shard", "overflow", "encodings", "encoding_error", "source_bytes", "from_like")
    FORMAT_VERSION_FIELD_NUMBER: _ClassVar[int]
    DEVICE_OPTION_FIELD_NUMBER: _ClassVar[int]
    ALIGNMENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    PRESET_FIELD_NUMBER: _ClassVar[int]
    BUCKETS_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    REGIONS_FIELD_NUMBER: _ClassVar[int]
    LOSSES_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    OVERFLOW_FIELD_NUMBER: _ClassVar[int]
    ENCODINGS_FIELD_NUMBER: _ClassVar[int]
    ENCODING_ERROR_FIELD_NUMBER: _ClassVar[int]
    SOURCE_BYTES_FIELD_NUMBER: _ClassVar[int]
    FROM_LIKE_FIELD_NUMBER: _ClassVar[int]
    format_version: int
    device_option: bytes
    alignment_bytes: int
    preset: str
    buckets: _containers.RepeatedCompositeFieldContainer[Bucket]
    tensors: _containers.RepeatedCompositeFieldContainer[ManifestEntry]
    file: PreparedFile
    sources: _containers.RepeatedCompositeFieldContainer[_map_pb2.MapSource]
    regions: _containers.RepeatedCompositeFieldContainer[_map_pb2.Region]
    losses: _containers.RepeatedCompositeFieldContainer[_map_pb2.Loss]
    shard: _map_pb2.Shard
    overflow: str
    encodings: _containers.RepeatedCompositeFieldContainer[Encoding]
    encoding_error: EncodingError
    source_bytes: int
    from_like: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, format_version: _Optional[int] = ..., device_option: _Optional[bytes] = ..., alignment_bytes: _Optional[int] = ..., preset: _Optional[str] = ..., buckets: _Optional[_Iterable[_Union[Bucket, _Mapping]]] = ..., tensors: _Optional[_Iterable[_Union[ManifestEntry, _Mapping]]] = ..., file: _Optional[_Union[PreparedFile, _Mapping]] = ..., sources: _Optional[_Iterable[_Union[_map_pb2.MapSource, _Mapping]]] = ..., regions: _Optional[_Iterable[_Union[_map_pb2.Region, _Mapping]]] = ..., losses: _Optional[_Iterable[_Union[_map_pb2.Loss, _Mapping]]] = ..., shard: _Optional[_Union[_map_pb2.Shard, _Mapping]] = ..., overflow: _Optional[str] = ..., encodings: _Optional[_Iterable[_Union[Encoding, _Mapping]]] = ..., encoding_error: _Optional[_Union[EncodingError, _Mapping]] = ..., source_bytes: _Optional[int] = ..., from_like: _Optional[_Iterable[str]] = ...) -> None: ...

class PreparedFile(_message.Message):
    __slots__ = ("format", "source_header", "config_json", "graph", "metadata", "left_out", "digest", "compressed_manifest", "converted_config_json", "folder_files", "file_stem", "left_behind")
    class MetadataEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class FolderFilesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    SOURCE_HEADER_FIELD_NUMBER: _ClassVar[int]
    CONFIG_JSON_FIELD_NUMBER: _ClassVar[int]
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    LEFT_OUT_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    COMPRESSED_MANIFEST_FIELD_NUMBER: _ClassVar[int]
    CONVERTED_CONFIG_JSON_FIELD_NUMBER: _ClassVar[int]
    FOLDER_FILES_FIELD_NUMBER: _ClassVar[int]
    FILE_STEM_FIELD_NUMBER: _ClassVar[int]
    LEFT_BEHIND_FIELD_NUMBER: _ClassVar[int]
    format: str
    source_header: str
    config_json: str
    graph: bytes
    metadata: _containers.ScalarMap[str, str]
    left_out: _containers.RepeatedScalarFieldContainer[str]
    digest: str
    compressed_manifest: bytes
    converted_config_json: str
    folder_files: _containers.ScalarMap[str, str]
    file_stem: str
    left_behind: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, format: _Optional[str] = ..., source_header: _Optional[str] = ..., config_json: _Optional[str] = ..., graph: _Optional[bytes] = ..., metadata: _Optional[_Mapping[str, str]] = ..., left_out: _Optional[_Iterable[str]] = ..., digest: _Optional[str] = ..., compressed_manifest: _Optional[bytes] = ..., converted_config_json: _Optional[str] = ..., folder_files: _Optional[_Mapping[str, str]] = ..., file_stem: _Optional[str] = ..., left_behind: _Optional[_Iterable[str]] = ...) -> None: ...

class PlanPackRequest(_message.Message):
    __slots__ = ("tensors", "options")
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.NamedTensor]
    options: PackOptions
    def __init__(self, tensors: _Optional[_Iterable[_Union[_tensor_pb2.NamedTensor, _Mapping]]] = ..., options: _Optional[_Union[PackOptions, _Mapping]] = ...) -> None: ...

class PlanPackResponse(_message.Message):
    __slots__ = ("manifest", "warnings")
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    manifest: Manifest
    warnings: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, manifest: _Optional[_Union[Manifest, _Mapping]] = ..., warnings: _Optional[_Iterable[str]] = ...) -> None: ...

class PackRequest(_message.Message):
    __slots__ = ("tensors", "options", "manifest")
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.NamedTensor]
    options: PackOptions
    manifest: Manifest
    def __init__(self, tensors: _Optional[_Iterable[_Union[_tensor_pb2.NamedTensor, _Mapping]]] = ..., options: _Optional[_Union[PackOptions, _Mapping]] = ..., manifest: _Optional[_Union[Manifest, _Mapping]] = ...) -> None: ...

class PackResponse(_message.Message):
    __slots__ = ("manifest", "buckets", "warnings")
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    BUCKETS_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    manifest: Manifest
    buckets: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Tensor]
    warnings: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, manifest: _Optional[_Union[Manifest, _Mapping]] = ..., buckets: _Optional[_Iterable[_Union[_tensor_pb2.Tensor, _Mapping]]] = ..., warnings: _Optional[_Iterable[str]] = ...) -> None: ...

class SplitRequest(_message.Message):
    __slots__ = ("manifest", "buckets")
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    BUCKETS_FIELD_NUMBER: _ClassVar[int]
    manifest: Manifest
    buckets: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Tensor]
    def __init__(self, manifest: _Optional[_Union[Manifest, _Mapping]] = ..., buckets: _Optional[_Iterable[_Union[_tensor_pb2.Tensor, _Mapping]]] = ...) -> None: ...

class SplitResponse(_message.Message):
    __slots__ = ("tensors",)
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.NamedTensor]
    def __init__(self, tensors: _Optional[_Iterable[_Union[_tensor_pb2.NamedTensor, _Mapping]]] = ...) -> None: ...
