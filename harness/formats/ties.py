"""With experts or a pipeline DeepSpeed saves a copy of each tensor, so the files no longer show what is tied."""

from __future__ import annotations

from typing import Any

from harness.errors import CheckpointError
from harness.formats import expert_names
from harness.formats.files.stored import Stored, flattened, same_bytes
from harness.formats.stamps import STAMP


def second_names(model_file: dict[str, Any]) -> dict[str, str]:
    """For each second name that is recorded, the first."""
    names = (model_file.get("shared_params") or {}) | model_file.get(STAMP, {}).get("second_names", {})
    of_gates = [name for name in model_file["module"] if "gate." in name]
    for layer in expert_names.autoep_layers(model_file):  # it has its router under the name of the original gate too
        gate, router = (f"{layer['module_path']}.{name}.".lstrip(".") for name in ("gate", "router"))
        own = (name for name in of_gates if name.startswith(gate))
        names |= {name: router + name.removeprefix(gate) for name in own}
    return {second: first for second, first in names.items() if not expert_names.parse(second)}


def tie_again(module: dict[str, Any], names: dict[str, str]) -> None:
    for second, first in names.items():
        copy, original = module.get(second), module.get(first)
        if not isinstance(copy, Stored) or not isinstance(original, Stored) or not copy.numel():
            continue
        if copy.shape != original.shape or not same_bytes([flattened(copy)], [flattened(original)]):
            raise CheckpointError(f"{copy.file}: its {second} differs from {first}, to which it is tied")
        module[second] = original
