"""The step of a torch optimizer class in fp64, and how far rounding can move it."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterator
from typing import Any

import torch

from harness.bounds import rounding
from harness.bounds.prediction import Prediction, compare_predictions
from harness.optimizers.class_run import run_class
from harness.optimizers.group_step import GroupStep
from harness.results import Comparison
from harness.state.compare import same_bits
from harness.state.names import MASTER, Key
from harness.state.snapshot import Snapshot


class Effort(enum.IntEnum):
    """More probes only widen a bound, so a step that passes needs no more."""

    FP32 = 0
    COMPILED_KERNELS = 1
    RANDOM_ROUNDING = 2


def check_together(step: GroupStep, names: list[str]) -> None:
    """Steps these parameters, whole, with one optimizer."""
    states = {name: step.state_before(name) for name in names}
    predicted = TorchStep(step, states, {name: step.gradient(name) for name in names})
    comparison = predicted.compare(step.after.state)
    step.report(list(predicted.exact), comparison)
    step.on_done(sum(states[name][MASTER].numel() for name in names))


def check_each_alone(step: GroupStep) -> None:
    for name in step.members:
        check_together(step, [name])


def is_torchs_own_step(
    step: GroupStep, states: dict[str, dict[str, Any]], gradients: dict[str, torch.Tensor], actual: Snapshot
) -> bool:
    """Whether `actual` is the step in fp32, bit for bit. That step is the first probe, so every bound takes it in."""
    for key, value in run_class(step, states, gradients, torch.float32, step.options).items():
        held = actual.values.get(key)
        if not (isinstance(value, torch.Tensor) and isinstance(held, torch.Tensor) and value.dtype == held.dtype):
            return False
        if not (same_bits(value, held) and value.sum().isfinite()):
            return False
    return True


class TorchStep:
    """The master weight and every state of each parameter in `gradients`, and what the step writes to their group.

    For a stretch of a parameter, `elements` is the size of the whole. `widest` is fp32 for a class that has no fp64.
    """

    def __init__(
        self,
        step: GroupStep,
        states: dict[str, dict[str, Any]],
        gradients: dict[str, torch.Tensor],
        elements: int | None = None,
        widest: torch.dtype = torch.float64,
    ) -> None:
        self.step, self.gradients, self.widest = step, gradients, widest
        self._run = functools.partial(run_class, step, states, gradients)
        self.exact = self._run(widest, step.options)
        self.bounds = {
            key: _Bound(value, states.get(key[0], {}).get(key[1]), elements)
            for key, value in self.exact.items()
            if isinstance(value, float) or (isinstance(value, torch.Tensor) and value.is_floating_point())
        }

    def compare(self, actual: Snapshot, describe: bool = True) -> Comparison:
        """Takes more probes for as long as something differs. It holds one at a time."""
        for effort in Effort:
            for probe, is_shift in self._probes(effort):
                for key, bound in self.bounds.items():
                    bound.widen(probe.pop(key, bound.exact), is_shift)
            predictions = {
                key: self.bounds[key].prediction(key[1] == MASTER) if key in self.bounds else _without_probes(value)
                for key, value in self.exact.items()
            }
            comparison = compare_predictions(predictions, actual, describe and effort == max(Effort))
            if not comparison.differences:
                break
        for name in self.gradients:
            self.step.note_change(predictions[name, MASTER])
        return comparison

    def _probes(self, effort: Effort) -> Iterator[tuple[dict[Key, Any], bool]]:
        """Each with whether it is the step that some kernel aims at, before that kernel's own rounding."""
        options = self.step.options
        if effort == Effort.FP32:
            yield self._run(torch.float32, options), False
        elif effort == Effort.COMPILED_KERNELS:
            # They hold the options in fp32, where 1 - 0.999 is off by one part in 100,000.
            yield self._run(self.widest, {name: _as_float32(value) for name, value in options.items()}), True
            if "betas" in options:
                # They hold beta ** step in fp32 too, and divide the step by the root of 1 minus that.
                drift = rounding.unit(torch.float32) / (1 - max(options["betas"])) / 2
                yield self._run(self.widest, options | {"lr": options["lr"] * (1 + drift)}), False
        else:
            generator = torch.Generator().manual_seed(0)
            for _ in range(rounding.PROBES):
                yield self._run(self.widest, options, generator), False


def _without_probes(value: Any) -> Prediction:
    is_codes = isinstance(value, torch.Tensor) and value.dtype in (torch.uint8, torch.int8) and value.ndim > 0
    return Prediction(value, rounding.CODES if is_codes else None)


class _Bound:
    def __init__(self, exact: torch.Tensor | float, before: Any, elements: int | None) -> None:
        self.exact = torch.as_tensor(exact, dtype=torch.float64)
        has_start = isinstance(before, torch.Tensor) and before.shape == self.exact.shape
        self.start = before.double() if has_start else self.exact.new_zeros(())
        larger = self.exact.abs().clamp_(min=self.start.abs())
        self.storage = rounding.spacing(larger, torch.float32).mul_(rounding.STORAGE_SPACINGS)
        change = rounding.peak(self.exact - self.start)
        self.arithmetic = rounding.UPDATE_ROUNDINGS * rounding.unit(torch.float32) * change
        self.margin = rounding.margin(elements if elements and self.exact.ndim else self.exact.numel())
        self.noises: list[float] = []
        self.shift: torch.Tensor | None = None

    def widen(self, probe: torch.Tensor | float, is_shift: bool) -> None:
        """Only what exceeds the cost of storing the value is the update's noise."""
        distance = (self.exact - probe).abs_()
        if is_shift:  # a kernel that aims at the probe still has to store its result
            self.shift = distance.minimum(self.storage)
        self.noises.append(rounding.peak(distance.sub_(self.storage).clamp_(min=0)))

    def prediction(self, is_weight: bool) -> Prediction:
        bound = self.storage + (self.arithmetic + self.margin * max(self.noises))
        if self.shift is not None:
            bound += self.shift
        return Prediction(self.exact, bound, origin=self.start if is_weight else None)


def _as_float32(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_as_float32, value))
    return torch.tensor(value, dtype=torch.float32).item() if isinstance(value, float) else value
