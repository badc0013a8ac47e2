"""A weight that one phase keeps in fp32 and another in half precision, as happens to some of T5's in fp16."""

from __future__ import annotations

import functools
from typing import Any

import torch

from harness.state.large import LargeTensor, is_tensor, lazily, loaded
from harness.state.names import FROZEN, MASTER, WORKING, Key

_HALVES = (torch.float16, torch.bfloat16)


def bring_to_one_type(due: dict[Key, Any], held: dict[Key, Any]) -> list[str]:
    """Changes both, so that a correct load makes them equal bit for bit. Returns what can then not be compared."""
    not_compared = []
    for key in [key for key in due if key[1] in (WORKING, FROZEN) and key in held]:
        if not (is_tensor(due[key]) and is_tensor(held[key])):
            continue
        wide, narrow = (due, held) if due[key].dtype == torch.float32 else (held, due)
        if wide[key].dtype != torch.float32 or narrow[key].dtype not in _HALVES:
            continue
        if wide is held and (key[0], MASTER) in due:
            due[key] = due[key[0], MASTER]
        elif isinstance(wide[key], LargeTensor) and not wide[key].read:
            del due[key], held[key]
            not_compared.append(f"{' '.join(key)}: only one of the two phases keeps it in fp32, and it is large")
        else:
            wide[key] = lazily(functools.partial(_rounded, wide[key], narrow[key].dtype))
    return not_compared


def _rounded(value: Any, dtype: torch.dtype) -> torch.Tensor:
    return loaded(value).to(dtype)
