"""The optimizer's state in the form that `get_state_dict` gives for torch's own classes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from harness.errors import CheckpointError
from harness.formats.contents import Checkpoint
from harness.formats.dcp import options
from harness.formats.dcp.keying import Keying
from harness.formats.dcp.nesting import Items, KeyPath, flatten, nested
from harness.formats.diffing import rank_files
from harness.formats.diffing.notes import briefly
from harness.formats.files.lazy import Lazy
from harness.formats.keyed import KeyedCheckpoint
from harness.formats.run_state import RunState
from harness.formats.stamps import UNSCALED_MOMENTUM
from harness.scenario.settings import offloads_optimizer, setting
from harness.state.names import BUFFER


def for_torchs_classes(checkpoint: Checkpoint, state: RunState, notes: list[str]) -> RunState:
    is_decoupled, groups, states = _is_decoupled(checkpoint), [], dict(state.states)
    for index, (own, members) in enumerate(zip(state.groups, state.members, strict=True)):
        try:
            groups.append(options.for_torch(index, own, is_decoupled is not False))
        except CheckpointError as error:
            raise CheckpointError(f"{checkpoint.folder}: {error}") from None
        if options.is_deepspeeds_adam(own) and is_decoupled is None and own.get("weight_decay"):
            notes.append(f"group {index} does not say whether its decay is decoupled; it is written as AdamW's")
        if groups[-1].get(options.DECOUPLED) is False and "amsgrad" in groups[-1] and own.get("weight_decay"):
            notes.append(f"group {index}'s decay is L2. Resume with torch.optim.Adam: AdamW decouples it on loading")
        if own.get("use_muon") and (others := [name for name in members if len(state.weights[name].shape) != 2]):
            notes.append(f"torch.optim.Muon takes only matrices, and group {index} has {briefly(others)}")
        for name in members if "foreach" in groups[-1] else ():
            # Apex's Adam counts in the group, DeepSpeed's in an int, and torch's in a tensor.
            count = states.get((name, "step"), own.get("step") if (name, "exp_avg") in states else None)
            if isinstance(count, int | float):
                states[name, "step"] = torch.tensor(count, dtype=torch.float32, device="cpu")
    having = {name for name, _ in (*states, *state.whole_states)}
    if having and (bare := [name for members in state.members for name in members if name not in having]):
        notes.append(
            f"{briefly(bare)} had no optimizer state and has none now; unless it is frozen, dcp.load will miss it"
        )
    if not isinstance(checkpoint, KeyedCheckpoint):
        check_deepspeeds_own(checkpoint, state, notes)
    return replace(state, groups=groups, states=states)


def _is_decoupled(checkpoint: Checkpoint) -> bool | None:
    """None for an optimizer that the script built."""
    kind = setting(checkpoint.header, "ds_config.optimizer.type")
    if kind is None:
        return None
    return kind.lower() == "adamw" or bool(setting(checkpoint.header, "ds_config.optimizer.params.adam_w_mode", True))


def check_deepspeeds_own(checkpoint: Checkpoint, state: RunState, notes: list[str]) -> None:
    header, scale = checkpoint.header, getattr(checkpoint.loss_scaler, "cur_scale", 1)
    has_muon = checkpoint.zero and any(own.get("use_muon") for own in state.groups)
    if has_muon and scale != 1 and not header.get(UNSCALED_MOMENTUM) and not offloads_optimizer(header["ds_config"]):
        raise CheckpointError(
            f"{checkpoint.folder}: stock DeepSpeed's Muon keeps the loss scale in its momentum, and torch's does not. "
            "Load the checkpoint and save it again after harness.fixes.apply(), which takes the scale out"
        )
    if setting(header, "ds_config.optimizer.params.per_head_muon"):
        notes.append("it was trained with per_head_muon, and torch's Muon orthogonalises each matrix whole")
    if getattr(checkpoint.loss_scaler, "dynamic", False):
        notes.append(f"the loss scale, {scale:g}, is left out; a GradScaler will start from its own")
    if checkpoint.kind == "native" and (keys := rank_files.unknown_keys(checkpoint)):
        notes.append(f"the optimizer saved {briefly(map(repr, keys))} beside its states and groups; it is left out")


def optimizer_state_dict(state: RunState, groups: Iterable[int]) -> dict[str, Any]:
    by_name, described = state.states_by_name(), []
    saved: dict[str, dict[str, Any]] = {}
    for (name, key), items in state.whole_states.items():
        by_name.setdefault(name, {})[key] = nested(items)
    places = {name: place for place, name in enumerate(state.weights)}
    for index in groups:
        members = sorted(state.members[index], key=places.__getitem__)
        saved |= {name: by_name[name] for name in members if name in by_name}
        described.append(state.groups[index] | {"params": members})
    states = saved | _of_empty_parameters(state, saved)
    return {"state": {name: _unshared(own) for name, own in states.items()}, "param_groups": described}


def _unshared(states: dict[str, Any]) -> dict[str, Any]:
    """ZeRO has one count for a group. Loaded as one tensor, it would go up by one for each parameter at each step."""
    return {key: value.clone() if isinstance(value, torch.Tensor) else value for key, value in states.items()}


def _of_empty_parameters(state: RunState, saved: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """A template has states for a parameter without elements, and DeepSpeed saves none. No step depends on them."""
    kinds = {key: value for own in saved.values() for key, value in own.items()}
    empty = {name: own for name, own in state.weights.items() if not own.numel() and state.roles[name] != BUFFER}
    return {
        name: {key: weight if isinstance(value, Lazy) else value for key, value in kinds.items()}
        for name, weight in empty.items()
        if kinds
    }


def optimizer_items(state: RunState, keying: Keying) -> Items:
    groups_of: dict[KeyPath, list[int]] = {}
    for index in range(len(state.groups)):
        groups_of.setdefault(keying.optimizers[index if len(keying.optimizers) > 1 else 0], []).append(index)
    items: Items = {}
    for root, groups in groups_of.items():
        content = optimizer_state_dict(state, groups)
        if keying.is_flattened:
            content = _flattened(content)
        else:  # an optimizer that was built from `named_parameters()` asks for them
            content["param_groups"] = [own | {"param_names": own["params"]} for own in content["param_groups"]]
        items |= flatten(content, root)
    return items


def _flattened(content: dict[str, Any]) -> dict[str, Any]:
    flat = {f"state.{name}.{key}": value for name, own in content["state"].items() for key, value in own.items()}
    for group in content["param_groups"]:
        for name in group["params"]:
            flat |= {f"param_groups.{name}.{key}": value for key, value in group.items() if key != "params"}
    return flat
