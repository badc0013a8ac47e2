"""The DeepSpeed config of one phase. Its optimizer section comes from `optimizer_setup`."""

from __future__ import annotations

from typing import Any

from harness.scenario.raw_config import KERNEL_OPTIONS, merged, phase_config
from harness.scenario.schema import RawConfig, Scenario, Transformer
from harness.scenario.settings import setting
from harness.workload.models import TRANSFORMER_TP

_BUCKETS = 3  # DeepSpeed's default sizes would put all of a small model in one bucket, and keep all of it gathered
_LARGEST_PERSISTENT = 20
_INITIAL_SCALE_POWER = 10  # low enough that the first steps are not spent on finding the scale


def engine_config(scenario: Scenario, index: int, elements: int, optimizer: RawConfig | None) -> RawConfig:
    phase = scenario.phases[index]
    bucket = max(64, elements // _BUCKETS // 2 * 2)
    zero: dict[str, Any] = {"stage": phase.zero, "reduce_bucket_size": bucket, "allgather_bucket_size": 2 * elements}
    if phase.zero == 3:
        zero |= {"stage3_prefetch_bucket_size": bucket, "stage3_param_persistence_threshold": _LARGEST_PERSISTENT}
        zero |= {"reduce_scatter": False} if scenario.uses_muon else {}
    config: RawConfig = {
        "train_micro_batch_size_per_gpu": scenario.rows // (phase.dp * phase.accumulate),
        "gradient_accumulation_steps": phase.accumulate,
        "gradient_clipping": scenario.clip,  # its default differs between releases
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "checkpoint": {"load_universal": index > 0 and phase.resume == "universal"},
    }
    if scenario.precision == "bf16":
        config["bf16"] = {"enabled": True}
    if scenario.precision == "fp16":
        config["fp16"] = {"enabled": True, "initial_scale_power": _INITIAL_SCALE_POWER}
    if phase.tp > 1:
        layers = {"partition_config": TRANSFORMER_TP} if isinstance(scenario.model, Transformer) else {}
        config["tensor_parallel"] = {"autotp_size": phase.tp, **layers}
    if scenario.scheduler and scenario.scheduler.is_deepspeeds:
        config["scheduler"] = {"type": scenario.scheduler.type, "params": scenario.scheduler.options}
    raw = phase_config(scenario, index)
    if optimizer:
        kernels = {
            name: value for name, value in setting(raw, "optimizer.params", {}).items() if name in KERNEL_OPTIONS
        }
        config["optimizer"] = merged(optimizer, {"params": kernels})
    # The rest of these sections agrees with the scenario, which has said it already in the form that fits the route.
    return merged(
        config, {key: value for key, value in raw.items() if key not in ("optimizer", "scheduler", "train_batch_size")}
    )
