"""The words in a manifest entry's `reason` that a printed plan looks for, since no other field holds these facts.

Files keep their reasons, so these words must not change.
"""

import re

NO_RULE = "no rule matches it"
"""Starts the reason of a tensor that neither a rule nor the preset speaks of."""
NAME_EVIDENCE = "its name says"
"""In the reason for every role that rests on a name alone, and in no other."""
SPARED = "which this 16-bit model chose for a vector"
"""Ends the reason of each tensor that a model-wide cast spares."""
BACKWARDS = "the recipe backwards"
"""Starts the reason of each tensor that `reverse` makes from the source. A comma and its origin follow."""

RULE_NUMBER = re.compile(r"^rule \d+")
RULE_TITLE = re.compile(rf"({RULE_NUMBER.pattern}) \(.*?\)(?=;|$)")
"""Finds a `rule_title` with patterns at the start of a reason. Its group is the title without them."""


def rule_title(number: int, patterns: tuple[str, ...]) -> str:
    return f"rule {number} ({', '.join(patterns)})" if patterns else f"rule {number}"
