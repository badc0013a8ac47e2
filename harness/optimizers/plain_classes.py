"""Optimizers that torch lacks, in plain PyTorch and with the engine's defaults. No engine is given these."""

from __future__ import annotations

import math
from typing import Any

import torch


class LionsOptions(torch.optim.Optimizer):
    """Its family works the step out."""

    def __init__(self, params: Any, **options: Any) -> None:
        super().__init__(params, {"lr": 1e-3, "betas": (0.9, 0.999), "weight_decay": 0.0} | options)


class Lamb(torch.optim.Optimizer):
    """Unlike the paper's, it corrects the bias in the rate, and so outside the trust ratio."""

    def __init__(self, params: Any, **options: Any) -> None:
        adam = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0, "bias_correction": True}
        super().__init__(params, adam | {"max_grad_norm": 0.0, "max_coeff": 10.0, "min_coeff": 0.01} | options)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                self._update(weight, group)

    def _update(self, weight: Any, options: dict[str, Any]) -> None:
        state, (beta1, beta2) = self.state[weight], options["betas"]
        if not state:
            state.update(step=0, exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
        state["step"] = steps = int(state["step"]) + 1
        mean = state["exp_avg"].lerp_(weight.grad, 1 - beta1)
        square = state["exp_avg_sq"].lerp_(weight.grad.square(), 1 - beta2)
        direction = mean / (square.sqrt() + options["eps"]) + options["weight_decay"] * weight
        trust = 1.0
        if weight.any() and direction.any():
            trust = (weight.norm() / direction.norm()).clamp(options["min_coeff"], options["max_coeff"])
        correction = math.sqrt(1 - beta2**steps) / (1 - beta1**steps) if options["bias_correction"] else 1.0
        weight -= options["lr"] * correction * trust * direction
