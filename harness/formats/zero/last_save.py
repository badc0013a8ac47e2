"""Picks the last save out of a folder that has been saved into at several layouts.

A save overwrites the files of its own ranks and stage, and leaves the others. Accelerate always uses one tag.
"""

from __future__ import annotations

from dataclasses import replace

from harness.errors import CheckpointError
from harness.formats.experts import has_experts
from harness.formats.files import pickles
from harness.formats.folders import Listing
from harness.formats.model_file import read_model_file, stage_of
from harness.formats.stamps import STAMP
from harness.scenario.settings import setting


def last_save(listing: Listing) -> Listing:
    """Without the files that its layout does not have. The reader checks that the rest are of one save."""
    first_ranks = [ranks for ranks in ((0, None), (0, 0)) if ranks in listing.models]
    if listing.is_universal or not first_ranks:
        return listing
    is_zero3 = first_ranks == [(0, 0)] or (len(first_ranks) == 2 and _was_zero3_last(listing))
    header = read_model_file(listing.models[0, 0 if is_zero3 else None])
    tp_ranks, dp_ranks = range(header["mp_world_size"]), range(header["dp_world_size"])
    models = {
        (tp_rank, dp_rank): file
        for (tp_rank, dp_rank), file in listing.models.items()
        if tp_rank in tp_ranks and (dp_rank in dp_ranks if is_zero3 else dp_rank is None)
    }
    shards = {
        ranks: file for ranks, file in listing.optimizers.items() if ranks[0] in tp_ranks and ranks[1] in dp_ranks
    }
    stage, is_of_experts = stage_of(header, listing), has_experts(header)
    ep = header.get(STAMP, {}).get("ep", header["dp_world_size"]) if is_of_experts and not stage else 0
    return replace(
        listing,
        models=models,
        optimizers=shards if stage or "base_optimizer_state" in (header.get("optimizer") or {}) else {},
        layers=listing.layers if header["module"] is None else {},
        experts=listing.experts if is_of_experts and stage < 3 else {},
        ep_optimizers={rank: file for rank, file in listing.ep_optimizers.items() if rank < ep},
    )


def _was_zero3_last(listing: Listing) -> bool:
    """ZeRO-3's model files have other names than those of the other stages, so both kinds may be there."""
    files = listing.models[0, None], listing.models[0, 0]
    lower, zero3 = map(read_model_file, files)
    if stage_of(lower, listing) and (0, 0) in listing.optimizers:  # both wrote that shard
        return setting(pickles.load(listing.optimizers[0, 0], lazy=True), "optimizer_state_dict.zero_stage") == 3
    # A copy may have changed the times, and a fresh start the steps, so they must agree.
    is_newer = files[1].stat().st_mtime_ns > files[0].stat().st_mtime_ns
    steps_ahead = zero3["global_steps"] - lower["global_steps"]
    if steps_ahead and is_newer != (steps_ahead > 0):
        raise CheckpointError(
            f"{files[0]}: it is from step {lower['global_steps']}, and {files[1].name} from step "
            f"{zero3['global_steps']}; two runs have saved here, and which was last cannot be told. Remove one's files"
        )
    return is_newer
