"""Words the refusal for tensors whose role matters and is not known, with the rules to paste."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from restride.errors import InputError, alternatives, sanitize
from restride.reasons import Reason
from restride.recipes.gates import Cell, target_gates, target_layout
from restride.recipes.patterns import NameIndex
from restride.recipes.presets import Preset
from restride.recipes.roles.candidates import CandidateRole, InferenceResult, Role
from restride.tensors.spec import Shape

UNCHOSEN = "?"
"""Stands for the role in a rule that is printed."""
_MOST_BYTES = 3000
"""Leaves room for a file's name within the 4 KB of a gRPC status."""
_MOST_PATTERN_CHARACTERS = 200
_NUMBER = re.compile(r"\d+")
_NUMBERED = re.compile(r"(^|\.)\d+\.[^.]*$")


class Undecided(NamedTuple):
    position: int
    shape: Shape
    reason: str
    keys: str
    """The lines of its rule that follow `match`."""


def for_roles(position: int, shape: Shape, result: InferenceResult) -> Undecided:
    """The rule has no valid role until the user picks one, so it cannot be pasted unread."""
    choices = alternatives(dict.fromkeys(_in_words(candidate, shape) for candidate in result.candidates))
    return Undecided(position, shape, result.reason, f'role = "{UNCHOSEN}"  # {choices}')


def for_quantized(position: int, shape: Shape, obstacle: str) -> Undecided:
    keys = f'role = "{UNCHOSEN}"  # other leaves it as it is. To change the layer, give each of its tensors from and to'
    return Undecided(position, shape, f"it is part of a quantized layer, and {obstacle}", keys)


def for_blocked(position: int, shape: Shape) -> Undecided:
    keys = f'role = "{UNCHOSEN}"  # other leaves it as it is. To change it, give from and to, or convert the original'
    return Undecided(position, shape, "an earlier conversion blocked its channels", keys)


def for_stray(position: int, shape: Shape, weight: str, role: str) -> Undecided:
    keys = f'role = "{UNCHOSEN}"  # {role} if it holds such scales, and else other'
    return Undecided(position, shape, f"it has the shape of scales for a quantized weight such as {weight}", keys)


def for_gates(position: int, shape: Shape, cell: Cell, is_bias: bool, preset: Preset) -> Undecided:
    gates, source, target = target_gates(preset), cell.layout, target_layout(preset)
    if is_bias:
        source = target = "(GH)" if len(shape) == 1 else "B(GH)"
    order = [cell.gates.index(gate) for gate in gates]
    keys = f'from = "{source}"\nto = "{target}"\nsizes = {{ G = {len(order)} }}\norder = {{ G = {order} }}'
    reason = f"a GRU's gates are {', '.join(cell.gates)} here and {', '.join(gates)} in {preset.name}"
    return Undecided(position, shape, reason, keys)


def refusal(undecided: Sequence[Undecided], names: Sequence[str], preset: str) -> InputError:
    """From its second line on, the message is valid TOML."""
    if any(UNCHOSEN in tensor.keys for tensor in undecided):
        message = (
            f"cannot tell the role of {_tensors(len(undecided))}, and the preset {preset} needs it. Add the rules "
            f"below to a recipe, and replace each {UNCHOSEN} with the role that the model's code shows. In Python, "
            "module= reads roles from a torch.nn.Module.\n"
        )
    else:
        message = (
            f"the preset {preset} cannot convert {_tensors(len(undecided))} by itself. Add these rules to a recipe.\n"
        )
    left = len(undecided)
    for pattern, members in _by_pattern(undecided, names):
        rule = _rule(pattern, members)
        if len((message + rule).encode()) > _MOST_BYTES:
            message += f"\n# And {_tensors(left)} more, to be listed once these have rules.\n"
            break
        message += rule
        left -= len(members)
    return InputError(Reason.ROLE_UNDECIDED, message.rstrip())


def _by_pattern(undecided: Sequence[Undecided], names: Sequence[str]) -> Iterator[tuple[str, list[Undecided]]]:
    """Groups names that differ only in their numbers, unless that pattern would catch other tensors too."""
    groups = defaultdict(list)
    for tensor in undecided:
        name = names[tensor.position]
        # The members of an nn.Sequential are different layers, so only their shapes show that they are alike.
        shape = tensor.shape if _NUMBERED.search(name) else tensor.shape[2:]
        groups[_NUMBER.sub("0", name), shape, tensor.keys].append(tensor)
    index = NameIndex(names)
    for members in groups.values():
        pattern = _common_pattern([_literal(names[member.position]) for member in members])
        if len(members) > 1 and sum(1 for _ in index.matching(pattern)) == len(members):
            yield pattern, members
        else:
            yield from ((_literal(names[member.position]), [member]) for member in members)


def _common_pattern(names: list[str]) -> str:
    columns = zip(*(re.split(r"(\d+)", name) for name in names), strict=False)
    return "".join(column[0] if len(set(column)) == 1 else "*" for column in columns)


def _literal(name: str) -> str:
    """A pattern for one name, which is safe to print."""
    if len(name) > _MOST_PATTERN_CHARACTERS:
        half = _MOST_PATTERN_CHARACTERS // 2
        return f"{_literal(name[:half])}*{_literal(name[-half:])}"
    return "".join(c if c.isprintable() and c not in "*{}" else "?" for c in name)


def _rule(pattern: str, members: list[Undecided]) -> str:
    first = members[0]
    quoted = pattern.replace("\\", "\\\\").replace('"', '\\"')
    comment = f"# {_tensors(len(members))} like {first.shape}: {sanitize(first.reason)}"
    return f'\n[[rule]]\n{comment}\nmatch = "{quoted}"\n{first.keys}\n'


def _in_words(candidate: CandidateRole, shape: Shape) -> str:
    needs_groups = candidate.groups > 1 and (candidate.role != Role.DEPTHWISE or candidate.groups != shape[0])
    groups = f" with sizes = {{ G = {candidate.groups} }}" if needs_groups else ""
    return f"{candidate.role}{groups}" + (f" stored as {candidate.layout}" if candidate.layout else "")


def _tensors(count: int) -> str:
    return f"{count} tensor{'' if count == 1 else 's'}"
