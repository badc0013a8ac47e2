"""A checkpoint that has every state under its parameter's name: DCP's, Accelerate's whole files, or safetensors."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.formats.contents import Checkpoint, Scalar
from harness.formats.dcp.chunks import Place
from harness.formats.dcp.keying import Keying
from harness.formats.dcp.nesting import Items, KeyPath, dotted, nested
from harness.formats.files.lazy import Lazy
from harness.formats.run_state import RunState
from harness.state import names
from harness.state.names import BUFFER, Key


@dataclass
class KeyedCheckpoint(Checkpoint):
    state: RunState = field(default_factory=RunState)
    keying: Keying | None = None  # None for safetensors
    places: dict[KeyPath, Place] = field(default_factory=dict)  # of the client's items that are no tensors

    def step_item(self) -> Items:
        """The count of steps, if that was one of the script's own items."""
        if not self.keying or self.keying.is_accelerates or self.state.step is None:
            return {}
        return {self.keying.step: self.state.step}

    def small_values(self) -> dict[Key, Any]:
        return {key: value for key, value in super().small_values().items() if key[0] != names.LOSS_SCALER}

    def description(self) -> dict[str, Any]:
        trained = (weight.dtype for name, weight in self.state.weights.items() if self.state.roles[name] != BUFFER)
        dtypes = dict.fromkeys(str(dtype).removeprefix("torch.") for dtype in trained)
        grouped = {name for members in self.members for name in members}
        loose = (name for name, state in self.entries if state == names.MASTER and name not in grouped)
        return {
            **dict.fromkeys(("zero", "dp", "tp")),
            "precision": ", ".join(dtypes),
            "keys": self.keying and str(self.keying),
            "weights": [{"name": name, "shape": list(self.shapes[name])} for name in loose],
            "other_items": list(map(dotted, (*self.state.extra_states, *self.state.client))),
        }


def keyed_checkpoint(folder: Path, kind: str, files: list[Path], state: RunState) -> KeyedCheckpoint:
    header: dict[str, Any] = {"lr_scheduler": state.scheduler}
    if state.step is not None:
        header["global_steps"] = state.step
    checkpoint = KeyedCheckpoint(folder, kind, 0, 1, 1, header, [], files, state=state)
    checkpoint.groups, checkpoint.members, checkpoint.immovable = state.groups, state.members, state.obstacle
    weights = {(name, state.roles[name]): weight for name, weight in state.weights.items() if weight.numel()}
    checkpoint.shapes = {name: weight.shape for (name, role), weight in weights.items() if role != BUFFER}
    for key, value in (weights | state.states).items():
        checkpoint.entries[key] = value.read if isinstance(value, Lazy) else functools.partial(Scalar, value)
        if isinstance(value, Lazy) and value.streams and key[1] != BUFFER:
            checkpoint.stretches[key] = value.parts
    checkpoint.other_states = {key: nested(items) for key, items in state.whole_states.items()}
    return checkpoint
