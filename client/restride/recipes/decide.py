"""Decides what happens to each tensor: by the first rule that matches it, else by its role and the preset."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from restride.errors import error_context
from restride.recipes.config import ModelConfig
from restride.recipes.layouts import LayoutDecision, StatedRole, decide_layouts
from restride.recipes.matching import Group, match_rules
from restride.recipes.presets import load_preset
from restride.recipes.roles import Role
from restride.recipes.rules import CheckedRule, checked_rules, stated_groups
from restride.v1.pack_pb2 import PackOptions
from restride.v1.tensor_pb2 import NamedTensor

Use = tuple[int, str]
"""A tensor's position, and the title of a rule that takes it, if any. With `keep`, a tensor has several uses."""


class Decisions(NamedTuple):
    work: list[Group | int]
    """The groups of the rules, and the positions of the other tensors, in the order of the model."""
    layouts: dict[Use, LayoutDecision]
    """For each use whose layout is left to the preset."""
    warnings: list[str]


def decide(tensors: Sequence[NamedTensor], options: PackOptions, config: ModelConfig) -> Decisions:
    recipe = options.recipe
    if recipe.preset:
        load_preset(recipe.preset)  # A misspelled preset is reported before any rule.
    groups, unmatched, warnings = match_rules(checked_rules(recipe), [named.name for named in tensors])
    uses: dict[Use, StatedRole | None] = {}
    for rule, members, _ in groups:
        if not (rule.source or rule.message.drop or rule.message.unstack):
            uses.update(dict.fromkeys(((position, rule.title) for position in members[0]), _stated(rule, config)))
    uses.update(dict.fromkeys((position, "") for position in unmatched))
    work: list[Group | int] = [*(group for group in groups if not group.rule.message.drop), *unmatched]
    work.sort(key=lambda each: each if isinstance(each, int) else min(map(min, each.members)))
    return Decisions(work, dict(_layouts(tensors, options, uses)), warnings)


def _stated(rule: CheckedRule, config: ModelConfig) -> StatedRole | None:
    if not rule.message.role:
        return None
    with error_context(rule.title):
        return StatedRole(Role(rule.message.role), stated_groups(rule.message, config), rule.title)


def _layouts(
    tensors: Sequence[NamedTensor], options: PackOptions, uses: dict[Use, StatedRole | None]
) -> Iterator[tuple[Use, LayoutDecision]]:
    """A role holds only for its own rule's result. So each tensor's last use is decided first, then the one before."""
    rounds: list[list[Use]] = [[]]
    counts: Counter[int] = Counter()
    for use in reversed(uses):
        if counts[use[0]] == len(rounds):
            rounds.append([])
        rounds[counts[use[0]]].append(use)
        counts[use[0]] += 1
    roles: dict[int, StatedRole | None] = {}
    decided: dict[int, LayoutDecision] = {}
    for each in rounds:
        if not roles or any(roles[use[0]] != uses[use] for use in each):
            roles.update({use[0]: uses[use] for use in each})
            stated = {position: role for position, role in roles.items() if role}
            decided = decide_layouts(tensors, options, stated, roles.keys() - stated.keys())
        yield from ((use, decided[use[0]]) for use in each)
