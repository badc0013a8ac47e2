"""What a phase's `load` takes from a save, whatever the engine."""

from __future__ import annotations

from typing import Any

from harness.scenario.loads import LoadOptions
from harness.state import names
from harness.state.names import Key
from harness.state.snapshot import Snapshot


def saved_or_fresh(load: LoadOptions, saved: Snapshot, fresh: Snapshot | None) -> dict[Key, Any]:
    """The saved values that it asks for, and a new engine's for the rest."""
    values = {key: value for key, value in saved.values.items() if _is_loaded(key, load)}
    if fresh:
        values |= {key: value for key, value in fresh.values.items() if not _is_loaded(key, load)}
    return values


def _is_loaded(key: Key, load: LoadOptions) -> bool:
    owner, state = key
    if names.is_extra_state(key) or (names.is_parameter(owner) and state in names.OWN_STATES):
        return True
    if owner == names.ENGINE:
        return not load.module_only
    return load.takes_scheduler if owner == names.SCHEDULER else load.takes_optimizer
