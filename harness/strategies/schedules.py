"""Learning-rate schedules."""

from __future__ import annotations

from typing import Any

from hypothesis import strategies as st

from harness.strategies.drawing import Draw, choice, is_installed, sometimes


def draw_scheduler(draw: Draw, rates: list[float] | float) -> dict[str, Any]:
    if is_installed("transformers") and draw(sometimes(4)):
        kind = draw(choice(["linear", "cosine", "polynomial_decay"]))
        steps = {"num_warmup_steps": draw(st.integers(0, 3)), "num_training_steps": 40}
        return {"type": f"transformers:get_{kind}_schedule_with_warmup", **steps}
    warmup = {"warmup_num_steps": draw(st.integers(1, 5)), "warmup_type": draw(choice(["log", "linear"]))}
    peaks = {"warmup_max_lr": draw(choice([rates, "auto", 5e-3])), "warmup_min_lr": draw(choice([0.0, 1e-6]))}
    return draw(
        choice(
            [
                {"type": "ExponentialLR", "gamma": 0.8},
                {"type": "WarmupLR", **warmup, **peaks},
                {"type": "WarmupDecayLR", "total_num_steps": 7, **warmup, **peaks},
                {"type": "WarmupCosineLR", "total_num_steps": 7, **warmup},
                {"type": "CosineAnnealingLR", "T_max": 5},
                {"type": "StepLR", "step_size": 2, "gamma": 0.5},
                {"type": "OneCycle", "cycle_min_lr": 1e-4, "cycle_max_lr": 1e-2, "cycle_first_step_size": 3},
            ]
        )
    )
