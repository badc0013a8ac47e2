"""The optimizer's state of a pipeline. Each stage has an optimizer of its own, with only the groups that it needs."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

from harness.errors import CheckpointError
from harness.formats import pipeline
from harness.formats.contents import Checkpoint
from harness.formats.files.stored import AnyTensor
from harness.formats.folders import Listing
from harness.formats.model_file import buffer_names, module_weights, saved_name
from harness.formats.stage_groups import join_groups, schedule_of
from harness.formats.stamps import STAMP
from harness.formats.zero import agreement
from harness.formats.zero.idle_copies import drop_idle_copies
from harness.formats.zero.joined_state import JoinedState
from harness.formats.zero.partitioned import Shards, optimizer_states, read_zero12
from harness.formats.zero.tp_rank_state import TpRankState
from harness.formats.zero.unpartitioned import read_all_zero0
from harness.state.names import MASTER


def read_pipeline(checkpoint: Checkpoint, listing: Listing, by_stage: list[Shards], strict: bool) -> TpRankState:
    stages, layers = list(checkpoint.models.values()), pipeline.read_layers(listing.layers)
    agreement.check_same(stages, "scheduler", lambda stage: schedule_of(stage, []))
    parts = []
    if checkpoint.is_flat:
        parts = [_read_partitions(stage, files) for stage, files in zip(stages, by_stage, strict=True)]
        checkpoint.idle_copies = drop_idle_copies(parts)
    if all(STAMP in stage for _, stage in stages):
        checkpoint.tied_layers = {n: key for _, stage in stages for n, key in stage[STAMP]["tied_layers"].items()}
        due = {number for _, stage in stages for number in stage[STAMP]["layers"]}
        layers = {number: layer for number, layer in layers.items() if number in due}
    else:
        named = {name for _, stage in stages for name in buffer_names(stage)}
        named |= {name for part in parts for name in part.group_of}
        due = {int(head) for name in named if (head := name.partition(".")[0]).isdigit()}
        checkpoint.tied_layers = _find_ties(parts, {n: layer for n, layer in layers.items() if n not in due})
    if absent := due - set(layers):
        raise CheckpointError(f"{checkpoint.folder}/layer_{min(absent):02d}-model_states.pt: the file is missing")
    pipeline.join_layers(checkpoint, layers)
    weights, file = module_weights(checkpoint.header), checkpoint.model_files[0]
    for part in parts:
        if not checkpoint.zero:
            _give_shapes(checkpoint, part, weights)
        if strict:
            agreement.check_weights(file, weights, part)
    if not parts:
        parts = read_all_zero0(stages)
        checkpoint.idle_copies = drop_idle_copies(parts)
    joined = _join(checkpoint, parts)
    if not joined.unnamed:
        frozen = TpRankState([])
        frozen.add_frozen(weights, joined.group_of, file)
        joined.add(frozen, "every stage")
    pipeline.join_schedulers(checkpoint)
    return joined


def _read_partitions(stage: Any, files: Shards) -> TpRankState:
    model, shards = stage[1], optimizer_states(files)
    agreement.check_groups([stage], files)
    agreement.check_shard_counts(shards)
    if model.get("param_shapes") is not None:
        return read_zero12(model, shards)
    # At ZeRO-0 the model file does not list the parameters. Each shard has the sizes of its own fragments.
    sizes: list[Counter[str]] = [Counter() for _ in shards[0][1]["param_slice_mappings"]]
    for _, shard in shards:
        for own, fragments in zip(sizes, shard["param_slice_mappings"], strict=True):
            own.update({name: fragment.numel for name, fragment in fragments.items()})
    return read_zero12(model | {"param_shapes": [{name: (own[name],) for name in own} for own in sizes]}, shards)


def _give_shapes(checkpoint: Checkpoint, part: TpRankState, weights: dict[str, AnyTensor]) -> None:
    for name, (size,) in part.shapes.items():
        if name not in weights or weights[name].numel() != size:
            raise CheckpointError(
                f"{checkpoint.folder}: the optimizer has {size} elements of {name}, and no layer's file has such a "
                "weight. A tied layer has a file only where it is used without a forward_fn"
            )
        part.shapes[name] = tuple(weights[name].shape)


def _find_ties(parts: list[TpRankState], others: pipeline.Layers) -> dict[int, str]:
    """DeepSpeed does not record which layers are tied. Of those that the optimizers do not name, the weights tell."""
    holders: dict[str, tuple[TpRankState, dict[str, str]]] = {}
    for part in parts:
        for name in (name for name in part.group_of if name.startswith(f"{pipeline.TIED}.")):
            _, key, attribute = name.split(".", 2)
            holder, names = holders.setdefault(key, (part, {}))
            if holder is part:
                names[saved_name(attribute)] = name
    ties: dict[int, str] = {}
    unmatched = {}
    for key, (part, names) in holders.items():
        alike = [number for number, (_, layer) in others.items() if _has_sizes(layer, part, names)]
        same = [number for number in alike if _has_weights(others[number][1], part, names)]
        ties |= dict.fromkeys(same, key)
        if not same:
            unmatched[key] = alike
    for key, alike in unmatched.items():  # its file is of another step, which the check of the weights will say
        ties |= dict.fromkeys([number for number in alike if number not in ties][:1], key)
    return dict(sorted(ties.items()))


def _has_sizes(layer: dict[str, Any], part: TpRankState, names: dict[str, str]) -> bool:
    return all(
        isinstance(layer.get(attribute), AnyTensor) and layer[attribute].numel() == math.prod(part.shapes[name])
        for attribute, name in names.items()
    )


def _has_weights(layer: dict[str, Any], part: TpRankState, names: dict[str, str]) -> bool:
    """By the largest of them: the stages' copies of another may have drifted apart, which is to be found later."""
    attribute = max(names, key=lambda attribute: layer[attribute].numel())
    return not agreement.departure(layer[attribute], part.spans[names[attribute], MASTER])


def _join(checkpoint: Checkpoint, parts: list[TpRankState]) -> JoinedState:
    groups = join_groups([model for _, model in checkpoint.models.values()], [part.groups for part in parts])
    checkpoint.group_origins = groups.origins
    joined = JoinedState([parts[stage].groups[position] for stage, position in groups.origins])
    descriptions: dict[str, str] = {}
    for stage, (part, numbers) in enumerate(zip(parts, groups.numbers, strict=True)):
        for name, position in part.group_of.items():
            own = groups.descriptions[numbers[position]]
            if descriptions.setdefault(name, own) != own:
                raise CheckpointError(f"{checkpoint.model_files[stage]}: {name} has other options on an earlier stage")
        joined.add(part, f"stage {stage}", numbers)
    return joined
