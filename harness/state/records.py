"""What the ranks write down during a phase, for the checks to read afterwards."""

from __future__ import annotations

import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from harness.state.pieces import Piece, assemble
from harness.state.snapshot import Snapshot

FRESH = "fresh"  # the moment before a checkpoint is loaded; every other moment is the number of steps taken


class NewtonSchulzCall(NamedTuple):
    given: torch.Tensor
    result: torch.Tensor  # in the precision that the iteration ran in
    in_fp32: torch.Tensor | None = None  # where that was a half: what the same function makes of `given` in fp32


@dataclass
class RankRecord:
    """One rank's state at one moment, and what it saw of the step that led there."""

    state: list[Piece]
    gradients: list[Piece] = field(default_factory=list)
    newton_schulz: tuple[NewtonSchulzCall, ...] = ()
    newton_schulz_dtype: torch.dtype = torch.float32  # of the last call, so it says only whether halves were used
    loss: float = 0.0
    gradient_norm: float | None = None


@dataclass
class Moment:
    """Every rank's record of one moment, assembled."""

    state: Snapshot
    gradients: Snapshot  # as the optimizer received them: reduced, unscaled and clipped
    newton_schulz: list[NewtonSchulzCall]
    iterates_in_halves: bool
    loss: float
    gradient_norms: list[float]  # as each rank's engine reports it


def record_path(folder: Path, moment: int | str, rank: int) -> Path:
    return folder / f"state-{moment}-rank{rank}.pickle"


def write_record(folder: Path, moment: int | str, rank: int, record: RankRecord) -> None:
    path = record_path(folder, moment, rank)
    unfinished = path.with_suffix(".part")
    with unfinished.open("wb") as file:
        _TensorPickler(file, protocol=5).dump(record)
    unfinished.rename(path)


def read_moment(folder: Path, moment: int | str, ranks: int) -> Moment | None:
    """None if some rank did not get as far as `moment`."""
    records: list[RankRecord] = []
    for rank in range(ranks):
        try:
            with record_path(folder, moment, rank).open("rb") as file:
                records.append(pickle.load(file))
        except FileNotFoundError:
            return None
    return Moment(
        state=assemble(piece for record in records for piece in record.state),
        gradients=assemble(piece for record in records for piece in record.gradients),
        newton_schulz=[call for record in records for call in record.newton_schulz],
        iterates_in_halves=any(record.newton_schulz_dtype != torch.float32 for record in records),
        loss=sum(record.loss for record in records) / ranks,
        gradient_norms=[record.gradient_norm for record in records if record.gradient_norm is not None],
    )


class _TensorPickler(pickle.Pickler):
    """Writes a tensor's own bytes. torch's way is ten times slower for small ones and writes a view's whole storage."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        if value.numel() == 0:
            return _tensor, (None, value.dtype, tuple(value.shape))
        content = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        return _tensor, (pickle.PickleBuffer(content.data), value.dtype, tuple(value.shape))


def _tensor(content: bytearray | None, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype) if content is None else torch.frombuffer(content, dtype=dtype).view(shape)
