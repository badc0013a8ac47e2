"""DDP lays its buckets out anew after a process's first step, and that decides in which order the ranks are summed.

So a resumed run's first gradient is rounded otherwise than the uninterrupted run's, unless there are only two ranks.
"""

from __future__ import annotations

import math

from harness.commands.verify.continuation import check_continuation
from harness.commands.verify.recording import CheckOutcome, Parting, Recording
from harness.results import Difference

_FIRST_STEPS = 2  # with `static_graph`, the first layout lasts a step longer


def apart_from_the_order(first: Recording, resumed: Recording, parting: Parting) -> CheckOutcome | None:
    """What can still be said if that is why the states part. None if it is not."""
    if parting.update is None or parting.step > first.saved_step + _FIRST_STEPS:
        return None
    due, got = (run.ranks[0].compared[parting.update] for run in (first, resumed))
    # A sum of n terms is off by n roundings of their sizes, and the ranks' gradients are larger than their mean.
    rounding = len(first.ranks) ** 2 * due.gradient_rounding
    if not 0 < abs(got.gradient_norm - due.gradient_norm) <= rounding * due.gradient_norm:
        return None
    if not all(_rounding_reaches(found, first, rounding) for found in parting.differences):
        return None
    outcome = check_continuation(first, resumed, with_numbers=False)
    outcome.not_compared.append(
        f"the state after step {parting.step}, all later losses and states, and any later save: DDP sums more than two "
        "ranks in another order in a process's first step, which changes the rounding. With two ranks all is compared"
    )
    return outcome


def _rounding_reaches(difference: Difference, first: Recording, rounding: float) -> bool:
    """It changes no count, and an option only as far as one that the optimizer works out from the gradient."""
    expected, actual = difference.expected, difference.actual
    if difference.kind != "values":
        return False
    if not isinstance(expected, float) or not isinstance(actual, float):
        return difference.param in first.trained and isinstance(expected, str)  # a tensor's digest
    if expected.is_integer() and actual.is_integer():
        return False
    return difference.param in first.trained or math.isclose(expected, actual, rel_tol=rounding)
