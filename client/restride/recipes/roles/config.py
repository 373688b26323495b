"""What config.json says of a model."""

import fnmatch
import re
from dataclasses import dataclass, field, replace
from typing import Any

from restride.recipes import data
from restride.recipes.config import parse_config_json
from restride.recipes.roles.candidates import InferenceResult, Role, single

_FAMILIES = {
    family: [(re.compile(fnmatch.translate(pattern)), fact) for pattern, fact in layers.items()]
    for family, layers in data.read("families").items()
}


@dataclass(slots=True)
class ConfigFacts:
    given: bool = False
    families: list[str] = field(default_factory=list)
    """The known ones among the model types of the model and its parts."""
    numbers: dict[str, set[int]] = field(default_factory=dict)
    """The whole numbers under each key, at any depth."""

    def family_role(self, layer: str) -> InferenceResult | None:
        family, fact = self._fact(layer)
        return single(Role(fact), f"config.json names the family {family}") if isinstance(fact, str) else None

    def without_orders(self) -> "ConfigFacts":
        """For a model that has left PyTorch, and with it the order in which its family stores matrices there."""
        kept = [family for family in self.families if all(fact != Role.DENSE_IO for _, fact in _FAMILIES[family])]
        return replace(self, families=kept)

    def family_groups(self, layer: str) -> int | None:
        _, fact = self._fact(layer)
        stated = self.numbers.get(fact["groups"], ()) if isinstance(fact, dict) else ()
        return next((groups for groups in stated if 0 < groups < 2**31), None)

    def _fact(self, layer: str) -> tuple[str, object]:
        for family in self.families:
            for pattern, fact in _FAMILIES[family]:
                if pattern.match(f".{layer}"):
                    return family, fact
        return "", None


def facts_of(text: str) -> ConfigFacts:
    if not text:
        return ConfigFacts()
    config = ConfigFacts(given=True)
    pending: list[tuple[str, Any]] = [("", parse_config_json(text))]
    while pending:
        key, value = pending.pop()
        if isinstance(value, dict):
            pending.extend(value.items())
        elif isinstance(value, list):
            pending.extend((key, item) for item in value)
        elif type(value) is int:
            config.numbers.setdefault(key, set()).add(value)
        elif key == "model_type" and value in _FAMILIES and value not in config.families:
            config.families.append(value)
    return config
