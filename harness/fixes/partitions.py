"""Where each of ZeRO's optimizers keeps each parameter: the private attributes that the fixes share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from harness.errors import CheckpointError
from harness.formats.tensor_parallel import ShardMap

MOMENTUM = "momentum_buffer"


class Fragment(NamedTuple):
    """`size` elements of a parameter, from `start` in it and from `offset` in the master tensor."""

    parameter: Any
    start: int
    offset: int
    size: int

    def of(self, flat: torch.Tensor) -> torch.Tensor:
        return flat.view(-1)[self.offset : self.offset + self.size]


@dataclass
class Master:
    """One tensor that the wrapped optimizer steps."""

    tensor: Any
    group: int
    parameters: list[Any]  # all that it is a part of, on any DP rank
    fragments: list[Fragment]  # this rank's
    whole_momenta: bool = False  # Muon's momentum is that of each fragment's whole matrix, end to end


def base_optimizer(optimizer: Any) -> Any:
    return (
        optimizer
        if type(optimizer).__module__.partition(".")[0] != "deepspeed"
        else getattr(optimizer, "optimizer", optimizer)
    )


def is_partitioned(engine: Any) -> bool:
    """A bf16 pipeline is, even at ZeRO-0."""
    return engine.zero_optimization() or hasattr(engine.optimizer, "fp32_groups_flat_partition")


def local_size(parameter: Any) -> int:
    """Its elements on this TP rank, however ZeRO-3 has cut it."""
    return getattr(parameter, "ds_numel", None) or parameter.numel()


def masters(optimizer: Any) -> list[Master]:
    if hasattr(optimizer, "fp32_partitioned_groups_flat"):
        return [_zero3(optimizer, index) for index in range(len(optimizer.fp16_groups))]
    if hasattr(optimizer, "single_partition_of_fp32_groups"):
        return [_zero12(optimizer, index) for index in range(len(optimizer.bit16_groups))]
    if hasattr(optimizer, "fp32_groups_flat_partition"):
        ranks = map(torch.distributed.get_rank, optimizer.real_dp_process_group)
        parts = zip(optimizer.fp32_groups_flat_partition, optimizer.bf16_groups, ranks, strict=True)
        return [_stretch(flat, index, group, rank) for index, (flat, group, rank) in enumerate(parts)]
    if hasattr(optimizer, "fp32_groups_flat"):
        parts = zip(optimizer.fp32_groups_flat, optimizer.fp16_groups, strict=True)  # type: ignore[assignment]
        return [_stretch(flat, index, group, 0) for index, (flat, group) in enumerate(parts)]  # type: ignore[misc]
    own = [group["params"] for group in optimizer.param_groups]
    return [
        _stretch(tensor, index, [parameter], 0)
        for index, (tensors, parameters) in enumerate(zip(own, getattr(optimizer, "fp16_groups", own), strict=True))
        for tensor, parameter in zip(tensors, parameters, strict=True)
    ]


def _stretch(flat: torch.Tensor, group: int, parameters: list[Any], rank: int, gaps: list[int] | None = None) -> Master:
    """The parameters lie end to end, and `flat` is stretch number `rank` of that."""
    low, high, position = rank * flat.numel(), (rank + 1) * flat.numel(), 0
    master = Master(flat, group, parameters, [])
    for parameter, gap in zip(parameters, gaps or [0] * len(parameters), strict=True):
        first, last = max(low, position), min(high, position + parameter.numel())
        if first < last:
            master.fragments.append(Fragment(parameter, first - position, first - low, last - first))
        position += parameter.numel() + gap
    return master


def _zero12(optimizer: Any, index: int) -> Master:
    master = _stretch(
        optimizer.single_partition_of_fp32_groups[index],
        index,
        optimizer.round_robin_bit16_groups[index],
        torch.distributed.get_rank(optimizer.real_dp_process_group[index]),
        optimizer.round_robin_bit16_padding[index],
    )
    master.whole_momenta = not optimizer.cpu_offload and optimizer._is_muon_group(master.parameters)
    return master


def _zero3(optimizer: Any, index: int) -> Master:
    parameters = optimizer.fp16_groups[index]
    master = Master(
        optimizer.fp32_partitioned_groups_flat[index], optimizer.sub_group_to_group_id[index], parameters, []
    )
    offset = 0
    for parameter in parameters:
        rank, length = torch.distributed.get_rank(parameter.ds_process_group), parameter.partition_numel()
        if (count := min(length, parameter.ds_numel - rank * length)) > 0:
            master.fragments.append(Fragment(parameter, rank * length, offset, count))
        offset += length
    return master


def shard_map(name: str, parameter: Any) -> ShardMap | None:
    """How AutoTP split `parameter`, or None if it did not."""
    conversion = getattr(parameter, "ds_autotp_universal_checkpoint_meta", {}).get("conversion", {})
    if "affine_map" in conversion:
        return ShardMap(name, conversion["affine_map"])
    if getattr(parameter, "tensor_model_parallel", False):
        raise CheckpointError(f"{name}: {conversion.get('unsupported_reason') or 'how TP split it is not recorded'}")
    return None


def tp_rank(engine: Any) -> int:
    return engine.mpu.get_tensor_model_parallel_rank() if engine.autotp_size() > 1 else 0
