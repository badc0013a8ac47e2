"""Whole scenarios, put together from the other parts."""

from __future__ import annotations

import itertools
from typing import Any

from hypothesis import strategies as st

from harness.scenario.settings import offloads_optimizer
from harness.strategies.drawing import Draw, choice, has_compiler, is_installed, sometimes
from harness.strategies.groups import MATRICES_ONLY, layouts
from harness.strategies.hugging_face import draw_hf_layout
from harness.strategies.phases import draw_phases, draw_zero_phase, with_changes
from harness.strategies.refusals import first_refusal
from harness.strategies.schedules import draw_scheduler

_KERNELS = choice(["portable", "native", "native"])
_FRONTENDS = choice(["deepspeed"] * 12 + ["accelerate", "trainer"])


@st.composite
def zero_scenarios(draw: Draw, precision: str, max_ranks: int) -> dict[str, Any]:
    tp = draw(choice([1] * 10 + [degree for degree in (2, 2, 3) if degree <= max_ranks]))
    phases = draw_phases(draw, lambda: draw_zero_phase(draw, tp, max_ranks, precision))
    is_hf = draw(sometimes(12)) and tp == 1 and is_installed("transformers")
    scenario: dict[str, Any] = draw_hf_layout(draw) if is_hf else draw(layouts(phases[0]["dp"], tp))
    scenario |= {"phases": phases, "precision": precision}
    scenario |= _other_optimizers(draw, scenario)
    # Neither front end splits a plain module under TP.
    if (frontend := draw(_FRONTENDS)) != "deepspeed" and tp == 1 and is_installed("accelerate", "transformers"):
        scenario["frontend"] = frontend
    return completed(draw, scenario)


def completed(draw: Draw, scenario: dict[str, Any], rates_by_group: bool = True) -> dict[str, Any]:
    """`scenario` has a model, groups, phases and a precision. This draws the rest."""
    scenario |= {"clip": draw(choice([0.0, 0.05, 0.05, 1.0])), "seed": draw(st.integers(0, 999))}
    scenario["kernels"] = _kernels(draw, scenario)
    scenario["phases"] = with_changes(draw, scenario["phases"], scenario.get("frontend", "deepspeed"))
    if refusal := first_refusal(scenario):
        scenario["expect"] = refusal
    if draw(sometimes(2)):
        rates = [group["lr"] for group in scenario["optimizer"]]
        scenario["scheduler"] = draw_scheduler(draw, rates if rates_by_group else rates[0])
        if scenario.get("frontend") == "trainer" and "total_num_steps" in scenario["scheduler"]:
            # Trainer does not resume a run that has reached its end.
            scenario["scheduler"] |= {"total_num_steps": max(7, sum(phase["steps"] for phase in scenario["phases"]))}
    if scenario["precision"] == "fp16" and draw(sometimes(2)):
        in_a_row = itertools.takewhile(lambda phase: "phase" not in phase.get("load", {}), scenario["phases"])
        scenario["overflow"] = [draw(st.integers(1, sum(phase["steps"] for phase in in_a_row)))]
        scenario["deepspeed"] = {
            "fp16": {"hysteresis": draw(choice([1, 2])), "loss_scale_window": draw(choice([1000, 1]))}
        }
    return scenario


def _other_optimizers(draw: Draw, scenario: dict[str, Any]) -> dict[str, Any]:
    """Lion, or one that needs whole parameters and so ZeRO-0, in place of all but Muon."""
    kind, phases = draw(choice([None] * 9 + ["lion", "lamb", "adafactor"])), scenario["phases"]
    if kind == "lion":
        if not has_compiler() and any(offloads_optimizer(phase.get("deepspeed", {})) for phase in phases):
            return {}
    elif kind is None or any(phase["tp"] > 1 for phase in phases) or [0] in scenario["model"].get("shapes", []):
        return {}
    else:
        phases = [{key: value for key, value in phase.items() if key != "deepspeed"} | {"zero": 0} for phase in phases]

    def replaced(group: dict[str, Any]) -> dict[str, Any]:
        kept = {key: group[key] for key in ("params", "lr", "weight_decay") if key in group}
        return group if group["type"] in MATRICES_ONLY else kept | {"type": kind}

    return {"optimizer": list(map(replaced, scenario["optimizer"])), "phases": phases}


def _may_be_loaded_by_deepspeed(phase: dict[str, Any], saver: dict[str, Any]) -> bool:
    has_same_places = phase["dp"] == saver["dp"] or phase["zero"] == saver["zero"] == 0
    return phase["resume"] != "universal" and has_same_places


def _kernels(draw: Draw, scenario: dict[str, Any]) -> str:
    """Where DeepSpeed's Adam can run, some phases may ask for torch's in its place."""
    kernels = draw(_KERNELS)
    others = {group["type"] for group in scenario["optimizer"]} - MATRICES_ONLY
    if kernels == "portable" or others not in ({"adam"}, {"adamw"}):
        return kernels
    phases = scenario["phases"]
    wants_torchs = [draw(sometimes(5)) for _ in phases]
    if not has_compiler():
        return "portable"
    has_tied_stages = scenario["model"].get("tied") and any("pp" in phase for phase in phases)
    for index, phase in enumerate(phases):
        if index and _may_be_loaded_by_deepspeed(phase, phases[index - 1]):  # which keeps the saving kernel's groups
            wants_torchs[index] = wants_torchs[index - 1]
        # Whether copies drift apart in a few steps is chance. scenarios/nightly/*-drift.yaml pin that defect.
        has_uneven_shards = phase["tp"] > 1 and scenario["model"]["kv_heads"] % phase["tp"]
        if wants_torchs[index] or has_uneven_shards or has_tied_stages:
            config = phase.get("deepspeed", {}) | {"optimizer": {"params": {"torch_adam": True}}}
            phases[index] = phase | {"deepspeed": config}
    return kernels
