"""A model's config.json: what a recipe reads from it and requires of it, and the config that a recipe makes of it."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain
from typing import Any

from restride.errors import InputError, error_context, sanitize
from restride.reasons import Reason
from restride.recipes.parse import RECIPE_BYTES, did_you_mean, requirements
from restride.tensors import casts, dtypes
from restride.v1.pack_pb2 import Manifest
from restride.v1.recipe_pb2 import Recipe
from restride.v1.tensor_pb2 import Tensor

TIES_KEY = "tie_word_embeddings"

_OPERATOR = re.compile(r"([*/])")
_INTEGER = re.compile(r"[0-9]{1,19}")
_DECIMAL = re.compile(r"[0-9]{1,19}(\.[0-9]{1,19})?(e-?[0-9]{1,2})?")
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_ROOT = re.compile(r"sqrt\( ?(\S+) ?\)")
_CONDITIONAL = re.compile(r"when\.([^.]+)\.(.+)")
_REFERENCE = re.compile(r"\{([^{}]+)\}")
_DTYPE_KEYS = ("dtype", "torch_dtype")
_MISSING = object()
_MOST_FAULTS = 3


def parse_config_json(text: str, title: str = "config.json") -> dict[str, Any]:
    with error_context(title):
        RECIPE_BYTES.check(len(text))
        try:
            root = json.loads(text.removeprefix("\ufeff"))
        except (ValueError, RecursionError) as error:
            raise InputError(
                Reason.INVALID_CONFIG, f"it is not valid JSON: {sanitize(error)}. Repair or remove it."
            ) from None
        if not isinstance(root, dict):
            raise InputError(Reason.INVALID_CONFIG, "it holds no JSON object. Repair or remove it.")
    return root


def sections_of(config: Mapping[str, Any]) -> list[Any]:
    """The config, and that of its language model if it is composite."""
    return [section for section in (config, config.get("text_config")) if isinstance(section, dict)]


def stated_ties(config: Mapping[str, Any]) -> list[Any]:
    """What each section that has the key says of whether the head is tied to the embedding."""
    return [section[TIES_KEY] for section in sections_of(config) if TIES_KEY in section]


def cast_dtype(manifest: Manifest) -> str:
    """The dtype that most of a model's float elements were cast or decoded to. Empty if most were not."""
    sizes_bytes: dict[tuple[int, int, bool], int] = defaultdict(int)
    sources = manifest.sources if manifest.format_version > 2 else ()  # Only a later version decodes.
    decoded = {at for at, source in enumerate(sources) if source.decoded_from}
    source_code: int
    for entry in chain(manifest.tensors, (encoding.weight for encoding in manifest.encodings)):
        # Most entries repeat their one source, which is quicker to read than their parts.
        source_code, is_decoded = entry.source.dtype, False
        if decoded or not source_code:
            if (first := next((part.source for part in entry.parts if part.HasField("source")), None)) is None:
                continue
            source_code, is_decoded = manifest.sources[first].tensor.dtype, first in decoded
        sizes_bytes[source_code, entry.dtype, is_decoded] += entry.size_bytes
    elements: Counter[str] = Counter()
    for (source_code, code, is_decoded), size_bytes in sizes_bytes.items():
        if casts.is_wide_float(dtypes.from_code(source_code)):
            dtype, is_kept = dtypes.from_code(code), code == source_code and not is_decoded
            elements["" if is_kept else dtype.name] += size_bytes // dtype.width_bytes
    return max(elements, key=elements.__getitem__, default="")


def main_float(tensors: Iterable[Tensor]) -> str:
    """The dtype of most of the float elements that have 16 bits or more. Empty if there are none."""
    elements: Counter[str] = Counter()
    for tensor in tensors:
        if casts.is_wide_float(dtype := dtypes.of_message(tensor)):
            elements[dtype.name] += math.prod(tensor.shape)
    return max(elements, key=elements.__getitem__, default="")


def stating_dtype(text: str, dtype: str) -> str:
    """A config that dates from before a cast, brought up to date. One that is no JSON is refused when it is used."""
    with suppress(InputError):
        if text and dtype and (stated := _with_dtype(config := parse_config_json(text), dtype)) != config:
            return json.dumps(stated, indent=2)
    return text


class ModelConfig:
    """The text is parsed only when a key is needed."""

    def __init__(self, text: str) -> None:
        self._text = text

    @cached_property
    def root(self) -> dict[str, Any]:
        return parse_config_json(self._text) if self._text else {}

    def size(self, subject: str, alternatives: Sequence[str]) -> int:
        """The value of the first expression whose keys are all set, such as "hidden_size / num_attention_heads"."""
        unset = []
        with error_context(subject):
            for expression in alternatives:
                if not (missing := self._unset_keys(expression)):
                    return self._evaluated(_terms(expression))
                unset.append(missing[0])
            raise self._unknown(unset)

    def number(self, subject: str, expression: str) -> float:
        """The value of numbers, keys and sqrt(key) that are joined by * and /, such as "1 / sqrt(head_dim)"."""
        with error_context(subject):
            terms, result = _terms(expression), 1.0
            for operator, term in zip(["*", *terms[1::2]], terms[::2], strict=True):
                key = root[1] if (root := _ROOT.fullmatch(term)) else term
                value = float(key) if _NUMBER.fullmatch(key) else self._value(key)
                if value in (None, _MISSING):
                    raise self._unknown([key])
                try:
                    factor = math.sqrt(value) if root else value if type(value) in (int, float) else math.nan
                    result = result * factor if operator == "*" else result / factor
                except (ArithmeticError, TypeError, ValueError):
                    result = math.nan
                if not abs(result) <= casts.largest_value("float32"):
                    raise InputError(
                        Reason.INVALID_RECIPE,
                        f"'{sanitize(expression)}' gives no number that float32 holds, since {sanitize(key)} is "
                        f"{_shown(value)}.",
                    )
        return result

    def _unmet(self, recipe: Recipe, waived: Sequence[str]) -> list[str]:
        """In words, each of the recipe's requirements that this config does not meet."""
        faults = []
        with error_context("[require]"):
            for key, listed in requirements(parse_config_json(recipe.require_json or "{}")):
                if conditional := _CONDITIONAL.fullmatch(key):
                    model_type, key = conditional.groups()
                    if self._value("model_type") != model_type:
                        continue
                if key.partition(".")[0] in waived:
                    continue
                found, allowed = self._value(key), self._allowed(listed)
                if not any(_meets(found, value) for value in allowed):
                    faults.append(f"{sanitize(key)} is {_shown(found)}, not {' or '.join(map(_shown, allowed))}")
        return faults

    def check_meets(self, recipe: Recipe, waived: Sequence[str] = ()) -> None:
        """Refuses a config that `[require]` does not allow. What it asks of the `waived` keys does not count."""
        if faults := self._unmet(recipe, waived):
            raise self._not_met(faults, recipe)

    def gguf_table(self, recipe: Recipe) -> dict[str, Any]:
        with error_context("[gguf]"):
            return dict(self._filled(parse_config_json(recipe.gguf_json or "{}")))

    def converted(self, recipe: Recipe, dtype: str) -> dict[str, Any] | None:
        """The config of a converted model, if it has one. `dtype` is the one that its floats were cast to, if any."""
        self.check_meets(recipe)
        config = self.root if self._text else None
        if recipe.HasField("config_json"):
            with error_context("[config]"):
                table = self._filled(parse_config_json(recipe.config_json))
            config = _overlaid(self.root, table) if recipe.keep_config else table
        return _with_dtype(config, dtype) if config and dtype else config

    def _value(self, term: str) -> Any:
        if _INTEGER.fullmatch(term):
            return int(term)
        value: Any = self.root
        for key in [term] if term in value else term.split("."):
            if isinstance(value, list):
                value = {str(index): item for index, item in enumerate(value)}
            value = value.get(key, _MISSING) if isinstance(value, dict) else _MISSING
        return value

    def _unset_keys(self, expression: str) -> list[str]:
        return [term for term in _terms(expression)[::2] if self._value(term) in (None, _MISSING)]

    def _evaluated(self, terms: Sequence[str]) -> int:
        result = 1
        for operator, term in zip(["*", *terms[1::2]], terms[::2], strict=True):
            value = self._value(term)
            if type(value) not in (int, float) or not 0 <= value < 2**63 or value != int(value):
                raise InputError(
                    Reason.INVALID_CONFIG,
                    f"the config's {sanitize(term)} is {sanitize(json.dumps(value))}, but a size is a whole "
                    "number, 0 or more.",
                )
            if operator == "/" and (not value or result % value):
                raise InputError(
                    Reason.INVALID_RECIPE,
                    f"in '{sanitize(' '.join(terms))}', {result} cannot be divided exactly by {value}.",
                )
            result = result * int(value) if operator == "*" else result // int(value)
            if result >= 2**63:
                raise InputError(Reason.INVALID_RECIPE, f"'{sanitize(' '.join(terms))}' does not fit in 64 bits.")
        return result

    def _filled(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._filled(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._filled(item) for item in value]
        if not (isinstance(value, str) and (reference := _REFERENCE.fullmatch(value))):
            return value
        text = reference[1].strip()
        options = [option.strip().removesuffix("?").strip() for option in text.split("|")]
        if len(options) == 1 and self._value(options[0]) is None:
            return None
        for option in options:
            if (found := self._value(option)) not in (None, _MISSING):
                return found
            if _DECIMAL.fullmatch(option):
                return float(option)
            if not self._unset_keys(option):
                return self.size(value, [option])
        return None if text.endswith("?") else self.size(value, options)

    def _allowed(self, listed: Sequence[Any]) -> list[Any]:
        """A reference to a key that is not set allows nothing."""
        allowed = []
        for value in listed:
            try:
                allowed.append(self._filled(value))
            except InputError:
                allowed.append(value)
        return allowed

    def _not_met(self, faults: Sequence[str], recipe: Recipe) -> InputError:
        found = f"its config's {'; '.join(faults[:_MOST_FAULTS])}"
        advice = "Use a recipe that was made for this model"
        if recipe.HasField("gguf_json") and all(fault.startswith(("rope_", "sliding_window")) for fault in faults):
            advice = "Pass like= with a GGUF file of the same model, which says how positions are treated"
        if not self._text:
            found, advice = f"it has no config, so {faults[0]}", "Pass config= or --config"
        return InputError(
            Reason.REQUIREMENT_NOT_MET,
            f"the model is not one that the recipe's [require] allows: {found}. The result could load as another "
            f"model. {advice}, or write a .safetensors file if you need only the tensors.",
        )

    def _unknown(self, keys: Sequence[str]) -> InputError:
        named = " or ".join(map(sanitize, keys))
        if not self._text:
            advice = "Put config.json beside the weights, or pass config= or --config."
            return InputError(
                Reason.UNKNOWN_CONFIG_KEY,
                f"the recipe needs {named} from the model's config, but there is none. {advice}",
            )
        known = list(_keys(self.root))
        nested = [f" Did you mean {sanitize(path)}?" for key in keys for path in known if path.endswith(f".{key}")]
        hint = next(filter(None, [*nested, *(did_you_mean(key, known) for key in keys)]), "")
        return InputError(Reason.UNKNOWN_CONFIG_KEY, f"the model's config does not set {named}.{hint}")


def _terms(expression: str) -> list[str]:
    """Operands and operators in turn."""
    terms = [term.strip() for term in _OPERATOR.split(expression)]
    if not all(terms):
        raise InputError(
            Reason.INVALID_RECIPE,
            f"'{sanitize(expression)}' is no size. Expected keys of the config and whole numbers, joined by * and /.",
        )
    return terms


def _meets(found: Any, allowed: Any) -> bool:
    if allowed in ("unset", None):
        return found in (None, _MISSING)
    if allowed == "present":
        return found is not _MISSING
    return bool(found == allowed) and isinstance(found, bool) == isinstance(allowed, bool)


def _shown(value: Any) -> str:
    if value is _MISSING:
        return "missing"
    return value if value in ("unset", "present") else sanitize(json.dumps(value))


def _keys(table: dict[str, Any], depth: int = 4) -> Iterator[str]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from (f"{key}.{inner}" for inner in (_keys(value, depth - 1) if depth else ()))
        elif value is not None:
            yield key


def _overlaid(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    both = {key for key, value in above.items() if isinstance(value, dict) and isinstance(below.get(key), dict)}
    return below | {key: _overlaid(below[key], value) if key in both else value for key, value in above.items()}


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """The parts of a composite model, such as its text_config, state their dtypes too."""
    stated = {key: dtype for key in _DTYPE_KEYS if key in config and not isinstance(config[key], dict)}
    parts = {
        key: _with_dtype(value, dtype)
        for key, value in config.items()
        if isinstance(value, dict) and "model_type" in value
    }
    return config | parts | stated
