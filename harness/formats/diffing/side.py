"""One of the two checkpoints, with every file that it has."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.formats.files import integrity
from harness.formats.files.changes import Watch
from harness.formats.files.stored import joined, loaded, unreadable
from harness.formats.folders import locate, model_file_name
from harness.formats.model_file import module_weights, read_model_file
from harness.formats.reading import open_checkpoint
from harness.formats.stamps import STAMP, is_our_index
from harness.formats.universal.layout import GLOBAL_FILE, ONE_DIALECT, state_file
from harness.scenario.settings import setting
from harness.state.names import FROZEN, Key

_LAYOUT_SETTINGS = (
    *("zero_optimization", "tensor_parallel", "data_types", "fp16.enabled", "bf16.enabled"),
    "use_data_before_expert_parallelism",
)


class Side:
    def __init__(self, path: str | os.PathLike[str], strict: bool, watch: Watch) -> None:
        self.given, self.watch = Path(path), watch
        self.folder = locate(path).folder
        self.names = files_under(self.folder)
        watch.add(f"{self.folder}/{name}" for name in self.names)
        self.checkpoint = checkpoint = open_checkpoint(self.folder, strict=strict)
        self.is_native = checkpoint.kind == "native"
        self.is_ours = is_our_index(checkpoint.index)
        self.is_stock = not self.is_native and not self.is_ours
        self.has_both_dialects = self.is_ours and not checkpoint.index[STAMP].get(ONE_DIALECT)
        self.models = checkpoint.models or self._universal_models()
        self.entries: dict[Key, Callable[[], Any]] = dict(checkpoint.entries)
        # What a module's own hook adds to its state_dict, such as a quantiser's scales. Below ZeRO-3 it is frozen too.
        for name, tensor in module_weights(checkpoint.header).items() if checkpoint.zero == 3 else ():
            if name not in checkpoint.shapes and tensor.numel():
                self.entries[name, FROZEN] = functools.partial(loaded, tensor)

    def _universal_models(self) -> dict[tuple[int, int], tuple[Path, dict[str, Any]]]:
        checkpoint = self.checkpoint
        files = {(tp_rank, 0): file for tp_rank, file in enumerate(checkpoint.model_files)}
        if self.is_stock and checkpoint.zero == 3:
            ranks = [(tp_rank, dp_rank) for tp_rank in range(checkpoint.tp) for dp_rank in range(1, checkpoint.dp)]
            files |= {rank: self.folder / model_file_name(*rank) for rank in ranks}
        return {
            rank: (file, read_model_file(file) if any(rank) else checkpoint.header)
            for rank, file in files.items()
            if file.exists()
        }

    @functools.cached_property
    def second_names(self) -> dict[Path, Path]:
        """The other name of each model file of a universal checkpoint. The stage decides which one is loaded."""
        twins = {}
        for tp_rank, file in enumerate([] if self.is_native else self.checkpoint.model_files):
            (twin,) = {self.folder / model_file_name(tp_rank, dp_rank) for dp_rank in (None, 0)} - {file}
            if self.has_both_dialects or (self.is_stock and twin.exists()):
                twins[file] = twin
        return twins

    def checks(self) -> list[Callable[[], None]]:
        """Of the CRCs that reading does not check."""
        checkpoint, files = self.checkpoint, [file for file, _ in self.models.values()]
        if self.is_native:
            files = checkpoint.files
        else:
            files += [self.folder / GLOBAL_FILE, *checkpoint.module_files]
            files += [self.folder / state_file(key, self.is_stock) for key in checkpoint.stretches]
            files += [twin for file, twin in self.second_names.items() if not (twin.exists() and twin.samefile(file))]
        return [functools.partial(integrity.verify, file) for file in files]

    def other_files(self) -> list[str]:
        """The files in its folder that are no part of the checkpoint."""
        own = [*self.checkpoint.files, *self.second_names.values(), *(file for file, _ in self.models.values())]
        known = set(map(str, own))
        prefix = str(self.folder / "x").removesuffix("x")
        return [name for name in self.names if prefix + name not in known]

    def read(self, key: Key) -> Any:
        """Never from a map, which would kill the process if its file were cut short."""
        if key not in self.checkpoint.entries:
            return self.entries[key]()
        if not self.is_native and key in self.checkpoint.stretches and (parts := self.checkpoint.stretches[key]()):
            return joined(parts).view(self.checkpoint.shapes[key[0]])
        return self.checkpoint.read(key)

    @property
    def ranks(self) -> tuple[int, int]:
        return len(self.checkpoint.model_files), self.checkpoint.dp

    @functools.cached_property
    def layout(self) -> tuple[Any, ...]:
        """All that decides where an element lies, and which records DeepSpeed keeps of that."""
        checkpoint, header = self.checkpoint, self.checkpoint.header
        settings = [setting(header, f"ds_config.{name}") for name in _LAYOUT_SETTINGS]
        parts = [checkpoint.ep, checkpoint.pp]
        if checkpoint.pp:  # how the stages share the layers
            stages = [model for _, model in self.models.values()]
            parts += [setting(model, "param_shapes") or setting(model, f"{STAMP}.layers") for model in stages]
        return checkpoint.zero, self.ranks, header.get("ds_version"), checkpoint.members, repr(settings), parts


def files_under(folder: Path) -> list[str]:
    """All that is not a folder, by relative names. Links are followed, but not back into a folder that holds them."""
    names: list[str] = []
    waiting: list[tuple[str, tuple[str, ...]]] = [("", (os.path.realpath(folder),))]
    while waiting:
        prefix, enclosing = waiting.pop()
        try:
            with os.scandir(f"{folder}/{prefix}") as entries:
                for entry in entries:
                    if entry.is_symlink():
                        real = os.path.realpath(entry)
                        enters = Path(real).is_dir() and not any(Path(seen).is_relative_to(real) for seen in enclosing)
                    else:
                        real, enters = f"{enclosing[-1]}/{entry.name}", entry.is_dir()
                    if enters:
                        waiting.append((f"{prefix}{entry.name}/", (*enclosing, real)))
                    else:
                        names.append(prefix + entry.name)
        except OSError as error:
            raise unreadable(folder / prefix, error) from None
    return sorted(names)
