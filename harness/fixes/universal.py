"""universal: load every optimizer's state from a universal checkpoint, at any stage, and save what converting needs."""

from __future__ import annotations

import glob
import os
from pathlib import Path
from typing import Any

import torch

from harness.checkpoint.contents import STAMP
from harness.fixes import partitions
from harness.fixes.patching import ENGINE, ZERO12, Fix, Wrapper, overridden
from harness.fixes.universal_loader import Loader


def _is_ours_to_load(engine: Any) -> bool:
    """Pipelines, experts, Megatron's TP and NVMe offload keep upstream's loader."""
    has_other_tp = engine.mp_world_size > 1 and engine.autotp_size() <= 1
    is_other = (
        engine.pipeline_parallelism or engine.has_moe_layers or has_other_tp or engine.zero_nvme_offload_optimizer()
    )
    has_optimizer = engine.optimizer is not None and hasattr(engine.optimizer, "param_groups")
    return engine.load_universal_checkpoint() and has_optimizer and not is_other


def _load_model_file(
    upstream: Wrapper,
    engine: Any,
    load_dir: str,
    tag: str,
    load_optimizer_states: bool = True,
    load_module_only: bool = False,
    **keywords: Any,
) -> Any:
    if not _is_ours_to_load(engine):
        return upstream(
            engine,
            load_dir,
            tag,
            load_optimizer_states=load_optimizer_states,
            load_module_only=load_module_only,
            **keywords,
        )
    loader = Loader(engine, Path(load_dir, str(tag)))
    # Upstream restores the counters, the scheduler and the client's state.
    path, client_state = upstream(
        engine, load_dir, tag, load_optimizer_states=False, load_module_only=load_module_only, **keywords
    )
    loader.load(optimizer_states=load_optimizer_states and not load_module_only)
    return path, {key: value for key, value in client_state.items() if key not in ("optimizer", STAMP)}


def _load_partitions(upstream: Wrapper, engine: Any, *arguments: Any, **keywords: Any) -> Any:
    return True if _is_ours_to_load(engine) else upstream(engine, *arguments, **keywords)


def _find_model_files(upstream: Wrapper, engine: Any, folder: str, tag: str) -> list[str]:
    """Upstream globs the path as it stands, and so finds nothing under a name such as `run[1]`."""
    return upstream(engine, glob.escape(os.fspath(folder)), glob.escape(str(tag)))


def _save_model_file(
    upstream: Wrapper, engine: Any, folder: str, tag: str, client_state: dict[str, Any] | None = None, **keywords: Any
) -> Any:
    """At ZeRO-0 the optimizer's state is saved by number. This adds the names."""
    client_state = dict(client_state or {})
    if not engine.zero_optimization() and hasattr(engine.optimizer, "param_groups"):
        names = {parameter: name for name, parameter in engine.module.named_parameters()}
        groups: list[list[str | None]] = [[] for _ in engine.optimizer.param_groups]
        for master in partitions.masters(engine.optimizer):
            groups[master.group] += map(names.get, master.parameters)
        frozen = [name for parameter, name in names.items() if not parameter.requires_grad]
        client_state[STAMP] = {"groups": groups, "frozen": frozen}
    return upstream(engine, folder, tag, client_state=client_state, **keywords)


def _save_shard(upstream: Wrapper, engine: Any, *arguments: Any, **keywords: Any) -> Any:
    """A shard does not say which step or rank it is from. With that added, the converter can refuse a stray one."""
    optimizer = engine.optimizer
    stamp = {"global_steps": engine.global_steps, "dp_rank": torch.distributed.get_rank(optimizer.dp_process_group)}
    state_dict = optimizer.state_dict
    with overridden(optimizer, state_dict=lambda: state_dict() | {STAMP: stamp}):
        return upstream(engine, *arguments, **keywords)


FIX = Fix(
    name="universal",
    wrong="Universal checkpoints carry only Adam's state, do not load at another stage, lose frozen weights, and at "
    "ZeRO-3 give all groups the first one's options and one shared step count.",
    link="https://github.com/deepspeedai/DeepSpeed/issues/8608",
    remove_when="DeepSpeed's loaders take state names and options from each group.",
    wraps={
        f"{ENGINE}._load_checkpoint": _load_model_file,
        f"{ENGINE}._load_zero_checkpoint": _load_partitions,
        f"{ENGINE}._get_all_ckpt_names": _find_model_files,
        f"{ENGINE}._save_checkpoint": _save_model_file,
        f"{ENGINE}._save_zero_checkpoint": _save_shard,
    },
    uses=(f"{ZERO12}._is_muon_group", f"{ZERO12}.update_lp_params", "deepspeed.checkpoint.affine:ParamAffineMap"),
)
