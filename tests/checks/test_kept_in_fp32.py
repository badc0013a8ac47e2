"""A weight may be rounded by a move, and must not differ in any other way."""

import pytest
import torch

from harness.checks.kept_in_fp32 import bring_to_one_type
from harness.state.compare import compare_snapshots
from harness.state.large import LargeTensor
from harness.state.snapshot import Snapshot

MASTER = torch.tensor([0.1, 0.2])


@pytest.mark.parametrize(
    ("saved", "loaded", "agree"),
    [
        (MASTER, MASTER.half(), True),
        (MASTER.half(), MASTER, True),
        (MASTER, (MASTER * 1.002).half(), False),
        (MASTER.half(), MASTER.half().float(), False),  # an fp32 weight must have all of its master's bits
        (MASTER.half(), MASTER.bfloat16(), False),
    ],
)
def test_only_the_rounding_is_allowed(saved, loaded, agree):
    due, held = ({("w", "fp32"): MASTER, ("w", "working"): working} for working in (saved, loaded))
    assert bring_to_one_type(due, held) == []
    assert compare_snapshots(Snapshot(due), Snapshot(held)).passed is agree


def test_a_digest_cannot_be_rounded_and_that_is_said():
    due, held = {("w", "frozen"): LargeTensor.of(MASTER, None)}, {("w", "frozen"): MASTER.half()}
    (said,) = bring_to_one_type(due, held)
    assert said.startswith("w frozen: only one of the two phases keeps it in fp32")
