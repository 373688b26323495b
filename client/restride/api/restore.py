"""Undoes `prepare`."""

import os

from restride.formats import safetensors
from restride.formats.locate import locate
from restride.formats.prepared import open_prepared
from restride.io.atomic import check_not_a_source, check_not_another_format, output_path
from restride.io.watching import watching_sources
from restride.pipeline.planning import plan_file
from restride.pipeline.sources import original_of
from restride.pipeline.writing import Progress, Writer
from restride.remote.transport.interface import Session
from restride.v1.pack_pb2 import Manifest, PackOptions


@watching_sources()
def restore(
    session: Session,
    prepared: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    progress: Progress | None = None,
) -> Manifest:
    """Writes the tensors of a prepared file or folder as they were before it was prepared. Every digest is checked.

    A source that was one safetensors file comes back byte for byte. Any other, sharded ones included, comes back as
    one safetensors file with the same names, shapes, dtypes and values.

    Args:
        prepared: A file or folder that `prepare` wrote.
        output: The safetensors file to write.
        progress: Called with the bytes that are done and the bytes in all.

    Returns:
        The manifest of `prepared`.

    Raises:
        restride.Error: `prepared` is damaged, its conversion lost something (`NOT_REVERSIBLE`), or `output` cannot be
            written. An existing `output` is then left as it was.

    Example:
        >>> import numpy as np, restride
        >>> client = restride.connect()
        >>> np.save("w.npy", np.zeros((2, 3)))
        >>> _ = client.prepare("w.npy", "io.safetensors", recipe={"rule": [{"match": "w", "from": "OI", "to": "IO"}]})
        >>> _ = client.restore("io.safetensors", "original.safetensors")
        >>> restride.load("original.safetensors")["w"].shape
        (2, 3)
    """
    target = output_path(output)
    check_not_another_format(target)
    file = open_prepared(locate(prepared))
    if len(file.files) > 1:  # One file of several cannot be replaced by the whole.
        check_not_a_source(target, [file.path, *(each.path for each in file.files)])
    original = original_of(session, file)
    assert original.undo is not None
    writer = Writer.converting(session, original.undo, progress)
    if original.safetensors_header is None:
        writer.write_prepared(target, plan_file(session, original, PackOptions(), "safetensors"))
    else:
        header = original.safetensors_header.encode()
        entries = safetensors.parse_header(header).entries
        spans = [(entry.begin, entry.end - entry.begin) for entry in (entries[each.name] for each in original.tensors)]
        writer.write_plain(target, safetensors.framed(header, safetensors.LENGTH_BYTES + len(header)), spans)
    return file.manifest
