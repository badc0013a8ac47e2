"""Forward and backward over one global batch, in one process."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from harness.bounds import rounding
from harness.bounds.arithmetic import Dithering, Fp32WhereNeeded
from harness.crashes import cause_of
from harness.errors import HarnessError
from harness.state import allocator
from harness.state.names import BUFFER, FROZEN, WORKING
from harness.state.snapshot import Snapshot
from harness.state.stretches import all_cores_in_each_operation, map_chunks
from harness.workload.experts import routed_layers
from harness.workload.tasks import Batch, Task, describe_parameters


@dataclass
class Pass:
    loss: float
    norm: float  # of the raw gradient
    gradients: dict[str, torch.Tensor]  # times `factor`, they are unscaled and clipped; in fp64 that factor is 1
    factor: float
    summands: dict[str, float]  # of each gradient, the sum of the micro-batches' largest elements, clipped
    squares: dict[str, float]  # of each clipped gradient's length
    unused: set[str]  # the parameters that no micro-batch's loss depends on
    buffers: dict[str, torch.Tensor]  # as DP rank 0 leaves them
    drew_random_numbers: bool  # from torch's generator, whether or not they mattered
    scores: dict[str, torch.Tensor]  # of each layer with experts: [DP rank, micro-batch, token, expert]


class Models:
    """The scenario's model in one process: in fp64, and in the working precision. Each has weights only in a pass."""

    def __init__(self, task: Task, device: torch.device) -> None:
        self.task, self.device = task, device
        # Every weight is replaced. A user's model may draw other things from the generator, and so must draw these too.
        with _WithoutInitialising() if task.is_built_in else contextlib.nullcontext():
            self.working = task.build_model(0)
        self.parameters = describe_parameters(self.working)
        self.top_k = {name: layer.top_k for name, layer in routed_layers(self.working).items()}
        aliases: dict[torch.Tensor, list[str]] = {}
        for name, buffer in self.working.named_buffers(remove_duplicate=False):
            aliases.setdefault(buffer, []).append(name)
        self._buffer_names = list(aliases.values())
        self._filled = {parameter.name for parameter in self.parameters if 0 not in parameter.shape}
        self._empty(self.working)
        allocator.give_back_freed_memory()
        self.exact = copy.deepcopy(self.working.to(device)).double()
        for parameter in self.working.parameters():
            parameter.data = parameter.data.to(task.dtype)
        self._lacks_fp64 = False
        self.is_known_to_repeat = task.is_built_in

    def run(
        self,
        model: nn.Module,
        state: Snapshot,
        batches: list[list[Batch]],
        clip: float,
        *,
        loss_scale: float = 1.0,
        dither: torch.Generator | None = None,
        seed: int = 0,
        routes: dict[str, torch.Tensor] | None = None,
    ) -> Pass:
        """`routes` are shaped as `Pass.scores`, and say where each token goes."""
        try:
            return self._run(model, state, batches, clip, loss_scale, dither, seed, routes or {})
        except Exception as error:
            if self.task.is_built_in or isinstance(error, MemoryError | torch.OutOfMemoryError):
                raise
            if model is self.exact and not self._lacks_fp64:
                self._lacks_fp64 = True
                return self.run(
                    model, state, batches, clip, loss_scale=loss_scale, dither=dither, seed=seed, routes=routes
                )
            precision = "fp64" if model is self.exact else self.task.scenario.precision
            raise HarnessError(
                f"the reference has to run this model in one process, on a CPU and in {precision}, and there it "
                f"raises {cause_of(error)}"
            ) from error
        finally:
            self._empty(model)

    def _run(
        self,
        model: nn.Module,
        state: Snapshot,
        batches: list[list[Batch]],
        clip: float,
        loss_scale: float,
        dither: torch.Generator | None,
        seed: int,
        routes: dict[str, torch.Tensor],
    ) -> Pass:
        """Splits the batch as the engine does, since a layer such as BatchNorm makes that matter."""

        def given(values: torch.Tensor) -> torch.Tensor:
            values = values.to(self.device)
            if not values.is_floating_point() or model is self.working:
                return values
            return rounding.dithered(values, self.task.dtype, dither) if dither else values.double()

        trained = {}
        with all_cores_in_each_operation():
            for name, parameter in model.named_parameters():
                if name in self._filled:
                    weight = state[name, WORKING if parameter.requires_grad else FROZEN]
                    parameter.data = given(weight).to(parameter.dtype)
                    if parameter.requires_grad:
                        trained[name] = parameter
        count, loss = len(batches) * len(batches[0]), 0.0
        layers = {name: layer for name, layer in routed_layers(model).items() if name in routes}
        scores = {name: torch.zeros(own.shape, dtype=torch.float64) for name, own in routes.items()}
        seeded = self._seed(seed)
        with (
            _Totals(trained, with_summands=model is self.exact and not dither) as totals,
            all_cores_in_each_operation(),
        ):
            for rank, own_batches in reversed(list(enumerate(batches))):  # rank 0 last, so that its buffers remain
                self._load_buffers(model, state, given)
                for index, batch in enumerate(own_batches):
                    for name, layer in layers.items():
                        layer.routes = routes[name][rank, index].to(self.device)
                    columns = tuple(map(given, batch))
                    with self._arithmetic(model, dither):
                        share = self.task.loss(model, columns) / count
                        (share * loss_scale).backward()
                    loss += share.item()
                    for name, layer in layers.items():
                        assert layer.scores is not None
                        scores[name][rank, index] = layer.scores
        drew = not all(map(torch.equal, seeded, self._generator_states()))
        unused = trained.keys() - totals.sums.keys()
        sums = {name: totals.sums[name] if name in totals.sums else torch.zeros_like(trained[name]) for name in trained}
        squares = {name: sum(map_chunks(rounding.square_sum, total)) for name, total in sums.items()}
        norm = sum(squares.values()) ** 0.5 / loss_scale
        factor = clip_factor(norm, clip) / loss_scale
        is_fp64 = model is self.exact
        buffers = model.named_buffers(remove_duplicate=False)
        return Pass(
            loss,
            norm,
            {name: (total.mul_(factor) if is_fp64 else total).cpu() for name, total in sums.items()},
            1.0 if is_fp64 else factor,
            {name: totals.summands.get(name, 0.0) * factor for name in sums},
            {name: square * factor**2 for name, square in squares.items()},
            unused,
            {name: buffer.to("cpu", copy=True) for name, buffer in buffers if (name, BUFFER) in state.values},
            drew,
            scores,
        )

    def _empty(self, model: nn.Module) -> None:
        for name, parameter in model.named_parameters():
            parameter.grad = None
            if name in self._filled:
                parameter.data = parameter.new_empty(0)

    def _seed(self, seed: int) -> list[torch.Tensor]:
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        return self._generator_states()

    def _generator_states(self) -> list[torch.Tensor]:
        states = [torch.default_generator.get_state()]
        if self.device.type == "cuda":
            states.append(torch.cuda.get_rng_state())
        return states

    def _load_buffers(self, model: nn.Module, state: Snapshot, given: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Moving or casting a model splits a buffer that has two names. The state then lists both, and else one."""
        for names in self._buffer_names:
            listed = {name: given(state[name, BUFFER]).clone() for name in names if (name, BUFFER) in state.values}
            for name in names if listed else []:
                module, _, attribute = name.rpartition(".")
                setattr(model.get_submodule(module), attribute, listed.get(name, next(iter(listed.values()))))

    def _arithmetic(self, model: nn.Module, dither: torch.Generator | None) -> contextlib.ExitStack:
        modes = contextlib.ExitStack()
        if model is self.exact and self._lacks_fp64:
            modes.enter_context(Fp32WhereNeeded())
        if dither:
            modes.enter_context(Dithering(self.task.dtype, dither))
        return modes


class _WithoutInitialising(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (nn.init.kaiming_uniform_, nn.init.normal_):
            return kwargs["tensor"]
        return func(*args, **kwargs or {})


class _Totals(contextlib.ExitStack):
    """Takes each parameter's gradient as a backward pass makes it, so that the pass holds no second set of them."""

    def __init__(self, parameters: dict[str, nn.Parameter], with_summands: bool) -> None:
        super().__init__()
        self.sums: dict[str, torch.Tensor] = {}
        self.summands: dict[str, float] = {}
        self._taken: set[int] = set()
        self.with_summands = with_summands
        for name, parameter in parameters.items():
            self.callback(parameter.register_post_accumulate_grad_hook(functools.partial(self._take, name)).remove)

    def _take(self, name: str, parameter: torch.Tensor) -> None:
        if parameter.grad is None:
            return
        part, parameter.grad = parameter.grad.to_dense(), None
        if self.with_summands:
            self.summands[name] = self.summands.get(name, 0.0) + rounding.peak(part)
        if name in self.sums:
            self.sums[name] += part
        elif part.untyped_storage().data_ptr() in self._taken:  # two gradients may be views of one tensor
            self.sums[name] = part.clone(memory_format=torch.contiguous_format)
        else:
            self.sums[name] = part.contiguous()
            self._taken.add(part.untyped_storage().data_ptr())


def clip_factor(norm: float, clip: float) -> float:
    return min(1.0, clip / (norm + 1e-6)) if clip else 1.0
