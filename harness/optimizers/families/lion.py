"""Lion, which moves each weight by the rate, against the sign of a mix of its momentum and gradient."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from harness.optimizers.family import Family, StateKind

if TYPE_CHECKING:
    from harness.optimizers.group_step import GroupStep

MOMENTUM = "exp_avg"


def _options_class(optimizer_type: str) -> Any:
    from harness.optimizers.plain_classes import LionsOptions

    return LionsOptions


def _check_update(step: GroupStep) -> None:
    for name in step.members:
        _check_parameter(step, name)


def _check_parameter(step: GroupStep, name: str) -> None:
    """Probes would take one flipped sign for noise in every element, so the bounds are worked out."""
    import torch

    from harness.bounds import rounding
    from harness.bounds.prediction import Prediction, compare_predictions
    from harness.state.names import MASTER

    def rounding_of(size: torch.Tensor) -> torch.Tensor:
        return rounding.STORAGE_SPACINGS * rounding.spacing(size, torch.float32)

    before, gradient = step.state_before(name), step.gradient(name).double()
    weight, momentum = before[MASTER].double(), before.get(MOMENTUM, torch.zeros_like(gradient)).double()
    lr, (beta1, beta2), decay = (step.options[option] for option in ("lr", "betas", "weight_decay"))
    mix, noise = momentum.lerp(gradient, 1 - beta1), rounding_of(momentum.abs() + gradient.abs())
    has_sign = mix.abs() > noise
    moved = weight * (1 - lr * decay) - lr * mix.sign() * has_sign
    predictions = {
        (name, MASTER): Prediction(moved, rounding_of(weight.abs() + lr) + (~has_sign).double() * lr, origin=weight),
        (name, MOMENTUM): Prediction(momentum.lerp(gradient, 1 - beta2), noise),
    }
    step.report(list(predictions), compare_predictions(predictions, step.after.state))
    step.note_change(predictions[name, MASTER])
    after = step.after.state.get((name, MASTER))
    if lr and getattr(after, "shape", None) == moved.shape and ((after - moved).abs()[mix == 0] > lr / 2).any():
        step.warning = (
            f"group {step.index}: this Lion moves a weight by the full rate even where its gradient and its "
            "momentum are zero, as in the unused rows of an embedding"
        )
    step.on_done(gradient.numel())


FAMILY = Family(
    types={"Lion": "lr betas weight_decay"},
    states={MOMENTUM: StateKind.ELEMENTWISE},
    check_update=_check_update,
    optimizer_class=_options_class,
    unused=("step", "exp_avg_sq"),
)
