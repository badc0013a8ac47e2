"""The gradient of one step in fp64, and a measure of how far rounding can move it."""

from __future__ import annotations

import copy
from dataclasses import dataclass

import torch
from torch import nn

from harness.reference import rounding
from harness.state.snapshot import BUFFER, FROZEN, WORKING, Snapshot
from harness.workload.tasks import Batch, Task


@dataclass
class Pass:
    """Forward and backward over one global batch."""

    loss: float
    norm: float  # of the raw gradient
    gradients: dict[str, torch.Tensor]  # clipped
    summands: dict[str, float]  # of each gradient, the sum of the micro-batches' largest elements, clipped
    buffers: dict[str, torch.Tensor]  # as DP rank 0 leaves them


class Models:
    """The scenario's model in one process: in fp64, and in the working precision."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.working = task.build_model(0)
        self.exact = copy.deepcopy(self.working).double()
        for parameter in self.working.parameters():
            parameter.data = parameter.data.to(task.dtype)

    def run(
        self,
        model: nn.Module,
        state: Snapshot,
        batches: list[list[Batch]],
        *,
        loss_scale: float = 1.0,
        dither: torch.Generator | None = None,
    ) -> Pass:
        """Splits the batch as the engine does, since a layer such as BatchNorm makes that matter."""

        def given(values: torch.Tensor) -> torch.Tensor:
            if not values.is_floating_point() or model is self.working:
                return values
            return rounding.dithered(values, self.task.dtype, dither) if dither else values.double()

        trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        for name, parameter in model.named_parameters():
            if parameter.numel():
                parameter.data = given(state[name, WORKING if name in trained else FROZEN]).to(parameter.dtype)
        totals = {name: torch.zeros_like(parameter) for name, parameter in trained.items() if parameter.numel()}
        summands = dict.fromkeys(totals, 0.0)
        count, loss = len(batches) * len(batches[0]), 0.0
        for own_batches in reversed(batches):  # rank 0 last, so that its buffers remain
            for name, buffer in model.named_buffers():
                if (name, BUFFER) in state.values:
                    buffer.data = given(state[name, BUFFER]).clone()
            for batch in own_batches:
                torch.default_generator.manual_seed(
                    0
                )  # randomness in a model must not pass for rounding and widen the bounds
                share = self.task.loss(model, tuple(map(given, batch))) / count
                loss += share.item()
                parts = torch.autograd.grad(share * loss_scale, [trained[name] for name in totals], allow_unused=True)
                for name, part in zip(totals, parts, strict=True):
                    if part is not None:  # ZeRO steps an unused parameter with a gradient of zero
                        totals[name] += part
                        summands[name] += rounding.peak(part) if model is self.exact and not dither else 0.0
        norm = sum(total.double().square().sum().item() for total in totals.values()) ** 0.5 / loss_scale
        factor = clip_factor(norm, self.task.scenario.clip) / loss_scale
        return Pass(
            loss,
            norm,
            {name: total.double() * factor for name, total in totals.items()},
            {name: size * factor for name, size in summands.items()},
            {name: buffer.clone() for name, buffer in model.named_buffers() if (name, BUFFER) in state.values},
        )


def clip_factor(norm: float, clip: float) -> float:
    return min(1.0, clip / (norm + 1e-6)) if clip else 1.0


class Gradients:
    """The exact gradient with bounds around it. Each `measure` can only widen them."""

    def __init__(self, models: Models, state: Snapshot, batches: list[list[Batch]], loss_scale: float) -> None:
        self.models, self.state, self.batches, self.loss_scale = models, state, batches, loss_scale
        self.dtype = models.task.dtype
        self.exact = models.run(models.exact, state, batches)
        self._peak_noise = dict.fromkeys(self.exact.gradients, 0.0)
        self._norm_noise = dict.fromkeys(self.exact.gradients, 0.0)
        self._buffer_noise = dict.fromkeys(self.exact.buffers, 0.0)
        self._loss_noise = self._raw_norm_noise = 0.0
        self._measure(models.run(models.working, state, batches, loss_scale=loss_scale))

    def measure_more(self) -> None:
        generator = torch.Generator().manual_seed(0)
        for _ in range(rounding.PROBES):
            self._measure(self.models.run(self.models.exact, self.state, self.batches, dither=generator))

    def may_overflow(self) -> bool:
        """Whether the working precision overflows at this loss scale, or comes near enough for the order to matter."""
        # A rank's gradient is averaged after it is computed, so it is DP times its share.
        scale = self.loss_scale * len(self.batches) * 2
        norm = self.models.run(self.models.working, self.state, self.batches, loss_scale=scale).norm
        return not norm < float("inf")

    def bound(self, name: str) -> float:
        """On each element of one gradient."""
        exact = self.exact.gradients[name]
        return rounding.margin(exact.numel()) * self._peak_noise[name] + self._reduction_error(name)

    def norm_bound(self, names: list[str]) -> float:
        """On the length of the error over several gradients."""
        noise = sum(self._norm_noise[name] ** 2 for name in names) ** 0.5
        elements = sum(self.exact.gradients[name].numel() for name in names)
        length = sum(self.exact.gradients[name].square().sum().item() for name in names) ** 0.5
        few_elements = max(map(self._reduction_error, names))
        return rounding.norm_margin(elements) * noise + 2 * rounding.unit(self.dtype) * length + few_elements

    def raw_norm_bound(self) -> float:
        clipped = self.norm_bound(list(self.exact.gradients)) / clip_factor(
            self.exact.norm, self.models.task.scenario.clip
        )
        summing = rounding.UPDATE_ROUNDINGS * rounding.unit(torch.float32) * self.exact.norm
        return clipped + summing + rounding.margin(1) * self._raw_norm_noise

    def loss_bound(self) -> float:
        return rounding.margin(1) * (self._loss_noise + rounding.unit(self.dtype) * abs(self.exact.loss))

    def buffer_bound(self, name: str) -> float | None:
        exact = self.exact.buffers[name]
        if not exact.is_floating_point():
            return None
        noise = self._buffer_noise[name] + rounding.unit(self.dtype) * rounding.peak(exact.nan_to_num(0.0, 0.0, 0.0))
        return rounding.margin(exact.numel()) * noise

    def _reduction_error(self, name: str) -> float:
        """Averaging and summing the micro-batches' gradients in any order, then scaling the sum."""
        roundings = len(self.batches) + len(self.batches[0]) + 2
        limits = torch.finfo(self.dtype)
        underflow = limits.smallest_normal * limits.eps / self.loss_scale
        return roundings * (rounding.unit(self.dtype) * self.exact.summands[name] + underflow)

    def _measure(self, probe: Pass) -> None:
        if not probe.norm < float("inf"):
            return
        for name, exact in self.exact.gradients.items():
            error = probe.gradients[name] - exact
            self._peak_noise[name] = max(self._peak_noise[name], rounding.peak(error))
            self._norm_noise[name] = max(self._norm_noise[name], error.norm().item())
        for name, exact in self.exact.buffers.items():
            error = (probe.buffers[name].double() - exact.double()).nan_to_num(0.0, 0.0, 0.0)
            self._buffer_noise[name] = max(self._buffer_noise[name], rounding.peak(error))
        self._loss_noise = max(self._loss_noise, abs(probe.loss - self.exact.loss))
        self._raw_norm_noise = max(self._raw_norm_noise, abs(probe.norm - self.exact.norm))
