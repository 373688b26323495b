"""Decides which files belong to a model besides its weights, for every call that copies, downloads or stores them.

A file belongs to the model if a loader looks for it by a fixed name, if a file that belongs names it, or if it holds
further weights. Nothing else does, since a training folder also holds data, logs and keys. Code is parsed, never run.
"""

import ast
import json
import os
import posixpath
import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from restride import limits
from restride.errors import InputError, printable, sanitize
from restride.formats.choosing import header_of, indexes_in
from restride.formats.folder.index import INDEX_NAME, WEIGHT_MAP
from restride.formats.folder.listing import (
    CONFIG,
    SHARD_NAME,
    STANDARD_NAME,
    TRAINING_STATE,
    VARIANT,
    VOCABULARY,
    Listing,
    any_of,
    read_config,
)
from restride.formats.safetensors.bundle import MANIFEST_KEY
from restride.formats.safetensors.header import LENGTH_BYTES, Header, parse_header
from restride.formats.source import Companions, Files
from restride.io.atomic import is_inner_name
from restride.io.memory_map import read_chunks
from restride.io.s3 import is_s3
from restride.manifest.marks import stored_for
from restride.manifest.read import read_manifest
from restride.manifest.text import from_text
from restride.mapping.tensor_map import TensorMap, keeps_tensors
from restride.reasons import Reason
from restride.recipes.matching import match_rules
from restride.recipes.planner import plan_map
from restride.recipes.rules import checked_rules
from restride.v1.pack_pb2 import Manifest, PackOptions
from restride.v1.recipe_pb2 import Recipe
from restride.v1.tensor_pb2 import NamedTensor
from restride.values.table import NONE

_MODULES = "modules.json"
# These may name other files.
_SETTINGS = any_of(
    f"""
    generation_config.json tokenizer_config.json *processor_config.json audio_tokenizer_config.json
    speaker_embeddings_path.json adapter_config.json xlora_config.json open_clip_config.json
    hf_quant_config.json quant_config.json quantize_config.json quantization_config.json
    {_MODULES} config_sentence_transformers.json sentence_*_config.json router_config.json
    """
)
_LICENCE = re.compile(r"(\w+[_-])?(licen[cs]e|notice|copying|use_policy)([_-][\w.-]*?)??(\.(txt|md|rst|pdf))?", re.I)
_SIDE_WEIGHTS = any_of(
    "adapter.*.safetensors spk_dict.pt colbert_linear.pt sparse_linear.pt mm_projector.bin non_lora_trainables.bin"
)
_FIXED_FOLDERS = any_of("additional_chat_templates/ custom_generate/ language_model/")
_IN_FIXED_FOLDERS = any_of(
    """
    additional_chat_templates/*.jinja custom_generate/generate.py custom_generate/requirements.txt
    language_model/attrs.json language_model/unigrams.txt language_model/*.arpa language_model/*.bin
    """
)
# The weights of a module in a subfolder, and of an adapter, best first. A loader takes the first that it finds.
_MODULE_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_ADAPTERS = any_of("adapter_model.safetensors adapter_model.bin adapter.*.safetensors")
_CLASS_KEYS = frozenset(("auto_map", "custom_pipelines", "type", "types"))
# A config may record how its model was trained.
_HISTORY_KEY = re.compile(
    r"(^|_)(name_or_path|transformers_weights|train(ing|er)?|eval|valid(ation)?|test|data(set)?s?|resume|log(ging|s)?|"
    r"wandb|deepspeed|secrets?|credentials?|(api|auth|hf|hub|access)_(key|token))(_|$)",
    re.I,
)
# A key or a file's name that speaks of something which must not travel with a model.
_PRIVATE = re.compile(
    r"secret|credential|passw(or)?d|account|(?<!special.)(?<!added.)token(?!i[sz])|(?-i:Keys?(?![a-z]))|"
    r"(?<![a-z])((api|access|private|ssh)?key|creds|train(ing)?(data|set)?|dataset|log(ging)?)s?(file|path)?(?![a-z])|"
    r"\.(pem|env|jsonl)$",
    re.I,
)
_LIBRARY_STEM = re.compile(
    r"(diffusion_pytorch_model|adapter_model|pytorch_lora_weights|open_clip_model|learned_embeds)(?=[.-])"
)
_FOLDER_STEM = re.compile(r"(weights|adapters|consolidated)(?=\.safetensors)")
_OWN_STEM = re.compile(r".*(?=\.safetensors)")


def file_stem(name: str, *, is_folder: bool, is_own: bool) -> str:
    """How the name of these weights must begin, if not with "model". `is_own` is for a folder that Restride wrote."""
    name = name.replace("open_clip_pytorch_model", "open_clip_model")
    found = _LIBRARY_STEM.match(name) or (is_folder and _FOLDER_STEM.match(name)) or (is_own and _OWN_STEM.match(name))
    return found[0] if found and found[0] != "model" else ""


def is_main(name: str) -> bool:
    """Whether a loader would take this file for the model's config or weights, so that it cannot be copied."""
    return name == CONFIG or STANDARD_NAME.fullmatch(name) is not None


def companions(
    listing: Listing, weights: Collection[str], tensors: Collection[str], config_json: str, *, is_folder: bool
) -> Companions:
    """`weights` are the files that hold `tensors`. `is_folder` says that the user named the folder, and not a file."""
    if listing.doubt:
        raise listing.doubt
    search = _Search(listing, weights)
    search.enter("")
    if config_json:
        search.follow_json(CONFIG, config_json)
    if any(name.startswith("consolidated") for name in weights):
        search.take("params.json")
    is_sharded = any(INDEX_NAME.fullmatch(name) for name in weights)
    for name in further_weights(listing, weights, tensors) if is_folder or is_sharded else ():
        search.take(name)
    search.finish()
    # The neighbours of a lone file have nothing to do with it, and even their names may be private.
    left_out = search.left_out() if is_folder or search.taken or listing.has(CONFIG) else []
    return Companions({name: listing.fetch(name) for name in sorted(search.taken)}, left_out)


def further_weights(listing: Listing, weights: Collection[str], tensors: Collection[str]) -> list[str]:
    """The safetensors files beside the model that hold only tensors which it lacks, such as a second head."""
    names = [name for name in sorted(listing.names) if "/" not in name and is_inner_name(name) and name not in weights]
    candidates = [
        name
        for name in names
        if name.endswith(".safetensors")
        and not (is_main(name) or VARIANT.search(name) or TRAINING_STATE.fullmatch(name))
        # Mistral's copy of the model has other names for all its tensors.
        and not name.startswith("consolidated")
    ]
    indexes = indexes_in(listing, names, thorough=False) if candidates else {}
    indexed = {file for index in indexes.values() for file in index.files}
    is_sharded = any(INDEX_NAME.fullmatch(name) for name in weights)
    found = []
    for name in candidates:
        header = None if name in indexed else header_of(listing, name)
        if header is None or not _names_in(header).isdisjoint(tensors):
            continue
        if SHARD_NAME.search(name):
            raise InputError(
                Reason.AMBIGUOUS_SOURCE,
                f"{sanitize(listing.subject)}: {sanitize(name)} is named like a shard and holds tensors that the model "
                "lacks, but no index lists it. Add its tensors to the index, or move it away.",
            )
        # Saved activations and data sets are safetensors files too.
        if is_sharded or any(re.search("weight|bias", tensor) for tensor in header.entries):
            found.append(name)
    return found


def check_copies_fit(manifest: Manifest, recipe: Recipe, files: Files, tensor_map: TensorMap | None = None) -> None:
    """Further weights are copied as they are, so they must not need the conversion.

    `tensor_map` is the manifest's by default. In reverse that is not the one that runs.
    """
    for name in sorted(name for name in files if "/" not in name):
        if _ADAPTERS.match(name) and (
            any(entry.HasField("arithmetic") for entry in manifest.tensors)
            or not keeps_tensors(tensor_map or read_manifest(manifest).tensor_map)
        ):
            cause = "is an adapter for tensors that this conversion renames, rearranges, scales or shards"
        elif name.endswith(".safetensors") and _would_change(manifest, recipe, _header_in(files[name]())):
            cause = "holds further weights that the recipe or preset would change"
        else:
            continue
        raise InputError(
            Reason.REQUIREMENT_NOT_MET,
            f"{sanitize(name)} {cause}. A folder gets it unchanged, so it would not fit the converted model. Merge it "
            "into the model's weights, or move it out of the source's folder and convert it separately.",
        )


def _header_in(chunks: Iterable[bytes]) -> Header | None:
    """None unless these begin with a sound safetensors header."""
    start = b""
    with suppress(InputError):
        for chunk in chunks:
            start += chunk
            limits.HEADER_BYTES.check(length := int.from_bytes(start[:LENGTH_BYTES], "little"))
            if len(start) >= LENGTH_BYTES + length:
                return parse_header(start[LENGTH_BYTES : LENGTH_BYTES + length])
    return None


def _would_change(manifest: Manifest, recipe: Recipe, header: Header | None) -> bool:
    """Whether the recipe would do more to a file's tensors than cast them."""
    if header is None or not (recipe.rules or recipe.preset or recipe.names):
        return False
    options = PackOptions(recipe=recipe, config_json=manifest.file.config_json)
    options.evidence.stored_for = stored_for(header.metadata)
    options.recipe.ClearField("dtype")
    options.recipe.ClearField("quantize")
    for rule in options.recipe.rules:
        rule.optional, rule.quantize = True, rule.quantize and NONE
    tensors = [
        NamedTensor(name=name, tensor={"shape": entry.shape, **entry.dtype.fields})
        for name, entry in header.entries.items()
    ]
    try:
        rules = [group.rule.message for group in match_rules(checked_rules(options.recipe), [*header.entries]).groups]
        if any(rule.drop or rule.scale or rule.shift or (rule.shard and manifest.shard.world) for rule in rules):
            return True
        return not keeps_tensors(plan_map(tensors, options).tensor_map)
    except InputError:  # It applies to them, but they are only a part of a join, or their roles are unclear.
        return True


def _names_in(header: Header) -> set[str]:
    """An earlier output that renamed the model's tensors is still a copy of them."""
    names = set(header.entries)
    with suppress(KeyError, InputError):
        names.update(source.name for source in from_text(header.metadata[MANIFEST_KEY]).sources)
    return names


class _Search:
    def __init__(self, listing: Listing, weights: Collection[str]) -> None:
        self._listing, self._weights = listing, weights
        self.taken: set[str] = set()
        self._folders: set[str] = set()
        self._unread: list[str] = []
        self._literals: set[str] = set()

    def enter(self, folder: str) -> None:
        """Takes what loaders look for in the model's own folder, which is "", or in that of one of its modules."""
        if folder in self._folders:
            return
        self._folders.add(folder)
        for name in self._listing.entries(folder):
            base = name.removeprefix(folder)
            if base.endswith("_tokenizer/") and is_inner_name(name[:-1]):  # A processor's further tokenizers.
                self.enter(name)
            elif _FIXED_FOLDERS.match(base):
                for inner in self._listing.entries(name):
                    if _IN_FIXED_FOLDERS.match(inner.removeprefix(folder)):
                        self.take(inner)
            elif any(known.fullmatch(base) for known in (_SETTINGS, VOCABULARY, _LICENCE, _SIDE_WEIGHTS)) or (
                folder and base.endswith(CONFIG)
            ):
                self.take(name)
        if folder:
            self._take_first(folder, _MODULE_WEIGHTS)
        if self._listing.has(f"{folder}adapter_config.json"):
            self._take_first(folder, _ADAPTER_WEIGHTS)

    def take(self, name: str) -> None:
        """Nothing happens if there is no such file, or if it can never be a companion."""
        if name in self.taken or name in self._weights or not is_inner_name(name) or is_main(name):
            return
        if self._listing.has(name) and not TRAINING_STATE.fullmatch(posixpath.basename(name)):
            self._check_link(name)
            self.taken.add(name)
            self._unread.append(name)

    def finish(self) -> None:
        """Follows all that the files name, until nothing is new."""
        while self._unread:
            name = self._unread.pop()
            base = posixpath.basename(name)
            if base.endswith(".py"):
                self._follow_code(name)
            elif _SETTINGS.match(base) or base.endswith(CONFIG) or INDEX_NAME.fullmatch(base):
                self.follow_json(name, read_config(self._listing.fetch(name)))
            if not self._unread:
                for path in sorted(folder + literal for folder in self._folders for literal in self._literals):
                    self.take(path)

    def left_out(self) -> list[str]:
        """A subfolder of which nothing is taken stands for all its files."""
        used = {CONFIG, *self.taken, *self._weights}
        entered = {"", *(name[: at + 1] for name in used for at, letter in enumerate(name) if letter == "/")}
        entries = {name for folder in entered for name in self._listing.entries(folder)}
        return sorted(map(printable, entries - used - entered - self._folders))

    def follow_json(self, name: str, text: str) -> None:
        folder, base = name[: name.rfind("/") + 1], posixpath.basename(name)
        try:
            root = json.loads(text)
        except (ValueError, RecursionError) as error:
            if base != _MODULES:
                return
            raise InputError(
                Reason.INVALID_CONFIG,
                f"{sanitize(self._listing.subject)}: {sanitize(name)} is not valid JSON, so the model's modules are "
                f"unknown: {sanitize(error)}. Repair it.",
            ) from None
        for keys, value in _strings(root):
            if base == _MODULES and keys == ("path",):
                self._enter_module(name, folder + value)
            elif len(keys) == 2 and keys[0] == "types" and base in ("router_config.json", CONFIG):
                self._enter_module(name, folder + keys[1])  # A router's modules.
            if _CLASS_KEYS.intersection(keys):
                module = value.rpartition("--")[2].rpartition(".")[0]
                for home in {"", folder}:
                    self._take_module(home, module)
            elif "." in value:
                # An index's keys are the names of tensors, such as embed_tokens.
                is_shard = keys[:1] == (WEIGHT_MAP,) and INDEX_NAME.fullmatch(base)
                if is_shard or not (any(map(_HISTORY_KEY.search, keys)) or _is_private(value, *keys)):
                    self.take(folder + value.removeprefix("./"))

    def _enter_module(self, named_by: str, path: str) -> None:
        if (path := posixpath.normpath(path)) == ".":
            return
        if not is_inner_name(path):
            raise InputError(
                Reason.INVALID_FILE,
                f"{sanitize(self._listing.subject)}: {sanitize(named_by)} puts a module in {sanitize(path)}. Expected "
                "a subfolder of the model that is not hidden. Move the module there.",
            )
        self.enter(f"{path}/")

    def _follow_code(self, name: str) -> None:
        code = b"".join(read_chunks(self._listing.fetch(name)))
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(code)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            # It may be written for a newer Python. This is how transformers finds its imports.
            imports = re.findall(r"^\s*from\s+(\.[\w.]*)\s+import\s+(\w*)", code.decode(errors="replace"), re.M)
        else:
            # transformers demands every relative import, even one that only a script's block would run.
            imports = [
                ("." * node.level + (node.module or ""), alias.name)
                for node in ast.walk(tree)
                if isinstance(node, ast.ImportFrom) and node.level
                for alias in node.names
            ]
            self._literals.update(_file_literals(tree))
        for origin, member in imports:
            module = origin.lstrip(".")
            if len(parts := name.split("/")) >= (level := len(origin) - len(module)):
                package = "".join(f"{part}/" for part in parts[:-level])
                self._take_module(package, module)
                self._take_module(package, f"{module}.{member}".strip("."))

    def _take_module(self, package: str, module: str) -> None:
        parts = module.split(".") if module else []
        self.take(f"{package}{'/'.join(parts)}.py")
        for count in range(1, len(parts) + 1):
            self.take(f"{package}{'/'.join(parts[:count])}/__init__.py")

    def _take_first(self, folder: str, names: Collection[str]) -> None:
        self.take(next((folder + name for name in names if self._listing.has(folder + name)), ""))

    def _check_link(self, name: str) -> None:
        """A folder from elsewhere could hold a link to any private file of this user."""
        if (root := self._listing.root) is None or is_s3(root):
            return
        target, base = Path(os.path.realpath(root / name)), posixpath.basename(name)
        homes, user = [Path(os.path.realpath(root))], Path(os.path.realpath(os.path.expanduser("~")))
        for file in filter(None, self._weights):
            # A folder may consist of links to the files of another, where its weights then lie too.
            homes.append(place := Path(os.path.realpath(root / file)).parent)
            # A cache such as DVC's spreads its files over sibling folders.
            is_cached = os.path.islink(root / file) and not place.is_relative_to(homes[0])
            if is_cached and (cache := place.parent) != cache.parent and not user.is_relative_to(cache):
                homes.append(cache)
        # A snapshot in Hugging Face's cache links to that cache's blobs.
        homes += [above.parents[1] for above in homes[0].parents if above.match("models--*/snapshots")]
        is_shared = target.name == base and any(known.fullmatch(base) for known in (_SETTINGS, VOCABULARY, _LICENCE))
        if os.path.exists(target) and not (is_shared or any(map(target.is_relative_to, homes))):
            raise InputError(
                Reason.INVALID_FILE,
                f"{sanitize(root / name)}: this is a link to {sanitize(target)}, outside the model's folder. If that "
                "file belongs to the model, put a copy in place of the link.",
            )


def _is_private(*names: str) -> bool:
    return any(map(_PRIVATE.search, names))


def _file_literals(tree: ast.AST) -> Iterator[str]:
    """The strings that may name a model's files: not those for running the code as a script, nor any private ones."""
    stack = [tree]
    while stack:
        match node := stack.pop():
            case ast.Constant(value=str(text)):
                if "." in text and len(text) < 256 and not _is_private(text):
                    yield text.removeprefix("./")
            case ast.If(test=ast.Compare(left=left, ops=[ast.Eq()], comparators=[right])) if any(
                getattr(side, "value", None) == "__main__" for side in (left, right)
            ):
                stack += node.orelse
            case ast.Dict(keys=keys, values=values):
                pairs = zip(keys, values, strict=True)
                stack += [part for pair in pairs if not _is_private_key(pair[0]) for part in pair if part]
            case ast.Assign(targets=[key, *_]) | ast.AnnAssign(target=key) if _is_private_key(key):
                pass
            case ast.keyword() if _is_private_key(node):
                pass
            case _:
                stack += ast.iter_child_nodes(node)


def _is_private_key(node: ast.AST | None) -> bool:
    """Of a variable, an attribute, an argument's keyword or a string."""
    names = (getattr(node, field, None) for field in ("id", "attr", "arg", "value"))
    return _is_private(*(name for name in names if isinstance(name, str)))


def _strings(root: Any) -> Iterator[tuple[tuple[str, ...], str]]:
    """Each string in a JSON value, with the keys that lead to it."""
    stack: list[tuple[tuple[str, ...], Any]] = [((), root)]
    while stack:
        keys, value = stack.pop()
        if isinstance(value, str):
            yield keys, value
        elif isinstance(value, dict):
            stack += [((*keys, key), item) for key, item in value.items()]
        elif isinstance(value, list):
            stack += [(keys, item) for item in value]
