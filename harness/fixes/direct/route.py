"""Decides who loads a save. DeepSpeed does, wherever each element lies where its own loader looks for it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.errors import CheckpointError
from harness.fixes import partitions
from harness.fixes.direct.tags import newest_tag
from harness.fixes.universal.origin import unknown_origin
from harness.fixes.universal.pointers import first_model_file
from harness.formats.contents import Checkpoint
from harness.formats.files import pickles
from harness.formats.folders import Listing, holds_checkpoint, list_files
from harness.formats.model_file import begin
from harness.formats.reading import MALFORMED
from harness.formats.zero.last_save import last_save
from harness.formats.zero.partitioned import keeps_whole_momenta
from harness.scenario.settings import setting

_BATCH_SETTINGS = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_ZERO0_MASTERS = ("fp32_groups", "fp32_groups_flat")  # each wrapper of ZeRO-0 has one, and saves it by that name


@dataclass
class SavedRun:
    """What a front end needs to know of the run that saved."""

    ranks: int
    dp: int
    micro_batch: int | None
    accumulate: int | None


@dataclass
class Route:
    tag: str | None
    load_universal: bool  # what the engine is to take that setting for
    is_ours: bool = False  # whether our loader does the work
    run: SavedRun | None = None
    remark: str | None = None
    unknown: str | None = None  # what kept the save's layout from being understood


def find_route(engine: Any, load_dir: Path, tag: str | None, keywords: dict[str, Any]) -> Route:
    route = Route(tag, engine.load_universal_checkpoint())
    if tag is None:
        route.tag, route.remark = newest_tag(load_dir, route.load_universal)
    if route.tag is None or not holds_checkpoint(folder := load_dir / str(route.tag)):
        return Route(tag, route.load_universal)  # DeepSpeed says what is missing
    if _is_a_conversion(folder) and (route.load_universal or not _is_zero0_to_zero0(engine, folder)):
        if not route.load_universal:  # or else the choice of loader is the universal fix's
            route.unknown = unknown_origin(folder)
            route.is_ours = route.load_universal = not route.unknown
        return route
    try:
        listing = last_save(list_files(folder))
        saved = begin(listing, "native")
        route.is_ours = route.load_universal = _has_moved(engine, saved, listing, keywords)
    except (CheckpointError, *MALFORMED) as error:
        if not Path(engine._get_ckpt_name(str(load_dir), route.tag)).exists():
            raise  # DeepSpeed would fail too, and not say why
        route.load_universal, route.unknown = False, f"this checkpoint ({error})"
        return route
    batch = (setting(saved.header, f"ds_config.{name}") for name in _BATCH_SETTINGS)
    route.run = SavedRun(saved.dp * saved.tp, saved.dp, *batch)
    return route


def _is_a_conversion(folder: Path) -> bool:
    return (folder / "zero").is_dir() and not any(folder.glob("*_optim_states.pt"))


def _is_zero0_to_zero0(engine: Any, folder: Path) -> bool:
    """A conversion from ZeRO-0 is also DeepSpeed's own checkpoint, which a later save may have overwritten."""
    return not engine.zero_optimization() and bool(setting(first_model_file(folder) or {}, "optimizer"))


def _has_moved(engine: Any, saved: Checkpoint, listing: Listing, keywords: dict[str, Any]) -> bool:
    stage, wants_states = engine.zero_optimization_stage(), keywords.get("load_optimizer_states", True)
    if saved.tp != engine.mp_world_size or (saved.zero == 3) != (stage == 3):
        return True
    if stage < 3 and keywords.get("load_module_only"):
        return False  # the model file has the whole weights, and the shards need not even be there
    if stage == 0:
        return _has_moved_to_zero0(engine, saved, listing, wants_states)
    if saved.zero == 0:
        return True
    shard = pickles.load(listing.optimizers[0, 0], lazy=True) if (0, 0) in listing.optimizers else {}
    shard = shard.get("optimizer_state_dict", {})
    if not wants_states and isinstance(shard.get("base_optimizer_state"), list):
        return False  # this is what `elastic_checkpoint` is for
    return saved.dp != engine.seq_dp_world_size or (bool(shard) and _is_rearranged(engine, saved.header, shard))


def _has_moved_to_zero0(engine: Any, saved: Checkpoint, listing: Listing, wants_states: bool) -> bool:
    """Every rank holds everything, so the DP does not matter to a whole resume."""
    masters = [name for name in _ZERO0_MASTERS if name in vars(engine.optimizer)]
    if not wants_states:  # DeepSpeed then loads the working weights and not their masters
        has_shards = not saved.zero or len(listing.optimizers) == saved.dp * saved.tp
        return bool(masters) and has_shards and (saved.zero, saved.dp) != (0, engine.seq_dp_world_size)
    if saved.zero:
        return True
    optimizer = saved.header.get("optimizer")
    return isinstance(optimizer, dict) and [name for name in _ZERO0_MASTERS if name in optimizer] != masters


def _is_rearranged(engine: Any, header: dict[str, Any], shard: dict[str, Any]) -> bool:
    """The same parameters on the same ranks, in other places: as with another `sub_group_size` or round robin."""
    live_shapes = engine._get_zero_param_shapes()
    saved, live = ([list(shapes) for shapes in own] for own in (header["param_shapes"], live_shapes))
    if {name for names in saved for name in names} != {name for names in live for name in names}:
        return False  # another model, or the same one renamed, which DeepSpeed loads by position
    if saved != live:
        return True
    if engine.mp_world_size > 1 and header["param_shapes"] != live_shapes:  # TP splits another dimension now
        return True
    if engine.zero_optimization_stage() == 3:
        return False
    gaps = getattr(engine.optimizer, "round_robin_bit16_padding", None)
    if gaps is not None and shard.get("param_alignment_paddings", gaps) != gaps:
        return True
    has_muon = any(group.get("use_muon") for group in partitions.base_optimizer(engine.optimizer).param_groups)
    is_whole = any(master.whole_momenta for master in partitions.masters(engine.optimizer))
    return has_muon and is_whole != keeps_whole_momenta(header, shard)
