"""Publishes one version from all the ranks of a torch job. Each sends its own pieces, and the first commits.

The ranks tell each other only names, digests and errors, through a gloo group that nothing else uses: the trainer's own
groups may be busy in another thread. Every rank takes part in every exchange, even one whose own work has failed.
"""

import math
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

from restride.api.store.snapshots import Piece
from restride.arrays.distributed import is_dtensor
from restride.arrays.trees import flattened, is_module, is_tree
from restride.errors import Error, InputError, error_context, prefixed, sanitize
from restride.formats.pytorch.chunks import STATISTICS
from restride.mapping.pieces import Region, tiling
from restride.pipeline.memory import settled
from restride.reasons import Reason
from restride.tensors.spec import spec_of
from restride.v1.model_pb2 import PublishHeader, PublishResponse

Given = TypeVar("Given")
Result = TypeVar("Result")

Send = Callable[[PublishHeader, Sequence[Piece]], PublishResponse]
"""Makes one call of Publish, with the items of the header's files and of these pieces."""

_BEAT_SECONDS = 1.0

_idle: dict[float | None, list["weakref.ref[Any]"]] = {}
"""Groups by their timeout. Each holds sockets, so it is used again, for as long as torch keeps it."""


def with_ranks(source: Any) -> tuple[Any, bool]:
    """The source, which can now be read again, and whether it holds DTensors.

    This is told before anything can be refused, so that a rank which refuses still joins the others.
    """
    if not (
        is_tree(source)
        and "torch.distributed.tensor" in sys.modules
        and sys.modules["torch"].distributed.is_initialized()
    ):
        return source, False
    source = settled("the model", source) if isinstance(source, Iterator) else source
    tensors = source.parameters() if is_module(source) else ()
    return source, any(map(is_dtensor, tensors)) or any(map(is_dtensor, flattened("the model", source).values()))


class Ranks:
    """All ranks make it at the same point of their program, and close it at the same point."""

    def __init__(self, timeout_seconds: float | None) -> None:
        self._torch, self._timeout_seconds = sys.modules["torch.distributed"], timeout_seconds
        self._group: Any = None
        while self._group is None and _idle.get(timeout_seconds):
            with suppress(ValueError):  # It may have been destroyed.
                group = _idle[timeout_seconds].pop()()
                self._group = group if group is not None and self._torch.get_backend(group) else None
        if self._group is None:
            timeout = None if timeout_seconds is None else timedelta(seconds=timeout_seconds)
            try:
                self._group = self._torch.new_group(backend="gloo", timeout=timeout)
            except RuntimeError as error:
                raise _lost(error) from None
        self.rank, self._count = self._torch.get_rank(), self._torch.get_world_size()

    def close(self) -> None:
        if self._group is not None:
            _idle.setdefault(self._timeout_seconds, []).append(weakref.ref(self._group))
        self._group = None

    @property
    def is_lost(self) -> bool:
        return self._group is None

    def exchange(self, work: Callable[[], Given], decide: Callable[[list[Given]], Sequence[Result]]) -> Result:
        """Every rank works, and the first then decides each one's result. If any of that fails, all raise."""
        own, failure = self._in_step(work)
        given: list[Any] = [None] * self._count
        self._call(self._torch.gather_object, own, None if self.rank else given, dst=0)

        def decision() -> Sequence[Result]:
            for rank, error in enumerate(given):
                if isinstance(error, Error):
                    raise prefixed(f"rank {rank}", error)
            return () if self.rank else decide(given)

        outcome, undecided = self._in_step(decision)
        results = [outcome] * self._count if isinstance(outcome, Error) else list(outcome)
        self._call(self._torch.scatter_object_list, received := list[Any]([None]), results or None, src=0)
        if (failure := failure or undecided) and not isinstance(failure, Error):
            raise failure
        if isinstance(received[0], Error):
            raise received[0]
        return received[0]  # type: ignore[no-any-return]

    def _in_step(self, work: Callable[[], Any]) -> tuple[Any, Exception | None]:
        """As `_attempt`, once all ranks have finished. Those at work say so, and only a silent one times out."""
        beat_seconds = min(_BEAT_SECONDS, (self._timeout_seconds or math.inf) / 4)
        with ThreadPoolExecutor(1, "restride-rank") as pool:
            done, working = pool.submit(_attempt, work), sys.modules["torch"].ones(1, device="cpu")
            while working.item():
                working.fill_(len(wait([done], beat_seconds).not_done))
                self._call(self._torch.all_reduce, working)
            return done.result()

    def _call(self, collective: Callable[..., object], *given: object, **root: int) -> None:
        try:
            return collective(*given, **root, group=self._group)  # type: ignore[return-value]
        except RuntimeError as error:
            cause = str(error)
        # Closing its sockets also ends the wait of the ranks that are left.
        group, self._group = self._group, None
        with suppress(RuntimeError, ValueError):
            self._torch.destroy_process_group(group)
        del group
        raise _lost(cause)


def _attempt(work: Callable[[], Any]) -> tuple[Any, Exception | None]:
    """The result, or an error that can be sent to other ranks. Also the exception itself."""
    try:
        return work(), None
    except Error as error:
        return error, error
    except Exception as error:
        return Error(Reason.RANK_FAILED, f"{type(error).__name__}: {sanitize(error)}", "ABORTED"), error


def _lost(cause: object) -> Error:
    return Error(
        Reason.RANK_FAILED,
        f"another rank has stopped, or did not join this publish in time ({sanitize(cause)}). With DTensors, every "
        "rank of the job must make the call. `versions` shows whether the version was made.",
        "ABORTED",
    )


class _Offer(NamedTuple):
    header: bytes
    """With only what the ranks must agree on or join."""
    pieces: list[tuple[str, Region, bytes]]


def publish_together(ranks: Ranks, prepared: Callable[[], tuple[PublishHeader, Sequence[Piece]]], send: Send) -> int:
    """`prepared` raises if this rank has nothing to offer."""

    def offer() -> _Offer:
        header, pieces = prepared()
        shared = PublishHeader(name=header.name, tensors=header.tensors, files={"evidence": header.files.evidence})
        if header.HasField("step"):
            shared.step = header.step
        return _Offer(
            shared.SerializeToString(deterministic=True), [(own.name, own.region, own.digest) for own in pieces]
        )

    assigned = ranks.exchange(offer, lambda offers: _assigned(prepared()[0], offers))
    header, pieces = prepared()
    try:
        return _store(ranks, header, [pieces[index] for index in assigned], send)
    except Error as error:
        if error.reason != Reason.BASE_CHANGED:
            raise
    header.shares_nothing = True
    return _store(ranks, header, [pieces[index] for index in assigned], send)


def _store(ranks: Ranks, header: PublishHeader, pieces: Sequence[Piece], send: Send) -> int:
    part_ids: list[str] = []

    def upload() -> list[str]:
        part = PublishHeader(
            name=header.name, sends_items=True, force=header.force, shares_nothing=header.shares_nothing
        )
        if header.HasField("step"):
            part.step = header.step
        indices = {name: index for index, name in enumerate(dict.fromkeys(piece.name for piece in pieces))}
        part.tensors.extend(
            sorted((own for own in header.tensors if own.name in indices), key=lambda own: indices[own.name])
        )
        for piece in pieces:
            part.part.pieces.add(tensor=indices[piece.name], start=piece.region.start, shape=piece.region.shape)
        if pieces:
            part_ids.append(send(part, pieces).part_id)
        return part_ids

    def commit(parts: list[list[str]]) -> list[int]:
        header.part_ids[:] = [part_id for own in parts for part_id in own]
        return [send(header, ()).version] * len(parts)

    try:
        return ranks.exchange(upload, commit)
    except Exception:
        if part_ids:
            with suppress(Error):  # The store collects it after a day.
                send(PublishHeader(name=header.name, sends_items=True, part_ids=part_ids, abandons_parts=True), ())
        raise


def _assigned(header: PublishHeader, offers: Sequence[_Offer]) -> list[list[int]]:
    """Which of its pieces each rank sends. Adds to the header the tensors that only other ranks have."""
    _join_headers(header, offers)
    holders: dict[tuple[str, Region], tuple[int, bytes]] = {}
    regions: dict[str, list[Region]] = {named.name: [] for named in header.tensors if not named.HasField("tied_to")}
    assigned: list[list[int]] = [[] for _ in offers]
    for rank, offer in enumerate(offers):
        for index, (name, region, digest) in enumerate(offer.pieces):
            first, expected = holders.setdefault((name, region), (rank, digest))
            if first == rank:
                assigned[rank].append(index)
                regions[name].append(region)
            elif digest != expected and name.rpartition(".")[2] not in STATISTICS:
                raise InputError(
                    Reason.SHARDS_MISMATCH,
                    f"ranks {first} and {rank} hold different values for the same elements of {sanitize(name)}. If it "
                    "is divided among the ranks, make it a DTensor. If each rank has its own, leave it out.",
                )
    for named in header.tensors:
        if named.name in regions and (spec := spec_of(named.tensor).addressable()).length:
            with error_context(named.name):
                tiling(spec.shape, sorted(regions[named.name]))
    return assigned


def _join_headers(header: PublishHeader, offers: Sequence[_Offer]) -> None:
    """The stages of a pipeline have different tensors."""
    known = {named.name: named for named in header.tensors}
    layers, seen = {layer.name for layer in header.files.evidence.layers}, {offers[0].header}
    for rank, offer in enumerate(offers):
        if offer.header in seen:
            continue
        seen.add(offer.header)
        other = PublishHeader.FromString(offer.header)
        if (other.name, other.step, other.HasField("step")) != (header.name, header.step, header.HasField("step")):
            message = f"rank {rank} publishes step {other.step} of {other.name}, but rank 0 step {header.step} of"
            raise InputError(Reason.SHARDS_MISMATCH, f"{message} {header.name}. Make the same call on every rank.")
        for named in other.tensors:
            if named.name not in known:
                header.tensors.append(known.setdefault(named.name, named))
            elif named != known[named.name]:
                message = (
                    f"rank {rank} has {sanitize(named.name)} with another shape, dtype or tie than an earlier rank."
                )
                raise InputError(Reason.SHARDS_MISMATCH, f"{message} Give every rank the same model.")
        header.files.evidence.layers.extend(layer for layer in other.files.evidence.layers if layer.name not in layers)
        layers.update(layer.name for layer in other.files.evidence.layers)
