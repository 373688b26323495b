"""Where a converted model goes: the format that an output's name says, and what it may replace."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from restride import arguments
from restride.errors import InputError, sanitize, warn
from restride.formats.folder.format import check_replaceable as check_folder
from restride.formats.folder.quantization import with_quantization
from restride.formats.source import MAX_FILE_BYTES, Contents, Files
from restride.formats.table import FOLDER, FORMATS, GGUF, PYTORCH, SAFETENSORS, Format, detect
from restride.io.atomic import as_path, check_can_create, check_not_a_source, output_folder, output_path
from restride.io.memory_map import reading
from restride.manifest.entries import MOVES_VERSION, unencoded
from restride.manifest.marks import UNFIT_CONFIG_KEY
from restride.mapping.interfaces import Conversion, Sink
from restride.pipeline.fit import check_config_fits, check_not_wrapped
from restride.pipeline.run import Progress, Runner
from restride.reasons import Reason
from restride.recipes.arithmetic import check_unties_head
from restride.recipes.config import ModelConfig, cast_dtype
from restride.v1.pack_pb2 import Manifest
from restride.v1.recipe_pb2 import Recipe
from restride.values.table import is_gguf_type

_BY_NAME = {name: format for format in FORMATS for name in format.outputs}
# A folder of such a name would surprise whoever typed it.
_UNWRITTEN_SUFFIXES = (
    *(".onnx", ".npz", ".npy", ".ckpt", ".h5", ".keras", ".msgpack", ".pb", ".pkl", ".tflite"),
    *(".json", ".toml", ".txt"),
)
# Their readers would fail on anything else. Many formats end in .bin.
_BINDING_SUFFIXES = {".pt": PYTORCH, ".pth": PYTORCH, ".gguf": GGUF}


@dataclass(frozen=True, slots=True)
class OutputPath:
    path: Path | None
    """None for a dry run that names no output."""
    format_name: str
    max_file_bytes: int

    @property
    def format(self) -> Format:
        return _BY_NAME[self.format_name]

    @property
    def has_companions(self) -> bool:
        """Whether the model's other files will be written or read, and so must be fetched."""
        return self.format in (FOLDER, GGUF)

    def contents(self, manifest: Manifest, recipe: Recipe, companions: Files, like: Path | None = None) -> Contents:
        """Checks that the format can hold the plan, and has the manifest say which format it is."""
        file = manifest.file
        file.format = "safetensors" if self.format is FOLDER else self.format_name
        if self.format_name != "bundle":  # With one entry per name, only elements are aligned.
            manifest.alignment_bytes = 1
        contents = Contents()
        if self.format is FOLDER:
            config = ModelConfig(file.config_json).converted(recipe, cast_dtype(manifest))
            if UNFIT_CONFIG_KEY in file.metadata:
                raise InputError(
                    Reason.REQUIREMENT_NOT_MET,
                    "no config fits its tensors, so a folder would load without them. Either a recipe converted it "
                    "whose [require] it does not meet, or it is a wrapper, such as PEFT's, around the config's own "
                    "model. Give that model, or pass a config that fits, with config= or --config.",
                )
            if manifest.format_version > MOVES_VERSION:
                check_unties_head(config or {}, unencoded(manifest))
            config = with_quantization(config, manifest)
            contents = Contents(config, companions, _file_stem(recipe, file.file_stem, config), self.max_file_bytes)
            file.left_out.extend(file.left_behind)
        file.ClearField("left_behind")
        if self.format is not GGUF and self.path is not None:
            _check_no_blocks(manifest)
        self.format.module.check(manifest, contents)
        if self.format is GGUF:
            contents = Contents(gguf_metadata=_gguf_metadata(manifest, recipe, companions, like))
        return contents

    def check_loads(self, manifest: Manifest, contents: Contents, *, has_foreign_config: bool) -> None:
        """Refuses a result for which a loader would make up tensors. A foreign config was not saved with them."""
        if self.format is FOLDER and "adapter_config.json" not in contents.companions:
            check_not_wrapped(manifest, contents.config or {})
        if self.has_companions and has_foreign_config:
            config = ModelConfig(manifest.file.config_json).root if self.format is GGUF else contents.config
            check_config_fits(manifest, config or {})

    def check_dry_run(self) -> None:
        """Refuses what `write` would, as far as the output's place decides it. Call `check_replaceable` first."""
        assert self.path is not None
        if self.format is FOLDER:
            check_folder(self.path)
        check_can_create(self.path)

    def check_replaceable(self, irreplaceable: Iterable[object]) -> Path:
        """Refuses to replace a file of another format, or any of the paths among `irreplaceable`."""
        assert self.path is not None
        check_not_a_source(self.path, (path for path in irreplaceable if isinstance(path, str | os.PathLike)))
        with reading(self.path):
            is_foreign = self.path.is_file() and self.path.stat().st_size and not self.format.module.is_own(self.path)
        if is_foreign:
            raise InputError(
                Reason.OUTPUT_HAS_OTHER_FORMAT,
                f"{sanitize(self.path)}: this is no {self.format.title} file, so it is not replaced by one. Remove it, "
                "or choose another output.",
            )
        return self.path

    def write(
        self,
        runner: Runner,
        conversion: Conversion,
        manifest: Manifest,
        contents: Contents,
        progress: Progress | None,
        after_tensors: Callable[[], None] | None = None,
    ) -> None:
        """Writes the output, whole or not at all. Call `check_replaceable` first."""
        assert self.path is not None
        total_bytes = sum(entry.size_bytes for entry in manifest.tensors)
        runner.report_to(progress, total_bytes)

        def fill(sink: Sink) -> None:
            runner.fill(conversion, sink)
            if after_tensors:
                after_tensors()

        self.format.module.write(self.path, manifest, fill, contents)
        if progress:  # Tied tensors may have been written only once.
            progress(total_bytes, total_bytes)


def _check_no_blocks(manifest: Manifest) -> None:
    if entry := next((entry for entry in manifest.tensors if is_gguf_type(entry.format)), None):
        raise InputError(
            Reason.INVALID_QUANTIZATION,
            f"{sanitize(entry.name)} would hold GGUF's {sanitize(entry.format)} blocks, which loaders read only from a "
            "GGUF file. Name an output that ends in .gguf, or get plain values with dequantize and no quantize.",
        )


def _gguf_metadata(manifest: Manifest, recipe: Recipe, companions: Files, like: Path | None) -> Mapping[str, bytes]:
    from restride.formats.gguf.format import whole_header
    from restride.formats.gguf.metadata import metadata_of

    return metadata_of(manifest, recipe, companions, whole_header(like) if like and detect(like) is GGUF else None)


def _file_stem(recipe: Recipe, source_stem: str, config: Mapping[str, object] | None) -> str:
    """A recipe that writes a config of its own makes a model for another library than the source's."""
    kept = source_stem if recipe.keep_config or not recipe.HasField("config_json") else ""
    is_diffusers = config is not None and "_diffusers_version" in config and "model_type" not in config
    return recipe.file_stem or kept or ("diffusion_pytorch_model" if is_diffusers else "model")


def output_of(
    output: str | os.PathLike[str],
    format: str | None,
    *,
    alignment: int | None = None,
    max_bucket_size: int | None = None,
    max_file_size: int | None = None,
    dry_run: bool = False,
) -> OutputPath:
    """Checks a caller's arguments, before any work is done. A dry run needs no name."""
    has_buckets = alignment is not None or max_bucket_size is not None
    if format is None and dry_run and not output:
        format = "folder" if max_file_size is not None else "bundle" if has_buckets else "safetensors"
    elif format is None:
        format = _named_format(output, has_buckets)
    elif not isinstance(format, str) or format not in _BY_NAME:
        raise InputError(Reason.UNKNOWN_FORMAT, f"format {sanitize(format)} is not one of {', '.join(_BY_NAME)}.")
    elif output:
        _check_agrees(output, format)
    is_folder = _BY_NAME[format] is FOLDER
    if max_file_size is not None and not is_folder:
        raise InputError(
            Reason.INVALID_ARGUMENT, f"max_file_size is for the format folder, but the format is {format}."
        )
    if format != "bundle" and (alignment not in (None, 1) or max_bucket_size is not None):
        ignored = "max_bucket_size" if alignment in (None, 1) else f"the alignment {sanitize(alignment)}"
        warn(f"{ignored} is ignored: the format {format} has no buckets. Use the format bundle for aligned tensors.")
    max_file_bytes = MAX_FILE_BYTES if max_file_size is None else arguments.as_int("max_file_size", max_file_size)
    if max_file_bytes < 1:
        raise InputError(Reason.INVALID_ARGUMENT, f"max_file_size is {max_file_bytes}. Expected 1 or more.")
    path = None if dry_run and not output else output_folder(output) if is_folder else output_path(output)
    return OutputPath(path, format, max_file_bytes)


def _suffix(output: str | os.PathLike[str]) -> str:
    """A name that ends in a slash is a folder's."""
    suffix = as_path(output).suffix.lower()
    return "" if os.fspath(output).endswith(("/", os.sep)) else suffix


def _named_format(output: str | os.PathLike[str], has_buckets: bool) -> str:
    suffix = _suffix(output)
    if suffix in _UNWRITTEN_SUFFIXES:
        raise InputError(
            Reason.OUTPUT_HAS_OTHER_FORMAT,
            f"{sanitize(output)}: Restride does not write {suffix} files. Name a file that ends in .safetensors, .pt "
            "or .gguf, or a folder.",
        )
    format = next((format for format in FORMATS if format.outputs and suffix in format.suffixes), FOLDER)
    return "bundle" if format is SAFETENSORS and has_buckets else format.outputs[0]


def _check_agrees(output: str | os.PathLike[str], format: str) -> None:
    suffix = _suffix(output)
    named = _BINDING_SUFFIXES.get(suffix, _BY_NAME[format])
    if named is not _BY_NAME[format]:
        raise InputError(
            Reason.OUTPUT_HAS_OTHER_FORMAT,
            f"{sanitize(output)}: the name says {named.title}, but the format is {format}. Leave the format out, or "
            "choose another name.",
        )
