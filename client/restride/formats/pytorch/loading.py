"""Loads a checkpoint with torch's own loader, in the mode that runs no code.

A training loop saves more than tensors: a learning rate as a NumPy scalar, its arguments as a Namespace. torch's
restricted loader refuses such a file, because making these objects would run their code. So each name that the pickle
mentions is allowed, but bound to a stand-in that only keeps its arguments. Nothing is imported, and nothing runs.

That loader adds items only to real dicts and lists. A pass over the opcodes therefore notes which names make objects
that are given items, such as `defaultdict`, and their stand-ins make a plain dict or list.
"""

import pickle
import pickletools
import re
import threading
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from restride import limits
from restride.errors import Error, InputError, sanitize
from restride.reasons import Reason

# Before this version, a crafted checkpoint could run code even with `weights_only` (CVE-2026-24747).
_SAFE_VERSION = "2.10"

# What torch says of a pickle that only the unrestricted loader takes. 149 opens a pickle of protocol 4 or 5.
_NEEDS_CODE = re.compile(r"GLOBAL (\S+)|TorchScript|legacy \.tar format|Unsupported operand 149|must be imported")
_DISTRIBUTED_TENSORS = ("DTensor", "ShardedTensor")
# Before 1.6, a checkpoint was a magic number, a version, a description of the system, and then the object.
_LEGACY_PICKLES = 4
# torch's loader compares each call with every allowed global.
_GLOBALS = limits.Limit("globals", 1000, "different classes and functions in a checkpoint")
# torch keeps the allowed globals in one set for the whole process.
_allowing = threading.Lock()

Container = Callable[[], object] | None
_CONTAINERS: dict[str, Container] = {"SETITEM": OrderedDict, "SETITEMS": OrderedDict, "APPEND": list, "APPENDS": list}
_GETATTR = "builtins.getattr"
_KEEPS_ITS_NAME = {"REDUCE", "NEWOBJ", "BUILD", *_CONTAINERS}


def import_torch(purpose: str) -> Any:
    found = ""
    with suppress(ImportError):
        import torch

        if torch.torch_version.TorchVersion(str(torch.__version__)) >= _SAFE_VERSION:
            return torch
        found = f", but {sanitize(torch.__version__)} is installed"
    raise Error(
        Reason.MISSING_DEPENDENCY,
        f"{purpose} needs torch {_SAFE_VERSION} or later{found}. Run: pip install 'torch>={_SAFE_VERSION}'",
    )


def load_checkpoint(torch: Any, path: Path) -> Any:
    """What was saved, with an `Opaque` for each object that only its own code could make."""
    try:
        return _load(torch, path)
    except Exception as error:  # A damaged pickle fails in whatever way the unpickler happens to.
        refusal = _refusal(error)
    named = _named_globals(torch, path)
    for name in named:
        if name.startswith("torch.distributed.") and (kind := name.rpartition(".")[2]) in _DISTRIBUTED_TENSORS:
            raise distributed_tensors(kind)
    if refusal.reason == Reason.PICKLE_NEEDS_CODE and named:
        _GLOBALS.check(len(named))
        # torch's own list comes first, so the stand-ins for what makes tensors are never used.
        with suppress(Exception), _allowing, torch.serialization.safe_globals(stand_ins(named)):
            return _load(torch, path)
    raise refusal


def needs_code(names: Iterable[str]) -> InputError:
    return InputError(
        Reason.PICKLE_NEEDS_CODE,
        f"it cannot be loaded without letting its pickle run code ({sanitize(', '.join(names))}), which Restride "
        "never does. Save the weights alone: torch.save(model.state_dict(), path)",
    )


def distributed_tensors(kind: str) -> InputError:
    return InputError(
        Reason.UNSUPPORTED_TENSOR,
        f"it holds {kind}s, each of which is one rank's share of a tensor. Save the whole model, from "
        "torch.distributed.checkpoint.state_dict.get_model_state_dict(model, "
        "options=StateDictOptions(full_state_dict=True, cpu_offload=True)).",
    )


def _load(torch: Any, path: Path) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # torch hands a path that ends in .safetensors to another library, whatever the file holds.
        if _can_be_mapped(path) and path.suffix != ".safetensors":
            return torch.load(str(path), map_location="cpu", weights_only=True, mmap=True)
        with path.open("rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True, mmap=False)


def _can_be_mapped(path: Path) -> bool:
    """Only the zip format, torch's default since 1.6. If it was zipped again, torch would map compressed bytes."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return all(member.compress_type == zipfile.ZIP_STORED for member in archive.infolist())


def _refusal(error: Exception) -> InputError:
    needed = _NEEDS_CODE.search(str(error))
    if needed and isinstance(error, pickle.UnpicklingError | RuntimeError):
        is_new_protocol = needed[0].startswith("Unsupported operand")
        return needs_code(
            ["torch's safe loader lacks protocols 4 and 5" if is_new_protocol else needed[1] or needed[0]]
        )
    cause = str(error).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0] or type(error).__name__
    return InputError(Reason.INVALID_FILE, f"the checkpoint is damaged or truncated: {sanitize(cause)}")


def _named_globals(torch: Any, path: Path) -> dict[str, Container]:
    """By the names that torch looks them up under. Empty if the pickle cannot be read."""
    found: dict[tuple[str, str], Container] = {}
    with suppress(Exception):  # zip's codecs fail in ways of their own.
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                [member] = (name for name in archive.namelist() if name.partition("/")[2] == "data.pkl")
                with archive.open(member) as file:
                    found = named_globals(file)
        else:
            with path.open("rb") as file:
                found = [named_globals(file) for _ in range(_LEGACY_PICKLES)][-1]
    # A pickle of protocol 2 has the names of Python 2, such as __builtin__.
    names, modules = torch._utils.NAME_MAPPING, torch._utils.IMPORT_MAPPING
    return {
        ".".join(names.get((module, name)) or (modules.get(module, module), name)): container
        for (module, name), container in found.items()
    }


class Opaque:
    """Stands for an object that was not made."""

    name = ""
    """Of its class, or of the function that would have made it."""
    contents: list[object]
    """Its arguments and its state."""

    def __setstate__(self, state: object) -> None:
        self.contents.append(state)

    def __repr__(self) -> str:
        return f"<{self.name}>"


def stand_ins(named: Mapping[str, Container]) -> list[tuple[type, str]]:
    """A stand-in for each name, in the form that torch's `safe_globals` takes."""
    made = {name: _stand_in(name, container) for name, container in named.items()}
    if _GETATTR in named:
        # A pickle reaches a nested class or a method through getattr, and then calls the result.
        attribute = made[f"{_GETATTR}()"] = made[_GETATTR]
        made[_GETATTR] = _stand_in(_GETATTR, lambda: attribute)
    return [(each, name) for name, each in made.items()]


def _stand_in(name: str, container: Container) -> type:
    def new(cls: type, *arguments: object) -> object:
        if container:
            return container()
        opaque: Opaque = object.__new__(cls)
        opaque.contents = list(arguments)
        return opaque

    return type("StandIn", (Opaque,), {"name": name, "__new__": new})


def named_globals(pickle: IO[bytes]) -> dict[tuple[str, str], Container]:
    """The (module, name) pairs in the next pickle of a file, each with the container that its objects are used as.

    Raises ValueError or LookupError if the pickle is malformed.
    """
    found: dict[tuple[str, str], Container] = {}
    # The stack of the pickle machine, with each object reduced to the global that made it, or to None.
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}
    for opcode, argument, _ in pickletools.genops(pickle):
        if opcode.name == "MARK":
            marks.append(len(stack))
        elif opcode.name == "GLOBAL":
            module, _, name = str(argument).partition(" ")
            found.setdefault((module, name), None)
            stack.append((module, name))
        elif opcode.name.endswith("PUT"):
            memo[argument] = stack[-1]
        elif opcode.name.endswith("GET"):
            stack.append(memo[argument])
        else:
            taken = opcode.stack_before
            if pickletools.markobject in taken:
                del stack[marks.pop() :]
                taken = taken[: taken.index(pickletools.markobject)]
            operands = [stack.pop() for _ in taken]
            maker = operands[-1] if opcode.name in _KEEPS_ITS_NAME else None
            if maker and opcode.name in _CONTAINERS:
                found[maker] = _CONTAINERS[opcode.name]
            stack += [maker] * len(opcode.stack_after)
    return found
