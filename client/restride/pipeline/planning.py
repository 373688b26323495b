"""Plans a model's file with one PlanPack call, which carries no data."""

from collections.abc import Iterator, Sequence

from restride.errors import warn
from restride.formats.source import Source
from restride.manifest.marks import mark_file
from restride.pipeline.evidence import describe_source
from restride.remote.protocol.operations import PLAN_PACK
from restride.remote.transport.interface import Session
from restride.v1.pack_pb2 import Manifest, PackOptions, PlanPackRequest, PreparedFile
from restride.v1.tensor_pb2 import NamedTensor


def plan_file(session: Session, model: Source, options: PackOptions, format: str) -> Manifest:
    """The manifest of the file, but for its digests."""
    manifest, warnings = plan_bundle(session, model, options)
    for warning in warnings:
        warn(warning)
    set_format(manifest, format)
    return manifest


def plan_bundle(session: Session, model: Source, options: PackOptions) -> tuple[Manifest, Sequence[str]]:
    """Also gives the warnings about the recipe."""
    request = PlanPackRequest(options=options, tensors=named_tensors(model))
    request.options.config_json = model.config_json
    describe_source(model, request.options)
    if model.graph is not None:
        request.options.graph.CopyFrom(model.graph)
    response, _ = session.invoke(PLAN_PACK, request)
    manifest = Manifest()
    manifest.CopyFrom(response.manifest)
    describe_file(model, manifest.file)
    mark_file(manifest)
    return manifest, list(response.warnings)


def set_format(manifest: Manifest, format: str) -> None:
    manifest.file.format = format
    if format != "bundle":  # With one entry per name, only elements are aligned.
        manifest.alignment_bytes = 1


def named_tensors(model: Source) -> Iterator[NamedTensor]:
    for stored in model.tensors:
        named = NamedTensor(name=stored.name, tied_to=stored.tied_to)
        tensor = named.tensor
        tensor.dtype, tensor.packed_bits = stored.dtype.code, stored.packed_bits
        tensor.shape.extend(stored.shape)
        if stored.layout:
            tensor.layout = stored.layout
            tensor.sizes.update(stored.sizes)
        if stored.quantization is not None:
            tensor.quantization.CopyFrom(stored.quantization)
        yield named


def describe_file(model: Source, file: PreparedFile) -> None:
    """What a bundle records of its source, besides the tensors."""
    file.format, file.config_json = "bundle", model.config_json
    file.metadata.update(model.metadata)
    file.left_out.extend(model.left_out)
    if model.safetensors_header is not None:
        file.source_header = model.safetensors_header
    if model.graph is not None:
        file.graph = model.graph.SerializeToString(deterministic=True)
