"""Puts a checkpoint's state into a live engine, whatever the layouts of the two and whatever its optimizers."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from harness.deepspeed_names import SCALER_FIELDS
from harness.fixes import kernels, partitions
from harness.fixes.adagrad_state import fresh_state
from harness.fixes.muon import scaled_momentum
from harness.fixes.partitions import MOMENTUM, Fragment, Master
from harness.fixes.patching import warn
from harness.fixes.universal import frozen_weights
from harness.fixes.universal.fit import Fit
from harness.fixes.universal.model_file import ModelFile
from harness.fixes.universal.own_part import OwnPart, zeros
from harness.fixes.universal.placement import Placement
from harness.fixes.universal.whole_states import WholeStates
from harness.formats.contents import Checkpoint, Scalar
from harness.formats.model_file import saved_name
from harness.state.names import MASTER


class Options(NamedTuple):
    strict: bool
    optimizer_states: bool
    scheduler_states: bool
    custom_load_fn: Callable[..., Any] | None

    @classmethod
    def of(cls, keywords: dict[str, Any]) -> Options:
        """From those of `load_checkpoint`."""
        resumes = not keywords.get("load_module_only", False)
        return cls(
            keywords.get("load_module_strict", True),
            resumes and keywords.get("load_optimizer_states", True),
            resumes and keywords.get("load_lr_scheduler_states", True),
            keywords.get("custom_load_fn"),
        )


class Loader:
    def __init__(self, fix: str, engine: Any, checkpoint: Checkpoint, options: Options) -> None:
        """Reads this rank's part, or refuses a checkpoint that does not fit. Changes nothing. Ranks may disagree."""
        self.fix, self.engine, self.checkpoint, self.options = fix, engine, checkpoint, options
        placement = Placement(engine, {*checkpoint.shapes, *checkpoint.header["module"]}, checkpoint.tied_layers)
        self.own_part = OwnPart(engine, checkpoint, placement)
        self.base = partitions.base_optimizer(engine.optimizer)
        self.masters = [
            master
            for master in partitions.masters(engine.optimizer)
            if any(p.requires_grad and partitions.local_size(p) for p in master.parameters)
        ]
        # DeepSpeed calls it for its own checkpoints only.
        self.custom_load_fn = options.custom_load_fn if checkpoint.kind == "native" else None
        fit = self.fit = Fit(fix, engine, checkpoint, self.masters, placement)
        self.names = fit.names
        self.model_file = ModelFile(engine, checkpoint, placement)
        fit.check_weights(options.strict)
        if not self.custom_load_fn:
            fit.check_rest_of_module(options.strict, self.model_file.module)
        self.groups = fit.saved_groups() if options.optimizer_states else {}
        kinds = [fit.shared_states(master) if options.optimizer_states else {} for master in self.masters]
        if fit.is_regrouped and options.scheduler_states and engine.lr_scheduler is not None:
            self.model_file.take_schedules_of(fit.schedule_order())
        elif options.optimizer_states and options.scheduler_states:
            fit.check_scheduler()
        self.weights = [self._read_weights(master) for master in self.masters]
        self.states = [self._read_states(master, own) for master, own in zip(self.masters, kinds, strict=True)]
        self.frozen = {
            parameter: self._saved_weights(parameter, *frozen_weights.own_run(parameter)) for parameter in fit.frozen()
        }
        has_others = options.optimizer_states and checkpoint.other_states
        self.whole_states = WholeStates(engine, checkpoint, self.model_file.content, self.names) if has_others else None
        self.module_state = self._read_module_state() if self.custom_load_fn else None

    def _read_weights(self, master: Master) -> list[tuple[Fragment, torch.Tensor]]:
        held = [fragment for fragment in master.fragments if self.names[fragment.parameter] in self.checkpoint.shapes]
        flat = zeros(master.tensor.numel(), master.tensor.dtype)
        return [(fragment, self._read(fragment.of(flat), fragment, MASTER)) for fragment in held]

    def _read(self, flat: torch.Tensor, fragment: Fragment, state: str) -> torch.Tensor:
        name = self.names[fragment.parameter]
        state = self.fit.weights_state(name) if state == MASTER else state
        return self.own_part.fill(flat, fragment.parameter, name, state, fragment.start)

    def _saved_weights(self, parameter: Any, start: int, stop: int) -> torch.Tensor:
        if start >= stop:
            return torch.empty(0, dtype=parameter.dtype, device="cpu")
        name = self.names[parameter]
        return self.own_part.fetcher(parameter, name, self.fit.weights_state(name))(start, stop)

    def _read_states(self, master: Master, kinds: dict[str, Scalar | None]) -> dict[str, Scalar | torch.Tensor]:
        """Every tensor is a flat copy on the CPU."""
        states: dict[str, Scalar | torch.Tensor] = {}
        for key, scalar in kinds.items():
            if scalar is not None:
                states[key] = scalar
            elif key == MOMENTUM and master.whole_momenta:
                sizes = [fragment.parameter.numel() for fragment in master.fragments]
                if sizes:
                    flat = states[key] = zeros(sum(sizes), torch.float32)
                    for fragment, matrix in zip(master.fragments, flat.split(sizes), strict=True):
                        self._read(matrix, fragment._replace(start=0), key)
            else:
                flat = states[key] = zeros(master.tensor.numel(), self._dtype_of_state(master, key))
                for fragment in master.fragments:
                    self._read(fragment.of(flat), fragment, key)
        return states

    def _dtype_of_state(self, master: Master, key: str) -> torch.dtype:
        """That of the live weights, unless the optimizer chose another: for codes, or to save memory."""
        name, group = self.fit.first_holder(master), self.base.param_groups[master.group]
        saved = self.fit.dtype_of(name, key)
        is_made_by_zero = self.checkpoint.is_flat and group.get("use_muon")  # in the type of its gradients
        is_chosen = kernels.is_users(self.base) and not is_made_by_zero and saved != self.fit.dtype_of(name, MASTER)
        if is_chosen or not saved.is_floating_point:
            return saved
        # DeepSpeed's CPU Adam may keep fp32 moments beside bf16 weights.
        is_wide = getattr(kernels.stepper(self.base), "fp32_optimizer_states", False)
        return torch.float32 if is_wide else master.tensor.dtype

    def _read_module_state(self) -> dict[str, Any]:
        """The module's `state_dict` as a save at this layout would hold it. ZeRO-3 saves its parameters empty."""
        parameters = {saved_name(n): p for n, p in self.engine.module.named_parameters(remove_duplicate=False)}
        state = copy.copy(self.model_file.module)
        for name, value in state.items():
            parameter = parameters.get(name)
            if parameter is not None and self.names[parameter] in self.checkpoint.shapes:
                weights = self._saved_weights(parameter, 0, parameter.numel())
                state[name] = weights.to(parameter.dtype).view(parameter.shape)
            else:
                state[name] = copy.deepcopy(value)
        return state

    def load(self) -> None:
        if hasattr(self.engine.optimizer, "_wait_for_offload_copies"):
            self.engine.optimizer._wait_for_offload_copies()
        if self.custom_load_fn:
            self.custom_load_fn(src=self.module_state, dst=self.engine.module)
        with torch.no_grad():
            for master, weights, states in zip(self.masters, self.weights, self.states, strict=True):
                if not self.custom_load_fn or master.tensor is not master.parameters[0]:
                    _load_weights(master, weights)
                if self.options.optimizer_states:
                    self._load_states(master, states)
            self._refresh_working_weights()
            if not self.custom_load_fn or self.engine.zero_optimization_stage() >= 2:
                self._load_frozen()
            if not self.custom_load_fn:
                self.model_file.load_buffers()
                self.model_file.load_extra_states()
        if self.options.optimizer_states:
            for index, options in self.groups.items():
                live = self.base.param_groups[index]
                live.update(kernels.resumed_options(self.fix, self.base, live, copy.deepcopy(options)))
            if self.whole_states:
                self.whole_states.load()
            self._load_loss_scale()
            for relink in ("_relink_hp_params_optimizer_state", "_move_state_to_backup_optimizer"):
                getattr(self.engine.optimizer, relink, lambda: None)()

    def _load_states(self, master: Master, states: dict[str, Scalar | torch.Tensor]) -> None:
        live = self.base.state[master.tensor]
        live.clear()
        group, saved_group = self.base.param_groups[master.group], self.groups[master.group]
        if not states and type(self.base) is torch.optim.Adagrad:
            live.update(fresh_state(self.base, group, master.tensor))
        if "exp_avg" in states and "step" in saved_group and kernels.counts_in_states(self.base):
            states = {"step": Scalar(saved_group["step"])} | states
        has_momentum = group.get("use_muon") and MOMENTUM in states and master.fragments
        if has_momentum and self.fit.dtype_of(self.names[master.fragments[0].parameter], MOMENTUM) == torch.float16:
            scaled_momentum.note_fp16_momentum(self.base, getattr(self.checkpoint.loss_scaler, "cur_scale", 1))
        for key, saved in states.items():
            if isinstance(saved, Scalar):
                live[key] = kernels.resumed_scalar(self.base, group, key, saved.value, master.tensor.device)
            elif key == MOMENTUM and master.whole_momenta:
                live[key] = saved.to(master.tensor.device)
            elif master.tensor.is_contiguous():
                live[key] = saved.view(master.tensor.shape).to(master.tensor.device)
            else:  # a fused kernel wants the strides of its weights, such as channels_last
                live[key] = torch.empty_like(master.tensor, dtype=saved.dtype).copy_(saved.view(master.tensor.shape))

    def _refresh_working_weights(self) -> None:
        """Where ranks must exchange them, that comes later."""
        stage, optimizer = self.engine.zero_optimization_stage(), self.engine.optimizer
        if stage == 3:
            for index in range(len(optimizer.fp16_groups)):
                optimizer._reassign_or_swap_out_partitioned_parameters(index)
        elif stage == 0 and not partitions.is_partitioned(self.engine):
            for master in self.masters:
                flat = master.tensor.data.reshape(-1)
                for fragment in master.fragments:
                    fragment.parameter.copy_(fragment.of(flat).view(fragment.parameter.shape))

    def _load_frozen(self) -> None:
        for parameter, saved in self.frozen.items():
            frozen_weights.load(parameter, saved)
        left, folder = self.fit.left_frozen, self.checkpoint.folder
        for reason in dict.fromkeys(left.values()):
            names = [name for name in left if left[name] == reason]
            more = f" and {len(names) - 5} more" if len(names) > 5 else ""
            warn(self.fix, f"{folder} {reason} the frozen {', '.join(names[:5])}{more}, left as it was built")

    def _load_loss_scale(self) -> None:
        """What a dynamic scaler has learnt. Its settings, a static scale and the clip stay as the config gives them."""
        optimizer, saved = self.engine.optimizer, self.checkpoint.loss_scaler
        clip = self.engine.gradient_clipping()
        if self.engine.zero_optimization_stage() in (1, 2) and self.checkpoint.clip not in (None, clip):
            warn(
                self.fix, f"the config's clip of {clip} is used, where DeepSpeed takes the saved {self.checkpoint.clip}"
            )
        live = getattr(optimizer, "loss_scaler", None) or getattr(optimizer, "loss_scale_config", None)
        if getattr(saved, "dynamic", False) and (
            getattr(live, "dynamic", False) or getattr(live, "dynamic_loss_scale", False)
        ):
            vars(live).update({name: getattr(saved, name) for name in SCALER_FIELDS})


def _load_weights(master: Master, weights: list[tuple[Fragment, torch.Tensor]]) -> None:
    tensor = master.tensor.data
    for fragment, saved in weights:
        if fragment.size == tensor.numel():  # it need not be contiguous
            tensor.copy_(saved.view(tensor.shape))
        else:
            fragment.of(tensor).copy_(saved)
