"""Lists the pieces of state that one rank holds. Read-only, and with no communication."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from harness.engines.deepspeed import internals, placement, saved_state
from harness.engines.deepspeed.idle_copies import idle_copies
from harness.engines.deepspeed.internals import MasterTensor, Slot
from harness.errors import HarnessError
from harness.optimizers import COUNTS
from harness.state import names
from harness.state.forms import form_of
from harness.state.groups import assemble_by_members, in_groups
from harness.state.modules import module_values, persistent_buffers
from harness.state.pieces import Piece
from harness.state.snapshot import Region, Snapshot, scheduler_fields
from harness.state.values import parts_of


class Capture:
    """The pieces are views of the engine's tensors: write them down or copy them before it steps again."""

    def __init__(self, engine: Any, group_of: dict[str, int] | None = None) -> None:
        """With `group_of`, each of the engine's groups is listed under the number that its first member has there."""
        self.engine = engine
        self.outer_scheduler: Any = None  # one that the front end steps, where the engine has none
        self.left_out: list[str] = []  # by the last call of `state`
        self.rank = torch.distributed.get_rank()
        self._global_names = placement.GlobalNames(engine.module)
        self.names = self._global_names.of_parameters
        parts = [engine, engine.module, engine.optimizer, engine.basic_optimizer, *internals.state_holders(engine)]
        self._own_parts = set(map(id, [*parts, internals.inner_optimizer(engine)]))
        self.placements = placement.placements(engine, self.names)
        self.group_numbers = group_of and [group_of[self.names[own[0]]] for own in internals.group_members(engine)]

    def state(self) -> list[Piece]:
        engine = self.engine
        scheduler = self.outer_scheduler if engine.lr_scheduler is None else engine.lr_scheduler
        values = saved_state.engine_values(engine, self._own_parts)
        values |= scheduler_fields(None if scheduler is None else scheduler.state_dict(), self._own_parts)
        pieces = [Piece(key, value, Region(self.rank)) for key, value in values.items()]
        for master in internals.master_tensors(engine):
            pieces += self._optimizer_state(master)
        for parameter in self.names:
            state = names.WORKING if parameter.requires_grad else names.FROZEN
            stretches = internals.working_weights(parameter)
            pieces += [self._piece(parameter, state, start, values) for start, values in stretches if len(values)]
        for piece in _buffers(engine.module, self.rank):
            pieces.append(piece._replace(key=(self._global_names.of(piece.key[0]), piece.key[1])))
        idle = idle_copies(engine, self.names, pieces)
        self.left_out = [f"stage {engine.stage_id}'s copy of {name}: it has never had a gradient" for name in idle]
        pieces = [piece for piece in pieces if piece.key[0] not in idle]
        if self.group_numbers:
            pieces = in_groups(pieces, self.group_numbers)
        part = placement.part_of_model(engine)
        return [piece._replace(part=part) for piece in pieces]

    def gradients(self, master: MasterTensor, keywords: dict[str, Any]) -> Iterator[Piece]:
        """As a call of the optimizer's `step` with these `keywords` receives them."""
        gradient, scale = internals.gradient_and_scale(self.engine, master, keywords)
        for slot in master.slots:
            if gradient is None:
                yield self._piece(slot.parameter, names.GRADIENT, slot.start, torch.zeros(slot.size))
            else:
                piece = self._slot_piece(slot, names.GRADIENT, gradient.detach().reshape(-1))
                yield piece if scale == 1 else piece._replace(value=piece.value * scale)

    def _optimizer_state(self, master: MasterTensor) -> Iterator[Piece]:
        yield from self._pieces_of(master, names.MASTER, master.tensor.detach())
        yield from self._pieces_of(master, names.GROUP, master.group)
        state = {
            key: value
            for holder in internals.state_holders(self.engine)
            for key, value in holder.state.get(master.tensor, {}).items()
            if value is not None
        }
        for key, value in state.items():
            if key in (*names.OWN_STATES, names.GRADIENT):
                raise HarnessError(f"the optimizer has a state named {key!r}, a name that the harness uses itself")
            parts = dict(parts_of(str(key), value, self._own_parts))
            form = form_of(key, value, parts)
            for name, part in parts.items():
                yield from (piece._replace(form=form) for piece in self._pieces_of(master, name, part))
                form = None

    def _pieces_of(self, master: MasterTensor, state: str, value: Any) -> Iterator[Piece]:
        sizes = [slot.parameter.numel() for slot in master.slots]
        if state in master.whole_states and value.numel() == sum(sizes):
            for slot, matrix in zip(master.slots, value.split(sizes), strict=False):
                yield self._piece(slot.parameter, state, 0, matrix)
        elif isinstance(value, torch.Tensor) and value.shape == master.tensor.shape:
            yield from (self._slot_piece(slot, state, value.detach().reshape(-1)) for slot in master.slots)
        else:
            # A count; or a tensor of another shape, which is then compared whole and cannot pass for a partition.
            is_count = isinstance(value, int) or state in COUNTS
            for slot in master.slots:
                is_split = master.is_flat or self.placements[slot.parameter][1] is not None
                key = self.names[slot.parameter], state
                yield Piece(key, value, Region(self.rank), is_local=is_split and not is_count)

    def _slot_piece(self, slot: Slot, state: str, flat: torch.Tensor) -> Piece:
        return self._piece(slot.parameter, state, slot.start, flat[slot.offset : slot.offset + slot.size])

    def _piece(self, parameter: Any, state: str, start: int, values: torch.Tensor) -> Piece:
        shape, shard = self.placements[parameter]
        return Piece((self.names[parameter], state), values, Region(self.rank, start, len(values), shard), shape)


def model_as_built(model: torch.nn.Module, rank: int) -> list[Piece]:
    """Before there is an engine, which will give every rank the weights of rank 0."""
    pieces = _buffers(model, rank)
    for name, parameter in model.named_parameters():
        key = name, names.WORKING if parameter.requires_grad else names.FROZEN
        shape = tuple(getattr(parameter, "ds_shape", parameter.shape))
        if rank == 0 or hasattr(parameter, "ds_tensor"):  # zero.Init has partitioned it already
            for start, values in internals.working_weights(parameter):
                if len(values):
                    pieces.append(Piece(key, values, Region(rank, start, len(values)), shape))
    return pieces


def _buffers(model: torch.nn.Module, rank: int) -> list[Piece]:
    pieces = [Piece(key, value, Region(rank)) for key, value in module_values(model).items()]
    for name, buffer in persistent_buffers(model).items():
        region = Region(rank, 0, buffer.numel())
        pieces.append(Piece((name, names.BUFFER), buffer.detach().reshape(-1), region, tuple(buffer.shape)))
    return pieces


def snapshot(engine: Any) -> Snapshot:
    if not hasattr(engine, "zero_optimization_stage") or engine.optimizer is None:
        raise HarnessError(f"a DeepSpeed engine with an optimizer is needed, and this is a {type(engine).__name__}")
    capture = Capture(engine)
    own = [
        piece._replace(value=piece.value.detach().to("cpu", copy=True))
        if isinstance(piece.value, torch.Tensor)
        else piece
        for piece in capture.state()
    ]
    by_rank: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(by_rank, (own, capture.left_out))
    whole = assemble_by_members(piece for pieces, _ in by_rank for piece in pieces)
    whole.left_out = sorted({item for _, left_out in by_rank for item in left_out})
    return whole
