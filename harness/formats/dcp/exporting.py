"""Any checkpoint to what `dcp.load` and `set_state_dict` take."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.errors import CheckpointError, InputError
from harness.formats.contents import Checkpoint
from harness.formats.dcp import front_ends, groups, schedules
from harness.formats.dcp.front_ends import MODEL_FILE, MODEL_FOLDER, OPTIMIZER_FILE, OPTIMIZER_FOLDER
from harness.formats.dcp.keying import PRESETS, Keying, adapters_name
from harness.formats.dcp.nesting import Items, dotted, flatten, nested
from harness.formats.dcp.storage import FolderWriter
from harness.formats.dcp.torch_optimizer import for_torchs_classes, optimizer_items, optimizer_state_dict
from harness.formats.dcp.whole_file import write_whole
from harness.formats.diffing.notes import briefly
from harness.formats.exports import export_plan
from harness.formats.files import pickles
from harness.formats.files.lazy import value_of
from harness.formats.keyed import KeyedCheckpoint
from harness.formats.leaving import run_state, without_objects
from harness.formats.plan import ConversionPlan, RunJobs, crc_checks
from harness.formats.run_state import RunState
from harness.state.values import plain

_Part = Callable[[Path, RunJobs], None]


def plan(checkpoint: Checkpoint, keying: Keying | None) -> ConversionPlan:
    state = run_state(checkpoint)
    if state.obstacle:
        raise CheckpointError(state.obstacle)
    keying = keying or _natural_keying(checkpoint, state)
    if isinstance(checkpoint, KeyedCheckpoint) and not keying.is_accelerates:
        copied = {path: checkpoint.places[path] for path in state.client if path in checkpoint.places}
        state = replace(state, client=state.client | copied)
    notes = list(state.notes)
    state = for_torchs_classes(checkpoint, without_objects(state, notes), notes)
    if not state.knows_groups and not keying.is_flattened:
        notes.append(groups.LOST_BY_FLATTENING)
    if folders := front_ends.own_folders(state.beside):
        notes.append(f"{briefly(own.name for own in folders)} in {state.beside}: only files are copied, not folders")
    planned = (_for_accelerate if keying.is_accelerates else _one)(checkpoint, state, keying, notes)
    planned.notes = notes
    if not isinstance(checkpoint, KeyedCheckpoint):
        planned.checks = crc_checks(checkpoint.files)
    return planned


def _natural_keying(checkpoint: Checkpoint, state: RunState) -> Keying:
    if isinstance(checkpoint, KeyedCheckpoint):
        return checkpoint.keying or Keying()
    return PRESETS["accelerate" if state.beside else "plain"]


def _one(checkpoint: Checkpoint, state: RunState, keying: Keying, notes: list[str]) -> ConversionPlan:
    if len(keying.optimizers) not in (1, len(state.groups)):
        raise InputError(
            f"keys: it names {len(keying.optimizers)} optimizers. Name one, or one for each of the "
            f"{len(state.groups)} groups"
        )
    if keying.name == "torchtitan":
        state = _for_torchtitan(checkpoint, state, notes)
    elif schedules.is_deepspeeds(state.scheduler):
        notes.append(f"{schedules.has_no_twin(checkpoint)}. It is written as it is, and only that class can load it")
    items = (
        _model_items(state, keying) | optimizer_items(state, keying) | flatten(state.scheduler or {}, keying.scheduler)
    )
    if state.step is not None and keying.step not in state.client:
        items[keying.step] = state.step
    elif (
        state.step is not None and plain(value_of(state.client[keying.step])) != state.step
    ):  # it counts something else
        items[(*keying.step[:-1], "global_steps")] = state.step
    keys = set(map(dotted, items))
    if clashes := [path for path in state.client if dotted(path) in keys]:
        notes.append(f"the script's own {briefly(map(dotted, clashes))} is left out, since that key is taken")
    if left := front_ends.own_files(state.beside):
        notes.append(
            f"{briefly(file.name for file in left)} in {state.beside}: only Accelerate's keys carry such files"
        )
    writer = FolderWriter(items | {path: item for path, item in state.client.items() if path not in clashes})
    return export_plan(writer.names, [], writer.write, writer.working_names)


def _model_items(state: RunState, keying: Keying) -> Items:
    own: Items = {(name,): weight for name, weight in state.module().items()}
    return {(*keying.model, *path): item for path, item in (own | state.extra_states).items()}


def _for_torchtitan(checkpoint: Checkpoint, state: RunState, notes: list[str]) -> RunState:
    tokens = ("train_state", "ntokens_seen")
    if not state.groups or (tokens in state.client and isinstance(checkpoint, KeyedCheckpoint)):  # it is its own
        return state
    if tokens not in state.client:
        notes.append(
            "torchtitan's ntokens_seen starts from 0, and there is no dataloader's state: exclude that from loading"
        )
    state = schedules.with_initial_rates(schedules.as_a_lambda_lr(checkpoint, state, notes))
    scheduler = {"last_epoch": state.step or 0} | (state.scheduler or {})  # it always has a scheduler
    return replace(state, scheduler=scheduler, client={tokens: 0} | state.client)


def _for_accelerate(checkpoint: Checkpoint, state: RunState, keying: Keying, notes: list[str]) -> ConversionPlan:
    if state.client:
        notes.append(
            f"Accelerate has no place for the script's own {briefly(map(dotted, state.client))}; it is left out"
        )
    if not state.beside:
        notes.append(f"it has no {front_ends.TRAINER_STATE}, without which Trainer starts its data and its count again")
    copied, parts, names, working = front_ends.own_files(state.beside), [], [], []
    if front_ends.is_trainers(state.beside) and not keying.keeps_groups and not isinstance(checkpoint, KeyedCheckpoint):
        state = groups.for_trainer(checkpoint, state, notes)
    if len(state.groups) != len(checkpoint.groups):  # the scheduler's file has a rate for each of DeepSpeed's groups
        copied = [file for file in copied if file != front_ends.scheduler_file(state.beside)]
    if front_ends.scheduler_file(state.beside) not in copied and state.groups:
        _check_scheduler(state, notes)
        if schedules.is_deepspeeds(state.scheduler) and not front_ends.is_trainers(state.beside):
            notes.append("a scheduler that Accelerate prepares counts each process's step: scale last_epoch to match")
        state = schedules.as_a_lambda_lr(checkpoint, state, notes)
        for name in _scheduler_names(state) if state.scheduler else ():
            names.append(name)
            parts.append(functools.partial(_write_small, schedules.loadable(state.scheduler), name))
    if keying.name == "accelerate-full":
        contents = {MODEL_FILE: state.module() | nested(state.extra_states)}
        if state.groups:
            contents[OPTIMIZER_FILE] = optimizer_state_dict(state, range(len(state.groups)))
        names += contents
        parts.append(functools.partial(_write_whole_files, contents))
    else:
        folders = {MODEL_FOLDER: _model_items(_as_peft_saves_it(state), keying)}
        if state.groups:
            folders[OPTIMIZER_FOLDER] = optimizer_items(state, keying)
        for name, items in folders.items():
            writer = FolderWriter(items)
            names += [f"{name}/{own}" for own in writer.names]
            working += [f"{name}/{own}" for own in writer.working_names]
            parts.append(functools.partial(_write_inside, writer, name))
    return export_plan(names, copied, functools.partial(_write_parts, parts), working)


def _as_peft_saves_it(state: RunState) -> RunState:
    """Trainer has Accelerate save and load only the adapter, and that without its name."""
    if not state.beside or not (state.beside / "adapter_config.json").is_file():
        return state
    weights = {adapters_name(name): weight for name, weight in state.module().items()}
    return replace(state, weights=weights, ties={})


def _scheduler_names(state: RunState) -> list[str]:
    if state.beside is None:
        return ["scheduler.pt", "scheduler.bin"]
    return ["scheduler.pt" if front_ends.is_trainers(state.beside) else "scheduler.bin"]


def _check_scheduler(state: RunState, notes: list[str]) -> None:
    if state.scheduler is None:
        if front_ends.is_trainers(state.beside):
            raise CheckpointError(f"{state.beside}: scheduler.pt is missing, and Trainer would then load no optimizer")
        notes.append("it has no scheduler, and without scheduler.pt Trainer silently loads no optimizer")


def _write_parts(parts: Sequence[_Part], folder: Path, run: RunJobs) -> None:
    for part in parts:
        part(folder, run)


def _write_small(content: Any, name: str, folder: Path, _: RunJobs) -> None:
    pickles.save(content, folder / name)


def _write_inside(writer: FolderWriter, name: str, folder: Path, run: RunJobs) -> None:
    writer.write(folder / name, run)


def _write_whole_files(contents: dict[str, Any], folder: Path, run: RunJobs) -> None:
    run("writing", [(functools.partial(write_whole, content, folder / name), 1) for name, content in contents.items()])
