"""Opens a model's safetensors files, and the optimizer's if the converter put that beside them."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from harness.errors import CheckpointError
from harness.formats.dcp.nesting import mended_scheduler
from harness.formats.dcp.sorting import sort_items
from harness.formats.files import integrity
from harness.formats.files.changes import Watch
from harness.formats.files.lazy import Lazy
from harness.formats.files.stored import Stored
from harness.formats.keyed import KeyedCheckpoint, keyed_checkpoint
from harness.formats.run_state import RunState
from harness.formats.safetensors.file import read_file
from harness.formats.stamps import STAMP
from harness.state.names import MASTER

MODEL, INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER, OPTIMIZER = "adapter_model.safetensors", "optimizer.safetensors"
_NUMBERED = ("optimizer.pt", "optimizer.bin")  # as Trainer and Accelerate save it without DeepSpeed or FSDP


def is_safetensors(path: Path) -> bool:
    return any((path / name).is_file() for name in (MODEL, INDEX, ADAPTER)) or _is_one_file(path)


def _is_one_file(path: Path) -> bool:
    return path.suffix == ".safetensors" and path.is_file()


def open_safetensors(path: Path, watch: Watch) -> KeyedCheckpoint:
    folder = path.parent if _is_one_file(path) else path
    watch.add(folder / name for name in (MODEL, INDEX, ADAPTER, OPTIMIZER))
    listed = None if _is_one_file(path) else _listed(folder)
    if listed is None:
        files = [path if _is_one_file(path) else next(folder / n for n in (MODEL, ADAPTER) if (folder / n).is_file())]
    else:
        files = [folder / name for name in dict.fromkeys(listed.values())]
    watch.add(files)
    weights, described = _weights(files, listed)
    items: dict[Any, Any] = {("model", name): weight for name, weight in weights.items()}
    saved: dict[str, Any] = {}
    if not _is_one_file(path) and (folder / OPTIMIZER).is_file():
        files.append(folder / OPTIMIZER)
        states, saved = _read(files[-1])
        items |= _optimizer_items(states, saved, files[-1])
    state, _ = sort_items(items)
    state.step, state.scheduler = saved.get("step"), saved.get("scheduler") and mended_scheduler(saved["scheduler"])
    _add_roles(state, described)
    unread = [] if _is_one_file(path) else [folder / name for name in _NUMBERED if (folder / name).is_file()]
    if unread and not state.groups:
        state.obstacle = (
            f"{unread[0]} has its states by number, and which parameter each number means cannot be told. To convert "
            "the weights alone, pass --to safetensors first"
        )
    return keyed_checkpoint(folder, "safetensors", files + ([folder / INDEX] if listed else []), state)


def _listed(folder: Path) -> dict[str, str] | None:
    """Each weight's file, if they are split."""
    if not (folder / INDEX).is_file():
        return None
    if (folder / MODEL).is_file():
        raise CheckpointError(f"{folder}: it holds both {MODEL} and {INDEX}; two runs have saved here")
    with integrity.opened(folder / INDEX) as file:
        listed = json.load(file)["weight_map"]
    if outside := next((name for name in listed.values() if Path(name).name != name), None):
        raise CheckpointError(f"{folder / INDEX}: it names {outside!r}, which is not a file beside it")
    return listed


def _weights(files: list[Path], listed: dict[str, str] | None) -> tuple[dict[str, Lazy], dict[str, Any]]:
    weights: dict[str, Lazy] = {}
    described: dict[str, Any] = {}
    for file in files:
        own, described = _read(file)
        due = own.keys() if listed is None else {name for name, holder in listed.items() if holder == file.name}
        if strays := own.keys() ^ due:
            raise CheckpointError(f"{file}: it and {INDEX} disagree on whether it holds {min(strays)}")
        weights |= own
    live_names = described.get("names", {})
    return {live_names.get(name, name): weight for name, weight in weights.items()}, described


def _read(file: Path) -> tuple[dict[str, Lazy], dict[str, Any]]:
    """With what the converter has noted in the file."""
    tensors, metadata = read_file(file)
    if unknown := next((name for name, tensor in tensors.items() if not isinstance(tensor, Stored)), None):
        raise CheckpointError(f"{file}: {unknown} is of the type {tensors[unknown]['dtype']}, which is not supported")
    return {name: Lazy.of(tensor) for name, tensor in tensors.items()}, json.loads((metadata or {}).get(STAMP, "{}"))


def _optimizer_items(states: dict[str, Lazy], saved: dict[str, Any], file: Path) -> dict[Any, Any]:
    if "param_groups" not in saved:
        raise CheckpointError(f"{file}: the converter did not write it, so its keys are not known")
    items: dict[Any, Any] = {("optimizer", "state", *saved["paths"][key]): tensor for key, tensor in states.items()}
    items |= {("optimizer", "state", *path): value for path, value in saved["values"]}
    for index, group in enumerate(saved["param_groups"]):
        for option, value in group.items():
            is_tuple = isinstance(value, list) and option not in ("params", "param_names")  # which JSON lacks
            items["optimizer", "param_groups", index, option] = tuple(value) if is_tuple else value
    return items


def _add_roles(state: RunState, described: dict[str, Any]) -> None:
    if "roles" in described:
        state.roles = {name: described["roles"].get(name, MASTER) for name in state.weights}
        state.ties, state.knows_roles = described["ties"], described["knows_roles"]
