"""DDP lays its buckets out anew after a process's first step, and that decides in which order the ranks are summed.

So a resumed run's first gradient is rounded otherwise than the uninterrupted run's, unless there are only two ranks.
"""

from __future__ import annotations

from harness.commands.verify.continuation import check_continuation
from harness.commands.verify.recording import Outcome, Parting, Recording

_FIRST_STEPS = 2  # with `static_graph`, the first layout lasts a step longer


def apart_from_the_order(first: Recording, resumed: Recording, parting: Parting) -> Outcome | None:
    """What can still be said if that is why the states part. None if it is not."""
    if parting.update is None or parting.step > first.saved_step + _FIRST_STEPS:
        return None
    due, got = (run.ranks[0].compared[parting.update] for run in (first, resumed))
    # A sum of n terms is off by n roundings of their sizes, and the ranks' gradients are larger than their mean.
    bound = len(first.ranks) ** 2 * due.gradient_rounding * due.gradient_norm
    if not 0 < abs(got.gradient_norm - due.gradient_norm) <= bound:
        return None
    outcome = check_continuation(first, resumed, with_numbers=False)
    outcome.not_compared.append(
        f"the state after step {parting.step}, all later losses and states, and any later save: DDP sums more than two "
        "ranks in another order in a process's first step, which changes the rounding. With two ranks all is compared"
    )
    return outcome
