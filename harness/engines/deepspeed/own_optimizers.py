"""DeepSpeed's Lion and Lamb. Their fused kernels exist only for CUDA. Elsewhere the classes get kernels in torch."""

from __future__ import annotations

import importlib
import math
from types import SimpleNamespace
from typing import Any

import torch

from harness.engines.deepspeed.platform import import_deepspeed
from harness.scenario.raw_config import phase_config
from harness.scenario.schema import Scenario
from harness.scenario.settings import offloads_optimizer

TYPES = ("Lion", "Lamb")


def classes(scenario: Scenario, index: int) -> dict[str, Any]:
    """Those that a config would choose, for groups that no config can describe."""
    if not any(map(scenario.uses, TYPES)):
        return {}
    from deepspeed.ops.lamb import FusedLamb
    from deepspeed.ops.lion import DeepSpeedCPULion, FusedLion

    return {"Lion": FusedLion if "Lion" in _fused(scenario, index) else DeepSpeedCPULion, "Lamb": FusedLamb}


def needed_ops(scenario: Scenario, index: int, native: bool) -> set[str]:
    fused = _fused(scenario, index)
    needed = {f"Fused{name}Builder" for name in fused if _has_fused_kernels(native)}
    if scenario.uses("Lion") and "Lion" not in fused:
        needed.add("CPULionBuilder")
    return needed


def provide_kernels(scenario: Scenario, index: int, native: bool) -> list[str]:
    """Returns what then goes untested."""
    replaced = [] if _has_fused_kernels(native) else _fused(scenario, index)
    for name in replaced:
        module = importlib.import_module(f"deepspeed.ops.{name.lower()}.fused_{name.lower()}")
        setattr(module, f"Fused{name}Builder", _KernelsInTorch)
    return [f"the CUDA kernel of Fused{name}: DeepSpeed's class ran with one in PyTorch" for name in replaced]


def _fused(scenario: Scenario, index: int) -> list[str]:
    offloads = offloads_optimizer(phase_config(scenario, index))
    return [name for name in TYPES if scenario.uses(name) and not (name == "Lion" and offloads)]


def _has_fused_kernels(native: bool) -> bool:
    return native and import_deepspeed().get_accelerator().device_name() == "cuda"


class _KernelsInTorch:
    def load(self) -> Any:
        return SimpleNamespace(multi_tensor_lion=_lion, lamb=_lamb)


def _lion(chunk: int, flag: Any, tensors: Any, lr: float, beta1: float, beta2: float, step: int, decay: float) -> None:
    for gradient, weight, momentum in zip(*tensors, strict=True):
        is_uphill = beta1 * momentum + (1 - beta1) * gradient > 0
        weight.data.mul_(1 - lr * decay).add_(torch.where(is_uphill, -lr, lr))
        momentum.mul_(beta2).add_(gradient, alpha=1 - beta2)


def _lamb(weight: Any, working: Any, mean: Any, square: Any, gradient: Any, *numbers: Any) -> torch.Tensor:
    lr, beta1, beta2, most, least, eps, scale, step, is_eps_outside, corrects_bias, decay = numbers
    gradient = gradient.float() / scale
    mean.mul_(beta1).add_(gradient, alpha=1 - beta1)
    square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
    update = mean / (square.sqrt() + eps if is_eps_outside else (square + eps).sqrt()) + decay * weight
    lengths = weight.norm().item(), update.norm().item()
    trust = min(max(lengths[0] / lengths[1], least), most) if all(lengths) else 1.0
    if corrects_bias:
        lr *= math.sqrt(1 - beta2**step) / (1 - beta1**step)
    weight.sub_(update, alpha=lr * trust)
    if working.numel():
        working.data.copy_(weight)
    return torch.tensor(trust)
