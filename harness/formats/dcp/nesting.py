"""DCP saves a nested dict as a flat one, by the path to each item. This goes from one to the other."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

from harness.formats.files.lazy import Lazy, value_of
from harness.formats.files.stored import AnyTensor

KeyPath = tuple[str | int, ...]
Items = dict[KeyPath, Any]  # each tensor is a `Lazy`

# What every one of torch's schedulers saves. LambdaLR alone has nothing more that DCP keeps.
_OF_ANY_SCHEDULER = {
    *("base_lrs", "last_epoch", "verbose", "_step_count", "_last_lr", "_is_initial", "_get_lr_called_within_step")
}


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def flatten(value: Any, path: KeyPath = (), lazily: Callable[[AnyTensor], Lazy] = Lazy.of) -> Items:
    """As DCP does it: a dict's keys become text, an empty dict is lost, and a list of plain values is one item."""
    if isinstance(value, dict):
        inner: list[tuple[str | int, Any]] = [(str(key), item) for key, item in value.items()]
    elif isinstance(value, list) and not _is_one_item(value):
        inner = list(enumerate(value))
    else:
        return {path: lazily(value) if isinstance(value, AnyTensor) else value}
    return {own: item for key, part in inner for own, item in flatten(part, (*path, key), lazily).items()}


def _is_one_item(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_one_item, value))
    return not isinstance(value, dict | Lazy | AnyTensor)


def under(items: Items, root: KeyPath) -> Items:
    return {path[len(root) :]: item for path, item in items.items() if path[: len(root)] == root}


def nested(items: Items) -> Any:
    """The value that was flattened, with its tensors read."""
    if () in items:
        return value_of(items[()])
    branches: dict[str | int, Items] = {}
    for path, item in items.items():
        branches.setdefault(path[0], {})[path[1:]] = item
    values = {key: nested(branch) for key, branch in branches.items()}
    if values and all(isinstance(key, int) for key in values):
        return [values.get(index, {}) for index in range(max(map(int, values)) + 1)]
    return values


def mended_scheduler(state: dict[str, Any]) -> dict[str, Any]:
    """Puts back what flattening took from one of torch's schedulers. Without it MultiStepLR would never decay."""
    state = dict(state)
    if isinstance(state.get("milestones"), dict):
        state["milestones"] = Counter({_number(epoch): count for epoch, count in state["milestones"].items()})
    if "base_lrs" in state and state.keys() <= _OF_ANY_SCHEDULER:
        state["lr_lambdas"] = [{} for _ in state["base_lrs"]]
    if isinstance(state.get("_schedulers"), list):
        state["_schedulers"] = [mended_scheduler(inner) for inner in state["_schedulers"]]
    return state


def _number(epoch: Any) -> Any:
    if not isinstance(epoch, str):
        return epoch
    return int(epoch) if epoch.lstrip("-").isdecimal() else float(epoch)
