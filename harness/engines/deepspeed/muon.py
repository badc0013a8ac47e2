"""How DeepSpeed is given Muon, and how its Newton-Schulz is watched."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from packaging.version import Version

from harness.engines.deepspeed.older_releases import lacks
from harness.engines.deepspeed.platform import import_deepspeed
from harness.optimizers.families.muon import MUON
from harness.scenario.native_adam import ADAM_OPTIONS, has_native_adam
from harness.scenario.parallelism import has_experts
from harness.scenario.schema import Phase, Scenario
from harness.scenario.values import RawConfig
from harness.state.records import Call
from harness.workload.optimizers import Classes, MixedOptimizer
from harness.workload.tasks import describe_parameters

_FULL_CONFIG = Version("0.19.2")


def is_used(scenario: Scenario) -> bool:
    return scenario.uses(MUON)


def require_support(scenario: Scenario, phase: Phase) -> None:
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    # The option came with Muon at ZeRO-3. Before it, only the route through the config refuses that stage.
    has_zero3 = "save_muon_momentum_buffer_in_memory" in DeepSpeedZeroConfig.model_fields
    if is_used(scenario) and phase.zero == 3 and not (has_zero3 or _has_full_config()):
        raise lacks("Muon at ZeRO-3")


def _has_full_config() -> bool:
    """Whether Muon in a config is known to accept parameter groups, `muon_lr` and `adam_lr`."""
    return Version(Version(import_deepspeed().__version__).base_version) >= _FULL_CONFIG


def config_section(
    scenario: Scenario, model: torch.nn.Module, groups: list[dict[str, Any]], kernel: dict[str, bool]
) -> tuple[RawConfig | None, bool]:
    """The config's optimizer section, if there can be one, and whether it needs no groups beside it."""
    options = [{name: value for name, value in group.items() if name not in ("params", "name")} for group in groups]
    kinds = [group.type == MUON for group in scenario.optimizer]
    wanted = {p for group, is_muon in zip(groups, kinds, strict=True) if is_muon for p in group["params"]}
    if wanted != _matrices_that_deepspeed_picks(model) or not (all(kinds) or has_native_adam(scenario)):
        return None, False
    if has_experts(scenario) and any(options.count(own) > 1 for own in options):
        return None, False  # the engine would join these groups' experts, which harms no step but hides their groups
    is_flat = kinds in ([True], [True, False]) and options[0]["weight_decay"] == options[-1]["weight_decay"]
    rates = {"muon_lr": options[0]["lr"], "adam_lr": options[-1]["lr"]}
    if not _has_full_config() and not (is_flat and rates["muon_lr"] == rates["adam_lr"]):
        return None, False
    params = options[-1] | options[0] | rates if is_flat else {"lr": options[0]["lr"]}
    return {"type": MUON, "params": params | kernel}, is_flat


def _matrices_that_deepspeed_picks(model: torch.nn.Module) -> set[Any]:
    return {
        model.get_parameter(found.name)
        for found in describe_parameters(model)
        if found.trainable
        and len(found.shape) >= 2
        and not any(word in found.name.lower() for word in ("embed", "lm_head"))
    }


def mark(scenario: Scenario, groups: list[dict[str, Any]]) -> None:
    for group, spec in zip(groups, scenario.optimizer, strict=True):
        group["use_muon"] = spec.type == MUON
        for parameter in group["params"]:
            parameter.use_muon = spec.type == MUON


def client_optimizer(scenario: Scenario, groups: list[dict[str, Any]], classes: Classes) -> Any:
    from deepspeed.runtime.zero.muon.muon_optimizer import MuonWithAuxAdam

    if "adam_optimizer" not in inspect.signature(MuonWithAuxAdam).parameters:
        if has_experts(scenario):
            raise lacks("class for Muon that takes groups of experts")
        return MuonWithAuxAdam(_for_built_in_adamw(scenario, groups))
    return MuonWithAuxAdam(groups, adam_optimizer=lambda others: MixedOptimizer(others, scenario, classes))


def _for_built_in_adamw(scenario: Scenario, groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Older releases step every other group with an AdamW of their own, and insist on exactly its options."""
    from deepspeed.runtime.zero.muon import original_muon

    for index, (group, spec) in enumerate(zip(groups, scenario.optimizer, strict=True)):
        is_adamw = spec.type == "AdamW" or (spec.type == "Adam" and not group["weight_decay"])
        if spec.type != MUON and not (is_adamw and set(spec.options) <= ADAM_OPTIONS):
            raise lacks(f"optimizer but plain AdamW beside Muon, and group {index} needs another")
    kept = {"params", "use_muon", "momentum", *ADAM_OPTIONS}
    if hasattr(original_muon, "zeropower_via_gram_newtonschulz"):
        kept.add("ns_method")
    return [{name: value for name, value in group.items() if name in kept} for group in groups]


def watch_newton_schulz(scenario: Scenario, engine: Any, on_call: Callable[[Call], None], in_fp32: bool) -> None:
    """Its precision depends on the processor, so on a CPU it is pinned: to fp32, or to a GPU's halves."""
    if not is_used(scenario):
        return
    from deepspeed.accelerator import get_accelerator
    from deepspeed.runtime.zero.muon import original_muon

    accelerator = get_accelerator() if engine.device.type == "cuda" else _supporting_halves(True)

    def in_full_precision(iterate: Callable[..., torch.Tensor], matrix: torch.Tensor) -> torch.Tensor:
        original_muon.get_accelerator = lambda: _supporting_halves(False)
        return iterate(_held_in_fp32(matrix))

    def in_halves(iterate: Callable[..., torch.Tensor], matrix: torch.Tensor) -> torch.Tensor:
        original_muon.get_accelerator = lambda: accelerator
        return iterate(matrix)

    def watched(upstream: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        def call(matrix: torch.Tensor, *arguments: Any, **keywords: Any) -> torch.Tensor:
            def iterate(given: torch.Tensor) -> torch.Tensor:
                return upstream(given, *arguments, **keywords)

            given = matrix.detach().clone()
            result = in_full_precision(iterate, matrix) if in_fp32 else in_halves(iterate, matrix)
            # Rounding to a half would hide an error of several percent in the iteration itself.
            again = None if in_fp32 else in_full_precision(iterate, given.clone())
            on_call(Call(given, result, again))
            return result

        return call

    for name in ("zeropower_via_newtonschulz5", "zeropower_via_gram_newtonschulz"):
        if hasattr(original_muon, name):
            setattr(original_muon, name, watched(getattr(original_muon, name)))


def _supporting_halves(answer: bool) -> Any:
    """All that Newton-Schulz asks of an accelerator."""
    return SimpleNamespace(is_fp16_supported=lambda: answer, is_bf16_supported=lambda: answer)


def _held_in_fp32(matrix: torch.Tensor) -> torch.Tensor:
    """Old releases do not ask the accelerator for a type: they call `bfloat16()` on what they are given."""
    held: Any = matrix.detach().float()
    held.bfloat16 = held.detach().float
    return held
