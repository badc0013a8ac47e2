"""The gradient of one step in fp64, and a measure of how far rounding can move it."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from harness.bounds import rounding
from harness.errors import HarnessError
from harness.reference.passes import Models, Pass, clip_factor
from harness.state.snapshot import Snapshot
from harness.state.stretches import map_chunks
from harness.workload.tasks import Batch


class Gradients:
    """The exact gradient with bounds around it. Each `measure` can only widen them."""

    def __init__(
        self,
        models: Models,
        state: Snapshot,
        batches: list[list[Batch]],
        clip: float,
        loss_scale: float,
        on_progress: Callable[[str], None],
        routes: dict[str, torch.Tensor] | None = None,
    ) -> None:
        self.models, self.batches, self.routes = models, batches, routes or {}
        self._run = functools.partial(models.run, state=state, batches=batches, clip=clip, routes=routes)
        self.clip, self.loss_scale = clip, loss_scale
        self.dtype, self.on_progress = models.task.dtype, on_progress
        on_progress("the gradient")
        self.exact = self._run(models.exact)
        if not models.is_known_to_repeat:
            self._require_that_it_repeats()
            models.is_known_to_repeat = True
        self._peak_noise = dict.fromkeys(self.exact.gradients, 0.0)
        self._norm_noise = dict.fromkeys(self.exact.gradients, 0.0)
        self._buffer_noise = dict.fromkeys(self.exact.buffers, 0.0)
        self._score_noise = dict.fromkeys(self.exact.scores, 0.0)
        self._loss_noise = self._raw_norm_noise = 0.0
        self._measure(self._run(models.working, loss_scale=loss_scale))

    def measure_more(self) -> None:
        if not self.models.task.is_built_in:
            self._require_that_it_repeats()  # it may draw only at some steps
        generator = torch.Generator(self.models.device).manual_seed(0)
        for probe in range(rounding.PROBES):
            self.on_progress(f"the gradient's noise, probe {probe + 1} of {rounding.PROBES}")
            self._measure(self._run(self.models.exact, dither=generator))

    def may_overflow(self) -> bool:
        """Whether the working precision overflows at this loss scale, or comes near enough for the order to matter."""
        # A rank's gradient is averaged after it is computed, so it is DP times its share.
        scale = self.loss_scale * len(self.batches) * 2
        norm = self._run(self.models.working, loss_scale=scale).norm
        return not norm < float("inf")

    def bound(self, name: str) -> float:
        """On each element of one gradient."""
        exact = self.exact.gradients[name]
        return rounding.margin(exact.numel()) * self._peak_noise[name] + self._reduction_error(name)

    def norm_bound(self, names: list[str]) -> float:
        """On the length of the error over several gradients."""
        noise = sum(self._norm_noise[name] ** 2 for name in names) ** 0.5
        elements = sum(self.exact.gradients[name].numel() for name in names)
        length = sum(self.exact.squares[name] for name in names) ** 0.5
        scalings = rounding.GRADIENT_SCALINGS * rounding.unit(self.dtype) * length
        few_elements = max(map(self._reduction_error, names))
        return rounding.norm_margin(elements) * noise + scalings + few_elements

    def raw_norm_bound(self) -> float:
        clipped = self.norm_bound(list(self.exact.gradients)) / clip_factor(self.exact.norm, self.clip)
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

    def score_bound(self, layer: str) -> float:
        """On each of a router's scores. An engine may choose by their softmax, which it takes in fp32."""
        exact = self.exact.scores[layer]
        softmax = rounding.SOFTMAX_ROUNDINGS * rounding.unit(torch.float32) * (1 + rounding.peak(exact))
        return rounding.margin(exact.numel()) * self._score_noise[layer] + softmax

    def _require_that_it_repeats(self) -> None:
        """Randomness in a model would pass for rounding and widen the bounds, or be blamed on the engine."""
        exact = self.exact.gradients
        length = sum(self.exact.squares.values()) ** 0.5
        for seed in range(rounding.PROBES if self.exact.drew_random_numbers else 1):
            again = self._run(self.models.exact, seed=seed + 1).gradients
            change = sum(rounding.square_sum(again.pop(name).sub_(exact[name])) for name in exact) ** 0.5
            if change > rounding.UPDATE_ROUNDINGS * rounding.unit(torch.float32) * length:  # threads may reorder a sum
                raise HarnessError(
                    "the model draws random numbers even with its dropout switched off, or keeps a state outside its "
                    "buffers: the same weights and batch give another gradient each time, so no step can be predicted"
                )

    def _reduction_error(self, name: str) -> float:
        """Averaging and summing the micro-batches' gradients in any order, then scaling the sum."""
        roundings = len(self.batches) + len(self.batches[0]) + rounding.GRADIENT_SCALINGS
        limits = torch.finfo(self.dtype)
        underflow = limits.smallest_normal * limits.eps / self.loss_scale
        return roundings * (rounding.unit(self.dtype) * self.exact.summands[name] + underflow)

    def _measure(self, probe: Pass) -> None:
        if not probe.norm < float("inf"):
            return

        def peak_and_square(exact: torch.Tensor, probed: torch.Tensor) -> tuple[float, float]:
            error = probed.double() * probe.factor - exact
            return rounding.peak(error), rounding.square_sum(error)

        for name, exact in self.exact.gradients.items():
            peaks, squares = zip(*map_chunks(peak_and_square, exact, probe.gradients.pop(name)), strict=True)
            self._peak_noise[name] = max(self._peak_noise[name], *peaks)
            self._norm_noise[name] = max(self._norm_noise[name], sum(squares) ** 0.5)
        for name, exact in self.exact.buffers.items():
            error = (probe.buffers[name].double() - exact.double()).nan_to_num(0.0, 0.0, 0.0)
            self._buffer_noise[name] = max(self._buffer_noise[name], rounding.peak(error))
        for layer, exact in self.exact.scores.items():
            self._score_noise[layer] = max(self._score_noise[layer], rounding.peak(probe.scores[layer] - exact))
        self._loss_noise = max(self._loss_noise, abs(probe.loss - self.exact.loss))
        self._raw_norm_noise = max(self._raw_norm_noise, abs(probe.norm - self.exact.norm))
