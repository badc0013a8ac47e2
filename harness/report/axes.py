"""Places numbers of any size along a chart's vertical axis."""

from __future__ import annotations

import math
from dataclasses import dataclass

_MOST_INTERVALS = 4
_TINY, _HUGE = 1e-300, 1e300  # past these, the ticks' own arithmetic would overflow


@dataclass
class Axis:
    ticks: list[float]
    is_log: bool

    def share(self, value: float) -> float:
        """From 0 at the bottom to 1 at the top. NaN goes to the top, with infinity: neither is within any bound."""
        low, high = self.ticks[0], self.ticks[-1]
        value = high if math.isnan(value) else min(max(value, low), high)
        scale = math.log10 if self.is_log else float
        return (scale(value) - scale(low)) / (scale(high) - scale(low))


def linear(values: list[float]) -> Axis:
    """Includes zero, so that a gap looks as large as it is."""
    finite = [0.0, *(min(max(value, -_HUGE), _HUGE) for value in values if _TINY < abs(value) < math.inf)]
    low, high = min(finite), max(finite)
    if low == high:
        return Axis([0.0, 1.0], is_log=False)
    rough = (high - low) / _MOST_INTERVALS
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next((unit * factor for factor in (1, 2, 2.5, 5) if unit * factor >= rough * 0.999), unit * 10)
    return Axis([n * step for n in range(math.floor(low / step), math.ceil(high / step - 1e-6) + 1)], is_log=False)


def logarithmic(values: list[float]) -> Axis:
    """Has a tick at every power that it spans, or at every nth, counted from 1."""
    powers = [math.log10(min(max(value, 1e-30), 1e30)) for value in values if 0 < value < math.inf] or [0.0]
    stride = max(1, math.ceil((max(powers) - min(powers)) / _MOST_INTERVALS))
    low = math.floor(min(powers) / stride)
    high = max(low + 1, math.ceil(max(powers) / stride))
    return Axis([10.0 ** (n * stride) for n in range(low, high + 1)], is_log=True)


def fitting(values: list[float]) -> Axis:
    """Logarithmic where a linear axis would press the small values flat."""
    positive = [value for value in values if 0 < value < math.inf]
    return logarithmic(values) if positive and max(positive) > 100 * min(positive) else linear(values)


def short(value: float, digits: int = 3) -> str:
    mantissa, _, exponent = f"{value:.{digits}g}".partition("e")
    return f"{mantissa}e{int(exponent)}" if exponent else mantissa
