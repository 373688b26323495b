"""Undoes `prepare`."""

import os
from functools import partial

from restride.errors import error_context
from restride.formats.locate import companion_readers, locate
from restride.formats.safetensors.format import write_verbatim
from restride.formats.safetensors.prepared import open_prepared
from restride.formats.table import SAFETENSORS
from restride.io.watching import watching_sources
from restride.mapping.interfaces import Conversion
from restride.mapping.invert import invert
from restride.pipeline.describe import original_of, plan_model
from restride.pipeline.outputs import output_of
from restride.pipeline.run import Progress, Runner
from restride.remote.transport.interface import Session
from restride.v1.pack_pb2 import Manifest, PackOptions
from restride.v1.recipe_pb2 import Recipe


@watching_sources()
def restore(
    session: Session,
    prepared: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    format: str | None = None,
    max_file_size: int | None = None,
    progress: Progress | None = None,
) -> Manifest:
    """Writes the tensors of a prepared file or folder as they were before it was prepared. Every digest is checked.

    The result has the source's names, shapes, dtypes and values. If the source was one plain safetensors file and so is
    the output, it comes back byte for byte.

    Args:
        prepared: A file or folder that `prepare` wrote.
        output: A name that ends in .safetensors or .pt, or else a folder.
        format: As in `prepare`.
        max_file_size: As in `prepare`.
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
    target = output_of(output, format, max_file_size=max_file_size)
    stored = open_prepared(locate(prepared))
    with error_context(stored.path):
        conversion = Conversion(invert(stored.tensor_map), stored.open)
        manifest = plan_model(original_of(stored.manifest), PackOptions()).manifest
        contents = target.contents(manifest, Recipe(), partial(companion_readers, stored.path.parent))
    stored.check_padding()
    # A lone file may give way to its original, but one file of several cannot be replaced by the whole.
    is_lone = len(stored.files) == 1 and target.format is SAFETENSORS
    path = target.check_replaceable([] if is_lone else [stored.path, *(file.path for file in stored.files)])
    runner = Runner(session.engine(), session.cancellation)
    if target.format_name == "safetensors" and manifest.file.HasField("source_header"):
        runner.report_to(progress, sum(entry.size_bytes for entry in manifest.tensors))
        names = [entry.name for entry in manifest.tensors]
        write_verbatim(path, manifest.file.source_header, names, partial(runner.fill, conversion))
    else:
        target.write(runner, conversion, manifest, contents, progress)
    return stored.manifest
