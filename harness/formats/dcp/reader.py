"""Opens a DCP folder, or the folder in which Accelerate or Trainer saved an FSDP run."""

from __future__ import annotations

from pathlib import Path

from harness.errors import CheckpointError
from harness.formats.dcp import front_ends
from harness.formats.dcp.front_ends import MODEL_FILE, MODEL_FOLDER, OPTIMIZER_FILE, OPTIMIZER_FOLDER
from harness.formats.dcp.keying import PRESETS
from harness.formats.dcp.metadata import Folder, looks_like_dcp, read_folder
from harness.formats.dcp.nesting import flatten
from harness.formats.dcp.sorting import sort_items
from harness.formats.files import pickles
from harness.formats.files.changes import Watch
from harness.formats.files.lazy import Lazy
from harness.formats.files.records import VerifiedRecords
from harness.formats.files.stand_ins import with_tensors
from harness.formats.keyed import KeyedCheckpoint, keyed_checkpoint

_SECOND_ONES = ("pytorch_model_fsdp_1", "pytorch_model_fsdp_1.bin", "optimizer_1", "optimizer_1.bin")


def is_dcp(folder: Path) -> bool:
    return looks_like_dcp(folder) or (folder / MODEL_FOLDER).is_dir() or (folder / MODEL_FILE).is_file()


def open_dcp(folder: Path, strict: bool, watch: Watch) -> KeyedCheckpoint:
    if looks_like_dcp(folder):
        contents, keying = read_folder(folder, strict, watch), None
    else:
        contents, name = _read_accelerates(folder, strict, watch)
        keying = PRESETS[name]
    state, found = sort_items(contents.items)
    if keying:
        watch.add(front_ends.own_files(folder))
        state.beside, state.scheduler = folder, front_ends.saved_scheduler(folder)
        state.step = front_ends.trainers_step(folder)
    checkpoint = keyed_checkpoint(folder, "dcp", contents.files, state)
    checkpoint.keying, checkpoint.places, checkpoint.dp = keying or found, contents.places, contents.ranks
    return checkpoint


def _read_accelerates(folder: Path, strict: bool, watch: Watch) -> tuple[Folder, str]:
    if second := next((name for name in _SECOND_ONES if (folder / name).exists()), None):
        raise CheckpointError(
            f"{folder / second}: Accelerate saved several models or optimizers, which is not supported"
        )
    sharded = [name for name in (MODEL_FOLDER, OPTIMIZER_FOLDER) if (folder / name).exists()]
    whole = [name for name in (MODEL_FILE, OPTIMIZER_FILE) if (folder / name).exists()]
    if sharded and whole:
        raise CheckpointError(
            f"{folder}: it holds both {sharded[0]} and {whole[0]}; two runs have saved here, and a load reads the one "
            "that its state_dict_type names. Remove the other"
        )
    contents = Folder()
    for name in sharded or whole:
        part = read_folder(folder / name, strict, watch) if sharded else _read_whole(folder / name, watch)
        root = "model" if name in (MODEL_FOLDER, MODEL_FILE) else "optimizer"
        if stray := next((path for path in part.items if path[0] != root), None):
            raise CheckpointError(f"{folder / name}: it holds {stray[0]!r}, where Accelerate saves only {root!r}")
        contents.items |= part.items
        contents.files += part.files
    return contents, "accelerate" if sharded else "accelerate-full"


def _read_whole(file: Path, watch: Watch) -> Folder:
    watch.add([file])
    content, records = pickles.load(file, lazy=True), VerifiedRecords(file)
    if not isinstance(content, dict):
        raise CheckpointError(f"{file}: this is not a state_dict")
    records.check_small()
    items = flatten({"model" if file.name == MODEL_FILE else "optimizer": content}, lazily=records.lazy)
    return Folder(
        {path: item if isinstance(item, Lazy) else with_tensors(item) for path, item in items.items()}, {}, [file]
    )
