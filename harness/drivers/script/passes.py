"""The forward and backward passes that lead to an update."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import Any

import torch

from harness.drivers.script import digests
from harness.drivers.script.journal import Update
from harness.state.pieces import Piece

_numbers = itertools.count()


@dataclass(eq=False)
class Forward:
    """One call of a model. It belongs to the step only if a backward pass reaches it, as none does in an evaluation."""

    inputs: str
    samples: list[str]
    sample_shape: list[int]
    is_training: bool
    generators: dict[str, str]
    state: list[Piece] | None = None  # before the call, if the step may turn out to be the first after the save
    number: int = field(default_factory=lambda: next(_numbers))

    @classmethod
    def of(cls, module: torch.nn.Module, arguments: Any) -> Forward | None:
        """None for a call that no gradient can reach."""
        tensors = digests.tensors_in(arguments)
        if not any(tensor.requires_grad for tensor in itertools.chain(tensors.values(), module.parameters())):
            return None
        inputs = {path: own for path, own in tensors.items() if own.grad_fn is None}
        inputs = {path: own for path, own in inputs.items() if not isinstance(own, torch.nn.Parameter)}
        # A loss module gets the labels, which are no samples.
        samples, shape = digests.of_samples(inputs) if len(inputs) == len(tensors) else ([], [])
        digest = digests.of_inputs(inputs) if inputs else ""
        return cls(digest, samples, shape, module.training, digests.of_generators())


@dataclass
class Passes:
    """Those since the last update."""

    reached: set[Forward] = field(default_factory=set)
    losses: list[float] = field(default_factory=list)
    has_gradients: bool = False

    @property
    def forwards(self) -> list[Forward]:
        return sorted(self.reached, key=lambda forward: forward.number)

    @property
    def state_before(self) -> list[Piece] | None:
        return next((forward.state for forward in self.forwards if forward.state is not None), None)

    def add_to(self, update: Update) -> None:
        forwards = self.forwards
        update.inputs, update.losses = [forward.inputs for forward in forwards], self.losses
        update.samples = [sample for forward in forwards for sample in forward.samples]
        update.sample_shapes = [forward.sample_shape for forward in forwards if forward.samples]
        if forwards:
            update.is_training, update.generators_before = forwards[0].is_training, forwards[0].generators
