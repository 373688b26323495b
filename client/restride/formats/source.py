"""What every format gives, and what one that is written takes besides the tensors."""

import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from restride.errors import Error, InputError, sanitize
from restride.io.memory_map import read_chunks
from restride.manifest.marks import stated_metadata
from restride.mapping.interfaces import Conversion, Reader
from restride.mapping.tensor_map import TensorMap
from restride.mapping.windows import ArrayReader
from restride.reasons import Reason
from restride.tensors import layout
from restride.tensors.dtypes import Array, DType
from restride.tensors.spec import TensorSpec, checked_spec
from restride.v1.graph_pb2 import Graph
from restride.v1.pack_pb2 import Manifest, ManifestEntry
from restride.v1.tensor_pb2 import Quantization

MAX_FILE_BYTES = 5_000_000_000

Files = Mapping[str, Callable[[], Iterable[bytes]]]
"""What reads each of a model's other files, by its name."""


class EntryUndecidedError(InputError):
    """Several entries of a checkpoint could be the model, so it needs a key."""


class StoredTensor(NamedTuple):
    name: str
    dtype: DType
    shape: tuple[int, ...]
    open: Callable[[], Reader]
    quantization: Quantization | None = None
    tied_to: str | None = None
    """The name of the first tensor that has the same memory, unless that is this one."""
    layout: str = ""
    sizes: Mapping[str, int] = {}
    format: str = ""
    """The quantized format whose codes it holds, if a manifest or a GGUF file says so."""
    decoded_from: str = ""
    """The quantized format that its values are decoded from."""
    is_merged: bool = False
    """Whether an adapter changes or replaces it."""
    is_applied: bool = False
    """Whether a function of the caller's changes it."""

    @property
    def spec(self) -> TensorSpec:
        return checked_spec(self.dtype, self.shape)

    def read(self) -> Array:
        """The values, mapped from the file where it allows. For a dtype with blocks, their bytes."""
        return self.open().read().view(self.dtype.numpy)


def with_ties(tensors: Iterable[StoredTensor], tie_keys: Iterable[Hashable]) -> list[StoredTensor]:
    """Ties each tensor to the first that has its key, in place of any tie that it had."""
    firsts, tied = dict[Hashable, str](), []
    for tensor, key in zip(tensors, tie_keys, strict=True):
        first = firsts.setdefault(key, tensor.name)
        tied_to = None if first == tensor.name else first
        tied.append(tensor if tied_to == tensor.tied_to else tensor._replace(tied_to=tied_to))
    return tied


def loading(load: Callable[[], Array]) -> Callable[[], Reader]:
    """The `open` of a tensor that comes as one array."""
    return lambda: ArrayReader(load())


class Companions(NamedTuple):
    """The files that belong to a model besides its weights and its config.json."""

    paths: Mapping[str, Path] = {}
    """By their names in the model's folder."""
    left_out: Sequence[str] = ()
    """The folder's other files, and its other subfolders with a / after them."""

    def files(self) -> Files:
        return {name: partial(read_chunks, path) for name, path in self.paths.items()}


@dataclass(frozen=True, slots=True)
class Source:
    """A model, from a file or from memory. It stands for the tensors that it holds."""

    tensors: Sequence[StoredTensor]
    graph: Graph | None = None
    config_json: str = ""
    safetensors_header: str | None = None
    """Verbatim, if the source is one plain safetensors file."""
    metadata: Mapping[str, str] = field(default_factory=dict)
    """What a safetensors file of these tensors should say under `__metadata__`."""
    left_out: Sequence[str] = ()
    """The names of entries that are no part of the model, such as a checkpoint's epoch."""
    manifest: Manifest | None = None
    """If Restride wrote it."""
    made_by: TensorMap | None = None
    """The map that `manifest` stores."""
    title: str = ""
    """The path as it was given, for messages."""
    path: Path | None = None
    """Of its file, or of its index."""
    given: Mapping[str, Any] = field(default_factory=dict)
    """The caller's own objects, if it is in memory."""
    module: Any = None
    """A `torch.nn.Module` whose layers' classes tell roles."""
    companions: Companions = field(default_factory=Companions)
    """Only if they were asked for."""
    file_stem: str = ""
    """How the name of its weights file must begin, if not with "model"."""
    without_data: Mapping[str, InputError] = field(default_factory=dict)
    """The tensors of a file that have only a shape, each with the refusal for a job that needs its values."""
    stored_bytes: int = 0
    """What its tensors took before any were decoded. 0 if none were."""
    side_file: Callable[[str], str] = lambda _: ""
    """Gives the text of a file beside its config.json, such as hf_quant_config.json. Empty if there is none."""
    is_of_ranks: bool = False
    """Whether it is a checkpoint of many ranks."""
    has_base: bool = False
    """Whether its config comes from a model folder that the caller named."""

    def check_has_data(self, tensor_map: TensorMap) -> None:
        """Refuses a map of these tensors that reads one with no data."""
        for output in tensor_map.outputs if self.without_data else ():
            for index in output.sources:
                if error := self.without_data.get(tensor_map.inputs[index].name):
                    raise error

    def conversion(self, tensor_map: TensorMap) -> Conversion:
        """Of a map whose inputs are these tensors. If one lacks data, the first read fails, before any write."""
        check = cache(partial(self.check_has_data, tensor_map))

        def reader(index: int) -> Reader:
            check()
            return self.tensors[index].open()

        return Conversion(tensor_map, reader)


def labels_of(entry: ManifestEntry) -> dict[str, Any]:
    """The fields of a `StoredTensor` that an entry states."""
    # Another rule may well read a merged axis with other sizes, but padding is always padding.
    sizes = dict(entry.sizes) if entry.layout and layout.parse(entry.layout).has_blocks else {}
    return {"layout": entry.layout, "sizes": sizes, "format": entry.format}


def described_source(tensors: Sequence[StoredTensor], manifest: Manifest, made_by: TensorMap) -> Source:
    """The tensors of a file that Restride wrote, labelled with the layouts that its manifest states."""
    labels = {entry.name: labels_of(entry) for entry in manifest.tensors if entry.layout or entry.format}
    labelled = [tensor._replace(**labels[tensor.name]) if tensor.name in labels else tensor for tensor in tensors]
    return Source(labelled, metadata=stated_metadata(manifest), manifest=manifest, made_by=made_by)


class Opening(NamedTuple):
    """What a format may need in order to read a model."""

    run_init_net: Callable[[Graph], Mapping[str, StoredTensor]]
    """Gives the blobs that the operators of a Caffe2 init net compute."""
    open_shard: Callable[[Path], Source]
    """Reads another file, of any format."""
    key: str | None = None
    """The entry of a checkpoint that holds the model."""


@contextmanager
def within_memory(model: object) -> Iterator[None]:
    """Refuses a model that does not fit in memory. A sparse, broadcast or compressed tensor may dwarf its file."""
    try:
        yield
    except MemoryError as error:
        subject = model if isinstance(model, str | os.PathLike) else "the model"
        message = f"{sanitize(subject)}: reading it takes more memory than there is. {sanitize(error)}"
        raise Error(Reason.OUT_OF_MEMORY, message.rstrip(), "RESOURCE_EXHAUSTED") from None


class Contents(NamedTuple):
    """A format that has no place for one of these ignores it."""

    config: Mapping[str, Any] | None = None
    companions: Files = MappingProxyType({})
    file_stem: str = "model"
    max_file_bytes: int = MAX_FILE_BYTES
    """The most tensor data in one file of a folder. A larger tensor gets a file of its own."""
    gguf_metadata: Mapping[str, bytes] = {}
