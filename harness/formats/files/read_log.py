"""Checks a file's CRCs from what several processes have read of it, so that no byte need be read twice.

The CRC of two runs of bytes, end to end, follows from their own CRCs and the second one's length.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy
import torch
from zlib_ng.zlib_ng import crc32, crc32_combine

from harness.formats.files import integrity
from harness.formats.files.stored import CHUNK, AnyTensor, Stored, chunks, read_into, tensor_of


class ByteRun(NamedTuple):
    """Bytes of a file."""

    start: int
    stop: int
    crc: int


class ReadLog:
    def __init__(self) -> None:
        self.runs: dict[str, list[ByteRun]] = {}  # by the file's name

    def read(self, tensor: AnyTensor) -> torch.Tensor:
        if not isinstance(tensor, Stored):
            return tensor
        content = numpy.empty(tensor.extent(), numpy.uint8)
        read_into(tensor.file, tensor.start, content.data)
        runs = self.runs.setdefault(tensor.file.name, [])
        begun = runs.pop() if runs and runs[-1].stop == tensor.start else ByteRun(tensor.start, tensor.start, 0)
        runs.append(ByteRun(begun.start, begun.stop + len(content), crc32(content.data, begun.crc)))
        return tensor_of(content, tensor.dtype).as_strided(tensor.shape, tensor.strides)


def verify(path: Path, runs: Iterable[ByteRun], is_unused: Callable[[int, int], bool]) -> None:
    """Reads what `runs` leave out, but for a record that none of them touches and whose bytes are unused."""
    ordered = sorted(runs, key=lambda run: (run.start, -run.stop))
    starts = [run.start for run in ordered]
    with integrity.opened(path) as file:
        if integrity.is_unzipped(file):
            return
        archive = integrity.Archive(path, file)
        for name, record in archive.records.items() if archive.has_crcs else ():
            start = archive.start(name)
            stop = start + record.file_size
            inside = ordered[bisect.bisect_left(starts, start) : bisect.bisect_left(starts, stop)]
            if inside or not is_unused(start, stop):
                archive.check_crc(name, _joined_crc(path, start, stop, inside))


def _joined_crc(path: Path, start: int, stop: int, runs: list[ByteRun]) -> int:
    crc, position = 0, start
    for run in runs:
        if run.stop <= position:
            continue
        if position < run.start:
            crc, position = _read_crc(path, position, run.start, crc), run.start
        overlap, rest = position - run.start, run.stop - position
        if overlap < rest:  # XOR takes the overlap's share out of the run's CRC
            crc = crc32_combine(crc ^ _read_crc(path, run.start, position, 0), run.crc, rest)
        else:
            crc = _read_crc(path, position, run.stop, crc)
        position = run.stop
    return _read_crc(path, position, stop, crc)


def _read_crc(path: Path, start: int, stop: int, crc: int) -> int:
    for chunk in chunks([Stored(path, start, torch.uint8, (stop - start,))], min(CHUNK, stop - start)):
        crc = crc32(chunk, crc)
    return crc
