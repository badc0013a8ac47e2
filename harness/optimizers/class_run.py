"""One step of an optimizer class, from a captured state, in a given precision."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch

from harness.bounds import rounding
from harness.crashes import cause_of
from harness.errors import HarnessError
from harness.optimizers import family_of
from harness.optimizers.group_step import GroupStep, IncompleteState
from harness.results import Difference
from harness.state.names import MASTER, OWN_STATES, Key, group_name
from harness.state.values import parts_of, plain


def run_class(
    step: GroupStep,
    states: dict[str, dict[str, Any]],
    gradients: dict[str, torch.Tensor],
    dtype: torch.dtype,
    options: dict[str, Any],
    dither: torch.Generator | None = None,
) -> dict[Key, Any]:
    """The new master weight and states of each parameter in `gradients`, and what the step wrote to their group."""
    weights = {name: torch.nn.Parameter(states[name][MASTER].to(dtype, copy=True)) for name in gradients}
    optimizer = step.build(list(weights.values()))
    own_options = optimizer.param_groups[0]
    own_options.update(copy.deepcopy(options))
    own_options.update({name: False for name in ("fused", "capturable") if options.get(name)})
    started_with = {name: plain(value) for name, value in own_options.items() if name != "params"}
    for name, weight in weights.items():
        weight.grad = _rounded_at_random(gradients[name], dtype, dither)
        given = functools.partial(_given, weight, dither, family_of(step.type).is_users)
        if own := _optimizers_state(step, name, states[name], given):
            optimizer.state[weight] = own
    _step(step, optimizer, dtype)
    after = {name: {MASTER: weight.detach(), **_parts(optimizer.state[weight])} for name, weight in weights.items()}
    after[group_name(step.index)] = {
        name: value if isinstance(value, torch.Tensor) else plain(value)
        for name, value in own_options.items()
        if name not in ("params", *step.scheduled)
        and value is not None
        and (name not in started_with or plain(value) != started_with[name])
    }
    return {(name, key): value for name, own in after.items() for key, value in own.items()}


def _optimizers_state(step: GroupStep, name: str, captured: dict[str, Any], given: Callable[[Any], Any]) -> Any:
    forms = [step.forms[name, state] for state in captured if (name, state) in step.forms]
    nested = {part for form in forms for part in form.parts}
    own = {state: given(value) for state, value in captured.items() if state not in (*OWN_STATES, *nested)}
    return own | {form.state: form.filled(lambda part: given(captured[part])) for form in forms}


def _given(weight: torch.Tensor, dither: torch.Generator | None, is_users: bool, value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        # Compiled kernels count in ints, torch's optimizers in tensors.
        return torch.tensor(float(value)) if isinstance(value, int) and not is_users else value
    is_scalar = value.ndim == 0
    if not value.is_floating_point() or (is_scalar and weight.ndim):
        return value.clone()
    if is_users and value.dtype != torch.float32:  # the class has chosen this type itself
        return value.clone()
    is_count = is_scalar and value == value.round()  # which has no rounding
    return _rounded_at_random(value, weight.dtype, None if is_count else dither)


def _rounded_at_random(values: torch.Tensor, dtype: torch.dtype, dither: torch.Generator | None) -> torch.Tensor:
    if dither is None:
        return values.to(dtype, copy=True)
    moved = rounding.dithered(values, torch.float32, dither)
    if dtype == torch.float64:
        return moved
    return (2 * moved - values).to(dtype)  # less than half a spacing would be rounded away again


def _parts(state: dict[Any, Any]) -> dict[str, Any]:
    return {name: part for key, own in state.items() if own is not None for name, part in parts_of(str(key), own)}


def _step(step: GroupStep, optimizer: Any, dtype: torch.dtype) -> None:
    try:
        optimizer.step()
    except Exception as error:
        key, states = str(error.args[0]) if isinstance(error, KeyError) else None, step.before
        stepped = [name for name in step.members if states[name].keys() - OWN_STATES]
        if key and (lacking := [name for name in stepped if key not in states[name]]):
            raise IncompleteState([Difference(name, key, kind="missing") for name in lacking]) from error
        raise HarnessError(
            f"the reference has to step {step.type} on whole parameters, on a CPU and in {dtype}, and there "
            f"it raises {cause_of(error)}. 'checks: [convert, restore, continue]' needs no reference"
        ) from error
