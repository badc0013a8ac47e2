"""Writes items through torch's own writer, a few at a time.

That writer holds every tensor of a file until the file is closed. So the items are handed to it in batches, each as
if it were one rank's, and a large tensor is cut into rows.
"""

from __future__ import annotations

import contextlib
import functools
import io
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import DefaultSavePlanner, FileSystemWriter
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, StorageMeta, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from harness.errors import CheckpointError
from harness.formats.dcp.chunks import Place
from harness.formats.dcp.metadata import METADATA
from harness.formats.dcp.nesting import Items, dotted
from harness.formats.files.lazy import Lazy, run_of
from harness.formats.files.stored import AnyTensor, Stored, joined
from harness.formats.plan import Job, RunJobs

BATCH = 8 << 20  # elements


class _Piece(NamedTuple):
    key: str
    item: Any
    rows: range | None = None  # None for all of it

    @property
    def elements(self) -> int:
        if not isinstance(self.item, Lazy):
            return 1
        return self.item.numel() if self.rows is None else len(self.rows) * math.prod(self.item.shape[1:])


class _Writer(FileSystemWriter):
    def storage_meta(self) -> StorageMeta:
        """Without a random id and the hidden folder's path, so that two conversions give the same bytes."""
        return StorageMeta()


class _Planner(DefaultSavePlanner):
    def __init__(self, data: dict[MetadataIndex, Any]) -> None:
        super().__init__()
        self.data = data

    def resolve_data(self, write_item: WriteItem) -> Any:
        return self.data[write_item.index]


class FolderWriter:
    """An item that is a `Place` is copied from there as it was pickled."""

    def __init__(self, items: Items) -> None:
        self.paths = {dotted(path): path for path in items}
        if len(self.paths) < len(items):
            clash = next(path for path in items if self.paths[dotted(path)] != path)
            raise CheckpointError(f"two of its items would both have the key {dotted(clash)}")
        self.batches: list[list[_Piece]] = [[]]
        size = 0
        for piece in (piece for path, item in items.items() for piece in _pieces(dotted(path), item)):
            if size and size + piece.elements > BATCH:
                self.batches.append([])
                size = 0
            self.batches[-1].append(piece)
            size += piece.elements

    @property
    def names(self) -> list[str]:
        return [METADATA, *(f"__{rank}_0.distcp" for rank in range(len(self.batches)))]

    @property
    def working_names(self) -> list[str]:
        return [f"{METADATA}.tmp"]

    def write(self, folder: Path, run: RunJobs) -> None:
        folder.mkdir(exist_ok=True)
        writer = _Writer(folder, sync_files=False, per_thread_copy_ahead=0)
        plans = writer.prepare_global_plan([SavePlan([]) for _ in self.batches])
        results: list[Any] = [None] * len(plans)

        def write_batch(rank: int) -> None:
            read = [_read(piece) for piece in self.batches[rank]]
            plans[rank] = replace(plans[rank], items=[item for item, _ in read])
            with with_its_cause():
                results[rank] = writer.write_data(plans[rank], _Planner({i.index: data for i, data in read})).wait()

        sizes = [sum(piece.elements for piece in batch) for batch in self.batches]
        jobs: list[Job] = [(functools.partial(write_batch, rank), size) for rank, size in enumerate(sizes)]
        run("writing", jobs)
        _, metadata = create_default_global_save_plan(plans)
        writer.finish(replace(metadata, planner_data=self.paths), results)


@contextlib.contextmanager
def with_its_cause() -> Iterator[None]:
    """`torch.save` raises an error of its own over that of a full disk."""
    try:
        yield
    except RuntimeError as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, OSError):
            cause = cause.__context__
        raise cause or error from None


def _pieces(key: str, item: Any) -> list[_Piece]:
    if not isinstance(item, Lazy) or not item.streams or item.numel() <= BATCH:
        return [_Piece(key, item)]
    parts: Callable[[], list[AnyTensor]] = functools.cache(item.parts)
    shared, count = replace(item, parts=parts), max(1, BATCH // math.prod(item.shape[1:]))
    return [_Piece(key, shared, range(item.shape[0])[row : row + count]) for row in range(0, item.shape[0], count)]


def _read(piece: _Piece) -> tuple[WriteItem, Any]:
    key, item, rows = piece
    if not isinstance(item, Lazy):
        return WriteItem(MetadataIndex(key), WriteItemType.BYTE_IO), _pickled(item)
    offsets = [0] * len(item.shape)
    if rows is None:
        tensor = item.read()
    else:
        width, offsets[0] = math.prod(item.shape[1:]), rows.start
        tensor = joined(list(run_of(item.parts(), rows.start * width, rows.stop * width))).view(-1, *item.shape[1:])
    chunk = ChunkStorageMetadata(torch.Size(offsets), tensor.shape)
    described = TensorWriteData(chunk, TensorProperties(tensor.dtype), torch.Size(item.shape))
    return WriteItem(MetadataIndex(key, offsets), WriteItemType.SHARD, tensor_data=described), tensor


def _pickled(item: Any) -> io.BytesIO:
    if isinstance(item, Place):
        return io.BytesIO(Stored(item.file, item.start, torch.uint8, (item.length,)).read().numpy().tobytes())
    content = io.BytesIO()
    torch.save(item, content)
    return content
