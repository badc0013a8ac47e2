"""`continue`: each resumed step is the step that the uninterrupted run took."""

from __future__ import annotations

import json

from harness.commands.verify import batches, generators, rates
from harness.commands.verify.recording import (
    CheckOutcome,
    Parting,
    Recording,
    counterparts,
    on_ranks,
    shared_positions,
    side_model,
)
from harness.commands.verify.states import StateComparer
from harness.results import Difference
from harness.state import names

_HIDDEN = "something that the script or its model keeps was not restored"


def is_same_layout(first: Recording, resumed: Recording) -> bool:
    return first.layout == resumed.layout and not batches.is_split_otherwise(first, resumed)


def check_continuation(first: Recording, resumed: Recording, with_numbers: bool = True) -> CheckOutcome:
    """Without `with_numbers`, the losses and the states are left out."""
    outcome = CheckOutcome()
    if is_same_layout(first, resumed):
        outcome.parting = _same_layout(first, resumed, with_numbers, outcome)
    else:
        outcome.parting = _other_layout(first, resumed, outcome)
    outcome.parting = outcome.parting or _other_length(first, resumed)
    return outcome


def _same_layout(first: Recording, resumed: Recording, with_numbers: bool, outcome: CheckOutcome) -> Parting | None:
    comparer = StateComparer(first, resumed)
    for position in shared_positions(first, resumed):
        due = [rank.compared[position] for rank in first.ranks]
        outcome.elements += sum(len(own.inputs) + len(own.rates) + len(own.losses) for own in due)
        numbers = None
        if with_numbers:
            numbers = _losses(first, resumed, position) or _states(first, resumed, position, comparer, outcome)
        if parting := (
            batches.compare(first, resumed, position)
            or _modes(first, resumed, position)
            or generators.compare(first, resumed, position, numbers is not None)
            or rates.compare(first, resumed, position)
            or numbers
        ):
            return parting
    generators.note_the_harmless(first, resumed, outcome)
    updates = [update for rank in first.ranks for update in rank.compared]
    if not any(digest for update in updates for digest in update.inputs):
        outcome.not_compared.append("the batches: no module was seen to get a tensor, as inside a compiled function")
    if not any(update.losses for update in updates):
        outcome.not_compared.append("the losses: no backward pass from a single number was seen")
    return None


def _other_layout(first: Recording, resumed: Recording, outcome: CheckOutcome) -> Parting | None:
    outcome.not_compared.append(
        "each rank's batches and generators, the losses, the state after each step and any later save: "
        "they cannot match at another layout or accumulation"
    )
    for position in shared_positions(first, resumed):
        due = first.ranks[0].compared[position]
        outcome.elements += len(due.rates)
        if parting := (
            batches.compare_global(first, resumed, due.step, outcome)
            or _modes(first, resumed, position)
            or rates.compare(first, resumed, position)
        ):
            return parting
    return None


def _modes(first: Recording, resumed: Recording, position: int) -> Parting | None:
    due, got = zip(*counterparts(first, resumed, position), strict=True)
    ranks = [rank for rank in range(len(due)) if due[rank].is_training != got[rank].is_training]
    if not ranks:
        return None
    expected, actual = ("training" if own[ranks[0]].is_training else "evaluation" for own in (due, got))
    cause = (
        f"in step {due[0].step}{on_ranks(ranks, len(due))}, the model is in {actual} mode, and was in {expected} mode"
    )
    return Parting(due[0].step, cause, [Difference("<model>", "mode", expected=expected, actual=actual, ranks=ranks)])


def _losses(first: Recording, resumed: Recording, position: int) -> Parting | None:
    due, got = ([rank.compared[position] for rank in run.ranks] for run in (first, resumed))
    # As text, in which a NaN equals itself: a step that overflows is skipped alike in both runs.
    ranks = [rank for rank in range(len(due)) if json.dumps(due[rank].losses) != json.dumps(got[rank].losses)]
    if not ranks:
        return None
    losses = due[ranks[0]].losses, got[ranks[0]].losses
    expected, actual = next((pair for pair in zip(*losses, strict=False) if repr(pair[0]) != repr(pair[1])), losses)
    difference = Difference(names.ENGINE, "loss", expected=expected, actual=actual, ranks=ranks)
    cause = (
        f"in step {due[0].step}{on_ranks(ranks, len(due))}, the loss is {actual}, where {expected} was due, from the "
        f"same state and inputs: {_HIDDEN}, such as a counter, a generator of its own or the labels' order"
    )
    return Parting(due[0].step, cause, [difference], may_be_noise=True)


def _states(
    first: Recording, resumed: Recording, position: int, comparer: StateComparer, outcome: CheckOutcome
) -> Parting | None:
    states = ([rank.compared[position].state or {} for rank in run.ranks] for run in (first, resumed))
    comparison = comparer.compare(*states)
    outcome.elements += comparison.elements
    outcome.not_compared += comparison.not_compared
    if not comparison.differences:
        return None
    if all(map(rates.is_of_the_schedule, comparison.differences)) and (parting := rates.first_parting(first, resumed)):
        return parting
    step, found = first.ranks[0].compared[position].step, comparison.differences[0]
    cause = (
        f"{found.param} {found.state} differs, from the same state, inputs, rate and loss: {_HIDDEN}, or state was "
        "loaded and then not used"
    )
    if all(side_model(own.param) not in first.trained_models for own in comparison.differences):
        cause = f"a model that no optimizer trains, as an EMA is, differs: {side_model(found.param)} has begun anew"
    where = on_ranks(found.ranks, len(first.ranks))
    return Parting(
        step, f"after step {step}{where}, {cause}", comparison.differences, may_be_noise=True, update=position
    )


def _other_length(first: Recording, resumed: Recording) -> Parting | None:
    due = len(first.ranks[0].compared)
    ranks = [rank for rank, own in enumerate(resumed.ranks) if len(own.compared) != due]
    if not ranks:
        return None
    got, where = resumed.ranks[ranks[0]].compared, on_ranks(ranks, len(resumed.ranks))
    if len(got) < due:
        cause = f"the resumed run ended{where} after step {got[-1].step}, where the uninterrupted run went on"
    else:
        cause = f"the resumed run went on past step {first.last_step}, the last: its count of steps was not restored"
    difference = Difference(names.OPTIMIZER, "updates", expected=due, actual=len(got), ranks=ranks)
    return Parting(min(first.last_step, got[-1].step) + 1, cause, [difference])
