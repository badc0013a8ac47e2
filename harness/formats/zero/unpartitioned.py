"""ZeRO-0, where the model file holds the optimizer's own state."""

from __future__ import annotations

import functools
import hashlib
import itertools
from pathlib import Path
from typing import Any

import torch

from harness.errors import CheckpointError
from harness.formats.files import stand_ins
from harness.formats.files.stored import AnyTensor, flattened, loaded
from harness.formats.model_file import module_weights
from harness.formats.stamps import STAMP
from harness.formats.zero.partitioned import flat_states
from harness.formats.zero.states import checked_state, is_scalar, shaped_like
from harness.formats.zero.tp_rank_state import TpRankState
from harness.scenario.settings import setting
from harness.state.names import MASTER
from harness.state.stretches import byte_view

# The last resort, for a group in which no parameter has a dimension.
_TORCH_SCALARS = {"step", "mu_product", "eta", "mu"}


def zero0_state(model: dict[str, Any]) -> dict[str, Any]:
    """The optimizer's own `state_dict()`. In half precision a wrapper puts the master weights beside it."""
    saved = model["optimizer"]
    return saved.get("optimizer_state_dict") or saved.get("base_optimizer_state") or saved


def read_zero0(file: Path, model: dict[str, Any]) -> TpRankState:
    saved = model.get("optimizer")
    if not isinstance(saved, dict):
        raise CheckpointError(f"{file}: the checkpoint holds no optimizer state")
    try:
        return _read_by_name(file, model)
    except _UnnamedError:
        return _read_by_number(file, model)


def read_all_zero0(files: list[tuple[Path, dict[str, Any]]]) -> list[TpRankState]:
    """The stages of a pipeline, or the EP ranks: either all by name, or all by number."""
    states = [read_zero0(file, model) for file, model in files]
    return [_read_by_number(*own) for own in files] if any(state.unnamed for state in states) else states


class _UnnamedError(Exception):
    """Which parameter a numbered state belongs to cannot be told."""


def _read_by_number(file: Path, model: dict[str, Any]) -> TpRankState:
    """Enough to compare two such checkpoints, or to load the weights alone."""
    saved, inner = model["optimizer"], zero0_state(model)
    rank_state = TpRankState(inner["param_groups"])
    rank_state.unnamed = (
        f"{file}: at ZeRO-0 DeepSpeed saves optimizer state by number, and which parameter each number means cannot "
        "be told here. Load the checkpoint natively and save it again after harness.fixes.apply(), which adds the names"
    )
    for index, group in enumerate(inner["param_groups"]):
        masters = saved["fp32_groups"][index] if "fp32_groups" in saved else []
        masters = [saved["fp32_groups_flat"][index]] if "fp32_groups_flat" in saved else masters
        for number, master in itertools.zip_longest(group["params"], masters):
            state = checked_state(inner["state"].get(number, {}), index, file)
            state |= {} if master is None else {MASTER: master}
            rank_state.loose |= {(f"<tensor {number} of the optimizer>", key): value for key, value in state.items()}
    for name, weight in module_weights(model).items():
        if weight.numel():
            rank_state.add_whole((name, MASTER), weight, file)
    return rank_state


def _read_by_name(file: Path, model: dict[str, Any]) -> TpRankState:
    saved, inner = model["optimizer"], zero0_state(model)
    frozen = set(model[STAMP]["frozen"] if STAMP in model else ())  # an optimizer may be given those too
    weights = module_weights(model)
    rank_state = TpRankState(inner["param_groups"])
    unnamed = _Unnamed(weights)
    for index, group in enumerate(inner["param_groups"]):
        states = [checked_state(inner["state"].get(number, {}), index, file) for number in group["params"]]
        masters = saved["fp32_groups"][index] if "fp32_groups" in saved else None
        names = model[STAMP]["groups"][index] if STAMP in model else group.get("param_names")
        if names is None and "fp32_groups_flat" not in saved:
            names = [unnamed.identify(state, masters and masters[n]) for n, state in enumerate(states)]
        if names is None or any(name in rank_state.group_of for name in names):
            raise _UnnamedError
        is_fused = "fp32_groups_flat" in saved
        if any(name not in weights and (is_fused or name not in frozen) for name in names):
            raise _UnnamedError
        kept = [position for position, name in enumerate(names) if name in weights]  # a frozen one may be left out
        names = [names[position] for position in kept]
        rank_state.group_of |= {name: index for name in names if weights[name].numel() and name not in frozen}
        rank_state.shapes |= {name: tuple(weights[name].shape) for name in names}
        if is_fused:
            _add_fused_group(rank_state, names, saved["fp32_groups_flat"][index], states[0], index, file)
            continue
        rank_state.numbers |= {name: group["params"][position] for name, position in zip(names, kept, strict=True)}
        own = [masters[position] for position in kept] if masters else [weights[name] for name in names]
        _add_group(rank_state, names, own, [states[position] for position in kept], index, file)
    return rank_state


def _add_group(
    rank_state: TpRankState,
    names: list[str],
    masters: list[AnyTensor],
    states: list[dict[str, Any]],
    index: int,
    file: Path,
) -> None:
    # Beside a parameter of no dimensions a count looks like a moment, so the group's other parameters tell them apart.
    shaped = [state for state, master in zip(states, masters, strict=True) if master.ndim]
    counts = {key for state in shaped for key, value in state.items() if getattr(value, "ndim", 0) == 0}
    counts = counts if shaped else _TORCH_SCALARS
    for name, master, state in zip(names, masters, states, strict=True):
        if name in rank_state.group_of:
            shape = tuple(master.shape)
            alike = {key: value for key, value in shaped_like(state, shape).items() if shape or key not in counts}
            rank_state.add_whole((name, MASTER), master, file)
            flat = {key: flattened(value) for key, value in alike.items()}
            rank_state.add_state(name, state, flat, slice(None), 0, file)
            rank_state.add_loose(name, {key: state[key] for key in state if key not in alike}, shape, index, file)


def _add_fused_group(
    rank_state: TpRankState, names: list[str], master: AnyTensor, state: dict[str, Any], index: int, file: Path
) -> None:
    """FusedAdam's wrapper lays a whole group end to end."""
    flat = {MASTER: master} | flat_states(rank_state, f"<all of group {index}>", state, len(master), index, file)
    offset = 0
    for name in names:
        size = torch.Size(rank_state.shapes[name]).numel()
        if size:
            rank_state.add_state(name, state, flat, slice(offset, offset + size), 0, file)
        offset += size


class _Unnamed:
    """Finds the one weight that a numbered optimizer entry can belong to, by its master's value or else its shape."""

    def __init__(self, weights: dict[str, AnyTensor]) -> None:
        self.weights = weights
        self.by_shape: dict[tuple[int, ...], list[str]] = {}
        for name, weight in weights.items():
            self.by_shape.setdefault(tuple(weight.shape), []).append(name)

    @functools.cached_property
    def by_value(self) -> dict[torch.dtype, dict[Any, list[str]]]:
        names: dict[torch.dtype, dict[Any, list[str]]] = {}
        for name, weight in self.weights.items():
            names.setdefault(weight.dtype, {}).setdefault(_digest(loaded(weight)), []).append(name)
        return names

    def identify(self, state: dict[str, Any], master: AnyTensor | None) -> str:
        if master is None:
            shapes: set[Any] = {getattr(value, "shape", None) for value in state.values() if not is_scalar(value)}
            candidates = self.by_shape.get(shapes.pop(), []) if len(shapes) == 1 else []
        else:
            values = loaded(master)
            found = (names.get(_digest(values.to(dtype)), []) for dtype, names in self.by_value.items())
            candidates = [name for names in found for name in names]
        if len(candidates) != 1:
            raise _UnnamedError
        return candidates[0]


def _digest(tensor: torch.Tensor) -> tuple[torch.Size, bytes]:
    return tensor.shape, hashlib.sha256(byte_view(tensor).numpy().data).digest()


def loss_scaler_of(model: dict[str, Any]) -> Any:
    """ZeRO-0's loss scale as the object that ZeRO-1, 2 and 3 expect."""
    saved, config = model["optimizer"], setting(model, "ds_config.fp16", {})
    if not saved.get("dynamic_loss_scale"):
        scaler = stand_ins.LossScaler()
        vars(scaler).update(cur_scale=saved.get("cur_scale", 1.0), dynamic=False)
        return scaler
    scaler = stand_ins.DynamicLossScaler()
    hysteresis = config.get("hysteresis", 2)
    vars(scaler).update(
        {name: saved[name] for name in ("cur_scale", "cur_iter", "last_overflow_iter", "scale_factor", "scale_window")},
        cur_hysteresis=saved.get("cur_hysteresis", hysteresis),
        delayed_shift=hysteresis,
        consecutive_hysteresis=config.get("consecutive_hysteresis", False),
        min_scale=config.get("min_loss_scale", 1),
        raise_error_at_min_scale=True,
        dynamic=True,
        dtype=torch.float16,
    )
    return scaler
