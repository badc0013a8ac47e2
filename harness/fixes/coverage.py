"""The classes and features that the fixes know. On anything else a fix leaves upstream's code in place, and warns.

Classes are matched exactly: a subclass inherits the methods that a fix wraps, but may keep its state elsewhere, as
SuperOffload does in a worker process. Each answer is the same on every rank.
"""

from __future__ import annotations

from typing import Any

from harness.fixes.patching import BF16, ENGINE, FUSED, PIPELINE_ENGINE, UNFUSED, ZERO3, ZERO12, Wrapper, warn

MUON_OPTIMIZER = "deepspeed.runtime.zero.muon.muon_optimizer:MuonWithAuxAdam"
_PIPELINE_GRID = "deepspeed.runtime.pipe.topology:PipelineParallelGrid"
_IN_PIPELINE = "_roundtrip_in_pipeline"
_UNKNOWN_LAYOUT = "_roundtrip_unknown_layout"
_warned: set[tuple[str, str]] = set()


def covers(fix: str, unknown: str | None, outcome: str = "DeepSpeed's own code is used") -> bool:
    """Ask only where the fix would otherwise act, so that a run which it does not concern hears nothing."""
    if unknown and (fix, unknown) not in _warned:
        _warned.add((fix, unknown))
        warn(fix, f"it does not cover {unknown}, so {outcome}")
    return not unknown


def unknown_class(instance: Any, *known: str) -> str | None:
    """By name, so that a subclass that has been put in the place of a known class is not taken for it."""
    module, name = type(instance).__module__, type(instance).__qualname__
    return None if f"{module}:{name}" in known else f"the class {module}.{name}"


def unknown_wrapper(optimizer: Any) -> str | None:
    """`optimizer` is DeepSpeed's wrapper around the optimizer that steps."""
    if getattr(optimizer, "zenflow", False):  # at ZeRO-3 it has no class of its own
        return "ZenFlow"
    if getattr(optimizer, "swap_optimizer", False) or getattr(optimizer, "params_in_nvme_and_cpu", False):
        return "NVMe offload"
    return unknown_class(optimizer, ZERO12, ZERO3, BF16, FUSED, UNFUSED)


def unknown_engine(engine: Any) -> str | None:
    """For a fix that does not depend on where the parameters lie."""
    if engine.optimizer is not engine.basic_optimizer and (unknown := unknown_wrapper(engine.optimizer)):
        return unknown
    return unknown_class(engine, ENGINE, PIPELINE_ENGINE)


def has_stages(engine: Any) -> bool:
    return engine.pipeline_parallelism and engine.module.num_stages > 1


def unknown_parallelism(engine: Any) -> str | None:
    """Experts, a pipeline and AutoTP are each known alone."""
    if engine.pipeline_parallelism:
        if engine.has_moe_layers or _any_stage_has_experts():
            return "a pipeline with experts"
        if engine.mpu.get_slice_parallel_world_size() > 1:
            return "a pipeline with TP"
        return unknown_class(engine, PIPELINE_ENGINE) or unknown_class(engine.mpu, _PIPELINE_GRID)
    if engine.has_moe_layers and (engine.mp_world_size > 1 or engine.autotp_size() > 1):
        return "experts with model parallelism"
    if engine.mp_world_size > 1 and engine.autotp_size() <= 1:
        return "model parallelism other than AutoTP"
    return unknown_class(engine, ENGINE)


def _any_stage_has_experts() -> bool:
    """Every rank must take part in making the experts' process groups, so a stage without experts knows of them too."""
    from deepspeed.utils import groups

    return bool(groups._EXPERT_PARALLEL_GROUP)


def unknown_layout(engine: Any) -> str | None:
    """For Muon's fixes. The loader has a question of its own."""
    return unknown_parallelism(engine) or unknown_storage(engine)


def unknown_storage(engine: Any) -> str | None:
    """What, if anything, keeps this engine's state somewhere that `partitions.masters` does not describe."""
    if unknown := unknown_engine(engine):
        return unknown
    if engine.zero_quantized_weights() or engine.zero_quantized_nontrainable_weights():
        return "quantised weights"
    torchao = getattr(getattr(engine._config, "quantization_config", None), "torchao", None)  # from 0.20.4 on
    if torchao is not None and torchao.enabled:  # it may wrap the weights in a subclass
        return "training in TorchAO's formats"
    if getattr(engine, "optimized_linear_lora_enabled", False):  # each rank may hold another part of a frozen weight
        return "OptimizedLinear"
    if engine._config.compile_config.deepcompile:
        return "DeepCompile"
    return None


def note_layout(upstream: Wrapper, engine: Any, *arguments: Any, **keywords: Any) -> None:
    """Wraps `_configure_optimizer`. ZeRO's optimizers do not know their engine, so they are told of its layout."""
    upstream(engine, *arguments, **keywords)
    if engine.zero_optimization():
        vars(engine.optimizer)[_UNKNOWN_LAYOUT] = unknown_layout(engine)
        vars(engine.optimizer)[_IN_PIPELINE] = has_stages(engine)


def is_in_pipeline(optimizer: Any) -> bool:
    return vars(optimizer).get(_IN_PIPELINE, False)


def unknown_around_muon(optimizer: Any) -> str | None:
    """`optimizer` is one of ZeRO's, and has Muon's parameters."""
    if getattr(optimizer, "torch_autocast_gradscaler", None):
        return "torch_autocast in fp16"
    return (
        unknown_wrapper(optimizer)
        or vars(optimizer).get(_UNKNOWN_LAYOUT)
        or unknown_class(optimizer.optimizer, MUON_OPTIMIZER)
    )
