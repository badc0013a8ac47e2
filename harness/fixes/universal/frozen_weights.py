"""Loads a weight that the optimizer does not hold, keeping its bits: they may be packed codes and not numbers."""

from __future__ import annotations

from typing import Any

import torch

_INTEGERS = {1: torch.int8, 2: torch.int16}  # by size


def is_plain(parameter: Any) -> bool:
    """A subclass, such as a quantised weight, keeps scales that no checkpoint pairs with its codes."""
    return type(parameter) is torch.nn.Parameter


def own_run(parameter: Any) -> tuple[int, int]:
    """Where this rank's elements start and stop in its TP shard of the weight."""
    if not hasattr(parameter, "ds_tensor"):
        return 0, parameter.numel()
    length = len(parameter.ds_tensor)
    start = torch.distributed.get_rank(parameter.ds_process_group) * length
    return start, min(start + length, parameter.ds_numel)


def load(parameter: Any, saved: torch.Tensor) -> None:
    """`saved` is that run, flat."""
    if not hasattr(parameter, "ds_tensor"):
        _copy(parameter.data, saved.view_as(parameter))
        return
    _copy(parameter.ds_tensor.data[: len(saved)], saved)
    parameter.ds_secondary_tensor = None  # hpZ's second copy, which upstream drops only for weights that train


def _copy(live: torch.Tensor, saved: torch.Tensor) -> None:
    """A converter may have widened the weight to fp32, and a cast back gives every NaN the same bits."""
    if saved.dtype != torch.float32 or not live.is_floating_point() or live.element_size() not in _INTEGERS:
        live.copy_(saved)
        return
    integer, wide = _INTEGERS[live.element_size()], saved.view(torch.int32)
    bits = saved.to(live.dtype).view(integer)
    if live.dtype == torch.bfloat16:  # the upper half of an fp32
        bits = torch.where(wide & 0xFFFF == 0, (wide >> 16).to(integer), bits)
    else:  # widening alters some of these NaNs, so one that is already what was saved is left as it is
        present = live.cpu()
        bits = torch.where(present.float().view(torch.int32) == wide, present.view(integer), bits)
    live.view(integer).copy_(bits)
