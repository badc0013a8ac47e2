"""Checks the step of a class of which nothing is known.

It may quantise, take signs or decompose matrices, so that rounding changes its result by much, or it may work in fp32
alone. So the first test is the sharpest: the same class, given the same state and gradient, gives the same bits.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from harness.bounds import rounding
from harness.bounds.prediction import Prediction, compare_predictions
from harness.errors import HarnessError
from harness.optimizers.class_run import run_class
from harness.optimizers.group_step import GroupStep
from harness.optimizers.torch_step import TorchStep
from harness.state.names import MASTER, Key


def check_group(step: GroupStep) -> None:
    states = {name: step.state_before(name) for name in step.members}
    gradients = {name: step.gradient(name) for name in step.members}
    run = functools.partial(run_class, step, states, gradients, options=step.options)
    with group_of_one_rank():
        replayed = run(torch.float32)
        predictions = {key: Prediction(value) for key, value in replayed.items()}
        comparison = compare_predictions(predictions, step.after.state, describe=False)
        if comparison.differences:  # another device or a flat partition rounds in its own way
            try:
                has_fp64 = _is_same_step(run(torch.float64), replayed, states)
            except HarnessError:
                has_fp64 = False
            bounded = TorchStep(step, states, gradients, widest=torch.float64 if has_fp64 else torch.float32)
            comparison = bounded.compare(step.after.state)
            step.warning = _blind_spots(step, bounded)
        elif any(not torch.equal(replayed[name, MASTER], states[name][MASTER]) for name in states):
            step.shown.add(True)
    step.report(list(replayed), comparison)
    step.on_done(sum(gradient.numel() for gradient in gradients.values()))


@contextlib.contextmanager
def group_of_one_rank() -> Iterator[None]:
    """For a class that shares its work among the ranks."""
    if torch.distributed.is_initialized():
        yield
        return
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


def _is_same_step(wide: dict[Key, Any], narrow: dict[Key, Any], before: dict[str, dict[str, Any]]) -> bool:
    """In fp64 a class may take another path, or skip the step. The difference would then pass for noise."""
    for name, states in before.items():
        start, after = states[MASTER].double(), narrow[name, MASTER].double()
        storage = rounding.STORAGE_SPACINGS * rounding.peak(rounding.spacing(start, torch.float32))
        if not rounding.peak(wide[name, MASTER] - after) <= rounding.SAME_STEP * rounding.peak(after - start) + storage:
            return False
    return wide.keys() == narrow.keys()


def _blind_spots(step: GroupStep, bounded: TorchStep) -> str | None:
    states = {
        state
        for (_, state), bound in bounded.bounds.items()
        if 0 < rounding.peak(bound.exact) < bound.margin * max(bound.noises)
    }
    if not states:
        return None
    return f"rounding changes {', '.join(sorted(states))} of group {step.index} so much that a wrong value could pass"
