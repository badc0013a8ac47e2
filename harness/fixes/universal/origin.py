"""Recognises a universal checkpoint that another converter made from a run whose layout the fix does not know."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from harness.errors import CheckpointError
from harness.formats.files import pickles
from harness.formats.model_file import read_model_file
from harness.formats.stamps import is_our_index
from harness.formats.universal.layout import GLOBAL_FILE
from harness.scenario.settings import setting


def unknown_origin(folder: Path) -> str | None:
    models = sorted(folder.glob("*mp_rank_*_model_states.pt"))
    if not models or not (folder / GLOBAL_FILE).is_file():
        return None  # the loader says what is missing
    if is_our_index(index := pickles.load(folder / GLOBAL_FILE, lazy=True)):
        return None
    try:
        header = read_model_file(models[0])
    except CheckpointError as error:  # of a layout that is not understood, or written by a script
        return f"this checkpoint ({error})"
    if header["module"] is None:
        return "this checkpoint (the stock converter has left out a pipeline's layers)"
    if _is_shuffled(header, index):
        cause = "the stock converter has mixed up its weights, as it does under round_robin_gradients"
        return f"this checkpoint ({cause}; unless the layout is the one that saved, load the shards themselves)"
    if setting(header, "ds_config.tensor_parallel.autotp_size", 0) > 1:
        return None
    if header["mp_world_size"] > 1:
        return "a checkpoint of model parallelism other than AutoTP"
    if setting(header, "universal_checkpoint_info.vocabulary_parameter_patterns"):
        return "a checkpoint whose vocabulary's padding was cut off"
    return None


def _is_shuffled(header: dict[str, Any], index: dict[str, Any]) -> bool:
    """DeepSpeed's loader makes the same mistake, which undoes it at the same layout. Neither errs in a padded group."""
    # BF16_Optimizer ignores the setting, and saves no zero_stage.
    is_round_robin = setting(header, "ds_config.zero_optimization.round_robin_gradients")
    is_round_robin = is_round_robin and index.get("zero_stage") in (1, 2)
    is_padded = all(map(any, index.get("param_alignment_paddings") or [[]]))
    return bool(is_round_robin) and header["dp_world_size"] > 1 and not is_padded
