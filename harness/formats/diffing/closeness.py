"""How far apart two values are, and which differences `diff --within` then allows."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch

from harness.errors import InputError
from harness.formats.files.stored import CHUNK
from harness.results import Comparison, Difference

CLIENT = "<client state>"
# Where a plain number may be a loss or a metric. Elsewhere it is a setting or a rate, which no rounding moves.
_HOLD_RESULTS = (CLIENT, "trainer_state.json")


@dataclass
class Measured(Difference):
    relative_error: float = math.inf


@dataclass
class Diff(Comparison):
    """With `within`, `differences` has only those that it does not allow."""

    largest: Measured | None = None  # of all that were measured, allowed or not

    def allow(self, within: float | None) -> None:
        if within is None:
            return
        kept = []
        for difference in self.differences:
            if isinstance(difference, Measured) and difference.kind == "values":
                if self.largest is None or difference.relative_error > self.largest.relative_error:
                    self.largest = difference
                if difference.relative_error <= within:
                    continue
            kept.append(difference)
        self.differences = kept


def check_within(within: Any) -> None:
    if within is not None and (isinstance(within, bool) or not isinstance(within, int | float) or not 0 <= within < 1):
        raise InputError(
            f"within: {within!r} is no relative error. Give a number of at least 0 and below 1, such as 1e-5; "
            "at 1, a tensor of zeros would pass for any other"
        )


def measured(differences: list[Difference], expected: Any, actual: Any) -> list[Difference]:
    """The differences of two values, with their relative error unless they are counts or no numbers at all."""
    if [difference.kind for difference in differences] != ["values"]:
        return differences
    first, second = _fractional(expected), _fractional(actual)
    if first is None or second is None or (_is_count(first) and _is_count(second)):
        return differences
    return [Measured(**vars(differences[0]), relative_error=_relative_error(first, second))]


def holds_results(owner: str) -> bool:
    return owner in _HOLD_RESULTS


def _fractional(value: Any) -> torch.Tensor | None:
    if isinstance(value, float):
        return torch.tensor([value], dtype=torch.float64)
    return value.reshape(-1) if isinstance(value, torch.Tensor) and value.is_floating_point() else None


def _is_count(values: torch.Tensor) -> bool:
    """torch keeps its step counts as floats."""
    return len(values) == 1 and float(values).is_integer()


def _relative_error(expected: torch.Tensor, actual: torch.Tensor) -> float:
    """The norm of the difference over the norm of `expected`. Infinite if either holds a NaN or an infinity."""
    errors, sizes = [], []
    for first, second in zip(expected.split(CHUNK), actual.split(CHUNK), strict=True):
        errors.append(float((second.double() - first.double()).norm()))
        sizes.append(float(first.double().norm()))
    error, size = math.hypot(*errors), math.hypot(*sizes)
    if not math.isfinite(error + size):
        return math.inf
    if size == 0:
        return math.inf if error else 0.0
    return error / size
