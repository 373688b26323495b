"""The metadata of a GGUF file that is written: from `like`, from the recipe's `[gguf]`, or from a GGUF source."""

import base64
import inspect
import struct
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

from restride import limits
from restride.errors import Error, InputError, error_context, sanitize
from restride.formats.gguf import header
from restride.formats.gguf.header import BOOL, FLOAT32, INT32, INT64, STRING, UINT32, UINT64, Header, Metadata, packed
from restride.formats.gguf.tokenizer import tokenizer_keys
from restride.formats.source import Files
from restride.reasons import Reason
from restride.recipes.config import ModelConfig
from restride.tensors import dtypes
from restride.v1.pack_pb2 import Manifest
from restride.v1.recipe_pb2 import Recipe
from restride.values import ggml, schemes, table

_CARRIED_KEY = "restride.gguf"
_ARCHITECTURE, _FILE_TYPE, _TOKENIZER = "general.architecture", "general.file_type", "tokenizer.ggml.model"
_ARCH = "{arch}"
_EMBEDDING, _HEAD = "token_embd.weight", "output.weight"
_ABOUT_BLOCKS = (_FILE_TYPE, "quantize.")
# By the kinds of a value or of its items: the types to try for a key that llama.cpp does not know.
_TYPES: dict[frozenset[type], tuple[int, ...]] = {
    frozenset(): (STRING,),
    frozenset([str]): (STRING,),
    frozenset([bool]): (BOOL,),
    frozenset([int]): (UINT32, INT32, INT64, UINT64),
    frozenset([float]): (FLOAT32,),
    frozenset([int, float]): (FLOAT32,),
}


def carried(metadata: Metadata) -> dict[str, str]:
    """A source's metadata as safetensors can hold it, so that it comes back from a prepared file or from a store."""
    whole = header.pack_header({key: value for key, value in metadata.items() if not key.startswith("split.")})
    return {_CARRIED_KEY: base64.b64encode(zlib.compress(whole, 1)).decode()}


def _inherited(manifest: Manifest) -> Metadata:
    if _CARRIED_KEY not in manifest.file.metadata:
        return {}
    try:
        compressed = base64.b64decode(manifest.file.metadata[_CARRIED_KEY])
        whole = zlib.decompressobj().decompress(compressed, limits.HEADER_BYTES.most)
        return header.parse_header(memoryview(whole)).metadata
    except (ValueError, zlib.error, InputError):
        raise InputError(Reason.INVALID_FILE, f"the GGUF metadata under {_CARRIED_KEY} is damaged.") from None


def metadata_of(manifest: Manifest, recipe: Recipe, files: Files, like: Header | None) -> Metadata:
    """Refuses a model that the recipe's `[require]` does not allow."""
    config = ModelConfig(manifest.file.config_json)
    _check_no_codes(manifest, config)
    if like is None:
        config.check_meets(recipe)
        metadata = _described(manifest, config, recipe, files)
    else:
        if manifest.file.config_json:
            config.check_meets(recipe, waived=_settled_by(like))
        metadata = {
            key: value for key, value in like.metadata.items() if not key.startswith(("split.", *_ABOUT_BLOCKS))
        }
    header.alignment_of(metadata)
    formats = {entry.format for entry in manifest.tensors}
    # Blocks that Restride cannot encode are the source's, and only it knows the name of their mixture.
    if _FILE_TYPE in metadata and not formats <= {"", *table.FORMATS}:
        return metadata
    metadata = {key: value for key, value in metadata.items() if not key.startswith(_ABOUT_BLOCKS)}
    version = {"general.quantization_version": packed(UINT32, _gguf().GGML_QUANT_VERSION)}
    return metadata | version | _file_type(manifest)


def _check_no_codes(manifest: Manifest, config: ModelConfig) -> None:
    """GGUF has types for integers, but no place for the config that makes them a layer's codes."""
    for entry in manifest.tensors if schemes.stated_settings(config.root, {}) else ():
        if len(entry.shape) > 1 and dtypes.of_message(entry).name in ("int8", "int32"):
            raise InputError(
                Reason.INVALID_QUANTIZATION,
                f"{sanitize(entry.name)} holds the codes of a quantized model, which llama.cpp cannot read. Quantize "
                "to q8_0 or q4_0, or dequantize.",
            )


def _settled_by(like: Header) -> tuple[str, ...]:
    """The keys of a config that say how positions are treated, which a GGUF file of the same model has settled."""
    architecture = header.scalar(like.metadata, _ARCHITECTURE)
    has_scaling = header.scalar(like.metadata, f"{architecture}.rope.scaling.type") not in (None, "none")
    has_factors = any(entry.name.startswith("rope_") for entry in like.entries)
    return ("sliding_window", "rope_scaling", "rope_parameters") if has_scaling or has_factors else ("sliding_window",)


def _described(manifest: Manifest, config: ModelConfig, recipe: Recipe, files: Files) -> dict[str, bytes]:
    """A `[gguf]` that names an architecture describes the whole model. Any other amends a GGUF source's metadata."""
    inherited, stated = _inherited(manifest), dict(_flattened(config.gguf_table(recipe)))
    architecture = stated.get(_ARCHITECTURE, header.scalar(inherited, _ARCHITECTURE))
    if not (architecture and isinstance(architecture, str)):
        raise InputError(
            Reason.INVALID_RECIPE,
            f"a GGUF file needs metadata, but nothing gives its {_ARCHITECTURE}. Use the recipe llama-gguf or "
            "qwen-gguf, a recipe of your own with a [gguf] table, or like= with a GGUF file of the same model.",
        )
    if _ARCHITECTURE in stated:
        inherited = {key: value for key, value in inherited.items() if key.startswith("tokenizer.")}
        kind = header.scalar(inherited, _TOKENIZER)
        if "tokenizer.json" in files or kind is None or stated.get(_TOKENIZER, kind) != kind:
            rows = {entry.name: entry.shape[0] for entry in manifest.tensors if entry.shape}
            _check_head(rows, config, stated)
            found = tokenizer_keys(files, stated, config.root, rows.get(_EMBEDDING))
            with error_context("the tokenizer"):
                inherited = {key: _typed(key, value) for key, value in found.items()}
    metadata = {_ARCHITECTURE: b"", **inherited}  # It comes first by custom.
    for key, value in stated.items():
        spelled = key.replace(_ARCH, architecture)
        if value is None:
            metadata.pop(spelled, None)
            continue
        with error_context("[gguf]"):
            metadata[spelled] = _typed(spelled, value, architecture)
    return metadata


def _check_head(rows: Mapping[str, int], config: ModelConfig, stated: Mapping[str, Any]) -> None:
    generates = not any(key.endswith(".pooling_type") for key in stated)
    if generates and _EMBEDDING in rows and _HEAD not in rows and config.root.get("tie_word_embeddings") is False:
        raise InputError(
            Reason.REQUIREMENT_NOT_MET,
            f"its config says that the head is not tied, but the result has no {_HEAD}, so llama.cpp would use the "
            "embedding in its place. Convert the model with its head, or set tie_word_embeddings in the config.",
        )


def _flattened(stated: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in stated.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _typed(key: str, value: Any, architecture: str = _ARCH) -> bytes:
    """llama.cpp refuses a key of another type than it expects, and a config may well hold a float as 100000."""
    if not (key and key.isprintable() and len(key) <= limits.NAME_LENGTH.most):
        raise InputError(Reason.INVALID_RECIPE, f"'{sanitize(key)}' is no key. Expected words with dots between them.")
    is_array = isinstance(value, list)
    items = value if is_array else [value]
    first, dot, rest = key.partition(".")
    known = _known_types().get(_ARCH + dot + rest if first == architecture else key)
    kinds = frozenset(map(type, items))
    choices = _TYPES.get(kinds, ())
    if known is not None:
        choices = (known,) if known in choices or (choices and {known, *choices}.isdisjoint((BOOL, STRING))) else ()
    if is_array:  # As the gguf package does.
        choices = tuple(INT32 if choice == UINT32 else choice for choice in choices)
    for choice in choices:
        if float in kinds and choice != FLOAT32:
            items = [int(item) if item % 1 == 0 else item for item in items]
        with suppress(struct.error, OverflowError, UnicodeError):
            return packed(choice, items if is_array else items[0])
    expected = "a number, a bool, a text, or a list of one kind" if known is None else _gguf().GGUFValueType(known).name
    raise InputError(Reason.INVALID_RECIPE, f"{sanitize(key)} is {sanitize(repr(value))}. Expected {expected.lower()}.")


@cache
def _known_types() -> dict[str, int]:
    """The package has no table of types, but its writer has a method for each key, which records the type."""
    gguf = _gguf()
    types = {gguf.Keys.Tokenizer.SCORES: FLOAT32}
    for name, method in vars(gguf.GGUFWriter).items():
        if name.startswith("add_") and len(inspect.signature(method).parameters) == 2:
            writer = gguf.GGUFWriter(None, _ARCH)
            with suppress(TypeError, ValueError, AttributeError):  # It takes an array.
                method(writer, gguf.PoolingType.MEAN)  # This passes for a number and for a member of any enum.
            types |= {key: int(value.type) for key, value in writer.kv_data[0].items()}
    return types


def _file_type(manifest: Manifest) -> dict[str, bytes]:
    """The type that most of the matrices' values have. Any blocks come first, since they say more."""
    gguf, counts = _gguf(), Counter[tuple[bool, bool, int]]()
    for entry in manifest.tensors:
        code = ggml.ggml_type(entry.format) if entry.format else header.PLAIN_TYPES[dtypes.of_message(entry).name]
        block_values, block_bytes = gguf.GGML_QUANT_SIZES[code]
        counts[bool(entry.format), len(entry.shape) > 1, code] += entry.size_bytes // block_bytes * block_values
    *_, code = max(counts, key=lambda kind: (kind[:2], counts[kind]), default=(False, False, 0))
    name, known = gguf.GGMLQuantizationType(code).name, gguf.LlamaFileType.__members__
    names = (f"ALL_{name}", f"MOSTLY_{name}", f"MOSTLY_{name}_M", f"MOSTLY_{name}_MOE")
    return next(({_FILE_TYPE: packed(UINT32, known[name])} for name in names if name in known), {})


def _gguf() -> Any:
    try:
        import gguf
    except ImportError:
        raise Error(Reason.MISSING_DEPENDENCY, "writing GGUF needs the gguf package. Run: pip install gguf") from None
    return gguf
