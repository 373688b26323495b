"""The files of a model's folder, on disk, on S3 or on the Hugging Face Hub, and what their names say."""

import json
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from fnmatch import translate
from pathlib import Path
from typing import Any, NamedTuple

from restride import limits
from restride.errors import Error, InputError, sanitize
from restride.io.memory_map import read_chunks, reading
from restride.io.s3 import is_file, is_folder
from restride.reasons import Reason

CONFIG = "config.json"
WEIGHTS_KEY = "transformers_weights"
"""The key with which a config names its weights file."""

STANDARD_NAME = re.compile(r"(model|diffusion_pytorch_model|pytorch_model)(\.[\w-]+)?\.(safetensors|bin)(\.index.*)?")
VARIANT = re.compile(r"\.(fp8|fp16|bf16|fp32|ema|non_ema)(?=[.-])")
SHARD_NAME = re.compile(r"-\d+-of-0*(?:[2-9]|[1-9]\d+)\.")
RANK_METADATA = re.compile(r"__\d+\.metadata")
RANK_MODEL = re.compile(r"model_world_size_(?P<world>[1-9][0-9]{0,8})_rank_[0-9]+\.pt")
NAME_RANKS = "Call each rank's file model_world_size_W_rank_R.pt, for rank R of W, and name their folder."
TRAINING_STATE = re.compile(
    r"(optimizer|scheduler|scaler|rng_state|random_states|trainer_state|training_args)([_.-][\w-]+)?\.\w+"
)


def any_of(patterns: str) -> re.Pattern[str]:
    """Matches a name that fits one of these shell patterns, which have spaces between them."""
    return re.compile("|".join(map(translate, patterns.split())))


GGUF_PART = re.compile(r"(?P<stem>.*)-(?P<number>[0-9]{5})-of-(?P<count>[0-9]{5})\.gguf")
VOCABULARY = any_of(
    """
    tokenizer*.json tokenizer.model tokenizer.model.v[0-9] *.tokenizer special_tokens_map.json added_tokens.json
    *vocab*.json vocab.txt vocab.bpe merges.txt bpe.codes dict.txt normalizer.json tekken.json tiktoken.model *.tiktoken
    *piece*.model spm*.model *.spm emoji.json byte_maps.json word_pronunciation.json word_shape.json alphabet.json
    idf.json chat_template.jinja chat_template.json
    """
)


class Listing(NamedTuple):
    subject: str
    """The folder, as the user named it."""
    names: Collection[str]
    """Its files, with / in the names of those in its subfolders. Of a folder on disk, only those that may be models."""
    fetch: Callable[[str], Path]
    """Gives the local path of one of them."""
    is_local: bool = True
    """False if `fetch` may have to download the file."""
    root: Path | None = None
    """Set for a folder on disk or on S3."""
    doubt: Error | None = None
    """Why `names` may lack some of the folder's files."""

    def entries(self, folder: str) -> list[str]:
        """What lies directly in `folder`, which is empty or ends in /, as do the subfolders among the result."""
        if self.root is None:
            inside = (name.removeprefix(folder).partition("/") for name in self.names if name.startswith(folder))
            return sorted({folder + first + slash for first, slash, _ in inside})
        if folder and not is_folder(self.root / folder):
            return []
        with reading(path := self.root / folder):
            paths = list(path.iterdir())
        return sorted(f"{folder}{own.name}/" if is_folder(own) else folder + own.name for own in paths)

    def has(self, name: str) -> bool:
        """Whether there is such a file. A link that leads nowhere counts, so that reading it says so."""
        if self.root is None:
            return name in self.names
        return is_file(self.root / name)

    def subfolder(self, folder: str) -> "Listing":
        """Of a repository."""
        prefix = f"{folder}/" if folder else ""
        names = {name.removeprefix(prefix) for name in self.names if name.startswith(prefix)}
        return self._replace(names=names, fetch=lambda name: self.fetch(prefix + name))


def on_disk(subject: str, folder: Path) -> Listing:
    listing = Listing(subject, (), folder.joinpath, root=folder)
    return listing._replace(names={name for name in listing.entries("") + listing.entries("onnx/") if name[-1] != "/"})


def read_config(path: Path) -> str:
    """The text of a JSON file."""
    with reading(path):
        limits.HEADER_BYTES.check(path.stat().st_size)
    content = b"".join(read_chunks(path))
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise InputError(
            Reason.INVALID_CONFIG,
            f"{sanitize(path)}: byte {error.start} is 0x{error.object[error.start]:02x}, which is not valid "
            f"{error.encoding.upper()}. Save the file as UTF-8.",
        ) from None


def config_value(text: str, key: str) -> Any:
    """None if the key is missing. A config that is no JSON object is refused by whatever needs all of it."""
    with suppress(ValueError, RecursionError, AttributeError):
        return json.loads(text).get(key)
    return None
