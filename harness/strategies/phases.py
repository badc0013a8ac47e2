"""Phases, and how each resumes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from hypothesis import strategies as st

from harness.strategies.drawing import Draw, choice, sometimes


def draw_phases(draw: Draw, draw_phase: Callable[[], dict[str, Any]]) -> list[dict[str, Any]]:
    phases = [draw_phase()]
    for _ in range(draw(choice([1, 1, 1, 1, 1, 2]))):
        resume = draw(choice(["universal", "universal", "direct", "direct", "native"]))
        is_same = resume == "native" or draw(sometimes(4))
        phases.append((phases[-1] if is_same else draw_phase()) | {"resume": resume})
    if draw(sometimes(3)):  # a kernel may keep what it has worked out over the earlier steps
        phases[0] = phases[0] | {"steps": draw(st.integers(4, 9))}
    return phases


def with_changes(draw: Draw, phases: list[dict[str, Any]], frontend: str) -> list[dict[str, Any]]:
    """Some resumed phases get another clip, an older save, or only a part of their save."""
    parts: list[dict[str, Any]] = [{"optimizer_states": False}, {"scheduler_states": False}, {"module_only": True}]
    changed = phases[:1]
    for index, phase in enumerate(phases[1:], 1):
        load = draw(choice(parts)) if frontend == "deepspeed" and draw(sometimes(5)) else {}
        if index > 1 and phase["resume"] != "native" and draw(sometimes(2)):
            load = load | {"phase": 0}
        own: dict[str, Any] = {"load": load} if load else {}
        if draw(sometimes(6)):
            own["clip"] = draw(choice([0.0, 0.02, 0.5]))
        changed.append(phase | own)
    return changed


def draw_zero_phase(draw: Draw, tp: int, max_ranks: int, precision: str) -> dict[str, Any]:
    own_tp = draw(choice([tp, 1, tp]))
    zero = draw(choice([2, 3, 1, 0]))
    return phase_at(draw, {"zero": zero, "dp": draw_dp(draw, max_ranks // own_tp), "tp": own_tp}, precision)


def draw_dp(draw: Draw, most: int, multiple_of: int = 1) -> int:
    return draw(choice([dp for dp in (2, 1, 3, 2, 3, 4) if dp <= most and dp % multiple_of == 0]))


def phase_at(draw: Draw, layout: dict[str, int], precision: str, left_alone: Sequence[str] = ()) -> dict[str, Any]:
    """A phase of DeepSpeed's with that layout, and with some of ZeRO's settings but those in `left_alone`."""
    phase: dict[str, Any] = {
        "tp": 1,
        **layout,
        "accumulate": draw(choice([1, 1, 2, 3])),
        "steps": draw(choice([2, 1, 3])),
    }
    settings: dict[str, st.SearchStrategy[Any]] = {}
    if phase["zero"]:
        settings = {"offload_optimizer": st.just({"device": "cpu"}), "reduce_bucket_size": choice([8, 10**6])}
    if phase["zero"] in (1, 2):
        settings |= dict.fromkeys(("round_robin_gradients", "overlap_comm", "parameter_alignment"), st.just(True))
        settings |= dict.fromkeys(("reduce_scatter", "contiguous_gradients"), st.just(False))
    if phase["zero"] == 3:
        settings |= {"stage3_param_persistence_threshold": choice([0, 10**5])}
        settings |= {"save_muon_momentum_buffer_in_memory": st.just(True)}
    zero = {name: draw(values) for name, values in settings.items() if name not in left_alone and draw(sometimes(6))}
    if phase["zero"] == 3 and draw(sometimes(2)):
        zero["sub_group_size"] = draw(choice([1, 10, 40]))
    config: dict[str, Any] = {"zero_optimization": zero} if zero else {}
    if precision != "fp32" and phase["zero"] and draw(sometimes(4)):
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    return phase | ({"deepspeed": config} if config else {})
