"""Chooses the results that are encoded, and carries the format of those that are encoded already.

A rule's `quantize` takes whatever the rule makes. A model-wide one takes the weights of linear layers, which it finds
from the roles of their sources and from where the map has put the axis of their inputs.
"""

import re
from collections.abc import Hashable, Mapping, Sequence
from enum import Enum, auto
from typing import Any

from restride.errors import InputError, abridged, sanitize
from restride.mapping.tensor_map import Output, with_dtype
from restride.reasons import Reason
from restride.recipes.config import TIES_KEY, ModelConfig
from restride.recipes.quantized.companions import Made
from restride.recipes.quantized.loaders import unreadable_layers
from restride.recipes.roles import vocabulary
from restride.recipes.roles.candidates import Role, roles_of
from restride.recipes.roles.inference import RoleInference
from restride.recipes.roles.layers import split_name
from restride.recipes.rules import model_wide_format
from restride.tensors import casts, layout
from restride.tensors.spec import Shape
from restride.v1.pack_pb2 import PackOptions
from restride.v1.tensor_pb2 import NamedTensor
from restride.values import table
from restride.values.arithmetic import FLOAT32
from restride.values.table import QuantizedFormat

UNDIVIDED = "its blocks do not divide it"
FUSED = "runtimes fuse it with a weight that is left alone"
UNREADABLE = "its loader cannot read it quantized"

_HEAD = re.compile(
    r"(.*\.)?(lm_head(\..+)?|embed_out|output_layer|predictions\.decoder)|(\D*\.)?(head|classifier|score)(\..+)?|"
    r"output|proj_out"
)
_ROUTER = re.compile(r"(.*\.)?(router(\..+)?|ffn_gate_inp\w*|shared_expert_gate|gate\.wg)")
_EXPERTS = re.compile(r"(.*?\.)?(experts|switch_mlp)(?=\.)")
_STACK = re.compile(r"expert|exps|switch_mlp|moe")
_FUSED = {
    **dict.fromkeys(
        (spelling.format(letter) for spelling in ("{}", "{}_proj", "w{}", "to_{}") for letter in "qkv"), "qkv"
    ),
    **dict.fromkeys(("query", "key", "value"), "qkv"),
    **dict.fromkeys(("q_a_proj", "kv_a_proj_with_mqa"), "qkv_a"),
    **dict.fromkeys(("gate_proj", "up_proj", "w1", "w3"), "gate_up"),
}
_INPUTS_FIRST_PRESETS = ("flax", "keras")
_SHOWN_NAMES = 8


class _Kind(Enum):
    """Each value is the reason for leaving such a weight alone."""

    LINEAR = auto()
    EMBEDDING = "an embedding"
    HEAD = "the head"
    ROUTER = "a router"
    INPUTS_FIRST = "it is stored inputs first"
    OTHER = ""


def with_encodings(
    results: Sequence[Made], tensors: Sequence[NamedTensor], options: PackOptions, config: ModelConfig
) -> list[Made]:
    """Sets `quantize` or `left_alone` in the explanations."""
    formats = {
        position: _by_rule(made) for position, made in enumerate(results) if made.rule and made.rule.message.quantize
    }
    left_alone: dict[int, str] = {}
    if format := model_wide_format(options):
        taken, left_alone = _Chooser(results, tensors, options, config).choose(format, formats)
        formats |= dict.fromkeys(taken, format)
        if not any(formats.values()):
            raise _nothing_to_quantize(format, results, left_alone)
    chosen = list(results)
    for position, cause in left_alone.items():
        chosen[position] = (made := results[position])._replace(explanation=made.explanation._replace(left_alone=cause))
    for position, format in formats.items():
        if format:
            output, explanation, rule = results[position]
            output = with_dtype(output, FLOAT32) if output.spec.dtype.width_bytes > 4 else output
            chosen[position] = Made(output, explanation._replace(quantize=format.name), rule)
    if any(format and format.family == table.MLX for format in formats.values()) and _is_tied(config.root):
        return [made for made in chosen if not _is_tied_head(made, tensors)]
    return chosen


def _is_tied(config: Mapping[str, Any]) -> bool:
    return config.get(TIES_KEY) is True


def _is_tied_head(made: Made, tensors: Sequence[NamedTensor]) -> bool:
    """A model in memory has this second name for its embedding, at which many of mlx-lm's classes would stop."""
    output, _, rule = made
    return output.name == "lm_head.weight" and not rule and all(tensors[at].tied_to for at in output.sources)


def _by_rule(made: Made) -> QuantizedFormat | None:
    assert made.rule is not None
    if made.rule.message.quantize == table.NONE:
        return None
    format, (name, (dtype, shape, _), _) = table.format_named(made.rule.message.quantize), made.output
    if not casts.is_wide_float(dtype) or len(shape) < 2 or not all(shape):
        cause = f"is {dtype.name} of shape {shape}, but only matrices of floats are quantized. Narrow the pattern"
    elif format.family != table.FP8 and not format.divides(shape):
        cause = (
            f"has {shape[-1]} inputs, which the groups of {format.block[1]} of {format.name} do not divide. Choose "
            'another group, pad it with resize, or give it quantize = "none"'
        )
    else:
        return format
    raise InputError(Reason.SHAPE_MISMATCH, f"{made.rule.title}: {sanitize(name)} {cause}.")


class _Chooser:
    def __init__(
        self, results: Sequence[Made], tensors: Sequence[NamedTensor], options: PackOptions, config: ModelConfig
    ) -> None:
        self._results, self._tensors, self._config = results, tensors, config.root
        self._shapes = {named.name: tuple(named.tensor.shape) for named in tensors}
        # What an earlier conversion did to a weight's axes is in its layout. Its name still tells what it is.
        by_names = PackOptions(config_json=options.config_json, graph=options.graph)
        by_names.evidence.layers.extend(options.evidence.layers)
        self._inference = RoleInference(self._shapes, {}, by_names, {})
        self._is_transposed = options.evidence.stored_for in _INPUTS_FIRST_PRESETS
        self._with_experts = {found[1] or "" for name in self._shapes if (found := _EXPERTS.match(name))}

    def choose(
        self, format: QuantizedFormat, by_rules: dict[int, QuantizedFormat | None]
    ) -> tuple[list[int], dict[int, str]]:
        """The positions that are taken, and the reasons why other weights are not."""
        wanted = {_Kind.LINEAR}
        if format.family in (table.MLX, table.GGUF):
            # mlx-lm drops the weight of a tied head, but would stop at its scales.
            drops_head = format.family == table.MLX and _is_tied(self._config)
            wanted |= {_Kind.EMBEDDING} if drops_head else {_Kind.EMBEDDING, _Kind.HEAD}
        taken, left_alone, undecided = [], {}, []
        whole = {_fused_key(self._results[at].output.name) for at, own in by_rules.items() if own is None}
        for position, made in enumerate(self._results):
            name, spec, _ = made.output
            if position in by_rules or len(spec.shape) < 2 or not (casts.is_wide_float(spec.dtype) and spec.length):
                continue
            kinds = self._kinds(made)
            if wanted.isdisjoint(kinds):
                left_alone[position] = str(kinds[0].value)
            elif not format.divides(spec.shape):
                left_alone[position] = UNDIVIDED
                whole.add(_fused_key(name))
            # With no config there is no loader to mislead, and a matrix of unknown use is what the caller means.
            elif wanted.issuperset(kinds) or "model_type" not in self._config:
                taken.append(position)
            else:
                undecided.append(name)
        if undecided:
            raise _undecided(undecided, format)
        names = {position: self._results[position].output.name for position in taken}
        limits = unreadable_layers(self._config, format)
        unreadable = [at for at, name in names.items() if any(limit.search(split_name(name)[0]) for limit in limits)]
        if len(unreadable) < len(taken):  # Otherwise only a folder is refused.
            left_alone |= dict.fromkeys(unreadable, UNREADABLE)
            whole.update(_fused_key(names.pop(position)) for position in unreadable)
        left_alone |= {position: FUSED for position, name in names.items() if _fused_key(name) in whole}
        return [position for position in taken if position not in left_alone], left_alone

    def _kinds(self, made: Made) -> list[_Kind]:
        """All that the evidence allows."""
        output, explanation, _ = made
        if not output.sources:
            return [_Kind.OTHER]
        source = self._tensors[output.sources[0]]
        shape = self._shapes[source.name]
        roles = [Role(role) for role in explanation.role.split(" or ") if role in list(Role)]
        if len(shape) != 2:
            roles = [self._stack_role(source.name, shape)]
        elif not roles:
            roles = roles_of(self._inference.infer(source.name).candidates)
        modules = [split_name(name)[0] for name in (source.name, output.name)]
        if any(map(self._is_router, modules)):
            return [_Kind.ROUTER]
        kinds = [self._kind(role, made, shape) for role in roles]
        is_tall = shape[0] == self._config.get("vocab_size") and not re.search(r"\.\d+\.", source.name)
        if any(map(_HEAD.fullmatch, modules)) or (is_tall and Role.EMBEDDING not in roles):
            kinds = [_Kind.HEAD if kind in (_Kind.LINEAR, _Kind.EMBEDDING) else kind for kind in kinds]
            return [_Kind.HEAD] if _Kind.HEAD in kinds else kinds
        return kinds

    def _is_router(self, module: str) -> bool:
        is_beside_experts = f".{module}".endswith(".gate") and module.removesuffix("gate") in self._with_experts
        return is_beside_experts or _ROUTER.fullmatch(module) is not None

    def _kind(self, role: Role, made: Made, shape: Shape) -> _Kind:
        output, explanation, rule = made
        if role not in (Role.DENSE, Role.DENSE_IO, Role.EMBEDDING):
            return _Kind.OTHER
        kind = _Kind.EMBEDDING if role == Role.EMBEDDING else _Kind.LINEAR
        if explanation.layout and {"O", "I"} <= {*(stated := layout.parse(explanation.layout)).letters}:
            last = stated.axes[-1].letters
            return kind if not stated.has_blocks and "I" in last and "O" not in last else _Kind.INPUTS_FIRST
        if len(output.spec.shape) > len(shape) + bool(rule and rule.message.stack):
            return _Kind.OTHER
        is_inputs_first = role == Role.DENSE_IO or (self._is_transposed and role == Role.DENSE)
        return kind if _last_step(output) == (shape[-1] if is_inputs_first else 1) else _Kind.INPUTS_FIRST

    def _stack_role(self, name: str, shape: Shape) -> Role:
        """Of each matrix of a tensor that has one for each expert. gpt-oss and Llama 4 store them inputs first."""
        if len(shape) != 3 or not _STACK.search(name) or {"conv", "bias"} & {*vocabulary.words(name)}:
            return Role.OTHER
        both, down = (
            self._shapes.get(re.sub("gate_up_proj|down_proj", own, name)) for own in ("gate_up_proj", "down_proj")
        )
        is_inputs_first = (
            both and down and len(both) == len(down) == 3 and both[2] == 2 * down[1] and both[1] == down[2]
        )
        return Role.DENSE_IO if is_inputs_first else Role.DENSE


def _last_step(output: Output) -> int:
    """How far apart in their source two neighbours on the output's last axis lie."""
    boxes = (box for source, boxes in output.parts if isinstance(source, int) for box in boxes)
    steps = (step for box in boxes for stride, step in zip(box.strides, box.source_strides, strict=True) if stride == 1)
    return abs(next(steps, 1))


def _fused_key(name: str) -> Hashable:
    """Equal for the weights that a runtime holds as one tensor, or as one module."""
    if experts := _EXPERTS.match(name):
        return experts[0]
    parent, _, own = split_name(name)[0].rpartition(".")
    return (parent, _FUSED[own]) if own in _FUSED else name


def _undecided(names: Sequence[str], format: QuantizedFormat) -> InputError:
    patterns = list(dict.fromkeys(re.sub(r"(?<![^.])\d+(?![^.])", "*", name) for name in names))
    return InputError(
        Reason.ROLE_UNDECIDED,
        f"the names and shapes do not show whether these are the weights of linear layers, stored outputs first: "
        f"{', '.join(map(sanitize, abridged(patterns, _SHOWN_NAMES)))}. Give each a rule, with quantize = "
        f'"{format.name}" if it is, and with quantize = "none" if not. In Python, module= also tells.',
    )


def _nothing_to_quantize(format: QuantizedFormat, results: Sequence[Made], left_alone: dict[int, str]) -> InputError:
    causes = {cause: results[position].output for position, cause in reversed(left_alone.items())}
    rows, columns = format.block
    if example := causes.get(UNDIVIDED):
        size = f"blocks of {rows}x{columns}" if rows > 1 else f"groups of {columns}"
        advice = f"a smaller group, such as {format.encoder}:32" if format.groups else "another format"
        cause = f"its {size} do not divide weights such as {sanitize(example.name)} {example.spec.shape}. Try {advice}"
    elif example := causes.get(_Kind.INPUTS_FIRST.value):
        cause = f"weights such as {sanitize(example.name)} are stored inputs first. Transpose them with a rule"
    else:
        cause = "no tensor is the weight of a linear layer, by its name and shape. Give a rule the key quantize"
    return InputError(Reason.NOTHING_TO_QUANTIZE, f"{format.name} would take no weight: {cause}.")


def with_format(made: Made, tensors: Sequence[NamedTensor]) -> Made:
    """Codes keep their format for as long as their inputs stay last. GGUF's blocks must move in whole rows."""
    output, explanation, rule = made
    sources = [tensors[source] for source in output.sources]
    formats = {named.tensor.format for named in sources}
    if not any(formats):
        return made
    if len(formats) == 1 and (
        _moves_rows(output, tensors) or not (explanation.change or any(map(table.is_gguf_type, formats)))
    ):
        return Made(output, explanation._replace(format=formats.pop()), rule)
    for named in sources:
        if table.is_gguf_type(named.tensor.format):
            raise InputError(
                Reason.QUANTIZED_LAYER_CUT,
                f"{sanitize(named.name)} holds blocks of {sanitize(named.tensor.format)}, which can move only in whole "
                "rows, and among rows of that type. Add dequantize or quantize.",
            )
    return made


def _moves_rows(output: Output, tensors: Sequence[NamedTensor]) -> bool:
    width = output.spec.shape[-1] if output.spec.shape else 0
    for source, boxes in output.parts if width else ():
        if isinstance(source, bytes):  # Blocks of zero bytes stand for zeros.
            continue
        if tensors[source].tensor.shape[-1:] != [width] or tensors[source].tensor.dtype != output.spec.dtype.code:
            return False
        for box in boxes:
            steps = (box.offset, box.source_offset, *box.shape[-1:], *box.strides[:-1], *box.source_strides[:-1])
            if box.strides[-1:] != (1,) or box.source_strides[-1:] != (1,) or any(step % width for step in steps):
                return False
    return True
