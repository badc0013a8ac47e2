"""The live state after the load is the live state at the save, as far as the phase asks for it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from harness.checks.evidence import Answers, Load, LoadedKeys
from harness.checks.kind import CheckKind, with_remark
from harness.results import Comparison, Difference
from harness.state.names import FROZEN, MASTER, WORKING, Key


def compare_load(load: Load) -> Comparison:
    from harness.checks.kept_in_fp32 import bring_to_one_type
    from harness.state.compare import stray_copies

    saved, loaded = load.saved, replace(load.loaded, values=dict(load.loaded.values))
    due = load.semantics.due_after_load(saved, load.fresh, loaded)
    not_compared = [] if load.semantics.rounds_as_before else bring_to_one_type(due, loaded.values)
    conflicts = [found for found in saved.conflicts if (found.param, found.state) in due]
    comparison = load.semantics.compare_states(replace(saved, values=due, conflicts=conflicts), loaded, load.fresh)
    comparison.differences = [_explained(found, due, load) for found in comparison.differences]
    comparison.differences += stray_copies(saved, loaded)
    comparison.not_compared += not_compared
    return comparison


def _explained(found: Difference, due: dict[Key, Any], load: Load) -> Difference:
    """Says so where the saved value was loaded, and another was due."""
    key, saved, loaded = (found.param, found.state), load.saved.values, load.loaded.values
    if key not in saved or key not in loaded or due.get(key) is saved[key] or not _agree(key, saved[key], loaded[key]):
        return found
    if key[1] in (WORKING, FROZEN):  # which every load takes
        return found
    if load.scenario.loads_everything(load.phase) or key in load.semantics.settings():
        return with_remark(found, "the saved setting won over the config's")
    return with_remark(found, "loaded, though it was not asked for")


def _compare_loaded_keys(reading: LoadedKeys) -> Comparison:
    unread = [key for key, was_read in reading.keys.values.items() if not was_read]
    differences = [Difference(*key, expected="loaded", actual="never read") for key in unread]
    return Comparison(len(reading.keys.values), differences + reading.keys.conflicts)


def _compare_answers(answers: Answers) -> Comparison:
    """A getter that gave the state before the save must give the state after the load."""
    from harness.state.compare import compare_values
    from harness.state.large import is_tensor

    comparison, load = Comparison(), answers.scenario.phases[answers.phase].load
    torn = {(found.param, found.state): found for found in answers.after.conflicts}
    for key, before in answers.before.values.items():
        is_due = key[1] == MASTER or load.takes_optimizer
        holders = (answers.saved, answers.loaded, answers.after)
        if not (is_due and all(key in holder.values for holder in holders)):
            continue
        getter, after = answers.semantics.getter_of(key[1]), answers.after.values[key]
        if not is_tensor(before):
            comparison.not_compared.append(f"{key[1]} through {getter}: it gave nothing before the save already")
            continue
        if not _agree(key, answers.saved.values[key], before):
            comparison.not_compared.append(f"{key[1]} through {getter}: it gave other values before the save already")
            continue
        own = compare_values(key, answers.loaded.values[key], after)
        if key in torn:
            own.differences.append(torn[key])
        own.differences = [with_remark(found, f"as {getter} gives it") for found in own.differences[:1]]
        comparison.add(own)
    return comparison


def _agree(key: Key, one: Any, other: Any) -> bool:
    from harness.state.compare import compare_values

    return not compare_values(key, one, other).differences


CHECK = CheckKind(
    compares={Load: compare_load, LoadedKeys: _compare_loaded_keys, Answers: _compare_answers},
    position=10,
    symptom="the state after the load is not the state that was saved",
    culprits="the loader",
    spoils=("continue", "reference"),
)
