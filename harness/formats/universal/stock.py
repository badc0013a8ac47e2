"""What a folder of the stock converter holds. It lists little, so names come from the model files."""

from __future__ import annotations

import functools
import itertools
from typing import Any

from harness.errors import CheckpointError
from harness.formats import pipeline, ties
from harness.formats.contents import Checkpoint, Scalar
from harness.formats.files import pickles
from harness.formats.folders import unknown_layout
from harness.formats.group_lists import for_groups
from harness.formats.model_file import module_weights, read_model_file
from harness.formats.stage_groups import join_groups
from harness.formats.universal.layout import GLOBAL_FILE, GROUP_MEMBERS, SUB_GROUP_MEMBERS, state_file
from harness.state.names import FROZEN, MASTER, Key


def stock_keys(checkpoint: Checkpoint) -> list[Key]:
    """Those that have a file. It gives the checkpoint their shapes and groups, and the counts that have no file."""
    models = _read_models(checkpoint)
    flat_of = {name: flat for model in models for flat, shapes in enumerate(model["param_shapes"]) for name in shapes}
    local_shapes = {name: shape for model in models for own in model["param_shapes"] for name, shape in own.items()}
    if checkpoint.pp and GROUP_MEMBERS in checkpoint.index:
        checkpoint.set_members(_groups_of_stages(checkpoint, models))
    else:
        checkpoint.set_members(_groups_by_position(checkpoint, flat_of))
        _check_listed_members(checkpoint, models)
    weights = [name for name, weight in module_weights(checkpoint.header).items() if weight.numel()]
    frozen = [name for name in (*weights, *checkpoint.stacked) if name not in flat_of]
    keys = [(name, FROZEN) for name in frozen if (checkpoint.folder / state_file((name, FROZEN), True)).is_file()]
    for name, flat in flat_of.items():
        files = (checkpoint.folder / state_file((name, MASTER), True)).parent.glob("*.pt")
        keys += [(name, state) for state in dict.fromkeys([MASTER, *sorted(file.stem for file in files)])]
        # From ZeRO-3 it leaves the counts in a copy of rank 0's shard.
        for state, value in checkpoint.index.get("optimizer_state_dict", {}).get("state", {}).get(flat, {}).items():
            if getattr(value, "ndim", 0) == 0 and value is not None:
                checkpoint.entries[name, state] = functools.partial(Scalar, value)
    for name, state in keys:
        if state == MASTER and checkpoint.tp == 1 and name not in checkpoint.stacked:
            checkpoint.shapes[name] = tuple(local_shapes[name])  # its files from ZeRO-3 are flat
        elif state in (MASTER, FROZEN):
            content = pickles.load(checkpoint.folder / state_file((name, state), True), lazy=True)
            checkpoint.shapes[name] = tuple(content["param"].shape)
    return keys


def _read_models(checkpoint: Checkpoint) -> list[dict[str, Any]]:
    if checkpoint.ep > 1 and not checkpoint.stacked:
        raise unknown_layout(checkpoint.folder, "MoE layers that the stock converter has named by the rank")
    if checkpoint.ep:
        ties.tie_again(checkpoint.header["module"], ties.second_names(checkpoint.header))
    if not checkpoint.pp:
        return [checkpoint.header, *map(read_model_file, checkpoint.model_files[1:])]
    # It leaves the layers' files behind. From 0.20.4 on it puts their buffers in the model files.
    pipeline.read_stages(checkpoint)
    pipeline.join_layers(checkpoint, {})
    checkpoint.header["module"].update(pickles.load(checkpoint.model_files[0], lazy=True)["module"] or {})
    return [content for _, content in checkpoint.models.values()]


def _groups_by_position(checkpoint: Checkpoint, flat_of: dict[str, int]) -> dict[str, int]:
    groups = checkpoint.index["param_groups"]
    group_of = {flat: index for index, group in enumerate(groups) for flat in group["params"]}
    if lost := next((name for name, flat in flat_of.items() if flat not in group_of), None):
        raise CheckpointError(f"{checkpoint.folder / GLOBAL_FILE}: it lacks the options of the group of {lost}")
    return {name: group_of[flat] for name, flat in flat_of.items()}


def _groups_of_stages(checkpoint: Checkpoint, stages: list[dict[str, Any]]) -> dict[str, int]:
    """From 0.20.4 on it lists one stage's groups after another's, in the index and in the scheduler."""
    _check_listed_members(checkpoint, stages)
    counts = [len(stage["param_shapes"]) for stage in stages]
    spans = [range(start, stop) for start, stop in itertools.pairwise([0, *itertools.accumulate(counts)])]
    if len(checkpoint.groups) != sum(counts):
        raise CheckpointError(f"{checkpoint.folder / GLOBAL_FILE}: its groups are not those of the stages' model files")
    for stage, span in zip(stages, spans, strict=True):
        stage["lr_scheduler"] = for_groups(stage.get("lr_scheduler"), span)
    groups = [[checkpoint.groups[position] for position in span] for span in spans]
    joined = join_groups(stages, groups)
    checkpoint.group_origins = joined.origins
    checkpoint.groups = [groups[stage][position] for stage, position in joined.origins]
    pipeline.join_schedulers(checkpoint)
    group_of: dict[str, int] = {}
    for stage, numbers in zip(stages, joined.numbers, strict=True):
        for shapes, number in zip(stage["param_shapes"], numbers, strict=True):
            group_of |= {name: number for name in shapes if name not in group_of}
    return group_of


def _check_listed_members(checkpoint: Checkpoint, models: list[dict[str, Any]]) -> None:
    """DeepSpeed's loader goes by these lists, and we by the model files. A list may leave out an empty parameter."""
    index = checkpoint.index
    listed = index.get(SUB_GROUP_MEMBERS) or dict(enumerate(index.get(GROUP_MEMBERS, ())))
    partitions = [shapes for model in (models if checkpoint.pp else models[:1]) for shapes in model["param_shapes"]]
    for number, names in listed.items():
        if stray := next((name for name in names if number >= len(partitions) or name not in partitions[number]), None):
            raise CheckpointError(
                f"{checkpoint.folder / GLOBAL_FILE}: it lists {stray} in group {number}, and the model file does not"
            )
    named = {name for names in listed.values() for name in names}
    unlisted = (name for shapes in partitions for name, shape in shapes.items() if 0 not in shape and name not in named)
    if (GROUP_MEMBERS in index or SUB_GROUP_MEMBERS in index) and (lost := next(unlisted, None)):
        raise CheckpointError(f"{checkpoint.folder / GLOBAL_FILE}: it lists {lost} in no group")
