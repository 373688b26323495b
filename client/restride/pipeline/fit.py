"""Refuses a folder or a GGUF file whose config plainly does not describe its tensors.

transformers loads such a model without an error, and gives random values to the tensors that it misses.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from restride.errors import InputError, sanitize
from restride.manifest.entries import unencoded
from restride.manifest.marks import SHARD_KEY, stated_metadata
from restride.reasons import Reason
from restride.recipes.config import sections_of
from restride.v1.pack_pb2 import Manifest, ManifestEntry

_WRAPPER = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_PREFIX = re.compile(r"(?:(module)\.)*(?:(base_model\.model)\.)?")
# Keys of the JSON files that lie beside a config.
_OTHER_KEYS = ("added_tokens", "tokenizer_class", "weight_map", "peft_type", "_from_model_config", "do_sample")
_LAYER = re.compile(r"(?:^|\.)(?:layers?|h|blocks?|blk)\.(\d{1,9})\.")
_REPEATS = re.compile(r"_(loops|cycles)$")  # Such a model runs its layers several times, and counts each.
# A norm's size is the hidden size however the matrices are quantized, padded or transposed.
_NORM = re.compile(r"\.\d+\.(input_layernorm|attn_norm|ln_1)\.weight$")
_EXPERT = re.compile(r"\.experts\.(?:(\d{1,9})\.|down_proj$)")
_DENSE = re.compile(r"\.(mlp\.down_proj|ffn_down)\.weight$")
_MIXTURE = re.compile(r"expert|moe|router|_exps")
# With these, a config that counts experts may still have no layer of them.
_MAY_BE_DENSE = re.compile(r'dense|moe\w*": false|"mlp_only_layers": \[\d|(sparse_step|layer_freq)": [2-9]')


def check_not_wrapped(manifest: Manifest, config: Mapping[str, Any]) -> None:
    """Refuses the names that a model has inside torch.compile, DDP, FSDP, activation checkpointing or PEFT."""
    names = [entry.name for entry in manifest.tensors] if "model_type" in config else []
    joined = " ".join(names)
    if not (joined.startswith(("module.", "base_model.")) or "_orig_mod." in joined or "_wrapped_module." in joined):
        return
    parts = sorted({part for name in names for part in _WRAPPER.findall(name)})
    prefixes = {found.groups() for name in names if (found := _PREFIX.match(_WRAPPER.sub("", name)))}
    parts += [own[0] for own in zip(*prefixes, strict=True) if all(own)]
    if not parts:
        return
    table = "".join(f'\n"{part}" = ""' for part in parts)
    advice = f"Give a recipe with this table:\n[names]{table}"
    if "base_model.model" in parts and any(re.search(r"\.(base_layer|lora_\w+)\.", name) for name in names):
        advice = (
            "Save the adapter with PEFT's save_pretrained. Then give the base model as the source, and that folder as "
            "adapter (--adapter)."
        )
    raise InputError(
        Reason.REQUIREMENT_NOT_MET,
        f"its names are a wrapper's, as in {sanitize(next(name for name in names if parts[0] in name))}, so a folder "
        f"would load with random weights. {advice}",
    )


def check_config_fits(manifest: Manifest, config: Mapping[str, Any]) -> None:
    """For a config that was not saved with the tensors. One rank's shard is not judged."""
    if SHARD_KEY not in stated_metadata(manifest) and (cause := next(_misfits(unencoded(manifest), config), "")):
        raise InputError(
            Reason.INVALID_CONFIG,
            f"the config does not describe these tensors: {cause}. Give this model's own, with config= or --config.",
        )


def _misfits(entries: Sequence[ManifestEntry], config: Mapping[str, Any]) -> Iterator[str]:
    def stated(*keys: str) -> int:
        values = (section.get(key) for section in sections_of(config)[::-1] for key in keys)
        return next((value for value in values if type(value) is int), 0)

    def found(pattern: re.Pattern[str]) -> list[tuple[re.Match[str], Sequence[int]]]:
        return [(match, entry.shape) for entry in entries if (match := pattern.search(entry.name))]

    if "model_type" not in config and (other := next((key for key in _OTHER_KEYS if key in config), None)):
        yield f"it has the key {other} and no model_type, so it is no model's config.json"
    layers, held = stated("num_layers", "num_hidden_layers", "n_layer"), {int(own[1]) for own, _ in found(_LAYER)}
    if held and layers > max(held) + 1 and not any(map(_REPEATS.search, config)):
        yield f"it states {layers} layers, but they have {max(held) + 1}"
    hidden, norms = stated("hidden_size", "n_embd"), found(_NORM)
    if hidden and norms and not any(hidden in shape for _, shape in norms):
        yield f"its hidden size is {hidden}, but {sanitize(norms[0][0].string)} has the shape {tuple(norms[0][1])}"
    experts, text = stated("num_local_experts", "n_routed_experts", "num_experts"), json.dumps(config)
    most = max((int(own[1]) + 1 if own[1] else shape[0] for own, shape in found(_EXPERT) if shape), default=0)
    if most and most != experts and (experts or ("transformers_version" in config and not _MIXTURE.search(text))):
        yield f"it states {experts or 'no'} experts, but they have {most}"
    if experts > 1 and found(_DENSE) and not found(_MIXTURE) and not _MAY_BE_DENSE.search(text):
        yield f"it states {experts} experts, but they have none"
