"""Checks the CRCs of as little of a DeepSpeed checkpoint as it takes to trust one of its entries."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from pathlib import Path

from harness.formats.contents import Checkpoint
from harness.formats.files import integrity
from harness.formats.files.records import VerifiedRecords
from harness.formats.files.stored import AnyTensor, Stored
from harness.formats.keyed import KeyedCheckpoint
from harness.state.names import BUFFER, Key


class EntryChecks:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self._records, self._verify = functools.cache(VerifiedRecords), functools.cache(integrity.verify)

    def check(self, key: Key) -> None:
        for check in self.checks_of([key]):
            check()

    def checks_of(self, keys: Iterable[Key]) -> list[Callable[[], None]]:
        """One for each file: one for each entry would have several threads read the same record at once."""
        if isinstance(self.checkpoint, KeyedCheckpoint):  # its entries check themselves
            return []
        by_file: dict[Path, list[Stored]] = {}
        untraced = []
        for key in keys:
            parts = self._parts(key)
            for part in parts or ():
                if type(part) is Stored:
                    by_file.setdefault(part.file, []).append(part)
            if parts is not None and (not parts or any(type(part) is not Stored for part in parts)):
                untraced.append(key)
        checks: list[Callable[[], None]] = [
            functools.partial(self._records(file).check, stored) for file, stored in by_file.items()
        ]
        return checks + [functools.partial(self._check_the_rest, untraced, file) for file in self._files if untraced]

    def _parts(self, key: Key) -> list[AnyTensor] | None:
        """Empty if where it came from is not known. None for a small file, which is checked as it is read."""
        checkpoint = self.checkpoint
        if key in checkpoint.stretches:
            return checkpoint.stretches[key]()
        if key[1] == BUFFER:
            return [checkpoint.header["module"][key[0]]]
        return None if checkpoint.kind == "universal" and key in checkpoint.entries else []

    @property
    def _files(self) -> list[Path]:
        checkpoint = self.checkpoint
        return checkpoint.files if checkpoint.kind == "native" else checkpoint.model_files + checkpoint.module_files

    def _check_the_rest(self, keys: list[Key], file: Path) -> None:
        checkpoint = self.checkpoint
        if all(
            key in checkpoint.entries and key not in checkpoint.stretches and checkpoint.scalar(key) for key in keys
        ):
            self._records(file).check_small()
        else:
            self._verify(file)
