"""`MoE` numbers its experts from 0 on every rank. A checkpoint's names have their numbers in the whole layer."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

_LIST = "deepspeed_moe.experts.deepspeed_experts"
_NAME = re.compile(rf"((?:.*\.)?){re.escape(_LIST)}\.(\d+)\.(.+)")
MATRICES = ("w1", "w2", "w3")


class ExpertName(NamedTuple):
    layer: str  # with its dot
    number: int
    rest: str

    def numbered(self, number: int | str) -> str:
        return f"{self.layer}{_LIST}.{number}.{self.rest}"


def parse(name: str) -> ExpertName | None:
    match = _NAME.fullmatch(name) if _LIST in name else None
    return ExpertName(match[1], int(match[2]), match[3]) if match else None


def autoep_layers(model_file: dict[str, Any]) -> list[dict[str, Any]]:
    return model_file.get("ds_autoep_layers") or model_file.get("autoep_layers") or []


def matrices_of(layer: dict[str, Any]) -> list[str]:
    return [f"{layer['expert_key_prefix']}.{matrix}" for matrix in MATRICES]


def stacked_names(model_file: dict[str, Any]) -> dict[str, int]:
    """AutoEP's parameters, with the number of experts in each."""
    return {name: layer["num_experts"] for layer in autoep_layers(model_file) for name in matrices_of(layer)}


def options_of(group: dict[str, Any]) -> dict[str, Any]:
    """Without its members. An expert group's name is that of a process group, and so belongs to the layout."""
    others = ("params", "param_names", "name") if group.get("moe") else ("params", "param_names")
    return {option: value for option, value in group.items() if option not in others}
