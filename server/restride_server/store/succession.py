"""How a new version follows the newest one: what carries over, and whether it may take the place of older ones."""

import math
import re
from collections.abc import Iterable
from functools import cached_property

from restride.errors import InputError, sanitize
from restride.formats.folder.listing import VOCABULARY
from restride.manifest.marks import SHARD_KEY, UNFIT_CONFIG_KEY
from restride.pipeline.describe import Description, original_of
from restride.reasons import Reason
from restride.recipes.config import ModelConfig, main_float, stating_dtype
from restride.tensors.spec import spec_of
from restride.v1.evidence_pb2 import RoleEvidence
from restride.v1.model_pb2 import PublishHeader
from restride.v1.tensor_pb2 import NamedTensor
from restride.values.schemes import SIDE_FILES
from restride_server.store import targets
from restride_server.store.catalog import Version
from restride_server.store.index import Index, Indexes, StoredFile
from restride_server.store.planner import Planner

NO_CONFIG = "{}"
"""A publisher's way to say that the model has no config, and takes over no files."""

_PLAIN_FLOATS = ("float16", "bfloat16", "float32", "float64")
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".onnx", ".npz", ".npy", ".h5", ".msgpack")
# A checkpoint may store these, and a loaded model computes them, or the other way round.
_DERIVED = re.compile(r"(^|\.)(position_ids|token_type_ids|inv_freq|causal_mask|masked_bias|(attn|attention)\.bias)$")


class Predecessor:
    """The newest version. Its objects are read only if a question needs them."""

    def __init__(self, indexes: Indexes, version: Version, planner: Planner) -> None:
        self._indexes, self._version, self._planner = indexes, version, planner

    @cached_property
    def _index(self) -> Index:
        return self._indexes.of(self._version, self._planner)

    @cached_property
    def _model(self) -> Description:
        return original_of(self._index.bundle.manifest)

    def check_replaceable_by(self, header: PublishHeader) -> None:
        """Refuses what is only a part of this model, since `keep` would delete the whole for it."""
        before, after = _by_name(self._model.tensors), _by_name(header.tensors)
        emptied = [
            name for name, old in before.items() if name in after and _elements(old) and not _elements(after[name])
        ]
        is_subset = all(name in before and new.tensor.shape == before[name].tensor.shape for name, new in after.items())
        has_half = 2 * sum(map(_elements, after.values())) >= sum(map(_elements, before.values()))
        is_fraction = not has_half and not before.keys().isdisjoint(after)
        if emptied:
            found = f"{sanitize(emptied[0])} is empty, but has values in {self._version}"
        elif (is_subset or is_fraction) and (missing := _only_in(before, after)):
            found = f"the model has only some of the tensors of {self._version}, and lacks {sanitize(missing[0])}"
        elif SHARD_KEY in header.file.metadata and SHARD_KEY not in self._model.file.metadata:
            found = f"the model is one rank's shard, but {self._version} is whole"
        else:
            return
        raise InputError(
            Reason.INVALID_ARGUMENT,
            f"{found}, so keep would delete a whole model for a part of one. Publish the whole model. If this is "
            "meant, publish it once without keep.",
        )

    def carry_targets(self, header: PublishHeader) -> None:
        if not self._version.record.targets:
            return
        # A recipe takes the layouts for granted, and a square weight would be transposed twice with no sign of it.
        if (layouts := _layouts(header.files.evidence)) and layouts != _layouts(
            RoleEvidence.FromString(self._index.evidence)
        ):
            raise InputError(
                Reason.INVALID_TARGET,
                f"these tensors have been converted to other layouts than those of {self._version}, so its targets "
                "cannot carry over. Publish the unconverted model, or pass targets. To clear them, pass targets={} "
                "(--no-targets).",
            )
        header.targets.extend(targets.from_record(self._version))

    def carry_config_and_files(self, header: PublishHeader) -> dict[str, StoredFile]:
        """A config passes only to the same tensors, and the files, which it returns, to the same kind of model."""
        own_config, files = header.file.config_json, self._index.files
        own_files = {*header.files.contents, *(file.name for file in header.sent_files)}
        # A trainer's checkpoint may have a file or two, but no tokenizer.
        takes_files = bool(files) and (not own_files or (_has_vocabulary(files) and not _has_vocabulary(own_files)))
        if own_config and not takes_files:
            return {}
        config = self._model.file.config_json
        if not (config or takes_files):
            return {}
        before, after = _by_name(self._model.tensors), _by_name(header.tensors)
        cause, is_renamed = _difference(before, after), before.keys().isdisjoint(after)
        outdated = SIDE_FILES.keys() if cause else set[str]()  # They say how the earlier tensors were quantized.
        advice = "Publish the model's folder or its module, or pass the config of a changed model"
        if own_config:
            cause = _other_kind(own_config, config, cause, is_renamed=is_renamed)
            advice = "Publish the model's folder, or publish once without keep if the files are no longer needed"
        # Without keep, what describes another model stays with its own version.
        if cause and not header.keep and (own_config or (is_renamed and _sizes(before).isdisjoint(_sizes(after)))):
            return {}
        taken = sorted(files.keys() - own_files - outdated) if takes_files else []
        if not cause and (weights := [name for name in taken if name.endswith(_WEIGHT_SUFFIXES)]):
            cause = f"{sanitize(weights[0])} holds weights that were trained with that version"
            advice = "Publish the model's folder"
        if cause:
            raise InputError(
                Reason.INVALID_ARGUMENT,
                f"the config and the files of {self._version} cannot carry over, because {cause}. {advice}. To publish "
                "the tensors alone, pass config={} (--no-config).",
            )
        header.file.file_stem = header.file.file_stem or self._model.file.file_stem
        if not own_config and UNFIT_CONFIG_KEY in self._model.file.metadata:
            header.file.metadata[UNFIT_CONFIG_KEY] = "true"
        dtype = main_float(named.tensor for named in header.tensors)
        is_cast = dtype != main_float(named.tensor for named in self._model.tensors)
        header.file.config_json = own_config or stating_dtype(config, dtype if is_cast else "")
        return {name: files[name] for name in taken}


def check_has_values(header: PublishHeader) -> None:
    if not any(map(_elements, header.tensors)):
        message = "the model has no tensors with any values, and keep would delete real versions for it."
        raise InputError(Reason.INVALID_ARGUMENT, f"{message} Publish the whole model.")


def _by_name(tensors: Iterable[NamedTensor]) -> dict[str, NamedTensor]:
    return {named.name: named for named in tensors if not _DERIVED.search(named.name)}


def _elements(named: NamedTensor) -> int:
    return math.prod(named.tensor.shape)


def _sizes(tensors: dict[str, NamedTensor]) -> set[int]:
    return set(map(_elements, tensors.values()))


def _owner(named: NamedTensor) -> str:
    return named.tied_to or named.name


def _only_in(tensors: dict[str, NamedTensor], others: dict[str, NamedTensor]) -> list[str]:
    """A file has a tied tensor under one name and a module under each, so such names do not count."""
    shared = {_owner(named) for name, named in tensors.items() if name in others}
    return [name for name, named in tensors.items() if _owner(named) not in shared]


def _difference(before: dict[str, NamedTensor], after: dict[str, NamedTensor]) -> str:
    """The first that a config may depend on, in words. Empty if there is none."""
    if missing := _only_in(before, after):
        is_compiled = any("_orig_mod." in name for name in after)
        hint = ", and has the names of a compiled module's state dict" if is_compiled else ""
        return f"the new model lacks {sanitize(missing[0])}{hint}"
    if added := _only_in(after, before):
        return f"{sanitize(added[0])} is new"
    owners: dict[str, str] = {}
    for name in filter(after.__contains__, before):
        old, new = spec_of(before[name].tensor), spec_of(after[name].tensor)
        if old.shape != new.shape:
            return f"{sanitize(name)} had the shape {old.shape}, and now has {new.shape}"
        if old.dtype != new.dtype and not (old.dtype.name in _PLAIN_FLOATS and new.dtype.name in _PLAIN_FLOATS):
            return f"{sanitize(name)} was {old.dtype.name}, and is now {new.dtype.name}"
        if owners.setdefault(_owner(before[name]), _owner(after[name])) != _owner(after[name]):
            return f"{sanitize(name)} was tied to another tensor, and no longer is"
    return ""


def _other_kind(config: str, earlier: str, difference: str, *, is_renamed: bool) -> str:
    """Why a tokenizer that went with the earlier config may not go with this one. Empty if it does.

    A library may load a file under other names, and a trainer changes many keys of a config.
    """
    try:
        ours, theirs = ModelConfig(config).root, ModelConfig(earlier).root
    except InputError:
        return difference if config == earlier else "a config is not valid JSON"
    for key in ("model_type", "vocab_size"):
        if key in ours and key in theirs and ours[key] != theirs[key]:
            return f"the config's {key} was {sanitize(theirs[key])}, and is now {sanitize(ours[key])}"
    return "" if "model_type" in ours and "model_type" in theirs and not is_renamed else difference


def _has_vocabulary(files: Iterable[str]) -> bool:
    return any(map(VOCABULARY.fullmatch, files))


def _layouts(evidence: RoleEvidence) -> set[str]:
    """The presets, and the layouts of rules, that the tensors are known to have been converted to."""
    known = {origin.layout if origin.by_rule else origin.preset for origin in evidence.origins.values()}
    return (known | {evidence.stored_for}) - {""}
