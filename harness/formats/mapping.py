"""What `harness.open_checkpoint` returns."""

from __future__ import annotations

import copy
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from harness.formats.files.changes import Watch
from harness.formats.files.lazy import Lazy
from harness.formats.files.stand_ins import as_saved
from harness.formats.reading import open_checkpoint
from harness.formats.tensor_checks import EntryChecks
from harness.state.names import Key


class CheckpointStates(Mapping[Key, torch.Tensor]):
    """From (parameter, state) to a whole tensor, which is read and checked each time that it is asked for."""

    __eq__, __hash__ = object.__eq__, object.__hash__  # a Mapping's own would read every tensor

    def __init__(self, path: str | os.PathLike[str], strict: bool) -> None:
        self._watch = Watch()
        with self._watch.explaining():
            checkpoint = self._checkpoint = open_checkpoint(path, strict=strict, watch=self._watch)
        self._watch.add(checkpoint.files)
        self._checks = EntryChecks(checkpoint)
        # Of the states that are nested, each tensor is under a dotted name.
        self._parts = {
            (key[0], name): key
            for key, value in checkpoint.other_states.items()
            for name in ([key[1]] if hasattr(value, "shape") else _tensors_in(checkpoint.parts(key)))
        }
        self._keys = dict.fromkeys([*checkpoint.entries, *self._parts])

    @property
    def format(self) -> str:
        """One of "native", "universal", "dcp" and "safetensors"."""
        return self._checkpoint.kind

    @property
    def groups(self) -> list[dict[str, Any]]:
        """Each group's options, with its parameters' names as "params"."""
        pairs = zip(self._checkpoint.groups, self._checkpoint.members, strict=True)
        return [as_saved(options) | {"params": list(members)} for options, members in pairs]

    @property
    def scheduler(self) -> dict[str, Any] | None:
        return as_saved(self._checkpoint.header.get("lr_scheduler"))

    @property
    def step(self) -> int | None:
        return self._checkpoint.header.get("global_steps")

    def __getitem__(self, key: Key) -> torch.Tensor:
        if key not in self._keys:
            raise KeyError(key)
        with self._watch.explaining():
            self._checks.check(self._parts.get(key, key))
            value = self._read(key)
        self._watch.check()
        if isinstance(value, int | float):  # DeepSpeed's kernels count in plain numbers
            return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None, device="cpu")
        return value

    def _read(self, key: Key) -> Any:
        """Never from a map, which would kill the process if its file were cut short. What is held is copied."""
        checkpoint = self._checkpoint
        if key in self._parts:
            return copy.deepcopy(checkpoint.parts(self._parts[key])[key[1]])
        if checkpoint.kind == "universal" and key in checkpoint.stretches and (parts := checkpoint.stretches[key]()):
            return Lazy(tuple(checkpoint.shapes[key[0]]), lambda: parts).read()
        value = checkpoint.read(key)
        return value.clone() if isinstance(value, torch.Tensor) and value.ndim == 0 else value

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[Key]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __repr__(self) -> str:
        return f"<{self.format} checkpoint {self._checkpoint.folder} of {dict(Counter(key[1] for key in self))}>"


def _tensors_in(parts: dict[str, Any]) -> list[str]:
    return [name for name, part in parts.items() if isinstance(part, torch.Tensor | int | float)]
