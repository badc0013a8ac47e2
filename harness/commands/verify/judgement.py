"""Turns two recorded runs into a verdict."""

from __future__ import annotations

from collections.abc import Callable

from harness.commands.verify import rates
from harness.commands.verify.continuation import check_continuation, is_same_layout
from harness.commands.verify.later_saves import compare_later_saves
from harness.commands.verify.recording import Outcome, Parting, Recording
from harness.commands.verify.restore import check_restore
from harness.errors import HarnessError
from harness.results import Check, Result


def judge(result: Result, first: Recording, resumed: Recording, resume_again: Callable[[], Recording]) -> None:
    engines = [run.ranks[0].joined.engine for run in (first, resumed)]
    if engines[0] != engines[1]:
        raise HarnessError(f"a run saved by {engines[0]} and resumed by {engines[1]} cannot be compared")
    restore, continuation = check_restore(first, resumed), check_continuation(first, resumed)
    parting, noise = restore.parting or continuation.parting, None
    if restore.parting and restore.parting.is_about_rates:
        parting = rates.first_parting(first, resumed) or parting
    elif parting and parting.may_be_noise and (noise := check_continuation(resumed, resume_again()).parting):
        continuation = check_continuation(first, resumed, with_numbers=False)
        continuation.not_compared.append("the losses, the state after each step and any later save")
        result.reason, parting = _does_not_repeat(parting, noise), continuation.parting
    elif not parting and is_same_layout(first, resumed):
        parting = continuation.parting = compare_later_saves(first, resumed, continuation)
    result.checks = [_check("restore", restore), _check("continue", continuation)]
    result.warnings += restore.warnings + continuation.warnings
    result.not_compared = list(dict.fromkeys(restore.not_compared + continuation.not_compared))
    if parting:
        result.verdict, result.reason = "failed", parting.cause
    elif noise:
        result.verdict = "error"
    elif result.failed_checks:
        result.verdict, result.reason = "error", "nothing was compared"
    else:
        result.verdict = "passed"


def _does_not_repeat(parting: Parting, noise: Parting) -> str:
    return (
        "the script does not repeat itself, so its steps cannot be judged. Its state was restored, and its batches, "
        f"generators and rates agree. The resumed run parts in step {parting.step} ({parting.differences[0]}), but so "
        f"does a second resume from the first, in step {noise.step} ({noise.differences[0]}). Look for a kernel that "
        "is not deterministic, as with torch.use_deterministic_algorithms, or a generator that is never seeded"
    )


def _check(name: str, outcome: Outcome) -> Check:
    check = Check(name, 1, outcome.elements > 0 and not outcome.parting, outcome.elements, exact=True)
    if parting := outcome.parting:
        check.differences, check.failed_steps = parting.differences, [parting.step]
        for difference in check.differences:
            difference.step = parting.step
    return check
