"""Moves between a whole tensor and its TP shards, by the maps that AutoTP records."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any

import torch

from harness.errors import CheckpointError
from harness.formats.contents import STOCK_CONVERTER
from harness.formats.files.stored import Fetch, fetcher_of
from harness.state.compare import same_bits

_Piece = dict[str, Any]  # its shape, and its offset and strides in the whole ("source") and in the shard ("dest")
_MAP_VERSION = 1
# A piece stored as s times the weight has a gradient of 1/s times the weight's. Each state scales by this power of s.
_SCALE_POWERS = {
    **dict.fromkeys(("fp32", "frozen", "ax"), 1),
    **dict.fromkeys(("exp_avg", "momentum_buffer", "grad_avg", "exp_inf", "prev"), -1),
    **dict.fromkeys(("exp_avg_sq", "max_exp_avg_sq", "square_avg", "sum"), -2),
}


@dataclass
class ShardMap:
    """One parameter's map. Each piece is a strided block of the whole tensor and of one rank's shard."""

    name: str
    description: dict[str, Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.description["logical_shape"])

    @property
    def ranks(self) -> dict[int, dict[str, Any]]:
        return {int(rank): held for rank, held in self.description["ranks"].items()}

    def shard_size(self, rank: int) -> int:
        return math.prod(self.ranks[rank]["shard_shape"])

    def scales_exactly(self) -> bool:
        """Whether joining the shards and splitting them again gives the same bits."""
        scales = (piece.get("scale", 1.0) for held in self.ranks.values() for piece in held["pieces"])
        return all(math.frexp(scale)[0] == 0.5 for scale in scales)

    def join(self, shards: dict[int, torch.Tensor], state: str) -> torch.Tensor:
        self.check_sizes({rank: len(shard) for rank, shard in shards.items()}, state)
        fetchers = {rank: fetcher_of(shard) for rank, shard in shards.items()}
        return self.join_part(fetchers, state, 0, math.prod(self.shape)).view(self.shape)

    def check_sizes(self, sizes: dict[int, int], state: str) -> None:
        for rank in self.ranks:
            if (size := sizes.get(rank, 0)) != self.shard_size(rank):
                raise self._error(state, f"TP rank {rank} holds {size} elements, and its map {self.shard_size(rank)}")

    def join_part(self, shards: dict[int, Fetch], state: str, start: int, stop: int) -> torch.Tensor:
        """A run of the flat whole tensor. Only the rows that it touches are fetched from each rank's shard."""
        pieces = [(rank, piece) for rank in self.ranks for piece in self._pieces(rank, "source", start, stop)]
        blocks = [_fetched(shards[rank], piece, "dest") for rank, piece in pieces]
        dtypes = {block.dtype for block in blocks}
        low, high = _window([piece for _, piece in pieces], "source", start, stop)
        window = torch.empty(high - low, dtype=dtypes.pop() if len(dtypes) == 1 else torch.float32)
        written = torch.zeros(len(window), dtype=torch.bool)
        for (rank, piece), block in zip(pieces, blocks, strict=True):
            values = block.to(window.dtype)
            values = values if (factor := self._factor(piece, state)) == 1 else values / factor
            target, seen = _block(window, piece, "source", low), _block(written, piece, "source", low)
            if seen.any() and not same_bits(target[seen], values[seen]):
                raise self._error(state, f"TP rank {rank}'s copy differs from a lower rank's")
            target.copy_(values)
            seen.fill_(True)
        if unheld := int((~written[start - low : stop - low]).sum()):
            raise self._error(state, f"no TP rank holds {unheld} of its {math.prod(self.shape)} elements")
        return window[start - low : stop - low]

    def split(self, whole: torch.Tensor, rank: int, state: str) -> torch.Tensor:
        """The flat shard of TP rank `rank`."""
        if whole.numel() != math.prod(self.shape):
            raise self._error(state, f"the checkpoint has the shape {list(whole.shape)}, the model {list(self.shape)}")
        return self.split_part(fetcher_of(whole), rank, state, 0, self.shard_size(rank)).to(whole.dtype)

    def split_part(self, whole: Fetch, rank: int, state: str, start: int, stop: int) -> torch.Tensor:
        """A run of that shard. Only the rows that it touches are fetched."""
        pieces = self._pieces(rank, "dest", start, stop)
        blocks = [_fetched(whole, piece, "source") for piece in pieces]
        low, high = _window(pieces, "dest", start, stop)
        window = torch.empty(high - low, dtype=blocks[0].dtype if blocks else None)
        for piece, values in zip(pieces, blocks, strict=True):
            factor = self._factor(piece, state)
            _block(window, piece, "dest", low).copy_(values if factor == 1 else values * factor)
        return window[start - low : stop - low]

    def _pieces(self, rank: int, side: str, start: int, stop: int) -> list[_Piece]:
        pieces = self.ranks[rank]["pieces"] if self.shard_size(rank) else []
        return [cut for piece in pieces if (cut := _cut(piece, side, start, stop))]

    def _factor(self, piece: _Piece, state: str) -> float:
        scale = piece.get("scale", 1.0)
        if scale != 1 and state not in _SCALE_POWERS:
            raise self._error(state, f"a TP piece is stored scaled by {scale}, and how this state scales is not known")
        return scale ** _SCALE_POWERS.get(state, 0)

    def _error(self, state: str, cause: str) -> CheckpointError:
        return CheckpointError(f"state {state!r} of {self.name}: {cause}")


def _block(flat: torch.Tensor, piece: _Piece, side: str, origin: int) -> torch.Tensor:
    """`flat` holds that side's elements from `origin` on."""
    offset, strides = piece[side]
    return flat.as_strided(piece["shape"], strides, flat.storage_offset() + offset - origin)


def _extent(piece: _Piece, side: str) -> tuple[int, int]:
    offset, strides = piece[side]
    return offset, offset + 1 + sum((size - 1) * stride for size, stride in zip(piece["shape"], strides, strict=True))


def _fetched(fetch: Fetch, piece: _Piece, side: str) -> torch.Tensor:
    start, stop = _extent(piece, side)
    return _block(fetch(start, stop).contiguous(), piece, side, start)


def _window(pieces: list[_Piece], side: str, start: int, stop: int) -> tuple[int, int]:
    """The run, widened to take in the whole of each piece."""
    starts, stops = zip((start, stop), *(_extent(piece, side) for piece in pieces), strict=True)
    return min(starts), max(stops)


def _cut(piece: _Piece, side: str, start: int, stop: int) -> _Piece | None:
    """The piece without its rows that lie wholly outside a run of that side. None if nothing is left."""
    if 0 in piece["shape"]:
        return None
    strides = piece[side][1]
    for axis in sorted(range(len(strides)), key=lambda axis: -strides[axis]):
        shape = list(piece["shape"])
        if shape[axis] == 1 or not strides[axis]:
            continue
        low, high = _extent(piece, side)
        end_of_first_row = high - (shape[axis] - 1) * strides[axis]
        first = max(0, (start - end_of_first_row) // strides[axis] + 1)
        last = min(shape[axis], -((low - stop) // strides[axis]))
        if first >= last:
            return None
        shape[axis] = last - first
        moved = {end: (piece[end][0] + first * piece[end][1][axis], piece[end][1]) for end in ("source", "dest")}
        piece = piece | moved | {"shape": shape}
    low, high = _extent(piece, side)
    return piece if low < stop and start < high else None


def find_map(info: dict[str, Any] | None, name: str) -> ShardMap:
    """`info` is a model file's `universal_checkpoint_info`."""
    maps = (info or {}).get("affine_map") or {}
    if maps.get("version", _MAP_VERSION) > _MAP_VERSION:
        raise CheckpointError(f"the TP maps are of version {maps['version']}, which is too new; use {STOCK_CONVERTER}")
    pattern = f"^{re.escape(name)}$"
    if pattern not in maps.get("params", {}):
        reason = (info or {}).get("autotp_unsupported_parameter_patterns", {}).get(pattern)
        raise CheckpointError(
            f"{name}: {reason or 'the checkpoint does not record how TP split it'}. "
            f"For Megatron's TP and for older AutoTP, use {STOCK_CONVERTER}"
        )
    return ShardMap(name, maps["params"][pattern])
