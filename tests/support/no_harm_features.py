"""DeepSpeed's features, one case for each that can run on a CPU. docs/reference/fixes.md names those that cannot."""

import functools

import torch
from no_harm_runs import Feature
from plain_training import ADAMW, MUON

BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 8}}
FP32_SUMS = {"data_types": {"grad_accum_dtype": "fp32"}}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
COMPILED = {"optimizer": {"type": "AdamW", "params": {"lr": 0.01}}}
UNCLIPPED_MUON = {"optimizer": MUON, "clip": 0.0}
PARTITIONED = {"stage3_param_persistence_threshold": 0}
_SPLITS = [
    {"patterns": [r"up\.weight"], "partition_type": "column"},
    {"patterns": [r"down\.weight"], "partition_type": "row"},
]
TP = {"tensor_parallel": {"autotp_size": 2, "partition_config": {"use_default_specs": False, "layer_specs": _SPLITS}}}


def own(kind, model, **options):
    return kind(model.parameters(), lr=0.01, **options)


def two_groups(model):
    matrices, others = ([p for p in model.parameters() if (p.ndim == 2) == is_matrix] for is_matrix in (True, False))
    return torch.optim.AdamW([{"params": matrices, "lr": 0.01}, {"params": others, "lr": 0.003, "weight_decay": 0}])


class OwnAdam(torch.optim.AdamW):
    pass


class OwnAdagrad(torch.optim.Adagrad):
    pass


def _precisions():
    for stage in range(4):
        changed_by = "zero0-dummy-step" if stage == 0 else ""
        yield f"zero{stage}-fp32", Feature(stage)
        yield f"zero{stage}-bf16", Feature(stage, BF16, changed_by=changed_by)
        yield f"zero{stage}-fp16", Feature(stage, FP16, changed_by=changed_by)
        yield f"zero{stage}-autocast", Feature(stage, {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}})
    for stage in (1, 2, 3):
        yield f"zero{stage}-fp32-sums", Feature(stage, BF16 | FP32_SUMS)
    for stage in (2, 3):
        halves = {"enabled": True, "bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}
        yield f"zero{stage}-bf16-states", Feature(stage, {"bf16": halves})
        yield f"zero{stage}-static-scale", Feature(stage, {"fp16": {"enabled": True, "loss_scale": 64}})
        growing = {"fp16": FP16["fp16"] | {"loss_scale_window": 2}}
        yield f"zero{stage}-growing-scale", Feature(stage, growing, changed_by="loss-scale-growth")
        overflowing = {"enabled": True, "initial_scale_power": 19, "hysteresis": 1, "consecutive_hysteresis": True}
        yield f"zero{stage}-overflowing", Feature(stage, {"fp16": overflowing})
    yield "zero2-fp16-autocast", Feature(2, {"torch_autocast": {"enabled": True, "dtype": "float16"}})
    yield "zero2-fp16-auto-cast", Feature(2, {"fp16": FP16["fp16"] | {"auto_cast": True}})
    yield "zero2-bf16-overflow-check", Feature(2, {"bf16": {"enabled": True, "check_grad_overflow": True}})
    yield "zero2-bf16-sums-of-fp32", Feature(2, {"data_types": {"grad_accum_dtype": "bf16"}})
    yield "zero1-immediate-update", Feature(1, {"bf16": {"enabled": True, "immediate_grad_update": False}} | FP32_SUMS)


_ZERO_OPTIONS = {
    2: {
        "overlap_comm": True,
        "contiguous_gradients": False,
        "reduce_scatter": False,
        "reduce_bucket_size": 20,
        "allgather_bucket_size": 16,
        "allgather_partitions": False,
        "use_multi_rank_bucket_allreduce": False,
        "round_robin_gradients": True,
        "parameter_alignment": True,
        "ignore_unused_parameters": False,
        "elastic_checkpoint": True,
        "load_from_fp32_weights": False,
    },
    3: {
        "overlap_comm": False,
        "contiguous_gradients": False,
        "reduce_scatter": True,
        "sub_group_size": 30,
        "stage3_prefetch_bucket_size": 0,
        "stage3_max_live_parameters": 50,
        "stage3_max_reuse_distance": 0,
        "stage3_model_persistence_threshold": 10,
        "stage3_use_all_reduce_for_fetch_params": True,
        "stage3_allgather_sequential": True,
        "stage3_gather_16bit_weights_on_model_save": True,
        "memory_efficient_linear": False,
        "enable_sanity_checks": True,
    },
}
_SECTIONS = {
    "communication_data_type": "bf16",
    "prescale_gradients": True,
    "gradient_predivide_factor": 2.0,
    "managed_gradient_accumulation": False,
    "wall_clock_breakdown": True,
    "checkpoint": {"use_node_local_storage": True, "tag_validation": "Fail"},
}


def _options():
    for stage, options in _ZERO_OPTIONS.items():
        for name, value in options.items():
            yield f"zero{stage}-{name}", Feature(stage, BF16, PARTITIONED | {name: value})
    for name, value in _SECTIONS.items():
        stage = 0 if name == "prescale_gradients" else 2  # ZeRO's reduce-scatter refuses it
        yield f"zero{stage}-{name}", Feature(stage, {name: value}, {"reduce_scatter": False})
    yield "zero2-no-norm", Feature(2, {"clip": 0.0}, {"compute_grad_norm": False})
    yield "zero3-hpz", Feature(3, BF16, PARTITIONED | {"zero_hpz_partition_size": 2}, "frozen")


def _offloads():
    for stage in (1, 2, 3):
        yield f"zero{stage}-offload", Feature(stage, BF16, OFFLOAD)
        yield f"zero{stage}-cpu-adam", Feature(stage, BF16 | COMPILED, OFFLOAD)
        yield f"zero{stage}-fused-adam", Feature(stage, BF16 | COMPILED)
    yield "zero0-fused-adam", Feature(0, COMPILED)
    yield "zero0-fused-adam-fp16", Feature(0, FP16 | COMPILED, changed_by="zero0-loss-scale")
    yield "zero2-fused-adam-elastic", Feature(2, COMPILED, {"elastic_checkpoint": True})
    yield (
        "zero2-offload-fp32-sums",
        Feature(2, BF16 | FP32_SUMS, OFFLOAD | {"retain_gpu_grad_partition_until_step": True}),
    )
    half_masters = {"fp16": FP16["fp16"] | {"fp16_master_weights_and_grads": True}}
    yield "zero2-fp16-masters", Feature(2, half_masters | COMPILED, OFFLOAD)
    bf16_masters = {"bf16": {"enabled": True, "bf16_master_weights_and_grads": True}}
    yield "zero3-bf16-masters", Feature(3, bf16_masters | COMPILED, OFFLOAD)
    yield (
        "zero3-offload-param",
        Feature(3, BF16, OFFLOAD | PARTITIONED | {"offload_param": {"device": "cpu"}}, "frozen"),
    )
    partial = {"offload_optimizer": {"device": "cpu", "ratio": 0.5}, "sub_group_size": 30}
    yield "zero3-partial-offload", Feature(3, BF16 | COMPILED, partial)


def _models():
    for stage in (2, 3):
        for model in ("frozen", "tied", "unused", "buffer", "recomputed"):
            yield f"zero{stage}-{model}", Feature(stage, BF16, PARTITIONED, model)
    yield "zero3-zero-init", Feature(3, BF16, PARTITIONED, "zero-init")
    for stage in range(4):
        yield f"zero{stage}-tp", Feature(stage, TP)
    yield "zero0-pipeline", Feature(0, model="pipeline", changed_by="pipeline-clip")
    yield "zero0-pipeline-unclipped", Feature(0, {"clip": 0.0}, model="pipeline")
    yield "zero1-pipeline", Feature(1, model="pipeline")
    yield "zero1-pipeline-fp32-sums", Feature(1, BF16 | FP32_SUMS, model="pipeline")
    yield "zero0-pipeline-fp16", Feature(0, FP16, {}, "pipeline", changed_by="zero0-loss-scale")
    yield "zero0-experts", Feature(0, model="experts")
    yield "zero0-experts-bf16", Feature(0, BF16, model="experts", changed_by="zero0-expert-norm")
    for stage in (1, 2):
        yield f"zero{stage}-experts", Feature(stage, model="experts")


_SCHEDULES = {
    "WarmupLR": {"warmup_max_lr": 0.01, "warmup_num_steps": 4},
    "WarmupDecayLR": {"warmup_max_lr": 0.01, "warmup_num_steps": 2, "total_num_steps": 9},
    "WarmupCosineLR": {"warmup_num_steps": 2, "total_num_steps": 9},
    "OneCycle": {"cycle_min_lr": 0.001, "cycle_max_lr": 0.01, "cycle_first_step_size": 4},
    "LRRangeTest": {"lr_range_test_min_lr": 0.001, "lr_range_test_step_size": 2},
}
_CLIENTS = {
    "sgd": functools.partial(own, torch.optim.SGD, momentum=0.9),
    "rmsprop": functools.partial(own, torch.optim.RMSprop),
    "nadam": functools.partial(own, torch.optim.NAdam),
    "adagrad": functools.partial(own, torch.optim.Adagrad),
    "amsgrad": functools.partial(own, torch.optim.Adam, amsgrad=True),
    "foreach": functools.partial(own, torch.optim.AdamW, foreach=True),
    "fused": functools.partial(own, torch.optim.AdamW, fused=True),
    "adam-subclass": functools.partial(own, OwnAdam),
    "two-groups": two_groups,
}


def _optimizers():
    for name, options in _SCHEDULES.items():
        yield f"zero2-{name}", Feature(2, {"scheduler": {"type": name, "params": options}})
    yield "zero0-StepLR", Feature(0, {"scheduler": {"type": "StepLR", "params": {"step_size": 2}}})  # ZeRO refuses it
    decay = functools.partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.8)
    yield "zero2-own-scheduler", Feature(2, client=two_groups, schedule=decay)
    for stage in (2, 3):
        for name, client in _CLIENTS.items():
            yield f"zero{stage}-{name}", Feature(stage, client=client)
    yield "zero2-adagrad-subclass", Feature(2, client=functools.partial(own, OwnAdagrad), left_by=("adagrad-rebuild",))
    yield (
        "zero2-l2-adam",
        Feature(2, {"optimizer": {"type": "Adam", "params": ADAMW["params"] | {"adam_w_mode": False}}}),
    )
    yield "zero0-muon", Feature(0, {"optimizer": MUON})
    for stage in (1, 2, 3):
        yield f"zero{stage}-muon", Feature(stage, {"optimizer": MUON}, changed_by="muon-clip")
        yield f"zero{stage}-muon-unclipped", Feature(stage, BF16 | UNCLIPPED_MUON)
    for stage in (2, 3):
        yield f"zero{stage}-muon-offload", Feature(stage, UNCLIPPED_MUON, OFFLOAD)
    yield "zero1-muon-fp32-sums", Feature(1, BF16 | FP32_SUMS | {"optimizer": MUON})
    yield "zero2-muon-tp", Feature(2, TP | UNCLIPPED_MUON, changed_by="muon-tp")
    for stage, model in ((1, "pipeline"), (2, "experts")):
        yield f"zero{stage}-muon-{model}", Feature(stage, {"optimizer": MUON}, model=model, changed_by="muon-clip")
        yield f"zero{stage}-muon-{model}-unclipped", Feature(stage, UNCLIPPED_MUON, model=model)
    autocast = {"optimizer": MUON, "torch_autocast": {"enabled": True, "dtype": "float16"}}
    yield "zero2-muon-fp16-autocast", Feature(2, autocast, left_by=("muon-clip",))


FEATURES = dict([*_precisions(), *_options(), *_offloads(), *_models(), *_optimizers()])
