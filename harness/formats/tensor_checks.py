"""Checks the CRCs of as little of a DeepSpeed checkpoint as it takes to trust one of its entries."""

from __future__ import annotations

import functools
from pathlib import Path

from harness.formats.contents import Checkpoint
from harness.formats.files import integrity
from harness.formats.files.records import VerifiedRecords
from harness.formats.files.stored import Stored
from harness.formats.keyed import KeyedCheckpoint
from harness.state.names import BUFFER, Key


class EntryChecks:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self._records, self._verify = functools.cache(VerifiedRecords), functools.cache(integrity.verify)

    def check(self, key: Key) -> None:
        checkpoint = self.checkpoint
        if isinstance(checkpoint, KeyedCheckpoint):  # its entries check themselves
            return
        if key in checkpoint.stretches:
            parts = checkpoint.stretches[key]()
        elif key[1] == BUFFER:
            parts = [checkpoint.header["module"][key[0]]]
        elif checkpoint.kind == "universal" and key in checkpoint.entries:  # a small file is checked as it is read
            return
        else:
            parts = []
        by_file: dict[Path, list[Stored]] = {}
        for part in parts:
            if type(part) is Stored:
                by_file.setdefault(part.file, []).append(part)
        for file, stored in by_file.items():
            self._records(file).check(stored)
        if not parts or any(type(part) is not Stored for part in parts):  # where it came from is not known
            self._check_the_rest(key)

    def _check_the_rest(self, key: Key) -> None:
        checkpoint = self.checkpoint
        is_native = checkpoint.kind == "native"
        files = checkpoint.files if is_native else checkpoint.model_files + checkpoint.module_files
        for file in files:
            if key in checkpoint.entries and key not in checkpoint.stretches and checkpoint.scalar(key):
                self._records(file).check_small()
            else:
                self._verify(file)
