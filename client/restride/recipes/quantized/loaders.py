"""Reads data/loaders.toml: the layers that a format's loader cannot read quantized."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from restride.recipes import data
from restride.values.table import QuantizedFormat


def model_types(config: Mapping[str, Any]) -> set[str]:
    """Of the model and of its parts, such as its vision_config."""
    found, pending = set(), [config]
    while pending:
        found.add(str((part := pending.pop()).get("model_type")))
        pending.extend(value for value in part.values() if isinstance(value, dict))
    return found


def unreadable_layers(config: Mapping[str, Any], format: QuantizedFormat) -> dict[re.Pattern[str], str]:
    """Patterns to search a module's name for, each with what to do instead."""
    types = {"*", *model_types(config)} if "model_type" in config else set()
    return {
        re.compile(pattern): limit["advice"]
        for limit in _limits()
        if format.encoder in limit["formats"].split()
        for pattern, listed in limit["layers"].items()
        if types.intersection(listed.split())
    }


@cache
def _limits() -> list[dict[str, Any]]:
    return list(data.read("loaders")["limit"])
