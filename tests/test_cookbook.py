"""Holds each rule of the cookbook in docs/recipes.md to the line of torch that stands beside it."""

import ast
import re
import tomllib

import pytest
import torch

import restride
from tests.manual import ROOT

COOKBOOK = (ROOT / "docs/recipes.md").read_text().split("\n## Cookbook\n")[1].split("\n## ")[0]
HEADS = 4
LAYER = "model.layers.11"
# The tensor that each variable of the page stands for. A name with {} is a list, with enough items that 10 follows 9.
VARIABLES = {
    "w": ("w", (16, 16)),
    "conv": ("conv", (3, 3, 3, 3)),
    "pos": ("pos", (1, 5, 6)),
    "fc": (f"{LAYER}.mlp.fc.weight", (6, 4)),
    "q": (f"{LAYER}.self_attn.q_proj.weight", (32, 6)),
    "k": (f"{LAYER}.self_attn.k_proj.weight", (16, 6)),
    "v": (f"{LAYER}.self_attn.v_proj.weight", (16, 6)),
    "qkv": (f"{LAYER}.self_attn.qkv_proj.weight", (64, 6)),
    "gate": (f"{LAYER}.mlp.gate_proj.weight", (8, 6)),
    "up": (f"{LAYER}.mlp.up_proj.weight", (8, 6)),
    "gate_up": (f"{LAYER}.mlp.gate_up_proj.weight", (16, 6)),
    "experts": (f"{LAYER}.mlp.experts.{{}}.weight", (12, 4, 6)),
    "stacked": (f"{LAYER}.mlp.experts.weight", (12, 4, 6)),
    "inv_freq": (f"{LAYER}.self_attn.rotary_emb.inv_freq", (4,)),
    "embed": ("model.embed_tokens.weight", (10, 6)),
    "head": ("lm_head.weight", (10, 6)),
}


def rules_in_blocks():
    """Each paragraph of TOML, with the code in the comment of its first line."""
    for block in re.findall(r"^```toml\n(.*?)^```", COOKBOOK, re.MULTILINE | re.DOTALL):
        for paragraph in block.split("\n\n"):
            yield paragraph.splitlines()[0].split("  # ")[1], paragraph


def rules_in_table():
    """Each row as an assignment to the variable that it reads, with a rule for that variable."""
    _heading, _line, *rows = re.findall(r"^\|.*", COOKBOOK, re.MULTILINE)
    for row in rows:
        _task, [expression], source, target, others = (re.findall("`(.*?)`", cell) for cell in row.split("|")[1:-1])
        [variable] = variables_in(expression, ast.Load)
        keys = [*(f"from = {layout}" for layout in source), *(f"to = {layout}" for layout in target), *others]
        yield f"{variable} = {expression}", "\n".join(["[[rule]]", f'match = "{variable}"', *keys])


def variables_in(code, use):
    names = {node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name) and isinstance(node.ctx, use)}
    return sorted(names & VARIABLES.keys())


def random_values(variables):
    generator, values = torch.Generator().manual_seed(0), {}
    for variable in variables:
        name, shape = VARIABLES[variable]
        tensor = torch.randn(shape, generator=generator)
        values[variable] = list(tensor) if "{}" in name else tensor
    return values


def state_dict(values):
    tensors = {}
    for variable, value in values.items():
        name, _shape = VARIABLES[variable]
        parts = value if "{}" in name else [value]
        tensors |= {name.format(index): part for index, part in enumerate(parts)}
    return tensors


def run(code, values):
    scope = {"torch": torch, "F": torch.nn.functional, "re": re, "heads": HEADS, **values}
    exec(code, scope)
    return scope


def before_and_after(code):
    """A model, and what the code makes of it: the tensors that it assigns replace those that it reads."""
    if code.startswith("name = "):
        model = state_dict(random_values(VARIABLES))
        return model, {run(code, {"name": name})["name"]: tensor for name, tensor in model.items()}
    values = random_values(variables_in(code, ast.Load | ast.Del))
    scope = run(code, values)
    results = {variable: scope[variable] for variable in variables_in(code, ast.Store)}
    bystander = {"model.norm.weight": torch.arange(6.0)}
    return state_dict(values) | bystander, state_dict(results) | bystander


RULES = dict([*rules_in_blocks(), *rules_in_table()])


@pytest.mark.parametrize("code", RULES)
def test_a_rule_does_what_its_line_of_torch_does(code):
    model, expected = before_and_after(code)
    result = restride.convert(model, recipe=tomllib.loads(RULES[code]), config={"num_attention_heads": HEADS})
    torch.testing.assert_close(dict(result), expected, rtol=0, atol=0)


@pytest.mark.parametrize("idiom", [".T", ".permute(", ".reshape(", "torch.cat(", ".chunk(", "torch.stack(", "re.sub("])
def test_the_cookbook_has_the_common_idioms(idiom):
    assert any(idiom in code for code in RULES)


def test_the_rope_rule_goes_back_with_its_layouts_swapped():
    [code] = [code for code in RULES if "heads" in code]
    [rule] = tomllib.loads(RULES[code])["rule"]
    original, permuted = before_and_after(code)
    swapped = {"rule": [rule | {"from": rule["to"], "to": rule["from"]}]}
    result = restride.convert(permuted, recipe=swapped, config={"num_attention_heads": HEADS})
    torch.testing.assert_close(dict(result), original, rtol=0, atol=0)
