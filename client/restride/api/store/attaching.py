"""What a version stores besides its tensors."""

from restride import limits
from restride.api.store.fetching import Weights
from restride.errors import InputError, sanitize
from restride.formats.folder.listing import VOCABULARY
from restride.formats.source import Source
from restride.io.memory_map import read_chunks
from restride.manifest.marks import SHARD_KEY, UNFIT_CONFIG_KEY, stated_metadata
from restride.pipeline.evidence import evidence_of, remembered_manifest
from restride.reasons import Reason
from restride.recipes.config import cast_dtype, stating_dtype
from restride.remote.transport.interface import Session
from restride.tensors.spec import spec_of
from restride.v1.model_pb2 import FetchRequest, PublishHeader
from restride.v1.pack_pb2 import Manifest
from restride.values.schemes import SIDE_FILES


def attach(model: Source, header: PublishHeader) -> None:
    """Adds the model's companions, and what is known of its roles and of how it was made."""
    files = header.files
    if made := remembered_manifest(model.given.values()):
        marks = stated_metadata(made)
        header.file.metadata.update({key: marks[key] for key in (SHARD_KEY, UNFIT_CONFIG_KEY) if key in marks})
    if (evidence := evidence_of(model)).ByteSize():
        files.evidence.CopyFrom(evidence)
    total_bytes = 0
    for name, path in model.companions.paths.items():
        chunks = []
        for chunk in read_chunks(path):
            if (total_bytes := total_bytes + len(chunk)) > limits.HEADER_BYTES.most:
                raise InputError(
                    Reason.LIMIT_EXCEEDED,
                    f"{sanitize(model.title)}: with {sanitize(name)}, the files beside the model's weights take more "
                    f"than the {limits.HEADER_BYTES.most} bytes that a version holds. Move large weights out of the "
                    "folder, and publish them under a name of their own.",
                )
            chunks.append(chunk)
        files.contents[name] = b"".join(chunks)


def origin_config(weights: Weights, model: Source) -> str | None:
    """None unless the model is still the one that was fetched, and has no config of its own."""
    manifest, file = weights.manifest, weights.manifest.file
    shapes = {tensor.name: tensor.shape for tensor in model.tensors}
    if model.config_json or shapes != {entry.name: spec_of(entry).shape for entry in manifest.tensors}:
        return None
    config = file.converted_config_json if file.HasField("converted_config_json") else file.config_json
    return stating_dtype(config, cast_dtype(manifest))


def _is_made_from(manifest: Manifest, stored: Manifest) -> bool:
    if not any(source.decoded_from for source in manifest.sources):
        return (stored.sources, stored.file.config_json) == (manifest.sources, manifest.file.config_json)
    plain = {source.name for source in manifest.sources if not source.decoded_from}
    return plain <= {source.name for source in stored.sources} and manifest.source_bytes == sum(
        entry.size_bytes for entry in stored.tensors if not entry.HasField("tied_to")
    )


def attach_origin(session: Session, weights: Weights, header: PublishHeader) -> None:
    """Fetched tensors keep the files of their own version, which need not be the newest. An adapter's files win."""
    manifest, file = weights.manifest, weights.manifest.file
    request = FetchRequest(
        name=weights.name or header.name, version=weights.version, length_bytes=0, with_files=True, with_manifest=True
    )
    try:
        with session.transport.models().fetch(session, request) as fetched:
            stored = fetched.header
    except InputError as error:
        if error.reason != Reason.MODEL_NOT_FOUND:
            raise
        return
    # The weights may come from another store, whose version has the same name and number.
    if _is_made_from(manifest, stored.manifest):
        own, is_decoded = header.files.contents, any(source.decoded_from for source in manifest.sources)
        has_tokenizer = "tokenizer.json" in own
        for name, content in stored.files.contents.items():
            if not (name in own or (is_decoded and name in SIDE_FILES) or (has_tokenizer and VOCABULARY.match(name))):
                own[name] = content
        header.file.file_stem = file.file_stem
        if stored.digest == file.digest:
            header.file.graph = file.graph
            header.file.metadata.update(file.metadata)
            if not header.files.evidence.layers:
                header.files.evidence.CopyFrom(stored.files.evidence)
