"""Where the elements of a DTensor that one rank holds lie in the whole.

It works this out from the placements alone. torch's own sums, which its checkpoints use, are under test.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Container
from typing import Any

import torch
from torch.utils import _pytree

from harness.errors import HarnessError
from harness.state.names import Key
from harness.state.pieces import Piece
from harness.state.snapshot import Region, Shard
from harness.state.values import parts_of


def is_distributed(value: Any) -> bool:
    """Imports nothing: a process that has not imported DTensor has none."""
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return kind is not None and isinstance(value, kind)


def local_part(tensor: Any) -> torch.Tensor:
    return (tensor._local_tensor if is_distributed(tensor) else tensor).detach()


def pieces_of(key: Key, tensor: Any, rank: int) -> list[Piece]:
    """The rank's elements of a DTensor or of a plain tensor, flat. Nothing if it has none."""
    local, shape = local_part(tensor), tuple(tensor.shape)
    if not is_distributed(tensor):
        return [Piece(key, local.reshape(-1), Region(rank, 0, local.numel()), shape)]
    if any(placement.is_partial() for placement in tensor.placements):  # only communication could add the parts up
        return [Piece(key, local, Region(rank), is_local=True)]
    if not local.numel():
        return []
    return [Piece(key, local.reshape(-1), _region(key, tensor, rank), shape)]


def parts_and_outline(name: str, value: Any, elsewhere: Container[int]) -> tuple[dict[str, Any], Any, dict[str, Any]]:
    """As `parts_of`, with each DTensor left whole. Then the value and its parts with plain tensors in their places."""
    distributed: dict[int, Any] = {}

    def place_holder(leaf: Any) -> Any:
        if not is_distributed(leaf):
            return leaf
        holder = torch.empty(1)
        distributed[holder.data_ptr()] = leaf
        return holder

    if any(map(is_distributed, _pytree.tree_leaves(value))):
        value = _pytree.tree_map(place_holder, value)
    plain_parts = dict(parts_of(name, value, elsewhere))
    parts = {
        own: distributed.get(part.data_ptr(), part) if distributed and isinstance(part, torch.Tensor) else part
        for own, part in plain_parts.items()
    }
    return parts, value, plain_parts


def _region(key: Key, tensor: Any, rank: int) -> Region:
    spans, local = _spans(tensor), local_part(tensor)
    split = [dim for dim, span in enumerate(spans) if dim and len(span) < tensor.shape[dim]]
    if tuple(map(len, spans)) != tuple(local.shape) or len(split) > 1:
        raise HarnessError(
            f"{' '.join(key)}: the harness cannot tell where a part of the shape {list(local.shape)} lies in "
            f"{list(tensor.shape)} under {tensor.placements}"
        )
    shard = Shard(split[0], ((spans[split[0]].start, len(spans[split[0]])),)) if split else None
    start = spans[0].start * math.prod(local.shape[1:]) if spans else 0
    return Region(rank, start, local.numel(), shard)


def _spans(tensor: Any) -> list[range]:
    """Along each dimension. A strided placement, which is FSDP's beside TP's, splits what the others have left."""
    spans = [range(size) for size in tensor.shape]
    mesh = tensor.device_mesh
    splits = [
        (placement, parts, index)
        for placement, parts, index in zip(tensor.placements, mesh.shape, mesh.get_coordinate(), strict=True)
        if not placement.is_replicate()
    ]
    for placement, parts, index in sorted(splits, key=lambda split: hasattr(split[0], "split_factor")):
        length = -(-len(spans[placement.dim]) // parts)  # as torch.chunk: the last parts are short or empty
        spans[placement.dim] = spans[placement.dim][index * length : (index + 1) * length]
    return spans
