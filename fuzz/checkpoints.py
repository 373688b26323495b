"""Any bytes as a pickle, and changes to a PyTorch file, a folder of DTensors and a distributed checkpoint."""

import io
import pickle
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path

from fuzz.requests import Below
from restride.formats.pytorch import distributed, dtensors, format, loading, nesting
from restride.formats.source import Opening

_OPENING = Opening(lambda _: {}, lambda path: format.read(path, _OPENING))
_NUMBERS = [0, 1, 2, 3, 4, 6, -1, 1 << 40, 1 << 70, None, "", "..", (), (1,)]


class _Code(bytes):
    """Opcodes."""


def _made(name: str, *arguments: object, state: object = None) -> _Code:
    built = b"" if state is None else _code(state) + pickle.BUILD
    return _Code(_named(name) + _code(arguments) + pickle.REDUCE + built)


def _named(name: str) -> _Code:
    return _Code(pickle.GLOBAL + "{}\n{}\n".format(*name.rsplit(".", 1)).encode())


def _code(value: object) -> bytes:
    if isinstance(value, dict):
        return pickle.MARK + b"".join(_code(item) for pair in value.items() for item in pair) + pickle.DICT
    if isinstance(value, tuple):
        return pickle.MARK + b"".join(map(_code, value)) + pickle.TUPLE
    return value if isinstance(value, _Code) else pickle.dumps(value, 2)[2:-1].removesuffix(b"q\0")


def _archive(pickled: bytes) -> bytes:
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", pickled + pickle.STOP)
        archive.writestr("archive/data/0", bytes(24))
    return file.getvalue()


def _files(vary: Callable[[object], object]) -> dict[str, bytes]:
    """A matrix of 4 rows in two halves, stored in each way. `vary` may change any of its values."""

    def varied(*values: object) -> tuple[object, ...]:
        return tuple(map(vary, values))

    storage = _Code(_code(("storage", _named("torch.FloatStorage"), *varied("0", "cpu", 6))) + pickle.BINPERSID)
    half = _made("torch._utils._rebuild_tensor_v2", storage, vary(0), varied(2, 3), varied(1, 2), False, {})
    chunk, float32 = _archive(half), _named("torch.float32")
    files, chunks, places = {"m.pt": _archive(_code({"model": {"w": half}})), "0.distcp": chunk * 2}, [], {}
    for rank in range(2):
        start, span = varied(2 * rank, 0), varied("0.distcp", rank * len(chunk), len(chunk))
        chunks.append(_made("dcp.Chunk", state={"offsets": start, "sizes": varied(2, 3)}))
        place = _made("dcp.Place", state=dict(zip(("relative_path", "offset", "length"), span, strict=True)))
        places[_made("dcp.Index", state={"fqn": "model.w", "offset": start})] = place
        mesh = _made("torch.Mesh", state={"_coordinate_on_dim": varied(rank)})
        placement = _made("torch._StridedShard", state={"dim": vary(0), "split_factor": vary(2)})
        state = {"_local_tensor": half, "_spec": _made("torch.Spec", state={"mesh": mesh, "placements": (placement,)})}
        kind, rebuild = _named("torch.DTensor"), _named("torch._utils._rebuild_wrapper_subclass")
        share = _made("torch._tensor._rebuild_from_type_v2", rebuild, kind, (kind, float32, varied(4, 3)), state)
        files[f"model_world_size_2_rank_{rank}.pt"] = _archive(_code({"w": share}))
    entry = {"properties": _made("dcp.Properties", state=(float32,)), "size": varied(4, 3), "chunks": tuple(chunks)}
    metadata = {
        "state_dict_metadata": {"model.w": _made("dcp.Tensor", state=entry)},
        "planner_data": {"model.w": varied("model", "w")},
        "storage_data": places,
    }
    return files | {".metadata": _made("dcp.Metadata", state=metadata) + pickle.STOP}


def search_pickle(content: bytes) -> None:
    with loading.parsing():
        root = loading.saved_object(io.BytesIO(content))
    nesting.model_tensors(root, None)


def read_changed_checkpoint(below: Below) -> int:
    """Gives the number of elements that it read."""
    module, name = [(format, "m.pt"), (distributed, ".metadata"), (dtensors, "model_world_size_2_rank_0.pt")][below(3)]
    files = _files(lambda value: _NUMBERS[below(len(_NUMBERS))] if below(32) == 31 else value)
    content = bytearray(files[changed := [name, "0.distcp"][below(2)]])
    for _ in range(below(3)):
        content[below(len(content))] = below(256)
    with tempfile.TemporaryDirectory() as folder:
        for file, own in (files | {changed: content}).items():
            Path(folder, file).write_bytes(own)
        tensors = module.read(Path(folder, name), _OPENING).tensors
        return sum(tensor.read().size for tensor in tensors if max(tensor.shape, default=0) < 100)
