"""What `safe_get_full_fp32_param` and `safe_get_full_optimizer_state` give a script. All ranks must ask together."""

from __future__ import annotations

import math
from typing import Any

import torch

from harness.crashes import cause_of
from harness.engines.deepspeed import internals, placement
from harness.engines.deepspeed.capture import Capture
from harness.engines.deepspeed.platform import import_deepspeed
from harness.fixes.patching import overridden
from harness.state import names
from harness.state.pieces import Piece
from harness.state.snapshot import Region

# Each answer is a whole tensor on every rank, so a larger model is only sampled.
_ALL_UP_TO = 1 << 20  # elements
_SAMPLE, _LARGEST_IN_SAMPLE = 8, 1 << 17
_COLLECTIVES = ("all_reduce", "all_gather", "all_gather_into_tensor")

_Question = tuple[str, str]  # a parameter and a state


def getter_of(state: str) -> str:
    return "safe_get_full_fp32_param" if state == names.MASTER else "safe_get_full_optimizer_state"


class Getters:
    def __init__(self, capture: Capture) -> None:
        self.capture = capture
        sizes = {p: math.prod(shape) for p, (shape, _) in capture.placements.items() if p.requires_grad}
        asked = [parameter for parameter, size in sizes.items() if size]
        self.not_compared: list[str] = []
        layout = placement.layout_of(capture.engine)
        if getattr(capture.engine.optimizer, "round_robin_gradients", False) and layout.partitions_state:
            asked = []
            self.not_compared.append(
                "what DeepSpeed's safe_get_full_* functions give: under round_robin_gradients that is other "
                "parameters' values, with or without a load"
            )
        elif sum(sizes.values()) > _ALL_UP_TO:
            small = [parameter for parameter in asked if sizes[parameter] <= _LARGEST_IN_SAMPLE]
            total, asked = len(asked), small[:: math.ceil(len(small) / _SAMPLE) or 1]
            self.not_compared.append(
                f"what DeepSpeed's safe_get_full_* functions give for {total - len(asked)} of {total} parameters: "
                "a large model is sampled"
            )
        self.parameters = {capture.names[parameter]: parameter for parameter in asked}

    def answers(self) -> list[Piece]:
        """Each is this rank's copy of a tensor, or the text of a failure."""
        # DeepSpeed keeps nothing for a TP shard that is empty, and so has no answer on that rank.
        held = {name for name, parameter in self.parameters.items() if _local_size(parameter)}
        questions = [question for question in self._questions() if question[0] in held]
        failures = _from_all_ranks({question: text for question in questions if (text := self._failure(question))})
        return [
            Piece(question, failures[question], Region(self.capture.rank))
            if question in failures
            else self._answer(question)
            for question in questions
        ]

    def _questions(self) -> list[_Question]:
        """The states that lie as the master weights do. The functions cannot address any other."""
        engine = self.capture.engine
        own: dict[_Question, None] = {}
        for master in internals.master_tensors(engine):
            states = [names.MASTER]
            for holder in internals.state_holders(engine):
                held = holder.state.get(master.tensor, {})
                states += [state for state, value in held.items() if _lies_like(master, state, value)]
            owners = [self.capture.names[slot.parameter] for slot in master.slots]
            own |= {(name, state): None for name in owners if name in self.parameters for state in states}
        return sorted(_from_all_ranks(own))

    def _failure(self, question: _Question) -> str | None:
        """Tries without communication: a rank that raised before a collective would leave the others waiting in it."""
        with overridden(import_deepspeed().comm, **dict.fromkeys(_COLLECTIVES, lambda *_, **__: None)):
            try:
                answer = self._ask(question)
            except Exception as error:
                return cause_of(error).partition("\n")[0][:200]
        return "None" if answer is None else None

    def _answer(self, question: _Question) -> Piece:
        shape, shard = self.capture.placements[self.parameters[question[0]]]
        values = self._ask(question).detach().reshape(-1)
        return Piece(question, values, Region(self.capture.rank, 0, len(values), shard), shape)

    def _ask(self, question: _Question) -> Any:
        name, state = question
        getter = getattr(import_deepspeed().utils, getter_of(state))
        return getter(self.parameters[name]) if state == names.MASTER else getter(self.parameters[name], state)


def _local_size(parameter: Any) -> int:
    return getattr(parameter, "ds_numel", parameter.numel())


def _lies_like(master: internals.MasterTensor, state: Any, value: Any) -> bool:
    is_named = isinstance(state, str) and state not in master.whole_states
    return is_named and isinstance(value, torch.Tensor) and value.shape == master.tensor.shape


def _from_all_ranks(own: dict[_Question, Any]) -> dict[_Question, Any]:
    by_rank: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(by_rank, own)
    return {question: value for found in by_rank for question, value in found.items()}
