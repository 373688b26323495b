"""A model folder that a caller names as the config: what the result takes from it, which is never its weights."""

import json
import os
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from restride.errors import InputError
from restride.formats.folder.companions import companions, is_main
from restride.formats.folder.listing import VOCABULARY, Listing, any_of
from restride.formats.opening import manifest_of
from restride.formats.source import Companions
from restride.recipes.config import main_float, parse_config_json, stating_dtype
from restride.recipes.quantized.layers import QUANTIZED
from restride.v1.map_pb2 import MapSource
from restride.v1.tensor_pb2 import NamedTensor
from restride.values.layers import weight_of
from restride.values.schemes import SIDE_FILES, without_quantization
from restride.values.table import is_modules_weight

File = TypeVar("File")
_Tensors = Collection[NamedTensor] | Collection[MapSource]

_WEIGHTS = re.compile(r".*\.(safetensors|bin|pt|pth|ckpt|gguf|onnx|h5|msgpack|npz)")
# With these, a loader would look for weights that stay behind.
_NEEDS_WEIGHTS = any_of("*.index.json *adapter_config.json *xlora_config.json")
TOKENIZER_SETTINGS = any_of("tokenizer_config.json special_tokens_map.json added_tokens.json *chat_template*")
_TEMPLATES = "additional_chat_templates/"


def fitted(config_json: str, tensors: _Tensors) -> str:
    """Another model's config, made true of these tensors' dtype and quantization."""
    if not config_json or _has_unexplained_codes(tensors):
        return config_json
    if (plain := without_quantization(config := parse_config_json(config_json))) != config:
        config_json = json.dumps(plain, indent=2)
    is_quantized = any(named.tensor.format for named in tensors)
    return config_json if is_quantized else stating_dtype(config_json, main_float(own.tensor for own in tensors))


def _has_unexplained_codes(tensors: _Tensors) -> bool:
    """Whether some weight is quantized in a format that only a config can tell."""
    narrow = (own for own in tensors if own.tensor.dtype in QUANTIZED and not own.tensor.format)
    return any(
        is_modules_weight(own.name)
        or weight_of(own.name) != own.name
        or (len(own.tensor.shape) > 2 and "expert" in own.name and not own.name.endswith("scales"))
        for own in narrow
    )


def small_files(folder: Listing, config_json: str, tensors: _Tensors) -> Companions:
    """The folder's companions that fit a model of these tensors. No weights are downloaded."""
    unfetched = folder._replace(fetch=lambda name: Path(name) if _WEIGHTS.fullmatch(name) else folder.fetch(name))
    paths = companions(unfetched, (), (), config_json, is_folder=False).paths
    outdated = () if _has_unexplained_codes(tensors) else SIDE_FILES
    unfit = {name for name in paths if _WEIGHTS.fullmatch(name) or _NEEDS_WEIGHTS.match(name) or name in outdated}
    return Companions({name: path for name, path in paths.items() if name not in unfit}, sorted(unfit))


def overlaid(own: Mapping[str, File], given: Mapping[str, File]) -> dict[str, File]:
    """The given files, and the source's own of other names. Each tokenizer is taken whole from one side."""
    files = {**own, **given}
    for home in {_tokenizer_home(name) for name in files} - {None}:
        sides = [{name: side[name] for name in side if _tokenizer_home(name) == home} for side in (given, own)]
        chosen = max(sides, key=lambda side: (_has_vocabulary(side), bool(side)))
        files = {name: file for name, file in files.items() if _tokenizer_home(name) != home} | chosen
    return dict(sorted(files.items()))


def _tokenizer_home(name: str) -> str | None:
    """The folder of the tokenizer that this file is a part of, if any."""
    if _TEMPLATES in name:
        return name.partition(_TEMPLATES)[0].rstrip("/")
    return posixpath.dirname(name) if VOCABULARY.match(posixpath.basename(name)) else None


def _has_vocabulary(names: Iterable[str]) -> bool:
    return not all(_TEMPLATES in name or TOKENIZER_SETTINGS.match(posixpath.basename(name)) for name in names)


def config_files(config: object, source: Path | None = None) -> Iterator[object]:
    """What no output may replace: the config, and all in its folder but the source and earlier lone outputs."""
    yield config
    if not (isinstance(config, str | os.PathLike) and os.path.isdir(config)):
        return
    for path in Path(config).iterdir():
        if path.is_file() and not (source and path.samefile(source)) and not _is_lone_output(path):
            yield path


def _is_lone_output(path: Path) -> bool:
    with suppress(InputError):
        if path.suffix == ".safetensors" and not is_main(path.name) and (manifest := manifest_of(path)):
            return not manifest.file.folder_files
    return False
