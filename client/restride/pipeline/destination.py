"""Where a converted model goes: a prepared file in one of its formats, or a model folder."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from restride import arguments
from restride.errors import InputError, sanitize, warn
from restride.formats import bundle, folder
from restride.io.atomic import check_not_a_source, check_not_another_format, output_path
from restride.pipeline.writing import Writer
from restride.reasons import Reason
from restride.v1.pack_pb2 import Manifest

FORMATS = (*bundle.FORMATS, folder.FORMAT)


@dataclass(frozen=True, slots=True)
class Destination:
    path: Path | None
    """None for a dry run."""
    format: str
    max_file_bytes: int

    @property
    def is_folder(self) -> bool:
        return self.format == folder.FORMAT

    @property
    def file_format(self) -> str:
        """The format that the manifest records."""
        return "safetensors" if self.is_folder else self.format

    def contents(self, config: dict[str, Any] | None, copy_from: Path | None, file_stem: str = "") -> folder.Contents:
        return folder.Contents(config, file_stem or "model", copy_from, self.max_file_bytes)

    def write(
        self,
        writer: Writer,
        manifest: Manifest,
        contents: folder.Contents | None,
        irreplaceable: Iterable[str | os.PathLike[str]],
    ) -> None:
        """Refuses to replace any of the files in `irreplaceable`. `contents` is for a folder."""
        assert self.path is not None
        check_not_a_source(self.path, irreplaceable)
        if self.is_folder:
            writer.write_folder(self.path, manifest, contents or self.contents(None, None))
        else:
            check_not_another_format(self.path)
            writer.write_prepared(self.path, manifest)


def destination_of(
    output: str | os.PathLike[str], format: str, *, alignment: int, max_file_size: int | None, dry_run: bool
) -> Destination:
    """Checks a caller's arguments, before any work is done."""
    if format not in FORMATS:
        raise InputError(Reason.UNKNOWN_FORMAT, f"format {sanitize(format)} is not one of {', '.join(FORMATS)}.")
    is_folder = format == folder.FORMAT
    if max_file_size is not None and not is_folder:
        raise InputError(
            Reason.INVALID_ARGUMENT, f"max_file_size is for the format folder, but the format is {format}."
        )
    if alignment not in (1, 64) and format != "bundle":  # 64 is the default.
        warn(
            f"the alignment {sanitize(alignment)} is ignored: the format {format} allows no gaps between tensors, so "
            "only elements are aligned. Use the format bundle for aligned tensors."
        )
    max_file_bytes = (
        folder.MAX_FILE_BYTES if max_file_size is None else arguments.as_int("max_file_size", max_file_size)
    )
    path = None if dry_run else folder.output_folder(output) if is_folder else output_path(output)
    return Destination(path, format, max_file_bytes)
