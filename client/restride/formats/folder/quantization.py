"""The entries of config.json that tell a loader which layers are quantized, and how."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from restride.errors import InputError, sanitize
from restride.manifest.entries import unencoded
from restride.reasons import Reason
from restride.recipes.quantized.loaders import model_types, unreadable_layers
from restride.tensors import casts, dtypes
from restride.v1.pack_pb2 import Manifest
from restride.values import table
from restride.values.table import QuantizedFormat

_KEY = "quantization_config"
_EXPERTS = re.compile(r"(.*?\.)?experts(?=\.)")
_GRANITE_EXPERTS = re.compile(r"(?<=_moe\.)input_linear$")
_STEADY = re.compile(r"lm_head|model\.(embed_tokens|layers\.\d+\.(self_attn\.._proj|mlp\..*))")
"""Names that are the same in a checkpoint and in the loader's model."""
_UNSTORED = (
    *("lm_head", "lm_head.out_proj", "decoder", "embed_out", "proj_out", "output_projection", "vocab_projector"),
    *("lm_loss", "router"),
)
"""How the names end of linear layers that a checkpoint may lack: tied heads, and routers that it calls gate."""
_WORD_START = re.compile(r"^|(?<=[._])")
_STACKS_ONLY_WEIGHTS = {
    *("ernie4_5_moe", "kimi_linear", "lfm2_moe", "mellum", "minimax", "minimax_m2", "nemotron_h", "qwen3_moe"),
    "qwen3_next",
}
"""The model types for which mlx-lm stacks the experts' weights as it loads them, but not their scales."""

_LIKE_MIXTRAL = ("mixtral", "minimax", "minimax_m2", "phimoe")
_ADAPTERS_LAYER = re.compile(r"\.lora_[AB](\.|$)")
_ROPE_KEYS = ("rope_theta", "partial_rotary_factor")

_STATIC = {"symmetric": True, "dynamic": False}
_FP8 = {"num_bits": 8, "type": "float"}
_SCHEMES: dict[str, dict[str, Any]] = {
    "fp8-row": {
        "format": "float-quantized",
        "weights": {**_FP8, "strategy": "channel", **_STATIC},
        "input_activations": {**_FP8, "strategy": "token", "symmetric": True, "dynamic": True},
    },
    "int4": {"format": "pack-quantized", "weights": {"num_bits": 4, "type": "int", "strategy": "group", **_STATIC}},
    "mxfp4": {
        "format": "mxfp4-pack-quantized",
        "weights": {"num_bits": 4, "type": "float", "strategy": "group", "scale_dtype": "torch.uint8", **_STATIC},
    },
}

_Layers = Mapping[QuantizedFormat, Sequence[str]]
"""The modules that have each format, the commonest format first."""


def with_quantization(config: dict[str, Any] | None, manifest: Manifest) -> dict[str, Any] | None:
    """The config of a folder of these tensors. Refuses tensors that no loader would read."""
    coded = [entry for entry in manifest.tensors if entry.format and not table.is_gguf_type(entry.format)]
    if not coded or (config and _KEY in config and not manifest.encodings):
        return config
    config, modules = dict(config or {}), defaultdict(list)
    for entry in coded:
        format = table.format_named(entry.format)
        module, _, ending = entry.name.rpartition(".")
        if ending != format.tensors[0][0] or (len(entry.shape) > 2 and format.family != table.MLX):
            way = "the recipe experts-unstacked"
            if config.get("model_type") in _LIKE_MIXTRAL:
                way = "a first run of --recipe mixtral-stacked --reverse --like BASE_MODEL"
            raise _unreadable(
                f"{sanitize(entry.name)} {tuple(entry.shape)} is no matrix named weight, so loaders would not find "
                f"its {format.name} scales. Give each expert a tensor, with {way}, a rule's "
                'unstack or the model\'s save_pretrained, or give it quantize = "none"'
            )
        if _ADAPTERS_LAYER.search(module):
            raise _unreadable(f"{sanitize(module)} is an adapter's. Give the base as the source, and this as adapter")
        modules[format].append(module)
    layers = dict(sorted(modules.items(), key=lambda item: -len(item[1])))
    first, *others = layers
    for other in others:
        if other.family != first.family:
            raise _unreadable(f"no loader reads both {first.name} and {other.name}. Use formats of one family")
    for format, names in layers.items():
        for limit, advice in unreadable_layers(config, format).items():
            if name := next(filter(limit.search, names), None):
                raise _unreadable(f"this family's loader cannot read {sanitize(name)} in {format.name}. {advice}")
    if first.family == table.MLX:
        entries = _mlx(layers, config)
        return _with_flat_rope(config) | {"quantization": entries, _KEY: entries}
    left = _left_alone(manifest, layers)
    if first.family == table.FP8:
        return config | {_KEY: _fp8(layers[first], left)}
    has_stacks = any(entry.name.endswith("experts.down_proj") for entry in manifest.tensors)
    if has_stacks and "llama4_text" in model_types(config):
        raise _unreadable(
            f"with {first.name}, transformers takes Llama 4's experts only as a linear layer for each. Use fp8-block"
        )
    return config | {_KEY: _compressed_tensors(layers, left)}


def _left_alone(manifest: Manifest, layers: _Layers) -> list[str]:
    """The modules with a plain matrix, and the head, which a loader makes even if it is tied and not in the file."""
    formats = {module: format for format, modules in layers.items() for module in modules}
    plain = (
        entry.name.rpartition(".")[0]
        for entry in unencoded(manifest)
        if len(entry.shape) > 1
        and casts.is_wide_float(dtypes.of_message(entry))
        and (entry.name.endswith(".weight") or _EXPERTS.match(entry.name))
    )
    left = [module for module in dict.fromkeys([*plain, "lm_head"]) if module not in formats]
    left += [renamed for module in left if (renamed := _GRANITE_EXPERTS.sub("experts", module)) != module]
    experts: dict[str, QuantizedFormat | None] = {}
    for module in (*formats, *left):
        found, format = _EXPERTS.match(f"{module}."), formats.get(module)
        if found and experts.setdefault(found[0], format) != format:
            raise _unreadable(f"loaders hold {sanitize(found[0])} as one module, so all its weights need one format")
    return list(dict.fromkeys([*left, *(module for module, format in experts.items() if format is None)]))


def _by_endings(modules: Sequence[str], others: Sequence[str]) -> str:
    """A regular expression for the modules under any prefix, since a loader may have other prefixes than the file.

    Each is known by the shortest ending that none of the others has.
    """
    taken = {name[start.start() :] for name in others for start in _WORD_START.finditer(name)}
    endings = set()
    for parts in (module.split(".") for module in modules):
        own = (".".join(parts[start:]) for start in reversed(range(len(parts))) if not parts[start].isdigit())
        endings.add(next((ending for ending in own if ending not in taken), ""))
    return rf"(.*[._])?({'|'.join(map(re.escape, sorted(endings - {''})))})$"


def _fp8(coded: Sequence[str], left: Sequence[str]) -> dict[str, Any]:
    """transformers renames the entries as it renames tensors, and skips a module that starts or ends with one."""
    starts = {name[: dot.start()] for name in coded for dot in re.finditer(r"\.", name)}
    lengths = {len(module) for module in left}
    overlaps = starts | {name[-length:] for name in coded for length in lengths}
    entries = [f"{re.escape(module)}$" if module in overlaps else module for module in left]
    if not all(map(_STEADY.fullmatch, left)):
        entries.append(_by_endings(_UNSTORED, coded))
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": list(table.FORMATS["fp8-block"].block),
        "modules_to_not_convert": entries,
    }


def _compressed_tensors(layers: _Layers, left: Sequence[str]) -> dict[str, Any]:
    """The first group takes every linear layer that no other names. transformers decodes all experts by that one."""
    with_experts = [format for format, modules in layers.items() if any(map(_EXPERTS.match, modules))]
    if with_experts[1:]:
        raise _unreadable(
            f"transformers reads all experts in one format, not {' and '.join(own.name for own in with_experts)}"
        )
    coded, groups = [module for modules in layers.values() for module in modules], {}
    for number, format in enumerate(dict.fromkeys([*with_experts, *layers])):
        scheme, modules = _SCHEMES[format.encoder], list(layers[format])
        if number and not all(map(_STEADY.fullmatch, [*left, *modules])):
            others = [module for other in layers if other != format for module in layers[other]]
            modules.append(f"re:{_by_endings(modules, [*others, *left])}")
        weights = scheme["weights"] | ({"group_size": format.block[1]} if format.block[1] else {})
        groups[f"group_{number}"] = {"targets": modules if number else ["Linear"], **scheme, "weights": weights}
    renamed = [] if all(map(_STEADY.fullmatch, left)) else [f"re:{_by_endings([*left, *_UNSTORED], coded)}"]
    formats = {group["format"] for group in groups.values()}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "ignore": [*left, *renamed],
        "config_groups": groups,
    }


def _mlx(layers: _Layers, config: Mapping[str, Any]) -> dict[str, Any]:
    """A layer counts as quantized if it has scales, so only those of another format than the first are listed."""
    experts = (module for modules in layers.values() for module in modules if _EXPERTS.match(module))
    if str(config.get("model_type")) in _STACKS_ONLY_WEIGHTS and (expert := next(experts, None)):
        advice = "Add the recipe qwen-moe-mlx" if config["model_type"] == "qwen3_moe" else "Use mlx_lm.convert"
        raise _unreadable(f"mlx-lm takes quantized experts, such as {sanitize(expert)}, only as stacks. {advice}")
    first, *others = layers
    entries = {format: {"group_size": format.block[1], "bits": format.bits, "mode": "affine"} for format in layers}
    return entries[first] | {module: entries[format] for format in others for module in layers[format]}


def _with_flat_rope(config: dict[str, Any]) -> dict[str, Any]:
    """Adds transformers 4's keys for rotary positions. Most of mlx-lm's models read only those, and else guess."""
    if isinstance(inner := config.get("text_config"), dict):
        config = config | {"text_config": _with_flat_rope(inner)}
    if not isinstance(rope := config.get("rope_parameters"), dict):
        return config
    flat = {}
    if isinstance(full := rope.get("full_attention"), dict) and isinstance(
        local := rope.get("sliding_attention"), dict
    ):
        rope, flat = full, {"rope_local_base_freq": local.get("rope_theta")}
    flat |= {key: rope.get(key) for key in _ROPE_KEYS}
    if rope.get("rope_type", rope.get("type")) not in (None, "default"):
        flat["rope_scaling"] = {key: value for key, value in rope.items() if key not in _ROPE_KEYS}
    return config | {key: value for key, value in flat.items() if value is not None and config.get(key) is None}


def _unreadable(cause: str) -> InputError:
    return InputError(
        Reason.REQUIREMENT_NOT_MET,
        f"the folder would not load: {cause}. If you need only the tensors, write a .safetensors file.",
    )
