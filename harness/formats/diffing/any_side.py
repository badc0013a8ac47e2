"""One of the two checkpoints, where either may be DCP or safetensors."""

from __future__ import annotations

import functools
import os
from pathlib import Path

from harness.formats.dcp import front_ends
from harness.formats.dcp.nesting import Items
from harness.formats.diffing.side import Side, files_under
from harness.formats.exports import FILE_LIST
from harness.formats.files.changes import Watch
from harness.formats.keyed import KeyedCheckpoint
from harness.formats.leaving import run_state
from harness.formats.reading import open_keyed
from harness.formats.run_state import RunState
from harness.formats.stamps import converted_from


class AnySide:
    """Like `Side`, for a checkpoint of any kind."""

    def __init__(self, path: str | os.PathLike[str], strict: bool, watch: Watch) -> None:
        self.given, self.watch = Path(path), watch
        keyed = open_keyed(self.given, strict, watch)
        self.deepspeed = None if keyed else Side(path, strict, watch)
        self.checkpoint = keyed or self.deepspeed.checkpoint  # type: ignore[union-attr]

    @functools.cached_property
    def state(self) -> RunState:
        return run_state(self.checkpoint)

    @property
    def kind(self) -> tuple[str, bool, bool]:
        """Two checkpoints of one kind have a place for the same things."""
        keying = self.checkpoint.keying if isinstance(self.checkpoint, KeyedCheckpoint) else None
        is_converted = bool(converted_from(self.checkpoint.header))
        return self.checkpoint.kind, bool(keying and keying.is_accelerates), is_converted

    def client_items(self, other: AnySide) -> Items:
        """With its count of steps, if the other has that among the script's own items."""
        count = self.checkpoint.step_item() if isinstance(self.checkpoint, KeyedCheckpoint) else {}
        return {path: item for path, item in count.items() if path in other.state.client} | self.state.client

    def loose_files(self) -> dict[str, Path]:
        """Those in it or beside it that hold none of `state`."""
        folder, known = self.checkpoint.folder, set(self.checkpoint.files)
        if not self.deepspeed:
            inside = [] if self.given.is_file() else files_under(folder)
            return {name: folder / name for name in inside if name != FILE_LIST and folder / name not in known}
        files = {f"{folder.name}/{name}": folder / name for name in self.deepspeed.other_files()}
        around = self.given if self.given != folder else self.state.beside
        return files | front_ends.entries_beside(around, folder)
