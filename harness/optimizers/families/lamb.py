"""Lamb: Adam's direction, scaled for each parameter by a trust ratio."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from harness.optimizers.family import Family, StateKind

if TYPE_CHECKING:
    from harness.optimizers.group_step import GroupStep


def _plain_class(optimizer_type: str) -> Any:
    from harness.optimizers.plain_classes import Lamb

    return Lamb


def _check_update(step: GroupStep) -> None:
    from harness.optimizers.torch_step import check_each_alone

    check_each_alone(step)


FAMILY = Family(
    types={"Lamb": "lr betas eps weight_decay bias_correction max_coeff min_coeff"},
    states={"step": StateKind.SCALAR, "exp_avg": StateKind.ELEMENTWISE, "exp_avg_sq": StateKind.ELEMENTWISE},
    check_update=_check_update,
    optimizer_class=_plain_class,
    in_partitions=lambda step: "Lamb's trust ratio is a partition's",
)
