"""Finds a model's weights among the nested containers of a checkpoint, and gives them flat names."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from typing import Any

from restride import limits
from restride.errors import InputError, sanitize
from restride.formats.folder.listing import NAME_RANKS
from restride.formats.pytorch.loading import Saved
from restride.formats.pytorch.unpickling import Key, Opaque, needs_code
from restride.formats.source import EntryUndecidedError
from restride.reasons import Reason

_WRAPPERS = ("state_dict", "model", "model_state_dict")
# Training loops often save these as tensors, beside the wrapper.
_PROGRESS = re.compile(r"(^|_)(loss|acc|accuracy|prec|best|score|metric|epoch|step|iter|iteration|lr)s?\d*(_|$)", re.I)
_RANDOM_STATE = re.compile(r"(^|_)(rng|random_state)", re.I)
# The whole keys of entries beside the model that only serve its training.
_LOOP_STATE = re.compile(
    r"(optim(i[sz]er)?|(lr_)?scheduler|scaler|teacher(_model)?|hyper_?param(eter)?|hparam|callback|loop)s?"
    r"(_states?(_dict)?)?",
    re.I,
)
# A module may have such a word in its key too, as `random_projection` does.
_LOOP_WORD = re.compile(
    r"optim(i[sz]er|s?(?![a-z]))|sched|scaler|teacher|hyper_?param|"
    r"(^|_)(opt|amp|rng|random|args|cfg|config|hparams|callbacks|loops|metrics|history|stats|criterion|loss)(_|$)",
    re.I,
)
# These are the keys of entries that may repeat the model's.
_COPY = re.compile(r"ema($|[^a-z])|avg|average|swa|shadow|best|master|^(model_)?state_dict$|^model$", re.I)
_DEEPEST_NESTING = 32
_NAME_CHARACTERS = limits.Limit("name_characters", limits.HEADER_BYTES.most, "characters in a checkpoint's names")
# A pickle can hold one large object under each of many keys.
_VISITS = limits.Limit("visits", 10 * limits.TENSORS.most, "objects beside the model")


def model_tensors(checkpoint: Any, key: str | None) -> tuple[list[tuple[str, Saved]], list[str]]:
    """The model's tensors with their flat names, and the names of all that is left out."""
    weights, left_out = unwrap(checkpoint, key)
    tensors, others = [], {}
    for name, value in leaves(weights):
        if isinstance(value, Saved):
            tensors.append((name, value))
        else:
            left_out.append(name)
            others[id(value)] = value
    if holds_tensors(unnamed := [value for value in others.values() if isinstance(value, Mapping)]):
        raise needs_code(dict.fromkeys(key.name for value in unnamed for key in value if isinstance(key, Opaque)))
    opaque = [value for value in others.values() if isinstance(value, Opaque)]
    if any(value.name.endswith(".ShardedTensor") for value in opaque):
        raise distributed_tensors("ShardedTensor")
    # An object with tensors in it, such as a whole module, may be the model or a part of it.
    if opaque and (not tensors or holds_tensors(opaque)):
        raise needs_code(dict.fromkeys(value.name for value in opaque))
    if not tensors:
        raise InputError(Reason.INVALID_FILE, "the checkpoint holds no tensors.")
    return tensors, left_out


def distributed_tensors(kind: str) -> InputError:
    advice = f"{NAME_RANKS} Or save" if kind == "DTensor" else "Save"
    return InputError(
        Reason.UNSUPPORTED_TENSOR,
        f"it holds {kind}s, each of which is one rank's share of a tensor. {advice} with torch.distributed.checkpoint."
        "save and name its folder, or save the whole model, from torch.distributed.checkpoint.state_dict."
        "get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True)).",
    )


def unwrap(checkpoint: Any, key: str | None) -> tuple[Any, list[str]]:
    """The model's own entries, and the names of those that were saved beside them.

    `key` is looked for at the top, and then inside each wrapper. An empty one chooses the whole checkpoint.
    """
    left_out: list[str] = []
    if key == "":
        return checkpoint, left_out
    choices: list[str] = []
    is_chosen, visits = key is not None, count()
    for _ in range(_DEEPEST_NESTING):
        if not isinstance(checkpoint, Mapping):
            break
        if key is not None:
            if chosen := _choose(checkpoint, key):
                checkpoint, key = chosen[0], None
                left_out += chosen[1]
                continue
            holding = (name for name, value in checkpoint.items() if holds_tensors(value, visits))
            for name in holding:
                inner = checkpoint[name].get(key) if isinstance(checkpoint[name], Mapping) else None
                choices.append(f"{name}.{key}" if holds_tensors(inner, visits) else str(name).partition(".")[0])
        if (wrapper := _wrapper(checkpoint)) is None:
            break
        if not is_chosen:
            _check_no_other_layers(checkpoint, wrapper, visits)
        left_out += [str(name) for name in checkpoint if name != wrapper]
        checkpoint = checkpoint[wrapper]
    if key is not None:
        raise InputError(
            Reason.UNKNOWN_NAME,
            f"the checkpoint has no tensors under the key {sanitize(key)}. These keys have some: "
            f"{sanitize(', '.join(dict.fromkeys(choices)) or 'none')}.",
        )
    return checkpoint, left_out


def holds_tensors(root: Any, visits: Iterator[int] | None = None) -> bool:
    """Whether there is a tensor anywhere inside, even in an object that was not made."""
    stack, seen = [root], set()
    while stack:
        if visits:
            _VISITS.check(next(visits))
        if isinstance(value := stack.pop(), Saved):
            return True
        if id(value) not in seen:
            seen.add(id(value))
            stack += _children(value)
    return False


def leaves(root: Any) -> Iterator[tuple[str, Any]]:
    """Everything inside nested mappings and sequences, with its keys joined by dots."""
    stack: list[tuple[tuple[str, ...], Any]] = [((), root)]
    # A pickle can hold a container or a key many times over, and a container inside itself.
    visited = characters = 0
    holds_more: dict[int, bool] = {}
    while stack:
        keys, value = stack.pop()
        if len(keys) > _DEEPEST_NESTING:
            raise InputError(Reason.LIMIT_EXCEEDED, f"the checkpoint nests more than {_DEEPEST_NESTING} levels deep.")
        if id(value) not in holds_more:
            holds_more[id(value)] = _holds_more(value)
        if holds_more[id(value)]:
            limits.TENSORS.check(visited := visited + len(value))
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            stack += reversed([((*keys, str(key)), child) for key, child in items])
        else:
            _NAME_CHARACTERS.check(characters := characters + sum(map(len, keys)))
            yield ".".join(keys), value


def _wrapper(checkpoint: Mapping[Any, Any]) -> str | None:
    """The key that holds the model, unless some of the model's tensors lie beside it."""
    if any(isinstance(value, Saved) and not _is_training_state(str(name), value) for name, value in checkpoint.items()):
        return None
    held = (key for key in _WRAPPERS if isinstance(checkpoint.get(key), Mapping) and holds_tensors(checkpoint[key]))
    return next(held, None)


def _check_no_other_layers(checkpoint: Mapping[Any, Any], wrapper: str, visits: Iterator[int]) -> None:
    """Layers' names prove nothing, since any two modules may have an `fc`. A copy says so by its key and its shapes."""
    own = _layer_shapes(checkpoint[wrapper], visits)
    others = []
    for key, value in checkpoint.items():
        if value is not checkpoint[wrapper] and not _LOOP_STATE.fullmatch(name := str(key)):
            shapes = _layer_shapes(value, visits, only_certain=bool(_LOOP_WORD.search(name)))
            if shapes and not (_COPY.search(name) and shapes <= own):
                others.append(name)
    if others:
        raise EntryUndecidedError(
            Reason.AMBIGUOUS_SOURCE,
            f"the checkpoint has layers under {wrapper}, and others under {sanitize(', '.join(others))}. Choose an "
            f'entry with --key (key= in Python): "{wrapper}" takes only that one, and "" takes everything.',
        )


def _layer_shapes(root: Any, visits: Iterator[int], *, only_certain: bool = False) -> set[tuple[int, ...]]:
    """The shapes of the matrices, and of the tensors called weight, at any depth but not in an optimizer.

    With `only_certain`, a tensor must be both.
    """
    shapes, seen = set(), set()
    stack: list[tuple[Any, Any]] = [("", root)]
    while stack:
        _VISITS.check(next(visits))
        key, value = stack.pop()
        if isinstance(value, Saved):
            own_name, is_matrix = str(key).rpartition(".")[2], len(value.shape) > 1
            is_layer = is_matrix and "weight" in own_name if only_certain else is_matrix or own_name == "weight"
            if is_layer:
                shapes.add(value.shape)
        elif id(value) not in seen:
            seen.add(id(value))
            if not isinstance(value, Mapping):
                stack += [(key, child) for child in _children(value)]
            elif not is_optimizer(value):
                stack += value.items()
    return shapes


def is_optimizer(entry: Mapping[Any, Any]) -> bool:
    """An optimizer's `state` is keyed by the numbers of the parameters."""
    state = entry.get("state")
    first = next(iter(state), None) if isinstance(state, Mapping) else None
    return "param_groups" in entry or (isinstance(first, Key) and type(first.value) is int)


def _is_training_state(name: str, tensor: Saved) -> bool:
    if "." in name:
        return False
    is_number, is_bytes = math.prod(tensor.shape) == 1, tensor.dtype_name in ("uint8", "int8", "bool")
    return bool(_PROGRESS.search(name) if is_number else is_bytes and _RANDOM_STATE.search(name))


def _choose(checkpoint: Mapping[Any, Any], key: str) -> tuple[Any, list[str]] | None:
    """What lies under a dotted key, through nested mappings or as the prefix of flat names, and what lies beside it."""
    entries = {str(name): value for name, value in checkpoint.items()}
    for name, value in entries.items():
        inner = None
        if name == key and not isinstance(value, Saved) and holds_tensors(value):
            inner = value, list[str]()
        elif name and key.startswith(f"{name}.") and isinstance(value, Mapping):
            inner = _choose(value, key.removeprefix(f"{name}."))
        if inner:
            beside = [other for other in entries if other != name]
            return inner[0], beside + [f"{name}.{other}" for other in inner[1]]
    prefix = f"{key}."
    chosen = {name.removeprefix(prefix): value for name, value in entries.items() if name.startswith(prefix)}
    return (chosen, [name for name in entries if not name.startswith(prefix)]) if holds_tensors(chosen) else None


def _children(value: Any) -> Iterable[Any]:
    if isinstance(value, Opaque):
        return value.arguments, value.state
    if isinstance(value, Mapping):
        return value.values()
    return value if isinstance(value, list | tuple) else ()


def _holds_more(value: Any) -> bool:
    if isinstance(value, Mapping):
        # An object that was not made has no text, so it cannot be part of a tensor's name.
        return bool(value) and not any(isinstance(key, Opaque) for key in value)
    if isinstance(value, list | tuple):
        return not all(isinstance(item, int | float | str) for item in value)
    return False
