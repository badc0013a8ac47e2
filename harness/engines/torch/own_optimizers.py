"""`muon`, `lion` and `lamb` for torch's engines, with the options, states and arithmetic that they have in DeepSpeed.

They take plain tensors and DTensors alike, and treat each parameter as a whole however it is split.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor, distribute_tensor

from harness.optimizers.plain_classes import Lamb, LionsOptions
from harness.state.records import Call

_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315
_ROUNDS = {"standard": (1, 1, 1, 1, 1), "gram": (2, 3)}  # how many are gathered into each factor
_HALVES = {"standard": torch.bfloat16, "gram": torch.float16}


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """Every rank must ask for it together."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


class _EachAlone(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None and weight.numel():
                    self._update(weight, group)

    def _update(self, weight: Any, options: dict[str, Any]) -> None:
        raise NotImplementedError


class Muon(_EachAlone):
    def __init__(self, params: Any, in_halves: bool, on_call: Callable[[Call], None], **options: Any) -> None:
        super().__init__(params, options)
        self.in_halves, self.on_call = in_halves, on_call

    def _update(self, weight: Any, options: dict[str, Any]) -> None:
        state, beta = self.state[weight], options["momentum"]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        momentum = state["momentum_buffer"].lerp_(weight.grad, 1 - beta)
        update = self._orthogonalized(whole(weight.grad.lerp(momentum, beta)), options["ns_method"])
        if isinstance(weight, DTensor):
            update = distribute_tensor(update, weight.device_mesh, weight.placements, src_data_rank=None)
        weight.mul_(1 - options["lr"] * options["weight_decay"]).sub_(update, alpha=options["lr"])

    def _orthogonalized(self, direction: torch.Tensor, method: str) -> torch.Tensor:
        matrix = direction.flatten(1) if direction.ndim == 4 else direction
        result = newton_schulz(matrix, method, _HALVES[method] if self.in_halves else torch.float32)
        # Rounding to a half would hide an error of several percent in the iteration itself.
        self.on_call(Call(matrix, result, newton_schulz(matrix, method, torch.float32) if self.in_halves else None))
        rows, columns = matrix.shape[-2:]
        return (result * math.sqrt(max(1, rows / columns))).to(direction.dtype).reshape(direction.shape).contiguous()


def newton_schulz(matrix: torch.Tensor, method: str, dtype: torch.dtype) -> torch.Tensor:
    rows, columns = matrix.shape[-2:]
    wide = matrix.mT if rows > columns else matrix
    wide = (wide / (torch.linalg.matrix_norm(wide, keepdim=True) + 1e-7)).to(dtype)
    identity = torch.eye(min(rows, columns), dtype=dtype, device=matrix.device)
    for rounds in _ROUNDS["standard" if rows == columns else method]:
        gram, factor = wide @ wide.mT, identity
        for _ in range(rounds):
            polynomial = _LINEAR * identity + _CUBIC * gram + _QUINTIC * gram @ gram
            factor, gram = polynomial @ factor, polynomial @ gram @ polynomial
        wide = factor @ wide
    return wide.mT if rows > columns else wide


class Lion(_EachAlone, LionsOptions):
    def _update(self, weight: Any, options: dict[str, Any]) -> None:
        state, (beta1, beta2) = self.state[weight], options["betas"]
        if not state:
            state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(weight))
        state["step"] += 1  # which only DeepSpeed's classes ask for
        direction = state["exp_avg"].lerp(weight.grad, 1 - beta1).sign()
        weight.mul_(1 - options["lr"] * options["weight_decay"]).sub_(direction, alpha=options["lr"])
        state["exp_avg"].lerp_(weight.grad, 1 - beta2)


class ShardedLamb(_EachAlone, Lamb):
    def _update(self, weight: Any, options: dict[str, Any]) -> None:
        state, (beta1, beta2) = self.state[weight], options["betas"]
        if not state:
            state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
        state["step"] += 1
        state["exp_avg"].mul_(beta1).add_(weight.grad, alpha=1 - beta1)
        state["exp_avg_sq"].mul_(beta2).addcmul_(weight.grad, weight.grad, value=1 - beta2)
        update = state["exp_avg"] / (state["exp_avg_sq"].sqrt() + options["eps"]) + options["weight_decay"] * weight
        length, update_length = (float(whole(torch.linalg.vector_norm(tensor))) for tensor in (weight, update))
        rate, steps = options["lr"], int(state["step"])
        if length and update_length:
            rate *= min(max(length / update_length, options["min_coeff"]), options["max_coeff"])
        if options["bias_correction"]:
            rate *= math.sqrt(1 - beta2**steps) / (1 - beta1**steps)
        weight.sub_(update, alpha=rate)
