"""The public functions. Each imports what it needs when it is called, so that `import harness` stays light."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.errors import InputError, StateMismatch

if TYPE_CHECKING:
    import torch

    from harness.formats.mapping import CheckpointStates
    from harness.results import Comparison, Report
    from harness.runner.suite import Source
    from harness.state.snapshot import Snapshot

_DIFFERENCES_SHOWN = 20


def run(
    *scenarios: Source | list[Source] | tuple[Source, ...],
    fixes: str | Iterable[str] | None = None,
    jobs: int = 1,
    device: str = "auto",
    strict: bool = False,
) -> Report:
    """Runs scenario files, folders of them, or mappings with a file's keys; with none, the smoke set.

    A scenario that fails raises nothing: look at the report's `passed`. `fixes` replaces each scenario's own. `device`
    is "auto", "cpu" or "cuda". Where there are fewer GPUs than ranks, "cuda" shares them, "auto" skips the case, and
    `strict` makes it an error.
    """
    from harness.runner.session import Session
    from harness.runner.suite import gather_cases, run_cases

    if jobs < 1:
        raise InputError(f"jobs must be at least 1, not {jobs}")
    sources = [source for given in scenarios for source in (given if isinstance(given, list | tuple) else [given])]
    cases = gather_cases(sources, fixes) if sources or not scenarios else []
    with Session(device=device, strict=strict) as session:
        report = run_cases(cases, session, jobs)
    if report.interrupted:
        raise KeyboardInterrupt
    return report


def verify(
    command: str | Sequence[str | os.PathLike[str]],
    *,
    resume: str | Sequence[str | os.PathLike[str]] | None = None,
    at: int = 1,
    steps: int = 3,
    fixes: str | Iterable[str] = "none",
    give_up: int = 1000,
    timeout: float = 600.0,
    work: str | os.PathLike[str] | None = None,
) -> Report:
    """Says whether a training script resumes correctly. The arguments are those of `roundtrip verify`.

    A command is a list of words, or one string that is split as a shell would. A bad resume raises nothing: look at
    the report's `passed`, and at its one result.
    """
    from harness.commands.verify import verification
    from harness.commands.verify.request import Request, words_of
    from harness.scenario.schema import requested_fixes

    resume_words, folder = None if resume is None else words_of(resume), None if work is None else Path(work)
    request = Request(words_of(command), resume_words, at, steps, requested_fixes(fixes), give_up, timeout, folder)
    return verification.verify(request)


def convert(
    src: str | os.PathLike[str],
    dst: str | os.PathLike[str],
    *,
    to: str = "universal",
    keys: str | None = None,
    dtype: str | torch.dtype | None = None,
    with_optimizer: bool = False,
    max_shard_size: int | str | None = None,
    for_deepspeed: str | None = None,
    workers: int | None = None,
    strict: bool = True,
) -> Path:
    """Converts a checkpoint of any format to "universal", "dcp" or "safetensors". It warns of what does not cross.

    `latest_universal` beside a universal one then names it. `keys` is for DCP, the next three are for safetensors, and
    `for_deepspeed` is for a universal one, as the flags of `roundtrip convert` are.

    Call it from one process. `strict=False` accepts a model file whose weights or step differ from the shards'.
    """
    from harness.formats import conversion

    return conversion.convert(
        src,
        dst,
        to=to,
        keys=keys,
        dtype=dtype,
        with_optimizer=with_optimizer,
        max_shard_size=max_shard_size,
        for_deepspeed=for_deepspeed,
        workers=workers,
        strict=strict,
    )


def open_checkpoint(path: str | os.PathLike[str], *, strict: bool = True) -> CheckpointStates:
    """A read-only mapping from (parameter, state) to a whole tensor, which is read when it is asked for.

    It takes a checkpoint of any format. The state of a trained weight is "fp32", whatever its type, and that of the
    other tensors of the model "frozen" or "buffer". It also has `format`, `groups`, `scheduler` and `step`.
    """
    from harness.formats.mapping import CheckpointStates

    return CheckpointStates(path, strict)


def diff(a: str | os.PathLike[str], b: str | os.PathLike[str], *, within: float | None = None) -> Comparison:
    """Compares two checkpoints bit for bit, of any formats and layouts. Look at the result's `passed`.

    `within` allows each tensor that relative error, and the result's `largest` is then the worst.
    """
    from harness.formats import comparison

    return comparison.diff(a, b, within=within)


def snapshot(engine: Any, optimizer: Any = None, scheduler: Any = None) -> Snapshot:
    """A copy of a live run's whole state. Call it on every rank, between steps; each gets all of it.

    Give it a DeepSpeed engine, or a plain, DDP or FSDP2 model with its optimizer and scheduler, or with lists of them.
    """
    from harness.engines import snapshots

    return snapshots.take(engine, optimizer, scheduler)


def assert_same_state(expected: Snapshot, actual: Snapshot) -> None:
    """Raises `StateMismatch`, an AssertionError, unless two snapshots are equal bit for bit.

    The choice of kernel may differ, as docs/reference/state.md says. It warns of any value that it cannot read, and
    between DeepSpeed and torch's engines of what only one of them keeps.
    """
    __tracebackhide__ = True
    from harness.engines import snapshots

    comparison = snapshots.compare(expected, actual)
    if comparison.not_compared:
        warnings.warn(f"not compared: {'; '.join(comparison.not_compared)}", stacklevel=2)
    if not comparison.passed:
        lines = [f"  {difference}" for difference in comparison.differences[:_DIFFERENCES_SHOWN]]
        if (more := len(comparison.differences) - _DIFFERENCES_SHOWN) > 0:
            lines.append(f"  ... and {more} more")
        raise StateMismatch(
            "\n".join(["the states differ:", *lines]) if lines else "the snapshots hold nothing to compare"
        )
