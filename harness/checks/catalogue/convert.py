"""The converted checkpoint holds the live state at the save."""

from __future__ import annotations

from harness.checks.evidence import CHECKPOINT, Conversion
from harness.checks.kind import CheckKind
from harness.results import Comparison, Difference
from harness.scenario.engine_rules import uses_dcp
from harness.scenario.schema import Scenario
from harness.state.names import FROZEN, WORKING


def _compare(conversion: Conversion) -> Comparison:
    from harness.scenario.models import has_adapters
    from harness.state.snapshot import Snapshot

    saved, converted = conversion.saved, conversion.converted
    if isinstance(converted, str):
        return Comparison(differences=[Difference(CHECKPOINT, "files", expected="readable", actual=converted)])
    if conversion.scenario.frontend == "trainer" and has_adapters(conversion.scenario.model):
        # Trainer leaves the base out, all but the second name of a tied weight. `restore` compares the live one.
        saved, converted = saved.without(FROZEN), converted.without(FROZEN)
    converted = conversion.semantics.numbered_like(converted, saved)
    values = {key: saved.values[key] for key in conversion.semantics.converted_keys(saved, converted)}
    conflicts = [found for found in saved.conflicts if found.state != WORKING]
    return conversion.compare(Snapshot(values, saved.regions, conflicts), converted)


def _why_not_in(scenario: Scenario, phase: int) -> str | None:
    if scenario.is_converted(phase) and scenario.phases[phase].engine == "ddp" and not uses_dcp(scenario, phase):
        return "under a front end DDP saves no DCP folder, and the next phase loads the front end's own files"
    return None


CHECK = CheckKind(
    compares={Conversion: _compare},
    position=40,
    symptom="the converted checkpoint is not the state that was saved",
    culprits="the saver or the converter",
    spoils=("restore", "continue", "reference"),
    why_not_in=_why_not_in,
)
