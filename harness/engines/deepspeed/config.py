"""The DeepSpeed config of one phase. Its optimizer section comes from `optimizer_setup`."""

from __future__ import annotations

from typing import Any

from pydantic import TypeAdapter

from harness.deepspeed_names import CLIP
from harness.engines.deepspeed import muon
from harness.scenario.models import Transformer
from harness.scenario.parallelism import uses_autoep
from harness.scenario.raw_config import KERNEL_OPTIONS, merged, phase_config
from harness.scenario.schema import Scenario
from harness.scenario.settings import setting
from harness.scenario.values import RawConfig
from harness.state.names import LOSS_SCALER, OPTIMIZER, Key
from harness.workload.models import TRANSFORMER_TP

_BUCKETS = 3  # DeepSpeed's default sizes would put all of a small model in one bucket, and keep all of it gathered
_LARGEST_PERSISTENT = 20
_INITIAL_SCALE_POWER = 10  # low enough that the first steps are not spent on finding the scale
_FP16_DEFAULTS = {
    "loss_scale": 0,
    "initial_scale_power": _INITIAL_SCALE_POWER,
    "loss_scale_window": 1000,
    "min_loss_scale": 1,
    "hysteresis": 2,
    "consecutive_hysteresis": False,
}
_AS_NUMBER: TypeAdapter[Any] = TypeAdapter(int | float | bool)
_SCALER_OPTIONS = {
    "scale_window": "loss_scale_window",
    "min_scale": "min_loss_scale",
    "delayed_shift": "hysteresis",
    "consecutive_hysteresis": "consecutive_hysteresis",
}


def engine_config(scenario: Scenario, index: int, elements: int, optimizer: RawConfig | None) -> RawConfig:
    phase = scenario.phases[index]
    bucket = max(64, elements // _BUCKETS // 2 * 2)
    zero: dict[str, Any] = {"stage": phase.zero, "reduce_bucket_size": bucket, "allgather_bucket_size": 2 * elements}
    if phase.zero == 3:
        zero |= {"stage3_prefetch_bucket_size": bucket, "stage3_param_persistence_threshold": _LARGEST_PERSISTENT}
        zero |= {"reduce_scatter": False} if muon.is_used(scenario) else {}
    config: RawConfig = {
        "train_micro_batch_size_per_gpu": scenario.rows // (phase.dp * phase.accumulate),
        "gradient_accumulation_steps": phase.accumulate,
        "gradient_clipping": scenario.clip_in(index),  # its default differs between releases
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
    if uses_autoep(scenario):
        config["expert_parallel"] = {"enabled": True, "autoep_size": phase.ep}
    if scenario.scheduler and scenario.scheduler.is_deepspeeds:
        config["scheduler"] = {"type": scenario.scheduler.type, "params": scenario.scheduler.options}
    raw = phase_config(scenario, index)
    if optimizer:
        kernels = {
            name: value for name, value in setting(raw, "optimizer.params", {}).items() if name in KERNEL_OPTIONS
        }
        config["optimizer"] = merged(optimizer, {"params": kernels})
    # The rest of these sections agrees with the scenario, which has said it already in the form that fits the route.
    said = ("optimizer", "scheduler", "train_batch_size", "gradient_clipping")
    return merged(config, {key: value for key, value in raw.items() if key not in said})


def repeats_layout(scenario: Scenario, index: int) -> bool:
    """Whether the phase has the layout and the config of the one that it resumes, so that its steps round alike."""

    def rounding(index: int) -> object:
        return scenario.phases[index].layout, scenario.clip_in(index), phase_config(scenario, index)

    return index > 0 and rounding(scenario.source_of(index)) == rounding(index)


def declared_settings(scenario: Scenario, index: int) -> dict[Key, Any]:
    """The settings that the phase's config gives an engine, keyed as in a snapshot."""
    if scenario.precision != "fp16":  # an older release scales the loss in bf16 too, which does no harm
        return {(OPTIMIZER, CLIP): scenario.clip_in(index)}
    fp16 = _fp16_options(scenario, index)
    is_dynamic = not fp16["loss_scale"]
    scaler: dict[str, Any] = {"dynamic": is_dynamic}
    if is_dynamic:
        scaler |= {"scale_factor": 2.0, "dynamic_loss_scale": True, "use_grad_scaling": True}
        scaler |= {name: fp16[option] for name, option in _SCALER_OPTIONS.items()}
    settings = {(OPTIMIZER, CLIP): scenario.clip_in(index), (OPTIMIZER, "dynamic_loss_scale"): is_dynamic}
    return settings | {(LOSS_SCALER, name): value for name, value in scaler.items()}


def changes_scaler(scenario: Scenario, index: int) -> bool:
    """Whether the phase gives the loss scaler other settings than the one that it resumes."""

    def settings(index: int) -> dict[str, Any]:
        return _fp16_options(scenario, index) | {"initial_scale_power": None}  # a load replaces the first scale

    return scenario.precision == "fp16" and index > 0 and settings(scenario.source_of(index)) != settings(index)


def restarts_scaler(scenario: Scenario, index: int) -> bool:
    """Only a dynamic scaler can go on from what a dynamic one has learnt."""
    if not changes_scaler(scenario, index):
        return False
    return any(_fp16_options(scenario, own)["loss_scale"] for own in (scenario.source_of(index), index))


def first_scaler(scenario: Scenario, index: int) -> dict[Key, Any]:
    """What the phase's loss scaler holds when it is new."""
    if scenario.precision != "fp16":
        return {}
    fp16 = _fp16_options(scenario, index)
    scale = fp16["loss_scale"] or 2 ** fp16["initial_scale_power"]
    fields = {"cur_scale": scale, "cur_iter": 0, "last_overflow_iter": -1, "cur_hysteresis": fp16["hysteresis"]}
    return {(LOSS_SCALER, name): value for name, value in fields.items()}


def _fp16_options(scenario: Scenario, index: int) -> dict[str, Any]:
    given = setting(phase_config(scenario, index), "fp16", {})
    # DeepSpeed accepts a number or a truth value in quotes.
    return {name: _AS_NUMBER.validate_python(given.get(name, default)) for name, default in _FP16_DEFAULTS.items()}
