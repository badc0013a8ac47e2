"""Any checkpoint's weights to the files that `from_pretrained` loads."""

from __future__ import annotations

import functools
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from harness.errors import CheckpointError
from harness.formats.contents import Checkpoint
from harness.formats.dcp import front_ends
from harness.formats.dcp.groups import LOST_BY_FLATTENING
from harness.formats.dcp.keying import adapters_name
from harness.formats.dcp.nesting import dotted, flatten
from harness.formats.dcp.torch_optimizer import check_deepspeeds_own, optimizer_state_dict
from harness.formats.diffing.notes import briefly
from harness.formats.exports import export_plan
from harness.formats.files.lazy import Lazy
from harness.formats.keyed import KeyedCheckpoint
from harness.formats.leaving import bare_name, run_state, without_objects
from harness.formats.plan import ConversionPlan, Job, RunJobs, crc_checks
from harness.formats.run_state import RunState
from harness.formats.safetensors.file import FileWriter
from harness.formats.safetensors.reader import ADAPTER, INDEX, MODEL, OPTIMIZER
from harness.formats.stamps import STAMP
from harness.formats.targets import Target
from harness.formats.tensor_checks import EntryChecks
from harness.state.names import BUFFER, FROZEN, MASTER
from harness.state.values import plain

_PEFT, _DDP = "base_model.model.", "module."


def plan(checkpoint: Checkpoint, target: Target) -> ConversionPlan:
    state = run_state(checkpoint)
    is_adapter = any(name.startswith(_PEFT) and adapters_name(name) != name for name in state.weights)
    notes = _notes(checkpoint, state, is_adapter)
    untrained = [name for name, role in state.roles.items() if role == FROZEN and not state.knows_roles]
    if target.dtype and (cast := [name for name in untrained if state.weights[name].dtype.is_floating_point]):
        notes.append(f"{briefly(cast)} is cast too, though it may be a buffer: DCP does not record that")
    if beside := [path for path, item in state.client.items() if isinstance(item, Lazy) and not target.with_optimizer]:
        notes.append(f"{briefly(map(dotted, beside))} is left out: it is not among the model's tensors")
    try:
        writers, index = _weight_files(state, target, is_adapter)
        if target.with_optimizer:
            writers[OPTIMIZER] = _optimizer_file(checkpoint, state, notes)
    except CheckpointError as error:
        raise CheckpointError(f"{checkpoint.folder}: {str(error).removeprefix(f'{checkpoint.folder}: ')}") from None
    copied = front_ends.model_files(checkpoint.folder if checkpoint.kind == "safetensors" else state.beside)
    planned = export_plan([*writers, INDEX] if index else writers, copied, functools.partial(_write, writers, index))
    planned.notes, planned.checks = notes, _checks(checkpoint, target)
    return planned


def _notes(checkpoint: Checkpoint, state: RunState, is_adapter: bool) -> list[str]:
    notes = [] if is_adapter else list(state.notes)
    if checkpoint.pp:
        notes.append("a pipeline names its weights by layer number, as nn.Sequential does; from_pretrained knows none")
    elif checkpoint.ep and not checkpoint.stacked:
        notes.append(
            "its experts have the names of deepspeed.moe.layer.MoE at EP 1, which from_pretrained does not know"
        )
    if not is_adapter and any(name.startswith(_PEFT) for name in state.weights):
        notes.append("its names are PEFT's, and no adapter is named default; from_pretrained knows none of them")
    elif is_adapter and (rest := sorted(state.weights.keys() - _saved_names(state, is_adapter).keys())):
        notes.append(f"it holds only the adapter, as PEFT saves it; {briefly(rest)} is left out")
    if state.extra_states:
        notes.append(f"{briefly(map(dotted, state.extra_states))} is left out: from_pretrained loads only tensors")
    return notes


def _checks(checkpoint: Checkpoint, target: Target) -> list[Job]:
    """The weights are a third of a shard, and the rest of it need not be read."""
    if isinstance(checkpoint, KeyedCheckpoint):
        return []
    if target.with_optimizer:
        return crc_checks(checkpoint.files)
    keys = [key for key in checkpoint.entries if key[1] in (MASTER, FROZEN, BUFFER)]
    jobs: list[Job] = [(check, 1) for check in EntryChecks(checkpoint).checks_of(keys)]
    return jobs + (crc_checks(checkpoint.model_files) if checkpoint.zero == 3 else [])


def _saved_names(state: RunState, is_adapter: bool) -> dict[str, str]:
    """A tied weight is saved once, as `save_pretrained` does it. PEFT saves its adapter without the base model."""
    if is_adapter:
        own = (name for name in state.weights if adapters_name(name) != name or state.roles[name] == MASTER)
        return {name: adapters_name(name) for name in own}
    if not state.weights:
        raise CheckpointError("it holds no weights")
    bare = {name: bare_name(name) for name in state.weights}
    prefix = _DDP if all(name.startswith(_DDP) for name in bare.values()) else ""
    return {name: own.removeprefix(prefix) for name, own in bare.items()}


def _weight_files(state: RunState, target: Target, is_adapter: bool) -> tuple[dict[str, FileWriter], Any]:
    names, dtypes = _saved_names(state, is_adapter), {}
    shards: list[dict[str, Lazy]] = [{}]
    size = total = 0
    for name, saved in names.items():
        weight = state.weights[name]
        # One byte for each element is a quantised weight's codes.
        is_cast = weight.dtype.is_floating_point and weight.dtype.itemsize > 1 and state.roles[name] != BUFFER
        dtypes[saved] = getattr(torch, target.dtype) if target.dtype and is_cast else weight.dtype
        own = weight.numel() * dtypes[saved].itemsize
        if size and size + own > target.shard_size and not is_adapter:
            shards.append({})
            size = 0
        shards[-1][saved], size, total = weight, size + own, total + own
    described = {
        "names": {saved: name for name, saved in names.items() if saved != name},
        "roles": {name: state.roles[name] for name in names if state.roles[name] != MASTER},
        "ties": {name: first for name, first in state.ties.items() if first in names},
        "knows_roles": state.knows_roles,
    }
    writers = [FileWriter(shard, {"format": "pt", STAMP: json.dumps(described)}, dtypes) for shard in shards]
    if len(writers) == 1:
        return {ADAPTER if is_adapter else MODEL: writers[0]}, None
    files = {f"model-{number:05d}-of-{len(writers):05d}.safetensors": own for number, own in enumerate(writers, 1)}
    holders = {name: file for file, writer in files.items() for name in writer.tensors}
    return files, {"metadata": {"total_size": total}, "weight_map": holders}


def _optimizer_file(checkpoint: Checkpoint, state: RunState, notes: list[str]) -> FileWriter:
    """Each tensor is `<parameter>.<state>`. All else is JSON in the metadata."""
    if state.obstacle or not state.groups:
        raise CheckpointError(state.obstacle or "it holds no optimizer state")
    if not isinstance(checkpoint, KeyedCheckpoint):
        check_deepspeeds_own(checkpoint, state, notes)
    if not state.knows_groups:
        notes.append(LOST_BY_FLATTENING)
    if state.client:
        notes.append(f"the script's own {briefly(map(dotted, state.client))} is left out")
    state = without_objects(replace(state, client={}, extra_states={}), notes)
    content = optimizer_state_dict(state, range(len(state.groups)))
    options = {name for group in state.groups for name, value in group.items() if not _is_json(value)}
    if options:
        notes.append(f"{briefly(sorted(options))}: JSON has no such type, so this option is written as text or numbers")
    items = flatten(content["state"])
    tensors = {dotted(path): item for path, item in items.items() if isinstance(item, Lazy)}
    described = {
        "paths": {dotted(path): path for path, item in items.items() if isinstance(item, Lazy)},
        "values": [[path, plain(item)] for path, item in items.items() if not isinstance(item, Lazy)],
        "param_groups": plain(content["param_groups"]),
        "scheduler": plain(state.scheduler),
        "step": state.step,
    }
    return FileWriter(tensors, {"format": "pt", STAMP: json.dumps(described)}, {})


def _is_json(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_json, value))
    return value is None or isinstance(value, str | int | float)


def _write(writers: dict[str, FileWriter], index: Any, folder: Path, run: RunJobs) -> dict[str, int]:
    if index:
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n", encoding="ascii")
    run("writing", [job for name, writer in writers.items() for job in writer.begin(folder / name)])
    return {name: writer.crc() for name, writer in writers.items()}
