"""Gives a source whose quantized layers are plain tensors, which are decoded when they are read."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

from restride.cancellation import Cancellation
from restride.errors import Error, InputError, error_context, prefixed, sanitize
from restride.formats.source import Source, StoredTensor, with_ties
from restride.mapping.interfaces import Engine
from restride.pipeline.describe import describe
from restride.reasons import Reason
from restride.recipes.config import ModelConfig, parse_config_json, sections_of, stating_dtype
from restride.recipes.quantized.layers import QUANTIZED, quantized_layers, siblings, stray_scales
from restride.recipes.rules import dequantizes, quantizes
from restride.tensors import casts, dtypes
from restride.tensors.dtypes import DType
from restride.v1.pack_pb2 import Manifest, PackOptions
from restride.values import schemes
from restride.values.arithmetic import FLOAT32
from restride.values.decoding import open_decoded, package_decoder
from restride.values.layers import StoredLayer, scales_of, stored_layer, weight_of
from restride.values.schemes import SIDE_FILES
from restride.values.table import beside, is_modules_weight

_RESULT_DTYPES = ("float32", "bfloat16", "float16")
_ACTIVATION_ENDINGS = (
    *(f"{side}_{kind}" for side in ("input", "output") for kind in ("scale", "global_scale", "zero_point")),
    *("activation_scale", "input_scale_ub", "k_bias", "v_bias"),
)
_STACKS_ACTIVATION = re.compile(r"(.*)_(activation|input)_scale")
_CACHE_SCALE = re.compile(r"(q|k|v|kv|prob)_(scale|zero_point)")
# Wherever one of these is left, some layer's values are not what they seem.
_WEIGHTS_PART = re.compile(r"(weight_(scale|scale_2|global_scale|zero_point)|_scale_inv|qzeros|quant_scale)$")
_PLURAL_SCALES = ("mlx", "gptq", "awq", "mxfp4")
"""The methods in which a tensor named "scales" is such a part. In another model it may be learned."""
_LAYERS_PART = re.compile(r"scale|zero|quant|g_idx|biases|^weight[._]")
_METADATA_KEY = re.compile(r"gptq|quantiz", re.I)


def wants_decoding(options: PackOptions) -> bool:
    """What is encoded is decoded first."""
    return dequantizes(options) or quantizes(options)


def decoded(source: Source, options: PackOptions, engine: Callable[[], Engine], stop: Cancellation | None) -> Source:
    """The source itself, unless the options ask to decode and it has a quantized layer, or its config says so.

    `engine` is called when the first decoded tensor is opened, and never while planning.
    """
    if not wants_decoding(options):
        return source
    finder, engine, stop = _Finder(source), cache(engine), stop or Cancellation()
    with error_context(source.title):
        layers, others = finder.split()
        if not (layers or finder.states_format):
            return source
        config = finder.config
    asked, stated = _rounded_to(options.dtype or options.recipe.dtype, options), _stated_dtype(config)
    destinations = {} if quantizes(options) else {name: dtypes.from_code(code) for name, code in options.dtypes.items()}
    # A rule may rename a layer, so its own destination is not always known.
    usual = Counter(filter(casts.is_wide_float, destinations.values())).most_common(1)
    tensors, tie_keys = list[StoredTensor](), list[Hashable]()
    for tensor in source.tensors:
        if layer := layers.get(tensor.name):
            destination = destinations.get(layer.name) or (usual[0][0] if usual else None)
            dtype = _rounded_to(destination.name, options) if destination else asked
            dtype = dtype or (stated if layer.scheme.scales else FLOAT32)
            tensors.append(_plain(layer, tensor, dtype, engine, stop))
            # Two layers stay tied only if they share their scales too.
            parts = (finder.tensors[part.name] for role, part in layer.parts.items() if role != "shape")
            tie_keys.append((layer.scheme, layer.shape, *(part.tied_to or part.name for part in parts)))
        elif tensor.name in others:
            tensors.append(tensor)
            tie_keys.append(tensor.tied_to or tensor.name)
    config_json = json.dumps(schemes.without_quantization(config), indent=2) if source.config_json else ""
    without_data = {name: error for name, error in source.without_data.items() if name in others}
    for layer in layers.values() if source.without_data else ():
        for part in layer.parts.values():
            if error := source.without_data.get(part.name):
                without_data[layer.name] = error
    paths = {name: path for name, path in source.companions.paths.items() if name not in SIDE_FILES}
    return replace(
        source,
        tensors=with_ties(tensors, tie_keys),
        # Values that are decoded to a dtype are not cast to it, so nothing later would state it.
        config_json=stating_dtype(config_json, asked.name if asked else ""),
        safetensors_header=None,
        metadata={key: value for key, value in source.metadata.items() if not _METADATA_KEY.search(key)},
        manifest=source.manifest and _layouts_manifest(source.manifest, layers, others),
        made_by=None,
        companions=source.companions._replace(paths=paths),
        side_file=lambda _: "",
        without_data=without_data,
        stored_bytes=sum(own.dtype.size_bytes(math.prod(own.shape)) for own in source.tensors if not own.tied_to),
    )


def stored_parts(source: Source) -> dict[str, list[str]]:
    """By the name of each tensor that `decoded` makes of a layer, the stored tensors that it reads."""
    return {layer.name: [part.name for part in layer.parts.values()] for layer in _Finder(source).split()[0].values()}


class _Finder:
    def __init__(self, source: Source) -> None:
        self._source = source
        self.tensors = {tensor.name: tensor for tensor in source.tensors}

    @cached_property
    def config(self) -> dict[str, Any]:
        return ModelConfig(self._source.config_json).root

    @cached_property
    def _settings(self) -> dict[str, Any]:
        texts = {name: self._source.side_file(name) for name in SIDE_FILES}
        files = {name: parse_config_json(text, name) for name, text in texts.items() if text.strip()}
        return schemes.stated_settings(self.config, files)

    @cached_property
    def _schemes(self) -> schemes.Schemes | InputError:
        try:
            return schemes.stated_schemes(self._settings)
        except InputError as error:
            return error

    @property
    def states_format(self) -> bool:
        """A trainer may save plain weights with the config of the quantized model that it loaded."""
        return not isinstance(self._schemes, InputError) and bool(self._settings)

    def split(self) -> tuple[dict[str, StoredLayer], dict[str, StoredTensor]]:
        """The layers by the names of their codes, and the tensors that have nothing to do with quantization."""
        layers, others = dict[str, StoredLayer](), dict(self.tensors)
        for tensor in self._source.tensors:
            if tensor.format or (tensor.dtype.code in QUANTIZED and len(tensor.shape) > 1):
                try:
                    if layer := self._layer(tensor):
                        layers[tensor.name] = layer
                except InputError as error:
                    raise prefixed(tensor.name, error) from None
        for layer in layers.values():
            for part in layer.parts.values():
                others.pop(part.name, None)
            for ending in layer.scheme.unused:
                others.pop(beside(layer.name, ending), None)
        weights = {layer.name for layer in layers.values()}
        for name in list(others) if layers or self.states_format else ():
            if self._is_for_activations(others[name], weights):
                del others[name]
        self._check_none_is_quantized(list(others.values()))
        self._check_no_part_is_left(others, layers)
        return layers, others

    def _layer(self, codes: StoredTensor) -> StoredLayer | None:
        weight = weight_of(codes.name)
        if codes.format:
            scheme = schemes.scheme_named(codes.format)
            if not scheme.scales:
                package_decoder(scheme.name)
            return stored_layer(codes.name if scheme.codes == "weight" else weight, codes, scheme, self.tensors)
        # Any other may be a mask or a table of indices.
        is_weight = is_modules_weight(weight) or codes.dtype.name == "float8_e4m3fn" or weight != codes.name
        if isinstance(self._schemes, InputError):
            if is_weight:
                raise self._schemes
            return None
        for scheme in self._schemes(weight.removesuffix(".weight")):
            fits = beside(weight, scheme.codes) == codes.name and codes.dtype.name in scheme.code_dtypes
            if fits and (is_weight or scales_of(weight, scheme, self.tensors)):
                return stored_layer(weight, codes, scheme, self.tensors)
        return None

    def _is_for_activations(self, tensor: StoredTensor, weights: set[str]) -> bool:
        """Some models learn a vector named k_scale, or an output_scale for a whole block."""
        module, dot, own = tensor.name.rpartition(".")
        if _CACHE_SCALE.fullmatch(own):
            return math.prod(tensor.shape) == 1 or "kv_cache_scheme" in self._settings
        if own in _ACTIVATION_ENDINGS:
            return f"{module}{dot}weight" in weights
        found = _STACKS_ACTIVATION.fullmatch(tensor.name)
        return found is not None and found[1] in weights

    def _check_none_is_quantized(self, tensors: Sequence[StoredTensor]) -> None:
        narrow = [at for at, tensor in enumerate(tensors) if tensor.dtype.code in QUANTIZED]
        if not narrow:
            return
        named = describe(Source(tensors)).tensors
        found = quantized_layers(named)
        suspects = [layer.weight for layer in found.values()]
        suspects += [at for at in narrow if tensors[at].quantization is not None or _is_integer_weight(tensors[at])]
        weights = [at for at in narrow if len(tensors[at].shape) > 1 and is_modules_weight(tensors[at].name)]
        wide = [at for at, tensor in enumerate(tensors) if "scale" in tensor.name]
        suspects += [weight for _, weight in stray_scales(named, found, weights, wide)]
        if isinstance(self._schemes, InputError):  # An unknown format may have any names.
            suspects += siblings(named)
        if suspects := [at for at in suspects if not self._is_weights_part(tensors[at].name)]:
            raise self._unexplained(tensors[min(suspects)])

    def _is_weights_part(self, name: str) -> bool:
        if name.endswith((".scales", "_scales")):
            return self._settings.get("quant_method") in _PLURAL_SCALES
        return bool(_WEIGHTS_PART.search(name) and self._settings)

    def _unexplained(self, tensor: StoredTensor) -> Error:
        if tensor.quantization is not None:
            cause = "it has scales of its own, as torch's and Caffe2's quantized tensors do. Decode it in that library."
        elif isinstance(self._schemes, InputError):
            return prefixed(tensor.name, self._schemes)
        elif self._settings:
            cause = (
                f"it is a quantized layer of {tensor.dtype.name}, which the config's {self._settings['quant_method']} "
                "settings do not cover. Check that the config is this model's own."
            )
        else:
            cause = (
                "it is a quantized layer, but no config states its format and its blocks, and shapes cannot tell them. "
                "Put the model's config.json beside it, or pass config= or --config."
            )
        return prefixed(tensor.name, InputError(Reason.UNKNOWN_QUANTIZATION, cause))

    def _check_no_part_is_left(self, others: Mapping[str, StoredTensor], layers: Mapping[str, StoredLayer]) -> None:
        """Such as the scales of a weight that is not stored as codes, or those by which AWQ divides an activation."""
        weights = dict[str, str]()
        for codes, layer in layers.items():
            if layer.name in others or weights.setdefault(layer.name, codes) != codes:
                raise InputError(
                    Reason.INVALID_QUANTIZATION,
                    f"{sanitize(codes)} decodes to {sanitize(layer.name)}, which the model has already. Remove one.",
                )
        # GGUF's blocks are complete, but for the scale that llama.cpp keeps beside NVFP4.
        open_ended = {layer.name for layer in layers.values() if layer.scheme.scales or "nvfp4" in layer.scheme.name}
        for name in others:
            module, dot, own = name.rpartition(".")
            weight = f"{module}{dot}weight"
            if weight in open_ended and _LAYERS_PART.search(own):
                reason, cause = Reason.UNKNOWN_QUANTIZATION, f"is no part of {layers[weights[weight]].scheme.name}"
            elif self._is_weights_part(name) or (layers and _WEIGHTS_PART.search(own)):
                reason, cause = Reason.INVALID_QUANTIZATION, "belongs to no codes that the config explains"
            else:
                continue
            raise InputError(
                reason,
                f"{sanitize(name)} {cause}, and the decoded model would be wrong without it. Check that the model is "
                "whole and the config its own, or decode it with the library that quantized it.",
            )


def _is_integer_weight(tensor: StoredTensor) -> bool:
    return len(tensor.shape) > 1 and "float8" not in tensor.dtype.name and is_modules_weight(tensor.name)


def _rounded_to(name: str, options: PackOptions) -> DType | None:
    """What the engine cannot round to, or only with another rule for overflow, is cast from float32 afterwards."""
    overflow = options.overflow or options.recipe.overflow
    if name == "float64" or (name == "float16" and overflow not in ("", "refuse")):
        name = "float32"
    return dtypes.from_name(name) if name in _RESULT_DTYPES else None


def _stated_dtype(config: Mapping[str, Any]) -> DType:
    stated = (section.get(key) for section in sections_of(config) for key in ("dtype", "torch_dtype"))
    names = (str(name).removeprefix("torch.") for name in stated)
    return dtypes.from_name(next((name for name in names if name in _RESULT_DTYPES), "bfloat16"))


def _plain(
    layer: StoredLayer, codes: StoredTensor, dtype: DType, engine: Callable[[], Engine], stop: Cancellation
) -> StoredTensor:
    if codes.sizes:
        raise InputError(
            Reason.INVALID_QUANTIZATION,
            f"{sanitize(codes.name)}: its codes are in the blocked layout {sanitize(codes.layout)}. Restore it first.",
        )
    layout = codes.layout if layer.scheme.order == schemes.ROWS else ""
    reader = partial(open_decoded, layer, dtype, engine, stop)
    return StoredTensor(layer.name, dtype, layer.shape, reader, layout=layout, decoded_from=layer.scheme.name)


def _layouts_manifest(manifest: Manifest, layers: Mapping[str, StoredLayer], others: Mapping[str, object]) -> Manifest:
    """What is still true of a manifest: the layouts and roles that keep a preset from permuting a tensor twice."""
    kept = Manifest(preset=manifest.preset, shard=manifest.shard, file={"metadata": manifest.file.metadata})
    weights = {encoding.tensors[0]: encoding.weight for encoding in manifest.encodings if encoding.tensors}
    for index, entry in enumerate(manifest.tensors):
        layer = layers.get(entry.name)
        if entry.name in others or (layer and layer.scheme.order == schemes.ROWS):
            own = kept.tensors.add()
            own.CopyFrom(weights.get(index, entry))
            own.name = layer.name if layer else entry.name
            for field in ("parts", "format", "digest", *(("dtype", "shape", "size_bytes") if layer else ())):
                own.ClearField(field)
    return kept
