"""Follows one process of the script from step to step, and writes its journal.

It never communicates through the script's process group. It relies on one fact: no rank finishes an update before
every rank has begun the backward pass for it. So a save that one rank notices as its backward pass begins is known to
all before they update, and once they have updated, that save is whole and the next has not begun.
"""

from __future__ import annotations

import faulthandler
import functools
import gc
import os
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from harness.drivers.script import digests, journal, saves
from harness.drivers.script.census import Census
from harness.errors import HarnessError
from harness.state import names
from harness.state.pieces import Piece
from harness.state.records import RecordWriter

_PACKAGES = ("torch", "deepspeed", "accelerate", "transformers", "peft", "lightning", "pytorch_lightning")
_POLL_SECONDS = 0.02


@dataclass(eq=False)
class Forward:
    """One call of a model. It belongs to the step only if a backward pass reaches it, as none does in an evaluation."""

    inputs: str
    samples: list[str]
    sample_shape: list[int]
    is_training: bool
    generators: dict[str, str]
    state: list[Piece] | None  # before the call, if the step may turn out to be the first after the save
    number: int


class Stepping(NamedTuple):
    optimizer: int  # its id
    rates: list[float]


@dataclass
class Pending:
    """What has happened since the last update."""

    forwards: set[Forward] = field(default_factory=set)
    losses: list[float] = field(default_factory=list)
    has_gradients: bool = False


def _guarded(method: Callable[..., Any]) -> Callable[..., Any]:
    """A fault of the hooks is reported as one, and is not raised into the script."""

    @functools.wraps(method)
    def guarded(watcher: Watcher, *arguments: Any) -> Any:
        try:
            return method(watcher, *arguments)
        except HarnessError as error:
            watcher.stop(journal.Problem(str(error)))
        except Exception as error:
            watcher.stop(journal.Problem(f"the hooks raised {error!r}", traceback.format_exc()))

    return guarded


class Watcher:
    def __init__(self, folder: Path) -> None:
        self.folder, self.plan, self.census = folder, journal.Plan.read(folder), Census()
        self.out = Path(self.plan.out)
        self.is_in_backward = False
        self.step = self.plan.saved_step or 0  # of the latest update
        self.start_step: int | None = None  # once the whole state has been written
        self._pending = Pending()
        self._calls = 0
        self._depth = 0  # an optimizer may call another
        self._stepping: Stepping | None = None
        self._stepped: set[int] = set()  # the optimizers that have had their turn in this step
        self._update: journal.Update | None = None
        self._files: saves.Listing | None = None  # as they were after the last update
        self._fixes: list[str] = []
        self._set_generators: list[str] = []
        self._stacks: Any = None
        self._has_joined = self._has_paused = self._has_read_the_save = False

    @_guarded
    def apply_fixes(self) -> None:
        if self.plan.fixes:
            from harness import fixes

            self._fixes = [status.name for status in fixes.apply(self.plan.fixes) if status.state == "applied"]

    @_guarded
    def offer_stacks(self) -> None:
        if self._stacks is None:
            self._stacks = (self.folder / f"stack-{os.getpid()}.txt").open("w")
            faulthandler.register(journal.STACK_SIGNAL, self._stacks, all_threads=False)

    def generator_was_set(self) -> None:
        if not self._has_joined:
            self._set_generators.append(digests.of_cpu_generator())

    def save_was_read(self) -> None:
        """Any pass before the load was a warm-up."""
        self._has_read_the_save = True
        if self.start_step is None:
            self._pending = Pending()

    @_guarded
    def forward_begins(self, module: torch.nn.Module, arguments: Any) -> Forward | None:
        if self.is_in_backward or self._stacks is None:  # a recomputation; a process with no optimizer
            return None
        tensors = dict(digests.tensors_in(arguments))
        if not any(tensor.requires_grad for own in (tensors.values(), module.parameters()) for tensor in own):
            return None
        inputs = {path: own for path, own in tensors.items() if own.grad_fn is None}
        inputs = {path: own for path, own in inputs.items() if not isinstance(own, torch.nn.Parameter)}
        # A loss module gets the labels, which are no samples.
        samples, shape = digests.of_samples(inputs) if len(inputs) == len(tensors) else ([], [])
        state = self._held_state() if self._may_start() and not self._pending.forwards else None
        self._calls += 1
        return Forward(
            digests.of_inputs(inputs), samples, shape, module.training, digests.of_generators(), state, self._calls
        )

    @_guarded
    def forward_ends(self, forward: Forward, result: Any) -> None:
        unreached = [forward]

        def reached(_: Any) -> None:
            if unreached:  # the graph may outlive the step, and must not keep its state alive
                self._pending.forwards.add(unreached.pop())

        for _, tensor in digests.tensors_in(result):
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(reached)

    @_guarded
    def backward_begins(self, tensors: Any) -> None:
        self._look_for_a_save()
        self._pending.has_gradients = True
        self._pending.losses += [own.item() for _, own in digests.tensors_in(tensors) if own.numel() == 1]

    @_guarded
    def backward_ends(self) -> None:
        if self._stepping and self._update is None:  # in the optimizer's closure
            self._prepare_update()

    @_guarded
    def update_begins(self, optimizer: Any, has_closure: bool) -> None:
        self._depth += 1
        rates = [float(group.get("lr") or 0) for group in optimizer.param_groups]
        if self._depth > 1 or (not any(rates) and not has_closure and _has_zeros_for_gradients(optimizer)):
            return
        self._stepping = Stepping(id(optimizer), rates)
        if self.start_step is not None and self.step >= self.start_step + self.plan.steps and self._begins_a_step():
            self.stop(journal.Finished())
        if not self._pending.has_gradients and not has_closure:
            self._look_for_a_save()
        if self._pending.has_gradients or not has_closure:
            self._prepare_update()

    @_guarded
    def update_ends(self) -> None:
        self._depth -= 1
        if self._depth or self._stepping is None:
            return
        if self._update is None:
            self._look_for_a_save()
            self._prepare_update()
        update = self._described_update()
        update.generators_after = digests.of_generators()
        if self.start_step is not None:
            update.state = digests.of_state(self.census.state(_rank()))
        self._write(update)
        self._pending, self._update, self._stepping = Pending(), None, None
        if self.plan.saved_step is None and self.start_step is None:
            self._files = saves.listing(self.out)
        elif self.plan.saved_step is None and not self._has_paused:
            self._wait_for_the_copy()

    def stop(self, why: journal.Finished | journal.Problem) -> None:
        """Does not return. To exit would run the script's handlers, which may save, or make the other ranks fail."""
        self._write(why)
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        while True:
            time.sleep(1)

    def _write(self, event: journal.Event) -> None:
        journal.append(self.folder, os.getpid(), event)

    def _may_start(self) -> bool:
        return self.start_step is None and (self.plan.saved_step is not None or self.step >= self.plan.at)

    def _begins_a_step(self) -> bool:
        return not self._stepped or (self._stepping is not None and self._stepping.optimizer in self._stepped)

    def _held_state(self) -> list[Piece]:
        """A forward pass may change a buffer. All else stays as it is until the update."""
        return [
            piece._replace(value=piece.value.clone())
            if piece.key[1] == names.BUFFER and isinstance(piece.value, torch.Tensor)
            else piece
            for piece in self.census.state(_rank())
        ]

    def _look_for_a_save(self) -> None:
        if self._may_start() and self._files is not None and saves.saved_since(self.out, self._files):
            (self.folder / f"{journal.SAVE_NOTICE}-{self.step}").touch()

    def _forwards(self) -> list[Forward]:
        return sorted(self._pending.forwards, key=lambda forward: forward.number)

    def _prepare_update(self) -> None:
        """The last moment at which the state is that from before the update."""
        if not self._has_joined:
            self._join()
        held = next((forward.state for forward in self._forwards() if forward.state is not None), None)
        state = held or self.census.state(_rank())
        is_after_a_save = (self.folder / f"{journal.SAVE_NOTICE}-{self.step}").exists()
        if self._may_start() and (self.plan.saved_step is not None or is_after_a_save):
            self._start(state)
        if self._begins_a_step():
            self.step, self._stepped = self.step + 1, set()
        assert self._stepping is not None
        self._stepped.add(self._stepping.optimizer)
        self._update = journal.Update(
            self.step, digests.fingerprint(state), self._stepping.rates, digests.of_generators()
        )

    def _described_update(self) -> journal.Update:
        update, forwards = self._update, self._forwards()
        assert update is not None
        update.inputs, update.losses = [forward.inputs for forward in forwards], self._pending.losses
        update.samples = [sample for forward in forwards for sample in forward.samples]
        update.sample_shapes = [forward.sample_shape for forward in forwards if forward.samples]
        if forwards:
            update.is_training, update.generators_before = forwards[0].is_training, forwards[0].generators
        for forward in forwards:
            forward.state = None
        return update

    def _join(self) -> None:
        self._has_joined = True
        gc.collect()  # a model that the script has discarded is no part of its state
        ranks = torch.distributed.get_world_size() if _is_distributed() else 1
        versions = {name: str(sys.modules[name].__version__) for name in _PACKAGES if name in sys.modules}
        device = "cuda" if torch.cuda.is_initialized() else "cpu"
        self._write(journal.Joined(_rank(), ranks, *self.census.layout(ranks), device, versions, self._fixes))

    def _start(self, state: list[Piece]) -> None:
        self.start_step, self._stepped = self.step, set()
        RecordWriter(self.folder, _rank()).finish(journal.START, state)
        left_out = digests.unreadable(state) + self.census.left_out()
        digested = digests.of_state(state)
        self._write(journal.Start(self.step, digested, left_out, self._has_read_the_save, self._set_generators))

    def _wait_for_the_copy(self) -> None:
        self._has_paused = True
        self._write(journal.Paused(saves.saved_since(self.out, self._files or {})))
        while not (self.folder / journal.COPIED).exists():
            time.sleep(_POLL_SECONDS)


def _has_zeros_for_gradients(optimizer: Any) -> bool:
    """torch.distributed.checkpoint steps a new optimizer so, at a rate of 0, only to make it allocate its state."""
    gradients = [own.grad for group in optimizer.param_groups for own in group["params"] if own.grad is not None]
    return bool(gradients) and not any(gradient.any() for gradient in gradients)


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _rank() -> int:
    return torch.distributed.get_rank() if _is_distributed() else 0
