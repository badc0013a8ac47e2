"""DeepSpeed's Adam and Muon keep other options in a group than torch's do. `dcp.load` fails on any that is missing."""

from __future__ import annotations

from typing import Any

from harness.errors import CheckpointError
from harness.state.names import KERNEL_CHOICES
from harness.state.values import plain

DECOUPLED = "decoupled_weight_decay"
# The values at which torch's classes step as DeepSpeed's do.
_TORCH_ADAM = {
    **dict.fromkeys(("amsgrad", "maximize", "capturable", "differentiable"), False),
    **dict.fromkeys(("foreach", "fused")),
}
_TORCH_MUON = {
    "nesterov": True,
    "ns_coefficients": (3.4445, -4.775, 2.0315),
    "eps": 1e-7,
    "ns_steps": 5,
    "adjust_lr_fn": None,
}
_NEUTRAL = _TORCH_ADAM | _TORCH_MUON | {"bias_correction": True, "step": 0}
_OF_LAMB = {"max_coeff", "max_grad_norm"}
# A kernel's or an engine's own, at any value. What DeepSpeed's Adam does about the decay is in its config.
_ONE_ENGINES = (*KERNEL_CHOICES, DECOUPLED, "use_muon", "ns_method", "moe")


def is_deepspeeds_adam(options: dict[str, Any]) -> bool:
    is_adam = {"betas", "eps"} <= options.keys() and not _OF_LAMB & options.keys() and "foreach" not in options
    return is_adam and ("bias_correction" in options or options.get("use_muon") is False)


def for_torch(index: int, options: dict[str, Any], is_decoupled: bool) -> dict[str, Any]:
    """Adds what torch's class has. The rest stays, for a script that goes on with the class that it had."""
    if options.get("use_muon"):
        return _TORCH_MUON | options
    if not is_deepspeeds_adam(options):
        return options
    if not options.get("bias_correction", True):
        raise CheckpointError(f"group {index} has bias_correction=False, and torch's Adam always corrects the bias")
    return _TORCH_ADAM | {DECOUPLED: is_decoupled} | options


def for_deepspeed(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """DeepSpeed has one optimizer for Muon and Adam, which tells its groups apart by `use_muon`."""
    are_muons = [bool(options.get("use_muon", "ns_coefficients" in options)) for options in groups]
    if not any(are_muons):
        return groups
    translated = []
    for index, (options, is_muon) in enumerate(zip(groups, are_muons, strict=True)):
        fixed = _TORCH_MUON if is_muon else {}
        for name in filter(options.__contains__, fixed):
            if not is_neutral(name, options[name]) and name != "eps":
                raise CheckpointError(
                    f"group {index} has {name}={options[name]!r}, and DeepSpeed's Muon always steps as with "
                    f"{fixed[name]!r}"
                )
        translated.append({name: options[name] for name in options if name not in fixed} | {"use_muon": is_muon})
    return translated


def ignored_by_deepspeeds_adam(groups: list[dict[str, Any]]) -> list[str]:
    """A note on each option that its kernels take from a checkpoint and never look at."""
    notes = []
    for index, options in enumerate(groups):
        ignored = [f"{name}=True" for name in ("amsgrad", "maximize") if options.get(name)]
        if options.get(DECOUPLED) is False and options.get("weight_decay"):
            ignored.append(f"{DECOUPLED}=False")
        if ignored and "amsgrad" in options:
            notes.append(
                f"group {index} has {' and '.join(ignored)}, which DeepSpeed's own Adams do not read from a "
                "checkpoint. Give the engine torch's class"
            )
    return notes


def is_neutral(name: str, value: Any) -> bool:
    """Whether a class that lacks the option steps as one with this value does."""
    if name == "adjust_lr_fn" and value == "original":
        return True
    return name in _ONE_ENGINES or (name in _NEUTRAL and plain(value) == plain(_NEUTRAL[name]))
