"""`restore`: the state before the first resumed step is the state before that step in the uninterrupted run."""

from __future__ import annotations

from dataclasses import replace

from harness.commands.verify import rates
from harness.commands.verify.recording import CheckOutcome, Recording, side_model
from harness.commands.verify.restore_causes import explain
from harness.commands.verify.states import StateComparer, lone_models, lone_note
from harness.drivers.script.journal import START
from harness.engines.crossing_scripts import compare_scripts
from harness.engines.deepspeed.equivalence import compare_states
from harness.errors import HarnessError
from harness.results import Comparison, Difference
from harness.state import names
from harness.state.groups import assemble_by_members
from harness.state.names import Key
from harness.state.records import read_moment
from harness.state.snapshot import Snapshot


def check_restore(first: Recording, resumed: Recording) -> CheckOutcome:
    left_out = [item for run in (first, resumed) for rank in run.ranks for item in rank.start.left_out]
    outcome = CheckOutcome(not_compared=left_out, warnings=list(first.ranks[0].start.warnings))
    if first.layout == resumed.layout:
        comparison = _compare_each_rank(first, resumed)
    else:
        comparison = _compare_whole_states(first, resumed, outcome)
    outcome.elements = comparison.elements
    outcome.not_compared += comparison.not_compared
    if comparison.differences:
        outcome.parting = explain(comparison.differences, first, resumed)
    return outcome


def _whole_state(run: Recording) -> Snapshot:
    moment = read_moment(run.folder, START, len(run.ranks), assemble_by_members)
    if moment is None:
        raise HarnessError(f"{run.folder}: a rank's state is missing")
    return moment.state


def _compare_each_rank(first: Recording, resumed: Recording) -> Comparison:
    """The digests say which ranks differ, and the whole states which element."""
    states = ([rank.start.state for rank in run.ranks] for run in (first, resumed))
    comparison = StateComparer(first, resumed).compare(*states)
    if comparison.differences:
        whole = compare_states(replace(_whole_state(first), conflicts=[]), _whole_state(resumed))
        detailed = {_key(found): found for found in whole.differences if found.kind in ("values", "copies")}
        comparison.differences = [
            replace(detailed.get(_key(found), found), ranks=found.ranks) for found in comparison.differences
        ]
    return comparison


def _compare_whole_states(first: Recording, resumed: Recording, outcome: CheckOutcome) -> Comparison:
    saved, loaded = _whole_state(first), _whole_state(resumed)
    # An optimizer may deal its parameters out among the ranks, and does so anew for another number of them.
    dealt_out = {_key(found) for found in saved.conflicts if _is_absent_on_a_rank(found)}
    apart = {_key(found) for found in saved.conflicts if not _is_absent_on_a_rank(found)}
    _note_what_the_ranks_do_not_share(dealt_out, apart, first, outcome)
    schedulers = rates.ticking_otherwise(first, resumed)
    rates.note_other_ticks(first, resumed, outcome)
    lone = lone_models(first.ranks[0].start.state, resumed.ranks[0].start.state)
    outcome.not_compared += map(lone_note, lone)

    def is_kept(key: Key) -> bool:
        return key not in apart and key[0] not in schedulers and side_model(key[0]) not in lone

    for state in (saved, loaded):
        state.values = {key: value for key, value in state.values.items() if is_kept(key)}
        state.conflicts = [
            found
            for found in state.conflicts
            if is_kept(_key(found)) and not (_key(found) in dealt_out and _is_absent_on_a_rank(found))
        ]
    is_one_engine = first.ranks[0].joined.engine == resumed.ranks[0].joined.engine
    return compare_states(saved, loaded) if is_one_engine else compare_scripts(saved, loaded)


def _note_what_the_ranks_do_not_share(
    dealt_out: set[Key], apart: set[Key], first: Recording, outcome: CheckOutcome
) -> None:
    if dealt_out:
        outcome.not_compared.append(f"which ranks hold {' '.join(min(dealt_out))} and the like: not all of them did")
    if apart:
        outcome.not_compared.append(f"{' '.join(min(apart))} and the like: the ranks that saved it disagree")
    if trained := {key for key in apart if key[0] in first.trained and key[1] != names.GROUP}:
        outcome.unproved = (
            f"the ranks of the uninterrupted run disagree on {' '.join(min(trained))}, so there is no one state that "
            "another layout could be held to. Either they are meant to differ, or their gradients are not averaged"
        )


def _is_absent_on_a_rank(conflict: Difference) -> bool:
    return conflict.kind == "missing" and bool(conflict.ranks)


def _key(difference: Difference) -> Key:
    return difference.param, difference.state
