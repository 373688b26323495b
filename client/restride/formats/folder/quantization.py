"""The entries of config.json that tell a loader which layers are quantized, and how."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from restride.errors import InputError, sanitize
from restride.manifest.entries import unencoded
from restride.reasons import Reason
from restride.tensors import casts, dtypes
from restride.v1.pack_pb2 import Manifest
from restride.values import table
from restride.values.table import QuantizedFormat

_KEY = "quantization_config"
_EXPERTS = re.compile(r"(.*?\.)?experts(?=\.)")
_HEADS = {"gpt_neox": "embed_out", "whisper": "proj_out"}
"""By model_type, where a tied head is not lm_head."""
_STACKS_ONLY_WEIGHTS = ("qwen3_moe",)
"""The model types for which mlx-lm stacks the experts' weights as it loads them, but not their scales."""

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
            raise _unreadable(
                f"{sanitize(entry.name)} {tuple(entry.shape)} is no matrix named weight, so loaders would not find "
                f'its {format.name} scales. Give each expert a tensor, with unstack, or give it quantize = "none"'
            )
        modules[format].append(module)
    layers = dict(sorted(modules.items(), key=lambda item: -len(item[1])))
    first, *others = layers
    for other in others:
        if other.family != first.family:
            raise _unreadable(f"no loader reads both {first.name} and {other.name}. Use formats of one family")
    if first.family == table.MLX:
        entries = _mlx(layers, config)
        return config | {"quantization": entries, _KEY: entries}
    left = _left_alone(manifest, layers, _HEADS.get(str(config.get("model_type")), "lm_head"))
    return config | {_KEY: _fp8(left) if first.family == table.FP8 else _compressed_tensors(layers, left)}


def _left_alone(manifest: Manifest, layers: _Layers, head: str) -> list[str]:
    """The modules with a plain matrix, and the head, which a loader makes even if it is tied and not in the file."""
    formats = {module: format for format, modules in layers.items() for module in modules}
    plain = (
        entry.name.rpartition(".")[0]
        for entry in unencoded(manifest)
        if len(entry.shape) > 1
        and casts.is_wide_float(dtypes.of_message(entry))
        and (entry.name.endswith(".weight") or _EXPERTS.match(entry.name))
    )
    left = [module for module in dict.fromkeys([*plain, head]) if module not in formats]
    experts: dict[str, QuantizedFormat | None] = {}
    for module in (*formats, *left):
        if (found := _EXPERTS.match(f"{module}.")) and experts.setdefault(found[0], formats.get(module)) != formats.get(
            module
        ):
            raise _unreadable(f"loaders hold {sanitize(found[0])} as one module, so all its weights need one format")
    return list(dict.fromkeys([*left, *(module for module, format in experts.items() if format is None)]))


def _fp8(left: Sequence[str]) -> dict[str, Any]:
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": list(table.FORMATS["fp8-block"].block),
        "modules_to_not_convert": left,
    }


def _compressed_tensors(layers: _Layers, left: Sequence[str]) -> dict[str, Any]:
    groups = {}
    for number, (format, modules) in enumerate(layers.items()):
        scheme = _SCHEMES[format.encoder]
        weights = scheme["weights"] | ({"group_size": format.block[1]} if format.block[1] else {})
        groups[f"group_{number}"] = {"targets": modules if number else ["Linear"], **scheme, "weights": weights}
    formats = {group["format"] for group in groups.values()}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "ignore": left,
        "config_groups": groups,
    }


def _mlx(layers: _Layers, config: Mapping[str, Any]) -> dict[str, Any]:
    """A layer counts as quantized if it has scales, so only those of another format than the first are listed."""
    experts = (module for modules in layers.values() for module in modules if _EXPERTS.match(module))
    if config.get("model_type") in _STACKS_ONLY_WEIGHTS and (expert := next(experts, None)):
        raise _unreadable(
            f"mlx-lm takes quantized experts, such as {sanitize(expert)}, only as stacks. Add the recipe qwen-moe-mlx"
        )
    first, *others = layers
    entries = {format: {"group_size": format.block[1], "bits": format.bits, "mode": "affine"} for format in layers}
    return entries[first] | {module: entries[format] for format in others for module in layers[format]}


def _unreadable(cause: str) -> InputError:
    return InputError(
        Reason.REQUIREMENT_NOT_MET,
        f"the folder would not load: {cause}. If you need only the tensors, write a .safetensors file.",
    )
