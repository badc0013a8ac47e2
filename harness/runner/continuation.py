"""The `continue` check: one step of the resumed run beside that step of the run that was never interrupted."""

from __future__ import annotations

from typing import Any

import torch

from harness.reference.prediction import Prediction
from harness.reference.step import LOSS, ReferenceStep
from harness.results import Comparison
from harness.state.compare import compare_snapshots, compare_values, key_differences
from harness.state.records import Moment
from harness.state.snapshot import ENGINE, GRADIENT, Key, Snapshot, is_extra_state, is_parameter

# DeepSpeed counts each sample once for each TP rank, and no step depends on the count.
_SAMPLES = (ENGINE, "global_samples")


def compare_exactly(uninterrupted: Moment, resumed: Moment) -> Comparison:
    def comparable(moment: Moment) -> Snapshot:
        # A skipped step has NaNs in its loss by design, and the reference check reports copies that disagree.
        loss = {LOSS: moment.loss} if moment.loss == moment.loss else {}
        return Snapshot(moment.state.values | loss, moment.state.regions)

    return compare_snapshots(comparable(uninterrupted), comparable(resumed))


def compare_within_rounding(uninterrupted: ReferenceStep, resumed: ReferenceStep) -> Comparison:
    """The two may differ by as much as plain PyTorch's steps from their two states do, plus each one's rounding.

    Rounding that has grown over earlier steps is thereby allowed for exactly, and nothing else is.
    """
    comparison = _compare(uninterrupted, resumed)
    if comparison.differences and any([uninterrupted.measure_more(), resumed.measure_more()]):
        return _compare(uninterrupted, resumed)
    return comparison


def _compare(uninterrupted: ReferenceStep, resumed: ReferenceStep) -> Comparison:
    expected, actual = uninterrupted.observed(), resumed.observed()
    if uninterrupted.skipped != resumed.skipped:
        # The reference allows either: a rank's fp16 gradient can overflow on few rows and not on many.
        expected, actual = {LOSS: expected[LOSS]}, {LOSS: actual[LOSS]}
    comparison = Comparison(differences=key_differences(_state_only(expected), _state_only(actual)))
    for key, value in expected.items():
        if key in actual and key != _SAMPLES and not is_extra_state(key):  # neither has a prediction
            pair = [step.expected.predictions.get(key) for step in (uninterrupted, resumed)]
            bound = _allowance(*pair) if is_parameter(key[0]) or key == LOSS else None
            origin = pair[0].origin if pair[0] else None
            regions = resumed.after.state.regions.get(key)
            comparison.add(compare_values(key, value, actual[key], bound=bound, regions=regions, origin=origin))
    return comparison


def _state_only(values: dict[Key, Any]) -> dict[Key, Any]:
    return {key: value for key, value in values.items() if key[1] != GRADIENT}


def _allowance(first: Prediction | None, second: Prediction | None) -> torch.Tensor | None:
    if first is None or second is None or not all(isinstance(p.value, torch.Tensor | float) for p in (first, second)):
        return None
    one, other = (torch.as_tensor(prediction.value, dtype=torch.float64) for prediction in (first, second))
    if one.shape != other.shape:
        return None
    explained = (one - other).abs().nan_to_num(0.0, 0.0, 0.0)
    return explained + sum(0.0 if prediction.bound is None else prediction.bound for prediction in (first, second))
