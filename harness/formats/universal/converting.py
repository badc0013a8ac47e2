"""ZeRO checkpoint to universal checkpoint."""

from __future__ import annotations

import functools
import math
import shutil
from pathlib import Path
from typing import Any

from harness.errors import CheckpointError
from harness.formats.contents import Checkpoint
from harness.formats.diffing import rank_files
from harness.formats.files import integrity, pickles
from harness.formats.folders import model_file_name
from harness.formats.plan import ConversionPlan, Job, RunJobs, crc_checks
from harness.formats.stamps import STAMP
from harness.formats.universal.destination import UNIVERSAL, link_or_copy
from harness.formats.universal.layout import GLOBAL_FILE, MODEL_CRCS, state_file
from harness.formats.universal.ownership import claim_of
from harness.formats.universal.stock_loader import beyond_stock_loader
from harness.formats.universal.writer import global_content, write_state
from harness.state.names import BUFFER, Key

_WORTH_A_JOB = 16 << 20  # bytes. The states of a smaller parameter are written together.


def plan(checkpoint: Checkpoint, one_dialect: bool) -> ConversionPlan:
    if checkpoint.kind == "universal":
        raise CheckpointError(f"{checkpoint.folder}: this is a universal checkpoint already")
    if checkpoint.immovable:
        raise CheckpointError(checkpoint.immovable)
    keys = (key for key in checkpoint.entries if key[1] != BUFFER)
    claim = claim_of(keys, len(checkpoint.model_files), [file.name for file in checkpoint.module_files])
    write = functools.partial(_write, checkpoint, one_dialect)
    notes = _left_out(checkpoint) + (beyond_stock_loader(checkpoint) if one_dialect else [])
    return ConversionPlan(UNIVERSAL, claim, crc_checks(checkpoint.files), write, notes)


def _left_out(checkpoint: Checkpoint) -> list[str]:
    notes = [
        f"option {name!r} of group {group} is an object that cannot be read safely, and is left out; it will be as "
        "the resuming script sets it"
        for group, name in checkpoint.unread_options
    ]
    notes += [f"{copy} has never had a gradient, and is left out" for copy in checkpoint.idle_copies]
    # With other states, the loader hands the optimizer all that it saved.
    if not checkpoint.other_states and (keys := rank_files.unknown_keys(checkpoint)):
        saved = ", ".join(map(repr, keys))
        notes.append(f"the optimizer saved {saved}, which a universal checkpoint has no place for; it is left out")
    return notes


def _write(checkpoint: Checkpoint, one_dialect: bool, folder: Path, run: RunJobs) -> None:
    (folder / "zero").mkdir()
    # First, because it lists the rest: that is how the next conversion knows what a kill has left.
    pickles.save(_index(checkpoint, one_dialect), folder / GLOBAL_FILE)
    run("writing", _copying_jobs(checkpoint, folder) + state_jobs(checkpoint, folder))
    if not one_dialect:
        add_zero3_names(folder, len(checkpoint.model_files))


def add_zero3_names(folder: Path, model_files: int) -> None:
    """Before DeepSpeed 0.20.4, ZeRO-3 looks for each model file under a name of its own."""
    for tp_rank in range(model_files):
        link_or_copy(folder / model_file_name(tp_rank, None), folder / model_file_name(tp_rank, 0))


def _index(checkpoint: Checkpoint, one_dialect: bool) -> dict[str, Any]:
    """With the CRCs by which the next conversion knows that nobody has saved over a model file."""
    index = global_content(checkpoint, one_dialect)
    index[STAMP][MODEL_CRCS] = [integrity.crc_of(file) for file in checkpoint.model_files + checkpoint.module_files]
    return index


def _copying_jobs(checkpoint: Checkpoint, folder: Path) -> list[Job]:
    """Byte for byte, which keeps the client's state unread."""
    names = {file: model_file_name(tp_rank, None) for tp_rank, file in enumerate(checkpoint.model_files)}
    names |= {file: file.name for file in checkpoint.module_files}
    return [
        (functools.partial(shutil.copyfile, file, folder / name), file.stat().st_size) for file, name in names.items()
    ]


def state_jobs(checkpoint: Checkpoint, folder: Path) -> list[Job]:
    jobs: list[Job] = []
    states: dict[str, list[Key]] = {}
    for key in checkpoint.entries:
        if key[1] != BUFFER:  # DeepSpeed reads buffers from the model file
            states.setdefault(key[0], []).append(key)
    for name, keys in states.items():
        size = 4 * math.prod(checkpoint.shapes[name])
        for batch in [[key] for key in keys] if size > _WORTH_A_JOB else [keys]:
            jobs.append((functools.partial(_write_states, checkpoint, batch, folder), size * len(batch)))
    return jobs


def _write_states(checkpoint: Checkpoint, keys: list[Key], folder: Path) -> None:
    """`keys` are of one parameter."""
    (folder / state_file(keys[0])).parent.mkdir(exist_ok=True)
    for key in keys:
        write_state(checkpoint, key, folder)
