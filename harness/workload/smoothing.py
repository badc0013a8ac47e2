"""Rounds off a model's kinks.

At a kink, rounding alone switches a gradient on or off. A bound that has met such a switch hides real errors, and one
that has not raises a false alarm. An engine sees only parameters and their gradients, so it is tested as well without.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from harness.workload.dropout import WithoutDropout


def _of_its_input(smooth: Callable[[torch.Tensor], torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda input, *_, **__: smooth(input)


def _soft_clamp(input: torch.Tensor, min_val: float = -1.0, max_val: float = 1.0, **_: Any) -> torch.Tensor:
    """With a slope of 1 at zero, as ReLU6 and the plain hard tanh have beside it."""
    reach = max(abs(min_val), abs(max_val))
    return reach * torch.tanh((functional.gelu(input) if min_val == 0 else input) / reach)


def _average_pool(
    input: torch.Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, ceil_mode: bool = False, **_: Any
) -> torch.Tensor:
    return functional.avg_pool2d(input, kernel_size, stride or kernel_size, padding, ceil_mode)


def _in_the_type_of_the_statistics(running_mean: torch.Tensor | None, kwargs: dict[str, Any]) -> dict[str, Any]:
    """An engine may leave BatchNorm's statistics in fp32 beside half-precision weights, and torch refuses that mix."""
    if running_mean is None:
        return kwargs
    return kwargs | {
        name: kwargs[name].to(running_mean.dtype) for name in ("weight", "bias") if kwargs[name] is not None
    }


_RECTIFIERS = (functional.relu, functional.relu6, functional.leaky_relu, torch.relu, torch.Tensor.relu)
_SMOOTH: dict[Any, Callable[..., torch.Tensor]] = {
    **dict.fromkeys(_RECTIFIERS, _of_its_input(functional.gelu)),
    functional.hardswish: _of_its_input(functional.silu),
    functional.hardsigmoid: _of_its_input(torch.sigmoid),
    functional.hardtanh: _soft_clamp,
}


class Smoothly(WithoutDropout):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _SMOOTH and args and args[0].is_floating_point():  # ReLU also clamps indices
            return _SMOOTH[func](*args, **kwargs)
        if func is functional.max_pool2d and kwargs.get("dilation", 1) == 1:
            return _average_pool(*args, **kwargs)
        if func is functional.batch_norm:
            kwargs = _in_the_type_of_the_statistics(args[1], kwargs)
        return super().__torch_function__(func, types, args, kwargs)
