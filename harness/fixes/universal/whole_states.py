"""States that do not lie element for element beside their weights: factors, preconditioners, codes and their scales.

They can go only from an engine that steps each parameter whole, as ZeRO-0 does, to another such engine.
"""

from __future__ import annotations

import io
from typing import Any

import torch

from harness.fixes import partitions
from harness.formats.contents import Checkpoint
from harness.formats.zero.states import checked_state
from harness.formats.zero.unpartitioned import zero0_state
from harness.optimizers.families import elementwise
from harness.state.names import OWN_STATES

# By an option that only it has, the second moment of torch's Adafactor and of Transformers'.
_ADAFACTORS = {"beta2_decay": "variance", "relative_step": "exp_avg_sq"}


def steps_whole_parameters(engine: Any) -> bool:
    is_flat = partitions.is_partitioned(engine) or hasattr(engine.optimizer, "fp32_groups_flat")
    return not is_flat and engine.autotp_size() <= 1


def obstacle(engine: Any, checkpoint: Checkpoint) -> str | None:
    """Why the optimizer's state cannot go into this engine, if it cannot."""
    if steps_whole_parameters(engine):
        return checkpoint.immovable or _unfactored(checkpoint)
    if checkpoint.immovable:
        return checkpoint.immovable
    owner, key = next(iter(checkpoint.other_states), None) or _square_preconditioner(checkpoint) or (None, None)
    if key is None:
        return None
    layout = f"ZeRO-{engine.zero_optimization_stage()}" if engine.autotp_size() <= 1 else "TP"
    if engine.pipeline_parallelism and not engine.zero_optimization():
        layout = "a pipeline in half precision"
    return (
        f"{checkpoint.folder}: state {key!r} of {owner} belongs to the whole parameter, and {layout} hands the "
        "optimizer only parts of it. Such a state can go on at ZeRO-0 without TP"
    )


def _unfactored(checkpoint: Checkpoint) -> str | None:
    """A partition is a vector, so Adafactor keeps all of its second moment. For a matrix it would look for factors."""
    states = checkpoint.state_names()
    for options, members in zip(checkpoint.groups, checkpoint.members, strict=True) if checkpoint.is_flat else ():
        key = next((key for option, key in _ADAFACTORS.items() if option in options), None)
        for name in members:
            if len(checkpoint.shapes.get(name, ())) > 1 and key in states[name]:
                return (
                    f"{checkpoint.folder}: state {key!r} of {name} is Adafactor's for a flat partition of "
                    f"ZeRO-{checkpoint.zero}, and for a whole matrix Adafactor keeps factors in its place"
                )
    return None


def _square_preconditioner(checkpoint: Checkpoint) -> tuple[str, str] | None:
    """One of a square matrix has that matrix's shape. But it is symmetric, which no state of each element is."""
    if checkpoint.is_flat or checkpoint.tp > 1:
        return None
    holders: dict[str, list[str]] = {}
    for name, key in checkpoint.entries:
        if key not in (*OWN_STATES, *elementwise.FAMILY.states):
            holders.setdefault(key, []).append(name)
    for key, names in holders.items():
        are_square = all(len(shape := checkpoint.shapes[name]) == 2 and shape[0] == shape[1] > 1 for name in names)
        if are_square and not checkpoint.scalar((names[0], key)):
            matrix = checkpoint.read((names[0], key)).double()
            if matrix.min() < matrix.max() and (matrix - matrix.T).norm() < 1e-3 * matrix.norm():
                return names[0], key
    return None


class WholeStates:
    """Goes through the optimizer's own `load_state_dict`, which may rebuild its objects."""

    def __init__(self, engine: Any, checkpoint: Checkpoint, model_file: dict[str, Any], names: dict[Any, str]) -> None:
        self.base = partitions.base_optimizer(engine.optimizer)
        saved = zero0_state(model_file)
        self.rest = _copied({key: value for key, value in saved.items() if key not in ("state", "param_groups")})
        numbered = {number for group in saved["param_groups"] for number in group["params"]}
        self.shared = _copied({key: value for key, value in saved["state"].items() if key not in numbered})
        others: dict[Any, dict[str, Any]] = {}
        for master in partitions.masters(engine.optimizer):
            name = names.get(master.parameters[0], "")
            state = saved["state"].get(checkpoint.numbers.get(name), {})
            checked = checked_state(state, master.group, checkpoint.model_files[0])
            unset = {key: None for key, value in state.items() if value is None}
            others[master.tensor] = unset | {k: v for k, v in checked.items() if (name, k) in checkpoint.other_states}
        self.others = dict(zip(others, _copied(list(others.values())), strict=True))  # in one, as they may share

    def load(self) -> None:
        """Call it once the live states have the rest, and the groups their options."""
        base = self.base
        tensors = [tensor for group in base.param_groups for tensor in group["params"]]
        number_of = {tensor: number for number, tensor in enumerate(tensors)}
        states = {tensor: base.state.get(tensor, {}) | self.others.get(tensor, {}) for tensor in tensors}
        groups = [group | {"params": [number_of[tensor] for tensor in group["params"]]} for group in base.param_groups]
        by_number = {number_of[tensor]: dict(state) for tensor, state in states.items() if state}
        base.load_state_dict(self.rest | {"state": self.shared | by_number, "param_groups": groups})
        if type(base).state_dict is not torch.optim.Optimizer.state_dict:
            return  # what it saves need not be what it steps with
        for tensor, state in states.items():
            if state and tensor in base.state:
                base.state[tensor] = _as_saved(base.state[tensor], state)


def _copied(value: Any) -> Any:
    """Off the mapped file. `deepcopy` fails on some subclasses of Tensor that can be pickled, such as torchao's."""
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def _as_saved(loaded: Any, saved: Any) -> Any:
    """Undoes what torch's loader does to a state: it gives every tensor the weights' type, and garbles text."""
    if type(loaded) is torch.Tensor and type(saved) is torch.Tensor and loaded.shape == saved.shape:
        is_cast = loaded.dtype != saved.dtype and loaded.is_floating_point()
        return saved.to(loaded.device) if is_cast else loaded
    if type(loaded) is dict and isinstance(saved, dict):
        return {key: _as_saved(value, saved[key]) if key in saved else value for key, value in loaded.items()}
    if type(loaded) in (list, tuple) and type(saved) is type(loaded) and len(loaded) == len(saved):
        return type(loaded)(map(_as_saved, loaded, saved))
    return saved if isinstance(loaded, str) and isinstance(saved, str) else loaded
