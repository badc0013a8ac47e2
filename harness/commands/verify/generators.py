"""Compares the global random generators, and tells one that matters from one that the steps never draw from."""

from __future__ import annotations

import itertools

from harness.commands.verify.recording import CheckOutcome, Parting, RankRecording, Recording
from harness.drivers.script.journal import Update
from harness.results import Difference


def differing(due: Update, got: Update) -> list[str]:
    pairs = (due.generators_before, got.generators_before), (due.generators_after, got.generators_after)
    return [name for name in due.generators_after if any(one.get(name) != other.get(name) for one, other in pairs)]


def is_used(rank: RankRecording, name: str) -> bool:
    states = {own.get(name) for update in rank.updates for own in (update.generators_before, update.generators_after)}
    return len(states) > 1


def compare(first: Recording, resumed: Recording, position: int, numbers_differ: bool) -> Parting | None:
    """A generator is to blame if every step draws from it, or if this one did and came out differently."""
    blamed: dict[str, list[int]] = {}
    for rank, (one, other) in enumerate(zip(first.ranks, resumed.ranks, strict=True)):
        due, got = one.compared[position], other.compared[position]
        for name in differing(due, got):
            was_drawn_from = due.generators_before.get(name) != due.generators_after[name]
            if _is_used_in_every_step(one, name) or (was_drawn_from and numbers_differ):
                blamed.setdefault(name, []).append(rank)
    if not blamed:
        return None
    differences = []
    for name, ranks in blamed.items():
        states = [
            f"digest {run.ranks[ranks[0]].compared[position].generators_after.get(name)}" for run in (first, resumed)
        ]
        differences.append(Difference("<random>", name, expected=states[0], actual=states[1], ranks=ranks))
    step, found = first.ranks[0].compared[position].step, differences[0]
    return Parting(step, f"in step {step}, {cause(first, resumed, found.ranks[0], found.state, position)}", differences)


def cause(first: Recording, resumed: Recording, rank: int, name: str, position: int) -> str:
    subject = f"rank {rank}'s {name}" if len(first.ranks) > 1 else f"the {name}"
    due = [own.compared[position].generators_before.get(name) for own in first.ranks]
    got = resumed.ranks[rank].compared[position].generators_before.get(name)
    if position > 0 or got == due[rank]:
        return f"{subject} was drawn from more or less often than in the uninterrupted run"
    if got in due:
        return f"{subject} was not restored: it has rank {due.index(got)}'s state"
    at_the_save = [own.generators_after.get(name) for own in first.ranks[rank].updates if own.step == first.saved_step]
    if {due[rank], *at_the_save} & set(resumed.ranks[rank].start.set_generators):
        return f"{subject} was restored, but then drawn from before the step, as by a new DataLoader iterator"
    return f"{subject} was not restored"


def note_the_harmless(first: Recording, resumed: Recording, outcome: CheckOutcome) -> None:
    """For runs that agree in all else."""
    used: set[str] = set()
    unused: set[str] = set()
    for one, other in zip(first.ranks, resumed.ranks, strict=True):
        for name in (name for pair in zip(one.compared, other.compared, strict=False) for name in differing(*pair)):
            (used if is_used(one, name) else unused).add(name)
    for name in sorted(used):
        outcome.warnings.append(
            f"the {name} differs after the resume. These steps did not depend on it, but the script does draw from it, "
            "perhaps to shuffle the next epoch: raise --steps to pass the end of one"
        )
    if unused - used:
        names = " and ".join(f"the {name}" for name in sorted(unused - used))
        outcome.not_compared.append(f"{names}: not restored, but no step of the uninterrupted run drew from it")


def _is_used_in_every_step(rank: RankRecording, name: str) -> bool:
    after = {update.step: update.generators_after.get(name) for update in rank.updates}
    return len(after) > 1 and all(one != other for one, other in itertools.pairwise(after.values()))
