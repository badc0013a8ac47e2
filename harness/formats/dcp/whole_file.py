"""Writes a state_dict as `torch.save` would, with one tensor in memory at a time."""

from __future__ import annotations

import io
import pickle
import sys
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from harness.formats.dcp.storage import with_its_cause
from harness.formats.files.lazy import Lazy


@dataclass
class _Record:
    name: str
    size: int


class _Pickler(pickle.Pickler):
    def __init__(self, content: io.BytesIO, archive: Any) -> None:
        super().__init__(content, protocol=2)
        self.archive, self.records = archive, 0

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Lazy | torch.Tensor):
            return NotImplemented
        tensor = (value if isinstance(value, Lazy) else Lazy.of(value)).read()
        if tensor.untyped_storage().nbytes() != tensor.nbytes:
            tensor = tensor.clone()
        record = _Record(str(self.records), tensor.nbytes)
        self.archive.write_record(f"data/{record.name}", tensor.untyped_storage(), record.size)
        self.records += 1
        arguments: Any = (record, 0, tuple(tensor.shape), tensor.stride(), False, OrderedDict(), tensor.dtype)
        return torch._utils._rebuild_tensor_v3, arguments

    def persistent_id(self, value: Any) -> Any:
        return ("storage", torch.UntypedStorage, value.name, "cpu", value.size) if isinstance(value, _Record) else None


def write_whole(content: Any, path: Path) -> None:
    """A `Lazy` that is there twice is written once, and is tied when it is loaded."""
    with path.open("xb") as file, with_its_cause():
        archive, description = torch._C.PyTorchFileWriter(file), io.BytesIO()
        try:
            _Pickler(description, archive).dump(content)
            archive.write_record("data.pkl", description.getvalue(), description.tell())
            archive.write_record("byteorder", sys.byteorder.encode(), len(sys.byteorder))
        finally:
            archive.write_end_of_file()
