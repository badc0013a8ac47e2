"""Lists the pieces of a scenario's run that one rank holds. Read-only, and with no communication."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from harness.engines.torch.capture import saved_fields
from harness.engines.torch.shards import is_distributed, local_part, parts_and_outline, pieces_of
from harness.errors import HarnessError
from harness.state import names
from harness.state.forms import form_of
from harness.state.modules import module_values, persistent_buffers
from harness.state.pieces import Piece
from harness.state.snapshot import Region, group_options, scheduler_fields
from harness.state.values import plain


class LiveRun:
    """The pieces are views of the live tensors: write them down or copy them before the next step.

    A parameter is its own master weight. The working weights exist only inside a pass, as that weight in `dtype`.
    """

    def __init__(self, rank: int, model: torch.nn.Module, optimizer: Any, scheduler: Any, dtype: torch.dtype) -> None:
        self.rank, self.model, self.optimizer, self.scheduler, self.dtype = rank, model, optimizer, scheduler, dtype
        self.names = {parameter: name for name, parameter in model.named_parameters() if parameter.numel()}
        self._own_parts = set(map(id, [model, optimizer, *self.names]))

    def pieces(self) -> list[Piece]:
        pieces = [Piece(key, value, Region(self.rank)) for key, value in self._other_values().items()]
        groups = self.optimizer.param_groups
        group_of = {parameter: index for index, group in enumerate(groups) for parameter in group["params"]}
        for parameter, name in self.names.items():
            if not parameter.requires_grad:
                pieces += pieces_of((name, names.FROZEN), parameter, self.rank)
                continue
            for master in pieces_of((name, names.MASTER), parameter, self.rank):
                pieces += [master, master._replace(key=(name, names.WORKING), value=master.value.to(self.dtype))]
            if parameter in group_of:
                pieces.append(Piece((name, names.GROUP), group_of[parameter], Region(self.rank)))
            for key, value in self.optimizer.state.get(parameter, {}).items():
                if value is not None:
                    pieces += self._optimizer_state(parameter, key, value)
        return pieces + buffers(self.model, self.rank)

    def gradients(self, groups: list[int]) -> Iterator[Piece]:
        """Of these groups, as the optimizer is about to read them."""
        for index in groups:
            for parameter in self.optimizer.param_groups[index]["params"]:
                if parameter in self.names and parameter.grad is not None:
                    yield from pieces_of((self.names[parameter], names.GRADIENT), parameter.grad, self.rank)

    def _other_values(self) -> dict[names.Key, Any]:
        values = scheduler_fields(self.scheduler and self.scheduler.state_dict(), self._own_parts)
        for index, group in enumerate(self.optimizer.param_groups):
            values |= group_options(index, group)
        saved = saved_fields(self.optimizer)
        return values | {(names.OPTIMIZER, name): plain(value, self._own_parts) for name, value in saved.items()}

    def _optimizer_state(self, parameter: torch.Tensor, key: Any, value: Any) -> list[Piece]:
        if key in (*names.OWN_STATES, names.GRADIENT):
            raise HarnessError(f"the optimizer has a state named {key!r}, a name that the harness uses itself")
        parts, outline, plain_parts = parts_and_outline(str(key), value, self._own_parts)
        form, pieces = form_of(key, outline, plain_parts), []
        for state, part in parts.items():
            pieces += [piece._replace(form=form) for piece in self._part(parameter, state, part)]
            form = None
        return pieces

    def _part(self, parameter: Any, state: str, value: Any) -> list[Piece]:
        key = self.names[parameter], state
        if not isinstance(value, torch.Tensor):
            return [Piece(key, value, Region(self.rank))]
        if value.ndim and (is_distributed(value) or value.shape == parameter.shape):
            return pieces_of(key, value, self.rank)
        return [Piece(key, local_part(value), Region(self.rank))]


def new_model(model: torch.nn.Module, rank: int) -> list[Piece]:
    """Before it is split. Every rank has built the same weights."""
    pieces = buffers(model, rank)
    for name, parameter in model.named_parameters():
        if rank == 0 and parameter.numel():
            pieces += pieces_of((name, names.WORKING if parameter.requires_grad else names.FROZEN), parameter, rank)
    return pieces


def buffers(model: torch.nn.Module, rank: int) -> list[Piece]:
    pieces = [Piece(key, value, Region(rank)) for key, value in module_values(model).items()]
    for name, buffer in persistent_buffers(model).items():
        pieces += pieces_of((name, names.BUFFER), buffer, rank)
    return pieces
