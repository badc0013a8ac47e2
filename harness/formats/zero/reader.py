"""Opens a checkpoint as DeepSpeed saved it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from harness.errors import CheckpointError
from harness.formats import pipeline
from harness.formats.contents import Checkpoint, Scalar
from harness.formats.expert_names import options_of
from harness.formats.files import pickles
from harness.formats.files.stand_ins import holds_foreign, with_tensors
from harness.formats.files.stored import Fetch, Read
from harness.formats.folders import Listing, model_file_name, unknown_layout
from harness.formats.model_file import add_buffers, begin, module_weights, read_model_file
from harness.formats.stamps import STAMP
from harness.formats.tensor_parallel import ShardMap, find_map
from harness.formats.zero import agreement
from harness.formats.zero.expert_ranks import OTHER_EXPERTS, read_experts
from harness.formats.zero.partitioned import Shards, inner_state, optimizer_states, read_zero3, read_zero12
from harness.formats.zero.pipeline_stages import read_pipeline
from harness.formats.zero.tp_rank_state import TpRankState
from harness.formats.zero.unpartitioned import loss_scaler_of, read_zero0
from harness.state.names import Key


def open_native(listing: Listing, strict: bool) -> Checkpoint:
    checkpoint = begin(listing, "native")
    if checkpoint.pp:
        pipeline.read_stages(checkpoint)
    ranks = range(len(checkpoint.model_files))
    models = [[checkpoint.models[rank, 0]] if checkpoint.pp else _model_files(checkpoint, rank) for rank in ranks]
    shards = [_optimizer_files(checkpoint, listing, rank) for rank in ranks]
    checkpoint.files = [file for files in models + shards for file, _ in files]
    _check_strays(checkpoint, [*listing.models.values(), *listing.optimizers.values()])
    checkpoint.models, checkpoint.shards = _by_ranks(models), _by_ranks(shards)
    all_models, all_shards = list(checkpoint.models.values()), list(checkpoint.shards.values())
    agreement.check_names(listing.files)
    agreement.check_files(all_models, all_shards, strict)
    if checkpoint.is_flat:
        first = all_shards[0][1]["optimizer_state_dict"]
        checkpoint.loss_scaler, checkpoint.clip = first.get("loss_scaler"), first.get("clip_grad")
    if checkpoint.pp:
        by_tp_rank = [read_pipeline(checkpoint, listing, shards, strict)]
    else:
        agreement.check_groups(all_models, all_shards)
        if checkpoint.ep:
            by_tp_rank = [read_experts(checkpoint, models[0], shards[0], strict)]
        else:
            by_tp_rank = [_read_tp_rank(checkpoint.zero, *files, strict) for files in zip(models, shards, strict=True)]
    checkpoint.files += checkpoint.module_files
    _check_strays(checkpoint, listing.files)
    if not checkpoint.is_flat:
        checkpoint.loss_scaler = loss_scaler_of(checkpoint.header)
    add_buffers(checkpoint)
    _gather(checkpoint, by_tp_rank)
    return checkpoint


def _check_strays(checkpoint: Checkpoint, files: list[Path]) -> None:
    if strays := set(files) - set(checkpoint.files):
        degrees = {"TP": checkpoint.tp, "EP": checkpoint.ep, "PP": checkpoint.pp}
        layout = " and ".join(f"{axis} {degree}" for axis, degree in degrees.items() if degree)
        raise CheckpointError(
            f"{min(strays)}: it is no part of a ZeRO-{checkpoint.zero} checkpoint at DP {checkpoint.dp} and "
            f"{layout}, which {checkpoint.model_files[0].name} describes; two runs have saved here"
        )


def _by_ranks(by_tp_rank: list[Shards]) -> dict[tuple[int, int], tuple[Path, dict[str, Any]]]:
    return {(tp_rank, dp_rank): file for tp_rank, files in enumerate(by_tp_rank) for dp_rank, file in enumerate(files)}


def _model_files(checkpoint: Checkpoint, tp_rank: int) -> Shards:
    dp_ranks: list[int | None] = list(range(checkpoint.dp)) if checkpoint.zero == 3 else [None]
    files = [checkpoint.folder / model_file_name(tp_rank, dp_rank) for dp_rank in dp_ranks]
    return [(file, checkpoint.header if file == checkpoint.model_files[0] else read_model_file(file)) for file in files]


def _optimizer_files(checkpoint: Checkpoint, listing: Listing, tp_rank: int) -> Shards:
    shards = []
    for dp_rank in range(checkpoint.dp if checkpoint.is_flat else 0):
        name = f"{listing.prefix}zero_pp_rank_{dp_rank}_mp_rank_{tp_rank:02d}_optim_states.pt"
        file = listing.optimizers.get((tp_rank, dp_rank), checkpoint.folder / name)
        content = pickles.load(file, lazy=True)
        if not isinstance(content, dict) or "optimizer_state_dict" not in content:
            raise CheckpointError(f"{file}: this is not a ZeRO optimizer shard")
        stamp = content["optimizer_state_dict"].get(STAMP)
        if stamp and stamp["dp_rank"] != dp_rank:
            raise CheckpointError(f"{file}: it holds the shard of DP rank {stamp['dp_rank']}")
        shards.append((file, content))
    return shards


def _read_tp_rank(zero: int, models: Shards, files: Shards, strict: bool) -> TpRankState:
    model_file, model = models[0]
    shards = optimizer_states(files)
    agreement.check_shard_counts(shards)
    if zero:  # first, since the partitions of experts would not add up
        _refuse_other_experts(model_file, inner_state(shards[0][1])["param_groups"])
        rank_state = read_zero3(models, shards) if zero == 3 else read_zero12(model, shards)
    else:
        rank_state = read_zero0(model_file, model)
        _refuse_other_experts(model_file, rank_state.groups)
    if zero == 3:
        if strict:
            agreement.check_step_counts(model_file, model, shards, rank_state)
        return rank_state
    weights = module_weights(model)
    if strict and zero:
        agreement.check_weights(model_file, weights, rank_state)
    if not rank_state.unnamed:
        rank_state.add_frozen(weights, rank_state.group_of, model_file)
    return rank_state


def _refuse_other_experts(file: Path, groups: list[dict[str, Any]]) -> None:
    if any(group.get("moe") for group in groups):
        raise unknown_layout(file, OTHER_EXPERTS)


def _gather(checkpoint: Checkpoint, by_tp_rank: list[TpRankState]) -> None:
    for index, group in enumerate(by_tp_rank[0].groups):
        options = with_tensors(options_of(group))
        # Objects of the user's own cannot be read safely, and the resuming script builds them again.
        unread = [name for name, value in options.items() if holds_foreign(value)]
        checkpoint.groups.append({name: value for name, value in options.items() if name not in unread})
        checkpoint.unread_options |= {(index, name): options[name] for name in unread}
    group_of = {name: group for rank_state in by_tp_rank for name, group in rank_state.group_of.items()}
    checkpoint.set_members(group_of)
    for key in dict.fromkeys(key for rank_state in by_tp_rank for key in rank_state.spans):
        name = key[0]
        shard_map = find_map(checkpoint.header.get("universal_checkpoint_info"), name) if checkpoint.tp > 1 else None
        checkpoint.shapes[name] = shard_map.shape if shard_map else by_tp_rank[0].shapes[name]
        checkpoint.entries[key] = functools.partial(_whole, key, by_tp_rank, shard_map)
        if shard_map is None:
            checkpoint.stretches[key] = functools.partial(by_tp_rank[0].stretches, key)
            checkpoint.runs[key] = functools.partial(by_tp_rank[0].run, key)
        else:
            checkpoint.runs[key] = functools.partial(_joined_run, key, by_tp_rank, shard_map)
    _gather_the_rest(checkpoint, by_tp_rank)


def _gather_the_rest(checkpoint: Checkpoint, by_tp_rank: list[TpRankState]) -> None:
    """A single value is the parameter's if all ranks agree on it. Any other state stays with the tensor that has it."""
    across_tp = TpRankState([])
    for rank_state in by_tp_rank:
        across_tp.obstacles |= rank_state.obstacles
        for key, (value, file) in rank_state.scalars.items():
            across_tp.add_scalar(key, value, file)
    obstacles, unnamed = across_tp.obstacles, next(filter(None, (own.unnamed for own in by_tp_rank)), None)
    checkpoint.entries |= {
        key: _constant(value) for key, (value, _) in across_tp.scalars.items() if key[1] not in obstacles
    }
    for tp_rank, rank_state in enumerate(by_tp_rank):
        for (owner, state), value in rank_state.loose.items():
            if state in obstacles or rank_state.unnamed:
                checkpoint.other_states[owner if checkpoint.tp == 1 else f"{owner} on TP rank {tp_rank}", state] = value
    checkpoint.numbers, checkpoint.is_unnamed = by_tp_rank[0].numbers, unnamed is not None
    are_whole = checkpoint.tp == 1 and bool(checkpoint.numbers)
    checkpoint.immovable = unnamed or (None if are_whole else next(iter(obstacles.values()), None))


def _constant(value: Any) -> Callable[[], Scalar]:
    return lambda: Scalar(value)


def _whole(key: Key, by_tp_rank: list[TpRankState], shard_map: ShardMap | None) -> torch.Tensor:
    if shard_map is None:
        return by_tp_rank[0].flat(key).view(by_tp_rank[0].shapes[key[0]])
    shards = {rank: rank_state.flat(key) for rank, rank_state in enumerate(by_tp_rank) if key in rank_state.spans}
    folder: Path = next(rank_state.spans[key][0].file for rank_state in by_tp_rank if key in rank_state.spans).parent
    try:
        return shard_map.join(shards, key[1])
    except CheckpointError as error:
        raise CheckpointError(f"{folder}: {error}") from None


def _joined_run(
    key: Key, by_tp_rank: list[TpRankState], shard_map: ShardMap, read: Read, start: int, stop: int
) -> torch.Tensor:
    holders = {rank: rank_state for rank, rank_state in enumerate(by_tp_rank) if key in rank_state.spans}
    shard_map.check_sizes({rank: math.prod(holder.shapes[key[0]]) for rank, holder in holders.items()}, key[1])
    shards: dict[int, Fetch] = {rank: functools.partial(holder.run, key, read) for rank, holder in holders.items()}
    return shard_map.join_part(shards, key[1], start, stop)
