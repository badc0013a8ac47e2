"""Compares two checkpoints: every file and every key is compared, may differ for a stated reason, or is named."""

from __future__ import annotations

import os
from concurrent.futures import Executor, ThreadPoolExecutor

from harness.errors import CheckpointError
from harness.formats.diffing import copies, other_files, rank_files
from harness.formats.diffing.across_engines import compare_across
from harness.formats.diffing.any_side import AnySide
from harness.formats.diffing.closeness import Diff, check_within
from harness.formats.diffing.side import Side
from harness.formats.diffing.training_state import compare_state
from harness.formats.files.changes import Watch
from harness.formats.files.stored import unreadable
from harness.formats.reading import MALFORMED, default_workers
from harness.formats.stamps import converted_from


def diff(
    first: str | os.PathLike[str], second: str | os.PathLike[str], *, strict: bool = True, within: float | None = None
) -> Diff:
    """Bit for bit, unless `within` gives the relative error that each tensor is allowed."""
    check_within(within)
    watch, pool = Watch(), ThreadPoolExecutor(default_workers())
    try:
        with watch.explaining():
            comparison = _compare_any(AnySide(first, strict, watch), AnySide(second, strict, watch), pool, within)
    except OSError as error:
        raise unreadable(error.filename or os.fspath(first), error) from None
    except MALFORMED as error:
        raise CheckpointError(
            f"{first} or {second}: its files are not laid out as DeepSpeed's are ({type(error).__name__}: {error})"
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)
    watch.check()
    comparison.not_compared = list(dict.fromkeys(comparison.not_compared))
    return comparison


def _compare_any(expected: AnySide, actual: AnySide, pool: Executor, within: float | None) -> Diff:
    origins = {converted_from(side.checkpoint.header) for side in (expected, actual)}
    if expected.deepspeed and actual.deepspeed and len(origins) == 1:
        return _compare(expected.deepspeed, actual.deepspeed, pool, within)
    comparison = Diff()
    comparison.add(compare_across(expected, actual, pool))
    comparison.allow(within)
    return comparison


def _compare(expected: Side, actual: Side, pool: Executor, within: float | None) -> Diff:
    for check in [pool.submit(check) for side in (expected, actual) for check in side.checks()]:
        check.result()
    comparison = Diff()
    comparison.add(compare_state(expected, actual, pool))
    comparison.add(rank_files.compare_own_state(expected, actual))
    comparison.allow(within)
    stock_copies = (copies.stock_copies(expected), copies.stock_copies(actual))
    if comparison.differences:  # these would only repeat each of them
        comparison.not_compared.append("working weights, second copies and layout records: the states differ already")
    else:
        comparison.add(copies.compare_modules(expected, actual))
        comparison.add(copies.check_copies(expected))
        comparison.add(copies.check_copies(actual))
        comparison.differences += [found for by_file in stock_copies for own in by_file.values() for found in own]
        comparison.add(rank_files.compare_records(expected, actual))
    comparison.add(other_files.compare_inside(expected, actual, stock_copies))
    comparison.add(other_files.compare_beside(expected, actual))
    comparison.allow(within)
    return comparison
