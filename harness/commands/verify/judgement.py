"""Turns two recorded runs into a verdict."""

from __future__ import annotations

from collections.abc import Callable

from harness.commands.verify import rates
from harness.commands.verify.continuation import check_continuation, is_same_layout
from harness.commands.verify.ddp_order import apart_from_the_order
from harness.commands.verify.later_saves import compare_later_saves
from harness.commands.verify.recording import CheckOutcome, Parting, Recording
from harness.commands.verify.restore import check_restore
from harness.results import Check, Result


def judge(result: Result, first: Recording, resumed: Recording, resume_again: Callable[[], Recording]) -> None:
    restore, continuation = check_restore(first, resumed), check_continuation(first, resumed)
    if not restore.parting:
        if continuation.parting and continuation.parting.may_be_noise:
            continuation = (
                _apart_from_noise(first, resumed, resume_again())
                or apart_from_the_order(first, resumed, continuation.parting)
                or continuation
            )
        elif not continuation.parting and is_same_layout(first, resumed):
            continuation.parting = compare_later_saves(first, resumed, continuation)
    parting = restore.parting or continuation.parting
    if restore.parting and restore.parting.is_about_rates:  # a wrong rate says more than a wrong counter
        parting = rates.first_parting(first, resumed) or parting
    result.checks = [_check("restore", restore), _check("continue", continuation)]
    result.warnings += restore.warnings + continuation.warnings
    result.not_compared = list(dict.fromkeys(restore.not_compared + continuation.not_compared))
    if parting:
        result.verdict, result.reason = "failed", parting.cause
    elif restore.unproved or continuation.unproved or result.failed_checks:
        result.verdict, result.reason = "error", restore.unproved or continuation.unproved or "nothing was compared"
    else:
        result.verdict = "passed"


def _apart_from_noise(first: Recording, resumed: Recording, again: Recording) -> CheckOutcome | None:
    """What can still be said of a script that does not repeat itself. None if the two resumes agree."""
    noise = check_continuation(resumed, again).parting
    if noise is None:
        return None
    outcome = check_continuation(first, resumed, with_numbers=False)
    outcome.not_compared.append("the losses, the state after each step and any later save")
    outcome.unproved = _does_not_repeat(noise)
    # Noise spreads to the inputs where a model makes them, and to the rates where they follow the loss.
    spread = check_continuation(resumed, again, with_numbers=False).parting
    if spread and outcome.parting and spread.step <= outcome.parting.step:
        outcome.parting = None
        outcome.not_compared.append(f"the batches, the generators and the rates from step {spread.step} on")
    return outcome


def _does_not_repeat(noise: Parting) -> str:
    return (
        "the script does not repeat itself, so its steps cannot be judged. Its state was restored, but two resumes "
        f"from the same save part in step {noise.step} ({noise.differences[0]}). Look for a kernel that is not "
        "deterministic, as with torch.use_deterministic_algorithms, or a generator that is never seeded"
    )


def _check(name: str, outcome: CheckOutcome) -> Check:
    check = Check(name, 1, outcome.elements > 0 and not outcome.parting, outcome.elements, exact=True)
    if parting := outcome.parting:
        check.differences, check.failed_steps = parting.differences, [parting.step]
        for difference in check.differences:
            difference.step = parting.step
    return check
