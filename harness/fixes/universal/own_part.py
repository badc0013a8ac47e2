"""Reads this rank's elements of a checkpoint, and no others."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy
import torch
import torch.distributed as dist

from harness.fixes import partitions
from harness.fixes.universal.agreement import failing_together
from harness.fixes.universal.placement import Placement
from harness.formats.contents import Checkpoint
from harness.formats.files import integrity, read_log
from harness.formats.files.stored import CHUNK, Fetch, Stored, tensor_of
from harness.formats.model_file import module_weights
from harness.formats.stacked import unstacked

_AT_A_TIME = 1 << 20  # elements
_HUGE = 4 << 20  # bytes
_ALIGNMENT = 64  # as torch has it; a kernel may round otherwise at another


def zeros(size: int, dtype: torch.dtype) -> torch.Tensor:
    """On the CPU. NumPy asks for huge pages, and faulting in small ones takes longer than reading a shard does."""
    length = size * dtype.itemsize
    if length < _HUGE:
        return torch.zeros(size, dtype=dtype, device="cpu")
    memory = numpy.zeros(length + _ALIGNMENT, numpy.uint8)
    return tensor_of(memory[-memory.ctypes.data % _ALIGNMENT :][:length], dtype)


class OwnPart:
    def __init__(self, engine: Any, checkpoint: Checkpoint, placement: Placement) -> None:
        self.checkpoint, self.placement, self.tp_rank = checkpoint, placement, partitions.tp_rank(engine)
        self.log = read_log.ReadLog()
        self.files_to_check = checkpoint.files[dist.get_rank() :: dist.get_world_size()]
        if checkpoint.kind == "universal":  # its files are mapped, and so leave nothing in the log
            for file in self.files_to_check:
                integrity.verify(file)

    def fetcher(self, parameter: Any, name: str, state: str) -> Fetch:
        """Of this TP or EP rank's part of the state."""
        whole = self.checkpoint.fetcher((name, state), self.log.read)
        if first := self.placement.start_of(parameter):
            return lambda start, stop: whole(first + start, first + stop)
        shard_map = partitions.shard_map(name, parameter)
        return functools.partial(shard_map.split_part, whole, self.tp_rank, state) if shard_map else whole

    def fill(self, flat: torch.Tensor, parameter: Any, name: str, state: str, start: int) -> torch.Tensor:
        fetch = self.fetcher(parameter, name, state)
        for stretch in flat.split(_AT_A_TIME):
            stretch.copy_(fetch(start, start + len(stretch)))
            start += len(stretch)
        return flat

    def check_crcs(self) -> None:
        """Of the shards, from what all the ranks have read. Every rank must call it."""
        if self.checkpoint.kind == "universal":
            return
        logs: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(logs, self.log.runs)
        with failing_together():
            for file in self.files_to_check:
                read_log.verify(file, (run for log in logs for run in log.get(file.name, ())), self._unused_in(file))

    def _unused_in(self, file: Path) -> Callable[[int, int], bool]:
        """Working weights are made from their masters, and a shard's large states are read only through the log."""
        if file not in self._weights_starts:
            return lambda start, stop: stop - start > CHUNK
        starts = sorted(self._weights_starts[file])
        return lambda start, stop: bisect.bisect_left(starts, start) < bisect.bisect_left(starts, stop)

    @functools.cached_property
    def _weights_starts(self) -> dict[Path, list[int]]:
        """By each file that has a part of the module."""
        checkpoint = self.checkpoint
        models = [own for own in checkpoint.models.values() if own[0] in self.files_to_check]
        starts: dict[Path, list[int]] = {file: [] for file in (*dict(models), *checkpoint.module_files)}
        for model in (checkpoint.header, *(content for _, content in models)):
            for weight in (part for own in module_weights(model).values() for part in unstacked(own)):
                if isinstance(weight, Stored) and weight.file in starts:
                    starts[weight.file].append(weight.start)
        return starts
