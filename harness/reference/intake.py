"""The first half of a step: the routes, the loss, the buffers, and the gradient that reached each group's optimizer."""

from __future__ import annotations

from dataclasses import dataclass, field

from harness.bounds.prediction import Prediction, Statistic, compare_predictions
from harness.optimizers import family_of
from harness.optimizers.group_step import GroupStep, Intake
from harness.reference.gradients import Gradients
from harness.reference.routes import check_routes
from harness.reference.sums import GradientSums, clipped_norm, gradient_scale
from harness.results import Comparison
from harness.state.names import BUFFER, ENGINE, GRADIENT, LOSS, ROUTES, Key, group_name
from harness.state.records import Moment


@dataclass
class CheckedIntake:
    forward: Comparison = field(default_factory=Comparison)
    groups: list[Comparison] = field(default_factory=list)
    sums: Comparison = field(default_factory=Comparison)
    predicted: list[Key] = field(default_factory=list)
    scale_bounds: dict[int, float] = field(default_factory=dict)  # by group: the relative error that would pass

    @property
    def differs(self) -> bool:
        return any(comparison.differences for comparison in (self.forward, *self.groups, self.sums))


def check_intake(gradients: Gradients, after: Moment, steps: list[GroupStep], has_norm: bool) -> CheckedIntake:
    """`steps` is empty for a step that was skipped. `has_norm` says that the engine reports the norm that it clips."""
    checked = _check(gradients, after, steps, has_norm)
    if checked.differs:  # more probes only widen the bounds, so a step that passes needs none
        gradients.measure_more()
        checked = _check(gradients, after, steps, has_norm)
    return checked


def _check(gradients: Gradients, after: Moment, steps: list[GroupStep], has_norm: bool) -> CheckedIntake:
    exact, clip = gradients.exact, gradients.clip
    buffers = {(name, BUFFER): Prediction(own, gradients.buffer_bound(name)) for name, own in exact.buffers.items()}
    checked = CheckedIntake(check_routes(gradients), predicted=[(layer, ROUTES) for layer in gradients.routes])
    checked.forward.add(Prediction(exact.loss, gradients.loss_bound()).compare(LOSS, after.loss))
    checked.forward.add(compare_predictions(buffers, after.state))
    checked.predicted += buffers
    sums = [_check_group(gradients, step, checked) for step in steps]
    if steps and (length := clipped_norm(gradients, sums, clip)):
        checked.sums.add(length.compare((ENGINE, "clipped_norm")))
    if steps and clip and has_norm and after.gradient_norms:  # without clipping the norm decides nothing
        worst = max(after.gradient_norms, key=lambda reported: abs(reported - exact.norm))
        checked.sums.add(Statistic(exact.norm, worst, gradients.raw_norm_bound()).compare((ENGINE, "gradient_norm")))
    return checked


def _check_group(gradients: Gradients, step: GroupStep, checked: CheckedIntake) -> GradientSums:
    comparison, sums = Comparison(), GradientSums()
    for name in step.members:
        read = family_of(step.type).intake or _as_handed_over
        intake = read(step, name, gradients.exact.gradients[name], gradients.bound(name))
        checked.predicted.append(intake.key)
        comparison.add(intake.comparison)
        if intake.gradient is not None:
            sums.add(gradients, name, intake.gradient, intake.error)
    checked.groups.append(comparison)
    if scale := gradient_scale(gradients, sums):
        checked.sums.add(scale.compare((group_name(step.index), "gradient_scale")))
        checked.scale_bounds[step.index] = scale.bound
    return sums


def _as_handed_over(step: GroupStep, name: str, exact: object, bound: float) -> Intake:
    key = (name, GRADIENT)
    return Intake(key, compare_predictions({key: Prediction(exact, bound)}, step.after.gradients), step.gradient(name))
