"""AutoEP and `PipelineModule` rename a model's parameters. Another engine needs the model's own names."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from harness.errors import CheckpointError
from harness.formats.contents import Checkpoint
from harness.formats.files.lazy import Lazy, run_of
from harness.formats.files.stored import AnyTensor
from harness.formats.group_lists import for_groups
from harness.formats.run_state import RunState
from harness.scenario.settings import setting
from harness.state.values import plain

_TIED = "tied_modules."
# Those of a layer of Mixtral or Qwen3-MoE. `w3` is joined to `w1`.
_TRANSFORMERS_NAMES = {
    "router.gate.weight": "gate.weight",
    "gate.gate.weight": None,  # the router under its second name
    "experts.w1": "experts.gate_up_proj",
    "experts.w2": "experts.down_proj",
    "experts.w3": None,
}
_KNOWN_PRESETS = (None, "mixtral", "qwen3_moe")
_OF_OTHER_MODELS = ("moe_layer_pattern", "expert_pattern", "router_pattern", "expert_w1", "expert_w2", "expert_w3")


def under_own_names(checkpoint: Checkpoint, state: RunState) -> RunState:
    if checkpoint.pp:
        return _as_a_sequential(checkpoint, state)
    if checkpoint.stacked:
        return _in_the_models_groups(_as_transformers(checkpoint, state))
    return state


def _renamed(state: RunState, new_name: Callable[[str], str | None]) -> RunState:
    """Without what has no new name."""

    def by_name(values: dict[str, Any]) -> dict[str, Any]:
        return {new: value for name, value in values.items() if (new := new_name(name))}

    def by_key(values: dict[Any, Any]) -> dict[Any, Any]:
        return {(new, *key[1:]): value for key, value in values.items() if (new := new_name(key[0]))}

    return replace(
        state,
        weights=by_name(state.weights),
        roles=by_name(state.roles),
        ties={name: new_name(first) or first for name, first in by_name(state.ties).items()},
        extra_states=by_key(state.extra_states),
        members=[list(by_name(dict.fromkeys(members))) for members in state.members],
        states=by_key(state.states),
        whole_states=by_key(state.whole_states),
    )


def _as_a_sequential(checkpoint: Checkpoint, state: RunState) -> RunState:
    """There a tied layer is under the number of each of its uses."""

    def uses(name: str) -> list[str]:
        keys = sorted(checkpoint.tied_layers.items())
        prefixes = ((number, f"{_TIED}{key}.") for number, key in keys)
        return [f"{number}.{name.removeprefix(own)}" for number, own in prefixes if name.startswith(own)] or [name]

    ties = {other: uses(name)[0] for name in state.weights for other in uses(name)[1:]}
    state = _renamed(state, lambda name: uses(name)[0])
    state.ties = {name: first for name, first in (state.ties | ties).items() if name not in state.weights}
    return state


def _as_transformers(checkpoint: Checkpoint, state: RunState) -> RunState:
    layers = {name.removesuffix("experts.w1") for name in checkpoint.stacked if name.endswith("experts.w1")}
    config = setting(checkpoint.header, "ds_config.expert_parallel", {})
    known = {f"{layer}{own}": new and f"{layer}{new}" for layer in layers for own, new in _TRANSFORMERS_NAMES.items()}
    inside = {name for name in state.module() if name.startswith(tuple(layers))}
    unknown = [f"expert_parallel.{key}" for key in _OF_OTHER_MODELS if config.get(key)] + sorted(inside - known.keys())
    if config.get("preset_model") not in _KNOWN_PRESETS:
        unknown.insert(0, f"the preset {config['preset_model']}")
    if unknown:
        raise CheckpointError(
            f"{checkpoint.folder}: AutoEP has renamed the model's experts, and with {unknown[0]} their own names are "
            "not known. Only the layers of Mixtral and Qwen3-MoE can be given theirs back"
        )
    state = replace(state, weights=dict(state.weights), states=dict(state.states))
    for layer in sorted(layers):
        _join(checkpoint, state, f"{layer}experts.w1", f"{layer}experts.w3")
    return _renamed(state, lambda name: known.get(name, name))


def _join(checkpoint: Checkpoint, state: RunState, gate: str, up: str) -> None:
    """Puts both under `gate`."""
    if gate not in state.weights and up not in state.weights:  # they were frozen and left out
        return
    by_name = state.states_by_name()
    described = [
        (
            state.roles.get(name),
            [name in members for members in state.members],
            {key: None if isinstance(own, Lazy) else plain(own) for key, own in by_name.get(name, {}).items()},
        )
        for name in (gate, up)
    ]
    if described[0][0] != described[1][0]:
        raise CheckpointError(
            f"{checkpoint.folder}: {gate} and {up} are one parameter of the model, and only one trains"
        )
    state.weights[gate] = _interleaved(state.weights[gate], state.weights[up])
    if described[0] != described[1] or any(name in (gate, up) for name, _ in state.whole_states):
        state.obstacle = (
            f"{checkpoint.folder}: {gate} and {up} are one parameter of the model, and their groups or states cannot "
            "be joined"
        )
        return
    for key, value in by_name.get(gate, {}).items():
        if isinstance(value, Lazy):
            state.states[gate, key] = _interleaved(value, by_name[up][key])


def _interleaved(gate: Lazy, up: Lazy) -> Lazy:
    """Each expert's rows of `gate`, and then its rows of `up`."""
    experts, size = gate.shape[0], math.prod(gate.shape[1:])

    def parts() -> list[AnyTensor]:
        halves = gate.parts(), up.parts()
        starts = range(0, experts * size, size)
        return [part for start in starts for half in halves for part in run_of(half, start, start + size)]

    return Lazy((experts, 2 * gate.shape[1], *gate.shape[2:]), parts, gate.known_dtype, gate.streams and up.streams)


def _in_the_models_groups(state: RunState) -> RunState:
    """DeepSpeed takes the experts out of each group, into one with the same options."""
    groups = [{key: value for key, value in own.items() if key not in ("moe", "name")} for own in state.groups]
    dense = [index for index, own in enumerate(state.groups) if not own.get("moe")]
    members: dict[int, list[str]] = {index: [] for index in dense}
    for index, own in enumerate(state.members):
        twins = (other for other in dense if index not in dense and plain(groups[other]) == plain(groups[index]))
        members.setdefault(next(twins, index), []).extend(own)
    scheduler = state.scheduler
    if scheduler and len(scheduler.get("base_lrs", groups)) == len(groups):
        scheduler = for_groups(scheduler, members)
    kept = [groups[index] for index in members]
    return replace(state, groups=kept, members=list(members.values()), scheduler=scheduler)
