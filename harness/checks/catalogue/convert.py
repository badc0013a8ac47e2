"""The converted checkpoint holds the live state at the save."""

from __future__ import annotations

from harness.checks.evidence import Conversion
from harness.checks.kind import CheckKind
from harness.results import Comparison, Difference
from harness.state.names import FROZEN, WORKING


def _compare(conversion: Conversion) -> Comparison:
    from harness.scenario.models import has_adapters
    from harness.state.compare import compare_snapshots
    from harness.state.snapshot import Snapshot

    saved, converted = conversion.saved, conversion.converted
    if isinstance(converted, str):
        return Comparison(differences=[Difference("<checkpoint>", "files", expected="readable", actual=converted)])
    if conversion.scenario.frontend == "trainer" and has_adapters(conversion.scenario.model):
        # Trainer leaves the base out, all but the second name of a tied weight. `restore` compares the live one.
        saved, converted = saved.without(FROZEN), converted.without(FROZEN)
    converted = conversion.semantics.numbered_like(converted, saved)
    values = {key: saved.values[key] for key in conversion.semantics.converted_keys(saved, converted)}
    conflicts = [found for found in saved.conflicts if found.state != WORKING]
    return compare_snapshots(Snapshot(values, saved.regions, conflicts), converted)


CHECK = CheckKind(
    compares={Conversion: _compare},
    position=40,
    symptom="the universal checkpoint is not the state that was saved",
    culprits="the saver or the converter",
    spoils=("restore", "continue", "reference"),
)
