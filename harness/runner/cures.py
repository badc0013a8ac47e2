"""Finds, by running the case again, which of the fixes that were off would make it pass."""

from __future__ import annotations

from collections.abc import Callable

from harness.scenario.raw_config import phase_config
from harness.scenario.schema import Scenario
from harness.scenario.settings import setting
from harness.scenario.vocabulary import ADAMS


def relevant_fixes(scenario: Scenario) -> list[str]:
    """The fixes that can decide whether this scenario passes."""

    def is_set(option: str) -> bool:
        configs = (phase_config(scenario, index) for index in range(len(scenario.phases)))
        return any(setting(config, option) for config in configs)

    has_tp = any(phase.tp > 1 for phase in scenario.phases)
    has_zero3_tp = any(phase.tp > 1 and phase.zero == 3 for phase in scenario.phases)
    has_adam = any(group.type in ADAMS for group in scenario.optimizer)
    can_matter = {
        "muon-clip": scenario.uses_muon,
        "muon-tp": scenario.uses_muon and has_tp and scenario.orthogonalize == "whole",
        "warmup-lr": bool(scenario.scheduler and scenario.scheduler.options.get("warmup_max_lr") == "auto"),
        "universal": any(phase.resume == "universal" for phase in scenario.phases[1:]),
        "adagrad-rebuild": any(group.type == "Adagrad" for group in scenario.optimizer),
        "muon-accumulation": scenario.uses_muon and is_set("data_types.grad_accum_dtype"),
        "muon-momentum": scenario.uses_muon and any(phase.zero == 3 for phase in scenario.phases),
        "elastic-checkpoint": is_set("zero_optimization.elastic_checkpoint"),
        "empty-shards": has_zero3_tp,
        "uneven-shards": has_zero3_tp,  # at other stages it only turns a hang into an error
        "fused-adam-steps": has_adam and scenario.kernels != "portable" and any(p.zero == 0 for p in scenario.phases),
        "loss-scale-growth": scenario.precision == "fp16",
        "zero0-dummy-step": scenario.precision != "fp32" and any(phase.zero == 0 for phase in scenario.phases),
        "zero0-loss-scale": scenario.precision == "fp16" and any(phase.zero == 0 for phase in scenario.phases),
        "zero0-scalar-clip": scenario.precision == "fp32" and any(phase.zero == 0 for phase in scenario.phases),
        "zero0-tp-norm": scenario.precision != "fp32" and any(p.tp > 1 and p.zero == 0 for p in scenario.phases),
    }
    return [name for name, matters in can_matter.items() if matters]


def find_cure(scenario: Scenario, passes_with: Callable[[list[str]], bool]) -> list[str]:
    """A set of further fixes with which it passes, and without any one of which it does not. Empty if there is none."""
    cure = [name for name in relevant_fixes(scenario) if name not in scenario.fixes]
    if not cure or not passes_with(scenario.fixes + cure):
        return []
    for name in list(cure):
        rest = [other for other in cure if other != name]
        if rest and passes_with(scenario.fixes + rest):
            cure = rest
    return cure
