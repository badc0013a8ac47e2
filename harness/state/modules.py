"""What a module saves beside its parameters, whatever the engine."""

from __future__ import annotations

from typing import Any

import torch

from harness.state import names
from harness.state.names import Key
from harness.state.values import plain


def persistent_buffers(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """A buffer that has several names is listed under the first."""
    transient = {
        f"{prefix}.{name}".lstrip(".")
        for prefix, module in model.named_modules(remove_duplicate=False)
        for name in module._non_persistent_buffers_set
    }
    first_names: dict[torch.Tensor, str] = {}
    for name, buffer in model.named_buffers(remove_duplicate=False):
        if name not in transient:
            first_names.setdefault(buffer, name)
    return {name: buffer for buffer, name in first_names.items()}


def module_values(model: torch.nn.Module) -> dict[Key, Any]:
    """What the model's `state_dict()` holds that is no parameter and no buffer."""
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    own_names, places = {name for name, _ in tensors}, {tensor.data_ptr() for _, tensor in tensors}
    return {
        (names.extra_state_name(name.removesuffix("_extra_state").removesuffix(".")), names.BUFFER): plain(value)
        for name, value in model.state_dict(keep_vars=True).items()
        if name not in own_names and not (torch.is_tensor(value) and value.data_ptr() in places)  # a hook may rename
    }
