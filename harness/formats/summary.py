"""What `roundtrip inspect` shows, as plain data."""

from __future__ import annotations

import math
import os
from typing import Any

from harness.formats.files.changes import Watch
from harness.formats.reading import open_checkpoint
from harness.scenario.settings import setting
from harness.state import names


def summarise(path: str | os.PathLike[str], *, strict: bool = True) -> dict[str, Any]:
    watch = Watch()
    with watch.explaining():
        checkpoint = open_checkpoint(path, strict=strict, watch=watch)
    watch.check()
    header, small = checkpoint.header, checkpoint.small_values()
    states = checkpoint.state_names()
    ownerless: dict[str, list[str]] = {}
    for owner, state in checkpoint.other_states:
        (states if owner in states else ownerless).setdefault(owner, []).append(state)

    def described(name: str) -> dict[str, Any]:
        return {"name": name, "shape": list(checkpoint.shapes[name]), "states": states[name]}

    def owned_by(owner: str) -> dict[str, Any]:
        return {key[1]: value for key, value in small.items() if key[0] == owner}

    halves = {"bf16": "bf16", "bfloat16": "bf16", "fp16": "fp16"}
    return {
        "folder": str(checkpoint.folder),
        "kind": checkpoint.kind,
        "zero": checkpoint.zero,
        "dp": checkpoint.dp,
        "tp": checkpoint.tp,
        "ep": checkpoint.ep or None,
        "pp": checkpoint.pp or None,
        "precision": next((halves[s] for s in halves if setting(header, f"ds_config.{s}.enabled") is True), "fp32"),
        "deepspeed": header.get("ds_version"),
        "bytes": sum(file.stat().st_size for file in checkpoint.files),
        "counters": owned_by(names.ENGINE),
        "scheduler": owned_by(names.SCHEDULER),
        "loss_scaler": owned_by(names.LOSS_SCALER),
        "groups": [
            {
                "options": owned_by(names.group_name(index)),
                "elements": sum(math.prod(checkpoint.shapes[name]) for name in members),
                "parameters": [described(name) for name in members],
            }
            for index, members in enumerate(checkpoint.members)
        ],
        "frozen": [described(name) for name, own in states.items() if own == [names.FROZEN]],
        "buffers": [name for name, own in states.items() if own == [names.BUFFER]],
        "other_states": [{"name": owner, "states": own} for owner, own in ownerless.items()],
        "whole_states": list(dict.fromkeys(state for owner, state in checkpoint.other_states if owner in states)),
        "immovable": checkpoint.immovable,
    } | checkpoint.description()
