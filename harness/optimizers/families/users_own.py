"""An optimizer class that a scenario names as `module:Class`. Nothing is known of its options or its states."""

from __future__ import annotations

from typing import TYPE_CHECKING

from harness.lookup import look_up
from harness.optimizers.family import Family

if TYPE_CHECKING:
    from harness.optimizers.group_step import GroupStep


def _check_update(step: GroupStep) -> None:
    """It may couple its parameters or write to its group, so the group is stepped as a whole."""
    from harness.optimizers.unknown_step import check_group

    check_group(step)


def _in_partitions(step: GroupStep) -> str | None:
    from harness.optimizers.flattening import what_flattening_changes

    return what_flattening_changes(step)


FAMILY = Family(
    types={"module:Class": ""},
    states={},
    check_update=_check_update,
    optimizer_class=look_up,
    first_value=None,
    is_users=True,
    in_partitions=_in_partitions,
)
