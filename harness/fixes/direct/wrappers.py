"""What the direct fix puts around the engine's loader and savers."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import torch.distributed as dist

from harness.fixes import coverage
from harness.fixes.direct import front_ends
from harness.fixes.direct.route import Route, find_route
from harness.fixes.patching import Wrapper, overridden, warn
from harness.fixes.universal import loading, stamping
from harness.fixes.universal.agreement import failing_together, first_ranks_answer
from harness.fixes.universal.placement import ep_degree, unknown_to_loader
from harness.fixes.universal.pointers import first_model_file, tag_in
from harness.formats.expert_names import autoep_layers
from harness.formats.stamps import STAMP
from harness.scenario.settings import setting

_NAME = "direct"
_LEFT_ALONE = "DeepSpeed's own loader is used"
_STAGE = "ds_config.zero_optimization.stage"
_OPTIONS = ("load_module_strict", "load_optimizer_states", "load_lr_scheduler_states", "load_module_only")


def _unknown(engine: Any) -> str | None:
    if engine.basic_optimizer is None:
        return "an engine without an optimizer"
    if unknown := unknown_to_loader(engine):
        return unknown
    is_on_all_ranks = engine.seq_dp_world_size * engine.mp_world_size == dist.get_world_size()
    return None if is_on_all_ranks else "an engine that spans only some of the ranks"


def load_checkpoint(
    upstream: Wrapper, engine: Any, load_dir: Any, tag: Any = None, *arguments: Any, **keywords: Any
) -> Any:
    front_ends.note_load(engine, load_dir, None)
    if unknown := _unknown(engine):
        if _is_of_another_layout(engine, Path(load_dir), tag):
            coverage.covers(_NAME, unknown, _LEFT_ALONE)
        return upstream(engine, load_dir, tag, *arguments, **keywords)
    stamping.warn_of_unsaved_ties(engine)
    options = dict(zip(_OPTIONS, arguments, strict=False)) | keywords
    find = functools.partial(find_route, engine, Path(load_dir), tag, options)
    route = find() if _may_load_alone(engine, options) else first_ranks_answer(find)
    if engine.pipeline_parallelism and not options.get("load_module_only"):
        _look_at_every_stage(engine, Path(load_dir), route, options)
    if route.remark:
        warn(_NAME, route.remark)
    coverage.covers(_NAME, route.unknown, _LEFT_ALONE)
    stand_ins: dict[str, Any] = {"load_universal_checkpoint": lambda: route.load_universal}
    if route.is_ours:
        stand_ins["_load_checkpoint"] = functools.partial(loading.load, _NAME, type(engine)._load_checkpoint, engine)
        stand_ins["_load_zero_checkpoint"] = lambda *_, **__: True
    with overridden(engine, **stand_ins):
        path, client_state = upstream(engine, load_dir, route.tag if tag is None else tag, *arguments, **keywords)
    front_ends.note_load(engine, load_dir, route.run)
    return path, client_state and loading.without(client_state, STAMP)


def _look_at_every_stage(engine: Any, load_dir: Path, route: Route, options: dict[str, Any]) -> None:
    """As many stages may share the layers in another way, which the first one need not notice."""
    if route.is_ours or route.run is None:
        return
    with failing_together():
        has_moved = find_route(engine, load_dir, route.tag, options).is_ours
    answers = [False] * dist.get_world_size()
    dist.all_gather_object(answers, has_moved)
    route.is_ours = route.load_universal = any(answers)


def _may_load_alone(engine: Any, options: dict[str, Any]) -> bool:
    """Where a rank gets the whole model with no help, a script may load on that rank only, as to export the best."""
    stage = engine.zero_optimization_stage()
    if engine.pipeline_parallelism and not options.get("load_module_only"):
        return False
    has_whole_weights = stage == 0 or (stage < 3 and bool(options.get("load_module_only")))
    return has_whole_weights and not engine.load_universal_checkpoint()


def _is_of_another_layout(engine: Any, load_dir: Path, tag: Any) -> bool:
    """Only for a warning, so it does not communicate. Whole weights alone load at any DP."""
    stage = engine.zero_optimization_stage()
    if engine.load_universal_checkpoint() or (engine.basic_optimizer is None and stage < 3):
        return False
    tag = tag_in(load_dir / "latest") if tag is None else tag
    if tag is None or (saved := first_model_file(load_dir / str(tag))) is None:
        return False
    if any(layer["ep_size"] != ep_degree(engine) for layer in autoep_layers(saved)):
        return True  # of MoE, DeepSpeed refuses another degree itself
    layout = saved.get("dp_world_size"), saved.get("mp_world_size"), setting(saved, _STAGE, stage)
    return layout != (engine.seq_dp_world_size, engine.mp_world_size, stage)


def save_model_file(upstream: Wrapper, engine: Any, *arguments: Any, **keywords: Any) -> Any:
    if _unknown(engine):
        return upstream(engine, *arguments, **keywords)
    return stamping.save_model_file(upstream, engine, *arguments, **keywords)


def save_with_experts(upstream: Wrapper, engine: Any, *arguments: Any, **keywords: Any) -> Any:
    if _unknown(engine):
        return upstream(engine, *arguments, **keywords)
    return stamping.save_with_experts(upstream, engine, *arguments, **keywords)


def save_shard(upstream: Wrapper, engine: Any, *arguments: Any, **keywords: Any) -> Any:
    if _unknown(engine):
        return upstream(engine, *arguments, **keywords)
    return stamping.save_shard(upstream, engine, *arguments, **keywords)
