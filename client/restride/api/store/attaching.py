"""What a version stores besides its tensors."""

from restride import limits
from restride.errors import InputError, sanitize
from restride.formats.source import Source
from restride.io.memory_map import read_chunks
from restride.pipeline.evidence import evidence_of
from restride.reasons import Reason
from restride.v1.model_pb2 import ModelFiles


def attach(model: Source, files: ModelFiles) -> None:
    """Fills `files` with the model's companions, and with what is known of its roles."""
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
