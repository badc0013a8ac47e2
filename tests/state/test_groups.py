"""Groups that are numbered by their members."""

import pytest

from harness.state.groups import numbered_like
from harness.state.snapshot import Snapshot

ONE_GROUP = {("a", "group"): 0, ("b", "group"): 0, ("<group 0>", "lr"): 1.0, ("<group 0>", "initial_lr"): 2.0}


@pytest.mark.parametrize(
    ("options", "apart"),
    [
        ({"lr": 1.0, "initial_lr": 2.0, "moe": True}, []),
        ({"lr": 3.0, "initial_lr": 2.0}, ["lr"]),
        ({"lr": 1.0}, ["initial_lr"]),
        ({}, ["initial_lr", "lr"]),
    ],
)
def test_groups_that_meet_must_have_the_same_options(options, apart):
    second = {("<group 1>", name): value for name, value in options.items()}
    numbered = numbered_like(Snapshot(ONE_GROUP | {("b", "group"): 1} | second), Snapshot(ONE_GROUP))
    assert [found.state for found in numbered.conflicts] == apart
