"""torch's Adafactor, which keeps a matrix's second moment as one number for each row and each column."""

from __future__ import annotations

from typing import TYPE_CHECKING

from harness.optimizers.family import Family, StateKind

if TYPE_CHECKING:
    from harness.optimizers.group_step import GroupStep


def _check_update(step: GroupStep) -> None:
    from harness.optimizers.torch_step import check_each_alone

    check_each_alone(step)


FAMILY = Family(
    types={"Adafactor": "lr foreach maximize beta2_decay eps d weight_decay"},
    states={
        "step": StateKind.SCALAR,
        "row_var": StateKind.FACTORED,
        "col_var": StateKind.FACTORED,
        "variance": StateKind.WHOLE,  # of a vector; the step's length depends on all of it
    },
    check_update=_check_update,
    in_partitions=lambda step: "Adafactor is no longer factored",
)
