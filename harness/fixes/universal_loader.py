"""Puts a universal checkpoint's state into a live engine, whatever its stage and its optimizers."""

from __future__ import annotations

import copy
import warnings
from pathlib import Path
from typing import Any

import torch

from harness.checkpoint import pickles
from harness.checkpoint.contents import Scalar
from harness.checkpoint.reading import open_checkpoint
from harness.errors import CheckpointError
from harness.fixes import partitions
from harness.fixes.partitions import MOMENTUM, Master
from harness.state.snapshot import BUFFER, FROZEN, MASTER, OWN_STATES, SCALER_FIELDS, plain


class Loader:
    def __init__(self, engine: Any, folder: Path) -> None:
        """Refuses a checkpoint that does not fit, before anything is changed."""
        self.engine, self.folder = engine, folder
        self.checkpoint = open_checkpoint(folder)
        if self.checkpoint.kind != "universal":
            raise CheckpointError(f"{folder}: load_universal is set, and this checkpoint has not been converted")
        self.base = partitions.base_optimizer(engine.optimizer)
        self.names = {parameter: name for name, parameter in engine.module.named_parameters()}
        self.masters = [
            master
            for master in partitions.masters(engine.optimizer)
            if any(p.requires_grad and partitions.local_size(p) for p in master.parameters)
        ]
        self.trained = {parameter for master in self.masters for parameter in master.parameters}
        self.states: dict[str, list[str]] = {}
        for name, state in self.checkpoint.entries:
            self.states.setdefault(name, []).append(state)
        for parameter, name in self.names.items():
            self._check_fit(name, parameter)

    def load(self, optimizer_states: bool) -> None:
        groups = self._saved_groups() if optimizer_states else {}
        with torch.no_grad():
            for master in self.masters:
                for fragment in master.fragments:
                    shard = self._weights(fragment.parameter)
                    fragment.of(master.tensor.data).copy_(shard[fragment.start : fragment.start + fragment.size])
                if optimizer_states:
                    self._load_states(master, groups[master.group])
            self._refresh_working_weights()
            self._load_frozen_and_buffers()
        if optimizer_states:
            for index, options in groups.items():
                self.base.param_groups[index].update(copy.deepcopy(options))
            self._load_loss_scale()
            for relink in ("_relink_hp_params_optimizer_state", "_move_state_to_backup_optimizer"):
                getattr(self.engine.optimizer, relink, lambda: None)()

    def _check_fit(self, name: str, parameter: Any) -> None:
        shard_map = partitions.shard_map(name, parameter)
        shape = shard_map.shape if shard_map else tuple(getattr(parameter, "ds_shape", parameter.shape))
        if name in self.checkpoint.shapes and tuple(self.checkpoint.shapes[name]) != shape:
            saved = list(self.checkpoint.shapes[name])
            raise CheckpointError(f"{self.folder}: {name} has the shape {saved} there, and {list(shape)} in the model")
        if name not in self.checkpoint.shapes and parameter in self.trained and 0 not in shape:
            raise CheckpointError(f"{self.folder}: it has no weights for {name}")

    def _saved_groups(self) -> dict[int, dict[str, Any]]:
        """Each live group's saved options. Groups are matched by their members, so their order may change."""
        saved_group_of = {name: index for index, members in enumerate(self.checkpoint.members) for name in members}
        matched: dict[int, tuple[int | None, str]] = {}
        for master in self.masters:
            for name in (self.names[p] for p in master.parameters if partitions.local_size(p)):
                saved, first = matched.setdefault(master.group, (saved_group_of.get(name), name))
                if name not in saved_group_of:
                    raise self._misfit(f"{name} was frozen, so it has no optimizer state")
                if saved != saved_group_of[name]:
                    raise self._misfit(
                        f"{first} and {name} were in different groups, and are now both in group {master.group}"
                    )
        groups = {index: self.checkpoint.groups[saved or 0] for index, (saved, _) in matched.items()}
        for index, options in groups.items():
            if bool(options.get("use_muon")) != bool(self.base.param_groups[index].get("use_muon")):
                raise self._misfit(f"group {index} is Muon's on one side only")
        return {index: {k: v for k, v in o.items() if not pickles.holds_foreign(v)} for index, o in groups.items()}

    def _misfit(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.folder}: {cause}. To load the weights alone, pass load_optimizer_states=False")

    def _shard(self, parameter: Any, state: str, whole: torch.Tensor) -> torch.Tensor:
        shard_map = partitions.shard_map(self.names[parameter], parameter)
        return shard_map.split(whole, partitions.tp_rank(self.engine), state) if shard_map else whole.reshape(-1)

    def _weights(self, parameter: Any) -> torch.Tensor:
        name = self.names[parameter]
        return self._shard(
            parameter, MASTER, self.checkpoint.read((name, FROZEN if FROZEN in self.states[name] else MASTER))
        )

    def _load_states(self, master: Master, options: dict[str, Any]) -> None:
        # A rank that has only padding still steps it, so it needs the states and the counts too.
        holders = [fragment.parameter for fragment in master.fragments] or master.parameters[:1]
        names = [self.names[parameter] for parameter in holders]
        keys = [state for state in self.states[names[0]] if state not in OWN_STATES]
        if other := next((name for name in names if set(self.states[name]) != set(self.states[names[0]])), None):
            raise self._misfit(f"{names[0]} and {other} have different states, and ZeRO keeps one set for both")
        live = self.base.state[master.tensor]
        live.clear()
        for key in keys:
            values = [self.checkpoint.entries[name, key]() for name in names]
            if isinstance(values[0], Scalar):
                live[key] = self._scalar(key, names, values, master, options)
            elif key == MOMENTUM and master.whole_momenta:
                if master.fragments:
                    shards = [self._shard(p, key, value).float() for p, value in zip(holders, values, strict=True)]  # type: ignore[arg-type]
                    live[key] = torch.cat(shards).to(master.tensor.device)
            else:
                live[key] = torch.zeros_like(master.tensor, requires_grad=False)
                for fragment, value in zip(master.fragments, values, strict=False):
                    shard = self._shard(fragment.parameter, key, value)  # type: ignore[arg-type]
                    fragment.of(live[key]).copy_(shard[fragment.start : fragment.start + fragment.size])

    def _scalar(self, key: str, names: list[str], values: list[Any], master: Master, options: dict[str, Any]) -> Any:
        value = values[0].value
        for name, other in zip(names, values, strict=True):
            if not isinstance(other, Scalar) or plain(other.value) != plain(value):
                raise self._misfit(f"{key!r} differs between {names[0]} and {name}, and ZeRO keeps one for both")
        # DeepSpeed's kernels count in ints and torch's optimizers in tensors, and a run may move between the two.
        stepper = type(getattr(self.base, "aux_optimizer", None) or self.base).__module__
        if stepper.startswith("torch.optim") and isinstance(value, int):
            value = torch.tensor(float(value))
        if not isinstance(value, torch.Tensor):
            return value
        if stepper.startswith("deepspeed."):
            return int(value)
        on_device = options.get("fused") or options.get("capturable")
        return value.to(master.tensor.device if on_device else "cpu", copy=True)  # a copy each: a step adds in place

    def _refresh_working_weights(self) -> None:
        """Upstream does this itself for ZeRO-1 and 2."""
        stage, optimizer = self.engine.zero_optimization_stage(), self.engine.optimizer
        if stage == 3:
            for index in range(len(optimizer.fp16_groups)):
                optimizer._reassign_or_swap_out_partitioned_parameters(index)
        elif stage == 0:
            for master in self.masters:
                for fragment in master.fragments:
                    fragment.parameter.copy_(fragment.of(master.tensor.data).view_as(fragment.parameter))

    def _load_frozen_and_buffers(self) -> None:
        absent = []
        for parameter, name in self.names.items():
            if parameter in self.trained or not partitions.local_size(parameter):
                continue
            if name not in self.states:
                absent.append(name)
            elif hasattr(parameter, "ds_tensor"):
                part = parameter.ds_tensor.data
                start = torch.distributed.get_rank(self.engine.optimizer.dp_process_group) * len(part)
                values = self._weights(parameter)[start : start + len(part)]
                part[: len(values)].copy_(values)
            else:
                parameter.copy_(self._weights(parameter).view_as(parameter))
        if absent:
            warnings.warn(f"{self.folder} has no weights for the frozen {', '.join(absent[:5])}", RuntimeWarning, 1)
        if not hasattr(self.engine, "_load_universal_checkpoint_buffers"):  # as upstream does from 0.20.3 on
            for name, buffer in self.engine.module.named_buffers():
                if (name, BUFFER) in self.checkpoint.entries:
                    buffer.copy_(self.checkpoint.read((name, BUFFER)))

    def _load_loss_scale(self) -> None:
        """What a dynamic scaler has learnt. Its settings, a static scale and the clip stay as the config gives them."""
        optimizer, saved = self.engine.optimizer, self.checkpoint.loss_scaler
        live = getattr(optimizer, "loss_scaler", None) or getattr(optimizer, "loss_scale_config", None)
        if getattr(saved, "dynamic", False) and (
            getattr(live, "dynamic", False) or getattr(live, "dynamic_loss_scale", False)
        ):
            vars(live).update({name: getattr(saved, name) for name in SCALER_FIELDS})
