"""Plans a model from its description, which has no data. The client and the store both plan here."""

import json
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from restride.bulk import pausing_gc
from restride.errors import InputError, sanitize
from restride.formats.source import Source
from restride.manifest.entries import note_computed, sources_of
from restride.manifest.marks import SHARD_KEY, UNFIT_CONFIG_KEY, mark_file, source_metadata
from restride.manifest.read import read_manifest
from restride.manifest.write import Plan, plan_tensors
from restride.mapping.tensor_map import keeps_tensors
from restride.reasons import Reason
from restride.recipes.config import ModelConfig
from restride.recipes.rules import quantizes
from restride.tensors.inventory import Inventory
from restride.v1.evidence_pb2 import RoleEvidence
from restride.v1.pack_pb2 import Manifest, PackOptions, PreparedFile
from restride.v1.tensor_pb2 import NamedTensor, Tensor


class Description(NamedTuple):
    tensors: Sequence[NamedTensor]
    file: PreparedFile
    """What a manifest records of its source, besides the tensors."""
    evidence: RoleEvidence | None = None


def describe(source: Source, evidence: RoleEvidence | None = None) -> Description:
    names, kinds, descriptions, ties = list[str](), list[int](), list[Tensor](), {}
    known: dict[Hashable, int] = {}
    for name, dtype, shape, _, quantization, tied_to, layout, sizes, format, _, _, _ in source.tensors:
        key: Hashable = dtype, shape, layout, format
        if quantization is not None or sizes:
            key = key, quantization and quantization.SerializeToString(), *sizes.items()
        if (kind := known.get(key)) is None:
            kind, own_sizes = known.setdefault(key, len(known)), sizes if layout and sizes else None
            labels: dict[str, Any] = {
                "quantization": quantization,
                "layout": layout,
                "sizes": own_sizes,
                "format": format,
            }
            descriptions.append(Tensor(shape=shape, **labels, **dtype.fields))
        if tied_to is not None:
            ties[len(names)] = tied_to
        names.append(name)
        kinds.append(kind)
    file = PreparedFile(
        config_json=source.config_json,
        metadata=source.metadata,
        left_out=source.left_out,
        left_behind=source.companions.left_out,
        file_stem=source.file_stem,
        source_header=None if source.manifest else source.safetensors_header,
        graph=None if source.graph is None else source.graph.SerializeToString(deterministic=True),
    )
    return Description(Inventory(names, kinds, descriptions, ties), file, evidence)


def note_sources(manifest: Manifest, source: Source) -> None:
    """Records which of the source's tensors were decoded, merged or given to a function before they were planned."""
    computed = []
    for index, tensor in enumerate(source.tensors):
        if tensor.decoded_from or tensor.is_merged or tensor.is_applied:
            message = manifest.sources[index]
            message.decoded_from, message.is_merged = tensor.decoded_from, tensor.is_merged
            message.is_applied = tensor.is_applied
            computed.append(tensor.name)
    if computed:
        note_computed(manifest, computed)
        manifest.file.ClearField("source_header")
    manifest.source_bytes = source.stored_bytes or manifest.source_bytes


def original_of(manifest: Manifest) -> Description:
    """The model that a prepared file was made from."""
    sources = manifest.sources
    tensors = [
        NamedTensor(
            name=source.name,
            tensor=source.tensor,
            tied_to=sources[source.tied_to].name if source.HasField("tied_to") else None,
        )
        for source in sources
    ]
    file = PreparedFile()
    file.CopyFrom(manifest.file)
    file.ClearField("metadata")
    file.metadata.update(source_metadata(manifest))
    if UNFIT_CONFIG_KEY in file.metadata and not keeps_tensors(read_manifest(manifest).tensor_map):
        del file.metadata[UNFIT_CONFIG_KEY]
    return Description(tensors, file)


@pausing_gc()
def plan_model(model: Description, options: PackOptions) -> Plan:
    """The manifest is that of a bundle, but for its digests."""
    if options.HasField("shard") and SHARD_KEY in model.file.metadata:
        raise InputError(
            Reason.SHARDS_MISMATCH,
            f"it is one rank's shard already ({sanitize(model.file.metadata[SHARD_KEY])}), so it cannot be divided as "
            "a whole model is. Shard the original, or merge the shards with reverse first.",
        )
    complete = PackOptions()
    complete.CopyFrom(options)
    complete.config_json = model.file.config_json
    if options.recipe.preset or quantizes(options):
        complete.evidence.CopyFrom(model.evidence or RoleEvidence())
        complete.graph.ParseFromString(model.file.graph)
    plan = plan_tensors(model.tensors, complete)
    if model.evidence and not options.recipe.preset:
        _keep_roles(plan.manifest, model.evidence)
    file = plan.manifest.file
    file.CopyFrom(model.file)
    file.format = "bundle"
    for field in ("digest", "compressed_manifest", "folder_files", "converted_config_json"):
        file.ClearField(field)
    if plan.computed or plan.encodings:
        file.ClearField("source_header")
    if options.recipe.HasField("config_json") and (plan.computed or not keeps_tensors(plan.moves)):
        try:
            file.converted_config_json = json.dumps(ModelConfig(file.config_json).converted(options.recipe, ""))
        except InputError as error:  # Only a folder needs a config, and it is refused then.
            if error.reason != Reason.REQUIREMENT_NOT_MET:
                file.converted_config_json = ""
            elif file.config_json:
                file.metadata[UNFIT_CONFIG_KEY] = "true"
    mark_file(plan.manifest, plan.samples)
    return plan


def _keep_roles(manifest: Manifest, evidence: RoleEvidence) -> None:
    """A tensor that stays in the layout of an earlier preset keeps the role that explains it, for the next preset."""
    for entry in manifest.tensors if evidence.origins else ():
        if entry.parts and not (entry.role or entry.steps or entry.HasField("transform")):
            origin = evidence.origins.get(manifest.sources[sources_of(entry)[0]].name)
            if origin and origin.role:
                entry.role, entry.groups, entry.reason = origin.role, origin.groups, "as in its source"
