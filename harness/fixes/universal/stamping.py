"""Adds to a save what it takes to load it at another layout. Doing so twice changes nothing."""

from __future__ import annotations

from typing import Any

import torch

from harness.fixes import partitions
from harness.fixes.patching import Wrapper, overridden
from harness.formats.stamps import STAMP


def save_model_file(
    upstream: Wrapper, engine: Any, folder: str, tag: str, client_state: dict[str, Any] | None = None, **keywords: Any
) -> Any:
    """At ZeRO-0 the optimizer's state is saved by number. This adds the names."""
    client_state = dict(client_state or {})
    if not engine.zero_optimization():
        names = {parameter: name for name, parameter in engine.module.named_parameters()}
        groups: list[list[str | None]] = [[] for _ in engine.optimizer.param_groups]
        for master in partitions.masters(engine.optimizer):
            groups[master.group] += map(names.get, master.parameters)
        frozen = [name for parameter, name in names.items() if not parameter.requires_grad]
        client_state[STAMP] = {"groups": groups, "frozen": frozen}
    return upstream(engine, folder, tag, client_state=client_state, **keywords)


def save_shard(upstream: Wrapper, engine: Any, *arguments: Any, **keywords: Any) -> Any:
    """A shard does not say which step or rank it is from. With that added, a reader can refuse a stray one."""
    optimizer = engine.optimizer
    stamp = {"global_steps": engine.global_steps, "dp_rank": torch.distributed.get_rank(optimizer.dp_process_group)}
    state_dict = optimizer.state_dict
    with overridden(optimizer, state_dict=lambda: state_dict() | {STAMP: stamp}):
        return upstream(engine, *arguments, **keywords)
