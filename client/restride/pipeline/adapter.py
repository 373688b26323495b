"""Merges a PEFT LoRA adapter into a source. All is checked from names and shapes, and computed when it is read."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from restride import arguments
from restride.errors import InputError, error_context, prefixed, sanitize
from restride.formats.folder.companions import companions
from restride.formats.folder.listing import VOCABULARY, read_config
from restride.formats.locate import Located, find_model
from restride.formats.opening import open_model
from restride.formats.source import Companions, Source, StoredTensor
from restride.formats.table import PYTORCH, SAFETENSORS, detect
from restride.manifest.marks import stored_for
from restride.mapping.interfaces import Engine, Reader
from restride.pipeline.configs import TOKENIZER_SETTINGS
from restride.pipeline.evidence import remembered_manifest
from restride.pipeline.heads import are_equal, with_tied_head
from restride.recipes.config import TIES_KEY, ModelConfig, parse_config_json, sections_of, stated_ties
from restride.tensors.casts import is_wide_float
from restride.values.lora import USE_PEFT, LoraConfig, base_names, mismatch, parse_key, unsupported
from restride.values.low_rank import Update, transposed, updated, values_of

AdapterArgument = str | os.PathLike[str] | None

_CONFIG, _WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|embed_in|wte|shared|(word_|tok_)?embeddings?)\.weight")
_HEAD = re.compile(r"(.*\.)?(lm_head|embed_out|proj_out|output_projection)\.(weight|bias)")
# These store their inputs first. An adapter's fan_in_fan_out tells only of the last layer that peft wrapped.
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_CONV1D_LAYERS = (".c_attn", ".q_attn", ".c_proj", ".c_fc")
_OTHER_BASE = "Give the model that the adapter was trained on."


class Merged(NamedTuple):
    source: Source
    files: Sequence[Path] = ()
    """The adapter's, and the source's that the result no longer has. No output may replace them."""


@dataclass(slots=True)
class _Change:
    """All that an adapter holds for one tensor."""

    module: str
    """As the adapter names it."""
    parts: dict[str, StoredTensor] = field(default_factory=dict)
    """By the kinds that `parse_key` gives."""

    @property
    def copy(self) -> StoredTensor | None:
        return self.parts.get("saved") or self.parts.get("base_layer")

    @property
    def factors(self) -> list[str]:
        return sorted(kind for kind in self.parts if kind.startswith("lora_"))


def merged(
    source: Source, adapter: AdapterArgument, engine: Callable[[], Engine], *, with_companions: bool = False
) -> Merged:
    """The source with the adapter's changes. `with_companions` also takes the adapter's tokenizer."""
    if adapter is None:
        return Merged(source)
    if not isinstance(adapter, str | os.PathLike):
        raise arguments.wrong_type("adapter", adapter, "the folder of a PEFT adapter, or hf:owner/name")
    located = find_model(adapter)
    with error_context(f"the adapter {os.fspath(adapter)}"):
        files = _files(located)
        config = LoraConfig(parse_config_json(read_config(files[0]), _CONFIG))
        changes = _changes(open_model(files[1], lambda _: {}).tensors)
        result = _Merge(source, config, changes, engine).result()
    if with_companions:
        own = companions(located.listing, {located.name, *_WEIGHTS}, (), "", is_folder=False).paths
        result = replace(result, companions=_companions(source.companions, own))
        files += [*own.values(), *source.companions.paths.values()]
    return Merged(result, files)


def _files(located: Located) -> list[Path]:
    """The config and the weights. The folder may hold the base too."""
    listing = located.listing
    is_named = not located.is_folder and located.name != _CONFIG
    weights = located.name if is_named else next(filter(listing.has, _WEIGHTS), None)
    if weights is None or not listing.has(_CONFIG):
        lacking = " or ".join(_WEIGHTS) if listing.has(_CONFIG) else _CONFIG
        raise unsupported(f"its folder has no {lacking}. Expected what peft's save_pretrained writes.")
    if detect(path := listing.fetch(weights)) not in (SAFETENSORS, PYTORCH):
        raise unsupported(f"{sanitize(weights)} is neither safetensors nor a PyTorch file. Name the adapter's folder.")
    return [listing.fetch(_CONFIG), path]


def _changes(tensors: Sequence[StoredTensor]) -> dict[str, _Change]:
    changes: dict[str, _Change] = {}
    for tensor in tensors:
        module, parameter, kind = parse_key(tensor.name)
        change = changes.setdefault(f"{module}.{parameter}", _Change(module))
        if rival := change.parts.get(kind):
            raise unsupported(f"{sanitize(tensor.name)} and {sanitize(rival.name)} stand for one tensor. Remove one.")
        change.parts[kind] = tensor
    for name, change in changes.items():
        # With the embeddings, peft also saves both halves of a saved module's wrapper. It loads neither.
        if "modules_to_save" in change.parts:
            change.parts.setdefault("saved", change.parts["modules_to_save"])
        if change.parts.keys() >= {"saved", "base_layer"} or not (change.copy or change.factors):
            raise unsupported(f"it is unclear which copy of {sanitize(name)} it was trained with. {USE_PEFT}")
    if not changes:
        raise mismatch("it holds no tensors. Save it again, from all of the model's ranks.")
    return changes


def _companions(base: Companions, adapters: Mapping[str, Path]) -> Companions:
    """A tokenizer that was saved with the adapter is the one that it was trained with, so it wins, and as a whole."""

    def is_tokenizers(name: str) -> bool:
        return bool(VOCABULARY.match(name)) or name.startswith("additional_chat_templates/")

    taken = {name: path for name, path in adapters.items() if is_tokenizers(name) or name == "generation_config.json"}
    is_whole = any(is_tokenizers(name) and not TOKENIZER_SETTINGS.match(name) for name in taken)
    # Loaders would apply an adapter in the folder once more.
    dropped = {name for name in base.paths if name in (_CONFIG, *_WEIGHTS) or (is_whole and is_tokenizers(name))}
    paths = {name: path for name, path in base.paths.items() if name not in dropped} | taken
    return Companions(dict(sorted(paths.items())), sorted({*base.left_out, *dropped} - taken.keys()))


class _Merge:
    def __init__(
        self, source: Source, config: LoraConfig, changes: Mapping[str, _Change], engine: Callable[[], Engine]
    ) -> None:
        if any(map(is_token_table, changes)):
            source = with_tied_head(source)
        self._source, self._config, self._model = source, config, ModelConfig(source.config_json).root
        self._tensors, self._engine = {tensor.name: tensor for tensor in source.tensors}, engine
        self._implied_head = self._imply_head(changes)
        manifest = source.manifest or remembered_manifest(source.given.values())
        entries = manifest.tensors if manifest else ()
        self._rearranged = {entry.name for entry in entries if entry.steps or entry.HasField("transform")}
        # Packed layers have no `weight`, but are worth a better refusal than that.
        packed = {re.sub(r"\.(qweight|weight_packed)$", ".weight", name) for name in self._tensors}
        names = base_names(list(changes), packed)
        self._changes: dict[str, _Change] = {}
        for name, change in changes.items():
            if name not in names:
                count = (
                    f" It lacks {len(changes) - len(names)} of {len(changes)}." if len(changes) - len(names) > 1 else ""
                )
                raise mismatch(f"it changes {sanitize(name)}, which the source lacks.{count} {_OTHER_BASE}")
            if names[name] not in self._tensors:
                raise prefixed(name, _quantized())
            if self._changes.setdefault(names[name], change) is not change:
                raise mismatch(f"two of its layers stand for the source's {sanitize(names[name])}. {_OTHER_BASE}")

    def _imply_head(self, changes: Mapping[str, _Change]) -> str | None:
        """Adds the head that a file leaves out because it is tied, and gives its name."""
        sections, classes = sections_of(self._model), str(self._model.get("architectures"))
        ties = stated_ties(self._model)
        if any(map(_is_head_weight, self._tensors)) or (False in ties and True not in ties):
            return None
        tables = [own for name, own in self._tensors.items() if is_embedding(name) and own.shape and not own.tied_to]
        if len(tables) > 1:
            tables = [own for own in tables if any(own.shape[0] == section.get("vocab_size") for section in sections)]
        # With no config, nothing says that a head's factors are for the embedding.
        named = (name for name, change in changes.items() if self._model or "saved" in change.parts)
        is_causal = re.search("CausalLM|LMHead", classes) or len(sections) > 1
        head = next(filter(_is_head_weight, named), "lm_head.weight" if is_causal else None)
        if head and len(tables) == 1:
            if head == "lm_head.weight" and tables[0].name.startswith("language_model.model."):
                head = f"language_model.{head}"
            self._tensors[head] = tables[0]._replace(name=head, tied_to=tables[0].name)
            return head
        if (head or re.search("ConditionalGeneration|MaskedLM", classes)) and not self._config.keeps_ties:
            for name, change in changes.items():
                if is_embedding(name) and self._is_listed(change):
                    raise unsupported(f"it unties {sanitize(name)} from a head that cannot be found. {USE_PEFT}")
        return None

    def _is_listed(self, change: _Change) -> bool:
        return "saved" in change.parts and change.module.endswith(self._config.saved_modules)

    def result(self) -> Source:
        ties = defaultdict(list)
        for tensor in self._tensors.values():
            ties[tensor.tied_to or tensor.name].append(tensor.name)
        tensors, is_untied = dict(self._tensors), False
        for names in ties.values():
            if any(name in self._changes for name in names):
                groups = self._regrouped(names)
                is_untied |= len(groups) > 1 and any(map(is_embedding, names))
                for first, *others in groups:
                    with error_context(first):
                        tensors[first] = self._merged([first, *others])
                    tensors.update({name: tensors[first]._replace(name=name, tied_to=first) for name in others})
        if self._implied_head and tensors[self._implied_head].tied_to:
            del tensors[self._implied_head]
        source = with_tensors(self._source, list(tensors.values()), is_untied=is_untied)
        return self._with_vocabulary(source)

    def _regrouped(self, names: list[str]) -> list[list[str]]:
        """Which of these tied tensors stay tied. peft merges in place, but gives each saved module its own weight."""
        changes = {name: self._changes[name] for name in names if name in self._changes}
        copies = [change.copy for change in changes.values() if change.copy]
        if len(names) > 1 and not all(are_equal(copies[0], other) for other in copies[1:]):
            alone = [name for name, change in changes.items() if change.copy]
        elif self._config.keeps_ties:
            alone = []
        else:
            saved = [name for name, change in changes.items() if "saved" in change.parts]
            alone = [name for name in saved if len(copies) == 1 or self._is_listed(changes[name])]
        return [
            group for group in ([name for name in names if name not in alone], *([name] for name in alone)) if group
        ]

    def _merged(self, names: Sequence[str]) -> StoredTensor:
        """The first of these tied tensors, with the changes to all."""
        tensor = self._tensors[names[0]]._replace(tied_to=None)
        changes = [self._changes[name] for name in names if name in self._changes]
        if not changes:
            return tensor
        adapted = [change for change in changes if change.factors]
        copy = next((change.copy for change in changes if change.copy), None)
        if copy and not adapted and (copy.dtype, copy.shape) == (tensor.dtype, tensor.shape) and _is_counter(tensor):
            return tensor._replace(open=copy.open, is_merged=True)
        self._check_base(tensor)
        if copy:
            has_tokens = any(map(is_token_table, names))
            if copy.shape != tensor.shape and not (has_tokens and copy.shape and copy.shape[1:] == tensor.shape[1:]):
                raise mismatch(f"its shape is {tensor.shape}, but the adapter's copy has {copy.shape}. {_OTHER_BASE}")
            tensor = tensor._replace(shape=copy.shape)
            tensor = tensor._replace(open=partial(self._open, tensor, _checked_float(copy), ()))
        if self._config.keeps_ties and any("lora_embedding_A" in change.parts for change in adapted):
            # The head's factors are then the embedding's own, and each layer adds them once.
            adapted = [change for change in adapted if "lora_embedding_A" in change.parts][:1]
        if updates := [
            self._update(tensor, change) for change in sorted(adapted, key=lambda own: "lora_A" in own.parts)
        ]:
            tensor = tensor._replace(open=partial(self._open, tensor, tensor, updates))
        return tensor._replace(is_merged=True)

    def _open(self, tensor: StoredTensor, base: StoredTensor, updates: Sequence[Callable[[], Update]]) -> Reader:
        values = values_of(base.open(), base.dtype)
        return updated(tensor.name, tensor.spec, values, [update() for update in updates], self._engine())

    def _check_base(self, tensor: StoredTensor) -> None:
        if tensor.format or tensor.quantization or not is_wide_float(tensor.dtype):
            raise _quantized()
        if error := self._source.without_data.get(tensor.name):
            raise error
        is_foreign = stored_for(self._source.metadata) in ("flax", "keras") and len(tensor.shape) > 1
        if is_foreign or tensor.name in self._rearranged:
            raise mismatch("the source has it in another layout than PyTorch's. Merge into the original model.")

    def _update(self, tensor: StoredTensor, change: _Change) -> Callable[[], Update]:
        rank, scale = self._config.rank_and_scale(change.module)
        factors = [_checked_float(change.parts[kind]) for kind in change.factors]
        if change.factors == ["lora_B"] and factors[0].name.endswith(".bias"):
            if (bias := factors[0]).shape != tensor.shape or len(bias.shape) != 1:
                raise mismatch(f"its shape is {tensor.shape}, but the adapter adds {bias.shape}. {_OTHER_BASE}")
            return lambda: Update(lambda *_: np.ones((1, 1)), values_of(bias.open(), bias.dtype), 1, scale)
        if change.factors not in (["lora_A", "lora_B"], ["lora_embedding_A", "lora_embedding_B"]):
            raise mismatch(f"the adapter has {' and '.join(change.factors)} for it. Expected one A and one B.")
        is_conv1d = self._model.get("model_type") in _CONV1D_MODELS and f".{change.module}".endswith(_CONV1D_LAYERS)
        is_flagged = self._config.is_inputs_first and not _HEAD.fullmatch(f"{change.module}.weight")
        is_transposed = len(tensor.shape) == 2 and ("lora_embedding_A" in change.parts or is_conv1d or is_flagged)
        shape, (a, b) = tensor.shape[::-1] if is_transposed else tensor.shape, factors
        expected = (rank, *shape[1:]), (*shape[:1], rank, *(1 for _ in shape[2:]))
        if (a.shape, b.shape) != expected:
            raise mismatch(
                f"the adapter's A and B have the shapes {a.shape} and {b.shape}, but its shape {tensor.shape} and the "
                f"rank {rank} in {_CONFIG} need {expected[0]} and {expected[1]}. {_OTHER_BASE}"
            )

        def update() -> Update:
            left, right = values_of(b.open(), b.dtype), values_of(a.open(), a.dtype)
            return Update(*((transposed(right), transposed(left)) if is_transposed else (left, right)), rank, scale)

        return update

    def _with_vocabulary(self, source: Source) -> Source:
        """An adapter that was trained with added tokens brings longer embeddings."""
        tables = [own for own in source.tensors if is_token_table(own.name)]
        resized = next((own for own in tables if own.shape != self._tensors[own.name].shape), None)
        if resized is None:
            return source
        before, after = self._tensors[resized.name].shape[0], resized.shape[0]
        found = f"it resizes {sanitize(resized.name)} from {before} to {after} tokens"
        for table in tables:
            if self._tensors[table.name].shape[:1] == (before,) and table.shape[0] != after:
                raise mismatch(f"{found}, but not {sanitize(table.name)}. Save it with save_embedding_layers=True.")
        config = ModelConfig(source.config_json).root
        stating = [section for section in sections_of(config) if section.get("vocab_size") == before]
        if config and not stating:
            raise mismatch(f"{found}, but the source's config has no vocab_size of {before} to change. {_OTHER_BASE}")
        for section in stating:
            section["vocab_size"] = after
        return replace(source, config_json=json.dumps(config, indent=2)) if stating else source


def with_tensors(source: Source, tensors: Sequence[StoredTensor], *, is_untied: bool) -> Source:
    """The source with other values. Its manifest stays, as evidence of the layouts."""
    text = source.config_json
    if is_untied and text:
        for section in sections_of(config := ModelConfig(text).root):
            section[TIES_KEY] = False
        text = json.dumps(config, indent=2)
    return replace(source, tensors=tensors, config_json=text, safetensors_header=None, made_by=None)


def is_embedding(name: str) -> bool:
    return _EMBEDDING.fullmatch(name) is not None


def _is_head_weight(name: str) -> bool:
    return name.endswith("weight") and _HEAD.fullmatch(name) is not None


def is_token_table(name: str) -> bool:
    """Whether it has a row for each token."""
    return bool(_EMBEDDING.fullmatch(name) or _HEAD.fullmatch(name))


def _quantized() -> InputError:
    return unsupported(
        "the source has it quantized. Give convert or prepare dequantize, or quantize to encode it again."
    )


def _is_counter(tensor: StoredTensor) -> bool:
    """A saved module brings its buffers, such as a batch norm's count."""
    return tensor.dtype.name in ("int64", "bool")


def _checked_float(tensor: StoredTensor) -> StoredTensor:
    if not is_wide_float(tensor.dtype):
        raise unsupported(
            f"the adapter's {sanitize(tensor.name)} is {tensor.dtype.name}. Expected 16 bits or more of float."
        )
    return tensor
