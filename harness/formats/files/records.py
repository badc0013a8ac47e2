"""Checks the CRCs of only those tensors of a file that are read, each once."""

from __future__ import annotations

import bisect
from collections.abc import Iterable
from pathlib import Path

from harness.formats.files import integrity
from harness.formats.files.lazy import Lazy
from harness.formats.files.stored import AnyTensor, Stored, flattened

_SMALL = 4096  # bytes


class VerifiedRecords:
    def __init__(self, path: Path) -> None:
        self.path, self.verified = path, set[str]()
        self.archive: integrity.Archive | None = None  # None in the older format, which has no CRCs
        self.starts: list[tuple[int, str]] = []
        with integrity.opened(path) as file:
            if not integrity.is_unzipped(file):
                self.archive = integrity.Archive(path, file)
                self.starts = sorted((record.header_offset, name) for name, record in self.archive.records.items())

    def check(self, tensors: Iterable[Stored]) -> None:
        """The records in which they lie."""
        places = (bisect.bisect_left(self.starts, (tensor.start, "")) for tensor in tensors)
        self._verify({self.starts[place - 1][1] for place in places if place})

    def check_small(self) -> None:
        """A tensor of no dimensions is read as the file is opened."""
        records = self.archive.records if self.archive else {}
        self._verify({name for name, record in records.items() if record.file_size <= _SMALL})

    def lazy(self, tensor: AnyTensor) -> Lazy:
        def parts() -> list[AnyTensor]:
            self.check([tensor] if isinstance(tensor, Stored) else [])
            return [flattened(tensor)]

        return Lazy(tuple(tensor.shape), parts, tensor.dtype, tensor.is_contiguous())

    def _verify(self, names: set[str]) -> None:
        if self.archive and (due := sorted(names - self.verified)):
            with integrity.opened(self.path) as file:
                self.archive.through(file).verify(due)
            self.verified.update(due)
