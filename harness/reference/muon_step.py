"""One Muon matrix's step: its momentum from the reference's gradient, its weight from the engine's momentum.

Newton-Schulz magnifies noise in a gradient's weak directions up to 485 times. Starting it from the engine's own
direction keeps the gradient's rounding out of the weight's bound.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from harness.reference import muon, rounding
from harness.reference.prediction import Prediction, Statistic
from harness.state.records import Moment
from harness.state.snapshot import MASTER, Shard

_LOOKALIKE = 0.1  # the share of the error that a known wrong step may leave unexplained


@dataclass
class MuonStep:
    name: str
    options: dict[str, Any]
    before: dict[str, Any]
    after: Moment
    dtype: torch.dtype  # of the gradients, and so of the momentum
    per_shard: bool

    def __post_init__(self) -> None:
        self.beta = self.options["momentum"]
        self.weight = self.before[MASTER].double()
        self.old = self.before.get(muon.MOMENTUM, torch.zeros_like(self.weight)).double()
        self.new = self.after.state.values.get((self.name, muon.MOMENTUM), self.old).double()
        if self.new.shape != self.old.shape:
            self.new = self.old  # the momentum's own comparison reports it
        regions = self.after.state.regions.get((self.name, MASTER), [])
        self.shards: set[Shard] = {region.shard for region in regions if region.shard}

    def momentum(self, gradient: torch.Tensor, gradient_bound: float) -> Prediction:
        exact = self.beta * self.old + (1 - self.beta) * gradient
        sizes = self.old.abs() + (1 - self.beta) * gradient.abs()
        return Prediction(exact, (1 - self.beta) * gradient_bound + 2 * rounding.spacing(sizes, self.dtype))

    def implied_gradient(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The gradient that the engine's momentum took in, and a bound on each element's error."""
        error = rounding.spacing(self.new.abs() + self.old.abs(), self.dtype)
        return (self.new - self.beta * self.old) / (1 - self.beta), error / (1 - self.beta)

    def weights(self, thorough: bool) -> tuple[Prediction, Statistic | None]:
        """The weight after the step, and the length of the engine's step along the momentum's direction."""
        direction, uncertainty = self._direction()
        shards = self.shards if self.per_shard else set()
        exact = muon.by_shard(direction, shards)
        iteration_dtype = self.after.newton_schulz_dtype
        probes = [muon.by_shard(direction, shards, iteration_dtype, self.options["ns_method"] == "gram")]
        generator = torch.Generator().manual_seed(0)
        for _ in range(rounding.PROBES * thorough):
            noise = uncertainty * (2 * torch.rand(direction.shape, generator=generator, dtype=torch.float64) - 1)
            moved = rounding.dithered(direction + noise, iteration_dtype, generator)
            probes.append(muon.by_shard(moved, shards, iteration_dtype, self.options["ns_method"] == "gram"))
        lr = self.options["lr"]
        decayed = self.weight * (1 - lr * self.options["weight_decay"])
        storage = 2 * rounding.spacing(self.weight.abs() + lr * exact.abs(), torch.float32)
        # The update is rounded to the gradients' dtype, and the iteration's fp32 errors grow by its gain.
        floor = rounding.spacing(exact, self.dtype) + muon.GAIN * rounding.unit(torch.float32) * rounding.peak(exact)
        noise_peak = max(rounding.peak(probe - exact) for probe in probes)
        bound = storage + lr * (floor + rounding.margin(exact.numel()) * noise_peak)

        def explain(actual: torch.Tensor) -> str | None:
            if self.per_shard or not self.shards:
                return None
            lookalike = decayed - lr * muon.by_shard(direction, self.shards)
            matches = (actual - lookalike).norm() <= _LOOKALIKE * (actual - (decayed - lr * exact)).norm()
            return "equal to per-shard Muon" if matches else None

        prediction = Prediction(decayed - lr * exact, bound, self.weight, explain)
        along = (exact * direction).sum().item()
        actual = self.after.state.values.get((self.name, MASTER))
        is_sharp = iteration_dtype == torch.float32 and (self.dtype == torch.float32 or not uncertainty.any())
        if is_sharp or lr * along == 0 or getattr(actual, "shape", None) != exact.shape:
            return prediction, None
        # A half-precision iteration is far off in weak directions, which this weighting leaves out.
        spread = max(((probe - exact) * direction).abs().sum().item() for probe in probes)
        allowed = rounding.norm_margin(exact.numel()) * spread + ((storage / lr + floor) * direction.abs()).sum().item()
        return prediction, Statistic(1.0, ((decayed - actual) / lr * direction).sum().item() / along, allowed / along)

    def _direction(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Nesterov's direction, and how far the engine's may lie from it."""
        direction = (1 + self.beta) * self.new - self.beta * self.old
        uncertainty = rounding.spacing(self.new.abs() + self.old.abs(), self.dtype)
        # Half precision leaves too much of it uncertain, so the ranks record what they orthogonalised.
        # A recording is used only if it is this direction to within that uncertainty.
        for recorded in self.after.newton_schulz_inputs:
            if recorded.numel() == direction.numel() and recorded.shape[0] == direction.shape[0]:
                candidate = recorded.reshape(direction.shape)
                is_near = (candidate[0] - direction[0]).abs() <= 4 * uncertainty[0]
                if is_near.all() and ((candidate - direction).abs() <= 4 * uncertainty).all():
                    return candidate.double(), torch.zeros(())
        return direction, uncertainty
