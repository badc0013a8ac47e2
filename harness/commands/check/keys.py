"""The keys of a DeepSpeed config, by what a check does with each. A test holds them to the installed DeepSpeed."""

from __future__ import annotations

import ast
import importlib.util
from pathlib import Path
from typing import NamedTuple

RELEASE = "0.20.4"  # whose keys these are


class Untried(NamedTuple):
    reason: str
    decides: bool  # what is saved or loaded, so that a run without it proves nothing about a resume with it
    keys: str


SECTIONS = (
    "zero_optimization zero_optimization.offload_optimizer zero_optimization.offload_param optimizer optimizer.params "
    "scheduler scheduler.params fp16 bf16 bfloat16 tensor_parallel checkpoint data_types torch_autocast compile "
    "expert_parallel"
)
# These write to the user's folders and accounts.
MONITORS = "tensorboard wandb comet csv_monitor flops_profiler comms_logger autotuning"
_PASSED_ON = (
    "steps_per_print wall_clock_breakdown memory_breakdown dump_state log_level timers disable_allgather "
    "disable_python_gc dataloader_drop_last prescale_gradients gradient_predivide_factor vocabulary_size "
    "seq_parallel_communication_data_type zero_allow_untested_optimizer zero_force_ds_cpu_optimizer "
    "low_precision"
)
_TAKEN = (
    "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps gradient_clipping "
    "communication_data_type data_parallel_size deterministic_mode"
)
COARSE = "it rounds more coarsely than the reference allows for"
OWN_MODEL = "it needs your own model, data or loop"
UNTRIED = (
    Untried(
        COARSE,
        decides=False,
        keys="quantization hifloat8 zero_optimization.zero_quantized_weights "
        "zero_optimization.zero_quantized_gradients",
    ),
    Untried(
        COARSE,
        decides=True,
        keys="weight_quantization zero_optimization.zero_quantized_nontrainable_weights "
        "bf16.bf16_master_weights_and_grads bf16.bf16_optimizer_states fp16.fp16_master_weights_and_grads",
    ),
    Untried(OWN_MODEL, decides=False, keys="hybrid_engine activation_checkpointing zero_optimization.leaf_module"),
    Untried(OWN_MODEL, decides=True, keys="pipeline use_data_before_expert_parallelism data_efficiency"),
    Untried(
        "the harness does not run this way of stepping",
        decides=True,
        keys="zero_optimization.zenflow zero_optimization.reflow zero_optimization.offload_optimizer.super_offload",
    ),
    Untried("it only tunes the storage of NVMe offload and of a checkpoint writer", decides=False, keys="aio"),
    Untried(
        "it needs your own storage",
        decides=True,
        keys="datastates_ckpt checkpoint.writer checkpoint.use_node_local_storage",
    ),
)
# Whatever these hold, DeepSpeed turns the feature on.
ON_IF_PRESENT = (
    "weight_quantization datastates_ckpt checkpoint.writer zero_optimization.zenflow zero_optimization.reflow"
)
# Each has the values that change nothing, and whether another value decides what is saved or loaded.
UNTRIED_UNLESS: dict[str, tuple[tuple[object, ...], bool]] = {
    "zero_optimization.zero_hpz_partition_size": ((0, 1), True),
    "zero_optimization.offload_optimizer.ratio": ((1,), True),
    "sequence_parallel_size": ((1,), True),
    "managed_gradient_accumulation": ((True,), False),
    "gradient_allreduce_op": (("mean",), False),
}
# The other keys of tensor_parallel say where a weight is cut.
TP_KEYS_THAT_CUT_NOTHING = ("tp_overlap_comm", "keep_module_on_host", "vocab_parallel_ce_backend", "dtype")
# Older releases read these, and newer ones refuse a config that has one.
RETIRED = (
    "amp compression_training curriculum_learning eigenvalue elasticity graph_harvesting nebula progressive_layer_drop "
    "quantize_training sparse_attention sparse_gradients zero_optimization.mics_shard_size "
    "zero_optimization.mics_hierarchical_params_gather zero_optimization.zeropp_loco_param"
)
_LISTS_OF_REJECTED = {"_REMOVED_TOP_LEVEL_CONFIG_KEYS": "", "_REMOVED_ZERO_CONFIG_KEYS": "zero_optimization."}


def top_level_keys() -> list[str]:
    lists = [SECTIONS, MONITORS, _PASSED_ON, _TAKEN, RETIRED, *UNTRIED_UNLESS, *(group.keys for group in UNTRIED)]
    return [key for key in " ".join(lists).split() if "." not in key]


def rejected_keys() -> list[str]:
    """Those that the installed DeepSpeed refuses. They are read off its source, since importing it takes seconds."""
    spec = importlib.util.find_spec("deepspeed")
    if spec is None or spec.origin is None:
        return []
    rejected = []
    for statement in ast.parse((Path(spec.origin).parent / "runtime" / "config.py").read_bytes()).body:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Dict(keys=keys)) if name in _LISTS_OF_REJECTED:
                rejected += [
                    f"{_LISTS_OF_REJECTED[name]}{key.value!s}" for key in keys if isinstance(key, ast.Constant)
                ]
    return rejected
