"""The constants of every bound, in one place. docs/explanation/bounds.md derives them."""

from __future__ import annotations

import math

import torch

# How many times a step is repeated with other rounding before a difference is believed.
PROBES = 8
# The operations that an optimizer chains for one element, each of which rounds once.
UPDATE_ROUNDINGS = 16
# Storing a state costs its own spacing, and as much again with weight decay.
STORAGE_SPACINGS = 2
# Nesterov's direction is worked out from two stored momenta, each of which is first multiplied.
DIRECTION_SPACINGS = 4
# Beside one for each rank and each micro-batch, a gradient is rounded as it is averaged and as it is clipped.
GRADIENT_SCALINGS = 2
# A softmax subtracts the largest score, exponentiates and divides.
SOFTMAX_ROUNDINGS = 3
# Independent roundings add in squares. These multiples of their root are allowed in a fitted factor and in a length.
FITTED_FACTOR_MARGIN = 4
CLIPPED_LENGTH_MARGIN = 3
# A value on the edge between two quantised codes may get either.
CODES = 1.0
# A class's step in fp64 stands for its step in fp32 only if they agree to this share of the step.
SAME_STEP = 0.25
# An engine may hold the factor that it clips by in this type, whatever the gradients' is.
CLIP_FACTOR_DTYPE = torch.bfloat16
# Schedules are Python floats, which the reference computes by other formulas.
SCHEDULE_PRECISION = 1e-12


def unit(dtype: torch.dtype) -> float:
    """The largest relative error of rounding once to `dtype`."""
    return torch.finfo(dtype).eps / 2


def coarser(first: torch.dtype, second: torch.dtype) -> torch.dtype:
    return max(first, second, key=unit)


def margin(elements: int) -> float:
    """How far the engine's noise may exceed the largest that was measured. Few elements measure it less well."""
    return 4 + 8 / math.sqrt(max(elements, 1))


def norm_margin(elements: int) -> float:
    """The same for a norm, which varies less than a maximum does."""
    return 2 + 10 / math.sqrt(max(elements, 1))


def spacing(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """At least the distance from each value to its neighbours in `dtype`, subnormal ones included."""
    limits = torch.finfo(dtype)
    return values.abs().add_(limits.smallest_normal).mul_(limits.eps)


def dithered(values: torch.Tensor, dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    """`values` in fp64, each moved at random by up to one rounding to `dtype`."""
    noise = torch.rand(values.shape, generator=generator, dtype=torch.float64, device=generator.device)
    return values.double() * (1 + unit(dtype) * (2 * noise.to(values.device) - 1))


def peak(values: torch.Tensor) -> float:
    if not values.numel():
        return 0.0
    least, most = values.aminmax()  # both are NaN if any element is
    return max(abs(least.item()), abs(most.item()))


def square_sum(values: torch.Tensor) -> float:
    flat = values.double().reshape(-1)
    return flat.dot(flat).item()
