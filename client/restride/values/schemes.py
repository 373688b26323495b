"""The ways in which a quantized layer is stored, and which of them a model's config states for each module.

Nothing here looks at a shape: two block sizes can give the same grid of scales.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from restride.errors import InputError, sanitize
from restride.reasons import Reason
from restride.values import expressions, ggml, table

SIDE_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "quantization_config.json": "",
}
"""The files beside config.json that state a quantization, each with the method that it has unless it names one."""

WHOLE = 0
"""As a side of a block: all of that axis."""

ROWS, GPTQ, AWQ, GPT_OSS = "rows", "gptq", "awq", "gpt-oss"
"""Where the codes lie. Each row is an output's. Or each column is, in words packed along the inputs or along the
outputs. Or an output's row is cut into blocks, and the decoded tensor has its inputs first."""

_E8M0 = "float8_e8m0fnu"
_LARGEST_BLOCK = 1 << 30
_MOST_PATTERNS = 2000
_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens\w*|embed_in|embed|\w*embeddings?|wte|wpe|shared)")


class Scheme(NamedTuple):
    """A tensor is given by how its name ends in place of "weight". An empty ending means that there is none."""

    name: str
    element: str
    """As in `DecodeCall`, or any other of GGUF's types."""
    bits: int
    block: tuple[int, int]
    codes: str
    code_dtypes: tuple[str, ...]
    scales: tuple[str, ...] = ("weight_scale",)
    """One of these. Empty if the blocks hold their own scales."""
    byte_scales: str = ""
    """The dtype that uint8 scales stand for."""
    order: str = ROWS
    zero: int = 0
    """The zero point of a symmetric layer. It is added to zero points that are stored unpacked."""
    zeros: str = ""
    are_zeros_one_less: bool = False
    biases: str = ""
    factor: str = ""
    """The scale of the whole weight."""
    is_divisor: bool = False
    groups: str = ""
    shape: str = ""
    optional: tuple[str, ...] = ()
    """The tensors that may be missing."""
    unused: tuple[str, ...] = ()


Schemes = Callable[[str], Sequence[Scheme]]
"""Takes the name of a module. The name and the dtype of its codes tell the results apart."""

_FP8 = Scheme("fp8", "e4m3", 8, (WHOLE, WHOLE), "weight", ("float8_e4m3fn",), byte_scales=_E8M0)
_INT8 = Scheme("int8", "int8", 8, (1, WHOLE), "weight", ("int8",))
_MXFP4 = Scheme("mxfp4", "e2m1", 4, (1, 32), "weight_packed", ("uint8", "float4_e2m1fn_x2"), byte_scales=_E8M0)
_NVFP4 = _MXFP4._replace(name="nvfp4", block=(1, 16), byte_scales="float8_e4m3fn")
_MLX: dict[str, Any] = {"codes": "weight", "code_dtypes": ("uint32",), "scales": ("scales",)}
_MLX_MODES = {
    "mxfp4": _MXFP4._replace(**_MLX),
    "nvfp4": _NVFP4._replace(**_MLX),
    "mxfp8": _FP8._replace(name="mxfp8", block=(1, 32), **_MLX),
}
_GPT_OSS = _MXFP4._replace(codes="weight_blocks", scales=("weight_scales",), order=GPT_OSS)
_GPTQ = Scheme("gptq", "uint", 4, (1, 128), "qweight", ("int32",), ("scales",), order=GPTQ, zeros="qzeros")
_COMPRESSED_FORMATS = (
    *(f"{kind}-quantized" for kind in ("int", "float", "naive", "pack", "nvfp4-pack", "mxfp4-pack", "mxfp8")),
    "mixed-precision",
)


def _fp8(block: tuple[int, int]) -> Scheme:
    name = {(WHOLE, WHOLE): "fp8", (1, WHOLE): "fp8-row"}.get(block, "fp8-block")
    return _FP8._replace(name=name, block=block)


def _packed(bits: int, block: tuple[int, int]) -> Scheme:
    return Scheme(
        f"int{bits}", "uint", bits, block, "weight_packed", ("int32",), zero=1 << bits - 1, shape="weight_shape"
    )


def _affine(bits: int, group: int) -> Scheme:
    return Scheme(f"mlx{bits}", "uint", bits, (1, group), biases="biases", **_MLX)


@cache
def scheme_named(format: str) -> Scheme:
    """Of codes whose format a manifest or a GGUF file states."""
    if table.is_gguf_type(format):
        return Scheme(format, format, 8, (1, ggml.block_type(format).block_values), "weight", ("uint8",), ())
    own = table.format_named(format)
    if own.family == table.MLX:
        scheme = _affine(int(own.bits), own.block[1])
    else:
        scheme = {"int4": _packed(4, own.block), "mxfp4": _MXFP4}.get(own.encoder, _FP8)
    return scheme._replace(name=own.name, block=own.block, scales=(own.tensors[1][0],))


class _Settings:
    """A JSON object, whose values are checked as they are taken. Null is the same as a missing key."""

    def __init__(self, values: Any, title: str = "quantization_config") -> None:
        if not isinstance(values, dict):
            raise _unknown(title, values, "an object")
        self.values: dict[str, Any] = {key: value for key, value in values.items() if value is not None}

    def take(self, keys: str, default: Any, fits: Callable[[Any], bool], expected: str) -> Any:
        """`keys` are a key's spellings, with spaces between them."""
        key = next((key for key in keys.split() if key in self.values), keys.split()[0])
        if not fits(value := self.values.get(key, default)):
            raise _unknown(key, value, expected)
        return value

    def choice(self, keys: str, choices: Iterable[Any], default: Any = None) -> Any:
        known = {json.dumps(choice).lower(): choice for choice in choices}
        value = self.take(keys, default, lambda value: _spelled(value) in known, f"one of {', '.join(known)}")
        return known[_spelled(value)]

    def flag(self, keys: str, default: bool = False) -> bool:
        return bool(self.choice(keys, (True, False), default))

    def group(self, keys: str = "group_size", default: int | None = None) -> tuple[int, int]:
        size = self.take(keys, default, lambda size: size == -1 or _is_size(size), "a number above 0, or -1")
        return 1, WHOLE if size == -1 else size

    def block(self, key: str) -> tuple[int, int]:
        rows, columns = self.take(
            key,
            None,
            lambda sides: isinstance(sides, list) and len(sides) == 2 and all(map(_is_size, sides)),
            "two numbers above 0",
        )
        return rows, columns

    def names(self, key: str) -> list[str]:
        names: list[str] = self.take(
            key, [], lambda names: isinstance(names, list) and all(isinstance(name, str) for name in names), "names"
        )
        return names

    def inner(self, key: str) -> "_Settings":
        return _Settings(self.values.get(key, {}), key)


def _spelled(value: Any) -> str:
    return json.dumps(value).lower() if isinstance(value, str | int) else ""


def _is_size(value: Any) -> bool:
    return type(value) is int and 0 < value <= _LARGEST_BLOCK


def _unknown(key: str, value: Any, expected: str) -> InputError:
    found = "missing" if value is None else "nested" if isinstance(value, dict) else sanitize(repr(value))
    return InputError(
        Reason.UNKNOWN_QUANTIZATION,
        f"it cannot be decoded, since the config's {sanitize(key)} is {found}. Expected {expected}. Correct the "
        "config, or decode the model with the library that quantized it.",
    )


def _first_match(patterns: Sequence[str]) -> Callable[[str], int | None]:
    """Gives the position of the first regular expression that a name starts with."""
    if len(patterns) > _MOST_PATTERNS:
        raise _unknown("number of patterns", len(patterns), f"at most {_MOST_PATTERNS}")

    @cache
    def compiled(length: int, dots: int) -> list[re.Pattern[str]]:
        return [_compiled(pattern, length, dots) for pattern in patterns]

    return lambda name: next(
        (at for at, own in enumerate(compiled(*expressions.name_size(name))) if own.match(name)), None
    )


def _compiled(pattern: str, length: int, dots: int) -> re.Pattern[str]:
    try:  # A wildcard at the end decides nothing.
        compiled = expressions.affordable(re.sub(r"(?<!\\)\.\*$", "", pattern), length, dots)
    except expressions.INVALID:
        raise _unknown("pattern", pattern, "a regular expression") from None
    if compiled is None:
        raise _unknown("pattern", pattern, "no repeated group, and fewer wildcards")
    return compiled


def _read_fp8(settings: _Settings) -> Schemes:
    settings.choice("fmt", ("e4m3", "float8_e4m3fn"), "e4m3")
    block = settings.block("weight_block_size") if "weight_block_size" in settings.values else (WHOLE, WHOLE)
    scheme = _fp8(block)._replace(scales=("weight_scale_inv", "weight_scale", "scale"))
    if settings.values.get("expert_dtype") != "fp4":
        return lambda _: [scheme]
    experts = _MXFP4._replace(codes="weight", code_dtypes=("int8", *_MXFP4.code_dtypes), scales=scheme.scales)
    return lambda module: [scheme, experts] if "experts" in module else [scheme]


def _read_compressed(settings: _Settings) -> Schemes:
    """A module's own name decides, then a regular expression, and then its class."""
    settings.choice("format", _COMPRESSED_FORMATS, "mixed-precision")
    settings.inner("sparsity_config").choice("format", ("dense",), "dense")
    transforms = settings.inner("transform_config").inner("config_groups")
    for name in transforms.values:  # A rotation of the activations would be lost with the config.
        for use in transforms.inner(name).take("apply", [], lambda uses: isinstance(uses, list), "a list"):
            _Settings(use, "apply").choice("location", ("weight_input", "weight_output"))
    groups, targets = settings.inner("config_groups"), dict[str, list[Scheme]]()
    for group in map(groups.inner, groups.values):
        group.choice("format", _COMPRESSED_FORMATS, "mixed-precision")
        schemes = _compressed_schemes(group.inner("weights")) if "weights" in group.values else []
        targets.update(dict.fromkeys(group.names("targets"), schemes))
    patterns, ignored = sorted(name for name in targets if name.startswith("re:")), set(settings.names("ignore"))
    first_target = _first_match([name.removeprefix("re:") for name in patterns])
    first_ignored = _first_match([name.removeprefix("re:") for name in ignored if name.startswith("re:")])
    classes = {tuple(own) for name, own in targets.items() if own and name.isidentifier() and name[0].isupper()}
    only_class = classes.pop() if len(classes) == 1 else ()

    def schemes_of(module: str) -> Sequence[Scheme]:
        if module in ignored or first_ignored(module) is not None:
            return []
        if module in targets:
            return targets[module]
        if (position := first_target(module)) is not None:
            return targets[patterns[position]]
        return targets.get("Embedding" if _EMBEDDING.fullmatch(module) else "Linear", only_class)

    return schemes_of


def _compressed_schemes(weights: _Settings) -> list[Scheme]:
    implied = "group" if "group_size" in weights.values else "tensor"
    strategy = weights.choice("strategy", ("tensor", "channel", "group", "tensor_group", "block"), implied)
    block = {"tensor": (WHOLE, WHOLE), "channel": (1, WHOLE)}.get(strategy) or (
        weights.block("block_structure") if strategy == "block" else weights.group()
    )
    shared: dict[str, Any] = {"block": block, "groups": "weight_g_idx"}
    if strategy == "tensor_group":
        shared |= {"factor": "weight_global_scale", "is_divisor": True}
    optional = () if weights.values.get("actorder") in (True, "group", "dynamic") else ("weight_g_idx",)
    if weights.choice("type", ("int", "float"), "int") == "float":
        weights.choice("symmetric", (True,), True)
        is_fp8 = weights.choice("num_bits", (4, 8), 8) == 8
        scheme = _fp8(block) if is_fp8 else _NVFP4 if strategy == "tensor_group" else _MXFP4
        return [scheme._replace(optional=optional, unused=("weight_zero_point",), **shared)]
    bits = weights.choice("num_bits", range(1, 9), 8)
    shared |= {"name": f"int{bits}", "zeros": "weight_zero_point"}
    shared["optional"] = (*optional, "weight_zero_point") if weights.flag("symmetric", True) else optional
    return [_packed(bits, block)._replace(**shared), _INT8._replace(**shared)]


def _read_mlx(settings: _Settings) -> Schemes:
    def scheme_of(own: _Settings) -> Scheme:
        mode = own.choice("mode", ("affine", *_MLX_MODES), "affine")
        if mode == "affine":
            return _affine(own.choice("bits", range(2, 9)), own.group()[1])
        scheme = _MLX_MODES[mode]
        own.choice("bits", (scheme.bits,), scheme.bits)
        own.choice("group_size", (scheme.block[1],), scheme.block[1])
        return scheme

    usual = scheme_of(settings)

    def schemes_of(module: str) -> Sequence[Scheme]:
        own = settings.values.get(module, True)
        return [scheme_of(_Settings(own))] if isinstance(own, dict) else [usual] if own else []

    return schemes_of


def _read_modelopt(settings: _Settings) -> Schemes:
    nvfp4 = _NVFP4._replace(codes="weight", factor="weight_scale_2")
    algorithms = {
        **dict.fromkeys(("NVFP4", "W4A16_NVFP4"), nvfp4),
        "FP8": _FP8,
        "FP8_PER_CHANNEL_PER_TOKEN": _fp8((1, WHOLE)),
        "FP8_PB_WO": _fp8((128, 128)),
        "MXFP8": _FP8._replace(name="mxfp8", block=(1, 32)),
    }
    layers = settings.inner("quantized_layers")

    def scheme_of(own: _Settings) -> Scheme:
        scheme = algorithms[own.choice("quant_algo", algorithms)]
        if scheme is nvfp4:
            return scheme._replace(block=own.group(default=16))
        if scheme.name == "fp8-block":
            own.choice("group_size", (128,), 128)
        return scheme

    def schemes_of(module: str) -> Sequence[Scheme]:
        while module and module not in layers.values:  # One entry may stand for all of a layer's experts.
            module = module.rpartition(".")[0]
        return [scheme_of(layers.inner(module))] if module else []

    if settings.choice("quant_algo", (*algorithms, "MIXED_PRECISION")) == "MIXED_PRECISION":
        return schemes_of
    usual = [scheme_of(settings)]
    return lambda _: usual


def _read_gptq(settings: _Settings) -> Schemes:
    settings.choice("is_marlin_format", (False,), False)

    def scheme_of(own: _Settings) -> Scheme:
        return _GPTQ._replace(
            bits=(bits := own.choice("bits", (2, 3, 4, 8))),
            zero=1 << bits - 1 if own.flag("sym") else 0,
            block=own.group(),
            are_zeros_one_less=own.choice("checkpoint_format format", ("gptq", "gptq_v2"), "gptq") == "gptq",
            groups="g_idx",
            optional=() if own.flag("desc_act") else ("g_idx",),
        )

    # GPTQModel's overrides. A pattern that starts with "-:" leaves layers alone.
    usual, dynamic = [scheme_of(settings)], settings.inner("dynamic")
    first_match = _first_match([re.sub(r"^[+-]:", "", pattern) for pattern in dynamic.values])
    overrides = [
        [] if pattern.startswith("-:") else [scheme_of(_Settings(settings.values | dynamic.inner(pattern).values))]
        for pattern in dynamic.values
    ]
    return lambda module: usual if (position := first_match(module)) is None else overrides[position]


def _read_awq(settings: _Settings) -> Schemes:
    for key in ("version", "format", "checkpoint_format"):
        settings.choice(key, ("gemm",), "gemm")
    settings.take("backend", "", lambda backend: backend not in ("llm-awq", "llm_awq"), "AutoAWQ's packing")
    settings.choice("bits w_bit", (4,))
    scheme = _GPTQ._replace(name="awq", order=AWQ, block=settings.group("group_size q_group_size"))
    if not settings.flag("zero_point", True):
        scheme = scheme._replace(zero=8, optional=("qzeros",))
    return lambda _: [scheme]


_METHODS: dict[str, Callable[[_Settings], Schemes]] = {
    "fp8": _read_fp8,
    "mxfp8": lambda settings: _read_fp8(_Settings({"weight_block_size": [1, 32]} | settings.values)),
    "fbgemm_fp8": lambda _: lambda _: [_fp8((1, WHOLE))],
    "compressed-tensors": _read_compressed,
    "mxfp4": lambda _: lambda _: [_GPT_OSS],
    "mlx": _read_mlx,
    "modelopt": _read_modelopt,
    "gptq": _read_gptq,
    "awq": _read_awq,
}


def _is_entry(key: str, value: Any) -> bool:
    """Of a config. Codecs for audio and images use "quantization" for their codebooks."""
    is_own = isinstance(value, dict) and not value.keys().isdisjoint(("bits", "quant_algo", "quant_method"))
    return key == "quantization_config" or (key in ("quantization", "compression_config") and is_own)


def _normalized(entry: Any, method: str) -> dict[str, Any]:
    """With a `quant_method`. `method` is that of its place."""
    settings = _Settings(entry)
    values = settings.values | settings.inner("quantization").values
    if "quant_algo" in values:
        method = "modelopt"
    elif "desc_act" in values and not method:
        method = "gptq"
    elif {"bits", "group_size"} <= values.keys() and not method:
        method = "mlx"
    return {"quant_method": method or None} | values


def stated_settings(config: Mapping[str, Any], side_files: Mapping[str, Any]) -> dict[str, Any]:
    """What a config says of its quantization. Side files of the same method add to that. Empty if nothing does."""
    holders = [holder for holder in (config, config.get("text_config")) if isinstance(holder, dict)]
    keys = ("quantization", "quantization_config", "compression_config")
    own = [(holder[key], "") for holder in holders for key in keys if holder.get(key) and _is_entry(key, holder[key])]
    entries = own[:1] + [(content, SIDE_FILES[name]) for name, content in side_files.items()]
    stated: dict[str, Any] = {}
    for entry, method in entries:
        values = _normalized(entry, method)
        if not stated or values["quant_method"] == stated["quant_method"]:
            stated = values | stated
    # DeepSeek-V4 states this outside the entry.
    outside = {key: value for holder in holders for key, value in holder.items() if key == "expert_dtype"}
    return stated and outside | stated


def stated_schemes(stated: Mapping[str, Any]) -> Schemes:
    """Takes the result of `stated_settings`."""
    settings = _Settings(stated)
    return _METHODS[settings.choice("quant_method", _METHODS)](settings) if stated else lambda _: ()


def without_quantization(config: Mapping[str, Any], depth: int = 4) -> dict[str, Any]:
    """The config of the decoded model. The parts of a composite model may have entries of their own."""
    return {
        key: without_quantization(value, depth - 1) if depth and isinstance(value, dict) else value
        for key, value in config.items()
        if not (_is_entry(key, value) or (key == "expert_dtype" and value in ("fp4", "fp8")))
    }
