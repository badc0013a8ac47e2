"""Compares two checkpoints, one tensor at a time."""

from __future__ import annotations

import os

from harness.checkpoint import integrity
from harness.checkpoint.reading import open_checkpoint
from harness.results import Comparison
from harness.state.compare import compare_snapshots, compare_values, key_differences
from harness.state.snapshot import Snapshot


def diff(first: str | os.PathLike[str], second: str | os.PathLike[str], *, strict: bool = True) -> Comparison:
    expected, actual = open_checkpoint(first, strict=strict), open_checkpoint(second, strict=strict)
    for file in (*expected.files, *actual.files):
        integrity.verify(file)
    comparison = compare_snapshots(Snapshot(expected.small_values()), Snapshot(actual.small_values()))
    comparison.differences += key_differences(expected.entries, actual.entries)
    for key in expected.entries:
        if key in actual.entries:
            comparison.add(compare_values(key, expected.read(key), actual.read(key)))
    return comparison
