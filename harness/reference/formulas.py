"""The schedules that an engine's config can name, in arithmetic of our own."""

from __future__ import annotations

import math
from typing import Any

import torch

from harness.scenario.schema import Scheduler


class FormulaScheduler:
    """Has the methods of one of torch's."""

    def __init__(self, spec: Scheduler, optimizer: torch.optim.Optimizer) -> None:
        self.spec, self.optimizer, self.applied = spec, optimizer, 0
        self.own_rates = [float(group["lr"]) for group in optimizer.param_groups]
        self._set_options()

    def step(self) -> None:
        self.applied += 1
        self._set_options()

    def state_dict(self) -> dict[str, Any]:
        return {"applied": self.applied}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.applied = state["applied"]

    def _set_options(self) -> None:
        for index, group in enumerate(self.optimizer.param_groups):
            own = {
                name: value[index] if isinstance(value, list) else value for name, value in self.spec.options.items()
            }
            changes = FORMULAS[self.spec.type](self.applied, self.own_rates[index], own)
            group.update({name: value for name, value in changes.items() if name in self.optimizer.defaults})


def _ramp(applied: int, options: dict[str, Any]) -> tuple[float, int, int]:
    """The share of the warm-up that is done, the scheduler's step index, and the warm-up's length.

    The index is one behind the steps applied, so the first two steps both run at the lowest rate.
    """
    index, length = applied - 1, max(2, options.get("warmup_num_steps", 1000))
    if index <= 0 or index >= length:
        return float(index > 0), index, length
    is_linear = options.get("warmup_type") == "linear"
    return (index / length if is_linear else math.log(index + 1, length)), index, length


def _between(share: float, own_lr: float, options: dict[str, Any], default_peak: float) -> dict[str, Any]:
    low, high = options.get("warmup_min_lr", 0.0), options.get("warmup_max_lr", default_peak)
    return {"lr": low + ((own_lr if high in ("auto", None) else high) - low) * share}


def _warmup(applied: int, own_lr: float, options: dict[str, Any]) -> dict[str, Any]:
    return _between(_ramp(applied, options)[0], own_lr, options, own_lr)


def _warmup_decay(applied: int, own_lr: float, options: dict[str, Any]) -> dict[str, Any]:
    share, index, length = _ramp(applied, options)
    if index >= length:
        total = options["total_num_steps"]
        share = max(0, total - index) / max(1, total - length)
    return _between(share, own_lr, options, 1e-3)


def _warmup_cosine(applied: int, own_lr: float, options: dict[str, Any]) -> dict[str, Any]:
    share, index, length = _ramp(applied, options)
    floor = options.get("warmup_min_ratio", 0.0) if index >= 0 else 0.0
    if index >= length:
        progress = min(1.0, (applied - length) / max(1, options["total_num_steps"] - length))
        share, floor = (1 + math.cos(math.pi * progress)) / 2, options.get("cos_min_ratio", 1e-4)
    return {"lr": own_lr * (floor + (1 - floor) * share)}


def _range_test(applied: int, own_lr: float, options: dict[str, Any]) -> dict[str, Any]:
    intervals = applied / options.get("lr_range_test_step_size", 2000)
    intervals = math.floor(intervals) if options.get("lr_range_test_staircase") else intervals
    growth = 1 + options.get("lr_range_test_step_rate", 1.0) * intervals
    return {"lr": options.get("lr_range_test_min_lr", 1e-3) * growth}


def _one_cycle(applied: int, own_lr: float, options: dict[str, Any]) -> dict[str, Any]:
    rise = options.get("cycle_first_step_size", 2000)
    fall = options.get("cycle_second_step_size", rise)
    low, high = options["cycle_min_lr"], options["cycle_max_lr"]
    least, most = options.get("cycle_min_mom", 0.8), options.get("cycle_max_mom", 0.9)
    if applied <= rise + fall:
        place = applied % (rise + fall)
        height, span = (place, rise) if place <= rise else (rise + fall - place, fall)
        stairs = options.get("cycle_first_stair_count", 0)
        stairs = stairs if place <= rise else options.get("cycle_second_stair_count", stairs)
        share = math.floor(height * stairs / span) / stairs if stairs else height / span
        lr, beta = low + (high - low) * share, (most - (most - least) * share if applied else least)
    else:
        intervals = (applied - rise - fall) / options["decay_step_size"] if options.get("decay_step_size") else 0
        lr = low / (1 + options.get("decay_lr_rate", 0.0) * intervals)
        beta = most * (1 + options.get("decay_mom_rate", 0.0) * intervals)
    return {"lr": lr} | ({"betas": (beta, 0.99)} if options.get("cycle_momentum", True) else {})


FORMULAS = {
    "WarmupLR": _warmup,
    "WarmupDecayLR": _warmup_decay,
    "WarmupCosineLR": _warmup_cosine,
    "LRRangeTest": _range_test,
    "OneCycle": _one_cycle,
}
