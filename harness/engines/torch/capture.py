"""Lists the pieces of state in a script's modules, optimizers and schedulers. Read-only, with no communication."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from harness.engines.torch.fsdp_internals import extra_states, named_shards
from harness.engines.torch.shards import is_distributed, local_part, parts_and_outline, pieces_of
from harness.errors import HarnessError
from harness.state import names
from harness.state.modules import persistent_buffers
from harness.state.names import Key
from harness.state.pieces import Piece
from harness.state.snapshot import Region, group_options
from harness.state.values import Unreadable, parts_of, wraps_tensors

# It counts the calls in this process, and a scheduler that is rebuilt at the right `last_epoch` has made one.
CALLS_OF_A_SCHEDULER = "_step_count"


class TorchCapture:
    """The pieces are views of the live tensors: write them down or copy them before the next step.

    `models` are by the prefix that their parameters' names get. A parameter that an optimizer holds is its own master.
    `wrappers` keep a `state` of their own for an optimizer's parameters. `averages` has what each EMA keeps, by prefix
    too, and all of that counts as frozen weights.
    """

    def __init__(
        self,
        rank: int,
        models: dict[str, torch.nn.Module],
        optimizers: Sequence[torch.optim.Optimizer],
        schedulers: Sequence[Any] = (),
        scalers: Sequence[Any] = (),
        wrappers: Sequence[Any] = (),
        averages: dict[str, dict[str, Any]] | None = None,
    ) -> None:
        self.rank, self.models, self.optimizers = rank, models, optimizers
        self.schedulers, self.scalers = schedulers, scalers
        self.wrappers, self.averages = wrappers, averages or {}
        self.names: dict[torch.Tensor, str] = {}
        for prefix, model in models.items():
            for name, parameter in named_shards(model).items():
                self.names.setdefault(parameter, prefix + name)
        self.groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        for index, group in enumerate(self.groups):
            for position, parameter in enumerate(group["params"]):
                self.names.setdefault(parameter, f"parameter {position} of group {index}")
        for tensor, name in self.names.items():
            if hasattr(tensor, "_fsdp_flattened"):
                raise HarnessError(f"{name} is sharded by FSDP1, whose state cannot be captured; FSDP2's can")
        self._own_parts = set(map(id, [*models.values(), *optimizers, *self.names]))

    def state(self) -> list[Piece]:
        pieces = [piece for key, value in self._other_values() for piece in self._pieces(key, value)]
        group_of = {parameter: index for index, group in enumerate(self.groups) for parameter in group["params"]}
        for parameter, name in self.names.items():
            if parameter in group_of:
                pieces += self._weight(name, names.MASTER, parameter)
                pieces += self._pieces((name, names.GROUP), group_of[parameter])
            else:
                pieces += self._weight(name, names.FROZEN, parameter)
        pieces += self._optimizer_states()
        for prefix, model in self.models.items():
            for name, buffer in persistent_buffers(model).items():
                pieces += self._weight(prefix + name, names.BUFFER, buffer)
        for prefix, average in self.averages.items():
            for name, part in self._parts(average):
                pieces += self._pieces((prefix + name, names.FROZEN), part)
        return pieces

    def _weight(self, name: str, state: str, tensor: torch.Tensor) -> list[Piece]:
        """A quantised one keeps its content in several tensors."""
        parts = parts_of(name, tensor) if wraps_tensors(tensor) and not is_distributed(tensor) else [(name, tensor)]
        return [piece for own, part in parts if torch.is_tensor(part) for piece in self._pieces((own, state), part)]

    def _optimizer_states(self) -> Iterator[Piece]:
        taken = Counter((name, state) for name in self.names.values() for state in names.OWN_STATES)
        # A wrapper may only point to its optimizer's state.
        for holder in {id(own.state): own for own in (*self.optimizers, *self.wrappers)}.values():
            for parameter, states in holder.state.items():
                if not isinstance(parameter, torch.Tensor) or parameter not in self.names:
                    continue
                for key, value in states.items() if isinstance(states, dict) else [("state", states)]:
                    for state, part in self._parts({str(key): value}):
                        # Two optimizers may hold one parameter, and call their states alike.
                        taken[self.names[parameter], state] += 1
                        own_key = self.names[parameter], _numbered(state, taken[self.names[parameter], state])
                        if part is not None:
                            yield from self._pieces(own_key, part)

    def _other_values(self) -> Iterator[tuple[Key, Any]]:
        for index, group in enumerate(self.groups):
            yield from group_options(index, group).items()
        for prefix, model in self.models.items():
            for (name, state), value in extra_states(model).items():
                yield (name.replace(" of ", f" of {prefix}", 1), state), value
        for kind, owners in (
            (names.OPTIMIZER, self.optimizers),
            (names.SCHEDULER, self.schedulers),
            (names.LOSS_SCALER, self.scalers),
        ):
            for number, owner in enumerate(owners, 1):
                for field, part in self._parts(saved_fields(owner)):
                    yield (f"{_numbered(kind[:-1], number)}>", field), part

    def _parts(self, fields: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        for field, value in fields.items():
            yield from parts_and_outline(field, value, self._own_parts)[0].items()

    def _pieces(self, key: Key, value: Any) -> list[Piece]:
        """A plain tensor stays whole: to flatten one in channels-last order would copy it."""
        if not isinstance(value, torch.Tensor):
            return [Piece(key, value, Region(self.rank))]
        if is_distributed(value) and value.ndim and value.numel():
            return pieces_of(key, value, self.rank)
        dense = value.detach().dequantize() if value.is_quantized else local_part(value).to_dense()
        return [Piece(key, dense, Region(self.rank, 0, dense.numel()))]


def unwrapped(module: Any) -> torch.nn.Module:
    """DDP and `torch.compile` put their own names before the model's, and a resumed run may do without them."""
    if isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return unwrapped(module.module)
    return unwrapped(module._orig_mod) if "_orig_mod" in module._modules else module


def saved_fields(owner: Any) -> dict[str, Any]:
    """What its `state_dict()` holds that is not read from the live objects."""
    try:
        saved = dict(owner.state_dict())
    except Exception as error:  # ZeroRedundancyOptimizer, for one, must be consolidated first
        return {"state_dict()": Unreadable(f"<a call that raises {type(error).__name__}>")}
    if not isinstance(owner, torch.optim.Optimizer):
        return {str(field): value for field, value in saved.items() if field != CALLS_OF_A_SCHEDULER}
    fields = {str(field): value for field, value in saved.items() if field not in ("state", "param_groups")}
    return fields | {f"state[{key!r}]": own for key, own in owner.state.items() if not torch.is_tensor(key)}


def _numbered(name: str, number: int) -> str:
    return name if number == 1 else f"{name} {number}"
