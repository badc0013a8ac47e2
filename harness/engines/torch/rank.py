"""One rank of FSDP2 or DDP. `engines.engine` says what each part does."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from harness.engines.torch import checkpoint, wrapping
from harness.engines.torch.keys_read import KeysRead
from harness.engines.torch.live_run import LiveRun, new_model
from harness.engines.torch.optimizer_setup import make_optimizer, make_scheduler
from harness.engines.torch.own_optimizers import whole
from harness.engines.torch.semantics import STEPS
from harness.errors import HarnessError
from harness.optimizers import family_of
from harness.scenario import parallelism
from harness.scenario.paths import step_folder
from harness.stages import stage
from harness.state.groups import in_groups
from harness.state.pieces import Piece
from harness.state.records import Call
from harness.state.snapshot import Region
from harness.workload.tasks import Task, describe_parameters


class TorchRank:
    def __init__(self, task: Task, phase: int, rank: int, device: torch.device) -> None:
        self.task, self.scenario, self.index, self.rank, self.device = task, task.scenario, phase, rank, device
        self.phase, self.clip = self.scenario.phases[phase], self.scenario.clip_in(phase)
        self.model = task.build_model(phase)
        self.elements = sum(parameter.numel() for parameter in self.model.parameters())
        self.notes: list[str] = []
        self.not_compared: list[str] = []
        self.steps: int | None = None  # as the script counts them, if it does
        self._norm: float | None = None
        self._keys_read = KeysRead(self.scenario, phase, describe_parameters(self.model))
        self._on_call: Callable[[Call], None] = lambda call: None

    def pieces_of_new_model(self) -> list[Piece]:
        return new_model(self.model, self.rank)

    def prepare(self) -> None:
        self.model.to(self.device)
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad and not parameter.numel():
                parameter.requires_grad_(False)  # under DDP too, whose saves FSDP2 may load
                if self.phase.engine == "fsdp2":
                    self.notes.append(f"FSDP2 raises on a gradient of no elements, so the harness froze {name}")

    def new_optimizer(self) -> torch.optim.Optimizer:
        kernels = self.scenario.kernels
        in_halves = kernels == "native" or (kernels == "auto" and self.device.type == "cuda")
        return make_optimizer(self.scenario, self.model, in_halves, lambda call: self._on_call(call))

    def torch_scheduler(self, optimizer: Any) -> Any:
        spec, ticks = self.scenario.scheduler, self.phase.ranks if self.scenario.prepares_scheduler else 1
        return spec and make_scheduler(spec, optimizer, ticks)

    def build(self) -> None:
        module = wrapping.wrap(self.task, self.model, self.phase.layout, self.device)
        optimizer = self.new_optimizer()
        self.adopt(module, optimizer, self.torch_scheduler(optimizer))
        self.steps = 0

    def adopt(self, module: torch.nn.Module, optimizer: Any, scheduler: Any) -> None:
        """Takes what was built: the module to call, and the optimizer without a front end's wrapper."""
        with stage("capturing", "harness"):
            found, declared = wrapping.layout_of(module), replace(self.phase.layout, accumulate=1)
            if found != declared:
                raise HarnessError(f"{found} runs, and the scenario says {declared}")
            self.module, self.optimizer, self.scheduler = module, optimizer, scheduler
            self.state = LiveRun(self.rank, self.model, optimizer, scheduler, self.task.dtype)

    def step(self, batches: Iterable[Any], loss_of: Callable[[Any, Any], torch.Tensor]) -> None:
        # FSDP2 casts the weights as it gathers them. DDP has no mixed precision of its own.
        autocasts = self.phase.engine == "ddp" and self.task.dtype != torch.float32
        for number, batch in enumerate(batches, 1):
            with wrapping.reducing(self.module, number == self.phase.accumulate):
                with torch.autocast(self.device.type, torch.bfloat16, enabled=autocasts):
                    loss = loss_of(self.module, batch)
                (loss / self.phase.accumulate).backward()
        if self.clip:
            self.note_norm(wrapping.clip_gradients(self.model, self.clip))
        self.optimizer.step()
        if self.scheduler is not None:
            self.scheduler.step()
        self.optimizer.zero_grad()
        self.steps = (self.steps or 0) + 1

    def note_norm(self, norm: torch.Tensor) -> None:
        """Of the gradient that has just been clipped. All ranks call it together."""
        self._norm = float(whole(norm))

    def save(self, folder: Path) -> None:
        steps = self.steps or 0
        is_stateless = all(
            group.type == "SGD" and not group.options.get("momentum") for group in self.scenario.optimizer
        )
        if not (self.optimizer.state or is_stateless):
            self.notes.append(checkpoint.NOT_STEPPED)
        checkpoint.save(folder / step_folder(steps), self.module, self.optimizer, self.scheduler, steps)

    def load(self, folder: Path, tag: str | None) -> None:
        self.steps = checkpoint.load(folder, self.module, self.optimizer, self.scheduler, self.phase.load, self.notes)

    def keys_read(self) -> list[Piece]:
        self.not_compared += self._keys_read.not_compared()
        return self._keys_read.pieces(self.rank)

    def round_as_after_a_load(self) -> None:
        """It always does."""

    def pieces(self) -> list[Piece]:
        counters = [] if self.steps is None else [Piece(STEPS, self.steps, Region(self.rank))]
        pieces = counters + self.state.pieces()
        if parallelism.regroups(self.scenario):  # so that the scheduler's lists are keyed as a pipeline's are
            return in_groups(pieces, range(len(self.scenario.optimizer)))
        return pieces

    def answers(self) -> list[Piece]:
        return []  # `full_tensor` reads the very tensors that are captured

    def gradient_norm(self) -> float | None:
        return self._norm

    def watch(self, on_gradients: Callable[[Iterable[Piece]], None], on_call: Callable[[Call], None]) -> None:
        specs = self.scenario.optimizer
        groups = [index for index, spec in enumerate(specs) if not family_of(spec.type).intake]

        def before_step(*_: Any) -> None:
            with stage("capturing", "harness"):
                on_gradients(self.state.gradients(groups))

        self.optimizer.register_step_pre_hook(before_step)
        if self.rank == 0:  # every rank makes the same calls, on whole matrices
            self._on_call = on_call

    def classes(self) -> tuple[str, str]:
        parts = [self.optimizer, *getattr(self.optimizer, "parts", [])]
        return type(self.module).__name__, " > ".join(dict.fromkeys(type(part).__name__ for part in parts))
