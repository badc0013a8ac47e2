"""What goes into the files of a universal checkpoint: one for each state, and the index."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from harness.formats.contents import Checkpoint, Scalar
from harness.formats.files import pickles, tensor_file
from harness.formats.files.stand_ins import Plain
from harness.formats.files.stored import AnyTensor, joined
from harness.formats.stamps import STAMP
from harness.formats.universal.layout import FORMAT, GROUP_MEMBERS, IN_MODEL_FILE, MODULE_FILES, ONE_DIALECT, state_file
from harness.state.names import BUFFER, FROZEN, Key


def write_state(checkpoint: Checkpoint, key: Key, folder: Path) -> None:
    path = f"{folder}/{state_file(key)}"  # as text: a Path takes as long to build as a small file to write
    value = checkpoint.stretches.get(key, checkpoint.entries[key])()
    if not isinstance(value, Scalar):
        parts: list[AnyTensor] = value if isinstance(value, list) else [value.reshape(-1)]
        if key[1] == FROZEN:
            parts = _widened(parts)
        tensor_file.write(path, parts, checkpoint.shapes[key[0]], "param", notes_on(checkpoint, key[0]))
    elif isinstance(value.value, torch.Tensor):
        tensor_file.write(path, [value.value.detach().reshape(1)], (), None)
    else:
        pickles.save(value.value, Path(path))


def notes_on(checkpoint: Checkpoint, name: str) -> tuple[tuple[str, Any], ...]:
    """What tells DeepSpeed's loader to give each EP rank its own experts of AutoEP's tensor."""
    if name not in checkpoint.stacked:
        return ()
    return ("is_expert_param", True), ("ep_num_experts", checkpoint.stacked[name])


def _widened(parts: list[AnyTensor]) -> list[AnyTensor]:
    """In fp32, unless it holds a NaN, as 4-bit weights packed in a bf16 tensor do: narrowing one rewrites its bits."""
    if parts[0].dtype not in (torch.bfloat16, torch.float16):
        return parts
    whole = joined(parts)
    return [whole if whole.isnan().any() else whole.float()]


def global_content(checkpoint: Checkpoint, one_dialect: bool) -> dict[str, Any]:
    """What DeepSpeed's loaders read, and a list of the folder's files."""
    groups = [options | {"params": [index]} for index, options in enumerate(checkpoint.groups)]
    states: dict[str, list[str]] = {}
    # The other states are listed too, so that a release that knows nothing of them misses their files and stops.
    for name, state in (*checkpoint.entries, *checkpoint.other_states):
        if state != BUFFER:
            states.setdefault(name, []).append(state)
    content: dict[str, Any] = {
        "ds_version": checkpoint.header["ds_version"],
        "param_groups": groups,
        STAMP: {
            "format": FORMAT,
            "global_steps": checkpoint.header["global_steps"],
            "groups": checkpoint.members,
            "states": states,
            "shapes": checkpoint.shapes,
        },
    }
    if one_dialect:
        content[GROUP_MEMBERS] = [list(members) for members in checkpoint.members]
        content[STAMP][ONE_DIALECT] = True
    else:
        content["optimizer_state_dict"] = {"state": _any_count(checkpoint), "param_groups": groups}
    if checkpoint.ep:
        content[STAMP]["ep"] = checkpoint.ep
    if checkpoint.pp:
        content[STAMP] |= {"tied_layers": checkpoint.tied_layers, "group_origins": checkpoint.group_origins}
    if checkpoint.module_files:
        content[STAMP][MODULE_FILES] = [file.name for file in checkpoint.module_files]
    if checkpoint.other_states:
        content[STAMP][IN_MODEL_FILE] = list(checkpoint.other_states)
    if isinstance(checkpoint.loss_scaler, Plain):
        content |= {"loss_scaler": checkpoint.loss_scaler, "dynamic_loss_scale": checkpoint.loss_scaler.dynamic}  # type: ignore[attr-defined]
    return content if checkpoint.clip is None else content | {"clip_grad": checkpoint.clip}


def _any_count(checkpoint: Checkpoint) -> dict[int, dict[str, Any]]:
    """ZeRO-3's loader gives this one to every parameter."""
    found = (read() for key, read in checkpoint.entries.items() if key[1] == "step")
    first = next((step for step in found if isinstance(step, Scalar)), None)
    return {} if first is None else {0: {"step": first.value}}
