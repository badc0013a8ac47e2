"""Adds to a save what it takes to load it at another layout. Doing so twice changes nothing."""

from __future__ import annotations

from typing import Any

import torch

from harness.fixes import partitions
from harness.fixes.patching import Wrapper, overridden, warn
from harness.fixes.universal import placement
from harness.formats.stamps import STAMP


def save_model_file(
    upstream: Wrapper, engine: Any, folder: str, tag: str, client_state: dict[str, Any] | None = None, **keywords: Any
) -> Any:
    """At ZeRO-0 the optimizer's state is saved by number. This adds the names."""
    stamp = {} if engine.zero_optimization() else _names(engine)
    if engine.pipeline_parallelism:
        warn_of_unsaved_ties(engine)
        ties = placement.tied_layers(engine)
        stamp |= {"layers": saved_layers(engine), "tied_layers": ties, "frozen": _frozen(engine)}
        stamp["second_names"] = _second_names(engine)
    stamps = {STAMP: stamp} if stamp else {}
    return upstream(engine, folder, tag, client_state=dict(client_state or {}) | stamps, **keywords)


def warn_of_unsaved_ties(engine: Any) -> None:
    if lost := placement.unsaved_tied_weights(engine):
        advice = "leave forward_fn out of one of that layer's TiedLayerSpecs"
        warn("direct", f"DeepSpeed neither saves nor loads {', '.join(lost)}; {advice}")


def _names(engine: Any) -> dict[str, Any]:
    names = {parameter: name for name, parameter in engine.module.named_parameters()}
    groups: list[list[str | None]] = [[] for _ in engine.optimizer.param_groups]
    for master in partitions.masters(engine.optimizer):
        groups[master.group] += map(names.get, master.parameters)
    return {"groups": groups, "frozen": _frozen(engine)}


def _frozen(engine: Any) -> list[str]:
    return [name for name, parameter in engine.module.named_parameters() if not parameter.requires_grad]


def _second_names(engine: Any) -> dict[str, str]:
    firsts = {parameter: name for name, parameter in engine.module.named_parameters()}
    named = engine.module.named_parameters(remove_duplicate=False)
    return {name: firsts[parameter] for name, parameter in named if name != firsts[parameter]}


def saved_layers(engine: Any) -> list[int]:
    """Those of this stage's layers that get a file."""
    functions = enumerate(engine.module.forward_funcs, engine.module._local_start)
    return [number for number, function in functions if hasattr(function, "state_dict")]


def save_with_experts(
    upstream: Wrapper, engine: Any, folder: str, tag: str, client_state: dict[str, Any] | None = None, **keywords: Any
) -> Any:
    """At ZeRO-0 each EP rank saves its optimizer in a file of its own, which says nothing of the rank or the step."""
    if engine.zero_optimization():
        return upstream(engine, folder, tag, client_state=client_state or {}, **keywords)
    stamp, rank = _names(engine), placement.ep_rank(engine)
    stamp |= {"ep": placement.ep_degree(engine), "second_names": _second_names(engine)}
    own_file, save = engine._get_optimizer_ckpt_name(folder, tag, rank), engine.checkpoint_engine.save

    def stamped(state_dict: Any, path: str) -> Any:
        if path == own_file:
            state_dict = state_dict | {STAMP: stamp | {"ep_rank": rank, "global_steps": engine.global_steps}}
        return save(state_dict, path)

    with overridden(engine.checkpoint_engine, save=stamped):
        return upstream(engine, folder, tag, client_state=dict(client_state or {}) | {STAMP: stamp}, **keywords)


def save_shard(upstream: Wrapper, engine: Any, *arguments: Any, **keywords: Any) -> Any:
    """A shard does not say which step or rank it is from. With that added, a reader can refuse a stray one."""
    optimizer = engine.optimizer
    stamp = {"global_steps": engine.global_steps, "dp_rank": torch.distributed.get_rank(optimizer.dp_process_group)}
    state_dict = optimizer.state_dict
    with overridden(optimizer, state_dict=lambda: state_dict() | {STAMP: stamp}):
        return upstream(engine, *arguments, **keywords)
