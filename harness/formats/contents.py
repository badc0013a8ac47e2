"""What any checkpoint holds, whatever its layout."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from harness.deepspeed_names import COUNTERS, SCALER_FIELDS
from harness.formats.files.stand_ins import as_saved
from harness.formats.files.stored import AnyTensor, Fetch, Read, fetcher_of
from harness.formats.stamps import converted_from
from harness.state import names
from harness.state.large import lazily
from harness.state.names import Key
from harness.state.snapshot import Snapshot, group_options, scheduler_fields
from harness.state.stretches import WHOLE_TENSORS, map_on_all_cores
from harness.state.values import parts_of

STOCK_CONVERTER = "DeepSpeed's own converter (python -m deepspeed.checkpoint.ds_to_universal)"


class Scalar(NamedTuple):
    """A state that is one value for a whole parameter, such as a step count. The rest have its shape."""

    value: Any


@dataclass
class Checkpoint:
    folder: Path
    kind: str  # "native", "universal", "dcp" or "safetensors"
    zero: int  # with dp and tp, the layout that saved it
    dp: int
    tp: int
    header: dict[str, Any]  # the first model file: counters, scheduler, config, client state
    model_files: list[Path]  # one for each TP rank, or for each stage of a pipeline
    files: list[Path]
    ep: int = 0  # 0 without experts
    pp: int = 0  # 0 without a pipeline
    module_files: list[Path] = field(default_factory=list)  # the rest of the module: one for each layer or expert
    module_sources: dict[str, tuple[Path, str]] = field(default_factory=dict)  # the file and key of what those hold
    stacked: dict[str, int] = field(default_factory=dict)  # AutoEP's parameters, with the number of experts in each
    tied_layers: dict[int, str] = field(default_factory=dict)  # of a pipeline: each one's key, by its number
    group_origins: list[tuple[int, int]] = field(default_factory=list)  # of a pipeline: a stage, and a position there
    idle_copies: list[str] = field(default_factory=list)  # of tied layers' parameters, which were not read
    groups: list[dict[str, Any]] = field(default_factory=list)  # each group's options
    unread_options: dict[tuple[int, str], Any] = field(default_factory=dict)  # left out of `groups`, by group and name
    members: list[list[str]] = field(default_factory=list)
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    entries: dict[Key, Callable[[], torch.Tensor | Scalar]] = field(default_factory=dict)  # each is read when called
    # The entries that lie in files as they are, as flat stretches that need not be joined to be written.
    stretches: dict[Key, Callable[[], list[AnyTensor]]] = field(default_factory=dict)
    # The entries of which a run of elements can be read alone, with the given function, from a start to a stop.
    runs: dict[Key, Callable[[Read, int, int], torch.Tensor]] = field(default_factory=dict)
    # The states that are neither a single value nor of their weights' shape, as they were pickled. Each is by the
    # tensor that the optimizer stepped: a parameter at ZeRO-0, or else one rank's partition.
    other_states: dict[Key, Any] = field(default_factory=dict)
    numbers: dict[str, int] = field(default_factory=dict)  # at ZeRO-0, each parameter's in the optimizer's state
    is_unnamed: bool = False  # whether those are not known, so that all its states are among `other_states`
    immovable: str | None = None  # why no other layout can take the optimizer's state
    # The content of each file that was opened. A model file is by its TP and DP rank, and so is a shard.
    models: dict[tuple[int, int], tuple[Path, dict[str, Any]]] = field(default_factory=dict)
    shards: dict[tuple[int, int], tuple[Path, dict[str, Any]]] = field(default_factory=dict)
    index: dict[str, Any] = field(default_factory=dict)  # of a universal checkpoint: zero/optimizer_state.pt
    remarks: dict[str, dict[Any, Any]] = field(default_factory=dict)  # by file that was read, its keys beside the state
    loss_scaler: Any = None
    clip: float | None = None

    @property
    def is_flat(self) -> bool:
        """Whether the optimizer stepped the ranks' partitions, as that of a bf16 pipeline does even at ZeRO-0."""
        return self.zero > 0 or "base_optimizer_state" in (self.header.get("optimizer") or {})

    def origin_of(self, group: int) -> tuple[int, int]:
        """The model file whose optimizer had that group, and its position there."""
        return self.group_origins[group] if self.group_origins else (0, group)

    def set_members(self, group_of: dict[str, int]) -> None:
        self.members = [[] for _ in self.groups]
        for name, group in group_of.items():
            self.members[group].append(name)

    def small_values(self) -> dict[Key, Any]:
        """The state that is not in `entries`, keyed as in a snapshot."""
        values: dict[Key, Any] = {(names.ENGINE, name): self.header[name] for name in COUNTERS if name in self.header}
        values |= scheduler_fields(as_saved(self.header.get("lr_scheduler")))
        scaler = vars(self.loss_scaler) if self.loss_scaler else {"cur_scale": 1.0}
        values |= {(names.LOSS_SCALER, name): scaler[name] for name in SCALER_FIELDS if name in scaler}
        for index, (options, members) in enumerate(zip(self.groups, self.members, strict=True)):
            values |= group_options(index, as_saved(options)) | {(name, names.GROUP): index for name in members}
        return values

    def description(self) -> dict[str, Any]:
        """What `inspect` shows of one that DeepSpeed did not save, over what it would show."""
        origin = converted_from(self.header)
        return {"converted_from": origin, **dict.fromkeys(("zero", "dp", "tp", "precision"))} if origin else {}

    def state_names(self) -> dict[str, list[str]]:
        """The states in `entries`, by parameter or buffer."""
        states: dict[str, list[str]] = {}
        for name, state in self.entries:
            states.setdefault(name, []).append(state)
        return states

    def read(self, key: Key) -> Any:
        value = self.entries[key]()
        return value.value if isinstance(value, Scalar) else value

    def fetcher(self, key: Key, read: Read) -> Fetch:
        """For a rank that needs only its own part of an entry. A universal checkpoint's is mapped."""
        return functools.partial(self.runs[key], read) if key in self.runs else fetcher_of(self.read(key))

    def scalar(self, key: Key) -> Scalar | None:
        """None for an entry that has elements."""
        value = None if key in self.runs else self.entries[key]()
        return value if isinstance(value, Scalar) else None

    def parts(self, key: Key) -> dict[str, Any]:
        """The tensors and plain values in one of `other_states`, by the names that they have in a snapshot."""
        return dict(parts_of(key[1], as_saved(self.other_states[key])))

    def snapshot(self) -> Snapshot:
        values = map_on_all_cores(lambda key: lazily(functools.partial(self.read, key)), self.entries, WHOLE_TENSORS)
        others = {(key[0], name): part for key in self.other_states for name, part in self.parts(key).items()}
        return Snapshot(self.small_values() | dict(zip(self.entries, values, strict=True)) | others)
