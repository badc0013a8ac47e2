"""Reads settings from a DeepSpeed config. It needs no schema, whose import would slow a short conversion."""

from __future__ import annotations

from typing import Any


def setting(config: dict[str, Any], dotted: str, default: Any = None) -> Any:
    value: Any = config
    for key in dotted.split("."):
        if not isinstance(value, dict) or value.get(key) is None:
            return default
        value = value[key]
    return value


def offloads_optimizer(config: dict[str, Any]) -> bool:
    device = setting(config, "zero_optimization.offload_optimizer.device", "none")
    return device != "none" or bool(setting(config, "zero_optimization.cpu_offload"))
