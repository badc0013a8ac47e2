"""What the ranks write down during a phase, for the checks to read.

A rank's record of one moment is a pickle, in which each large tensor is the name of a safetensors file, or a digest.
"""

from __future__ import annotations

import itertools
import os
import pickle
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from harness.state.compare import same_bits
from harness.state.digests import always_fits_fp32, digest_of_part
from harness.state.large import LARGE_BYTES, TensorFile
from harness.state.names import BUFFER, MASTER, WORKING, MomentName
from harness.state.pieces import Piece, assemble
from harness.state.snapshot import Snapshot
from harness.state.stretches import byte_view

_TENSORS = "tensors"


class Call(NamedTuple):
    """A call of a function inside an optimizer's step, which that optimizer's family checks on its own."""

    given: Any
    result: Any  # in the precision that the function worked in
    in_fp32: Any = None  # where that was a half: what the same function makes of `given` in fp32


@dataclass
class RankRecord:
    """One rank's state at one moment, and what it saw of the step that led there."""

    state: list[Piece] = field(default_factory=list)
    gradients: list[Piece] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    calls_in_halves: bool = False
    loss: float = 0.0
    gradient_norm: float | None = None


@dataclass
class Moment:
    """Every rank's record of one moment, assembled."""

    state: Snapshot
    gradients: Snapshot  # as the optimizer received them: reduced, unscaled and clipped. With any experts' routes
    calls: list[Call]
    calls_in_halves: bool
    loss: float
    gradient_norms: list[float]  # as each rank's engine reports it

    def drop_step(self) -> list[Path]:
        """Lets go of all but the state, and returns the files."""
        files = [value.path for value in itertools.chain(*self.calls) if isinstance(value, TensorFile)]
        files += self.gradients.drop()
        self.gradients, self.calls = Snapshot(), []
        return files


class RecordWriter:
    """Writes each large tensor as it is given, so that a rank holds no copy of it."""

    def __init__(self, folder: Path, rank: int, large_bytes: int | None = None) -> None:
        self.folder, self.rank = folder, rank
        self.large_bytes = large_bytes or LARGE_BYTES
        self.pending = RankRecord()
        self._written: dict[int, tuple[Any, Any]] = {}  # by id: a value of the state, and what stands for it
        self._numbers = itertools.count()

    def add_gradients(self, pieces: Iterable[Piece]) -> None:
        self.pending.gradients += [piece._replace(value=self._kept(piece.value, copy=True)) for piece in pieces]

    def add_call(self, call: Call) -> None:
        self.pending.calls.append(Call(*(self._kept(value, copy=True) for value in call)))
        self.pending.calls_in_halves = call.result.dtype != torch.float32

    def finish(
        self, moment: MomentName, state: Iterable[Piece], by_digest: Callable[[Piece], bool] = lambda _: False
    ) -> None:
        """`by_digest` says of which large pieces a digest will do. They must not be TP shards."""
        for piece in state:
            value = piece.value
            has_digest = self._is_large(value) and piece.shape is not None and always_fits_fp32(value.dtype)
            if has_digest and piece.key[1] != BUFFER and by_digest(piece):
                self.pending.state.append(piece._replace(value=digest_of_part(value, piece.region.start)))
            else:
                self.pending.state.append(piece._replace(value=self._kept_once(value)))
        dump(self.pending, record_path(self.folder, moment, self.rank))
        self.pending, self._written = RankRecord(), {}

    def sharing_weights(self, state: list[Piece], is_shared: Callable[[str], bool]) -> list[Piece]:
        """For ranks that each hold all the working weights. In fp32 these should be the master weights over again.

        A rank then gives a digest of the whole, and values only where it holds the master: the master's own, which
        are written once, if the two are equal.
        """
        masters = {piece.key[0]: piece for piece in state if piece.key[1] == MASTER}
        pieces = []
        for piece in state:
            (name, kind), value = piece.key, piece.value
            if not (kind == WORKING and is_shared(name) and self._is_large(value) and value.dtype == torch.float32):
                pieces.append(piece)
                continue
            pieces.append(piece._replace(value=digest_of_part(value, 0)))
            if master := masters.get(name):
                own = value[master.region.start : master.region.start + master.region.count]
                is_same = master.value.dtype == own.dtype and same_bits(own, master.value.to(own.device))
                pieces.append(master._replace(key=piece.key, value=self._kept_once(master.value if is_same else own)))
        return pieces

    def _is_large(self, value: Any) -> bool:
        is_real_tensor = isinstance(value, torch.Tensor) and not value.is_complex()
        return is_real_tensor and value.numel() > 1 and value.nbytes >= self.large_bytes

    def _kept_once(self, value: Any) -> Any:
        if id(value) not in self._written:
            self._written[id(value)] = value, self._kept(value, copy=False)
        return self._written[id(value)][1]

    def _kept(self, value: Any, copy: bool) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if not self._is_large(value):
            return value.detach().clone() if copy else value
        (self.folder / _TENSORS).mkdir(exist_ok=True)
        return TensorFile.write(self.folder / _TENSORS / f"rank{self.rank}-{next(self._numbers)}.safetensors", value)


def record_path(folder: Path, moment: MomentName, rank: int) -> Path:
    return folder / f"state-{moment}-rank{rank}.pickle"


def read_moment(
    folder: Path, moment: MomentName, ranks: int, assemble_state: Callable[[Iterable[Piece]], Snapshot] = assemble
) -> Moment | None:
    """None if some rank has not got as far as `moment`."""
    try:
        os.close(os.open(folder, os.O_RDONLY))  # NFS then forgets that a file was missing a moment ago
        records: list[RankRecord] = [load(record_path(folder, moment, rank)) for rank in range(ranks)]
    except FileNotFoundError:
        return None
    return Moment(
        state=assemble_state(piece for record in records for piece in record.state),
        gradients=assemble(piece for record in records for piece in record.gradients),
        calls=[call for record in records for call in record.calls],
        calls_in_halves=any(record.calls_in_halves for record in records),
        loss=sum(record.loss for record in records) / ranks,
        gradient_norms=[record.gradient_norm for record in records if record.gradient_norm is not None],
    )


def remove_records(folder: Path) -> None:
    for path in folder.glob("state-*.pickle"):
        path.unlink()
    shutil.rmtree(folder / _TENSORS, ignore_errors=True)


def dump(value: Any, path: Path) -> None:
    unfinished = path.with_suffix(".part")
    with unfinished.open("wb") as file:
        _TensorPickler(file, protocol=5).dump(value)
    unfinished.rename(path)


def load(path: Path) -> Any:
    with path.open("rb") as file:
        return pickle.load(file)


class _TensorPickler(pickle.Pickler):
    """Writes a tensor's own bytes. torch's way is ten times slower for small ones and writes a view's whole storage."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        if value.numel() == 0:
            return _tensor, (None, value.dtype, tuple(value.shape))
        content = byte_view(value).numpy()
        return _tensor, (pickle.PickleBuffer(content.data), value.dtype, tuple(value.shape))


def _tensor(content: bytearray | None, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype) if content is None else torch.frombuffer(content, dtype=dtype).view(shape)
