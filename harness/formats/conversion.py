"""ZeRO checkpoint to universal checkpoint."""

from __future__ import annotations

import errno
import functools
import math
import os
import shutil
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from harness.errors import CheckpointError, HarnessError
from harness.formats.contents import Checkpoint
from harness.formats.diffing import rank_files
from harness.formats.files import integrity, pickles
from harness.formats.files.changes import Watch
from harness.formats.folders import model_file_name
from harness.formats.reading import default_workers, open_checkpoint
from harness.formats.stamps import STAMP
from harness.formats.universal.destination import check_destination, flush, link_or_copy, staged
from harness.formats.universal.layout import GLOBAL_FILE, MODEL_CRCS, state_file
from harness.formats.universal.ownership import claim_of
from harness.formats.universal.writer import global_content, write_state
from harness.state.names import BUFFER, Key

Progress = Callable[[str, int, int], None]  # the stage, the work done in it, and all of its work
_Job = tuple[Callable[[], object], int]  # with a measure of its work
_WORTH_A_JOB = 16 << 20  # bytes. The states of a smaller parameter are written together.
_BAD_PATH = (errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.EEXIST, errno.ELOOP, errno.ENAMETOOLONG, errno.ENOTEMPTY)


def convert(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    workers: int | None = None,
    strict: bool = True,
    durable: bool = True,
    progress: Progress | None = None,
) -> Path:
    """`durable` waits for the disk before the output takes its name, so that a power cut cannot leave part of it."""
    output, watch = Path(destination), Watch()
    run = functools.partial(_run_all, workers=workers or default_workers(), progress=progress)
    with watch.explaining():
        checkpoint = open_checkpoint(source, strict=strict, watch=watch)
        if checkpoint.kind == "universal":
            raise CheckpointError(f"{checkpoint.folder}: this is a universal checkpoint already")
        if checkpoint.immovable:
            raise CheckpointError(checkpoint.immovable)
        try:
            check_destination(checkpoint.folder, checkpoint.files, output)
            planned = claim_of((key for key in checkpoint.entries if key[1] != BUFFER), checkpoint.tp)
            with staged(output, durable, planned) as folder:
                run("checking", [(functools.partial(integrity.verify, f), f.stat().st_size) for f in checkpoint.files])
                (folder / "zero").mkdir()
                # First, because it lists the rest: that is how the next conversion knows what a kill has left.
                pickles.save(_index(checkpoint), folder / GLOBAL_FILE)
                run("writing", _writing_jobs(checkpoint, folder))
                watch.check()
                if durable:
                    run("flushing", [(functools.partial(flush, path), 1) for path in (*folder.rglob("*"), folder)])
        except OSError as error:
            fault = CheckpointError if error.errno in _BAD_PATH else HarnessError
            raise fault(f"{output}: cannot be written: {error.strerror or error}. The input is intact") from None
    for group, name in checkpoint.unread_options:
        message = f"option {name!r} of group {group} is an object that cannot be read safely, and is left out"
        warnings.warn(f"{output}: {message}; it will be as the resuming script sets it", RuntimeWarning, stacklevel=2)
    # With other states, the loader hands the optimizer all that it saved.
    if not checkpoint.other_states and (keys := rank_files.unknown_keys(checkpoint)):
        message = f"the optimizer saved {', '.join(map(repr, keys))}, which a universal checkpoint has no place for"
        warnings.warn(f"{output}: {message}; it is left out", RuntimeWarning, stacklevel=2)
    return output


def _index(checkpoint: Checkpoint) -> dict[str, Any]:
    """With the CRCs by which the next conversion knows that nobody has saved over a model file."""
    index = global_content(checkpoint)
    index[STAMP][MODEL_CRCS] = [integrity.crc_of(file) for file in checkpoint.model_files]
    return index


def _writing_jobs(checkpoint: Checkpoint, folder: Path) -> list[_Job]:
    jobs: list[_Job] = [
        (functools.partial(_copy_model_file, file, tp_rank, folder), file.stat().st_size)
        for tp_rank, file in enumerate(checkpoint.model_files)
    ]
    states: dict[str, list[Key]] = {}
    for key in checkpoint.entries:
        if key[1] != BUFFER:  # DeepSpeed reads buffers from the model file
            states.setdefault(key[0], []).append(key)
    for name, keys in states.items():
        size = 4 * math.prod(checkpoint.shapes[name])
        for batch in [[key] for key in keys] if size > _WORTH_A_JOB else [keys]:
            jobs.append((functools.partial(_write_states, checkpoint, batch, folder), size * len(batch)))
    return jobs


def _copy_model_file(file: Path, tp_rank: int, folder: Path) -> None:
    """Byte for byte, which keeps the client's state unread. ZeRO-3 looks for it under a second name."""
    first, second = (folder / model_file_name(tp_rank, dp_rank) for dp_rank in (None, 0))
    shutil.copyfile(file, first)
    link_or_copy(first, second)


def _write_states(checkpoint: Checkpoint, keys: list[Key], folder: Path) -> None:
    """`keys` are of one parameter."""
    (folder / state_file(keys[0])).parent.mkdir(exist_ok=True)
    for key in keys:
        write_state(checkpoint, key, folder)


def _run_all(stage: str, jobs: list[_Job], workers: int, progress: Progress | None) -> None:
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
