"""What to do about the two defects of Accelerate, where a verdict points to one."""

from __future__ import annotations

from harness.commands.verify.recording import Recording


def for_the_data_order(resumed: Recording) -> str:
    """A sentence to append, or nothing."""
    if not resumed.ranks[0].start.has_called_load_state:
        return ""
    ways = _ways(resumed, "accelerate-data-order", "set use_seedable_sampler=True and call loader.set_epoch(epoch)")
    return (
        f". Accelerate's load_state does not restore a loader's order: {ways}. After a save within an epoch, "
        "also call skip_first_batches"
    )


def for_the_ticks(resumed: Recording) -> str:
    ways = _ways(resumed, "accelerate-scheduler", "pass step_scheduler_with_optimizer=False and step it once a step")
    return f". A scheduler that is passed to accelerator.prepare ticks once for each process: {ways}"


def _ways(resumed: Recording, fix: str, by_hand: str) -> str:
    if fix in resumed.ranks[0].joined.fixes:
        return by_hand
    return f"apply the fix {fix}, which --fixes tries, or {by_hand}"
