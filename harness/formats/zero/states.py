"""Sorts what an optimizer keeps for one tensor: states that lie beside its elements, single values, and the rest."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from harness.errors import CheckpointError
from harness.formats.files.stand_ins import holds_foreign
from harness.formats.files.stored import AnyTensor, Stored
from harness.state.names import OWN_STATES

ONLY_ELEMENTWISE = "Only optimizers that treat each element alone, and Muon, can change layout"
_NESTED_BY_BITSANDBYTES = "__bnb_optimizer_quant_state__"  # as it saves. The live state has them at the top


def checked_state(state: dict[Any, Any], group: int, file: Path) -> dict[str, Any]:
    """An optimizer's state for one tensor, without the entries that are None."""
    state = state | state.get(_NESTED_BY_BITSANDBYTES, {}) | {_NESTED_BY_BITSANDBYTES: None}
    for key in state:
        if not isinstance(key, str) or key in OWN_STATES or "/" in key or not key:
            raise CheckpointError(
                f"{file}: group {group} has a state named {key!r}, which cannot name a file of its own"
            )
    return {key: value for key, value in state.items() if value is not None}


def is_scalar(value: Any) -> bool:
    return isinstance(value, int | float | str) or (isinstance(value, AnyTensor) and value.ndim == 0)


def shaped_like(state: dict[str, Any], shape: tuple[int, ...]) -> dict[str, AnyTensor]:
    """The states that have an element for each of the weights'. A subclass of Tensor has more to it than that."""
    return {
        key: value
        for key, value in state.items()
        if isinstance(value, AnyTensor) and tuple(value.shape) == shape and not _is_subclass(value)
    }


def _is_subclass(value: Any) -> bool:
    return isinstance(value, Stored) and value.is_subclass


def why_not_elementwise(file: Path, key: str, group: int, value: Any, shape: tuple[int, ...]) -> str:
    if isinstance(value, AnyTensor) and not _is_subclass(value):
        found, expected = (own[0] if len(own) == 1 else list(own) for own in (value.shape, shape))
        return not_understood(file, key, group, found, expected)
    kind = f"a {type(value).__name__}"
    if _is_subclass(value) or (holds_foreign(value) and not isinstance(value, dict | list | tuple)):
        kind = "an object of the optimizer's own"
    return f"{file}: state {key!r} of group {group} is {kind}, whose layout is not understood. {ONLY_ELEMENTWISE}"


def not_understood(file: Path, key: str, group: int, found: Any, expected: Any) -> str:
    return (
        f"{file}: the layout of state {key!r} of group {group} is not understood: its size is {found}, where the "
        f"weights' is {expected}. {ONLY_ELEMENTWISE}"
    )
