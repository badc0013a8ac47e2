"""DCP to a universal checkpoint, with a model file that is made up for it.

The model file is like ZeRO-3's, whose weights are empty, since a universal load takes them from `zero/`.
"""

from __future__ import annotations

import functools
import importlib.metadata
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from harness.errors import CheckpointError
from harness.formats.dcp import front_ends, groups, options, schedules
from harness.formats.dcp.nesting import Items, dotted, nested
from harness.formats.diffing import rank_files
from harness.formats.diffing.notes import briefly
from harness.formats.files import integrity, pickles
from harness.formats.files.lazy import Lazy
from harness.formats.folders import model_file_name
from harness.formats.keyed import KeyedCheckpoint, keyed_checkpoint
from harness.formats.leaving import without_objects
from harness.formats.plan import ConversionPlan, RunJobs
from harness.formats.run_state import RunState
from harness.formats.stamps import CONVERTED_FROM, STAMP, UNSCALED_MOMENTUM
from harness.formats.universal.converting import add_zero3_names, state_jobs
from harness.formats.universal.destination import UNIVERSAL
from harness.formats.universal.layout import GLOBAL_FILE, MODEL_CRCS
from harness.formats.universal.ownership import claim_of
from harness.formats.universal.stock_loader import beyond_stock_loader
from harness.formats.universal.writer import global_content
from harness.state.names import BUFFER
from harness.state.values import plain

_IN_THE_MODEL_FILE = 64 << 20  # bytes of untrained tensors, and as many of the client's. Every rank reads that file


def plan(source: KeyedCheckpoint, one_dialect: bool) -> ConversionPlan:
    notes: list[str] = []
    try:
        state = _for_deepspeed(without_objects(source.state, notes), notes)
    except CheckpointError as error:
        raise CheckpointError(f"{source.folder}: {error}") from None
    # The script will look for its count among its own items.
    own_count = {path: count for path, count in source.step_item().items() if path != ("global_steps",)}
    state = replace(state, client=own_count | state.client)
    checkpoint = keyed_checkpoint(source.folder, source.kind, source.files, state)
    checkpoint.header = _model_file(source.kind, state, notes)
    notes += beyond_stock_loader(checkpoint) if one_dialect else []
    claim = claim_of((key for key in checkpoint.entries if key[1] != BUFFER), 1)
    return ConversionPlan(UNIVERSAL, claim, [], functools.partial(_write, checkpoint, one_dialect), notes)


def _for_deepspeed(state: RunState, notes: list[str]) -> RunState:
    if state.obstacle:
        raise CheckpointError(state.obstacle)
    if whole := next(iter(state.whole_states), None):
        raise CheckpointError(
            f"state {whole[1]!r} of {whole[0]} is neither a single value nor of its weights' shape. Only optimizers "
            "that treat each element alone, and Muon, can go from torch's engines to DeepSpeed"
        )
    if not state.groups:
        notes.append("there is no optimizer state in it, so load it with load_module_only=True")
    elif state.scheduler is None and not front_ends.scheduler_file(state.beside):
        notes.append("no scheduler was found in it; if the engine has one, load with load_lr_scheduler_states=False")
    if not state.knows_groups:
        notes.append(f"{groups.LOST_BY_FLATTENING}. DeepSpeed's own loader needs the script to have those groups")
    if (rates := len((state.scheduler or {}).get("base_lrs", state.groups))) != len(state.groups) and state.groups:
        notes.append(
            f"its scheduler has rates for {rates} of the optimizers' groups, and there are {len(state.groups)}"
        )
    notes += options.ignored_by_deepspeeds_adam(state.groups)
    _note_uneven_states(state, notes)
    state = groups.without_empty_groups(state, notes)
    scheduler = schedules.loadable(state.scheduler)
    step = _counted_steps(state, notes) if state.step is None else state.step
    return replace(state, groups=options.for_deepspeed(state.groups), scheduler=scheduler, step=step)


def _note_uneven_states(state: RunState, notes: list[str]) -> None:
    """torch keeps a set of states for each parameter, and ZeRO one for each partition."""
    by_name = state.states_by_name()
    for index, members in enumerate(state.members):
        kinds: dict[str, list[str]] = {}
        for name in members:
            single = {key: None if isinstance(own, Lazy) else plain(own) for key, own in by_name.get(name, {}).items()}
            kinds.setdefault(repr(sorted(single.items())), []).append(name)
        if len(kinds) > 1:
            _, *rest = sorted(kinds.values(), key=len, reverse=True)
            notes.append(
                f"{briefly(name for names in rest for name in names)}: the states or the step count are not those of "
                f"the rest of group {index}. They are written as they are. Unless such a parameter is frozen, only "
                "ZeRO-0 can go on from that: the fixes refuse it above, and DeepSpeed's own loader may not notice"
            )


def _counted_steps(state: RunState, notes: list[str]) -> int:
    counts = {int(value) for (_, key), value in state.states.items() if key == "step" and not isinstance(value, Lazy)}
    if counts:
        notes.append(f"it has no count of steps, so global_steps is the optimizer's largest, {max(counts)}")
    elif state.groups:
        notes.append("it has no count of steps, so global_steps starts from 0")
    return max(counts, default=0)


def _model_file(kind: str, state: RunState, notes: list[str]) -> dict[str, Any]:
    """Without `global_samples`, which DeepSpeed then works out from its batch size."""
    content = {
        "module": _module(state),
        "buffer_names": [name for name, role in state.roles.items() if role == BUFFER],
        "optimizer": None,
        "param_shapes": [{name: torch.Size(state.weights[name].shape) for name in own} for own in state.members],
        "shared_params": state.ties,
        "lr_scheduler": state.scheduler,
        "skipped_steps": 0,
        "global_steps": state.step,
        "dp_world_size": 1,
        "mp_world_size": 1,
        "ds_config": {"zero_optimization": {"stage": 3}},
        "ds_version": importlib.metadata.version("deepspeed"),
        STAMP: {CONVERTED_FROM: kind},
    }
    if any(own.get("use_muon") for own in state.groups):
        content[UNSCALED_MOMENTUM] = True
    return content | _client_state(state.client, notes)


def _module(state: RunState) -> dict[str, Any]:
    """DeepSpeed's own loader takes buffers from here. Any untrained tensor may be one, a small one likeliest."""
    trained = {name for members in state.members for name in members}
    untrained = {name: weight for name, weight in state.weights.items() if name not in trained}
    held = {name for name in untrained if state.roles[name] == BUFFER}
    held |= set() if state.knows_roles else _smallest({name: weight.nbytes for name, weight in untrained.items()})
    module = {
        name: weight.read() if name in held or not weight.numel() else torch.empty(0, dtype=weight.dtype, device="cpu")
        for name, weight in state.weights.items()
    }
    return module | {name: module[first] for name, first in state.ties.items()} | nested(state.extra_states)


def _smallest(sizes: dict[str, int]) -> set[str]:
    chosen, total = set(), 0
    for name in sorted(sizes, key=sizes.__getitem__):
        total += sizes[name]
        if total <= _IN_THE_MODEL_FILE:
            chosen.add(name)
    return chosen


def _client_state(items: Items, notes: list[str]) -> dict[str, Any]:
    sizes: dict[str, int] = {}
    for path, item in items.items():
        sizes[str(path[0])] = sizes.get(str(path[0]), 0) + (item.nbytes if isinstance(item, Lazy) else 0)
    free = rank_files.client_state(dict.fromkeys(sizes, True))
    kept = _smallest({name: sizes[name] for name in free})
    if left_out := [dotted(path[:1]) for path in items if path[0] not in kept]:
        notes.append(f"the script's own {briefly(left_out)} is left out: it is large, or DeepSpeed has such a key")
    return nested({path: item for path, item in items.items() if path[0] in kept})


def _write(checkpoint: KeyedCheckpoint, one_dialect: bool, folder: Path, run: RunJobs) -> None:
    model_file, index = pickles.dumps(checkpoint.header), global_content(checkpoint, one_dialect)
    index[STAMP][MODEL_CRCS] = [integrity.crc32(model_file)]
    (folder / "zero").mkdir()
    # First, because it lists the rest: that is how the next conversion knows what a kill has left.
    pickles.save(index, folder / GLOBAL_FILE)
    (folder / model_file_name(0, None)).write_bytes(model_file)
    if not one_dialect:
        add_zero3_names(folder, 1)
    run("writing", state_jobs(checkpoint, folder))
