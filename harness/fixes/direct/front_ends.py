"""What Trainer and Accelerate need to go on with another number of ranks.

They keep a file of random generators for each rank. A rank that is new would go on from its seed, while the others go
on from the save, and a script that counts on its ranks drawing alike, as layer dropout does, would then part. So a new
rank takes the file of an old one, unless each rank has a seed of its own.
"""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import torch

from harness.errors import CheckpointError
from harness.fixes.direct.route import SavedRun
from harness.fixes.patching import Wrapper, warn
from harness.fixes.universal.pointers import first_model_file, tag_in
from harness.formats.files import pickles

_LAST_RUN = "_roundtrip_saved_run"
_just_loaded: dict[str, SavedRun] = {}  # by its folder. Accelerate reads the generators without the engine at hand


def note_load(engine: Any, load_dir: Any, run: SavedRun | None) -> None:
    vars(engine)[_LAST_RUN] = run
    _just_loaded.clear()
    if run:
        _just_loaded[str(load_dir)] = run


def train_with_own_batch(upstream: Wrapper, trainer: Any, *arguments: Any, **keywords: Any) -> Any:
    """Transformers 4 gives each device the checkpoint's batch, whatever the script has chosen for its new ranks."""
    checkpoint, args = keywords.get("resume_from_checkpoint"), trainer.args
    is_replaced = keywords.get("batch_size", args.train_batch_size) != args.train_batch_size
    if checkpoint and is_replaced and trainer.is_deepspeed_enabled and not args.auto_find_batch_size:
        saved = first_model_file(Path(checkpoint, tag_in(Path(checkpoint, "latest")) or ""))
        if saved and saved["dp_world_size"] * saved["mp_world_size"] != args.world_size:
            keywords["batch_size"] = args.train_batch_size
    return upstream(trainer, *arguments, **keywords)


def _lender(rank: int, files: list[Path], key: str) -> int:
    """Whose file this rank takes. `files` are those that were saved, by rank, with the CPU's generator under `key`."""
    if rank < len(files):
        return rank
    try:
        seeds = [torch.Generator().set_state(pickles.load(file)[key]).initial_seed() for file in files[:2]]
    except (CheckpointError, LookupError, TypeError, RuntimeError):
        return rank
    other = seeds[1] if len(seeds) > 1 else torch.initial_seed()
    return rank % len(files) if seeds[0] == other else rank


def _trainers_file(rank: int, ranks: int) -> str:
    return "rng_state.pth" if ranks == 1 else f"rng_state_{rank}.pth"


def load_trainers_generators(upstream: Wrapper, trainer: Any, checkpoint: str | None) -> None:
    run = vars(trainer.model_wrapped).get(_LAST_RUN)
    if run is None or checkpoint is None:
        return upstream(trainer, checkpoint)
    _warn_of_another_batch(trainer, run)
    rank = trainer.args.process_index
    files = [Path(checkpoint, _trainers_file(old, run.ranks)) for old in range(run.ranks)]
    own, lender = _trainers_file(rank, trainer.args.world_size), _lender(rank, files, "cpu")
    if lender >= len(files) or files[lender].name == own:
        return upstream(trainer, checkpoint)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, own).symlink_to(files[lender].absolute())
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
        files = [Path(folder, f"random_states_{old}.pkl") for old in range(run.ranks)]
        arguments = (models, optimizers, schedulers, loaders, _lender(rank, files, "torch_manual_seed"), *rest)
    return upstream(folder, *arguments, **keywords)
