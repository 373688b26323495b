"""Checks each rule of a recipe on its own, before it meets any tensor."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from restride import limits
from restride.errors import InputError, error_context, sanitize
from restride.reasons import Reason
from restride.recipes.config import ModelConfig
from restride.recipes.parse import did_you_mean
from restride.recipes.patterns import placeholders_in
from restride.recipes.phrases import rule_title
from restride.recipes.roles.candidates import CONVOLUTIONS, RANKS, Role
from restride.recipes.selections import as_ranges
from restride.recipes.steps import Steps
from restride.recipes.undecided import UNCHOSEN
from restride.tensors import casts, dtypes, layout
from restride.tensors.layout import Layout
from restride.v1.pack_pb2 import PackOptions
from restride.v1.recipe_pb2 import Recipe, Rule
from restride.values import table

KEEP_DTYPE = "keep"
_WEIGHT_NORM = "weight_norm"
_ROLES = [role.value for role in Role]
# In a Python string that is not raw, \1 is a control character.
_BACKREFERENCE = re.compile(r"[\\$][0-9]|\\g<\w+>|[\x01-\x07]")


class CheckedRule(NamedTuple):
    message: Rule
    title: str
    """Such as "rule 2 (*.weight)". Safe to print."""
    patterns: tuple[str, ...]
    renames: tuple[str, ...]
    source: Layout | None
    """With a source layout, the rule decides the layout. Otherwise the preset does."""
    target: Layout | None
    counter: str
    """The placeholder that counts the stacked or unstacked tensors."""


def checked_rules(recipe: Recipe) -> list[CheckedRule]:
    limits.RULES.check(len(recipe.rules))
    rules = []
    for number, rule in enumerate(recipe.rules, 1):
        patterns = tuple(filter(None, rule.matches or [rule.match]))
        title = rule_title(number, patterns)
        with error_context(title):
            rules.append(_checked(rule, sanitize(title), patterns, recipe.preset))
    return rules


def model_wide_format(options: PackOptions) -> table.QuantizedFormat | None:
    name = options.quantize or options.recipe.quantize
    return None if name in ("", table.NONE) else table.format_named(name)


def quantizes(options: PackOptions) -> bool:
    return bool(model_wide_format(options)) or any(
        rule.quantize not in ("", table.NONE) for rule in options.recipe.rules
    )


def dequantizes(options: PackOptions) -> bool:
    """Whether that was asked for. A conversion that quantizes also decodes its source."""
    return options.dequantize if options.HasField("dequantize") else options.recipe.dequantize


def _sizes_of(rule: Rule, config: ModelConfig) -> dict[str, int]:
    """By letters in upper case."""
    sizes = {letter: config.size(f"sizes.{letter}", size.alternatives) for letter, size in sorted(rule.sizes.items())}
    return {letter.upper(): size for letter, size in {**rule.transform.sizes, **sizes}.items()}


def steps_of(rule: CheckedRule, config: ModelConfig, rank: int, world: int) -> Steps:
    message = rule.message
    resize = sorted(message.resize.items())
    return Steps(
        source=rule.source,
        target=rule.target,
        sizes=_sizes_of(message, config),
        flip="".join(message.transform.flip).upper(),
        resize={letter.upper(): config.size(f"resize.{letter}", size.alternatives) for letter, size in resize},
        order={letter.upper(): as_ranges(order.indices[:]) for letter, order in sorted(message.order.items())},
        stack=message.stack.upper(),
        unstack=message.unstack.upper(),
        on_first_axis=bool(rule.counter and not rule.source),
        join=message.join.upper(),
        split=message.split.upper(),
        split_count=len(rule.renames) or 1,
        parts=[config.size("parts", size.alternatives) for size in message.parts],
        shard=message.shard.upper(),
        replicate=message.replicate,
        rank=rank,
        world=world,
    )


def stated_groups(rule: Rule, config: ModelConfig) -> int | None:
    groups = None if rule.stack.upper() == "G" else _sizes_of(rule, config).get("G")
    if groups is not None and groups < 1:
        raise invalid(f"sizes gives {groups} groups, but a convolution has 1 or more.")
    return groups


def invalid(message: str) -> InputError:
    return InputError(Reason.INVALID_RECIPE, message)


def _checked(rule: Rule, title: str, patterns: tuple[str, ...], preset: str) -> CheckedRule:
    renames, change = tuple(filter(None, rule.renames or [rule.rename])), rule.transform
    if not patterns:
        raise invalid('it has no match. Add a pattern for the names, such as match = "*.weight".')
    limits.NAME_LENGTH.check(max(map(len, (*patterns, *renames))))
    if found := _BACKREFERENCE.search(" ".join(renames)):
        raise invalid(
            f"rename has {sanitize(found[0])}, but patterns are not regular expressions. Capture text with * or "
            '{n} in match, and write the same in rename, such as match = "layers.{n}.*" and rename = "h.{n}.*".'
        )
    _check_keys(rule)
    _check_lists(rule, patterns, renames)
    counter = _counter(rule, patterns, renames)
    if rule.dtype not in ("", KEEP_DTYPE):
        casts.check_target(dtypes.from_name(rule.dtype))
    if rule.quantize not in ("", table.NONE):
        table.format_named(rule.quantize)
    if rule.role:
        _check_role(rule, preset)
    if not change.source_layout:
        if not rule.role:
            _check_letters("sizes", [*change.sizes, *rule.sizes], counter.upper(), "the stacked letter, or add from")
        return CheckedRule(rule, title, patterns, renames, None, None, counter)
    source = layout.parse(change.source_layout)
    target = layout.parse(change.target_layout) if change.target_layout else _default_target(rule, source)
    _check_steps(rule, source, target)
    return CheckedRule(rule, title, patterns, renames, source, target, counter)


def _check_keys(rule: Rule) -> None:
    change = rule.transform
    given = {field.name for field, _ in rule.ListFields()} - {"match", "matches", "optional", "transform"}
    given |= {
        key
        for key, is_set in (("from", change.source_layout), ("to", change.target_layout), ("flip", change.flip))
        if is_set
    }
    if rule.role and given & {"from", "to", "flip", "unstack"}:
        raise invalid("it has a role, and also from, to, flip or unstack. A rule has either role, or from and to.")
    if rule.drop and len(given) > 1:
        raise invalid(f"it drops its tensors, so it cannot also have {min(given - {'drop'}).removesuffix('s')}.")
    if not given:
        raise invalid(
            "it does nothing. It needs either role, or from and to, or a key such as rename, dtype or drop. "
            'role = "other" leaves a tensor alone.'
        )
    if "from" not in given and (needy := given & {"to", "flip", "join", "split", "order", "resize", "shard"}):
        raise invalid(f'{min(needy)} needs from, which names the axes of the tensor, such as from = "OI".')
    for pair in (("join", "split"), ("stack", "unstack")):
        if given.issuperset(pair):
            raise invalid(f"it has both {' and '.join(pair)}. A rule can do only one of them.")
    if rule.replicate and not rule.shard:
        raise invalid("replicate needs shard.")
    if rule.parts and not (rule.split or rule.shard):
        raise invalid("parts gives the sizes of a split, or of a tensor that is sharded and already fused.")


def _check_lists(rule: Rule, patterns: tuple[str, ...], renames: tuple[str, ...]) -> None:
    if rule.fold and rule.fold != _WEIGHT_NORM:
        raise invalid(f'fold is {sanitize(rule.fold)}, but the only one is "{_WEIGHT_NORM}".')
    if rule.fold and (rule.join or len(rule.matches) != 2):
        raise invalid('fold takes two patterns and no join, such as match = ["*.weight_g", "*.weight_v"].')
    for key, is_list, step, is_step in (
        ("match", rule.matches and not rule.fold, "join", rule.join),
        ("rename", rule.renames, "split", rule.split),
    ):
        if is_list and not is_step:
            other = " To treat them one by one, write a rule for each pattern." if key == "match" else ""
            raise invalid(
                f'a list in {key} gives the parts of a {step}, so it needs a letter such as {step} = "O".{other}'
            )
        if is_step and not is_list:
            raise invalid(f"{step} needs a list in {key}, with one item for each part.")
    if not renames and (rule.join or rule.stack or rule.unstack or rule.fold):
        raise invalid("it makes new tensors, so it needs rename.")
    if rule.split and rule.parts and len(rule.parts) != len(renames):
        raise invalid(f"parts has {len(rule.parts)} sizes, but rename has {len(renames)} names.")
    if len({(pattern.count("*"), *sorted(placeholders_in(pattern))) for pattern in patterns}) > 1:
        raise invalid("the parts of a join are grouped by their wildcards, so each pattern needs the same ones.")


def _counter(rule: Rule, patterns: tuple[str, ...], renames: tuple[str, ...]) -> str:
    letter = rule.stack or rule.unstack
    if not letter:
        return ""
    if not (len(letter) == 1 and letter.isascii() and letter.isalpha()):
        raise invalid(f'stack and unstack take one letter, such as "E", and {sanitize(letter)} is none.')
    in_match = letter in placeholders_in(patterns[0])
    in_renames = [any(f"{{{letter}{follower}" in name for follower in "}+- ") for name in renames]
    has, lacks = ("match", "rename") if rule.stack else ("rename", "match")
    if not (in_match if rule.stack else all(in_renames)):
        raise InputError(
            Reason.UNKNOWN_PLACEHOLDER, f"{has} needs the placeholder {{{letter}}}, which counts the tensors."
        )
    if any(in_renames) if rule.stack else in_match:
        raise invalid(f"{{{letter}}} counts the tensors in {has}, so it cannot also stand in {lacks}.")
    return letter


def _check_role(rule: Rule, preset: str) -> None:
    if rule.role == UNCHOSEN:
        raise InputError(
            Reason.UNKNOWN_ROLE,
            f"its role is not chosen yet. Replace the {UNCHOSEN} with the role that the model's code shows: the "
            "comment beside it lists the candidates.",
        )
    if rule.role not in _ROLES:
        raise InputError(
            Reason.UNKNOWN_ROLE,
            f"there is no role {sanitize(rule.role)}.{did_you_mean(rule.role, _ROLES)} The roles are "
            f"{', '.join(_ROLES)}.",
        )
    if rule.role in RANKS and not preset:
        raise invalid(f"only a preset can say what to do with the role {rule.role}. Name one, or give from and to.")
    letters = [key.upper() for key in (*rule.transform.sizes, *rule.sizes) if key.upper() != rule.stack.upper()]
    if letters and (rule.role not in CONVOLUTIONS or letters != ["G"]):
        raise invalid("beside a role, sizes can only give a convolution's groups, such as sizes = { G = 4 }.")


def _default_target(rule: Rule, source: Layout) -> Layout:
    """The source's layout, with a stacked letter put first and an unstacked one removed."""
    if rule.stack and rule.stack.upper() not in source.letters:
        return layout.parse(rule.stack.upper() + source.text)
    return source.without(rule.unstack.upper())


def _check_steps(rule: Rule, source: Layout, target: Layout) -> None:
    change, stack, unstack = rule.transform, rule.stack.upper(), rule.unstack.upper()
    of_source, of_either = f"letters of from = {source.text}", f"letters of from = {source.text} or to = {target.text}"
    _check_letters("sizes", [*change.sizes, *rule.sizes], source.letters + target.letters, of_either)
    for key, letters in (("flip", change.flip), ("order", rule.order), ("resize", rule.resize), ("unstack", [unstack])):
        _check_letters(key, filter(None, letters), source.letters, of_source)
    for key, letter in (("join", rule.join), ("split", rule.split), ("shard", rule.shard)):
        if letter:
            _check_letters(key, [letter], source.letters + (target.letters if key == "join" else "") + stack, of_either)
        if letter and letter.upper() == unstack:
            raise invalid(f"{unstack} is unstacked, so it cannot also be the letter of {key}.")
    if stack and stack not in target.letters and stack != rule.split.upper():
        raise invalid(f"to = {target.text} lacks {stack}, the letter along which the tensors are stacked.")
    for letter, order in rule.order.items():
        if sorted(order.indices) != list(range(len(order.indices))):
            raise invalid(f"order.{letter} must have each index from 0 to {len(order.indices) - 1} once.")


def _check_letters(key: str, letters: Iterable[str], known: str, expected: str) -> None:
    given = list(letters)
    named = [letter.upper() for letter in given]
    if not set(known).issuperset(named) or len(set(named)) < len(named):
        raise invalid(f"{key} names {sanitize(', '.join(sorted(given)))}. Expected {expected}, once each.")
