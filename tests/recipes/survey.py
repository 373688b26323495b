"""Counts the model families of transformers that get the right plan with no rule: `python -m tests.recipes.survey`.

Each family is built from its default config on the meta device, so nothing is downloaded. It takes a few minutes.
"""

from collections import Counter

import torch
import transformers
from transformers.models.auto import modeling_auto

import restride
from tests.recipes.plans import MOVES, misplanned, plan, roles_of, shapes_of

# These classes are no nn.Linear, but apply their weight as it does.
LINEAR_IN_EFFECT = ("Router", "Gate", "Gating", "QuantLinear")


def families():
    """One model of each family that can be built, with a head if it has one."""
    tables = [
        table for name, table in vars(modeling_auto).items() if name.startswith("MODEL_") and name.endswith("_NAMES")
    ]
    classes = {}
    for table in tables:
        for family, names in table.items():
            name = names if isinstance(names, str) else names[0]
            if "For" not in classes.get(family, ""):
                classes[family] = name
    for family, name in classes.items():
        try:
            config = transformers.AutoConfig.for_model(family)
            with torch.device("meta"):
                model = getattr(transformers, name)(config)
        except Exception:  # Some need another package, or have no default config.
            continue
        yield family, model, config.to_json_string(use_diff=False)


def truth(model, shapes):
    roles = roles_of(model)
    for name, shape in shapes.items():
        owner, _, parameter = name.rpartition(".")
        if len(shape) == 2 and roles[name] == "other" and "parametrizations" not in name:
            is_linear = parameter == "weight" and any(
                word in type(model.get_submodule(owner)).__name__ for word in LINEAR_IN_EFFECT
            )
            if is_linear:
                roles[name] = "dense"
    return roles


def main():
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    counts = {preset: Counter() for preset in MOVES}
    for family, model, config in families():
        shapes = shapes_of(model)
        for preset, count in counts.items():
            try:
                wrong = misplanned(plan(shapes, preset, config=config), shapes, truth(model, shapes), preset)
                outcome, detail = ("WRONG", wrong[0]) if wrong else ("right", "")
            except restride.Error as error:
                outcome, detail = error.reason, ""
            count[outcome] += 1
            if outcome != "right":
                print(family, preset, outcome, detail, flush=True)
    for preset, count in counts.items():
        print(f"{preset}, transformers {transformers.__version__}: {dict(count)}")


if __name__ == "__main__":
    main()
