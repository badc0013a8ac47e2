"""One rank of a DeepSpeed engine. `engines.engine` says what each part does."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from harness.engines.deepspeed import (
    cpu_adam,
    experts,
    internals,
    muon,
    older_releases,
    pipelines,
    placement,
    saved_state,
    ulysses,
)
from harness.engines.deepspeed.capture import Capture, model_as_built
from harness.engines.deepspeed.config import engine_config
from harness.engines.deepspeed.getters import Getters
from harness.engines.deepspeed.ops import uses_native_kernels
from harness.engines.deepspeed.optimizer_setup import set_up_optimizer
from harness.engines.deepspeed.platform import import_deepspeed
from harness.errors import HarnessError
from harness.optimizers import family_of
from harness.scenario import parallelism
from harness.scenario.models import HuggingFace, Moe
from harness.scenario.parameters import assign_groups
from harness.stages import stage, under_test
from harness.state.pieces import Piece
from harness.state.records import Call
from harness.workload.layers import LayeredModel
from harness.workload.schedulers import build_scheduler
from harness.workload.tasks import Task, describe_parameters


class DeepSpeedRank:
    def __init__(self, task: Task, phase: int, rank: int, device: torch.device) -> None:
        self.task, self.scenario, self.index, self.rank, self.device = task, task.scenario, phase, rank, device
        self.phase = self.scenario.phases[phase]
        older_releases.require_tp(self.phase)
        muon.require_support(self.scenario, self.phase)
        self.is_native = uses_native_kernels(self.scenario)
        self.model = self._build_model()
        self.parameters = describe_parameters(self.model)
        self.elements = sum(math.prod(parameter.shape) for parameter in self.parameters)
        self.is_pipeline = parallelism.is_pipeline(self.scenario, phase)
        self.notes: list[str] = []
        self.not_compared: list[str] = []

    def pieces_of_new_model(self) -> list[Piece]:
        return model_as_built(self.model, self.rank)

    def prepare(self) -> None:
        if not self.phase.zero_init:
            self.model.to(self.device)  # first, since Adagrad makes its state beside the weights as it is built
        self.optimizer = set_up_optimizer(self.scenario, self.index, self.model, self.is_native, self._held)
        self.config = engine_config(self.scenario, self.index, self.elements, self.optimizer.section)
        self.not_compared += self.optimizer.not_compared

    @property
    def has_torch_scheduler(self) -> bool:
        return self.scenario.scheduler is not None and not self.scenario.scheduler.is_deepspeeds

    def torch_scheduler(self, optimizer: Any) -> Any:
        spec, ticks = self.scenario.scheduler, self.phase.ranks if self.scenario.prepares_scheduler else 1
        return spec and build_scheduler(spec, optimizer, ticks)

    def build(self) -> None:
        self._given = self._as_a_script_has_it()
        micro_batch = self.config["train_micro_batch_size_per_gpu"]
        engine, *_ = import_deepspeed().initialize(
            model=self._given,
            mpu=ulysses.register(self.model, self.phase.sp, micro_batch) if self.phase.sp > 1 else None,
            optimizer=self.optimizer.client,
            model_parameters=self.optimizer.parameters,
            lr_scheduler=self.torch_scheduler if self.has_torch_scheduler else None,
            config=self.config,
        )
        self.adopt(engine)

    def adopt(self, engine: Any, outer_scheduler: Any = None) -> None:
        """Takes the engine that was built. `outer_scheduler` is one that the driver steps."""
        with stage("capturing", "harness"):
            self._require_as_declared(engine)
            group_of = None
            if parallelism.regroups(self.scenario):
                groups = assign_groups(self.scenario, self.parameters)
                group_of = {name: index for index, names in enumerate(groups) for name in names}
                self._require_whole_model(engine)
            self.engine, self.capture = engine, Capture(engine, group_of)
            self.capture.outer_scheduler = outer_scheduler
            self._watch_saves()

    def step(self, batches: Iterable[Any], loss_of: Callable[[Any, Any], torch.Tensor]) -> None:
        if self.is_pipeline:
            assert isinstance(self.model, LayeredModel)
            pipelines.train_batch(self.engine, self.model, batches, loss_of)
            return
        sp, sp_rank = self.phase.sp, self.phase.layout.coordinates(self.rank).sp
        for batch in batches:
            if sp > 1:
                self.engine.backward(loss_of(ulysses.SequencePart(self.engine, sp, sp_rank), batch) / sp)
            else:
                self.engine.backward(loss_of(self.engine, batch))
            self.engine.step()

    def save(self, folder: Path) -> None:
        self.engine.save_checkpoint(str(folder))

    def load(self, folder: Path, tag: str | None) -> None:
        self.engine.load_checkpoint(str(folder), **({"tag": tag} if tag else {}), **self.load_keywords())

    def load_keywords(self) -> dict[str, bool]:
        """Those of `load_checkpoint` that the phase does not leave at their defaults."""
        load, keywords = self.phase.load, {}
        if not load.optimizer_states:
            keywords["load_optimizer_states"] = False
        if not load.scheduler_states:
            keywords["load_lr_scheduler_states"] = False
        if load.module_only:
            keywords["load_module_only"] = True
        return keywords

    def round_as_after_a_load(self) -> None:
        if cpu_adam.forget_powers(self.engine):
            self.notes.append(cpu_adam.NOTE)

    def pieces(self) -> list[Piece]:
        return self.capture.state()

    def answers(self) -> list[Piece]:
        if not self.phase.zero:  # which keeps every tensor whole, and has no such getters
            return []
        getters = Getters(self.capture)
        self.not_compared += getters.not_compared
        return getters.answers()

    def gradient_norm(self) -> float | None:
        norm = self.engine.get_global_grad_norm()
        return None if norm is None else float(norm)

    def watch(self, on_gradients: Callable[[Iterable[Piece]], None], on_call: Callable[[Call], None]) -> None:
        groups = self.scenario.optimizer
        if self.capture.group_numbers:
            groups = [groups[number] for number in self.capture.group_numbers]
        masters = {
            master.tensor: master
            for master in internals.master_tensors(self.engine)
            if not (master.group < len(groups) and family_of(groups[master.group].type).intake)
        }
        for stepper in internals.steppers(self.engine):
            stepper.register_step_pre_hook(functools.partial(self._before_step, masters, on_gradients))
        if parallelism.has_experts(self.scenario):
            experts.RouteWatcher(self.engine, self.phase.layout, self.rank, on_gradients)
        muon.watch_newton_schulz(self.scenario, self.engine, on_call, in_fp32=not self.is_native)

    def classes(self) -> tuple[str, str]:
        """Of the engine and of the optimizers that really ran."""
        inner = internals.inner_optimizer(self.engine)
        parts = [self.engine.optimizer, inner, getattr(inner, "aux_optimizer", None)]
        optimizers = dict.fromkeys(type(part).__name__ for part in parts if part is not None)
        return type(self.engine).__name__, " > ".join(optimizers)

    def _before_step(
        self,
        masters: dict[torch.Tensor, internals.MasterTensor],
        on_gradients: Callable[[Iterable[Piece]], None],
        optimizer: Any,
        arguments: tuple[Any, ...],
        keywords: dict[str, Any],
    ) -> None:
        with stage("capturing", "harness"):
            for group in optimizer.param_groups:
                for tensor in group["params"]:
                    if tensor in masters:
                        on_gradients(self.capture.gradients(masters[tensor], keywords))

    def _watch_saves(self) -> None:
        """Another release of DeepSpeed may save something that capture has never heard of."""
        save = self.engine.checkpoint_engine.save

        def watched(state_dict: Any, path: str) -> Any:
            holds_only_weights = Path(path).name.startswith("layer_")  # of a pipeline's layer, or of an expert
            for key in () if holds_only_weights else saved_state.other_keys(state_dict):
                self.not_compared.append(f"{key!r} in {Path(path).name}: the harness does not know where it lives")
            return save(state_dict, path)

        self.engine.checkpoint_engine.save = watched

    def _as_a_script_has_it(self) -> torch.nn.Module:
        if self.is_pipeline:
            assert isinstance(self.model, LayeredModel)
            return pipelines.as_pipeline(self.model, self.phase.pp)
        if isinstance(self.scenario.model, Moe):
            ep, dp_rank = self.phase.ep, self.phase.layout.coordinates(self.rank).dp
            is_strided = self.config.get("use_data_before_expert_parallelism")
            experts.put_in_moe_layers(self.model, ep, dp_rank // (self.phase.dp // ep) if is_strided else dp_rank % ep)
        elif self.task.hf and parallelism.uses_autoep(self.scenario):
            self.task.hf.put_back_blocks(self.model)
        return self.model

    def _held(self) -> dict[str, Any]:
        return {name: parameter for parameter, name in placement.GlobalNames(self._given).of_parameters.items()}

    def _require_as_declared(self, engine: Any) -> None:
        found = f"{placement.layout_of(engine)} in {engine.get_data_types()[0]}"
        declared = f"{replace(self.phase.layout, accumulate=1)} in {self.task.dtype}"
        if found != declared:
            raise HarnessError(f"the engine is {found}, and the scenario says {declared}")

    def _require_whole_model(self, engine: Any) -> None:
        """A parameter that no rank has would be missing from every record alike."""
        by_rank: list[Any] = [None] * self.phase.ranks
        torch.distributed.all_gather_object(by_rank, set(placement.GlobalNames(engine.module).of_parameters.values()))
        if odd := set().union(*by_rank) ^ {parameter.name for parameter in self.parameters}:
            raise HarnessError(
                f"the ranks together do not hold the scenario's model: they differ from it in {min(odd)}"
            )

    def _build_model(self) -> torch.nn.Module:
        if not self.phase.zero_init:
            return self.task.build_model(self.index)
        # The config gives the dtype. As an argument, older releases ignore it on a processor without fp16.
        config = engine_config(self.scenario, self.index, 1, None)
        if not isinstance(self.scenario.model, HuggingFace):
            with under_test("zero.Init"), import_deepspeed().zero.Init(config_dict_or_path=config):
                return self.task.build_model(self.index)
        # Transformers cannot draw the weights of a partitioned layer, and zero.Init does not move a model's buffers.
        model = self.task.build_model(self.index).to(self.device)
        for parameter in model.parameters():
            parameter.data = parameter.data.to(self.task.dtype)
        with under_test("zero.Init"):
            import_deepspeed().zero.Init(module=model, config_dict_or_path=config)
        return model
