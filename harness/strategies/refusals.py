"""The limits of DeepSpeed that a drawn scenario can meet."""

from __future__ import annotations

from typing import Any

from harness.scenario.settings import offloads_optimizer
from harness.strategies.groups import ATTENTION


def first_refusal(scenario: dict[str, Any]) -> dict[str, str] | None:
    """The `expect` for the first of DeepSpeed's limits that a run meets. Each is pinned in scenarios/reshard."""
    model, groups = scenario["model"], scenario["optimizer"]
    has_attention_group = any(set(group["params"]) <= set(ATTENTION) for group in groups)
    for phase in (phase for phase in scenario["phases"] if "zero" in phase):
        has_flat_groups = phase["zero"] or scenario["precision"] != "fp32"
        if has_attention_group and phase["tp"] > model.get("kv_heads", 1) and has_flat_groups:
            return {"error": "has no elements on TP rank", "reason": "a group is empty on some TP rank"}
        if refusal := _refusal_of_muon(scenario, phase):
            return refusal
    return None


def _refusal_of_muon(scenario: dict[str, Any], phase: dict[str, Any]) -> dict[str, str] | None:
    muon = {name for group in scenario["optimizer"] if group["type"] == "muon" for name in group["params"]}
    shapes = scenario["model"].get("shapes", [])
    filters = {f"tensors.{index}.weight" for index, shape in enumerate(shapes) if len(shape) > 2}
    config = phase.get("deepspeed", {})
    widens_bf16 = scenario["precision"] == "bf16" and "data_types" in config
    is_bf16_optimizer = widens_bf16 and phase["zero"] == 1 and not offloads_optimizer(config)
    if is_bf16_optimizer and muon and (phase["tp"] > 1 or muon & filters):
        return {"error": "BF16 Muon currently", "reason": "BF16_Optimizer's Muon takes neither TP nor filters"}
    return None
