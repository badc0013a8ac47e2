"""The layout features that a scenario has, so that a run can say which it reached."""

from __future__ import annotations

import itertools
import math
from dataclasses import fields

from harness.optimizers.families.muon import MUON
from harness.results import Result
from harness.scenario.layout import Layout
from harness.scenario.models import HuggingFace, Moe, Transformer, has_adapters
from harness.scenario.parallelism import has_experts, is_layered, regroups, uses_autoep
from harness.scenario.parameters import assign_groups, declared_parameters
from harness.scenario.raw_config import phase_config
from harness.scenario.schema import Scenario
from harness.scenario.settings import offloads_optimizer, setting

_KINDS_OF_LAYOUT = ("ZeRO-0", "ZeRO-1", "ZeRO-2", "ZeRO-3", "FSDP2", "HSDP", "DDP")
_COMPILED = ("FusedAdam", "DeepSpeedCPUAdam")


def features(scenario: Scenario) -> dict[str, bool]:
    """Every feature that there is, with whether `scenario` has it."""
    model, phases = scenario.model, scenario.phases
    moves = list(itertools.pairwise(phase.layout for phase in phases))
    configs = [phase_config(scenario, index) for index in range(len(phases))]
    kv_heads = (model.kv_heads or model.heads) if isinstance(model, Transformer) else None
    return {
        **{kind: any(phase.layout.kind == kind for phase in phases) for kind in _KINDS_OF_LAYOUT},
        **{precision: scenario.precision == precision for precision in ("fp32", "bf16", "fp16")},
        **{
            f"{axis.name} changes": any(getattr(a, axis.name) != getattr(b, axis.name) for a, b in moves)
            for axis in fields(Layout)
            if axis.name != "sp"  # which is not drawn
        },
        "to DeepSpeed from torch": any(b.is_deepspeeds and not a.is_deepspeeds for a, b in moves),
        "to torch from DeepSpeed": any(a.is_deepspeeds and not b.is_deepspeeds for a, b in moves),
        "DTensor TP": any(phase.tp > 1 and not phase.is_deepspeeds for phase in phases),
        "DeepSpeed's MoE": isinstance(model, Moe),
        "AutoEP": uses_autoep(scenario),
        "Muon with experts": scenario.uses(MUON) and has_experts(scenario),
        "a pipeline": is_layered(scenario),
        "a tied layer in a pipeline": is_layered(scenario) and bool(getattr(model, "tied", None)),
        "Muon in a pipeline": scenario.uses(MUON) and is_layered(scenario),
        **{f"{way} resume": any(phase.resume == way for phase in phases[1:]) for way in ("native", "direct")},
        "no optimizer states loaded": any(not phase.load.optimizer_states for phase in phases),
        "no scheduler loaded": any(not phase.load.scheduler_states for phase in phases),
        "only the model loaded": any(phase.load.module_only for phase in phases),
        "an older save": any(phase.load.phase is not None for phase in phases),
        "a phase's own clip": any(phase.clip is not None for phase in phases),
        "second resume": len(phases) > 2,
        "a save after more than 3 steps": any(phase.steps > 3 for phase in phases[:-1]),
        **{f"{kind} kernels": scenario.kernels == kind for kind in ("native", "portable")},
        "half-precision Newton-Schulz": scenario.uses(MUON) and scenario.kernels == "native",
        "Accelerate": scenario.frontend == "accelerate",
        "Trainer": scenario.frontend == "trainer",
        "several groups": len(scenario.optimizer) > 1,
        "several optimizers": len({group.type for group in scenario.optimizer}) > 1,
        **{name: scenario.uses(name) for name in (MUON, "Lion", "Lamb", "Adafactor")},
        "a Transformers model": isinstance(model, HuggingFace),
        "a task other than causal-lm": isinstance(model, HuggingFace) and model.task != "causal-lm",
        "LoRA": has_adapters(model),
        "Muon under TP": scenario.uses(MUON) and any(phase.tp > 1 for phase in phases),
        "uneven TP shards": any(kv_heads and kv_heads > phase.tp and kv_heads % phase.tp for phase in phases),
        "empty TP shards": any(kv_heads and kv_heads < phase.tp for phase in phases),
        **_shape_features(scenario),
        **{f"{key} parameters": bool(getattr(model, key, None)) for key in ("frozen", "tied", "unused")},
        "buffers": bool(getattr(model, "buffers", None)),
        "sub-groups": any(setting(config, "zero_optimization.sub_group_size") for config in configs),
        "round robin": any(setting(config, "zero_optimization.round_robin_gradients") for config in configs),
        "offload": any(map(offloads_optimizer, configs)),
        "fp32 accumulation": any(setting(config, "data_types.grad_accum_dtype") for config in configs),
        "clipping": scenario.clip > 0,
        "schedule": scenario.scheduler is not None,
        "a schedule of Transformers'": scenario.scheduler is not None and scenario.scheduler.is_imported,
        "overflow": bool(scenario.overflow),
    }


def kernel_features(result: Result) -> dict[str, bool]:
    """Which Adam really ran. Where no config can describe the groups, it is torch's whatever the scenario asks for."""
    chains = [engine["optimizer"].split(" > ") for engine in result.exercised.get("engines", [])]
    compiled = [next((name for name in chain if name in _COMPILED), None) for chain in chains]
    return {name: name in compiled for name in _COMPILED} | {"kernel changes": len(set(compiled)) > 1}


def _shape_features(scenario: Scenario) -> dict[str, bool]:
    parameters = declared_parameters(scenario.model) or []
    size = {parameter.name: math.prod(parameter.shape) for parameter in parameters}
    straddles = on_edge = only_padding = False
    for phase, names in itertools.product(scenario.phases, assign_groups(scenario, parameters) if parameters else []):
        if phase.zero in (1, 2) and phase.dp > 1 and not (phase.tp > 1 or regroups(scenario)):
            ends = list(itertools.accumulate(size[name] for name in names))
            partition = -(-ends[-1] // (2 * phase.dp)) * 2
            edges = range(partition, ends[-1], partition)
            straddles |= any(edge not in ends for edge in edges)
            on_edge |= any(edge in ends for edge in edges)
            only_padding |= len(edges) + 1 < phase.dp
    return {
        "a parameter across a partition's edge": straddles,
        "a parameter that ends on an edge": on_edge,
        "a partition of nothing but padding": only_padding,
        "a parameter smaller than the rank count": any(0 < n < p.dp for n in size.values() for p in scenario.phases),
        "empty parameters": 0 in size.values(),
    }
