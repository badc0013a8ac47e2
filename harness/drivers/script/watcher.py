"""Follows one process of the script from step to step, and writes its journal.

It never communicates through the script's process group. It relies on one fact: no rank finishes an update before
every rank has begun the passes for it. So a save that one rank notices as a pass begins is known to all before they
update, and once they have updated, that save is whole and the next has not begun.
"""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from harness.drivers.script import digests, journal, saves
from harness.drivers.script.census import Census
from harness.drivers.script.passes import Forward, Passes
from harness.engines.torch.shards import local_part
from harness.errors import HarnessError
from harness.state import names
from harness.state.pieces import Piece
from harness.state.records import RecordWriter

_PACKAGES = ("torch", "deepspeed", "accelerate", "transformers", "peft", "lightning", "pytorch_lightning")
_POLL_SECONDS = 0.05


class Stepping(NamedTuple):
    optimizer: int  # its id
    rates: list[float]


def _guarded(method: Callable[..., Any]) -> Callable[..., Any]:
    """A fault of the hooks is reported as one, and is not raised into the script."""

    @functools.wraps(method)
    def guarded(watcher: Watcher, *arguments: Any) -> Any:
        try:
            return method(watcher, *arguments)
        except HarnessError as error:
            watcher.stop(journal.HookFailure(str(error)))
        except Exception as error:
            watcher.stop(journal.HookFailure(f"the hooks raised {error!r}", traceback.format_exc()))

    return guarded


class Watcher:
    def __init__(self, folder: Path) -> None:
        self.folder, self.plan, self.census = folder, journal.WatchPlan.read(folder), Census()
        self.is_in_backward = self.has_called_load_state = False
        self._lookout = saves.Lookout(Path(self.plan.out), folder)
        self._is_resumed = self.plan.saved_step is not None
        self._step = self.plan.saved_step or 0  # of the latest update
        self._start_step: int | None = None  # once the whole state has been written
        self._passes = Passes()
        self._depth = 0  # an optimizer may call another
        self._stepping: Stepping | None = None
        self._stepped: set[int] = set()  # the optimizers that have had their turn in this step
        self._update: journal.Update | None = None
        self._first_weights = ""
        self._fixes: list[str] = []
        self._set_generators: list[str] = []
        self._stacks: Any = None
        self._has_joined = self._has_paused = self._has_read_the_save = False

    @_guarded
    def apply_fixes(self, package: str) -> None:
        if self.plan.fixes:
            from harness.fixes import registry

            own = [name for name in self.plan.fixes if registry.record(name).package == package]
            self._fixes += [status.name for status in registry.apply(own) if status.state == "applied"]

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
        self.forget_early_passes()

    def forget_early_passes(self) -> None:
        """They led to no update, and may lie before the save."""
        if self._start_step is None:
            self._passes = Passes()

    @contextlib.contextmanager
    def counting_no_updates(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    @_guarded
    def forward_begins(self, module: torch.nn.Module, arguments: Any) -> Forward | None:
        is_a_trainer = self._stacks is not None and torch.utils.data.get_worker_info() is None
        if self.is_in_backward or not is_a_trainer:  # in a backward pass, it is a recomputation
            return None
        forward = Forward.of(module, arguments)
        if forward and self._may_start() and not self._passes.reached:
            self._look_for_a_save()
            forward.state = self._held_state()
        return forward

    @_guarded
    def forward_ends(self, forward: Forward, result: Any) -> None:
        unreached = [forward]

        def reached(_: Any) -> None:
            if unreached:  # the graph may outlive the step, and must not keep its state alive
                self._passes.reached.add(unreached.pop())

        for tensor in digests.tensors_in(result).values():
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(reached)

    @_guarded
    def backward_begins(self, tensors: Any) -> None:
        self._look_for_a_save()
        self._passes.has_gradients = True
        self._passes.losses += [
            local_part(own).item() for own in digests.tensors_in(tensors).values() if own.numel() == 1
        ]

    @_guarded
    def backward_ends(self) -> None:
        if self._stepping and self._update is None:  # in the optimizer's closure
            self._prepare_update()

    @_guarded
    def update_begins(self, optimizer: Any, has_closure: bool) -> None:
        self._depth += 1
        if self._depth > 1:
            return
        rates = [float(group.get("lr") or 0) for group in optimizer.param_groups]
        if not any(rates) and not has_closure and _has_zeros_for_gradients(optimizer):
            return
        self._stepping = Stepping(id(optimizer), rates)
        if self._start_step is not None and self._step >= self._start_step + self.plan.steps and self._begins_a_step():
            self.stop(journal.Finished())
        if self._passes.has_gradients or not has_closure:
            self._prepare_update()

    @_guarded
    def update_ends(self) -> None:
        self._depth -= 1
        if self._depth or self._stepping is None:
            return
        update = self._update or self._prepare_update()
        self._passes.add_to(update)
        update.generators_after = digests.of_generators()
        if self._start_step is not None:
            update.state = digests.of_state(self.census.state(_rank()))
        self._write(update)
        self._passes, self._update, self._stepping = Passes(), None, None
        if self._may_start():
            self._lookout.begin_after_an_update()
        elif self._start_step is not None and not self._is_resumed and not self._has_paused:
            self._wait_for_the_copy()

    def stop(self, why: journal.Finished | journal.HookFailure) -> None:
        """Does not return. To exit would run the script's handlers, which may save, or make the other ranks fail."""
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):  # the script may have closed or replaced it
                stream.flush()
        self._write(why)
        while True:
            time.sleep(1)

    def _write(self, event: journal.Event) -> None:
        journal.append(self.folder, os.getpid(), event)

    def _may_start(self) -> bool:
        return self._start_step is None and self._step >= self.plan.at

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
        if self._may_start():
            self._lookout.look()

    def _prepare_update(self) -> journal.Update:
        """The last moment at which the state is that from before the update."""
        assert self._stepping is not None
        state = self._passes.state_before or self.census.state(_rank())
        if not self._has_joined:
            self._join(state)
        if _ranks() == 1:  # with more, a faster one may have made this update and saved after it
            self._look_for_a_save()
        if self._may_start() and (self._is_resumed or self._lookout.has_any_rank_seen_one):
            self._start(state)
        if self._begins_a_step():
            self._step, self._stepped = self._step + 1, set()
        self._stepped.add(self._stepping.optimizer)
        update = journal.Update(self._step, digests.fingerprint(state), self._stepping.rates, digests.of_generators())
        if self._start_step is not None and _ranks() > 2:
            update.gradient_norm, update.gradient_rounding = digests.norm_and_rounding(self.census.ddp_gradients())
        self._update = update
        return update

    def _join(self, state: list[Piece]) -> None:
        self._has_joined, self._first_weights = True, digests.of_weights(state)
        versions = {name: str(sys.modules[name].__version__) for name in _PACKAGES if name in sys.modules}
        device = "cuda" if torch.cuda.is_initialized() else "cpu"
        layout, regroups = self.census.layout(_ranks()), any(piece.part for piece in state)
        self._write(journal.Joined(_rank(), _ranks(), *layout, device, versions, self._fixes, regroups))

    def _start(self, state: list[Piece]) -> None:
        self._start_step, self._stepped = self._step, set()
        RecordWriter(self.folder, _rank()).finish(journal.START, state)
        start = journal.RankStart(
            self._step,
            digests.of_state(state),
            left_out=digests.unreadable(state) + self.census.left_out(),
            has_read_the_save=self._has_read_the_save,
            set_generators=self._set_generators,
            have_weights_moved=self._is_resumed or digests.of_weights(state) != self._first_weights,
            has_called_load_state=self.has_called_load_state,
            warnings=[] if self._is_resumed else self.census.round_as_after_a_load(),
        )
        self._write(start)

    def _wait_for_the_copy(self) -> None:
        self._has_paused = True
        self._write(journal.Paused(self._lookout.saved_files()))
        while not (self.folder / journal.COPIED).exists():
            time.sleep(_POLL_SECONDS)


def _has_zeros_for_gradients(optimizer: Any) -> bool:
    """torch.distributed.checkpoint steps a new optimizer so, at a rate of 0, only to make it allocate its state."""
    gradients = [own.grad for group in optimizer.param_groups for own in group["params"] if own.grad is not None]
    return bool(gradients) and not any(local_part(gradient).any() for gradient in gradients)


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _rank() -> int:
    return torch.distributed.get_rank() if _is_distributed() else 0


def _ranks() -> int:
    return torch.distributed.get_world_size() if _is_distributed() else 1
