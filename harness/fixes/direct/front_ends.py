"""Trainer and Accelerate keep a file of random generators for each rank, and load only the rank's own.

A rank that is new would go on from its seed, while the others go on from the save. A script that counts on its ranks
drawing alike, as layer dropout does, would then part. So a new rank takes the file of an old one.
"""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

from harness.fixes.direct.route import SavedRun
from harness.fixes.patching import Wrapper, warn

_LAST_RUN = "_roundtrip_saved_run"
_just_loaded: dict[str, SavedRun] = {}  # by its folder. Accelerate reads the generators without the engine at hand


def note_load(engine: Any, load_dir: Any, run: SavedRun | None) -> None:
    vars(engine)[_LAST_RUN] = run
    _just_loaded.clear()
    if run:
        _just_loaded[str(load_dir)] = run


def _trainers_file(rank: int, ranks: int) -> str:
    return "rng_state.pth" if ranks == 1 else f"rng_state_{rank}.pth"


def load_trainers_generators(upstream: Wrapper, trainer: Any, checkpoint: str | None) -> None:
    run = vars(trainer.model_wrapped).get(_LAST_RUN)
    if run is None or checkpoint is None:
        return upstream(trainer, checkpoint)
    _warn_of_another_batch(trainer, run)
    rank = trainer.args.process_index
    own, saved = _trainers_file(rank, trainer.args.world_size), _trainers_file(rank % run.ranks, run.ranks)
    if own == saved or not Path(checkpoint, saved).is_file():
        return upstream(trainer, checkpoint)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, own).symlink_to(Path(checkpoint, saved).absolute())
        return upstream(trainer, folder)


def _warn_of_another_batch(trainer: Any, run: SavedRun) -> None:
    """Trainer finds its place in the data from the step count and today's batch."""
    if trainer.args.ignore_data_skip or not isinstance(run.micro_batch, int) or not isinstance(run.accumulate, int):
        return
    dp = trainer.model_wrapped.seq_dp_world_size
    saved = run.micro_batch * run.accumulate * run.dp
    live = trainer._train_batch_size * trainer.args.gradient_accumulation_steps * dp
    if dp != run.dp and saved != live:
        warn(
            "direct",
            f"a step had {saved} rows when the run was saved and has {live} now, so Trainer goes on from another "
            "place in the data. To keep the place, change gradient_accumulation_steps or the batch of each device",
        )


def load_accelerates_state(upstream: Wrapper, folder: Any, *arguments: Any, **keywords: Any) -> Any:
    if run := _just_loaded.pop(str(folder), None):
        models, optimizers, schedulers, loaders, rank, *rest = arguments
        arguments = (models, optimizers, schedulers, loaders, rank % run.ranks, *rest)
    return upstream(folder, *arguments, **keywords)
