"""Compares each step's learning rates, and says why they part."""

from __future__ import annotations

import math

from harness.commands.verify import cures
from harness.commands.verify.recording import CheckOutcome, Parting, Recording, counterparts, on_ranks, shared_positions
from harness.drivers.script.journal import Update
from harness.results import Difference
from harness.state import names

# A schedule that counts in other units, as 6 of 20 and 9 of 30, rounds otherwise in a double's last digits.
_ROUNDING = 1e-12


def is_of_the_schedule(difference: Difference) -> bool:
    name, state = difference.param, difference.state
    return name.startswith(names.SCHEDULER[:-1]) or (names.is_group(name) and state in ("lr", "initial_lr"))


def first_parting(first: Recording, resumed: Recording) -> Parting | None:
    return next(
        filter(None, (compare(first, resumed, position) for position in shared_positions(first, resumed))), None
    )


def compare(first: Recording, resumed: Recording, position: int) -> Parting | None:
    if first.layout != resumed.layout and any(run.ranks[0].joined.regroups for run in (first, resumed)):
        return _compare_without_groups(first, resumed, position)
    pairs = counterparts(first, resumed, position)
    are_two_engines = first.ranks[0].joined.engine != resumed.ranks[0].joined.engine
    if are_two_engines and any(len(due.rates) != len(got.rates) for due, got in pairs):
        return _compare_without_groups(first, resumed, position)
    ranks = [rank for rank, (due, got) in enumerate(pairs) if not _are_equal(due.rates, got.rates)]
    if not ranks:
        return None
    due, got = pairs[ranks[0]]
    where = f"step {due.step}{on_ranks(ranks, len(pairs))}"
    if len(due.rates) != len(got.rates):
        difference = Difference(names.OPTIMIZER, "lr", expected=due.rates, actual=got.rates, ranks=ranks)
        return Parting(due.step, f"in {where}, another optimizer stepped than in the uninterrupted run", [difference])
    differences = [
        Difference(names.group_name(group), "lr", expected=one, actual=other, ranks=ranks)
        for group, (one, other) in enumerate(zip(due.rates, got.rates, strict=True))
        if not _are_equal([one], [other])
    ]
    values = _shown(differences[0].actual, differences[0].expected)
    return Parting(due.step, f"in {where}, {_cause(first, resumed, got, values)}", differences, is_about_rates=True)


def _compare_without_groups(first: Recording, resumed: Recording, position: int) -> Parting | None:
    """The rates that the ranks have between them: a stage has only its own groups, and DeepSpeed drops empty ones."""
    due, got = (
        sorted({rate for rank in run.ranks for rate in rank.compared[position].rates}) for run in (first, resumed)
    )
    if _are_equal(due, got):
        return None
    update = resumed.ranks[0].compared[position]
    cause = f"the groups' rates are {got}, where {due} were due"
    if len(due) == len(got):
        one, other = next(pair for pair in zip(due, got, strict=True) if not _are_equal([pair[0]], [pair[1]]))
        cause = _cause(first, resumed, update, _shown(other, one))
    difference = Difference(names.OPTIMIZER, "lr", expected=due, actual=got)
    return Parting(update.step, f"in step {update.step}, {cause}", [difference], is_about_rates=True)


def ticking_otherwise(first: Recording, resumed: Recording) -> dict[str, tuple[int, int]]:
    """The schedulers that tick another number of times a step in the resumed run, with both numbers."""
    before, after = _ticks(first), _ticks(resumed)
    return {
        name: (before[name], after[name]) for name in before if name in after and 0 < before[name] != after[name] > 0
    }


def note_other_ticks(first: Recording, resumed: Recording, outcome: CheckOutcome) -> None:
    for name, (before, after) in ticking_otherwise(first, resumed).items():
        owner = name.strip("<>")
        outcome.not_compared.append(f"the {owner}'s own counters: it ticks another number of times a step")
        saved, loaded = (run.ranks[0].start.state.get(name, {}).get("last_epoch", 0) for run in (first, resumed))
        if saved * after != loaded * before:
            outcome.warnings.append(
                f"the {owner} ticks {_times(after)} a step, and did {_times(before)}, but its count went from {saved} "
                f"to {loaded}: unless the rate is constant, it will not follow the uninterrupted run's"
            )


def _ticks(run: Recording) -> dict[str, int]:
    by_step = {update.step: update.state or {} for update in run.ranks[0].compared}
    one, other = (by_step.get(run.saved_step + step, {}) for step in (1, 2))
    return {
        name: other[name]["last_epoch"] - fields["last_epoch"]
        for name, fields in one.items()
        if name.startswith(names.SCHEDULER[:-1]) and "last_epoch" in fields and name in other
    }


def _cause(first: Recording, resumed: Recording, got: Update, values: str) -> str:
    if ticks := list(ticking_otherwise(first, resumed).values()):
        cause = f"the rate is {values}: the scheduler ticks {_times(ticks[0][1])} a step, and did {_times(ticks[0][0])}"
        if ticks[0] == (len(first.ranks), len(resumed.ranks)):
            cause += f" at the save{cures.for_the_ticks(resumed)}"
        return cause
    steps = [update.step for update in first.ranks[0].updates if _are_equal(update.rates, got.rates)]
    known = {
        got.step - first.saved_step: "the scheduler was not restored",
        got.step - 1: "the schedule is a step behind, as when the save comes before scheduler.step()",
        got.step + 1: "the schedule is a step ahead",
    }
    stays = {own.step for own in resumed.ranks[0].compared if _are_equal(own.rates, got.rates)}
    if stays.issuperset(range(first.saved_step + 1, got.step + 2)) and got.step > first.saved_step + 1:
        return f"the rate stays {values}: the scheduler was not restored, or no longer reaches the optimizer that steps"
    if step := next((step for step in known if step in steps), None):
        return f"the rate is that of step {step} ({values}): {known[step]}"
    return f"the rate is {values}: the schedule does not go on as it would have"


def _are_equal(due: list[float], got: list[float]) -> bool:
    return len(due) == len(got) and all(math.isclose(*pair, rel_tol=_ROUNDING) for pair in zip(due, got, strict=True))


def _shown(got: float, due: float) -> str:
    digits = next((digits for digits in (3, 6) if f"{got:.{digits}g}" != f"{due:.{digits}g}"), 15)
    return f"{got:.{digits}g}, where {due:.{digits}g} was due"


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count} times"
