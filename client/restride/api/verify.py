"""Checks that a prepared file or folder is as it was written."""

import os
from pathlib import Path

from restride.errors import InputError, sanitize
from restride.formats.folder.format import check_companions
from restride.formats.locate import locate
from restride.formats.safetensors.prepared import open_prepared
from restride.io.watching import watching_sources
from restride.pipeline.run import Progress
from restride.v1.pack_pb2 import Manifest

_NAMED_TENSORS = 10


@watching_sources()
def verify(path: str | os.PathLike[str], *, progress: Progress | None = None) -> Manifest:
    """Checks that a prepared file or folder is as it was written: its headers, its padding and every digest.

    It needs no server.

    Args:
        path: A file or folder that `prepare` wrote. A folder's config and tokenizer files are checked too.
        progress: Called with the bytes that are done and the bytes in all.

    Returns:
        Its manifest.

    Raises:
        restride.Error: It is damaged, or was not prepared. The message names the damaged tensors or files.

    Example:
        >>> import numpy as np, restride
        >>> np.save("w.npy", np.zeros(3))
        >>> _ = restride.connect().prepare("w.npy", "w.safetensors")
        >>> [entry.name for entry in restride.verify("w.safetensors").tensors]
        ['w']
    """
    prepared = open_prepared(locate(path))
    entries = prepared.manifest.tensors
    damaged: list[tuple[str, InputError]] = []
    done_bytes, total_bytes = 0, sum(entry.size_bytes for entry in entries)
    for index, entry in enumerate(entries):
        try:
            prepared.checked_bytes(index)
        except InputError as error:
            damaged.append((entry.name, error))
        done_bytes += entry.size_bytes
        if progress:
            progress(done_bytes, total_bytes)
    if damaged:
        (_, first), *others = damaged
        names = ", ".join(sanitize(name) for name, _ in others[:_NAMED_TENSORS])
        more = f" and {len(others) - _NAMED_TENSORS} more" if len(others) > _NAMED_TENSORS else ""
        raise InputError(
            first.reason, first.message + (f" Also damaged: {names}{more}." if others else ""), first.status
        )
    prepared.check_padding()
    if os.path.isdir(path):
        check_companions(Path(path), prepared.manifest)
    return prepared.manifest
