"""The files that Trainer and Accelerate save beside the model and the optimizer."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

from harness.errors import CheckpointError
from harness.formats.diffing.allowances import FILES
from harness.formats.files import integrity, pickles
from harness.formats.folders import holds_checkpoint

MODEL_FOLDER, OPTIMIZER_FOLDER = "pytorch_model_fsdp_0", "optimizer_0"
MODEL_FILE, OPTIMIZER_FILE = "pytorch_model_fsdp.bin", "optimizer.bin"
TRAINER_STATE = "trainer_state.json"
_SCHEDULERS = ("scheduler.pt", "scheduler.bin")
_SIGNS = (TRAINER_STATE, "random_states_0.pkl", *_SCHEDULERS)
_OF_AN_ENGINE = re.compile(
    r"latest(_universal)?|zero_to_\w+\.py|(pytorch_model_fsdp|optimizer)\.bin|\.roundtrip\.jsonl"
    r"|(pytorch_model|model)(-\d+-of-\d+)?\.(bin|safetensors)(\.index\.json)?"
)
_OF_A_SECOND_MODEL = re.compile(r"pytorch_model_\d+")  # which Accelerate has DeepSpeed save there
_OF_A_MODEL = re.compile(
    r"(\w+_)?config\.json|tokenizer\.(json|model)|(special_tokens_map|added_tokens|vocab)\.json|(vocab|merges)\.txt"
    r"|(spiece|sentencepiece\.bpe)\.model|chat_template\.jinja"
)


def folder_around(tag_folder: Path) -> Path | None:
    """The one in which Trainer or Accelerate had DeepSpeed save. A run's output folder has no generator's state."""
    own = Path(os.path.abspath(tag_folder))  # noqa: PTH100  (not past a link)
    parent = own.parent
    # The files there are of the last save, so an earlier tag must not take them.
    pointers = (parent / name for name in ("latest", "latest_universal"))
    is_latest = any(file.is_file() and file.read_text(errors="replace").strip() == own.name for file in pointers)
    signs = [name for name in _SIGNS if (parent / name).is_file()]
    return parent if is_latest and (set(signs) - {TRAINER_STATE} or any(parent.glob("rng_state*.pth"))) else None


def is_trainers(folder: Path | None) -> bool:
    return folder is not None and (folder / TRAINER_STATE).is_file()


def own_files(folder: Path | None) -> list[Path]:
    """Those that hold no engine's state, and so go with the checkpoint to another engine."""
    entries = sorted(folder.iterdir()) if folder else []
    return [entry for entry in entries if entry.is_file() and not _OF_AN_ENGINE.fullmatch(entry.name)]


def own_folders(folder: Path | None) -> list[Path]:
    """Such as that of a second adapter."""
    entries = sorted(folder.iterdir()) if folder else []
    inside = (entry for entry in entries if entry.is_dir() and entry.name not in (MODEL_FOLDER, OPTIMIZER_FOLDER))
    return [entry for entry in inside if not holds_checkpoint(entry) or _OF_A_SECOND_MODEL.fullmatch(entry.name)]


def model_files(folder: Path | None) -> list[Path]:
    """The config and the tokenizer."""
    return [file for file in own_files(folder) if _OF_A_MODEL.fullmatch(file.name)]


def scheduler_file(folder: Path | None) -> Path | None:
    return next((folder / name for name in _SCHEDULERS if (folder / name).is_file()), None) if folder else None


def saved_scheduler(folder: Path | None) -> dict[str, Any] | None:
    file = scheduler_file(folder)
    if file is None:
        return None
    state = pickles.load(file, verify=True)
    if not isinstance(state, dict):
        raise CheckpointError(f"{file}: this is not a scheduler's state")
    return state


def trainers_step(folder: Path) -> int | None:
    if not is_trainers(folder):
        return None
    with integrity.opened(folder / TRAINER_STATE) as file:
        state = json.load(file)
    step = state.get("global_step") if isinstance(state, dict) else None
    if type(step) is not int:
        raise CheckpointError(f"{folder / TRAINER_STATE}: it has no global_step")
    return step


def entries_beside(folder: Path | None, tag_folder: Path) -> dict[str, Path]:
    """All that is around a checkpoint of DeepSpeed's, but for its pointers and scripts."""
    entries = sorted(folder.iterdir()) if folder else []
    return {own.name: own for own in entries if own.name not in FILES and own.resolve() != tag_folder.resolve()}
