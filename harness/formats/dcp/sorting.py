"""Tells which of a folder's items are the model, the optimizer and the scheduler. What is left is the client's."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from harness.errors import CheckpointError
from harness.formats.dcp.keying import PRESETS, Keying, adapters_name
from harness.formats.dcp.nesting import Items, KeyPath, dotted, flatten, mended_scheduler, nested, under
from harness.formats.files.lazy import Lazy, value_of
from harness.formats.files.stand_ins import as_saved
from harness.formats.run_state import RunState
from harness.state.names import FROZEN, MASTER, OWN_STATES, Key
from harness.state.values import plain

_GROUPS, _STATE = "param_groups", "state"
_USUAL_FOR_A_MODEL = ("model", "module", "model_state_dict", "model_state", "state_dict")
_USUAL_FOR_A_STEP = ("global_steps", "global_step", "step", "iteration")
_TORCH_SCALARS = {"step", "mu_product", "eta", "mu"}


@dataclass
class _Optimizer:
    root: KeyPath
    is_flattened: bool
    groups: list[dict[str, Any]] = field(default_factory=list)
    members: list[list[str]] = field(default_factory=list)
    states: dict[Key, Items] = field(default_factory=dict)
    taken: set[KeyPath] = field(default_factory=set)  # below the root


def sort_items(items: Items) -> tuple[RunState, Keying]:
    items = _as_torch_flattens_now(items)
    state, optimizers = RunState(), []
    for root, is_flattened in _optimizer_roots(items).items():
        read = _flattened_optimizer if is_flattened else _nested_optimizer
        if optimizer := read(root, under(items, root)):
            optimizers.append(optimizer)
        else:
            state.obstacle = (
                f"{dotted(root) or 'the optimizer'} has its states by number, and which parameter each number means "
                "cannot be told. Save what torch.distributed.checkpoint.state_dict.get_state_dict returns"
            )
    taken = {(*optimizer.root, *path) for optimizer in optimizers for path in optimizer.taken}
    state.client = {path: item for path, item in items.items() if path not in taken}
    for optimizer in optimizers:
        state.groups += optimizer.groups
        state.members += optimizer.members
    trained = _distinct([name for members in state.members for name in members])
    keying = Keying(model=_model_root(state.client, trained))
    _take_model(state, keying.model, trained)
    _take_states(state, {key: own for optimizer in optimizers for key, own in optimizer.states.items()})
    if optimizers:
        roots = [optimizer.root for optimizer in optimizers for _ in optimizer.groups]
        state.knows_groups = not any(optimizer.is_flattened for optimizer in optimizers)
        keying = replace(
            keying, optimizers=tuple(roots if len(optimizers) > 1 else roots[:1]), is_flattened=not state.knows_groups
        )
    return state, _take_progress(state, keying)


def _as_torch_flattens_now(items: Items) -> Items:
    """Up to torch 2.3 whatever held no tensor was one item, such as all the groups, or the scheduler."""
    opened: Items = {}
    for path, item in items.items():
        is_several = path[-1] == _GROUPS or (isinstance(item, dict) and "last_epoch" in item)
        opened |= flatten(item, path) if is_several else {path: item}
    return opened


def _optimizer_roots(items: Items) -> dict[KeyPath, bool]:
    """With whether each is flattened."""
    roots = {}
    for path in items:
        for depth, (part, following) in enumerate(zip(path, (*path[1:], None), strict=True)):
            is_flattened = str(part).startswith(f"{_GROUPS}.")
            if is_flattened or (part == _GROUPS and isinstance(following, int)):
                roots[path[:depth]] = is_flattened
                break
    return roots


def _nested_optimizer(root: KeyPath, items: Items) -> _Optimizer | None:
    """None if its parameters have no names."""
    optimizer = _Optimizer(root, is_flattened=False)
    names: dict[str, str] = {}
    for group in nested(under(items, (_GROUPS,))):
        parameters, labels = group.pop("params"), group.pop("param_names", None)
        members = parameters if all(isinstance(parameter, str) for parameter in parameters) else labels
        if members is None:
            return None
        names |= dict(zip(map(str, parameters), members, strict=True))
        optimizer.groups.append(group)
        optimizer.members.append(list(members))
    for path, item in items.items():
        if path[0] == _GROUPS:
            optimizer.taken.add(path)
        elif path[0] == _STATE and len(path) > 2 and item is not None:
            name = names.get(str(path[1]), str(path[1]))
            optimizer.states.setdefault((name, str(path[2])), {})[path[3:]] = item
            optimizer.taken.add(path)
    return optimizer


def _flattened_optimizer(root: KeyPath, items: Items) -> _Optimizer:
    optimizer = _Optimizer(root, is_flattened=True)
    options: dict[str, Items] = {}
    for path, item in items.items():
        if str(path[0]).startswith(f"{_GROUPS}."):
            name, _, option = str(path[0]).removeprefix(f"{_GROUPS}.").rpartition(".")
            options.setdefault(name, {})[(option, *path[1:])] = item
            optimizer.taken.add(path)
    numbers: dict[str, int] = {}
    for name, own in options.items():
        group = nested(own)
        labels = group.pop("param_names", None)
        number = numbers.setdefault(repr([labels, sorted(plain(as_saved(group)).items())]), len(numbers))
        if number == len(optimizer.groups):
            optimizer.groups.append(group)
            optimizer.members.append([])
        optimizer.members[number].append(name)
    for path, item in items.items():
        first, *words = str(path[0]).split(".")
        lengths = range(len(words) - 1, 0, -1) if first == _STATE else ()
        if length := next((length for length in lengths if ".".join(words[:length]) in options), None):
            key = (".".join(words[:length]), words[length])
            optimizer.states.setdefault(key, {})[(*words[length + 1 :], *path[1:])] = item
            optimizer.taken.add(path)
    return optimizer


def _distinct(names: list[str]) -> set[str]:
    seen: set[str] = set()
    for name in names:
        if name in seen:
            raise CheckpointError(
                f"its keys are ambiguous: {name} is in two optimizers or groups, as when two models are saved together"
            )
        seen.add(name)
    return seen


def _model_root(items: Items, trained: set[str]) -> KeyPath:
    """The dict that has a tensor for each of the optimizer's parameters."""
    holders: dict[KeyPath, set[str]] = {}
    for path, item in items.items():
        is_in_a_module = any(str(part).endswith("_extra_state") for part in path)
        if isinstance(item, Lazy) and isinstance(path[-1], str) and not is_in_a_module:
            holders.setdefault(path[:-1], set()).add(path[-1])
    lacks = {
        root: sorted(name for name in trained if name not in names and adapters_name(name) not in names)
        for root, names in holders.items()
    }
    roots = [root for root, lacking in lacks.items() if not lacking]
    if not roots:
        lacking = min(lacks.values(), key=len, default=sorted(trained))
        raise CheckpointError(
            f"it has no weights for {lacking[0]}, which the optimizer holds. If they were saved apart, as "
            "Accelerate does, name the folder around both"
            if lacking
            else "it holds no weights"
        )
    usual = [root for root in roots if root and root[-1] in _USUAL_FOR_A_MODEL]
    if not trained and not usual:  # beside a model without a prefix, there may be a random generator's state
        usual = [root for root in roots if not root and any("." in name for name in holders[root])]
    if len(roots) > 1 and len(usual) != 1:
        first, second = (dotted(root) or "the top level" for root in (usual or roots)[:2])
        raise CheckpointError(f"its keys are ambiguous: both {first} and {second} could be the model")
    return usual[0] if len(roots) > 1 else roots[0]


def _take_model(state: RunState, root: KeyPath, trained: set[str]) -> None:
    own = under(state.client, root)
    live_names = {adapters_name(name): name for name in trained if (name,) not in own}
    for path, item in own.items():
        name = str(path[0])
        if len(path) == 1 and isinstance(item, Lazy) and not name.endswith("_extra_state"):
            name = live_names.get(name, name)
            # A model that is saved alone does not say what was frozen.
            is_trained = name in trained if trained else item.dtype.is_floating_point
            state.weights[name], state.roles[name] = item, MASTER if is_trained else FROZEN
        elif root or name.endswith("_extra_state"):
            state.extra_states[path] = item
        else:
            continue
        del state.client[(*root, *path)]


def _take_states(state: RunState, states: dict[Key, Items]) -> None:
    trained = {name for members in state.members for name in members}
    # A parameter without elements has nothing to keep.
    states = {key: own for key, own in states.items() if key[0] not in state.weights or state.weights[key[0]].numel()}
    state.members = [[name for name in members if state.weights[name].numel()] for members in state.members]
    if stray := next((key for key in states if key[0] not in trained), None):
        raise CheckpointError(f"it has the state {stray[1]!r} for {stray[0]}, which is in no group of the optimizer")
    if clash := next((key for key in states if key[1] in OWN_STATES or "/" in key[1] or not key[1]), None):
        raise CheckpointError(f"{clash[0]} has a state named {clash[1]!r}, which cannot name a file of its own")
    shapes = {key: getattr(own.get(()), "shape", None) for key, own in states.items()}
    # Beside a parameter of no dimensions a count looks like a moment, so the other parameters tell them apart.
    counts = _TORCH_SCALARS | {key[1] for key, shape in shapes.items() if shape == () and state.weights[key[0]].shape}
    for key, own in states.items():
        value = own.get(())
        if isinstance(value, int | float | str) or (shapes[key] == () and key[1] in counts):
            state.states[key] = value_of(value)
        elif isinstance(value, Lazy) and value.shape == state.weights[key[0]].shape:
            state.states[key] = value
        else:
            state.whole_states[key] = own


def _take_progress(state: RunState, keying: Keying) -> Keying:
    """The scheduler and the step. Returns the whole keying."""
    preset = PRESETS["app" if keying.model == PRESETS["app"].model else "plain" if keying.model else "torchtitan"]
    if preset.name == "torchtitan" and state.groups and not keying.is_flattened:
        preset = PRESETS["plain"]
    if scheduler := _scheduler_root(state.client):
        state.scheduler = mended_scheduler(nested(under(state.client, scheduler)))
        state.client = {path: item for path, item in state.client.items() if path[: len(scheduler)] != scheduler}
    places = [(*root, name) for root in (keying.model[:-1], (), ("train_state",)) for name in _USUAL_FOR_A_STEP]
    step = next((path for path in places if _is_a_count(state.client.get(path))), preset.step)
    if _is_a_count(count := state.client.get(step)):
        state.step = int(value_of(count))
        if not isinstance(count, Lazy):  # a tensor stays an item too, so that it is written back as one
            del state.client[step]
    optimizers = keying.optimizers if state.groups else preset.optimizers
    is_flattened = keying.is_flattened if state.groups else preset.is_flattened
    return Keying(preset.name, keying.model, optimizers, scheduler or preset.scheduler, step, is_flattened)


def _is_a_count(item: Any) -> bool:
    return type(item) is int or (isinstance(item, Lazy) and item.numel() == 1 and float(item.read()).is_integer())


def _scheduler_root(items: Items) -> KeyPath | None:
    """None if there are several, since DeepSpeed has a place for one."""
    roots = set()
    for path in items:
        if path[-1] in ("last_epoch", "last_batch_iteration"):
            root = path[: path.index("_schedulers")] if "_schedulers" in path else path[:-1]
            if root and ("sched" in dotted(root).lower() or (*root, "base_lrs") in items):
                roots.add(root)
    outermost = [root for root in roots if not any(root[:depth] in roots for depth in range(len(root)))]
    return outermost[0] if len(outermost) == 1 else None
