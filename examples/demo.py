"""Does the README's four jobs on a tiny Llama model, offline, and checks each result with NumPy.

python examples/demo.py [FOLDER]     keeps the files in FOLDER, which must be new
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16

import restride

Tensors = Mapping[str, np.ndarray]

LAYERS, WIDTH, MLP_WIDTH, VOCABULARY = 2, 128, 192, 256
CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "hidden_size": WIDTH,
    "intermediate_size": MLP_WIDTH,
    "vocab_size": VOCABULARY,
    "tie_word_embeddings": True,
}
LAYER_SHAPES = {
    "input_layernorm": (WIDTH,),
    **{f"self_attn.{part}_proj": (WIDTH, WIDTH) for part in "qkvo"},
    "post_attention_layernorm": (WIDTH,),
    "mlp.gate_proj": (MLP_WIDTH, WIDTH),
    "mlp.up_proj": (MLP_WIDTH, WIDTH),
    "mlp.down_proj": (WIDTH, MLP_WIDTH),
}
RECIPE = """\
[[rule]]
match = ["*.gate_proj.weight", "*.up_proj.weight"]
rename = "*.gate_up_proj.weight"
from = "OI"  # Name the axes: outputs, then inputs.
join = "O"   # Concatenate the two along O.
"""


def run(folder: Path, *arguments: str) -> None:
    print(f"\n$ restride {shlex.join(arguments)}", flush=True)
    if status := subprocess.run([sys.executable, "-m", "restride", *arguments], cwd=folder).returncode:
        sys.exit(status)


def check(holds: bool, claim: str) -> None:
    if not holds:
        sys.exit(f"This is false: {claim}")
    print(f"Checked: {claim}")


def are_equal(found: Tensors, expected: Tensors) -> bool:
    return found.keys() == expected.keys() and all(np.array_equal(found[name], expected[name]) for name in found)


def size_kib(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1024


def random_llama() -> Tensors:
    shapes = {"model.embed_tokens.weight": (VOCABULARY, WIDTH), "model.norm.weight": (WIDTH,)}
    for layer in range(LAYERS):
        shapes |= {f"model.layers.{layer}.{name}.weight": shape for name, shape in LAYER_SHAPES.items()}
    generator = np.random.default_rng(0)
    return {name: generator.normal(0, 0.1, shape).astype(bfloat16) for name, shape in shapes.items()}


def fused_with_numpy(model: Tensors) -> Tensors:
    fused = dict(model)
    for layer in range(LAYERS):
        mlp = f"model.layers.{layer}.mlp"
        parts = [fused.pop(f"{mlp}.gate_proj.weight"), fused.pop(f"{mlp}.up_proj.weight")]
        fused[f"{mlp}.gate_up_proj.weight"] = np.concatenate(parts)
    return fused


def quantize(folder: Path, model: Tensors) -> None:
    print("\n# 1. Quantize it to FP8. The result is a folder that transformers loads.")
    run(folder, "prepare", "tiny", "tiny-fp8", "--quantize", "fp8-row")

    stored, errors = restride.load(folder / "tiny-fp8"), []
    for name in [name for name in model if name.endswith("_proj.weight")]:
        weight = model[name].astype(np.float32)
        decoded = stored[name].astype(np.float32) * stored[f"{name}_scale"].astype(np.float32)
        errors.append(np.linalg.norm(decoded - weight) / np.linalg.norm(weight))
    check(max(errors) < 0.03, f"codes times scales give all {len(errors)} weights to within 3%.")
    config = json.loads((folder / "tiny-fp8/config.json").read_text())
    check(config["quantization_config"]["quant_method"] == "compressed-tensors", "config.json states the format.")


def follow_a_recipe(folder: Path, model: Tensors) -> None:
    print(f"\n# 2. Fuse two matrices of each layer, and go back. This is recipe.toml:\n\n{RECIPE}", end="")
    (folder / "recipe.toml").write_text(RECIPE)

    run(folder, "prepare", "tiny", "fused.safetensors", "--recipe", "recipe.toml")
    fused = restride.load(folder / "fused.safetensors")
    check(are_equal(fused, fused_with_numpy(model)), "the result is what np.concatenate makes.")

    run(folder, "prepare", "fused.safetensors", "back", "--recipe", "recipe.toml", "--reverse", "--like", "tiny")
    check(are_equal(restride.load(folder / "back"), model), "the original is back, exactly.")


def replace_a_script(folder: Path, model: Tensors) -> None:
    print("\n# 3. A NumPy script made ported.npz from the model. Draft a recipe from the values.")
    ported = {}
    for name, weight in model.items():
        new_name = name.replace("model.layers", "blocks")
        ported[new_name] = (weight.T if "down_proj" in name else weight).astype(np.float32)
    np.savez(folder / "ported.npz", **ported)

    run(folder, "draft", "tiny", "ported.npz")
    drafted = restride.draft(folder / "tiny", folder / "ported.npz").recipe
    check(are_equal(restride.convert(model, recipe=drafted), ported), "this recipe makes what the script made.")


def follow_a_trainer(folder: Path, model: Tensors) -> None:
    print("\n# 4. A trainer publishes three steps, and a worker keeps a fused copy up to date.\n")
    store, generator = folder / "store", np.random.default_rng(1)
    trained = {name: weight.copy() for name, weight in model.items()}
    recipe = folder / "recipe.toml"
    with restride.connect(store=store) as client, client.publisher("tiny") as publisher:
        publisher.publish(trained, step=0).result()
        whole_kib, added_kib, is_current = size_kib(store), [], []
        print(f"Version 1 is the whole model, and takes {whole_kib:.0f} KiB in the store.")
        weights = client.fetch("tiny", recipe=recipe)
        versions = client.watch("tiny", after=weights.version)
        for step in (1, 2, 3):
            for weight in trained.values():
                weight[generator.random(weight.shape) < 0.01] *= bfloat16(1.01)
            before_kib = size_kib(store)
            publisher.publish(trained, step=step).result()
            added_kib.append(size_kib(store) - before_kib)

            client.fetch("tiny", next(versions), recipe=recipe, into=weights, have=weights.version)
            is_current.append(are_equal(weights, fused_with_numpy(trained)))
            print(f"Version {weights.version} changes 1% of the values, and adds {added_kib[-1]:.0f} KiB.")
    check(max(added_kib) < whole_kib / 10, "each step took less than a tenth of the model's size.")
    check(all(is_current), "after each step, the worker had exactly the trainer's values.")


def main(folder: Path) -> None:
    os.environ["RESTRIDE_CACHE_DIR"] = str(folder / "cache")
    os.environ.pop("RESTRIDE_SERVER", None)
    model = random_llama()
    restride.prepare(model, folder / "tiny", config=CONFIG)
    print(f"# The folder `tiny` holds a Llama model of {LAYERS} layers, with random weights.")
    for job in (quantize, follow_a_recipe, replace_a_script, follow_a_trainer):
        job(folder, model)
    print("\n# README.md does the same with a real model.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path)
    if kept := parser.parse_args().folder:
        if kept.exists():
            parser.error(f"{kept} already exists")
        kept.mkdir(parents=True)
        main(kept.absolute())
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch))
