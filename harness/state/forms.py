"""Puts a nested state together again from its parts, so that the reference can hand it to an optimizer.

A form is the state's pickle, with the name of a part in place of each tensor. Only a run's own ranks write forms.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from harness.state.values import own_attributes, wraps_tensors


class Form(NamedTuple):
    state: Any  # its key in the optimizer's state
    parts: tuple[str, ...]
    pickled: bytes

    def filled(self, tensor_named: Callable[[str], torch.Tensor]) -> Any:
        class Filling(pickle.Unpickler):
            def persistent_load(self, name: str) -> torch.Tensor:
                return tensor_named(name)

        return Filling(io.BytesIO(self.pickled)).load()


def form_of(state: Any, value: Any, parts: Mapping[str, Any]) -> Form | None:
    """`parts` are what `parts_of` makes of `value`. None for a value that needs no form, or cannot be pickled."""
    if type(value) in (bool, int, float, str) or _is_plain_tensor(value):
        return None
    names = {_place(part): name for name, part in parts.items() if isinstance(part, torch.Tensor)}

    class Emptying(pickle.Pickler):
        def persistent_id(self, own: Any) -> str | None:
            return names[_place(own)] if _is_plain_tensor(own) else None

        def reducer_override(self, own: Any) -> Any:
            if not (attributes := own_attributes(own)):
                return NotImplemented
            return _with_attributes, (type(own), own.detach().as_subclass(torch.Tensor), attributes)

    file = io.BytesIO()
    try:
        Emptying(file).dump(value)
    except Exception:  # the user's class may refuse in any way
        return None
    return Form(state, tuple(parts), file.getvalue())


def _with_attributes(kind: type[torch.Tensor], content: torch.Tensor, attributes: Any) -> torch.Tensor:
    """As `torch.load` would build it."""
    return torch._tensor._rebuild_from_type_v2(lambda: content, kind, (), attributes)


def _is_plain_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not wraps_tensors(value) and not own_attributes(value)


def _place(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
