"""One Muon matrix's step, link by link: the momentum, what goes into Newton-Schulz, what comes out, and the weight.

Each link starts from the engine's own value before it. Newton-Schulz magnifies noise in a gradient's weak directions
up to 485 times, and in half precision it adds several percent of its own. So neither gets into the weight's bound.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from harness.bounds import rounding
from harness.bounds.prediction import Intermediate, Prediction, Statistic
from harness.optimizers.families.muon import MOMENTUM, mathematics, newton_schulz
from harness.state.large import loaded
from harness.state.names import MASTER
from harness.state.records import Call, Moment
from harness.state.snapshot import Shard

_LOOKALIKE = 0.1  # the share of the error that a known wrong step may leave unexplained


@dataclass
class PredictedUpdate:
    """What the reference says of the step from the new momentum to the new weight."""

    weight: Prediction
    length: Statistic | None = None  # of the engine's step, along the direction
    intermediates: dict[str, Intermediate] = field(default_factory=dict)


@dataclass
class MatrixStep:
    name: str
    options: dict[str, Any]
    before: dict[str, Any]
    after: Moment
    dtype: torch.dtype  # of the gradients, and so of the momentum
    per_shard: bool

    def __post_init__(self) -> None:
        self.beta, self.lr = self.options["momentum"], self.options["lr"]
        self.is_gram = self.options["ns_method"] == "gram"
        self.weight = self.before[MASTER].double()
        self.decayed = self.weight * (1 - self.lr * self.options["weight_decay"])
        actual = self.after.state.get((self.name, MASTER))
        self.taken = (self.decayed - actual) / self.lr if self.lr and _has_shape(actual, self.weight) else None
        self.old = self.before.get(MOMENTUM, torch.zeros_like(self.weight)).double()
        self.new = self.after.state.get((self.name, MOMENTUM), self.old).double()
        if self.new.shape != self.old.shape:
            self.new = self.old  # the momentum's own comparison reports it
        regions = self.after.state.regions.get((self.name, MASTER), [])
        self.shards: set[Shard] = {region.shard for region in regions if region.shard}
        apart = [shard for shard in self.shards if self.per_shard or shard.of_experts]
        self.parts = [shard for shard in apart if shard.take(self.weight).numel()]

    def momentum(self, gradient: torch.Tensor, gradient_bound: float) -> Prediction:
        exact = self.beta * self.old + (1 - self.beta) * gradient
        sizes = self.old.abs() + (1 - self.beta) * gradient.abs()
        storage = rounding.STORAGE_SPACINGS * rounding.spacing(sizes, self.dtype)
        return Prediction(exact, (1 - self.beta) * gradient_bound + storage)

    def implied_gradient(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The gradient that the engine's momentum took in, and a bound on each element's error."""
        error = rounding.spacing(self.new.abs() + self.old.abs(), self.dtype)
        return (self.new - self.beta * self.old) / (1 - self.beta), error / (1 - self.beta)

    def update(self, thorough: bool) -> PredictedUpdate:
        direction = (1 + self.beta) * self.new - self.beta * self.old  # Nesterov's
        uncertainty = rounding.spacing(self.new.abs() + self.old.abs(), self.dtype)
        allowed = rounding.DIRECTION_SPACINGS * uncertainty
        call = self._recorded(direction, allowed)
        if call is None:
            return self._from_the_momentum(direction, uncertainty, thorough)
        given = Intermediate(direction, call.given.double(), allowed)
        if given.holds:
            update = self._from_the_call(call, thorough)
        else:
            update = self._from_the_momentum(direction, uncertainty, thorough)
            if self._went_shard_by_shard(update.weight):  # so the call is that of another matrix's shard
                return update
        update.intermediates = {"newton_schulz_input": given} | update.intermediates
        return update

    def _went_shard_by_shard(self, weight: Prediction) -> bool:
        if self.taken is None or weight.explain is None:
            return False
        return weight.explain(self.after.state[self.name, MASTER]) is not None

    def _from_the_momentum(self, direction: torch.Tensor, uncertainty: torch.Tensor, thorough: bool) -> PredictedUpdate:
        """With no call to go by, the weight's bound has to take in all of the iteration's noise."""
        # Each method has a half precision of its own, and one run can use both.
        half = torch.float16 if self.is_gram else torch.bfloat16
        dtype = half if self.after.calls_in_halves else torch.float32
        exact = mathematics.by_shard(direction, self.parts)
        probes = newton_schulz.probes(direction, uncertainty, self.parts, dtype, self.is_gram, thorough)
        bound = rounding.spacing(exact, self.dtype) + newton_schulz.bound(exact, probes)
        is_sharp = dtype == self.dtype == torch.float32
        return PredictedUpdate(
            self._weight(exact, bound, direction), None if is_sharp else self._length(exact, probes, direction)
        )

    def _from_the_call(self, call: Call, thorough: bool) -> PredictedUpdate:
        direction, dtype = call.given.double(), call.result.dtype
        exact = mathematics.by_shard(direction, self.parts)
        parts = [shard.take(exact) for shard in self.parts] or [exact]
        scale = self._joined(
            [torch.full_like(part, mathematics.aspect_scale(mathematics.as_matrix(part))) for part in parts]
        )

        def probes(dtype: torch.dtype, normalised_in: torch.dtype) -> list[torch.Tensor]:
            uncertainty = rounding.unit(normalised_in) * direction.abs()
            return newton_schulz.probes(direction, uncertainty, self.parts, dtype, self.is_gram, thorough)

        # An iteration in halves may normalise its input in the input's own precision.
        own = probes(dtype, dtype if dtype == torch.float32 else rounding.coarser(dtype, call.given.dtype))
        result = Intermediate(exact, call.result.double() * scale, newton_schulz.bound(exact, own))
        intermediates = {"newton_schulz": result}
        if call.in_fp32 is not None:
            sharp = newton_schulz.bound(exact, probes(torch.float32, torch.float32))
            intermediates["newton_schulz_in_fp32"] = Intermediate(exact, call.in_fp32.double() * scale, sharp)
        # A wrong iteration must show in the weight too.
        expected = result.actual if all(found.holds for found in intermediates.values()) else exact
        # The result is scaled in its own precision, and then cast to the gradients'.
        bound = torch.where(scale == 1, 0.0, rounding.spacing(expected, dtype) / 2)
        if self.dtype != dtype:
            bound += rounding.spacing(expected.abs() + bound, self.dtype) / 2
        length = None if dtype == torch.float32 else self._length(exact, own, direction)
        return PredictedUpdate(self._weight(expected, bound, direction), length, intermediates)

    def _weight(self, update: torch.Tensor, bound: torch.Tensor, direction: torch.Tensor) -> Prediction:
        expected = self.decayed - self.lr * update

        def explain(actual: torch.Tensor) -> str | None:
            if self.parts or not self.shards:
                return None
            lookalike = self.decayed - self.lr * mathematics.by_shard(direction, self.shards)
            matches = (actual - lookalike).norm() <= _LOOKALIKE * (actual - expected).norm()
            return "equal to per-shard Muon" if matches else None

        return Prediction(expected, self._storage(update) + self.lr * bound, self.weight, explain)

    def _storage(self, update: torch.Tensor) -> torch.Tensor:
        """The cost of keeping the weight in fp32, and of the fp32 factors on the way: loss scale, clip and rate."""
        step = self.lr * update.abs()
        factors = rounding.UPDATE_ROUNDINGS * rounding.unit(torch.float32) * step
        return rounding.STORAGE_SPACINGS * rounding.spacing(self.weight.abs() + step, torch.float32) + factors

    def _length(self, exact: torch.Tensor, probes: list[torch.Tensor], direction: torch.Tensor) -> Statistic | None:
        """A half-precision iteration is far off in weak directions, which this weighting leaves out."""
        along = (exact * direction).sum().item()
        if self.taken is None or along == 0:
            return None
        spread = max(((probe - exact) * direction).abs().sum().item() for probe in probes)
        floor = (
            self._storage(exact) / self.lr + rounding.spacing(exact, self.dtype) + newton_schulz.bound(exact, [exact])
        )
        allowed = rounding.norm_margin(exact.numel()) * spread + (floor * direction.abs()).sum().item()
        return Statistic(1.0, (self.taken * direction).sum().item() / along, allowed / along)

    def _recorded(self, direction: torch.Tensor, allowed: torch.Tensor) -> Call | None:
        """The engine's call for this matrix, or its calls for the shards put together, in the parameter's shape."""
        wholes = (direction, allowed, torch.zeros_like(direction) if self.taken is None else self.taken)
        by_part = [tuple(map(shard.take, wholes)) for shard in self.parts] or [wholes]
        calls = [newton_schulz.call_for(self.after.calls, *part) for part in by_part]
        if not all(calls):
            return None
        given, results, in_fp32 = zip(*(map(loaded, call) for call in calls if call), strict=True)
        again = None if in_fp32[0] is None else self._joined(in_fp32)
        return Call(self._joined(given), self._joined(results), again)

    def _joined(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        if not self.parts:
            return parts[0].reshape(self.weight.shape)
        whole = parts[0].new_zeros(self.weight.numel())
        for shard, part in zip(self.parts, parts, strict=True):
            whole[shard.positions(tuple(self.weight.shape))] = part.reshape(-1)
        return whole.view(self.weight.shape)


def _has_shape(value: Any, like: torch.Tensor) -> bool:
    return getattr(value, "shape", None) == like.shape
