"""Decides who loads a save. DeepSpeed does, wherever each element lies where its own loader looks for it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.errors import CheckpointError
from harness.fixes import partitions
from harness.fixes.direct.tags import newest_tag
from harness.fixes.universal import placement, stamping
from harness.fixes.universal.origin import unknown_origin
from harness.fixes.universal.pointers import first_model_file
from harness.formats import expert_names, experts
from harness.formats.contents import Checkpoint
from harness.formats.files import pickles
from harness.formats.folders import Listing, holds_checkpoint, list_files
from harness.formats.model_file import begin, read_model_file
from harness.formats.reading import MALFORMED
from harness.formats.stamps import STAMP
from harness.formats.zero.last_save import last_save
from harness.formats.zero.partitioned import keeps_whole_momenta
from harness.formats.zero.unpartitioned import zero0_state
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
    route.run = SavedRun(saved.dp * len(saved.model_files), saved.dp, *batch)
    return route


def _is_a_conversion(folder: Path) -> bool:
    return (folder / "zero").is_dir() and not any(folder.glob("*_optim_states.pt"))


def _is_zero0_to_zero0(engine: Any, folder: Path) -> bool:
    """A conversion from ZeRO-0 is also DeepSpeed's own checkpoint, which a later save may have overwritten."""
    if engine.pipeline_parallelism or engine.has_moe_layers:  # not theirs, which have more files
        return False
    header = first_model_file(folder) or {}
    return not engine.zero_optimization() and bool(header.get("optimizer")) and header["module"] is not None


def _has_moved(engine: Any, saved: Checkpoint, listing: Listing, keywords: dict[str, Any]) -> bool:
    stage, wants_states = engine.zero_optimization_stage(), keywords.get("load_optimizer_states", True)
    tp = 1 if engine.pipeline_parallelism else engine.mp_world_size
    if saved.tp != tp or (saved.zero == 3) != (stage == 3) or bool(saved.pp) != engine.pipeline_parallelism:
        return True
    if stage < 3 and _takes_others_frozen_experts(engine, saved):
        return True
    if stage < 3 and keywords.get("load_module_only"):
        return False  # the model's files have the whole weights, and the shards need not even be there
    if not partitions.is_partitioned(engine):
        return _has_moved_to_zero0(engine, saved, listing, wants_states)
    if stage == 0:  # DeepSpeed saves the partitions of a bf16 pipeline, and cannot load them
        return wants_states or len(listing.optimizers) == saved.dp * saved.pp or not saved.is_flat
    if saved.zero == 0 or _has_other_parts(engine, saved):
        return True
    own = (engine.stage_id if saved.pp else 0, 0)
    shard = pickles.load(listing.optimizers[own], lazy=True) if own in listing.optimizers else {}
    shard = shard.get("optimizer_state_dict", {})
    if not wants_states and isinstance(shard.get("base_optimizer_state"), list):
        return False  # this is what `elastic_checkpoint` is for
    return saved.dp != engine.seq_dp_world_size or (bool(shard) and _is_rearranged(engine, saved, shard))


def _has_other_parts(engine: Any, saved: Checkpoint) -> bool:
    """Whether this rank has other layers or other experts than the one that saved in its place."""
    if saved.pp:
        return saved.pp != engine.mp_world_size or _has_other_layers(engine, _own_model_file(engine, saved))
    if saved.ep != placement.ep_degree(engine):
        return True
    is_data_first = bool(engine._config.use_data_before_expert_parallel_)
    return 1 < saved.ep < saved.dp and is_data_first != experts.is_data_first(saved.header)


def _own_model_file(engine: Any, saved: Checkpoint) -> dict[str, Any]:
    return read_model_file(saved.model_files[engine.stage_id]) if saved.pp else saved.header


def _has_other_layers(engine: Any, model: dict[str, Any]) -> bool:
    if STAMP in model:
        return model[STAMP]["layers"] != stamping.saved_layers(engine)
    live = [own for master in partitions.masters(engine.optimizer) for own in master.parameters]
    if model.get("param_shapes") is not None:
        saved = {name.partition(".")[0] for shapes in model["param_shapes"] for name in shapes}
        return saved != {engine.param_names[parameter].partition(".")[0] for parameter in live}
    counts = (
        sum(len(group["params"]) for group in own)
        for own in (zero0_state(model)["param_groups"], engine.basic_optimizer.param_groups)
    )
    return len(set(counts)) > 1


def _takes_others_frozen_experts(engine: Any, saved: Checkpoint) -> bool:
    """ZeRO-2 saves the frozen weights again, by the first rank's names, and DeepSpeed gives those to every rank."""
    names = saved.header.get("frozen_param_fragments") or ()
    return max(saved.ep, placement.ep_degree(engine)) > 1 and any(map(expert_names.parse, names))


def _has_moved_to_zero0(engine: Any, saved: Checkpoint, listing: Listing, wants_states: bool) -> bool:
    """Every rank holds everything, so the DP does not matter to a whole resume."""
    masters = [name for name in _ZERO0_MASTERS if name in vars(engine.optimizer)]
    if not wants_states:  # DeepSpeed then loads the working weights and not their masters
        has_shards = not saved.zero or len(listing.optimizers) == saved.dp * len(saved.model_files)
        return bool(masters) and has_shards and (saved.zero, saved.dp) != (0, engine.seq_dp_world_size)
    if saved.is_flat or _has_other_parts(engine, saved):
        return True
    optimizer = saved.header.get("optimizer")
    return isinstance(optimizer, dict) and [name for name in _ZERO0_MASTERS if name in optimizer] != masters


def _is_rearranged(engine: Any, checkpoint: Checkpoint, shard: dict[str, Any]) -> bool:
    """The same parameters on the same ranks, in other places: as with another `sub_group_size` or round robin."""
    header, live_shapes = _own_model_file(engine, checkpoint), engine._get_zero_param_shapes()
    saved, live = ([list(shapes) for shapes in own] for own in (header["param_shapes"], live_shapes))
    if {name for names in saved for name in names} != {name for names in live for name in names}:
        return False  # another model, or the same one renamed, which DeepSpeed loads by position
    if saved != live:
        return True
    if checkpoint.tp > 1 and header["param_shapes"] != live_shapes:  # TP splits another dimension now
        return True
    if engine.zero_optimization_stage() == 3:
        return False
    gaps = getattr(engine.optimizer, "round_robin_bit16_padding", None)
    if gaps is not None and shard.get("param_alignment_paddings", gaps) != gaps:
        return True
    has_muon = any(group.get("use_muon") for group in partitions.base_optimizer(engine.optimizer).param_groups)
    is_whole = any(master.whole_momenta for master in partitions.masters(engine.optimizer))
    return has_muon and is_whole != keeps_whole_momenta(header, shard)
