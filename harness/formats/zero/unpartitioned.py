"""ZeRO-0, where the model file holds the optimizer's own state."""

from __future__ import annotations

import functools
import hashlib
from pathlib import Path
from typing import Any

import torch

from harness.errors import CheckpointError
from harness.formats.files import stand_ins
from harness.formats.files.stored import AnyTensor, flattened, loaded
from harness.formats.model_file import module_weights
from harness.formats.stamps import STAMP
from harness.formats.zero.tp_rank_state import TpRankState, checked_state, flat_states, not_understood
from harness.scenario.settings import setting
from harness.state.names import MASTER

# The last resort, for a group in which no parameter has a dimension.
_TORCH_SCALARS = {"step", "mu_product", "eta", "mu"}


def zero0_state(model: dict[str, Any]) -> dict[str, Any]:
    """The optimizer's own `state_dict()`. In half precision a wrapper puts the master weights beside it."""
    return model["optimizer"].get("optimizer_state_dict", model["optimizer"])


def read_zero0(file: Path, model: dict[str, Any]) -> TpRankState:
    saved = model.get("optimizer")
    if not isinstance(saved, dict):
        raise CheckpointError(f"{file}: the checkpoint holds no optimizer state")
    inner = zero0_state(model)
    weights = module_weights(model)
    rank_state = TpRankState(inner["param_groups"])
    unnamed = _Unnamed(weights, file)
    for index, group in enumerate(inner["param_groups"]):
        states = [checked_state(inner["state"].get(number, {}), index, file) for number in group["params"]]
        masters = saved["fp32_groups"][index] if "fp32_groups" in saved else None
        names = model[STAMP]["groups"][index] if STAMP in model else group.get("param_names")
        if names is None and "fp32_groups_flat" not in saved:
            names = [unnamed.identify(state, masters and masters[n]) for n, state in enumerate(states)]
        if names is None or any(name not in weights or name in rank_state.group_of for name in names):
            raise _unnamed(file)
        # An optimizer may be given frozen parameters too.
        frozen = set(model[STAMP]["frozen"] if STAMP in model else ())
        rank_state.group_of |= {name: index for name in names if weights[name].numel() and name not in frozen}
        rank_state.shapes |= {name: tuple(weights[name].shape) for name in names}
        if "fp32_groups_flat" in saved:
            _add_fused_group(rank_state, names, saved["fp32_groups_flat"][index], states[0], index, file)
        else:
            _add_group(rank_state, names, masters or [weights[name] for name in names], states, index, file)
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
        flat = {MASTER: flattened(master)}
        for key, value in state.items():
            if isinstance(value, AnyTensor) and key not in counts:
                if value.shape != master.shape:
                    raise not_understood(file, key, index, list(value.shape), list(master.shape))
                flat[key] = flattened(value)
        if name in rank_state.group_of:
            rank_state.add_state(name, state, flat, slice(None), 0, file)


def _add_fused_group(
    rank_state: TpRankState, names: list[str], master: AnyTensor, state: dict[str, Any], index: int, file: Path
) -> None:
    """FusedAdam's wrapper lays a whole group end to end."""
    flat = {MASTER: master} | flat_states(state, len(master), index, file)
    offset = 0
    for name in names:
        size = torch.Size(rank_state.shapes[name]).numel()
        if size:
            rank_state.add_state(name, state, flat, slice(offset, offset + size), 0, file)
        offset += size


class _Unnamed:
    """Finds the one weight that a numbered optimizer entry can belong to, by its master's value or else its shape."""

    def __init__(self, weights: dict[str, AnyTensor], file: Path) -> None:
        self.weights, self.file = weights, file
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
            shapes = {tuple(value.shape) for value in state.values() if isinstance(value, AnyTensor) and value.ndim}
            candidates = self.by_shape.get(shapes.pop(), []) if len(shapes) == 1 else []
        else:
            values = loaded(master)
            found = (names.get(_digest(values.to(dtype)), []) for dtype, names in self.by_value.items())
            candidates = [name for names in found for name in names]
        if len(candidates) != 1:
            raise _unnamed(self.file)
        return candidates[0]


def _digest(tensor: torch.Tensor) -> tuple[torch.Size, bytes]:
    return tensor.shape, hashlib.sha256(tensor.flatten().contiguous().view(torch.uint8).numpy().data).digest()


def _unnamed(file: Path) -> CheckpointError:
    return CheckpointError(
        f"{file}: at ZeRO-0 DeepSpeed saves optimizer state by number, and which parameter each number means cannot "
        "be told here. Load the checkpoint natively and save it again after harness.fixes.apply(), which adds the names"
    )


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
