"""`restore`: the state before the first resumed step is the state before that step in the uninterrupted run."""

from __future__ import annotations

from dataclasses import replace

from harness.commands.verify import rates
from harness.commands.verify.recording import Outcome, Recording
from harness.commands.verify.restore_causes import explain
from harness.commands.verify.states import StateComparer, side_model
from harness.drivers.script.journal import START
from harness.engines.deepspeed.equivalence import compare_states
from harness.errors import HarnessError
from harness.results import Comparison
from harness.state.records import read_moment
from harness.state.snapshot import Snapshot


def check_restore(first: Recording, resumed: Recording) -> Outcome:
    comparer = StateComparer(first, resumed)
    if first.layout == resumed.layout:
        comparison = comparer.compare(*([rank.start.state for rank in run.ranks] for run in (first, resumed)))
        if comparison.differences:
            _add_elements(comparison, compare_states(replace(_whole_state(first), conflicts=[]), _whole_state(resumed)))
    else:
        comparison = _compare_whole_states(first, resumed, comparer)
    left_out = [item for run in (first, resumed) for rank in run.ranks for item in rank.start.left_out]
    outcome = Outcome(comparison.elements, not_compared=left_out + comparer.not_compared + comparison.not_compared)
    if comparison.differences:
        outcome.parting = explain(comparison.differences, first, resumed)
    return outcome


def _whole_state(run: Recording) -> Snapshot:
    moment = read_moment(run.folder, START, len(run.ranks))
    if moment is None:
        raise HarnessError(f"{run.folder}: a rank's state is missing")
    return moment.state


def _add_elements(by_digest: Comparison, whole: Comparison) -> None:
    """The digests say which ranks differ, and the whole states which element."""
    detailed = {(found.param, found.state): found for found in whole.differences if found.kind in ("values", "copies")}
    for position, difference in enumerate(by_digest.differences):
        if found := detailed.get((difference.param, difference.state)):
            by_digest.differences[position] = replace(found, ranks=difference.ranks)


def _compare_whole_states(first: Recording, resumed: Recording, comparer: StateComparer) -> Comparison:
    states, notes = [_whole_state(first), _whole_state(resumed)], []
    # Ranks may hold different things under one name, as experts do. That is no fault of the resume.
    apart = {(found.param, found.state) for found in states[0].conflicts}
    if apart:
        notes.append(f"{len(apart)} states, such as {' '.join(min(apart))}: the ranks that saved them disagree")
    schedulers = rates.ticking_otherwise(first, resumed)
    if schedulers:
        notes.append("the scheduler's own counters: it ticks another number of times a step. Its rates were compared")

    def is_kept(name: str, state: str) -> bool:
        return (name, state) not in apart and name not in schedulers and side_model(name) not in comparer.lone_models

    for state in states:
        state.values = {key: value for key, value in state.values.items() if is_kept(*key)}
        state.conflicts = [found for found in state.conflicts if is_kept(found.param, found.state)]
    comparison = compare_states(*states)
    comparison.not_compared += notes
    return comparison
