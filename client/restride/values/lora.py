"""What a PEFT LoRA adapter's config and names mean: each layer's rank and scale, and the base's name for it."""

import math
import re
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from restride.errors import InputError, sanitize
from restride.reasons import Reason
from restride.values import expressions

_UNMERGEABLE = {
    "use_dora": "DoRA also rescales each row",
    "target_parameters": "its factors are for parameters that a checkpoint stores in another form",
    "alora_invocation_tokens": "an activated LoRA acts on only some tokens",
    "trainable_token_indices": "it replaces single rows of the embeddings",
    "layer_replication": "it adds layers to the base",
    **dict.fromkeys(("arrow_config", "kasa_config", "monteclora_config"), "this variant is more than W + s·BA"),
}
# The others, such as PiSSA, OLoRA, CorDA and LoftQ, change the base's weights before training.
_PLAIN_INITS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
USE_PEFT = "Merge it with peft's merge_and_unload, and convert the result."

_KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)\."
    r"(?:(?P<factor>lora_[AB]|lora_embedding_[AB])(?:\.default)?(?:\.weight|(?P<bias>\.bias))?"
    r"|(?:(?P<wrapper>base_layer|modules_to_save|original_module)(?:\.default)?\.)?(?P<parameter>[^.]+))",
    re.DOTALL,
)
# transformers 5's names for modules, and the names that checkpoints and older adapters have for them.
_RENAMES = (
    ("model.language_model.", "language_model.model."),
    ("model.language_model.", "model."),
    ("lm_head.", "language_model.lm_head."),
    ("lm_head.", "embed_out."),
    ("model.vision_tower.", "vision_tower."),
    ("model.vision_tower.", "vision_tower.vision_model."),
    ("model.multi_modal_projector.", "multi_modal_projector."),
    ("model.visual.", "visual."),
)
_PLAIN_PATTERN = re.compile(r"\^?(\w+(?:\.\w+)*)")
_MOST_PATTERN_SECONDS, _MOST_NAME_CHARACTERS = 10, 1000


def unsupported(cause: str) -> InputError:
    return InputError(Reason.UNSUPPORTED_ADAPTER, cause)


def mismatch(cause: str) -> InputError:
    return InputError(Reason.ADAPTER_MISMATCH, cause)


class LoraConfig:
    """An adapter_config.json that asks for no more than W + s·BA."""

    def __init__(self, root: Mapping[str, Any]) -> None:
        if (kind := root.get("peft_type")) != "LORA":
            raise unsupported(f"its peft_type is {sanitize(kind or 'missing')}, but only LORA is merged. {USE_PEFT}")
        for key, value in root.items():
            if value and (key in _UNMERGEABLE or (key.startswith("use_") and key != "use_rslora")):
                cause = _UNMERGEABLE.get(key, "this variant is more than W + s·BA")
                raise unsupported(f"it sets {sanitize(key)}, which cannot be merged: {cause}. {USE_PEFT}")
        if str(init := root.get("init_lora_weights")).lower() not in _PLAIN_INITS:
            raise unsupported(
                f"its init_lora_weights is {sanitize(init)}, so it was trained on a changed copy of the base. Save it "
                "as a plain LoRA, with peft's path_initial_model_for_weight_conversion. If the source is that changed "
                "copy, set init_lora_weights to true."
            )
        self._ranks, self._alphas = (
            _PerModule(root, "r", "rank_pattern"),
            _PerModule(root, "lora_alpha", "alpha_pattern"),
        )
        self._is_stabilized = bool(root.get("use_rslora"))
        self.is_inputs_first = bool(root.get("fan_in_fan_out"))
        self.keeps_ties = bool(root.get("ensure_weight_tying"))
        saved = root.get("modules_to_save")
        self.saved_modules = tuple(map(str, saved)) if isinstance(saved, list) else ()

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        rank = self._ranks.of(module)
        if rank < 1 or rank != int(rank):
            raise _invalid(f"the rank of {sanitize(module)} is {rank}. Expected a whole number, 1 or more.")
        return int(rank), self._alphas.of(module) / (math.sqrt(rank) if self._is_stabilized else rank)


def _invalid(cause: str) -> InputError:
    return InputError(Reason.INVALID_CONFIG, f"in adapter_config.json, {cause}")


class _PerModule:
    """A number, and regular expressions for the modules that have another. The first that fits wins."""

    def __init__(self, root: Mapping[str, Any], key: str, patterns_key: str) -> None:
        self._key, self._default, patterns = patterns_key, root.get(key, 8), root.get(patterns_key) or {}
        if not isinstance(patterns, dict):
            raise _invalid(f"{patterns_key} is {sanitize(patterns)}. Expected an object, from names to numbers.")
        for name, value in ((key, self._default), *patterns.items()):
            if type(value) not in (int, float) or not abs(value) < 2**63:
                raise _invalid(f"the value of {sanitize(name)} is {sanitize(repr(value))}. Expected a number.")
        self._patterns: list[tuple[str, float]] = list(patterns.items())
        self._spent_seconds = 0.0
        # Some methods list every module, so plain names are looked up. All other patterns are under "".
        self._by_ending = defaultdict(list)
        for position, pattern in enumerate(patterns):
            plain = _PLAIN_PATTERN.fullmatch(pattern)
            self._by_ending[plain[1].replace("_", ".") if plain else ""].append(position)

    def of(self, module: str) -> float:
        endings = ["", *(ending.replace("_", ".") for _, ending in _splits(module))]
        for position in sorted(position for ending in endings for position in self._by_ending.get(ending, ())):
            pattern, value = self._patterns[position]
            if self._matches(pattern, module):
                return value
        return self._default  # type: ignore[no-any-return]

    def _matches(self, pattern: str, module: str) -> bool:
        if f".{module}".endswith(f".{pattern}") and _PLAIN_PATTERN.fullmatch(pattern):
            return True
        began = time.thread_time()
        try:
            compiled = expressions.affordable(rf"(.*\.)?({pattern})$", *expressions.name_size(module))
        except expressions.INVALID as error:
            cause = f"{self._key} has {sanitize(pattern)}, which is no regular expression: {sanitize(error)}."
            raise _invalid(cause) from None
        if compiled is None or self._spent_seconds > _MOST_PATTERN_SECONDS:
            raise unsupported(f"{self._key} could take too long to match, at {sanitize(pattern)}. Use plain names.")
        found = compiled.match(module)
        self._spent_seconds += time.thread_time() - began
        return found is not None


def parse_key(key: str) -> tuple[str, str, str]:
    """The module and the parameter that an adapter's tensor is for, and what it is to them.

    That is a factor, such as "lora_A", or a copy: "saved", or the part of peft's wrapper that it is in.
    """
    found = _KEY.fullmatch(key) if len(key) <= _MOST_NAME_CHARACTERS else None
    if not found or re.search(r"(^|\.)lora_", f"{found['module']}.{found['parameter']}"):
        raise unsupported(f"its tensor {sanitize(key)} is no part of a plain LoRA. {USE_PEFT}")
    if found["factor"]:
        return found["module"], "bias" if found["bias"] else "weight", found["factor"]
    return found["module"], found["parameter"], found["wrapper"] or "saved"


def base_names(wanted: Sequence[str], names: Collection[str]) -> dict[str, str]:
    """The base's name for each of the adapter's, if any: the same, a known other one, or one with another prefix."""
    found = {}
    for name in wanted:
        pairs = (pair for new, old in _RENAMES for pair in ((new, old), (old, new)))
        renamed = (after + name.removeprefix(before) for before, after in pairs if name.startswith(before))
        if own := name if name in names else next((other for other in renamed if other in names), None):
            found[name] = own
    # If the base has some names under a first part, it has that prefix too, and just lacks the others.
    shared = {name.partition(".")[0] for name, own in found.items() if own == name}
    missing = {name for name in wanted if name not in found and name.partition(".")[0] not in shared}
    tops = {name.partition(".")[0] for name in names}
    by_prefix: dict[str, dict[str, str]] = defaultdict(dict)
    for name in missing:
        for prefix, ending in _splits(name):
            if ending in names and name.partition(".")[0] not in tops:
                by_prefix[f"without {prefix}"][name] = ending
    for own in names if missing else ():
        for prefix, ending in _splits(own):
            if ending in missing:
                by_prefix[f"under {prefix}"][ending] = own
    # A layer's number is no prefix.
    fits = {prefix: fit for prefix, fit in by_prefix.items() if not re.search(r"[ .]\d+\.", prefix)}
    most = max(map(len, fits.values()), default=0)
    if len(best := sorted(prefix for prefix, fit in fits.items() if len(fit) == most)) > 1:
        raise mismatch(
            f"its layers fit the source both {sanitize(best[0])} and {sanitize(best[1])} Give as the source only the "
            "model that it was trained on."
        )
    return found | fits[best[0]] if best else found


def _splits(name: str) -> Iterator[tuple[str, str]]:
    """Each prefix that is empty or ends in a dot, with the rest."""
    return ((name[: start.end()], name[start.end() :]) for start in re.finditer(r"^|\.", name))
