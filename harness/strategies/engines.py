"""Scenarios in which FSDP2 or DDP takes the place of DeepSpeed, in some phases or in all."""

from __future__ import annotations

from typing import Any

from hypothesis import strategies as st

from harness.strategies.drawing import Draw, choice, sometimes
from harness.strategies.refusals import first_refusal
from harness.strategies.whole import zero_scenarios

_NOT_ON_DTENSORS = {"rprop", "adafactor"}


@st.composite
def engine_scenarios(draw: Draw, precision: str, max_ranks: int) -> dict[str, Any]:
    scenario = {key: value for key, value in draw(zero_scenarios(precision, max_ranks)).items() if key != "expect"}
    phases = list(scenario["phases"])
    chosen = draw(st.integers(0, len(phases) - 1))
    for index, phase in enumerate(phases):
        if index == chosen or draw(sometimes(4)):
            phases[index] = _on_torch(draw, scenario, phase)
    for index, phase in enumerate(phases[1:], 1):
        source = phases[phase.get("load", {}).get("phase", index - 1)]
        if "engine" in phase or "engine" in source:
            may_load_directly = "engine" in phase and "engine" in source and phase["resume"] == "direct"
            phases[index] = phase | {"resume": "direct" if may_load_directly else "universal"}
    scenario["phases"] = phases
    if scenario.get("scheduler", {}).get("warmup_max_lr") == "auto":  # only DeepSpeed's config can say that
        scenario["scheduler"] = scenario["scheduler"] | {"warmup_max_lr": 5e-3}
    if "frontend" in scenario and _meets_a_defect_of_the_front_ends(scenario):
        del scenario["frontend"]
    if refusal := first_refusal(scenario):
        scenario["expect"] = refusal
    return scenario


def _on_torch(draw: Draw, scenario: dict[str, Any], phase: dict[str, Any]) -> dict[str, Any]:
    model, types = scenario["model"], {group["type"] for group in scenario["optimizer"]}
    own = {key: value for key, value in phase.items() if key not in ("zero", "deepspeed")}
    can_shard = not types & _NOT_ON_DTENSORS and [] not in model.get("shapes", [])
    if not can_shard or ("frontend" not in scenario and draw(sometimes(4))):
        return own | {"engine": "ddp", "tp": 1}
    replicas = draw(choice([count for count in range(1, own["dp"] + 1) if own["dp"] % count == 0]))
    cuts_a_head = model.get("kv_heads", 1) % own["tp"] > 0
    return own | {"engine": "fsdp2", "replicas": replicas, "tp": 1 if cuts_a_head else own["tp"]}


def _meets_a_defect_of_the_front_ends(scenario: dict[str, Any]) -> bool:
    """Under FSDP2 they cannot load a parameter without state, save Adagrad, or shard BERT, T5 or ViT.

    The corpus pins each of these.
    """
    groups, model = scenario["optimizer"], scenario["model"]
    is_stateless = any(group["type"] == "sgd" and not group.get("momentum") for group in groups)
    is_adagrad = {group["type"] for group in groups} == {"adagrad"}
    return is_stateless or is_adagrad or bool(model.get("unused")) or model.get("task", "causal-lm") != "causal-lm"
