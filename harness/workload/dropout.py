"""Switches dropout off, since no two layouts would draw the same masks."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_DROPOUTS = {
    functional.dropout,
    functional.dropout1d,
    functional.dropout2d,
    functional.dropout3d,
    functional.alpha_dropout,
    functional.feature_alpha_dropout,
    torch.dropout,
    torch.dropout_,
    torch.alpha_dropout,
    torch.feature_dropout,
    torch.feature_alpha_dropout,
}
# Where `dropout_p` stands among each one's arguments.
_ATTENTIONS = {functional.scaled_dot_product_attention: 4, functional.multi_head_attention_forward: 10}


def zero_rates(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.modules.dropout._DropoutNd):
            module.p = 0.0
        zero_named_rates(module)


def zero_named_rates(holder: Any) -> None:
    """Of a module or a config: `dropout`, `attn_pdrop`, `drop_path_rate`, `layerdrop` and the like."""
    for name, value in list(vars(holder).items()):
        if "drop" in name.lower() and "keep" not in name.lower() and isinstance(value, float) and 0 < value <= 1:
            setattr(holder, name, 0.0)


class WithoutDropout(TorchFunctionMode):
    """For rates that `zero_rates` cannot find, such as one written into the call."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS:
            return args[0] if args else kwargs["input"]
        if (place := _ATTENTIONS.get(func)) is not None:
            if len(args) > place:
                args = (*args[:place], 0.0, *args[place + 1 :])
            else:
                kwargs = kwargs | {"dropout_p": 0.0}
        return func(*args, **kwargs)
