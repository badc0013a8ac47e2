"""What an engine must hold after a load: the save, less what was not asked for, and with its own config's settings."""

from __future__ import annotations

from typing import Any

from harness.engines.deepspeed.config import declared_settings, first_scaler, restarts_scaler
from harness.engines.partial_loads import saved_or_fresh
from harness.scenario.schema import Scenario
from harness.state import names
from harness.state.large import digest_of, is_tensor
from harness.state.names import Key
from harness.state.snapshot import Snapshot


def due_after_load(
    scenario: Scenario, index: int, saved: Snapshot, fresh: Snapshot | None, loaded: Snapshot
) -> dict[Key, Any]:
    load = scenario.phases[index].load
    due = saved_or_fresh(load, saved, fresh)
    if not load.takes_optimizer:
        due |= _masters_from_working_weights(saved, loaded)
    settings, earlier = declared_settings(scenario, index), declared_settings(scenario, scenario.source_of(index))
    changed = {key: value for key, value in settings.items() if value != earlier.get(key)}
    if restarts_scaler(scenario, index):  # another kind of scaler has other fields
        due = {key: value for key, value in due.items() if key[0] != names.LOSS_SCALER}
        due |= {key: value for key, value in loaded.values.items() if key[0] == names.LOSS_SCALER}
        changed = settings | first_scaler(scenario, index)
    return due | {key: value for key, value in changed.items() if key in due or key in loaded.values}


def _masters_from_working_weights(saved: Snapshot, loaded: Snapshot) -> dict[Key, Any]:
    """Without the optimizer's state, an engine may take all its master weights from the rounded model."""
    masters = {(name, names.MASTER): own for (name, state), own in saved.values.items() if state == names.WORKING}

    def is_held(key: Key) -> bool:
        held = loaded.values.get(key)
        return held is not None and is_tensor(held) and digest_of(held) == digest_of(masters[key])

    return masters if all(map(is_held, masters)) else {}
