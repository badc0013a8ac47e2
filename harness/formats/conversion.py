"""Converts a checkpoint: plans the output, writes it in a hidden folder, and gives that its name."""

from __future__ import annotations

import errno
import functools
import os
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from harness.errors import CheckpointError, HarnessError
from harness.formats.contents import Checkpoint
from harness.formats.dcp import to_universal
from harness.formats.dcp.keying import parse_keying
from harness.formats.files.changes import Watch
from harness.formats.keyed import KeyedCheckpoint
from harness.formats.plan import ConversionPlan, Job
from harness.formats.reading import default_workers, open_checkpoint
from harness.formats.safetensors import exporting as safetensors_exporting
from harness.formats.targets import Target, target_of
from harness.formats.universal import converting
from harness.formats.universal.destination import check_destination, flush, staged

Progress = Callable[[str, int, int], None]  # the stage, the work done in it, and all of its work
_BAD_PATH = (errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.EEXIST, errno.ELOOP, errno.ENAMETOOLONG, errno.ENOTEMPTY)


def convert(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    to: str = "universal",
    keys: str | None = None,
    dtype: object = None,
    with_optimizer: bool = False,
    max_shard_size: int | str | None = None,
    for_deepspeed: str | None = None,
    workers: int | None = None,
    strict: bool = True,
    durable: bool = True,
    progress: Progress | None = None,
) -> Path:
    """`durable` waits for the disk before the output takes its name, so that a power cut cannot leave part of it."""
    target = target_of(to, keys, dtype, with_optimizer, max_shard_size, for_deepspeed)
    output, watch = Path(destination), Watch()
    run = functools.partial(_run_all, workers=workers or default_workers(), progress=progress)
    with watch.explaining():
        checkpoint = open_checkpoint(source, strict=strict, watch=watch)
        try:
            plan = _plan(checkpoint, target)
            watch.add([*checkpoint.files, *plan.other_inputs])
            for held in _inputs(checkpoint):
                check_destination(held, [*checkpoint.files, *plan.other_inputs], output)
            with staged(output, durable, plan.claim, plan.ownership) as folder:
                run("checking", plan.checks)
                plan.write(folder, run)
                watch.check()
                if durable:
                    run("flushing", [(functools.partial(flush, path), 1) for path in (*folder.rglob("*"), folder)])
        except OSError as error:
            fault = CheckpointError if error.errno in _BAD_PATH else HarnessError
            raise fault(f"{output}: cannot be written: {error.strerror or error}. The input is intact") from None
    for note in plan.notes:
        warnings.warn(f"{output}: {note}", RuntimeWarning, stacklevel=2)
    return output


def _plan(checkpoint: Checkpoint, target: Target) -> ConversionPlan:
    if target.format == "dcp":
        from harness.formats.dcp import exporting  # torch.distributed.checkpoint takes a second to import

        return exporting.plan(checkpoint, None if target.keys is None else parse_keying(target.keys))
    if target.format == "safetensors":
        return safetensors_exporting.plan(checkpoint, target)
    if isinstance(checkpoint, KeyedCheckpoint):
        return to_universal.plan(checkpoint, target.one_dialect)
    return converting.plan(checkpoint, target.one_dialect)


def _inputs(checkpoint: Checkpoint) -> list[Path]:
    """What the output must neither hold nor be in. DeepSpeed looks for its folder inside Trainer's or Accelerate's."""
    if isinstance(checkpoint, KeyedCheckpoint) and checkpoint.state.beside:
        return sorted({file if file.parent == checkpoint.folder else file.parent for file in checkpoint.files})
    return checkpoint.files if checkpoint.kind == "safetensors" else [checkpoint.folder]


def _run_all(stage: str, jobs: list[Job], workers: int, progress: Progress | None) -> None:
    done, total = 0, sum(size for _, size in jobs)
    report = progress or (lambda *_: None)
    report(stage, done, total)
    pool = ThreadPoolExecutor(workers)
    try:
        # The largest first, so that no worker is left alone with one at the end.
        sizes = {pool.submit(job): size for job, size in sorted(jobs, key=lambda job: -job[1])}
        for future in as_completed(sizes):
            future.result()
            done += sizes[future]
            report(stage, done, total)
    finally:
        pool.shutdown(cancel_futures=True)
