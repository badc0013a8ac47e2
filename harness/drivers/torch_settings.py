"""How Accelerate and Trainer are asked for FSDP2. Asked for nothing, they run DDP."""

from __future__ import annotations

import os
from typing import Any

from harness.engines.torch.on_cpu import allow_fsdp_on_cpu
from harness.scenario.schema import Phase

_AS_DCP = "SHARDED_STATE_DICT"


def of_accelerator(phase: Phase) -> dict[str, Any]:
    if phase.engine != "fsdp2":
        return {}
    from accelerate import FullyShardedDataParallelPlugin

    allow_fsdp_on_cpu()
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, state_dict_type=_AS_DCP, auto_wrap_policy="transformer_based_wrap"
    )
    return {"fsdp_plugin": plugin, **_replicas(phase)}


def of_trainer(phase: Phase) -> dict[str, Any]:
    if phase.engine != "fsdp2":
        return {"ddp_find_unused_parameters": True}
    allow_fsdp_on_cpu()
    os.environ["FSDP_VERSION"] = "2"  # Transformers 4 leaves the version to Accelerate, which looks here
    return {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": _AS_DCP}, **_replicas(phase)}


def _replicas(phase: Phase) -> dict[str, Any]:
    if phase.replicas == 1:
        return {}
    from accelerate import ParallelismConfig

    sizes = {"dp_replicate_size": phase.replicas, "dp_shard_size": phase.dp // phase.replicas}
    return {"parallelism_config": ParallelismConfig(**sizes)}
