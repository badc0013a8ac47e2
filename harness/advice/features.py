"""The settings that a check cannot try, and those that it passes on without knowing them."""

from __future__ import annotations

import difflib
from collections.abc import Iterator
from typing import Any

from harness.advice.draft import Draft
from harness.scenario.vocabulary import brief, misspelt_config_key

_SECTIONS = (
    "zero_optimization zero_optimization.offload_optimizer zero_optimization.offload_param optimizer optimizer.params "
    "scheduler scheduler.params fp16 bf16 bfloat16 tensor_parallel checkpoint data_types"
)
# These write to the user's folders and accounts.
_MONITORS = "tensorboard wandb comet csv_monitor flops_profiler comms_logger autotuning"
_PASSED_ON = (
    "steps_per_print wall_clock_breakdown memory_breakdown dump_state log_level timers disable_allgather "
    "disable_python_gc dataloader_drop_last prescale_gradients gradient_predivide_factor communication_data_type "
    "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer"
)
_TAKEN = "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps gradient_clipping"
_UNTRIED = {
    "it rounds more coarsely than the reference allows for": (
        "torch_autocast weight_quantization zero_optimization.zero_quantized_weights "
        "zero_optimization.zero_quantized_gradients zero_optimization.zero_quantized_nontrainable_weights "
        "bf16.bf16_master_weights_and_grads bf16.bf16_optimizer_states fp16.fp16_master_weights_and_grads "
        "data_types.param_dtype"
    ),
    "it needs your own model, data or loop": (
        "pipeline expert_parallel hybrid_engine data_efficiency activation_checkpointing compile "
        "zero_optimization.leaf_module"
    ),
    "the harness does not run this way of stepping": (
        "zero_optimization.zenflow zero_optimization.reflow zero_optimization.offload_optimizer.super_offload"
    ),
    "it needs your own storage": "aio datastates checkpoint.writer checkpoint.use_node_local_storage",
}
_UNTRIED_UNLESS = {
    "zero_optimization.zero_hpz_partition_size": (0, 1),
    "zero_optimization.offload_optimizer.ratio": (1,),
    "sequence_parallel_size": (1,),
    "managed_gradient_accumulation": (True,),
    "gradient_allreduce_op": ("mean",),
}


def check_sections(draft: Draft) -> None:
    if isinstance(older := draft.get("zero_optimization"), bool):
        draft.put("zero_optimization", {"stage": int(older)})
    for key in _SECTIONS.split():
        if (section := draft.get(key)) is None:
            draft.take(key)
        elif not isinstance(section, dict):
            raise draft.error(key, f"expected a JSON object, not {brief(section)}")
    if not set(draft.rest) & set(_known_keys()):
        raise draft.error(next(iter(draft.rest))[:80], "this is not a DeepSpeed config: it has none of its settings")


def leave_out_untried(draft: Draft, precision: str) -> None:
    for key in _MONITORS.split():
        if _is_on(draft.take(key)):
            draft.substitute(key, "on", "off", "it writes outside the run, and does not change a step")
    for reason, keys in _UNTRIED.items():
        for key in keys.split():
            if _is_on(draft.take(key)):
                draft.leave_out(key, reason)
    exact = {"communication_data_type": ("fp32", precision), "data_types.grad_accum_dtype": ("fp32", precision)}
    for key, harmless in (_UNTRIED_UNLESS | exact).items():
        if draft.get(key) not in (None, *harmless):
            draft.leave_out(key, f"the run had DeepSpeed's default, not {brief(draft.get(key))}")
    for key, value in draft.take("tensor_parallel", {}).items():
        if _is_on(value):
            draft.leave_out(f"tensor_parallel.{key}", "the small model was split by its own plan")
    for key in ("zero_optimization.offload_optimizer", "zero_optimization.offload_param"):
        draft.take(f"{key}.nvme_path")
        if draft.get(f"{key}.device") == "nvme":
            draft.leave_out(f"{key}.device", "NVMe needs your own storage, so the run offloaded to the CPU")
            draft.put(f"{key}.device", "cpu")
    if draft.take("checkpoint.load_universal"):
        draft.substitute(
            "checkpoint.load_universal", True, "for the move only", "a restart loads DeepSpeed's own format"
        )


def review_rest(draft: Draft) -> None:
    """Call it last."""
    for key in list(_autos(draft.rest)):
        draft.substitute(key, draft.take(key), "DeepSpeed's default", "there is no usual value")
    for key in [key for key, value in draft.rest.items() if value == {} or key.startswith(("_", "#", "//"))]:
        del draft.rest[key]
    for key in list(draft.rest):
        if key not in _known_keys():
            near = "".join(f" Did you mean {name!r}?" for name in difflib.get_close_matches(key[:80], _known_keys(), 1))
            draft.warn(f"{brief(key)} was passed on unread, and DeepSpeed ignores a key that it does not know.{near}")
            if misspelt_config_key(key):
                del draft.rest[key]  # which is all the same to DeepSpeed, and a scenario would refuse it


def _known_keys() -> list[str]:
    keys = " ".join([_SECTIONS, _MONITORS, _PASSED_ON, _TAKEN, *_UNTRIED.values(), *_UNTRIED_UNLESS])
    return [key for key in keys.split() if "." not in key]


def _is_on(value: Any) -> bool:
    if isinstance(value, dict):
        return bool(value["enabled"]) if "enabled" in value else not value or any(value.values())
    return bool(value)


def _autos(section: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _autos(value, f"{prefix}{key}.")
        elif value == "auto":
            yield prefix + key
