"""Plans a rule's `scale`, `shift` and `fold`."""

import re
from collections.abc import Mapping, Sequence

from restride.errors import InputError, sanitize
from restride.mapping.tensor_map import Input
from restride.reasons import Reason
from restride.recipes.config import TIES_KEY, ModelConfig, stated_ties
from restride.recipes.quantized.companions import Made
from restride.recipes.quantized.layers import QuantizedLayer
from restride.recipes.rules import invalid
from restride.tensors import casts
from restride.v1.pack_pb2 import ManifestEntry
from restride.values.arithmetic import FLOAT32, Arithmetic

TOKEN_TABLE = re.compile(r"(^|\.)(embed_tokens|embed_in|wte|shared|(word|tok|token)_embeddings?)\.weight$")
_HEAD = re.compile(r"(^|\.)(lm_head|embed_out|proj_out|output|output_layer|predictions\.decoder)\.(weight|kernel)$")
_GENERATES = re.compile("CausalLM|LMHead|ConditionalGeneration|MaskedLM")


def with_arithmetic(
    made: Made,
    magnitudes: Mapping[int, int],
    config: ModelConfig,
    inputs: Sequence[Input],
    layers: Mapping[int, QuantizedLayer],
) -> Made:
    output, explanation, rule = made
    assert rule is not None
    for source in output.sources:
        name, spec = inputs[source][:2]
        if explanation.quantization is not None or (source in layers and layers[source].weight == source):
            cause = "holds quantized values, which mean nothing without their scales. Add dequantize"
        elif not casts.is_float(output.spec.dtype):
            cause = f"is {spec.dtype.name}, but arithmetic needs floats. Narrow the pattern, or give the rule a dtype"
        else:
            casts.check_cast(spec, FLOAT32)
            continue
        raise InputError(Reason.UNSUPPORTED_CAST, f"{sanitize(name)} {cause}.")
    arithmetic = Arithmetic(
        config.number("scale", rule.message.scale or "1"),
        config.number("shift", rule.message.shift or "0"),
        tuple(magnitudes[source] for source in output.sources if magnitudes),
    )
    return (
        made if arithmetic == Arithmetic() else made._replace(explanation=explanation._replace(arithmetic=arithmetic))
    )


def check_keeps_head(made: Sequence[Made], inputs: Sequence[Input], config: ModelConfig) -> None:
    """A loader makes a tied head of the embedding, so a change to that would change the logits too."""
    for output, explanation, rule in made:
        tables = [at for at in output.sources if TOKEN_TABLE.search(inputs[at].name)] if explanation.arithmetic else []
        if not (rule and tables and _ties_head(config.root)) or _HEAD.search(output.name):
            continue
        others = (at for other in made if other.output is not output for at in other.output.sources)
        if not any(at == tables[0] or _HEAD.search(inputs[at].name) for at in others):
            raise invalid(
                f"{rule.title}: it changes {sanitize(output.name)}, which the config ties to the head, so the head "
                'would change too. Copy it first, by a rule with rename = "lm_head.weight" and keep = true, and set '
                f"{TIES_KEY} = false in [config]."
            )


def check_unties_head(config: Mapping[str, object], entries: Sequence[ManifestEntry]) -> None:
    """Refuses the config of a folder that ties a head to an embedding whose arithmetic differs."""
    if not any(entry.HasField("arithmetic") for entry in entries):
        return
    tables, heads = ([entry for entry in entries if pattern.search(entry.name)] for pattern in (TOKEN_TABLE, _HEAD))
    heads = [head for head in heads if tables and head.shape == tables[0].shape]
    if heads and tables[0].arithmetic != heads[-1].arithmetic and _ties_head(config):
        raise InputError(
            Reason.REQUIREMENT_NOT_MET,
            f"the config ties {sanitize(heads[-1].name)} to {sanitize(tables[0].name)}, but a rule scales or shifts "
            f"only one of them, and a loader would drop one. Set {TIES_KEY} = false in [config].",
        )


def _ties_head(config: Mapping[str, object]) -> bool:
    """transformers 4 leaves the key out where it is true."""
    stated = next(iter(stated_ties(config)), None)
    return bool(_GENERATES.search(str(config.get("architectures"))) if stated is None else stated)
