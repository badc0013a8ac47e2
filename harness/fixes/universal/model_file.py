"""This rank's model file, with the user's objects in it. It is unpickled as DeepSpeed does it, but mapped."""

from __future__ import annotations

import copy
import zipfile
from pathlib import Path
from typing import Any

import torch

from harness.fixes import partitions
from harness.formats.contents import Checkpoint
from harness.formats.model_file import saved_name
from harness.state.names import BUFFER


def unpickled(file: Path) -> Any:
    """Its tensors are mapped, so copy any that is to be kept."""
    return torch.load(file, map_location="cpu", mmap=zipfile.is_zipfile(file), weights_only=False)


def persistent_buffers(engine: Any) -> dict[str, torch.Tensor]:
    """One that two modules share is under its first name."""
    persistent = set(engine._get_buffer_names())
    return {name: buffer for name, buffer in engine.module.named_buffers() if name in persistent}


class ModelFile:
    def __init__(self, engine: Any, checkpoint: Checkpoint) -> None:
        self.engine, self.checkpoint = engine, checkpoint
        files = checkpoint.model_files
        own = files[partitions.tp_rank(engine) * len(files) // engine.mp_world_size]
        self.content = unpickled(own)
        self.module = self.content["module"]
        unread = {"frozen_param_fragments": None} | ({} if checkpoint.zero else {"optimizer": None})
        # A copy, since these outlive the load and a later save to the same tag cuts the file short.
        self._small = copy.deepcopy(self.content | unread | {"module": None})

    def load(self, path: str, map_location: Any = None) -> dict[str, Any]:
        """Stands in for the engine's `checkpoint_engine`, through which each rank would read all the weights."""
        return self._small | {"module": self.module}

    def load_buffers(self) -> None:
        for name, buffer in persistent_buffers(self.engine).items():
            if (name, BUFFER) in self.checkpoint.entries:
                buffer.copy_(self.module[saved_name(name)])

    def load_extra_states(self) -> None:
        for name, module in self.engine.module.named_modules():
            key = saved_name(f"{name}._extra_state".lstrip("."))
            if type(module).set_extra_state is not torch.nn.Module.set_extra_state and key in self.module:
                module.set_extra_state(copy.deepcopy(self.module[key]))
