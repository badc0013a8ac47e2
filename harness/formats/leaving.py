"""Takes the training state out of a checkpoint of any kind, for another engine or format."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import torch

from harness.errors import CheckpointError
from harness.formats.contents import Checkpoint
from harness.formats.dcp import front_ends
from harness.formats.dcp.nesting import Items, dotted, flatten
from harness.formats.diffing import rank_files
from harness.formats.diffing.notes import briefly
from harness.formats.files.lazy import Lazy
from harness.formats.files.stand_ins import holds_foreign, rebuilt, with_tensors
from harness.formats.files.stored import AnyTensor, Stored, loaded
from harness.formats.keyed import KeyedCheckpoint
from harness.formats.model_file import first_names, saved_name
from harness.formats.own_names import under_own_names
from harness.formats.run_state import RunState
from harness.formats.stamps import converted_from
from harness.formats.ties import second_names
from harness.state.names import BUFFER, FROZEN, MASTER, Key

_ROLES = (MASTER, FROZEN, BUFFER)


def run_state(checkpoint: Checkpoint) -> RunState:
    if isinstance(checkpoint, KeyedCheckpoint):
        return checkpoint.state
    header = checkpoint.header
    state = RunState(knows_roles=not converted_from(header), step=header["global_steps"], obstacle=checkpoint.immovable)
    _add_module(state, checkpoint)
    state.groups = [dict(options) for options in checkpoint.groups]
    for (index, name), value in checkpoint.unread_options.items():
        state.groups[index][name] = value
    state.members = [list(map(bare_name, members)) for members in checkpoint.members]
    for key in (key for key in checkpoint.entries if key[1] not in _ROLES):
        scalar = checkpoint.scalar(key)
        state.states[bare_name(key[0]), key[1]] = scalar.value if scalar else _lazy(checkpoint, key)
    for (name, key_name), value in checkpoint.other_states.items():
        if isinstance(value, Stored) and value.is_subclass:
            state.obstacle = f"{checkpoint.folder}: state {key_name!r} of {name} is an object of the optimizer's own"
        state.whole_states[bare_name(name), key_name] = _items(value)
    state.beside = front_ends.folder_around(checkpoint.folder)
    state.scheduler = header.get("lr_scheduler") or front_ends.saved_scheduler(state.beside)
    state.client = _items(rank_files.client_state(header, bool(checkpoint.ep)))
    return under_own_names(checkpoint, state)


def bare_name(live_name: str) -> str:
    """Without what `torch.compile` and activation checkpointing add, as `get_state_dict` has it."""
    return ".".join(part for part in saved_name(live_name).split(".") if part != "_orig_mod")


def _items(value: Any) -> Items:
    return {path: item if isinstance(item, Lazy) else with_tensors(item) for path, item in flatten(value).items()}


def _add_module(state: RunState, checkpoint: Checkpoint) -> None:
    header = checkpoint.header
    roles = {name: role for name, role in checkpoint.entries if role in _ROLES}
    firsts = first_names(header) | (header.get("shared_params") or {} if checkpoint.zero == 3 else {})
    holders = {firsts.get(name, name): name for name in roles}  # a save may have kept only the second name
    lost = []
    for name in dict.fromkeys([*header["module"], *roles]):
        saved, bare, holder = header["module"].get(name), bare_name(name), holders.get(firsts.get(name, name))
        if name in roles:
            state.weights[bare], state.roles[bare] = _lazy(checkpoint, (name, roles[name])), roles[name]
        elif name not in firsts:
            state.extra_states |= _items({bare: saved})
        elif holder:
            state.ties[bare] = bare_name(holder)
        elif (tensor := _in_the_module_alone(checkpoint, name, saved)) is not None:
            state.weights[bare], state.roles[bare] = Lazy.of(tensor), FROZEN
        elif not (checkpoint.stacked and name in second_names(header)):
            lost.append(bare)
    if checkpoint.zero >= 2 and header.get("frozen_param_shapes", {}) is None:
        state.notes.append("it was saved with exclude_frozen_parameters, so any frozen weights are not in it")
    elif lost:
        state.notes.append(f"it has no weights for {briefly(lost)}")
    if checkpoint.is_unnamed and any(key == MASTER for _, key in checkpoint.other_states):
        state.notes.append("these are the working weights: ZeRO-0 saved the master weights without their names")


def _in_the_module_alone(checkpoint: Checkpoint, name: str, saved: AnyTensor) -> AnyTensor | None:
    """A parameter without elements, or what a module's hook added. ZeRO-3 saves every parameter empty there."""
    header = checkpoint.header
    if checkpoint.zero < 3 or saved.numel() or converted_from(header):
        return saved
    listed = (*(header.get("param_shapes") or ()), header.get("frozen_param_shapes") or {})
    shape = next((tuple(shapes[name]) for shapes in listed if name in shapes), None)
    return torch.empty(shape, dtype=saved.dtype, device="cpu") if shape and 0 in shape else None


def _lazy(checkpoint: Checkpoint, key: Key) -> Lazy:
    if key[1] == BUFFER:
        return Lazy.of(checkpoint.header["module"][key[0]])
    shape = tuple(checkpoint.shapes[key[0]])
    if key in checkpoint.stretches:
        return Lazy(shape, checkpoint.stretches[key])
    dtype = checkpoint.runs[key](loaded, 0, 1).dtype if key in checkpoint.runs else None
    return Lazy(shape, functools.partial(_joined, checkpoint, key), dtype, streams=False)


def _joined(checkpoint: Checkpoint, key: Key) -> list[AnyTensor]:
    return [checkpoint.read(key).reshape(-1)]


def without_objects(state: RunState, notes: list[str]) -> RunState:
    """An object of the user's own cannot be read safely, and so cannot be written again. Each is named in `notes`."""
    left_out: list[str] = []

    def kept(owner: str, values: dict[Any, Any]) -> dict[Any, Any]:
        readable = {key: rebuilt(value) for key, value in values.items()}
        objects = [key for key, value in readable.items() if holds_foreign(value)]
        left_out.extend(f"{owner}{dotted(key) if isinstance(key, tuple) else key}" for key in objects)
        return {key: value for key, value in readable.items() if key not in objects}

    for (name, key), items in state.whole_states.items():
        if any(holds_foreign(rebuilt(item)) for item in items.values()):
            raise CheckpointError(
                f"state {key!r} of {name} is an object of the optimizer's own, and cannot be converted"
            )
    state = replace(
        state,
        groups=[kept(f"group {index}'s ", options) for index, options in enumerate(state.groups)],
        scheduler=state.scheduler and kept("the scheduler's ", state.scheduler),
        extra_states=kept("", state.extra_states),
        client=kept("", state.client),
    )
    if left_out:
        notes.append(f"{briefly(left_out)}: an object that cannot be read safely is left out")
    return state
