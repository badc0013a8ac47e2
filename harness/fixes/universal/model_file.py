"""This rank's model file, with the user's objects in it. It is unpickled as DeepSpeed does it, but mapped."""

from __future__ import annotations

import copy
import functools
import zipfile
from pathlib import Path
from typing import Any

import torch

from harness.fixes import partitions
from harness.fixes.universal.placement import Placement
from harness.formats.contents import Checkpoint
from harness.formats.group_lists import regrouped
from harness.formats.model_file import saved_name
from harness.formats.stamps import converted_from
from harness.state.names import BUFFER, FROZEN, MASTER, Key


def unpickled(file: Path) -> Any:
    """Its tensors are mapped, so copy any that is to be kept."""
    return torch.load(file, map_location="cpu", mmap=zipfile.is_zipfile(file), weights_only=False)


def persistent_buffers(engine: Any) -> dict[str, torch.Tensor]:
    """One that two modules share is under its first name."""
    persistent = set(engine._get_buffer_names())
    return {name: buffer for name, buffer in engine.module.named_buffers() if name in persistent}


def buffers_entry(checkpoint: Checkpoint, name: str) -> Key | None:
    """DCP cannot tell a buffer from a weight, so in a conversion of one it is a weight."""
    roles = (BUFFER, FROZEN, MASTER) if converted_from(checkpoint.header) else (BUFFER,)
    return next(((name, role) for role in roles if (name, role) in checkpoint.entries), None)


class ModelFile:
    def __init__(self, engine: Any, checkpoint: Checkpoint, placement: Placement) -> None:
        self.engine, self.checkpoint, self.unpickled = engine, checkpoint, functools.cache(unpickled)
        self.placement, files = placement, checkpoint.model_files
        rank = engine.stage_id if engine.pipeline_parallelism else partitions.tp_rank(engine)
        is_alike = bool(checkpoint.pp) == engine.pipeline_parallelism
        self.content = self.unpickled(files[rank * len(files) // engine.mp_world_size if is_alike else 0])
        self.module = self.content["module"]
        if checkpoint.ep or checkpoint.pp or engine.pipeline_parallelism:
            self.module = self._own_module()
        unread = {"frozen_param_fragments": None} | ({} if checkpoint.zero else {"optimizer": None})
        # A copy, since these outlive the load and a later save to the same tag cuts the file short.
        self._small = copy.deepcopy(self.content | unread | {"module": None})

    def _own_module(self) -> dict[str, Any]:
        """With what the files of the layers or the experts have for this rank. Their weights are not needed here."""
        module, sources, placement = copy.copy(self.module or {}), self.checkpoint.module_sources, self.placement
        parameters = [name for name, _ in self.engine.module.named_parameters(remove_duplicate=False)]
        others = [name for name, _ in self.engine.module.named_buffers(remove_duplicate=False)]
        others += [f"{name}._extra_state".lstrip(".") for name, _ in self.engine.module.named_modules()]
        for name in parameters:
            if placement.name_of(name) in self.checkpoint.shapes and saved_name(name) not in module:
                module[saved_name(name)] = None
        for name in others:
            own = placement.name_of(name)
            if source := sources.get(own) or sources.get(saved_name(own)):
                module[saved_name(name)] = self.unpickled(source[0])[source[1]]
            elif own != name and saved_name(own) in (self.module or {}):
                module[saved_name(name)] = self.module[saved_name(own)]
        return module

    def take_schedules_of(self, groups: list[int]) -> None:
        """Gives each live group what the scheduler kept for the saved group of that number."""
        files, origins = self.checkpoint.model_files, list(map(self.checkpoint.origin_of, groups))
        saved = self.content["lr_scheduler"]
        more = self._other_lists_by_group(saved, len(groups)) if isinstance(saved, dict) else []
        state = regrouped(saved, lambda n: self.unpickled(files[n])["lr_scheduler"], origins, more)
        self._small["lr_scheduler"] = copy.deepcopy(state)

    def _other_lists_by_group(self, saved: dict[str, Any], live_groups: int) -> list[str]:
        """Those of a script's own scheduler that have an entry for each group, then and now.

        One that is the same on both sides, such as its milestones, may have that length by chance.
        """
        live, saved_groups = self.engine.lr_scheduler.state_dict(), len(self.checkpoint.groups)
        return [
            key
            for key, entries in saved.items()
            if isinstance(entries, list) and isinstance(live.get(key), list)
            if (len(entries), len(live[key])) == (saved_groups, live_groups) and repr(entries) != repr(live[key])
        ]

    def load(self, path: str, map_location: Any = None) -> dict[str, Any]:
        """Stands in for the engine's `checkpoint_engine`, through which each rank would read all the weights."""
        return self._small | {"module": self.module}

    def load_buffers(self) -> None:
        for name, buffer in persistent_buffers(self.engine).items():
            if key := buffers_entry(self.checkpoint, self.placement.name_of(name)):
                buffer.copy_(self.module[saved_name(name)] if key[1] == BUFFER else self.checkpoint.read(key))

    def load_extra_states(self) -> None:
        for name, module in self.engine.module.named_modules():
            key = saved_name(f"{name}._extra_state".lstrip("."))
            if type(module).set_extra_state is not torch.nn.Module.set_extra_state and key in self.module:
                module.set_extra_state(copy.deepcopy(self.module[key]))
