"""Tells what a converter wrote, ours or DeepSpeed's, from everything else. Nothing else may be deleted."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.errors import CheckpointError
from harness.formats.expert_names import stacked_names
from harness.formats.files import integrity, pickles
from harness.formats.files.stored import AnyTensor
from harness.formats.folders import is_of_a_part, model_file_name
from harness.formats.stamps import STAMP, is_our_index
from harness.formats.universal.layout import (
    GLOBAL_FILE,
    MODEL_CRCS,
    MODULE_FILES,
    STOCK_STATES,
    folder_name,
    state_file,
)

_STOCK_FRAGMENT = re.compile(rf"tmp/([^/]+)/\d+/(?:{'|'.join(STOCK_STATES)})\.\d{{2,}}")
_STOCK_FRAGMENT_FOLDER = re.compile(r"tmp(?:/([^/]+)(?:/\d+)?)?")
_OUR_TENSOR, _UNNAMED = "state.pt", "archive.pt"  # the names that saved files hold inside
_UNREADABLE = (CheckpointError, LookupError, TypeError, AttributeError)


@dataclass
class Claim:
    """The files that a conversion has listed, and the parameters whose states the stock converter may have written."""

    files: set[str] = field(default_factory=set)
    parameters: set[str] = field(default_factory=set)

    def __or__(self, other: Claim) -> Claim:
        return Claim(self.files | other.files, self.parameters | other.parameters)

    def covers_file(self, name: str) -> bool:
        if name in self.files:
            return True
        if fragment := _STOCK_FRAGMENT.fullmatch(name):
            return fragment[1] in self.parameters
        folder, _, own_name = name.rpartition("/")
        return self._is_a_parameters(folder) and own_name in {f"{state}.pt" for state in STOCK_STATES}

    def covers_folder(self, name: str) -> bool:
        if fragments := _STOCK_FRAGMENT_FOLDER.fullmatch(name):
            return fragments[1] is None or fragments[1] in self.parameters
        return name == "zero" or self._is_a_parameters(name)

    def _is_a_parameters(self, folder: str) -> bool:
        return folder.startswith("zero/") and folder.removeprefix("zero/") in self.parameters


def claim_of(keys: Iterable[tuple[str, str]], model_files: int, module_files: Iterable[str] = ()) -> Claim:
    """What our converter writes for these states."""
    models = (model_file_name(rank, dp_rank) for rank in range(model_files) for dp_rank in (None, 0))
    claim = Claim({GLOBAL_FILE.as_posix(), *models, *module_files})
    for key in keys:
        claim.files.add(state_file(key))
        claim.parameters.add(folder_name(key[0]))
    return claim


def claim_in(folder: Path) -> Claim:
    """What the index and the model file of a converted folder say is there. Nothing, if they cannot be read."""
    try:
        index = pickles.load(folder / GLOBAL_FILE, lazy=True)
        if not isinstance(index["param_groups"], list):
            return Claim()
        header = _first_model_file(folder)
        tp = header.get("mp_world_size", 1)
        if is_our_index(index):
            keys = ((name, state) for name, own in index[STAMP]["states"].items() for state in own)
            return claim_of(keys, tp, filter(is_of_a_part, index[STAMP].get(MODULE_FILES, ())))
        dp_ranks = range(header.get("dp_world_size", 0)) if index.get("zero_stage") == 3 else [None]
        models = {model_file_name(tp_rank, dp_rank) for tp_rank in range(tp) for dp_rank in dp_ranks}
        stages = [header]
        if header and header.get("module") is None:  # each stage of a pipeline has parameters of its own
            stages += [pickles.load(folder / model_file_name(stage, None), lazy=True) for stage in range(1, tp)]
        trained = {name for stage in stages for shapes in stage.get("param_shapes") or () for name in shapes}
        others = {*(header.get("module") or ()), *stacked_names(header)}
        return Claim({GLOBAL_FILE.as_posix(), *models}, trained | others)
    except _UNREADABLE:
        return Claim()


def _first_model_file(folder: Path) -> dict[str, Any]:
    for dp_rank in (None, 0):
        with contextlib.suppress(CheckpointError):
            return pickles.load(folder / model_file_name(0, dp_rank), lazy=True)
    return {}


@dataclass
class Inventory:
    """A folder's entries by their relative names. Each folder comes before what it holds."""

    files: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    strangers: list[str] = field(default_factory=list)


def take_inventory(folder: Path, claim: Claim) -> Inventory:
    """No converter makes a link, so none is followed."""
    inventory, waiting = Inventory(), [""]
    while waiting:
        prefix = waiting.pop()
        with os.scandir(f"{folder}/{prefix}") as entries:
            for entry in entries:
                name = prefix + entry.name
                if entry.is_dir(follow_symlinks=False) and claim.covers_folder(name):
                    inventory.folders.append(name)
                    waiting.append(f"{name}/")
                elif entry.is_file(follow_symlinks=False) and claim.covers_file(name):
                    inventory.files.append(name)
                else:
                    inventory.strangers.append(name)
    if "zero" not in inventory.folders:  # which every conversion makes first: these model files are a trainer's
        inventory.strangers += [name for name in inventory.files if "/" not in name]
        inventory.files = [name for name in inventory.files if "/" in name]
    return inventory


def overwritten(folder: Path, files: Iterable[str]) -> list[str]:
    """Those of the files that have the right name, but were saved by another hand."""
    try:
        index = pickles.load(folder / GLOBAL_FILE, lazy=True)
        stamp = index[STAMP] if is_our_index(index) else None
    except _UNREADABLE:
        stamp = None
    # A power cut leaves a file empty, and then there is nothing to lose.
    written = [name for name in files if (folder / name).stat().st_size]
    return [name for name in written if not _is_a_converters(folder, name, stamp)]


def _is_a_converters(folder: Path, name: str, stamp: dict[str, Any] | None) -> bool:
    """`torch.save` signs a file with its name, or as an archive if it was not told the name."""
    if name.startswith("tmp/"):
        return True
    path, signature = folder / name, integrity.saved_name(folder / name)
    try:
        if "/" not in name:
            return signature is not None and _is_the_copied_model_file(path, stamp)
        if stamp is None:
            return signature in (_OUR_TENSOR, _UNNAMED, path.name)
        if signature == _UNNAMED:  # so we save the index and plain counts
            return name == GLOBAL_FILE.as_posix() or not isinstance(pickles.load(path, lazy=True), dict | AnyTensor)
        return signature == _OUR_TENSOR
    except CheckpointError:  # cut short or damaged, and of no use to anyone
        return True


def _is_the_copied_model_file(path: Path, stamp: dict[str, Any] | None) -> bool:
    if stamp and MODEL_CRCS in stamp and integrity.crc_of(path) in stamp[MODEL_CRCS]:
        return True
    content = pickles.load(path, lazy=True)
    if stamp is None:  # the stock converter takes no ZeRO-0 checkpoint, which is this one file
        return isinstance(content, dict) and content.get("optimizer") is None
    return (
        MODEL_CRCS not in stamp and isinstance(content, dict) and content.get("global_steps") == stamp["global_steps"]
    )
