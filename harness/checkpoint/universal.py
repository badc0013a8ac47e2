"""DeepSpeed's universal format: ours, and both dialects of the stock converter. docs/checkpoints.md describes it."""

from __future__ import annotations

import functools
import itertools
from pathlib import Path
from typing import Any

import torch

from harness.checkpoint import pickles, tensor_file
from harness.checkpoint.contents import STAMP, Checkpoint, Scalar
from harness.checkpoint.folders import Listing
from harness.checkpoint.model_file import begin, module_weights, read_model_file
from harness.errors import CheckpointError
from harness.state.snapshot import BUFFER, FROZEN, MASTER, Key

FORMAT = 1
GLOBAL_FILE = Path("zero", "optimizer_state.pt")


def state_file(key: Key) -> str:
    name, state = key
    if not name or "/" in name or name in (".", "..", GLOBAL_FILE.name) or "\0" in name + state:
        raise CheckpointError(f"a parameter is named {name!r}, which cannot name a folder")
    return f"zero/{name}/{MASTER if state == FROZEN else state}.pt"


def write_state(checkpoint: Checkpoint, key: Key, folder: Path) -> None:
    path = f"{folder}/{state_file(key)}"  # as text: a Path takes as long to build as a small file to write
    value = checkpoint.stretches.get(key, checkpoint.entries[key])()
    if not isinstance(value, Scalar):
        parts = value if isinstance(value, list) else [value.reshape(-1)]
        if key[1] == FROZEN and parts[0].is_floating_point() and parts[0].element_size() < 4:
            parts = [part.float() for part in parts]
        tensor_file.write(path, parts, checkpoint.shapes[key[0]], "param")
    elif isinstance(value.value, torch.Tensor):
        tensor_file.write(path, [value.value.detach().reshape(1)], (), None)
    else:
        pickles.save(value.value, Path(path))


def global_content(checkpoint: Checkpoint) -> dict[str, Any]:
    """What DeepSpeed's two loaders read, and a list of the folder's files."""
    groups = [options | {"params": [index]} for index, options in enumerate(checkpoint.groups)]
    states: dict[str, list[str]] = {}
    for name, state in checkpoint.entries:
        if state != BUFFER:
            states.setdefault(name, []).append(state)
    steps = (checkpoint.read(key) for key in checkpoint.entries if key[1] == "step" and key not in checkpoint.stretches)
    first = dict(enumerate({"step": step} for step in itertools.islice(steps, 1)))
    content = {
        "ds_version": checkpoint.header["ds_version"],
        "param_groups": groups,
        "optimizer_state_dict": {"state": first, "param_groups": groups},
        STAMP: {
            "format": FORMAT,
            "global_steps": checkpoint.header["global_steps"],
            "groups": checkpoint.members,
            "states": states,
            "shapes": checkpoint.shapes,
        },
    }
    if isinstance(checkpoint.loss_scaler, pickles.Plain):
        content |= {"loss_scaler": checkpoint.loss_scaler, "dynamic_loss_scale": checkpoint.loss_scaler.dynamic}  # type: ignore[attr-defined]
    return content if checkpoint.clip is None else content | {"clip_grad": checkpoint.clip}


def open_universal(listing: Listing) -> Checkpoint:
    checkpoint = begin(listing, "universal")
    saved = pickles.load(listing.folder / GLOBAL_FILE)
    checkpoint.loss_scaler, checkpoint.clip = saved.get("loss_scaler"), saved.get("clip_grad")
    checkpoint.groups = [{k: v for k, v in group.items() if k != "params"} for group in saved["param_groups"]]
    if STAMP in saved:
        if saved[STAMP]["format"] > FORMAT:
            raise CheckpointError(
                f"{listing.folder / GLOBAL_FILE}: it is of format {saved[STAMP]['format']}, from a later release"
            )
        if saved[STAMP]["global_steps"] != checkpoint.header["global_steps"]:
            raise CheckpointError(
                f"{checkpoint.model_files[0]}: it is from step {checkpoint.header['global_steps']}, and "
                f"{GLOBAL_FILE} from step {saved[STAMP]['global_steps']}"
            )
        checkpoint.members, checkpoint.shapes = saved[STAMP]["groups"], saved[STAMP]["shapes"]
        keys = [(name, state) for name, states in saved[STAMP]["states"].items() for state in states]
    else:
        keys = _stock_keys(checkpoint, saved)
    for key in keys:
        checkpoint.entries[key] = functools.partial(_read, listing.folder / state_file(key), checkpoint.shapes[key[0]])
    states = [listing.folder / state_file(key) for key in keys]
    checkpoint.files = [listing.folder / GLOBAL_FILE, *states, *checkpoint.model_files]
    if missing := next((file for file in checkpoint.files if not file.is_file()), None):
        raise CheckpointError(f"{missing}: the file is missing")
    return checkpoint


def _stock_keys(checkpoint: Checkpoint, saved: dict[str, Any]) -> list[Key]:
    """The stock converter lists nothing, so names come from the model files and states from the folders."""
    group_of = {flat: index for index, group in enumerate(saved["param_groups"]) for flat in group["params"]}
    models = [checkpoint.header, *map(read_model_file, checkpoint.model_files[1:])]
    flat_of = {name: flat for model in models for flat, shapes in enumerate(model["param_shapes"]) for name in shapes}
    checkpoint.members = [
        [n for n, f in flat_of.items() if group_of[f] == index] for index in range(len(checkpoint.groups))
    ]
    local_shapes = {name: shape for shapes in checkpoint.header["param_shapes"] for name, shape in shapes.items()}
    frozen = [
        name for name, weight in module_weights(checkpoint.header).items() if name not in flat_of and weight.numel()
    ]
    keys = [(name, FROZEN) for name in frozen if (checkpoint.folder / state_file((name, FROZEN))).is_file()]
    for name, flat in flat_of.items():
        files = (checkpoint.folder / state_file((name, MASTER))).parent.glob("*.pt")
        keys += [(name, state) for state in dict.fromkeys([MASTER, *sorted(file.stem for file in files)])]
        # From ZeRO-3 it leaves the counts in a copy of rank 0's shard.
        for state, value in saved.get("optimizer_state_dict", {}).get("state", {}).get(flat, {}).items():
            if getattr(value, "ndim", 0) == 0 and value is not None:
                checkpoint.entries[name, state] = functools.partial(Scalar, value)
    for name, state in keys:
        if state == MASTER and checkpoint.tp == 1:
            checkpoint.shapes[name] = tuple(local_shapes[name])  # its files from ZeRO-3 are flat
        elif state in (MASTER, FROZEN):
            checkpoint.shapes[name] = tuple(pickles.load(checkpoint.folder / state_file((name, state)))["param"].shape)
    return keys


def _read(file: Path, shape: tuple[int, ...]) -> torch.Tensor | Scalar:
    content = pickles.load(file)
    tensor = content.get("param") if isinstance(content, dict) else content
    if not isinstance(content, dict) and getattr(content, "ndim", 0) == 0:
        return Scalar(content)
    if not isinstance(tensor, torch.Tensor) or tensor.numel() != torch.Size(shape).numel():
        raise CheckpointError(f"{file}: it does not hold a tensor of the parameter's shape, {list(shape)}")
    return tensor.detach().view(shape) if tensor.ndim == 1 else tensor.detach()
