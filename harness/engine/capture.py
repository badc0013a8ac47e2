"""Lists the pieces of state that one rank holds. Read-only, and with no communication."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from harness.engine import internals
from harness.engine.internals import MasterTensor, Slot
from harness.errors import HarnessError
from harness.reference.muon import MOMENTUM
from harness.state import snapshot as names
from harness.state.pieces import Piece, assemble
from harness.state.snapshot import Region, Snapshot


class Capture:
    """The pieces are views of the engine's tensors: write them down or copy them before it steps again."""

    def __init__(self, engine: Any) -> None:
        self.engine = engine
        self.rank = torch.distributed.get_rank()
        self.names = {parameter: name for name, parameter in engine.module.named_parameters()}
        tp = internals.tp_rank(engine), engine.mp_world_size
        self.placements = {p: internals.whole_shape_and_shard(name, p, *tp) for p, name in self.names.items()}

    def state(self) -> list[Piece]:
        engine = self.engine
        values = {(names.ENGINE, name): getattr(engine, name) for name in names.COUNTERS}
        values |= {(names.LOSS_SCALER, name): value for name, value in internals.loss_scaler(engine).items()}
        values |= names.scheduler_fields(engine.lr_scheduler and engine.lr_scheduler.state_dict())
        for index, group in enumerate(internals.inner_optimizer(engine).param_groups):
            values |= names.group_options(index, group)
        for name, module in engine.module.named_modules():
            if type(module).get_extra_state is not torch.nn.Module.get_extra_state:
                values[names.extra_state_name(name), names.BUFFER] = names.plain(module.get_extra_state())
        pieces = [Piece(key, value, Region(self.rank)) for key, value in values.items()]
        for master in internals.master_tensors(engine):
            pieces += self._optimizer_state(master)
        for parameter in self.names:
            state = names.WORKING if parameter.requires_grad else names.FROZEN
            stretches = internals.working_weights(parameter)
            pieces += [self._piece(parameter, state, start, values) for start, values in stretches if len(values)]
        for name, buffer in internals.persistent_buffers(engine).items():
            region = Region(self.rank, 0, buffer.numel())
            pieces.append(Piece((name, names.BUFFER), buffer.detach().reshape(-1), region, tuple(buffer.shape)))
        return pieces

    def gradients(self, master: MasterTensor, scale: float) -> list[Piece]:
        gradient = master.tensor.grad
        flat = torch.zeros(master.tensor.numel()) if gradient is None else gradient.detach().reshape(-1) * scale
        return [self._slot_piece(slot, names.GRADIENT, flat) for slot in master.slots]

    def _optimizer_state(self, master: MasterTensor) -> Iterator[Piece]:
        states = [
            stepper.state[master.tensor]
            for stepper in internals.steppers(self.engine)
            if master.tensor in stepper.state
        ]
        state = {key: value for own in states for key, value in own.items() if value is not None}
        if clash := next((key for key in state if key in (*names.OWN_STATES, names.GRADIENT)), None):
            raise HarnessError(f"the optimizer has a state named {clash!r}, a name that the harness uses itself")
        for key, value in {names.MASTER: master.tensor.detach(), names.GROUP: master.group, **state}.items():
            is_tensor = isinstance(value, torch.Tensor)
            sizes = [slot.parameter.numel() for slot in master.slots]
            if key == MOMENTUM and master.keeps_whole_momenta and value.numel() == sum(sizes):
                for slot, matrix in zip(master.slots, value.split(sizes), strict=False):
                    yield self._piece(slot.parameter, key, 0, matrix)
            elif is_tensor and value.shape == master.tensor.shape:
                yield from (self._slot_piece(slot, key, value.detach().reshape(-1)) for slot in master.slots)
            else:
                # A count; or a tensor of another shape, which is then compared whole and cannot pass for a partition.
                whole = value if is_tensor else names.plain(value)
                yield from (Piece((self.names[s.parameter], key), whole, Region(self.rank)) for s in master.slots)

    def _slot_piece(self, slot: Slot, state: str, flat: torch.Tensor) -> Piece:
        return self._piece(slot.parameter, state, slot.start, flat[slot.offset : slot.offset + slot.size])

    def _piece(self, parameter: Any, state: str, start: int, values: torch.Tensor) -> Piece:
        shape, shard = self.placements[parameter]
        return Piece((self.names[parameter], state), values, Region(self.rank, start, len(values), shard), shape)


def snapshot(engine: Any) -> Snapshot:
    if not hasattr(engine, "zero_optimization_stage") or engine.optimizer is None:
        raise HarnessError(f"a DeepSpeed engine with an optimizer is needed, and this is a {type(engine).__name__}")
    own = [
        piece._replace(value=piece.value.detach().to("cpu", copy=True))
        if isinstance(piece.value, torch.Tensor)
        else piece
        for piece in Capture(engine).state()
    ]
    by_rank: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(by_rank, own)
    whole = assemble(piece for pieces in by_rank for piece in pieces)
    # DeepSpeed keeps no buffer in step across ranks, so BatchNorm's statistics differ by design. Rank 0's are saved.
    whole.conflicts = [conflict for conflict in whole.conflicts if conflict.state != names.BUFFER]
    return whole
