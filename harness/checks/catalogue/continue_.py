"""The resumed run goes on as the run that was never interrupted does.

Where the two round alike, each step must agree bit for bit. Elsewhere rounding grows from step to step, and no honest
bound holds the two runs' weights together. So they must start from one state, keep the same counters and rates, and
each take the reference's step from its own state.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from harness.checks.catalogue.restore import compare_load
from harness.checks.evidence import Load, Save, StepPair, TakenStep
from harness.checks.kind import CheckKind, saying
from harness.results import Comparison, Difference
from harness.scenario.engine_rules import TORCH_ENGINES
from harness.state.names import GROUP, LOSS, OWN_STATES, is_extra_state, is_parameter

if TYPE_CHECKING:
    from harness.scenario.schema import Scenario
    from harness.state.snapshot import Snapshot

_WITHOUT_REFERENCE = (
    "the loss, the weights and the optimizer's states in the steps at another layout: only the reference can bound them"
)

_UNUSED = "the unused parameters in the two runs: one engine steps them with a gradient of zero, and the other does not"


def compare_save(before: Snapshot, after: Snapshot) -> Comparison:
    from harness.state.compare import compare_snapshots, stray_copies

    comparison = compare_snapshots(before, after)
    if comparison.differences:  # a NaN, or copies that disagreed already, are the fault of the step that led there
        known = {(found.param, found.state) for found in compare_snapshots(before, before).differences}
        comparison.differences = [found for found in comparison.differences if (found.param, found.state) not in known]
    comparison.differences += stray_copies(before, after, own_rank_only=True)
    return saying("changed by the save", comparison)


def _compare_save(save: Save) -> Comparison:
    return replace(compare_save(save.before, save.after), elements=0)  # with no step beside it, it is no continuation


def _compare_starts(load: Load) -> Comparison:
    if load.semantics.rounds_as_before:
        return Comparison()
    return saying("before the first resumed step", replace(compare_load(load), elements=0))


def _compare_steps(pair: StepPair) -> Comparison:
    comparison = _bit_for_bit(pair) if pair.semantics.rounds_as_before else _at_another_layout(pair)
    # Replicas that disagree. The reference, where it runs, reports those of the resumed run.
    resumed = pair.resumed.state.conflicts
    reported = {(found.param, found.state) for found in resumed}
    if pair.uninterrupted.checked is None:  # or the reference has listed them
        torn = pair.uninterrupted.state.conflicts
        comparison.differences += [found for found in torn if (found.param, found.state) not in reported]
    if "reference" not in pair.scenario.checks:
        comparison.differences += resumed
    return comparison


def _bit_for_bit(pair: StepPair) -> Comparison:
    from harness.state.compare import stray_copies

    def with_loss(step: TakenStep) -> Snapshot:
        loss = {} if math.isnan(step.loss) else {LOSS: step.loss}  # a skipped step has NaNs in it by design
        # Of a buffer that differed between ranks before the step, a load gives every rank the first one's.
        copies = {key: own for key, own in step.state.copies.items() if key not in pair.uninterrupted.local_buffers}
        return replace(step.state, values=step.state.values | loss, conflicts=[], copies=copies)

    expected, actual = with_loss(pair.uninterrupted), with_loss(pair.resumed)
    comparison = pair.semantics.compare_states(expected, actual)
    comparison.differences += stray_copies(expected, actual, own_rank_only=True)
    return comparison


def _at_another_layout(pair: StepPair) -> Comparison:
    from harness.state.snapshot import Snapshot

    def bookkeeping(state: Snapshot) -> Snapshot:
        """Extra state may count micro-batches."""
        keys = [key for key in state.values if not is_parameter(key[0]) and not is_extra_state(key)]
        return Snapshot({key: state.values[key] for key in keys if pair.semantics.is_same_at_any_layout(key)})

    one, other = pair.uninterrupted, pair.resumed
    comparison = Comparison()
    if one.skipped == other.skipped:  # a rank's fp16 gradient can overflow on few rows and not on many
        comparison.add(_compare_kinds_of_state(pair))
        comparison.add(pair.semantics.compare_states(bookkeeping(one.state), bookkeeping(other.state)))
    if one.checked is None or other.checked is None:
        comparison.not_compared.append(_WITHOUT_REFERENCE)
        return comparison
    uninterrupted, resumed = one.checked.comparison, other.checked.comparison
    comparison.elements += uninterrupted.elements
    if not _are_wrong_alike(uninterrupted.differences, resumed.differences):
        # The two runs' other values have just been compared with each other.
        parted = [
            found for found in resumed.differences if is_parameter(found.param) or (found.param, found.state) == LOSS
        ]
        comparison.differences += saying("in the resumed run", Comparison(differences=parted)).differences
        comparison.differences += saying("in the run that trained on", uninterrupted).differences
    return comparison


def _compare_kinds_of_state(pair: StepPair) -> Comparison:
    """Each parameter has the same states in both runs, whatever their values."""
    from harness.state.snapshot import Snapshot

    scenario, left_alone = pair.scenario, set()
    steps_unused = scenario.phases[scenario.source_of(pair.phase)].engine not in TORCH_ENGINES
    if pair.semantics.steps_unused_parameters and not steps_unused:
        owners = pair.uninterrupted.state.by_owner()
        left_alone = {name for name, own in owners.items() if GROUP in own and own.keys() <= set(OWN_STATES)}

    def kinds(step: TakenStep) -> Snapshot:
        keys = [key for key in step.state.values if is_parameter(key[0])]
        return Snapshot(dict.fromkeys(key for key in keys if key[0] not in left_alone or key[1] in OWN_STATES))

    comparison = replace(pair.semantics.compare_states(kinds(pair.uninterrupted), kinds(pair.resumed)), elements=0)
    if pair.semantics.steps_unused_parameters != steps_unused and getattr(scenario.model, "unused", None):
        comparison.not_compared.append(_UNUSED)
    return comparison


def _are_wrong_alike(one: list[Difference], other: list[Difference]) -> bool:
    """The runs then do not part, and it is for `reference` to report."""
    if not (one and other):
        return False
    first, second = one[0], other[0]
    if (first.param, first.state, first.kind) != (second.param, second.state, second.kind):
        return False
    if first.bound is None or second.bound is None:
        return first.actual == second.actual and (first.actual is not None or first.kind != "values")
    return abs((first.actual - first.expected) - (second.actual - second.expected)) <= first.bound + second.bound


def _why_not_in(scenario: Scenario, phase: int) -> str | None:
    if phase and not scenario.loads_everything(phase):
        return "it loads only a part of the save, and so is not meant to go on as the saving run does"
    return None


CHECK = CheckKind(
    compares={Save: _compare_save, Load: _compare_starts, StepPair: _compare_steps},
    position=20,
    symptom="the resumed run parts from the uninterrupted one",
    culprits="state that was loaded but not used, or a save that changed the live run",
    exact="where the steps round alike",
    spoils=("reference",),
    echoes_unless_exact=("reference",),
    why_not_in=_why_not_in,
)
